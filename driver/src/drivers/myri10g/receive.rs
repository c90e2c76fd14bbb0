//! The small and big receive rings, and their common completion ring.

use std::sync::atomic::{AtomicU32, Ordering};

use lanai_hal::{Barrier, Ring, RingView};
use lanai_protocol::checksum::Sum;
use lanai_protocol::myri10g::{Completion, ReceiveEntry};
use zerocopy::transmute;

use super::fifo::Fifo;
use crate::buffer::packet::{Packet, PacketMetadata};
use crate::buffer::pool::{Buffer, Pool, SizeClass};
use crate::{Error, Result};

pub(super) struct BufferRing {
    ring: Ring<ReceiveEntry>,
    size_class: SizeClass,
    /// The number of buffers to keep posted.
    fill_level: usize,
    head: u32,
    posted: Fifo<Buffer>,
}

impl BufferRing {
    /// Buffers are posted in multiples of this number, which is one cache line of entries.
    const REFILL_BATCH: usize = 8;

    pub(super) fn new(ring: Ring<ReceiveEntry>, size_class: SizeClass, fill_level: usize) -> BufferRing {
        let fill_level = fill_level.min(ring.slot_count());
        BufferRing { ring, size_class, fill_level, head: 0, posted: Fifo::new(fill_level) }
    }

    #[inline]
    fn refill(&mut self, pool: &mut Pool, barrier: Barrier) {
        let missing_count = self.fill_level - self.posted.len();
        if missing_count >= Self::REFILL_BATCH {
            self.post_buffers(missing_count - missing_count % Self::REFILL_BATCH, pool, barrier);
        }
    }

    /// Posts up to `count` buffers. The NIC consumes entries in order, so making the first one valid last publishes
    /// them all.
    fn post_buffers(&mut self, count: usize, pool: &mut Pool, barrier: Barrier) {
        let (ring, first, dma_range) = (self.ring.view(), self.head, pool.dma_range());
        let (mut posted, mut first_entry) = (0, ReceiveEntry::EMPTY);
        while posted < count {
            let slots = self.posted.vacant_slots(count - posted);
            let (run, run_start) = (pool.allocate_run(self.size_class, slots.len()), posted);
            for (buffer, slot) in run.zip(slots) {
                let mut entry = ReceiveEntry::new(dma_range.bus_address_of(&buffer));
                if posted == 0 {
                    first_entry = entry;
                    entry = entry.to_unpublished();
                }
                ring.slot(first.wrapping_add(posted as u32)).write(0, &entry);
                // The slot is empty, and `forget` omits the test for a value to drop.
                std::mem::forget(slot.replace(buffer));
                posted += 1;
            }
            self.posted.commit(posted - run_start);
            if posted == run_start {
                break;
            }
        }
        self.head = first.wrapping_add(posted as u32);
        if posted > 0 {
            let [_, commit_word]: [u32; 2] = transmute!(first_entry);
            barrier.order_stores();
            ring.slot(first).register(ReceiveEntry::COMMIT_WORD_OFFSET).write(commit_word);
            barrier.order_stores();
            self.ring.prefetch(self.head, posted as u32, true);
        }
    }
}

/// The receive buffer settings with which the firmware was configured.
#[derive(Clone, Copy)]
pub(super) struct BufferLayout {
    /// The length of the longest frame for the small ring.
    pub(super) max_small_len: usize,
    /// The number of bytes before the frame in its buffer.
    pub(super) pad: usize,
}

pub(super) struct Receiver {
    small: BufferRing,
    big: BufferRing,
    completions: Ring<Completion>,
    layout: BufferLayout,
    barrier: Barrier,
    next_completion: u32,
}

impl Receiver {
    /// The most frames that one `receive_run` call returns.
    const MAX_RUN_LEN: usize = 64;

    pub(super) fn new(
        small: BufferRing,
        big: BufferRing,
        completions: Ring<Completion>,
        layout: BufferLayout,
        barrier: Barrier,
    ) -> Receiver {
        Receiver { small, big, completions, layout, barrier, next_completion: 0 }
    }

    #[inline]
    pub(super) fn has_frames(&self) -> bool {
        // The prefetch overlaps the cache miss on a small frame with the miss on its completion.
        if let Some(buffer) = self.small.posted.first() {
            buffer.prefetch_for_read();
        }
        peek_completion(self.completions.view(), self.next_completion).len != 0
    }

    pub(super) fn receive(&mut self, packets: &mut Vec<Packet>, limit: usize) -> Result<()> {
        let mut received_count = 0;
        while received_count < limit {
            let len = usize::from(peek_completion(self.completions.view(), self.next_completion).len.get());
            if len == 0 {
                break;
            }
            let run_len = self.receive_run(packets, limit - received_count, len);
            if run_len == 0 {
                let expected = "a length that fits a posted buffer";
                return Err(Error::device_protocol("the length in a receive completion", len, expected));
            }
            received_count += run_len;
        }
        if received_count == limit {
            self.completions.prefetch(self.next_completion, limit.min(Self::MAX_RUN_LEN) as u32 + 1, true);
        }
        Ok(())
    }

    /// Receives consecutive frames from the same ring as the first, whose length is `first_len`, and returns their
    /// number.
    #[inline]
    fn receive_run(&mut self, packets: &mut Vec<Packet>, limit: usize, first_len: usize) -> usize {
        let BufferLayout { max_small_len, pad } = self.layout;
        let (completions, first) = (self.completions.view(), self.next_completion);
        let (ring, min_len) = if first_len <= max_small_len {
            (&mut self.small, 1)
        } else {
            (&mut self.big, max_small_len + 1)
        };
        let valid_len_count = ring.size_class.capacity() - pad + 1 - min_len;
        let buffers = ring.posted.oldest_slots(limit.min(Self::MAX_RUN_LEN));
        let (mut copies, mut run_len) = ([Completion::default(); Self::MAX_RUN_LEN], 0);
        for (copy, buffer) in copies.iter_mut().zip(&*buffers) {
            let counter = first.wrapping_add(run_len as u32);
            *copy = peek_completion(completions, counter);
            if usize::from(copy.len.get()).wrapping_sub(min_len) >= valid_len_count {
                break;
            }
            if let Some(buffer) = buffer {
                buffer.prefetch_for_write();
            }
            completions.slot(counter).atomic::<AtomicU32>(0).store(0, Ordering::Relaxed);
            run_len += 1;
        }
        self.barrier.order_loads();
        packets.extend(copies[..run_len].iter().zip(buffers).map(move |(completion, buffer)| {
            let buffer = buffer.take().expect("oldest_slots returns only occupied slots").skip(pad);
            Packet::new(buffer, completion.len.get().into(), PacketMetadata::RxSum(Sum(completion.sum.get())))
        }));
        ring.posted.release(run_len);
        self.next_completion = first.wrapping_add(run_len as u32);
        run_len
    }

    #[inline]
    pub(super) fn refill(&mut self, pool: &mut Pool) {
        self.small.refill(pool, self.barrier);
        self.big.refill(pool, self.barrier);
    }
}

#[inline]
fn peek_completion(completions: RingView<'_, Completion>, counter: u32) -> Completion {
    transmute!(completions.slot(counter).atomic::<AtomicU32>(0).load(Ordering::Relaxed))
}
