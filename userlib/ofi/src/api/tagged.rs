//! The functions of `fi_tagged(3)`: tagged messages.
//!
//! `KIND` is `FI_TAGGED`, or `FI_MSG` where `fi_msg(3)` uses a function with the tag 0.

use std::ffi::c_void;

use super::returns::return_ssize;
use super::transfer::{get_endpoint, prepare_request};
use crate::buffers::UserMemory;
use crate::endpoint::Direction::{Receive, Transmit};
use crate::endpoint::{MessageKind, Request};
use crate::ffi::borrow_slice;
use crate::sys::*;

pub(super) static OPS: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: Some(recv::<FI_TAGGED>),
    recvv: Some(recvv::<FI_TAGGED>),
    recvmsg: Some(recvmsg),
    send: Some(send::<FI_TAGGED>),
    sendv: Some(sendv::<FI_TAGGED>),
    sendmsg: Some(sendmsg),
    inject: Some(inject::<FI_TAGGED>),
    senddata: Some(senddata::<FI_TAGGED>),
    injectdata: Some(injectdata::<FI_TAGGED>),
};

pub(super) unsafe extern "C" fn recv<const KIND: MessageKind>(
    ep: *mut fid_ep,
    buffer: *mut c_void,
    len: usize,
    _desc: *mut c_void,
    peer: fi_addr_t,
    tag: u64,
    ignore: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        let (endpoint, request) = prepare_request(ep, Receive, peer, context);
        endpoint.post_receive(KIND, tag, ignore, request, UserMemory::from_raw(buffer, len))
    })
}

pub(super) unsafe extern "C" fn recvv<const KIND: MessageKind>(
    ep: *mut fid_ep,
    iov: *const iovec,
    _descs: *mut *mut c_void,
    iov_count: usize,
    peer: fi_addr_t,
    tag: u64,
    ignore: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        let (endpoint, request) = prepare_request(ep, Receive, peer, context);
        endpoint.post_receive(KIND, tag, ignore, request, UserMemory::from_iov(iov, iov_count)?)
    })
}

unsafe extern "C" fn recvmsg(ep: *mut fid_ep, message: *const fi_msg_tagged, flags: u64) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        let message = &*message;
        let request = Request::new(message.addr, message.context, flags, message.data);
        if flags & FI_PEEK != 0 {
            return get_endpoint(ep).peek_message(message.tag, message.ignore, request);
        }
        let memory = UserMemory::from_iov(message.msg_iov, message.iov_count)?;
        if flags & FI_CLAIM != 0 {
            return get_endpoint(ep).receive_claimed(request, memory);
        }
        get_endpoint(ep).post_receive(FI_TAGGED, message.tag, message.ignore, request, memory)
    })
}

pub(super) unsafe extern "C" fn send<const KIND: MessageKind>(
    ep: *mut fid_ep,
    buffer: *const c_void,
    len: usize,
    _desc: *mut c_void,
    peer: fi_addr_t,
    tag: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        let (endpoint, request) = prepare_request(ep, Transmit, peer, context);
        endpoint.post_send(KIND, tag, request, UserMemory::from_raw(buffer, len))
    })
}

pub(super) unsafe extern "C" fn sendv<const KIND: MessageKind>(
    ep: *mut fid_ep,
    iov: *const iovec,
    _descs: *mut *mut c_void,
    iov_count: usize,
    peer: fi_addr_t,
    tag: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        let (endpoint, request) = prepare_request(ep, Transmit, peer, context);
        endpoint.post_send(KIND, tag, request, UserMemory::from_iov(iov, iov_count)?)
    })
}

unsafe extern "C" fn sendmsg(ep: *mut fid_ep, message: *const fi_msg_tagged, flags: u64) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        let message = &*message;
        let request = Request::new(message.addr, message.context, flags, message.data);
        let memory = UserMemory::from_iov(message.msg_iov, message.iov_count)?;
        get_endpoint(ep).post_send(FI_TAGGED, message.tag, request, memory)
    })
}

pub(super) unsafe extern "C" fn senddata<const KIND: MessageKind>(
    ep: *mut fid_ep,
    buffer: *const c_void,
    len: usize,
    _desc: *mut c_void,
    data: u64,
    peer: fi_addr_t,
    tag: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        let (endpoint, request) = prepare_request(ep, Transmit, peer, context);
        endpoint.post_send(KIND, tag, request.with_remote_data(data), UserMemory::from_raw(buffer, len))
    })
}

pub(super) unsafe extern "C" fn inject<const KIND: MessageKind>(
    ep: *mut fid_ep,
    buffer: *const c_void,
    len: usize,
    peer: fi_addr_t,
    tag: u64,
) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        get_endpoint(ep).inject_message(KIND, tag, peer, None, borrow_slice(buffer.cast(), len))
    })
}

pub(super) unsafe extern "C" fn injectdata<const KIND: MessageKind>(
    ep: *mut fid_ep,
    buffer: *const c_void,
    len: usize,
    data: u64,
    peer: fi_addr_t,
    tag: u64,
) -> isize {
    // SAFETY: the call contract.
    return_ssize(|| unsafe {
        get_endpoint(ep).inject_message(KIND, tag, peer, Some(data), borrow_slice(buffer.cast(), len))
    })
}
