//! The traits that a device model implements.

use std::any::Any;
use std::ops::RangeInclusive;

use lanai_hal::{BarLayout, MappedRegion, Span};
use lanai_protocol::pci::InterruptKind;
use lanai_protocol::{BusAddr, MacAddr, Time};
use lanai_transport::{ClassStats, Packet};

use super::config_space::ConfigSpace;
use super::context::DeviceContext;
use super::register::Register;
use super::tx_port::TxPort;
use crate::frame::Frame;
use crate::id::FunctionId;
use crate::stats::QueueStatus;
use crate::violation::Violation;

/// The model of one PCI function. Every type that implements [`PciDevice`] and [`NetDevice`] is one.
///
/// A model never blocks and never reads a clock: the time is the `now` argument. It must treat everything that the
/// driver wrote as untrusted, and report a violation with [`DeviceContext::fail`] instead of panicking.
pub trait DeviceModel: PciDevice + NetDevice + Any + Send {}

impl<T: PciDevice + NetDevice + Any + Send> DeviceModel for T {}

/// Creates the model of each newly connected function.
pub type ModelFactory = Box<dyn Fn(DeviceParams) -> lanai_hal::Result<Box<dyn DeviceModel>> + Send>;

/// The parameters of a new device model.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DeviceParams {
    /// The function that the model implements.
    pub id: FunctionId,
    /// The factory MAC address.
    pub mac: MacAddr,
    /// Whether the driver runs in this process, in virtual time.
    pub in_process: bool,
}

impl DeviceParams {
    /// Allocates `len` zeroed bytes that the driver can map as part of a BAR.
    ///
    /// # Errors
    ///
    /// Fails if the memory or its file descriptor cannot be allocated.
    pub fn allocate_bar_memory(&self, len: usize) -> lanai_hal::Result<MappedRegion> {
        if self.in_process {
            MappedRegion::new_anonymous(len)
        } else {
            MappedRegion::new_shared(&self.id.to_string(), len)
        }
    }
}

/// The reason for a [`PciDevice::reset`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ResetCause {
    /// Power-on, or a function reset by the host.
    Host,
    /// The device reset itself, because of an injected `reboot` fault.
    InternalError,
}

/// The PCI side of a device model: configuration space, registers and reset.
///
/// The emulator implements memory decoding, and the MSI-X table and pending bits at the locations given in the
/// configuration space.
pub trait PciDevice {
    /// Returns the power-on configuration space.
    fn config_space(&self) -> ConfigSpace;

    /// Returns the size of BAR `index`, and the ranges of it that the driver can map. By default the size is that
    /// in the configuration space, and every access traps.
    fn bar_layout(&self, index: u8) -> BarLayout {
        BarLayout { size: self.config_space().bar_size(index), mapped: Vec::new() }
    }

    /// Returns the number of interrupt vectors of `kind`, by default from the configuration space.
    fn vector_count(&self, kind: InterruptKind) -> usize {
        self.config_space().vector_count(kind)
    }

    /// Returns the register table, from which `lanai trace` and `lanai regs` take names and widths.
    fn registers(&self) -> &'static [Register] {
        &[]
    }

    /// Handles a trapped read. The range is within the BAR, and can be in a mappable part.
    fn read_bar(&mut self, context: &DeviceContext, now: Time, bar: u8, offset: usize, data: &mut [u8]);

    /// Handles a trapped write within the BAR. The write is acknowledged after this method returns.
    fn write_bar(&mut self, context: &DeviceContext, now: Time, bar: u8, offset: usize, data: &[u8]);

    /// Handles a configuration-space write at `offset`, which has already been applied to `config`.
    fn handle_config_write(&mut self, _config: &mut ConfigSpace, _offset: usize) {}

    /// Lets firmware that answers configuration accesses itself change `data`, which was read at `offset`.
    fn forward_config_read(
        &mut self,
        _context: &DeviceContext,
        _now: Time,
        _offset: usize,
        _data: &mut [u8],
    ) {
    }

    /// Passes the configuration-space write of `data` at `offset` to such firmware, after it has been applied.
    fn forward_config_write(&mut self, _context: &DeviceContext, _now: Time, _offset: usize, _data: &[u8]) {}

    /// Resumes operations whose [`ReadTransaction`](super::ReadTransaction) was pending, because transfers have
    /// completed. A poll follows unless the function has failed.
    fn resume_dma(&mut self, _context: &DeviceContext, _now: Time) {}

    /// Restores the power-on state.
    fn reset(&mut self, context: &DeviceContext, now: Time, cause: ResetCause);

    /// Handles the failure of the function, which gets no polls or frames until a reset or
    /// [`DeviceContext::recover`].
    fn halt(&mut self, _context: &DeviceContext, _violation: &Violation) {}

    /// Returns the number of the firmware command called `name`, for `fail-command NAME` and `ignore-command NAME`.
    /// `name` is in lower case with hyphens, starts with a letter and has at most 32 bytes.
    fn find_command(&self, _name: &str) -> Option<u32> {
        None
    }

    /// Returns the model's diagnostic interface, if it has one.
    fn inspector(&self) -> Option<&dyn Inspect> {
        None
    }
}

/// The data path of a device model.
///
/// A function is either active, and polled in every step of the emulator, or idle. A trapped access, a received
/// frame or an expired timer makes it active.
pub trait NetDevice {
    /// Performs one bounded burst of work, such as transmitting frames and raising interrupts.
    fn poll(&mut self, context: &DeviceContext, now: Time, tx: &mut dyn TxPort) -> PollResult;

    /// Receives up to [`MAX_BURST`](super::MAX_BURST) frames. The model must count each as received or dropped.
    fn receive(&mut self, context: &DeviceContext, now: Time, frames: &[Frame<'_>]);

    /// Returns whether the driver can currently give the model work through plain memory, without a trap. The
    /// emulator then keeps polling the idle function, at growing intervals.
    fn needs_polling(&self, _context: &DeviceContext) -> bool {
        false
    }

    /// Validates what the driver has published so far, without processing it.
    ///
    /// In strict mode, with a driver in this process and a build with debug assertions, the emulator calls this before
    /// each store of the driver to the function's mapped BARs or DMA memory. The model thereby sees every intermediate
    /// state that real hardware could see. See [`OwnedDescriptors`](crate::toolkit::OwnedDescriptors).
    fn observe_stores(&mut self, _context: &DeviceContext) {}

    /// Prepares for the idle state, for example by requesting a doorbell, and returns the latest time for the next
    /// poll. One more poll follows immediately, and the function becomes idle only if that finds no work.
    fn enter_idle(&mut self, _context: &DeviceContext, _now: Time) -> Time {
        Time::NEVER
    }

    /// Reverts [`NetDevice::enter_idle`]. The emulator calls this on all activity, even if the function was not idle.
    fn exit_idle(&mut self) {}

    /// Sends any final packets after the driver has disconnected. The model must not access the driver's memory.
    fn shut_down(&mut self, _context: &DeviceContext, _tx: &mut dyn TxPort) {}

    /// Returns the receiver for transport packets, if the model is running a transport engine.
    fn packet_sink(&mut self) -> Option<&mut dyn PacketSink> {
        None
    }
}

/// The receiving end of the direct path, on which a transport packet passes between two engines as a header and a
/// reference to the sender's memory, without framing or CRC.
pub trait PacketSink {
    /// Receives `packet`, and counts it. `is_first_request` is true for the first packet of the sender's burst that
    /// is not an acknowledgement or a reset.
    fn receive_packet(
        &mut self,
        context: &DeviceContext,
        now: Time,
        packet: &Packet<'_, Span<'_>>,
        is_first_request: bool,
    );
}

/// Read-only access to a model's state, for tools and strict mode.
pub trait Inspect {
    /// Returns the model's queues for `lanai top` and `lanai regs`, with up to `max_entries` decoded entries each.
    fn list_queues(&self, context: &DeviceContext, max_entries: usize) -> Vec<QueueStatus>;

    /// Returns the statistics of each traffic class in use.
    fn class_stats(&self) -> Vec<ClassStats> {
        Vec::new()
    }

    /// Describes each interrupt cause that is pending in the device, and what holds it back.
    fn list_pending_interrupts(&self, _context: &DeviceContext) -> Vec<String> {
        Vec::new()
    }

    /// Returns the name and value of each register of the NIC's processor, if the model has one.
    fn read_processor_registers(&self) -> Vec<(String, u32)> {
        Vec::new()
    }

    /// Describes a ring or buffer in `range` that the device can still access. Strict mode calls this before an
    /// unmap, and reports `Some` as an `unmapped-in-use` violation.
    fn find_memory_user(&self, _context: &DeviceContext, _range: &RangeInclusive<BusAddr>) -> Option<String> {
        None
    }
}

/// The result of a poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollResult {
    /// The poll did work, and more may be available.
    Busy,
    /// The poll found no work.
    Idle {
        /// Expiry time of the next timer, or [`Time::NEVER`].
        until: Time,
    },
}

impl PollResult {
    /// No work and no timer.
    pub const IDLE: PollResult = PollResult::Idle { until: Time::NEVER };

    /// Returns `Busy` if either result is busy, and otherwise `Idle` with the earlier timer.
    #[inline]
    pub fn merge(self, other: PollResult) -> PollResult {
        match (self, other) {
            (PollResult::Idle { until }, PollResult::Idle { until: other_until }) => {
                PollResult::Idle { until: until.min(other_until) }
            }
            _ => PollResult::Busy,
        }
    }
}
