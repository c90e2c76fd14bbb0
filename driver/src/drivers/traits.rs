//! The traits that the driver of each NIC model implements. Buffer pools, validation, statistics and waiting are common
//! to all.

use std::collections::BTreeMap;

use lanai_hal::Interrupt;
use lanai_protocol::MacAddr;

use crate::Result;
use crate::buffer::packet::Packet;
use crate::buffer::pool::Pool;
use crate::config::Filter;

/// The optional features of a running NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Whether the NIC inserts TCP and UDP checksums. If not, the driver computes them.
    pub tx_checksum: bool,
    /// Whether the NIC can verify the checksums of received frames.
    pub rx_checksum: bool,
    /// Whether the NIC applies a [`Filter`]. If not, it accepts more frames than the filter specifies.
    pub multicast_filter: bool,
}

impl Capabilities {
    pub(crate) const ALL: Capabilities =
        Capabilities { tx_checksum: true, rx_checksum: true, multicast_filter: true };
}

/// The control path of a NIC, which all its queues share.
pub(crate) trait Driver: Send + Sync {
    /// Returns the product name, with the firmware version if there is one.
    fn model(&self) -> String;

    fn mac(&self) -> MacAddr;

    fn capabilities(&self) -> Capabilities {
        Capabilities::ALL
    }

    fn is_link_up(&self) -> Result<bool>;

    fn set_filter(&self, filter: &Filter) -> Result<()>;

    /// Runs a command of lanai's extension. Returns `None` if the extension is not enabled.
    fn execute_extension_command(&self, _number: u32, _arguments: [u32; 3]) -> Option<Result<u32>> {
        None
    }

    /// Returns the numbers of frames that the NIC has dropped, by reason.
    fn read_drop_counters(&self) -> Result<BTreeMap<&'static str, u64>>;

    /// Stops traffic and DMA. The rings are dropped afterwards, even if this fails.
    fn stop(&self) -> Result<()>;
}

/// The data path of one send queue and one receive queue.
pub(crate) trait Rings: Send {
    /// Publishes as many of `packets` as fit the ring, and returns their number. The packets are from `pool`, padded
    /// and within the MTU. The caller keeps their buffers until they complete.
    fn send(&mut self, packets: &mut [Packet], pool: &Pool) -> Result<usize>;

    /// Does the same as [`Rings::send`] for packets without an offload.
    fn send_plain(&mut self, packets: &mut [Packet], pool: &Pool) -> Result<usize> {
        self.send(packets, pool)
    }

    /// Returns the number of packets that have completed since the last call, in sending order. It never exceeds the
    /// number in flight.
    fn poll_send_completions(&mut self) -> Result<usize>;

    /// Appends up to `limit` frames to `packets`. It refills the receive rings from `pool`, even if `limit` is 0.
    fn receive(&mut self, packets: &mut Vec<Packet>, limit: usize, pool: &mut Pool) -> Result<()>;

    fn has_frames(&self) -> bool;

    /// Enables an interrupt for the next received frame or completed send.
    fn arm_interrupt(&mut self) -> Result<()>;

    /// Does periodic work, such as acknowledging interrupts, and fails if the NIC has failed. It is called before each
    /// send and after each empty poll.
    fn check_health(&mut self) -> Result<()>;

    /// Returns whether [`Rings::check_health`] also detects a reboot or a removal. If not, the watchdog checks for
    /// those.
    fn reports_failures(&self) -> bool {
        false
    }
}

/// Limits the rate at which a status register is read, because each MMIO read stalls the processor.
#[derive(Default)]
pub(crate) struct HealthTimer(u16);

impl HealthTimer {
    /// Counts a poll, and returns `true` once in 65,536 calls.
    pub(crate) fn is_due(&mut self) -> bool {
        self.0 = self.0.wrapping_add(1);
        self.0 == 0
    }

    /// Makes the next [`is_due`](Self::is_due) return `true`, for a caller that is about to sleep.
    pub(crate) fn force_next_check(&mut self) {
        self.0 = u16::MAX;
    }
}

/// The control path and the queues of a NIC that has been brought up.
pub(crate) struct StartedDevice {
    pub(crate) driver: Box<dyn Driver>,
    pub(crate) queues: Vec<(Box<dyn Rings>, Interrupt)>,
}
