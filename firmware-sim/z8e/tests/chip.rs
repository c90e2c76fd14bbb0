//! Runs small programs that check the delay slots, overwritten code, idle loops, timers and the two ports.

use std::task::Poll;
use std::time::Duration;

use lanai_hal::{MappedRegion, Span};
use lanai_protocol::BusAddr;
use lanai_z8e::SpecialRegister::{self, *};
use lanai_z8e::{Chip, Fault, FaultCause, Host, ReceiveError, RunState, SRAM_SIZE, Tlp};

const NOP: u32 = 1;
const ILLEGAL: u32 = u32::MAX;
const BUDGET: u64 = 100_000;
const LAST_SEGMENT: u32 = 1 << 28;

fn encode_add(destination: u32, left: u32, constant: u32) -> u32 {
    destination << 23 | left << 18 | constant
}

fn encode_branch(target: u32) -> u32 {
    0xe000_0000 | target
}

/// Encodes a load from the sign-extended low half of `address`.
fn encode_load(destination: u32, address: u32) -> u32 {
    0x8002_0000 | destination << 23 | address & 0xffff
}

/// Encodes three instructions that store `value` at the sign-extended low half of `address`, through r31.
fn encode_store(address: u32, value: u32) -> [u32; 3] {
    [0x0f81_0000 | value >> 16, 0x5ffc_0000 | value & 0xffff, 0x9f82_0000 | address & 0xffff]
}

fn encode_writes(register: SpecialRegister, values: &[u32]) -> Vec<u32> {
    values.iter().flat_map(|value| encode_store(register.address(), *value)).collect()
}

/// Appends an endless loop to `program`.
fn append_spin(mut program: Vec<u32>) -> Vec<u32> {
    program.extend([encode_branch(4 * program.len() as u32), NOP]);
    program
}

#[derive(Default)]
struct MockHost {
    tlps: Vec<String>,
    frames: Vec<Vec<u8>>,
    is_blocked: bool,
}

impl Host for MockHost {
    fn handle_tlp(&mut self, tlp: &Tlp<'_>) {
        self.tlps.push(tlp.to_string());
    }

    /// Each byte of host memory holds the low byte of its address.
    fn read_memory(&mut self, address: BusAddr, data: &mut [u8]) -> Poll<()> {
        data.iter_mut().zip(address.0..).for_each(|(byte, address)| *byte = address as u8);
        if self.is_blocked { Poll::Pending } else { Poll::Ready(()) }
    }

    fn send_frame(&mut self, frame: &mut [u8]) -> Poll<()> {
        self.frames.extend((!self.is_blocked).then(|| frame.to_vec()));
        if self.is_blocked { Poll::Pending } else { Poll::Ready(()) }
    }
}

struct Fixture {
    chip: Chip,
    sram: MappedRegion,
    host: MockHost,
}

impl Fixture {
    fn new(program: &[u32]) -> Fixture {
        let sram = MappedRegion::new_anonymous(SRAM_SIZE).unwrap();
        let fixture = Fixture { chip: Chip::new(sram.clone()), sram, host: MockHost::default() };
        fixture.write_words(0, program);
        fixture
    }

    fn write_words(&self, address: usize, words: &[u32]) {
        self.sram
            .span()
            .write_bytes(address, &Vec::from_iter(words.iter().flat_map(|word| word.to_be_bytes())));
    }

    fn run(&mut self) -> Result<RunState, Fault> {
        self.chip.run(&mut self.host, BUDGET)
    }

    fn register(&self, number: usize) -> u32 {
        self.chip.general_registers()[number]
    }
}

#[test]
fn load_into_pc_has_two_delay_slots_and_taken_branch_in_first_slot_wins() {
    let increment = encode_add(6, 6, 1);
    for (first_slot, pc, count) in
        [(increment, 0x100, 2), (encode_branch(0x200), 0x200, 1), (encode_branch(0x201), 0x100, 1)]
    {
        let mut fixture = Fixture::new(&[encode_load(2, 0x80), first_slot, increment, increment]);
        for (address, word) in [(0x80, 0x100), (0x100, ILLEGAL), (0x200, ILLEGAL)] {
            fixture.write_words(address, &[word]);
        }
        assert_eq!((fixture.run().unwrap_err().pc, fixture.register(6)), (pc, count));
    }
}

#[test]
fn code_is_decoded_again_after_host_overwrites_it() {
    let mut fixture = Fixture::new(&[encode_add(7, 7, 1), encode_branch(0), encode_add(6, 0, 1)]);
    assert_eq!((fixture.run(), fixture.register(6)), (Ok(RunState::Busy), 1));
    fixture.write_words(8, &[encode_add(6, 0, 2)]);
    assert_eq!((fixture.run(), fixture.register(6)), (Ok(RunState::Busy), 2));
}

#[test]
fn code_is_decoded_again_after_store_or_copy_overwrites_it() {
    for overwrite in [encode_store(0, ILLEGAL).to_vec(), encode_writes(Copy, &[0x100, 4, 0])] {
        let mut fixture =
            Fixture::new(&[&[encode_add(6, 6, 1)], &overwrite[..], &[encode_branch(0), NOP]].concat());
        fixture.write_words(0x100, &[ILLEGAL]);
        assert_eq!(fixture.run(), Err(Fault { cause: FaultCause::IllegalInstruction(ILLEGAL), pc: 0 }));
        assert_eq!(fixture.register(6), 1);
    }
}

#[test]
fn idle_loop_executes_nothing_until_polled_word_changes() {
    let mut fixture = Fixture::new(&[encode_load(6, 0x100), encode_branch(0), NOP]);
    assert_eq!(fixture.run(), Ok(RunState::Idle));
    let instruction_count = fixture.chip.instruction_count();
    fixture.write_words(0x104, &[7]);
    fixture.chip.skip_time(Duration::from_secs(1));
    assert_eq!((fixture.run(), fixture.chip.instruction_count()), (Ok(RunState::Idle), instruction_count));
    assert!((2_000_000..2_000_010).contains(&fixture.chip.special_register(Clock)));
    fixture.write_words(0x100, &[7]);
    assert_eq!((fixture.run(), fixture.register(6)), (Ok(RunState::Idle), 7));
}

#[test]
fn loop_that_reads_clock_is_not_idle() {
    assert_eq!(
        Fixture::new(&[encode_load(0, Clock.address()), encode_branch(0), NOP]).run(),
        Ok(RunState::Busy)
    );
}

#[test]
fn watchdog_expires_in_skipped_time_unless_idle_loop_restarts_it() {
    let start = encode_writes(Watchdog, &[2000]);
    for (target, expected) in [(12, Err(FaultCause::Watchdog)), (0, Ok(RunState::Idle))] {
        let mut fixture = Fixture::new(&[&start[..], &[encode_branch(target), NOP]].concat());
        assert_eq!(fixture.run(), Ok(RunState::Idle));
        fixture.chip.skip_time(Duration::from_millis(1));
        assert_eq!(fixture.run().map_err(|fault| fault.cause), expected);
    }
}

#[test]
fn spinning_with_code_in_pc_is_fatal_error() {
    let mut fixture = Fixture::new(&[0x0301_0000 | 5 << 7, encode_add(2, 6, 4), NOP]);
    assert_eq!(fixture.run().unwrap_err().cause, FaultCause::Fatal(5));
}

#[test]
fn run_ends_early_when_copies_use_up_budget() {
    let program = [encode_writes(Copy, &[0x1000, 0x10_0000, 0x1001]), vec![encode_branch(0), NOP]].concat();
    let mut fixture = Fixture::new(&program);
    assert_eq!(fixture.run(), Ok(RunState::Busy));
    assert!(fixture.chip.instruction_count() < 100, "{}", fixture.chip.instruction_count());
}

#[test]
fn read_request_fills_pcie_buffer_from_which_ethernet_port_sends() {
    // Tag 3 skips 1 byte and keeps 4 at the end of the buffer, with a checksum from the second.
    let describe_tag = [0x7ffe, 3 << 28 | 1 << 27 | 1 << 16 | 1 << 13 | 4];
    let mut fixture = Fixture::new(&append_spin(
        [
            encode_writes(PcieLimit, &[0x1800]),
            encode_writes(PcieSend, &describe_tag),
            encode_writes(PcieSend, &[0x1000, LAST_SEGMENT | 16]),
        ]
        .concat(),
    ));
    fixture.write_words(0x1000, &[0, 2, 0x03ff, 0x5010]);
    fixture.host.is_blocked = true;
    assert_eq!((fixture.run(), fixture.chip.has_pending_reads()), (Ok(RunState::Idle), true));
    assert_eq!(fixture.host.tlps, ["read 8 bytes at 0x5010, tag 3"]);
    fixture.host.is_blocked = false;
    fixture.run().unwrap();
    assert_eq!(fixture.chip.read_word(0x1e_0000), 18 << 27 | 3 << 16 | (0x0012 + 0x1314));

    let send = encode_writes(EthernetSend, &[0x8001_7ffe, 4, 0x1008, LAST_SEGMENT | 4]);
    fixture.write_words(0x200, &[&send[..], &[encode_branch(0x200 + 4 * send.len() as u32), NOP]].concat());
    fixture.write_words(15 * 4, &[encode_branch(0x200)]);
    fixture.host.is_blocked = true;
    assert_eq!((fixture.run(), fixture.chip.special_register(EthernetSent)), (Ok(RunState::Idle), 0));
    fixture.host.is_blocked = false;
    assert_eq!((fixture.run(), fixture.chip.special_register(EthernetSent)), (Ok(RunState::Idle), 1));
    assert_eq!(fixture.host.frames, [[0, 0, 3, 0xff, 0x11, 0x12, 0x13, 0x14]]);
}

#[test]
fn write_request_obeys_byte_enables_and_sequence_numbers() {
    let sends = [0x1000, LAST_SEGMENT | 24, 0x1000, LAST_SEGMENT | 24];
    let mut fixture = Fixture::new(&append_spin(encode_writes(PcieSend, &sends)));
    fixture.write_words(0x1000, &[0, 0x4000_0002, 0x1c, 0x5000, 0x0102_0304, 0x0506_0708]);
    fixture.run().unwrap();
    assert_eq!(fixture.host.tlps, ["write 3 bytes at 0x5002: 03 04 05"]);
    assert_eq!(
        [PcieSent, PcieAcknowledged].map(|register| fixture.chip.special_register(register)),
        [2 << 16, 0]
    );
}

#[test]
fn ethernet_port_mirrors_frames_until_buffer_is_full() {
    let mut fixture = Fixture::new(&append_spin(encode_writes(PortEnables, &[1 << 24])));
    let mut frame = [0xab; 1012];
    assert_eq!(fixture.chip.receive_frame(&[Span::from(&mut frame[..])]), Err(ReceiveError::Disabled));
    fixture.run().unwrap();
    let results = Vec::from_iter((0..48).map(|_| fixture.chip.receive_frame(&[Span::from(&mut frame[..])])));
    assert_eq!(results, [vec![Ok(()); 47], vec![Err(ReceiveError::BufferFull)]].concat());
    assert_eq!([0x1f_4404, 0x1f_4408].map(|address| fixture.chip.read_word(address)), [1016, 0xabab_abab]);
    assert_eq!(fixture.chip.special_register(EthernetDrops), 1);
}

#[test]
fn ethernet_limit_reads_without_low_four_bits() {
    let load_limit = vec![encode_load(6, EthernetLimit.address())];
    let mut fixture =
        Fixture::new(&append_spin([encode_writes(EthernetLimit, &[0x406]), load_limit].concat()));
    fixture.run().unwrap();
    assert_eq!(fixture.register(6), 0x400);
}
