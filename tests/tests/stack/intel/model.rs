//! The features of the 82599 and 82576 models that lanai's driver does not use, or whose effect it does not expose.

use std::time::Duration;

use etherparse::PacketBuilder;
use lanai_driver::seam::{Interrupt, InterruptKind};
use lanai_driver::{MacAddr, Nic};
use lanai_harness::{Backend, Counter, Fault, Model, Setup, Testbed};
use lanai_protocol::checksum::Sum;
use lanai_protocol::ethernet::IpHeaders;
use lanai_protocol::intel::descriptor::{DONE, Descriptor, rx, tx};
use lanai_protocol::intel::*;
use lanai_test_support::frames::{expect_frame, make_frame};
use lanai_test_support::raw_intel_driver::RawIntelDriver;

use super::{make_tcp_context, make_tcp_frame, on_both_chips, toggle_bits};

fn with_peer(test: impl Fn(&Testbed, &RawIntelDriver, &mut Nic)) {
    on_both_chips(&[Backend::InProcess], |testbed, driver| test(testbed, driver, &mut testbed.nic(1)));
}

/// Posts buffer `slot` in that slot, sends `frame` to it, and returns the write-back.
fn receive_in_slot(driver: &RawIntelDriver, peer: &mut Nic, slot: usize, frame: &[u8]) -> Descriptor {
    driver.post_buffer(slot);
    peer.send_frame(frame).unwrap();
    driver.wait_for_slot(driver.rx, slot)
}

fn insert_vlan_tag(frame: &[u8], tag: u16) -> Vec<u8> {
    [&frame[..12], &[0x81, 0], &tag.to_be_bytes(), &frame[12..]].concat()
}

/// Routes send queue 0 to the self-masking MSI-X vector 0, with `interval_us` between interrupts.
pub(super) fn route_send_interrupt(driver: &RawIntelDriver, interval_us: u32) -> Interrupt {
    let interrupt = driver.bar.device().set_interrupts(InterruptKind::MsiX, 1).unwrap().remove(0);
    for (offsets, value) in [
        ([i82599::GPIE, i82576::GPIE], GPIE_MSIX | GPIE_AUTO_MASK),
        ([i82599::IVAR, i82576::IVAR], IVAR_VALID << 8),
        ([i82599::EITR, i82576::EITR], interval_us << 2),
        ([i82599::EIAC, i82576::EIAC], 1),
        ([i82599::EIAM, i82576::EIAM], 1),
        ([i82599::EIMS, i82576::EIMS], 1),
    ] {
        driver.modify(offsets.map(|offset| (offset, value)), true);
    }
    interrupt
}

#[test]
fn cause_raised_while_masked_fires_after_unmask_and_moderation_interval() {
    with_peer(|testbed, driver, peer| {
        let (interrupt, runtime) = (route_send_interrupt(driver, 500), testbed.runtime());
        let descriptor = driver.stage_frame(0, &make_frame(peer.mac(), driver.read_mac(), 64, 0));
        let has_interrupt_after = |micros| {
            runtime.sleep(Duration::from_micros(micros));
            interrupt.take_pending()
        };
        let unmask = || driver.modify([(i82599::EIMS, 1), (i82576::EIMS, 1)], true);
        driver.post(driver.tx, &[descriptor]);
        assert!(has_interrupt_after(10));
        driver.post(driver.tx, &[descriptor]);
        assert!(!has_interrupt_after(1000));
        unmask();
        assert!(has_interrupt_after(10));
        unmask();
        driver.post(driver.tx, &[descriptor]);
        assert_eq!([400, 200].map(has_interrupt_after), [false, true]);
    });
}

#[test]
fn link_change_raises_intx_until_cause_is_read() {
    with_peer(|testbed, driver, _| {
        let interrupt = driver.bar.device().set_interrupts(InterruptKind::Intx, 1).unwrap().remove(0);
        let (cause, link_bit) = if driver.is_82599 { (i82599::EICR, 1 << 20) } else { (0xc0, 1 << 2) };
        driver.modify([(i82599::EIMS, link_bit), (0xd0, link_bit)], true);
        testbed.inject(0, Fault::LinkDown);
        driver.wait_until("the interrupt", || interrupt.take_pending());
        assert_eq!([(); 2].map(|()| driver.read(cause)), [1 << 31 | link_bit, 0]);
    });
}

#[test]
fn write_back_has_packet_type_published_rss_hash_and_checksum_errors() {
    with_peer(|_, driver, peer| {
        // The key and the first TCP example of Microsoft's RSS specification.
        let key = 0x6d5a56da255b0ec24167253d43a38fb0u128.to_be_bytes();
        driver.bar.write_all(RSSRK, &key).unwrap();
        driver.write(RXCSUM, driver.read(RXCSUM) | RXCSUM_REPORT_HASH);
        driver.modify([i82599::MRQC_RSS, i82576::MRQC_RSS].map(|mode| (MRQC, mode | MRQC_TCP_IPV4)), true);
        let mut frame = make_tcp_frame(driver.read_mac(), 100);
        let status = DONE | rx::END_OF_PACKET | rx::CHECKSUM_CHECKED | rx::IP_CHECKSUM_CHECKED;
        assert_eq!(
            receive_in_slot(driver, peer, 0, &frame),
            Descriptor::new(0x51cc_c178_0000_0111, status, 154)
        );
        let errors = if driver.is_82599 { i82599::RX_ERRORS } else { i82576::RX_ERRORS };
        frame[100] ^= 1;
        assert_eq!(receive_in_slot(driver, peer, 1, &frame).first, status | errors.checksum);
        frame[22] ^= 1;
        assert_eq!(
            receive_in_slot(driver, peer, 2, &frame).first,
            status | errors.checksum | errors.ip_checksum
        );
    });
}

#[test]
fn checksum_status_without_rss_equals_that_with_rss() {
    with_peer(|_, driver, peer| {
        let tcp = make_tcp_frame(driver.read_mac(), 101);
        let mut udp = Vec::new();
        let ip = PacketBuilder::ethernet2([2; 6], driver.read_mac().0).ipv4([10, 0, 0, 1], [10, 0, 0, 2], 9);
        ip.udp(7, 9).write(&mut udp, &[5; 33]).unwrap();
        let mut frames = [tcp.clone(), tcp.clone(), tcp, udp.clone(), udp.clone(), udp];
        frames[1][100] ^= 1;
        frames[2][22] ^= 1;
        frames[4][50] ^= 1;
        frames[5][40..42].fill(0);
        let mut receive_all = |first_slot: usize| -> Vec<_> {
            let write_backs = frames
                .iter()
                .zip(first_slot..)
                .map(|(frame, slot)| receive_in_slot(driver, peer, slot, frame));
            write_backs.map(|write_back| (write_back.address.get() as u16 >> 4, write_back.first)).collect()
        };
        let without_rss = receive_all(0);
        driver.write(RXCSUM, driver.read(RXCSUM) | RXCSUM_REPORT_HASH);
        driver.modify([i82599::MRQC_RSS, i82576::MRQC_RSS].map(|mode| (MRQC, mode | MRQC_IPV4)), true);
        assert_eq!(without_rss, receive_all(frames.len()));
    });
}

#[test]
fn vlan_tags_are_inserted_filtered_and_stripped() {
    with_peer(|testbed, driver, peer| {
        let frame = make_frame(peer.mac(), driver.read_mac(), 64, 0);
        let mut context = make_tcp_context(0);
        context.address += 0x2007 << tx::VLAN_SHIFT;
        driver.post(driver.tx, &[context, toggle_bits(driver.stage_frame(9, &frame), tx::INSERT_VLAN, 0)]);
        assert_eq!(*expect_frame(peer), insert_vlan_tag(&frame, 0x2007));

        driver.modify([(driver.rx.block + QUEUE_CONTROL, 1 << 30), (CTRL, 1 << 30)], true);
        driver.modify([(0x5088, 1 << 30), (i82576::RCTL, 1 << 18)], true);
        driver.modify([(0xa000, 1 << 7), (0x5600, 1 << 7)], true);
        let frame = make_frame(driver.read_mac(), peer.mac(), 64, 1);
        peer.send_frame(&insert_vlan_tag(&frame, 8)).unwrap();
        let write_back = receive_in_slot(driver, peer, 0, &insert_vlan_tag(&frame, 0x2007));
        assert_eq!(write_back, Descriptor::new(0, DONE | rx::END_OF_PACKET | rx::VLAN_PRESENT, 0x2007_0040));
        assert_eq!((driver.read_buffer(0, 64), testbed.total(Counter::VlanFiltered)), (frame, 1));
    });
}

#[test]
fn legacy_descriptors_scatter_frame_and_keep_its_fcs() {
    with_peer(|_, driver, _| {
        driver.modify(
            [(i82599::HLREG0, i82599::HLREG0_STRIP_CRC), (i82576::RCTL, i82576::RCTL_STRIP_CRC)],
            false,
        );
        driver.write(driver.srrctl_offset(), 1);
        (0..2).for_each(|index| driver.post_buffer(index));
        let frame = make_frame(driver.read_mac(), driver.read_mac(), 1500, 0);
        let legacy = toggle_bits(driver.stage_frame(9, &frame), tx::ADVANCED | tx::TYPE_DATA, 0);
        driver.post(driver.tx, &[Descriptor { second: 0.into(), ..legacy }]);
        for (slot, len, status) in [(0, 1024, DONE), (1, 480, DONE | rx::END_OF_PACKET)] {
            let expected = Descriptor::new(driver.buffer_address(slot).0, len, status);
            assert_eq!(driver.wait_for_slot(driver.rx, slot), expected);
        }
        let stored = [driver.read_buffer(0, 1024), driver.read_buffer(1, 480)].concat();
        assert_eq!(stored[..1500], frame);
        // Strict mode accepts a frame without IFCS only if it ends with its correct FCS.
        driver.post(driver.tx, &[toggle_bits(driver.stage_frame(9, &stored), tx::INSERT_FCS, 0)]);
        driver.expect_sent(1);
    });
}

#[test]
fn sctp_context_inserts_crc32c() {
    with_peer(|_, driver, peer| {
        let mut frame = make_frame(peer.mac(), driver.read_mac(), 34 + 32, 0);
        frame[34..].fill(0);
        let context = toggle_bits(make_tcp_context(0), tx::CONTEXT_PROTOCOL_MASK, 0);
        driver
            .post(driver.tx, &[context, toggle_bits(driver.stage_frame(0, &frame), 0, tx::INSERT_CHECKSUM)]);
        // RFC 3720 has this CRC of 32 zeros.
        assert_eq!(expect_frame(peer)[42..46], [0xaa, 0x36, 0x91, 0x8a]);
    });
}

/// The request has the form of Linux's partial GSO, in which the tunnel headers already describe one segment.
#[test]
fn tso_inside_tunnel_updates_outer_ip_and_inner_tcp_headers() {
    // UDP with a VXLAN header, and GRE with all three optional fields.
    let vxlan: [u8; 16] = [0, 7, 0x12, 0xb5, 0, 170, 0, 0, 8, 0, 0, 0, 0, 0, 1, 0];
    let gre: [u8; 16] = [0xb0, 0, 0x65, 0x58, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0];
    for (protocol, tunnel_header) in [(17, vxlan), (47, gre)] {
        with_peer(|_, driver, peer| {
            let inner = make_tcp_frame(peer.mac(), 100);
            let seed = IpHeaders::locate(&inner).unwrap().pseudo_header_sum(&inner, true, 0);
            // The tunnel header is at offset 34, the inner frame at 50, and its TCP header at 84.
            let mut request = [&inner[..34], &tunnel_header[..], &inner[..], &inner[54..]].concat();
            let ip_seed = !Sum::of(&request[34..84]).0;
            request[16..18].fill(0);
            request[23] = protocol;
            request[24..26].copy_from_slice(&ip_seed.to_be_bytes());
            request[100..102].copy_from_slice(&seed.0.to_be_bytes());
            let mut context = make_tcp_context(100);
            context.address += 50;
            let options: u32 = 200 << tx::PAYLOAD_LEN_SHIFT | tx::INSERT_CHECKSUM | tx::INSERT_IP_CHECKSUM;
            let data = toggle_bits(driver.stage_frame(0, &request), tx::SEGMENT, 0);
            driver.post(driver.tx, &[context, Descriptor { second: options.into(), ..data }]);
            for sequence in [1u32, 101] {
                let segment = expect_frame(peer).to_vec();
                assert_eq!(segment[16..18], 190u16.to_be_bytes());
                assert!(Sum::of(&segment[14..34]).is_valid());
                assert_eq!(segment[34..84], request[34..84]);
                assert_eq!(segment[88..92], sequence.to_be_bytes());
                assert_eq!(segment[104..], inner[54..]);
                assert!((Sum::of(&segment[84..]) + seed + Sum(120)).is_valid());
            }
        });
    }
}

#[test]
fn head_write_back_replaces_descriptor_status() {
    with_peer(|_, driver, peer| {
        driver.write(driver.tx.block + 0x3c, driver.buffer_address(1).high());
        driver.write(driver.tx.block + 0x38, driver.buffer_address(1).low() | 1);
        let descriptor = driver.stage_frame(0, &make_frame(peer.mac(), driver.read_mac(), 64, 0));
        driver.post(driver.tx, &[descriptor; 3]);
        assert_eq!(driver.wait_for_slot(driver.tx, 2), descriptor);
        assert_eq!(driver.read_buffer(1, 4), 3u32.to_le_bytes());
    });
}

#[test]
fn counters_count_frames_and_clear_when_read() {
    with_peer(|testbed, driver, peer| {
        receive_in_slot(driver, peer, 0, &make_frame(MacAddr::BROADCAST, peer.mac(), 124, 0));
        peer.send_frame(&make_frame(driver.read_mac(), peer.mac(), 64, 0)).unwrap();
        testbed.expect_total(Counter::NoBuffer, 1);
        driver.post(driver.tx, &[driver.stage_frame(9, &make_frame(peer.mac(), driver.read_mac(), 42, 0))]);
        driver.expect_sent(0);
        let mpc = if driver.is_82599 { i82599::MPC } else { i82576::MPC };
        // MPC, GPRC, BPRC, GORCL, PRC255, GPTC, GOTCL and PTC64.
        let read_counters = || {
            [mpc, 0x4074, 0x4078, 0x4088, 0x4064, 0x4080, 0x4090, 0x40d8].map(|offset| driver.read(offset))
        };
        assert_eq!([read_counters(), read_counters()], [[1, 1, 1, 128, 1, 1, 64, 1], [0; 8]]);
        if driver.is_82599 {
            // CRCERRS, and then QPRC, QBRC and QPTC in the plain pages.
            let read_queue_counters = || [0x4000, 0x1030, 0x1034, 0x6030].map(|offset| driver.read(offset));
            assert_eq!([read_queue_counters(), read_queue_counters()], [[0, 1, 124, 1], [0; 4]]);
        }
    });
}

#[test]
fn queue_restarts_without_reset_and_highest_queue_sends() {
    for (model, last_queue) in [(Model::Ixgbe, 127), (Model::Igb, 15)] {
        Setup::new(2).model(model).on_each_backend(|testbed| {
            let (driver, mut peer) = (RawIntelDriver::start(&testbed.device(0), last_queue), testbed.nic(1));
            for seed in 0..3 {
                let frame = make_frame(peer.mac(), driver.read_mac(), 64, seed);
                driver.post(driver.tx, &[driver.stage_frame(0, &frame)]);
                assert_eq!(*expect_frame(&mut peer), frame);
                driver.expect_sent(0);
                driver.write(driver.tx.block + QUEUE_CONTROL, 0);
                driver.read(STATUS);
                driver.configure_queue(driver.tx, driver.memory.address(), 256);
            }
        });
    }
}

#[test]
fn unmodelled_register_is_stored_and_counted() {
    with_peer(|testbed, driver, _| {
        driver.write(0x1fffc, 7);
        assert_eq!((driver.read(0x1fffc), testbed.total(Counter::UnmodelledAccesses)), (7, 2));
    });
}
