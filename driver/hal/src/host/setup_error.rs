//! Host configuration errors that prevent the use of a PCI function, each with its fix.

use std::fmt;
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

use super::shell::{locate_lanai, quote_word};
use crate::{HostUsage, PciAddress};

const TYPE1_PARAMETERS: &str = "/sys/module/vfio_iommu_type1/parameters";
/// The kernel's default for `dma_entry_limit`.
const DEFAULT_DMA_ENTRY_LIMIT: usize = 65_535;

/// A member of an IOMMU group whose kernel driver prevents VFIO from using the group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupMember {
    /// The member's address.
    pub address: PciAddress,
    /// The kernel driver to which the member is bound.
    pub driver: String,
    /// Whether the member is a bridge, which cannot be bound to `vfio-pci`.
    pub is_bridge: bool,
    /// The reason that binding the member needs `--force`.
    pub usage: Option<HostUsage>,
}

/// A host configuration error. It displays as its [cause](Self::cause) and its [fix](Self::fix).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}; {}", self.cause(), self.fix())]
#[non_exhaustive]
pub enum HostSetupError {
    /// No PCI function has this address.
    NoSuchFunction(PciAddress),
    /// The function is a bridge.
    Bridge(PciAddress),
    /// The function is not behind an IOMMU. With `None`, the host has no active IOMMU.
    NoIommu(Option<PciAddress>),
    /// The function is bound in VFIO's no-IOMMU mode.
    NoIommuMode(PciAddress),
    /// The kernel offers the function only through VFIO's device cdev.
    NoGroupInterface(PciAddress),
    /// No VFIO IOMMU driver is loaded.
    NoIommuDriver,
    /// The IOMMU does not remap interrupts, so a device could forge them.
    NoInterruptRemapping,
    /// The function is bound to a driver other than `vfio-pci`, or to none.
    NotBound {
        /// The function.
        address: PciAddress,
        /// The function's current driver.
        driver: Option<String>,
        /// The reason that binding the function needs `--force`.
        usage: Option<HostUsage>,
    },
    /// Other members of the function's IOMMU group are bound to kernel drivers.
    GroupNotViable {
        /// The group's number.
        group: u32,
        /// The members that are bound to kernel drivers.
        blockers: Vec<GroupMember>,
    },
    /// These VFIO device files are missing, or denied by a device cgroup.
    DeviceFilesUnavailable(Vec<PathBuf>),
    /// This user lacks permission to open this VFIO device file.
    NoAccess(PathBuf),
    /// Another process has the function's IOMMU group open.
    GroupBusy {
        /// The function.
        address: PciAddress,
        /// The group's device file.
        group_file: PathBuf,
    },
    /// DMA memory counts as locked memory, and the limit does not cover it.
    Memlock {
        /// The limit in bytes.
        limit: u64,
        /// The bytes that would be locked.
        needed: u64,
    },
    /// The IOMMU group has as many DMA mappings as `vfio_iommu_type1` allows.
    DmaEntryLimit {
        /// The number of mappings.
        limit: usize,
    },
}

impl HostSetupError {
    /// Describes the error.
    pub fn cause(&self) -> String {
        match self {
            HostSetupError::NoSuchFunction(address) => format!("there is no PCI function {address}"),
            HostSetupError::Bridge(address) => format!("{address} is a bridge, which vfio-pci cannot bind"),
            HostSetupError::NoIommu(Some(address)) => format!("{address} is not behind an IOMMU"),
            HostSetupError::NoIommu(None) => "no IOMMU is active".into(),
            HostSetupError::NoIommuMode(address) => {
                format!("{address} is bound in VFIO's no-IOMMU mode, which lanai does not support")
            }
            HostSetupError::NoGroupInterface(address) => format!(
                "the kernel offers {address} only through /dev/vfio/devices, and lanai needs VFIO's group file"
            ),
            HostSetupError::NoIommuDriver => {
                "VFIO has no IOMMU driver: vfio_iommu_type1 is not loaded".into()
            }
            HostSetupError::NoInterruptRemapping => "the IOMMU does not remap interrupts".into(),
            HostSetupError::NotBound { address, driver, .. } => {
                let driver = driver.as_deref().unwrap_or("no driver");
                format!("{address} is not bound to vfio-pci but to {driver}")
            }
            HostSetupError::GroupNotViable { group, blockers } => {
                let bindings = format_list(blockers, ", ", |member| {
                    format!("{} holds {}", member.driver, member.address)
                });
                format!("IOMMU group {group} is not viable: {bindings}")
            }
            HostSetupError::DeviceFilesUnavailable(files) => format!(
                "missing or denied by the device cgroup: {}",
                format_list(files, ", ", |file| file.display().to_string())
            ),
            HostSetupError::NoAccess(path) => format!("this user may not open {}", path.display()),
            HostSetupError::GroupBusy { address, group_file } => {
                format!("another process is using {address} or its IOMMU group, {}", group_file.display())
            }
            HostSetupError::Memlock { limit, needed } => format!(
                "the memlock limit is {} KiB, and DMA needs at least {} KiB locked",
                limit / 1024,
                needed.div_ceil(1024)
            ),
            HostSetupError::DmaEntryLimit { limit } => {
                format!("the IOMMU group has {limit} DMA mappings, which is VFIO's dma_entry_limit")
            }
        }
    }

    /// Describes the fix. Text between backticks is a shell command for this user to paste; there is at most one.
    pub fn fix(&self) -> String {
        let user_id = geteuid();
        match self {
            HostSetupError::NoSuchFunction(_) | HostSetupError::Bridge(_) => {
                format!("select a function from `{} list --all`", locate_lanai())
            }
            HostSetupError::NoIommu(_) | HostSetupError::NoIommuMode(_) => {
                "enable VT-d, AMD-Vi or the SMMU in the firmware, and on Intel boot with intel_iommu=on".into()
            }
            HostSetupError::NoGroupInterface(_) => "boot a kernel that is built with CONFIG_VFIO_GROUP".into(),
            HostSetupError::NoIommuDriver => "run `sudo modprobe vfio_iommu_type1`".into(),
            HostSetupError::NoInterruptRemapping => format!(
                "enable remapping in the firmware (in QEMU, intremap=on), or let devices forge interrupts: \
                 run `{}`",
                format_write_command(1, &format!("{TYPE1_PARAMETERS}/allow_unsafe_interrupts"))
            ),
            HostSetupError::NotBound { address, usage, .. } => {
                let targets = [(*address, usage.as_ref())];
                let owner = if user_id.is_root() { String::new() } else { format!(" --user {}", user_id.as_raw()) };
                format!("{}run `{}{owner}`", format_usage_warning(&targets), format_bind_command(&targets))
            }
            HostSetupError::GroupNotViable { blockers, .. } => format_group_fix(blockers),
            HostSetupError::DeviceFilesUnavailable(files) => format!(
                "start the container with {}; outside a container, mount devtmpfs on /dev",
                format_list(files, " ", |file| format!("--device {}", quote_path(file)))
            ),
            HostSetupError::NoAccess(path) => format!("run `sudo chown {} {}`", user_id.as_raw(), quote_path(path)),
            HostSetupError::GroupBusy { group_file, .. } => {
                format!("stop the process that `sudo fuser -v {}` lists", quote_path(group_file))
            }
            HostSetupError::Memlock { .. } => {
                "run `sudo prlimit --memlock=unlimited --pid $$`, or raise memlock in /etc/security/limits.conf"
                    .into()
            }
            HostSetupError::DmaEntryLimit { limit } => format!(
                "use fewer, larger mappings, or run `{}` and open the card again",
                format_write_command(
                    (2 * limit).max(DEFAULT_DMA_ENTRY_LIMIT),
                    &format!("{TYPE1_PARAMETERS}/dma_entry_limit")
                )
            ),
        }
    }
}

/// A function to bind, with the reason that it needs `--force`.
type BindTarget<'a> = (PciAddress, Option<&'a HostUsage>);

/// Returns the fix for a group that is not viable. A bridge only loses its hotplug driver, and the functions behind it
/// keep working.
fn format_group_fix(blockers: &[GroupMember]) -> String {
    let (bridges, endpoints): (Vec<_>, Vec<_>) = blockers.iter().partition(|member| member.is_bridge);
    let targets: Vec<_> = endpoints.iter().map(|member| (member.address, member.usage.as_ref())).collect();
    let unbind_commands = bridges.iter().map(|GroupMember { address, .. }| {
        format_write_command(address, &format!("/sys/bus/pci/devices/{address}/driver/unbind"))
    });
    let bind_command = (!targets.is_empty()).then(|| format_bind_command(&targets));
    let commands: Vec<_> = bind_command.into_iter().chain(unbind_commands).collect();
    format!(
        "{}run `{}`, or move the card to another slot",
        format_usage_warning(&targets),
        commands.join(" && ")
    )
}

fn format_bind_command(targets: &[BindTarget<'_>]) -> String {
    let force = if targets.iter().any(|(_, usage)| usage.is_some()) { " --force" } else { "" };
    format!(
        "sudo {} bind {}{force}",
        locate_lanai(),
        format_list(targets, " ", |(address, _)| address.to_string())
    )
}

/// States what `--force` overrides, so that the user sees the consequence before pasting it.
fn format_usage_warning(targets: &[BindTarget<'_>]) -> String {
    let warnings: String =
        targets.iter().filter_map(|&(address, usage)| Some(format!("{address} {}; ", usage?))).collect();
    if warnings.is_empty() { warnings } else { warnings + "if the host does not need that, " }
}

fn format_write_command(value: impl fmt::Display, file: &str) -> String {
    format!("echo {value} | sudo tee {file}")
}

fn quote_path(path: &Path) -> String {
    quote_word(&path.to_string_lossy())
}

fn format_list<T>(items: &[T], separator: &str, format_item: impl Fn(&T) -> String) -> String {
    items.iter().map(format_item).collect::<Vec<_>>().join(separator)
}
