//! Posted writes to remote memory, with PCI ordering: neither a later write nor an
//! interrupt becomes visible before an earlier write.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::address_space::DmaBacking;
use super::remote::{Transfer, TransferError};

/// At this many outstanding bytes, the function gets no more polls or frames.
const HIGH_WATERMARK_BYTES: usize = 4 << 20;
/// Register writes can start DMA above the high watermark. Above this limit, the function fails.
const MAX_OUTSTANDING_BYTES: usize = 2 * HIGH_WATERMARK_BYTES;
/// Charged for each write, so that the byte limits also bound the number of writes.
const WRITE_OVERHEAD_BYTES: usize = 256;

struct PostedWrite {
    transfer: Arc<Transfer>,
    /// The destination, or `None` once the write is cancelled. A local region covers exactly the written bytes.
    backing: Option<DmaBacking>,
    /// The vectors to signal when this write retires.
    interrupts: Vec<usize>,
}

/// An event that the caller of [`PostedWrites::retire`] must handle, in order.
#[derive(Debug)]
pub(crate) enum WriteEvent {
    Interrupt(usize),
    Failure(Arc<Transfer>, TransferError),
}

/// The writes of one function that are not yet known to be visible, oldest first.
#[derive(Default)]
pub(super) struct PostedWrites {
    writes: VecDeque<PostedWrite>,
    /// The number of `writes` that have been submitted. A write to local memory blocks all later writes.
    submitted_count: usize,
    outstanding_bytes: usize,
}

impl PostedWrites {
    pub(super) fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    pub(super) fn is_above_watermark(&self) -> bool {
        self.outstanding_bytes >= HIGH_WATERMARK_BYTES
    }

    /// Queues the write `transfer` to `backing`.
    pub(super) fn push(&mut self, transfer: Arc<Transfer>, backing: DmaBacking) -> Result<(), TransferError> {
        if self.outstanding_bytes >= MAX_OUTSTANDING_BYTES {
            return Err(TransferError::QueueFull);
        }
        self.outstanding_bytes += transfer.byte_count() + WRITE_OVERHEAD_BYTES;
        self.writes.push_back(PostedWrite { transfer, backing: Some(backing), interrupts: Vec::new() });
        self.submit_unblocked();
        Ok(())
    }

    /// Orders an interrupt on `vector` after the queued writes, of which there is at least one.
    pub(super) fn defer_interrupt(&mut self, vector: usize) {
        if let Some(last) = self.writes.back_mut().filter(|last| !last.interrupts.contains(&vector)) {
            last.interrupts.push(vector);
        }
    }

    /// Drops the unsubmitted writes that overlap `range`, and ignores errors of the submitted ones.
    pub(super) fn cancel(&mut self, range: RangeInclusive<u64>) {
        for write in &mut self.writes {
            let first = write.transfer.address().0;
            if first <= *range.end() && *range.start() <= first + (write.transfer.byte_count() as u64 - 1) {
                write.backing = None;
            }
        }
    }

    /// Removes the writes that have completed, and executes those that they blocked.
    pub(super) fn retire(&mut self) -> Vec<WriteEvent> {
        let mut events = Vec::new();
        while let Some(PostedWrite { transfer, backing, interrupts }) = self.writes.front() {
            if self.submitted_count > 0 {
                match transfer.result() {
                    None => break,
                    Some(Err(error)) if backing.is_some() => {
                        events.push(WriteEvent::Failure(transfer.clone(), error));
                    }
                    Some(_) => {}
                }
                self.submitted_count -= 1;
            } else if let Some((DmaBacking::Mapped(region), data)) =
                backing.as_ref().zip(transfer.write_data())
            {
                region.span().store_ascending(0, data);
            }
            events.extend(interrupts.iter().copied().map(WriteEvent::Interrupt));
            self.outstanding_bytes -= transfer.byte_count() + WRITE_OVERHEAD_BYTES;
            self.writes.pop_front();
            self.submit_unblocked();
        }
        events
    }

    fn submit_unblocked(&mut self) {
        while let Some(PostedWrite { transfer, backing: Some(DmaBacking::Remote(memory)), .. }) =
            self.writes.get(self.submitted_count)
        {
            memory.submit(transfer.clone());
            self.submitted_count += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use lanai_hal::MappedRegion;
    use lanai_protocol::BusAddr;

    use super::*;
    use crate::device::dma::remote::mock::MockMemory;

    fn push_remote(
        queue: &mut PostedWrites,
        memory: &Arc<MockMemory>,
        address: u64,
    ) -> Result<(), TransferError> {
        queue.push(Transfer::new_write(BusAddr(address), &[1; 4096]), DmaBacking::Remote(memory.clone()))
    }

    fn push_mapped(queue: &mut PostedWrites, address: u64) -> MappedRegion {
        let word = MappedRegion::new_anonymous(4096).unwrap().get(0, 4).unwrap();
        queue.push(Transfer::new_write(BusAddr(address), &[7; 4]), DmaBacking::Mapped(word.clone())).unwrap();
        word
    }

    #[test]
    fn interrupt_waits_for_all_earlier_writes_when_they_complete_out_of_order() {
        let (mut queue, memory) = (PostedWrites::default(), Arc::default());
        [0, 0x1000].into_iter().for_each(|address| push_remote(&mut queue, &memory, address).unwrap());
        queue.defer_interrupt(3);
        push_remote(&mut queue, &memory, 0x2000).unwrap();
        let submitted = memory.take_submitted();
        assert_eq!(submitted.len(), 3);

        submitted[1].complete(Ok(Vec::new()));
        assert!(queue.retire().is_empty());
        submitted[0].complete(Ok(Vec::new()));
        assert!(matches!(queue.retire()[..], [WriteEvent::Interrupt(3)]));
        assert!(!queue.is_empty());
    }

    #[test]
    fn mapped_write_keeps_its_order_between_remote_writes() {
        let (mut queue, memory) = (PostedWrites::default(), Arc::default());
        push_remote(&mut queue, &memory, 0).unwrap();
        let word = push_mapped(&mut queue, 0x1000);
        push_remote(&mut queue, &memory, 0x2000).unwrap();
        queue.retire();
        let submitted = memory.take_submitted();
        assert_eq!((submitted.len(), word.span().to_vec()), (1, vec![0; 4]));

        submitted[0].complete(Ok(Vec::new()));
        queue.retire();
        assert_eq!((memory.take_submitted().len(), word.span().to_vec()), (1, vec![7; 4]));
    }

    #[test]
    fn cancel_drops_unsubmitted_writes_and_ignores_errors_only_in_its_range() {
        let (mut queue, memory) = (PostedWrites::default(), Arc::default());
        [0, 0x1000].into_iter().for_each(|address| push_remote(&mut queue, &memory, address).unwrap());
        let word = push_mapped(&mut queue, 0x2000);
        queue.cancel(0x1000..=0x2fff);
        memory
            .take_submitted()
            .iter()
            .for_each(|write| write.complete(Err(TransferError::Rejected { errno: 14 })));
        assert!(
            matches!(&queue.retire()[..], [WriteEvent::Failure(write, _)] if write.address() == BusAddr(0))
        );
        assert!(queue.is_empty());
        assert_eq!(word.span().to_vec(), [0; 4]);
    }

    #[test]
    fn push_fails_at_the_limit_until_writes_retire() {
        let (mut queue, memory) = (PostedWrites::default(), Arc::default());
        let accepted_count = (0..10_000).take_while(|_| push_remote(&mut queue, &memory, 0).is_ok()).count();
        assert_eq!(accepted_count, MAX_OUTSTANDING_BYTES.div_ceil(4096 + WRITE_OVERHEAD_BYTES));
        assert!(queue.is_above_watermark());
        memory.take_submitted().iter().for_each(|write| write.complete(Ok(Vec::new())));
        queue.retire();
        assert!(!queue.is_above_watermark() && push_remote(&mut queue, &memory, 0).is_ok());
    }
}
