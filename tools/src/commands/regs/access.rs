//! Reads and writes the BARs and the configuration space of a physical or emulated function.

use std::collections::btree_map::{BTreeMap, Entry};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use lanai_driver::pci::{ConfigSpace, Function, Host};
use lanai_driver::{DeviceName, Error};
use lanai_firmware::device::RegisterInfo;
use lanai_hal::{Access, Bar, Device, MappedRegion, PciId, Region, ValidationError};
use lanai_protocol::pci::{BUS_MASTER, CONFIG_SIZE};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::table::list_physical_registers;
use crate::commands::emulated_function::EmulatedFunction;
use crate::commands::properties::{
    BAR_COUNT, Property, describe_config_space, query_bar_sizes, read_present_id,
};
use crate::error::{CommandError, Result};

/// The mechanism through which the registers of a function are accessed.
#[expect(clippy::large_enum_variant, reason = "a command has one value")]
pub(super) enum RegisterAccess {
    /// The control socket of a firmware process, whether or not a driver uses the function.
    Emulated(EmulatedFunction),
    /// An unused function, opened for the duration of the command, and the BARs that have been mapped.
    Opened(Arc<dyn Device>, BTreeMap<u8, Bar>),
    /// The sysfs resource files of a physical function that VFIO cannot open. They require root.
    Sysfs(Function),
}

impl RegisterAccess {
    /// Selects a mechanism that does not affect a driver that is using the function.
    pub(super) fn attach(name: &DeviceName) -> Result<RegisterAccess> {
        if let DeviceName::Pci(address) = name {
            let function = Host::default().function(*address).map_err(CommandError::invalid_input)?;
            return Ok(RegisterAccess::open(name).unwrap_or(RegisterAccess::Sysfs(function)));
        }
        EmulatedFunction::find(name)?
            .map_or_else(|| RegisterAccess::open(name), |function| Ok(Self::Emulated(function)))
    }

    /// Opens the device as a driver does.
    pub(super) fn open(name: &DeviceName) -> Result<RegisterAccess> {
        Ok(RegisterAccess::Opened(name.open()?, BTreeMap::new()))
    }

    fn read_config(&mut self) -> Result<ConfigSpace> {
        Ok(match self {
            RegisterAccess::Emulated(function) => ConfigSpace::new(function.read(None, 0, CONFIG_SIZE)?),
            RegisterAccess::Opened(device, _) => ConfigSpace::read(&**device)?,
            RegisterAccess::Sysfs(function) => {
                function.config().map_err(Error::system("read configuration space"))?
            }
        })
    }

    /// Returns the PCI IDs, and the properties that `lanai info` shows.
    pub(super) fn describe(&mut self) -> Result<(PciId, Vec<Property>)> {
        let bar_sizes = match self {
            RegisterAccess::Emulated(function) => return function.describe(),
            RegisterAccess::Opened(device, _) => query_bar_sizes(&**device)?,
            RegisterAccess::Sysfs(function) => {
                (0..BAR_COUNT.into()).map(|bar| function.bar_size(bar)).collect()
            }
        };
        let config = self.read_config()?;
        let id = read_present_id(&config)?;
        Ok((id, describe_config_space(id, &config, &|index| bar_sizes[index])))
    }

    /// Returns the PCI IDs and the named registers.
    pub(super) fn list_registers(&mut self) -> Result<(PciId, Vec<RegisterInfo>)> {
        let config = self.read_config()?;
        let id = PciId { vendor: config.u16(0), device: config.u16(2) };
        match self {
            RegisterAccess::Emulated(function) => Ok((id, function.list_registers()?)),
            _ => Ok((id, list_physical_registers(id, &config))),
        }
    }

    /// Reads `count` values at `offset` in `region`, each with one access of `width` bytes.
    pub(super) fn read(
        &mut self,
        region: Region,
        offset: usize,
        width: usize,
        count: usize,
    ) -> Result<Vec<u8>> {
        let mut bytes = vec![0; width * count];
        match (self, region) {
            (RegisterAccess::Emulated(function), _) => {
                bytes = function.read(to_bar(region), offset, bytes.len())?
            }
            (RegisterAccess::Opened(device, _), Region::Config) => device.read(region, offset, &mut bytes)?,
            (RegisterAccess::Sysfs(function), Region::Config) => {
                File::open(function.path().join("config"))
                    .and_then(|file| file.read_exact_at(&mut bytes, offset as u64))
                    .map_err(Error::system(
                        "read configuration space, of which only root sees more than 64 bytes",
                    ))?;
            }
            (access, Region::Bar(bar)) => access.transfer(bar, offset, width, &mut bytes, Access::READ)?,
        }
        Ok(bytes)
    }

    /// Writes `bytes` at `offset` in `region`, with one access.
    pub(super) fn write(&mut self, region: Region, offset: usize, bytes: &mut [u8]) -> Result<()> {
        match (self, region) {
            (RegisterAccess::Emulated(function), _) => function.write(to_bar(region), offset, bytes)?,
            (RegisterAccess::Opened(device, _), Region::Config) => device.write(region, offset, bytes)?,
            (RegisterAccess::Sysfs(_), Region::Config) => {
                return Err(CommandError::invalid_input(
                    "cannot write the configuration space of a function that VFIO cannot open; use `lanai bind`",
                ));
            }
            (access, Region::Bar(bar)) => {
                access.transfer(bar, offset, bytes.len(), bytes, Access::READ_WRITE)?
            }
        }
        Ok(())
    }

    /// Writes `bytes` to `bar` if `access` permits writing, and otherwise reads them.
    fn transfer(
        &mut self,
        bar: u8,
        offset: usize,
        width: usize,
        bytes: &mut [u8],
        access: Access,
    ) -> Result<()> {
        let transfer_value = match width {
            1 => RegisterAccess::transfer_value::<u8>,
            2 => RegisterAccess::transfer_value::<u16>,
            4 => RegisterAccess::transfer_value::<u32>,
            _ => RegisterAccess::transfer_value::<u64>,
        };
        for (index, value) in bytes.chunks_mut(width).enumerate() {
            transfer_value(self, bar, offset.saturating_add(index * width), value, access)?;
        }
        Ok(())
    }

    fn transfer_value<T: FromBytes + IntoBytes + Immutable + Copy>(
        &mut self,
        bar: u8,
        offset: usize,
        bytes: &mut [u8],
        access: Access,
    ) -> lanai_driver::Result<()> {
        let mut value = T::new_zeroed();
        value.as_mut_bytes().copy_from_slice(bytes);
        match (self, access.contains(Access::WRITE)) {
            (RegisterAccess::Opened(device, bars), true) => {
                map_bar(device, bars, bar)?.write(offset, value)?
            }
            (RegisterAccess::Opened(device, bars), false) => {
                value = map_bar(device, bars, bar)?.read(offset)?
            }
            (RegisterAccess::Sysfs(function), is_write) => {
                let mapping = map_resource(function, bar, offset, bytes.len(), access)?;
                let register = mapping.span().register(0);
                if is_write { register.write(value) } else { value = register.read() }
            }
            (RegisterAccess::Emulated(_), _) => unreachable!("the control socket transfers bytes"),
        }
        bytes.copy_from_slice(value.as_bytes());
        Ok(())
    }
}

fn to_bar(region: Region) -> Option<u8> {
    if let Region::Bar(bar) = region { Some(bar) } else { None }
}

fn map_bar<'a>(
    device: &Arc<dyn Device>,
    bars: &'a mut BTreeMap<u8, Bar>,
    bar: u8,
) -> lanai_driver::Result<&'a Bar> {
    Ok(match bars.entry(bar) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => {
            // This enables memory decoding, without which every register reads as all ones.
            device.set_bus_master(device.read_command()? & BUS_MASTER != 0)?;
            entry.insert(Bar::map(device, bar)?)
        }
    })
}

fn map_resource(
    function: &Function,
    bar: u8,
    offset: usize,
    len: usize,
    access: Access,
) -> lanai_driver::Result<MappedRegion> {
    let size = function.bar_size(bar.into()) as usize;
    let out_of_bounds =
        || Error::Invalid(ValidationError::OutOfBounds { region: Region::Bar(bar), offset, len });
    let path = function.path().join(format!("resource{bar}"));
    if offset.saturating_add(len) > size {
        return Err(out_of_bounds());
    }
    let file = File::options().read(true).write(access.contains(Access::WRITE)).open(&path);
    let file = file.map_err(Error::system(format!(
        "open {} (run as root, or bind the NIC to vfio-pci)",
        path.display()
    )))?;
    MappedRegion::map_file(file, 0, size, access)?.get(offset, len).ok_or_else(out_of_bounds)
}
