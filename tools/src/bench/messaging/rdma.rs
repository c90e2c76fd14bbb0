//! The `rdma-*` benchmarks. The target is passive, and each operation in flight uses a separate slot of its regions.

use lanai_userlib::{Buffer, Descriptor, MemoryAttributes, Queue, Region, Reliability, Vi, ViAttributes};

use super::endpoint::{StreamConfig, TIMEOUT};
use super::payload;
use crate::bench::benchmark::Benchmark;
use crate::bench::options::Options;
use crate::bench::testbed::Testbed;
use crate::error::{CommandError, Result};
use crate::report::Row;

const MAX_TOTAL_SIZE: usize = 2 << 30;

struct Initiator {
    vi: Vi,
    _target: Vi,
    regions: Vec<Region>,
    slot_count: usize,
    config: StreamConfig,
    is_write: bool,
    checks_all_bytes: bool,
    /// Buffer for verifying a write: the entire slot, or its first and last 8 bytes.
    readback: Vec<u8>,
    /// Declared last, so that the adapters close before the firmware process exits.
    _testbed: Testbed,
}

impl Initiator {
    fn new(options: &Options, config: StreamConfig, is_write: bool) -> Result<Initiator> {
        let region_count = options.regions.unwrap_or(1) as usize;
        let slots_per_region = config.depth.div_ceil(region_count);
        if config.size * slots_per_region * region_count > MAX_TOTAL_SIZE {
            return Err(CommandError::invalid_input(format!(
                "--size and --regions need more than the limit of {MAX_TOTAL_SIZE} bytes"
            )));
        }
        let testbed = Testbed::new(options, 2)?;
        let (local, remote) = (testbed.open_adapter(0, options)?, testbed.open_adapter(1, options)?);
        // Each write is verified as soon as it completes. With heap memory, only `Reception` guarantees that it is
        // visible then.
        let reliability =
            if config.uses_heap_memory { Reliability::Reception } else { Reliability::Delivery };
        let attributes = ViAttributes { reliability, ..ViAttributes::default() };
        let (vi, target) = (local.vi(attributes)?, remote.vi(attributes)?);
        vi.connect_local(&target, TIMEOUT)?;
        let register = |region: usize| {
            let mut memory = config.allocate_buffer(&remote, config.size * slots_per_region)?;
            for slot_in_region in 0..slots_per_region {
                let slot = slot_in_region * region_count + region;
                let slot_memory = &mut memory[slot_in_region * config.size..][..config.size];
                payload::write_sequence(slot_memory, slot as u64);
            }
            remote.register(memory, MemoryAttributes::SHARED)
        };
        let regions = (0..region_count).map(register).collect::<lanai_userlib::Result<_>>()?;
        let readback = vec![0; if options.read_all { config.size } else { config.size.min(16) }];
        let initiator = Initiator {
            vi,
            _target: target,
            regions,
            slot_count: slots_per_region * region_count,
            config,
            is_write,
            checks_all_bytes: options.read_all,
            readback,
            _testbed: testbed,
        };
        for (sequence, buffer) in (0..).zip(config.allocate_buffers(&local)?) {
            initiator.post_operation(buffer, sequence)?;
        }
        Ok(initiator)
    }

    fn slot_index(&self, sequence: u64) -> usize {
        sequence as usize % self.slot_count
    }

    /// Returns the region index and the offset for operation `sequence`.
    fn locate_slot(&self, sequence: u64) -> (usize, usize) {
        let (slot, region_count) = (self.slot_index(sequence), self.regions.len());
        (slot % region_count, slot / region_count * self.config.size)
    }

    fn post_operation(&self, mut buffer: Buffer, sequence: u64) -> Result<()> {
        // A read must replace `u64::MAX` with the index of its slot.
        payload::write_sequence(&mut buffer, if self.is_write { sequence } else { u64::MAX });
        let access = if self.is_write { Descriptor::write } else { Descriptor::read };
        let (region, offset) = self.locate_slot(sequence);
        let remote = self.regions[region].remote().offset(offset);
        Ok(self.vi.post_send(access(buffer, remote).context(sequence)).map_err(lanai_userlib::Error::from)?)
    }

    fn verify_write(&mut self, sequence: u64) -> Result<bool> {
        let (region, offset) = self.locate_slot(sequence);
        let (region, size) = (&self.regions[region], self.config.size);
        if self.readback.len() == size {
            region.read(offset, &mut self.readback)?;
        } else {
            region.read(offset, &mut self.readback[..8])?;
            region.read(offset + size - 8, &mut self.readback[8..])?;
        }
        Ok(payload::is_valid(&self.readback, sequence, self.readback.len(), self.checks_all_bytes))
    }

    /// Waits for the oldest operation, verifies its data, and posts the next operation with its buffer.
    fn complete_and_repost(&mut self) -> Result<()> {
        let completion = self.vi.wait(Queue::Send, TIMEOUT)?;
        let (sequence, buffer) =
            (completion.context, completion.into_buffer().map_err(CommandError::failed)?);
        let is_valid = if self.is_write {
            self.verify_write(sequence)?
        } else {
            let slot = self.slot_index(sequence) as u64;
            payload::is_valid(&buffer, slot, self.config.size, self.checks_all_bytes)
        };
        if !is_valid {
            return Err(CommandError::Failed(format!(
                "RDMA operation {sequence} transferred incorrect data"
            )));
        }
        self.post_operation(buffer, sequence + self.config.depth as u64)
    }
}

/// Measures `rdma-write` or `rdma-read`.
pub(crate) fn measure_bandwidth(benchmark: Benchmark, options: &Options) -> Result<Vec<Row>> {
    let config = StreamConfig::from_options(options, 1 << 20)?;
    let mut initiator = Initiator::new(options, config, benchmark == Benchmark::RdmaWrite)?;
    let rate = options.measure_rate(|| initiator.complete_and_repost().map(|()| 1))?;
    let row = |name: &str, value, unit| {
        options.new_row(name, value, unit).with("bytes", config.size).with("regions", initiator.regions.len())
    };
    Ok(vec![
        row(&benchmark.to_string(), rate * config.size as f64 / 1e9, "GB/s"),
        row(&format!("{benchmark}-rate"), rate / 1e6, "Mop/s"),
    ])
}

/// Measures half the round-trip time of one read.
pub(crate) fn measure_latency(options: &Options) -> Result<Vec<Row>> {
    let config = StreamConfig { depth: 1, ..StreamConfig::from_options(options, 8)? };
    let mut initiator = Initiator::new(options, config, false)?;
    options.measure_latency("rdma-latency", config.size, || initiator.complete_and_repost())
}
