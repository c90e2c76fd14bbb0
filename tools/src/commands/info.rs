//! `lanai info`: decodes the configuration space of a PCI function.
//!
//! A physical function is read through sysfs, so it need not be bound or supported, and its driver is unaffected.

use lanai_driver::DeviceName;
use lanai_driver::pci::{ConfigSpace, Host, PciAddress};

use super::emulated_function::EmulatedFunction;
use super::properties::{Property, describe_config_space, print_properties, query_bar_sizes};
use crate::error::{CommandError, Result};
use crate::report::Reporter;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  sudo lanai info 03:00.0")]
pub(crate) struct Args {
    /// PCI address, emulated NIC (nic0 selects its first function in use), function (nic0.2) or socket path
    device: DeviceName,
}

pub(crate) fn run(args: Args, reporter: Reporter) -> Result<()> {
    let properties = match args.device {
        DeviceName::Pci(address) => describe_physical_function(address)?,
        name => match EmulatedFunction::find(&name)? {
            Some(mut function) => function.describe()?.1,
            None => describe_vfio_user_function(&name).map_err(CommandError::failed)?,
        },
    };
    print_properties(properties, reporter)
}

fn describe_physical_function(address: PciAddress) -> Result<Vec<Property>> {
    let function = Host::default().function(address).map_err(CommandError::invalid_input)?;
    let mut properties =
        describe_config_space(function.id()?, &function.config()?, &|index| function.bar_size(index));
    let host_properties = [
        ("driver", function.driver().or(Some("none".into()))),
        ("interfaces", Some(function.interfaces().join(", ")).filter(|names| !names.is_empty())),
        ("IOMMU group", Some(function.iommu_group().map_or("none".into(), |group| group.to_string()))),
        ("NUMA node", function.numa_node().map(|node| node.to_string())),
    ];
    properties.extend(host_properties.into_iter().filter_map(|(name, value)| Some((name.into(), value?))));
    Ok(properties)
}

/// Connects as a vfio-user client, which is the only way to inspect a server that has no control socket.
fn describe_vfio_user_function(name: &DeviceName) -> lanai_driver::Result<Vec<Property>> {
    let device = name.open()?;
    let sizes = query_bar_sizes(&*device)?;
    Ok(describe_config_space(device.read_id()?, &ConfigSpace::read(&*device)?, &|index| sizes[index]))
}
