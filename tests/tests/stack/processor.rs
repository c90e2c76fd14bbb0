//! The `z8e` model with small images of our own, and the parts of the vendor's firmware that no other test reaches.

use std::time::Duration;

use lanai_firmware::control::Request;
use lanai_firmware::models::z8e::rules;
use lanai_firmware::trace::{StreamKind, TraceCategory, TraceEvent};
use lanai_harness::{Backend, FunctionId, Setup, Testbed};
use lanai_test_support::frames::assert_frame_arrives;

const NOP: u32 = 1;
const BRANCH_TO_START: u32 = 0xe000_0000;
const INCREMENT_R6: u32 = 0x0318_0001;

/// Starts three NICs, of which the first is a `z8e` with `program` as its firmware.
fn start_with_program(program: &[u32], backend: Backend, test: impl FnOnce(&Testbed)) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, Vec::from_iter(program.iter().flat_map(|word| word.to_be_bytes()))).unwrap();
    let cluster =
        format!("nodes = 3\n[[nic]]\nnode = 0\nmodel = 'z8e'\nfirmware = '{}'", file.path().display());
    test(&Setup::from_file(&cluster).start(backend));
}

#[test]
fn fault_stops_function_with_pc_disassembly_and_log() {
    // r6 = "ok\n\0", which goes to the log with the length 3.
    let write_log = [0x0301_6f6b, 0x5318_0a00, 0xf375_c9e8, 0x0300_0003, 0xf375_e9f4];
    for (instructions, rule, pc) in [
        (&[u32::MAX][..], rules::ILLEGAL_INSTRUCTION, "0x00000014"),
        (&[0x8302_8000], rules::WILD_ACCESS, "0x00000014"),
        (&[0x9302_ffc0, INCREMENT_R6, 0xe000_0018, NOP], rules::WATCHDOG_EXPIRY, "0x000000"),
    ] {
        start_with_program(&[&write_log, instructions].concat(), Backend::InProcess, |testbed| {
            let _device = testbed.device(0);
            let detail = testbed.expect_violation(rule).detail;
            assert!(detail.contains(&format!("at pc {pc}")) && detail.ends_with("log: ok"), "{detail}");
            assert!(detail.contains(&lanai_z8e::disassemble(instructions[0]).to_string()), "{detail}");
        });
    }
}

#[test]
fn endless_firmware_does_not_stall_other_nics() {
    for backend in Backend::ALL {
        start_with_program(&[INCREMENT_R6, BRANCH_TO_START, NOP], backend, |testbed| {
            let device = testbed.device(0);
            assert_eq!(device.read_id().unwrap(), lanai_protocol::myri10g::ID);
            let read_counter = || {
                let request = Request::ProcessorRegisters { function: FunctionId { nic: 0, function: 0 } };
                let registers: Vec<(String, u32)> = testbed.send_request(request).unwrap();
                registers.into_iter().find(|(name, _)| name == "r6").unwrap().1
            };
            let (mut sender, mut receiver, start_count) = (testbed.nic(1), testbed.nic(2), read_counter());
            (0..20).for_each(|_| assert_frame_arrives(&mut sender, &mut receiver, 100));
            testbed.runtime().sleep(Duration::from_millis(1));
            assert_ne!(read_counter(), start_count);
        });
    }
}

#[test]
fn trace_has_instructions_only_on_request() {
    start_with_program(&[BRANCH_TO_START, NOP], Backend::InProcess, |testbed| {
        let recorders = [StreamKind::Trace, StreamKind::Instructions].map(|kind| {
            testbed.simulation().with_firmware(|firmware| firmware.start_recording(0, kind)).unwrap()
        });
        let _device = testbed.device(0);
        let has_first_instruction = recorders.map(|recorder| {
            std::iter::from_fn(|| recorder.pop()).any(|record| {
                matches!(record.event, TraceEvent::Traced(TraceCategory::Instruction, line) if line.starts_with("00000000  e0000000"))
            })
        });
        assert_eq!(has_first_instruction, [false, true]);
    });
}

/// `tests/suites/z8e.sh` runs these with each image.
mod z8e {
    use std::any::Any;

    use lanai_driver::myri10g::Card;
    use lanai_driver::seam::{DmaMemory, PAGE_SIZE};
    use lanai_firmware::models::z8e::Z8e;
    use lanai_harness::{Fault, Model};
    use lanai_protocol::myri10g::{BootRequest, Command, CommandRequest, bar0};
    use lanai_protocol::pci::{self, Region};
    use lanai_test_support::frames::make_frame;
    use zerocopy::IntoBytes;

    use super::*;
    use crate::table::Row;

    #[test]
    #[ignore = "needs LANAI_TEST_FIRMWARE"]
    fn handoff_starts_new_image_which_logs_its_version() {
        let mut image = std::fs::read(std::env::var_os("LANAI_TEST_FIRMWARE").unwrap()).unwrap();
        let header_offset = u32::from_be_bytes(image[0x3c..0x40].try_into().unwrap()) as usize;
        image[header_offset + 8..][..6].copy_from_slice(b"1.4.99");
        let testbed = Row::new(Model::Z8e, false).start_in_process(2);
        let recorder = testbed
            .simulation()
            .with_firmware(|firmware| firmware.start_recording(0, StreamKind::Trace))
            .unwrap();
        let device = testbed.device(0);
        assert!(
            Card::open_with(&device, Some(&image))
                .unwrap()
                .read_header()
                .unwrap()
                .version()
                .starts_with("1.4.99")
        );
        let is_version_line =
            |event| matches!(event, TraceEvent::Traced(TraceCategory::Log, line) if line.contains("1.4.99"));
        assert!(std::iter::from_fn(|| recorder.pop()).any(|record| is_version_line(record.event)));
        let mut nic = lanai_driver::Nic::open(device, &testbed.config).unwrap();
        assert_frame_arrives(&mut nic, &mut testbed.nic(1), 1500);
    }

    /// Linux prefers this reset method for `/sys/bus/pci/devices/*/reset`, because the firmware advertises it.
    #[test]
    #[ignore = "needs LANAI_TEST_FIRMWARE"]
    fn adopted_firmware_interrupts_after_function_level_reset() {
        const DEVICE_CAPABILITIES: usize = 0x60;
        const SUPPORTS_RESET: u32 = 1 << 28;
        const DEVICE_CONTROL: usize = 0x64;
        const INITIATE_RESET: u16 = 1 << 15;
        let testbed = Row::new(Model::Z8e, false).start_in_process(2);
        let (device, mut peer) = (testbed.device(0), testbed.nic(1));
        let open_nic = || lanai_driver::Nic::open(device.clone(), &testbed.config).unwrap();
        assert_frame_arrives(&mut open_nic(), &mut peer, 64);

        assert_ne!(device.config::<u32>(DEVICE_CAPABILITIES).unwrap() & SUPPORTS_RESET, 0);
        let write_config =
            |offset, value: u16| device.write(Region::Config, offset, &value.to_le_bytes()).unwrap();
        let [command, control] = [pci::COMMAND, DEVICE_CONTROL].map(|offset| device.config(offset).unwrap());
        write_config(pci::COMMAND, pci::INTX_DISABLE);
        write_config(DEVICE_CONTROL, control | INITIATE_RESET);
        testbed.runtime().sleep(Duration::from_millis(100));
        write_config(DEVICE_CONTROL, control);
        write_config(pci::COMMAND, command);

        let recorder = testbed
            .simulation()
            .with_firmware(|firmware| firmware.start_recording(0, StreamKind::Trace))
            .unwrap();
        let mut nic = open_nic();
        assert_frame_arrives(&mut nic, &mut peer, 1500);
        assert_frame_arrives(&mut peer, &mut nic, 1500);
        let is_interrupt = |event| matches!(event, TraceEvent::Traced(TraceCategory::Interrupt, line) if line == "Msi vector 0");
        assert!(std::iter::from_fn(|| recorder.pop()).any(|record| is_interrupt(record.event)));
    }

    #[test]
    #[ignore = "needs LANAI_TEST_FIRMWARE"]
    fn handoff_ends_stuck_send() {
        assert_handoff_ends_stuck_send(&[]);
    }

    /// This is the sequence of Linux's watchdog.
    #[test]
    #[ignore = "needs LANAI_TEST_FIRMWARE"]
    fn down_and_handoff_end_stuck_send() {
        assert_handoff_ends_stuck_send(&[Command::DOWN]);
    }

    fn assert_handoff_ends_stuck_send(preceding_commands: &[Command]) {
        let image = std::fs::read(std::env::var_os("LANAI_TEST_FIRMWARE").unwrap()).unwrap();
        let testbed = Row::new(Model::Z8e, false).start_in_process(2);
        let (device, mut peer) = (testbed.device(0), testbed.nic(1));
        let reply = DmaMemory::new(&device, PAGE_SIZE).unwrap();
        let mut nic = lanai_driver::Nic::open(device.clone(), &testbed.config).unwrap();
        testbed.inject(0, Fault::StuckSend);
        nic.send_frame(&make_frame(peer.mac(), nic.mac(), 64, 0)).unwrap();
        testbed.runtime().sleep(Duration::from_millis(10));

        let write_bar = |offset, data: &[u8]| device.write(Region::Bar(0), offset, data).unwrap();
        for command in preceding_commands {
            write_bar(bar0::COMMAND, CommandRequest::new(*command, [0; 3], reply.address() + 8).as_bytes());
            testbed.runtime().sleep(Duration::from_millis(100));
        }
        write_bar(bar0::STAGING, &image);
        let skip = BootRequest::IMAGE_SKIP;
        let arguments = [bar0::STAGING + skip, image.len() - skip, skip, 0].map(|word| word as u32);
        write_bar(bar0::HANDOFF, BootRequest::new(reply.address(), arguments).as_bytes());
        let is_confirmed = || Ok((reply.span().read::<u32>(0) == u32::MAX).then_some(()));
        testbed.runtime().poll_for("the handoff", Duration::from_millis(500), is_confirmed).unwrap();

        nic.recover().unwrap();
        assert_frame_arrives(&mut nic, &mut peer, 1500);
    }

    #[test]
    #[ignore = "needs LANAI_TEST_FIRMWARE"]
    fn idle_second_takes_few_instructions() {
        let testbed = Row::new(Model::Z8e, false).start_in_process(2);
        let (mut nic, mut peer) = (testbed.nic(0), testbed.nic(1));
        // The driver of `peer` does not poll, and so keeps the interrupt token.
        let count_instructions = || {
            let (now, id) = (testbed.runtime().now(), FunctionId { nic: 1, function: 0 });
            testbed.simulation().with_firmware(|firmware| {
                firmware.with_function(now, id, |model, _| {
                    (model as &dyn Any).downcast_ref::<Z8e>().unwrap().chip().instruction_count()
                })
            })
        };
        assert!(!nic.wait(Duration::from_secs(1)).unwrap());
        let start_count = count_instructions().unwrap();
        assert!(!nic.wait(Duration::from_secs(2)).unwrap());
        let count_per_second = (count_instructions().unwrap() - start_count) / 2;
        assert!(count_per_second < 200_000, "{count_per_second} instructions in an idle second");
        assert_frame_arrives(&mut peer, &mut nic, 64);
    }
}
