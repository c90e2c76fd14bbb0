//! The functions of `fi_msg(3)`: untagged messages.

use std::ffi::c_void;

use super::returns::return_ssize;
use super::tagged;
use super::transfer::get_endpoint;
use crate::buffers::UserMemory;
use crate::endpoint::Request;
use crate::sys::*;

pub(super) static OPS: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv: Some(recv),
    recvv: Some(recvv),
    recvmsg: Some(recvmsg),
    send: Some(send),
    sendv: Some(sendv),
    sendmsg: Some(sendmsg),
    inject: Some(inject),
    senddata: Some(senddata),
    injectdata: Some(injectdata),
};

unsafe extern "C" fn recv(
    ep: *mut fid_ep,
    buffer: *mut c_void,
    len: usize,
    desc: *mut c_void,
    peer: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the call contract.
    unsafe { tagged::recv::<FI_MSG>(ep, buffer, len, desc, peer, 0, 0, context) }
}

unsafe extern "C" fn recvv(
    ep: *mut fid_ep,
    iov: *const iovec,
    descs: *mut *mut c_void,
    iov_count: usize,
    peer: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the call contract.
    unsafe { tagged::recvv::<FI_MSG>(ep, iov, descs, iov_count, peer, 0, 0, context) }
}

unsafe extern "C" fn recvmsg(ep: *mut fid_ep, message: *const fi_msg, flags: u64) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        let message = &*message;
        let request = Request::new(message.addr, message.context, flags, message.data);
        let memory = UserMemory::from_iov(message.msg_iov, message.iov_count)?;
        get_endpoint(ep).post_receive(FI_MSG, 0, 0, request, memory)
    })
}

unsafe extern "C" fn send(
    ep: *mut fid_ep,
    buffer: *const c_void,
    len: usize,
    desc: *mut c_void,
    peer: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the call contract.
    unsafe { tagged::send::<FI_MSG>(ep, buffer, len, desc, peer, 0, context) }
}

unsafe extern "C" fn sendv(
    ep: *mut fid_ep,
    iov: *const iovec,
    descs: *mut *mut c_void,
    iov_count: usize,
    peer: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the call contract.
    unsafe { tagged::sendv::<FI_MSG>(ep, iov, descs, iov_count, peer, 0, context) }
}

unsafe extern "C" fn sendmsg(ep: *mut fid_ep, message: *const fi_msg, flags: u64) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        let message = &*message;
        let request = Request::new(message.addr, message.context, flags, message.data);
        let memory = UserMemory::from_iov(message.msg_iov, message.iov_count)?;
        get_endpoint(ep).post_send(FI_MSG, 0, request, memory)
    })
}

unsafe extern "C" fn senddata(
    ep: *mut fid_ep,
    buffer: *const c_void,
    len: usize,
    desc: *mut c_void,
    data: u64,
    peer: fi_addr_t,
    context: *mut c_void,
) -> isize {
    // SAFETY: the call contract.
    unsafe { tagged::senddata::<FI_MSG>(ep, buffer, len, desc, data, peer, 0, context) }
}

unsafe extern "C" fn inject(ep: *mut fid_ep, buffer: *const c_void, len: usize, peer: fi_addr_t) -> isize {
    // SAFETY: the call contract.
    unsafe { tagged::inject::<FI_MSG>(ep, buffer, len, peer, 0) }
}

unsafe extern "C" fn injectdata(
    ep: *mut fid_ep,
    buffer: *const c_void,
    len: usize,
    data: u64,
    peer: fi_addr_t,
) -> isize {
    // SAFETY: the call contract.
    unsafe { tagged::injectdata::<FI_MSG>(ep, buffer, len, data, peer, 0) }
}
