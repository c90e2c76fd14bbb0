//! Each test violates the interface of the 82599 and the 82576 in one way, and checks the rule that is reported.

use lanai_driver::MacAddr;
use lanai_driver::ethernet::IpHeaders;
use lanai_driver::seam::{Access, DmaMemory};
use lanai_firmware::models::intel::rules;
use lanai_harness::{Backend, Fault, Rule, Testbed};
use lanai_protocol::intel::descriptor::{DONE, Descriptor, tx};
use lanai_protocol::intel::*;
use lanai_test_support::frames::make_frame;
use lanai_test_support::raw_intel_driver::{LAST, RawIntelDriver, SLOT_COUNT};

use super::{HEADER_LEN, make_tcp_context, make_tcp_frame, on_both_chips, toggle_bits};

/// A firmware process samples the plain pages, so only in process does it see the order of a driver's stores.
const IN_PROCESS: &[Backend] = &[Backend::InProcess];

#[track_caller]
fn assert_violation(
    backends: &[Backend],
    rule: Rule,
    expected_detail: &str,
    violate_rule: impl Fn(&Testbed, &RawIntelDriver),
) {
    on_both_chips(backends, |testbed, driver| {
        violate_rule(testbed, driver);
        let violation = testbed.expect_violation(rule);
        assert!(violation.detail.contains(expected_detail), "{violation}");
    });
}

#[track_caller]
fn assert_send_violation(
    rule: Rule,
    expected_detail: &str,
    request: impl Fn(&RawIntelDriver) -> Vec<Descriptor>,
) {
    assert_violation(&Backend::ALL, rule, expected_detail, |_, driver| {
        driver.post(driver.tx, &request(driver))
    });
}

fn stage_broadcast(driver: &RawIntelDriver, len: usize) -> Descriptor {
    driver.stage_frame(0, &make_frame(MacAddr::BROADCAST, driver.read_mac(), len, 0))
}

/// Returns a correct TSO descriptor for 3,000 bytes of payload, after `change_frame` has changed the frame.
fn stage_tso_frame(driver: &RawIntelDriver, change_frame: impl Fn(&mut [u8])) -> Descriptor {
    let mut frame = make_tcp_frame(MacAddr::BROADCAST, 3000);
    let seed = IpHeaders::locate(&frame).unwrap().pseudo_header_sum(&frame, true, 0);
    frame[24..26].fill(0);
    frame[50..52].copy_from_slice(&seed.0.to_be_bytes());
    change_frame(&mut frame);
    let options = 3000 << tx::PAYLOAD_LEN_SHIFT | tx::INSERT_CHECKSUM | tx::INSERT_IP_CHECKSUM;
    Descriptor { second: options.into(), ..toggle_bits(driver.stage_frame(0, &frame), tx::SEGMENT, 0) }
}

#[test]
fn tail_that_does_not_wrap_is_reported() {
    let detail = "receive queue 0: the tail is 16, but the ring has 16 slots";
    assert_violation(&Backend::ALL, Rule::IndexOutOfRange, detail, |_, driver| {
        driver.write(driver.rx.block + QUEUE_TAIL, SLOT_COUNT as u32);
    });
}

#[test]
fn send_ring_filled_to_last_slot_is_reported() {
    assert_violation(
        IN_PROCESS,
        Rule::RingOverrun,
        "send queue 0: the tail moved from 15 to 0",
        |_, driver| {
            let descriptor = stage_broadcast(driver, 64);
            (0..SLOT_COUNT).for_each(|_| driver.post(driver.tx, &[descriptor]));
        },
    );
}

#[test]
fn owned_receive_descriptor_that_is_rewritten_is_reported() {
    assert_violation(IN_PROCESS, Rule::DescriptorChanged, "receive queue 0, slot 0", |testbed, driver| {
        driver.post_buffer(0);
        driver.write_slot(driver.rx, 0, Descriptor::new(driver.buffer_address(1).0, 0, 0));
        let mut peer = testbed.nic(1);
        peer.send_frame(&make_frame(driver.read_mac(), peer.mac(), 64, 0)).unwrap();
    });
}

#[test]
fn status_request_added_after_tail_write_is_reported() {
    assert_violation(IN_PROCESS, Rule::DescriptorChanged, "send queue 0, slot 0", |_, driver| {
        let descriptor = stage_broadcast(driver, 64);
        driver.post(driver.tx, &[toggle_bits(descriptor, tx::REPORT_STATUS, 0)]);
        driver.write_slot(driver.tx, 0, descriptor);
    });
}

#[test]
fn send_buffer_rewritten_before_completion_is_reported() {
    assert_violation(IN_PROCESS, Rule::BufferChanged, "send queue 0, slot 0", |_, driver| {
        driver.post(driver.tx, &[stage_broadcast(driver, 64)]);
        driver.stage_frame(0, &[0xff; 64]);
    });
}

#[test]
fn tail_written_before_descriptor_is_reported() {
    assert_violation(
        IN_PROCESS,
        Rule::HalfWrittenRequest,
        "before the descriptor was written",
        |_, driver| {
            let descriptor = stage_broadcast(driver, 64);
            driver.write(driver.tx.block + QUEUE_TAIL, 1);
            driver.write_slot(driver.tx, 0, descriptor);
        },
    );
}

#[test]
fn tail_inside_request_is_reported() {
    assert_send_violation(Rule::HalfWrittenRequest, "slot 0: the tail is inside a request", |driver| {
        vec![toggle_bits(stage_broadcast(driver, 64), LAST, 0)]
    });
}

#[test]
fn receive_descriptor_reposted_with_its_write_back_is_reported() {
    assert_violation(&Backend::ALL, Rule::CompletionOverrun, "receive queue 0, slot 0", |_, driver| {
        driver.post(driver.rx, &[Descriptor::new(driver.buffer_address(0).0, DONE | 2, 64)]);
    });
}

#[test]
fn send_descriptor_with_stale_status_is_reported() {
    assert_send_violation(Rule::CompletionOverrun, "DD still set", |driver| {
        vec![toggle_bits(stage_broadcast(driver, 64), 0, DONE)]
    });
}

#[test]
fn ring_moved_while_enabled_is_reported() {
    assert_violation(&Backend::ALL, Rule::SetupWhileUp, "send queue 0: changed from base", |_, driver| {
        driver.post(driver.tx, &[stage_broadcast(driver, 64)]);
        driver.expect_sent(0);
        driver.write(driver.tx.block + QUEUE_BASE_LOW, driver.buffer_address(1).low());
    });
}

#[test]
fn ring_length_in_descriptors_is_reported() {
    assert_violation(&Backend::ALL, rules::BAD_QUEUE_SETUP, "the ring's length is 16 bytes", |_, driver| {
        driver.configure_queue(driver.tx, driver.memory.address(), SLOT_COUNT as u32);
    });
}

#[test]
fn misaligned_ring_is_reported() {
    assert_violation(&Backend::ALL, Rule::UnalignedAddress, "is not a multiple of 128", |_, driver| {
        driver.configure_queue(driver.rx, driver.memory.address() + 64, 256);
    });
}

#[test]
fn header_splitting_is_reported() {
    assert_violation(&Backend::ALL, rules::BAD_QUEUE_SETUP, "SRRCTL is 0x4000002", |_, driver| {
        driver.write(driver.srrctl_offset(), 2 << 25 | 2);
        driver.post_buffer(0);
    });
}

#[test]
fn offload_without_its_context_is_reported() {
    assert_send_violation(
        rules::MISSING_CONTEXT,
        "slot 1: no context descriptor has loaded slot 1",
        |driver| {
            let options = tx::INSERT_CHECKSUM | 1 << tx::CONTEXT_INDEX_SHIFT;
            vec![make_tcp_context(0), toggle_bits(stage_broadcast(driver, 64), 0, options)]
        },
    );
}

#[test]
fn missing_payload_length_is_reported() {
    assert_send_violation(rules::BAD_PAYLOAD_LENGTH, "PAYLEN is 0; expected 64", |driver| {
        vec![Descriptor { second: 0.into(), ..stage_broadcast(driver, 64) }]
    });
}

#[test]
fn tso_payload_length_that_includes_headers_is_reported() {
    assert_send_violation(rules::BAD_PAYLOAD_LENGTH, "PAYLEN is 3054; expected 3000", |driver| {
        let mut descriptor = stage_tso_frame(driver, |_| ());
        descriptor.second += (HEADER_LEN as u32) << tx::PAYLOAD_LEN_SHIFT;
        vec![make_tcp_context(1000), descriptor]
    });
}

#[test]
fn tso_without_pseudo_header_sum_is_reported() {
    assert_send_violation(rules::BAD_CHECKSUM_SEED, "the transport checksum field holds 0x0000", |driver| {
        vec![make_tcp_context(1000), stage_tso_frame(driver, |frame| frame[50..52].fill(0))]
    });
}

#[test]
fn tso_with_ipv4_checksum_filled_in_is_reported() {
    assert_send_violation(rules::BAD_CHECKSUM_SEED, "the IPv4 checksum field holds 0x0101", |driver| {
        vec![make_tcp_context(1000), stage_tso_frame(driver, |frame| frame[24..26].fill(1))]
    });
}

#[test]
fn tso_without_mss_is_reported() {
    assert_send_violation(Rule::BadSegmentation, "the MSS is 0", |driver| {
        vec![make_tcp_context(0), stage_tso_frame(driver, |_| ())]
    });
}

#[test]
fn tso_without_ipv4_checksum_flag_is_reported() {
    assert_send_violation(Rule::BadFlags, "TSE needs TXSM, and IXSM", |driver| {
        vec![make_tcp_context(1000), toggle_bits(stage_tso_frame(driver, |_| ()), 0, tx::INSERT_IP_CHECKSUM)]
    });
}

#[test]
fn checksum_field_outside_frame_is_reported() {
    assert_send_violation(Rule::BadChecksumOffset, "outside the frame of 40 bytes", |driver| {
        vec![make_tcp_context(0), toggle_bits(stage_broadcast(driver, 40), 0, tx::INSERT_CHECKSUM)]
    });
}

#[test]
fn missing_descriptor_type_is_reported() {
    assert_send_violation(Rule::BadFlags, "DTYP must be 2 or 3", |driver| {
        vec![toggle_bits(stage_broadcast(driver, 64), tx::TYPE_DATA, 0)]
    });
}

#[test]
fn missing_fcs_flag_is_reported() {
    assert_send_violation(Rule::BadFlags, "IFCS is clear", |driver| {
        vec![toggle_bits(stage_broadcast(driver, 64), tx::INSERT_FCS, 0)]
    });
}

#[test]
fn third_context_slot_is_reported() {
    assert_send_violation(Rule::ReservedBits, "IDX must be 0 or 1", |driver| {
        vec![toggle_bits(stage_broadcast(driver, 64), 0, 2 << tx::CONTEXT_INDEX_SHIFT)]
    });
}

#[test]
fn oversize_frame_is_reported() {
    assert_send_violation(Rule::OversizeFrame, "has 16000 bytes", |driver| {
        vec![stage_broadcast(driver, 16_000)]
    });
}

#[test]
fn short_frame_with_padding_disabled_is_reported() {
    assert_send_violation(Rule::UnpaddedFrame, "must pad 42 bytes", |driver| {
        driver.modify([(i82599::HLREG0, i82599::HLREG0_PAD), (i82576::TCTL, i82576::TCTL_PAD)], false);
        vec![stage_broadcast(driver, 42)]
    });
}

#[test]
fn truncated_buffer_address_is_reported() {
    assert_send_violation(Rule::UnmappedDma, "send queue 0, slot 0: cannot read from 0x", |driver| {
        let address = u64::from(driver.buffer_address(0).low()).into();
        vec![Descriptor { address, ..stage_broadcast(driver, 64) }]
    });
}

#[test]
fn read_only_receive_buffer_is_reported() {
    assert_violation(
        &Backend::ALL,
        Rule::ForbiddenDma,
        "receive queue 0, slot 0: cannot write",
        |_, driver| {
            let device = driver.bar.device();
            let address = device.map_dma(&device.allocate(4096).unwrap(), Access::READ).unwrap();
            driver.post(driver.rx, &[Descriptor::new(address.0, 0, 0)]);
        },
    );
}

#[test]
fn buffer_posted_twice_is_reported() {
    assert_violation(&Backend::ALL, Rule::BufferPostedTwice, "receive queue 0, slot 1", |_, driver| {
        (0..2).for_each(|_| driver.post_buffer(0));
    });
}

#[test]
fn unmapping_posted_buffer_is_reported() {
    assert_violation(
        &Backend::ALL,
        Rule::UnmappedInUse,
        "receive queue 0 has a buffer posted",
        |_, driver| {
            let memory = DmaMemory::new(driver.bar.device(), 4096).unwrap();
            driver.post(driver.rx, &[Descriptor::new(memory.address().0, 0, 0)]);
            driver.read(STATUS);
        },
    );
}

#[test]
fn send_without_bus_mastering_is_reported() {
    assert_send_violation(Rule::BusMasterOff, "bus mastering is off", |driver| {
        driver.bar.device().set_bus_master(false).unwrap();
        vec![stage_broadcast(driver, 64)]
    });
}

#[test]
fn half_word_register_write_is_reported() {
    assert_violation(&Backend::ALL, rules::BAD_ACCESS_WIDTH, "write of 2 bytes at 0x5404", |_, driver| {
        driver.bar.write(RAH, 0u16).unwrap();
    });
}

/// A polling driver may leave a vector masked for ever, so this mistake is no violation.
#[test]
fn vector_that_is_never_rearmed_is_named_in_report() {
    on_both_chips(IN_PROCESS, |testbed, driver| {
        super::model::route_send_interrupt(driver, 0);
        for slot in 0..2 {
            driver.post(driver.tx, &[stage_broadcast(driver, 64)]);
            driver.expect_sent(slot);
        }
        testbed.inject(0, Fault::StuckSend);
        driver.post(driver.tx, &[stage_broadcast(driver, 64)]);
        driver.read(STATUS);
        let report = testbed.report();
        assert!(report.contains("vector 0: masked; it masks itself"), "{report}");
        assert!(report.contains("data, 64 bytes at 0x"), "{report}");
    });
}
