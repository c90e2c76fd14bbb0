//! The harness's report on a failing test, and the observation of a driver's stores.

use std::process::Command;
use std::sync::{Arc, Mutex};

use lanai_driver::BusAddr;
use lanai_driver::seam::{Bar, BarLayout, DmaMemory, PciId};
use lanai_firmware::device::{DeviceContext, NetDevice, PciDevice, PollResult, Register, ResetCause, TxPort};
use lanai_firmware::toolkit::RegisterFile;
use lanai_firmware::{ConfigSpace, Frame};
use lanai_harness::{Backend, Counter, Fault, Setup, Testbed};
use lanai_protocol::Time;
use lanai_test_support::frames::{TIMEOUT, make_frame};

const BACKEND_VARIABLE: &str = "LANAI_TEST_BACKEND";

#[test]
#[ignore = "fails on purpose, for failing_test_prints_state_before_its_drivers_are_dropped"]
fn fail_with_stuck_frames() {
    // Only the parent test sets the variable, so `cargo test -- --ignored` does not fail here.
    let Ok(backend_index) = std::env::var(BACKEND_VARIABLE) else { return };
    let backend = Backend::ALL[backend_index.parse::<usize>().unwrap()];
    let testbed = Setup::new(2).start(backend);
    let (mut nic, mut peer) = (testbed.nic(0), testbed.nic(1));
    peer.send_frame(&make_frame(lanai_driver::MacAddr([1; 6]), peer.mac(), 64, 0)).unwrap();
    peer.flush(TIMEOUT).unwrap();
    testbed.inject(0, Fault::StuckSend);
    (0..3).for_each(|_| nic.send_frame(&[0xff; 77]).unwrap());
    panic!("expected failure");
}

#[test]
fn failing_test_prints_state_before_its_drivers_are_dropped() {
    for backend_index in ["0", "1"] {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--ignored", "harness::fail_with_stuck_frames"]).env(BACKEND_VARIABLE, backend_index);
        let output =
            String::from_utf8(command.env_remove("RUST_TEST_NOCAPTURE").output().unwrap().stdout).unwrap();
        for expected in [
            "drops: multicast-filtered 1",
            "send 0: 3 of 1024",
            "length 77",
            "pending interrupts:",
            "stuck-send",
        ] {
            assert!(output.contains(expected), "`{expected}` is not in:\n{output}");
        }
    }
}

const REGISTERS: &[Register] = &[
    Register::new("CONTROL", 0).reset_to(0x1200).writable(0xff),
    Register::new("STATUS", 4).read_only().reset_to(7),
    Register::new("MISSED", 8).clear_on_read().reset_to(9),
    Register::new("CAUSES", 12).write_one_to_clear().reset_to(0b111),
    Register::new("RING", 16).width(8),
    Register::new("TABLE", 32).width(2).array(4, 4).first_index(8),
    Register::new("LEDS", 64).unmodelled(),
    Register::new("TAIL", 4096),
];

/// Records each state of its tail register and of the word at its ring address that it observes.
struct ObservingNic {
    registers: RegisterFile,
    states: Arc<Mutex<Vec<[u32; 2]>>>,
}

impl PciDevice for ObservingNic {
    fn config_space(&self) -> ConfigSpace {
        ConfigSpace::ethernet(PciId { vendor: 0x1234, device: 1 }).with_bar(0, 8192, false)
    }

    fn bar_layout(&self, index: u8) -> BarLayout {
        self.registers.layout(index)
    }

    fn registers(&self) -> &'static [Register] {
        REGISTERS
    }

    fn read_bar(&mut self, context: &DeviceContext, _now: Time, _bar: u8, offset: usize, data: &mut [u8]) {
        self.registers.read(context, offset, data);
    }

    fn write_bar(&mut self, context: &DeviceContext, _now: Time, _bar: u8, offset: usize, data: &[u8]) {
        self.registers.write(context, offset, data);
    }

    fn reset(&mut self, _context: &DeviceContext, _now: Time, _cause: ResetCause) {
        self.registers.reset();
    }
}

impl NetDevice for ObservingNic {
    fn poll(&mut self, _context: &DeviceContext, _now: Time, _tx: &mut dyn TxPort) -> PollResult {
        PollResult::IDLE
    }

    fn receive(&mut self, _context: &DeviceContext, _now: Time, _frames: &[Frame<'_>]) {}

    fn observe_stores(&mut self, context: &DeviceContext) {
        let mut word = [0; 4];
        context.dma().read(BusAddr(self.registers.span().read(16)), &mut word).unwrap();
        self.states.lock().unwrap().push([self.registers.get(4096), u32::from_ne_bytes(word)]);
    }
}

fn start_observing_nic(setup: Setup, states: Arc<Mutex<Vec<[u32; 2]>>>) -> Testbed {
    #[expect(clippy::single_range_in_vec_init, reason = "one range of pages")]
    let setup = setup.custom_model(move |params| {
        let registers = RegisterFile::new(params, REGISTERS, 0, 8192, &[4096..8192])?;
        Ok(Box::new(ObservingNic { registers, states: states.clone() }))
    });
    setup.start(Backend::InProcess)
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "only builds with debug assertions report stores")]
fn model_observes_state_between_stores_only_in_strict_mode() {
    for (setup, expected) in
        [(Setup::new(1), vec![[0, 0], [1, 0], [1, 5]]), (Setup::new(1).lenient(), vec![])]
    {
        let states = Arc::default();
        let testbed = start_observing_nic(setup, Arc::clone(&states));
        let device = testbed.device(0);
        let (bar, memory) = (Bar::map(&device, 0).unwrap(), DmaMemory::new(&device, 4096).unwrap());
        device.set_bus_master(true).unwrap();
        bar.write(16, memory.address().0).unwrap();
        bar.write(4096, 1u32).unwrap();
        memory.span().write(0, &5u32);
        memory.span().fill(0);
        assert_eq!(*states.lock().unwrap(), expected);
    }
}

#[test]
fn register_table_drives_access_and_trace() {
    let testbed = start_observing_nic(Setup::new(1), Arc::default());
    let device = testbed.device(0);
    let bar = Bar::map(&device, 0).unwrap();
    device.set_bus_master(true).unwrap();
    bar.write_all(0, &[0xffff_ff34u32, 1, 1, 0b010]).unwrap();
    for expected in [[0x1234, 7, 9, 0b101], [0x1234, 7, 0, 0b101]] {
        let mut values = [0u32; 4];
        bar.read_all(0, &mut values).unwrap();
        assert_eq!(values, expected);
    }
    bar.write(20, 3u32).unwrap();
    bar.write(36, 0xabcdu16).unwrap();
    assert_eq!((bar.read::<u64>(16).unwrap(), testbed.total(Counter::UnmodelledAccesses)), (3 << 32, 0));
    bar.write(64, 1u32).unwrap();
    bar.read::<u32>(128).unwrap();
    assert_eq!(testbed.total(Counter::UnmodelledAccesses), 2);
    let report = testbed.report();
    for expected in [
        "write TABLE[9] at BAR0+0x24: 0xabcd",
        "write to LEDS at BAR0+0x40, which is not modelled",
        "read of the register at BAR0+0x80, which is not modelled",
    ] {
        assert!(report.contains(expected), "`{expected}` is not in:\n{report}");
    }
}
