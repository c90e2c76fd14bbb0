//! The parameters that libfabric's data transfer calls have in common.

use std::ffi::c_void;

use crate::ffi::Context;
use crate::sys::{FI_INJECT, FI_MSG, FI_REMOTE_CQ_DATA, fi_addr_t};

/// `FI_TAGGED` or `FI_MSG`.
pub(crate) type MessageKind = u64;

/// Returns the port's context ID for `kind`. The two kinds have different ones, so they never match each other.
#[inline(always)]
pub(super) fn to_context_id(kind: MessageKind) -> u32 {
    (kind == FI_MSG).into()
}

#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(super) peer: fi_addr_t,
    /// `None` for an inject call, whose success is never reported.
    pub(super) context: Option<Context>,
    pub(super) flags: u64,
    /// Sent only if `flags` has `FI_REMOTE_CQ_DATA`.
    data: u64,
}

impl Request {
    #[inline(always)]
    pub(crate) fn new(peer: fi_addr_t, context: *mut c_void, flags: u64, data: u64) -> Request {
        Request { peer, context: Some(context.expose_provenance()), flags, data }
    }

    pub(crate) fn for_inject(peer: fi_addr_t) -> Request {
        Request { peer, context: None, flags: FI_INJECT, data: 0 }
    }

    #[inline(always)]
    pub(crate) fn with_remote_data(self, data: u64) -> Request {
        Request { flags: self.flags | FI_REMOTE_CQ_DATA, data, ..self }
    }

    #[inline(always)]
    pub(super) fn has_flag(&self, flag: u64) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    pub(super) fn remote_data(&self) -> Option<u64> {
        self.has_flag(FI_REMOTE_CQ_DATA).then_some(self.data)
    }
}
