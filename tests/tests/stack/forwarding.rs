//! What a forwarder uses: a group of NICs, headroom, and a file descriptor for its event loop.

use std::os::fd::AsFd;
use std::time::Duration;

use etherparse::PacketBuilder;
use lanai_driver::{Checksum, Config, Error, Nic, Packet};
use lanai_harness::{Backend, Fault, Setup, Testbed};
use lanai_test_support::frames::{TIMEOUT, expect_frame, make_frame};
use lanai_userlib::{Adapter, Envelope, Filter};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::table::{Row, on_each_model};

on_each_model! {
    group_forwards_without_using_buffers_of_sending_nic,
    received_frame_of_any_length_accepts_vlan_tag_and_its_removal,
    offloads_work_after_odd_prepend_or_trim,
}

const VLAN_TAG: [u8; 4] = [0x81, 0, 0, 7];
const ADDRESSES_LEN: usize = 12;

fn group_forwards_without_using_buffers_of_sending_nic(row: Row) {
    row.configure(|config| (config.receive_buffers, config.spare_buffers) = (16, 16)).on_each_backend(
        4,
        |testbed| {
            let (mut source, mut sink) = (testbed.nic(0), testbed.nic(3));
            let mut group =
                Nic::open_group(&[testbed.device(1), testbed.device(2)], &testbed.config, 1).unwrap();
            let (mut output, mut input) = (group.remove(1).remove(0), group.remove(0).remove(0));
            let mut held_packets = Vec::new();
            output.alloc_burst(&mut held_packets, 1000, 200).unwrap();
            let mut foreign_packets = vec![source.alloc(200).unwrap()];
            assert_eq!(output.send(&mut foreign_packets).unwrap(), 0, "a copy must find no buffer");
            // There are more frames than buffers, so those that `output` has sent must return to `input`.
            for seed in 0..80 {
                source.send_frame(&make_frame(input.mac(), source.mac(), 200, seed)).unwrap();
                let mut packets = vec![expect_frame(&mut input)];
                packets[0][..ADDRESSES_LEN].copy_from_slice(&[sink.mac().0, output.mac().0].concat());
                assert_eq!(output.send(&mut packets).unwrap(), 1);
                assert_eq!(*expect_frame(&mut sink), make_frame(sink.mac(), output.mac(), 200, seed));
            }
            let mut packet = input.alloc(200).unwrap();
            input.close().unwrap();
            let frame = make_frame(sink.mac(), output.mac(), 200, 0);
            packet.copy_from_slice(&frame);
            output.send_all(&mut vec![packet]).unwrap();
            assert_eq!(*expect_frame(&mut sink), frame, "a packet must outlive its NIC");
        },
    );
}

/// Sends `packet` from `sender` to `receiver`, and returns the received packet.
fn transfer_packet(mut packet: Packet, sender: &mut Nic, receiver: &mut Nic) -> Packet {
    packet[..ADDRESSES_LEN].copy_from_slice(&[receiver.mac().0, sender.mac().0].concat());
    sender.send_all(&mut vec![packet]).unwrap();
    expect_frame(receiver)
}

fn received_frame_of_any_length_accepts_vlan_tag_and_its_removal(row: Row) {
    for (mtu, lengths) in [(1500, &[60, 126, 128, 129, 1514][..]), (9000, &[126, 1536, 4096, 9014])] {
        let testbed = row.clone().configure(|config| config.mtu = mtu).start_in_process(2);
        let (mut first, mut second) = (testbed.nic(0), testbed.nic(1));
        for &len in lengths {
            let frame = make_frame(second.mac(), first.mac(), len, 1);
            first.send_frame(&frame).unwrap();
            let mut packet = expect_frame(&mut second);
            assert!(packet.headroom() >= 96);
            packet.prepend(4).unwrap();
            packet[ADDRESSES_LEN..][..4].copy_from_slice(&VLAN_TAG);
            let mut packet = transfer_packet(packet, &mut second, &mut first);
            assert_eq!(packet[ADDRESSES_LEN..], [&VLAN_TAG, &frame[ADDRESSES_LEN..]].concat());
            packet.trim_front(4).unwrap();
            assert_eq!(*transfer_packet(packet, &mut first, &mut second), frame);
        }
    }
}

fn offloads_work_after_odd_prepend_or_trim(row: Row) {
    let testbed = row.configure(|config| config.segmentation = true).start_in_process(2);
    let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
    for (payload_len, segment_count) in [(1000, 1), (3000, 3)] {
        let mut frame = Vec::new();
        let headers =
            PacketBuilder::ethernet2(sender.mac().0, receiver.mac().0).ipv4([10, 0, 0, 1], [10, 0, 0, 2], 1);
        headers.tcp(1, 2, 0, 100).write(&mut frame, &vec![7; payload_len]).unwrap();
        let (mut prepended, mut trimmed) =
            (sender.alloc(frame.len() - 37).unwrap(), sender.alloc(frame.len() + 3).unwrap());
        prepended.prepend(37).unwrap();
        trimmed.trim_front(3).unwrap();
        for mut packet in [prepended, trimmed] {
            packet.copy_from_slice(&frame);
            if segment_count == 1 { packet.offload_checksum() } else { packet.offload_segmentation(1000) }
                .unwrap();
            sender.send_all(&mut vec![packet]).unwrap();
            for _ in 0..segment_count {
                let mut segment = expect_frame(&mut receiver);
                segment.trim_front(54).unwrap();
                assert_eq!((segment.checksum(), &segment[..]), (Checksum::Good, &[7; 1000][..]));
            }
        }
    }
}

#[test]
fn packet_grows_to_its_capacity_at_either_end_and_no_further() {
    let testbed = Testbed::in_process(1);
    let mut nic = testbed.nic(0);
    let mut packet = nic.alloc(126).unwrap();
    packet.fill(1);
    assert!(matches!(packet.prepend(97), Err(Error::Invalid(_))));
    assert!(matches!(packet.trim_front(127), Err(Error::Invalid(_))));
    assert_eq!(packet.prepend(6).unwrap(), [0; 6]);
    assert!(matches!(packet.resize(225), Err(Error::Invalid(_))));
    packet.resize(224).unwrap();
    assert_eq!((packet.headroom(), &packet[..]), (0, &[&[0; 6][..], &[1; 126], &[0; 92]].concat()[..]));
    packet.trim_front(224).unwrap();
    assert_eq!((packet.len(), packet.headroom(), packet.capacity()), (0, 224, 224));
}

#[test]
fn prepend_and_trim_fail_after_offload_request() {
    let testbed = Testbed::in_process(1);
    let mut packet = testbed.nic(0).alloc(42).unwrap();
    let headers = PacketBuilder::ethernet2([2; 6], [2; 6]).ipv4([10, 0, 0, 1], [10, 0, 0, 2], 1).udp(1, 2);
    headers.write(&mut &mut packet[..], &[]).unwrap();
    packet.offload_checksum().unwrap();
    assert!(packet.prepend(4).unwrap_err().to_string().contains("request the offload after"));
    assert!(packet.trim_front(4).is_err());
}

fn is_readable(descriptor: impl AsFd, timeout: Duration) -> bool {
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::try_from(timeout).unwrap())).unwrap()
        == 1
}

#[test]
fn nic_descriptor_reports_frames_after_recovery() {
    let testbed = Testbed::with_process(2);
    let (mut sender, mut receiver) = (testbed.nic(0), testbed.nic(1));
    let descriptor = receiver.as_fd().try_clone_to_owned().unwrap();
    testbed.inject(1, Fault::Reboot);
    receiver.recover().unwrap();
    testbed.wait_for("an idle descriptor", |_| {
        (receiver.arm().unwrap() && !is_readable(&descriptor, Duration::from_millis(20))).then_some(())
    });
    sender.send_frame(&make_frame(receiver.mac(), sender.mac(), 60, 0)).unwrap();
    assert!(is_readable(&descriptor, TIMEOUT));
    assert!(!receiver.arm().unwrap());
}

#[test]
fn adapter_descriptor_reports_message_and_device_failure_on_both_transports() {
    for is_offloaded in [true, false] {
        let mut testbed = Setup::new(2).start(Backend::Process);
        let [local, remote] = [0, 1].map(|nic| match is_offloaded {
            true => Adapter::new(testbed.device(nic)).unwrap(),
            false => Adapter::on_host(testbed.nic_with(nic, &Config::default())).unwrap(),
        });
        let (sender, receiver) = (local.port(1).unwrap(), remote.port(1).unwrap());
        let wait_until_idle = || {
            let is_idle = || remote.arm().unwrap() && !is_readable(&remote, Duration::from_millis(20));
            testbed.wait_for("an idle descriptor", |_| is_idle().then_some(()));
        };
        for tag in 0..3 {
            receiver.receive(Filter::tag(tag), remote.buffer(8).unwrap(), tag).unwrap();
            wait_until_idle();
            sender.inject(Envelope::new(receiver.address(), tag), b"hello").unwrap();
            let completion = loop {
                match receiver.poll() {
                    Some(completion) => break completion,
                    None => assert!(!remote.arm().unwrap() || is_readable(&remote, TIMEOUT)),
                }
            };
            assert_eq!(completion.context, tag);
        }
        wait_until_idle();
        testbed.kill_firmware();
        while let Ok(is_armed) = remote.arm() {
            assert!(!is_armed || is_readable(&remote, TIMEOUT));
        }
        assert!(matches!(remote.arm(), Err(lanai_userlib::Error::DeviceLost { .. })));
    }
}
