//! What the common code needs to know about one Intel controller.

use std::sync::atomic::AtomicBool;

use lanai_protocol::intel::descriptor::rx::ErrorBits;

use super::registers::Registers;
use crate::Result;
use crate::config::Config;

/// A register offset, and bits in that register.
#[derive(Clone, Copy)]
pub(super) struct RegisterBits {
    pub(super) offset: usize,
    pub(super) bits: u32,
}

/// The register blocks of the receive queues or of the send queues.
#[derive(Clone, Copy)]
pub(super) struct QueueBlocks {
    pub(super) first_offset: usize,
    /// The prefetch and write-back thresholds in the control register.
    pub(super) thresholds: u32,
    /// The bits in each block that permit relaxed ordering of the NIC's writes, which the driver clears.
    pub(super) relaxed_ordering: Option<RegisterBits>,
}

/// The offsets of the MSI-X registers, and their encodings.
pub(super) struct InterruptLayout {
    /// GPIE, with the bits that the chip needs in addition to the common ones.
    pub(super) mode: RegisterBits,
    pub(super) unmask: usize,
    pub(super) auto_clear: usize,
    pub(super) auto_mask: usize,
    /// The first EITR, and its interval field. On both chips, one microsecond is 4.
    pub(super) interval: RegisterBits,
    /// Returns the IVAR register of a queue pair, and whether the pair is in its high half.
    pub(super) locate_vectors: fn(queue_index: usize) -> (usize, bool),
}

/// The registers and the bring-up steps in which the controllers differ.
pub(crate) struct Chip {
    pub(super) name: &'static str,
    pub(super) interrupts: InterruptLayout,
    pub(super) receive_queues: QueueBlocks,
    pub(super) send_queues: QueueBlocks,
    /// SRRCTL in a receive queue's block, with the bit that drops frames when the queue is empty.
    pub(super) drop_enable: RegisterBits,
    /// The offset from a receive queue's block to the counter of those frames.
    pub(super) queue_drop_counter: usize,
    /// The other counters of dropped frames. Reading a counter clears it.
    pub(super) drop_counters: [(&'static str, usize); 5],
    pub(super) receive_enable: RegisterBits,
    pub(super) all_multicast: RegisterBits,
    /// The bit that accepts all unicast frames, in the register of `all_multicast`.
    pub(super) all_unicast: u32,
    /// The bits of MRQC that select RSS, and any hash fields that only this chip needs.
    pub(super) rss_mode: u32,
    pub(super) receive_errors: ErrorBits,
    /// The option that a data descriptor needs to use a context.
    pub(super) context_option: u32,
    /// Stops traffic and DMA, and returns the NIC to its power-on state.
    pub(super) reset: fn(&Registers) -> Result<()>,
    /// Sets up the MAC and the link after a reset, before the queues.
    pub(super) configure: fn(&Registers, &Config) -> Result<()>,
    /// Starts traffic once the queues are enabled.
    pub(super) enable_traffic: fn(&Registers) -> Result<()>,
    /// Returns whether the link is up. The flag is initially clear, and records that a pluggable module is set up.
    pub(super) poll_link: fn(&Registers, &AtomicBool) -> Result<bool>,
}
