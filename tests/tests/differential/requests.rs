//! Random frames, and valid send requests for them with random fragmentation.

use std::ops::Range;

use etherparse::{PacketBuilder, TcpOptionElement};
use fastrand::Rng;
use lanai_protocol::MacAddr;
use lanai_protocol::checksum::Sum;
use lanai_protocol::ethernet::{IpHeaders, MIN_FRAME};
use lanai_protocol::myri10g::{SAFE_SEND_BOUNDARY, SendDescriptor, SendFlags, tso_payload_flags};

use crate::host::{FrameBytes, OWN_MAC};

/// An address outside the emulator.
pub const PEER_MAC: MacAddr = MacAddr([2, 0, 0, 0, 0, 1]);

/// Returns a TCP or UDP frame with `payload_len` random bytes, over IPv4 or IPv6 and with or without a VLAN tag.
fn build_ip_frame(random: &mut Rng, [from, to]: [MacAddr; 2], is_tcp: bool, payload_len: usize) -> Vec<u8> {
    let (link, vlan) = (PacketBuilder::ethernet2(from.0, to.0), 7.try_into().unwrap());
    let [source, destination] = [(); 2].map(|()| random.u32(..).to_be_bytes());
    let ip = match random.u8(..6) {
        0 => link.ipv6([source[0]; 16], [destination[0]; 16], 9),
        1 => link.single_vlan(vlan).ipv6([source[0]; 16], [destination[0]; 16], 9),
        2 => link.single_vlan(vlan).ipv4(source, destination, 9),
        _ => link.ipv4(source, destination, 9),
    };
    let (payload, mut frame) = (lanai_test_support::random_bytes(payload_len, random.u64(..)), Vec::new());
    if is_tcp {
        let mut tcp = ip.tcp(random.u16(..), random.u16(..), random.u32(..), 1000).ack(5);
        if random.bool() {
            tcp = tcp.psh().fin().cwr().options(&[TcpOptionElement::Timestamp(1, 2)]).unwrap();
        }
        tcp.write(&mut frame, &payload).unwrap();
    } else {
        ip.udp(random.u16(..), random.u16(..)).write(&mut frame, &payload).unwrap();
    }
    frame
}

/// Returns a frame of `len` bytes, which is an IP packet in most cases if `len` permits.
pub fn build_frame(random: &mut Rng, [from, to]: [MacAddr; 2], len: usize) -> FrameBytes {
    let (is_tcp, seed) = (random.bool(), random.u64(..));
    let build = |payload_len| build_ip_frame(&mut Rng::with_seed(seed), [from, to], is_tcp, payload_len);
    FrameBytes(match len.checked_sub(build(0).len()).filter(|_| random.u8(..8) != 0) {
        Some(payload_len) => build(payload_len),
        None => lanai_test_support::frames::make_frame(to, from, len, seed),
    })
}

/// A frame and its descriptors. Each descriptor's address is an offset in a page of its own.
#[derive(Debug)]
pub struct SendRequest {
    frame: FrameBytes,
    descriptors: Vec<SendDescriptor>,
}

/// Splits `range` into buffers that fit between two send boundaries. With `alignment` 2, all splits are at even
/// distances from its start.
fn split_randomly(random: &mut Rng, range: Range<usize>, alignment: usize) -> Vec<Range<usize>> {
    let (mut buffers, mut start) = (Vec::new(), range.start);
    while start < range.end {
        let limit = if buffers.len() < 3 { [64, 700, SAFE_SEND_BOUNDARY][random.usize(..3)] } else { 0 };
        let len =
            if limit == 0 { SAFE_SEND_BOUNDARY } else { random.usize(1..=limit).next_multiple_of(alignment) };
        buffers.push(start..range.end.min(start + len));
        start += len;
    }
    buffers
}

fn create_descriptor(random: &mut Rng, buffer: &Range<usize>, flags: SendFlags) -> SendDescriptor {
    SendDescriptor {
        address: (random.usize(..=SAFE_SEND_BOUNDARY - buffer.len()) as u64).into(),
        len: (buffer.len() as u16).into(),
        count: 1,
        flags: flags.bits(),
        ..SendDescriptor::default()
    }
}

impl SendRequest {
    /// Returns a request for frames of at most `max_frame_len` bytes: without an offload, with a checksum, or with TSO.
    pub fn generate(random: &mut Rng, max_frame_len: usize) -> SendRequest {
        if random.u8(..4) == 0 {
            return SendRequest::generate_tso(random, max_frame_len);
        }
        let max_len = [128, 1518, max_frame_len][random.usize(..3)].min(max_frame_len);
        let len = random.usize(MIN_FRAME..=max_len);
        let mut frame = build_frame(random, [OWN_MAC, PEER_MAC], len);
        let transport = IpHeaders::locate(&frame.0).and_then(|ip| ip.transport).filter(|_| random.bool());
        if let Some(header) = transport.filter(|_| random.u8(..8) == 0) {
            // This makes the checksum 0, which has two representations.
            let field = header.checksum_offset()..header.checksum_offset() + 2;
            frame.0[field.clone()].fill(0);
            let sum = Sum::of(&frame.0[header.start..]);
            frame.0[field].copy_from_slice(&(!sum.0).to_be_bytes());
        }
        let mut descriptors = Vec::new();
        for buffer in split_randomly(random, 0..len, 1) {
            let mut flags = SendFlags::PLAIN;
            flags.set(SendFlags::FIRST, buffer.start == 0);
            flags.set(SendFlags::SMALL, len <= SendFlags::MAX_SMALL_LEN);
            flags.set(SendFlags::CHECKSUM, transport.is_some());
            flags.set(SendFlags::ODD, transport.is_some() && buffer.start % 2 == 1);
            descriptors.push(SendDescriptor {
                field_or_mss: transport.map_or(0, |header| header.checksum_offset() as u16).into(),
                checksum_start: transport.map_or(0, |header| header.start.saturating_sub(buffer.start) as u8),
                ..create_descriptor(random, &buffer, flags)
            });
        }
        descriptors[0].count = descriptors.len() as u8;
        SendRequest { frame, descriptors }
    }

    fn generate_tso(random: &mut Rng, max_frame_len: usize) -> SendRequest {
        let payload_len = random.usize(1..30_000) >> random.u32(..3) | 1 << random.u32(..2);
        let mut frame = build_ip_frame(random, [OWN_MAC, PEER_MAC], true, payload_len);
        let ip = IpHeaders::locate(&frame).unwrap();
        let tcp = ip.transport.unwrap();
        let (payload, mss) =
            (tcp.payload_offset..frame.len(), random.usize(500..=max_frame_len - tcp.payload_offset));
        let seed = ip.pseudo_header_sum(&frame, true, frame.len() - tcp.start);
        frame[tcp.checksum_offset()..][..2].copy_from_slice(&seed.0.to_be_bytes());

        let (header_buffers, payload_buffers) =
            (split_randomly(random, 0..payload.start, 2), split_randomly(random, payload.clone(), 1));
        let mut descriptors = Vec::new();
        for buffer in header_buffers.iter().chain(&payload_buffers) {
            let (mut flags, mut count) = (SendFlags::SMALL, 1);
            if buffer.start == 0 {
                (flags, count) = (flags | SendFlags::FIRST, header_buffers.len());
            } else if buffer.start >= payload.start {
                let segment;
                (flags, segment) = tso_payload_flags(&payload, buffer, mss as u16);
                flags.set(SendFlags::SMALL, mss <= SendFlags::MAX_SMALL_LEN);
                if let Some(segment) = segment {
                    let overlaps =
                        |other: &&Range<usize>| other.start < segment.end && segment.start < other.end;
                    count = payload_buffers.iter().filter(overlaps).count();
                }
            }
            let start =
                if ip.is_v6 { payload.start - tcp.start } else { tcp.start.saturating_sub(buffer.start) };
            descriptors.push(SendDescriptor {
                field_or_mss: (mss as u16).into(),
                count: count as u8,
                checksum_start: start as u8,
                ..create_descriptor(random, buffer, flags)
            });
        }
        SendRequest { frame: FrameBytes(frame), descriptors }
    }

    /// Returns each descriptor with the content of its buffer.
    pub fn list_buffers(&self) -> impl Iterator<Item = (SendDescriptor, &[u8])> {
        let mut remaining = &self.frame.0[..];
        self.descriptors.iter().map(move |descriptor| {
            (*descriptor, remaining.split_off(..usize::from(descriptor.len.get())).unwrap())
        })
    }
}
