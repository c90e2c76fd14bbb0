//! The data path of one slice, which is the Myri-10G's term for a set of send and receive rings.

use std::sync::atomic::{Ordering, fence};

use lanai_hal::Bar;
use lanai_protocol::myri10g::bar0;

use super::extension::Extension;
use super::receive::Receiver;
use super::send::SendRing;
use super::tokens::Tokens;
use crate::Result;
use crate::buffer::packet::Packet;
use crate::buffer::pool::Pool;
use crate::drivers::traits::{HealthTimer, Rings};

pub(super) struct Slice {
    sender: SendRing,
    receiver: Receiver,
    tokens: Tokens,
    extension: Option<Extension>,
    bar: Bar,
    health_timer: HealthTimer,
}

impl Slice {
    pub(super) fn new(
        bar: Bar,
        sender: SendRing,
        receiver: Receiver,
        tokens: Tokens,
        extension: Option<Extension>,
    ) -> Slice {
        Slice { sender, receiver, tokens, extension, bar, health_timer: HealthTimer::default() }
    }

    /// Acknowledges a pending interrupt. Without the extension, the NIC writes the interrupt block and partial blocks
    /// of completions only when it interrupts, so a polling driver must return the tokens too.
    #[inline]
    fn poll_interrupt(&self) {
        if self.extension.is_none() {
            self.tokens.acknowledge_interrupt();
        }
    }

    /// Detects a removal. A removed NIC's SRAM reads as all ones, which is cheaper to test than configuration space.
    #[cold]
    fn check_presence(&self) -> Result<()> {
        if self.bar.read::<u32>(bar0::HEADER_POINTER)? == u32::MAX {
            self.bar.device().read_command()?;
        }
        Ok(())
    }
}

impl Rings for Slice {
    fn send(&mut self, packets: &mut [Packet], pool: &Pool) -> Result<usize> {
        let sent = self.sender.publish(packets, pool);
        match &self.extension {
            Some(extension) => extension.wake_firmware().map(|()| sent),
            None => Ok(sent),
        }
    }

    fn poll_send_completions(&mut self) -> Result<usize> {
        self.poll_interrupt();
        self.sender.complete_requests(self.tokens.read_send_count())
    }

    fn receive(&mut self, packets: &mut Vec<Packet>, limit: usize, pool: &mut Pool) -> Result<()> {
        // Refilling first keeps it out of the latency of the frames returned, and reuses the buffers that the caller
        // has just dropped.
        self.receiver.refill(pool);
        self.poll_interrupt();
        self.receiver.receive(packets, limit)
    }

    fn has_frames(&self) -> bool {
        self.receiver.has_frames()
    }

    fn arm_interrupt(&mut self) -> Result<()> {
        self.tokens.acknowledge_interrupt();
        self.health_timer.force_next_check();
        // The caller polls the rings next. The fence ensures that it sees a new completion, or the NIC sees the
        // returned tokens.
        fence(Ordering::SeqCst);
        Ok(())
    }

    fn reports_failures(&self) -> bool {
        self.extension.is_some()
    }

    fn check_health(&mut self) -> Result<()> {
        if let Some(extension) = &self.extension {
            return extension.check_failure();
        }
        self.tokens.acknowledge_interrupt();
        if self.health_timer.is_due() { self.check_presence() } else { Ok(()) }
    }
}
