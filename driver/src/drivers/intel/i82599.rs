//! The bring-up of the 82599 10 Gigabit Ethernet controller, with an SFP+ cage.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use lanai_protocol::intel::descriptor::tx;
use lanai_protocol::intel::i82599::*;
use lanai_protocol::intel::*;

use super::chip::{Chip, InterruptLayout, QueueBlocks, RegisterBits};
use super::registers::{EEPROM_WORD_COUNT, Registers};
use super::semaphore::Semaphores;
use super::sfp::{Module, identify_module};
use crate::config::Config;
use crate::{Error, Result};

const SEMAPHORES: Semaphores = Semaphores { swsm: SWSM, sw_fw_sync: SW_FW_SYNC, firmware_claim_shift: 5 };
/// The bit in SW_FW_SYNC for the link registers, which the firmware's link state machine also writes.
const MAC_CLAIM: u32 = 1 << 3;
/// The time for a queue or the loopback to finish its last transfer.
const DRAIN_DELAY: Duration = Duration::from_millis(3);
/// The end of a list in the EEPROM.
const LIST_END: u16 = 0xffff;

pub(crate) const CHIP: Chip = Chip {
    name: "Intel 82599",
    interrupts: InterruptLayout {
        mode: RegisterBits { offset: GPIE, bits: GPIE_OTHER_CLEAR_DISABLE },
        unmask: EIMS,
        auto_clear: EIAC,
        auto_mask: EIAM,
        interval: RegisterBits { offset: EITR, bits: 0xff8 },
        locate_vectors: |queue_index| (IVAR + 4 * (queue_index / 2), queue_index % 2 == 1),
    },
    receive_queues: QueueBlocks {
        first_offset: RECEIVE_QUEUES,
        thresholds: 0,
        relaxed_ordering: Some(RegisterBits { offset: QUEUE_DCA_CONTROL, bits: DCA_RXCTRL_RELAXED_WRITES }),
    },
    send_queues: QueueBlocks {
        first_offset: SEND_QUEUES,
        // The write-back threshold must be 0 for a driver that requests each status.
        thresholds: 32 | 1 << 8,
        relaxed_ordering: Some(RegisterBits { offset: QUEUE_DCA_CONTROL, bits: DCA_TXCTRL_RELAXED_WRITES }),
    },
    drop_enable: RegisterBits { offset: QUEUE_SRRCTL, bits: SRRCTL_DROP },
    queue_drop_counter: QPRDC - RECEIVE_QUEUES,
    drop_counters: [
        ("bad-crc", CRCERRS),
        ("phy-error", ILLERRC),
        ("no-buffer", MPC),
        ("runt", RUC),
        ("too-long", ROC),
    ],
    receive_enable: RegisterBits { offset: RXCTRL, bits: RXCTRL_ENABLE },
    all_multicast: RegisterBits { offset: FCTRL, bits: FCTRL_ALL_MULTICAST },
    all_unicast: FCTRL_ALL_UNICAST,
    rss_mode: MRQC_RSS,
    receive_errors: RX_ERRORS,
    context_option: tx::CHECK_CONTEXT,
    reset,
    configure,
    enable_traffic,
    poll_link,
};

fn reset(registers: &Registers) -> Result<()> {
    registers.write(EIMC, u32::MAX >> 1)?;
    registers.modify(RXCTRL, RXCTRL_ENABLE, 0)?;
    for queue_index in 0..MAX_RSS_QUEUES {
        for first_offset in [RECEIVE_QUEUES, SEND_QUEUES] {
            registers.write(first_offset + queue_index * QUEUE_STRIDE + QUEUE_CONTROL, 0)?;
        }
    }
    registers.flush_and_sleep(DRAIN_DELAY)?;
    // A link reset would interrupt the management firmware's traffic.
    let reset_bit = if registers.has_bits(LINKS, LINKS_UP)? { CTRL_RESET } else { CTRL_LINK_RESET };
    if !registers.stop_dma()? {
        // The first reset stops new requests, and the second clears the effects of late completions.
        discard_pending_sends(registers)?;
        registers.run_reset(reset_bit)?;
    }
    registers.run_reset(reset_bit)?;
    registers.write(EIMC, u32::MAX >> 1)
}

/// Empties the PCIe buffers, with the MAC in loopback so that no partial frame reaches the link.
fn discard_pending_sends(registers: &Registers) -> Result<()> {
    let steps = [(HLREG0, HLREG0_LOOPBACK), (GCR_EXT, GCR_EXT_CLEAR_BUFFERS)];
    for (register, bit) in steps {
        registers.modify(register, 0, bit)?;
        registers.flush_and_sleep(DRAIN_DELAY)?;
    }
    steps.into_iter().rev().try_for_each(|(register, bit)| registers.modify(register, bit, 0))
}

fn configure(registers: &Registers, config: &Config) -> Result<()> {
    registers.wait_for_bits("the loading of the EEPROM", EEC, EEC_AUTO_READ_DONE, EEC_AUTO_READ_DONE)?;
    registers.wait_for_bits(
        "the DMA initialization",
        RDRXCTL,
        RDRXCTL_DMA_INIT_DONE,
        RDRXCTL_DMA_INIT_DONE,
    )?;
    registers.modify(CTRL_EXT, 0, CTRL_EXT_NO_SNOOP_DISABLE)?;
    // A previous driver's addresses may have survived the reset.
    (1..RECEIVE_ADDRESS_COUNT).try_for_each(|index| registers.write(RAH_TABLE + 8 * index, 0))?;
    registers.write(MCSTCTRL, MCSTCTRL_ENABLE)?;
    registers.write(FCTRL, FCTRL_BROADCAST)?;
    // With flow control, a link partner could pause sends for longer than the watchdog allows.
    registers.write(MFLCN, MFLCN_DISCARD_PAUSE)?;
    // Without traffic classes, the first packet buffer gets all the memory.
    for (register, kib) in [(RXPBSIZE, 512), (TXPBSIZE, 160)] {
        registers.write_table(register, [kib << 10, 0, 0, 0, 0, 0, 0, 0])?;
    }
    registers.write(MAXFRS, ((config.max_frame_len() + FCS_LEN) as u32) << 16)?;
    registers.modify(HLREG0, 0, HLREG0_INSERT_CRC | HLREG0_STRIP_CRC | HLREG0_JUMBO | HLREG0_PAD)?;
    registers.modify(RDRXCTL, RDRXCTL_RSC_FIRST_SIZE, RDRXCTL_STRIP_CRC | RDRXCTL_REQUIRED)?;
    registers.write(DTXMXSZRQ, 0xfff)?;
    registers.modify(DMATXCTL, 0, DMATXCTL_ENABLE)
}

/// Enables receiving. A frame that arrives at that moment can hang the DMA unit, so the security block, which precedes
/// it, is stopped meanwhile.
fn enable_traffic(registers: &Registers) -> Result<()> {
    registers.modify(SECRXCTRL, 0, SECRXCTRL_STOP)?;
    // Under heavy traffic the block may never report that it is empty.
    if let Err(error) =
        registers.wait_for_bits("the security block", SECRXSTAT, SECRXSTAT_READY, SECRXSTAT_READY)
    {
        log::debug!("{}: {error}", registers.device().name());
    }
    registers.modify(RXCTRL, 0, RXCTRL_ENABLE)?;
    registers.modify(SECRXCTRL, SECRXCTRL_STOP, 0)
}

/// Sets the link up for the module, if that has not been done, and returns whether the link is up.
fn poll_link(registers: &Registers, is_module_set_up: &AtomicBool) -> Result<bool> {
    /// The EEPROM word of capabilities, and its bit for a board whose empty cage cannot report a link.
    const CAPABILITIES_INDEX: u32 = 0x2c;
    const NO_CROSSTALK: u16 = 1 << 7;
    if !is_module_set_up.swap(true, Relaxed) {
        let result = set_up_module(registers);
        is_module_set_up.store(matches!(result, Ok(true)), Relaxed);
        if !result? {
            return Ok(false);
        }
    }
    // LINKS latches a loss of the link until it is read.
    registers.read(LINKS)?;
    Ok(registers.has_bits(LINKS, LINKS_UP)?
        && (registers.has_bits(ESDP, ESDP_MODULE_PRESENT)?
            || registers.read_eeprom_word(EERD, CAPABILITIES_INDEX)? & NO_CROSSTALK != 0))
}

/// Configures the analog front end and the link for the module in the cage. Returns `false` if there is none.
fn set_up_module(registers: &Registers) -> Result<bool> {
    if registers.has_bits(MMNGC, MMNGC_VETO)? {
        return Ok(true);
    }
    let Some(module) = SEMAPHORES.with_phy(registers, || identify_module(registers))? else {
        return Ok(false);
    };
    let (link_mode, rate_select) = match module {
        Module::Limiting1G => (AUTOC_LINK_MODE_1G_AUTONEGOTIATED, 0),
        Module::PassiveCable | Module::Limiting10G => (AUTOC_LINK_MODE_10G_SERIAL, ESDP_RATE_SELECT),
    };
    let sequence_index = find_analog_sequence(registers, module)?;
    SEMAPHORES.with_claim(registers, MAC_CLAIM, || {
        for word_index in sequence_index..EEPROM_WORD_COUNT {
            match registers.read_eeprom_word(EERD, word_index)? {
                LIST_END => break,
                word => registers.write(CORECTL, word.into())?,
            }
        }
        restart_link(registers, link_mode)
    })?;
    // Linux's driver leaves the laser off.
    registers.modify(ESDP, ESDP_LASER_OFF | ESDP_RATE_SELECT, ESDP_RATE_SELECT_IS_OUTPUT | rate_select)?;
    Ok(true)
}

/// Returns the EEPROM index of the CORECTL values for `module` on this port.
fn find_analog_sequence(registers: &Registers, module: Module) -> Result<u32> {
    /// The word that points to the pairs of a module type and a pointer. Each block starts with a length word.
    const LIST_POINTER_INDEX: u32 = 0x2b;
    let read_pointer = |word_index| {
        let pointer = registers.read_eeprom_word(EERD, word_index)?;
        Ok::<_, Error>((pointer != 0 && pointer != LIST_END).then_some(u32::from(pointer) + 1))
    };
    let module_type = if module == Module::PassiveCable { 3 } else { 5 } + registers.read_port_index()?;
    let list_start = read_pointer(LIST_POINTER_INDEX)?.unwrap_or(EEPROM_WORD_COUNT);
    let mut sequence_index = None;
    for word_index in (list_start..EEPROM_WORD_COUNT).step_by(2) {
        match registers.read_eeprom_word(EERD, word_index)? {
            LIST_END => break,
            listed_type if u32::from(listed_type) != module_type => continue,
            _ => sequence_index = read_pointer(word_index + 1)?,
        }
        break;
    }
    let expected = "a type for which the NIC's EEPROM has settings";
    sequence_index.ok_or_else(|| Error::unsupported("the SFP+ module", format_args!("{module:?}"), expected))
}

/// Selects `link_mode`. The link's pipeline resets only if the mode changes during a restart, so another mode is
/// selected first.
fn restart_link(registers: &Registers, link_mode: u32) -> Result<()> {
    const OTHER_MODE_BIT: u32 = 4 << 13;
    registers.modify(AUTOC2, AUTOC2_LINK_DISABLE | AUTOC2_SERIAL_MODE, AUTOC2_SERIAL_MODE_SFI)?;
    let control =
        registers.read(AUTOC)? & !(AUTOC_LINK_MODE | AUTOC_1G_BACKPLANE) | link_mode | AUTOC_RESTART;
    registers.write(AUTOC, control ^ OTHER_MODE_BIT)?;
    registers.flush_and_sleep(Duration::from_millis(4))?;
    let has_restarted = || Ok(registers.has_bits(ANLP1, ANLP1_STATE)?.then_some(()));
    registers.poll_until("the restart of the link", has_restarted).and(registers.write(AUTOC, control))
}
