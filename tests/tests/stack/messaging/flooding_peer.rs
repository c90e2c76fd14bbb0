//! Backpressure on a peer that sends many requests and does not acknowledge the responses.

use lanai_driver::seam::Span;
use lanai_protocol::MacAddr;
use lanai_transport::cm::{CmMessage, CmMessageKind};
use lanai_transport::record::ControlRecord;
use lanai_transport::{Endpoint, Flags, Header, MemoryKey, Opcode, OperationHeader, Packet, Payload};
use lanai_userlib::{Descriptor, MemoryAttributes, Queue};
use zerocopy::{FromZeros, IntoBytes};

use super::*;

const REQUEST_COUNT: u32 = 20_000;
const BURST_LEN: u32 = 16;

/// A peer that implements one transport flow by sending raw frames.
struct FloodingPeer {
    nic: Nic,
    server_mac: MacAddr,
    /// Sequence number of the server's next response. `None` before the first response.
    expected_sequence: Option<u32>,
    response_count: u32,
}

impl FloodingPeer {
    fn send_packet(&mut self, header: Header, bytes: &[u8]) {
        let header = Header { payload_len: (bytes.len() as u32).into(), ..header };
        let packet = Packet::<Span> {
            source_mac: self.nic.mac(),
            destination_mac: self.server_mac,
            header,
            payload: Payload::Bytes(bytes),
        };
        let mut frame = self.nic.alloc(packet.frame_len()).unwrap();
        packet.emit(&mut frame);
        self.nic.send_all(&mut vec![frame]).unwrap();
    }

    fn receive_headers(&mut self, delay: Duration) -> Vec<Header> {
        self.nic.runtime().sleep(delay);
        let mut frames = Vec::new();
        while self.nic.receive(&mut frames, 32).unwrap() != 0 {}
        frames.iter().filter_map(|frame| Some(Packet::<Span>::parse(frame).ok()?.header)).collect()
    }

    fn send_requests(&mut self, request: Header, bytes: &[u8]) {
        let (flags, sequence_len) =
            ((Flags::FIRST | Flags::LAST | Flags::OPENING).bits(), bytes.len() as u32 + 1);
        for number in 0..REQUEST_COUNT {
            self.send_packet(
                Header {
                    flags,
                    sequence_len: sequence_len.into(),
                    sequence: (number * sequence_len).into(),
                    ..request
                },
                bytes,
            );
            if number % BURST_LEN == 0 {
                self.receive_headers(Duration::from_micros(60));
            }
        }
    }

    /// Acknowledges responses until none has arrived for 1,000 polls, and returns their number.
    fn count_responses(&mut self) -> u32 {
        let mut idle_poll_count = 0;
        while idle_poll_count < 1000 {
            let frames = self.receive_headers(Duration::from_micros(500));
            idle_poll_count = if frames.is_empty() { idle_poll_count + 1 } else { 0 };
            for header in frames.into_iter().filter(|header| header.opcode != Opcode::Ack as u8) {
                let expected = self.expected_sequence.get_or_insert(header.session.get() as u32);
                let is_next = header.sequence.get() == *expected;
                if is_next && header.opcode != Opcode::Probe as u8 {
                    *expected = expected.wrapping_add(header.sequence_len.get());
                    self.response_count += 1;
                }
                let (flags, sequence) = (if is_next { 0 } else { Flags::GAP.bits() }, (*expected).into());
                self.send_packet(Header { opcode: Opcode::Ack as u8, flags, sequence, ..header }, &[]);
            }
        }
        self.response_count
    }
}

#[test]
fn queued_responses_to_one_peer_are_bounded() {
    let request = CmMessage { kind: CmMessageKind::Request as u8, ..CmMessage::new_zeroed() };
    for (opcode, target, bytes) in [
        (Opcode::Read, Endpoint::port(1), &[][..]),
        (Opcode::PortControl, Endpoint::port(1), &[0; size_of::<ControlRecord>()]),
        (Opcode::Datagram, Endpoint::MANAGER, request.as_bytes()),
    ] {
        let simulation = Simulation::new(&Cluster::new(2)).unwrap();
        let server = open_adapter(&simulation, 0, Transport::Offload);
        let (_port, region) =
            (server.port(1).unwrap(), server.register(vec![0; 8], MemoryAttributes::SHARED).unwrap());
        let nic = Nic::open(simulation.device(1).unwrap(), &Config::default()).unwrap();
        let mut flooding_peer =
            FloodingPeer { nic, server_mac: server.mac(), expected_sequence: None, response_count: 0 };
        let read = OperationHeader::read(MemoryKey(region.handle().0), 0, 8, MemoryKey(1));
        let header = Header {
            opcode: opcode as u8,
            target: target.0.into(),
            ..Header::default().with_operation(read)
        };
        flooding_peer.send_requests(header, bytes);
        let (accepted_count, response_count) =
            (server.query_counters().unwrap().received, flooding_peer.count_responses());
        assert!(
            (1000..REQUEST_COUNT / 2).contains(&response_count),
            "{response_count} responses to {opcode:?}"
        );
        // The server may omit a connection rejection. Every other request that it accepts must get a response.
        assert!(
            opcode == Opcode::Datagram || accepted_count == u64::from(response_count),
            "{accepted_count} requests accepted, but {response_count} responses sent"
        );
    }
}

#[test]
fn rdma_reads_complete_after_responder_applies_backpressure() {
    run_offloaded(|local, remote| {
        let (vi, _peer) =
            connect_vis(&local, &remote, ViAttributes { depth: 1 << 14, ..ViAttributes::default() });
        let region = remote.register(random_bytes(4000, 1), MemoryAttributes::SHARED).unwrap();
        for _ in 0..8000 {
            vi.post_send(Descriptor::read(local.buffer(4000).unwrap(), region.remote())).unwrap();
        }
        let bytes = random_bytes(4000, 1);
        for _ in 0..8000 {
            assert!(*vi.wait(Queue::Send, TIMEOUT).unwrap().into_buffer().unwrap() == bytes);
        }
        assert!(remote.query_counters().unwrap().deferred > 0);
    });
}
