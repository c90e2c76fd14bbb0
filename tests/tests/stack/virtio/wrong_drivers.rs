//! Each test violates the virtio specification in one way, and checks the rule that the emulator reports.
//!
//! Only a build with debug assertions observes each store, which some of the tests require.

use lanai_driver::seam::{Access, Region};
use lanai_firmware::models::virtio::rules;
use lanai_harness::{Backend, Rule, Testbed};
use lanai_protocol::virtio::control::Command;
use lanai_protocol::virtio::header::{GSO_TCPV4, Header, NEEDS_CSUM};
use lanai_protocol::virtio::pci::common;
use lanai_protocol::virtio::ring::{AVAIL, INDEX_OFFSET, INDIRECT, NEXT, WRITE};
use lanai_protocol::virtio::{DeviceStatus, Features};
use lanai_protocol::{BusAddr, MacAddr};
use lanai_test_support::frames::make_frame;
use lanai_test_support::raw_virtio::{
    CONFIG_OFFSET, Element, QUEUE_SIZE, RECEIVE_QUEUE, RawVirtio, SEND_QUEUE,
};

use super::{BOTH_FORMATS, create_setup};

const SPLIT: [Features; 1] = [Features::empty()];
const PACKED: [Features; 1] = [Features::RING_PACKED];

#[track_caller]
fn check_report(testbed: &Testbed, driver: &RawVirtio, rule: Rule, expected_detail: &str) {
    let violation = testbed.expect_violation(rule);
    assert!(violation.detail.contains(expected_detail), "{violation}");
    assert!(driver.read_status().contains(DeviceStatus::NEEDS_RESET));
}

/// Asserts on both backends that `initialize` causes a violation of `rule` whose detail contains `expected_detail`.
#[track_caller]
fn assert_setup_violation(rule: Rule, expected_detail: &str, initialize: impl Fn(&mut RawVirtio)) {
    create_setup().on_each_backend(|testbed| {
        let mut driver = RawVirtio::open(testbed.device(0));
        initialize(&mut driver);
        check_report(testbed, &driver, rule, expected_detail);
    });
}

/// Asserts the same of `misuse`, on a device that has been started with each of `feature_sets`. It runs in process,
/// where the device sees every store but runs only while the driver waits.
#[track_caller]
fn assert_violation(
    feature_sets: &[Features],
    rule: Rule,
    expected_detail: &str,
    misuse: impl Fn(&Testbed, &mut RawVirtio),
) {
    for features in feature_sets {
        let testbed = create_setup().start(Backend::InProcess);
        let mut driver = RawVirtio::start(testbed.device(0), *features);
        misuse(&testbed, &mut driver);
        check_report(&testbed, &driver, rule, expected_detail);
    }
}

fn add_to_both_formats(features: Features) -> [Features; 2] {
    BOTH_FORMATS.map(|format| format | features)
}

fn create_broadcast(driver: &mut RawVirtio, header: Header) -> Element {
    driver.create_packet(header, &make_frame(MacAddr::BROADCAST, driver.read_mac(), 64, 0))
}

fn create_valid_packet(driver: &mut RawVirtio) -> Element {
    create_broadcast(driver, Header::default())
}

fn send_valid_packets(driver: &mut RawVirtio, count: usize) {
    for _ in 0..count {
        let packet = create_valid_packet(driver);
        driver.submit(SEND_QUEUE, &[packet]);
        driver.wait_used(SEND_QUEUE);
    }
}

fn send_header(driver: &mut RawVirtio, header: Header) {
    let packet = create_broadcast(driver, header);
    driver.submit(SEND_QUEUE, &[packet]);
}

fn deliver_frame(testbed: &Testbed, driver: &RawVirtio) {
    let mut sender = testbed.nic(1);
    sender.send_frame(&make_frame(driver.read_mac(), sender.mac(), 64, 0)).unwrap();
}

#[test]
fn driver_ok_without_features_ok_is_bad_status_sequence() {
    assert_setup_violation(rules::BAD_STATUS_SEQUENCE, "to ACKNOWLEDGE | DRIVER | DRIVER_OK", |driver| {
        driver.add_status(DeviceStatus::DRIVER_OK);
    });
}

#[test]
fn accepting_mtu_is_feature_not_offered() {
    assert_setup_violation(rules::FEATURE_NOT_OFFERED, "accepted MTU", |driver| {
        driver.accept_features(Features::VERSION_1 | Features::MTU);
    });
}

#[test]
fn tso_without_checksum_offload_is_missing_feature() {
    assert_setup_violation(rules::MISSING_FEATURE, "HOST_TSO4 without CSUM", |driver| {
        driver.accept_features(Features::VERSION_1 | Features::HOST_TSO4);
    });
}

#[test]
fn notification_during_setup_is_kick_before_driver_ok() {
    assert_setup_violation(rules::KICK_BEFORE_DRIVER_OK, "queue 0 was notified", |driver| {
        driver.accept_features(Features::VERSION_1);
        driver.enable_queues();
        driver.post_receive(RECEIVE_QUEUE, 2048);
        driver.add_status(DeviceStatus::DRIVER_OK);
    });
}

#[test]
fn wide_status_write_is_bad_access_width() {
    assert_setup_violation(rules::BAD_ACCESS_WIDTH, "4 bytes at 0x14, but DEVICE_STATUS takes 1", |driver| {
        driver.write(common::DEVICE_STATUS, 3u32);
    });
}

#[test]
fn legacy_mac_write_is_read_only_register() {
    assert_setup_violation(rules::READ_ONLY_REGISTER, "MAC[0]", |driver| driver.write(CONFIG_OFFSET, 2u8));
}

#[test]
fn vector_outside_table_is_bad_vector() {
    assert_setup_violation(rules::BAD_VECTOR, "vector 18", |driver| {
        driver.write(common::CONFIG_MSIX_VECTOR, 18u16)
    });
}

/// Enables the receive queue with `features`, after `change` has modified its valid setup.
fn start_with_changed_queue(driver: &mut RawVirtio, features: Features, change: impl Fn(&RawVirtio)) {
    driver.accept_features(features | Features::VERSION_1);
    driver.configure_queue(RECEIVE_QUEUE);
    change(driver);
    driver.write(common::QUEUE_ENABLE, 1u16);
    driver.add_status(DeviceStatus::DRIVER_OK);
}

#[test]
fn split_ring_of_six_entries_is_bad_queue_size() {
    assert_setup_violation(rules::BAD_QUEUE_SIZE, "receive queue 0: the size is 6", |driver| {
        start_with_changed_queue(driver, Features::empty(), |driver| driver.write(common::QUEUE_SIZE, 6u16));
    });
}

#[test]
fn used_ring_directly_after_available_ring_is_unaligned_address() {
    assert_setup_violation(Rule::UnalignedAddress, "the used ring at", |driver| {
        let address = driver.memory.address() + driver.area_offsets(RECEIVE_QUEUE)[1] + 6 + 2 * QUEUE_SIZE;
        start_with_changed_queue(driver, Features::empty(), |driver| {
            driver.write(common::QUEUE_DEVICE, address.low())
        });
    });
}

#[test]
fn reused_ring_memory_is_ring_not_zeroed() {
    assert_setup_violation(rules::RING_NOT_ZEROED, "used ring's flags and index", |driver| {
        let offset = driver.area_offsets(RECEIVE_QUEUE)[2] + INDEX_OFFSET;
        start_with_changed_queue(driver, Features::empty(), |driver| {
            driver.memory.span().write(offset, &5u16)
        });
    });
    assert_setup_violation(rules::RING_NOT_ZEROED, "USED flags", |driver| {
        start_with_changed_queue(driver, Features::RING_PACKED, |driver| {
            driver.memory.span().at(32, 16).fill(0xff)
        });
    });
}

#[test]
fn resizing_enabled_queue_is_setup_while_up() {
    assert_setup_violation(Rule::SetupWhileUp, "QUEUE_SIZE of queue 0", |driver| {
        start_with_changed_queue(driver, Features::empty(), |_| ());
        driver.write(common::QUEUE_SIZE, 4u16);
    });
}

#[test]
fn publishing_without_notification_is_missing_kick() {
    let feature_sets = [Features::empty(), Features::EVENT_IDX, Features::RING_PACKED];
    assert_violation(&feature_sets, rules::MISSING_KICK, "send queue 0, slot 2", |_, driver| {
        send_valid_packets(driver, 2);
        let packet = create_valid_packet(driver);
        driver.post(SEND_QUEUE, &[packet]);
    });
}

#[test]
fn notifying_with_available_index_is_bad_kick() {
    assert_violation(&SPLIT, rules::BAD_KICK, "the value is 7; expected 1", |_, driver| {
        driver.write_doorbell(SEND_QUEUE, 7);
    });
}

#[cfg(debug_assertions)]
#[test]
fn publishing_more_chains_than_slots_is_ring_overrun() {
    assert_violation(
        &BOTH_FORMATS,
        Rule::RingOverrun,
        "send queue 0, slot 0: the device owns all 8",
        |_, driver| {
            let packet = create_valid_packet(driver);
            (0..=QUEUE_SIZE).for_each(|_| driver.submit(SEND_QUEUE, &[packet]));
        },
    );
}

#[test]
fn available_index_modulo_ring_size_is_index_out_of_range() {
    assert_violation(&SPLIT, Rule::IndexOutOfRange, "the available index is 0 after 7", |_, driver| {
        send_valid_packets(driver, QUEUE_SIZE - 1);
        driver.write_available_index(SEND_QUEUE, 0);
    });
}

#[test]
fn descriptor_index_that_does_not_wrap_is_index_out_of_range() {
    assert_violation(&SPLIT, Rule::IndexOutOfRange, "the descriptor index is 8", |_, driver| {
        send_valid_packets(driver, QUEUE_SIZE);
        driver.publish_head(SEND_QUEUE, QUEUE_SIZE);
    });
}

#[test]
fn wrap_counter_that_does_not_flip_is_bad_wrap_counter() {
    assert_violation(&PACKED, rules::BAD_WRAP_COUNTER, "send queue 0, slot 0", |_, driver| {
        send_valid_packets(driver, QUEUE_SIZE);
        let (address, len, _) = create_valid_packet(driver);
        driver.write_descriptor(SEND_QUEUE, 0, (address, len, AVAIL), 0);
    });
}

#[test]
fn descriptor_linked_to_itself_is_chain_loop() {
    assert_violation(&SPLIT, rules::CHAIN_LOOP, "send queue 0, slot 0", |_, driver| {
        let (address, len, _) = create_valid_packet(driver);
        driver.write_descriptor(SEND_QUEUE, 3, (address, len, NEXT), 3);
        driver.publish_head(SEND_QUEUE, 3);
    });
}

#[cfg(debug_assertions)]
#[test]
fn packed_head_before_rest_of_chain_is_half_written_request() {
    assert_violation(
        &PACKED,
        Rule::HalfWrittenRequest,
        "published before its next descriptor",
        |_, driver| {
            let (address, len, _) = create_valid_packet(driver);
            driver.write_descriptor(SEND_QUEUE, 0, (address, 12, AVAIL | NEXT), 0);
            driver.write_descriptor(SEND_QUEUE, 1, (address + 12, len - 12, AVAIL), 0);
            driver.kick(SEND_QUEUE);
        },
    );
}

#[cfg(debug_assertions)]
#[test]
fn publishing_before_address_is_written_is_descriptor_changed() {
    assert_violation(
        &BOTH_FORMATS,
        Rule::DescriptorChanged,
        "(was descriptor 0: address 0x0",
        |_, driver| {
            let (address, len, _) = create_valid_packet(driver);
            driver.post(SEND_QUEUE, &[(BusAddr(0), len, 0)]);
            driver.memory.span().write(driver.area_offsets(SEND_QUEUE)[0], &address.0);
            driver.kick(SEND_QUEUE);
        },
    );
}

#[cfg(debug_assertions)]
#[test]
fn rewriting_send_buffer_before_completion_is_buffer_changed() {
    assert_violation(&BOTH_FORMATS, Rule::BufferChanged, "send queue 0, slot 0", |_, driver| {
        let packet = create_valid_packet(driver);
        driver.submit(SEND_QUEUE, &[packet]);
        driver.memory.span().write(driver.buffer_offset(packet) + 40, &0u64);
    });
}

#[test]
fn posting_owned_buffer_or_descriptor_is_buffer_posted_twice() {
    assert_violation(
        &BOTH_FORMATS,
        Rule::BufferPostedTwice,
        "slot 1: the device still owns the buffer",
        |_, driver| {
            let buffer = driver.post_receive(RECEIVE_QUEUE, 2048);
            driver.submit(RECEIVE_QUEUE, &[buffer]);
        },
    );
    assert_violation(&SPLIT, Rule::BufferPostedTwice, "the device still owns the descriptor", |_, driver| {
        driver.post_receive(RECEIVE_QUEUE, 2048);
        driver.publish_head(RECEIVE_QUEUE, 0);
    });
}

#[test]
fn wrong_buffer_direction_is_bad_flags() {
    assert_violation(
        &BOTH_FORMATS,
        Rule::BadFlags,
        "a receive buffer is not device-writable",
        |testbed, driver| {
            let buffer = driver.create_buffer(&[0; 2048], 0);
            driver.submit(RECEIVE_QUEUE, &[buffer]);
            deliver_frame(testbed, driver);
        },
    );
    assert_violation(&BOTH_FORMATS, Rule::BadFlags, "a send buffer is device-writable", |_, driver| {
        let (address, len, _) = create_valid_packet(driver);
        driver.submit(SEND_QUEUE, &[(address, len, WRITE)]);
    });
}

#[test]
fn mergeable_buffer_shorter_than_header_is_buffer_too_short() {
    let feature_sets = add_to_both_formats(Features::MRG_RXBUF);
    assert_violation(&feature_sets, rules::BUFFER_TOO_SHORT, "the header alone has 12", |testbed, driver| {
        driver.post_receive(RECEIVE_QUEUE, 10);
        deliver_frame(testbed, driver);
    });
}

#[test]
fn table_length_in_descriptors_is_bad_indirect_table() {
    let feature_sets = add_to_both_formats(Features::INDIRECT_DESC);
    assert_violation(&feature_sets, rules::BAD_INDIRECT_TABLE, "length 1,", |_, driver| {
        let packet = create_valid_packet(driver);
        let (address, ..) = driver.create_buffer(&driver.encode_table(&[packet]), 0);
        driver.submit(SEND_QUEUE, &[(address, 1, INDIRECT)]);
    });
}

#[test]
fn offload_table_or_command_without_its_feature_is_feature_not_negotiated() {
    let rule = rules::FEATURE_NOT_NEGOTIATED;
    assert_violation(&SPLIT, rule, "requires the feature CSUM", |_, driver| {
        send_header(driver, Header { flags: NEEDS_CSUM, ..Header::default() });
    });
    assert_violation(&BOTH_FORMATS, rule, "requires the feature INDIRECT_DESC", |_, driver| {
        let packet = create_valid_packet(driver);
        let table = driver.create_buffer(&driver.encode_table(&[packet]), INDIRECT);
        driver.submit(SEND_QUEUE, &[table]);
    });
    assert_violation(
        &[Features::CTRL_VQ],
        rule,
        "command promiscuous requires the feature CTRL_RX",
        |_, driver| {
            driver.submit_command(Command::Promiscuous as u16, &[1]);
        },
    );
}

#[test]
fn checksum_offset_from_frame_start_is_bad_checksum_offset() {
    assert_violation(&[Features::CSUM], Rule::BadChecksumOffset, "frame of 64 bytes", |_, driver| {
        let (checksum_start, checksum_offset) = (34.into(), 50.into());
        send_header(
            driver,
            Header { flags: NEEDS_CSUM, checksum_start, checksum_offset, ..Header::default() },
        );
    });
}

#[test]
fn tso_of_frame_without_tcp_header_is_bad_segmentation() {
    assert_violation(
        &[Features::CSUM | Features::HOST_TSO4],
        Rule::BadSegmentation,
        "TCP headers",
        |_, driver| {
            send_header(
                driver,
                Header { flags: NEEDS_CSUM, gso_type: GSO_TCPV4, mss: 10.into(), ..Header::default() },
            );
        },
    );
}

#[test]
fn sending_on_second_pair_before_command_is_inactive_queue() {
    assert_violation(
        &[Features::CTRL_VQ | Features::MQ],
        rules::INACTIVE_QUEUE,
        "send queue 1",
        |_, driver| {
            let packet = create_valid_packet(driver);
            driver.submit(SEND_QUEUE + 2, &[packet]);
        },
    );
}

#[test]
fn enabling_pairs_that_are_not_set_up_is_bad_command() {
    assert_violation(
        &[Features::CTRL_VQ | Features::MQ],
        rules::BAD_COMMAND,
        "queue pairs is 0x3",
        |_, driver| {
            driver.submit_command(Command::SetQueuePairs as u16, &[3, 0]);
        },
    );
}

#[test]
fn truncated_bus_address_is_unmapped_dma() {
    assert_violation(
        &BOTH_FORMATS,
        Rule::UnmappedDma,
        "send queue 0, slot 0: cannot read from",
        |_, driver| {
            let (address, len, _) = create_valid_packet(driver);
            driver.submit(SEND_QUEUE, &[(BusAddr(address.low().into()), len, 0)]);
        },
    );
}

#[test]
fn unmapping_posted_buffer_is_unmapped_in_use() {
    assert_violation(
        &BOTH_FORMATS,
        Rule::UnmappedInUse,
        "receive queue 0, slot 0 is available",
        |_, driver| {
            let device = driver.device.clone();
            let address = device.map_dma(&device.allocate(4096).unwrap(), Access::READ_WRITE).unwrap();
            driver.submit(RECEIVE_QUEUE, &[(address, 2048, WRITE)]);
            device.unmap_dma(address, 4096).unwrap();
        },
    );
}

#[test]
fn starting_without_bus_mastering_is_bus_master_off() {
    assert_setup_violation(Rule::BusMasterOff, "receive queue 0: the descriptor table", |driver| {
        driver.device.write(Region::Config, 4, &[2, 0]).unwrap();
        start_with_changed_queue(driver, Features::empty(), |_| ());
    });
}
