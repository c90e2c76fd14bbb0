//! TCP and UDP segmentation offload: splits a payload into segments, and updates the headers of each.

use lanai_protocol::checksum::Sum;
use lanai_protocol::ethernet::{IpHeaders, TransportHeader};

use super::offload::{HeaderOffsets, OffloadError, Segmentation, insert_ipv4_checksum, write_field};

const FIN_AND_PSH: u8 = 0x09;
const CWR: u8 = 0x80;

fn read_field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[offset + index])
}

/// Builds each segment of `frame` in `segment`, and calls `send` with it.
pub(super) fn for_each_segment(
    frame: &[u8],
    Segmentation { is_tcp, mss, header_len, max_frame_len }: Segmentation,
    offsets: Option<HeaderOffsets>,
    repeats_cwr: bool,
    segment: &mut Vec<u8>,
    mut send: impl FnMut(&mut Vec<u8>),
) -> Result<(), OffloadError> {
    let error = OffloadError::InvalidHeaders { protocol: if is_tcp { "TCP" } else { "UDP" } };
    let parsed = IpHeaders::locate(frame);
    let offsets = offsets.filter(|offsets| offsets.overrides(parsed.as_ref()));
    let ip = offsets.map_or(parsed, |offsets| offsets.locate_headers(frame, is_tcp)).ok_or(error)?;
    let transport = ip.transport.filter(|transport| transport.is_tcp == is_tcp).ok_or(error)?;
    let (headers, payload) = frame.split_at(transport.payload_offset);
    if let Some(stated) = header_len.filter(|len| *len != headers.len()) {
        return Err(OffloadError::WrongHeaderLen { stated, actual: headers.len() });
    }
    if mss == 0 || headers.len() + mss.min(payload.len()) > max_frame_len {
        return Err(OffloadError::InvalidMss { mss, max_frame_len });
    }
    let seed = match offsets {
        Some(_) => Sum::of(&headers[transport.checksum_offset()..][..2]),
        None => ip.pseudo_header_sum(frame, is_tcp, 0),
    };
    // A request without payload is one segment.
    for (index, start) in (0..payload.len().max(1)).step_by(mss).enumerate() {
        let end = payload.len().min(start.saturating_add(mss));
        segment.clear();
        segment.extend_from_slice(headers);
        segment.extend_from_slice(&payload[start..end]);
        update_ip_header(segment, &ip, index)?;
        if is_tcp && index > 0 && !repeats_cwr {
            segment[transport.start + 13] &= !CWR;
        }
        update_transport_header(segment, seed, transport, start, end == payload.len());
        send(segment);
    }
    Ok(())
}

fn update_ip_header(frame: &mut [u8], ip: &IpHeaders, index: usize) -> Result<(), OffloadError> {
    let packet = &mut frame[ip.start..];
    let len = packet.len();
    if ip.is_v6 {
        write_field(packet, 4, &((len - 40) as u16).to_be_bytes());
        return Ok(());
    }
    let id = u16::from_be_bytes(read_field(packet, 4)).wrapping_add(index as u16);
    write_field(packet, 2, &(len as u16).to_be_bytes());
    write_field(packet, 4, &id.to_be_bytes());
    insert_ipv4_checksum(frame, ip.start)
}

/// `seed` is the sum of the pseudo-header without the length.
fn update_transport_header(
    frame: &mut [u8],
    seed: Sum,
    transport: TransportHeader,
    payload_offset: usize,
    is_last: bool,
) {
    let len = frame.len() - transport.start;
    let pseudo_header_sum = seed + Sum::of(&(len as u32).to_be_bytes());
    write_field(frame, transport.checksum_offset(), &[0, 0]);
    let segment = &mut frame[transport.start..];
    let checksum = if transport.is_tcp {
        let sequence = u32::from_be_bytes(read_field(segment, 4)).wrapping_add(payload_offset as u32);
        write_field(segment, 4, &sequence.to_be_bytes());
        if !is_last {
            segment[13] &= !FIN_AND_PSH;
        }
        !(Sum::of(segment) + pseudo_header_sum).0
    } else {
        write_field(segment, 4, &(len as u16).to_be_bytes());
        (Sum::of(segment) + pseudo_header_sum).to_checksum_field()
    };
    write_field(frame, transport.checksum_offset(), &checksum.to_be_bytes());
}
