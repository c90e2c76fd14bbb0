//! The processor, memory and host bus of one NIC, and the send and receive engines that share them.
//!
//! Each engine processes one packet at a time. A send uses the processor, the bus, and the processor again while the
//! link transmits the packet. A receive uses the processor and then the bus. The link and both engines run
//! concurrently.

use std::collections::VecDeque;

use lanai_protocol::{Class, Time};

use super::in_flight::InFlightFrame;
use crate::cluster::CardTiming;
use crate::frame::Processing;

/// The queues of one NIC.
#[derive(Default)]
pub(super) struct Pipeline {
    /// The front frame is in the send engine.
    pub(super) send_queue: VecDeque<InFlightFrame>,
    /// If the front of `send_queue` is a broadcast, the next NIC that needs a copy.
    pub(super) next_broadcast_nic: usize,
    /// For each class, the number of control packets passed to the link since the last data packet.
    pub(super) controls_since_data: [usize; Class::COUNT],
    /// The front frame is in the receive engine.
    pub(super) receive_queue: VecDeque<InFlightFrame>,
    /// Frames that are in host memory, and whose host overhead has not yet elapsed.
    pub(super) delivery_queue: VecDeque<InFlightFrame>,
    pub(super) last_delivery_time: Time,
    pub(super) resources: Resources,
}

/// The times at which a NIC's processor and host bus become free.
#[derive(Default)]
pub(super) struct Resources {
    processor_free_time: Time,
    bus_free_time: Time,
}

impl Resources {
    /// Reserves the processor for `cycles`, and returns the completion time.
    pub(super) fn reserve_processor(&mut self, timing: &CardTiming, now: Time, cycles: u32) -> Time {
        self.processor_free_time =
            self.processor_free_time.max(now) + timing.processor.duration_of_cycles(cycles.into());
        self.processor_free_time
    }

    /// Reserves the bus for the DMA that `processing` requires, and returns the completion time.
    pub(super) fn reserve_bus(&mut self, timing: &CardTiming, now: Time, processing: Processing) -> Time {
        let Processing::HostData { dma_bytes } = processing else { return now };
        // Each byte is written to NIC memory and read from it, and the processor stalls during both.
        let stall_duration = timing.memory.transfer_time(2 * u64::from(dma_bytes));
        self.processor_free_time = self.processor_free_time.max(now) + stall_duration;
        self.bus_free_time =
            self.bus_free_time.max(now) + timing.bus_latency.0 + timing.bus.transfer_time(dma_bytes.into());
        self.bus_free_time
    }
}
