//! A Myri-10G driver with no validation, through which tests write arbitrary descriptors and commands.

use std::sync::Arc;

use lanai_driver::BusAddr;
use lanai_driver::myri10g::Card;
use lanai_driver::seam::{Device, DmaMemory};
use lanai_protocol::myri10g::{Command, Completion, InterruptBlock, SendDescriptor, TOKEN};

use crate::frames::TIMEOUT;

const COMPLETION_RING_OFFSET: usize = 0x1000;
/// Offset in [`RawDriver::memory`] from which tests may store frames and receive buffers.
pub const BUFFER_OFFSET: usize = 0x4000;

/// Drives one PCI function directly through its rings. Every method panics if a device access fails.
pub struct RawDriver {
    /// Command interface and BAR0 of the function.
    pub card: Card,
    /// DMA memory: the interrupt block at offset 0, then the completion ring, then the area at [`BUFFER_OFFSET`].
    pub memory: DmaMemory,
    sent_count: usize,
    posted_counts: [usize; 2],
    completed_count: usize,
}

impl RawDriver {
    /// Resets and configures `device` without sending `UP`. Small buffers hold 126 bytes, and big buffers one page.
    pub fn configure(device: &Arc<dyn Device>) -> RawDriver {
        let (card, memory) = (Card::open(device).unwrap(), DmaMemory::new(device, 0x40000).unwrap());
        card.ask(Command::RESET, 0).unwrap();
        let completion_bytes = card.ask(Command::RECEIVE_RING_SIZE, 0).unwrap();
        card.ask(Command::SET_COMPLETION_SIZE, completion_bytes).unwrap();
        card.tell(Command::SET_COMPLETION_RING, memory.address() + COMPLETION_RING_OFFSET, 0).unwrap();
        card.tell(Command::SET_INTERRUPT_BLOCK, memory.address(), 64).unwrap();
        card.command(Command::SET_MAC, Command::SET_MAC.mac_arguments(card.mac())).unwrap();
        for (command, value) in
            [(Command::SET_MTU, 9018), (Command::SET_SMALL_SIZE, 126), (Command::SET_BIG_SIZE, 4096)]
        {
            card.ask(command, value).unwrap();
        }
        RawDriver { card, memory, sent_count: 0, posted_counts: [0; 2], completed_count: 0 }
    }

    /// Configures `device` and sends `UP`.
    pub fn start(device: &Arc<dyn Device>) -> RawDriver {
        let driver = RawDriver::configure(device);
        driver.card.ask(Command::UP, 0).unwrap();
        driver
    }

    /// Writes `word` to SRAM, `offset` bytes after the SRAM offset that `command` returns.
    pub fn write_sram(&self, command: Command, offset: usize, word: u32) {
        self.card.bar().write(self.card.ask(command, 0).unwrap() + offset, word.to_be()).unwrap();
    }

    /// Returns a send descriptor with a count of 1 for `len` bytes at `offset` in [`RawDriver::memory`].
    pub fn make_descriptor(&self, offset: usize, len: usize, flags: u8) -> SendDescriptor {
        let address = (self.memory.address() + offset).0.into();
        SendDescriptor { address, len: (len as u16).into(), count: 1, flags, ..SendDescriptor::default() }
    }

    /// Writes `descriptors` to the send ring in reverse order, so that the first one publishes the request.
    pub fn send(&mut self, descriptors: &[SendDescriptor]) {
        let ring = self.card.ask(Command::SEND_RING_OFFSET, 0).unwrap();
        for (index, descriptor) in descriptors.iter().enumerate().rev() {
            let words: [u32; 4] = zerocopy::transmute!(*descriptor);
            self.card.bar().write_all(ring + (self.sent_count + index) * 16, &words).unwrap();
        }
        self.sent_count += descriptors.len();
    }

    /// Posts the buffer at `address` to the big or the small receive ring.
    pub fn post_receive(&mut self, is_big: bool, address: BusAddr) {
        let ring = if is_big { Command::BIG_RING_OFFSET } else { Command::SMALL_RING_OFFSET };
        let offset = 8 * self.posted_counts[usize::from(is_big)];
        self.write_sram(ring, offset, address.high());
        self.write_sram(ring, offset + 4, address.low());
        self.posted_counts[usize::from(is_big)] += 1;
    }

    /// Polls `ready` until it returns a value. `description` identifies the wait in the panic after a timeout.
    pub fn wait_until<T>(&self, description: &str, mut ready: impl FnMut() -> Option<T>) -> T {
        self.card.device().runtime().poll_for(description, TIMEOUT, || Ok(ready())).unwrap()
    }

    /// Returns the completion in slot `index`, if the NIC has written it.
    pub fn read_completion(&self, index: usize) -> Option<Completion> {
        Some(self.memory.span().read::<Completion>(COMPLETION_RING_OFFSET + 4 * index))
            .filter(|slot| slot.len != 0)
    }

    /// Frees the completion slot `index`.
    pub fn clear_completion(&self, index: usize) {
        self.memory.span().write(COMPLETION_RING_OFFSET + 4 * index, &0u32);
    }

    /// Waits for the next completion. The NIC writes completions only with an interrupt, so this acknowledges each
    /// interrupt and returns both tokens.
    pub fn wait_for_completion(&mut self) -> Completion {
        let index = self.completed_count;
        self.completed_count += 1;
        self.wait_until("a completion", || {
            if self.read_interrupt_block().valid != 0 {
                self.acknowledge_interrupt();
                self.write_sram(Command::CLAIM_OFFSET, 0, TOKEN);
            }
            self.read_completion(index)
        })
    }

    /// Returns a copy of the interrupt block.
    pub fn read_interrupt_block(&self) -> InterruptBlock {
        self.memory.span().read(0)
    }

    /// Waits until the interrupt block is valid, and returns it.
    pub fn wait_for_interrupt(&self) -> InterruptBlock {
        self.wait_until("an interrupt", || (self.read_interrupt_block().valid != 0).then_some(()));
        self.read_interrupt_block()
    }

    /// Deasserts the interrupt, invalidates the interrupt block and returns the interrupt token, but not the receive
    /// token.
    pub fn acknowledge_interrupt(&self) {
        self.write_sram(Command::DEASSERT_OFFSET, 0, 0);
        self.memory.span().write(63, &0u8);
        self.write_sram(Command::CLAIM_OFFSET, 4, TOKEN);
    }
}

impl Drop for RawDriver {
    fn drop(&mut self) {
        _ = self.card.stop();
    }
}
