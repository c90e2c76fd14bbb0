//! Drivers that break the ownership rules of rings, buffers and tokens, and the rule that names each mistake.

use std::time::Duration;

use lanai_firmware::models::myri10g::rules;
use lanai_harness::{Counter, Fault, Rule, Testbed};
use lanai_protocol::myri10g::{Command, TOKEN};
use lanai_test_support::raw_driver::{BUFFER_OFFSET, RawDriver};

use crate::wrong_drivers::{SINGLE_DESCRIPTOR_FLAGS, assert_violation, bring_up, deliver_frame};

/// Asserts that `violate_rule` causes a violation of `rule` in virtual time, where the model sees every store.
#[track_caller]
fn assert_violation_in_process(
    rule: Rule,
    expected_detail: &str,
    violate_rule: fn(&Testbed, &mut RawDriver),
) {
    let testbed = Testbed::in_process(2);
    let mut driver = RawDriver::start(&testbed.device(0));
    driver.wait_for_interrupt();
    violate_rule(&testbed, &mut driver);
    let violation = testbed.expect_violation(rule);
    assert!(violation.detail.contains(expected_detail), "{violation}");
}

fn send_frames(driver: &mut RawDriver, frame_count: usize) {
    driver.send(&vec![driver.make_descriptor(BUFFER_OFFSET, 64, SINGLE_DESCRIPTOR_FLAGS); frame_count]);
}

fn receive_frame(testbed: &Testbed, driver: &mut RawDriver) {
    driver.post_receive(false, driver.memory.address() + BUFFER_OFFSET);
    deliver_frame(testbed, driver);
}

#[test]
fn send_ring_overrun_is_reported() {
    assert_violation(Rule::RingOverrun, "send queue 0, slot 1023: the send count", |testbed, driver| {
        testbed.inject(0, Fault::StuckSend);
        bring_up(driver);
        send_frames(driver, 1024);
    });
}

#[test]
fn send_index_that_does_not_wrap_is_reported() {
    assert_violation(Rule::IndexOutOfRange, "send queue 0, slot 1024", |testbed, driver| {
        send_frames(driver, 1000);
        bring_up(driver);
        testbed.expect_total(Counter::SentFrames, 1000);
        send_frames(driver, 25);
    });
}

#[test]
fn receive_index_that_does_not_wrap_is_reported() {
    for (command, detail) in [
        (Command::SMALL_RING_OFFSET, "small receive ring 0, slot 1024"),
        (Command::BIG_RING_OFFSET, "big receive ring 0, slot 1024"),
    ] {
        assert_violation(Rule::IndexOutOfRange, detail, |_, driver| {
            bring_up(driver);
            driver.write_sram(command, 8 * 1024 + 4, (driver.memory.address() + BUFFER_OFFSET).low());
        });
    }
}

#[test]
#[cfg(debug_assertions)]
fn send_buffer_rewritten_before_completion_is_reported() {
    assert_violation_in_process(Rule::BufferChanged, "send queue 0, slot 0", |_, driver| {
        send_frames(driver, 1);
        driver.memory.span().write(BUFFER_OFFSET + 63, &1u8);
    });
}

#[test]
#[cfg(debug_assertions)]
fn descriptor_rewritten_after_publication_is_reported() {
    assert_violation_in_process(Rule::DescriptorChanged, "length 64, count 1; is", |_, driver| {
        send_frames(driver, 1);
        driver.write_sram(Command::SEND_RING_OFFSET, 8, 100);
    });
}

#[test]
#[cfg(debug_assertions)]
fn flags_written_directly_before_address_are_reported() {
    assert_violation_in_process(Rule::HalfWrittenRequest, "slot 0: its flags were written", |_, driver| {
        let ring = driver.card.ask(Command::SEND_RING_OFFSET, 0).unwrap();
        let words: [u32; 4] =
            zerocopy::transmute!(driver.make_descriptor(BUFFER_OFFSET, 64, SINGLE_DESCRIPTOR_FLAGS));
        [2, 3, 0, 1]
            .into_iter()
            .for_each(|index| driver.card.bar().write(ring + 4 * index, words[index]).unwrap());
    });
}

#[test]
#[cfg(debug_assertions)]
fn receive_entry_with_low_word_first_is_reported() {
    assert_violation_in_process(
        Rule::HalfWrittenRequest,
        "big receive ring 0, slot 0: the low",
        |_, driver| {
            let address = driver.memory.address() + BUFFER_OFFSET;
            driver.write_sram(Command::BIG_RING_OFFSET, 4, address.low());
            driver.write_sram(Command::BIG_RING_OFFSET, 0, address.high());
        },
    );
}

#[test]
fn completion_slot_not_zeroed_is_reported_before_the_next_frame() {
    assert_violation(Rule::CompletionOverrun, "completion ring 0, slot 0", |testbed, driver| {
        driver.card.ask(Command::SET_COMPLETION_SIZE, 1 << 31 | 16).unwrap();
        bring_up(driver);
        for _ in 0..4 {
            receive_frame(testbed, driver);
            driver.wait_for_completion();
        }
        driver.post_receive(false, driver.memory.address() + BUFFER_OFFSET);
    });
}

#[test]
fn interrupt_token_never_returned_is_reported() {
    assert_violation_in_process(
        rules::TOKEN_NOT_RETURNED,
        "return the interrupt token",
        |testbed, driver| {
            driver.memory.span().write(63, &0u8);
            receive_frame(testbed, driver);
        },
    );
}

#[test]
fn polling_without_handling_interrupts_is_reported() {
    assert_violation_in_process(
        rules::TOKEN_NOT_RETURNED,
        "return the interrupt token",
        |testbed, driver| {
            send_frames(driver, 1);
            receive_frame(testbed, driver);
        },
    );
}

#[test]
fn receive_token_never_returned_is_reported_once_the_ring_is_drained() {
    assert_violation_in_process(rules::TOKEN_NOT_RETURNED, "return the receive token", |testbed, driver| {
        driver.acknowledge_interrupt();
        receive_frame(testbed, driver);
        driver.wait_for_interrupt();
        driver.acknowledge_interrupt();
        receive_frame(testbed, driver);
        testbed.runtime().sleep(Duration::from_secs(10));
        assert_eq!(testbed.take_violations(), [], "the driver has not consumed the first completion");
        driver.clear_completion(0);
    });
}

#[test]
fn driver_that_is_not_running_may_keep_its_tokens() {
    let testbed = Testbed::in_process(2);
    let mut driver = RawDriver::start(&testbed.device(0));
    driver.wait_for_interrupt();
    receive_frame(&testbed, &mut driver);
    testbed.runtime().sleep(Duration::from_secs(10));
    driver.write_sram(Command::CLAIM_OFFSET, 0, TOKEN);
    assert_eq!(driver.wait_for_completion().len.get(), 64);
}
