//! The functions of `fi_rma(3)`: remote reads and writes.

use std::ffi::c_void;

use super::returns::return_ssize;
use super::transfer::{get_endpoint, prepare_request};
use crate::buffers::UserMemory;
use crate::endpoint::Direction::Transmit;
use crate::endpoint::Request;
use crate::error::reject_argument;
use crate::ffi::borrow_slice;
use crate::sys::*;

pub(super) static OPS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read: Some(read),
    readv: Some(access_vectored::<FI_READ>),
    readmsg: Some(access_with_message::<FI_READ>),
    write: Some(write),
    writev: Some(access_vectored::<FI_WRITE>),
    writemsg: Some(access_with_message::<FI_WRITE>),
    inject: Some(inject),
    writedata: Some(writedata),
    injectdata: Some(injectdata),
};

unsafe extern "C" fn read(
    ep: *mut fid_ep,
    buffer: *mut c_void,
    len: usize,
    _desc: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        let (endpoint, request) = prepare_request(ep, Transmit, peer, context);
        endpoint.post_rma(FI_READ, request, UserMemory::from_raw(buffer, len), address, key)
    })
}

unsafe extern "C" fn write(
    ep: *mut fid_ep,
    buffer: *const c_void,
    len: usize,
    _desc: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        let (endpoint, request) = prepare_request(ep, Transmit, peer, context);
        endpoint.post_rma(FI_WRITE, request, UserMemory::from_raw(buffer, len), address, key)
    })
}

unsafe extern "C" fn access_vectored<const ACCESS: u64>(
    ep: *mut fid_ep,
    iov: *const iovec,
    _descs: *mut *mut c_void,
    iov_count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        let (endpoint, request) = prepare_request(ep, Transmit, peer, context);
        endpoint.post_rma(ACCESS, request, UserMemory::from_iov(iov, iov_count)?, address, key)
    })
}

unsafe extern "C" fn access_with_message<const ACCESS: u64>(
    ep: *mut fid_ep,
    message: *const fi_msg_rma,
    flags: u64,
) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        let message = &*message;
        let request = Request::new(message.addr, message.context, flags, message.data);
        let memory = UserMemory::from_iov(message.msg_iov, message.iov_count)?;
        match borrow_slice(message.rma_iov, message.rma_iov_count) {
            [remote] if memory.len() <= remote.len => {
                get_endpoint(ep).post_rma(ACCESS, request, memory, remote.addr, remote.key)
            }
            _ => Err(reject_argument(
                "rma_iov must have one entry, at least as long as msg_iov's total length",
            )),
        }
    })
}

unsafe extern "C" fn writedata(
    ep: *mut fid_ep,
    buffer: *const c_void,
    len: usize,
    _desc: *mut c_void,
    data: u64,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        let (endpoint, request) = prepare_request(ep, Transmit, peer, context);
        let memory = UserMemory::from_raw(buffer, len);
        endpoint.post_rma(FI_WRITE, request.with_remote_data(data), memory, address, key)
    })
}

unsafe extern "C" fn inject(
    ep: *mut fid_ep,
    buffer: *const c_void,
    len: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        let request = Request::for_inject(peer);
        get_endpoint(ep).post_rma(FI_WRITE, request, UserMemory::from_raw(buffer, len), address, key)
    })
}

unsafe extern "C" fn injectdata(
    ep: *mut fid_ep,
    buffer: *const c_void,
    len: usize,
    data: u64,
    peer: fi_addr_t,
    address: u64,
    key: u64,
) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        let request = Request::for_inject(peer).with_remote_data(data);
        get_endpoint(ep).post_rma(FI_WRITE, request, UserMemory::from_raw(buffer, len), address, key)
    })
}
