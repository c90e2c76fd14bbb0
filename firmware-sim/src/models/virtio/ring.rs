//! The device's side of split rings (2.7) and packed rings (2.8).
//!
//! The device uses buffers in order, so one *position* locates both the next available and the next used buffer. In a
//! split ring that is the free-running 16-bit index. In a packed ring it counts descriptors modulo twice the ring's
//! size, so that it includes the wrap counter.

use std::fmt::Display;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering, fence};

use lanai_hal::{Span, prefetch};
use lanai_protocol::BusAddr;
use lanai_protocol::pci::Access;
use lanai_protocol::virtio::Features;
use lanai_protocol::virtio::ring::{
    AVAIL, ENTRIES_OFFSET, EVENT_AT_DESCRIPTOR, FLAGS_OFFSET, INDEX_OFFSET, INDIRECT, NEXT, SUPPRESS, USED,
    WRITE, available_event_offset, used_event_offset,
};
use zerocopy::IntoBytes;

use super::chain::{Chain, Descriptor};
use super::registers::MAX_QUEUE_SIZE;
use super::rules;
use crate::device::Dma;
use crate::violation::Rule;

const DESCRIPTOR_LEN: usize = 16;
const DESCRIPTORS_PER_CACHE_LINE: usize = 4;
/// The offset of the flags in a packed queue's event suppression structures, which start with the event position.
const EVENT_FLAGS_OFFSET: usize = 2;
const EVENT_WRAP_COUNTER: usize = 1 << 15;

/// A violated rule, and the description of the values involved.
pub(super) type RingError = (Rule, String);

#[cold]
fn create_error<T>(rule: Rule, detail: impl Display) -> Result<T, RingError> {
    Err((rule, detail.to_string()))
}

/// The format and the location of one queue.
#[derive(Clone, Copy)]
pub(super) struct RingLayout {
    is_packed: bool,
    has_event_index: bool,
    size: u16,
    addresses: [BusAddr; 3],
}

/// One of the three parts of a queue.
pub(super) struct Area {
    pub(super) name: &'static str,
    pub(super) address: BusAddr,
    pub(super) len: usize,
    alignment: u64,
    access: Access,
}

impl RingLayout {
    pub(super) fn new(features: Features, size: u16, addresses: [BusAddr; 3]) -> RingLayout {
        let [is_packed, has_event_index] =
            [Features::RING_PACKED, Features::EVENT_IDX].map(|feature| features.contains(feature));
        RingLayout { is_packed, has_event_index, size, addresses }
    }

    pub(super) fn is_packed(&self) -> bool {
        self.is_packed
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.size.into()
    }

    #[inline(always)]
    pub(super) fn areas(&self) -> [Area; 3] {
        let area = |index: usize, name, len, alignment, access| Area {
            name,
            address: self.addresses[index],
            len,
            alignment,
            access,
        };
        let (size, event_len) = (self.size(), size_of::<u16>());
        if self.is_packed {
            [
                area(0, "descriptor ring", size * DESCRIPTOR_LEN, 16, Access::READ_WRITE),
                area(1, "driver event structure", 4, 4, Access::READ),
                area(2, "device event structure", 4, 4, Access::WRITE),
            ]
        } else {
            [
                area(0, "descriptor table", size * DESCRIPTOR_LEN, 16, Access::READ),
                area(1, "available ring", used_event_offset(size) + event_len, 2, Access::READ),
                area(2, "used ring", available_event_offset(size) + event_len, 4, Access::WRITE),
            ]
        }
    }

    /// Checks the size and the alignments. The other methods require a valid layout.
    pub(super) fn validate(&self) -> Result<(), RingError> {
        let size = self.size;
        if !(1..=MAX_QUEUE_SIZE).contains(&size) || !(self.is_packed || size.is_power_of_two()) {
            let expected = format_args!("1 to {MAX_QUEUE_SIZE}, and a power of two for a split ring");
            return create_error(
                rules::BAD_QUEUE_SIZE,
                format_args!("the size is {size}; expected {expected}"),
            );
        }
        match self.areas().into_iter().find(|area| !area.address.0.is_multiple_of(area.alignment)) {
            Some(Area { name, address, alignment, .. }) => create_error(
                Rule::UnalignedAddress,
                format_args!("the {name} at {address} is not aligned to {alignment} bytes"),
            ),
            None => Ok(()),
        }
    }

    #[inline]
    fn period(&self) -> usize {
        if self.is_packed { 2 * self.size() } else { 1 << 16 }
    }

    /// Returns the position `count` slots after `position`. `count` must be at most the size.
    #[inline]
    pub(super) fn advance(&self, position: usize, count: usize) -> usize {
        (position + count).checked_sub(self.period()).unwrap_or(position + count)
    }

    /// Returns the number of slots from `start` to `end`.
    pub(super) fn distance(&self, start: usize, end: usize) -> usize {
        (end + self.period() - start) % self.period()
    }

    /// Returns the index in the available ring or the packed ring for `position`.
    #[inline]
    pub(super) fn slot(&self, position: usize) -> usize {
        if self.is_packed {
            position.checked_sub(self.size()).unwrap_or(position)
        } else {
            position & (self.size() - 1)
        }
    }

    /// Returns the `AVAIL` and `USED` flags of a packed descriptor that is available at `position`.
    #[inline]
    fn available_flags(&self, position: usize) -> u16 {
        if position < self.size() { AVAIL } else { USED }
    }

    /// Translates the queue's addresses, or returns `None` if the device cannot access all its areas directly.
    #[inline]
    pub(super) fn open<'a>(&self, dma: Dma<'a>) -> Option<Ring<'a>> {
        let mut cursor = dma.cursor(Access::READ_WRITE);
        let mut translate = |area: &Area| {
            cursor
                .span(area.address, area.len)
                .or_else(|| dma.contiguous_span(area.address, area.len, area.access))
        };
        let [descriptors, driver_area, device_area] = &self.areas();
        let device_area = translate(device_area)?;
        Some(Ring {
            layout: *self,
            dma,
            descriptors: translate(descriptors)?.atomics()?.as_chunks().0,
            driver_area: translate(driver_area)?.atomics()?,
            used_entries: device_area.slice_from(ENTRIES_OFFSET).atomics()?.as_chunks().0,
            device_area,
        })
    }

    /// Returns the reason why [`RingLayout::open`] has failed.
    #[cold]
    pub(super) fn diagnose_access(&self, dma: Dma<'_>) -> RingError {
        for area in self.areas() {
            if let Err(error) = dma.check(area.address, area.len, area.access) {
                return (error.rule, format!("the {}: {error}", area.name));
            }
        }
        (Rule::UnsharedMemory, "the rings must be in aligned memory that has a file descriptor".into())
    }
}

/// A chain that the device returns to the driver.
#[derive(Clone, Copy)]
pub(super) struct UsedChain {
    pub(super) id: u16,
    pub(super) slot_count: u16,
    pub(super) written_len: u32,
}

/// Direct access to the memory of one queue, for the duration of one operation.
pub(super) struct Ring<'a> {
    layout: RingLayout,
    dma: Dma<'a>,
    descriptors: &'a [[AtomicU64; 2]],
    driver_area: &'a [AtomicU16],
    device_area: Span<'a>,
    /// Empty in a packed ring.
    used_entries: &'a [[AtomicU32; 2]],
}

impl Ring<'_> {
    #[inline]
    pub(super) fn layout(&self) -> &RingLayout {
        &self.layout
    }

    #[inline]
    fn load_driver_field(&self, offset: usize) -> usize {
        u16::from_le(self.driver_area[offset / 2].load(Ordering::Acquire)).into()
    }

    #[inline]
    fn store_device_field(&self, offset: usize, value: u16) {
        self.device_area.atomic::<AtomicU16>(offset).store(value.to_le(), Ordering::Release);
    }

    /// Copies descriptor `index`. The flags are read first, since they publish a packed descriptor.
    #[inline(always)]
    fn load_descriptor(&self, index: usize, is_packed: bool) -> Option<Descriptor> {
        let [address, fields] = self.descriptors.get(index)?;
        let fields = fields.load(Ordering::Acquire);
        Some(Descriptor::decode(index, [address.load(Ordering::Relaxed), fields], is_packed))
    }

    /// Returns the packed descriptor at `position` if its `AVAIL` and `USED` flags are `expected_flags`.
    #[inline(always)]
    fn load_packed(&self, position: usize, expected_flags: u16) -> Option<Descriptor> {
        let descriptor = self.load_descriptor(self.layout.slot(position), true)?;
        (descriptor.flags & (AVAIL | USED) == expected_flags).then_some(descriptor)
    }

    /// Returns the number of entries of a split ring from `position` to the available index.
    #[inline]
    fn count_available(&self, position: usize) -> usize {
        (self.load_driver_field(INDEX_OFFSET).wrapping_sub(position) as u16).into()
    }

    /// Returns whether the driver has published anything at `position`.
    #[inline]
    pub(super) fn has_available(&self, position: usize) -> bool {
        match self.layout.is_packed {
            true => self.load_packed(position, self.layout.available_flags(position)).is_some(),
            false => self.count_available(position) != 0,
        }
    }

    /// Returns the packed descriptor at `position` if it is marked available with the opposite wrap counter.
    pub(super) fn find_inverted_descriptor(&self, position: usize) -> Option<Descriptor> {
        self.load_packed(position, self.layout.available_flags(position) ^ (AVAIL | USED))
    }

    /// Returns whether nothing in the memory of a new queue looks as if the device had written it.
    pub(super) fn is_zeroed(&self) -> bool {
        let has_used_flag =
            |index| self.load_descriptor(index, true).is_some_and(|entry| entry.has_flag(USED));
        match self.layout.is_packed {
            true => !(0..self.layout.size()).any(has_used_flag),
            false => self.device_area.read::<u32>(FLAGS_OFFSET) == 0,
        }
    }

    /// Calls `accept` with the ID and the descriptor of up to `limit` available chains from `start`. It stops when
    /// `accept` returns `false`, and before a chain that is invalid or not one descriptor with the flag `direction`.
    #[inline(always)]
    pub(super) fn scan_single_descriptors(
        &self,
        start: usize,
        limit: usize,
        direction: u16,
        mut accept: impl FnMut(u16, Descriptor) -> bool,
    ) {
        let (layout, is_single) =
            (self.layout, |entry: &Descriptor| entry.flags & (NEXT | WRITE | INDIRECT) == direction);
        if layout.is_packed {
            let mut position = start;
            for _ in 0..limit.min(layout.size()) {
                match self.load_packed(position, layout.available_flags(position)).filter(is_single) {
                    Some(descriptor) if accept(descriptor.link, descriptor) => {
                        position = layout.advance(position, 1)
                    }
                    _ => return,
                }
            }
            return;
        }
        let count = Some(self.count_available(start)).filter(|count| *count <= layout.size()).unwrap_or(0);
        // The scan ends at the end of the available ring, so that it needs no index arithmetic.
        let slots = &self.driver_area[ENTRIES_OFFSET / 2..][layout.slot(start)..layout.size()];
        let slots = &slots[..slots.len().min(count).min(limit)];
        let load_head = |slot: &AtomicU16| u16::from_le(slot.load(Ordering::Relaxed));
        // Most drivers use descriptors in ascending order.
        for index in (0..slots.len()).step_by(DESCRIPTORS_PER_CACHE_LINE) {
            prefetch(self.descriptors.as_ptr().wrapping_add(load_head(&slots[index]).into()).cast(), false);
        }
        for head in slots.iter().map(load_head) {
            match self.load_descriptor(head.into(), false).filter(is_single) {
                Some(descriptor) if accept(head, descriptor) => {}
                _ => return,
            }
        }
    }

    /// Copies the chain at `position` to `chain`. Returns `false` if none is available.
    pub(super) fn read_chain(&self, position: usize, chain: &mut Chain) -> Result<bool, RingError> {
        self.copy_chain(position, chain, false)
    }

    /// Does the same as [`Ring::read_chain`], but adds no trace message and cannot stop the function.
    pub(super) fn peek_chain(&self, position: usize, chain: &mut Chain) -> Result<bool, RingError> {
        self.copy_chain(position, chain, true)
    }

    fn copy_chain(&self, position: usize, chain: &mut Chain, is_peek: bool) -> Result<bool, RingError> {
        chain.descriptors.clear();
        if !self.has_available(position) {
            return Ok(false);
        }
        if self.layout.is_packed {
            self.read_packed_chain(position, chain)?;
        } else {
            let (count, size) = (self.count_available(position), self.layout.size());
            if count > size {
                let index = (position + count) as u16;
                let (rule, cause) = match (count as u16).cast_signed() {
                    ..0 => (Rule::IndexOutOfRange, "it must only increase, and wrap at 65,536"),
                    _ => (Rule::RingOverrun, "that is more than the ring's size ahead"),
                };
                return create_error(
                    rule,
                    format_args!("the available index is {index} after {position}; {cause}"),
                );
            }
            let head = self.load_driver_field(ENTRIES_OFFSET + 2 * self.layout.slot(position));
            (chain.id, chain.slot_count) = (head as u16, 1);
            follow_links(head, size, chain, |index| self.load_descriptor(index, false))?;
        }
        chain.direct_count = chain.descriptors.len();
        match chain.descriptors.iter().find(|descriptor| descriptor.has_flag(INDIRECT)).copied() {
            Some(table) => self.read_indirect_table(table, chain, is_peek).map(|()| true),
            None => Ok(true),
        }
    }

    fn read_packed_chain(&self, mut position: usize, chain: &mut Chain) -> Result<(), RingError> {
        for slot_count in 1..=self.layout.size {
            let Some(descriptor) = self.load_packed(position, self.layout.available_flags(position)) else {
                let cause = "the chain was published before its next descriptor";
                return create_error(Rule::HalfWrittenRequest, format_args!("{cause} ({chain})"));
            };
            chain.descriptors.push(descriptor);
            if !descriptor.has_flag(NEXT) {
                (chain.id, chain.slot_count) = (descriptor.link, slot_count);
                return Ok(());
            }
            position = self.layout.advance(position, 1);
        }
        create_error(rules::CHAIN_LOOP, format_args!("the chain is longer than the ring ({chain})"))
    }

    fn read_indirect_table(
        &self,
        table: Descriptor,
        chain: &mut Chain,
        is_peek: bool,
    ) -> Result<(), RingError> {
        let (count, is_packed) = (table.len / DESCRIPTOR_LEN, self.layout.is_packed);
        if table.has_flag(NEXT) || (is_packed && chain.direct_count > 1) {
            return create_error(Rule::BadFlags, format_args!("an indirect descriptor is chained ({chain})"));
        }
        if !table.len.is_multiple_of(DESCRIPTOR_LEN) || !(1..=MAX_QUEUE_SIZE.into()).contains(&count) {
            let expected = format_args!("1 to {MAX_QUEUE_SIZE} descriptors of {DESCRIPTOR_LEN} bytes");
            return create_error(
                rules::BAD_INDIRECT_TABLE,
                format_args!("the table must have {expected} ({table})"),
            );
        }
        let mut entries = vec![[0u64; 2]; count];
        let bytes = entries.as_mut_bytes();
        let result =
            if is_peek { self.dma.peek(table.address, bytes) } else { self.dma.read(table.address, bytes) };
        if let Err(error) = result {
            return create_error(error.rule, format_args!("{error} ({table})"));
        }
        let decode = |index| Some(Descriptor::decode(index, *entries.get(index)?, is_packed));
        if is_packed {
            // The other flags are reserved, and ignored (2.8.7).
            let mask_flags = |entry: Descriptor| Descriptor { flags: entry.flags & WRITE, ..entry };
            chain.descriptors.extend((0..count).filter_map(decode).map(mask_flags));
            return Ok(());
        }
        follow_links(0, count, chain, decode)?;
        if chain.descriptors[chain.direct_count..].iter().any(|descriptor| descriptor.has_flag(INDIRECT)) {
            return create_error(
                Rule::BadFlags,
                format_args!("an indirect table refers to another ({chain})"),
            );
        }
        Ok(())
    }

    /// Returns the chains `used`, which start at `start`, to the driver all at once. Returns the next position.
    #[inline]
    pub(super) fn write_used(&self, start: usize, used: &[UsedChain]) -> usize {
        let layout = self.layout;
        if layout.is_packed {
            let store = |position: usize, chain: &UsedChain| {
                let wrap_flags = if position < layout.size() { AVAIL | USED } else { 0 };
                let flags = wrap_flags | if chain.written_len > 0 { WRITE } else { 0 };
                let fields =
                    u64::from(chain.written_len) | u64::from(chain.id) << 32 | u64::from(flags) << 48;
                self.descriptors[layout.slot(position)][1].store(fields.to_le(), Ordering::Release);
            };
            let Some((first, others)) = used.split_first() else { return start };
            let mut position = layout.advance(start, first.slot_count.into());
            for chain in others {
                store(position, chain);
                position = layout.advance(position, chain.slot_count.into());
            }
            store(start, first);
            return position;
        }
        let (before, after) = self.used_entries.split_at(layout.slot(start));
        let (leading, wrapped) = used.split_at(used.len().min(after.len()));
        for (entries, chains) in [(after, leading), (before, wrapped)] {
            for ([head, len], chain) in entries.iter().zip(chains) {
                // An entry often repeats the previous pass. Then its cache line can stay in the driver's cache.
                for (field, value) in [(head, u32::from(chain.id).to_le()), (len, chain.written_len.to_le())]
                {
                    if field.load(Ordering::Relaxed) != value {
                        field.store(value, Ordering::Relaxed);
                    }
                }
            }
        }
        let end = layout.advance(start, used.len());
        self.store_device_field(INDEX_OFFSET, end as u16);
        end
    }

    /// Requests a notification for the chain at `position`, or suppresses notifications if it is `None`. A chain that
    /// [`Ring::has_available`] then does not find causes a notification.
    pub(super) fn request_kick(&self, position: Option<usize>) {
        let flags = if position.is_some() { 0 } else { SUPPRESS };
        if self.layout.is_packed {
            self.store_device_field(EVENT_FLAGS_OFFSET, flags);
        } else if !self.layout.has_event_index {
            self.store_device_field(FLAGS_OFFSET, flags);
        } else if let Some(position) = position {
            self.store_device_field(available_event_offset(self.layout.size()), position as u16);
        }
        fence(Ordering::SeqCst);
    }

    /// Returns whether the driver requests an interrupt for the `slot_count` used slots that end at `end`.
    pub(super) fn needs_interrupt(&self, end: usize, slot_count: usize) -> bool {
        // The driver sees the used chains, or the device sees the driver's request.
        fence(Ordering::SeqCst);
        let layout = self.layout;
        let event_position = if layout.is_packed {
            match self.load_driver_field(EVENT_FLAGS_OFFSET) as u16 {
                SUPPRESS => return false,
                EVENT_AT_DESCRIPTOR => match self.load_driver_field(0) {
                    event @ EVENT_WRAP_COUNTER.. => event - EVENT_WRAP_COUNTER,
                    event => event + layout.size(),
                },
                _ => return true,
            }
        } else if layout.has_event_index {
            self.load_driver_field(used_event_offset(layout.size()))
        } else {
            return self.load_driver_field(FLAGS_OFFSET) as u16 & SUPPRESS == 0;
        };
        layout.distance((event_position + 1) % layout.period(), end) < slot_count
    }
}

/// Appends the split descriptors that are linked from `head`, in a table of `table_len`, to `chain`.
fn follow_links(
    head: usize,
    table_len: usize,
    chain: &mut Chain,
    load_descriptor: impl Fn(usize) -> Option<Descriptor>,
) -> Result<(), RingError> {
    let mut index = head;
    for _ in 0..table_len {
        let Some(descriptor) = load_descriptor(index) else {
            let detail =
                format_args!("the descriptor index is {index}, but the table has {table_len} entries");
            return create_error(Rule::IndexOutOfRange, detail);
        };
        chain.descriptors.push(descriptor);
        if !descriptor.has_flag(NEXT) {
            return Ok(());
        }
        index = descriptor.link.into();
    }
    create_error(
        rules::CHAIN_LOOP,
        format_args!("the chain is longer than its table of {table_len} ({chain})"),
    )
}
