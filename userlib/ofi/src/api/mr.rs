//! The `fi_mr_*` functions.

use std::ffi::{c_int, c_void};
use std::mem::zeroed;

use super::object::{Object, ObjectClass};
use crate::buffers::UserMemory;
use crate::domain::{Domain, MemoryRegion};
use crate::error::{check_flags, reject_argument};
use crate::limits::API_VERSION_1_5;
use crate::sys::*;

pub(super) static OPS: fi_ops_mr =
    fi_ops_mr { size: size_of::<fi_ops_mr>(), reg: Some(reg), regv: Some(regv), regattr: Some(regattr) };

impl ObjectClass for MemoryRegion {
    const FCLASS: usize = FI_CLASS_MR;
    type Header = fid_mr;

    fn build_header(&self, fid: fid) -> fid_mr {
        fid_mr { fid, mem_desc: std::ptr::null_mut(), key: self.key() }
    }
}

unsafe extern "C" fn regattr(
    domain: *mut fid,
    attr: *const fi_mr_attr,
    flags: u64,
    output: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: the call contract. Fields are read one by one, because older API versions have a shorter structure.
    unsafe {
        let domain = Object::<Domain>::state(domain.cast());
        let (iov_count, offset) = ((*attr).iov_count, (*attr).offset);
        Object::<MemoryRegion>::create(output, (*attr).context, || {
            check_flags(flags, 0)?;
            if domain.api_version() >= API_VERSION_1_5 && (*attr).auth_key_size != 0 {
                return Err(reject_argument("authorization keys are not supported"));
            }
            if offset != 0 {
                return Err(reject_argument(format_args!("the offset is {offset}; expected 0")));
            }
            let UserMemory::Contiguous(buffer) = UserMemory::from_iov((*attr).mr_iov, iov_count)? else {
                return Err(reject_argument(format_args!("a region's iov count is {iov_count}; expected 1")));
            };
            let buffer = buffer.into_new_buffer();
            MemoryRegion::register(domain.clone(), buffer, (*attr).access, (*attr).requested_key)
        })
    }
}

unsafe extern "C" fn regv(
    domain: *mut fid,
    iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    output: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the call contract. Zero is a valid value of each field of `fi_mr_attr`.
    unsafe {
        let attr = fi_mr_attr { mr_iov: iov, iov_count, access, offset, requested_key, context, ..zeroed() };
        regattr(domain, &attr, flags, output)
    }
}

unsafe extern "C" fn reg(
    domain: *mut fid,
    buffer: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    output: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let iov = iovec { iov_base: buffer.cast_mut(), iov_len: len };
    // SAFETY: the call contract.
    unsafe { regv(domain, &iov, 1, access, offset, requested_key, flags, output, context) }
}
