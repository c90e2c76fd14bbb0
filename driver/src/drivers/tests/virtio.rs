//! The virtio-net driver, on a device without a control queue.

use std::collections::BTreeMap;
use std::sync::Arc;

use lanai_protocol::pci::BAR0;

use super::mock::{MockDevice, RegisterModel};
use crate::{Capabilities, Error, ValidationError};

// Offsets in BAR0, which starts with the common structure.
const DEVICE_FEATURE_SELECT: usize = 0;
const DEVICE_FEATURE: usize = 4;
const DRIVER_FEATURE_SELECT: usize = 8;
const DRIVER_FEATURE: usize = 12;
const QUEUE_SELECT: usize = 22;
const QUEUE_SIZE: usize = 24;
const QUEUE_NOTIFY_OFFSET: usize = 30;
const DEVICE_CONFIG: usize = 0x1000;
const DOORBELLS: usize = 0x2000;

const FEATURE_CHECKSUMS: u64 = 0b11;
const FEATURE_MTU: u64 = 1 << 3;
const FEATURES_MAC_AND_VERSION_1: u64 = 1 << 5 | 1 << 32;

struct VirtioNet {
    registers: BTreeMap<usize, u64>,
    offered_features: u64,
    accepted_features: u64,
}

impl RegisterModel for VirtioNet {
    fn read(&mut self, offset: usize) -> u64 {
        match offset {
            DEVICE_FEATURE => self.offered_features >> (32 * self.read(DEVICE_FEATURE_SELECT)),
            QUEUE_SIZE => 16,
            QUEUE_NOTIFY_OFFSET => self.read(QUEUE_SELECT),
            _ => *self.registers.entry(offset).or_default(),
        }
    }

    fn write(&mut self, offset: usize, value: u64) {
        if offset == DRIVER_FEATURE {
            self.accepted_features |= value << (32 * self.read(DRIVER_FEATURE_SELECT));
        }
        self.registers.insert(offset, value);
    }
}

/// Returns a vendor capability for the structure of type `kind` at `offset` in BAR `bar_index`.
fn build_capability(kind: u8, bar_index: u8, offset: usize) -> (u8, Vec<u8>) {
    let [offset, len, notify_stride] = [offset as u32, 0x100, 4].map(u32::to_le_bytes);
    (9, [&[20, kind, bar_index, 0, 0, 0][..], &offset, &len, &notify_stride].concat())
}

/// Creates a device that lists `first_capabilities` before those of its structures in BAR0.
fn create_device(
    features: u64,
    mtu: u64,
    first_capabilities: &[(u8, Vec<u8>)],
) -> Arc<MockDevice<VirtioNet>> {
    let usable =
        [(1, 0), (2, DOORBELLS), (4, DEVICE_CONFIG)].map(|(kind, offset)| build_capability(kind, 0, offset));
    let model = VirtioNet {
        registers: [(DEVICE_CONFIG + 10, mtu)].into(),
        offered_features: FEATURES_MAC_AND_VERSION_1 | features,
        accepted_features: 0,
    };
    MockDevice::new(crate::drivers::virtio::IDS[0], &[first_capabilities, &usable].concat(), model)
}

#[test]
fn open_skips_structures_in_io_and_reserved_bars() {
    let device = create_device(
        0,
        0,
        &[build_capability(1, 2, 0), build_capability(2, 2, 0), build_capability(4, 6, 0)],
    );
    device.state().config[BAR0 + 2 * 4] = 1;
    device.open_nic(1500).unwrap();
    assert_eq!(device.state().posted_writes, [(DOORBELLS, 0)]);
}

#[test]
fn open_fails_when_mtu_exceeds_device_mtu() {
    let error = create_device(FEATURE_MTU, 1500, &[]).open_nic(9000).err().unwrap();
    assert!(
        matches!(&error, Error::Unsupported(ValidationError::OutOfRange { value: 9000, max: 1500, .. })),
        "{error}"
    );
}

#[test]
fn open_negotiates_the_mtu_feature_if_its_buffers_hold_the_devices_mtu() {
    for (device_mtu, mtu, expected) in [(1500, 1500, FEATURE_MTU), (9000, 4000, FEATURE_MTU), (9000, 1500, 0)]
    {
        let device = create_device(FEATURE_MTU, device_mtu, &[]);
        device.open_nic(mtu).unwrap();
        assert_eq!(device.state().model.accepted_features & FEATURE_MTU, expected);
    }
}

#[test]
fn doorbells_use_posted_writes_when_unmapped() {
    let device = create_device(0, 0, &[]);
    let mut nic = device.open_nic(1500).unwrap();
    nic.send_frame(&[0xff; 64]).unwrap();
    assert_eq!(device.state().posted_writes, [(DOORBELLS, 0), (DOORBELLS + 4, 1)]);
}

#[test]
fn open_fails_when_a_doorbell_is_outside_its_bar() {
    let device = create_device(0, 0, &[build_capability(2, 0, 1 << 20)]);
    assert!(matches!(device.open_nic(1500), Err(Error::DeviceProtocol(_))));
}

#[test]
fn capabilities_follow_the_offered_features() {
    for (features, checksums) in [(0, false), (FEATURE_CHECKSUMS, true)] {
        let expected =
            Capabilities { tx_checksum: checksums, rx_checksum: checksums, multicast_filter: false };
        assert_eq!(create_device(features, 0, &[]).open_nic(1500).unwrap().capabilities().unwrap(), expected);
    }
}
