//! The batched interface that all supported NICs share.

mod poll_descriptor;
mod queue;
mod recovery;
mod stats_server;
mod wait;
mod watchdog;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use lanai_hal::{Backoff, Device, Interrupt, Runtime, lock_mutex};
use lanai_protocol::MacAddr;
use lanai_protocol::myri10g::extension;
use lanai_protocol::pci::BUS_MASTER;
use poll_descriptor::PollDescriptor;
use queue::Queue;
pub use queue::{Recovery, Stats};
pub use stats_server::PublishedStats;
use stats_server::StatsServer;
use watchdog::{Progress, Watchdog};

use crate::buffer::packet::Packet;
use crate::buffer::pool::Pool;
use crate::config::{Config, Filter};
use crate::drivers::model::start_driver;
use crate::drivers::traits::{Capabilities, Driver};
use crate::{Error, FailureCause, Result};

/// The time within which a working NIC completes a send.
const SEND_TIMEOUT: Duration = Duration::from_secs(2);

/// The state that all queues of one NIC share. Dropping it stops the NIC.
struct SharedState {
    device: Arc<dyn Device>,
    config: Config,
    /// `None` once the NIC has been stopped.
    driver: Option<Box<dyn Driver>>,
    /// The current filter, which a recovery restores.
    filter: Mutex<Filter>,
    /// The queues of dropped handles, whose buffers must stay allocated until DMA has stopped.
    closed_queues: Mutex<Vec<Queue>>,
}

impl SharedState {
    fn new(
        device: &Arc<dyn Device>,
        config: &Config,
        driver: Option<Box<dyn Driver>>,
        filter: Filter,
    ) -> Arc<SharedState> {
        Arc::new(SharedState {
            device: device.clone(),
            config: config.clone(),
            driver,
            filter: Mutex::new(filter),
            closed_queues: Mutex::default(),
        })
    }

    fn stop(&mut self) -> Result<()> {
        let Some(driver) = self.driver.take() else { return Ok(()) };
        driver.stop().and(self.device.set_bus_master(false))
    }
}

impl Drop for SharedState {
    fn drop(&mut self) {
        match self.stop() {
            Ok(()) | Err(Error::Gone { .. } | Error::Inherited { .. }) => {}
            Err(error) => log::warn!("{}: cannot stop the NIC: {error}", self.device.name()),
        }
    }
}

/// One send queue and one receive queue of a running NIC.
///
/// [`Nic::send`] and [`Nic::receive`] move bursts of packets without copying, blocking or system calls.
/// [`Nic::send_frame`] and [`Nic::receive_frame`] move one frame at a time, and block.
///
/// # Device errors
/// Every method that accesses the NIC can return a *device error*: [`Error::Gone`] after a removal,
/// [`Error::Inherited`] in a forked child, or an error that [is recoverable](Error::is_recoverable) with
/// [`Nic::recover`].
pub struct Nic {
    /// `None` only after `close_queue`.
    queue: Option<Queue>,
    shared: Arc<SharedState>,
    interrupt: Interrupt,
    poll_descriptor: PollDescriptor,
    runtime: Runtime,
    backoff: Backoff,
    mac: MacAddr,
    watchdog: Watchdog,
    stats_server: Option<StatsServer>,
    /// The report of the next successful recovery, which includes that of any failed attempt.
    pending_recovery: Recovery,
}

impl Nic {
    /// Brings the NIC `device` up with one queue.
    ///
    /// # Errors
    /// As [`Nic::open_queues`].
    pub fn open(device: Arc<dyn Device>, config: &Config) -> Result<Nic> {
        Ok(Nic::open_queues(device, config, 1)?.remove(0))
    }

    /// Brings the NIC `device` up with `queue_count` queues, which different threads can use. The NIC distributes
    /// received flows over the queues, and stays up until the last one is dropped.
    ///
    /// # Errors
    /// [`Error::Invalid`] if `queue_count` or a field of `config` is out of range, [`Error::UnknownCard`] or
    /// [`Error::Unsupported`] if no driver supports the NIC with these settings, [`Error::InUse`] if `device` has a
    /// driver already, or the error of a failed bring-up step.
    pub fn open_queues(device: Arc<dyn Device>, config: &Config, queue_count: usize) -> Result<Vec<Nic>> {
        Ok(Nic::open_group(&[device], config, queue_count)?.remove(0))
    }

    /// Brings all of `devices` up with `queue_count` queues each, and returns the queues of each device in order. The
    /// NICs share their buffer memory, so a packet from one is sent on another without a copy.
    ///
    /// # Errors
    /// As [`Nic::open_queues`].
    pub fn open_group(
        devices: &[Arc<dyn Device>],
        config: &Config,
        queue_count: usize,
    ) -> Result<Vec<Vec<Nic>>> {
        config.validate(queue_count)?;
        let pools = Pool::for_queues(devices, queue_count, |size_class| config.buffer_count(size_class))?;
        devices.iter().zip(pools).map(|(device, pools)| Nic::start_queues(device, config, pools)).collect()
    }

    fn start_queues(device: &Arc<dyn Device>, config: &Config, mut pools: Vec<Pool>) -> Result<Vec<Nic>> {
        let started = start_driver(device, config, &mut Vec::from_iter(&mut pools))?;
        let (mac, capabilities) = (started.driver.mac(), started.driver.capabilities());
        let shared = SharedState::new(device, config, Some(started.driver), Filter::default());
        let descriptors = started.queues.iter().map(|(_, interrupt)| PollDescriptor::new(interrupt));
        let descriptors = descriptors.collect::<Result<Vec<_>>>()?;
        let queues = started.queues.into_iter().zip(pools).zip(descriptors).enumerate();
        let nics = queues.map(|(queue_index, (((rings, interrupt), pool), poll_descriptor))| Nic {
            queue: Some(Queue::new(rings, capabilities, pool, config)),
            shared: shared.clone(),
            interrupt,
            poll_descriptor,
            runtime: device.runtime().clone(),
            backoff: Backoff::default(),
            mac,
            watchdog: Watchdog::default(),
            stats_server: StatsServer::start(device.name(), queue_index),
            pending_recovery: Recovery::default(),
        });
        Ok(nics.collect())
    }

    #[inline]
    fn queue(&mut self) -> &mut Queue {
        self.queue.as_mut().expect("the queue is removed only when the Nic is closed")
    }

    fn driver(&self) -> Result<&dyn Driver> {
        self.shared.device.check_present()?;
        self.shared.driver.as_deref().ok_or_else(|| self.shared.device.gone_error())
    }

    /// Returns the PCI function.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.shared.device
    }

    /// Returns the device's runtime, which provides its clock and threads.
    #[inline]
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// Returns the settings with which the NIC was opened.
    pub fn config(&self) -> &Config {
        &self.shared.config
    }

    /// Returns the NIC's MAC address.
    #[inline]
    pub fn mac(&self) -> MacAddr {
        self.mac
    }

    /// Returns the product name, with the firmware version if there is one.
    ///
    /// # Errors
    /// [`Error::Gone`] if the NIC has been removed or stopped.
    pub fn model(&self) -> Result<String> {
        Ok(self.driver()?.model())
    }

    /// Returns the optional features that the NIC has.
    ///
    /// # Errors
    /// [`Error::Gone`] if the NIC has been removed or stopped.
    pub fn capabilities(&self) -> Result<Capabilities> {
        Ok(self.driver()?.capabilities())
    }

    /// Returns the current receive filter.
    pub fn filter(&self) -> Filter {
        lock_mutex(&self.shared.filter).clone()
    }

    /// Returns whether the link is up.
    ///
    /// # Errors
    /// A [device error](Nic#device-errors).
    pub fn link_up(&mut self) -> Result<bool> {
        self.queue().rings().check_health()?;
        self.driver()?.is_link_up()
    }

    /// Sets the receive filter of all the NIC's queues.
    ///
    /// # Errors
    /// [`Error::Invalid`] if `filter.groups` has a unicast address, or a [device error](Nic#device-errors).
    pub fn set_filter(&self, filter: &Filter) -> Result<()> {
        if let Some(address) = filter.groups.iter().find(|group| !group.is_multicast()) {
            return Err(Error::invalid_argument(
                "an address in Filter::groups",
                address,
                "a multicast address",
            ));
        }
        self.driver()?.set_filter(filter)?;
        lock_mutex(&self.shared.filter).clone_from(filter);
        Ok(())
    }

    /// Runs the command `number` of lanai's firmware extension, and returns its result.
    ///
    /// # Errors
    /// [`Error::Invalid`] if `number` is outside the extension's range, [`Error::Unsupported`] without any write
    /// to the NIC if the extension is not enabled, [`Error::Refused`], or a [device error](Nic#device-errors).
    pub fn extension_command(&self, number: u32, arguments: [u32; 3]) -> Result<u32> {
        if number >> 16 != extension::MAGIC >> 16 {
            let expected = "an extension command, 0x5649xxxx";
            return Err(Error::invalid_argument("the command number", format_args!("{number:#x}"), expected));
        }
        let result = self.driver()?.execute_extension_command(number, arguments);
        result.ok_or_else(|| Error::missing_feature("lanai's firmware extension"))?
    }

    /// Returns this queue's frame counters and the NIC's drop counters.
    ///
    /// # Errors
    /// A [device error](Nic#device-errors).
    pub fn stats(&mut self) -> Result<Stats> {
        self.queue().rings().check_health()?;
        Ok(Stats { drops: self.driver()?.read_drop_counters()?, ..self.queue().stats().clone() })
    }

    /// Appends up to `count` packets of `len` bytes to `packets`, and returns their number. The buffers are not
    /// cleared.
    ///
    /// # Errors
    /// [`Error::Invalid`] if no buffer is `len` bytes long, or a [device error](Nic#device-errors).
    #[inline]
    pub fn alloc_burst(&mut self, packets: &mut Vec<Packet>, count: usize, len: usize) -> Result<usize> {
        let allocated_count = self.queue().allocate(packets, count, len)?;
        if allocated_count == 0 && count > 0 {
            self.handle_empty_poll()?;
        }
        Ok(allocated_count)
    }

    /// Sends as many packets from the front of `packets` as fit the send ring, removes them, and returns their number.
    ///
    /// Frames shorter than 60 bytes are padded with zeros, and a packet from a NIC outside this one's
    /// [group](Nic::open_group) is copied. An invalid packet ends the burst and stays in `packets`.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the first packet is shorter than its headers, exceeds the MTU, or needs
    /// [`Config::segmentation`]; or a [device error](Nic#device-errors).
    pub fn send(&mut self, packets: &mut Vec<Packet>) -> Result<usize> {
        self.check_health()?;
        let sent_count = self.queue().send(packets)?;
        if sent_count == 0 {
            self.queue().reap()?;
            self.handle_empty_poll()?;
        }
        Ok(sent_count)
    }

    /// Appends up to `limit` received frames to `packets`, and returns their number.
    ///
    /// # Errors
    /// A [device error](Nic#device-errors).
    pub fn receive(&mut self, packets: &mut Vec<Packet>, limit: usize) -> Result<usize> {
        // The watchdog must also run for a receiver that never finds its ring empty.
        self.run_watchdog_if_due()?;
        let received_count = self.queue().receive(packets, limit)?;
        if received_count == 0 {
            self.handle_empty_poll()?;
        }
        Ok(received_count)
    }

    /// Returns the number of sends that have not completed.
    ///
    /// # Errors
    /// A [device error](Nic#device-errors).
    pub fn in_flight(&mut self) -> Result<usize> {
        self.queue().reap()?;
        Ok(self.queue().in_flight_count())
    }

    /// Sets the time for which sends may make no progress before calls on this queue fail with [`Error::Timeout`]. The
    /// default and the minimum is 2 s, which suits a caller that then calls [`Nic::recover`].
    pub fn set_stall_timeout(&mut self, timeout: Duration) {
        self.watchdog.set_stall_timeout(timeout);
    }

    fn handle_empty_poll(&mut self) -> Result<()> {
        self.runtime.empty_poll();
        self.check_health()
    }

    fn check_health(&mut self) -> Result<()> {
        self.shared.device.check_present()?;
        self.queue().rings().check_health()?;
        self.run_watchdog_if_due()
    }

    #[inline]
    fn run_watchdog_if_due(&mut self) -> Result<()> {
        if self.watchdog.count_poll() { self.run_watchdog() } else { Ok(()) }
    }

    /// Publishes the counters, and fails if the NIC has been removed, has rebooted or has stopped completing sends.
    #[cold]
    fn run_watchdog(&mut self) -> Result<()> {
        let now = self.runtime.now();
        if !self.watchdog.is_due(now) {
            return Ok(());
        }
        let in_flight_count = self.in_flight()?;
        let stats = self.queue().stats();
        let progress = Progress {
            in_flight_count,
            completed_count: stats.sent_frames - in_flight_count as u64,
            received_count: stats.received_frames,
        };
        // Reading the link state can cost a round trip, and it matters only for blocked sends.
        let is_link_up = self.watchdog.has_blocked_sends(progress) && self.driver()?.is_link_up()?;
        let report = self.watchdog.record_check(now, progress, is_link_up);
        self.publish_stats(in_flight_count)?;
        if report.is_idle && !self.queue().rings().reports_failures() {
            self.check_bus_master()?;
        }
        match report.stall_duration {
            Some(timeout) => Err(Error::Timeout { operation: format!("{in_flight_count} sends"), timeout }),
            None => Ok(()),
        }
    }

    /// Detects a reboot or a removal, which are visible only in configuration space.
    fn check_bus_master(&self) -> Result<()> {
        if self.device().read_command()? & BUS_MASTER == 0 {
            return Err(Error::failed(FailureCause::BusMasterDisabled));
        }
        Ok(())
    }

    fn publish_stats(&mut self, in_flight: usize) -> Result<()> {
        for client in self.stats_server.as_ref().map(StatsServer::accept_clients).unwrap_or_default() {
            let stats = self.stats()?;
            let published = PublishedStats {
                timestamp: Duration::from_nanos(self.runtime.now().as_nanos()),
                link_up: self.link_up()?,
                in_flight,
                sent_frames: stats.sent_frames,
                sent_bytes: stats.sent_bytes,
                received_frames: stats.received_frames,
                received_bytes: stats.received_bytes,
                drops: stats.drops.into_iter().map(|(reason, count)| (reason.into(), count)).collect(),
            };
            published.send_to(client);
        }
        Ok(())
    }

    /// Waits up to 2 s for the sends in flight, and stops the NIC if this is its last queue. Dropping the `Nic` does
    /// the same, but can only log an error.
    ///
    /// # Errors
    /// A [device error](Nic#device-errors).
    pub fn close(mut self) -> Result<()> {
        let flush_result = self.close_queue();
        flush_result.and(Arc::get_mut(&mut self.shared).map_or(Ok(()), SharedState::stop))
    }

    fn close_queue(&mut self) -> Result<()> {
        let should_flush = self.queue.is_some() && !std::thread::panicking();
        let flush_result = if should_flush { self.flush(SEND_TIMEOUT) } else { Ok(()) };
        lock_mutex(&self.shared.closed_queues).extend(self.queue.take());
        flush_result
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        match self.close_queue() {
            Ok(()) | Err(Error::Gone { .. } | Error::Failed { .. } | Error::Inherited { .. }) => {}
            Err(error) => log::warn!("{}: cannot flush the send queue: {error}", self.shared.device.name()),
        }
    }
}
