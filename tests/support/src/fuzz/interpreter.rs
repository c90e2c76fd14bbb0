//! Fuzzes the LANai processor and its ports with arbitrary programs. Invariants: a run ends near its budget without a
//! panic, and the predecoded interpreter has the same effects as the one that decodes each instruction for a trace.

use std::task::Poll;

use lanai_hal::{MappedRegion, Span};
use lanai_protocol::BusAddr;
use lanai_z8e::{Chip, FaultCause, Host, Instruction, SRAM_SIZE, Tlp, disassemble};

use super::input::Input;

const BUDGET: u64 = 2000;
/// A run can exceed its budget by one test for an idle loop and by one block of predecoded instructions.
const MAX_BUDGET_EXCESS: u64 = 4200;
/// Programs use only the registers below this number, so that their instructions depend on each other.
const REGISTER_COUNT: usize = 8;

/// Records what the chip sends.
struct RecordingHost {
    events: Vec<String>,
    is_tracing: bool,
}

impl Host for RecordingHost {
    fn handle_tlp(&mut self, tlp: &Tlp<'_>) {
        self.events.push(tlp.to_string());
    }

    fn read_memory(&mut self, address: BusAddr, data: &mut [u8]) -> Poll<()> {
        data.fill(address.0 as u8);
        Poll::Ready(())
    }

    fn send_frame(&mut self, frame: &mut [u8]) -> Poll<()> {
        self.events.push(format!("{} bytes: {:x?}", frame.len(), &frame[..frame.len().min(64)]));
        Poll::Ready(())
    }

    fn is_tracing_instructions(&self) -> bool {
        self.is_tracing
    }
}

/// Appends one choice of instructions to `program`.
fn append_instructions(program: &mut Vec<u32>, input: &mut Input) {
    const SCRATCH: u32 = 3;
    let word = u32::from_be_bytes([(); 4].map(|()| input.next_byte()));
    let load_constant = |register: u32, value: u32| {
        [
            0x0001_0000 | register << 23 | value >> 16,
            0x5000_0000 | register << 23 | register << 18 | value & 0xffff,
        ]
    };
    match input.next_below(16) {
        0..2 => program.extend(load_constant(3 + word % 5, input.next_number() as u32)),
        // A store to a special register, of a value that often has one of the flags of a length word.
        2..5 => {
            program.extend(load_constant(
                SCRATCH,
                input.next_number() as u32 | input.choose(&[0, 1 << 28, 1 << 27]),
            ));
            let offset =
                input.choose(&[0xfe30, 0xfe58, 0xfe68, 0xfe00 | word & 0x1f8, 0xfe00 | word & 0x1f8]);
            program.push(0x9002_0000 | SCRATCH << 23 | offset);
        }
        // A load from a special register, and a store to the program itself.
        5 => program.push(0x8002_fe00 | SCRATCH << 23 | word & 0x1f8),
        6 => program.push(0x9002_0000 | word & 0x0380_00fc),
        7 => {
            program.push(0xe000_0000 | word & 0x0e00_0001 | (4 * input.next_below(program.len() + 4) as u32))
        }
        8 if word % 8 == 0 => program.push(word),
        _ => {
            let [destination, left] = [(); 2].map(|()| input.next_below(REGISTER_COUNT) as u32);
            let word = word & !0x0ffc_0000 | destination << 23 | left << 18;
            program
                .extend([word, word & !0xc0f8].into_iter().find(|word| Instruction::decode(*word).is_some()));
        }
    }
}

fn start_chip(program: &[u32], frame: &mut [u8]) -> (Chip, MappedRegion) {
    let memory = MappedRegion::new_anonymous(SRAM_SIZE).unwrap();
    memory.span().write_bytes(0, &Vec::from_iter(program.iter().flat_map(|word| word.to_be_bytes())));
    let mut chip = Chip::new(memory.clone());
    chip.receive_tlp(&Tlp::MemoryWrite { address: BusAddr(0xf80000), data: frame, skipped_bytes: 0 }, true);
    (chip, memory)
}

pub(super) fn run(bytes: &[u8]) {
    let (mut input, mut program) = (Input::new(bytes), Vec::new());
    let mut frame = vec![0x5a; 1 + input.next_len(127)];
    while !input.is_empty() {
        append_instructions(&mut program, &mut input);
    }
    // An illegal instruction ends the program, unless it loops.
    program.push(u32::MAX);
    let listing = Vec::from_iter(program.iter().map(|word| disassemble(*word).to_string()));
    let [predecoded, traced] = [false, true].map(|is_tracing| {
        let (mut chip, memory) = start_chip(&program, &mut frame);
        let mut host = RecordingHost { events: Vec::new(), is_tracing };
        let result = chip.run(&mut host, BUDGET);
        assert!(chip.instruction_count() <= BUDGET + MAX_BUDGET_EXCESS, "{listing:#?}");
        let state = result.err().map(|fault| {
            (
                fault,
                chip.general_registers(),
                chip.flags(),
                memory.span().at(0, 4096).to_vec(),
                host.events.clone(),
            )
        });
        _ = chip.receive_frame(&[Span::from(&mut frame[..])]);
        chip.skip_time(std::time::Duration::from_secs(1));
        let next_result = chip.run(&mut host, BUDGET);
        assert!(result.is_ok() || next_result == result, "a stopped processor ran again: {listing:#?}");
        state.filter(|(fault, ..)| !matches!(fault.cause, FaultCause::Watchdog | FaultCause::Fatal(_)))
    });
    // Only at a fault have both executed the same number of instructions. The two excluded causes are detected
    // only between runs of blocks.
    if let (Some(predecoded), Some(traced)) = (predecoded, traced) {
        assert_eq!(predecoded, traced, "{listing:#?}");
    }
}
