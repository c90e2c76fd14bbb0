//! Each test violates the driver-device interface in one way, and checks the rule that the emulator reports.

use lanai_driver::BusAddr;
use lanai_driver::seam::{Access, DmaMemory, Region};
use lanai_firmware::models::myri10g::rules;
use lanai_harness::{Backend, Rule, Setup, Testbed};
use lanai_protocol::myri10g::{BootRequest, Command, CommandRequest, SendDescriptor, TOKEN, bar0};
use lanai_test_support::frames::{assert_frame_arrives, make_frame};
use lanai_test_support::raw_driver::{BUFFER_OFFSET, RawDriver};
use zerocopy::IntoBytes;

/// Flags of a small frame that has one descriptor.
pub(crate) const SINGLE_DESCRIPTOR_FLAGS: u8 = 0x13;

/// Asserts on both backends that `violate_rule` causes a violation of `rule` whose detail contains `expected_detail`,
/// and that other functions keep working.
#[track_caller]
pub(crate) fn assert_violation(
    rule: Rule,
    expected_detail: &str,
    violate_rule: impl Fn(&Testbed, &mut RawDriver),
) {
    Setup::new(2).on_each_backend(|testbed| {
        let mut driver = RawDriver::configure(&testbed.device(0));
        violate_rule(testbed, &mut driver);
        let violation = testbed.expect_violation(rule);
        assert!(violation.to_string().starts_with(&format!("nic0.0: {rule}: ")), "{violation}");
        assert!(violation.detail.contains(expected_detail), "{violation}");
        assert_frame_arrives(&mut testbed.nic(0), &mut testbed.nic(1), 64);
        // Reset the function, so that dropping the driver causes no second violation.
        driver.card.device().reset().unwrap();
    });
}

#[track_caller]
fn assert_send_violation(
    rule: Rule,
    expected_detail: &str,
    request: impl Fn(&RawDriver) -> Vec<SendDescriptor>,
) {
    assert_violation(rule, expected_detail, |_, driver| {
        bring_up(driver);
        driver.send(&request(driver));
    });
}

pub(crate) fn bring_up(driver: &RawDriver) {
    driver.card.ask(Command::UP, 0).unwrap();
}

pub(crate) fn deliver_frame(testbed: &Testbed, driver: &RawDriver) {
    let mut sender = testbed.nic(1);
    sender.send_frame(&make_frame(driver.card.mac(), sender.mac(), 64, 0)).unwrap();
}

fn write_mailbox(driver: &RawDriver, offset: usize, bytes: &[u8]) {
    driver.card.device().write(Region::Bar(0), offset, bytes).unwrap();
}

#[test]
fn truncated_bus_address_is_reported() {
    assert_send_violation(Rule::UnmappedDma, "send queue 0, slot 0: cannot read from 0x", |driver| {
        let valid = driver.make_descriptor(BUFFER_OFFSET, 64, SINGLE_DESCRIPTOR_FLAGS);
        vec![SendDescriptor { address: u64::from(valid.address().low()).into(), ..valid }]
    });
}

#[test]
fn read_only_receive_buffer_is_reported() {
    assert_violation(
        Rule::ForbiddenDma,
        "small receive ring 0, slot 0: cannot write to",
        |testbed, driver| {
            let device = driver.card.device().clone();
            driver
                .post_receive(false, device.map_dma(&device.allocate(4096).unwrap(), Access::READ).unwrap());
            bring_up(driver);
            deliver_frame(testbed, driver);
        },
    );
}

#[test]
fn bus_mastering_disabled_while_up_is_reported() {
    assert_violation(Rule::BusMasterOff, "bus mastering is off", |testbed, driver| {
        driver.post_receive(false, driver.memory.address() + BUFFER_OFFSET);
        bring_up(driver);
        driver.card.device().set_bus_master(false).unwrap();
        deliver_frame(testbed, driver);
    });
}

#[test]
fn misaligned_completion_ring_is_reported() {
    assert_violation(Rule::UnalignedAddress, "completion ring 0, slot 0", |testbed, driver| {
        driver.card.tell(Command::SET_COMPLETION_RING, driver.memory.address() + 0x1002, 0).unwrap();
        driver.post_receive(false, driver.memory.address() + BUFFER_OFFSET);
        bring_up(driver);
        driver.wait_for_interrupt();
        driver.acknowledge_interrupt();
        deliver_frame(testbed, driver);
    });
}

#[test]
fn zero_length_descriptor_is_reported() {
    assert_send_violation(rules::EMPTY_PIECE, "length 0, count 1, flags 0x13 plain first small", |driver| {
        vec![driver.make_descriptor(BUFFER_OFFSET, 0, SINGLE_DESCRIPTOR_FLAGS)]
    });
}

#[test]
fn descriptor_crossing_send_boundary_is_reported() {
    assert_send_violation(rules::CROSSED_BOUNDARY, "slot 1: a piece crosses a multiple of 2048", |driver| {
        vec![
            driver.make_descriptor(BUFFER_OFFSET, 64, SINGLE_DESCRIPTOR_FLAGS),
            driver.make_descriptor(BUFFER_OFFSET + 2000, 64, SINGLE_DESCRIPTOR_FLAGS),
        ]
    });
}

#[test]
fn zero_descriptor_count_is_reported() {
    assert_send_violation(rules::BAD_PIECE_COUNT, "count 0", |driver| {
        vec![SendDescriptor {
            count: 0,
            ..driver.make_descriptor(BUFFER_OFFSET, 64, SINGLE_DESCRIPTOR_FLAGS)
        }]
    });
}

#[test]
fn first_descriptor_published_before_second_is_reported() {
    assert_send_violation(Rule::HalfWrittenRequest, "slot 1: the request was published before", |driver| {
        vec![SendDescriptor {
            count: 2,
            ..driver.make_descriptor(BUFFER_OFFSET, 64, SINGLE_DESCRIPTOR_FLAGS)
        }]
    });
}

#[test]
fn flags_written_first_after_ring_wrap_are_reported() {
    assert_violation(Rule::HalfWrittenRequest, "slot 0: its flags were written before", |testbed, driver| {
        let slot_count = driver.card.ask(Command::SEND_RING_SIZE, 0).unwrap() / 16;
        let descriptors =
            vec![driver.make_descriptor(BUFFER_OFFSET, 64, SINGLE_DESCRIPTOR_FLAGS); slot_count / 2];
        bring_up(driver);
        for send_count in [slot_count / 2, slot_count] {
            driver.send(&descriptors);
            driver.wait_until("the send count", || {
                let block = driver.wait_for_interrupt();
                driver.acknowledge_interrupt();
                (block.send_count.get() as usize == send_count).then_some(())
            });
        }
        testbed.expect_total(lanai_harness::Counter::SentFrames, slot_count as u64);
        driver.write_sram(Command::SEND_RING_OFFSET, 12, 0x0001_0013);
    });
}

#[test]
fn first_flag_on_later_descriptor_is_reported() {
    assert_send_violation(Rule::BadFlags, "piece 1 needs", |driver| {
        let descriptor = driver.make_descriptor(BUFFER_OFFSET, 64, SINGLE_DESCRIPTOR_FLAGS);
        vec![SendDescriptor { count: 2, ..descriptor }, descriptor]
    });
}

#[test]
fn missing_odd_checksum_flag_is_reported() {
    assert_send_violation(Rule::BadFlags, "63 bytes come before piece 1", |driver| {
        vec![
            SendDescriptor { count: 2, ..driver.make_descriptor(BUFFER_OFFSET, 63, 0x1b) },
            driver.make_descriptor(BUFFER_OFFSET, 64, 0x19),
        ]
    });
}

#[test]
fn missing_tso_segment_boundary_flag_is_reported() {
    assert_send_violation(Rule::BadFlags, "payload bytes 0..2000 need the flags 0x3a", |driver| {
        let descriptors = [
            driver.make_descriptor(BUFFER_OFFSET, 54, 0x03),
            driver.make_descriptor(BUFFER_OFFSET + 2048, 2000, 0x2b),
        ];
        descriptors.map(|descriptor| SendDescriptor { field_or_mss: 1460.into(), ..descriptor }).into()
    });
}

#[test]
fn tso_header_split_at_odd_offset_is_reported() {
    assert_send_violation(
        Rule::BadSegmentation,
        "slot 1: the TSO header is split at the odd offset 35",
        |driver| {
            let first = SendDescriptor { count: 2, ..driver.make_descriptor(BUFFER_OFFSET, 35, 0x03) };
            let descriptors = [
                first,
                driver.make_descriptor(BUFFER_OFFSET + 35, 19, 0x05),
                driver.make_descriptor(BUFFER_OFFSET + 54, 1000, 0x2b),
            ];
            descriptors.map(|descriptor| SendDescriptor { field_or_mss: 1460.into(), ..descriptor }).into()
        },
    );
}

#[test]
fn oversize_frame_is_reported() {
    assert_send_violation(Rule::OversizeFrame, "10240 bytes", |driver| {
        let mut descriptors = vec![driver.make_descriptor(BUFFER_OFFSET, 2048, 0x10); 5];
        (descriptors[0].flags, descriptors[0].count) = (0x12, 5);
        descriptors
    });
}

#[test]
fn byte_swapped_checksum_offset_is_reported() {
    assert_send_violation(Rule::BadChecksumOffset, "checksum from 34 into 10240", |driver| {
        let field_or_mss = 40u16.swap_bytes().into();
        vec![SendDescriptor {
            checksum_start: 34,
            field_or_mss,
            ..driver.make_descriptor(BUFFER_OFFSET, 64, 0x1b)
        }]
    });
}

#[test]
fn segmentation_of_non_tcp_frame_is_reported() {
    assert_send_violation(Rule::BadSegmentation, "tso-header first small, MSS 1460", |driver| {
        let descriptors = [
            driver.make_descriptor(BUFFER_OFFSET, 54, 0x03),
            driver.make_descriptor(BUFFER_OFFSET + 64, 1000, 0x2b),
        ];
        descriptors.map(|descriptor| SendDescriptor { field_or_mss: 1460.into(), ..descriptor }).to_vec()
    });
}

#[test]
fn nonzero_reserved_byte_is_reported() {
    assert_send_violation(Rule::ReservedBits, "send queue 0, slot 0", |driver| {
        vec![SendDescriptor {
            reserved: 7,
            ..driver.make_descriptor(BUFFER_OFFSET, 64, SINGLE_DESCRIPTOR_FLAGS)
        }]
    });
}

#[test]
fn unpadded_frame_is_reported() {
    assert_send_violation(Rule::UnpaddedFrame, "pad 42 bytes", |driver| {
        vec![driver.make_descriptor(BUFFER_OFFSET, 42, SINGLE_DESCRIPTOR_FLAGS)]
    });
}

#[test]
fn receive_buffer_crossing_page_is_reported() {
    assert_violation(rules::BUFFER_CROSSES_PAGE, "big receive ring 0, slot 1", |_, driver| {
        [0, 5000]
            .into_iter()
            .for_each(|offset| driver.post_receive(true, driver.memory.address() + BUFFER_OFFSET + offset));
        bring_up(driver);
    });
}

#[test]
fn buffer_posted_twice_is_reported() {
    assert_violation(Rule::BufferPostedTwice, "small receive ring 0, slot 2", |_, driver| {
        [0, 128, 0]
            .into_iter()
            .for_each(|offset| driver.post_receive(false, driver.memory.address() + BUFFER_OFFSET + offset));
        bring_up(driver);
    });
}

#[test]
fn completion_ring_overrun_is_reported() {
    assert_violation(Rule::CompletionOverrun, "completion ring 0, slot 0", |testbed, driver| {
        driver.card.ask(Command::SET_COMPLETION_SIZE, 1 << 31 | 8).unwrap();
        (0..4).for_each(|index| {
            driver.post_receive(false, driver.memory.address() + BUFFER_OFFSET + 128 * index)
        });
        bring_up(driver);
        (0..4).for_each(|_| deliver_frame(testbed, driver));
    });
}

#[test]
fn unmapping_posted_buffer_is_reported() {
    assert_violation(Rule::UnmappedInUse, "big receive ring 0, slot 0 holds the buffer", |_, driver| {
        let buffer = DmaMemory::new(driver.card.device(), 4096).unwrap();
        driver.post_receive(true, buffer.address());
        bring_up(driver);
    });
}

#[test]
fn unmapping_keep_alive_target_is_reported() {
    assert_violation(Rule::UnmappedInUse, "keep-alive reads", |_, driver| {
        let target = DmaMemory::new(driver.card.device(), 4096).unwrap();
        let arguments = [target.address().high(), target.address().low(), 1, 0];
        write_mailbox(driver, bar0::KEEP_ALIVE, BootRequest::new(target.address(), arguments).as_bytes());
    });
}

#[test]
fn up_command_before_ring_setup_is_reported() {
    assert_violation(
        rules::UP_BEFORE_SETUP,
        "set-completion-size (13) has to come before up (14)",
        |_, driver| {
            driver.card.ask(Command::RESET, 0).unwrap();
            driver.card.ask(Command::UP, 0).unwrap_err();
        },
    );
}

#[test]
fn buffer_size_change_while_up_is_reported() {
    assert_violation(Rule::SetupWhileUp, "set-small-size (5)", |_, driver| {
        bring_up(driver);
        driver.card.ask(Command::SET_SMALL_SIZE, 200).unwrap();
    });
}

#[test]
fn enabling_slices_without_limit_query_is_reported() {
    assert_violation(rules::SLICES_UNPREPARED, "slice-limit (35)", |_, driver| {
        driver.card.command(Command::ENABLE_SLICES, [2, 3, 0]).unwrap();
    });
}

#[test]
fn partial_mailbox_write_is_reported() {
    assert_violation(rules::PARTIAL_MAILBOX, "not byte 24", |_, driver| {
        driver.memory.span().write(BUFFER_OFFSET + 4, &u32::MAX);
        let request = CommandRequest::new(Command::NONE, [0; 3], driver.memory.address() + BUFFER_OFFSET);
        write_mailbox(driver, bar0::COMMAND, &request.as_bytes()[..24]);
        write_mailbox(driver, bar0::COMMAND + 60, &[0; 4]);
        write_mailbox(driver, bar0::COMMAND, request.as_bytes());
    });
}

#[test]
fn reply_buffer_without_preset_is_reported() {
    assert_violation(rules::STALE_REPLY, "command version (2)", |_, driver| {
        let request = CommandRequest::new(Command::VERSION, [0; 3], driver.memory.address() + BUFFER_OFFSET);
        write_mailbox(driver, bar0::COMMAND, request.as_bytes());
    });
}

#[test]
fn byte_swapped_token_is_reported() {
    assert_violation(rules::BAD_TOKEN, "holds 0x3000000", |_, driver| {
        bring_up(driver);
        driver.wait_for_interrupt();
        driver.write_sram(Command::CLAIM_OFFSET, 4, TOKEN.swap_bytes());
    });
}

#[test]
fn write_to_unknown_register_is_reported() {
    assert_violation(Rule::StrayWrite, "0xf90000", |_, driver| write_mailbox(driver, 0xf9_0000, &[0; 64]));
}

#[test]
fn handoff_to_missing_image_is_reported() {
    assert_violation(rules::BAD_FIRMWARE, "not Ethernet", |_, driver| {
        let request = BootRequest::new(BusAddr(0), [0x10_0008, 4096, 8, 0]);
        write_mailbox(driver, bar0::HANDOFF, request.as_bytes());
    });
}

fn send_runt_frame(testbed: &Testbed) {
    let mut driver = RawDriver::start(&testbed.device(0));
    driver.send(&[driver.make_descriptor(BUFFER_OFFSET, 42, SINGLE_DESCRIPTOR_FLAGS)]);
    testbed.runtime().sleep(std::time::Duration::from_secs(1));
}

#[test]
#[should_panic(expected = "nic0.0: unpadded-frame")]
fn testbed_drop_panics_on_unexpected_violation() {
    send_runt_frame(&Testbed::in_process(1));
}

#[test]
fn unpadded_frame_is_sent_when_strict_mode_is_off() {
    let testbed = Setup::new(1).lenient().start(Backend::InProcess);
    send_runt_frame(&testbed);
    assert_eq!(testbed.total(lanai_harness::Counter::SentFrames), 1);
}
