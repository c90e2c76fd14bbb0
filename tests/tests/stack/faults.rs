//! Checks how the driver detects and recovers from each injected fault, on every device model.
//!
//! Without the firmware extension, the watchdog needs several seconds to detect a failure, so most tests use virtual
//! time.

use std::time::Duration;

use lanai_driver::{Config, Error, Filter, MacAddr, Nic};
use lanai_firmware::control::Request;
use lanai_firmware::fault::ActiveFault;
use lanai_harness::{Backend, Counter, Fault, FunctionId, Model, Setup, Testbed};
use lanai_protocol::myri10g::Command;
use lanai_test_support::frames::{TIMEOUT, assert_frame_arrives, expect_frame, make_frame};
use lanai_userlib::Adapter;

use crate::table::{Row, RowTestbed, on_each_model};

on_each_model! {
    link_faults_are_counted_and_stop_when_cleared,
    link_faults_are_deterministic_per_seed,
    driver_reports_link_down_and_link_up,
    command_fault_fails_bring_up_once,
    watchdog_detects_transmit_hang_and_recovery_reclaims_all_buffers,
    driver_recovers_from_reboot_and_dma_fault,
    multiqueue_recovery_restarts_every_queue,
    surprise_removal_is_unrecoverable_error,
    lost_interrupt_delays_frame_and_spurious_interrupt_has_no_effect,
    adapter_reports_device_fault_before_timeout,
}

/// Sends `frame_count` numbered frames from nic0 to nic1, and returns the number and arrival time in nanoseconds of
/// each received frame.
fn collect_arrivals(testbed: &RowTestbed, frame_count: u8) -> Vec<(u8, u64)> {
    let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
    let mut bytes = make_frame(receiver.mac(), sender.mac(), 64, 0);
    for number in 0..frame_count {
        bytes[14] = number;
        sender.send_frame(&bytes).unwrap();
    }
    let receive_next =
        || Some((receiver.receive_frame(TIMEOUT).unwrap()?[14], testbed.runtime().now().as_nanos()));
    std::iter::from_fn(receive_next).collect()
}

/// Runs `test` in virtual time, and also with a firmware process if the NIC itself reports failures.
fn on_fast_backends(row: &Row, test: impl Fn(&RowTestbed)) {
    if row.config.extension { row.on_each_backend(2, test) } else { test(&row.start_in_process(2)) }
}

/// The watchdog ignores a hang until the link is up, which the vendor's firmware reports some milliseconds after Up.
fn wait_for_link(testbed: &RowTestbed, nic: &mut Nic) {
    testbed.runtime().poll_for("the link", TIMEOUT, || Ok(nic.link_up()?.then_some(()))).unwrap();
}

/// Returns whether a recovery reports exactly the sends that hung. The vendor's firmware can count them as complete
/// while it handles the Reset command.
fn reports_unfinished_sends(row: &Row) -> bool {
    row.model != Model::Z8e
}

fn count_free_buffers(nic: &mut Nic) -> usize {
    nic.alloc_burst(&mut Vec::new(), usize::MAX, 64).unwrap()
}

fn link_faults_are_counted_and_stop_when_cleared(row: Row) {
    let run_with_fault = |fault| {
        let testbed = row.start_in_process(2);
        testbed.inject(1, fault);
        let arrived = collect_arrivals(&testbed, 200);
        let status = testbed.status();
        testbed.inject(1, Fault::Clear);
        assert!(collect_arrivals(&testbed, 200).iter().map(|frame| frame.0).eq(0..200), "{fault}");
        (arrived, status)
    };
    for (fault, counter) in [(Fault::Loss(0.3), Counter::Lost), (Fault::Corruption(0.3), Counter::BadCrc)] {
        let (arrived, status) = run_with_fault(fault);
        assert!((110..170).contains(&arrived.len()));
        assert_eq!(arrived.len() as u64 + status.total(counter), 200);
    }
    let (arrived, status) = run_with_fault(Fault::Duplication(0.3));
    assert!(arrived.len() > 230 && arrived.len() as u64 == 200 + status.total(Counter::Duplicated));
    let (arrived, _) = run_with_fault(Fault::Reordering(0.3));
    assert!(arrived.len() == 200 && !arrived.is_sorted());
    let (arrived, _) = run_with_fault(Fault::Delay(Duration::from_secs(1)));
    assert!(arrived.len() == 200 && arrived[0].1 >= 1_000_000_000);
}

fn link_faults_are_deterministic_per_seed(row: Row) {
    let file = "[[fault]]\nnode = 0\nwhat = 'loss 20%'\n[[fault]]\nnode = 1\nwhat = 'reordering 20%'";
    let run = |seed| collect_arrivals(&row.start(Setup::from_file(file).seed(seed), Backend::InProcess), 200);
    assert_eq!(run(7), run(7));
    assert_ne!(run(7), run(8));
}

#[test]
fn myri10g_scheduled_faults_trigger_at_configured_time() {
    let file =
        "[[fault]]\nnode = 1\nat = '3s'\nwhat = 'reboot'\n[[fault]]\nnode = 1\nwhat = 'fail-command up'";
    let testbed = Setup::from_file(file).start(Backend::InProcess);
    let device = testbed.device(1);
    assert!(matches!(Nic::open(device.clone(), &Config::default()), Err(Error::Refused { .. })));
    let mut nic = Nic::open(device, &Config::default()).unwrap();
    assert!(nic.wait(TIMEOUT).unwrap_err().to_string().contains("rebooted"));
    assert_eq!(testbed.runtime().now().as_nanos(), 3_000_000_000);
}

fn driver_reports_link_down_and_link_up(row: Row) {
    row.on_each_backend(2, |testbed| {
        let (mut nic, mut peer) = (testbed.nic(0), testbed.nic(1));
        for (fault, is_up) in [(Fault::LinkUp, true), (Fault::LinkDown, false), (Fault::LinkUp, true)] {
            testbed.inject(0, fault);
            testbed
                .runtime()
                .poll_for("the link", TIMEOUT, || Ok((nic.link_up()? == is_up).then_some(())))
                .unwrap();
            if !is_up {
                nic.send_frame(&make_frame(peer.mac(), nic.mac(), 99, 0)).unwrap();
                testbed.expect_total(Counter::LinkDown, 1);
            }
        }
        assert_frame_arrives(&mut nic, &mut peer, 64);
    });
}

#[test]
fn myri10g_open_reports_any_failed_command_and_leaves_nic_usable() {
    for row in Row::list_myri10g() {
        let (testbed, config) = (row.start_in_process(2), &row.config);
        let (device, mut peer) = (testbed.device(0), testbed.nic(1));
        let mut failure_count = 0;
        for command in (1..=64).map(Command) {
            for fault in
                [Fault::FailCommand(Some(command.0.into())), Fault::IgnoreCommand(Some(command.0.into()))]
            {
                testbed.inject(0, fault);
                match (Nic::open(device.clone(), config), fault) {
                    (Ok(_), _) => testbed.inject(0, Fault::Clear),
                    (Err(Error::Refused { operation, .. }), Fault::FailCommand(_))
                    | (Err(Error::Timeout { operation, .. }), Fault::IgnoreCommand(_)) => {
                        assert_eq!(operation, format!("command {command}"));
                        failure_count += 1;
                    }
                    (Err(error), _) => panic!("{fault}: {error}"),
                }
                assert_frame_arrives(&mut Nic::open(device.clone(), config).unwrap(), &mut peer, 64);
            }
        }
        assert!(failure_count >= 2 * 16, "{failure_count}");
    }
}

fn command_fault_fails_bring_up_once(row: Row) {
    let testbed = row.start_in_process(2);
    let (device, mut peer) = (testbed.device(0), testbed.nic(1));
    for fault in [Fault::FailCommand(None), Fault::IgnoreCommand(None)] {
        testbed.inject(0, fault);
        let result = Nic::open(device.clone(), &row.config).map(drop);
        assert!(matches!(result, Err(Error::Refused { .. } | Error::Timeout { .. })), "{fault}: {result:?}");
        assert_eq!(testbed.send_request::<Vec<ActiveFault>>(Request::Faults).unwrap(), []);
        assert_frame_arrives(&mut Nic::open(device.clone(), &row.config).unwrap(), &mut peer, 64);
    }
}

fn watchdog_detects_transmit_hang_and_recovery_reclaims_all_buffers(row: Row) {
    let testbed = row.start_in_process(2);
    let (mut nic, mut peer) = (testbed.nic(0), testbed.nic(1));
    let group = MacAddr([1, 0, 0x5e, 0, 0, 7]);
    nic.set_filter(&Filter { groups: vec![group], ..Filter::default() }).unwrap();
    wait_for_link(&testbed, &mut nic);
    let free_count = count_free_buffers(&mut nic);
    testbed.inject(0, Fault::StuckSend);
    (0..5).for_each(|_| nic.send_frame(&make_frame(peer.mac(), nic.mac(), 64, 0)).unwrap());
    let error = std::iter::repeat_with(|| nic.receive(&mut Vec::new(), 1)).find_map(Result::err).unwrap();
    assert!(matches!(&error, Error::Timeout { operation, .. } if operation == "5 sends"), "{error}");
    assert!(error.is_recoverable() && testbed.runtime().now().as_nanos() < 5_000_000_000);

    let unread = make_frame(group, peer.mac(), 300, 1);
    peer.send_frame(&unread).unwrap();
    testbed.expect_total(Counter::ReceivedFrames, 1);
    let recovery = nic.recover().unwrap();
    if reports_unfinished_sends(&row) {
        assert_eq!((recovery.unfinished_sends, recovery.frames.len()), (5, 1));
    }
    assert!(recovery.frames.iter().all(|frame| **frame == unread));
    assert_eq!(count_free_buffers(&mut nic), free_count);
    assert_frame_arrives(&mut nic, &mut peer, 64);
    peer.send_frame(&unread).unwrap();
    assert_eq!(*expect_frame(&mut nic), unread, "recovery must restore the filter");
}

fn assert_recovers_from(row: &Row, testbed: &RowTestbed, fault: Fault) {
    let (mut nic, mut peer) = (testbed.nic(0), testbed.nic(1));
    wait_for_link(testbed, &mut nic);
    let (mut sibling, free_count) = (testbed.nic(0), count_free_buffers(&mut nic));
    testbed.inject(FunctionId { nic: 0, function: 0 }, fault);
    let sent = nic.send_frame(&make_frame(peer.mac(), nic.mac(), 99, 0));
    let accepted_count = usize::from(sent.is_ok());
    let error = sent.and_then(|()| nic.wait(TIMEOUT)).unwrap_err();
    assert!(error.is_recoverable(), "{fault}: {error}");
    assert_frame_arrives(&mut sibling, &mut peer, 64);
    let unfinished_count = nic.recover().unwrap().unfinished_sends;
    assert!(
        unfinished_count == accepted_count || !reports_unfinished_sends(row),
        "{fault}: {unfinished_count}"
    );
    assert_eq!(count_free_buffers(&mut nic), free_count);
    assert_frame_arrives(&mut nic, &mut peer, 64);
    assert_frame_arrives(&mut peer, &mut nic, 1500);
}

fn driver_recovers_from_reboot_and_dma_fault(row: Row) {
    for fault in [Fault::Reboot, Fault::DmaFault] {
        on_fast_backends(&row, |testbed| assert_recovers_from(&row, testbed, fault));
    }
}

#[test]
fn myri10g_failed_recovery_can_be_retried() {
    let testbed = Testbed::in_process(2);
    let (mut queues, mut peer) =
        (Nic::open_queues(testbed.device(0), &Config::default(), 2).unwrap(), testbed.nic(1));
    testbed.inject(0, Fault::StuckSend);
    let lost = make_frame(peer.mac(), queues[1].mac(), 64, 0);
    queues[1].send_frame(&lost).unwrap();
    assert!(matches!(queues[1].recover(), Err(Error::Invalid(_))));
    testbed.inject(0, Fault::FailCommand(Some(Command::UP.0.into())));
    assert!(matches!(Nic::recover_queues(&mut queues), Err(Error::Refused { .. })));
    assert!(queues[0].wait(TIMEOUT).unwrap_err().is_recoverable());
    let recoveries = Nic::recover_queues(&mut queues).unwrap();
    assert_eq!(recoveries.iter().map(|recovery| recovery.unfinished_sends).collect::<Vec<_>>(), [0, 1]);
    queues.iter_mut().for_each(|queue| assert_frame_arrives(queue, &mut peer, 100));

    queues.pop();
    assert!(matches!(Nic::recover_queues(&mut queues), Err(Error::Invalid(_))));
    assert_frame_arrives(&mut queues[0], &mut peer, 100);
}

fn multiqueue_recovery_restarts_every_queue(row: Row) {
    let testbed = row.start_in_process(2);
    let (mut queues, mut peer) =
        (Nic::open_queues(testbed.device(0), &row.config, 2).unwrap(), testbed.nic(1));
    testbed.inject(0, Fault::StuckSend);
    let lost = make_frame(peer.mac(), queues[1].mac(), 64, 0);
    queues[1].send_frame(&lost).unwrap();
    assert!(queues[1].flush(TIMEOUT).unwrap_err().is_recoverable());
    let recoveries = Nic::recover_queues(&mut queues).unwrap();
    if reports_unfinished_sends(&row) {
        assert_eq!(recoveries.iter().map(|recovery| recovery.unfinished_sends).collect::<Vec<_>>(), [0, 1]);
    }
    queues.iter_mut().for_each(|queue| assert_frame_arrives(queue, &mut peer, 100));
}

fn surprise_removal_is_unrecoverable_error(row: Row) {
    on_fast_backends(&row, |testbed| {
        let mut nic = testbed.nic(0);
        testbed.inject(0, Fault::Remove);
        let error = nic.wait(TIMEOUT).unwrap_err();
        assert!(matches!(error, Error::Gone { .. }) && !error.is_recoverable(), "{error}");
        assert!(matches!(nic.recover(), Err(Error::Gone { .. })));
        drop(nic);
        assert_frame_arrives(&mut testbed.nic(0), &mut testbed.nic(1), 64);
    });
}

fn lost_interrupt_delays_frame_and_spurious_interrupt_has_no_effect(row: Row) {
    let testbed = row.start_in_process(2);
    let (mut nic, mut peer, runtime) = (testbed.nic(0), testbed.nic(1), testbed.runtime());
    let mut measure_delay = |nic: &mut Nic| {
        // The interrupt that reports the link can take this long.
        assert!(!nic.wait(Duration::from_millis(50)).unwrap());
        let start = runtime.now();
        assert_frame_arrives(&mut peer, nic, 64);
        runtime.now() - start
    };
    assert!(measure_delay(&mut nic) < Duration::from_millis(1));
    testbed.inject(0, Fault::LostInterrupt);
    assert!((100..1000).contains(&measure_delay(&mut nic).as_millis()));

    assert!(nic.arm().unwrap());
    testbed.inject(0, Fault::SpuriousInterrupt);
    assert!(nic.interrupt().take_pending());
    assert!(measure_delay(&mut nic) < Duration::from_millis(1));
}

fn adapter_reports_device_fault_before_timeout(row: Row) {
    for fault in [Fault::Reboot, Fault::DmaFault, Fault::Remove] {
        on_fast_backends(&row, |testbed| {
            let [adapter, peer] = [0, 1].map(|nic| match row.config.extension {
                true => Adapter::new(testbed.device(nic)).unwrap(),
                false => testbed.open_adapter(nic),
            });
            adapter.ping(peer.mac(), 8, TIMEOUT).unwrap();
            // See `wait_for_link`.
            testbed.runtime().sleep(Duration::from_millis(50));
            testbed.inject(0, fault);
            let start = testbed.runtime().now();
            let error = adapter.ping(peer.mac(), 8, TIMEOUT).unwrap_err();
            assert!(testbed.runtime().now() - start < TIMEOUT, "{fault}: {error}");
        });
    }
}
