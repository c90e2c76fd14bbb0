//! One descriptor ring in host memory. The NIC owns the slots from the head up to, but not including, the tail.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::task::Poll;

use lanai_protocol::BusAddr;
use lanai_protocol::intel::descriptor::Descriptor;
use lanai_protocol::intel::{QUEUE_HEAD, QUEUE_TAIL};
use lanai_protocol::pci::Access;
use zerocopy::IntoBytes;

use super::descriptor::Posted;
use super::queue_registers::{QueueBlock, RingRegisters};
use super::rules;
use super::strict::{RingUse, Validator};
use crate::device::{DeviceContext, ReadTransaction};
use crate::stats::{QueueDirection, QueueStatus};
use crate::toolkit::RegisterFile;
use crate::trace::TraceCategory;
use crate::violation::Rule;

pub(super) const DESCRIPTOR_LEN: usize = size_of::<Descriptor>();
/// A ring's address and length are multiples of this.
const RING_ALIGNMENT: u32 = 128;
const MAX_RING_BYTES: u32 = (1 << 20) - RING_ALIGNMENT;

/// The name of a queue in reports.
#[derive(Clone, Copy)]
struct QueueName(QueueDirection, usize);

impl Display for QueueName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let direction = if self.0 == QueueDirection::Send { "send" } else { "receive" };
        write!(f, "{direction} queue {}", self.1)
    }
}

/// The progress of a running ring.
#[derive(Default)]
struct Progress {
    /// The registers as last read or written. `byte_count` is 0 while the ring is stopped.
    known: RingRegisters,
    slot_count: usize,
    head: usize,
    /// The number of slots that the NIC owns.
    owned_count: usize,
    /// Copies of the descriptors from the head on.
    fetched: Vec<Descriptor>,
    reads: ReadTransaction,
    /// The number of descriptors in the outstanding read of remote memory.
    requested_count: Option<usize>,
    /// The number of descriptors from the head on that have been traced and validated.
    validated_count: usize,
    validator: Validator,
}

pub(super) struct Ring {
    name: QueueName,
    /// The block in use, and its alias. They are equal if the queue has only one.
    blocks: [QueueBlock; 2],
    progress: Progress,
}

impl Ring {
    pub(super) fn new(direction: QueueDirection, index: usize, block_offsets: [usize; 2]) -> Ring {
        let (name, blocks) = (QueueName(direction, index), block_offsets.map(QueueBlock));
        Ring { name, blocks, progress: Progress::default() }
    }

    #[inline]
    pub(super) fn block(&self) -> QueueBlock {
        self.blocks[0]
    }

    #[inline]
    pub(super) fn is_running(&self) -> bool {
        self.progress.slot_count != 0
    }

    #[inline]
    pub(super) fn is_enabled(&self, registers: &RegisterFile) -> bool {
        self.blocks[0].is_enabled(registers) | self.blocks[1].is_enabled(registers)
    }

    #[inline]
    pub(super) fn owned_count(&self) -> usize {
        self.progress.owned_count
    }

    /// Returns the slot that is `offset` after the head. `offset` is at most the number of slots.
    #[inline]
    pub(super) fn slot_index(&self, offset: usize) -> usize {
        let Progress { head, slot_count, .. } = self.progress;
        if head + offset < slot_count { head + offset } else { head + offset - slot_count }
    }

    #[inline]
    pub(super) fn slot_address(&self, offset: usize) -> BusAddr {
        self.progress.known.base + self.slot_index(offset) * DESCRIPTOR_LEN
    }

    /// Returns the queue's name and the slot that is `offset` after the head.
    pub(super) fn describe_slot(&self, offset: usize) -> impl Display + use<> {
        let (name, slot) = (self.name, self.slot_index(offset));
        fmt::from_fn(move |f| write!(f, "{name}, slot {slot}"))
    }

    /// Stops the function because of the queue's registers.
    pub(super) fn fail(&self, context: &DeviceContext, rule: Rule, cause: impl Display) {
        context.fail(rule, format_args!("{}: {cause}", self.name));
    }

    /// Follows the queue's registers. `is_live` is true if the NIC's receiver or transmitter is enabled.
    #[inline]
    pub(super) fn poll_registers(
        &mut self,
        context: &DeviceContext,
        registers: &RegisterFile,
        is_live: bool,
    ) {
        if self.is_running() {
            let (current, is_enabled) = self.block().read_ring(registers);
            if !is_enabled || current != (RingRegisters { tail: current.tail, ..self.progress.known }) {
                self.handle_reconfiguration(context, registers, current, is_enabled, is_live);
            } else if current.tail != self.progress.known.tail {
                self.move_tail(context, current.tail);
            }
        } else if is_live && self.is_enabled(registers) {
            self.try_start(context, registers);
        }
    }

    #[cold]
    fn handle_reconfiguration(
        &mut self,
        context: &DeviceContext,
        registers: &RegisterFile,
        current: RingRegisters,
        is_enabled: bool,
        is_live: bool,
    ) {
        let (block, known) = (self.block(), self.progress.known);
        if is_enabled && !block.is_stable(registers, current) {
            return;
        }
        // A driver that disables, rewrites and enables the queue between two polls also resets the head or the tail.
        let keeps_indices =
            (current.head, current.tail) == (known.head, known.tail) && known.head | known.tail != 0;
        let has_new_head = current.head != known.head;
        if !is_enabled {
            // The real NIC clears both when the queue is enabled again, which the model would see too late.
            block.replace(registers, QUEUE_HEAD, current.head, 0);
            block.replace(registers, QUEUE_TAIL, current.tail, 0);
        } else if context.is_strict() && is_live && (keeps_indices || (has_new_head && current.head != 0)) {
            let describe = |ring: RingRegisters| {
                format!("base {}, length {}, head {}", ring.base, ring.byte_count, ring.head)
            };
            let cause = format!("changed from {} to {} while enabled", describe(known), describe(current));
            return self.fail(context, Rule::SetupWhileUp, cause);
        } else if has_new_head && self.name.0 == QueueDirection::Send {
            block.replace(registers, QUEUE_TAIL, known.tail, 0);
        }
        context.tracer().trace(TraceCategory::Ring, format_args!("{} stopped", self.name));
        self.progress = Progress::default();
        if is_live {
            self.try_start(context, registers);
        }
    }

    #[cold]
    fn try_start(&mut self, context: &DeviceContext, registers: &RegisterFile) {
        let is_configured = |block: &QueueBlock| match block.read_ring(registers) {
            (ring, true) if ring.byte_count | ring.tail != 0 && block.is_stable(registers, ring) => {
                Some(ring)
            }
            _ => None,
        };
        let Some(ring) = is_configured(&self.blocks[0]).or_else(|| {
            self.blocks.reverse();
            is_configured(&self.blocks[0])
        }) else {
            return;
        };
        let RingRegisters { base, byte_count, head, tail } = ring;
        if !base.0.is_multiple_of(RING_ALIGNMENT.into()) {
            let cause = format_args!("the ring's base {base} is not a multiple of {RING_ALIGNMENT}");
            return self.fail(context, Rule::UnalignedAddress, cause);
        }
        if !byte_count.is_multiple_of(RING_ALIGNMENT) || !(1..=MAX_RING_BYTES).contains(&byte_count) {
            let expected =
                format_args!("a multiple of {RING_ALIGNMENT} from {RING_ALIGNMENT} to {MAX_RING_BYTES}");
            let cause = format_args!("the ring's length is {byte_count} bytes; expected {expected}");
            return self.fail(context, rules::BAD_QUEUE_SETUP, cause);
        }
        self.block().replace(registers, QUEUE_HEAD, head, 0);
        let slot_count = byte_count as usize / DESCRIPTOR_LEN;
        let message = format_args!("{} started with {slot_count} slots at {base}", self.name);
        context.tracer().trace(TraceCategory::Ring, message);
        let known = RingRegisters { head: 0, tail: 0, ..ring };
        self.progress = Progress { known, slot_count, ..Progress::default() };
        self.move_tail(context, tail);
    }

    #[inline]
    fn move_tail(&mut self, context: &DeviceContext, tail: u32) {
        let Progress { head, slot_count, owned_count, .. } = self.progress;
        context.tracer().trace(TraceCategory::Doorbell, format_args!("{}: tail {tail}", self.name));
        let end = tail as usize + if (tail as usize) < head { slot_count } else { 0 };
        if tail as usize >= slot_count || end - head < owned_count {
            return self.handle_invalid_tail(context, tail);
        }
        self.progress.known.tail = tail;
        self.progress.owned_count = end - head;
    }

    #[cold]
    fn handle_invalid_tail(&mut self, context: &DeviceContext, tail: u32) {
        let Progress { known, head, slot_count, .. } = self.progress;
        if tail as usize >= slot_count {
            let cause = format_args!("the tail is {tail}, but the ring has {slot_count} slots");
            self.fail(context, Rule::IndexOutOfRange, cause);
        } else if context.is_strict() {
            let cause =
                format_args!("the tail moved from {} to {tail}, back or past the head {head}", known.tail);
            self.fail(context, Rule::RingOverrun, cause);
        } else {
            self.progress = Progress { known, head, slot_count, ..Progress::default() };
            self.move_tail(context, tail);
        }
    }

    /// Returns the descriptor at `offset` from the head if it is in local memory, without tracing the read.
    fn peek(&self, context: &DeviceContext, offset: usize) -> Option<Descriptor> {
        Some(context.dma().span(self.slot_address(offset), DESCRIPTOR_LEN, Access::READ)?.read(0))
    }

    /// Returns whether the driver has published descriptors that [`Ring::validate`] has not seen, and should.
    #[inline]
    pub(super) fn needs_validation(&self, context: &DeviceContext) -> bool {
        (context.is_strict() | context.tracer().is_tracing())
            && self.progress.validated_count < self.owned_count()
    }

    /// Traces the newly published descriptors, and in strict mode checks them.
    #[cold]
    pub(super) fn validate(&mut self, context: &DeviceContext, ring_use: RingUse) {
        for offset in self.progress.validated_count..self.owned_count() {
            let Some(descriptor) = self.peek(context, offset).filter(|_| !context.has_failed()) else {
                return;
            };
            let (location, is_last) = (self.describe_slot(offset), offset + 1 == self.owned_count());
            let message = format_args!("{location}: {}", Posted(self.name.0, descriptor));
            context.tracer().trace(TraceCategory::Ring, message);
            if context.is_strict() {
                self.progress.validator.record(context, location, ring_use, descriptor, is_last);
            }
            self.progress.validated_count += 1;
        }
    }

    /// Forgets the validated descriptors if the head is 0, where a restart of the queue between two polls leaves no
    /// change in its registers.
    pub(super) fn allow_unseen_restart(&mut self) {
        if self.progress.head == 0 {
            self.progress.validated_count = 0;
            self.progress.validator = Validator::default();
        }
    }

    /// Reads up to `count` descriptors from the head on, and returns all that have been read and not consumed.
    #[inline]
    pub(super) fn fetch(&mut self, context: &DeviceContext, count: usize) -> &[Descriptor] {
        let end = count.min(self.owned_count());
        while self.progress.fetched.len() < end && self.read_descriptors(context, end) {}
        self.fetched()
    }

    /// Extends the fetched descriptors towards `end`, up to the end of the ring. Returns whether they have arrived.
    fn read_descriptors(&mut self, context: &DeviceContext, end: usize) -> bool {
        let start = self.progress.fetched.len();
        let (slot, address) = (self.slot_index(start), self.slot_address(start));
        let location = self.describe_slot(start);
        let Progress { fetched, reads, requested_count, slot_count, .. } = &mut self.progress;
        let count = requested_count.take().unwrap_or(end - start).min(*slot_count - slot);
        fetched.resize(start + count, Descriptor::default());
        let result = reads.run(context, || context.dma().read(address, fetched[start..].as_mut_bytes()));
        match result {
            Poll::Ready(result) if context.check_dma(result, location) => return true,
            Poll::Ready(_) => {}
            Poll::Pending => *requested_count = Some(count),
        }
        fetched.truncate(start);
        false
    }

    #[inline]
    pub(super) fn fetched(&self) -> &[Descriptor] {
        &self.progress.fetched
    }

    /// Returns the fetched descriptors, which the receive path replaces with their write-backs.
    #[inline]
    pub(super) fn fetched_mut(&mut self) -> &mut [Descriptor] {
        &mut self.progress.fetched
    }

    /// In strict mode, returns `false` if one of the first `count` fetched descriptors or its send buffer has changed
    /// since it was published. Call this once for each descriptor, before its use.
    #[inline]
    pub(super) fn check_unchanged(&mut self, context: &DeviceContext, count: usize) -> bool {
        !context.is_strict()
            || (0..count).all(|offset| {
                let current = Posted(self.name.0, self.progress.fetched[offset]);
                let location = self.describe_slot(offset);
                self.progress.validator.release(context, location, current)
            })
    }

    /// Advances the head past `count` fetched descriptors.
    #[inline]
    pub(super) fn consume(&mut self, count: usize) {
        self.progress.head = self.slot_index(count);
        self.progress.owned_count -= count;
        self.progress.validated_count = self.progress.validated_count.saturating_sub(count);
        self.progress.fetched.drain(..count);
    }

    /// Prefetches the next `count` descriptors, as far as the NIC owns them, for their write-back.
    #[inline]
    pub(super) fn prefetch(&self, context: &DeviceContext, count: usize) {
        let count = count.min(self.owned_count()).min(self.progress.slot_count - self.progress.head);
        if let Some(slots) = context.dma().span(self.slot_address(0), count * DESCRIPTOR_LEN, Access::READ) {
            slots.cache_line_offsets().for_each(|offset| slots.prefetch_for_write(offset));
        }
    }

    /// Stores the head in its register.
    #[inline]
    pub(super) fn publish_head(&mut self, registers: &RegisterFile) {
        let (block, head) = (self.block(), self.progress.head as u32);
        if head != self.progress.known.head {
            block.replace(
                registers,
                QUEUE_HEAD,
                std::mem::replace(&mut self.progress.known.head, head),
                head,
            );
        }
    }

    pub(super) fn status(&self, context: &DeviceContext, max_entries: usize) -> QueueStatus {
        let decode = |offset| {
            let descriptor = self.peek(context, offset).or_else(|| self.fetched().get(offset).copied())?;
            Some((self.slot_index(offset), Posted(self.name.0, descriptor).to_string()))
        };
        QueueStatus {
            name: self.name.to_string().replace(" queue", ""),
            direction: self.name.0,
            slots: self.progress.slot_count,
            next: self.progress.head,
            depth: self.owned_count(),
            entries: (0..self.owned_count().min(max_entries)).map_while(decode).collect(),
        }
    }

    /// Describes the ring or a posted receive buffer, if it is in `range`.
    pub(super) fn find_memory_user(&self, range: &RangeInclusive<BusAddr>) -> Option<String> {
        let (name, RingRegisters { base, byte_count, .. }) = (self.name, self.progress.known);
        if self.is_running() && base <= *range.end() && *range.start() < base + byte_count as usize {
            return Some(format!("{name} has its ring at {base}"));
        }
        let buffer = self.progress.validator.receive_buffers().range(range.clone()).next()?;
        Some(format!("{name} has a buffer posted at {buffer}"))
    }
}
