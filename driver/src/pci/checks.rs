//! The checks of the host's configuration that precede opening a function. They open nothing.

use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::{Function, GroupMember, HostSetupError};

/// Returns the number of bytes that this process may pin for DMA, or `None` if it has no limit.
pub fn query_memlock_limit() -> Option<u64> {
    let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt)
}

/// Calls the C library's `access`, which the preload library intercepts, unlike a direct system call.
#[allow(unsafe_code)]
fn check_read_write_access(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: `path` is a C string, which the call only reads.
    match unsafe { libc::access(path.as_ptr(), libc::R_OK | libc::W_OK) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

impl Function {
    /// Returns every error in sysfs and `/dev` that prevents this user from opening the function, in the order in which
    /// to fix them. [`vfio::open`](crate::vfio::open) fails with the first.
    pub fn find_setup_errors(&self) -> Vec<HostSetupError> {
        let group = match self.find_expected_group() {
            Ok(group) => group,
            Err(no_iommu) => return vec![no_iommu],
        };
        let mut errors = Vec::new();
        if !self.is_bound() {
            if self.is_bridge() {
                return vec![HostSetupError::Bridge(self.address())];
            }
            let usage = self.find_usage().ok().flatten();
            errors.push(HostSetupError::NotBound { address: self.address(), driver: self.driver(), usage });
        }
        let Some(group) = group else { return errors };
        let blockers = self.find_blockers();
        if !blockers.is_empty() {
            errors.push(HostSetupError::GroupNotViable { group, blockers });
        }
        // Binding loads the modules, which create the device files.
        if self.is_bound() {
            errors.extend(self.check_vfio_interface(group));
        }
        errors
    }

    /// Returns the IOMMU group, or `None` if binding may yet create it. An IOMMU whose driver loads after
    /// PCI enumeration, as virtio-iommu's does, adds a function only when a driver probes that function.
    pub(super) fn find_expected_group(&self) -> Result<Option<u32>, HostSetupError> {
        match self.iommu_group() {
            Err(_) if self.host.has_iommu() && !self.is_bound() => Ok(None),
            group => group.map(Some),
        }
    }

    /// Finds the other members of the IOMMU group whose drivers use the kernel's DMA domain.
    fn find_blockers(&self) -> Vec<GroupMember> {
        let is_allowed = |driver: &str| matches!(driver, "pci-stub" | "pcieport") || driver.contains("vfio");
        let describe_blocker = |member: &Function| {
            let driver = member.driver().filter(|driver| !is_allowed(driver))?;
            let is_bridge = member.is_bridge();
            let usage = if is_bridge { None } else { member.find_usage().ok().flatten() };
            Some(GroupMember { address: member.address(), driver, is_bridge, usage })
        };
        let members = self.group_members();
        // Binding a physical function removes its virtual functions, so a command that named them too would fail.
        let removed_functions: Vec<_> = members
            .iter()
            .filter(|member| !member.is_bound() && (*member == self || describe_blocker(member).is_some()))
            .flat_map(Function::virtual_functions)
            .collect();
        members
            .iter()
            .filter(|member| *member != self && !removed_functions.contains(member))
            .filter_map(describe_blocker)
            .collect()
    }

    /// Checks the container and group files of a bound function in `group`.
    fn check_vfio_interface(&self, group: u32) -> Vec<HostSetupError> {
        let is_registered = |name: &str| {
            ["dev/vfio", "sys/class/vfio"]
                .iter()
                .any(|directory| self.host.path(directory).join(name).exists())
        };
        if is_registered(&format!("noiommu-{group}")) {
            return vec![HostSetupError::NoIommuMode(self.address())];
        }
        if !is_registered(&group.to_string()) && self.path().join("vfio-dev").exists() {
            return vec![HostSetupError::NoGroupInterface(self.address())];
        }
        let mut errors = Vec::new();
        if !self.host.has_vfio_iommu_driver() {
            errors.push(HostSetupError::NoIommuDriver);
        }
        let mut unavailable_files: Vec<PathBuf> = Vec::new();
        for file in [self.host.path("dev/vfio/vfio"), self.host.group_file(group)] {
            match check_read_write_access(&file).map_err(|error| error.raw_os_error()) {
                Ok(()) => {}
                Err(Some(libc::EACCES)) => errors.push(HostSetupError::NoAccess(file)),
                // ENOENT, or EPERM from a container's device cgroup. Ownership changes neither.
                Err(_) => unavailable_files.push(file),
            }
        }
        if !unavailable_files.is_empty() {
            errors.push(HostSetupError::DeviceFilesUnavailable(unavailable_files));
        }
        errors
    }
}
