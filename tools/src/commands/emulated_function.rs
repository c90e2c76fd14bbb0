//! Inspects one emulated PCI function through the control socket, which neither occupies a function nor affects its
//! driver.

use lanai_driver::DeviceName;
use lanai_driver::pci::ConfigSpace;
use lanai_firmware::FunctionId;
use lanai_firmware::control::{Control, Request};
use lanai_firmware::device::RegisterInfo;
use lanai_firmware::fault::ActiveFault;
use lanai_firmware::stats::{FunctionStatus, QueueStatus};
use lanai_hal::PciId;
use lanai_protocol::pci::CONFIG_SIZE;

use super::properties::{BAR_COUNT, Property, describe_config_space, read_present_id};
use crate::control::connect_control;
use crate::error::{CommandError, Result};

pub(crate) struct EmulatedFunction {
    control: Control,
    id: FunctionId,
    /// `None` if no driver uses the function. Reads then show the power-on state.
    status: Option<FunctionStatus>,
    /// Other functions of the same NIC that are in use.
    siblings: Vec<FunctionId>,
}

impl EmulatedFunction {
    /// Resolves `name` to a function. The name of a NIC selects its first function in use.
    ///
    /// Returns `None` if the server has no control socket.
    pub(crate) fn find(name: &DeviceName) -> Result<Option<EmulatedFunction>> {
        let (mut control, target) = match connect_control(name) {
            Ok(connection) => connection,
            Err(error) if matches!(name, DeviceName::Function(..)) => return Err(error),
            Err(_) => return Ok(None),
        };
        let mut in_use = control.status()?.functions;
        in_use.retain(|function| function.id.nic == target.nic);
        let index = in_use.iter().position(|function| target.matches(function.id));
        let status = index.map(|index| in_use.remove(index));
        if status.is_none() && target.function.is_some() {
            return Err(CommandError::invalid_input(format!("no driver is using {name}")));
        }
        let id = status.as_ref().map_or(FunctionId { nic: target.nic, function: 0 }, |status| status.id);
        let siblings = in_use.iter().map(|function| function.id).collect();
        Ok(Some(EmulatedFunction { control, id, status, siblings }))
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.status.is_some()
    }

    /// Reads `len` bytes at `offset` in `bar`, or in configuration space if `bar` is `None`.
    pub(crate) fn read(
        &mut self,
        bar: Option<u8>,
        offset: usize,
        len: usize,
    ) -> lanai_driver::Result<Vec<u8>> {
        let function = self.id;
        self.control.send_request(&if self.is_in_use() {
            Request::Peek { function, bar, offset, len }
        } else {
            Request::PeekPowerOn { function, bar, offset, len }
        })
    }

    pub(crate) fn write(&mut self, bar: Option<u8>, offset: usize, data: &[u8]) -> lanai_driver::Result<()> {
        self.control.send_request(&Request::Poke { function: self.id, bar, offset, data: data.into() })
    }

    pub(crate) fn list_registers(&mut self) -> lanai_driver::Result<Vec<RegisterInfo>> {
        self.control.send_request(&Request::Registers { function: self.id })
    }

    /// Returns the name and the value of each register of the model's processor, if one is running.
    pub(crate) fn read_processor_registers(&mut self) -> lanai_driver::Result<Vec<(String, u32)>> {
        if !self.is_in_use() {
            return Ok(Vec::new());
        }
        self.control.send_request(&Request::ProcessorRegisters { function: self.id })
    }

    /// Returns the function's queues, each with at most `max_entries` decoded entries.
    pub(crate) fn list_queues(&mut self, max_entries: usize) -> lanai_driver::Result<Vec<QueueStatus>> {
        let request = Request::Queues { target: Some(self.id.into()), entries: max_entries };
        let functions: Vec<(FunctionId, Vec<QueueStatus>)> = self.control.send_request(&request)?;
        Ok(functions.into_iter().flat_map(|(_, queues)| queues).collect())
    }

    /// Returns the PCI IDs, and properties for the function's state, faults and configuration space.
    pub(crate) fn describe(&mut self) -> Result<(PciId, Vec<Property>)> {
        let config = ConfigSpace::new(self.read(None, 0, CONFIG_SIZE)?);
        let pci_id = read_present_id(&config)?;
        let bar_sizes =
            (0..BAR_COUNT).map(|bar| self.control.send_request(&Request::BarSize { function: self.id, bar }));
        let bar_sizes = bar_sizes.collect::<lanai_driver::Result<Vec<u64>>>()?;
        let mut properties = self.describe_state()?;
        properties.extend(describe_config_space(pci_id, &config, &|index| bar_sizes[index]));
        Ok((pci_id, properties))
    }

    fn describe_state(&mut self) -> Result<Vec<Property>> {
        let function = match &self.status {
            Some(FunctionStatus { id, mac, link_up, .. }) => {
                format!("{id}, {mac}, link {}, in use by a driver", if *link_up { "up" } else { "down" })
            }
            None => format!("{}, not in use; shown in its power-on state", self.id),
        };
        let siblings: Vec<_> = self.siblings.iter().map(ToString::to_string).collect();
        let failure = self.status.iter().flat_map(|status| &status.failure);
        let failure: Vec<_> =
            failure.map(|violation| format!("{}: {}", violation.rule, violation.detail)).collect();
        let faults = self.control.list_faults()?;
        let faults =
            faults.iter().filter(|active| active.target.matches(self.id)).map(format_fault).collect();
        let rows = [
            ("function", vec![function]),
            ("also in use", siblings),
            ("stopped", failure),
            ("faults", faults),
        ];
        let rows = rows.into_iter().filter(|(_, values)| !values.is_empty());
        Ok(rows.map(|(name, values)| (name.into(), values.join(", "))).collect())
    }
}

/// Formats a fault in the syntax of `lanai fault`, followed by its function if it applies to only one.
pub(crate) fn format_fault(&ActiveFault { target, fault }: &ActiveFault) -> String {
    if target.function.is_some() { format!("{fault} ({target})") } else { fault.to_string() }
}
