//! The files that the preload library shows in place of `/dev/vfio` and the PCI parts of sysfs.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use lanai_driver::pci::{BarKind, BarRegister, ConfigSpace, PciAddress};
use lanai_hal::socket_directory::VFIO_SOCKET_LINK;
use lanai_protocol::pci;

/// The number of 2 MiB hugepages that appear to be free. They are ordinary memory, which is allocated on use.
const HUGEPAGE_COUNT: &str = "1024";
/// The lines of a `resource` file: six BARs and the ROM.
const RESOURCE_COUNT: usize = 7;

// The flags of a resource, from `<linux/ioport.h>`.
const IORESOURCE_IO: u64 = 0x100;
const IORESOURCE_MEM: u64 = 0x200;
const IORESOURCE_PREFETCH: u64 = 0x2000;
const IORESOURCE_SIZEALIGN: u64 = 0x4_0000;
const IORESOURCE_MEM_64: u64 = 0x10_0000;

/// A vfio-user device in its power-on state.
pub(super) struct PciFunction {
    pub(super) socket: PathBuf,
    pub(super) config: ConfigSpace,
    pub(super) bar_sizes: Vec<u64>,
}

pub(super) struct SysfsTree {
    root: PathBuf,
    /// The first free address for each [`BarKind`].
    next_addresses: [u64; 3],
}

impl SysfsTree {
    /// Creates the tree of a host with VFIO and hugepages, but without functions, in the new directory `root`.
    pub(super) fn create(root: &Path) -> io::Result<SysfsTree> {
        let tree = SysfsTree { root: root.into(), next_addresses: [0x1000, 0x8000_0000, 1 << 40] };
        for module in ["vfio", "vfio_pci", "vfio_iommu_type1"] {
            tree.write_attribute(format!("sys/module/{module}/initstate"), "live")?;
        }
        tree.write_attribute("sys/module/vfio/parameters/enable_unsafe_noiommu_mode", "N")?;
        for directory in ["sys/kernel/mm", "sys/devices/system/node/node0"] {
            let counts = [
                ("nr", HUGEPAGE_COUNT),
                ("free", HUGEPAGE_COUNT),
                ("resv", "0"),
                ("surplus", "0"),
                ("nr_overcommit", "0"),
            ];
            for (name, count) in counts {
                tree.write_attribute(
                    format!("{directory}/hugepages/hugepages-2048kB/{name}_hugepages"),
                    count,
                )?;
            }
        }
        fs::write(tree.create_parent("dev/vfio/vfio")?, "")?;
        Ok(tree)
    }

    /// Adds `function` at `address`, bound to `vfio-pci` and alone in the IOMMU group `group`.
    pub(super) fn add_function(
        &mut self,
        group: usize,
        address: PciAddress,
        function: &PciFunction,
    ) -> io::Result<()> {
        let name = address.to_string();
        let bus = name.rsplit_once(':').map_or("", |(bus, _)| bus);
        let (device, group_directory) =
            (format!("sys/devices/pci{bus}/{name}"), format!("sys/kernel/iommu_groups/{group}"));
        let config = &function.config;
        let (config_bytes, resources) = self.assign_resources(function);
        let format_id = |offset| format!("{:#06x}", config.u16(offset));
        let attributes = [
            ("vendor", format_id(pci::VENDOR_ID)),
            ("device", format_id(pci::VENDOR_ID + 2)),
            ("subsystem_vendor", format_id(0x2c)),
            ("subsystem_device", format_id(0x2e)),
            ("class", format!("{:#08x}", config.u32(0x08) >> 8)),
            ("revision", format!("{:#04x}", config.revision())),
            ("irq", "0".into()),
            ("numa_node", "0".into()),
            ("resource", resources),
        ];
        for (attribute, value) in attributes {
            self.write_attribute(format!("{device}/{attribute}"), &value)?;
        }
        self.write_read_only(format!("{device}/config"), &config_bytes)?;
        let driver = "sys/bus/pci/drivers/vfio-pci";
        for directory in ["sys/bus/pci/devices", driver, &format!("{group_directory}/devices")] {
            self.create_link(&format!("{directory}/{name}"), &device)?;
        }
        self.create_link(&format!("{device}/driver"), driver)?;
        self.create_link(&format!("{device}/iommu_group"), &group_directory)?;
        symlink(&function.socket, self.root.join(device).join(VFIO_SOCKET_LINK))?;
        fs::write(self.root.join(format!("dev/vfio/{group}")), "")
    }

    /// Assigns addresses to the BARs and enables their decoding. Returns the resulting `config` and `resource` files.
    fn assign_resources(&mut self, function: &PciFunction) -> (Vec<u8>, String) {
        let mut config: Vec<u8> = (0..pci::CONFIG_SIZE).map(|offset| function.config.u8(offset)).collect();
        let mut resources = [[0; 3]; RESOURCE_COUNT];
        for BarRegister { index, kind, prefetchable, .. } in function.config.bars() {
            let Some(size) = function.bar_sizes[index].checked_next_power_of_two().filter(|&size| size > 1)
            else {
                continue;
            };
            let (space, enable_bit, flags, register_len) = match kind {
                BarKind::Io => (0, pci::IO_SPACE, IORESOURCE_IO, 4),
                BarKind::Memory32 => (1, pci::MEMORY_SPACE, IORESOURCE_MEM, 4),
                BarKind::Memory64 => (2, pci::MEMORY_SPACE, IORESOURCE_MEM | IORESOURCE_MEM_64, 8),
            };
            // The sizes come from a server, and no access depends on the addresses.
            let start = self.next_addresses[space].wrapping_add(size - 1) & !(size - 1);
            self.next_addresses[space] = start.wrapping_add(size);
            let offset = pci::BAR0 + 4 * index;
            let type_bits = u64::from(config[offset] & if kind == BarKind::Io { 0x3 } else { 0xf });
            config[offset..][..register_len]
                .copy_from_slice(&(start | type_bits).to_le_bytes()[..register_len]);
            config[pci::COMMAND] |= enable_bit as u8;
            let prefetch_flag = if prefetchable { IORESOURCE_PREFETCH } else { 0 };
            resources[index] =
                [start, start + (size - 1), flags | prefetch_flag | IORESOURCE_SIZEALIGN | type_bits];
        }
        (
            config,
            resources
                .map(|[start, end, flags]| format!("{start:#018x} {end:#018x} {flags:#018x}"))
                .join("\n"),
        )
    }

    /// Returns the absolute path of `path` in the tree, whose directory then exists.
    fn create_parent(&self, path: impl AsRef<Path>) -> io::Result<PathBuf> {
        let path = self.root.join(path);
        path.parent().map_or(Ok(()), fs::create_dir_all).map(|()| path)
    }

    fn write_attribute(&self, path: impl AsRef<Path>, value: &str) -> io::Result<()> {
        self.write_read_only(path, format!("{value}\n").as_bytes())
    }

    fn write_read_only(&self, path: impl AsRef<Path>, contents: &[u8]) -> io::Result<()> {
        let path = self.create_parent(path)?;
        fs::write(&path, contents)?;
        fs::set_permissions(path, Permissions::from_mode(0o444))
    }

    /// Creates a relative link from `path` to `target`, which are both in `sys`.
    fn create_link(&self, path: &str, target: &str) -> io::Result<()> {
        let depth = path.matches('/').count() - 1;
        symlink("../".repeat(depth) + target.trim_start_matches("sys/"), self.create_parent(path)?)
    }
}
