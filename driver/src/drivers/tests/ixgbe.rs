//! The 82599 driver's handling of modules and errata that the device model does not have. Offsets and bits are written
//! out, so that the tests do not share the driver's constants.

use std::collections::BTreeMap;
use std::sync::Arc;

use lanai_hal::PciId;

use super::mock::{MockDevice, RegisterModel};
use crate::Error;

const CTRL: usize = 0x0000;
const STATUS: usize = 0x0008;
const ESDP: usize = 0x0020;
const I2CCTL: usize = 0x0028;
const RXCTRL: usize = 0x3000;
const AUTOC: usize = 0x42a0;
const LINKS: usize = 0x42a4;
const MMNGC: usize = 0x42d0;
const SECRXCTRL: usize = 0x8d00;
const EERD: usize = 0x10014;
const SW_FW_SYNC: usize = 0x10160;
const CORECTL: usize = 0x14f00;
/// EEC, RDRXCTL, ANLP1, SECRXSTAT, RAL and RAH of a NIC that is ready.
const READY_REGISTERS: [(usize, u64); 6] =
    [(0x10010, 1 << 9), (0x2f00, 8), (0x42b0, 1 << 16), (0x8d04, 1), (0x5400, 2), (0x5404, 1 << 31)];
/// From word 0x2b: a list of the module types 3 to 5, and a sequence of one value for each.
const EEPROM: [u64; 18] =
    [0x2c, 0, 3, 0x34, 4, 0x37, 5, 0x3a, 0xffff, 0, 0xa3, 0xffff, 0, 0xa4, 0xffff, 0, 0xa5, 0xffff];

const PASSIVE_CABLE: [u8; 9] = [3, 0, 0, 0, 0, 0, 0, 0, 4];
const OPTICAL_10G: [u8; 9] = [3, 0, 0, 0x10, 0, 0, 1, 0, 0];
const OPTICAL_1G: [u8; 9] = [3, 0, 0, 0, 0, 0, 1, 0, 0];

#[derive(Default)]
struct Ixgbe {
    registers: BTreeMap<usize, u64>,
    writes: Vec<(usize, u64)>,
    module: Option<[u8; 9]>,
    /// The levels of the data line at each rising clock since the last start condition.
    i2c_bits: Vec<bool>,
    i2c_offset: usize,
    /// Whether I2CCTL has not been read since its last write, which may then still be posted.
    has_posted_i2c_write: bool,
}

impl Ixgbe {
    fn decode_i2c_byte(&self, index: usize) -> Option<usize> {
        Some(
            self.i2c_bits
                .get(9 * index..9 * index + 8)?
                .iter()
                .fold(0, |byte, bit| byte << 1 | usize::from(*bit)),
        )
    }

    /// Returns the level that the module drives during the current clock pulse.
    fn read_module_output(&self) -> bool {
        let Some(module) = self.module else { return true };
        match (self.decode_i2c_byte(0), self.i2c_bits.len()) {
            (Some(0xa0), 9 | 18) | (Some(0xa1), 9) => false,
            (Some(0xa1), bit_count @ 10..18) => module[self.i2c_offset] >> (17 - bit_count) & 1 != 0,
            _ => true,
        }
    }

    fn list_writes(&self, register: usize) -> Vec<u64> {
        self.writes.iter().filter(|(offset, _)| *offset == register).map(|(_, value)| *value).collect()
    }
}

impl RegisterModel for Ixgbe {
    fn read(&mut self, offset: usize) -> u64 {
        self.has_posted_i2c_write &= offset != I2CCTL;
        let value = *self.registers.entry(offset).or_default();
        match offset {
            I2CCTL => value | value >> 1 & if self.read_module_output() { 5 } else { 1 },
            _ => value,
        }
    }

    fn write(&mut self, offset: usize, mut value: u64) {
        assert!(!self.has_posted_i2c_write, "a write to {offset:#x} follows an unflushed write to I2CCTL");
        self.writes.push((offset, value));
        match (offset, self.read(offset) & 0xa, value) {
            (CTRL, ..) => value &= !(1 << 26 | 1 << 3),
            (EERD, ..) => value |= 2 | EEPROM.get((value as usize >> 2) - 0x2b).unwrap() << 16,
            (I2CCTL, 0xa, 2) => {
                self.i2c_offset = self.decode_i2c_byte(1).unwrap_or_default();
                self.i2c_bits.clear();
            }
            (I2CCTL, 0 | 8, 2 | 0xa) => self.i2c_bits.push(value & 8 != 0),
            _ => {}
        }
        self.registers.insert(offset, value);
        self.has_posted_i2c_write = offset == I2CCTL;
    }
}

fn create_device(module: Option<[u8; 9]>, registers: &[(usize, u64)]) -> Arc<MockDevice<Ixgbe>> {
    let registers = READY_REGISTERS.iter().chain(registers).copied().collect();
    MockDevice::new(
        PciId { vendor: 0x8086, device: 0x10fb },
        &[],
        Ixgbe { registers, module, ..Ixgbe::default() },
    )
}

#[test]
fn open_loads_analog_settings_and_link_mode_of_module_and_enables_laser() {
    for (module, port, setting, link_mode, pins) in [
        (PASSIVE_CABLE, 0, 0xa3, 3, 0x2020),
        (PASSIVE_CABLE, 1, 0xa4, 3, 0x2020),
        (OPTICAL_10G, 0, 0xa5, 3, 0x2020),
        (OPTICAL_1G, 0, 0xa5, 2, 0x2000),
    ] {
        let device = create_device(Some(module), &[(STATUS, port << 2), (ESDP, 8)]);
        let _nic = device.open_nic(1500).unwrap();
        let model = &device.state().model;
        assert_eq!(model.list_writes(CORECTL), [setting]);
        assert_eq!(model.list_writes(AUTOC), [link_mode ^ 4, link_mode].map(|mode| mode << 13 | 1 << 12));
        assert_eq!(model.list_writes(SW_FW_SYNC), [2 << port, 0, 8, 0]);
        assert_eq!(model.registers[&ESDP], pins);
    }
}

#[test]
fn open_rejects_module_that_is_not_sfp_or_has_no_settings() {
    for (module, port) in [([0xd; 9], 0), (OPTICAL_10G, 1)] {
        let device = create_device(Some(module), &[(STATUS, port << 2)]);
        assert!(matches!(device.open_nic(1500), Err(Error::Unsupported(_))));
        assert_eq!(device.state().model.registers[&SW_FW_SYNC], 0);
    }
}

#[test]
fn link_up_sets_up_module_inserted_after_open_and_ignores_link_of_empty_cage() {
    let device = create_device(None, &[(LINKS, 1 << 30)]);
    let mut nic = device.open_nic(1500).unwrap();
    assert!(!nic.link_up().unwrap());
    device.state().model.module = Some(PASSIVE_CABLE);
    device.state().model.registers.insert(ESDP, 4);
    assert!(nic.link_up().unwrap());
    device.state().model.registers.insert(ESDP, 0);
    assert!(!nic.link_up().unwrap());
    assert_eq!(device.state().model.list_writes(CORECTL), [0xa3]);
}

#[test]
fn open_leaves_link_unchanged_when_management_firmware_uses_it() {
    let device = create_device(Some(PASSIVE_CABLE), &[(LINKS, 1 << 30), (MMNGC, 1)]);
    let _nic = device.open_nic(1500).unwrap();
    let model = &device.state().model;
    assert_eq!((model.list_writes(CTRL), model.list_writes(AUTOC)), (vec![4, 1 << 26], vec![]));
}

#[test]
fn open_resets_twice_when_dma_does_not_stop() {
    let device = create_device(None, &[(STATUS, 1 << 19)]);
    let _nic = device.open_nic(1500).unwrap();
    assert_eq!(device.state().model.list_writes(CTRL), [4, 8, 8]);
}

#[test]
fn open_stops_security_block_while_it_enables_receiving() {
    let device = create_device(None, &[]);
    let _nic = device.open_nic(1500).unwrap();
    assert!(device.state().model.writes.ends_with(&[(SECRXCTRL, 2), (RXCTRL, 1), (SECRXCTRL, 0)]));
}
