//! A private firmware process that needs no `lanai` binary.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use lanai_driver::Result;
use lanai_driver::vfio_user::Client;
use lanai_firmware::control::Control;
use lanai_firmware::process::{ChildProcess, SpawnError};
use lanai_hal::Device;
use lanai_hal::socket_directory::nic_socket_name;

use crate::child;

/// A firmware process with a temporary socket directory. It exits when this value is dropped or this process is killed.
///
/// The firmware process is a second instance of the current executable, which runs the vfio-user server instead of
/// `main`.
pub struct FirmwareProcess(ChildProcess);

impl FirmwareProcess {
    /// Starts a firmware process with `node_count` NICs on one switch.
    ///
    /// # Errors
    ///
    /// Fails if `node_count` is out of range or the process does not start.
    pub fn start(node_count: usize) -> std::result::Result<FirmwareProcess, SpawnError> {
        FirmwareProcess::start_from_toml(&format!("nodes = {node_count}"))
    }

    /// Starts a firmware process for `cluster_toml`, the text of a cluster file.
    ///
    /// # Errors
    ///
    /// Fails if `cluster_toml` is invalid or the process does not start.
    pub fn start_from_toml(cluster_toml: &str) -> std::result::Result<FirmwareProcess, SpawnError> {
        ChildProcess::spawn(cluster_toml, child::configure_command).map(FirmwareProcess)
    }

    /// Opens the lowest free PCI function of NIC `nic`.
    ///
    /// # Errors
    ///
    /// Fails if the NIC does not exist, all of its functions are in use, or the process has exited.
    pub fn open_device(&self, nic: usize) -> Result<Arc<dyn Device>> {
        open_device(self.socket_directory(), nic)
    }

    /// Connects to the control socket.
    ///
    /// # Errors
    ///
    /// Fails if the process has exited.
    pub fn connect_control(&self) -> Result<Control> {
        Control::connect(self.socket_directory())
    }

    /// Returns the directory of the sockets, which other programs take as `LANAI_DIR`.
    pub fn socket_directory(&self) -> &Path {
        self.0.socket_directory()
    }

    /// Returns the path of the vfio-user socket of NIC `nic`.
    pub fn socket_path(&self, nic: usize) -> PathBuf {
        self.0.socket_path(nic)
    }

    /// Returns the process ID.
    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// Sends SIGKILL and waits for the process to exit. The socket files remain until `self` is dropped.
    pub fn kill(&mut self) {
        self.0.kill();
    }
}

pub(crate) fn open_device(socket_directory: &Path, nic: usize) -> Result<Arc<dyn Device>> {
    Ok(Arc::new(Client::connect(&socket_directory.join(nic_socket_name(nic)), format!("nic{nic}"))?))
}
