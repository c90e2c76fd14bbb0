//! Fuzzes received Ethernet frames through the filter, RSS and checksum verification, and forwards each frame with a
//! transmit offload.

use std::time::Duration;

use etherparse::PacketBuilder;
use lanai_driver::ethernet::{IpHeaders, MIN_FRAME};
use lanai_driver::{Checksum, Config, Filter, MacAddr, Nic, Packet};
use lanai_firmware::cluster::Cluster;
use lanai_firmware::{Frame, Simulation};
use lanai_protocol::checksum::Sum;

use super::input::Input;
use crate::random_bytes;

const RECEIVE_TIMEOUT: Duration = Duration::from_micros(300);

/// Returns a configuration with few buffers, so that a NIC opens quickly.
pub(super) fn small_nic_config() -> Config {
    Config { receive_buffers: 64, spare_buffers: 64, firmware_folder: None, ..Config::default() }
}

/// Builds a TCP or UDP frame with valid checksums, which `input` may then mutate.
pub(super) fn make_ip_frame(input: &mut Input, to: MacAddr, max_payload_len: usize) -> Vec<u8> {
    let (link, vlan) = (PacketBuilder::ethernet2([2; 6], to.0), 5.try_into().unwrap());
    let ip = match input.next_below(4) {
        0 => link.ipv4([10, 0, 0, 1], [10, 0, 0, 2], 9),
        1 => link.ipv6([1; 16], [2; 16], 9),
        2 => link.single_vlan(vlan).ipv4([10, 0, 0, 1], [10, 0, 0, 2], 9),
        _ => link.double_vlan(vlan, vlan).ipv6([1; 16], [2; 16], 9),
    };
    let (port, payload, mut frame) =
        (input.next_byte().into(), random_bytes(input.next_len(max_payload_len), 0), Vec::new());
    match input.next_bool() {
        false => ip.tcp(port, 80, u32::MAX - 99, 512).psh().write(&mut frame, &payload).unwrap(),
        true => ip.udp(port, 53).write(&mut frame, &payload).unwrap(),
    }
    frame.resize(frame.len().max(MIN_FRAME), 0);
    input.maybe_mutate_message(frame)
}

pub(super) fn inject_frame(simulation: &Simulation, mut frame: Vec<u8>) {
    Frame::new(&mut frame[..]).into_iter().for_each(|frame| {
        simulation.with_firmware(|firmware| firmware.receive_from_uplink(simulation.runtime().now(), frame))
    });
}

/// Verifies the transport checksum in software, independently of the sum that the NIC reports to the driver.
fn is_checksum_valid(frame: &[u8]) -> bool {
    let ip = IpHeaders::locate(frame).unwrap();
    let transport = ip.transport.unwrap();
    let bytes = &frame[transport.start..transport.end];
    (Sum::of(bytes) + ip.pseudo_header_sum(frame, transport.is_tcp, bytes.len())).is_valid()
}

fn transport_payload(frame: &[u8]) -> Option<&[u8]> {
    IpHeaders::locate(frame)?.transport.map(|transport| &frame[transport.payload_offset..transport.end])
}

pub(super) fn run(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    let simulation = Simulation::new(&Cluster { strict: true, ..Cluster::new(2) }).unwrap();
    let (mtu, extension) = (input.choose(&[1500, 9000]), input.next_bool());
    let config = Config { mtu, extension, segmentation: true, ..small_nic_config() };
    let mut queues = Nic::open_queues(simulation.device(0).unwrap(), &config, input.choose(&[1, 2])).unwrap();
    let mut next_hop = Nic::open(simulation.device(1).unwrap(), &config).unwrap();
    queues[0].set_filter(&Filter { promiscuous: true, ..Filter::default() }).unwrap();
    while !input.is_empty() {
        let to = queues[0].mac();
        let mut frame =
            if input.next_byte() < 224 { make_ip_frame(input, to, 9400) } else { input.next_bytes(256) };
        frame.iter_mut().zip(to.0).for_each(|(byte, address)| *byte = address);
        inject_frame(&simulation, frame.clone());
        let arrived: Vec<Packet> =
            queues.iter_mut().filter_map(|queue| queue.receive_frame(RECEIVE_TIMEOUT).unwrap()).collect();
        assert_eq!(arrived.len(), usize::from((MIN_FRAME..=config.max_frame_len()).contains(&frame.len())));
        let Some(packet) = arrived.first() else { continue };
        assert_eq!(**packet, frame);
        if packet.checksum() != Checksum::Unknown {
            assert_eq!(packet.checksum() == Checksum::Good, is_checksum_valid(&frame));
        }
        frame[..6].copy_from_slice(&next_hop.mac().0);
        forward_with_offload(input, &frame, &mut queues[0], &mut next_hop);
    }
    assert_eq!(simulation.status().violations, []);
}

/// Sends `frame` with an offload. If the driver accepts it, the entire payload must arrive with valid checksums.
fn forward_with_offload(input: &mut Input, frame: &[u8], sender: &mut Nic, to: &mut Nic) {
    let mut packet = sender.alloc(frame.len()).unwrap();
    packet.copy_from_slice(frame);
    let offloaded = match input.next_bool() {
        true => packet.offload_segmentation((frame.len() / 32 + input.next_len(1400)) as u16),
        false => packet.offload_checksum(),
    };
    if offloaded.is_err() || sender.send_all(&mut vec![packet]).is_err() {
        return;
    }
    let mut reassembled = Vec::new();
    while let Some(segment) = to.receive_frame(RECEIVE_TIMEOUT).unwrap() {
        assert_eq!(segment.checksum(), Checksum::Good, "{segment:?} of {frame:02x?}");
        reassembled.extend(transport_payload(&segment).unwrap());
    }
    assert_eq!(Some(&reassembled[..]), transport_payload(frame));
}
