//! The program's mappings of BARs. The pages that the server shares are plain memory, and all others are inaccessible.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::rc::Rc;

use lanai_protocol::pci::Region;

use super::maps::intersect;
use super::mmap::MapRequest;
use crate::error::{Errno, Result, require};
use crate::vfio::device::split_position;
use crate::vfio::group::OpenDevice;

#[derive(Clone)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only x86-64 emulates accesses"))]
pub(crate) struct BarMapping {
    range: Range<usize>,
    /// The address at which offset 0 of the BAR would be, modulo the size of the address space.
    origin: usize,
    protection: c_int,
    region: Region,
    /// As in the kernel, a mapping keeps its device open.
    device: Rc<OpenDevice>,
}

#[cfg(target_arch = "x86_64")]
impl BarMapping {
    /// Returns the link, region and offset for an access of `len` bytes at `address` that needs `protection`.
    pub(crate) fn translate(
        &self,
        address: usize,
        len: usize,
        protection: c_int,
    ) -> Result<(&crate::link::Link, Region, usize)> {
        if self.protection & protection == 0 || len > self.range.end - address {
            return Err(Errno::FAULT);
        }
        Ok((self.device.device().link(), self.region, address.wrapping_sub(self.origin)))
    }
}

#[derive(Default)]
pub(crate) struct BarMappings(Vec<BarMapping>);

impl BarMappings {
    /// Executes the program's `request` to map a part of `device`.
    ///
    /// # Safety
    /// As for [`MapRequest::execute`].
    pub(crate) unsafe fn map(&mut self, device: Rc<OpenDevice>, request: MapRequest) -> Result<Range<usize>> {
        let page_size = rustix::param::page_size();
        let (index, offset) = split_position(request.offset)?;
        let layout = device.device().find_mappable_bar(index).ok_or(Errno::INVAL)?;
        require(request.has_flag(libc::MAP_SHARED) && offset.is_multiple_of(page_size))?;
        require(offset.saturating_add(request.len) as u64 <= layout.size.next_multiple_of(page_size as u64))?;
        // SAFETY: the caller's guarantee.
        let range = unsafe { request.to_reservation(request.len).execute() }?;
        self.remove(&range);
        let origin = range.start.wrapping_sub(offset);
        for (area, (file, file_offset)) in layout.areas.iter().zip(layout.file.iter().cycle()) {
            let pages =
                (area.start as usize).next_multiple_of(page_size)..area.end as usize / page_size * page_size;
            let Some(pages) = intersect(&pages, &(offset..offset + range.len())) else { continue };
            let plain_pages = MapRequest {
                address: origin.wrapping_add(pages.start),
                len: pages.len(),
                protection: request.protection,
                flags: libc::MAP_SHARED | libc::MAP_FIXED,
                fd: file.as_raw_fd(),
                offset: (file_offset + pages.start as u64) as i64,
            };
            // SAFETY: the pages are within the reservation.
            unsafe { plain_pages.execute() }?;
        }
        let (protection, region) = (request.protection, Region::Bar(index as u8));
        self.0.push(BarMapping { range: range.clone(), origin, protection, region, device });
        Ok(range)
    }

    /// Removes the parts of mappings in `range`, which has been unmapped or replaced.
    pub(crate) fn remove(&mut self, range: &Range<usize>) {
        let affected: Vec<_> =
            self.0.extract_if(.., |mapping| intersect(&mapping.range, range).is_some()).collect();
        for mapping in affected {
            let remainders = [mapping.range.start..range.start, range.end..mapping.range.end];
            let remainders = remainders.into_iter().filter(|remainder| !remainder.is_empty());
            self.0.extend(remainders.map(|range| BarMapping { range, ..mapping.clone() }));
        }
    }

    pub(crate) fn iter_devices(&self) -> impl Iterator<Item = &Rc<OpenDevice>> {
        self.0.iter().map(|mapping| &mapping.device)
    }

    pub(crate) fn find(&self, address: usize) -> Option<&BarMapping> {
        self.0.iter().find(|mapping| mapping.range.contains(&address))
    }
}
