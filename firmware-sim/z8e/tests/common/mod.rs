//! Runs a linked program on a chip whose ports are not connected.

use std::task::Poll;

use lanai_hal::MappedRegion;
use lanai_protocol::BusAddr;
use lanai_z8e::elf::{EXIT_ADDRESS, LinkedImage};
use lanai_z8e::{Chip, Host, SRAM_SIZE, Tlp};

const MAX_INSTRUCTION_COUNT: u64 = 200_000_000;

struct DisconnectedHost;

impl Host for DisconnectedHost {
    fn handle_tlp(&mut self, tlp: &Tlp<'_>) {
        panic!("the program sent the TLP {tlp}");
    }

    fn read_memory(&mut self, _: BusAddr, _: &mut [u8]) -> Poll<()> {
        Poll::Pending
    }

    fn send_frame(&mut self, _: &mut [u8]) -> Poll<()> {
        Poll::Pending
    }
}

/// Runs `image` until its `main` returns, and returns the chip.
pub fn run_to_exit(image: &LinkedImage) -> Chip {
    let memory = MappedRegion::new_anonymous(SRAM_SIZE).unwrap();
    memory.span().write_bytes(0, &image.bytes);
    let mut chip = Chip::new(memory);
    let fault = chip.run(&mut DisconnectedHost, MAX_INSTRUCTION_COUNT).expect_err("main did not return");
    assert_eq!(fault.pc, EXIT_ADDRESS, "{fault}");
    chip
}
