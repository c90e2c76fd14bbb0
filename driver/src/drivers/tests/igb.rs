//! The 82576 driver. Offsets and bits are written out, so that the tests do not share the driver's constants.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::mock::{MockDevice, RegisterModel};
use crate::{Error, MacAddr};

const CTRL: usize = 0x0000;
const STATUS: usize = 0x0008;
const EERD: usize = 0x0014;
const MDIC: usize = 0x0020;
const RCTL: usize = 0x0100;
const RFCTL: usize = 0x5008;
const RAL: usize = 0x5400;
const RAH: usize = 0x5404;
const GCR: usize = 0x5b00;
const SWSM: usize = 0x5b50;
const SW_FW_SYNC: usize = 0x5b5c;
const RDT: usize = 0xc018;
const TDT: usize = 0xe018;
const DEVICE_CONTROL_2: usize = 0x40 + 0x28;
const FACTORY_ADDRESS: MacAddr = MacAddr([2, 0, 0, 0, 0, 1]);

#[derive(Default)]
pub(super) struct Igb {
    registers: BTreeMap<usize, u64>,
    eeprom: BTreeMap<u64, u16>,
    /// RFCTL at the moment that receiving was enabled.
    rfctl_at_enable: u64,
}

impl RegisterModel for Igb {
    fn read(&mut self, offset: usize) -> u64 {
        let register = self.registers.entry(offset).or_default();
        // Reading SWSM acquires the drivers' semaphore.
        std::mem::replace(register, *register | u64::from(offset == SWSM))
    }

    fn write(&mut self, offset: usize, mut value: u64) {
        match offset {
            CTRL if value & 1 << 26 != 0 => {
                self.registers.extend([(RFCTL, 0), (RAL, 2), (RAH, 1 << 31 | 0x100)]);
                value = 3 << 27;
            }
            EERD => value |= 2 | u64::from(*self.eeprom.get(&(value >> 2)).unwrap_or(&0xffff)) << 16,
            MDIC => value |= 1 << 28,
            RCTL if value & 2 != 0 => self.rfctl_at_enable = self.read(RFCTL),
            _ => {}
        }
        self.registers.insert(offset, value);
    }
}

pub(super) fn create_device(registers: &[(usize, u64)]) -> Arc<MockDevice<Igb>> {
    let model = Igb { registers: registers.iter().copied().collect(), ..Igb::default() };
    MockDevice::new(lanai_protocol::intel::i82576::IDS[0], &[(0x10, vec![0; 0x3a])], model)
}

#[test]
fn open_raises_a_default_completion_timeout_and_disables_resending() {
    for (initial_gcr, expected) in [
        (0x1_0000, (0x0_1000, 0x10)),
        (0x5_0000, (0x4_0000, 0x15)),
        (0x1_2000, (0x0_2000, 0x10)),
        (0x5_2000, (0x4_2000, 0x10)),
    ] {
        let device = create_device(&[(GCR, initial_gcr)]);
        device.state().config[DEVICE_CONTROL_2] = 0x10;
        let _nic = device.open_nic(1500).unwrap();
        let state = device.state();
        assert_eq!(
            (state.model.registers[&GCR], state.config[DEVICE_CONTROL_2]),
            expected,
            "{initial_gcr:#x}"
        );
    }
}

#[test]
fn open_disables_ipv6_extension_parsing_and_flow_control() {
    let device = create_device(&[]);
    let _nic = device.open_nic(1500).unwrap();
    let state = device.state();
    assert_eq!((state.model.rfctl_at_enable, state.model.registers[&CTRL] & 3 << 27), (1 << 16, 0));
}

#[test]
fn open_releases_stale_locks_but_not_those_of_other_port() {
    for (semaphores, claims) in [(3, 4), (0, 6), (1, 6)] {
        let device = create_device(&[(SWSM, semaphores), (SW_FW_SYNC, claims)]);
        device.open_nic(1500).unwrap();
        let state = device.state();
        assert_eq!([SWSM, SW_FW_SYNC].map(|offset| state.model.registers[&offset]), [0, 4]);
    }
}

#[test]
fn open_times_out_while_the_firmware_holds_the_phy() {
    let device = create_device(&[(SW_FW_SYNC, 2 << 16)]);
    assert!(matches!(device.open_nic(1500), Err(Error::Timeout { .. })));
    assert_eq!(device.state().model.registers[&SW_FW_SYNC], 2 << 16);
}

#[test]
fn open_uses_the_ports_alternate_address_if_it_is_valid() {
    let words = [0x1102, 0x3322, 0x5544, 0x6602, 0x8877, 0xaa99, 0x0001, 0, 0];
    for (pointer, port, expected) in [
        (0x100, 0, MacAddr([2, 0x11, 0x22, 0x33, 0x44, 0x55])),
        (0x100, 1, MacAddr([2, 0x66, 0x77, 0x88, 0x99, 0xaa])),
        (0x106, 0, FACTORY_ADDRESS),
        (0xffff, 1, FACTORY_ADDRESS),
        (0, 0, FACTORY_ADDRESS),
    ] {
        let device = create_device(&[(STATUS, port << 2)]);
        device.state().model.eeprom.extend((0x100..).zip(words).chain([(0, 0x0202), (0x37, pointer)]));
        let nic = device.open_nic(1500).unwrap();
        let [low, high] = [RAL, RAH].map(|offset| device.state().model.read(offset));
        assert_eq!(nic.mac(), expected);
        assert_eq!((high << 32 | low).to_le_bytes()[..], [&expected.0[..], &[0, 0x80]].concat());
    }
}

#[test]
fn tail_registers_use_posted_writes_when_unmapped() {
    let device = create_device(&[]);
    let mut nic = device.open_nic(1500).unwrap();
    nic.send_frame(&[0xff; 64]).unwrap();
    assert_eq!(device.state().posted_writes, [(RDT, 7), (TDT, 1)]);
}
