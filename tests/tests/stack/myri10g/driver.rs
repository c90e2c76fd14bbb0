//! Tests of lanai's driver on a NIC without the firmware extension.

use std::time::Duration;

use lanai_driver::myri10g::Card;
use lanai_driver::seam::{DmaMemory, Region};
use lanai_driver::{Config, Error, Filter, MacAddr, Nic};
use lanai_harness::{Counter, Fault, Testbed};
use lanai_protocol::myri10g::{BootRequest, Command, bar0};
use lanai_test_support::frames::{
    TIMEOUT, assert_frame_arrives, expect_frame, make_frame, with_and_without_extension,
};
use lanai_test_support::raw_driver::{BUFFER_OFFSET, RawDriver};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::IntoBytes;

use super::deliver_pause_frame;
use crate::device_interface::make_firmware_image;

fn config_without_extension() -> Config {
    Config { extension: false, firmware_folder: None, ..Config::default() }
}

#[test]
fn receive_without_waiting_or_sending_gets_every_frame() {
    with_and_without_extension(2, Config::default(), |testbed, config| {
        let (mut nic, mut peer) = (testbed.nic_with(0, config), testbed.nic(1));
        for seed in 0..5 {
            let (sent, mut packets) = (make_frame(nic.mac(), peer.mac(), 64, seed), Vec::new());
            peer.send_frame(&sent).unwrap();
            let receive_packet = || nic.receive(&mut packets, 1).map(|_| packets.pop());
            assert_eq!(*testbed.runtime().poll_for("a frame", TIMEOUT, receive_packet).unwrap(), sent);
        }
    });
}

#[test]
fn stop_retries_a_busy_reset() {
    let testbed = Testbed::in_process(1);
    let mut driver = RawDriver::start(&testbed.device(0));
    driver.send(&[driver.make_descriptor(BUFFER_OFFSET, 64, 0x13)]);
    testbed.simulation().with_firmware(|firmware| firmware.step(testbed.runtime().now()));
    driver.card.stop().unwrap();
    assert!(testbed.total(Counter::RefusedCommands) > 0);
}

#[test]
fn close_succeeds_directly_after_a_burst() {
    for extension in [true, false] {
        let testbed = Testbed::in_process(1);
        let mut nic = testbed.nic_with(0, &Config { extension, ..config_without_extension() });
        (0..32).for_each(|_| nic.send_frame(&[0xff; 64]).unwrap());
        nic.close().unwrap();
    }
}

#[test]
fn stop_disables_keep_alive_reads_when_reset_fails() {
    let testbed = Testbed::in_process(1);
    let card = Card::open(&testbed.device(0)).unwrap();
    testbed.inject(0, Fault::FailCommand(Some(Command::RESET.0.into())));
    assert!(matches!(card.stop(), Err(Error::Refused { .. })));
    drop(card);
    assert_eq!(testbed.take_violations(), [], "the keep-alive target was unmapped");
}

#[test]
fn recover_returns_frames_whose_completions_were_not_yet_written() {
    let testbed = Testbed::in_process(2);
    let (mut nic, mut peer) = (testbed.nic_with(0, &config_without_extension()), testbed.nic(1));
    (0..5).for_each(|seed| peer.send_frame(&make_frame(nic.mac(), peer.mac(), 64, seed)).unwrap());
    testbed.expect_total(Counter::ReceivedFrames, 5);
    assert_eq!(nic.recover().unwrap().frames.len(), 5);
}

#[test]
fn pause_frames_for_seconds_cause_no_timeout() {
    let testbed = Testbed::in_process(2);
    let (mut nic, peer) = (testbed.nic_with(0, &config_without_extension()), testbed.nic(1));
    deliver_pause_frame(&testbed);
    nic.send_frame(&make_frame(peer.mac(), nic.mac(), 64, 0)).unwrap();
    for _ in 0..2500 {
        nic.wait(Duration::from_millis(2)).unwrap();
        deliver_pause_frame(&testbed);
    }
    assert_eq!(nic.in_flight().unwrap(), 0);
}

#[test]
fn set_filter_accepts_all_multicast_when_the_group_table_is_full() {
    let testbed = Testbed::in_process(2);
    let (mut nic, mut peer) = (testbed.nic(0), testbed.nic(1));
    let groups: Vec<_> =
        (0..1100u16).map(|index| MacAddr([1, 0, 0x5e, 0, (index >> 8) as u8, index as u8])).collect();
    let sent = make_frame(groups[1099], peer.mac(), 64, 0);
    nic.set_filter(&Filter { groups, ..Filter::default() }).unwrap();
    peer.send_frame(&sent).unwrap();
    assert_eq!(*expect_frame(&mut nic), sent);
}

#[test]
fn open_rejects_running_firmware_before_1_4_37_unless_it_can_load_an_image() {
    let testbed = Testbed::in_process(2);
    let device = testbed.device(0);
    let start_firmware = |version| {
        let (image, page) = (make_firmware_image(version), DmaMemory::new(&device, 4).unwrap());
        let arguments = [bar0::STAGING + 8, image.len() - 8, 8, 0].map(|word| word as u32);
        device.set_bus_master(true).unwrap();
        device.write(Region::Bar(0), bar0::STAGING, &image).unwrap();
        device
            .write(Region::Bar(0), bar0::HANDOFF, BootRequest::new(page.address(), arguments).as_bytes())
            .unwrap();
    };
    start_firmware("1.4.37");
    Nic::open(device.clone(), &config_without_extension()).unwrap();
    start_firmware("1.4.36 old");
    let message = Nic::open(device.clone(), &config_without_extension()).err().unwrap().to_string();
    for expected in ["1.4.36 old", "1.4.37", "myri10ge_ethp_z8e.dat"] {
        assert!(message.contains(expected), "{message}");
    }

    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("myri10ge_ethp_z8e.dat"), make_firmware_image("1.4.57 new"))
        .unwrap();
    let config = Config { firmware_folder: Some(directory.path().into()), ..config_without_extension() };
    assert_frame_arrives(&mut Nic::open(device, &config).unwrap(), &mut testbed.nic(1), 64);
}

#[test]
fn open_raises_the_maximum_read_request_to_4096_bytes() {
    let testbed = Testbed::in_process(1);
    let nic = testbed.nic(0);
    let config = lanai_driver::pci::ConfigSpace::read(&**nic.device()).unwrap();
    let descriptions: Vec<_> =
        config.capabilities().into_iter().map(|entry| config.describe(entry)).collect();
    assert!(descriptions.iter().any(|text| text.ends_with("payload 128 bytes, read request 4096 bytes")));
}

#[test]
fn removal_makes_interrupt_fd_readable_and_next_arm_fail() {
    with_and_without_extension(1, Config::default(), |testbed, config| {
        let mut nic = testbed.nic_with(0, config);
        // Consume the link-status interrupt, which is the last one before the removal.
        assert!(nic.interrupt().wait(testbed.runtime().now() + TIMEOUT));
        assert!(nic.arm().unwrap());
        testbed.inject(0, Fault::Remove);
        match nic.descriptor() {
            Some(fd) => {
                let timeout = Timespec::try_from(TIMEOUT).unwrap();
                assert_eq!(poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)), Ok(1));
            }
            None => assert!(nic.interrupt().take_pending()),
        }
        assert!(matches!(nic.arm(), Err(Error::Gone { .. })));
    });
}
