//! `lanai exec --vfio`: prepares a command to run with the preload library.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::symlink;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use lanai_driver::DeviceName;
use lanai_driver::pci::{ConfigSpace, Host, PciAddress};
use lanai_firmware::FunctionId;
use lanai_firmware::control::Request;
use lanai_hal::socket_directory::{VFIO_ROOT_VARIABLE, nic_socket_name};
use lanai_protocol::pci::CONFIG_SIZE;
use object::Endianness;
use object::elf::{FileHeader64, PT_INTERP};
use object::read::elf::{FileHeader, ProgramHeader};
use rustix::fs::Access;

use super::sysfs_tree::{PciFunction, SysfsTree};
use crate::commands::properties::{BAR_COUNT, query_bar_sizes};
use crate::control::connect_control;
use crate::error::{CommandError, Result};

const LIBRARY_NAME: &str = "liblanai_preload.so";
/// The first PCI domain of the emulated functions. Firmware numbers a host's own domains from 0.
const FIRST_DOMAIN: usize = 0xf000;
/// The number of bytes at the start of a program that are searched for its ELF program headers.
const MAX_HEADERS_LEN: u64 = 64 << 10;

/// Returns the preload library, in Cargo's layout or in that of `userlib/install`.
pub(super) fn find_library() -> Result<PathBuf> {
    let program = env::current_exe()?;
    let candidates =
        [program.with_file_name(LIBRARY_NAME), program.with_file_name("../lib/lanai").join(LIBRARY_NAME)];
    candidates.iter().find(|path| path.exists()).cloned().ok_or_else(|| {
        CommandError::failed(format_args!(
            "cannot find the preload library at {} or {}; build it with `cargo build --release`, or install it with \
             `userlib/install PREFIX`",
            candidates[0].display(),
            candidates[1].display()
        ))
    })
}

/// Fails if `program` is statically linked. The dynamic loader would not run, so the library would not be loaded.
pub(super) fn check_dynamically_linked(program: &OsStr) -> Result<()> {
    let search_path = env::var_os("PATH").unwrap_or_default();
    let is_executable = |path: &PathBuf| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
    let path = match program.as_encoded_bytes().contains(&b'/') {
        true => Some(program.into()),
        false => env::split_paths(&search_path).map(|directory| directory.join(program)).find(is_executable),
    };
    match path.filter(|path| is_executable(path) && has_interpreter(path) == Some(false)) {
        Some(path) => Err(CommandError::invalid_input(format_args!(
            "{} is statically linked, so it cannot load the preload library; link it with the shared C library",
            path.display()
        ))),
        None => Ok(()),
    }
}

/// Returns `None` if `path` is not a readable 64-bit ELF file.
fn has_interpreter(path: &Path) -> Option<bool> {
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(MAX_HEADERS_LEN).read_to_end(&mut bytes).ok()?;
    let header = FileHeader64::<Endianness>::parse(&bytes[..]).ok()?;
    let endian = header.endian().ok()?;
    Some(
        header
            .program_headers(endian, &bytes[..])
            .ok()?
            .iter()
            .any(|segment| segment.p_type(endian) == PT_INTERP),
    )
}

/// Writes the tree for `devices` in `directory`, and sets the environment of `command` to use it through `library`.
pub(super) fn prepare_command(
    command: &mut Command,
    library: &Path,
    devices: &[DeviceName],
    directory: &Path,
) -> Result<()> {
    let root = path::absolute(directory.join("vfio"))?;
    let mut tree = SysfsTree::create(&root)?;
    let mut addresses = Vec::new();
    for (index, device) in devices.iter().enumerate() {
        let address: PciAddress = format!("{:x}:{:x}:00.0", FIRST_DOMAIN + index / 256, index % 256)
            .parse()
            .map_err(CommandError::failed)?;
        // A child process that bypasses the library would open the real function.
        if Host::default().function(address).is_ok() {
            return Err(CommandError::failed(format_args!(
                "cannot present {device} as {address}: the host has that function"
            )));
        }
        tree.add_function(index, address, &query_function(device)?)?;
        addresses.push(address.to_string());
    }
    // `LD_PRELOAD` cannot hold a path with a space or a colon, which a temporary directory is unlikely to have.
    let link = root.join(LIBRARY_NAME);
    symlink(fs::canonicalize(library)?, &link)?;
    if link.to_string_lossy().contains([' ', ':']) {
        let message = format_args!(
            "LD_PRELOAD cannot hold {}; set TMPDIR to a path without spaces and colons",
            link.display()
        );
        return Err(CommandError::failed(message));
    }
    let mut preloaded = env::var_os("LD_PRELOAD").unwrap_or_default();
    preloaded.extend([OsStr::new(if preloaded.is_empty() { "" } else { ":" }), link.as_os_str()]);
    command
        .env("LD_PRELOAD", preloaded)
        .env(VFIO_ROOT_VARIABLE, root)
        .env("LANAI_PCI_DEVICES", addresses.join(" "));
    Ok(())
}

fn query_function(device: &DeviceName) -> Result<PciFunction> {
    let socket = match (device, device.resolve_emulated()?) {
        (DeviceName::Socket(path), _) => path::absolute(path)?,
        (DeviceName::Nic(nic), Some(location)) => {
            path::absolute(location.directory.join(nic_socket_name(*nic)))?
        }
        _ => {
            let message = format_args!(
                "--device is {device}; with --vfio, expected a NIC such as nic0, or a socket path"
            );
            return Err(CommandError::invalid_input(message));
        }
    };
    // The control socket occupies no function, and so triggers none of the planned faults.
    let Ok((mut control, target)) = connect_control(device) else {
        let device = device.open()?;
        return Ok(PciFunction {
            socket,
            config: ConfigSpace::read(&*device)?,
            bar_sizes: query_bar_sizes(&*device)?,
        });
    };
    let function = FunctionId { nic: target.nic, function: 0 };
    let config =
        control.send_request(&Request::PeekPowerOn { function, bar: None, offset: 0, len: CONFIG_SIZE })?;
    let bar_sizes = (0..BAR_COUNT).map(|bar| control.send_request(&Request::BarSize { function, bar }));
    Ok(PciFunction {
        socket,
        config: ConfigSpace::new(config),
        bar_sizes: bar_sizes.collect::<lanai_driver::Result<_>>()?,
    })
}
