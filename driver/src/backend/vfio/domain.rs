//! The DMA address space of one IOMMU group. The kernel allows a group to be opened only once, so its functions share
//! the space.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::{fs, io};

use lanai_hal::{IovaAllocator, MappedRegion, ProcessLocal, lock_mutex};
use lanai_protocol::BusAddr;
use lanai_protocol::pci::Access;
use rustix::process::{Resource, getrlimit};
use vfio_ioctls::{VfioContainer, VfioDevice, VfioError};

use super::ioctl;
use crate::pci::{Function, Host, HostSetupError, PciAddress};
use crate::{Error, Result};

/// The hugepage size that x86-64 and aarch64 have in common.
pub(super) const HUGEPAGE_SIZE: usize = 2 << 20;

static DOMAINS: Mutex<BTreeMap<u32, Weak<Domain>>> = Mutex::new(BTreeMap::new());
/// Bytes mapped in all domains. The kernel counts them against one limit for the process.
static LOCKED_BYTES: AtomicU64 = AtomicU64::new(0);

struct Domain {
    container: ProcessLocal<Arc<VfioContainer>>,
    iova_allocator: Mutex<IovaAllocator>,
    mapping_count: AtomicUsize,
    members: Mutex<BTreeSet<PciAddress>>,
}

/// An open function and its membership of a domain.
pub(super) struct DomainMember {
    // Declared before `device`, which owns the group's file descriptor.
    _group_file: Option<ProcessLocal<RawFd>>,
    // Declared before `membership`, so that the group file is closed before another thread can find the domain dropped
    // and reopen it.
    pub(super) device: ProcessLocal<VfioDevice>,
    /// See [`DomainMember::prepare_for_removal`].
    removal_guard: Option<OwnedFd>,
    membership: GroupMembership,
}

struct GroupMembership {
    domain: Arc<Domain>,
    address: PciAddress,
}

impl Drop for GroupMembership {
    fn drop(&mut self) {
        lock_mutex(&self.domain.members).remove(&self.address);
    }
}

impl DomainMember {
    /// Opens the function, in the domain of its group if this process has one already.
    pub(super) fn open(function: &Function) -> Result<DomainMember> {
        let (address, group) = (function.address(), function.iommu_group()?);
        let convert_error = |error| convert_open_error(error, address, group);
        let mut domains = lock_mutex(&DOMAINS);
        let existing = domains.get(&group).and_then(Weak::upgrade);
        let container = match &existing {
            Some(domain) if lock_mutex(&domain.members).contains(&address) => {
                return Err(Error::InUse { device: address.to_string() });
            }
            Some(domain) => Arc::clone(&domain.container),
            None => Arc::new(VfioContainer::new(None).map_err(convert_error)?),
        };
        let device = VfioDevice::new(function.path(), container.clone(), false).map_err(convert_error)?;
        let device = ProcessLocal::new(device)?;
        let group_file = find_group_file(group).map(ProcessLocal::new).transpose()?;
        let domain = existing.map_or_else(|| Domain::new(container), Ok)?;
        domains.insert(group, Arc::downgrade(&domain));
        lock_mutex(&domain.members).insert(address);
        Ok(DomainMember {
            _group_file: group_file,
            device,
            removal_guard: None,
            membership: GroupMembership { domain, address },
        })
    }

    /// Delays a pending removal until `device` has been dropped. Its destructor closes the device file, then
    /// reads the function's sysfs directory, and panics if the kernel has deleted that in between.
    pub(super) fn prepare_for_removal(&mut self) {
        self.removal_guard = ioctl::device_fd(&self.device).try_clone_to_owned().ok();
    }

    /// Maps `memory` for DMA with `access`, and returns its bus address.
    pub(super) fn map(&self, memory: &MappedRegion, access: Access) -> Result<BusAddr> {
        let (domain, len) = (&self.membership.domain, memory.len());
        // The IOMMU uses its own large pages only where both addresses are aligned to them.
        let alignment = if len >= HUGEPAGE_SIZE { HUGEPAGE_SIZE } else { rustix::param::page_size() };
        let address = lock_mutex(&domain.iova_allocator).allocate(len, alignment)?;
        let Err(error) = ioctl::map_dma(&domain.container, address, memory, access) else {
            LOCKED_BYTES.fetch_add(len as u64, Relaxed);
            domain.mapping_count.fetch_add(1, Relaxed);
            return Ok(address);
        };
        lock_mutex(&domain.iova_allocator).free(address, len);
        let needed = LOCKED_BYTES.load(Relaxed) + len as u64;
        Err(match getrlimit(Resource::Memlock).current {
            Some(limit) if error.kind() == io::ErrorKind::OutOfMemory && needed > limit => {
                HostSetupError::Memlock { limit, needed }.into()
            }
            _ if error.kind() == io::ErrorKind::StorageFull => {
                HostSetupError::DmaEntryLimit { limit: domain.mapping_count.load(Relaxed) }.into()
            }
            _ => Error::system(format!("map {len} bytes for DMA"))(error),
        })
    }

    /// Removes a mapping that [`DomainMember::map`] created.
    pub(super) fn unmap(&self, address: BusAddr, len: usize) -> Result<()> {
        let domain = &self.membership.domain;
        let result = domain.container.vfio_dma_unmap(address.0, len).map_err(io::Error::other);
        result.map_err(Error::system("unmap DMA memory"))?;
        LOCKED_BYTES.fetch_sub(len as u64, Relaxed);
        domain.mapping_count.fetch_sub(1, Relaxed);
        lock_mutex(&domain.iova_allocator).free(address, len);
        Ok(())
    }
}

impl Domain {
    /// Creates the domain of `container`, which must hold a group already, because only then does it have an IOMMU.
    fn new(container: Arc<VfioContainer>) -> Result<Arc<Domain>> {
        let ranges =
            ioctl::query_iova_ranges(&container).map_err(Error::system("read the IOMMU's IOVA ranges"))?;
        // Low addresses stay unmapped, so that DMA through a zeroed descriptor faults.
        let ranges = ranges.into_iter().map(|range| range.start.max(HUGEPAGE_SIZE as u64)..range.end);
        let iova_allocator = IovaAllocator::new(ranges.filter(|range| !range.is_empty()));
        Ok(Arc::new(Domain {
            container: ProcessLocal::new(container)?,
            iova_allocator: Mutex::new(iova_allocator),
            mapping_count: 0.into(),
            members: Mutex::default(),
        }))
    }
}

/// Finds the file descriptor of `group`, which `vfio-ioctls` does not expose. Without `/proc` a
/// forked child keeps it, and the group stays busy until the child exits.
fn find_group_file(group: u32) -> Option<RawFd> {
    let group_path = Host::default().group_file(group);
    let mut entries = fs::read_dir("/proc/self/fd").ok()?.flatten();
    let entry = entries.find(|entry| fs::read_link(entry.path()).is_ok_and(|target| target == group_path))?;
    entry.file_name().to_str()?.parse().ok()
}

fn convert_open_error(error: VfioError, address: PciAddress, group: u32) -> Error {
    match error {
        VfioError::OpenGroup(cause, _) if cause.kind() == io::ErrorKind::ResourceBusy => {
            HostSetupError::GroupBusy { address, group_file: Host::default().group_file(group) }.into()
        }
        VfioError::VfioExtension => HostSetupError::NoIommuDriver.into(),
        VfioError::ContainerSetIOMMU(cause) if cause.errno() == libc::EPERM => {
            HostSetupError::NoInterruptRemapping.into()
        }
        other => Error::system(format!("open {address} through VFIO"))(io::Error::other(other)),
    }
}
