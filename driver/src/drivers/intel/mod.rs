//! The driver for Intel's 82576 and 82599. They have the same rings, and [`Chip`] describes their differences.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod chip;
pub(super) mod i82576;
pub(super) mod i82599;
mod queue;
mod receive;
mod registers;
mod semaphore;
mod send;
mod sfp;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lanai_hal::{Device, DmaMemory, DriverClaim, InterruptKind, lock_mutex};
use lanai_protocol::MacAddr;
use lanai_protocol::intel::*;

use crate::buffer::packet::Packet;
use crate::buffer::pool::Pool;
use crate::config::{Config, Filter, RSS_KEY};
use crate::drivers::traits::{Driver, HealthTimer, Rings, StartedDevice};
use crate::{Error, FailureCause, Result, ValidationError};
use chip::Chip;
use queue::HardwareQueue;
use receive::Receiver;
use registers::Registers;
use send::Sender;

/// The control path. Dropping it stops the NIC before its rings are unmapped.
struct Controller {
    chip: &'static Chip,
    registers: Registers,
    mac: MacAddr,
    queue_count: usize,
    is_module_set_up: AtomicBool,
    is_stopped: AtomicBool,
    /// The totals of the NIC's drop counters, which are cleared by a read.
    drops: Mutex<BTreeMap<&'static str, u64>>,
    /// The number of frames that the NIC delivered and the driver dropped.
    discarded_count: Arc<AtomicU64>,
    memory: Vec<DmaMemory>,
    _claim: DriverClaim,
}

pub(super) fn start(
    chip: &'static Chip,
    device: &Arc<dyn Device>,
    config: &Config,
    pools: &mut [&mut Pool],
) -> Result<StartedDevice> {
    let (queue_count, max_count) =
        (pools.len(), device.vector_count(InterruptKind::MsiX)?.min(MAX_RSS_QUEUES));
    ValidationError::check_range("the number of queues", queue_count, 1..=max_count)
        .map_err(Error::Unsupported)?;
    let claim = DriverClaim::acquire(device)?;
    device.set_bus_master(false)?;
    let registers = Registers::map(device)?;
    (chip.reset)(&registers)?;
    let mut nic = Controller {
        chip,
        registers: registers.clone(),
        mac: MacAddr::default(),
        queue_count,
        is_module_set_up: false.into(),
        is_stopped: false.into(),
        drops: Mutex::default(),
        discarded_count: Arc::default(),
        memory: Vec::new(),
        _claim: claim,
    };

    registers.modify(CTRL_EXT, 0, CTRL_EXT_DRIVER_LOADED)?;
    (chip.configure)(&registers, config)?;
    nic.mac = registers.read_address()?;
    // The first poll sets up the link of a pluggable module.
    nic.is_link_up()?;
    device.set_bus_master(true)?;
    let interrupts = device.set_interrupts(InterruptKind::MsiX, queue_count)?;
    nic.route_interrupts(config.coalescing)?;
    nic.enable_rss()?;
    nic.set_filter(&Filter::default())?;
    let mut queues: Vec<Box<dyn Rings>> = Vec::new();
    for (index, pool) in pools.iter_mut().enumerate() {
        queues.push(Box::new(nic.create_queue_pair(index, config, pool)?));
    }
    (chip.enable_traffic)(&registers)?;
    Ok(StartedDevice { driver: Box::new(nic), queues: queues.into_iter().zip(interrupts).collect() })
}

impl Controller {
    /// Routes each queue pair to the vector with its index. A vector masks itself when it fires, until it is armed.
    fn route_interrupts(&self, coalescing: Duration) -> Result<()> {
        let (registers, layout) = (&self.registers, &self.chip.interrupts);
        registers
            .write(layout.mode.offset, layout.mode.bits | GPIE_MSIX | GPIE_AUTO_MASK | GPIE_PBA_SUPPORT)?;
        let interval =
            (4 * coalescing.as_micros()).min(layout.interval.bits.into()) as u32 & layout.interval.bits;
        registers.write_table(layout.interval.offset, vec![interval; self.queue_count])?;
        for index in 0..self.queue_count {
            let (register, is_high_half) = (layout.locate_vectors)(index);
            let (entry, shift) = (IVAR_VALID | index as u32, 16 * u32::from(is_high_half));
            registers.modify(register, 0xffff << shift, (entry | entry << 8) << shift)?;
        }
        let vectors = (1 << self.queue_count) - 1;
        registers.write(layout.auto_clear, vectors)?;
        registers.write(layout.auto_mask, vectors)
    }

    /// Distributes flows over the queues. With one queue, this still makes the NIC report each frame's hash.
    fn enable_rss(&self) -> Result<()> {
        let table: [u8; RETA_ENTRY_COUNT] = std::array::from_fn(|index| (index % self.queue_count) as u8);
        for (register, bytes) in [(RETA, &table[..]), (RSSRK, &RSS_KEY)] {
            self.registers
                .write_table(register, bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes))?;
        }
        self.registers.modify(RXCSUM, 0, RXCSUM_REPORT_HASH)?;
        let fields = MRQC_IPV4 | MRQC_TCP_IPV4 | MRQC_UDP_IPV4 | MRQC_IPV6 | MRQC_TCP_IPV6 | MRQC_UDP_IPV6;
        self.registers.write(MRQC, self.chip.rss_mode | fields)
    }

    fn create_queue_pair(&mut self, index: usize, config: &Config, pool: &mut Pool) -> Result<QueuePair> {
        let (chip, registers) = (self.chip, &self.registers);
        // The size is in whole KiB, and exceeds a standard buffer. The limit on the frame length protects that buffer.
        let buffer_kib =
            if config.is_jumbo() { config.frame_size_class().capacity() as u32 / 1024 } else { 2 };
        // A single queue can use the NIC's packet buffer while it is empty, since it blocks no other.
        let drop_enable = if self.queue_count > 1 { chip.drop_enable.bits } else { 0 };
        let srrctl = chip.receive_queues.first_offset + index * QUEUE_STRIDE + chip.drop_enable.offset;
        registers.write(srrctl, SRRCTL_ADVANCED_ONE_BUFFER | drop_enable | buffer_kib)?;
        let mut create_queue =
            |blocks, count| HardwareQueue::create(registers, blocks, index, count, &mut self.memory);
        let receive_queue = create_queue(chip.receive_queues, config.receive_buffers.next_power_of_two())?;
        let sender = Sender::new(
            create_queue(chip.send_queues, Sender::DESCRIPTOR_COUNT)?,
            config,
            chip.context_option,
        );
        let mut receiver =
            Receiver::new(receive_queue, config, chip.receive_errors, self.discarded_count.clone());
        receiver.refill(pool)?;
        let health_timer = HealthTimer::default();
        Ok(QueuePair {
            receiver,
            sender,
            chip,
            registers: registers.clone(),
            vector_bit: 1 << index,
            health_timer,
        })
    }
}

impl Driver for Controller {
    fn model(&self) -> String {
        self.chip.name.into()
    }

    fn mac(&self) -> MacAddr {
        self.mac
    }

    fn is_link_up(&self) -> Result<bool> {
        (self.chip.poll_link)(&self.registers, &self.is_module_set_up)
    }

    /// Sets the filter. Multicast addresses are matched by a hash of their last 12 bits.
    fn set_filter(&self, filter: &Filter) -> Result<()> {
        let mut table = [0u32; MTA_WORDS];
        for MacAddr(group) in &filter.groups {
            let hash = usize::from(u16::from_le_bytes([group[4], group[5]]) >> 4);
            table[hash / 32] |= 1 << (hash % 32);
        }
        self.registers.write_table(MTA, table)?;
        let all_multicast = self.chip.all_multicast;
        let promiscuous_bits = self.chip.all_unicast | all_multicast.bits;
        let accept_bits = match filter {
            Filter { promiscuous: true, .. } => promiscuous_bits,
            Filter { all_multicast: true, .. } => all_multicast.bits,
            _ => 0,
        };
        self.registers.modify(all_multicast.offset, promiscuous_bits, accept_bits)
    }

    fn read_drop_counters(&self) -> Result<BTreeMap<&'static str, u64>> {
        let first_counter = self.chip.receive_queues.first_offset + self.chip.queue_drop_counter;
        let queue_counters =
            (0..self.queue_count).map(|index| ("no-buffer", first_counter + index * QUEUE_STRIDE));
        let mut increments = Vec::new();
        // The registers are read without the lock, since in virtual time a read can switch threads.
        for (reason, register) in self.chip.drop_counters.into_iter().chain(queue_counters) {
            increments.push((reason, self.registers.read(register)?));
        }
        let mut drops = lock_mutex(&self.drops);
        for (reason, increment) in increments {
            *drops.entry(reason).or_default() += u64::from(increment);
        }
        drops.insert("unusable", self.discarded_count.load(Ordering::Relaxed));
        Ok(drops.clone())
    }

    fn stop(&self) -> Result<()> {
        if self.is_stopped.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        let device = self.registers.device();
        let reset_result = (self.chip.reset)(&self.registers).and(device.set_bus_master(false));
        reset_result.and(device.set_interrupts(InterruptKind::MsiX, 0).map(drop))
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            log::debug!("{}: {error}", self.registers.device().name());
        }
    }
}

struct QueuePair {
    receiver: Receiver,
    sender: Sender,
    chip: &'static Chip,
    registers: Registers,
    vector_bit: u32,
    health_timer: HealthTimer,
}

impl Rings for QueuePair {
    fn send(&mut self, packets: &mut [Packet], pool: &Pool) -> Result<usize> {
        self.sender.send(packets, pool.dma_range())
    }

    fn send_plain(&mut self, packets: &mut [Packet], pool: &Pool) -> Result<usize> {
        self.sender.send_plain(packets, pool.dma_range())
    }

    fn poll_send_completions(&mut self) -> Result<usize> {
        Ok(self.sender.poll_completions())
    }

    fn receive(&mut self, packets: &mut Vec<Packet>, limit: usize, pool: &mut Pool) -> Result<()> {
        self.receiver.refill(pool)?;
        self.receiver.receive(packets, limit);
        Ok(())
    }

    fn has_frames(&self) -> bool {
        self.receiver.has_frames()
    }

    /// Unmasks the vector. A cause that was raised while it was masked fires now, so none is lost.
    fn arm_interrupt(&mut self) -> Result<()> {
        self.health_timer.force_next_check();
        self.registers.write(self.chip.interrupts.unmask, self.vector_bit)
    }

    fn check_health(&mut self) -> Result<()> {
        let enable = self.chip.receive_enable;
        if self.health_timer.is_due() && !self.registers.has_bits(enable.offset, enable.bits)? {
            return Err(Error::failed(FailureCause::UnexpectedReset));
        }
        Ok(())
    }
}
