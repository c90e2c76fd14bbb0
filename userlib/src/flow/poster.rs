//! Conversion of operations to work entries, within the budget of the engine's send buffer.
//!
//! A payload that is not DMA-mapped is copied into the work entry if it is small, and otherwise into a bounce buffer.

use lanai_hal::Span;
use lanai_transport::{Cause, FlowId, MAX_CHUNK, Payload, SendBufferBudget, work};

use super::operation::{CompletionAction, InFlight, Source, Transfer};
use crate::buffer::extent::Extent;
use crate::buffer::owned::Buffer;
use crate::channel::CommandChannel;
use crate::memory::registry::MemoryRegistry;

/// Maximum length of an unmapped payload that is copied into its work entry although a bounce buffer is available.
const MAX_INLINE_TRANSFER_LEN: usize = 1024;

/// The accounting that all flows share.
#[derive(Default)]
pub(super) struct SendResources {
    pub(super) budget: SendBufferBudget,
    /// Whether a bounce buffer allocation has failed since the last periodic scan. No other is tried until the next.
    pub(super) has_allocation_failed: bool,
}

/// The borrows that a flow needs in order to post operations.
pub(super) struct Poster<'a> {
    pub(super) channel: &'a mut CommandChannel,
    pub(super) memory: &'a MemoryRegistry,
    pub(super) resources: &'a mut SendResources,
}

impl Poster<'_> {
    /// Posts as much of `transfer` as fits in one operation. Returns that operation, and the rest of the transfer.
    #[inline]
    pub(super) fn post_transfer(
        &mut self,
        flow: FlowId,
        mut transfer: Transfer,
    ) -> (InFlight, Option<Transfer>) {
        let payload = match transfer.source {
            Source::Memory(extent) => extent,
            Source::Region { key, endpoint, offset, len } => {
                let region = self.memory.resolve_remote_read(key, endpoint);
                region.and_then(|region| region.get(offset, len)).unwrap_or_else(|| {
                    transfer.header = transfer.header.with_error(Cause::RemoteProtection);
                    Extent::EMPTY
                })
            }
        };
        if let source @ Some(_) = payload.bus_address() {
            let len = payload.len() as u32;
            self.channel.post(work::Transfer { source, flow, len, operation: transfer.header });
            return (InFlight::for_transfer(&transfer, 0, None), None);
        }
        let operation = self.post_copy(flow, transfer, payload.span());
        let posted_len = operation.copied_len as usize;
        let Some(rest) = payload.get(posted_len, payload.len() - posted_len).filter(|rest| rest.len() != 0)
        else {
            return (operation, None);
        };
        let source = match transfer.source {
            Source::Memory(_) => Source::Memory(rest),
            Source::Region { key, endpoint, offset, .. } => {
                Source::Region { key, endpoint, offset: offset + posted_len, len: rest.len() }
            }
        };
        let header = transfer.header.advance(operation.copied_len);
        (operation, Some(Transfer { header, source, ..transfer }))
    }

    /// Posts a copy of the start of `payload` as one operation of `transfer`, whose own source is ignored.
    #[inline]
    pub(super) fn post_copy(&mut self, flow: FlowId, mut transfer: Transfer, payload: Span<'_>) -> InFlight {
        let max_inline_len = self.resources.budget.max_inline_len();
        let chunk_len = payload.len().min(MAX_CHUNK);
        let needs_bounce_buffer = chunk_len > max_inline_len.min(MAX_INLINE_TRANSFER_LEN);
        let bounce_buffer = if needs_bounce_buffer { self.allocate_bounce_buffer(chunk_len) } else { None };
        let len = if bounce_buffer.is_some() { chunk_len } else { chunk_len.min(max_inline_len) };
        if len < payload.len() {
            transfer.header = transfer.header.with_more_fragments();
            transfer.action = match transfer.action {
                CompletionAction::ReportLoss => CompletionAction::ReportLoss,
                _ => CompletionAction::None,
            };
        }
        let entry = work::Transfer { source: None, flow, len: len as u32, operation: transfer.header };
        match &bounce_buffer {
            Some(buffer) => {
                // SAFETY: the returned `InFlight` owns the bounce buffer until the engine has released it.
                #[allow(unsafe_code)]
                let extent = unsafe { buffer.extent(self.memory.address_space()) };
                extent.span().copy_from(payload.at(0, len));
                self.channel.post(work::Transfer { source: extent.bus_address(), ..entry });
            }
            None => self.channel.post_with_payload(entry, Payload::Shared(payload.at(0, len))),
        }
        InFlight::for_transfer(&transfer, len, bounce_buffer)
    }

    /// Returns `None` if no more DMA memory can be mapped. Payloads are then sent inside work entries, which is slower.
    fn allocate_bounce_buffer(&mut self, len: usize) -> Option<Buffer> {
        if self.resources.has_allocation_failed {
            return None;
        }
        let allocator = self.memory.allocator();
        let result = allocator.allocate(len);
        if let Err(error) = &result {
            log::debug!(
                "{}: cannot allocate a bounce buffer of {len} bytes: {error}",
                allocator.device_name()
            );
            self.resources.has_allocation_failed = true;
        }
        result.ok()
    }
}
