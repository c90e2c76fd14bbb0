//! The stages that transfer frames between the device and its peer, and verify every byte.

use std::time::Duration;
use std::{iter, slice};

use etherparse::PacketBuilder;
use lanai_driver::ethernet::{HEADER_LEN, Header, IpHeaders, MIN_FRAME};
use lanai_driver::{Checksum, Filter, MacAddr, Nic, Packet, Time};
use zerocopy::{FromBytes, IntoBytes};

use super::fixture::Fixture;
use super::result::{StageError, StageResult, ensure};

/// Timeout for the arrival of one frame.
pub(crate) const FRAME_TIMEOUT: Duration = Duration::from_secs(5);
/// Time after which a frame that a later frame has overtaken is considered lost.
const REORDER_TIMEOUT: Duration = Duration::from_secs(1);
/// IEEE 802 local experimental EtherType 1.
const ETHER_TYPE: u16 = 0x88b5;
/// Number of frames in flight. It is below the size of any receive ring, so no frame may be dropped.
const BURST_SIZE: usize = 32;

/// Returns `len` pseudorandom bytes, seeded with `len`.
pub(crate) fn generate_payload(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

pub(crate) fn build_test_frame(destination: MacAddr, source_mac: MacAddr, len: usize) -> Vec<u8> {
    [Header::new(destination, source_mac, ETHER_TYPE).as_bytes(), &generate_payload(len - HEADER_LEN)]
        .concat()
}

/// Returns true if `frame` equals `sent` plus zero padding. A bridge may strip the padding of IP packets.
fn is_copy_of(frame: &[u8], sent: &[u8]) -> bool {
    let is_trimmed = frame.len() == sent.len() && IpHeaders::locate(sent).is_some();
    (frame.len() == sent.len().max(MIN_FRAME) || is_trimmed)
        && frame.strip_prefix(sent).is_some_and(|padding| padding.iter().all(|&byte| byte == 0))
}

/// Receives the next frame with the source address of `sent`, and discards frames from other stations.
fn receive_from_sender(receiver: &mut Nic, sent: &[u8], deadline: Time) -> StageResult<Option<Packet>> {
    let read_source_mac =
        |frame: &[u8]| Header::read_from_prefix(frame).ok().map(|(header, _)| header.source);
    loop {
        let timeout = deadline - receiver.runtime().now();
        match receiver.receive_frame(timeout)? {
            Some(frame) if read_source_mac(&frame) == read_source_mac(sent) => return Ok(Some(frame)),
            _ if timeout.is_zero() => return Ok(None),
            _ => {}
        }
    }
}

/// Receives the next frame from the sender, which must equal `frames[index]`.
///
/// `frames` is in transmission order. The other entries distinguish loss, reordering and duplication from
/// corruption.
pub(super) fn expect_frame(receiver: &mut Nic, frames: &[Vec<u8>], index: usize) -> StageResult<Packet> {
    let (sent, runtime) = (&frames[index], receiver.runtime().clone());
    let loss_message = format!("the frame of {} bytes was lost", sent.len());
    let cause = match receive_from_sender(receiver, sent, runtime.now() + FRAME_TIMEOUT)? {
        None => loss_message,
        Some(frame) if is_copy_of(&frame, sent) => return Ok(frame),
        Some(frame) => match frames.iter().position(|other| is_copy_of(&frame, other)) {
            None => describe_corruption(&frame, sent),
            Some(other) if other < index => {
                format!("the frame of {} bytes was duplicated", frames[other].len())
            }
            Some(other) if arrives_late(receiver, sent)? => {
                format!(
                    "the frame of {} bytes arrived out of order, after the frame of {} bytes",
                    sent.len(),
                    frames[other].len()
                )
            }
            Some(_) => loss_message,
        },
    };
    Err(fail_with_drop_counters(receiver, cause))
}

/// Returns true if `sent`, which a later frame has overtaken, arrives within [`REORDER_TIMEOUT`].
fn arrives_late(receiver: &mut Nic, sent: &[u8]) -> StageResult<bool> {
    let deadline = receiver.runtime().now() + REORDER_TIMEOUT;
    while let Some(frame) = receive_from_sender(receiver, sent, deadline)? {
        if is_copy_of(&frame, sent) || receiver.runtime().now() >= deadline {
            return Ok(is_copy_of(&frame, sent));
        }
    }
    Ok(false)
}

/// Describes the first difference between `frame` and `sent`.
fn describe_corruption(frame: &[u8], sent: &[u8]) -> String {
    let (len, padded) = (sent.len(), sent.iter().chain(iter::repeat(&0)));
    match frame.iter().zip(padded).enumerate().find(|(_, (actual, expected))| actual != expected) {
        Some((offset, (actual, expected))) if frame.len() == len || frame.len() == len.max(MIN_FRAME) => {
            format!("in the frame of {len} bytes, byte {offset} is {actual:#04x}; expected {expected:#04x}")
        }
        _ => format!("received a frame of {} bytes; expected {len} bytes", frame.len()),
    }
}

/// Returns a failure with `cause` and the nonzero drop counters of `receiver`.
fn fail_with_drop_counters(receiver: &mut Nic, cause: String) -> StageError {
    let drops = receiver.stats().map(|stats| stats.drops).unwrap_or_default();
    let nonzero_drops = drops.iter().filter(|(_, count)| **count > 0);
    let drops: Vec<_> = nonzero_drops.map(|(reason, count)| format!("{count} {reason}")).collect();
    let drops = if drops.is_empty() { "no frames".into() } else { drops.join(", ") };
    StageError::Failed(format!("{cause}; {} dropped {drops}", receiver.device().name()))
}

pub(super) fn copy_to_packet(frame: &[u8], sender: &mut Nic) -> StageResult<Packet> {
    let mut packet = sender.alloc(frame.len())?;
    packet.copy_from_slice(frame);
    Ok(packet)
}

pub(crate) fn check_send(fixture: &Fixture) -> StageResult {
    let [mut nic, mut peer] = fixture.open_nic_pair()?;
    transfer_all_lengths(&mut nic, &mut peer)
}

pub(crate) fn check_receive(fixture: &Fixture) -> StageResult {
    let [mut nic, mut peer] = fixture.open_nic_pair()?;
    transfer_all_lengths(&mut peer, &mut nic)
}

fn transfer_all_lengths(sender: &mut Nic, receiver: &mut Nic) -> StageResult {
    let max_len = HEADER_LEN + sender.config().mtu;
    let lengths: Vec<usize> = (HEADER_LEN..=max_len).collect();
    let mut frames = Vec::new();
    for burst in lengths.chunks(BURST_SIZE) {
        // The previous burst is kept, since a duplicate of its frames may still arrive.
        frames.drain(..frames.len().saturating_sub(BURST_SIZE));
        let first = frames.len();
        frames.extend(burst.iter().map(|&len| build_test_frame(receiver.mac(), sender.mac(), len)));
        let packets = frames[first..].iter().map(|frame| copy_to_packet(frame, sender));
        let mut packets = packets.collect::<StageResult<Vec<_>>>()?;
        sender.send_all(&mut packets)?;
        (first..frames.len()).try_for_each(|index| expect_frame(receiver, &frames, index).map(drop))?;
    }
    sender.flush(FRAME_TIMEOUT)?;
    Ok(format!("every length from {HEADER_LEN} to {max_len} bytes arrived intact and in order"))
}

/// Builds TCP and UDP frames over IPv4 and IPv6, between addresses that are reserved for documentation. `etherparse`
/// computes their checksums, independently of the driver.
fn build_ip_frames(destination: MacAddr, source_mac: MacAddr, payload: &[u8]) -> StageResult<Vec<Vec<u8>>> {
    let ipv6_address =
        |last_segment| std::net::Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, last_segment).octets();
    let v4 = || PacketBuilder::ethernet2(source_mac.0, destination.0).ipv4([192, 0, 2, 1], [192, 0, 2, 2], 1);
    let v6 =
        || PacketBuilder::ethernet2(source_mac.0, destination.0).ipv6(ipv6_address(1), ipv6_address(2), 1);
    let mut frames = vec![Vec::new(); 4];
    v4().udp(9, 9).write(&mut frames[0], payload)?;
    v6().udp(9, 9).write(&mut frames[1], payload)?;
    v4().tcp(9, 9, 1, 1024).write(&mut frames[2], payload)?;
    v6().tcp(9, 9, 1, 1024).write(&mut frames[3], payload)?;
    Ok(frames)
}

/// Checks, in both directions, that inserted checksums are correct and that the receiver never misreports a
/// checksum.
pub(crate) fn check_checksums(fixture: &Fixture) -> StageResult {
    let [mut nic, mut peer] = fixture.open_nic_pair()?;
    let capabilities = nic.capabilities()?;
    if !capabilities.tx_checksum && !capabilities.rx_checksum {
        return Err(StageError::Skipped("the device has no checksum offload".into()));
    }
    let (_, inserted_count) = exchange_checksums(&mut nic, &mut peer)?;
    let (verified_count, _) = exchange_checksums(&mut peer, &mut nic)?;
    let inserter = if capabilities.tx_checksum { "the device" } else { "the driver, in software," };
    Ok(format!(
        "{inserter} inserted {inserted_count} correct checksums; the device verified {verified_count}"
    ))
}

/// Returns the number of correct checksums that `receiver` reported as good, and the number sent.
fn exchange_checksums(sender: &mut Nic, receiver: &mut Nic) -> StageResult<(usize, usize)> {
    let (mut verified_count, mut total_count) = (0, 0);
    for len in [1, 2, 63, 256, 499] {
        for mut frame in build_ip_frames(receiver.mac(), sender.mac(), &generate_payload(len))? {
            let transport = IpHeaders::locate(&frame).and_then(|headers| headers.transport);
            let checksum_offset = transport
                .ok_or_else(|| StageError::Failed("a test frame has no checksum".into()))?
                .checksum_offset();
            let mut packet = copy_to_packet(&frame, sender)?;
            packet[checksum_offset..][..2].fill(0);
            packet.offload_checksum()?;
            sender.send_all(&mut vec![packet])?;
            let checksum_status = expect_frame(receiver, slice::from_ref(&frame), 0)?.checksum();
            ensure(checksum_status != Checksum::Bad, || {
                format!("the correct checksum of a {}-byte frame was reported as bad", frame.len())
            })?;
            (verified_count, total_count) =
                (verified_count + usize::from(checksum_status == Checksum::Good), total_count + 1);

            let last = frame.len() - 1;
            frame[last] ^= 1;
            sender.send_frame(&frame)?;
            let checksum_status = expect_frame(receiver, slice::from_ref(&frame), 0)?.checksum();
            ensure(checksum_status != Checksum::Good, || {
                format!("the incorrect checksum of a {}-byte frame was reported as good", frame.len())
            })?;
        }
    }
    Ok((verified_count, total_count))
}

/// Checks that the receive filter accepts broadcasts and exactly the configured multicast groups.
pub(crate) fn check_multicast(fixture: &Fixture) -> StageResult {
    let [mut nic, mut peer] = fixture.open_nic_pair()?;
    if !nic.capabilities()?.multicast_filter {
        return Err(StageError::Skipped("the device has no multicast filter".into()));
    }
    let groups = [MacAddr([3, 0, 0, 0, 0x10, 0x01]), MacAddr([3, 0, 0, 0, 0x20, 0x02])];
    let cases = [
        ("no group", Filter::default(), 0),
        ("one group", Filter { groups: groups[..1].into(), ..Filter::default() }, 1),
        ("all groups", Filter { all_multicast: true, ..Filter::default() }, 2),
        ("promiscuous", Filter { promiscuous: true, ..Filter::default() }, 2),
        ("no group again", Filter::default(), 0),
    ];
    for (case, filter, accepted_count) in cases {
        nic.set_filter(&filter)?;
        // Each frame has a distinct length. The broadcast is sent last, so its arrival shows that missing frames
        // were filtered.
        let destinations = groups.into_iter().chain([MacAddr::BROADCAST]).zip(MIN_FRAME..);
        let mut frames: Vec<_> =
            destinations.map(|(destination, len)| build_test_frame(destination, peer.mac(), len)).collect();
        frames.iter().try_for_each(|frame| peer.send_frame(frame))?;
        frames.drain(accepted_count..groups.len());
        for index in 0..frames.len() {
            if let Err(StageError::Failed(cause)) = expect_frame(&mut nic, &frames, index) {
                return Err(StageError::Failed(format!("with the filter set to {case}, {cause}")));
            }
        }
    }
    Ok("broadcast, one group, all groups and promiscuous mode".into())
}
