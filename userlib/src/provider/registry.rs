//! The adapters that a C binding has open, so that a process has one address on each NIC.

use std::sync::{Arc, Mutex, Weak};

use lanai_driver::DeviceName;
use lanai_hal::lock_mutex;
use lanai_hal::socket_directory::{default_socket_directory, nic_socket_name};
use lanai_protocol::MacAddr;

use crate::adapter::handle::Adapter;
use crate::error::Result;
use crate::options::AdapterOptions;

/// Shares one adapter among all opens of a device, whichever of the device's names they use.
#[derive(Default)]
pub struct AdapterRegistry(Mutex<Vec<Entry>>);

struct Entry {
    device: DeviceName,
    /// A forked child inherits the entries, but cannot use their adapters.
    process_id: u32,
    adapter: Weak<Adapter>,
}

impl Entry {
    fn upgrade_if_usable(&self) -> Option<Arc<Adapter>> {
        if self.process_id != std::process::id() {
            return None;
        }
        let adapter = self.adapter.upgrade()?;
        adapter.check_device().is_ok().then_some(adapter)
    }
}

impl AdapterRegistry {
    /// Creates an empty registry.
    pub const fn new() -> AdapterRegistry {
        AdapterRegistry(Mutex::new(Vec::new()))
    }

    /// Returns the working adapter that this process has on the device `name`, or opens one with `options`.
    ///
    /// # Errors
    /// As for [`Adapter::open_with`].
    pub fn open_adapter(&self, name: &str, options: &AdapterOptions) -> Result<Arc<Adapter>> {
        let device = canonicalize_name(name.parse()?)?;
        let mut entries = lock_mutex(&self.0);
        entries.retain(|entry| entry.adapter.strong_count() != 0);
        let mut device_entries = entries.iter().filter(|entry| entry.device == device);
        if let Some(adapter) = device_entries.find_map(Entry::upgrade_if_usable) {
            return Ok(adapter);
        }
        let adapter = Arc::new(Adapter::open_with(name, options)?);
        entries.push(Entry { device, process_id: std::process::id(), adapter: Arc::downgrade(&adapter) });
        Ok(adapter)
    }

    /// Returns this process's working adapter with the address `mac`.
    pub fn find_adapter(&self, mac: MacAddr) -> Option<Arc<Adapter>> {
        lock_mutex(&self.0).iter().filter_map(Entry::upgrade_if_usable).find(|adapter| adapter.mac() == mac)
    }
}

/// Converts any name of an emulated NIC to the absolute path of its socket.
fn canonicalize_name(name: DeviceName) -> Result<DeviceName> {
    let socket_path = match name {
        DeviceName::Nic(nic) => default_socket_directory()?.join(nic_socket_name(nic)),
        DeviceName::Socket(path) => path,
        other => return Ok(other),
    };
    // If the socket does not exist, opening it gives the more specific error.
    Ok(DeviceName::Socket(socket_path.canonicalize().unwrap_or(socket_path)))
}
