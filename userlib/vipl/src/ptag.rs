//! Protection tags and their handles.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use lanai_userlib::{Adapter, ProtectionTag};

use crate::abi::{Handle, ReturnCode};
use crate::call::Result;
use crate::handle::HandleTable;

static PTAGS: HandleTable<Ptag> = HandleTable::new();

/// A protection tag. Each region and VI that uses it holds an `Arc`, which prevents `VipDestroyPtag`.
pub(crate) struct Ptag {
    handle: Handle,
    nic: Handle,
    tag: ProtectionTag,
}

impl Ptag {
    pub(crate) fn handle(&self) -> Handle {
        self.handle
    }

    pub(crate) fn tag(&self) -> ProtectionTag {
        self.tag
    }
}

/// The protection tags of one NIC handle.
pub(crate) struct NicPtags {
    nic: Handle,
    /// The tag that a null `Ptag` selects. `VipCreatePtag` also returns it first, because programs for cLAN register
    /// memory with a tag and then access it through VIs that have none.
    default_tag: ProtectionTag,
    is_default_allocated: AtomicBool,
}

impl NicPtags {
    pub(crate) fn new(nic: Handle, adapter: &Adapter) -> NicPtags {
        let default_tag = adapter.allocate_protection_tag();
        NicPtags { nic, default_tag, is_default_allocated: AtomicBool::new(false) }
    }

    pub(crate) fn create_ptag(&self, adapter: &Adapter) -> Result<Handle> {
        let is_first = !self.is_default_allocated.swap(true, Ordering::Relaxed);
        let tag = if is_first { self.default_tag } else { adapter.allocate_protection_tag() };
        PTAGS.insert_with(|handle| Ok(Ptag { handle, nic: self.nic, tag }))
    }

    pub(crate) fn acquire_ptag(&self, handle: Handle) -> Result<Arc<Ptag>> {
        if handle == Handle::NULL {
            return Ok(Arc::new(Ptag { handle, nic: self.nic, tag: self.default_tag }));
        }
        PTAGS.get(handle).ok().filter(|ptag| ptag.nic == self.nic).ok_or(ReturnCode::InvalidPtag)
    }

    pub(crate) fn destroy_ptag(&self, handle: Handle) -> Result {
        match PTAGS.read().find(handle)? {
            ptag if ptag.nic != self.nic => return Err(ReturnCode::InvalidParameter),
            ptag if Arc::strong_count(ptag) != 1 => return Err(ReturnCode::Resource),
            _ => {}
        }
        PTAGS.remove(handle).map(drop)
    }

    pub(crate) fn destroy_all(&self) {
        PTAGS.remove_matching(|ptag| ptag.nic == self.nic);
    }
}
