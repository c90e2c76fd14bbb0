//! Tests of the Myri-10G features that other drivers use and lanai's driver does not.

use std::time::Duration;

use lanai_driver::myri10g::Card;
use lanai_driver::seam::{InterruptKind, Region};
use lanai_driver::{BusAddr, Config, Error, MacAddr};
use lanai_firmware::models::myri10g::rules;
use lanai_harness::{Counter, Rule, Setup, Testbed};
use lanai_protocol::checksum::Sum;
use lanai_protocol::myri10g::{Command, FirmwareHeader, SendDescriptor, Status, TOKEN};
use lanai_test_support::frames::{TIMEOUT, assert_frame_arrives, expect_frame, make_frame};
use lanai_test_support::raw_driver::{BUFFER_OFFSET, RawDriver};
use zerocopy::IntoBytes;

#[test]
fn transmit_gathers_descriptors_and_receive_chains_buffers() {
    Setup::new(2).on_each_backend(|testbed| {
        let (mut driver, mut nic) = (
            RawDriver::start(&testbed.device(0)),
            testbed.nic_with(1, &Config { mtu: 9000, ..Config::default() }),
        );
        let sent = make_frame(nic.mac(), driver.card.mac(), 3000, 1);
        let segments = [(0x9001, 0..5), (0x5000, 5..2053), (0x7003, 2053..3000)];
        segments
            .iter()
            .for_each(|(offset, range)| driver.memory.span().write_bytes(*offset, &sent[range.clone()]));
        let mut descriptors =
            segments.map(|(offset, range)| driver.make_descriptor(offset, range.len(), 0x10));
        (descriptors[0].flags, descriptors[0].count) = (0x12, 3);
        driver.send(&descriptors);
        assert_eq!(*expect_frame(&mut nic), sent);

        let pages = [0x20000, 0x10000, 0x30000];
        pages.into_iter().for_each(|page| driver.post_receive(true, driver.memory.address() + page));
        let jumbo = make_frame(driver.card.mac(), nic.mac(), 9018, 2);
        nic.send_frame(&jumbo).unwrap();
        let completion = driver.wait_for_completion();
        assert_eq!((completion.len.get(), Sum(completion.sum.get())), (9018, Sum::of(&jumbo[14..])));
        let stored = pages.map(|page| driver.memory.span().at(page, 4096).to_vec()).concat();
        assert_eq!(stored, [&[0; 2], &jumbo[..], &[0; 3 * 4096 - 9020]].concat());
    });
}

#[test]
fn interrupt_waits_for_tokens_and_coalescing_delay() {
    let testbed = Testbed::in_process(2);
    let (device, mut nic, runtime) = (testbed.device(0), testbed.nic(1), testbed.runtime());
    let interrupt = device.set_interrupts(InterruptKind::Msi, 1).unwrap().remove(0);
    let is_interrupt_raised = || interrupt.wait(runtime.now() + Duration::from_millis(50));
    let mut driver = RawDriver::start(&device);
    assert!(is_interrupt_raised());
    assert_eq!(
        (
            driver.read_interrupt_block().link.get(),
            driver.read_interrupt_block().statistics_updated,
            driver.read_interrupt_block().read_tags.get()
        ),
        (1, 1, 15)
    );

    let mut deliver_frame = |driver: &mut RawDriver| {
        driver.post_receive(false, driver.memory.address() + BUFFER_OFFSET);
        nic.send_frame(&make_frame(driver.card.mac(), nic.mac(), 64, 0)).unwrap();
    };
    deliver_frame(&mut driver);
    assert!(!is_interrupt_raised(), "the host holds the interrupt token");
    driver.acknowledge_interrupt();
    assert!(is_interrupt_raised() && driver.read_interrupt_block().valid == 1);
    driver.acknowledge_interrupt();
    deliver_frame(&mut driver);
    assert!(!is_interrupt_raised(), "the host holds the receive token");

    driver.write_sram(Command::COALESCING_OFFSET, 0, 80_000);
    driver.write_sram(Command::CLAIM_OFFSET, 0, TOKEN);
    assert!(!interrupt.wait(runtime.now() + Duration::from_millis(29)), "50 ms of the 80 have passed");
    assert!(interrupt.wait(runtime.now() + Duration::from_millis(2)));

    driver.acknowledge_interrupt();
    driver.card.ask(Command::DOWN, 0).unwrap();
    assert!(interrupt.take_pending());
    assert_eq!(
        (
            driver.read_interrupt_block().down_events,
            driver.read_interrupt_block().statistics_updated,
            driver.read_interrupt_block().link.get()
        ),
        (1, 1, 1)
    );
}

#[test]
fn intx_stays_asserted_until_deassert_word_is_written() {
    Setup::new(1).on_each_backend(|testbed| {
        let device = testbed.device(0);
        let interrupt = device.set_interrupts(InterruptKind::Intx, 1).unwrap().remove(0);
        let is_asserted = || device.config::<u8>(6).unwrap() & 8 != 0;
        let driver = RawDriver::start(&device);
        assert!(interrupt.wait(testbed.runtime().now() + TIMEOUT));
        assert!(driver.wait_for_interrupt().valid != 0 && is_asserted());
        driver.write_sram(Command::DEASSERT_OFFSET, 0, 0);
        driver.wait_until("the NIC to clear `valid`", || {
            (driver.read_interrupt_block().valid == 0).then_some(())
        });
        assert!(!is_asserted());
    });
}

pub(crate) fn make_firmware_image(version: &str) -> Vec<u8> {
    let mut image = vec![0x5a; 5000];
    image[0x3c..0x40].copy_from_slice(&4000u32.to_be_bytes());
    image[4000..4192].copy_from_slice(FirmwareHeader::new(version).as_bytes());
    image
}

#[test]
fn open_loads_valid_image_and_otherwise_keeps_running_firmware() {
    Setup::new(2).on_each_backend(|testbed| {
        let directory = tempfile::tempdir().unwrap();
        let config = Config { firmware_folder: Some(directory.path().into()), ..Config::default() };
        for (file, expected_version) in [
            (make_firmware_image("1.4.99 test"), "1.4.99 test"),
            (make_firmware_image("2.0.0"), "lanai"),
            (vec![1; 10], "lanai"),
        ] {
            std::fs::write(directory.path().join("myri10ge_ethp_z8e.dat"), file).unwrap();
            let mut nic = testbed.nic_with(0, &config);
            assert!(nic.model().unwrap().ends_with(expected_version));
            assert_frame_arrives(&mut nic, &mut testbed.nic(1), 1000);
        }
    });
}

#[test]
fn invalid_commands_return_error_status() {
    Setup::new(2).lenient().on_each_backend(|testbed| {
        let (card, sibling) = (Card::open(&testbed.device(0)).unwrap(), testbed.nic(0));
        let group = Command::LEAVE_GROUP.mac_arguments(MacAddr([1, 2, 3, 4, 5, 6]));
        for (command, arguments, status) in [
            (Command(9999), [0; 3], Status::UNKNOWN_COMMAND),
            (Command::SET_MTU, [9399, 0, 0], Status::OUT_OF_RANGE),
            (Command::SET_COMPLETION_SIZE, [3000, 0, 0], Status::OUT_OF_RANGE),
            (Command::ENABLE_SLICES, [1000, 3, 0], Status::OUT_OF_RANGE),
            (Command::LEAVE_GROUP, group, Status::HASH_ERROR),
            (Command::SET_MAC, Command::SET_MAC.mac_arguments(sibling.mac()), Status::OUT_OF_RANGE),
        ] {
            assert_eq!(card.try_command(command, arguments).unwrap(), Err(status), "{command}");
        }
        assert_eq!(testbed.total(Counter::RefusedCommands), 6);
        let rates = card.test_dma().unwrap();
        assert!(rates.read > 0.0 && rates.both > rates.write);
    });
}

#[test]
fn set_mac_changes_unicast_filter() {
    Setup::new(2).on_each_backend(|testbed| {
        let (mut driver, mut nic, new_mac) =
            (RawDriver::start(&testbed.device(0)), testbed.nic(1), MacAddr([2, 1, 2, 3, 4, 5]));
        driver.card.command(Command::SET_MAC, Command::SET_MAC.mac_arguments(new_mac)).unwrap();
        driver.post_receive(false, driver.memory.address() + BUFFER_OFFSET);
        nic.send_frame(&make_frame(driver.card.mac(), nic.mac(), 70, 0)).unwrap();
        nic.send_frame(&make_frame(new_mac, nic.mac(), 80, 0)).unwrap();
        assert_eq!(
            (driver.wait_for_completion().len.get(), testbed.total(Counter::UnicastFiltered)),
            (80, 1)
        );
    });
}

#[test]
fn vendor_capability_locates_and_reads_eeprom_strings() {
    Setup::new(1).on_each_backend(|testbed| {
        let device = testbed.device(0);
        let read_byte = |offset: usize| usize::from(device.config::<u8>(offset).unwrap());
        let mut chain = std::iter::successors(Some(read_byte(0x34)), |position| {
            Some(read_byte(position + 1)).filter(|next| *next != 0)
        });
        let vendor = chain.find(|position| read_byte(*position) == 9).unwrap();
        let query_capability = |mode: u8, address: u32| {
            device.write(Region::Config, vendor + 0x10, &[mode]).unwrap();
            device.write(Region::Config, vendor + 0x18, &address.to_le_bytes()).unwrap();
            [0x18, 0x14].map(|register| u32::from_le(device.config(vendor + register).unwrap()))
        };
        let [strings, len] = query_capability(8, 3);
        assert_eq!((len, &query_capability(3, strings)[1].to_be_bytes()), (256, b"MAC="));
    });
}

#[test]
fn invalid_descriptor_halts_only_its_function_until_reset() {
    type Mutation = fn(SendDescriptor) -> SendDescriptor;
    let mutations: [(Rule, Mutation); 5] = [
        (Rule::UnmappedDma, |valid| SendDescriptor { address: 0x1000.into(), ..valid }),
        (rules::EMPTY_PIECE, |valid| SendDescriptor { len: 0.into(), ..valid }),
        (rules::CROSSED_BOUNDARY, |valid| SendDescriptor { address: valid.address + 2040, ..valid }),
        (rules::BAD_PIECE_COUNT, |valid| SendDescriptor { count: 200, ..valid }),
        (Rule::HalfWrittenRequest, |valid| SendDescriptor { count: 2, ..valid }),
    ];
    Setup::new(2).on_each_backend(|testbed| {
        let (device, mut sibling, mut peer) = (testbed.device(0), testbed.nic(0), testbed.nic(1));
        for (rule, mutate) in mutations {
            let mut driver = RawDriver::start(&device);
            driver.send(&[mutate(driver.make_descriptor(BUFFER_OFFSET, 64, 0x13))]);
            assert!(testbed.expect_violation(rule).detail.starts_with("send queue 0, slot "));
            assert_frame_arrives(&mut sibling, &mut peer, 64);
        }
        assert_frame_arrives(
            &mut lanai_driver::Nic::open(device, &Config::default()).unwrap(),
            &mut peer,
            64,
        );
    });
}

#[test]
fn unmapped_receive_buffer_halts_receiver_but_not_sender() {
    Setup::new(3).lenient().on_each_backend(|testbed| {
        let (mut driver, mut sender) = (RawDriver::start(&testbed.device(0)), testbed.nic(1));
        driver.post_receive(false, BusAddr(u64::MAX - 63));
        sender.send_frame(&make_frame(driver.card.mac(), sender.mac(), 100, 0)).unwrap();
        assert_eq!(testbed.expect_violation(Rule::UnmappedDma).function.nic, 0);
        assert_frame_arrives(&mut sender, &mut testbed.nic(2), 100);
        assert_eq!(testbed.total(Counter::NotUp), 1);
    });
}

#[test]
fn driver_error_reports_violation_that_halted_function() {
    Setup::new(2).on_each_backend(|testbed| {
        let (mut nic, mut peer) = (testbed.nic(0), testbed.nic(1));
        nic.device().set_bus_master(false).unwrap();
        peer.send_frame(&make_frame(nic.mac(), peer.mac(), 64, 0)).unwrap();
        let error = nic.wait(TIMEOUT).unwrap_err();
        assert!(
            matches!(error, Error::Failed { .. }) && error.to_string().contains("bus-master-off"),
            "{error}"
        );
        testbed.expect_violation(Rule::BusMasterOff);
    });
}

/// Random driver input must neither panic the firmware nor affect another function.
#[test]
fn random_descriptors_and_commands_affect_only_their_function() {
    let testbed = Testbed::in_process(2);
    let (device, mut sibling, mut peer) = (testbed.device(0), testbed.nic(0), testbed.nic(1));
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..300 {
        let mut driver = RawDriver::start(&device);
        for _ in 0..random.usize(..4) {
            let arguments = [(); 3].map(|()| random.u32(..) >> random.u32(..32));
            driver.card.try_command(Command(random.u32(2..66)), arguments).unwrap().ok();
        }
        driver.memory.span().write_bytes(
            BUFFER_OFFSET,
            &make_frame(driver.card.mac(), driver.card.mac(), 8192, random.u64(..)),
        );
        let descriptors = [(); 4].map(|()| SendDescriptor {
            count: random.u8(..4),
            field_or_mss: (random.u16(..) >> random.u32(..16)).into(),
            checksum_start: random.u8(..),
            ..driver.make_descriptor(
                BUFFER_OFFSET + 2048 * random.usize(..2),
                random.usize(..2100) >> random.u32(..8),
                random.u8(..64),
            )
        });
        (0..3).for_each(|_| {
            driver.post_receive(random.bool(), driver.memory.address() + random.usize(BUFFER_OFFSET..0x41000))
        });
        driver.send(&descriptors);
        assert_frame_arrives(&mut sibling, &mut peer, 64);
    }
    let violations = testbed.take_violations();
    assert!(violations.len() > 100 && violations.iter().all(|violation| violation.function.function == 0));
}

#[test]
fn intx_without_interrupt_block_leaves_firmware_idle() {
    let testbed = Testbed::in_process(1);
    let _device = testbed.device(0);
    let steps = testbed.simulation().with_firmware(|firmware| {
        firmware
            .with_function(
                testbed.runtime().now(),
                lanai_harness::FunctionId { nic: 0, function: 0 },
                |_, context| context.raise_interrupt(0),
            )
            .unwrap();
        [(); 2].map(|()| firmware.step(testbed.runtime().now()))
    });
    assert_eq!(steps[1], lanai_firmware::device::PollResult::IDLE);
}
