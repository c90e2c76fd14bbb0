//! `lanai list`: lists the physical and emulated NICs.

use std::io::{self, Write};
use std::path::Path;

use lanai_driver::pci::{Function, Host};
use lanai_driver::{DeviceName, Model};
use lanai_firmware::Fault;
use lanai_firmware::control::Control;
use lanai_firmware::fault::ActiveFault;
use lanai_hal::socket_directory::{default_socket_directory, list_nics, nic_socket_name};
use serde::Serialize;

use super::emulated_function::format_fault;
use super::sockets::is_stale;
use crate::error::{CommandError, Result};
use crate::report::Reporter;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  lanai list --all")]
pub(crate) struct Args {
    /// List all PCI functions, not only network controllers
    #[arg(long)]
    all: bool,
}

#[derive(Default, Serialize)]
struct Entry {
    device: String,
    id: Option<String>,
    /// `None` if lanai has no driver for the device.
    model: Option<String>,
    driver: Option<String>,
    group: Option<u32>,
    interfaces: Vec<String>,
    state: &'static str,
    /// Active injected faults.
    faults: Vec<String>,
}

impl Entry {
    fn from_function(function: &Function) -> io::Result<Entry> {
        let id = function.id()?;
        let state = match Model::from_id(id) {
            None => "unsupported",
            Some(_) if !function.is_bound() => "not bound",
            Some(_) if function.find_setup_errors().is_empty() => "ready",
            Some(_) => "blocked: see lanai doctor",
        };
        Ok(Entry {
            device: function.address().to_string(),
            id: Some(id.to_string()),
            model: Model::from_id(id).map(|model| model.to_string()),
            driver: function.driver(),
            group: function.iommu_group().ok(),
            interfaces: function.interfaces(),
            state,
            faults: Vec::new(),
        })
    }

    /// Describes an emulated NIC. `faults` covers the entire firmware process, and is `None` if it does not respond.
    fn from_socket(nic: usize, socket: &Path, faults: Option<&[ActiveFault]>) -> Entry {
        let nic_faults = || faults.into_iter().flatten().filter(|active| active.target.nic == nic);
        let state = match faults {
            _ if is_stale(socket) => "stale: see lanai doctor",
            None => "not responding",
            Some(_) if nic_faults().any(|active| active.fault == Fault::LinkDown) => "link down",
            Some(_) => "ready",
        };
        Entry {
            device: DeviceName::Nic(nic).to_string(),
            model: Some("emulated".into()),
            state,
            faults: nic_faults().map(format_fault).collect(),
            ..Entry::default()
        }
    }

    fn into_cells(self) -> [String; 8] {
        let interfaces = Some(self.interfaces.join(",")).filter(|names| !names.is_empty());
        let faults = Some(self.faults.join(", ")).filter(|faults| !faults.is_empty());
        let group = self.group.map(|group| group.to_string());
        [
            Some(self.device),
            self.id,
            self.model,
            self.driver,
            group,
            interfaces,
            Some(self.state.into()),
            faults,
        ]
        .map(|cell| cell.unwrap_or_else(|| "-".into()))
    }
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    let mut entries = Vec::new();
    for function in Host::default().functions() {
        if args.all || function.is_network() {
            entries.push(Entry::from_function(&function)?);
        }
    }
    let socket_directory = default_socket_directory().map_err(CommandError::failed)?;
    // A server without a control socket is not a lanai firmware process, and has no injected faults.
    let faults = Control::connect(&socket_directory)
        .map_or(Some(Vec::new()), |mut control| control.list_faults().ok());
    for nic in list_nics(&socket_directory) {
        let socket = socket_directory.join(nic_socket_name(nic));
        entries.push(Entry::from_socket(nic, &socket, faults.as_deref()));
    }

    if reporter.json {
        return Ok(entries.iter().try_for_each(|entry| reporter.print_json(entry))?);
    }
    if entries.is_empty() {
        eprintln!("No NICs found. `lanai sim` starts emulated NICs.");
        return Ok(());
    }
    let heading =
        ["DEVICE", "ID", "MODEL", "DRIVER", "GROUP", "INTERFACES", "STATE", "FAULTS"].map(String::from);
    let rows: Vec<_> = [heading].into_iter().chain(entries.into_iter().map(Entry::into_cells)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: [usize; 8] = std::array::from_fn(width);
    for row in &rows {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(io::stdout(), "{}", cells.join("  ").trim_end())?;
    }
    Ok(())
}
