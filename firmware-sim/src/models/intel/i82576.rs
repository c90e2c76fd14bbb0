//! What only the 82576 has.

use lanai_protocol::MacAddr;
use lanai_protocol::intel::i82576::*;
use lanai_protocol::intel::*;
use lanai_protocol::pci::msix::Location;

use super::chip::{BAR0_SIZE, Chip, Layout, MSIX_BAR_SIZE, MSIX_PENDING_OFFSET, Operation};
use super::interrupts::{CauseBits, InterruptLayout, Role};
use super::phy::Phy;
use super::registers::I82576_REGISTERS;
use super::rx::RxLayout;
use super::settings::{FCS_LEN, RssSettings, Settings, read_addresses, read_bit_table, read_multicast_hash};
use super::statistics::QueueCounts;
use crate::device::{ConfigSpace, DeviceContext};
use crate::stats::QueueDirection;
use crate::toolkit::{ReceiveFilter, RegisterFile};

const VECTOR_COUNT: usize = 25;
const MSIX_BAR: u8 = 3;
/// The longest frame, with its FCS and any VLAN tag, unless long packets are enabled.
const STANDARD_MAX_FRAME_LEN: u32 = 1522;

const CTRL_STRIP_VLAN: u32 = 1 << 30;
const CTRL_PHY_RESET: u32 = 1 << 31;
/// Full duplex at 1000 Mb/s.
const STATUS_SPEED_AND_DUPLEX: u32 = 0x81;
const EECD: usize = 0x10;
const RCTL_LOOPBACK: u32 = 3 << 6;
const RCTL_MULTICAST_OFFSET_SHIFT: u32 = 12;
const RCTL_BUFFER_SIZE_SHIFT: u32 = 16;
const RCTL_FILTER_VLANS: u32 = 1 << 18;
const RXCSUM_IP: u32 = 1 << 8;
const VFTA: usize = 0x5600;

static LAYOUT: Layout = Layout {
    registers: I82576_REGISTERS,
    plain_pages: &[0x2000..0x4000, 0xc000..0xd000, 0xe000..0xf000],
    aliases: &[],
    msix_bar: MSIX_BAR,
    queue_count: 16,
    locate_queue,
    enabled_queues: &[RECEIVE_QUEUES, SEND_QUEUES, 0x2800, 0x3800],
    receive_enable: (RCTL, RCTL_ENABLE),
    rx: RxLayout { srrctl: QUEUE_SRRCTL, drop_bit: SRRCTL_DROP, strip_vlan_bit: 0 },
    rx_errors: RX_ERRORS,
    max_frame_len: 9728 - FCS_LEN,
    interrupts: InterruptLayout {
        vector_count: VECTOR_COUNT,
        find_register: find_interrupt_register,
        gpie: GPIE,
        keep_vector_causes_bit: 0,
        locate_route: |direction, queue| {
            IVAR + 4 * (queue % 8) + 2 * (queue / 8) + usize::from(direction == QueueDirection::Send)
        },
        other_route: 0x1741,
        masks_other_vector: true,
        locate_eitr: |vector| EITR + 4 * vector,
        interval_bits: 0x7ffc,
        always_cleared: 0,
        queue_causes: [1 << 7, 1],
        link_cause: 1 << 2,
    },
    reset_bits: CTRL_RESET,
    eerd: EERD,
    swsm: SWSM,
    mpc: MPC,
    tsctc: Some(0x40f8),
    operations: &[Operation::Reset, Operation::EepromRead, Operation::PhyAccess],
};

/// The first four queues also have the addresses of the 82575.
fn locate_queue(direction: QueueDirection, index: usize) -> [usize; 2] {
    let (first, first_alias) = match direction {
        QueueDirection::Receive => (RECEIVE_QUEUES, 0x2800),
        QueueDirection::Send => (SEND_QUEUES, 0x3800),
    };
    let block = first + index * QUEUE_STRIDE;
    [block, if index < 4 { first_alias + index * 0x100 } else { block }]
}

fn find_interrupt_register(offset: usize) -> Option<(Role, CauseBits)> {
    const VECTORS: CauseBits =
        CauseBits { first_vector: 0, vector_bits: (1 << VECTOR_COUNT) - 1, other_bits: 0 };
    const OTHER: CauseBits = CauseBits { first_vector: 0, vector_bits: 0, other_bits: u32::MAX >> 1 };
    Some(match offset {
        0x00c0 | 0x1500 => (Role::Cause, OTHER),
        0x00c8 | 0x1504 => (Role::SetCause, OTHER),
        0x00d0 | 0x1508 => (Role::SetMask, OTHER),
        0x00d8 | IMC => (Role::ClearMask, OTHER),
        0x00e0 | 0x1510 => (Role::AutoMask, OTHER),
        0x1580 => (Role::Cause, VECTORS),
        0x1520 => (Role::SetCause, VECTORS),
        EIMS => (Role::SetMask, VECTORS),
        EIMC => (Role::ClearMask, VECTORS),
        EIAC => (Role::AutoClear, VECTORS),
        EIAM => (Role::AutoMask, VECTORS),
        _ => return None,
    })
}

#[derive(Default)]
pub(super) struct I82576 {
    phy: Phy,
}

fn read_filter(registers: &RegisterFile) -> ReceiveFilter {
    let rctl = registers.get(RCTL);
    let max_len = if rctl & RCTL_LONG_PACKETS != 0 { registers.get(RLPML) } else { STANDARD_MAX_FRAME_LEN };
    ReceiveFilter {
        max_frame_len: (max_len as usize).saturating_sub(FCS_LEN),
        multicast_hash: Some(read_multicast_hash(registers, rctl >> RCTL_MULTICAST_OFFSET_SHIFT)),
        accepts_all_unicast: rctl & RCTL_ALL_UNICAST != 0,
        accepts_all_multicast: rctl & RCTL_ALL_MULTICAST != 0,
        accepts_broadcast: rctl & RCTL_BROADCAST != 0,
        vlans: (rctl & RCTL_FILTER_VLANS != 0).then(|| read_bit_table(registers, VFTA)),
        ..read_addresses(registers, 0x54e0, 8)
    }
}

impl Chip for I82576 {
    fn layout(&self) -> &'static Layout {
        &LAYOUT
    }

    fn reset(&mut self) {
        *self = I82576::default();
    }

    fn create_config_space(&self, mac: MacAddr) -> ConfigSpace {
        let locate = |offset| Location { bar: MSIX_BAR, offset };
        ConfigSpace::ethernet(IDS[0])
            .with_revision(1)
            .with_bar32(0, BAR0_SIZE)
            .with_bar32(MSIX_BAR, MSIX_BAR_SIZE)
            .with_power_management(0x40)
            .with_msi(0x50)
            .with_msix(0x70, VECTOR_COUNT, locate(0), locate(MSIX_PENDING_OFFSET))
            .with_express(0xa0, 1, 4)
            .with_error_reporting_and_serial(mac)
    }

    fn list_eeprom_words(&self, mac: MacAddr) -> Vec<(u16, u16)> {
        (0..).zip(mac.0.as_chunks().0.iter().copied().map(u16::from_le_bytes)).collect()
    }

    fn read_settings(&self, registers: &RegisterFile) -> Settings {
        let (rctl, tctl, rxcsum) = (registers.get(RCTL), registers.get(TCTL), registers.get(RXCSUM));
        let (is_rx_enabled, queue_mode) =
            (rctl & RCTL_ENABLE != 0 && self.phy.is_powered(), registers.get(MRQC) & 7);
        Settings {
            is_tx_enabled: tctl & TCTL_ENABLE != 0 && self.phy.is_powered(),
            pads: tctl & TCTL_PAD != 0,
            is_rx_enabled,
            filter: if is_rx_enabled { read_filter(registers) } else { ReceiveFilter::default() },
            strips_fcs: rctl & RCTL_STRIP_CRC != 0,
            strips_vlan: registers.get(CTRL) & CTRL_STRIP_VLAN != 0,
            verifies_ip_checksum: rxcsum & RXCSUM_IP != 0,
            verifies_transport_checksum: rxcsum & RXCSUM_TCP_AND_UDP != 0,
            default_buffer_size: 2048 >> (rctl >> RCTL_BUFFER_SIZE_SHIFT & 3),
            rss: if queue_mode == MRQC_RSS { RssSettings::read(registers) } else { RssSettings::default() },
            unmodelled_mode: match queue_mode {
                _ if rctl & RCTL_LOOPBACK != 0 => Some("loopback in RCTL"),
                0 | MRQC_RSS => None,
                _ => Some("VMDq in MRQC"),
            },
        }
    }

    fn handle_write(
        &mut self,
        context: &DeviceContext,
        registers: &RegisterFile,
        offset: usize,
        value: u32,
    ) -> bool {
        let was_powered = self.phy.is_powered();
        match offset {
            CTRL if value & CTRL_PHY_RESET != 0 => self.phy = Phy::default(),
            MDIC => registers.set(MDIC, self.phy.execute_access(context, value)),
            // The grant of the EEPROM's pins follows the request.
            EECD => registers.update(EECD, |eecd| eecd & !0x80 | (value & 0x40) << 1),
            _ => {}
        }
        matches!(offset, CTRL | RCTL | TCTL | 0x5000..0x5b00 | RETA..0x5cb0)
            || was_powered != self.phy.is_powered()
    }

    fn update_link(&mut self, context: &DeviceContext, registers: &RegisterFile) -> bool {
        let is_up = context.link().is_up() && self.phy.is_powered();
        registers.set(STATUS, STATUS_SPEED_AND_DUPLEX | if is_up { STATUS_LINK_UP } else { 0 });
        is_up
    }

    fn store_queue_counts(&self, registers: &RegisterFile, received: &[QueueCounts], _sent: &[QueueCounts]) {
        for (index, counts) in received.iter().enumerate() {
            for block in locate_queue(QueueDirection::Receive, index) {
                registers.set(block + QUEUE_DROP_COUNT, counts.drops as u32);
            }
        }
    }
}
