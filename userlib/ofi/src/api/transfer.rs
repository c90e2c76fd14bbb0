//! The conversion of an `fid_ep` pointer to its endpoint, for the data transfer functions.

use std::ffi::c_void;
use std::sync::Arc;

use crate::endpoint::{Direction, Endpoint, Request};
use crate::sys::{FI_REMOTE_CQ_DATA, fi_addr_t, fid_ep};

/// An endpoint's C structure, followed by a direct reference to the endpoint for the data path.
#[repr(C)]
pub(super) struct EndpointHeader {
    ep: fid_ep,
    endpoint: Arc<Endpoint>,
}

impl EndpointHeader {
    pub(super) fn new(ep: fid_ep, endpoint: Arc<Endpoint>) -> EndpointHeader {
        EndpointHeader { ep, endpoint }
    }
}

/// # Safety
/// `ep` is an endpoint of this provider that stays open during `'a`.
#[inline(always)]
pub(super) unsafe fn get_endpoint<'a>(ep: *mut fid_ep) -> &'a Endpoint {
    // SAFETY: guaranteed by the caller. Every endpoint starts with an `EndpointHeader`.
    unsafe { &(*ep.cast::<EndpointHeader>()).endpoint }
}

/// Returns the endpoint, and the request for a call that has no `flags` parameter.
///
/// # Safety
/// As for [`get_endpoint`].
#[inline(always)]
pub(super) unsafe fn prepare_request<'a>(
    ep: *mut fid_ep,
    direction: Direction,
    peer: fi_addr_t,
    context: *mut c_void,
) -> (&'a Endpoint, Request) {
    // SAFETY: guaranteed by the caller.
    let endpoint = unsafe { get_endpoint(ep) };
    let flags = endpoint.bindings().default_flags(direction) & !FI_REMOTE_CQ_DATA;
    (endpoint, Request::new(peer, context, flags, 0))
}
