//! Tests of configuration space decoding, and of bind plans on a mock sysfs. The VM suite tests real binding.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use tempfile::TempDir;

use super::*;

fn parse_address(text: &str) -> PciAddress {
    text.parse().unwrap()
}

fn build_config(words: &[(usize, u32)]) -> Vec<u8> {
    let mut bytes = vec![0; 4096];
    for &(offset, word) in words {
        bytes[offset..][..4].copy_from_slice(&word.to_le_bytes());
    }
    bytes
}

#[test]
fn address_parse_accepts_common_forms_and_rejects_invalid_ones() {
    for text in ["0000:0a:1f.3", "0A:1F.3", " a:1f.3 "] {
        assert_eq!(parse_address(text).to_string(), "0000:0a:1f.3");
    }
    assert_eq!(parse_address("10000:01:00.0").to_string(), "10000:01:00.0");
    for text in ["", "03:00", "03:20.0", "03:00.8", "100:00.0", "0:0:03:00.0", "../03:00.0"] {
        assert!(text.parse::<PciAddress>().is_err(), "{text}");
    }
}

#[test]
fn config_space_reports_degraded_link_and_latched_errors() {
    let config = ConfigSpace::new(build_config(&[
        (0x04, 0x2010_0006),
        (0x10, 0xf000_000c),
        (0x14, 0x38),
        (0x18, 0xe001),
        (0x34, 0x40),
        (0x40, 0x0002_0010),
        (0x48, 0x0002_5020),
        (0x4c, 0x83),
        (0x50, 0x0041_0000),
        (0x100, 0x0001_0001),
        (0x104, 1 << 14),
    ]));
    assert_eq!(config.link().unwrap().to_string(), "2.5 GT/s x4 (capable of 8 GT/s x8)");
    assert_eq!(config.errors(), ["received master abort", "non-fatal error", "AER: completion timeout"]);
    let express = config.describe(config.capabilities()[0]);
    assert_eq!(express, "PCI Express: payload 256 bytes, read request 4096 bytes");
    let bars = config.bars();
    assert_eq!(
        (bars[0].address, bars[0].kind, bars[0].prefetchable),
        (0x38_f000_0000, BarKind::Memory64, true)
    );
    assert_eq!((bars[1].index, bars[1].address, bars[1].kind), (2, 0xe000, BarKind::Io));
}

#[test]
fn capabilities_stop_when_chain_loops() {
    let words = [(0x04, 0x10_0000), (0x34, 0x40), (0x40, 0x5005), (0x50, 0x4011), (0x100, 0x1001_0003)];
    let capabilities = ConfigSpace::new(build_config(&words)).capabilities();
    assert_eq!(
        capabilities.iter().map(|capability| capability.offset).collect::<Vec<_>>(),
        [0x40, 0x50, 0x100]
    );
}

#[test]
fn config_space_decodes_random_bytes() {
    let mut random = fastrand::Rng::with_seed(1);
    for len in [0, 63, 64, 256, 4096].repeat(200) {
        let config = ConfigSpace::new((0..len).map(|_| random.u8(..)).collect());
        for capability in config.capabilities() {
            assert!(capability.offset < len && !config.describe(capability).is_empty());
        }
        assert!(config.bars().len() <= 6 && config.errors().len() < 32);
        assert!(config.link().is_none_or(|link| link.capable.lanes > 0));
    }
}

/// Creates a host with these functions, each with its class, header type and driver, all in IOMMU group 7.
fn create_host(functions: &[(&str, u32, u32, &str)]) -> (TempDir, Host) {
    let root = TempDir::new().unwrap();
    let group = root.path().join("sys/kernel/iommu_groups/7");
    for &(name, class, header_type, driver) in functions {
        let (directory, driver) =
            (format!("sys/bus/pci/devices/{name}"), format!("sys/bus/pci/drivers/{driver}"));
        let (directory, driver) = (root.path().join(directory), root.path().join(driver));
        for path in [&directory, &driver, &group.join("devices").join(name)] {
            fs::create_dir_all(path).unwrap();
        }
        fs::write(directory.join("config"), build_config(&[(0x0c, header_type << 16)])).unwrap();
        fs::write(directory.join("class"), format!("0x{class:04x}00\n")).unwrap();
        symlink(&driver, directory.join("driver")).unwrap();
        symlink(&group, directory.join("iommu_group")).unwrap();
    }
    for directory in ["sys/module/vfio_iommu_type1", "dev/vfio/vfio", "dev/vfio/7"] {
        fs::create_dir_all(root.path().join(directory)).unwrap();
    }
    let host = Host::with_root(root.path());
    (root, host)
}

#[test]
fn group_is_not_viable_only_when_member_driver_uses_dma() {
    let (_root, host) = create_host(&[
        ("0000:00:01.0", 0x0604, 1, "pcieport"),
        ("0000:01:00.0", 0x0200, 0, "vfio-pci"),
        ("0000:01:00.1", 0x0200, 0, "igb"),
        ("0000:01:00.2", 0x0200, 0, "pci-stub"),
    ]);
    let blockers = vec![GroupMember {
        address: parse_address("01:00.1"),
        driver: "igb".into(),
        is_bridge: false,
        usage: None,
    }];
    assert_eq!(
        host.function(parse_address("01:00.0")).unwrap().find_setup_errors(),
        [HostSetupError::GroupNotViable { group: 7, blockers }]
    );
}

#[test]
fn plan_bind_fails_for_bridge_used_device_or_missing_iommu() {
    let (root, host) =
        create_host(&[("0000:00:01.0", 0x0604, 1, "pcieport"), ("0000:01:00.0", 0x0108, 0, "nvme")]);
    let plan = |name, force| {
        host.function(parse_address(name)).unwrap().plan_bind(&BindOptions { force, user: None })
    };
    assert!(matches!(plan("00:01.0", true), Err(BindError::Host(HostSetupError::Bridge(_)))));
    assert!(matches!(
        plan("01:00.0", false),
        Err(BindError::InUse { usage: HostUsage::NonNetworkDevice, .. })
    ));
    assert_eq!(plan("01:00.0", true).unwrap().steps().next(), Some(&BindStep::LoadDriver));

    fs::remove_file(host.function(parse_address("01:00.0")).unwrap().path().join("iommu_group")).unwrap();
    fs::remove_dir_all(root.path().join("sys/kernel/iommu_groups")).unwrap();
    assert!(matches!(plan("01:00.0", true), Err(BindError::Host(HostSetupError::NoIommu(_)))));
}

#[test]
fn bind_restores_previous_driver_when_step_fails() {
    let (root, host) = create_host(&[("0000:01:00.0", 0x0200, 0, "igb")]);
    let drivers = root.path().join("sys/bus/pci/drivers");
    // A directory in place of the file makes the last write fail.
    fs::create_dir_all(drivers.join("vfio-pci/bind")).unwrap();
    let card = host.function(parse_address("01:00.0")).unwrap();
    let error = card.plan_bind(&BindOptions::default()).unwrap().run().unwrap_err();
    assert!(error.to_string().contains("vfio-pci/bind` failed"), "{error}");
    assert_eq!(fs::read_to_string(drivers.join("igb/bind")).unwrap(), "0000:01:00.0\n");
    assert_eq!(fs::read_to_string(card.path().join("driver_override")).unwrap(), "\n");
}

fn get_function(host: &Host, name: &str) -> Function {
    host.function(parse_address(name)).unwrap()
}

fn format_bind_steps(function: &Function, force: bool) -> Vec<String> {
    let plan = function.plan_bind(&BindOptions { force, user: Some("tester".into()) }).unwrap();
    plan.steps().map(BindStep::to_string).collect()
}

/// Adds to `function` the network interface `name`, with the interface flags `flags`.
fn add_interface(root: &Path, function: &Function, name: &str, flags: &str) {
    let class_directory = root.join("sys/class/net").join(name);
    for directory in [&function.path().join("net").join(name), &class_directory] {
        fs::create_dir_all(directory).unwrap();
    }
    fs::write(class_directory.join("flags"), flags).unwrap();
}

/// Creates a physical function with one virtual function, which is bound to `virtual_driver`.
fn create_sriov_host(virtual_driver: &str) -> (TempDir, Function, Function) {
    let (root, host) =
        create_host(&[("0000:01:00.0", 0x0200, 0, "igb"), ("0000:01:10.0", 0x0200, 0, virtual_driver)]);
    let (physical, virtual_function) = (get_function(&host, "01:00.0"), get_function(&host, "01:10.0"));
    symlink(virtual_function.path(), physical.path().join("virtfn0")).unwrap();
    (root, physical, virtual_function)
}

#[test]
fn bind_needs_force_when_virtual_function_is_in_use() {
    let assert_rejected = |physical: &Function, expected: &str| {
        let message = physical.plan_bind(&BindOptions::default()).unwrap_err().to_string();
        assert!(message.contains(&format!("virtual function 0000:01:10.0, which {expected}")), "{message}");
        assert!(format_bind_steps(physical, true).iter().any(|step| step.ends_with("sriov_numvfs")));
    };
    let (_root, physical, _) = create_sriov_host("vfio-pci");
    assert_rejected(&physical, "is bound to vfio-pci");

    let (root, physical, virtual_function) = create_sriov_host("igbvf");
    fs::create_dir(virtual_function.path().join("net")).unwrap();
    assert_rejected(&physical, "has its interface in another network namespace");
    // Addresses come from the real kernel, whose loopback interface has one.
    add_interface(root.path(), &virtual_function, "lo", "0x1003");
    assert_rejected(&physical, "is lo, which is up with the address");
    add_interface(root.path(), &virtual_function, "lo", "0x1002");
    assert!(physical.plan_bind(&BindOptions::default()).is_ok());
}

#[test]
fn group_fix_unbinds_bridges_and_forces_members_in_use() {
    let (_root, host) = create_host(&[
        ("0000:00:01.0", 0x0604, 1, "shpchp"),
        ("0000:01:01.0", 0x0200, 0, "vfio-pci"),
        ("0000:01:02.0", 0x0108, 0, "nvme"),
    ]);
    let fix = get_function(&host, "01:01.0").find_setup_errors()[0].fix();
    assert!(fix.starts_with("0000:01:02.0 is not a network card"), "{fix}");
    let expected = " bind 0000:01:02.0 --force && \
        echo 0000:00:01.0 | sudo tee /sys/bus/pci/devices/0000:00:01.0/driver/unbind`";
    assert!(fix.contains(expected), "{fix}");
    assert_eq!(
        get_function(&host, "00:01.0").find_setup_errors(),
        [HostSetupError::Bridge(parse_address("00:01.0"))]
    );
}

#[test]
fn group_fix_omits_virtual_functions_that_binding_removes() {
    let (_root, host) = create_host(&[
        ("0000:01:00.0", 0x0200, 0, "vfio-pci"),
        ("0000:01:00.1", 0x0200, 0, "igb"),
        ("0000:01:10.0", 0x0200, 0, "igbvf"),
        ("0000:01:10.1", 0x0200, 0, "igbvf"),
    ]);
    let [bound, unbound] = [("01:00.0", "01:10.0"), ("01:00.1", "01:10.1")].map(|(name, virtual_name)| {
        let physical = get_function(&host, name);
        symlink(get_function(&host, virtual_name).path(), physical.path().join("virtfn0")).unwrap();
        physical
    });
    for (function, expected) in
        [(bound, " bind 0000:01:00.1 0000:01:10.0`"), (unbound, " bind 0000:01:10.0`")]
    {
        let fix = function.find_setup_errors().last().unwrap().fix();
        assert!(fix.contains(expected), "{fix}");
    }
}

#[test]
fn setup_errors_name_each_missing_part_of_vfio() {
    let (root, host) = create_host(&[("0000:01:00.0", 0x0200, 0, "vfio-pci")]);
    let (card, path) = (get_function(&host, "01:00.0"), |relative| root.path().join(relative));
    fs::create_dir(card.path().join("vfio-dev")).unwrap();
    assert_eq!(card.find_setup_errors(), []);

    fs::remove_dir(path("sys/module/vfio_iommu_type1")).unwrap();
    assert_eq!(card.find_setup_errors(), [HostSetupError::NoIommuDriver]);
    fs::create_dir(path("sys/module/iommufd")).unwrap();
    assert_eq!(card.find_setup_errors(), []);

    fs::rename(path("dev/vfio/7"), path("dev/vfio/noiommu-7")).unwrap();
    assert_eq!(card.find_setup_errors(), [HostSetupError::NoIommuMode(card.address())]);

    fs::remove_dir_all(path("dev/vfio")).unwrap();
    assert_eq!(card.find_setup_errors(), [HostSetupError::NoGroupInterface(card.address())]);

    fs::create_dir_all(path("sys/class/vfio/7")).unwrap();
    let files = vec![path("dev/vfio/vfio"), path("dev/vfio/7")];
    assert_eq!(card.find_setup_errors(), [HostSetupError::DeviceFilesUnavailable(files)]);
}

#[test]
fn bind_loads_type1_when_function_is_bound_without_it() {
    let (root, host) = create_host(&[("0000:01:00.0", 0x0200, 0, "vfio-pci")]);
    let card = get_function(&host, "01:00.0");
    assert_eq!(format_bind_steps(&card, false).len(), 1);
    fs::remove_dir(root.path().join("sys/module/vfio_iommu_type1")).unwrap();
    assert_eq!(format_bind_steps(&card, false)[0], BindStep::LoadDriver.to_string());
}

#[test]
fn bind_accepts_function_without_group_when_iommu_is_registered() {
    let (root, host) = create_host(&[("0000:01:00.0", 0x0200, 0, "igb")]);
    let card = get_function(&host, "01:00.0");
    for link in ["driver", "iommu_group"] {
        fs::remove_file(card.path().join(link)).unwrap();
    }
    fs::remove_dir_all(root.path().join("sys/kernel/iommu_groups")).unwrap();
    assert_eq!(card.find_setup_errors(), [HostSetupError::NoIommu(Some(card.address()))]);

    fs::create_dir_all(root.path().join("sys/class/iommu/0000:00:02.0")).unwrap();
    assert_eq!(
        card.find_setup_errors(),
        [HostSetupError::NotBound { address: card.address(), driver: None, usage: None }]
    );
    assert!(format_bind_steps(&card, false).last().unwrap().ends_with("0000:01:00.0/iommu_group))"));
}

#[test]
fn find_function_resolves_current_and_saved_interface_names() {
    let (root, host) =
        create_host(&[("0000:01:00.0", 0x0200, 0, "igb"), ("0000:01:00.1", 0x0200, 0, "vfio-pci")]);
    let (first, second) = (get_function(&host, "01:00.0"), get_function(&host, "01:00.1"));
    add_interface(root.path(), &first, "eth1", "0x1002");
    assert_eq!(host.find_function("eth1").unwrap(), first);
    assert_eq!(host.find_function("01:00.1").unwrap(), second);
    assert!(matches!(host.find_function("eth2"), Err(LookupError::UnknownName(_))));
    assert!(matches!(host.find_function("02:00.0"), Err(LookupError::Address(_))));

    fs::create_dir_all(root.path().join("run/lanai-bound")).unwrap();
    fs::write(root.path().join("run/lanai-bound/0000:01:00.1.interfaces"), "eth1 eth2\n").unwrap();
    assert_eq!(host.find_function("eth2").unwrap(), second);
    assert!(matches!(host.find_function("eth1"), Err(LookupError::AmbiguousName { .. })));
}
