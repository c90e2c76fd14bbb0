//! The bring-up of the 82576 Gigabit Ethernet controller, with a copper PHY.

use lanai_protocol::MacAddr;
use lanai_protocol::intel::i82576::*;
use lanai_protocol::intel::*;

use super::chip::{Chip, InterruptLayout, QueueBlocks, RegisterBits};
use super::registers::{EEPROM_WORD_COUNT, Registers};
use super::semaphore::Semaphores;
use crate::config::Config;
use crate::drivers::express::ExpressSetting;
use crate::{Error, Result};

/// The NIC prefetches descriptors when it has fewer than 8 and the host has at least 1, and writes each back
/// immediately.
const THRESHOLDS: u32 = 8 | 1 << 8 | 1 << 16;
const SEMAPHORES: Semaphores = Semaphores { swsm: SWSM, sw_fw_sync: SW_FW_SYNC, firmware_claim_shift: 16 };

pub(crate) const CHIP: Chip = Chip {
    name: "Intel 82576",
    interrupts: InterruptLayout {
        mode: RegisterBits { offset: GPIE, bits: GPIE_NON_SELECTIVE_CLEAR },
        unmask: EIMS,
        auto_clear: EIAC,
        auto_mask: EIAM,
        interval: RegisterBits { offset: EITR, bits: 0x7ffc },
        locate_vectors: |queue_index| (IVAR + 4 * (queue_index % 8), queue_index >= 8),
    },
    receive_queues: QueueBlocks {
        first_offset: RECEIVE_QUEUES,
        thresholds: THRESHOLDS,
        relaxed_ordering: None,
    },
    send_queues: QueueBlocks { first_offset: SEND_QUEUES, thresholds: THRESHOLDS, relaxed_ordering: None },
    drop_enable: RegisterBits { offset: QUEUE_SRRCTL, bits: SRRCTL_DROP },
    queue_drop_counter: QUEUE_DROP_COUNT,
    drop_counters: [
        ("bad-crc", CRCERRS),
        ("phy-error", RXERRC),
        ("no-buffer", MPC),
        ("runt", RUC),
        ("too-long", ROC),
    ],
    receive_enable: RegisterBits { offset: RCTL, bits: RCTL_ENABLE },
    all_multicast: RegisterBits { offset: RCTL, bits: RCTL_ALL_MULTICAST },
    all_unicast: RCTL_ALL_UNICAST,
    // QEMU's model hashes the ports of TCP over IPv6 only with the second bit, which Linux also sets.
    rss_mode: MRQC_RSS | MRQC_TCP_IPV6_EXTENDED,
    receive_errors: RX_ERRORS,
    context_option: 0,
    reset,
    configure,
    enable_traffic: |registers| {
        registers.modify(RCTL, 0, RCTL_ENABLE)?;
        registers.modify(TCTL, 0, TCTL_ENABLE | TCTL_PAD)
    },
    poll_link: |registers, _| registers.has_bits(STATUS, STATUS_LINK_UP),
};

fn reset(registers: &Registers) -> Result<()> {
    let mask_interrupts = || registers.write(IMC, u32::MAX).and(registers.write(EIMC, u32::MAX));
    mask_interrupts()?;
    registers.write(RCTL, 0)?;
    registers.modify(TCTL, TCTL_ENABLE, 0)?;
    // The reset proceeds even if DMA requests are still pending.
    registers.stop_dma()?;
    raise_completion_timeout(registers)?;
    registers.run_reset(CTRL_RESET)?;
    mask_interrupts()
}

/// Raises the PCIe completion timeout. The default is at most 1 ms, and a completion after the timeout can corrupt
/// data. DMA must be disabled during the change.
fn raise_completion_timeout(registers: &Registers) -> Result<()> {
    let mut control = registers.read(GCR)? & !GCR_RESEND_ON_TIMEOUT;
    match control & (GCR_COMPLETION_TIMEOUT | GCR_CAPABILITY_VERSION_2) {
        0 => control |= GCR_COMPLETION_TIMEOUT_10_MS,
        GCR_CAPABILITY_VERSION_2 => ExpressSetting::COMPLETION_TIMEOUT_16_MS.apply(&**registers.device())?,
        // The platform has chosen a timeout.
        _ => {}
    }
    registers.write(GCR, control)
}

fn configure(registers: &Registers, config: &Config) -> Result<()> {
    if let Some(MacAddr([a, b, c, d, e, f])) = read_alternate_address(registers)? {
        registers.write(RAL, u32::from_le_bytes([a, b, c, d]))?;
        registers.modify(RAH, 0xffff, u32::from_le_bytes([e, f, 0, 0]))?;
    }
    // With flow control, a link partner could pause sends for longer than the watchdog allows.
    registers.modify(CTRL, CTRL_FORCE_SPEED_AND_DUPLEX | CTRL_FLOW_CONTROL, CTRL_SET_LINK_UP)?;
    SEMAPHORES.with_phy(registers, || power_up_phy(registers))?;
    registers.write(RLPML, (config.max_frame_len() + FCS_LEN) as u32)?;
    registers.modify(RXCSUM, 0, RXCSUM_TCP_AND_UDP)?;
    // Intel's drivers disable the parsing of IPv6 extension headers because of a hardware erratum.
    registers.modify(RFCTL, 0, RFCTL_IPV6_EXTENSION_DISABLE)?;
    let long_packets = if config.is_jumbo() { RCTL_LONG_PACKETS } else { 0 };
    registers.write(RCTL, RCTL_BROADCAST | RCTL_STRIP_CRC | long_packets)
}

/// Returns the address that pre-boot software has stored in the EEPROM to override the port's factory address.
fn read_alternate_address(registers: &Registers) -> Result<Option<MacAddr>> {
    /// The EEPROM word that points to the alternate addresses, which are stored in port order.
    const POINTER_INDEX: u32 = 0x37;
    const WORDS_PER_ADDRESS: u32 = 3;
    let pointer = u32::from(registers.read_eeprom_word(EERD, POINTER_INDEX)?);
    let start = pointer + WORDS_PER_ADDRESS * registers.read_port_index()?;
    // An unused pointer is 0 or all ones.
    if pointer == 0 || start + WORDS_PER_ADDRESS >= EEPROM_WORD_COUNT {
        return Ok(None);
    }
    let mut address = MacAddr::default();
    for (bytes, word_index) in address.0.as_chunks_mut().0.iter_mut().zip(start..) {
        *bytes = registers.read_eeprom_word(EERD, word_index)?.to_le_bytes();
    }
    Ok((!address.is_multicast() && address != MacAddr::default()).then_some(address))
}

/// Powers the PHY up, since Linux's driver leaves it powered down. Restarts autonegotiation unless the link is already
/// up with it.
fn power_up_phy(registers: &Registers) -> Result<()> {
    const AUTONEGOTIATION_RESTART: u16 = 1 << 9;
    const POWER_DOWN: u16 = 1 << 11;
    const AUTONEGOTIATION_ENABLE: u16 = 1 << 12;
    let control = access_phy_control(registers, MDIC_READ)?;
    let enabled_control = control & !POWER_DOWN | AUTONEGOTIATION_ENABLE;
    if enabled_control != control || !registers.has_bits(STATUS, STATUS_LINK_UP)? {
        access_phy_control(registers, MDIC_WRITE | u32::from(enabled_control | AUTONEGOTIATION_RESTART))?;
    }
    Ok(())
}

/// Accesses register 0, the control register, of the internal PHY at address 1.
fn access_phy_control(registers: &Registers, request: u32) -> Result<u16> {
    registers.write(MDIC, 1 << MDIC_PHY_SHIFT | request)?;
    match registers.wait_for_bits("the access to the PHY", MDIC, MDIC_READY, MDIC_READY)? {
        reply if reply & MDIC_ERROR != 0 => Err(Error::device_protocol(
            "MDIC after a PHY access",
            format_args!("{reply:#x}"),
            "a clear error bit",
        )),
        reply => Ok(reply as u16),
    }
}
