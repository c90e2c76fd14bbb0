//! Fabrics, domains and memory regions.

use std::ffi::c_int;
use std::sync::Arc;

use lanai_userlib::{Adapter, Buffer, MemoryAttributes, ProtectionTag, Region};

use crate::devices::open_adapter;
use crate::error::{Errno, Result, require};
use crate::hints::{Hints, hint};
use crate::sys::*;

/// A fabric has no state. Its reference count keeps it from being closed while it has domains or event queues.
pub(crate) struct Fabric;

pub(crate) struct Domain {
    name: String,
    adapter: Arc<Adapter>,
    /// Keeps the peers of this domain's endpoints from accessing other domains' regions.
    protection_tag: ProtectionTag,
    api_version: u32,
    /// The `tclass` of endpoints that specify none.
    traffic_class: u32,
    mr_mode: c_int,
    process_id: u32,
    _fabric: Arc<Fabric>,
}

impl Domain {
    pub(crate) fn open(fabric: Arc<Fabric>, api_version: u32, hints: Hints<'_>) -> Result<Domain> {
        hints.validate().map_err(|_| Errno::INVALID)?;
        let name = require(hints.domain_name())?;
        let adapter = open_adapter(&name)?;
        Ok(Domain {
            name,
            protection_tag: adapter.allocate_protection_tag(),
            adapter,
            api_version,
            traffic_class: hint!(hints.domain_attr.tclass),
            mr_mode: hint!(hints.domain_attr.mr_mode),
            process_id: std::process::id(),
            _fabric: fabric,
        })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    pub(crate) fn protection_tag(&self) -> ProtectionTag {
        self.protection_tag
    }

    pub(crate) fn api_version(&self) -> u32 {
        self.api_version
    }

    pub(crate) fn traffic_class(&self) -> u32 {
        self.traffic_class
    }

    /// Returns whether this is a forked child's copy, whose adapter belongs to the parent process.
    pub(crate) fn is_inherited(&self) -> bool {
        self.process_id != std::process::id()
    }
}

pub(crate) struct MemoryRegion {
    key: u64,
    /// `None` for memory without remote access, which needs no registration.
    _region: Option<Region>,
    _domain: Arc<Domain>,
}

impl MemoryRegion {
    pub(crate) fn register(
        domain: Arc<Domain>,
        buffer: Buffer,
        access: u64,
        requested_key: u64,
    ) -> Result<MemoryRegion> {
        let uses_virtual_addresses = domain.mr_mode & (FI_MR_BASIC | FI_MR_VIRT_ADDR) != 0;
        let attributes = MemoryAttributes {
            tag: domain.protection_tag,
            rdma_write: access & FI_REMOTE_WRITE != 0,
            rdma_read: access & FI_REMOTE_READ != 0,
            base: if uses_virtual_addresses { buffer.as_ptr().addr() as u64 } else { 0 },
        };
        let (key, region) = if domain.mr_mode == 0 {
            (requested_key, None)
        } else if attributes.rdma_write || attributes.rdma_read {
            let region = domain.adapter.register(buffer, attributes)?;
            (region.handle().0.into(), Some(region))
        } else {
            // No region has the key 0, so remote access with it fails.
            (0, None)
        };
        Ok(MemoryRegion { key, _region: region, _domain: domain })
    }

    pub(crate) fn key(&self) -> u64 {
        self.key
    }
}
