//! The `fi_eq_*` functions.

use std::ffi::{c_int, c_void};

use super::cq::{parse_wait_object, strerror};
use super::object::{Object, ObjectClass, table_pointer};
use super::returns::{fail_with, return_count};
use crate::domain::Fabric;
use crate::eq::{Event, EventQueue};
use crate::error::{check_flags, require};
use crate::ffi::{borrow_slice, write_bytes};
use crate::sys::*;

static OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: Some(read),
    readerr: fail_with::<{ libc::EAGAIN }, _>(),
    write: Some(write),
    sread: Some(sread),
    strerror: Some(strerror),
};

impl ObjectClass for EventQueue {
    const FCLASS: usize = FI_CLASS_EQ;
    type Header = fid_eq;

    fn build_header(&self, fid: fid) -> fid_eq {
        fid_eq { fid, ops: table_pointer(&OPS) }
    }
}

pub(super) unsafe extern "C" fn open_eq(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    output: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the call contract.
    let (fabric, attr) = unsafe { (Object::<Fabric>::state(fabric), attr.as_ref()) };
    let open = || {
        let attr = require(attr)?;
        check_flags(attr.flags, FI_WRITE | FI_AFFINITY)?;
        parse_wait_object(attr.wait_obj)?;
        Ok(EventQueue::new(fabric.clone()))
    };
    // SAFETY: the call contract.
    unsafe { Object::<EventQueue>::create(output, context, open) }
}

unsafe extern "C" fn write(
    eq: *mut fid_eq,
    kind: u32,
    payload: *const c_void,
    len: usize,
    _flags: u64,
) -> isize {
    // SAFETY: the call contract.
    let (eq, payload) = unsafe { (Object::<EventQueue>::state(eq), borrow_slice(payload.cast::<u8>(), len)) };
    return_count(|| {
        eq.write_event(Event { kind, payload: payload.to_vec() });
        Ok(len)
    })
}

unsafe extern "C" fn read(
    eq: *mut fid_eq,
    kind: *mut u32,
    output: *mut c_void,
    capacity: usize,
    flags: u64,
) -> isize {
    // SAFETY: the call contract.
    unsafe { sread(eq, kind, output, capacity, 0, flags) }
}

unsafe extern "C" fn sread(
    eq: *mut fid_eq,
    kind: *mut u32,
    output: *mut c_void,
    capacity: usize,
    timeout_ms: c_int,
    flags: u64,
) -> isize {
    // SAFETY: the call contract.
    let eq = unsafe { Object::<EventQueue>::state(eq) };
    return_count(|| {
        check_flags(flags, FI_PEEK)?;
        let event = eq.read_event(capacity, timeout_ms, flags & FI_PEEK != 0)?;
        // SAFETY: the call contract.
        unsafe {
            kind.write(event.kind);
            write_bytes(output, capacity, &event.payload);
        }
        Ok(event.payload.len())
    })
}
