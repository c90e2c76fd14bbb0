//! Selecting the NICs that `fi_getinfo` lists, and opening their adapters.

use std::env;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use lanai_driver::DeviceName;
use lanai_hal::lock_mutex;
use lanai_hal::socket_directory::{default_socket_directory, list_nics, nic_socket_name};
use lanai_userlib::provider::AdapterRegistry;
use lanai_userlib::{Adapter, AdapterOptions, MacAddr};
use rustc_hash::FxHashMap;

use crate::error::{Result, log_failure, reject_hints};
use crate::parameters::{read_device_names, read_peer_timeout};
use crate::signals::BlockedSignals;

/// The environment variables in which launchers pass a process's rank on the local machine.
const LOCAL_RANK_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"];

/// The domains of a process share one adapter for each NIC, since a physical NIC can be opened only once.
static ADAPTERS: AdapterRegistry = AdapterRegistry::new();
/// The adapter that `fi_getinfo` last opened for a source address. It stays open until `fi_domain`, since
/// reopening an emulated NIC may yield a different PCI function, with a different address.
static RESERVED_ADAPTER: Mutex<Option<Arc<Adapter>>> = Mutex::new(None);

/// Opens `device` for a domain.
pub(crate) fn open_adapter(device: &str) -> Result<Arc<Adapter>> {
    let adapter = open_shared_adapter(device)?;
    lock_mutex(&RESERVED_ADAPTER).take_if(|reserved| Arc::ptr_eq(reserved, &adapter));
    Ok(adapter)
}

fn open_shared_adapter(device: &str) -> Result<Arc<Adapter>> {
    let options = AdapterOptions::default().with_peer_timeout(read_peer_timeout()?);
    // The adapter's threads inherit this mask, so they do not take the signals that interrupt blocking reads.
    let _blocked = BlockedSignals::new();
    Ok(ADAPTERS.open_adapter(device, &options)?)
}

/// Closes the adapter that was opened for a source address and never used.
pub(crate) fn release_reserved_adapter() {
    lock_mutex(&RESERVED_ADAPTER).take();
}

/// Returns the devices that match the hints' `domain_name` and `source_mac`.
///
/// With neither, local rank N of a job gets only device N modulo the device count. Given several, an MPI library
/// would choose by its own rules.
pub(crate) fn select_devices(
    domain_name: Option<String>,
    source_mac: Option<MacAddr>,
) -> Result<Vec<String>> {
    let mut devices = match &domain_name {
        Some(name) => check_present(name).map(|()| vec![name.clone()]).map_err(reject_hints)?,
        None => list_devices()?,
    };
    if let Some(mac) = source_mac {
        let open_device = ADAPTERS.find_adapter(mac).filter(|_| domain_name.is_none());
        let device = open_device.map(|adapter| adapter.device().name().to_string());
        let device = device.or_else(|| probe_devices(devices, mac)).ok_or_else(|| {
            reject_hints(format_args!("no NIC has the source address {mac} for this process"))
        })?;
        return Ok(vec![device]);
    }
    if let Some(rank) = read_local_rank() {
        devices = vec![devices.swap_remove(rank % devices.len())];
    }
    let is_present = |device: &String| {
        check_present(device).inspect_err(|error| log::warn!("FI_LANAI_DEVICE: {error}")).is_ok()
    };
    devices.retain(is_present);
    if devices.is_empty() {
        Err(reject_hints("none of the devices in FI_LANAI_DEVICE exists"))
    } else {
        Ok(devices)
    }
}

fn read_local_rank() -> Option<usize> {
    LOCAL_RANK_VARIABLES.iter().find_map(|name| env::var(name).ok()?.parse().ok())
}

/// Returns the devices in `FI_LANAI_DEVICE`, or else the emulated NICs. The list is never empty.
fn list_devices() -> Result<Vec<String>> {
    let mut devices = read_device_names();
    if devices.is_empty() {
        let directory = default_socket_directory().map_err(|error| log_failure(libc::ENODATA, error))?;
        devices.extend(list_nics(&directory).into_iter().map(|nic| format!("nic{nic}")));
    }
    if devices.is_empty() {
        return Err(log_failure(
            libc::ENODATA,
            "no NIC found: use `lanai exec`, start `lanai sim`, or set FI_LANAI_DEVICE",
        ));
    }
    Ok(devices)
}

/// Opens `devices` until one has the address `mac`, and reserves that one.
fn probe_devices(devices: Vec<String>, mac: MacAddr) -> Option<String> {
    let node_of = |mac: MacAddr| mac.emulated_location().map(|(node, _)| node);
    // The NICs of a firmware process have consecutive node numbers, so one probe locates all of them.
    let mut first_nodes = FxHashMap::<PathBuf, usize>::default();
    devices.into_iter().find(|device| {
        let emulated = device.parse::<DeviceName>().and_then(|name| name.resolve_emulated()).ok().flatten();
        let known_node =
            emulated.as_ref().and_then(|emulated| Some(first_nodes.get(&emulated.directory)? + emulated.nic));
        if known_node.is_some() && known_node != node_of(mac) {
            return false;
        }
        let Ok(adapter) = open_shared_adapter(device) else { return false };
        if let Some((emulated, node)) = emulated.zip(node_of(adapter.mac())) {
            first_nodes.insert(emulated.directory, node.saturating_sub(emulated.nic));
        }
        let is_match = adapter.mac() == mac;
        if is_match {
            *lock_mutex(&RESERVED_ADAPTER) = Some(adapter);
        }
        is_match
    })
}

/// Fails if `device` does not exist. A physical NIC is not checked until it is opened.
fn check_present(device: &str) -> std::result::Result<(), lanai_driver::Error> {
    let socket = match device.parse()? {
        DeviceName::Pci(_) => return Ok(()),
        DeviceName::Socket(path) => Some(path),
        DeviceName::Nic(nic) => Some(default_socket_directory()?.join(nic_socket_name(nic))),
        DeviceName::Function(..) => None,
    };
    if !socket.is_some_and(|socket| socket.exists()) {
        return Err(lanai_driver::Error::invalid_argument("the device name", device, "an existing NIC"));
    }
    Ok(())
}
