//! The parts of the virtio-net model that lanai's driver does not use, on split and packed rings.

use std::time::Duration;

use etherparse::PacketBuilder;
use lanai_driver::pci::{Capability, ConfigSpace};
use lanai_driver::seam::{InterruptKind, Region};
use lanai_driver::{Config, MacAddr, Nic, RSS_KEY};
use lanai_harness::{Backend, Counter, Fault, Testbed};
use lanai_protocol::virtio::control::{ACK_ERROR, ACK_OK, Coalescing, Command};
use lanai_protocol::virtio::header::{DATA_VALID, GSO_UDP_L4, HASH_HEADER_LEN, Header, NEEDS_CSUM};
use lanai_protocol::virtio::pci::{ISR_CONFIG, ISR_QUEUE, common};
use lanai_protocol::virtio::ring::{EVENT_AT_DESCRIPTOR, INDIRECT, WRITE, used_event_offset};
use lanai_protocol::virtio::{DeviceStatus, Features};
use lanai_test_support::frames::{TIMEOUT, expect_frame, make_frame};
use lanai_test_support::raw_virtio::{ISR_OFFSET, QUEUE_SIZE, RECEIVE_QUEUE, RawVirtio, SEND_QUEUE};
use zerocopy::IntoBytes;

use super::{BOTH_FORMATS, create_setup};

/// Runs `test` with `features` on each ring format, with and without strict mode. It gets the peer's NIC.
fn on_each_format(features: Features, test: impl Fn(&Testbed, &mut RawVirtio, &mut Nic)) {
    for (format, setup) in BOTH_FORMATS
        .into_iter()
        .flat_map(|format| [create_setup(), create_setup().lenient()].map(|setup| (format, setup)))
    {
        let testbed = setup.start(Backend::InProcess);
        let mut peer = testbed.nic_with(1, &Config { mtu: 9000, receive_buffers: 16, ..Config::default() });
        test(&testbed, &mut RawVirtio::start(testbed.device(0), features | format), &mut peer);
    }
}

fn send_and_flush(nic: &mut Nic, frame: &[u8]) {
    nic.send_frame(frame).unwrap();
    nic.flush(TIMEOUT).unwrap();
}

fn make_udp_frame(macs: [MacAddr; 2], hosts: [[u8; 4]; 2], ports: [u16; 2], payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    let builder = PacketBuilder::ethernet2(macs[0].0, macs[1].0).ipv4(hosts[0], hosts[1], 9);
    builder.udp(ports[0], ports[1]).write(&mut frame, payload).unwrap();
    frame
}

#[test]
fn direct_and_indirect_chains_carry_frames_across_ring_wraps() {
    on_each_format(Features::INDIRECT_DESC, |_, driver, peer| {
        for round in 0..3 * QUEUE_SIZE {
            let frame = make_frame(peer.mac(), driver.read_mac(), 100 + round, round as u64);
            let split_chain = |driver: &mut RawVirtio, (address, len, flags)| {
                let parts =
                    vec![(address, 5, flags), (address + 5, 20, flags), (address + 25, len - 25, flags)];
                match round % 3 {
                    0 => vec![(address, len, flags)],
                    1 => parts,
                    _ => vec![driver.create_buffer(&driver.encode_table(&parts), INDIRECT)],
                }
            };
            let packet = driver.create_packet(Header::default(), &frame);
            let chain = split_chain(driver, packet);
            driver.submit(SEND_QUEUE, &chain);
            assert_eq!(*expect_frame(peer), frame);
            let (id, written_len) = driver.wait_used(SEND_QUEUE);
            assert_eq!(written_len, 0);

            let reply = make_frame(driver.read_mac(), peer.mac(), frame.len(), 0);
            let buffer = driver.create_buffer(&vec![0xee; packet.1], WRITE);
            let chain = split_chain(driver, buffer);
            driver.submit(RECEIVE_QUEUE, &chain);
            send_and_flush(peer, &reply);
            assert_eq!(driver.wait_used(RECEIVE_QUEUE), (id, packet.1));
            let header = Header { buffer_count: 1.into(), ..Header::default() };
            assert_eq!(driver.read_buffer(buffer), [header.as_bytes(), &reply].concat());
        }
    });
}

#[test]
fn jumbo_frame_is_merged_or_dropped_without_consuming_buffers() {
    on_each_format(Features::MRG_RXBUF, |testbed, driver, peer| {
        let frame = make_frame(driver.read_mac(), peer.mac(), 9000, 1);
        for round in 1..=3 {
            let mut buffers =
                vec![driver.post_receive(RECEIVE_QUEUE, 4000), driver.post_receive(RECEIVE_QUEUE, 4000)];
            send_and_flush(peer, &frame);
            assert_eq!((driver.pop_used(RECEIVE_QUEUE), testbed.total(Counter::NoBuffer)), (None, round));
            buffers.push(driver.post_receive(RECEIVE_QUEUE, 4000));
            send_and_flush(peer, &frame);
            assert_eq!([(); 3].map(|()| driver.wait_used(RECEIVE_QUEUE).1), [4000, 4000, 1012]);
            let bytes: Vec<u8> = buffers.into_iter().flat_map(|buffer| driver.read_buffer(buffer)).collect();
            assert!(bytes[10..12] == [3, 0] && bytes[12..9012] == frame && bytes[9012] == 0xee);
        }
    });
}

#[test]
fn short_frame_is_padded_and_udp_is_segmented() {
    on_each_format(Features::CSUM | Features::HOST_USO, |_, driver, peer| {
        let macs = [driver.read_mac(), peer.mac()];
        let build_frame = |payload: &[u8]| make_udp_frame(macs, [[1; 4], [2; 4]], [3, 4], payload);
        let packet = driver.create_packet(Header::default(), &build_frame(&[7]));
        driver.submit(SEND_QUEUE, &[packet]);
        assert_eq!(*expect_frame(peer), [build_frame(&[7]), vec![0; 17]].concat());

        let header = Header { flags: NEEDS_CSUM, gso_type: GSO_UDP_L4, mss: 100.into(), ..Header::default() };
        let packet = driver.create_packet(header, &build_frame(&[7; 250]));
        driver.submit(SEND_QUEUE, &[packet]);
        for len in [100, 100, 50] {
            assert_eq!(expect_frame(peer)[26..], build_frame(&vec![7; len])[26..]);
        }
    });
}

#[test]
fn vlan_and_address_commands_control_filter() {
    let features = Features::CTRL_VQ | Features::CTRL_RX | Features::CTRL_VLAN | Features::CTRL_MAC_ADDR;
    on_each_format(features, |testbed, driver, peer| {
        let (new_mac, second_mac, peer_mac) =
            (MacAddr([2, 0, 0, 0, 0, 1]), MacAddr([2, 0, 0, 0, 0, 2]), peer.mac());
        let mut is_accepted = |driver: &mut RawVirtio, to, vlan: Option<u8>| {
            let mut frame = make_frame(to, peer_mac, 64, 0);
            vlan.inspect(|id| frame[12..16].copy_from_slice(&[0x81, 0, 0xa0, *id]));
            send_and_flush(peer, &frame);
            driver.pop_used(RECEIVE_QUEUE).inspect(|_| _ = driver.post_receive(RECEIVE_QUEUE, 100)).is_some()
        };
        driver.post_receive(RECEIVE_QUEUE, 100);
        assert_eq!(driver.execute_command(Command::SetMac, &peer_mac.0), [ACK_ERROR]);
        assert_eq!(driver.execute_command(Command::SetMac, &new_mac.0), [ACK_OK]);
        assert_eq!(driver.read_mac(), new_mac);
        assert!(is_accepted(driver, new_mac, None) && !is_accepted(driver, second_mac, None));
        driver.execute_command(Command::SetMacTables, &[&[1, 0, 0, 0], &second_mac.0[..], &[0; 4]].concat());
        assert!(is_accepted(driver, second_mac, None) && !is_accepted(driver, new_mac, Some(5)));
        driver.execute_command(Command::AddVlan, &[5, 0]);
        assert!(is_accepted(driver, new_mac, Some(5)) && !is_accepted(driver, new_mac, Some(6)));
        driver.execute_command(Command::RemoveVlan, &[5, 0]);
        assert!(!is_accepted(driver, new_mac, Some(5)));
        driver.execute_command(Command::Promiscuous, &[1]);
        assert!(is_accepted(driver, new_mac, Some(5)));
        assert_eq!(testbed.total(Counter::VlanFiltered), 3);
    });
}

#[test]
fn automatic_steering_follows_sending_queue_and_header_reports_hash() {
    let features = Features::CTRL_VQ | Features::MQ | Features::HASH_REPORT | Features::GUEST_CSUM;
    on_each_format(features | Features::CTRL_GUEST_OFFLOADS, |_, driver, peer| {
        driver.execute_command(Command::SetQueuePairs, &[2, 0]);
        driver.execute_command(Command::SetHash, &[&[0x3f][..], &[0; 11], &[40], &RSS_KEY].concat());
        // This is the first example of Microsoft's RSS specification.
        let (macs, hosts) = ([peer.mac(), driver.read_mac()], [[66, 9, 149, 187], [161, 142, 100, 80]]);
        let inbound = make_udp_frame(macs, hosts, [2794, 1766], &[0; 30]);
        let outbound = make_udp_frame([macs[1], macs[0]], [hosts[1], hosts[0]], [1766, 2794], &[0; 30]);
        for (pair, flags) in [(1, DATA_VALID), (0, 0)] {
            let packet = driver.create_packet(Header::default(), &outbound);
            driver.submit(2 * pair + SEND_QUEUE, &[packet]);
            expect_frame(peer);
            let buffer = driver.post_receive(2 * pair, 200);
            send_and_flush(peer, &inbound);
            assert_eq!(driver.wait_used(2 * pair).1, HASH_HEADER_LEN + inbound.len());
            let bytes = driver.read_buffer(buffer);
            assert_eq!((bytes[0], &bytes[12..20]), (flags, &[0x78, 0xc1, 0xcc, 0x51, 3, 0, 0, 0][..]));
            driver.execute_command(Command::SetOffloads, &[0; 8]);
        }
    });
}

/// Sends a frame, and waits until the device has used it.
fn send_and_wait(driver: &mut RawVirtio, peer: &mut Nic) {
    let packet = driver.create_packet(Header::default(), &make_frame(peer.mac(), driver.read_mac(), 64, 0));
    driver.submit(SEND_QUEUE, &[packet]);
    driver.wait_used(SEND_QUEUE);
    expect_frame(peer);
}

#[test]
fn event_index_selects_chain_that_interrupts() {
    on_each_format(Features::EVENT_IDX, |_, driver, peer| {
        let interrupt = driver.device.set_interrupts(InterruptKind::MsiX, 2).unwrap().remove(SEND_QUEUE);
        let (mut sent_count, driver_area) = (0, driver.area_offsets(SEND_QUEUE)[1]);
        for event in [2, 7, 8, 13, 17] {
            let wrap_counter = if (event / QUEUE_SIZE).is_multiple_of(2) { 0x8000 } else { 0 };
            let packed_event = [(event % QUEUE_SIZE) as u16 | wrap_counter, EVENT_AT_DESCRIPTOR];
            match driver.is_packed() {
                true => driver.memory.span().write(driver_area, &packed_event),
                false => {
                    driver.memory.span().write(driver_area + used_event_offset(QUEUE_SIZE), &(event as u16))
                }
            }
            for position in sent_count..=event {
                send_and_wait(driver, peer);
                assert_eq!(interrupt.take_pending(), position == event, "position {position}, event {event}");
            }
            sent_count = event + 1;
        }
    });
}

#[test]
fn coalescing_interrupts_after_packet_count_or_delay() {
    on_each_format(Features::CTRL_VQ | Features::VQ_NOTF_COAL, |testbed, driver, peer| {
        let interrupt = driver.device.set_interrupts(InterruptKind::MsiX, 2).unwrap().remove(SEND_QUEUE);
        let coalescing = Coalescing { max_packets: 3.into(), max_delay_us: 50_000.into() };
        driver.execute_command(Command::SetQueueCoalescing, &[&[1, 0, 0, 0], coalescing.as_bytes()].concat());
        assert_eq!(
            driver.execute_command(Command::GetQueueCoalescing, &[1, 0, 0, 0])[1..],
            *coalescing.as_bytes()
        );
        for expected in [false, false, true, false] {
            send_and_wait(driver, peer);
            assert_eq!(interrupt.take_pending(), expected);
        }
        let start = testbed.runtime().now();
        assert!(interrupt.wait(start + TIMEOUT));
        assert!((49..=50).contains(&(testbed.runtime().now() - start).as_millis()));
    });
}

#[test]
fn intx_reports_used_chains_and_link_changes_in_isr() {
    on_each_format(Features::STATUS, |testbed, driver, peer| {
        let interrupt = driver.device.set_interrupts(InterruptKind::Intx, 1).unwrap().remove(0);
        let read_causes = |driver: &RawVirtio| {
            assert!(interrupt.wait(testbed.runtime().now() + TIMEOUT));
            [(); 2].map(|()| driver.read::<u8>(ISR_OFFSET))
        };
        send_and_wait(driver, peer);
        assert_eq!(read_causes(driver), [ISR_QUEUE, 0]);
        testbed.inject(0, Fault::LinkDown);
        assert_eq!(read_causes(driver), [ISR_CONFIG, 0]);
        assert_eq!(driver.read::<u8>(common::CONFIG_GENERATION), 1);
    });
}

#[test]
fn queue_reset_discards_chains_and_allows_new_setup() {
    on_each_format(Features::RING_RESET, |testbed, driver, peer| {
        let frame = make_frame(driver.read_mac(), peer.mac(), 64, 0);
        driver.post_receive(RECEIVE_QUEUE, 100);
        driver.write(common::QUEUE_SELECT, 0u16);
        driver.write(common::QUEUE_RESET, 1u16);
        assert_eq!(
            [common::QUEUE_RESET, common::QUEUE_ENABLE].map(|offset| driver.read::<u16>(offset)),
            [0, 0]
        );
        send_and_flush(peer, &frame);
        assert_eq!(testbed.total(Counter::NotUp), 1);
        send_and_wait(driver, peer);
        driver.configure_queue(RECEIVE_QUEUE);
        driver.write(common::QUEUE_ENABLE, 1u16);
        let buffer = driver.post_receive(RECEIVE_QUEUE, 76);
        send_and_flush(peer, &frame);
        assert_eq!(driver.read_buffer(buffer)[12..], frame);
    });
}

#[test]
fn command_faults_refuse_command_or_stop_control_queue() {
    on_each_format(Features::CTRL_VQ | Features::CTRL_RX, |testbed, driver, peer| {
        testbed.inject(0, "fail-command promiscuous".parse().unwrap());
        assert_eq!(driver.execute_command(Command::AllMulticast, &[1]), [ACK_OK]);
        assert_eq!(driver.execute_command(Command::Promiscuous, &[1]), [ACK_ERROR]);
        testbed.inject(0, Fault::IgnoreCommand(None));
        driver.submit_command(Command::Promiscuous as u16, &[1]);
        testbed.runtime().sleep(Duration::from_secs(1));
        assert_eq!(driver.pop_used(driver.control_queue()), None);
        // Filling the descriptors that the ignored command leaves free is not a violation.
        let buffer = driver.create_buffer(&[0; 2], WRITE);
        driver.submit(driver.control_queue(), &[buffer; QUEUE_SIZE - 3]);
        send_and_wait(driver, peer);
    });
}

#[test]
fn configuration_access_capability_reads_and_writes_registers() {
    const PCI_CFG_TYPE: u8 = 5;
    let testbed = create_setup().start(Backend::InProcess);
    let driver = RawVirtio::open(testbed.device(0));
    let space = ConfigSpace::read(&*driver.device).unwrap();
    let is_access_capability = |capability: &Capability| {
        capability.id == Capability::VENDOR && space.u8(capability.offset + 3) == PCI_CFG_TYPE
    };
    let start = space.capabilities().into_iter().find(is_access_capability).unwrap().offset;
    let write_field = |offset: usize, value: u32| {
        driver.device.write(Region::Config, start + offset, &value.to_le_bytes()).unwrap();
    };
    let select_range = |bar: u32, offset: usize, len: u32| {
        write_field(4, bar);
        write_field(8, offset as u32);
        write_field(12, len);
    };

    select_range(0, common::NUM_QUEUES, 2);
    assert_eq!(driver.device.config::<[u8; 2]>(start + 16).unwrap(), [17, 0]);
    select_range(0, common::QUEUE_SELECT, 2);
    write_field(16, 0xffff_0005);
    assert_eq!(driver.read::<u16>(common::QUEUE_SELECT), 5);

    // A wrong BAR, a wrong length, an unaligned offset and an offset outside the BAR cause no access.
    let register = common::QUEUE_SELECT;
    for (bar, offset, len) in
        [(2, register, 2), (0, register, 0), (0, 0, 8), (0, register + 1, 2), (0, 0x4000, 4)]
    {
        select_range(bar, offset, len);
        write_field(16, 7);
        assert_eq!(driver.device.config::<[u8; 4]>(start + 16).unwrap(), [7, 0, 0, 0]);
        assert_eq!(driver.read::<u16>(register), 5);
    }
}

#[test]
fn inspection_of_indirect_table_adds_no_trace_message() {
    let testbed = create_setup().start(Backend::InProcess);
    let mut driver = RawVirtio::start(testbed.device(0), Features::INDIRECT_DESC);
    let buffer = driver.create_buffer(&[0; 100], WRITE);
    let table = driver.create_buffer(&driver.encode_table(&[buffer]), INDIRECT);
    driver.submit(RECEIVE_QUEUE, &[table]);
    driver.device.runtime().sleep(Duration::from_millis(1));
    let [first_report, second_report] = [testbed.report(), testbed.report()];
    assert!(first_report.contains("receive 0: 1 of 8 slots posted"), "{first_report}");
    let table_read = format!("read 16 bytes at {}", table.0);
    assert_eq!(second_report.matches(&table_read).count(), first_report.matches(&table_read).count());
}

#[test]
fn unoffered_feature_is_refused_without_strict_mode() {
    let testbed = create_setup().lenient().start(Backend::InProcess);
    let mut driver = RawVirtio::open(testbed.device(0));
    driver.accept_features(Features::VERSION_1 | Features::MTU);
    assert_eq!(driver.read_status(), DeviceStatus::ACKNOWLEDGE | DeviceStatus::DRIVER);
}
