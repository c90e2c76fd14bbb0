//! Strict-mode validation and tracing of what the driver posts, in a separate pass before the data path.
//!
//! A real NIC accepts most of these errors, and corrupts data much later.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::sync::atomic::Ordering::Acquire;

use lanai_hal::{MappedRegion, PAGE_SIZE};
use lanai_protocol::BusAddr;
use lanai_protocol::ethernet::MIN_FRAME;
use lanai_protocol::myri10g::{Command, MAX_SEND_DESCRIPTORS, SendDescriptor, SendFlags, TOKEN};
use lanai_protocol::pci::Access;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::rings::{ReceiveRing, SendRing, SramRing};
use super::rules;
use super::settings::Settings;
use super::sram::{self, Token};
use crate::device::DeviceContext;
use crate::toolkit::OwnedDescriptors;
use crate::trace::TraceCategory;
use crate::violation::Rule;

/// The fill byte of free send slots in strict mode. It forms no plausible address or length.
const POISON: u8 = 0xde;
/// The commands that change addresses or sizes that a running data path uses.
const COMMANDS_FORBIDDEN_WHILE_UP: [Command; 6] = [
    Command::SET_COMPLETION_RING,
    Command::SET_COMPLETION_SIZE,
    Command::SET_BIG_SIZE,
    Command::SET_SMALL_SIZE,
    Command::SET_BUFFERS_PER_FRAME,
    Command::ENABLE_SLICES,
];

/// Returns whether the validation pass runs, which tracing also needs.
#[inline]
pub(super) fn is_enabled(context: &DeviceContext) -> bool {
    context.is_strict() | context.tracer().is_tracing()
}

fn poison_slot(ring: &SendRing, index: u32) {
    ring.slots().slot(index).at(0, SendDescriptor::COMMIT_WORD_OFFSET).fill(POISON);
}

/// Checks the published descriptor at `offset` from the head for errors that the data path does not detect.
fn find_descriptor_violation(ring: &SendRing, offset: usize) -> Option<(Rule, String)> {
    let first = ring.peek(offset);
    let address_words = [first.address().high(), first.address().low()];
    if address_words.contains(&u32::from_ne_bytes([POISON; 4])) || first.len.to_bytes() == [POISON; 2] {
        return Some((
            Rule::HalfWrittenRequest,
            "its flags were written before its address and length".into(),
        ));
    }
    if first.reserved != 0 || SendFlags::from_bits(first.flags).is_none() {
        return Some((Rule::ReservedBits, "byte 12 and the flags 0xc0 must be zero".into()));
    }
    let count = usize::from(first.count);
    let starts_frame = first.flags().contains(SendFlags::PLAIN | SendFlags::FIRST)
        && !first.flags().contains(SendFlags::TSO_PAYLOAD);
    if !starts_frame || !(1..=MAX_SEND_DESCRIPTORS).contains(&count) {
        return None;
    }
    let (needs_checksum, mut len) = (first.flags().contains(SendFlags::CHECKSUM), 0);
    for index in 0..count {
        let descriptor = ring.peek(offset + index);
        let flags = descriptor.flags();
        if descriptor.len == 0 || !flags.contains(SendFlags::PLAIN) {
            // The data path reports this descriptor.
            return None;
        } else if flags.contains(SendFlags::CHECKSUM) != needs_checksum {
            return Some((
                Rule::BadFlags,
                format!("piece {index} differs from the first in the checksum flag"),
            ));
        } else if needs_checksum && flags.contains(SendFlags::ODD) != (len % 2 == 1) {
            return Some((
                Rule::BadFlags,
                format!("{len} bytes come before piece {index}, which contradicts its odd flag"),
            ));
        }
        len += usize::from(descriptor.len.get());
    }
    (len < MIN_FRAME)
        .then(|| (Rule::UnpaddedFrame, format!("the driver must pad {len} bytes to {MIN_FRAME}")))
}

fn validate_ring_end<T: FromBytes + IntoBytes + Immutable>(context: &DeviceContext, ring: &SramRing<T>)
where
    SramRing<T>: fmt::Display,
{
    if context.is_strict() && ring.is_written_past_end() {
        let cause = "the driver wrote past the last slot instead of wrapping to slot 0";
        context.fail(Rule::IndexOutOfRange, format_args!("{ring}, slot {}: {cause}", ring.slot_count()));
    }
}

/// The contents of a send slot without its flags, which the NIC clears.
#[derive(PartialEq)]
struct SendSlot(SendDescriptor);

impl SendSlot {
    fn new(descriptor: SendDescriptor) -> SendSlot {
        SendSlot(SendDescriptor { flags: 0, ..descriptor })
    }
}

impl fmt::Display for SendSlot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "address {}, length {}, count {}", self.0.address(), self.0.len, self.0.count)
    }
}

/// The validated, unconsumed buffers of one receive ring.
#[derive(Default)]
struct ValidatedBuffers {
    /// The free-running ring index of the first of `addresses`.
    head: u32,
    addresses: VecDeque<BusAddr>,
}

/// The validation progress of one slice's rings.
#[derive(Default)]
pub(super) struct DescriptorValidator {
    // Free-running indices of the first send descriptor that is not validated, and of the first that is not poisoned.
    next_to_validate: u32,
    next_to_poison: u32,
    /// The free-running index after the last descriptor that a send count in host memory includes.
    reported_head: u32,
    owned_sends: OwnedDescriptors<SendSlot>,
    /// For the small and the big ring.
    receive_rings: [ValidatedBuffers; 2],
    posted_buffers: BTreeSet<BusAddr>,
}

impl DescriptorValidator {
    /// Creates the validator of a slice with the empty send `ring`, which strict mode poisons.
    pub(super) fn new(context: &DeviceContext, ring: &SendRing) -> DescriptorValidator {
        if context.is_strict() {
            (0..ring.slot_count() as u32).for_each(|index| poison_slot(ring, index));
        }
        DescriptorValidator::default()
    }

    /// Returns the number of validated descriptors at the head of `ring`.
    #[inline]
    pub(super) fn validated_count(&self, ring: &SendRing) -> usize {
        self.next_to_validate.wrapping_sub(ring.head()) as usize
    }

    /// Records that the driver can see the completion of everything before the head of `ring`.
    #[inline]
    pub(super) fn mark_sends_reported(&mut self, ring: &SendRing) {
        self.reported_head = ring.head();
    }

    /// Returns the number of descriptors that the driver has published since the last reset, modulo 2^32.
    pub(super) fn published_count(&self) -> u32 {
        self.next_to_validate
    }

    pub(super) fn validate_sends(&mut self, context: &DeviceContext, ring: &SendRing) {
        validate_ring_end(context, ring);
        // The head is ahead of the validator if tracing was off for a while.
        let mut offset =
            Some(self.validated_count(ring)).filter(|count| *count <= ring.slot_count()).unwrap_or(0);
        while offset < ring.slot_count() && ring.peek(offset).flags != 0 {
            let (slot, descriptor) = (ring.slot_index(offset), ring.peek(offset));
            context.tracer().trace(TraceCategory::Ring, format_args!("{ring}, slot {slot}: {descriptor}"));
            if context.is_strict() {
                let violation =
                    self.find_overrun(ring, offset).or_else(|| find_descriptor_violation(ring, offset));
                if let Some((rule, cause)) = violation {
                    return context.fail(rule, format_args!("{ring}, slot {slot}: {cause} ({descriptor})"));
                }
                let buffer = (descriptor.address(), descriptor.len.get().into());
                self.owned_sends.record(context, SendSlot::new(descriptor), Some(buffer));
            }
            offset += 1;
        }
        self.next_to_validate = ring.head().wrapping_add(offset as u32);
    }

    /// Checks that the descriptor at `offset` from the head leaves a slot that the driver knows to be free.
    fn find_overrun(&self, ring: &SendRing, offset: usize) -> Option<(Rule, String)> {
        let used_count = ring.head().wrapping_sub(self.reported_head) as usize + offset + 1;
        (used_count >= ring.slot_count()).then(|| {
            let cause =
                format!("the send count has freed none of the last {used_count} slots; one must stay unused");
            (Rule::RingOverrun, cause)
        })
    }

    /// Checks that the consumed slots of `ring` and their buffers are unchanged since their publication. Then poisons
    /// the slots, so that a partly written descriptor is detectable after the ring wraps. This must run before the
    /// driver is notified that the slots are free.
    #[cold]
    pub(super) fn release_consumed(&mut self, context: &DeviceContext, ring: &SendRing) {
        while self.next_to_poison != ring.head() {
            let location = format_args!("{ring}, slot {}", ring.slots().index(self.next_to_poison));
            let current = SendSlot::new(ring.slots().slot(self.next_to_poison).read(0));
            self.owned_sends.release(context, location, &current);
            poison_slot(ring, self.next_to_poison);
            self.next_to_poison = self.next_to_poison.wrapping_add(1);
        }
    }

    /// Validates the newly posted buffers of the small and the big ring.
    pub(super) fn validate_receive_buffers(
        &mut self,
        context: &DeviceContext,
        settings: &Settings,
        rings: [&ReceiveRing; 2],
    ) {
        for (validated, ring) in self.receive_rings.iter_mut().zip(rings) {
            let consumed_count =
                (ring.head().wrapping_sub(validated.head) as usize).min(validated.addresses.len());
            for address in validated.addresses.drain(..consumed_count) {
                self.posted_buffers.remove(&address);
            }
            validated.head = ring.head();
            validate_ring_end(context, ring);
        }
        let pad = settings.receive_pad();
        let max_len = settings.filter.max_frame_len + pad;
        self.validate_ring(context, 0, rings[0], (settings.max_small_len + pad).min(max_len));
        // With a fixed number of buffers per frame, the unused entries can hold any value.
        if settings.buffers_per_frame <= 1 {
            self.validate_ring(context, 1, rings[1], settings.big_buffer_size.min(max_len));
        }
    }

    fn validate_ring(&mut self, context: &DeviceContext, ring_index: usize, ring: &ReceiveRing, len: usize) {
        let validated = &mut self.receive_rings[ring_index].addresses;
        while validated.len() < ring.slot_count()
            && let Some(buffer) = ring.peek(validated.len())
        {
            let slot = ring.slot_index(validated.len());
            let location = format_args!("{ring}, slot {slot}");
            context.tracer().trace(TraceCategory::Ring, format_args!("{location}: {len} bytes at {buffer}"));
            validated.push_back(buffer);
            let page_offset = buffer.0 as usize % PAGE_SIZE;
            if !context.is_strict() {
                continue;
            } else if buffer.high() == u32::MAX {
                let cause = "the low word of its address was written before the high word";
                context.fail(Rule::HalfWrittenRequest, format_args!("{location}: {cause}"));
            } else if !self.posted_buffers.insert(buffer) {
                context.fail(
                    Rule::BufferPostedTwice,
                    format_args!("{location}: the buffer at {buffer} is already posted"),
                );
            } else if page_offset != 0 && page_offset + len > PAGE_SIZE {
                let cause =
                    format_args!("{len} bytes at {buffer} cross a 4 KiB boundary without starting on one");
                context.fail(rules::BUFFER_CROSSES_PAGE, format_args!("{location}: {cause}"));
            } else if let Err(error) = context.dma().check(buffer, len, Access::WRITE)
                && matches!(error.rule, Rule::UnmappedDma | Rule::ForbiddenDma)
            {
                context.fail(error.rule, format_args!("{location}: {error}"));
            }
        }
    }
}

pub(super) fn validate_tokens(context: &DeviceContext, memory: &MappedRegion, slice: usize) {
    for offset in [Token::Receive, Token::Block].map(|token| sram::claim_offset(slice, token)) {
        let value = u32::from_be(sram::word(memory, offset).load(Acquire));
        if value != 0 && value != TOKEN {
            context.fail(
                rules::BAD_TOKEN,
                format_args!("the claim word at {offset:#x} holds {value:#x}, not big-endian {TOKEN}"),
            );
        }
    }
}

pub(super) fn validate_command(
    context: &DeviceContext,
    settings: &Settings,
    command: Command,
    reply_address: BusAddr,
) {
    let status = context.dma().span(reply_address + 4, 4, Access::WRITE).map(|word| word.read::<u32>(0));
    if status == Some(0) {
        let cause =
            "the reply's status word already reads as success, so the driver cannot detect completion";
        context.fail(rules::STALE_REPLY, format_args!("command {command}: {cause}"));
    } else if settings.is_up && COMMANDS_FORBIDDEN_WHILE_UP.contains(&command) {
        context.fail(Rule::SetupWhileUp, format_args!("command {command} came after {}", Command::UP));
    } else if command == Command::ENABLE_SLICES && !settings.has_queried_slice_limit {
        context.fail(
            rules::SLICES_UNPREPARED,
            format_args!("command {} has to come before {command}", Command::SLICE_LIMIT),
        );
    }
}
