//! The blocking calls of a [`Nic`], and its interface to an event loop.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use lanai_hal::Interrupt;
use lanai_protocol::Deadline;

use super::queue::Queue;
use super::{Nic, SEND_TIMEOUT};
use crate::buffer::packet::Packet;
use crate::{Error, PollPolicy, Result};

/// The longest sleep between two health checks. A NIC that has failed may not interrupt.
const MAX_SLEEP: Duration = Duration::from_millis(500);
/// Additional polls between two health checks while the caller spins.
const SPINS_PER_HEALTH_CHECK: usize = 15;

impl Nic {
    /// Sets the way in which this queue's blocking calls wait. The default is [`PollPolicy::Adaptive`].
    pub fn set_poll_policy(&mut self, policy: PollPolicy) {
        self.backoff.set_policy(policy);
    }

    /// Waits until `is_ready` returns `true`. Returns `false` after `timeout`.
    fn wait_until(
        &mut self,
        timeout: Duration,
        mut is_ready: impl FnMut(&mut Queue) -> Result<bool>,
    ) -> Result<bool> {
        if is_ready(self.queue())? {
            return Ok(true);
        }
        let mut deadline = Deadline::new(self.runtime.now(), timeout);
        let spin_count = if self.runtime.is_virtual() { 0 } else { SPINS_PER_HEALTH_CHECK };
        self.backoff.reset();
        loop {
            for _ in 0..spin_count {
                if self.backoff.try_spin() && is_ready(self.queue())? {
                    return Ok(true);
                }
            }
            let is_polling = self.backoff.pause_until(&self.runtime, deadline.next_check());
            if !is_polling {
                self.request_interrupt()?;
            }
            // The clock is read before the last poll, so that being descheduled cannot cause a timeout.
            let has_expired = !is_polling && deadline.has_expired(self.runtime.now());
            if is_ready(self.queue())? {
                return Ok(true);
            }
            self.check_health()?;
            if has_expired {
                return Ok(false);
            }
            if !is_polling && self.backoff.policy().allows_sleep(&self.runtime) {
                self.interrupt.wait(deadline.next_check().min(self.runtime.now() + MAX_SLEEP));
            }
        }
    }

    fn request_interrupt(&mut self) -> Result<()> {
        self.interrupt.take_pending();
        self.watchdog.force_next_check();
        self.queue().rings().arm_interrupt()?;
        // The receive rings may need the buffers of completed sends.
        self.queue().reap()
    }

    /// Waits until a frame can be received. Returns `false` after `timeout`.
    ///
    /// # Errors
    /// A [device error](Nic#device-errors).
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        self.wait_until(timeout, Queue::has_frames)
    }

    /// Waits until all sends have completed.
    ///
    /// # Errors
    /// [`Error::Timeout`] after `timeout`, or another [device error](Nic#device-errors).
    pub fn flush(&mut self, timeout: Duration) -> Result<()> {
        self.wait_for_in_flight(0, timeout)
    }

    /// Waits until at most `max_count` sends are in flight.
    fn wait_for_in_flight(&mut self, max_count: usize, timeout: Duration) -> Result<()> {
        if self.wait_until(timeout, |queue| queue.reap().map(|()| queue.in_flight_count() <= max_count))? {
            return Ok(());
        }
        self.check_bus_master()?;
        Err(Error::Timeout { operation: format!("{} sends", self.queue().in_flight_count()), timeout })
    }

    /// Waits until one of `in_flight_count` sends has completed, which frees a ring slot and a buffer.
    fn wait_for_send_completion(&mut self, in_flight_count: usize) -> Result<()> {
        self.wait_for_in_flight(in_flight_count.checked_sub(1).ok_or(Error::NoBuffers)?, SEND_TIMEOUT)
    }

    /// Allocates one packet of `len` bytes, whose buffer is not cleared. If no buffer is free, waits for a send to
    /// complete.
    ///
    /// # Errors
    /// [`Error::NoBuffers`] if the caller holds every buffer, and those of [`Nic::alloc_burst`].
    pub fn alloc(&mut self, len: usize) -> Result<Packet> {
        let mut packets = Vec::new();
        loop {
            let in_flight_count = self.queue().in_flight_count();
            self.alloc_burst(&mut packets, 1, len)?;
            match packets.pop() {
                Some(packet) => return Ok(packet),
                None => self.wait_for_send_completion(in_flight_count)?,
            }
        }
    }

    /// Sends and removes all of `packets`, and waits whenever the send ring is full.
    ///
    /// # Errors
    /// Those of [`Nic::send`], and [`Error::NoBuffers`] if a packet from another NIC cannot be copied.
    pub fn send_all(&mut self, packets: &mut Vec<Packet>) -> Result<()> {
        // Calls may be seconds apart, so the watchdog cannot wait for its usual number of polls.
        self.watchdog.force_next_check();
        while !packets.is_empty() {
            let in_flight_count = self.queue().in_flight_count();
            if self.send(packets)? == 0 {
                self.wait_for_send_completion(in_flight_count)?;
            }
        }
        Ok(())
    }

    /// Copies `frame` into a packet and sends it.
    ///
    /// # Errors
    /// Those of [`Nic::alloc`] and [`Nic::send_all`].
    pub fn send_frame(&mut self, frame: &[u8]) -> Result<()> {
        let mut packet = self.alloc(frame.len())?;
        packet.copy_from_slice(frame);
        self.send_all(&mut vec![packet])
    }

    /// Returns the next frame, or `None` if none arrives within `timeout`.
    ///
    /// # Errors
    /// A [device error](Nic#device-errors).
    pub fn receive_frame(&mut self, timeout: Duration) -> Result<Option<Packet>> {
        let (mut packets, start) = (Vec::new(), self.runtime.now());
        let mut remaining_time = timeout;
        // The driver drops a frame that the NIC has stored although it exceeds the MTU.
        while self.wait(remaining_time)? && self.receive(&mut packets, 1)? == 0 && !remaining_time.is_zero() {
            remaining_time = timeout.saturating_sub(self.runtime.now() - start);
        }
        Ok(packets.pop())
    }

    /// Enables the interrupt before the caller sleeps on [`Nic::descriptor`] or [`Nic::interrupt`]. Returns `false` if
    /// frames have arrived already, in which case the caller must not sleep.
    ///
    /// # Errors
    /// A [device error](Nic#device-errors).
    pub fn arm(&mut self) -> Result<bool> {
        self.request_interrupt()?;
        self.check_health()?;
        Ok(!self.queue().has_frames()?)
    }

    /// Returns a file descriptor for `poll` or `epoll`, or `None` in virtual time. After [`Nic::arm`] it becomes
    /// readable when a frame arrives, a send completes or the NIC fails. It must not be read.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.poll_descriptor.get()
    }

    /// Returns the queue's interrupt. With a clone, a thread can sleep without borrowing the `Nic`, or wake a thread
    /// that sleeps in it.
    pub fn interrupt(&self) -> &Interrupt {
        &self.interrupt
    }
}

/// Returns [`Nic::descriptor`].
///
/// # Panics
/// In virtual time, which has no file descriptors.
impl AsFd for Nic {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor().expect("a NIC in virtual time has no file descriptor")
    }
}

impl AsRawFd for Nic {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
