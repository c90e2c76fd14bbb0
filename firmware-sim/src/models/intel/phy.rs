//! The 82576's internal copper PHY, which negotiates 1000BASE-T instantly.

use lanai_protocol::intel::i82576::{
    MDIC_ERROR, MDIC_PHY_SHIFT, MDIC_READ, MDIC_READY, MDIC_REGISTER_SHIFT, MDIC_WRITE,
};

use super::chip::Operation;
use crate::device::DeviceContext;
use crate::fault::CommandFault;

const PHY_ADDRESS: u32 = 1;
const CONTROL: usize = 0;
const CONTROL_RESTART: u16 = 1 << 9;
const CONTROL_POWER_DOWN: u16 = 1 << 11;
const CONTROL_RESET: u16 = 1 << 15;
/// The registers from this one on are paged. Only page 0 is modelled.
const FIRST_PAGED: usize = 16;
const PAGE_SELECT: usize = 31;

pub(super) struct Phy {
    registers: [u16; 32],
}

impl Default for Phy {
    fn default() -> Phy {
        let mut registers = [0; 32];
        // Autonegotiation is enabled, and advertises every speed.
        (registers[CONTROL], registers[4], registers[9]) = (0x1140, 0x0de1, 0x0e00);
        Phy { registers }
    }
}

impl Phy {
    pub(super) fn is_powered(&self) -> bool {
        self.registers[CONTROL] & CONTROL_POWER_DOWN == 0
    }

    fn is_accessible(&self, index: usize) -> bool {
        !(FIRST_PAGED..PAGE_SELECT).contains(&index) || self.registers[PAGE_SELECT] >> 5 == 0
    }

    fn read_register(&self, index: usize, is_link_up: bool) -> u16 {
        let select_by_link = |up, down| if is_link_up { up } else { down };
        match index {
            1 => select_by_link(0x796d, 0x7949), // status
            2 => 0x02a8,                         // identifier
            3 => 0x0391,
            5 => select_by_link(0x41e1, 0),  // link partner's abilities
            10 => select_by_link(0x3c00, 0), // 1000BASE-T status
            15 => 0x3000,                    // extended status
            _ if !self.is_accessible(index) => 0,
            17 => select_by_link(0xc600, 0), // port status
            _ => self.registers[index],
        }
    }

    fn write_register(&mut self, index: usize, value: u16) {
        match index {
            CONTROL => self.registers[CONTROL] = value & !(CONTROL_RESTART | CONTROL_RESET),
            _ if self.is_accessible(index) => self.registers[index] = value,
            _ => {}
        }
    }

    /// Returns the value of MDIC after a write of `request`.
    pub(super) fn execute_access(&mut self, context: &DeviceContext, request: u32) -> u32 {
        let request = request & !(MDIC_READY | MDIC_ERROR);
        let index = (request >> MDIC_REGISTER_SHIFT) as usize % 32;
        let is_addressed = (request >> MDIC_PHY_SHIFT) % 32 == PHY_ADDRESS;
        match (Operation::PhyAccess.start(context), request & (MDIC_READ | MDIC_WRITE)) {
            (Some(CommandFault::Ignore), _) => request,
            (None, MDIC_READ) if is_addressed => {
                let value = self.read_register(index, self.is_powered() && context.link().is_up());
                request & !0xffff | u32::from(value) | MDIC_READY
            }
            (None, MDIC_WRITE) if is_addressed => {
                self.write_register(index, request as u16);
                request | MDIC_READY
            }
            _ => request | MDIC_READY | MDIC_ERROR,
        }
    }
}
