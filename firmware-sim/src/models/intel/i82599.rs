//! What only the 82599 has.

use lanai_protocol::MacAddr;
use lanai_protocol::intel::i82599::*;
use lanai_protocol::intel::*;
use lanai_protocol::pci::PciId;
use lanai_protocol::pci::msix::Location;

use super::chip::{Alias, BAR0_SIZE, Chip, Layout, MSIX_BAR_SIZE, MSIX_PENDING_OFFSET, Operation};
use super::interrupts::{CauseBits, InterruptLayout, Role};
use super::registers::I82599_REGISTERS;
use super::rx::RxLayout;
use super::settings::{FCS_LEN, RssSettings, Settings, read_addresses, read_bit_table, read_multicast_hash};
use super::sfp::SfpModule;
use super::statistics::{QueueCounts, set_wide_counter};
use crate::device::{ConfigSpace, DeviceContext};
use crate::stats::QueueDirection;
use crate::toolkit::{ReceiveFilter, RegisterFile};

const VECTOR_COUNT: usize = 64;
const MSIX_BAR: u8 = 4;
/// The longest untagged frame, with its FCS, unless jumbo frames are enabled.
const STANDARD_MAX_FRAME_LEN: u32 = 1518;

const LINKS_SPEED_10G: u32 = 3 << 28;
const VLNCTRL: usize = 0x5088;
const VLNCTRL_FILTER: u32 = 1 << 30;
const RTTBCNRC: usize = 0x4984;
const RTTBCNRC_ENABLE: u32 = 1 << 31;
const VFTA: usize = 0xa000;
/// The array of all 128 receive addresses, whose first 16 are also at `RAL`.
const ALL_ADDRESSES: usize = 0xa200;
/// The tables that assign each receive and each send queue to one of the 16 sets of queue counters.
const RQSMR: usize = 0x2300;
const TQSM: usize = 0x8600;

static LAYOUT: Layout = Layout {
    registers: I82599_REGISTERS,
    plain_pages: &[0x1000..0x2000, 0x6000..0x8000, 0xd000..0xe000],
    aliases: &[
        Alias { offsets: 0x2100..0x2140, target: RECEIVE_QUEUES + QUEUE_SRRCTL, target_stride: QUEUE_STRIDE },
        Alias {
            offsets: 0x2200..0x2240,
            target: RECEIVE_QUEUES + QUEUE_DCA_CONTROL,
            target_stride: QUEUE_STRIDE,
        },
        Alias { offsets: ALL_ADDRESSES..ALL_ADDRESSES + 0x80, target: RAL, target_stride: 4 },
    ],
    msix_bar: MSIX_BAR,
    queue_count: 128,
    locate_queue: |direction, index| match direction {
        QueueDirection::Receive if index < 64 => [RECEIVE_QUEUES + index * QUEUE_STRIDE; 2],
        QueueDirection::Receive => [0xd000 + (index - 64) * QUEUE_STRIDE; 2],
        QueueDirection::Send => [SEND_QUEUES + index * QUEUE_STRIDE; 2],
    },
    enabled_queues: &[],
    receive_enable: (RXCTRL, RXCTRL_ENABLE),
    rx: RxLayout { srrctl: QUEUE_SRRCTL, drop_bit: SRRCTL_DROP, strip_vlan_bit: 1 << 30 },
    rx_errors: RX_ERRORS,
    max_frame_len: 15872 - FCS_LEN,
    interrupts: InterruptLayout {
        vector_count: VECTOR_COUNT,
        find_register: find_interrupt_register,
        gpie: GPIE,
        keep_vector_causes_bit: GPIE_OTHER_CLEAR_DISABLE,
        locate_route: |direction, queue| IVAR + 2 * queue + usize::from(direction == QueueDirection::Send),
        other_route: 0xa01,
        masks_other_vector: false,
        locate_eitr: |vector| if vector < 24 { EITR + 4 * vector } else { 0x12300 + 4 * (vector - 24) },
        interval_bits: 0xff8,
        always_cleared: !0xffff,
        queue_causes: [0; 2],
        link_cause: 1 << 20,
    },
    reset_bits: CTRL_RESET | CTRL_LINK_RESET,
    eerd: EERD,
    swsm: SWSM,
    mpc: MPC,
    tsctc: None,
    operations: &[Operation::Reset, Operation::EepromRead],
};

const EEPROM_WORDS: [(u16, u16); 10] = [
    // The firmware block has no link state machine, and points to a patch block of version 6.
    (0x0f, 0x100),
    (0x102, 0),
    (0x104, 0x110),
    (0x117, 6),
    // The list of module types has passive copper on each port, with an empty set-up sequence.
    (0x2b, 0x120),
    (0x121, 3),
    (0x122, 0x130),
    (0x123, 4),
    (0x124, 0x130),
    // Any module is allowed, FCoE is disabled, and the link needs no crosstalk workaround.
    (0x2c, 0x83),
];

fn find_interrupt_register(offset: usize) -> Option<(Role, CauseBits)> {
    const COMBINED: CauseBits = CauseBits { first_vector: 0, vector_bits: 0xffff, other_bits: 0x7fff_0000 };
    let extended = CauseBits { first_vector: 8 * (offset & 4), vector_bits: u32::MAX, other_bits: 0 };
    Some(match offset {
        EICR => (Role::Cause, COMBINED),
        0x808 => (Role::SetCause, COMBINED),
        EIAC => (Role::AutoClear, COMBINED),
        EIMS => (Role::SetMask, COMBINED),
        EIMC => (Role::ClearMask, COMBINED),
        EIAM => (Role::AutoMask, COMBINED),
        0xa90 | 0xa94 => (Role::SetCause, extended),
        0xaa0 | 0xaa4 => (Role::SetMask, extended),
        0xab0 | 0xab4 => (Role::ClearMask, extended),
        0xad0 | 0xad4 => (Role::AutoMask, extended),
        _ => return None,
    })
}

#[derive(Default)]
pub(super) struct I82599 {
    module: SfpModule,
}

fn read_filter(registers: &RegisterFile) -> ReceiveFilter {
    let (fctrl, mcstctrl) = (registers.get(FCTRL), registers.get(MCSTCTRL));
    let is_jumbo = registers.get(HLREG0) & HLREG0_JUMBO != 0;
    let max_len = if is_jumbo { registers.get(MAXFRS) >> 16 } else { STANDARD_MAX_FRAME_LEN };
    ReceiveFilter {
        max_frame_len: (max_len as usize).saturating_sub(FCS_LEN),
        allows_extra_tag: true,
        multicast_hash: (mcstctrl & MCSTCTRL_ENABLE != 0).then(|| read_multicast_hash(registers, mcstctrl)),
        accepts_all_unicast: fctrl & FCTRL_ALL_UNICAST != 0,
        accepts_all_multicast: fctrl & FCTRL_ALL_MULTICAST != 0,
        accepts_broadcast: fctrl & FCTRL_BROADCAST != 0,
        vlans: (registers.get(VLNCTRL) & VLNCTRL_FILTER != 0).then(|| read_bit_table(registers, VFTA)),
        ..read_addresses(registers, ALL_ADDRESSES + 0x80, 112)
    }
}

/// Sums the `counts` of the queues in the 16 counter sets that the table at `map_offset` assigns them to.
fn sum_by_counter_set(
    registers: &RegisterFile,
    map_offset: usize,
    counts: &[QueueCounts],
) -> [QueueCounts; 16] {
    let mut sets = [QueueCounts::default(); 16];
    for (queue, counts) in counts.iter().enumerate() {
        let set = &mut sets[usize::from(registers.span().read::<u8>(map_offset + queue) & 0xf)];
        set.frames += counts.frames;
        set.bytes += counts.bytes;
        set.drops += counts.drops;
    }
    sets
}

impl Chip for I82599 {
    fn layout(&self) -> &'static Layout {
        &LAYOUT
    }

    fn reset(&mut self) {
        *self = I82599::default();
    }

    fn create_config_space(&self, mac: MacAddr) -> ConfigSpace {
        let locate = |offset| Location { bar: MSIX_BAR, offset };
        ConfigSpace::ethernet(IDS[0])
            .with_revision(1)
            .with_subsystem(PciId { vendor: VENDOR_ID, device: 3 })
            .with_bar(0, BAR0_SIZE, false)
            .with_bar(MSIX_BAR, MSIX_BAR_SIZE, false)
            .with_power_management(0x40)
            .with_msi(0x50)
            .with_msix(0x70, VECTOR_COUNT, locate(0), locate(MSIX_PENDING_OFFSET))
            .with_express(0xa0, 2, 8)
            .with_error_reporting_and_serial(mac)
    }

    fn list_eeprom_words(&self, _mac: MacAddr) -> Vec<(u16, u16)> {
        EEPROM_WORDS.into()
    }

    fn read_settings(&self, registers: &RegisterFile) -> Settings {
        let (hlreg0, queue_mode) = (registers.get(HLREG0), registers.get(MRQC) & 0xf);
        let is_rx_enabled = registers.get(RXCTRL) & RXCTRL_ENABLE != 0;
        Settings {
            is_tx_enabled: registers.get(DMATXCTL) & DMATXCTL_ENABLE != 0,
            pads: hlreg0 & HLREG0_PAD != 0,
            is_rx_enabled,
            filter: if is_rx_enabled { read_filter(registers) } else { ReceiveFilter::default() },
            strips_fcs: hlreg0 & HLREG0_STRIP_CRC != 0,
            strips_vlan: false,
            verifies_ip_checksum: true,
            verifies_transport_checksum: true,
            default_buffer_size: 0,
            rss: if queue_mode == MRQC_RSS { RssSettings::read(registers) } else { RssSettings::default() },
            unmodelled_mode: match queue_mode {
                _ if hlreg0 & HLREG0_LOOPBACK != 0 => Some("loopback in HLREG0"),
                _ if registers.get(RTTBCNRC) & RTTBCNRC_ENABLE != 0 => Some("a rate limit in RTTBCNRC"),
                0 | MRQC_RSS => None,
                _ => Some("VMDq or DCB in MRQC"),
            },
        }
    }

    fn handle_write(
        &mut self,
        _context: &DeviceContext,
        registers: &RegisterFile,
        offset: usize,
        value: u32,
    ) -> bool {
        match offset {
            I2CCTL => {
                let (clock, data) = (value & I2CCTL_CLOCK_OUT != 0, value & I2CCTL_DATA_OUT != 0);
                let inputs = (u32::from(clock) * I2CCTL_CLOCK_IN)
                    | (u32::from(self.module.set_outputs(clock, data)) * I2CCTL_DATA_IN);
                registers.set(I2CCTL, value & (I2CCTL_CLOCK_OUT | I2CCTL_DATA_OUT) | inputs);
            }
            // The grant of the EEPROM's pins follows the request.
            EEC => registers.update(EEC, |eec| eec & !0x80 | (value & 0x40) << 1),
            _ => {}
        }
        matches!(offset, RXCTRL | HLREG0 | MAXFRS | RTTBCNRC | DMATXCTL | 0x5000..0x6000 | VFTA..0xa600)
    }

    fn update_link(&mut self, context: &DeviceContext, registers: &RegisterFile) -> bool {
        let is_up = context.link().is_up();
        registers.set(LINKS, LINKS_SPEED_10G | if is_up { LINKS_UP } else { 0 });
        is_up
    }

    fn store_queue_counts(&self, registers: &RegisterFile, received: &[QueueCounts], sent: &[QueueCounts]) {
        let sets = sum_by_counter_set(registers, RQSMR, received).into_iter();
        for (index, (received, sent)) in sets.zip(sum_by_counter_set(registers, TQSM, sent)).enumerate() {
            let offset = index * QUEUE_STRIDE;
            let fcs_len = if registers.get(HLREG0) & HLREG0_STRIP_CRC == 0 { FCS_LEN as u64 } else { 0 };
            registers.set(0x1030 + offset, received.frames as u32);
            set_wide_counter(registers, 0x1034 + offset, received.bytes + fcs_len * received.frames);
            registers.set(QPRDC + offset, received.drops as u32);
            registers.set(0x6030 + offset, sent.frames as u32);
            set_wide_counter(registers, 0x8700 + 8 * index, sent.bytes);
        }
    }
}
