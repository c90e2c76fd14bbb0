//! A complete Myri-10G driver that sends and receives one frame at a time, by polling.
//!
//! Run it with `cargo run -p lanai-harness --example minimal_driver`, or copy it to `src/main.rs` of a new crate.
//! `docs/myri10g.md` has the `[dependencies]` block for that, and describes the registers that are used here.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};
use std::time::Duration;

use lanai_driver::myri10g::Card;
use lanai_driver::seam::{Device, DmaMemory, InterruptKind};
use lanai_driver::{Error, Result};
use lanai_harness::Setup;
use lanai_protocol::ethernet::MIN_FRAME;
use lanai_protocol::myri10g::{
    Command, Completion, InterruptBlock, RECEIVE_PAD, ReceiveEntry, SendDescriptor, SendFlags, TOKEN,
};

const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_FRAME_LEN: usize = 1518;
/// No buffer may cross a multiple of 2,048 bytes, so each one is aligned to its size.
const BUFFER_LEN: usize = 2048;
const RECEIVE_BUFFER_COUNT: usize = 8;

// Offsets in the driver's DMA memory. The interrupt block is at offset 0.
const SEND_BUFFER_OFFSET: usize = BUFFER_LEN;
const RECEIVE_BUFFERS_OFFSET: usize = 2 * BUFFER_LEN;
const COMPLETION_RING_OFFSET: usize = RECEIVE_BUFFERS_OFFSET + RECEIVE_BUFFER_COUNT * BUFFER_LEN;

/// The offset and length in bytes of a ring in the NIC's SRAM.
struct SramRing {
    offset: usize,
    len: usize,
}

impl SramRing {
    fn query(card: &Card, offset_command: Command, size_command: Command) -> Result<SramRing> {
        Ok(SramRing { offset: card.ask(offset_command, 0)?, len: card.ask(size_command, 0)? })
    }

    /// Returns the BAR0 offset of the `T` for the free-running counter `count`.
    fn entry_offset<T>(&self, count: usize) -> usize {
        self.offset + count * size_of::<T>() % self.len
    }
}

struct MinimalDriver {
    /// Declared first, so that dropping it stops DMA before `memory` is unmapped.
    card: Card,
    memory: DmaMemory,
    send_ring: SramRing,
    receive_ring: SramRing,
    claim_offset: usize,
    sent_count: usize,
    posted_count: usize,
    received_count: usize,
}

impl MinimalDriver {
    fn open(device: &Arc<dyn Device>) -> Result<MinimalDriver> {
        // `Card` maps BAR0, enables bus mastering, adopts the running firmware and runs mailbox commands.
        let card = Card::open(device)?;
        card.reset()?;
        let send_ring = SramRing::query(&card, Command::SEND_RING_OFFSET, Command::SEND_RING_SIZE)?;
        let receive_ring = SramRing::query(&card, Command::BIG_RING_OFFSET, Command::RECEIVE_RING_SIZE)?;
        let mut driver = MinimalDriver {
            // The completion ring has as many bytes as a receive ring.
            memory: DmaMemory::new(device, COMPLETION_RING_OFFSET + receive_ring.len)?,
            claim_offset: card.ask(Command::CLAIM_OFFSET, 0)?,
            card,
            send_ring,
            receive_ring,
            sent_count: 0,
            posted_count: 0,
            received_count: 0,
        };
        // The driver never waits for the interrupt, but MSI mode lets it acknowledge one without a deassert write.
        device.set_interrupts(InterruptKind::Msi, 1)?;
        for _ in 0..RECEIVE_BUFFER_COUNT {
            driver.post_receive_buffer()?;
        }

        let (card, address) = (&driver.card, driver.memory.address());
        card.ask(Command::SET_COMPLETION_SIZE, driver.receive_ring.len)?;
        card.tell(Command::SET_COMPLETION_RING, address + COMPLETION_RING_OFFSET, 0)?;
        card.tell(Command::SET_INTERRUPT_BLOCK, address, size_of::<InterruptBlock>() as u32)?;
        card.command(Command::SET_MAC, Command::SET_MAC.mac_arguments(card.mac()))?;
        card.ask(Command::SET_MTU, MAX_FRAME_LEN)?;
        // With a small size of 0, every frame goes to the big ring.
        card.ask(Command::SET_SMALL_SIZE, 0)?;
        card.ask(Command::SET_BIG_SIZE, BUFFER_LEN)?;
        card.ask(Command::UP, 0)?;
        Ok(driver)
    }

    /// Sends `frame`, and waits until the NIC has read it.
    fn send(&mut self, frame: &[u8]) -> Result<()> {
        // The NIC does not pad short frames.
        if !(MIN_FRAME..=MAX_FRAME_LEN).contains(&frame.len()) {
            return Err(Error::out_of_range("the frame length", frame.len(), MIN_FRAME..=MAX_FRAME_LEN));
        }
        self.memory.span().write_bytes(SEND_BUFFER_OFFSET, frame);
        let address = self.memory.address() + SEND_BUFFER_OFFSET;
        let flags = SendFlags::PLAIN | SendFlags::FIRST | SendFlags::SMALL;
        let count_and_flags = 1 << 16 | u32::from(flags.bits());
        let descriptor = [address.high(), address.low(), frame.len() as u32, count_and_flags];
        // `write_all` writes the last word last. Its nonzero flags pass the descriptor to the NIC.
        let offset = self.send_ring.entry_offset::<SendDescriptor>(self.sent_count);
        self.card.bar().write_all(offset, &descriptor.map(u32::to_be))?;
        self.sent_count += 1;

        let send_count = self.memory.span().atomic::<AtomicU32>(offset_of!(InterruptBlock, send_count));
        self.wait_until("a send completion", || {
            u32::from_be(send_count.load(Ordering::Acquire)) == self.sent_count as u32
        })
    }

    /// Waits for the next frame, and returns a copy of it.
    fn receive(&mut self) -> Result<Vec<u8>> {
        let slot_offset = self.received_count * size_of::<Completion>() % self.receive_ring.len;
        let slot = self.memory.span().atomic::<AtomicU32>(COMPLETION_RING_OFFSET + slot_offset);
        let read_len = || (u32::from_be(slot.load(Ordering::Acquire)) & 0xffff) as usize;
        self.wait_until("a received frame", || read_len() != 0)?;

        let len = read_len().min(MAX_FRAME_LEN);
        let frame = self.memory.span().at(buffer_offset(self.received_count) + RECEIVE_PAD, len).to_vec();
        slot.store(0, Ordering::Relaxed);
        self.received_count += 1;
        self.post_receive_buffer()?;
        Ok(frame)
    }

    /// Passes the next buffer to the NIC. The low word, which is written last, makes the entry valid.
    fn post_receive_buffer(&mut self) -> Result<()> {
        let address = self.memory.address() + buffer_offset(self.posted_count);
        let offset = self.receive_ring.entry_offset::<ReceiveEntry>(self.posted_count);
        self.posted_count += 1;
        self.card.bar().write_all(offset, &[address.high(), address.low()].map(u32::to_be))
    }

    /// Polls `is_done`. The NIC writes completions and the send count only when it interrupts, and interrupts only
    /// while it holds its tokens, so each interrupt is acknowledged and both tokens are returned.
    fn wait_until(&self, operation: &str, is_done: impl Fn() -> bool) -> Result<()> {
        let valid = self.memory.span().atomic::<AtomicU8>(offset_of!(InterruptBlock, valid));
        self.card.device().runtime().poll_for(operation, TIMEOUT, || {
            if valid.swap(0, Ordering::Acquire) != 0 {
                self.card.bar().write_all(self.claim_offset, &[TOKEN.to_be(); 2])?;
            }
            Ok(is_done().then_some(()))
        })?;
        self.card.bar().barrier().order_loads();
        Ok(())
    }
}

/// Returns the offset in DMA memory of the buffer for the frame with the sequence number `count`.
fn buffer_offset(count: usize) -> usize {
    RECEIVE_BUFFERS_OFFSET + count % RECEIVE_BUFFER_COUNT * BUFFER_LEN
}

/// Sends `frame_count` frames of different lengths between two devices, and compares what arrives.
fn exchange_frames(sender: &Arc<dyn Device>, receiver: &Arc<dyn Device>, frame_count: usize) -> Result<()> {
    let (mut sender, mut receiver) = (MinimalDriver::open(sender)?, MinimalDriver::open(receiver)?);
    let header = [&receiver.card.mac().0[..], &sender.card.mac().0, &[0x88, 0xb6]].concat();
    for index in 0..frame_count {
        let mut frame = header.clone();
        frame.resize(MIN_FRAME + index % (MAX_FRAME_LEN - MIN_FRAME + 1), index as u8);
        sender.send(&frame)?;
        assert_eq!(receiver.receive()?, frame);
    }
    Ok(())
}

#[cfg_attr(test, test)]
fn main() {
    // Enough to wrap every ring.
    const FRAME_COUNT: usize = 2500;
    // For a real NIC, use `lanai_driver::open("03:00.0")`.
    Setup::new(2).on_each_backend(|testbed| {
        exchange_frames(&testbed.device(0), &testbed.device(1), FRAME_COUNT).unwrap();
        println!("{:?}: {FRAME_COUNT} frames arrived intact", testbed.backend());
    });
}
