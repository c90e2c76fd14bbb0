//! The NIC's statistics registers. The data path counts here, and a read of a register adds the counts to it.

use lanai_protocol::MacAddr;

use super::settings::FCS_LEN;
use crate::device::DeviceContext;
use crate::frame::Frame;
use crate::stats::Counter;
use crate::toolkit::RegisterFile;

pub(super) const CRCERRS: usize = 0x4000;
const RUC: usize = 0x40a4;
const ROC: usize = 0x40ac;

/// The offsets of one direction's counters, which are the same in both chips.
struct TrafficRegisters {
    /// The good and the total count, which the model keeps equal.
    frames: [usize; 2],
    bytes: [usize; 2],
    broadcast: usize,
    multicast: usize,
    first_size_class: usize,
}

const RECEIVE_REGISTERS: TrafficRegisters = TrafficRegisters {
    frames: [0x4074, 0x40d0],
    bytes: [0x4088, 0x40c0],
    broadcast: 0x4078,
    multicast: 0x407c,
    first_size_class: 0x405c,
};
const SEND_REGISTERS: TrafficRegisters = TrafficRegisters {
    frames: [0x4080, 0x40d4],
    bytes: [0x4090, 0x40c8],
    broadcast: 0x40f4,
    multicast: 0x40f0,
    first_size_class: 0x40d8,
};

/// The counts of one queue. Bytes exclude the FCS.
#[derive(Clone, Copy, Default)]
pub(super) struct QueueCounts {
    pub(super) frames: u64,
    pub(super) bytes: u64,
    /// Frames for which a queue with DROP_EN had no descriptors.
    pub(super) drops: u64,
}

/// The good frames of one direction.
#[derive(Default)]
pub(super) struct Traffic {
    /// Frames of up to 64, 127, 255, 511 and 1,023 bytes with the FCS, and longer ones.
    by_size: [u64; 6],
    bytes: u64,
    broadcast: u64,
    multicast: u64,
}

/// Adds `amount` to a 32-bit counter, which stops at its maximum.
pub(super) fn add_to_counter(registers: &RegisterFile, offset: usize, amount: u64) {
    registers.update(offset, |count| (u64::from(count) + amount).min(u32::MAX.into()) as u32);
}

/// Sets the counter whose halves are at `offset` and `offset + 4`.
pub(super) fn set_wide_counter(registers: &RegisterFile, offset: usize, value: u64) {
    registers.set(offset, value as u32);
    registers.set(offset + 4, (value >> 32) as u32);
}

impl Traffic {
    /// Counts `count` frames of `len` bytes each, without the FCS, here and in `queue`.
    #[inline]
    pub(super) fn add_frames(
        &mut self,
        queue: &mut QueueCounts,
        destination: MacAddr,
        len: usize,
        count: usize,
    ) {
        let (wire_len, count) = ((len + FCS_LEN) as u64, count as u64);
        self.by_size[if wire_len <= 64 { 0 } else { (wire_len.ilog2() as usize - 5).min(5) }] += count;
        self.bytes += wire_len * count;
        if destination == MacAddr::BROADCAST {
            self.broadcast += count;
        } else if destination.is_multicast() {
            self.multicast += count;
        }
        queue.frames += count;
        queue.bytes += len as u64 * count;
    }

    /// Counts `frames` here and in `queue`.
    #[inline]
    pub(super) fn add_burst(&mut self, queue: &mut QueueCounts, frames: &[Frame<'_>]) {
        // The frames of a burst usually have the same length and destination.
        let Some(first) = frames.first() else { return };
        let key_of = |frame: &Frame<'_>| (frame.payload().len(), frame.address_key().0);
        if frames.iter().all(|frame| key_of(frame) == key_of(first)) {
            return self.add_frames(queue, first.header().destination, first.size(), frames.len());
        }
        frames.iter().for_each(|frame| self.add_frames(queue, frame.header().destination, frame.size(), 1));
    }

    fn add_to_registers(self, registers: &RegisterFile, offsets: &TrafficRegisters) {
        for (frames, bytes) in offsets.frames.into_iter().zip(offsets.bytes) {
            add_to_counter(registers, frames, self.by_size.iter().sum());
            let total = u64::from(registers.get(bytes + 4)) << 32 | u64::from(registers.get(bytes));
            set_wide_counter(registers, bytes, total.saturating_add(self.bytes));
        }
        add_to_counter(registers, offsets.broadcast, self.broadcast);
        add_to_counter(registers, offsets.multicast, self.multicast);
        for (index, count) in self.by_size.into_iter().enumerate() {
            add_to_counter(registers, offsets.first_size_class + 4 * index, count);
        }
    }
}

/// The counts since the last [`Statistics::flush`].
#[derive(Default)]
pub(super) struct Statistics {
    pub(super) received: Traffic,
    pub(super) sent: Traffic,
    /// Frames for which a queue without DROP_EN had no descriptors.
    pub(super) missed_count: u64,
    pub(super) runt_count: u64,
    pub(super) oversize_count: u64,
    pub(super) segmentation_count: u64,
    /// The emulator's `bad-crc` counter at the last flush.
    crc_error_total: u64,
}

impl Statistics {
    pub(super) fn new(context: &DeviceContext) -> Statistics {
        Statistics { crc_error_total: context.stats().get(Counter::BadCrc), ..Statistics::default() }
    }

    /// Adds the counts to the registers. `mpc` is the offset of MPC, and `tsctc` that of TSCTC if the chip has it.
    pub(super) fn flush(
        &mut self,
        context: &DeviceContext,
        registers: &RegisterFile,
        mpc: usize,
        tsctc: Option<usize>,
    ) {
        let counts = std::mem::replace(self, Statistics::new(context));
        counts.received.add_to_registers(registers, &RECEIVE_REGISTERS);
        counts.sent.add_to_registers(registers, &SEND_REGISTERS);
        add_to_counter(registers, CRCERRS, self.crc_error_total - counts.crc_error_total);
        add_to_counter(registers, mpc, counts.missed_count);
        add_to_counter(registers, RUC, counts.runt_count);
        add_to_counter(registers, ROC, counts.oversize_count);
        tsctc.into_iter().for_each(|offset| add_to_counter(registers, offset, counts.segmentation_count));
    }
}
