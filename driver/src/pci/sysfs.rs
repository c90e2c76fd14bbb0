//! Reads the state of PCI functions from sysfs.

use std::path::{Path, PathBuf};
use std::{fs, io};

use lanai_protocol::pci::PciId;

use super::{ConfigSpace, HostSetupError, PciAddress};

/// The kernel driver that gives a process access to a function.
pub const VFIO_DRIVER: &str = "vfio-pci";

/// The root directory of a host's `sys`, `dev` and `run`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    root: PathBuf,
}

impl Default for Host {
    /// Returns the host on which this process runs.
    fn default() -> Host {
        Host::with_root("/")
    }
}

impl Host {
    /// Returns a host whose file system is under `root`, for tests.
    pub fn with_root(root: impl Into<PathBuf>) -> Host {
        Host { root: root.into() }
    }

    pub(super) fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    /// Returns the function at `address`.
    ///
    /// # Errors
    /// [`HostSetupError::NoSuchFunction`] if there is none.
    pub fn function(&self, address: PciAddress) -> Result<Function, HostSetupError> {
        let path = self.path(format!("sys/bus/pci/devices/{address}"));
        let function = Function { address, path, host: self.clone() };
        if function.path.exists() { Ok(function) } else { Err(HostSetupError::NoSuchFunction(address)) }
    }

    /// Returns all functions, sorted by address.
    pub fn functions(&self) -> Vec<Function> {
        self.functions_in(&self.path("sys/bus/pci/devices"))
    }

    fn functions_in(&self, directory: &Path) -> Vec<Function> {
        list_directory(directory).iter().filter_map(|name| self.function(name.parse().ok()?).ok()).collect()
    }

    /// Returns the number of IOMMU groups, which is 0 without an IOMMU.
    pub fn iommu_group_count(&self) -> usize {
        list_directory(&self.path("sys/kernel/iommu_groups")).len()
    }

    /// Returns whether the kernel drives an IOMMU, which may have no groups yet.
    pub fn has_iommu(&self) -> bool {
        self.iommu_group_count() > 0 || !list_directory(&self.path("sys/class/iommu")).is_empty()
    }

    /// Returns whether a module that can implement VFIO's container is loaded. `iommufd` does so in some kernels.
    pub(super) fn has_vfio_iommu_driver(&self) -> bool {
        ["vfio_iommu_type1", "iommufd"].iter().any(|module| self.path("sys/module").join(module).exists())
    }

    /// Returns whether the kernel has `vfio-pci` loaded.
    pub fn has_vfio_driver(&self) -> bool {
        self.path("sys/bus/pci/drivers").join(VFIO_DRIVER).exists()
    }

    /// Returns the number of free 2 MiB hugepages.
    pub fn free_hugepage_count(&self) -> u64 {
        let free = read_line(&self.path("sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages"));
        free.and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    /// Returns the path of the VFIO device file of the IOMMU group `group`.
    pub fn group_file(&self, group: u32) -> PathBuf {
        self.path(format!("dev/vfio/{group}"))
    }
}

/// One PCI function of a [`Host`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function {
    address: PciAddress,
    path: PathBuf,
    pub(super) host: Host,
}

impl Function {
    /// Returns the PCI address.
    pub fn address(&self) -> PciAddress {
        self.address
    }

    /// Returns the function's directory in sysfs.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Reads the vendor and device ids from sysfs, which is also correct for SR-IOV virtual functions, whose id
    /// registers read as all ones.
    ///
    /// # Errors
    /// If the sysfs files cannot be read or parsed.
    pub fn id(&self) -> io::Result<PciId> {
        let read = |name| -> io::Result<u16> {
            let text = fs::read_to_string(self.path.join(name))?;
            parse_hex(&text)
                .and_then(|id| id.try_into().ok())
                .ok_or_else(|| io::ErrorKind::InvalidData.into())
        };
        Ok(PciId { vendor: read("vendor")?, device: read("device")? })
    }

    /// Returns whether the function is a network controller, without accessing it.
    pub fn is_network(&self) -> bool {
        read_line(&self.path.join("class")).is_some_and(|class| class.starts_with("0x02"))
    }

    /// Reads as much of the configuration space as this user may.
    ///
    /// # Errors
    /// If the sysfs file cannot be read.
    pub fn config(&self) -> io::Result<ConfigSpace> {
        fs::read(self.path.join("config")).map(ConfigSpace::new)
    }

    /// Returns the size of BAR `index` in bytes, or 0 if it is unused.
    pub fn bar_size(&self, index: usize) -> u64 {
        let size = || {
            let table = fs::read_to_string(self.path.join("resource")).ok()?;
            let mut bounds = table.lines().nth(index)?.split_whitespace().map(parse_hex);
            let (start, end) = (bounds.next()??, bounds.next()??);
            (end > start).then(|| end - start + 1)
        };
        size().unwrap_or(0)
    }

    /// Returns the name of the kernel driver to which the function is bound.
    pub fn driver(&self) -> Option<String> {
        read_link_name(&self.path.join("driver"))
    }

    /// Returns whether the function is bound to `vfio-pci`.
    pub fn is_bound(&self) -> bool {
        self.driver().is_some_and(|driver| driver == VFIO_DRIVER)
    }

    /// Returns the number of the function's IOMMU group.
    ///
    /// # Errors
    /// [`HostSetupError::NoIommu`] if it has none.
    pub fn iommu_group(&self) -> Result<u32, HostSetupError> {
        let group = read_link_name(&self.path.join("iommu_group")).and_then(|name| name.parse().ok());
        group.ok_or(HostSetupError::NoIommu(Some(self.address)))
    }

    /// Returns the function's NUMA node, on a host that has several.
    pub fn numa_node(&self) -> Option<u32> {
        read_line(&self.path.join("numa_node"))?.parse().ok()
    }

    /// Returns the `net` directories that the kernel driver created. Those of virtio are one level deeper.
    pub(super) fn net_directories(&self) -> Vec<PathBuf> {
        let children = list_directory(&self.path).into_iter().filter(|name| name.starts_with("virtio"));
        let parents = children.map(|name| self.path.join(name)).chain([self.path.clone()]);
        parents.map(|parent| parent.join("net")).filter(|directory| directory.exists()).collect()
    }

    /// Returns the names of the network interfaces that the kernel driver created.
    pub fn interfaces(&self) -> Vec<String> {
        self.net_directories().iter().flat_map(|directory| list_directory(directory)).collect()
    }

    /// Returns the functions in the IOMMU group, including this one.
    pub fn group_members(&self) -> Vec<Function> {
        self.host.functions_in(&self.path.join("iommu_group/devices"))
    }

    /// Returns the enabled SR-IOV virtual functions of this physical function.
    pub(super) fn virtual_functions(&self) -> Vec<Function> {
        let links = list_directory(&self.path).into_iter().filter(|name| name.starts_with("virtfn"));
        links
            .filter_map(|link| self.host.function(read_link_name(&self.path.join(link))?.parse().ok()?).ok())
            .collect()
    }

    pub(super) fn is_bridge(&self) -> bool {
        self.config().is_ok_and(|config| config.is_bridge())
    }
}

/// Returns the sorted entry names of `directory`, or none if it does not exist.
pub(super) fn list_directory(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

pub(super) fn read_line(path: &Path) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().into())
}

pub(super) fn parse_hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
}

fn read_link_name(link: &Path) -> Option<String> {
    Some(fs::read_link(link).ok()?.file_name()?.to_str()?.into())
}
