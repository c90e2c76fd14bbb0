//! Strict mode's check that a driver leaves descriptors and send buffers unchanged while the device owns them.

use std::collections::VecDeque;
use std::fmt::Display;

use lanai_protocol::BusAddr;
use lanai_protocol::pci::Access;

use crate::device::DeviceContext;
use crate::violation::Rule;

/// Only this many leading bytes of a buffer are compared, which bounds the work for any descriptor.
const MAX_COMPARED_LEN: usize = 64 << 10;

struct Entry<D> {
    descriptor: D,
    /// The address, length and CRC of the send buffer.
    buffer: Option<(BusAddr, usize, u32)>,
}

/// Copies of the descriptors that a driver has published in one ring and the device has not consumed, oldest first.
///
/// Call [`record`](Self::record) as soon as a descriptor is published, in both
/// [`observe_stores`](crate::device::NetDevice::observe_stores) and `poll`, and [`release`](Self::release) when the
/// device consumes it.
pub struct OwnedDescriptors<D> {
    entries: VecDeque<Entry<D>>,
}

impl<D> Default for OwnedDescriptors<D> {
    fn default() -> Self {
        OwnedDescriptors { entries: VecDeque::new() }
    }
}

/// Returns the CRC of a buffer, or `None` unless it is in one local mapping.
fn compute_crc(context: &DeviceContext, address: BusAddr, len: usize) -> Option<u32> {
    Some(crc32fast::hash(&context.dma().span(address, len.min(MAX_COMPARED_LEN), Access::READ)?.to_vec()))
}

impl<D: PartialEq + Display> OwnedDescriptors<D> {
    /// Returns the number of recorded descriptors.
    #[inline]
    pub fn count(&self) -> usize {
        self.entries.len()
    }

    /// Records the next published `descriptor`, and the contents of `send_buffer`, which is an address and a length.
    pub fn record(&mut self, context: &DeviceContext, descriptor: D, send_buffer: Option<(BusAddr, usize)>) {
        let buffer =
            send_buffer.and_then(|(address, len)| Some((address, len, compute_crc(context, address, len)?)));
        self.entries.push_back(Entry { descriptor, buffer });
    }

    /// Removes the oldest descriptor, if there is one, and compares it with the `current` contents of its slot.
    ///
    /// If it or its buffer has changed, stops the function with [`Rule::DescriptorChanged`] or [`Rule::BufferChanged`]
    /// and returns `false`. `location` names the queue and the slot in that report.
    pub fn release(&mut self, context: &DeviceContext, location: impl Display, current: &D) -> bool {
        let Some(Entry { descriptor, buffer }) = self.entries.pop_front() else { return true };
        if descriptor != *current {
            let cause = "the driver wrote the descriptor after publishing it, or overran the ring";
            let detail = format_args!("{location}: {cause} (was {descriptor}; is {current})");
            context.fail(Rule::DescriptorChanged, detail);
        } else if let Some((address, len, crc)) = buffer
            && compute_crc(context, address, len).is_some_and(|current_crc| current_crc != crc)
        {
            let cause = "the driver wrote the send buffer before its completion";
            context.fail(Rule::BufferChanged, format_args!("{location}: {cause} ({descriptor})"));
        } else {
            return true;
        }
        false
    }
}
