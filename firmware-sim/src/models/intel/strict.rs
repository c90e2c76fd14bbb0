//! Strict mode's checks of each descriptor at the time when the driver publishes it.
//!
//! A real NIC accepts most of these errors, and corrupts data much later.

use std::collections::BTreeSet;
use std::fmt::Display;

use lanai_protocol::BusAddr;
use lanai_protocol::intel::descriptor::{DONE, Descriptor, tx};
use lanai_protocol::pci::Access;

use super::descriptor::{Posted, SendFields, SendFormat};
use crate::device::DeviceContext;
use crate::stats::QueueDirection;
use crate::toolkit::OwnedDescriptors;
use crate::violation::Rule;

/// The status bits other than DD, and the bits of IDX above the two context slots.
const RESERVED_OPTIONS: u32 = 0x6e;

/// What a ring's descriptors are checked against.
#[derive(Clone, Copy)]
pub(super) enum RingUse {
    Send,
    /// The NIC can write `writable_len` bytes of each buffer.
    Receive {
        writable_len: usize,
        is_legacy: bool,
    },
}

/// The published descriptors of one ring that the NIC has not consumed.
#[derive(Default)]
pub(super) struct Validator {
    owned: OwnedDescriptors<Posted>,
    receive_buffers: BTreeSet<BusAddr>,
}

fn find_send_violation(descriptor: &Descriptor, is_last: bool) -> Option<(Rule, &'static str)> {
    let format = descriptor.format();
    if matches!(descriptor.first.get(), 0 | u32::MAX) {
        Some((Rule::HalfWrittenRequest, "the tail was advanced before the descriptor was written"))
    } else if !matches!(format, SendFormat::Data | SendFormat::Legacy) {
        None
    } else if descriptor.has_option(DONE) {
        Some((Rule::CompletionOverrun, "the descriptor was published with DD still set"))
    } else if format == SendFormat::Data && descriptor.has_option(RESERVED_OPTIONS) {
        Some((Rule::ReservedBits, "the status bits must be 0, and IDX must be 0 or 1"))
    } else if is_last && !descriptor.has_command(tx::END_OF_PACKET) {
        Some((Rule::HalfWrittenRequest, "the tail is inside a request, whose last descriptor needs EOP"))
    } else {
        None
    }
}

/// Returns whether a receive descriptor still looks completed. Drivers clear either DD or the length.
fn is_stale(descriptor: &Descriptor, is_legacy: bool) -> bool {
    let (first, second) = (descriptor.first.get(), descriptor.second.get());
    let (status, len) = if is_legacy { (second, first) } else { (first, second) };
    status & DONE != 0 && len as u16 != 0
}

impl Validator {
    /// Checks and records the next published `descriptor`. `is_last` is true if the tail follows it.
    pub(super) fn record(
        &mut self,
        context: &DeviceContext,
        location: impl Display,
        ring_use: RingUse,
        descriptor: Descriptor,
        is_last: bool,
    ) {
        let address = BusAddr(descriptor.address.get());
        let (posted, send_buffer, violation) = match ring_use {
            RingUse::Send => {
                let has_buffer = matches!(descriptor.format(), SendFormat::Data | SendFormat::Legacy);
                let violation = find_send_violation(&descriptor, is_last);
                (Posted(QueueDirection::Send, descriptor), has_buffer.then(|| descriptor.buffer()), violation)
            }
            RingUse::Receive { writable_len, is_legacy } => {
                let violation = if is_stale(&descriptor, is_legacy) {
                    Some((Rule::CompletionOverrun, "the descriptor was published with its write-back in it"))
                } else if let Err(error) = context.dma().check(address, writable_len, Access::WRITE)
                    && matches!(error.rule, Rule::UnmappedDma | Rule::ForbiddenDma)
                {
                    return context.fail(error.rule, format_args!("{location}: {error}"));
                } else {
                    let is_new = self.receive_buffers.insert(address);
                    (!is_new).then_some((Rule::BufferPostedTwice, "the buffer is already posted"))
                };
                (Posted(QueueDirection::Receive, descriptor), None, violation)
            }
        };
        if let Some((rule, cause)) = violation {
            context.fail(rule, format_args!("{location}: {cause} ({posted})"));
        }
        self.owned.record(context, posted, send_buffer);
    }

    /// Removes the oldest descriptor, and returns `false` if it or its send buffer has changed.
    pub(super) fn release(
        &mut self,
        context: &DeviceContext,
        location: impl Display,
        current: Posted,
    ) -> bool {
        self.receive_buffers.remove(&BusAddr(current.1.address.get()));
        self.owned.release(context, location, &current)
    }

    pub(super) fn receive_buffers(&self) -> &BTreeSet<BusAddr> {
        &self.receive_buffers
    }
}
