//! The configuration space and the register table. Each virtio structure has one page of BAR 0.

use std::ops::Range;

use lanai_protocol::pci::{PciId, msix};
use lanai_protocol::virtio::control::{BASIC_HASH_TYPES, RSS_KEY_LEN, RSS_TABLE_LEN};
use lanai_protocol::virtio::pci::{Capability, ID, NO_VECTOR, Structure, common, config};
use zerocopy::IntoBytes;

use crate::device::{ConfigSpace, Register};

pub(super) const MAX_PAIR_COUNT: usize = 8;
/// The receive and send queues, and the control queue.
pub(super) const QUEUE_COUNT: usize = 2 * MAX_PAIR_COUNT + 1;
/// One vector for each queue, and one for configuration changes.
pub(super) const VECTOR_COUNT: usize = QUEUE_COUNT + 1;
pub(super) const MAX_QUEUE_SIZE: u16 = 1024;

pub(super) const ISR: usize = 0x1000;
pub(super) const CONFIG: usize = 0x2000;
pub(super) const NOTIFY: usize = 0x3000;
pub(super) const BAR_SIZE: usize = 0x4000;
#[expect(clippy::single_range_in_vec_init, reason = "this is a list of ranges")]
pub(super) const PLAIN_PAGES: &[Range<usize>] = &[NOTIFY..BAR_SIZE];
/// Each doorbell has its own cache line.
pub(super) const NOTIFY_STRIDE: usize = 64;
/// The value of a doorbell that has not been written since the device last read it.
pub(super) const NO_KICK: u16 = 0xffff;

pub(super) const MSIX_BAR: u8 = 2;
pub(super) const MSIX_BAR_SIZE: usize = 0x1000;
const SPEED_MBPS: u64 = 10_000;

const fn declare_u16(name: &'static str, offset: usize) -> Register {
    Register::new(name, offset).width(2)
}

/// The registers of BAR 0.
pub(crate) const REGISTERS: &[Register] = &[
    Register::new("DEVICE_FEATURE_SELECT", common::DEVICE_FEATURE_SELECT),
    Register::new("DEVICE_FEATURE", common::DEVICE_FEATURE).read_only(),
    Register::new("DRIVER_FEATURE_SELECT", common::DRIVER_FEATURE_SELECT),
    Register::new("DRIVER_FEATURE", common::DRIVER_FEATURE),
    declare_u16("CONFIG_MSIX_VECTOR", common::CONFIG_MSIX_VECTOR).reset_to(NO_VECTOR as u64),
    declare_u16("NUM_QUEUES", common::NUM_QUEUES).read_only().reset_to(QUEUE_COUNT as u64),
    Register::new("DEVICE_STATUS", common::DEVICE_STATUS).width(1),
    Register::new("CONFIG_GENERATION", common::CONFIG_GENERATION).width(1).read_only(),
    declare_u16("QUEUE_SELECT", common::QUEUE_SELECT),
    declare_u16("QUEUE_SIZE", common::QUEUE_SIZE),
    declare_u16("QUEUE_MSIX_VECTOR", common::QUEUE_MSIX_VECTOR),
    declare_u16("QUEUE_ENABLE", common::QUEUE_ENABLE),
    declare_u16("QUEUE_NOTIFY_OFF", common::QUEUE_NOTIFY_OFF).read_only(),
    Register::new("QUEUE_DESC", common::QUEUE_DESC).width(8),
    Register::new("QUEUE_DRIVER", common::QUEUE_DRIVER).width(8),
    Register::new("QUEUE_DEVICE", common::QUEUE_DEVICE).width(8),
    declare_u16("QUEUE_NOTIFY_DATA", common::QUEUE_NOTIFY_DATA).read_only(),
    declare_u16("QUEUE_RESET", common::QUEUE_RESET).write_only(),
    Register::new("ISR", ISR).width(1).clear_on_read(),
    Register::new("MAC", CONFIG + config::MAC).width(1).array(6, 1).read_only(),
    declare_u16("STATUS", CONFIG + config::STATUS).read_only(),
    declare_u16("MAX_VIRTQUEUE_PAIRS", CONFIG + config::MAX_VIRTQUEUE_PAIRS)
        .read_only()
        .reset_to(MAX_PAIR_COUNT as u64),
    declare_u16("MTU", CONFIG + config::MTU).unmodelled(),
    Register::new("SPEED", CONFIG + config::SPEED).read_only().reset_to(SPEED_MBPS),
    Register::new("DUPLEX", CONFIG + config::DUPLEX).width(1).read_only().reset_to(1),
    Register::new("RSS_MAX_KEY_SIZE", CONFIG + config::RSS_MAX_KEY_SIZE)
        .width(1)
        .read_only()
        .reset_to(RSS_KEY_LEN as u64),
    declare_u16("RSS_MAX_INDIRECTION_TABLE_LENGTH", CONFIG + config::RSS_MAX_INDIRECTION_TABLE_LENGTH)
        .read_only()
        .reset_to(RSS_TABLE_LEN as u64),
    Register::new("SUPPORTED_HASH_TYPES", CONFIG + config::SUPPORTED_HASH_TYPES)
        .read_only()
        .reset_to(BASIC_HASH_TYPES as u64),
    declare_u16("NOTIFY", NOTIFY).array(QUEUE_COUNT, NOTIFY_STRIDE).reset_to(NO_KICK as u64),
];

pub(super) fn create_config_space() -> ConfigSpace {
    let locate = |offset| msix::Location { bar: MSIX_BAR, offset };
    let mut space = ConfigSpace::ethernet(ID)
        // The revision and the subsystem ID keep legacy drivers from binding (4.1.2.1).
        .with_revision(1)
        .with_subsystem(PciId { device: 0x1100, ..ID })
        .with_bar(0, BAR_SIZE, false)
        .with_bar32(MSIX_BAR, MSIX_BAR_SIZE)
        .with_power_management(0x40)
        .with_msix(0x48, VECTOR_COUNT, locate(0), locate(MSIX_BAR_SIZE / 2))
        .with_express(0x54, 2, 8);
    for (capability_offset, structure, offset, len) in [
        (0x90, Structure::Common, 0, common::LEN),
        (0xa4, Structure::Isr, ISR, 1),
        (0xb8, Structure::Device, CONFIG, config::LEN),
        (0xcc, Structure::Notification, NOTIFY, BAR_SIZE - NOTIFY),
    ] {
        let capability = Capability {
            structure: structure as u8,
            offset: (offset as u32).into(),
            len: (len as u32).into(),
            notify_stride: (if structure == Structure::Notification { NOTIFY_STRIDE as u32 } else { 0 })
                .into(),
            ..Capability::default()
        };
        space = space.with_vendor_capability(capability_offset, capability.as_bytes());
    }
    space
}
