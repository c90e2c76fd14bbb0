//! The virtio PCI transport (virtio 1.2, 4.1): register discovery, feature negotiation and queue setup.

use std::sync::Arc;
use std::time::Duration;

use lanai_hal::{Bar, Device, DmaMemory, InterruptKind};
use lanai_protocol::virtio::pci::common::{
    CONFIG_MSIX_VECTOR, DEVICE_FEATURE, DEVICE_FEATURE_SELECT, DEVICE_STATUS, DRIVER_FEATURE,
    DRIVER_FEATURE_SELECT, QUEUE_DESC, QUEUE_ENABLE, QUEUE_MSIX_VECTOR, QUEUE_NOTIFY_OFF, QUEUE_SELECT,
    QUEUE_SIZE,
};
use lanai_protocol::virtio::pci::{Capability as VirtioCapability, Structure};
use lanai_protocol::virtio::{DeviceStatus, Features};

use super::queue::Virtqueue;
use crate::pci::{ConfigSpace, find_virtio_capability};
use crate::{Error, FailureCause, Result};

/// The timeout for a reset and for a control command.
pub(super) const DEVICE_TIMEOUT: Duration = Duration::from_secs(2);

/// The reason that a device rejected a request.
#[derive(Debug, thiserror::Error)]
pub(super) enum RequestError {
    #[error("it cleared FEATURES_OK, although it offers each of the features")]
    FeatureSet,
    #[error("it could not allocate the vector")]
    NoVector,
    #[error("the ack byte is {0}")]
    ControlAck(u8),
}

const ACKNOWLEDGE_AND_DRIVER: DeviceStatus = DeviceStatus::ACKNOWLEDGE.union(DeviceStatus::DRIVER);

/// One of the device's structures in a BAR.
#[derive(Clone)]
struct Registers {
    bar: Bar,
    start: usize,
}

impl Registers {
    /// Maps the first usable instance of `structure`, and returns it with its capability.
    fn find(
        device: &Arc<dyn Device>,
        config: &ConfigSpace,
        structure: Structure,
    ) -> Result<(Registers, VirtioCapability)> {
        let Some(body) = find_virtio_capability(config, structure) else {
            return Err(Error::unsupported(
                "the virtio device",
                format_args!("a legacy one, with no {structure:?} structure in a memory BAR"),
                "virtio 1.0 or later",
            ));
        };
        Ok((Registers { bar: Bar::map(device, body.bar)?, start: body.offset.get() as usize }, body))
    }

    fn read_u32(&self, offset: usize) -> Result<u32> {
        self.bar.read(self.start + offset).map(u32::from_le)
    }

    fn read_u16(&self, offset: usize) -> Result<u16> {
        self.bar.read(self.start + offset).map(u16::from_le)
    }

    fn write_u16(&self, offset: usize, value: u16) -> Result<()> {
        self.bar.write(self.start + offset, value.to_le())
    }

    fn write_u32(&self, offset: usize, value: u32) -> Result<()> {
        self.bar.write(self.start + offset, value.to_le())
    }
}

/// The device status register.
#[derive(Clone)]
pub(super) struct StatusRegister {
    common: Registers,
}

impl StatusRegister {
    fn read(&self) -> Result<DeviceStatus> {
        match self.common.bar.read(self.common.start + DEVICE_STATUS)? {
            // Configuration space tells a removal from a reset that has disabled the BAR.
            u8::MAX => {
                self.common.bar.device().read_command().and(Err(Error::failed(FailureCause::UnexpectedReset)))
            }
            status => Ok(DeviceStatus::from_bits_retain(status)),
        }
    }

    fn write(&self, status: DeviceStatus) -> Result<()> {
        self.common.bar.write(self.common.start + DEVICE_STATUS, status.bits())
    }

    /// Fails if the device has been reset, or needs a reset.
    pub(super) fn check_running(&self) -> Result<()> {
        if self.read()? & (DeviceStatus::DRIVER_OK | DeviceStatus::NEEDS_RESET) == DeviceStatus::DRIVER_OK {
            return Ok(());
        }
        Err(Error::failed(FailureCause::UnexpectedReset))
    }
}

/// The parameters of a new queue.
pub(super) struct QueueRequest {
    pub(super) index: u16,
    /// This is rounded up to a power of two, and limited by the device.
    pub(super) descriptor_count: usize,
    /// The length of [`Virtqueue::extra_memory`].
    pub(super) extra_bytes: usize,
    pub(super) vector: Option<u16>,
}

/// A virtio device's registers. Dropping this stops the device.
pub(super) struct Transport {
    status: StatusRegister,
    notification: Registers,
    notification_stride: usize,
    device_config: Registers,
}

impl Transport {
    /// Locates the configuration structures, and resets the device.
    pub(super) fn open(device: &Arc<dyn Device>) -> Result<Transport> {
        device.set_bus_master(false)?;
        let config = ConfigSpace::read(&**device)?;
        let find = |structure| Registers::find(device, &config, structure);
        let (notification, capability) = find(Structure::Notification)?;
        let transport = Transport {
            status: StatusRegister { common: find(Structure::Common)?.0 },
            notification,
            notification_stride: capability.notify_stride.get() as usize,
            device_config: find(Structure::Device)?.0,
        };
        transport.reset()?;
        transport.status.write(ACKNOWLEDGE_AND_DRIVER)?;
        Ok(transport)
    }

    fn device(&self) -> &Arc<dyn Device> {
        self.notification.bar.device()
    }

    fn reset(&self) -> Result<()> {
        self.status.write(DeviceStatus::empty())?;
        let runtime = self.device().runtime();
        runtime.poll_for("the reset", DEVICE_TIMEOUT, || Ok(self.status.read()?.is_empty().then_some(())))
    }

    pub(super) fn status(&self) -> StatusRegister {
        self.status.clone()
    }

    pub(super) fn read_device_features(&self) -> Result<Features> {
        let common = &self.status.common;
        let read_half = |index| {
            common.write_u32(DEVICE_FEATURE_SELECT, index)?;
            common.read_u32(DEVICE_FEATURE).map(u64::from)
        };
        Ok(Features::from_bits_truncate(read_half(0)? | read_half(1)? << 32))
    }

    pub(super) fn accept_features(&self, features: Features) -> Result<()> {
        for index in 0..2 {
            self.status.common.write_u32(DRIVER_FEATURE_SELECT, index)?;
            self.status.common.write_u32(DRIVER_FEATURE, (features.bits() >> (32 * index)) as u32)?;
        }
        self.status.write(ACKNOWLEDGE_AND_DRIVER | DeviceStatus::FEATURES_OK)?;
        if !self.status.read()?.contains(DeviceStatus::FEATURES_OK) {
            return Err(Error::refused(format_args!("the features {features:#x}"), RequestError::FeatureSet));
        }
        Ok(())
    }

    /// Reads the 16-bit field at `offset` in the device-specific configuration.
    pub(super) fn read_config_u16(&self, offset: usize) -> Result<u16> {
        self.device_config.read_u16(offset)
    }

    /// Reads the 32-bit field at `offset` in the device-specific configuration.
    pub(super) fn read_config_u32(&self, offset: usize) -> Result<u32> {
        self.device_config.read_u32(offset)
    }

    /// Reads `N` bytes at `offset` in the device-specific configuration.
    pub(super) fn read_config_bytes<const N: usize>(&self, offset: usize) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.device_config.bar.read_all(self.device_config.start + offset, &mut bytes)?;
        Ok(bytes)
    }

    /// Assigns vector 0 to configuration changes, such as a change of link state.
    pub(super) fn enable_config_interrupt(&self) -> Result<()> {
        self.assign_vector(CONFIG_MSIX_VECTOR, 0)
    }

    fn assign_vector(&self, register: usize, vector: u16) -> Result<()> {
        self.status.common.write_u16(register, vector)?;
        match self.status.common.read_u16(register)? == vector {
            true => Ok(()),
            false => Err(Error::refused("an MSI-X vector", RequestError::NoVector)),
        }
    }

    /// Enables a queue. Its DMA memory is appended to `memory`, which the caller must keep until the device has
    /// stopped.
    pub(super) fn create_queue(
        &self,
        QueueRequest { index, descriptor_count, extra_bytes, vector }: QueueRequest,
        has_event_index: bool,
        memory: &mut Vec<DmaMemory>,
    ) -> Result<Virtqueue> {
        let common = &self.status.common;
        common.write_u16(QUEUE_SELECT, index)?;
        let size = usize::from(common.read_u16(QUEUE_SIZE)?).min(descriptor_count.next_power_of_two());
        if size < 2 || !size.is_power_of_two() {
            return Err(Error::device_protocol("the virtqueue size", size, "a power of two, at least 2"));
        }
        let Registers { bar, start } = &self.notification;
        let notify_index = usize::from(common.read_u16(QUEUE_NOTIFY_OFF)?);
        let doorbell = bar.doorbell(start + notify_index * self.notification_stride)?;
        let (queue, dma) =
            Virtqueue::allocate(self.device(), index, size, extra_bytes, doorbell, has_event_index)?;
        memory.push(dma);
        common.write_u16(QUEUE_SIZE, size as u16)?;
        for (area, address) in queue.area_addresses().into_iter().enumerate() {
            common.write_u32(QUEUE_DESC + 8 * area, address.low())?;
            common.write_u32(QUEUE_DESC + 8 * area + 4, address.high())?;
        }
        vector.map_or(Ok(()), |vector| self.assign_vector(QUEUE_MSIX_VECTOR, vector))?;
        common.write_u16(QUEUE_ENABLE, 1)?;
        Ok(queue)
    }

    /// Completes initialization, after which the device processes its queues.
    pub(super) fn set_driver_ok(&self) -> Result<()> {
        self.status.write(ACKNOWLEDGE_AND_DRIVER | DeviceStatus::FEATURES_OK | DeviceStatus::DRIVER_OK)
    }

    /// Resets the device, and disables DMA and interrupts.
    pub(super) fn stop(&self) -> Result<()> {
        let device = self.device();
        self.reset()
            .and(device.set_bus_master(false))
            .and(device.set_interrupts(InterruptKind::MsiX, 0).map(drop))
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            log::debug!("{}: {error}", self.device().name());
        }
    }
}
