//! `fi_fabric` and the fabric's operation table.

use std::ffi::{c_int, c_void};

use super::domain::open_domain;
use super::eq::open_eq;
use super::object::{Object, ObjectClass, table_pointer};
use super::returns::unsupported;
use crate::domain::Fabric;
use crate::error::Errno;
use crate::ffi::borrow_string;
use crate::limits::PROVIDER_NAME;
use crate::sys::*;

static OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: Some(open_domain),
    passive_ep: unsupported(),
    eq_open: Some(open_eq),
    wait_open: unsupported(),
    trywait: unsupported(),
    domain2: unsupported(),
};

impl ObjectClass for Fabric {
    const FCLASS: usize = FI_CLASS_FABRIC;
    type Header = fid_fabric;

    fn build_header(&self, fid: fid) -> fid_fabric {
        // libfabric sets `api_version`.
        fid_fabric { fid, ops: table_pointer(&OPS), api_version: 0 }
    }
}

pub(super) unsafe extern "C" fn open_fabric(
    attr: *mut fi_fabric_attr,
    output: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the call contract.
    unsafe {
        let has_provider_name = borrow_string((*attr).name).as_deref() == PROVIDER_NAME.to_str().ok();
        Object::<Fabric>::create(output, context, || {
            has_provider_name.then_some(Fabric).ok_or(Errno(libc::ENODATA))
        })
    }
}
