//! The name service's table of host names.

use std::path::{Path, PathBuf};

use lanai_driver::DeviceName;
use lanai_hal::socket_directory::list_nics;
use lanai_userlib::MacAddr;

use crate::abi::ReturnCode;
use crate::call::{Result, log_failure};

/// Addresses and their names, in lookup order.
#[derive(Default)]
pub(crate) struct HostTable(Vec<(MacAddr, String)>);

impl HostTable {
    /// Builds the table for the NIC `device_name`, which has the address `mac`. It holds the entries of `file`, or
    /// else of `LANAI_HOSTS`; then the NICs of the same firmware process; then this machine.
    pub(crate) fn load(device_name: &str, mac: MacAddr, file: Option<PathBuf>) -> Result<HostTable> {
        let mut table = HostTable::default();
        if let Some(path) = file.or_else(|| std::env::var_os("LANAI_HOSTS").map(PathBuf::from)) {
            table.read_file(&path)?;
        }
        if let Ok(Some(emulated)) = device_name.parse::<DeviceName>().and_then(|name| name.resolve_emulated())
        {
            table.add_emulated_nics(&emulated.directory, emulated.nic, mac);
        }
        table.add_local_names(mac);
        Ok(table)
    }

    /// Reads a file in the format of `/etc/ethers`: on each line an address, then its names.
    fn read_file(&mut self, path: &Path) -> Result {
        let bytes = std::fs::read(path).map_err(|error| {
            log_failure(ReturnCode::NameService, format_args!("cannot read {}: {error}", path.display()))
        })?;
        let text = String::from_utf8_lossy(&bytes);
        for (line_number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let entry = line.split_once('#').map_or(line, |(entry, _)| entry);
            let mut words = entry.split([' ', '\t', ',']).filter(|word| !word.is_empty()).peekable();
            let Some(first_word) = words.next() else { continue };
            let (Ok(address), Some(_)) = (first_word.parse(), words.peek()) else {
                let reason =
                    format_args!("{}:{line_number}: expected a MAC address and a name", path.display());
                return Err(log_failure(ReturnCode::NameService, reason));
            };
            self.0.extend(words.map(|name| (address, name.into())));
        }
        Ok(())
    }

    /// Adds `nicN` for the first PCI function of each NIC in `directory`. The NIC `local_nic` has the address `mac`.
    fn add_emulated_nics(&mut self, directory: &Path, local_nic: usize, mac: MacAddr) {
        let Some(first_node) = mac.emulated_location().and_then(|(node, _)| node.checked_sub(local_nic))
        else {
            return;
        };
        for nic in list_nics(directory) {
            self.0.push((MacAddr::emulated(first_node + nic, 0), format!("nic{nic}")));
        }
    }

    /// Maps this machine's names, unless they are listed, to the NIC with the address `mac`. On an emulated NIC they
    /// map to the first PCI function, which belongs to the process that opened the NIC first, usually the server.
    fn add_local_names(&mut self, mac: MacAddr) {
        let address = mac.emulated_location().map_or(mac, |(node, _)| MacAddr::emulated(node, 0));
        let host_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let short_name = host_name.split('.').next().unwrap_or_default();
        for name in [&host_name, short_name, "localhost"] {
            if !name.is_empty() && self.find_addresses(name).next().is_none() {
                self.0.push((address, name.into()));
            }
        }
    }

    /// Returns the addresses of `name`, ignoring letter case.
    pub(crate) fn find_addresses(&self, name: &str) -> impl Iterator<Item = MacAddr> {
        self.0
            .iter()
            .filter(|(_, listed_name)| listed_name.eq_ignore_ascii_case(name))
            .map(|(address, _)| *address)
    }

    pub(crate) fn find_name(&self, address: MacAddr) -> Option<&str> {
        self.0.iter().find(|(listed_address, _)| *listed_address == address).map(|(_, name)| name.as_str())
    }

    /// Returns all addresses, possibly with duplicates.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = MacAddr> {
        self.0.iter().map(|(address, _)| *address)
    }
}
