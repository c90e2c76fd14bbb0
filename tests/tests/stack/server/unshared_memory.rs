//! DMA through vfio-user messages, for memory that is mapped without a file descriptor.

use lanai_driver::myri10g::Card;
use lanai_driver::{Config, Nic};
use lanai_hal::channel::Message;
use lanai_harness::{Counter, Rule, Testbed};
use lanai_protocol::myri10g::{self, bar0};
use lanai_protocol::pci::Region;
use lanai_protocol::vfio_user::{Command, DmaAccess, Header, RegionAccess, parse};
use lanai_test_support::frames::{TIMEOUT, assert_frame_arrives, expect_frame, make_frame};
use lanai_userlib::{Adapter, Envelope, Filter};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::proxy::UnsharingProxy;
use super::{DMA_ADDRESS, RawClient, make_command_request};

fn connect_unshared(testbed: &Testbed) -> RawClient {
    let client = RawClient::connect(testbed);
    client.map(None, 0, DMA_ADDRESS, 0x1000).unwrap();
    client
}

/// Writes a command to the mailbox, and returns the DMA requests that arrive before the write's reply. The requests are
/// left unanswered.
fn start_command(client: &RawClient, number: myri10g::Command, arguments: [u32; 3]) -> Vec<Message> {
    let request = make_command_request(number, arguments);
    let access = RegionAccess::new(Region::Bar(0), bar0::COMMAND, size_of_val(&request));
    client
        .channel
        .send(Header::request(1, Command::RegionWrite), [access.as_bytes(), request.as_bytes()], &[])
        .unwrap();
    std::iter::repeat_with(|| client.channel.receive().unwrap())
        .take_while(|message| !message.header.is_reply())
        .collect()
}

/// Reads the vendor ID. When this returns, the server has handled every earlier message.
fn read_vendor_id(client: &RawClient) -> Vec<u8> {
    let request = RegionAccess::new(Region::Config, 0, 2);
    client
        .call(Command::RegionRead, request.as_bytes(), &[])
        .unwrap()
        .payload
        .split_off(size_of_val(&request))
}

fn wait_until_queued(testbed: &Testbed, proxy: &UnsharingProxy, command: Command) {
    testbed.wait_for(command, |_| proxy.has_queued_request(command).then_some(()));
}

#[test]
fn register_accesses_are_answered_while_dma_is_outstanding() {
    let testbed = Testbed::with_process(1);
    let client = connect_unshared(&testbed);
    let writes = start_command(&client, myri10g::Command::RECEIVE_RING_SIZE, [0; 3]);
    let data: Vec<u8> =
        writes.iter().flat_map(|write| parse::<DmaAccess>(&write.payload).unwrap().1).copied().collect();
    assert_eq!(data, [0, 0, 0x20, 0, 0, 0, 0, 0]);
    assert_eq!(read_vendor_id(&client), [0xc1, 0x14]);

    for write in writes.iter().rev() {
        client
            .channel
            .send(write.header.reply(), [&write.payload[..size_of::<DmaAccess>()], &[]], &[])
            .unwrap();
    }
    read_vendor_id(&client);
    assert_eq!(testbed.take_violations(), []);
}

#[test]
fn driver_moves_frames_when_its_client_serves_no_dma_during_a_call() {
    for extension in [true, false] {
        let (testbed, config) =
            (Testbed::with_process(2), Config { extension, mtu: 9000, ..Config::default() });
        let (device, _) = UnsharingProxy::connect(&testbed, 0);
        Card::open(&device).unwrap().test_dma().unwrap();
        let (mut nic, mut peer) = (Nic::open(device, &config).unwrap(), testbed.nic_with(1, &config));
        for len in [60, 1514, 9014].repeat(10) {
            assert_frame_arrives(&mut nic, &mut peer, len);
            assert_frame_arrives(&mut peer, &mut nic, len);
        }
        nic.close().unwrap();
    }
}

#[test]
fn adapter_uses_software_transport_when_memory_is_unshared() {
    let testbed = Testbed::with_process(2);
    let devices = [UnsharingProxy::connect(&testbed, 0).0, testbed.device(1)];
    let [sender, receiver] = devices.map(|device| Adapter::new(device).unwrap().port(1).unwrap());
    sender.inject(Envelope::new(receiver.address(), 0), b"payload").unwrap();
    assert_eq!(receiver.receive_vec(Filter::ANY, TIMEOUT).unwrap().1, b"payload");
}

#[test]
fn other_functions_move_frames_while_a_dma_read_is_outstanding() {
    let testbed = Testbed::with_process(2);
    let (device, proxy) = UnsharingProxy::connect(&testbed, 0);
    let (mut stalled, mut sibling, mut peer) =
        (Nic::open(device, &Config::default()).unwrap(), testbed.nic(0), testbed.nic(1));
    proxy.set_paused(true);
    let sent = make_frame(peer.mac(), stalled.mac(), 1000, 1);
    stalled.send_frame(&sent).unwrap();
    wait_until_queued(&testbed, &proxy, Command::DmaRead);
    (0..20).for_each(|_| assert_frame_arrives(&mut sibling, &mut peer, 64));

    proxy.set_paused(false);
    assert_eq!(*expect_frame(&mut peer), sent);
}

#[test]
fn interrupt_waits_until_earlier_dma_writes_are_answered() {
    let testbed = Testbed::with_process(2);
    let (device, proxy) = UnsharingProxy::connect(&testbed, 0);
    let (mut nic, mut peer) = (Nic::open(device, &Config::default()).unwrap(), testbed.nic(1));
    assert_frame_arrives(&mut peer, &mut nic, 64);
    proxy.set_paused(true);
    let sent = make_frame(nic.mac(), peer.mac(), 1000, 1);
    peer.send_frame(&sent).unwrap();
    testbed.expect_total(Counter::ReceivedFrames, 2);
    nic.interrupt().take_pending();
    testbed.inject(0, lanai_harness::Fault::SpuriousInterrupt);
    assert!(!nic.interrupt().take_pending());

    proxy.set_paused(false);
    assert!(nic.interrupt().wait(testbed.runtime().now() + TIMEOUT));
    assert_eq!(*expect_frame(&mut nic), sent);
}

#[test]
fn rejected_dma_write_halts_function_unless_memory_was_unmapped_first() {
    for is_unmapped in [true, false] {
        let testbed = Testbed::with_process(1);
        let client = connect_unshared(&testbed);
        let writes = start_command(&client, myri10g::Command::RESET, [0; 3]);
        if is_unmapped {
            client.unmap(DMA_ADDRESS, 0x1000);
        }
        for write in writes {
            client
                .channel
                .send(write.header.error_reply(Errno::FAULT.raw_os_error()), [&[], &[]], &[])
                .unwrap();
        }
        read_vendor_id(&client);
        let violations = testbed.take_violations();
        assert_eq!(violations.len(), usize::from(!is_unmapped));
        assert!(
            violations
                .iter()
                .all(|violation| violation.detail.contains("the client replied with an error: Bad address"))
        );
    }
}

#[test]
fn legacy_qemu_reply_layout_is_rejected_with_advice() {
    let dma_test = (myri10g::Command::DMA_TEST, [DMA_ADDRESS as u32, 0, 8 << 16]);
    for (number, arguments) in [(myri10g::Command::RESET, [0; 3]), dma_test] {
        let testbed = Testbed::with_process(1);
        let client = connect_unshared(&testbed);
        let request = start_command(&client, number, arguments).remove(0);
        // A legacy QEMU read reply has its data at byte 12, followed by 4 bytes of padding.
        let read_reply = [&request.payload[..12], &[7; 8], &[0; 4]].concat();
        let payload = if request.header.command == Command::DmaRead as u16 { &read_reply[..] } else { &[] };
        client.channel.send(request.header.reply(), [payload, &[]], &[]).unwrap();
        let detail = testbed.expect_violation(Rule::UnsharedMemory).detail;
        assert!(detail.contains("QEMU before 11.1") && detail.contains("share=on"), "{detail}");
        assert!(
            start_command(&client, myri10g::Command::VERSION, [0; 3]).is_empty(),
            "the server must send no further DMA request"
        );
    }
}
