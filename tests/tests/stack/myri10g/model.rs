//! Tests of the device model through its mailboxes and rings.

use std::time::Duration;

use lanai_driver::myri10g::Card;
use lanai_driver::seam::Region;
use lanai_driver::{MacAddr, Nic};
use lanai_firmware::models::myri10g::{counters, rules};
use lanai_harness::{Counter, Rule, Testbed};
use lanai_protocol::myri10g::{Command, CommandRequest, SendDescriptor, Status, TOKEN, bar0};
use lanai_test_support::frames::{expect_frame, make_frame};
use lanai_test_support::raw_driver::{BUFFER_OFFSET, RawDriver};
use zerocopy::IntoBytes;

use super::deliver_pause_frame;
use crate::device_interface::make_firmware_image;

const MILLISECOND: Duration = Duration::from_millis(1);
/// Flags of a small frame that has one descriptor.
const SINGLE_DESCRIPTOR_FLAGS: u8 = 0x13;
const PRESET_REPLY: [u8; 8] = [1, 2, 3, 4, 0xff, 0xff, 0xff, 0xff];

/// Writes the mailbox words of `command` in the order of `word_indices`, and returns the reply buffer.
fn write_command_words(
    driver: &RawDriver,
    command: Command,
    word_indices: impl Iterator<Item = usize>,
) -> [u8; 8] {
    driver.memory.span().write(BUFFER_OFFSET, &PRESET_REPLY);
    let request = CommandRequest::new(command, [0; 3], driver.memory.address() + BUFFER_OFFSET);
    for offset in word_indices.map(|index| 4 * index) {
        let word = &request.as_bytes()[offset..][..4];
        driver.card.device().write(Region::Bar(0), bar0::COMMAND + offset, word).unwrap();
    }
    driver.memory.span().read(BUFFER_OFFSET)
}

#[test]
fn command_without_a_value_leaves_the_value_word_unchanged() {
    let testbed = Testbed::in_process(1);
    let driver = RawDriver::configure(&testbed.device(0));
    for (command, expected) in [
        (Command::RESET, [1, 2, 3, 4, 0, 0, 0, 0]),
        (Command::PAUSE_ON, [1, 2, 3, 4, 0, 0, 0, 0]),
        (Command(9999), [1, 2, 3, 4, 0, 0, 0, 1]),
        (Command::ALIGNMENT_STATUS, [0; 8]),
    ] {
        assert_eq!(write_command_words(&driver, command, 0..16), expected, "{command}");
    }
}

#[test]
fn command_starts_when_all_words_are_written_in_any_order() {
    let testbed = Testbed::in_process(1);
    let driver = RawDriver::configure(&testbed.device(0));
    assert_eq!(write_command_words(&driver, Command::NONE, (1..16).rev()), PRESET_REPLY);
    assert_eq!(write_command_words(&driver, Command::NONE, 0..1)[4..], [0; 4]);
}

#[test]
fn completions_reach_the_host_only_with_an_interrupt_a_full_block_or_down() {
    let testbed = Testbed::in_process(2);
    let (mut driver, mut peer) = (RawDriver::start(&testbed.device(0)), testbed.nic(1));
    (0..64)
        .for_each(|index| driver.post_receive(false, driver.memory.address() + BUFFER_OFFSET + 128 * index));
    let count_completions = || {
        testbed.runtime().sleep(MILLISECOND);
        (0..).map_while(|index| driver.read_completion(index)).count()
    };
    let send_frames = |peer: &mut Nic, frame_count| {
        (0..frame_count)
            .for_each(|_| peer.send_frame(&make_frame(driver.card.mac(), peer.mac(), 64, 0)).unwrap());
    };
    driver.wait_for_interrupt();
    driver.acknowledge_interrupt();
    send_frames(&mut peer, 1);
    assert_eq!(count_completions(), 1);
    driver.acknowledge_interrupt();
    send_frames(&mut peer, 30);
    assert_eq!(count_completions(), 1, "the host holds the receive token");
    send_frames(&mut peer, 4);
    assert_eq!(count_completions(), 32, "the first block is full");
    driver.write_sram(Command::CLAIM_OFFSET, 0, TOKEN);
    assert_eq!(count_completions(), 35, "the token allowed an interrupt");
    send_frames(&mut peer, 2);
    assert_eq!(count_completions(), 35);
    driver.card.ask(Command::DOWN, 0).unwrap();
    assert_eq!(count_completions(), 37);
}

#[test]
fn reset_is_busy_only_while_a_dma_read_is_outstanding() {
    let testbed = Testbed::in_process(1);
    let mut driver = RawDriver::start(&testbed.device(0));
    driver.send(&[driver.make_descriptor(BUFFER_OFFSET, 64, SINGLE_DESCRIPTOR_FLAGS)]);
    testbed.simulation().with_firmware(|firmware| firmware.step(testbed.runtime().now()));
    assert_eq!(driver.card.try_command(Command::RESET, [0; 3]).unwrap(), Err(Status::BUSY));
    testbed.runtime().sleep(MILLISECOND);
    deliver_pause_frame(&testbed);
    driver.send(&[driver.make_descriptor(BUFFER_OFFSET, 64, SINGLE_DESCRIPTOR_FLAGS)]);
    testbed.runtime().sleep(MILLISECOND);
    assert_eq!(testbed.total(Counter::SentFrames), 1, "the pause frame must delay the second frame");
    driver.card.ask(Command::RESET, 0).unwrap();
}

#[test]
fn pause_frame_delays_sends_after_reset_and_is_counted() {
    let testbed = Testbed::in_process(1);
    let mut driver = RawDriver::start(&testbed.device(0));
    deliver_pause_frame(&testbed);
    driver.send(&[driver.make_descriptor(BUFFER_OFFSET, 64, SINGLE_DESCRIPTOR_FLAGS)]);
    testbed.runtime().sleep(3 * MILLISECOND);
    assert_eq!(
        (testbed.total(Counter::SentFrames), driver.read_interrupt_block().pause_frames.get()),
        (0, 1)
    );
    testbed.runtime().sleep(MILLISECOND);
    assert_eq!(testbed.total(Counter::SentFrames), 1);
}

#[test]
fn request_may_have_128_descriptors_but_not_129() {
    let testbed = Testbed::in_process(2);
    let (mut driver, mut peer) = (RawDriver::start(&testbed.device(0)), testbed.nic(1));
    let sent = make_frame(peer.mac(), driver.card.mac(), 1290, 1);
    driver.memory.span().write_bytes(BUFFER_OFFSET, &sent);
    for descriptor_count in [128, 129] {
        let mut descriptors: Vec<_> = (0..descriptor_count)
            .map(|index| driver.make_descriptor(BUFFER_OFFSET + 10 * index, 10, 0x11))
            .collect();
        (descriptors[0].flags, descriptors[0].count) = (SINGLE_DESCRIPTOR_FLAGS, descriptor_count as u8);
        driver.send(&descriptors);
    }
    assert_eq!(*expect_frame(&mut peer), sent[..1280]);
    testbed.expect_violation(rules::BAD_PIECE_COUNT);
}

#[test]
fn big_buffer_size_below_mtu_is_rejected_unless_buffers_can_be_chained() {
    let testbed = Testbed::in_process(1);
    let driver = RawDriver::configure(&testbed.device(0));
    let run_command = |command, value| driver.card.try_command(command, [value, 0, 0]).unwrap().err();
    let rejected = Some(Status::OUT_OF_RANGE);
    assert_eq!(run_command(Command::SET_MTU, 1514), None);
    assert_eq!(run_command(Command::SET_BIG_SIZE, 1515), rejected);
    assert_eq!(run_command(Command::SET_BIG_SIZE, 1516), None);
    assert_eq!(run_command(Command::SET_MTU, 9018), None);
    assert_eq!(run_command(Command::UP, 0), rejected);
    assert_eq!(run_command(Command::SET_BIG_SIZE, 6144), None);
    assert_eq!(run_command(Command::UP, 0), rejected);
    assert_eq!(run_command(Command::SET_BIG_SIZE, 4096), None);
    assert_eq!(run_command(Command::UP, 0), None);
}

#[test]
fn mtu_change_while_up_has_no_effect() {
    let testbed = Testbed::in_process(2);
    let (mut driver, mut peer) = (RawDriver::start(&testbed.device(0)), testbed.nic(1));
    driver.card.ask(Command::SET_MTU, 1000).unwrap();
    driver.post_receive(true, driver.memory.address() + BUFFER_OFFSET);
    peer.send_frame(&make_frame(driver.card.mac(), peer.mac(), 1001, 0)).unwrap();
    assert_eq!(driver.wait_for_completion().len.get(), 1001);
}

#[test]
fn flow_control_holds_frames_until_buffers_are_posted_or_the_fifo_overflows() {
    let testbed = Testbed::in_process(2);
    let (mut driver, mut peer) = (RawDriver::start(&testbed.device(0)), testbed.nic(1));
    (0..50).for_each(|_| peer.send_frame(&make_frame(driver.card.mac(), peer.mac(), 1012, 0)).unwrap());
    testbed.expect_total(counters::LINK_OVERFLOW, 3);
    driver.post_receive(true, driver.memory.address() + BUFFER_OFFSET);
    assert_eq!(driver.wait_for_completion().len.get(), 1012);
}

#[test]
fn up_after_down_needs_a_new_setup() {
    let testbed = Testbed::in_process(1);
    let driver = RawDriver::start(&testbed.device(0));
    driver.card.ask(Command::DOWN, 0).unwrap();
    assert_eq!(driver.wait_for_interrupt().down_events, 1);
    driver.acknowledge_interrupt();
    testbed.runtime().sleep(MILLISECOND);
    driver.card.ask(Command::UP, 0).unwrap_err();
    assert!(testbed.expect_violation(rules::UP_BEFORE_SETUP).detail.contains("set-completion-size"));
}

#[test]
fn tso_checksum_field_without_pseudo_header_sum_is_reported() {
    let testbed = Testbed::in_process(1);
    let (mut driver, mut frame) = (RawDriver::start(&testbed.device(0)), Vec::new());
    let ip = etherparse::PacketBuilder::ethernet2([2; 6], [2; 6]).ipv4([10, 0, 0, 1], [10, 0, 0, 2], 9);
    ip.tcp(1, 2, 3, 4).write(&mut frame, &[0; 1000]).unwrap();
    driver.memory.span().write_bytes(BUFFER_OFFSET, &frame);
    let descriptors = [
        driver.make_descriptor(BUFFER_OFFSET, 54, 0x03),
        driver.make_descriptor(BUFFER_OFFSET + 54, 1000, 0x2b),
    ];
    driver.send(&descriptors.map(|descriptor| SendDescriptor { field_or_mss: 1460.into(), ..descriptor }));
    assert!(testbed.expect_violation(Rule::BadSegmentation).detail.contains("pseudo-header sum 0x1805"));
}

#[test]
fn join_fails_with_hash_error_when_the_group_table_is_full() {
    let testbed = Testbed::in_process(1);
    let card = Card::open(&testbed.device(0)).unwrap();
    let first_failure = (0..2000u16).find_map(|index| {
        let group = MacAddr([1, 0, 0x5e, 0, (index >> 8) as u8, index as u8]);
        let reply = card.try_command(Command::JOIN_GROUP, Command::JOIN_GROUP.mac_arguments(group));
        Some((index, reply.unwrap().err()?))
    });
    assert_eq!(first_failure, Some((1000, Status::HASH_ERROR)));
}

#[test]
fn slice_commands_exist_only_in_rss_images() {
    let testbed = Testbed::in_process(1);
    for (version, expected) in [
        ("1.4.57 -P- myri10ge firmware", Some(Status::UNKNOWN_COMMAND)),
        ("1.4.57 -P- myri10ge ndis firmware", None),
    ] {
        let card = Card::open_with(&testbed.device(0), Some(&make_firmware_image(version))).unwrap();
        assert_eq!(card.try_command(Command::SLICE_LIMIT, [0; 3]).unwrap().err(), expected);
    }
}
