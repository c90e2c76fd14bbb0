//! A device model's DMA interface, which checks every access against the function's mappings.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::Poll;

use lanai_hal::Span;
use lanai_protocol::BusAddr;
use lanai_protocol::pci::Access;

use super::address_space::{DmaBacking, Mapping};
use super::error::DmaError;
use super::remote::{RemoteMemory, Transfer, TransferError};
use crate::device::context::DeviceContext;
use crate::trace::TraceCategory;
use crate::violation::Rule;

impl DeviceContext {
    /// Returns checked access to the driver's memory.
    #[inline]
    pub fn dma(&self) -> Dma<'_> {
        Dma { context: self }
    }
}

/// Checked access to the driver's memory. The mappings cannot change while this value exists.
///
/// A mapping is *local* if its memory is mapped into this process. It is *remote* if a vfio-user client supplied no
/// file descriptor, so that each transfer is a message.
#[derive(Clone, Copy)]
pub struct Dma<'a> {
    context: &'a DeviceContext,
}

impl<'a> Dma<'a> {
    /// Returns the reason why all DMA currently fails: an injected fault, or disabled bus mastering.
    #[inline]
    pub fn block_reason(self) -> Option<Rule> {
        let faults = self.context.faults();
        if faults.aborts_next_dma() {
            Some(Rule::InjectedFault)
        } else if !self.context.config().is_bus_master() {
            Some(if faults.has_rebooted() { Rule::InjectedFault } else { Rule::BusMasterOff })
        } else {
            None
        }
    }

    #[inline(always)]
    fn find_mapping(self, address: BusAddr, access: Access) -> Result<&'a Mapping, DmaError> {
        if let Some(rule) = self.block_reason() {
            return Err(DmaError { rule, address, access });
        }
        let rule = match self.context.dma_engine().address_space().find(address) {
            Some(mapping) if mapping.access.contains(access) => return Ok(mapping),
            Some(_) => Rule::ForbiddenDma,
            None => Rule::UnmappedDma,
        };
        Err(DmaError { rule, address, access })
    }

    /// Returns the mapping for a direct access. Unlike that of [`Dma::find_mapping`], the result fits in a register.
    #[inline(never)]
    fn find_direct_mapping(self, address: BusAddr, access: Access) -> Option<&'a Mapping> {
        // A direct store would become visible before the posted writes.
        if self.context.dma_engine().has_posted_writes() && access.contains(Access::WRITE) {
            return None;
        }
        self.find_mapping(address, access).ok()
    }

    /// Returns the start address and the memory of the local mapping that contains `address`.
    #[inline(always)]
    fn find_local_memory(self, address: BusAddr, access: Access) -> Option<(u64, Span<'a>)> {
        match self.find_direct_mapping(address, access)? {
            Mapping { first, backing: DmaBacking::Mapped(region), .. } => Some((*first, region.span())),
            _ => None,
        }
    }

    /// Returns direct access to `len` bytes at `address`, if they are within one local mapping and, for a write, no
    /// earlier write is outstanding. After `None`, use [`Dma::read`] or [`Dma::write`], which also report the cause.
    #[inline(always)]
    pub fn span(self, address: BusAddr, len: usize, access: Access) -> Option<Span<'a>> {
        let (first, span) = self.find_local_memory(address, access)?;
        span.get((address.0 - first) as usize, len)
    }

    /// Returns the same as [`Dma::span`], for a range that can cover several adjacent mappings. The first such
    /// call after a change of the mappings is slow. Stores to the result are not ordered after posted writes.
    #[inline(always)]
    pub fn contiguous_span(self, address: BusAddr, len: usize, access: Access) -> Option<Span<'a>> {
        match self.span(address, len, access) {
            None => self.span_across_mappings(address, len, access),
            span => span,
        }
    }

    #[cold]
    fn span_across_mappings(self, address: BusAddr, len: usize, access: Access) -> Option<Span<'a>> {
        let mapping = self.find_mapping(address, access).ok()?;
        if let DmaBacking::Mapped(region) = &mapping.backing
            && let Some(span) = region.span().get(mapping.offset_of(address), len)
        {
            return Some(span);
        }
        self.context.dma_engine().address_space().contiguous_view(address)?.span(address, len)
    }

    /// Returns a cursor for repeated accesses that are mostly within the same mapping.
    #[inline]
    pub fn cursor(self, access: Access) -> DmaCursor<'a> {
        DmaCursor { dma: self, access, cached_start: 0, cached_memory: Span::from(&mut [][..]) }
    }

    /// Splits `len` bytes at `start` at the mapping boundaries. Calls `visit` with the mapping, the bus address and
    /// the offsets from `start` of each chunk.
    fn for_each_chunk(
        self,
        start: BusAddr,
        len: usize,
        access: Access,
        mut visit: impl FnMut(&Mapping, BusAddr, Range<usize>) -> Result<(), Rule>,
    ) -> Result<(), DmaError> {
        let mut offset = 0;
        while offset < len {
            let address = start + offset;
            let mapping = self.find_mapping(address, access)?;
            let last_in_chunk = (mapping.last - address.0).min((len - offset - 1) as u64);
            let end = offset + last_in_chunk as usize + 1;
            visit(mapping, address, offset..end).map_err(|rule| DmaError { rule, address, access })?;
            offset = end;
        }
        Ok(())
    }

    /// Checks that `len` bytes at `address` permit `access`, without accessing them.
    ///
    /// # Errors
    ///
    /// Fails if DMA is [blocked](Dma::block_reason), or if part of the range is unmapped or lacks the permission.
    pub fn check(self, address: BusAddr, len: usize, access: Access) -> Result<(), DmaError> {
        self.for_each_chunk(address, len, access, |_, _, _| Ok(()))
    }

    /// Returns whether `address` is in a remote mapping.
    pub fn is_remote(self, address: BusAddr) -> bool {
        let mapping = self.context.dma_engine().address_space().find(address);
        matches!(mapping, Some(Mapping { backing: DmaBacking::Remote(_), .. }))
    }

    /// Fills `data` from `address`. Remote memory can be read only in a
    /// [`ReadTransaction`](crate::device::ReadTransaction).
    ///
    /// # Errors
    ///
    /// Fails for the same reasons as [`Dma::check`], and if a remote read is outstanding or has failed.
    pub fn read(self, address: BusAddr, data: &mut [u8]) -> Result<(), DmaError> {
        self.context
            .tracer()
            .trace(TraceCategory::Dma, format_args!("read {} bytes at {address}", data.len()));
        self.for_each_chunk(address, data.len(), Access::READ, |mapping, start, range| {
            match &mapping.backing {
                DmaBacking::Remote(memory) => self.read_remote(&**memory, start, &mut data[range]),
                DmaBacking::Mapped(region) => {
                    region.span().read_bytes(mapping.offset_of(start), &mut data[range]);
                    Ok(())
                }
            }
        })
    }

    /// Fills `data` from local memory at `address`, without a trace message or a violation. Remote memory is an error.
    pub(crate) fn peek(self, address: BusAddr, data: &mut [u8]) -> Result<(), DmaError> {
        self.for_each_chunk(address, data.len(), Access::READ, |mapping, start, range| {
            let DmaBacking::Mapped(region) = &mapping.backing else { return Err(Rule::UnsharedMemory) };
            region.span().read_bytes(mapping.offset_of(start), &mut data[range]);
            Ok(())
        })
    }

    #[cold]
    fn read_remote(self, memory: &dyn RemoteMemory, address: BusAddr, data: &mut [u8]) -> Result<(), Rule> {
        let attempt = self.context.dma_engine().read_attempt();
        if !attempt.is_active() {
            let cause = "the mapping has no file descriptor, and the device model uses no ReadTransaction";
            self.context.fail(Rule::UnsharedMemory, format_args!("cannot read from {address}: {cause}"));
            return Err(Rule::UnsharedMemory);
        }
        let chunk_size = memory.max_transfer_size();
        let mut result = Ok(());
        for (index, chunk) in data.chunks_mut(chunk_size).enumerate() {
            let start = address + index * chunk_size;
            match attempt.read(memory, start, chunk) {
                Poll::Ready(Ok(())) => {}
                Poll::Pending => result = Err(Rule::UnsharedMemory),
                Poll::Ready(Err(error)) => {
                    self.context.fail_transfer(&Transfer::new_read(start, chunk.len()), error);
                    return Err(error.rule());
                }
            }
        }
        result
    }

    /// Stores `data` at `address`, ordered after all earlier writes. A write to remote memory is posted: if it fails
    /// later, the function is stopped at that time.
    ///
    /// # Errors
    ///
    /// Fails for the same reasons as [`Dma::check`], and if the queue of posted writes is full.
    pub fn write(self, address: BusAddr, data: &[u8]) -> Result<(), DmaError> {
        self.context
            .tracer()
            .trace(TraceCategory::Dma, format_args!("write {} bytes at {address}", data.len()));
        let engine = self.context.dma_engine();
        self.for_each_chunk(address, data.len(), Access::WRITE, |mapping, start, range| {
            match &mapping.backing {
                DmaBacking::Mapped(region) if !engine.has_posted_writes() => {
                    region.span().write_bytes(mapping.offset_of(start), &data[range]);
                    Ok(())
                }
                _ => engine.post_write(mapping, start, &data[range]).map_err(TransferError::rule),
            }
        })
    }

    /// Stores `word` at `address` atomically, ordered after all earlier writes.
    ///
    /// # Errors
    ///
    /// Fails for the same reasons as [`Dma::write`], and if a local `address` is not 4-byte aligned.
    #[inline]
    pub fn write_word(self, address: BusAddr, word: [u8; 4]) -> Result<(), DmaError> {
        self.cursor(Access::WRITE).write_word(address, word)
    }
}

impl<'a> lanai_transport::AddressSpace for Dma<'a> {
    type Slice = Span<'a>;

    #[inline(always)]
    fn readable_slice(self, address: BusAddr, len: usize) -> Option<Span<'a>> {
        self.contiguous_span(address, len, Access::READ)
    }

    #[inline(always)]
    fn writable_slice(self, address: BusAddr, len: usize) -> Option<Span<'a>> {
        self.contiguous_span(address, len, Access::READ_WRITE)
    }
}

/// Translates bus addresses, and caches the most recently used mapping.
///
/// Create a new cursor after a [`Dma::write`]. A store through the cached mapping is not ordered after that write.
pub struct DmaCursor<'a> {
    dma: Dma<'a>,
    access: Access,
    cached_start: u64,
    cached_memory: Span<'a>,
}

impl<'a> DmaCursor<'a> {
    /// Returns the same as [`Dma::span`].
    #[inline(always)]
    pub fn span(&mut self, address: BusAddr, len: usize) -> Option<Span<'a>> {
        if let Some(span) = self.cached_memory.get(address.0.wrapping_sub(self.cached_start) as usize, len) {
            return Some(span);
        }
        std::hint::cold_path();
        (self.cached_start, self.cached_memory) = self.dma.find_local_memory(address, self.access)?;
        self.cached_memory.get((address.0 - self.cached_start) as usize, len)
    }

    /// Stores `word` at `address` atomically, ordered after all earlier writes.
    ///
    /// # Errors
    ///
    /// Fails for the same reasons as [`Dma::write_word`].
    #[inline]
    pub fn write_word(&mut self, address: BusAddr, word: [u8; 4]) -> Result<(), DmaError> {
        match self.span(address, 4).filter(|_| self.access.contains(Access::WRITE)) {
            Some(span) if span.as_ptr().addr().get().is_multiple_of(4) => {
                span.atomic::<AtomicU32>(0).store(u32::from_ne_bytes(word), Ordering::Release);
                Ok(())
            }
            Some(_) => Err(DmaError { rule: Rule::UnalignedAddress, address, access: Access::WRITE }),
            None => {
                self.cached_memory = Span::from(&mut [][..]);
                self.dma.write(address, &word)
            }
        }
    }
}
