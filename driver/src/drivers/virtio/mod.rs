//! The driver for virtio-net, version 1.0 and later, on PCI. Section numbers are those of version 1.2.

mod control;
mod queue;
mod receive;
mod rings;
mod send;
mod transport;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use lanai_hal::{Barrier, Device, DmaMemory, DriverClaim, InterruptKind, Lock};
use lanai_protocol::MacAddr;
use lanai_protocol::ethernet::MAX_HEADER_LEN;
use lanai_protocol::pci::PciId;
use lanai_protocol::virtio::Features;
use lanai_protocol::virtio::control::BASIC_HASH_TYPES;
use lanai_protocol::virtio::header::{BASIC_HEADER_LEN, HASH_HEADER_LEN};
use lanai_protocol::virtio::pci::{ID, TRANSITIONAL_ID, config as device_config};

use crate::buffer::pool::Pool;
use crate::config::{Config, Filter};
use crate::drivers::traits::{Capabilities, Driver, StartedDevice};
use crate::{Error, Result, ValidationError};
use control::ControlQueue;
use receive::Receiver;
use rings::QueuePair;
use send::Sender;
use transport::{QueueRequest, Transport};

pub(crate) const IDS: [PciId; 2] = [ID, TRANSITIONAL_ID];

/// The features that the driver accepts if they are offered.
const BASIC_FEATURES: Features = Features::CSUM
    .union(Features::GUEST_CSUM)
    .union(Features::MTU)
    .union(Features::MAC)
    .union(Features::STATUS)
    .union(Features::EVENT_IDX)
    .union(Features::VERSION_1)
    .union(Features::ACCESS_PLATFORM)
    .union(Features::ORDER_PLATFORM);
/// The features that it also accepts from a device with a control queue.
const CONTROL_FEATURES: Features = Features::CTRL_VQ
    .union(Features::CTRL_RX)
    .union(Features::MQ)
    .union(Features::RSS)
    .union(Features::HASH_REPORT)
    .union(Features::NOTF_COAL)
    .union(Features::DEVICE_STATS);
const SEGMENTATION_FEATURES: Features = Features::CSUM.union(Features::HOST_TSO4).union(Features::HOST_TSO6);

struct VirtioNet {
    /// Declared first, so that dropping it stops DMA before `memory` is unmapped.
    transport: Transport,
    features: Features,
    mac: MacAddr,
    pair_count: u16,
    control: Option<Lock<ControlQueue>>,
    has_receive_stats: bool,
    oversize_count: Arc<AtomicU64>,
    memory: Vec<DmaMemory>,
    _claim: DriverClaim,
}

/// Returns the features to accept, or fails if the device lacks one that `config` needs.
fn select_features(device: &dyn Device, transport: &Transport, config: &Config) -> Result<Features> {
    let offered = transport.read_device_features()?;
    if !offered.contains(Features::VERSION_1 | Features::MAC) {
        return Err(Error::missing_feature("the virtio feature VERSION_1 or MAC"));
    }
    // Such a device would use bus addresses as physical addresses, and overwrite unrelated memory.
    if device.barrier() == Barrier::Bus && !offered.contains(Features::ACCESS_PLATFORM) {
        return Err(Error::unsupported(
            "the virtio feature ACCESS_PLATFORM",
            "not offered, so the device bypasses the IOMMU",
            "a device with it; in QEMU, set `disable-legacy=on,iommu_platform=on`",
        ));
    }
    let mut features = offered & BASIC_FEATURES;
    if offered.contains(Features::CTRL_VQ) {
        features |= offered & CONTROL_FEATURES;
    }
    if config.segmentation {
        if !offered.contains(SEGMENTATION_FEATURES) {
            return Err(Error::missing_feature(
                "the virtio feature HOST_TSO4 or HOST_TSO6, for segmentation",
            ));
        }
        features |= SEGMENTATION_FEATURES;
    }
    if features.contains(Features::MTU) {
        let device_mtu = usize::from(transport.read_config_u16(device_config::MTU)?);
        ValidationError::check_range("the MTU on this virtio-net device", config.mtu, 68..=device_mtu)
            .map_err(Error::Unsupported)?;
        // A driver that accepts the feature must post buffers for the device's MTU (5.1.4.2).
        features.set(Features::MTU, MAX_HEADER_LEN + device_mtu <= config.frame_size_class().capacity());
    }
    Ok(features)
}

pub(crate) fn start(
    device: &Arc<dyn Device>,
    config: &Config,
    pools: &mut [&mut Pool],
) -> Result<StartedDevice> {
    let claim = DriverClaim::acquire(device)?;
    let transport = Transport::open(device)?;
    let features = select_features(&**device, &transport, config)?;
    let max_pair_count = match features.intersects(Features::MQ | Features::RSS) {
        true => transport.read_config_u16(device_config::MAX_VIRTQUEUE_PAIRS)?.into(),
        false => 1,
    };
    ValidationError::check_range(
        "the number of queues on this virtio-net device",
        pools.len(),
        1..=max_pair_count,
    )
    .map_err(Error::Unsupported)?;
    transport.accept_features(features)?;
    let mut nic = VirtioNet {
        mac: MacAddr(transport.read_config_bytes(device_config::MAC)?),
        transport,
        features,
        pair_count: pools.len() as u16,
        control: None,
        has_receive_stats: false,
        oversize_count: Arc::default(),
        memory: Vec::new(),
        _claim: claim,
    };

    device.set_bus_master(true)?;
    let interrupts = device.set_interrupts(InterruptKind::MsiX, pools.len())?;
    nic.transport.enable_config_interrupt()?;
    let mut create_queue = |index, descriptor_count, extra_bytes, vector| {
        let request = QueueRequest { index, descriptor_count, extra_bytes, vector };
        nic.transport.create_queue(request, features.contains(Features::EVENT_IDX), &mut nic.memory)
    };
    let create_rings = match features.contains(Features::HASH_REPORT) {
        true => QueuePair::<HASH_HEADER_LEN>::create_rings,
        false => QueuePair::<BASIC_HEADER_LEN>::create_rings,
    };
    let mut queues = Vec::new();
    for (pair, interrupt) in (0..).zip(interrupts) {
        let receive_queue = create_queue(2 * pair, config.receive_buffers, 0, Some(pair))?;
        let receiver = Receiver::new(receive_queue, config, nic.oversize_count.clone());
        let sender = Sender::new(create_queue(2 * pair + 1, Sender::DESCRIPTOR_COUNT, 0, Some(pair))?);
        queues.push((create_rings(receiver, sender, interrupt.clone(), nic.transport.status()), interrupt));
    }
    if features.contains(Features::CTRL_VQ) {
        let index = u16::try_from(features.control_queue_index(max_pair_count))
            .map_err(|_| Error::device_protocol("max_virtqueue_pairs", max_pair_count, "less than 32,768"))?;
        let queue = create_queue(index, ControlQueue::DESCRIPTOR_COUNT, ControlQueue::MEMORY_LEN, None)?;
        nic.control = Some(Lock::new(device.runtime(), ControlQueue::new(queue, device)));
    }
    nic.transport.set_driver_ok()?;
    nic.configure(config)?;
    // `queues` is dropped before `nic` after an error, but its buffers stay mapped as long as their pools exist.
    for ((rings, _), pool) in queues.iter_mut().zip(pools) {
        rings.receive(&mut Vec::new(), 0, pool)?;
    }
    Ok(StartedDevice { driver: Box::new(nic), queues })
}

impl VirtioNet {
    /// Sends the initial control commands.
    fn configure(&mut self, config: &Config) -> Result<()> {
        self.set_filter(&Filter::default())?;
        let (features, Some(control)) = (self.features, &self.control) else { return Ok(()) };
        let (mut control, has_rss) = (control.lock(), features.contains(Features::RSS));
        if self.pair_count > 1 && !has_rss {
            control.set_pair_count(self.pair_count)?;
        }
        if features.intersects(Features::RSS | Features::HASH_REPORT) {
            let hash_types = self.transport.read_config_u32(device_config::SUPPORTED_HASH_TYPES)?;
            control.set_hash(hash_types & BASIC_HASH_TYPES, has_rss.then_some(self.pair_count))?;
        }
        if features.contains(Features::NOTF_COAL) {
            // The interrupt must come before the receive queue is exhausted.
            control.set_coalescing(config.coalescing, config.receive_buffers / 2)?;
        }
        self.has_receive_stats =
            features.contains(Features::DEVICE_STATS) && control.query_receive_stats()?;
        Ok(())
    }
}

impl Driver for VirtioNet {
    fn model(&self) -> String {
        let offload = self.features.contains(Features::CSUM);
        format!("virtio-net, {} checksum offload", if offload { "with" } else { "without" })
    }

    fn mac(&self) -> MacAddr {
        self.mac
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            tx_checksum: self.features.contains(Features::CSUM),
            rx_checksum: self.features.contains(Features::GUEST_CSUM),
            multicast_filter: self.features.contains(Features::CTRL_RX),
        }
    }

    fn is_link_up(&self) -> Result<bool> {
        self.transport.status().check_running()?;
        Ok(!self.features.contains(Features::STATUS)
            || self.transport.read_config_u16(device_config::STATUS)? & device_config::LINK_UP != 0)
    }

    /// Sets the filter. A device without the commands keeps accepting more frames than `filter` specifies.
    fn set_filter(&self, filter: &Filter) -> Result<()> {
        let control = self.control.as_ref().filter(|_| self.features.contains(Features::CTRL_RX));
        control.map_or(Ok(()), |control| control.lock().set_filter(filter))
    }

    /// Returns the frames that the driver has dropped as too long, and the drops of a running device with counters.
    /// Those give a reason only for a missing buffer.
    fn read_drop_counters(&self) -> Result<BTreeMap<&'static str, u64>> {
        let mut counters = BTreeMap::from([("too-long", self.oversize_count.load(Ordering::Relaxed))]);
        if let Some(control) = self.control.as_ref().filter(|_| self.has_receive_stats)
            && self.transport.status().check_running().is_ok()
        {
            for stats in control.lock().read_receive_stats(self.pair_count)? {
                let (total, no_buffer) = (stats.drop_count.get(), stats.descriptor_drop_count.get());
                for (name, count) in [("no-buffer", no_buffer), ("filtered", total.saturating_sub(no_buffer))]
                {
                    let counter = counters.entry(name).or_default();
                    *counter = counter.saturating_add(count);
                }
            }
        }
        Ok(counters)
    }

    fn stop(&self) -> Result<()> {
        self.transport.stop()
    }
}
