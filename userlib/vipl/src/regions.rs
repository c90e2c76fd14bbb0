//! The memory registrations of one NIC handle.

use std::sync::{Arc, Mutex};

use lanai_hal::lock_mutex;
use lanai_userlib::{Adapter, Buffer, MemoryAttributes, Region};
use rustc_hash::FxHashMap;

use crate::abi::MemAttributes;
use crate::call::{Result, require};
use crate::ptag::Ptag;

struct Registration {
    region: Region,
    ptag: Arc<Ptag>,
}

type Registrations = FxHashMap<u32, Registration>;

/// The registrations, by memory handle. A region's base is the virtual address at which it starts.
#[derive(Default)]
pub(crate) struct RegionTable(Mutex<Registrations>);

fn import_attributes(attributes: &MemAttributes, ptag: &Ptag, start: usize) -> MemoryAttributes {
    let (rdma_write, rdma_read) = (attributes.rdma_write != 0, attributes.rdma_read != 0);
    MemoryAttributes { tag: ptag.tag(), rdma_write, rdma_read, base: start as u64 }
}

fn find_registration(
    registrations: &mut Registrations,
    start: usize,
    handle: u32,
) -> Result<&mut Registration> {
    let registration = registrations.get_mut(&handle);
    require(registration.filter(|registration| registration.region.attributes().base == start as u64))
}

impl RegionTable {
    /// Registers `buffer`, and returns its memory handle.
    pub(crate) fn register_buffer(
        &self,
        adapter: &Adapter,
        buffer: Buffer,
        attributes: &MemAttributes,
        ptag: Arc<Ptag>,
    ) -> Result<u32> {
        let attributes = import_attributes(attributes, &ptag, buffer.as_ptr().addr());
        let region = adapter.register(buffer, attributes)?;
        let handle = region.handle().0;
        lock_mutex(&self.0).insert(handle, Registration { region, ptag });
        Ok(handle)
    }

    pub(crate) fn deregister_region(&self, start: usize, handle: u32) -> Result {
        let mut registrations = lock_mutex(&self.0);
        find_registration(&mut registrations, start, handle)?;
        let registration = registrations.remove(&handle);
        // Dropping a region waits for the NIC, so the table is unlocked first.
        drop(registrations);
        drop(registration);
        Ok(())
    }

    pub(crate) fn deregister_all(&self) {
        let registrations = std::mem::take(&mut *lock_mutex(&self.0));
        drop(registrations);
    }

    pub(crate) fn query_attributes(&self, start: usize, handle: u32) -> Result<MemAttributes> {
        let mut registrations = lock_mutex(&self.0);
        let Registration { region, ptag } = find_registration(&mut registrations, start, handle)?;
        let MemoryAttributes { rdma_write, rdma_read, .. } = region.attributes();
        Ok(MemAttributes { ptag: ptag.handle(), rdma_write: rdma_write.into(), rdma_read: rdma_read.into() })
    }

    pub(crate) fn set_attributes(
        &self,
        start: usize,
        handle: u32,
        attributes: &MemAttributes,
        ptag: Arc<Ptag>,
    ) -> Result {
        let mut registrations = lock_mutex(&self.0);
        let registration = find_registration(&mut registrations, start, handle)?;
        registration.region.set_attributes(import_attributes(attributes, &ptag, start))?;
        registration.ptag = ptag;
        Ok(())
    }

    /// Returns the number of bytes from `address` to the end of the region, if `address` is in it.
    #[cold]
    pub(crate) fn region_len_from(&self, handle: u32, address: usize) -> Option<usize> {
        let registrations = lock_mutex(&self.0);
        let region = &registrations.get(&handle)?.region;
        let offset = address.checked_sub(region.attributes().base as usize)?;
        region.size().checked_sub(offset)
    }
}
