//! The bring-up and the control path of a Myri-10G as an Ethernet NIC.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use lanai_hal::{Device, DmaMemory, InterruptKind, MappedRegion, PAGE_SIZE, Ring};
use lanai_protocol::MacAddr;
use lanai_protocol::myri10g::extension::Features;
use lanai_protocol::myri10g::{Command, Completion, InterruptBlock, RECEIVE_PAD, bar0};
use lanai_protocol::pci::BUS_MASTER;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::card::Card;
use super::extension::Extension;
use super::receive::{BufferLayout, BufferRing, Receiver};
use super::send::SendRing;
use super::slice::Slice;
use super::tokens::Tokens;
use crate::buffer::pool::{Pool, SizeClass};
use crate::config::{Config, Filter};
use crate::drivers::traits::{Driver, Rings, StartedDevice};
use crate::{Error, Result, ValidationError};

/// The offset of the completion ring in a slice's DMA memory. The first page holds the interrupt block.
const COMPLETION_RING_OFFSET: usize = PAGE_SIZE;
/// The completion ring sizes in bytes that the driver accepts from the firmware.
const COMPLETION_RING_SIZES: RangeInclusive<usize> = 64..=1 << 20;
/// The `enable-slices` flags for one MSI-X vector and one send queue per slice.
const SEPARATE_SLICES: u32 = 0b11;
/// The RSS hash that adds the source and destination ports. The firmware's Toeplitz hash ignores UDP ports.
const HASH_BOTH_PORTS: u32 = 5;
/// The TSO style in which the pseudo-header sum in the checksum field includes the length.
const TSO_STYLE_LINUX: usize = 0;
/// The timeout for the interrupt that confirms the `down` command.
const DOWN_EVENT_TIMEOUT: Duration = Duration::from_millis(100);

struct Ethernet {
    /// Declared first, so that dropping it stops DMA before `memory` is unmapped.
    card: Card,
    version: String,
    extension: Option<Extension>,
    /// The interrupt block and completion ring of each slice.
    memory: Vec<DmaMemory>,
    /// Each slice's tokens.
    tokens: Vec<Tokens>,
}

pub(crate) fn start(
    device: &Arc<dyn Device>,
    config: &Config,
    pools: &mut [&mut Pool],
) -> Result<StartedDevice> {
    let slice_count = pools.len();
    let card = match &config.firmware_folder {
        Some(directory) => Card::open_from(device, directory, slice_count > 1)?,
        None => Card::open_with(device, None)?,
    };
    card.reset()?;
    let completion_bytes = card.ask(Command::RECEIVE_RING_SIZE, 0)?;
    ValidationError::check_range("the completion ring size", completion_bytes, COMPLETION_RING_SIZES)
        .map_err(Error::DeviceProtocol)?;
    let extension = if config.extension { card.enable_extension(Features::UNPADDED)? } else { None };
    let version = card.read_header()?.version();
    card.ask(Command::SET_COMPLETION_SIZE, completion_bytes)?;
    let mut nic = Ethernet { card, version, extension, memory: Vec::new(), tokens: Vec::new() };
    if slice_count > 1 {
        nic.enable_slices(slice_count)?;
    }
    let kind = if slice_count > 1 || device.vector_count(InterruptKind::Msi)? == 0 {
        InterruptKind::MsiX
    } else {
        InterruptKind::Msi
    };
    let interrupts = device.set_interrupts(kind, slice_count)?;

    let (small, big) = if config.is_jumbo() {
        (SizeClass::Standard, SizeClass::Jumbo)
    } else {
        (SizeClass::Small, SizeClass::Standard)
    };
    let pad = if nic.extension.is_some() { 0 } else { RECEIVE_PAD };
    let layout = BufferLayout { max_small_len: small.capacity() - pad, pad };
    let mut queues: Vec<Box<dyn Rings>> = Vec::new();
    for (index, pool) in pools.iter_mut().enumerate() {
        let slice = nic.create_slice(index, completion_bytes, [small, big], layout, config, pool)?;
        queues.push(Box::new(slice));
    }
    nic.start_traffic(config, layout, big)?;
    Ok(StartedDevice { driver: Box::new(nic), queues: queues.into_iter().zip(interrupts).collect() })
}

impl Ethernet {
    /// Writes the remaining settings, and runs the `up` command.
    fn start_traffic(&self, config: &Config, layout: BufferLayout, big: SizeClass) -> Result<()> {
        let card = &self.card;
        let coalescing = u32::try_from(config.coalescing.as_micros()).unwrap_or(u32::MAX);
        card.bar().write(card.ask(Command::COALESCING_OFFSET, 0)?, coalescing.to_be())?;
        card.command(Command::SET_MAC, Command::SET_MAC.mac_arguments(card.mac()))?;
        self.set_filter(&Filter::default())?;
        // A reset enables flow control. A link partner could then pause sends for longer than the watchdog allows, and
        // one full receive ring would block the others.
        card.ask(Command::PAUSE_OFF, 0)?;
        if config.segmentation {
            card.ask(Command::SET_TSO_STYLE, TSO_STYLE_LINUX)?;
        }
        card.ask(Command::SET_MTU, config.max_frame_len())?;
        card.ask(Command::SET_SMALL_SIZE, layout.max_small_len)?;
        // With a declared size above the longest frame, every frame occupies one buffer.
        card.ask(Command::SET_BIG_SIZE, big.capacity().next_power_of_two())?;
        card.ask(Command::UP, 0)?;
        if self.tokens.len() > 1 {
            for index in 0..self.tokens.len() {
                card.bar().write(bar0::SEND_GO + index * bar0::DOORBELL_STRIDE, 1u32.to_be())?;
            }
        }
        Ok(())
    }

    fn enable_slices(&self, slice_count: usize) -> Result<()> {
        let card = &self.card;
        let limit = card.try_command(Command::SLICE_LIMIT, [0; 3])?.unwrap_or(1) as usize;
        let limit = limit.min(card.device().vector_count(InterruptKind::MsiX)?).max(1);
        if slice_count > limit || !slice_count.is_power_of_two() {
            let version = &self.version;
            return Err(Error::unsupported(
                "the number of queues",
                slice_count,
                format_args!("a power of two, at most {limit} with firmware {version}"),
            ));
        }
        card.command(Command::ENABLE_SLICES, [slice_count as u32, SEPARATE_SLICES, 0])?;
        card.ask(Command::SET_RSS_TABLE_SIZE, slice_count)?;
        let table: Vec<u8> = (0..slice_count as u8).collect();
        card.bar().write_all(card.ask(Command::RSS_TABLE_OFFSET, 0)?, &table)?;
        card.command(Command::SET_RSS, [1, HASH_BOTH_PORTS, 0]).map(drop)
    }

    /// Allocates and registers the DMA memory of slice `index`, maps its rings, and fills the receive rings from
    /// `pool`.
    fn create_slice(
        &mut self,
        index: usize,
        completion_bytes: usize,
        [small, big]: [SizeClass; 2],
        layout: BufferLayout,
        config: &Config,
        pool: &mut Pool,
    ) -> Result<Slice> {
        self.memory.push(DmaMemory::new(self.card.device(), COMPLETION_RING_OFFSET + completion_bytes)?);
        let (card, memory, barrier) = (&self.card, &self.memory[index], self.card.bar().barrier());
        card.tell(Command::SET_COMPLETION_RING, memory.address() + COMPLETION_RING_OFFSET, index as u32)?;
        let block_len = size_of::<InterruptBlock>();
        card.tell(Command::SET_INTERRUPT_BLOCK, memory.address(), (index << 16 | block_len) as u32)?;
        let completions: Ring<Completion> =
            create_ring(memory.mapped_region(), COMPLETION_RING_OFFSET, completion_bytes, 16)?;
        // Every posted buffer needs a completion slot.
        let fill_level = config.receive_buffers.min(completions.slot_count() / 2);
        let create_buffer_ring = |command, size_class| {
            let ring = self.map_sram_ring(command, Command::RECEIVE_RING_SIZE, index, 8);
            ring.map(|ring| BufferRing::new(ring, size_class, fill_level))
        };
        let send_ring = self.map_sram_ring(
            Command::SEND_RING_OFFSET,
            Command::SEND_RING_SIZE,
            index,
            SendRing::MIN_SLOTS,
        )?;
        let claims = card.aligned_region(card.ask(Command::CLAIM_OFFSET, 0)? + 8 * index, 8)?;
        let small = create_buffer_ring(Command::SMALL_RING_OFFSET, small)?;
        let big = create_buffer_ring(Command::BIG_RING_OFFSET, big)?;
        let mut receiver = Receiver::new(small, big, completions, layout, barrier);
        receiver.refill(pool);
        let tokens = Tokens::new(memory.mapped_region().clone(), claims, barrier);
        self.tokens.push(tokens.clone());
        let sender = SendRing::new(send_ring, barrier);
        Ok(Slice::new(card.bar().clone(), sender, receiver, tokens, self.extension.clone()))
    }

    fn map_sram_ring<T: FromBytes + IntoBytes + Immutable>(
        &self,
        offset_command: Command,
        size_command: Command,
        slice_index: usize,
        min_slots: usize,
    ) -> Result<Ring<T>> {
        let (offset, bytes) =
            (self.card.ask(offset_command, slice_index)?, self.card.ask(size_command, slice_index)?);
        create_ring(&self.card.bar().mapped_region(offset, bytes)?, 0, bytes, min_slots)
    }

    fn read_interrupt_block(&self) -> InterruptBlock {
        self.memory[0].span().read(0)
    }

    /// Replaces the NIC's multicast table with `groups`. Returns `false` if a join fails with any status, as it does
    /// when the table is full.
    fn replace_groups(&self, groups: &[MacAddr]) -> Result<bool> {
        self.card.ask(Command::LEAVE_ALL_GROUPS, 0)?;
        for group in groups {
            let arguments = Command::JOIN_GROUP.mac_arguments(*group);
            if self.card.try_command(Command::JOIN_GROUP, arguments)?.is_err() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Runs the `down` command, so that the NIC writes out its buffered completions and a recovery can return their
    /// frames.
    fn flush_completions(&self) -> Result<()> {
        let device = self.card.device();
        if self.extension.is_some() || device.read_command()? & BUS_MASTER == 0 {
            return Ok(());
        }
        self.tokens.iter().for_each(|tokens| _ = tokens.acknowledge_interrupt());
        self.card.ask(Command::DOWN, 0)?;
        let is_down = |block: &InterruptBlock| block.statistics_updated != 0 && block.down_events != 0;
        device.runtime().poll_for("the down event", DOWN_EVENT_TIMEOUT, || {
            Ok(self.tokens.iter().filter_map(Tokens::acknowledge_interrupt).find(is_down).map(drop))
        })
    }
}

fn create_ring<T: FromBytes + IntoBytes + Immutable>(
    memory: &MappedRegion,
    offset: usize,
    bytes: usize,
    min_slots: usize,
) -> Result<Ring<T>> {
    let ring =
        Ring::new(memory, offset, bytes / size_of::<T>()).filter(|ring| ring.slot_count() >= min_slots);
    ring.ok_or_else(|| {
        let expected =
            format_args!("an aligned ring whose slot count is a power of two, at least {min_slots}");
        Error::device_protocol("a ring's size in bytes", bytes, expected)
    })
}

impl Driver for Ethernet {
    fn model(&self) -> String {
        format!("Myri-10G, firmware {}", self.version)
    }

    fn mac(&self) -> MacAddr {
        self.card.mac()
    }

    fn is_link_up(&self) -> Result<bool> {
        Ok(match self.extension {
            Some(_) => self.read_interrupt_block().link == InterruptBlock::LINK_UP,
            None => self.tokens[0].is_link_up(),
        })
    }

    fn execute_extension_command(&self, number: u32, arguments: [u32; 3]) -> Option<Result<u32>> {
        self.extension.as_ref().map(|_| self.card.command(Command(number), arguments))
    }

    fn set_filter(&self, filter: &Filter) -> Result<()> {
        let promiscuous = if filter.promiscuous { Command::PROMISCUOUS_ON } else { Command::PROMISCUOUS_OFF };
        self.card.ask(promiscuous, 0)?;
        // All multicast is accepted while the table is rewritten, and stays enabled if the groups do not fit the table.
        self.card.ask(Command::ALL_MULTICAST_ON, 0)?;
        if !filter.all_multicast && self.replace_groups(&filter.groups)? {
            self.card.ask(Command::ALL_MULTICAST_OFF, 0)?;
        }
        Ok(())
    }

    fn read_drop_counters(&self) -> Result<BTreeMap<&'static str, u64>> {
        let block = self.read_interrupt_block();
        // The firmware also includes these three reasons in `link_errors`.
        let included_counts = [block.unicast_filtered, block.bad_crc, block.phy_errors];
        let link_errors = included_counts
            .iter()
            .fold(block.link_errors.get(), |rest, count| rest.wrapping_sub(count.get()));
        let drops = [
            ("unicast-filtered", block.unicast_filtered),
            ("multicast-filtered", block.multicast_filtered),
            ("bad-crc", block.bad_crc),
            ("phy-error", block.phy_errors),
            ("link-overflow", block.link_overflows),
            ("link-error", (link_errors.cast_signed().max(0) as u32).into()),
            ("runt", block.runts),
            ("too-long", block.too_long),
            ("no-small-buffer", block.no_small_buffer),
            ("no-big-buffer", block.no_big_buffer),
        ];
        Ok(drops.into_iter().map(|(reason, count)| (reason, count.get().into())).collect())
    }

    fn stop(&self) -> Result<()> {
        // The reset that follows stops the NIC even if this fails.
        if let Err(error) = self.flush_completions() {
            log::debug!("{}: {error}", self.card.device().name());
        }
        let stop_result = self.card.stop();
        stop_result.and(self.card.device().set_interrupts(InterruptKind::Msi, 0).map(drop))
    }
}
