//! The data path of one queue pair.

use lanai_hal::Interrupt;

use super::receive::Receiver;
use super::send::Sender;
use super::transport::StatusRegister;
use crate::Result;
use crate::buffer::packet::Packet;
use crate::buffer::pool::Pool;
use crate::drivers::traits::{HealthTimer, Rings};

/// A queue pair whose frames have a header of `HEADER_LEN` bytes.
pub(super) struct QueuePair<const HEADER_LEN: usize> {
    receiver: Receiver,
    sender: Sender,
    interrupt: Interrupt,
    status: StatusRegister,
    health_timer: HealthTimer,
}

impl<const HEADER_LEN: usize> QueuePair<HEADER_LEN> {
    pub(super) fn create_rings(
        receiver: Receiver,
        sender: Sender,
        interrupt: Interrupt,
        status: StatusRegister,
    ) -> Box<dyn Rings> {
        Box::new(Self { receiver, sender, interrupt, status, health_timer: HealthTimer::default() })
    }
}

impl<const HEADER_LEN: usize> Rings for QueuePair<HEADER_LEN> {
    fn send(&mut self, packets: &mut [Packet], pool: &Pool) -> Result<usize> {
        self.sender.send::<HEADER_LEN, true>(packets, pool)
    }

    fn send_plain(&mut self, packets: &mut [Packet], pool: &Pool) -> Result<usize> {
        self.sender.send::<HEADER_LEN, false>(packets, pool)
    }

    fn poll_send_completions(&mut self) -> Result<usize> {
        self.sender.poll_completions()
    }

    fn receive(&mut self, packets: &mut Vec<Packet>, limit: usize, pool: &mut Pool) -> Result<()> {
        self.receiver.refill::<HEADER_LEN>(pool)?;
        self.receiver.receive::<HEADER_LEN>(packets, limit)
    }

    fn has_frames(&self) -> bool {
        self.receiver.queue().used_count() > 0
    }

    fn arm_interrupt(&mut self) -> Result<()> {
        let is_receiver_armed = self.receiver.queue().arm_interrupt();
        let is_sender_armed = self.sender.queue().arm_interrupt();
        if !(is_receiver_armed && is_sender_armed) {
            self.interrupt.raise();
        }
        self.health_timer.force_next_check();
        Ok(())
    }

    fn check_health(&mut self) -> Result<()> {
        if self.health_timer.is_due() { self.status.check_running() } else { Ok(()) }
    }
}
