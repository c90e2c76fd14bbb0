//! lanai's virtio-net driver on devices with fewer features, and on one that uses buffers out of order.

use std::time::Duration;

use etherparse::PacketBuilder;
use lanai_driver::seam::Region;
use lanai_driver::{BusAddr, Config, Error, Nic};
use lanai_firmware::models::virtio::{Features, VirtioNet};
use lanai_harness::{Backend, Fault, FunctionId, Setup, Testbed};
use lanai_protocol::virtio::pci::common;
use lanai_protocol::virtio::ring::{ENTRIES_OFFSET, INDEX_OFFSET};
use lanai_test_support::frames::{TIMEOUT, assert_frame_arrives, expect_frame, make_frame};
use zerocopy::IntoBytes;

use super::create_setup;

fn start_without(disabled_features: Features) -> Testbed {
    Setup::new(2)
        .custom_model(move |params| Ok(Box::new(VirtioNet::new(params, disabled_features)?)))
        .start(Backend::InProcess)
}

#[test]
fn queues_and_hash_work_with_each_subset_of_rss_and_hash_report() {
    for disabled in
        [Features::RSS, Features::HASH_REPORT, Features::RSS | Features::HASH_REPORT, Features::MQ]
    {
        let testbed = start_without(disabled);
        let (mut peer, mut queues) =
            (testbed.nic(0), Nic::open_queues(testbed.device(1), &Config::default(), 3).unwrap());
        let builder = || PacketBuilder::ethernet2([2; 6], queues[0].mac().0).ipv4([1; 4], [2; 4], 9);
        let mut frames = vec![Vec::new(); 30];
        frames
            .iter_mut()
            .zip(0..)
            .for_each(|(frame, port)| builder().udp(port, 9).write(frame, &[0; 30]).unwrap());
        frames.iter().for_each(|frame| peer.send_frame(frame).unwrap());
        for queue in &mut queues {
            assert_eq!(expect_frame(queue).rss_hash().is_some(), !disabled.contains(Features::HASH_REPORT));
            assert_frame_arrives(queue, &mut peer, 64);
        }
    }
}

#[test]
fn open_fails_when_device_lacks_queues_or_segmentation() {
    let testbed = start_without(Features::CTRL_VQ | Features::EVENT_IDX | Features::HOST_TSO6);
    let open = |segmentation, queue_count| {
        Nic::open_queues(testbed.device(0), &Config { segmentation, ..Config::default() }, queue_count)
    };
    assert!(matches!(
        (open(true, 1), open(false, 2)),
        (Err(Error::Unsupported(_)), Err(Error::Unsupported(_)))
    ));
    assert_frame_arrives(&mut testbed.nic(0), &mut testbed.nic(1), 64);
}

#[test]
fn stats_include_frames_that_device_dropped() {
    let testbed = start_without(Features::empty());
    let (mut sender, mut receiver) =
        (testbed.nic(0), testbed.nic_with(1, &Config { receive_buffers: 8, ..Config::default() }));
    for to in [receiver.mac(); 11].into_iter().chain(["01:00:5e:00:00:01".parse().unwrap()]) {
        sender.send_frame(&make_frame(to, sender.mac(), 64, 0)).unwrap();
    }
    sender.flush(TIMEOUT).unwrap();
    assert_eq!(receiver.stats().unwrap().drops, [("filtered", 1), ("no-buffer", 3), ("too-long", 0)].into());
}

/// Replaces the used ring of `queue` with `entries`, each a descriptor and a length, as the device of `nic` would.
fn write_used_ring(testbed: &Testbed, nic: &Nic, queue: u16, entries: &[[u32; 2]]) {
    let mut address = [0u32; 2];
    nic.device().write(Region::Bar(0), common::QUEUE_SELECT, queue.as_bytes()).unwrap();
    for (half, offset) in address.iter_mut().zip([0, 4]) {
        nic.device().read(Region::Bar(0), common::QUEUE_DEVICE + offset, half.as_mut_bytes()).unwrap();
    }
    let (address, now) = (BusAddr::from_halves(address[1], address[0]), testbed.runtime().now());
    testbed.simulation().with_firmware(|firmware| {
        let result = firmware.with_function(now, FunctionId { nic: 0, function: 0 }, |_, context| {
            context.dma().write(address + ENTRIES_OFFSET, entries.as_bytes()).unwrap();
            context.dma().write(address + INDEX_OFFSET, (entries.len() as u16).as_bytes()).unwrap();
        });
        result.unwrap();
    });
}

#[test]
fn sends_complete_in_order_when_device_uses_them_out_of_order() {
    let testbed = create_setup().start(Backend::InProcess);
    let mut nic = testbed.nic(0);
    testbed.inject(0, Fault::StuckSend);
    (0..4).for_each(|_| nic.send_frame(&[0xff; 64]).unwrap());
    let entries = [2, 0, 1, 3, 3].map(|id| [id, 0]);
    for (used_count, expected_in_flight_count) in [(1, 4), (2, 3), (3, 1), (4, 0)] {
        write_used_ring(&testbed, &nic, 1, &entries[..used_count]);
        assert_eq!(nic.in_flight().unwrap(), expected_in_flight_count);
    }
    nic.send_frame(&[0xff; 64]).unwrap();
    write_used_ring(&testbed, &nic, 1, &entries);
    assert!(matches!(nic.in_flight(), Err(Error::DeviceProtocol(_))));
}

#[test]
fn receive_accepts_any_order_and_rejects_invalid_used_entries() {
    for invalid_entry in [[3, 80], [8, 80], [1, 19], [1, 2000]] {
        let testbed = create_setup().lenient().start(Backend::InProcess);
        let mut nic = testbed.nic_with(0, &Config { receive_buffers: 8, ..Config::default() });
        let entries = [[3, 90], [0, 80], invalid_entry];
        write_used_ring(&testbed, &nic, 0, &entries[..2]);
        assert_eq!([(); 2].map(|()| expect_frame(&mut nic).len()), [70, 60]);
        write_used_ring(&testbed, &nic, 0, &entries);
        assert!(
            matches!(nic.receive_frame(Duration::ZERO), Err(Error::DeviceProtocol(_))),
            "{invalid_entry:?}"
        );
    }
}
