//! A driver for the 82599 and the 82576 with no validation, through which tests write arbitrary registers and
//! descriptors.

use std::sync::Arc;

use lanai_driver::seam::{Bar, Device, DmaMemory};
use lanai_driver::{BusAddr, MacAddr};
use lanai_protocol::intel::descriptor::{DONE, Descriptor, tx};
use lanai_protocol::intel::*;

use crate::frames::TIMEOUT;
use crate::raw_driver::BUFFER_OFFSET;

/// The number of slots in each ring.
pub const SLOT_COUNT: usize = 16;
/// The command of a data descriptor that is not the last of its request.
pub const DATA: u32 = tx::ADVANCED | tx::TYPE_DATA | tx::INSERT_FCS;
/// The command bits of a request's last descriptor.
pub const LAST: u32 = tx::END_OF_PACKET | tx::REPORT_STATUS;

/// One of the driver's two queues.
#[derive(Clone, Copy)]
pub struct RawQueue {
    /// The offset of the queue's register block.
    pub block: usize,
    ring_offset: usize,
}

/// Drives one send and one receive queue directly. Every method panics if a device access fails.
pub struct RawIntelDriver {
    /// BAR0.
    pub bar: Bar,
    /// DMA memory: the rings, and then the area at [`BUFFER_OFFSET`].
    pub memory: DmaMemory,
    /// Whether the NIC is an 82599.
    pub is_82599: bool,
    /// The send queue.
    pub tx: RawQueue,
    /// Receive queue 0.
    pub rx: RawQueue,
}

impl RawIntelDriver {
    /// Resets `device`, and starts send queue `tx_index` and receive queue 0 with 2 KiB buffers.
    pub fn start(device: &Arc<dyn Device>, tx_index: usize) -> RawIntelDriver {
        device.set_bus_master(true).unwrap();
        let is_82599 = device.read_id().unwrap() == i82599::IDS[0];
        let (tx_blocks, rx_blocks) = match is_82599 {
            true => (i82599::SEND_QUEUES, i82599::RECEIVE_QUEUES),
            false => (i82576::SEND_QUEUES, i82576::RECEIVE_QUEUES),
        };
        let driver = RawIntelDriver {
            bar: Bar::map(device, 0).unwrap(),
            memory: DmaMemory::new(device, 0x40000).unwrap(),
            is_82599,
            tx: RawQueue { block: tx_blocks + 0x40 * tx_index, ring_offset: 0 },
            rx: RawQueue { block: rx_blocks, ring_offset: 0x1000 },
        };
        driver.write(CTRL, CTRL_RESET);
        driver.write(driver.srrctl_offset(), SRRCTL_ADVANCED_ONE_BUFFER | 2);
        if is_82599 {
            driver.write(i82599::FCTRL, i82599::FCTRL_BROADCAST);
            driver.write(i82599::RXCTRL, i82599::RXCTRL_ENABLE);
            driver.write(i82599::DMATXCTL, i82599::DMATXCTL_ENABLE);
        } else {
            driver.write(i82576::RCTL, i82576::RCTL_ENABLE | i82576::RCTL_BROADCAST | i82576::RCTL_STRIP_CRC);
            driver.write(i82576::TCTL, i82576::TCTL_ENABLE | i82576::TCTL_PAD);
        }
        for queue in [driver.tx, driver.rx] {
            driver.configure_queue(
                queue,
                driver.memory.address() + queue.ring_offset,
                16 * SLOT_COUNT as u32,
            );
        }
        driver
    }

    /// Disables `queue`, gives it an empty ring of `byte_count` bytes at `base`, and enables it.
    pub fn configure_queue(&self, queue: RawQueue, base: BusAddr, byte_count: u32) {
        for (offset, value) in [
            (QUEUE_CONTROL, 0),
            (QUEUE_BASE_LOW, base.low()),
            (QUEUE_BASE_HIGH, base.high()),
            (QUEUE_BYTES, byte_count),
            (QUEUE_HEAD, 0),
            (QUEUE_TAIL, 0),
            (QUEUE_CONTROL, QUEUE_ENABLE),
        ] {
            self.write(queue.block + offset, value);
        }
    }

    /// Returns the offset of the receive queue's SRRCTL.
    pub fn srrctl_offset(&self) -> usize {
        self.rx.block + if self.is_82599 { i82599::QUEUE_SRRCTL } else { i82576::QUEUE_SRRCTL }
    }

    /// Reads the register at `offset`.
    pub fn read(&self, offset: usize) -> u32 {
        u32::from_le(self.bar.read(offset).unwrap())
    }

    /// Writes the register at `offset`.
    pub fn write(&self, offset: usize, value: u32) {
        self.bar.write(offset, value.to_le()).unwrap();
    }

    /// Sets or clears bits in a register. The first offset and bits are those of the 82599, and the second those of
    /// the 82576.
    pub fn modify(&self, [on_82599, on_82576]: [(usize, u32); 2], is_set: bool) {
        let (offset, bits) = if self.is_82599 { on_82599 } else { on_82576 };
        self.write(offset, if is_set { self.read(offset) | bits } else { self.read(offset) & !bits });
    }

    /// Returns the first receive address.
    pub fn read_mac(&self) -> MacAddr {
        let ([a, b, c, d], [e, f, ..]) = (self.read(RAL).to_le_bytes(), self.read(RAH).to_le_bytes());
        MacAddr([a, b, c, d, e, f])
    }

    /// Returns the bus address of the 4 KiB buffer `index`.
    pub fn buffer_address(&self, index: usize) -> BusAddr {
        self.memory.address() + BUFFER_OFFSET + index * 4096
    }

    /// Stores `frame` from buffer `index` on, and returns a descriptor that sends it without offloads.
    pub fn stage_frame(&self, index: usize, frame: &[u8]) -> Descriptor {
        self.memory.span().write_bytes(BUFFER_OFFSET + index * 4096, frame);
        let len = frame.len() as u32;
        Descriptor::new(self.buffer_address(index).0, DATA | LAST | len, len << tx::PAYLOAD_LEN_SHIFT)
    }

    /// Returns the first `len` bytes of buffer `index`.
    pub fn read_buffer(&self, index: usize, len: usize) -> Vec<u8> {
        self.memory.span().at(BUFFER_OFFSET + index * 4096, len).to_vec()
    }

    /// Writes `descriptor` to `slot` of `queue`.
    pub fn write_slot(&self, queue: RawQueue, slot: usize, descriptor: Descriptor) {
        self.memory.span().write(queue.ring_offset + 16 * (slot % SLOT_COUNT), &descriptor);
    }

    /// Writes `descriptors` at the tail of `queue`, and then advances the tail.
    pub fn post(&self, queue: RawQueue, descriptors: &[Descriptor]) {
        let tail = self.read(queue.block + QUEUE_TAIL) as usize;
        for (index, descriptor) in descriptors.iter().enumerate() {
            self.write_slot(queue, tail + index, *descriptor);
        }
        self.write(queue.block + QUEUE_TAIL, ((tail + descriptors.len()) % SLOT_COUNT) as u32);
    }

    /// Posts buffer `index` to the receive queue.
    pub fn post_buffer(&self, index: usize) {
        self.post(self.rx, &[Descriptor::new(self.buffer_address(index).0, 0, 0)]);
    }

    /// Polls until `is_ready` returns `true`. `description` identifies the wait in the panic after a timeout.
    pub fn wait_until(&self, description: &str, mut is_ready: impl FnMut() -> bool) {
        self.bar.device().runtime().poll_for(description, TIMEOUT, || Ok(is_ready().then_some(()))).unwrap();
    }

    /// Waits until the head of `queue` has passed `slot`, and returns the descriptor there.
    pub fn wait_for_slot(&self, queue: RawQueue, slot: usize) -> Descriptor {
        self.wait_until("the head", || self.read(queue.block + QUEUE_HEAD) as usize > slot);
        self.memory.span().read(queue.ring_offset + 16 * slot)
    }

    /// Waits for the send descriptor in `slot`, and asserts that it has DD.
    pub fn expect_sent(&self, slot: usize) {
        assert_eq!(self.wait_for_slot(self.tx, slot).second, DONE);
    }
}

impl Drop for RawIntelDriver {
    fn drop(&mut self) {
        _ = self.bar.device().reset();
    }
}
