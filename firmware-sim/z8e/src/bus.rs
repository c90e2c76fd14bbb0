//! The processor's address space: SRAM, and the special registers of the peripherals.

use crate::copy::CopyEngine;
use crate::dispatcher::Dispatcher;
use crate::ethernet::EthernetPort;
use crate::fault::FaultCause;
use crate::host::Host;
use crate::instruction::Width;
use crate::jtag::Jtag;
use crate::pcie::PciePort;
use crate::registers::{BASE_ADDRESS, REGISTER_COUNT, SpecialRegister, Status};
use crate::sram::{SRAM_SIZE, Sram};
use crate::timers::{TimerSet, Timers, read_clock};

/// Loads from this many bytes after the SRAM return 0. The vendor's RSS images make such loads, and discard the result.
const OVERREAD_LEN: usize = 1 << 16;
/// The value of a credit limit that is initialised, with unlimited headers and data.
const UNLIMITED_CREDIT: u32 = 0xc100_4000;
/// The bit of [`SpecialRegister::PortEnables`] for the Ethernet port.
const ETHERNET_ENABLE: u32 = 1 << 24;
/// The processor's run ends early after the engines and ports have moved this many bytes, which bounds its duration.
const MAX_BYTES_PER_RUN: usize = 256 << 10;

/// Everything on the chip except the processor and the SRAM.
pub(crate) struct Peripherals {
    pub(crate) ethernet: EthernetPort,
    pub(crate) pcie: PciePort,
    pub(crate) timers: Timers,
    dispatcher: Dispatcher,
    copy_engine: CopyEngine,
    jtag: Jtag,
    /// The value that each special register stores. Those with a behaviour of their own ignore it.
    stored_values: [u32; REGISTER_COUNT],
    activity: Activity,
}

/// A record of the processor's accesses to the peripherals, for idle-loop detection and for its budget.
#[derive(Clone, Copy, Default)]
pub(crate) struct Activity {
    /// An access has changed the state of an engine or a port, or has read the time.
    pub(crate) has_side_effect: bool,
    pub(crate) started_timers: TimerSet,
    pub(crate) moved_bytes: usize,
}

impl Peripherals {
    pub(crate) fn new() -> Peripherals {
        Peripherals {
            ethernet: EthernetPort::new(),
            pcie: PciePort::new(),
            timers: Timers::new(),
            dispatcher: Dispatcher::new(),
            copy_engine: CopyEngine::default(),
            jtag: Jtag::default(),
            stored_values: [0; REGISTER_COUNT],
            activity: Activity::default(),
        }
    }

    pub(crate) fn stored_values(&self) -> &[u32; REGISTER_COUNT] {
        &self.stored_values
    }

    pub(crate) fn set_stored_value(&mut self, register: SpecialRegister, value: u32) {
        self.stored_values[register as usize] = value;
    }

    pub(crate) fn activity(&self) -> Activity {
        self.activity
    }

    pub(crate) fn take_activity(&mut self) -> Activity {
        std::mem::take(&mut self.activity)
    }

    #[inline]
    pub(crate) fn status(&self, cycle: u64) -> Status {
        let timers = u32::from(self.timers.expired_at(cycle)) << Status::TIMERS.bits().trailing_zeros();
        self.ethernet.status() | self.pcie.status() | Status::from_bits_retain(timers)
    }

    /// Returns the value of `register` at `cycle`, without the side effect of a read.
    #[inline(always)]
    pub(crate) fn peek(&self, register: SpecialRegister, cycle: u64) -> u32 {
        use SpecialRegister::*;
        match register {
            EthernetWaiting => self.ethernet.waiting_register(),
            EthernetDrops => self.ethernet.drop_count().into(),
            EthernetLimit => self.ethernet.limit(),
            EthernetSent => self.ethernet.sent_count().into(),
            PcieWaiting => self.pcie.waiting_register(),
            PcieSent => u32::from(self.pcie.sent_count()) << 16,
            PcieAcknowledged => self.pcie.acknowledged_sequence().into(),
            PcieChecksum => u32::from(self.pcie.oldest_checksum().0) << 16,
            PostedCredit | NonPostedCredit | CompletionCredit => UNLIMITED_CREDIT,
            SecondRingWaiting | PcieErrors => 0,
            Crc => self.copy_engine.crc(),
            Jtag => self.jtag.read(),
            Timer0 | Timer1 | Timer2 | Watchdog => self.timers.remaining_ticks(timer_index(register), cycle),
            CycleCounter => cycle as u32,
            Clock => read_clock(cycle),
            Status => self.status(cycle).bits(),
            _ => self.stored_values[register as usize],
        }
    }

    #[inline]
    fn read(&mut self, index: u8, cycle: u64) -> u32 {
        use SpecialRegister::*;
        let Some(register) = SpecialRegister::from_repr(index) else {
            return self.stored_values[usize::from(index) % REGISTER_COUNT];
        };
        let value = self.peek(register, cycle);
        match register {
            EthernetDrops if value != 0 => self.ethernet.clear_drop_count(),
            PcieChecksum => self.pcie.remove_checksum(),
            Timer0 | Timer1 | Timer2 | Watchdog if value != 0 => {}
            CycleCounter | Clock => {}
            _ => return value,
        }
        self.activity.has_side_effect = true;
        value
    }

    /// Selects the event for the state word `state`.
    #[inline(never)]
    pub(crate) fn dispatch(&mut self, state: u32, cycle: u64) {
        self.timers.collect_expired(cycle);
        let event = self.dispatcher.select_event(self.status(cycle).bits(), state);
        self.stored_values[SpecialRegister::Dispatch as usize] = (4 * event) << 16;
    }
}

fn timer_index(register: SpecialRegister) -> usize {
    register as usize - SpecialRegister::Timer0 as usize
}

/// Returns the index of the special register at `address`, and the shift and the mask of the accessed bytes.
#[inline(always)]
fn decode_address(address: u32, width: Width) -> (u8, u32, u32) {
    let bit_count = 8 * width as u32;
    let shift = 32 - bit_count - 8 * (address & (4 - width as u32));
    ((address >> 3) as u8 % REGISTER_COUNT as u8, shift, u32::MAX >> (32 - bit_count))
}

/// What the processor can reach during one run.
pub(crate) struct Bus<'a> {
    pub(crate) sram: Sram<'a>,
    pub(crate) peripherals: &'a mut Peripherals,
    pub(crate) host: &'a mut dyn Host,
}

impl Bus<'_> {
    /// Returns whether the engines and ports have done so much work that the run must end.
    #[inline]
    pub(crate) fn must_yield(&self) -> bool {
        self.peripherals.activity.moved_bytes > MAX_BYTES_PER_RUN
    }

    /// Counts other work towards [`Bus::must_yield`], as the equivalent of moving `byte_count` bytes.
    pub(crate) fn add_work(&mut self, byte_count: usize) {
        self.peripherals.activity.moved_bytes += byte_count;
    }

    /// Returns the zero-extended value at `address`, which is outside the SRAM.
    #[inline(never)]
    pub(crate) fn load_special(&mut self, address: u32, width: Width, cycle: u64) -> Result<u32, FaultCause> {
        if address < BASE_ADDRESS {
            let is_overread = (address as usize) < SRAM_SIZE + OVERREAD_LEN;
            return if is_overread { Ok(0) } else { Err(FaultCause::WildLoad(address)) };
        }
        let (index, shift, mask) = decode_address(address, width);
        Ok(self.peripherals.read(index, cycle) >> shift & mask)
    }

    /// Stores the low bytes of `value` at `address`, which is outside the SRAM. Returns whether that has completed a
    /// copy, which may have changed code.
    #[inline(never)]
    pub(crate) fn store_special(
        &mut self,
        address: u32,
        width: Width,
        value: u32,
        cycle: u64,
    ) -> Result<bool, FaultCause> {
        if address < BASE_ADDRESS {
            return Err(FaultCause::WildStore(address));
        }
        let (index, shift, mask) = decode_address(address, width);
        let stored = &mut self.peripherals.stored_values[usize::from(index)];
        *stored = *stored & !(mask << shift) | (value & mask) << shift;
        let word = *stored;
        let Some(register) = SpecialRegister::from_repr(index) else { return Ok(false) };
        self.write(register, word, value, cycle)?;
        Ok(register == SpecialRegister::Copy && self.peripherals.copy_engine.is_idle())
    }

    /// Applies a write of `value`, after which `register` stores `word`.
    #[inline]
    fn write(
        &mut self,
        register: SpecialRegister,
        word: u32,
        value: u32,
        cycle: u64,
    ) -> Result<(), FaultCause> {
        use SpecialRegister::*;
        let sram = self.sram;
        let Peripherals { ethernet, pcie, timers, dispatcher, copy_engine, jtag, stored_values, activity } =
            self.peripherals;
        match register {
            EthernetWaiting => ethernet.consume_frame(),
            EthernetSend => {
                activity.moved_bytes += ethernet.write_send_register(word, sram, pcie.buffer(), self.host)?
            }
            EthernetSent => ethernet.acknowledge_sent_frame(),
            PcieWaiting => pcie.consume_record(),
            PcieSend => {
                activity.moved_bytes += pcie.write_send_register(word, sram, ethernet.buffer(), self.host)?
            }
            PcieSent => pcie.acknowledge_sent_packet(),
            PcieSetting => pcie.write_setting(word),
            Copy => activity.moved_bytes += copy_engine.write(word, sram, pcie.buffer())?,
            Crc => copy_engine.set_crc(word),
            CrcByte => copy_engine.update_crc(&[value as u8]),
            CrcHalf => copy_engine.update_crc(&(value as u16).to_be_bytes()),
            CrcWord => copy_engine.update_crc(&value.to_be_bytes()),
            EventStore => {
                let masks = [EventStatusSet, EventStatusClear, EventStateSet, EventStateClear];
                dispatcher.define_event(word, masks.map(|mask| stored_values[mask as usize]));
                activity.moved_bytes += size_of::<Dispatcher>();
            }
            Jtag => jtag.write(word),
            // Repeating one of the remaining writes changes nothing, so they can be part of an idle loop.
            _ => {
                match register {
                    EthernetLimit => ethernet.set_limit(word),
                    PcieLimit => pcie.set_limit(sram, word),
                    PortEnables => ethernet.set_enabled(word & ETHERNET_ENABLE != 0),
                    Status if word & self::Status::LINK_WAS_DOWN.bits() != 0 => {
                        ethernet.acknowledge_link_down()
                    }
                    Dispatch => self.peripherals.dispatch(word, cycle),
                    Timer0 | Timer1 | Timer2 | Watchdog => {
                        timers.start(timer_index(register), cycle, word);
                        activity.started_timers |= 1 << timer_index(register);
                    }
                    _ => {}
                }
                return Ok(());
            }
        }
        activity.has_side_effect = true;
        Ok(())
    }
}
