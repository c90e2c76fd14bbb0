//! The PCI transport (4.1): the device status, feature negotiation, queue setup and interrupt routing.

use std::sync::atomic::{AtomicU16, Ordering};

use lanai_hal::BarLayout;
use lanai_protocol::pci::InterruptKind;
use lanai_protocol::virtio::pci::{ISR_CONFIG, ISR_QUEUE, NO_VECTOR, common, config};
use lanai_protocol::virtio::{DeviceStatus, Features};
use lanai_protocol::{BusAddr, MacAddr};
use zerocopy::little_endian::{U16, U32, U64};

use super::features::{check_negotiated, format_flags, validate_accepted};
use super::registers::{
    BAR_SIZE, CONFIG, ISR, MAX_QUEUE_SIZE, NO_KICK, NOTIFY, NOTIFY_STRIDE, PLAIN_PAGES, QUEUE_COUNT,
    REGISTERS, VECTOR_COUNT,
};
use super::ring::RingLayout;
use super::rules;
use crate::device::{DeviceContext, DeviceParams, RegisterKind};
use crate::toolkit::{RegisterFile, RegisterWrite};
use crate::violation::Rule;

/// The status bits in the order in which a driver sets them (3.1.1).
const STATUS_SEQUENCE: [DeviceStatus; 4] =
    [DeviceStatus::ACKNOWLEDGE, DeviceStatus::DRIVER, DeviceStatus::FEATURES_OK, DeviceStatus::DRIVER_OK];

/// A register write's effect outside the transport.
pub(super) enum Event {
    Reset,
    DriverOk,
    /// The driver has enabled the queue with this index after `DRIVER_OK`.
    QueueEnabled(usize),
    QueueReset(usize),
}

/// The registers that `QUEUE_SELECT` switches.
#[derive(Clone, Copy)]
struct QueueRegisters {
    size: u16,
    vector: u16,
    is_enabled: bool,
    addresses: [BusAddr; 3],
}

impl QueueRegisters {
    const RESET: QueueRegisters = QueueRegisters {
        size: MAX_QUEUE_SIZE,
        vector: NO_VECTOR,
        is_enabled: false,
        addresses: [BusAddr(0); 3],
    };
}

pub(super) struct Transport {
    file: RegisterFile,
    offered_features: Features,
    driver_features: Features,
    status: DeviceStatus,
    queues: [QueueRegisters; QUEUE_COUNT],
    is_link_up: bool,
}

impl Transport {
    pub(super) fn new(params: DeviceParams, offered_features: Features) -> lanai_hal::Result<Transport> {
        Ok(Transport {
            file: RegisterFile::new(params, REGISTERS, 0, BAR_SIZE, PLAIN_PAGES)?,
            offered_features,
            driver_features: Features::empty(),
            status: DeviceStatus::empty(),
            queues: [QueueRegisters::RESET; _],
            is_link_up: false,
        })
    }

    pub(super) fn reset(&mut self, context: &DeviceContext) {
        self.file.reset();
        self.driver_features = Features::empty();
        self.status = DeviceStatus::empty();
        self.queues = [QueueRegisters::RESET; _];
        self.is_link_up = context.link().is_up();
        context.interrupts().deassert();
    }

    pub(super) fn bar_layout(&self, index: u8) -> BarLayout {
        self.file.layout(index)
    }

    /// Returns the negotiated features, of which there are none before `FEATURES_OK`.
    pub(super) fn features(&self) -> Features {
        if self.status.contains(DeviceStatus::FEATURES_OK) { self.driver_features } else { Features::empty() }
    }

    #[inline]
    pub(super) fn status(&self) -> DeviceStatus {
        self.status
    }

    /// Returns the layout of queue `index`, if the driver has enabled it.
    pub(super) fn find_layout(&self, index: usize) -> Option<RingLayout> {
        let queue = self.queues.get(index).filter(|queue| queue.is_enabled)?;
        Some(RingLayout::new(self.features(), queue.size, queue.addresses))
    }

    #[inline]
    pub(super) fn doorbell(&self, index: usize) -> &AtomicU16 {
        self.file.span().atomic(NOTIFY + index * NOTIFY_STRIDE)
    }

    fn load_u16(&self, offset: usize) -> u16 {
        self.file.span().read::<U16>(offset).get()
    }

    fn store_u16(&self, offset: usize, value: u16) {
        self.file.span().write(offset, &U16::new(value));
    }

    /// Returns the position in the feature bits of the word that the register `selector` selects, if there is one.
    fn find_feature_shift(&self, selector: usize) -> Option<u32> {
        self.file.get(selector).checked_mul(32).filter(|shift| *shift < 64)
    }

    /// Stores the current values of the registers that depend on a selector or on other state.
    fn refresh_registers(&self) {
        let registers = self.file.span();
        for (selector, offset, features) in [
            (common::DEVICE_FEATURE_SELECT, common::DEVICE_FEATURE, self.offered_features),
            (common::DRIVER_FEATURE_SELECT, common::DRIVER_FEATURE, self.driver_features),
        ] {
            let word = self.find_feature_shift(selector).map_or(0, |shift| features.bits() >> shift);
            registers.write(offset, &U32::new(word as u32));
        }
        registers.write(common::DEVICE_STATUS, &self.status.bits());
        let index = self.load_u16(common::QUEUE_SELECT);
        let absent = QueueRegisters { size: 0, ..QueueRegisters::RESET };
        let queue = self.queues.get(usize::from(index)).unwrap_or(&absent);
        self.store_u16(common::QUEUE_SIZE, queue.size);
        self.store_u16(common::QUEUE_MSIX_VECTOR, queue.vector);
        self.store_u16(common::QUEUE_ENABLE, queue.is_enabled.into());
        self.store_u16(common::QUEUE_NOTIFY_OFF, index);
        registers.write(common::QUEUE_DESC, &queue.addresses.map(|address| U64::new(address.0)));
        self.store_u16(CONFIG + config::STATUS, if self.is_link_up { config::LINK_UP } else { 0 });
    }

    /// Checks that an access to the common configuration is one field, or one half of a 64-bit field (4.1.3.1).
    fn check_width(&self, context: &DeviceContext, offset: usize, len: usize) {
        if context.is_strict()
            && !context.is_peeking()
            && offset < common::LEN
            && let Some(field) = self.file.list_accessed(offset, 1).first()
            && let width = field.register.width.min(4)
            && (len != width || !offset.is_multiple_of(width))
        {
            let detail = format_args!("an access of {len} bytes at {offset:#x}, but {field} takes {width}");
            context.fail(rules::BAD_ACCESS_WIDTH, detail);
        }
    }

    /// Performs a trapped read, on a device with the address `mac`.
    pub(super) fn read(&mut self, context: &DeviceContext, mac: MacAddr, offset: usize, data: &mut [u8]) {
        self.check_width(context, offset, data.len());
        self.update_link(context);
        self.refresh_registers();
        self.file.span().write(CONFIG + config::MAC, &mac);
        self.file.read(context, offset, data);
        if self.interrupt_status() == 0 {
            context.interrupts().deassert();
        }
    }

    pub(super) fn write(&mut self, context: &DeviceContext, offset: usize, data: &[u8]) -> Vec<Event> {
        self.check_width(context, offset, data.len());
        self.refresh_registers();
        let writes = self.file.write(context, offset, data);
        writes.into_iter().filter_map(|write| self.apply_write(context, write)).collect()
    }

    fn apply_write(&mut self, context: &DeviceContext, write: RegisterWrite) -> Option<Event> {
        let RegisterWrite { register, value, .. } = write;
        match register.base {
            common::DEVICE_STATUS if value == 0 => return Some(Event::Reset),
            common::DEVICE_STATUS => {
                return self.write_status(context, DeviceStatus::from_bits_retain(value as u8));
            }
            common::DRIVER_FEATURE => self.write_feature_word(context, value),
            common::CONFIG_MSIX_VECTOR => {
                self.store_u16(register.base, validate_vector(context, value as u16))
            }
            _ if matches!(register.register.kind, RegisterKind::ReadOnly | RegisterKind::ClearOnRead) => {
                context.fail_if_strict(rules::READ_ONLY_REGISTER, format_args!("a write to {register}"));
            }
            common::QUEUE_SIZE..common::LEN => return self.write_queue_register(context, write),
            _ => {}
        }
        None
    }

    fn write_feature_word(&mut self, context: &DeviceContext, word: u64) {
        if self.status.contains(DeviceStatus::FEATURES_OK) {
            context.fail_if_strict(rules::BAD_STATUS_SEQUENCE, "a write to DRIVER_FEATURE after FEATURES_OK");
        } else if let Some(shift) = self.find_feature_shift(common::DRIVER_FEATURE_SELECT) {
            let other_bits = self.driver_features.bits() & !(u64::from(u32::MAX) << shift);
            self.driver_features = Features::from_bits_retain(other_bits | word << shift);
        } else if word != 0 {
            context.fail_if_strict(rules::FEATURE_NOT_OFFERED, "the driver accepted a feature above bit 63");
        }
    }

    fn write_status(&mut self, context: &DeviceContext, written: DeviceStatus) -> Option<Event> {
        let (old, written) = (self.status - DeviceStatus::NEEDS_RESET, written - DeviceStatus::NEEDS_RESET);
        let skips_step =
            STATUS_SEQUENCE.windows(2).any(|pair| written.contains(pair[1]) && !written.contains(pair[0]));
        if !written.contains(DeviceStatus::FAILED) && (skips_step || !written.contains(old)) {
            let (old, new) = (format_flags(old), format_flags(written));
            let expected = "ACKNOWLEDGE, DRIVER, FEATURES_OK and DRIVER_OK are added in that order";
            let detail = format_args!("the status went from {old} to {new}, but {expected}");
            context.fail_if_strict(rules::BAD_STATUS_SEQUENCE, detail);
        }
        let mut added = written - old;
        if added.contains(DeviceStatus::FEATURES_OK) {
            // A notification that raced with the reset is not an early one.
            (0..QUEUE_COUNT).for_each(|index| self.doorbell(index).store(NO_KICK, Ordering::Relaxed));
            let is_too_late = old.contains(DeviceStatus::DRIVER_OK);
            if is_too_late || !validate_accepted(context, self.offered_features, self.driver_features) {
                added -= DeviceStatus::FEATURES_OK;
            }
        }
        self.check_early_kicks(context);
        self.status |= added;
        added.contains(DeviceStatus::DRIVER_OK).then_some(Event::DriverOk)
    }

    /// In strict mode, reports a doorbell that has been written between `FEATURES_OK` and `DRIVER_OK`.
    pub(super) fn check_early_kicks(&self, context: &DeviceContext) {
        let is_written = |index: &usize| self.doorbell(*index).load(Ordering::Relaxed) != NO_KICK;
        if context.is_strict()
            && self.status & (DeviceStatus::FEATURES_OK | DeviceStatus::DRIVER_OK)
                == DeviceStatus::FEATURES_OK
            && let Some(index) = (0..QUEUE_COUNT).find(is_written)
        {
            let detail =
                format_args!("queue {index} was notified while the status is {}", format_flags(self.status));
            context.fail(rules::KICK_BEFORE_DRIVER_OK, detail);
        }
    }

    fn write_queue_register(&mut self, context: &DeviceContext, write: RegisterWrite) -> Option<Event> {
        let RegisterWrite { register, value, .. } = write;
        let (index, features) = (usize::from(self.load_u16(common::QUEUE_SELECT)), self.features());
        let Some(queue) = self.queues.get_mut(index) else {
            let detail =
                format_args!("a write to {register} of queue {index}, but the device has {QUEUE_COUNT}");
            context.fail_if_strict(Rule::IndexOutOfRange, detail);
            return None;
        };
        match register.base {
            common::QUEUE_MSIX_VECTOR => queue.vector = validate_vector(context, value as u16),
            common::QUEUE_RESET if value == 1 => {
                check_negotiated(context, features, Features::RING_RESET, "a write to QUEUE_RESET");
                *queue = QueueRegisters::RESET;
                return Some(Event::QueueReset(index));
            }
            common::QUEUE_RESET => {}
            _ if queue.is_enabled => {
                let detail =
                    format_args!("{value:#x} was written to {register} of queue {index}, which is enabled");
                context.fail_if_strict(Rule::SetupWhileUp, detail);
            }
            common::QUEUE_SIZE => queue.size = value as u16,
            common::QUEUE_ENABLE => {
                queue.is_enabled = value != 0;
                if !self.status.contains(DeviceStatus::FEATURES_OK) {
                    let detail = format_args!("a write to QUEUE_ENABLE of queue {index} before FEATURES_OK");
                    context.fail_if_strict(rules::BAD_STATUS_SEQUENCE, detail);
                }
                return self.status.contains(DeviceStatus::DRIVER_OK).then_some(Event::QueueEnabled(index));
            }
            offset => queue.addresses[(offset - common::QUEUE_DESC) / 8] = BusAddr(value),
        }
        None
    }

    /// Returns the ISR register.
    pub(super) fn interrupt_status(&self) -> u8 {
        self.file.span().read(ISR)
    }

    fn set_interrupt_status(&self, cause: u8) {
        self.file.span().write(ISR, &(self.interrupt_status() | cause));
    }

    /// Raises the interrupt of queue `index`, and returns whether it has one.
    pub(super) fn raise_queue_interrupt(&self, context: &DeviceContext, index: usize) -> bool {
        if context.interrupts().kind() != InterruptKind::MsiX {
            self.set_interrupt_status(ISR_QUEUE);
        }
        route_interrupt(context, self.queues[index].vector)
            .map(|vector| context.raise_interrupt(vector))
            .is_some()
    }

    /// Returns the vector for a change of the configuration or the status, if the driver is to be notified of one.
    fn find_config_vector(&self, context: &DeviceContext) -> Option<usize> {
        let vector = route_interrupt(context, self.load_u16(common::CONFIG_MSIX_VECTOR));
        vector.filter(|_| self.status.contains(DeviceStatus::DRIVER_OK))
    }

    fn raise_config_interrupt(&self, context: &DeviceContext) {
        if let Some(vector) = self.find_config_vector(context) {
            self.set_interrupt_status(ISR_CONFIG);
            context.raise_interrupt(vector);
        }
    }

    /// Notifies the driver if the link state has changed.
    #[inline]
    pub(super) fn update_link(&mut self, context: &DeviceContext) {
        if self.is_link_up != context.link().is_up() {
            self.is_link_up = !self.is_link_up;
            let generation: u8 = self.file.span().read(common::CONFIG_GENERATION);
            self.file.span().write(common::CONFIG_GENERATION, &generation.wrapping_add(1));
            if self.features().contains(Features::STATUS) {
                self.raise_config_interrupt(context);
            }
        }
    }

    /// Sets `NEEDS_RESET`, and notifies the driver (2.1.2).
    pub(super) fn request_reset(&mut self, context: &DeviceContext) {
        self.status |= DeviceStatus::NEEDS_RESET;
        self.raise_config_interrupt(context);
    }
}

/// Returns the vector to raise for an event that the driver has assigned to the MSI-X vector `assigned`.
fn route_interrupt(context: &DeviceContext, assigned: u16) -> Option<usize> {
    match context.interrupts().kind() {
        InterruptKind::MsiX => (assigned != NO_VECTOR).then_some(assigned.into()),
        _ => Some(0),
    }
}

/// Returns the value that a vector register holds after a write of `vector` (4.1.5.1.2).
fn validate_vector(context: &DeviceContext, vector: u16) -> u16 {
    if usize::from(vector) < VECTOR_COUNT || vector == NO_VECTOR {
        return vector;
    }
    let detail = format_args!("vector {vector} was assigned, but the MSI-X table has {VECTOR_COUNT}");
    context.fail_if_strict(rules::BAD_VECTOR, detail);
    NO_VECTOR
}
