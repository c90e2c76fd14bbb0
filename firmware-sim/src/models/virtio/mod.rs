//! A model of a virtio-net device on PCI, version 1.x, with split and packed rings. Section numbers are those of
//! version 1.2 of the specification.
//!
//! The doorbells are plain memory, which the device polls. The rings and buffers must be in local memory.

mod chain;
mod config_access;
mod control;
mod features;
mod queue;
mod registers;
mod ring;
pub mod rules;
mod rx;
mod settings;
mod steering;
mod strict;
mod transport;
mod tx;

use std::ops::RangeInclusive;
use std::time::Duration;

use lanai_hal::BarLayout;
use lanai_protocol::virtio::DeviceStatus;
pub use lanai_protocol::virtio::Features;
use lanai_protocol::virtio::control::Command;
use lanai_protocol::{BusAddr, MacAddr, Time};

use self::queue::{Role, Virtqueue};
pub(super) use self::registers::REGISTERS;
use self::registers::{MSIX_BAR, MSIX_BAR_SIZE, QUEUE_COUNT};
use self::rx::Receiver;
use self::settings::Settings;
use self::transport::{Event, Transport};
use self::tx::Transmitter;
use crate::device::{
    ConfigSpace, DeviceContext, DeviceParams, Inspect, NetDevice, PciDevice, PollResult, Register,
    ResetCause, TxPort,
};
use crate::frame::Frame;
use crate::stats::{Counter, QueueStatus};
use crate::toolkit::ReceiveFilter;
use crate::trace::TraceCategory;
use crate::violation::Violation;

/// The number by which a command fault selects the device reset. It is outside the range of the control commands.
const RESET_COMMAND: u32 = 1 << 16;
// The time for which strict mode waits for a kick. In real time, the driver's thread can be descheduled before it.
const VIRTUAL_KICK_TIMEOUT: Duration = Duration::from_millis(10);
const REAL_KICK_TIMEOUT: Duration = Duration::from_secs(2);

/// One function of an emulated virtio-net device.
pub struct VirtioNet {
    factory_mac: MacAddr,
    kick_timeout: Duration,
    transport: Transport,
    /// The data field of the PCI configuration access capability.
    config_access_data: [u8; config_access::DATA_LEN],
    settings: Settings,
    filter: ReceiveFilter,
    /// The enabled queues after `DRIVER_OK`, in the order of their indices.
    queues: Vec<Virtqueue>,
    /// An `ignore-command` fault has stopped the control queue, since the device uses buffers in order.
    is_control_queue_stuck: bool,
    /// The index in `queues` at which the next poll starts, so that the send queues share a busy link.
    first_polled_index: usize,
    transmitter: Transmitter,
    receiver: Receiver,
}

impl VirtioNet {
    /// Creates a function, which is usable after its first [`PciDevice::reset`]. It does not offer the
    /// `disabled_features`.
    ///
    /// # Errors
    ///
    /// Fails if the BAR's memory cannot be allocated.
    pub fn new(params: DeviceParams, disabled_features: Features) -> lanai_hal::Result<VirtioNet> {
        Ok(VirtioNet {
            factory_mac: params.mac,
            kick_timeout: if params.in_process { VIRTUAL_KICK_TIMEOUT } else { REAL_KICK_TIMEOUT },
            transport: Transport::new(params, features::SUPPORTED - disabled_features)?,
            config_access_data: [0; config_access::DATA_LEN],
            settings: Settings::new(params.mac, Features::empty()),
            filter: ReceiveFilter::default(),
            queues: Vec::new(),
            is_control_queue_stuck: false,
            first_polled_index: 0,
            transmitter: Transmitter::default(),
            receiver: Receiver::default(),
        })
    }

    /// Sets the settings to their defaults for the negotiated features.
    fn initialize_settings(&mut self, context: &DeviceContext) {
        self.settings = Settings::new(self.factory_mac, self.transport.features());
        self.filter = self.settings.install_filter(context.link());
    }

    fn reset_device(&mut self, context: &DeviceContext) {
        context.recover();
        self.transport.reset(context);
        self.queues.clear();
        self.is_control_queue_stuck = false;
        self.initialize_settings(context);
    }

    /// Starts queue `index` if it is enabled and has a purpose with the negotiated features.
    fn start_queue(&mut self, context: &DeviceContext, index: usize) {
        let features = self.settings.features;
        if let Some((role, layout)) = Role::from_index(index, features).zip(self.transport.find_layout(index))
            && let Some(mut queue) = Virtqueue::start(context, index, role, layout, features)
        {
            match role {
                Role::Receive(_) => *queue.coalescing_mut() = self.settings.receive_coalescing,
                Role::Send(_) => *queue.coalescing_mut() = self.settings.send_coalescing,
                Role::Control => self.is_control_queue_stuck = false,
            }
            self.queues.insert(self.queues.partition_point(|queue| queue.index() < index), queue);
        }
    }

    fn handle_event(&mut self, context: &DeviceContext, event: Event) {
        match event {
            Event::Reset => {
                context.tracer().trace(TraceCategory::Command, "reset");
                self.reset_device(context);
                // A reset has no error status, so under either fault it only appears never to complete.
                if context.faults().take_command_fault(RESET_COMMAND).is_some() {
                    self.transport.request_reset(context);
                }
            }
            Event::DriverOk => {
                let features = features::format_flags(self.transport.features());
                context.tracer().trace(TraceCategory::Command, format_args!("DRIVER_OK with {features}"));
                self.initialize_settings(context);
                (0..QUEUE_COUNT).for_each(|index| self.start_queue(context, index));
            }
            // One wide write can set both `DRIVER_OK` and `QUEUE_ENABLE`.
            Event::QueueEnabled(index) if self.queues.iter().any(|queue| queue.index() == index) => {}
            Event::QueueEnabled(index) => self.start_queue(context, index),
            Event::QueueReset(index) => self.queues.retain(|queue| queue.index() != index),
        }
    }

    /// Processes one burst of `queues[index]`, if it is a send queue or the control queue.
    #[inline]
    fn poll_queue(
        &mut self,
        context: &DeviceContext,
        now: Time,
        tx: &mut dyn TxPort,
        index: usize,
    ) -> PollResult {
        let queue = &mut self.queues[index];
        match queue.role() {
            Role::Send(_) if !context.faults().is_send_stuck() => {}
            Role::Control if !self.is_control_queue_stuck => {}
            _ => return PollResult::IDLE,
        }
        let Some(ring) = queue.poll_ring(context, self.transport.doorbell(queue.index())) else {
            return queue.check_kick_timeout(context, now, self.kick_timeout);
        };
        if let Role::Send(pair) = queue.role() {
            if !self.transmitter.send_burst(context, tx, &mut self.settings, (queue, &ring, pair)) {
                return PollResult::IDLE;
            }
            self.first_polled_index = index + 1;
            return PollResult::Busy;
        }
        match control::process_command(context, &ring, &mut self.settings, &mut self.queues, index) {
            Ok(is_answered) => self.is_control_queue_stuck = !is_answered,
            Err(error) => self.queues[index].report(context, self.queues[index].position(), error),
        }
        self.filter = self.settings.install_filter(context.link());
        PollResult::Busy
    }
}

impl PciDevice for VirtioNet {
    fn config_space(&self) -> ConfigSpace {
        config_access::add_capability(registers::create_config_space())
    }

    fn bar_layout(&self, index: u8) -> BarLayout {
        match index {
            MSIX_BAR => BarLayout { size: MSIX_BAR_SIZE, mapped: Vec::new() },
            _ => self.transport.bar_layout(index),
        }
    }

    fn registers(&self) -> &'static [Register] {
        REGISTERS
    }

    fn read_bar(&mut self, context: &DeviceContext, _now: Time, bar: u8, offset: usize, data: &mut [u8]) {
        match bar {
            0 => self.transport.read(context, self.settings.mac, offset, data),
            _ => data.fill(0),
        }
    }

    fn write_bar(&mut self, context: &DeviceContext, _now: Time, bar: u8, offset: usize, data: &[u8]) {
        if bar == 0 {
            self.transport
                .write(context, offset, data)
                .into_iter()
                .for_each(|event| self.handle_event(context, event));
        }
    }

    fn forward_config_read(&mut self, context: &DeviceContext, now: Time, offset: usize, data: &mut [u8]) {
        let Some((field_range, access_range)) = config_access::find_data_overlap(offset, data.len()) else {
            return;
        };
        let mut field = self.config_access_data;
        if let Some((bar_offset, len)) = config_access::find_selected_range(context.config()) {
            self.read_bar(context, now, 0, bar_offset, &mut field[..len]);
        }
        data[access_range].copy_from_slice(&field[field_range]);
        if !context.is_peeking() {
            self.config_access_data = field;
        }
    }

    fn forward_config_write(&mut self, context: &DeviceContext, now: Time, offset: usize, data: &[u8]) {
        let Some((field_range, access_range)) = config_access::find_data_overlap(offset, data.len()) else {
            return;
        };
        self.config_access_data[field_range].copy_from_slice(&data[access_range]);
        if let Some((bar_offset, len)) = config_access::find_selected_range(context.config()) {
            let field = self.config_access_data;
            self.write_bar(context, now, 0, bar_offset, &field[..len]);
        }
    }

    fn reset(&mut self, context: &DeviceContext, _now: Time, cause: ResetCause) {
        self.config_access_data.fill(0);
        if cause == ResetCause::InternalError {
            self.transport.request_reset(context);
        }
        self.reset_device(context);
    }

    fn halt(&mut self, context: &DeviceContext, _violation: &Violation) {
        // The write that caused the violation may also have reset the device.
        if context.has_failed() {
            self.transport.request_reset(context);
        }
    }

    fn find_command(&self, name: &str) -> Option<u32> {
        name.parse::<Command>()
            .ok()
            .map(|command| command as u32)
            .or((name == "reset").then_some(RESET_COMMAND))
    }

    fn inspector(&self) -> Option<&dyn Inspect> {
        Some(self)
    }
}

impl NetDevice for VirtioNet {
    fn poll(&mut self, context: &DeviceContext, now: Time, tx: &mut dyn TxPort) -> PollResult {
        self.transport.update_link(context);
        if context.is_strict() {
            self.observe_stores(context);
        }
        let (mut result, count) = (PollResult::IDLE, self.queues.len());
        let first_index = self.first_polled_index.min(count);
        for index in (first_index..count).chain(0..first_index) {
            if context.has_failed() {
                break;
            }
            result = result.merge(self.poll_queue(context, now, tx, index));
            let (queue, transport) = (&mut self.queues[index], &self.transport);
            let queue_index = queue.index();
            let raise_interrupt = || transport.raise_queue_interrupt(context, queue_index);
            result = result.merge(queue.poll_interrupt(context, now, raise_interrupt));
        }
        result
    }

    fn receive(&mut self, context: &DeviceContext, _now: Time, frames: &[Frame<'_>]) {
        if self.queues.is_empty() {
            return context.stats().add(Counter::NotUp, frames.len());
        }
        let mut filtered_count = 0;
        let count_drop = |reason| {
            context.stats().add(reason, 1);
            filtered_count += 1;
        };
        self.filter.split_accepted(frames, count_drop, |accepted| {
            self.receiver.steer_frames(context, &self.settings, &mut self.queues, accepted);
        });
        // The statistics commands know only queues, so the filter's drops belong to the first one.
        if let Some(queue) = self.queues.first_mut().filter(|queue| queue.role().is_receive()) {
            queue.stats_mut().drop_count += filtered_count;
        }
    }

    fn needs_polling(&self, _context: &DeviceContext) -> bool {
        self.transport.status().intersects(DeviceStatus::FEATURES_OK | DeviceStatus::DRIVER_OK)
    }

    fn observe_stores(&mut self, context: &DeviceContext) {
        self.transport.check_early_kicks(context);
        // An ignored command has left the record of owned chains, but it still occupies its slots.
        let skipped_role = self.is_control_queue_stuck.then_some(Role::Control);
        for queue in self.queues.iter_mut().filter(|queue| Some(queue.role()) != skipped_role) {
            queue.observe(context);
        }
    }
}

impl Inspect for VirtioNet {
    fn list_queues(&self, context: &DeviceContext, max_entries: usize) -> Vec<QueueStatus> {
        self.queues.iter().map(|queue| queue.to_status(context, max_entries)).collect()
    }

    fn list_pending_interrupts(&self, _context: &DeviceContext) -> Vec<String> {
        let status = self.transport.interrupt_status();
        let unread_status = (status != 0).then(|| format!("ISR is {status:#x}, and has not been read"));
        self.queues.iter().filter_map(Virtqueue::describe_pending_interrupt).chain(unread_status).collect()
    }

    fn find_memory_user(&self, context: &DeviceContext, range: &RangeInclusive<BusAddr>) -> Option<String> {
        self.queues.iter().find_map(|queue| queue.find_memory_user(context, range))
    }
}
