//! The NICs that a benchmark uses, and its peer process.

use std::process::{Child, Stdio};
use std::sync::Arc;

use lanai_driver::{Config, DeviceName, MacAddr, Nic};
use lanai_firmware::process::{ChildProcess, SpawnError};
use lanai_hal::Device;
use lanai_userlib::Adapter;

use super::benchmark::Benchmark;
use super::options::Options;
use super::subprocess;
use crate::error::{CommandError, Result};

/// Starts `lanai sim` as a child process, with `nic_count` NICs of the model in `options` on one switch.
pub(crate) fn spawn_firmware(options: &Options, nic_count: usize) -> Result<ChildProcess> {
    let mut cluster = format!("nodes = {nic_count}\nmodel = '{}'\n", options.model.unwrap_or_default());
    if let Some(path) = &options.firmware {
        cluster += &format!("firmware = {}", toml::Value::from(path.display().to_string()));
    }
    ChildProcess::spawn(&cluster, |command| _ = command.args(["sim", "--child"])).map_err(|error| match error
    {
        SpawnError::InvalidCluster(error) => CommandError::invalid_input(error.cause),
        _ => CommandError::failed(error),
    })
}

/// The NICs of `--devices`, or those of a child firmware process. Dropping it kills the child processes.
pub(crate) struct Testbed {
    devices: Vec<DeviceName>,
    peer: Option<Child>,
    _firmware: Option<ChildProcess>,
}

impl Testbed {
    /// Creates a testbed with `nic_count` NICs. The testbed of a peer process has one NIC, with index 0.
    pub(crate) fn new(options: &Options, nic_count: usize) -> Result<Testbed> {
        if options.devices.is_empty() {
            let firmware = spawn_firmware(options, nic_count)?;
            let devices = (0..nic_count).map(|nic| DeviceName::Socket(firmware.socket_path(nic))).collect();
            return Ok(Testbed { devices, peer: None, _firmware: Some(firmware) });
        }
        if options.peer_of.is_none() && options.devices.len() != nic_count {
            return Err(CommandError::invalid_input(format!(
                "this benchmark needs {nic_count} devices, but --devices lists {}",
                options.devices.len()
            )));
        }
        Ok(Testbed { devices: options.devices.clone(), peer: None, _firmware: None })
    }

    pub(crate) fn device_names(&self) -> &[DeviceName] {
        &self.devices
    }

    pub(crate) fn open_device(&self, nic: usize) -> Result<Arc<dyn Device>> {
        Ok(self.devices[nic].open()?)
    }

    /// Opens an adapter on NIC `nic`, with the transport backend that `options` select.
    pub(crate) fn open_adapter(&self, nic: usize, options: &Options) -> Result<Adapter> {
        let device = self.open_device(nic)?;
        if !options.on_host && !options.no_extension {
            return Ok(Adapter::new(device)?);
        }
        let config = Config { extension: !options.no_extension, ..Config::default() };
        Ok(Adapter::on_host(Nic::open(device, &config)?)?)
    }

    /// Starts `benchmark` in a peer process, on NIC 1 and with `--peer-of` set to `mac`.
    pub(crate) fn start_peer(&mut self, benchmark: Benchmark, options: &Options, mac: MacAddr) -> Result<()> {
        let mut command = subprocess::build_command(benchmark, options)?;
        command.args(["--peer-of", &mac.to_string(), "--devices", &self.devices[1].to_string()]);
        self.peer = Some(command.stdout(Stdio::null()).spawn()?);
        Ok(())
    }
}

impl Drop for Testbed {
    fn drop(&mut self) {
        if let Some(peer) = &mut self.peer {
            // Both calls fail only if the process has already been reaped.
            _ = peer.kill();
            _ = peer.wait();
        }
    }
}
