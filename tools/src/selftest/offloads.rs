//! The stages for TCP segmentation and for several queues.

use etherparse::{PacketBuilder, PacketBuilderStep, TcpHeader};
use lanai_driver::ethernet::IpHeaders;
use lanai_driver::{Config, Error, MacAddr, Nic, Packet, RSS_KEY};

use super::fixture::{Fixture, wait_for_link};
use super::frames::{FRAME_TIMEOUT, copy_to_packet, expect_frame, generate_payload};
use super::result::{StageError, StageResult, ensure};

/// The Ethernet and IP headers of a TCP flow, between addresses that are reserved for documentation.
#[derive(Clone, Copy)]
struct Flow {
    source_mac: MacAddr,
    destination: MacAddr,
    is_v6: bool,
    source_port: u16,
}

impl Flow {
    fn build_headers(self, sequence: usize) -> PacketBuilderStep<TcpHeader> {
        let ipv6_address = |host| std::net::Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host).octets();
        let ethernet = PacketBuilder::ethernet2(self.source_mac.0, self.destination.0);
        let ip = match self.is_v6 {
            true => ethernet.ipv6(ipv6_address(1), ipv6_address(2), 1),
            false => ethernet.ipv4([192, 0, 2, 1], [192, 0, 2, 2], 1),
        };
        ip.tcp(self.source_port, 9, sequence as u32, 1024).ack(1)
    }

    fn build_frame(self, sequence: usize, payload: &[u8]) -> StageResult<Vec<u8>> {
        let mut frame = Vec::new();
        self.build_headers(sequence).write(&mut frame, payload)?;
        Ok(frame)
    }
}

/// Opens the peer, and the device with `config` and `queue_count` queues. Skips the stage if the device cannot do that.
fn open_queues_and_peer(
    fixture: &Fixture,
    config: &Config,
    queue_count: usize,
) -> StageResult<(Vec<Nic>, Nic)> {
    let mut peer = Nic::open(fixture.peer()?.clone(), &fixture.config)?;
    // With more buffers, the test would exceed Linux's default memlock limit.
    let config = Config { receive_buffers: 64, spare_buffers: 64, ..config.clone() };
    let mut queues = match Nic::open_queues(fixture.device.clone(), &config, queue_count) {
        Err(error @ Error::Unsupported(_)) => return Err(StageError::Skipped(error.to_string())),
        result => result?,
    };
    wait_for_link(&mut queues[0])?;
    wait_for_link(&mut peer)?;
    Ok((queues, peer))
}

/// Checks that the device splits TCP packets into exactly the segments that `etherparse` builds.
pub(crate) fn check_segmentation(fixture: &Fixture) -> StageResult {
    const SEGMENT_COUNTS: [usize; 3] = [1, 3, 40];
    const MAX_HEADER_LEN: usize = 60;
    let config = Config { segmentation: true, ..fixture.config.clone() };
    let (mut queues, mut peer) = open_queues_and_peer(fixture, &config, 1)?;
    let (nic, mss) = (&mut queues[0], config.mtu.min(1500) - MAX_HEADER_LEN);
    for (is_v6, segment_count) in
        [false, true].into_iter().flat_map(|is_v6| SEGMENT_COUNTS.map(|count| (is_v6, count)))
    {
        let flow = Flow { source_mac: nic.mac(), destination: peer.mac(), is_v6, source_port: 9 };
        let payload = generate_payload(segment_count * mss - 1);
        let mut packet = copy_to_packet(&flow.build_frame(0, &payload)?, nic)?;
        packet.offload_segmentation(mss as u16)?;
        nic.send_all(&mut vec![packet])?;
        for (index, chunk) in payload.chunks(mss).enumerate() {
            let mut segment = flow.build_frame(index * mss, chunk)?;
            if !is_v6 {
                set_ipv4_identification(&mut segment, index as u16)?;
            }
            expect_frame(&mut peer, &[segment], 0)?;
        }
    }
    Ok(format!("packets of up to {} segments of {mss} bytes, over IPv4 and IPv6", SEGMENT_COUNTS[2]))
}

fn set_ipv4_identification(frame: &mut [u8], identification: u16) -> StageResult<()> {
    let mut bytes = &mut frame[lanai_driver::ethernet::HEADER_LEN..];
    let (mut header, _) = etherparse::Ipv4Header::from_slice(bytes).map_err(std::io::Error::other)?;
    header.identification = identification;
    Ok(header.write(&mut bytes)?)
}

/// Checks that two queues both receive flows and send, that a flow stays on one queue, and that any reported hash is
/// correct.
pub(crate) fn check_queues(fixture: &Fixture) -> StageResult {
    const FLOW_COUNT: u16 = 32;
    let (mut queues, mut peer) = open_queues_and_peer(fixture, &fixture.config, 2)?;
    let (mut flow_counts, mut hash_count) = ([0; 2], 0);
    for source_port in 1024..1024 + FLOW_COUNT {
        let flow = Flow {
            source_mac: peer.mac(),
            destination: queues[0].mac(),
            is_v6: source_port % 4 < 2,
            source_port,
        };
        let frame = flow.build_frame(0, &generate_payload(10))?;
        let (index, packet) = transfer_to_any_queue(&mut peer, &mut queues, &frame)?;
        let (second_index, _) = transfer_to_any_queue(&mut peer, &mut queues, &frame)?;
        ensure(index == second_index, || format!("the flow from port {source_port} arrived on two queues"))?;
        flow_counts[index] += 1;
        if let Some((actual, expected)) = packet.rss_hash().zip(compute_rss_hash(&frame)) {
            ensure(actual == expected, || {
                format!(
                    "the RSS hash of the flow from port {source_port} is {actual:#010x}; expected {expected:#010x}"
                )
            })?;
            hash_count += 1;
        }
        let reply = Flow { source_mac: flow.destination, destination: flow.source_mac, ..flow }
            .build_frame(0, &[0; 10])?;
        queues[index].send_frame(&reply)?;
        expect_frame(&mut peer, &[reply], 0)?;
    }
    ensure(!flow_counts.contains(&0), || format!("all {FLOW_COUNT} flows arrived on one queue"))?;
    Ok(format!(
        "{} and {} flows on two queues, {hash_count} with a correct hash",
        flow_counts[0], flow_counts[1]
    ))
}

/// Sends `frame`, and returns the index of the queue on which it arrives, and the packet.
fn transfer_to_any_queue(sender: &mut Nic, queues: &mut [Nic], frame: &[u8]) -> StageResult<(usize, Packet)> {
    sender.send_frame(frame)?;
    Ok(sender.runtime().poll_for("a frame on any queue", FRAME_TIMEOUT, || {
        for (index, queue) in queues.iter_mut().enumerate() {
            let mut packets = Vec::new();
            queue.receive(&mut packets, 32)?;
            if let Some(packet) = packets.into_iter().find(|packet| **packet == *frame) {
                return Ok(Some((index, packet)));
            }
        }
        Ok(None)
    })?)
}

/// Returns the Toeplitz hash of the addresses and ports in `frame`.
fn compute_rss_hash(frame: &[u8]) -> Option<u32> {
    let headers = IpHeaders::locate(frame)?;
    let input = frame[headers.addresses].iter().chain(&frame[headers.transport?.start..][..4]);
    let mut hash = 0;
    for (byte, key) in input.zip(RSS_KEY.windows(5)) {
        let key = key.iter().fold(0, |bits, byte| bits << 8 | u64::from(*byte));
        hash = (0..8)
            .filter(|bit| byte & 0x80 >> bit != 0)
            .fold(hash, |hash, bit| hash ^ (key >> (8 - bit)) as u32);
    }
    Some(hash)
}
