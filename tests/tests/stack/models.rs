//! The emulator's services on every device model: clocks, mixed clusters, capture, tracing and inspection.

use std::time::Duration;

use lanai_driver::MacAddr;
use lanai_firmware::control::Request;
use lanai_firmware::device::RegisterInfo;
use lanai_firmware::stats::{QueueDirection, QueueStatus};
use lanai_firmware::trace::{StreamKind, TraceCategory, TraceEvent};
use lanai_harness::{Backend, Counter, Fault, FunctionId, Model, Setup};
use lanai_test_support::frames::{TIMEOUT, assert_frame_arrives, expect_frame, make_frame};

use crate::table::{Row, RowTestbed, on_each_model};

on_each_model! {
    exchanges_frames_with_every_other_model,
    timed_clocks_limit_rate_of_frames_of_any_priority,
    capture_and_trace_record_traffic,
    queues_show_posted_buffers_and_unsent_frames,
    reading_every_register_with_tool_does_not_disturb_driver,
}

fn exchanges_frames_with_every_other_model(row: Row) {
    let peer_models: Vec<_> = Model::ALL.into_iter().filter(|model| *model != Model::Z8e).collect();
    let format_table = |(model, node)| format!("[[nic]]\nnode = {node}\nmodel = '{model}'\n");
    let tables: String = peer_models.iter().zip(1..).map(format_table).collect();
    let cluster = format!("nodes = {}\n{tables}", 1 + peer_models.len());
    let testbed = row.start(Setup::from_file(&cluster), Backend::InProcess);
    let mut nic = testbed.nic(0);
    let mut peers: Vec<_> = (1..=peer_models.len()).map(|node| testbed.nic(node)).collect();
    let vendors: Vec<_> = peers.iter().map(|peer| peer.device().read_id().unwrap().vendor).collect();
    assert_eq!(vendors, [0x14c1, 0x8086, 0x8086, 0x1af4, 0x1af4]);
    let broadcast = make_frame(MacAddr::BROADCAST, nic.mac(), 64, 0);
    nic.send_frame(&broadcast).unwrap();
    for peer in &mut peers {
        assert_eq!(*expect_frame(peer), broadcast);
        assert_frame_arrives(&mut nic, peer, 1500);
        assert_frame_arrives(peer, &mut nic, 61);
    }
}

fn timed_clocks_limit_rate_of_frames_of_any_priority(row: Row) {
    for (clock, backend, priority) in [
        ("virtual", Backend::InProcess, 0),
        ("virtual", Backend::InProcess, 6),
        ("paced", Backend::Process, 0),
    ] {
        let testbed =
            row.start(Setup::from_file(&format!("clock = '{clock}'\nnetwork.rate = '100 Mb/s'")), backend);
        let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
        let mut frame = make_frame(receiver.mac(), sender.mac(), 1250, 0);
        frame[12..18].copy_from_slice(&[0x81, 0, priority << 5, 0, 0x88, 0xb6]);
        let start = testbed.runtime().now();
        (0..200).for_each(|_| sender.send_frame(&frame).unwrap());
        // Each frame takes 100 µs on the link, and the NIC can buffer only part of them.
        sender.flush(TIMEOUT).unwrap();
        assert!(testbed.runtime().now() - start >= Duration::from_millis(5), "{clock}, priority {priority}");
        (0..200).for_each(|_| assert_eq!(*expect_frame(&mut receiver), frame));
        assert!(testbed.runtime().now() - start >= Duration::from_millis(20), "{clock}, priority {priority}");
    }
}

fn capture_and_trace_record_traffic(row: Row) {
    let testbed = row.start_in_process(2);
    let [frames, trace] = [StreamKind::Frames, StreamKind::Trace].map(|kind| {
        testbed.simulation().with_firmware(|firmware| firmware.start_recording(0, kind)).unwrap()
    });
    let (mut nic, mut peer) = (testbed.nic(0), testbed.nic(1));
    assert_frame_arrives(&mut nic, &mut peer, 100);
    assert!(nic.arm().unwrap());
    assert_frame_arrives(&mut peer, &mut nic, 200);

    let events: Vec<_> = std::iter::from_fn(|| frames.pop()).map(|record| record.event).collect();
    let (sent, arrived) =
        (make_frame(peer.mac(), nic.mac(), 100, 100), make_frame(nic.mac(), peer.mac(), 200, 200));
    assert_eq!(events, [TraceEvent::Sent(sent), TraceEvent::Arrived(arrived)]);

    let events: Vec<_> = std::iter::from_fn(|| trace.pop()).map(|record| record.event).collect();
    let transfer_category = if row.model == Model::Z8e { TraceCategory::Tlp } else { TraceCategory::Ring };
    for expected in [TraceCategory::Register, TraceCategory::Map, TraceCategory::Interrupt, transfer_category]
    {
        let is_expected =
            |event: &TraceEvent| matches!(event, TraceEvent::Traced(category, _) if *category == expected);
        assert!(events.iter().any(is_expected), "the trace has no {expected} message");
    }
    assert_eq!(testbed.total(Counter::UnmodelledAccesses), 0);
}

fn list_queues(testbed: &RowTestbed, direction: QueueDirection) -> Vec<QueueStatus> {
    let request = Request::Queues { target: Some(0.into()), entries: 2 };
    let functions: Vec<(FunctionId, Vec<QueueStatus>)> = testbed.send_request(request).unwrap();
    let queues = functions.into_iter().flat_map(|(_, queues)| queues);
    queues.filter(|queue| queue.direction == direction && queue.depth > 0).collect()
}

fn queues_show_posted_buffers_and_unsent_frames(row: Row) {
    let testbed = row.start_in_process(2);
    let mut nic = testbed.nic(0);
    testbed.inject(0, Fault::StuckSend);
    (0..3).for_each(|_| nic.send_frame(&[0xff; 64]).unwrap());
    assert!(!nic.wait(Duration::from_millis(1)).unwrap());
    let (send, receive) =
        (list_queues(&testbed, QueueDirection::Send), list_queues(&testbed, QueueDirection::Receive));
    assert!(matches!(&send[..], [queue] if queue.depth == 3 && queue.entries.len() == 2), "{send:?}");
    assert!(receive.iter().any(|queue| queue.depth >= 255 && queue.entries.len() == 2), "{receive:?}");
    testbed.inject(0, Fault::Clear);
}

fn reading_every_register_with_tool_does_not_disturb_driver(row: Row) {
    let testbed = row.start_in_process(2);
    let (mut nic, mut peer, function) = (testbed.nic(0), testbed.nic(1), FunctionId { nic: 0, function: 0 });
    assert_frame_arrives(&mut peer, &mut nic, 100);
    let registers: Vec<RegisterInfo> = testbed.send_request(Request::Registers { function }).unwrap();
    assert!(!registers.is_empty());
    for pair in registers.windows(2) {
        assert!(
            (pair[0].bar, pair[0].offset + pair[0].width) <= (pair[1].bar, pair[1].offset),
            "{pair:?} overlap"
        );
    }
    let peek = |RegisterInfo { bar, offset, width, .. }: &RegisterInfo| {
        let request = Request::Peek { function, bar: Some(*bar), offset: *offset, len: *width };
        testbed.send_request::<Vec<u8>>(request).unwrap()
    };
    registers.iter().for_each(|register| assert_eq!(peek(register), peek(register), "{}", register.name));
    assert_frame_arrives(&mut peer, &mut nic, 100);
}
