//! A virtio-net driver without any checks, for tests that misuse the device or use what lanai's driver does not.

use std::collections::VecDeque;
use std::sync::Arc;

use lanai_hal::{Bar, Device, DmaMemory};
use lanai_protocol::virtio::control::Command;
use lanai_protocol::virtio::header::{Header, header_len};
use lanai_protocol::virtio::pci::{common, config};
use lanai_protocol::virtio::ring::{
    AVAIL, ENTRIES_OFFSET, INDEX_OFFSET, NEXT, PackedDescriptor, SplitDescriptor, USED, UsedEntry, WRITE,
};
use lanai_protocol::virtio::{DeviceStatus, Features};
use lanai_protocol::{BusAddr, MacAddr};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::frames::TIMEOUT;

/// The number of entries of each queue.
pub const QUEUE_SIZE: usize = 8;
/// The index of the first receive queue.
pub const RECEIVE_QUEUE: usize = 0;
/// The index of the first send queue.
pub const SEND_QUEUE: usize = 1;
/// The offset of the interrupt status in the model's BAR 0.
pub const ISR_OFFSET: usize = 0x1000;
/// The offset of the device configuration in that BAR.
pub const CONFIG_OFFSET: usize = 0x2000;
/// The offset in the DMA memory at which the rings end and the buffers start.
pub const BUFFERS_OFFSET: usize = 0x4000;

const NOTIFY_OFFSET: usize = 0x3000;
const NOTIFY_STRIDE: usize = 64;
const MAX_PAIR_COUNT: usize = 8;
const MEMORY_LEN: usize = 0x40000;
const AREA_LEN: usize = 0x100;

/// The address, the length and the flags of a descriptor.
pub type Element = (BusAddr, usize, u16);

#[derive(Clone, Default)]
struct QueueState {
    descriptor_count: usize,
    chain_count: usize,
    /// The position of the next used entry.
    used_position: usize,
    /// The number of ring positions of each chain in flight.
    slot_counts: VecDeque<usize>,
}

/// The driver of one function. Dropping it resets the function.
pub struct RawVirtio {
    /// The function.
    pub device: Arc<dyn Device>,
    /// The rings and the buffers.
    pub memory: DmaMemory,
    bar: Bar,
    features: Features,
    queues: Vec<QueueState>,
    next_buffer_offset: usize,
}

impl RawVirtio {
    /// Resets `device`, and sets `ACKNOWLEDGE` and `DRIVER`.
    pub fn open(device: Arc<dyn Device>) -> RawVirtio {
        device.set_bus_master(true).unwrap();
        let driver = RawVirtio {
            memory: DmaMemory::new(&device, MEMORY_LEN).unwrap(),
            bar: Bar::map(&device, 0).unwrap(),
            device,
            features: Features::empty(),
            queues: vec![QueueState::default(); 2 * MAX_PAIR_COUNT + 1],
            next_buffer_offset: BUFFERS_OFFSET,
        };
        driver.write(common::DEVICE_STATUS, 0u8);
        driver.add_status(DeviceStatus::ACKNOWLEDGE | DeviceStatus::DRIVER);
        driver
    }

    /// Opens `device` with `features` and `VERSION_1`, enables its queues, and sets `DRIVER_OK`.
    pub fn start(device: Arc<dyn Device>, features: Features) -> RawVirtio {
        let mut driver = RawVirtio::open(device);
        driver.accept_features(features | Features::VERSION_1);
        driver.enable_queues();
        driver.add_status(DeviceStatus::DRIVER_OK);
        driver
    }

    /// Reads the register at `offset` in BAR 0.
    pub fn read<T: FromBytes + IntoBytes + Copy>(&self, offset: usize) -> T {
        self.bar.read(offset).unwrap()
    }

    /// Writes the register at `offset` in BAR 0.
    pub fn write<T: FromBytes + IntoBytes + Immutable + Copy>(&self, offset: usize, value: T) {
        self.bar.write(offset, value).unwrap();
    }

    /// Reads the device's address.
    pub fn read_mac(&self) -> MacAddr {
        MacAddr(std::array::from_fn(|index| self.read(CONFIG_OFFSET + config::MAC + index)))
    }

    /// Reads the device status.
    pub fn read_status(&self) -> DeviceStatus {
        DeviceStatus::from_bits_retain(self.read(common::DEVICE_STATUS))
    }

    /// Sets `bits` in the device status.
    pub fn add_status(&self, bits: DeviceStatus) {
        self.write(common::DEVICE_STATUS, (self.read_status() | bits).bits());
    }

    /// Writes `features`, and sets `FEATURES_OK`.
    pub fn accept_features(&mut self, features: Features) {
        for index in 0..2u32 {
            self.write(common::DRIVER_FEATURE_SELECT, index);
            self.write(common::DRIVER_FEATURE, (features.bits() >> (32 * index)) as u32);
        }
        self.features = features;
        self.add_status(DeviceStatus::FEATURES_OK);
    }

    /// Returns whether the driver uses packed rings.
    pub fn is_packed(&self) -> bool {
        self.features.contains(Features::RING_PACKED)
    }

    /// Returns the index of the control queue.
    pub fn control_queue(&self) -> usize {
        self.features.control_queue_index(MAX_PAIR_COUNT)
    }

    /// Returns the offsets in the DMA memory of the descriptors, the driver area and the device area of `queue`.
    pub fn area_offsets(&self, queue: usize) -> [usize; 3] {
        [0, 1, 2].map(|area| (3 * queue + area) * AREA_LEN)
    }

    /// Selects `queue`, zeroes its memory, and sets its size, its addresses and the vector with its index.
    pub fn configure_queue(&mut self, queue: usize) {
        self.queues[queue] = QueueState::default();
        self.write(common::QUEUE_SELECT, queue as u16);
        self.write(common::QUEUE_SIZE, QUEUE_SIZE as u16);
        self.write(common::QUEUE_MSIX_VECTOR, queue as u16);
        for (register, offset) in (common::QUEUE_DESC..).step_by(8).zip(self.area_offsets(queue)) {
            let address = self.memory.address() + offset;
            self.memory.span().at(offset, AREA_LEN).fill(0);
            self.write(register, address.low());
            self.write(register + 4, address.high());
        }
    }

    /// Enables the first pair, a second one if the features allow it, and the control queue.
    pub fn enable_queues(&mut self) {
        for queue in (0..self.control_queue().min(4)).chain([self.control_queue()]) {
            self.configure_queue(queue);
            self.write(common::QUEUE_ENABLE, 1u16);
        }
    }

    /// Copies `bytes` to a new buffer, and returns a descriptor for it with `flags`. Buffers are reused eventually.
    pub fn create_buffer(&mut self, bytes: &[u8], flags: u16) -> Element {
        let offset = Some(self.next_buffer_offset).filter(|offset| offset + bytes.len() <= MEMORY_LEN);
        let offset = offset.unwrap_or(BUFFERS_OFFSET);
        self.memory.span().write_bytes(offset, bytes);
        self.next_buffer_offset = (offset + bytes.len()).next_multiple_of(16);
        (self.memory.address() + offset, bytes.len(), flags)
    }

    /// Returns the offset in the DMA memory of the buffer of `element`.
    pub fn buffer_offset(&self, element: Element) -> usize {
        (element.0.0 - self.memory.address().0) as usize
    }

    /// Returns the contents of the buffer of `element`.
    pub fn read_buffer(&self, element: Element) -> Vec<u8> {
        self.memory.span().at(self.buffer_offset(element), element.1).to_vec()
    }

    /// Returns a descriptor for a new buffer that holds `header`, any hash report and `frame`.
    pub fn create_packet(&mut self, header: Header, frame: &[u8]) -> Element {
        let mut bytes = header.as_bytes().to_vec();
        bytes.resize(header_len(self.features), 0);
        self.create_buffer(&[&bytes, frame].concat(), 0)
    }

    /// Encodes `element`. `link` is the next descriptor in a split ring, and the ID in a packed ring.
    pub fn encode_descriptor(&self, (address, len, flags): Element, link: usize) -> [u8; 16] {
        let (address, len, flags, link) =
            (address.0.into(), (len as u32).into(), flags.into(), (link as u16).into());
        match self.is_packed() {
            true => transmute!(PackedDescriptor { address, len, id: link, flags }),
            false => transmute!(SplitDescriptor { address, len, flags, next: link }),
        }
    }

    /// Writes descriptor `index` of `queue`.
    pub fn write_descriptor(&self, queue: usize, index: usize, element: Element, link: usize) {
        let offset = self.area_offsets(queue)[0] + 16 * index;
        self.memory.span().store_ascending(offset, &self.encode_descriptor(element, link));
    }

    /// Returns an indirect table with the chain `elements`.
    pub fn encode_table(&self, elements: &[Element]) -> Vec<u8> {
        let encode = |(index, &(address, len, flags)): (usize, &Element)| {
            let is_linked = !self.is_packed() && index + 1 < elements.len();
            self.encode_descriptor((address, len, flags | if is_linked { NEXT } else { 0 }), index + 1)
        };
        elements.iter().enumerate().flat_map(encode).collect()
    }

    /// Writes the available index of the split `queue`.
    pub fn write_available_index(&self, queue: usize, index: usize) {
        self.memory
            .span()
            .store_ascending(self.area_offsets(queue)[1] + INDEX_OFFSET, &(index as u16).to_le_bytes());
    }

    /// Appends the descriptor `head` to the available ring of the split `queue`.
    pub fn publish_head(&mut self, queue: usize, head: usize) {
        let count = self.queues[queue].chain_count;
        self.memory
            .span()
            .write(self.area_offsets(queue)[1] + ENTRIES_OFFSET + 2 * (count % QUEUE_SIZE), &(head as u16));
        self.write_available_index(queue, count + 1);
        self.queues[queue].chain_count += 1;
    }

    /// Publishes the chain `elements` in the next descriptors of `queue`, without a notification.
    pub fn post(&mut self, queue: usize, elements: &[Element]) {
        let first = self.queues[queue].descriptor_count;
        for (position, &(address, len, flags)) in (first..first + elements.len()).zip(elements).rev() {
            let flags = flags | if position + 1 < first + elements.len() { NEXT } else { 0 };
            let (flags, link) = match self.is_packed() {
                true => (flags | [AVAIL, USED][position / QUEUE_SIZE % 2], first % QUEUE_SIZE),
                false => (flags, (position + 1) % QUEUE_SIZE),
            };
            self.write_descriptor(queue, position % QUEUE_SIZE, (address, len, flags), link);
        }
        let slot_count = if self.is_packed() { elements.len() } else { 1 };
        self.queues[queue].descriptor_count += elements.len();
        self.queues[queue].slot_counts.push_back(slot_count);
        if !self.is_packed() {
            self.publish_head(queue, first % QUEUE_SIZE);
        }
    }

    /// Writes `value` to the doorbell of `queue`.
    pub fn write_doorbell(&self, queue: usize, value: u16) {
        self.write(NOTIFY_OFFSET + queue * NOTIFY_STRIDE, value);
    }

    /// Notifies the device of new chains in `queue`.
    pub fn kick(&self, queue: usize) {
        self.write_doorbell(queue, queue as u16);
    }

    /// Publishes the chain `elements` in `queue`, and notifies the device.
    pub fn submit(&mut self, queue: usize, elements: &[Element]) {
        self.post(queue, elements);
        self.kick(queue);
    }

    /// Posts a receive buffer of `len` bytes to `queue`, and returns it.
    pub fn post_receive(&mut self, queue: usize, len: usize) -> Element {
        let buffer = self.create_buffer(&vec![0xee; len], WRITE);
        self.submit(queue, &[buffer]);
        buffer
    }

    /// Removes the next used chain of `queue`, if there is one, and returns its ID and written length.
    pub fn pop_used(&mut self, queue: usize) -> Option<(usize, usize)> {
        let ([descriptors, _, used], position) = (self.area_offsets(queue), self.queues[queue].used_position);
        let (memory, slot) = (self.memory.span(), position % QUEUE_SIZE);
        let is_used = match self.is_packed() {
            true => {
                let flags: u16 = memory.read(descriptors + 16 * slot + 14);
                flags & (AVAIL | USED) == [AVAIL | USED, 0][position / QUEUE_SIZE % 2]
            }
            false => memory.read::<u16>(used + INDEX_OFFSET) != position as u16,
        };
        is_used.then(|| self.device.barrier().order_loads())?;
        self.queues[queue].used_position += self.queues[queue].slot_counts.pop_front()?;
        Some(if self.is_packed() {
            let PackedDescriptor { id, len, .. } = memory.read(descriptors + 16 * slot);
            (id.into(), len.get() as usize)
        } else {
            let UsedEntry { head, written_len } = memory.read(used + ENTRIES_OFFSET + 8 * slot);
            (head.get() as usize, written_len.get() as usize)
        })
    }

    /// Waits for [`RawVirtio::pop_used`].
    #[track_caller]
    pub fn wait_used(&mut self, queue: usize) -> (usize, usize) {
        let runtime = self.device.runtime().clone();
        runtime
            .poll_for(format_args!("a used chain in queue {queue}"), TIMEOUT, || Ok(self.pop_used(queue)))
            .unwrap()
    }

    /// Submits the command `number` with `data`, and returns the buffer for its reply.
    pub fn submit_command(&mut self, number: u16, data: &[u8]) -> Element {
        let chain = [(&number.to_be_bytes()[..], 0), (data, 0), (&[0xff; 128], WRITE)];
        let chain = chain.map(|(bytes, flags)| self.create_buffer(bytes, flags));
        self.submit(self.control_queue(), &chain);
        chain[2]
    }

    /// Executes `command` with `data`, and returns the acknowledgement and the result.
    #[track_caller]
    pub fn execute_command(&mut self, command: Command, data: &[u8]) -> Vec<u8> {
        let (address, ..) = self.submit_command(command as u16, data);
        let (_, len) = self.wait_used(self.control_queue());
        self.read_buffer((address, len, 0))
    }
}

impl Drop for RawVirtio {
    fn drop(&mut self) {
        _ = self.device.reset();
    }
}
