//! Compares the toolkit with packets built by the `etherparse` crate.

use etherparse::{IpHeaders, Ipv4Header, PacketBuilder, VlanId};
use lanai_hal::Span;
use lanai_protocol::MacAddr;
use lanai_protocol::checksum::Sum;

use super::segmentation::for_each_segment;
use super::*;
use crate::frame::Frame;
use crate::stats::Counter;

/// Builds a frame that is IPv6, tagged, TCP and with IPv4 options if bit 0, 1, 2 and 3 of `kind` is set.
fn build_frame(kind: u8, id: u16, payload: &[u8]) -> Vec<u8> {
    let mut v4 = Ipv4Header { identification: id, source: [10, 0, 0, 1], ..Default::default() };
    if kind & 8 != 0 {
        v4.options = [1; 4].into();
    }
    let (v4, vlan) = (IpHeaders::Ipv4(v4, Default::default()), VlanId::try_new(7).unwrap());
    let ethernet = PacketBuilder::ethernet2([2; 6], [4; 6]);
    let ip = match kind & 3 {
        0 => ethernet.ip(v4),
        1 => ethernet.ipv6([1; 16], [2; 16], 9),
        2 => ethernet.single_vlan(vlan).ip(v4),
        _ => ethernet.single_vlan(vlan).ipv6([1; 16], [2; 16], 9),
    };
    let mut frame = Vec::new();
    match kind & 4 {
        0 => ip.udp(1, 2).write(&mut frame, payload).unwrap(),
        _ => ip.tcp(1, 2, 3, 4).write(&mut frame, payload).unwrap(),
    }
    frame
}

/// Returns the results of the IPv4 and the transport checksum.
fn verify_checksums(bytes: &mut [u8]) -> Option<[Option<bool>; 2]> {
    let (sum, mut buffer) = (Sum::of(&bytes[14..]), HeaderBuffer::default());
    let frame = Frame::new(bytes)?;
    let headers = Headers::parse(&frame, &mut buffer)?;
    Some([headers.verify_ipv4_checksum(), headers.verify_transport_checksum(&frame, sum)])
}

#[test]
fn checksums_are_verified_for_every_encapsulation_despite_padding() {
    for (kind, len) in (0..16).flat_map(|kind| [1, 2, 17, 1401].map(|len| (kind, len))) {
        let (mut bytes, ipv4_result) = (build_frame(kind, 0, &vec![5; len]), (kind & 1 == 0).then_some(true));
        let end = bytes.len();
        bytes.extend([0xa5; 19]);
        assert_eq!(verify_checksums(&mut bytes), Some([ipv4_result, Some(true)]), "kind {kind}, {len} bytes");
        assert_eq!(verify_checksums(&mut bytes[..end - 1]).unwrap()[1], None, "kind {kind}, {len} bytes");
        bytes[end - 1] ^= 1;
        assert_eq!(
            verify_checksums(&mut bytes),
            Some([ipv4_result, Some(false)]),
            "kind {kind}, {len} bytes"
        );
    }
}

#[test]
fn mutated_frames_are_parsed_and_segmented_without_panic() {
    let (mut random, mut toeplitz, mut parsed_count) = (fastrand::Rng::with_seed(1), Toeplitz::default(), 0);
    toeplitz.set_key(&[0x6d; 40]);
    for _ in 0..20_000 {
        let mut bytes = build_frame(random.u8(..16), 0, &[0; 300][..random.usize(..300)]);
        (0..3).for_each(|_| bytes[random.usize(12..42)] = random.u8(..));
        bytes.truncate(random.usize(14..500));
        parsed_count += usize::from(verify_checksums(&mut bytes).is_some());
        let request = Segmentation { is_tcp: random.bool(), mss: 100, header_len: None, max_frame_len: 200 };
        let offsets = random.bool().then(|| HeaderOffsets { ip: 14, transport: random.usize(..100) });
        _ = for_each_segment(&bytes, request, offsets, false, &mut Vec::new(), |segment| {
            assert!(segment.len() <= 200)
        });
        let mut buffer = HeaderBuffer::default();
        if let Some(headers) = Headers::parse(&Frame::new(&mut bytes[..]).unwrap(), &mut buffer) {
            assert!(toeplitz.hash(&headers, HashTypes::all()).is_some());
        }
    }
    assert!(parsed_count > 5000, "{parsed_count}");
}

#[test]
fn udp_segments_equal_separate_datagrams_even_when_ip_length_is_zero() {
    let payload = Vec::from_iter(0..250);
    for (kind, len_offset) in [(0, 16), (1, 18)] {
        let (mut frame, mut segments) = (build_frame(kind, 5, &payload), Vec::new());
        frame[len_offset..][..2].fill(0);
        let request = Segmentation { is_tcp: false, mss: 100, header_len: None, max_frame_len: 1514 };
        for_each_segment(&frame, request, None, false, &mut Vec::new(), |segment| {
            segments.push(segment.clone())
        })
        .unwrap();
        let expected = payload.chunks(100).zip(5..).map(|(chunk, id)| build_frame(kind, id, chunk));
        assert_eq!(segments, Vec::from_iter(expected));
    }
}

#[test]
fn stripped_frame_equals_untagged_frame() {
    let mut tagged = build_frame(2, 0, &[5; 30]);
    let frame = Frame::new(Span::from(&mut tagged[..])).unwrap();
    assert_eq!((frame.vlan_tag(), frame.without_vlan_tag().vlan_tag()), (Some(7), None));
    assert_eq!(frame.without_vlan_tag().to_vec(), build_frame(0, 0, &[5; 30]));
}

#[test]
fn filter_splits_burst_by_vlan_length_and_multicast_hash() {
    let (mut vlans, mut table) = (BitTable::EMPTY, BitTable::EMPTY);
    vlans.set(7, true);
    table.set(0x123, true);
    let filter = ReceiveFilter {
        max_frame_len: 100,
        allows_extra_tag: true,
        unicast: vec![MacAddr([4; 6])],
        multicast_hash: Some(MulticastHash { shift: 4, table }),
        vlans: Some(vlans),
        ..ReceiveFilter::default()
    };
    let build = |kind, len: usize, offset: usize, bytes: &[u8]| {
        let mut frame = build_frame(kind, 0, &[0; 100]);
        frame[offset..][..bytes.len()].copy_from_slice(bytes);
        frame[..len].to_vec()
    };
    let mut cases = [
        (build(2, 100, 14, &[0xe0, 7]), None),
        (build(2, 100, 14, &[0, 8]), Some(Counter::VlanFiltered)),
        (build(2, 104, 0, &[]), None),
        (build(0, 101, 0, &[]), Some(Counter::TooLong)),
        (build(0, 59, 0, &[]), Some(Counter::Runt)),
        (build(0, 60, 0, &[6]), Some(Counter::UnicastFiltered)),
        (build(0, 60, 0, &[1, 0, 0, 0, 0x3f, 0x12]), None),
        (build(0, 60, 0, &[0xff; 6]), Some(Counter::MulticastFiltered)),
    ];
    let expected = cases.each_ref().map(|(_, reason)| *reason);
    let frames = cases.each_mut().map(|(bytes, _)| Frame::new(&mut bytes[..]).unwrap());
    for count in [2, frames.len()] {
        let (mut reasons, mut stored_count) = (Vec::new(), 0);
        filter.split_accepted(
            &frames[..count],
            |reason| reasons.push(reason),
            |run| stored_count += run.len(),
        );
        assert_eq!(reasons, Vec::from_iter(expected[..count].iter().copied().flatten()));
        assert_eq!(stored_count + reasons.len(), count);
    }
}
