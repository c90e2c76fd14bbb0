//! One PCI function, and the operations that its host can perform on it.

use std::collections::BTreeMap;

use lanai_protocol::pci::{self, Access, InterruptKind, Region};
use lanai_protocol::{BusAddr, MacAddr, Time};

use crate::device::dma::address_space::{DmaBacking, MapError};
use crate::device::{DeviceContext, DeviceModel, InterruptTrigger, MAX_BURST, ResetCause, format_access};
use crate::error::{Error, Result};
use crate::fault::{CommandId, Fault, InvalidFault};
use crate::frame::Frame;
use crate::stats::{Counter, FunctionStatus};
use crate::trace::{TraceCategory, TraceEvent};
use crate::violation::Rule;

const BAR_COUNT: u8 = 6;
const MAX_PEEK_BYTES: usize = 1 << 16;

/// A device model and its context.
pub(crate) struct Function {
    pub(crate) model: Box<dyn DeviceModel>,
    pub(crate) context: DeviceContext,
}

impl Function {
    /// Performs a driver's read. `data` is all ones if the function was removed or BAR decoding is disabled.
    pub(crate) fn read(&mut self, now: Time, region: Region, offset: usize, data: &mut [u8]) -> Result<()> {
        data.fill(0xff);
        self.check_range(region, offset, data.len())?;
        if self.is_decoded(region, offset) {
            self.read_region(now, region, offset, data);
            self.trace_access("read", region, offset, data);
        }
        Ok(())
    }

    /// Performs a driver's write, which is ignored if the function was removed or BAR decoding is disabled.
    pub(crate) fn write(&mut self, now: Time, region: Region, offset: usize, data: &[u8]) -> Result<()> {
        self.check_range(region, offset, data.len())?;
        if self.is_decoded(region, offset) {
            self.trace_access("write", region, offset, data);
            self.write_region(now, region, offset, data);
        }
        Ok(())
    }

    /// Performs a tool's read, which also works while BAR decoding is disabled.
    pub(crate) fn peek(&mut self, now: Time, region: Region, offset: usize, len: usize) -> Result<Vec<u8>> {
        if len > MAX_PEEK_BYTES {
            return Err(Error::PeekTooLong { len, max_len: MAX_PEEK_BYTES });
        }
        self.check_range(region, offset, len)?;
        let mut data = vec![0xff; len];
        if !self.is_removed() {
            self.context.set_peeking(true);
            self.read_region(now, region, offset, &mut data);
            self.context.set_peeking(false);
        }
        Ok(data)
    }

    /// Performs a tool's write, which also works while BAR decoding is disabled.
    pub(crate) fn poke(&mut self, now: Time, region: Region, offset: usize, data: &[u8]) -> Result<()> {
        self.check_range(region, offset, data.len())?;
        if !self.is_removed() {
            self.write_region(now, region, offset, data);
        }
        Ok(())
    }

    fn trace_access(&self, operation: &str, region: Region, offset: usize, data: &[u8]) {
        if let Region::Bar(bar) = region {
            let access = format_access(self.model.registers(), bar, offset, data);
            self.context.tracer().trace(TraceCategory::Register, format_args!("{operation} {access}"));
        }
    }

    fn is_removed(&self) -> bool {
        self.context.faults().is_removed()
    }

    fn check_range(&self, region: Region, offset: usize, len: usize) -> Result<()> {
        let region_size = match region {
            Region::Config => pci::CONFIG_SIZE,
            Region::Bar(index) => self.model.bar_layout(index).size,
        };
        match offset.checked_add(len) {
            Some(end) if end <= region_size => Ok(()),
            _ => Err(Error::OutOfBounds { region, region_size, offset, len }),
        }
    }

    /// Returns whether the function responds to a driver's access to `region`, and traces a disabled BAR.
    fn is_decoded(&self, region: Region, offset: usize) -> bool {
        match region {
            _ if self.is_removed() => false,
            Region::Bar(index @ ..BAR_COUNT) if !self.context.config().decodes_bar(index) => {
                let message =
                    format_args!("an access at {offset:#x} in BAR{index} is ignored: decoding is disabled");
                self.context.tracer().trace(TraceCategory::Pci, message);
                false
            }
            _ => true,
        }
    }

    fn read_region(&mut self, now: Time, region: Region, offset: usize, data: &mut [u8]) {
        match region {
            Region::Config => {
                self.context.read_config(offset, data);
                self.model.forward_config_read(&self.context, now, offset, data);
            }
            Region::Bar(index) => {
                if !self.context.interrupts().read_msix(index, offset, data) {
                    self.model.read_bar(&self.context, now, index, offset, data);
                }
            }
        }
    }

    fn write_region(&mut self, now: Time, region: Region, offset: usize, data: &[u8]) {
        match region {
            Region::Config => {
                self.context
                    .write_config(offset, data, |config| self.model.handle_config_write(config, offset));
                self.model.forward_config_write(&self.context, now, offset, data);
            }
            Region::Bar(index) => {
                if !self.context.write_msix(index, offset, data) {
                    self.model.write_bar(&self.context, now, index, offset, data);
                }
            }
        }
    }

    pub(crate) fn map_dma(
        &mut self,
        address: BusAddr,
        len: u64,
        access: Access,
        backing: DmaBacking,
    ) -> std::result::Result<(), MapError> {
        let permissions =
            ["no access", "reading", "writing", "reading and writing"][access.bits() as usize % 4];
        let message = format_args!("{len} bytes at {address} are mapped for {permissions}");
        self.context.tracer().trace(TraceCategory::Map, message);
        self.context.dma_engine_mut().map(address, len, access, backing)
    }

    /// Unmaps every mapped part of a range. No DMA to the range starts afterwards.
    pub(crate) fn unmap_dma(&mut self, address: BusAddr, len: u64) {
        let context = &mut self.context;
        context.tracer().trace(TraceCategory::Map, format_args!("{len} bytes at {address} are unmapped"));
        // A range with holes is a hypervisor's bulk invalidation, not a driver error.
        if context.is_strict()
            && len > 0
            && context.dma().check(address, len as usize, Access::empty()).is_ok()
            && let Some(inspector) = self.model.inspector()
            && let Some(user) = inspector.find_memory_user(context, &(address..=address + (len - 1) as usize))
        {
            context.fail(
                Rule::UnmappedInUse,
                format_args!("{len} bytes at {address} were unmapped, but {user}"),
            );
        }
        context.dma_engine_mut().unmap(address, len);
    }

    /// Handles the remote transfers that have completed.
    pub(crate) fn complete_dma(&mut self, now: Time) {
        self.context.retire_posted_writes();
        self.model.resume_dma(&self.context, now);
    }

    /// Selects the interrupt type `kind`, and connects `triggers` to its first vectors.
    pub(crate) fn connect_interrupts(
        &mut self,
        kind: InterruptKind,
        triggers: Vec<Option<InterruptTrigger>>,
    ) -> Result<()> {
        let (requested, available) = (triggers.len(), self.model.vector_count(kind));
        if requested > available {
            return Err(Error::TooManyVectors { id: self.context.id(), kind, requested, available });
        }
        self.context.connect_interrupts(kind, triggers);
        Ok(())
    }

    /// Restores the power-on state, unless the function was removed. DMA mappings and interrupt triggers are kept.
    pub(crate) fn reset(&mut self, now: Time, cause: ResetCause) {
        self.context.link().release_address();
        if !self.is_removed() {
            self.context.reset(|context| {
                self.model.reset(context, now, cause);
                self.model.config_space()
            });
        }
    }

    /// Returns the number of the command that `fault` selects, if it selects one.
    pub(crate) fn resolve_command(&self, fault: Fault) -> std::result::Result<Option<u32>, InvalidFault> {
        let resolve = |command| match command {
            CommandId::Number(number) => Ok(number),
            CommandId::Name(name) => self
                .model
                .find_command(&name)
                .ok_or_else(|| InvalidFault::UnknownCommand { name: name.to_string() }),
        };
        fault.command().map(resolve).transpose()
    }

    /// Applies the device fault `fault`. Returns `false` if the function was removed earlier or lacks the command.
    pub(crate) fn apply_fault(&mut self, now: Time, fault: Fault) -> bool {
        let Ok(command_number) = self.resolve_command(fault) else { return false };
        self.context.tracer().trace(TraceCategory::Fault, fault);
        if self.is_removed() {
            return false;
        }
        match fault {
            Fault::Reboot => self.reset(now, ResetCause::InternalError),
            Fault::Remove => {
                for (_, memory) in (0..BAR_COUNT).flat_map(|index| self.model.bar_layout(index).mapped) {
                    memory.span().fill(0xff);
                }
            }
            _ => {}
        }
        self.context.apply_fault(fault, command_number);
        true
    }

    /// Passes `frames` to the model, or counts them as dropped if the function cannot receive.
    #[inline]
    pub(crate) fn receive(&mut self, now: Time, frames: &[Frame<'_>]) {
        let context = &self.context;
        context.tracer().capture(frames, TraceEvent::Arrived);
        if context.has_failed() {
            context.stats().add(Counter::NotUp, frames.len());
        } else if context.dma_engine().is_backlogged() {
            context.stats().add(Counter::DmaBacklog, frames.len());
        } else {
            frames.chunks(MAX_BURST).for_each(|burst| self.model.receive(context, now, burst));
        }
    }

    /// Returns a snapshot of this function, whose factory address is `mac`.
    pub(crate) fn status(&self, mac: MacAddr) -> FunctionStatus {
        let mut counters = BTreeMap::new();
        self.context.stats().add_to(&mut counters);
        FunctionStatus {
            id: self.context.id(),
            mac,
            link_up: self.context.link().is_up(),
            failure: self.context.current_violation(),
            counters,
            drops: self.context.stats().list_drops(),
            classes: self.model.inspector().map(|inspector| inspector.class_stats()).unwrap_or_default(),
        }
    }
}
