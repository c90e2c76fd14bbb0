//! Two engines, a mock library for each, and a link between them that injects faults.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use lanai_protocol::{BusAddr, MacAddr, Time};

use crate::ring::{self, Consumer, Producer};
use crate::test_memory::{TestSlice, allocate_memory, read_bytes};
use crate::{
    AccessFlags, Cause, CoalesceKey, Endpoint, Engine, EngineConfig, Entry, Event, FlowId, Opcode, Packet,
    Payload, ProtectionTag, Service, work,
};

pub(super) const PORT: Endpoint = Endpoint::port(1);
pub(super) const FLOW: FlowId = FlowId(0);
pub(super) const TAG: ProtectionTag = ProtectionTag(0);
/// Offset of each node's data buffers, which follow its rings.
pub(super) const DATA_OFFSET: usize = ring::SHARED_BYTES;
pub(super) const DATA_ADDRESS: BusAddr = BusAddr(DATA_OFFSET as u64);
pub(super) const DATA_LEN: usize = 1 << 20;

pub(super) fn node_mac(index: u8) -> MacAddr {
    MacAddr([2, 0, 0, 0, 0, index])
}

fn encode_frame(packet: &Packet<'_, TestSlice<'_>>) -> Vec<u8> {
    let mut frame = vec![0; packet.frame_len()];
    packet.emit(&mut frame);
    frame
}

/// An engine and its mock library, which records the events.
pub(super) struct Node {
    pub(super) engine: Engine,
    pub(super) memory: Vec<Cell<u8>>,
    pub(super) work: Producer<ring::WorkRing>,
    events: Consumer<ring::EventRing>,
    pub(super) is_reading_events: bool,
    pub(super) datagrams: Vec<Vec<u8>>,
    pub(super) sent_count: u32,
    pub(super) failure: Option<Cause>,
    /// The error in each `ReadComplete` event.
    pub(super) read_errors: Vec<Option<Cause>>,
}

impl Node {
    /// Returns a node that has posted the binding of [`PORT`].
    pub(super) fn new(index: u8) -> Node {
        let mut node = Node {
            engine: Engine::new(node_mac(index), BusAddr(0), EngineConfig::default()),
            memory: allocate_memory(DATA_OFFSET + DATA_LEN),
            work: Producer::default(),
            events: Consumer::default(),
            is_reading_events: true,
            datagrams: Vec::new(),
            sent_count: 0,
            failure: None,
            read_errors: Vec::new(),
        };
        node.post(work::BindPort { port: PORT, tag: TAG, access: AccessFlags::WRITE });
        node
    }

    pub(super) fn post(&mut self, entry: impl Entry) {
        assert!(self.try_post(entry, &[]), "the work ring is full");
    }

    pub(super) fn try_post(&mut self, entry: impl Entry, payload: &[u8]) -> bool {
        self.work.push(&self.memory[..], &entry, Payload::Bytes(payload))
    }

    /// Opens [`FLOW`] to the [`PORT`] of the node `peer_index`.
    pub(super) fn open_flow(&mut self, peer_index: u8) {
        let (peer, service) = (node_mac(peer_index), Service::default());
        self.post(work::OpenFlow {
            flow: FLOW,
            source: PORT,
            target: PORT,
            service,
            peer,
            is_reliable: true,
        });
    }

    pub(super) fn process_work(&mut self, now: Time) -> bool {
        self.engine.process_work(now, &self.memory[..])
    }

    /// Processes all posted work, and returns the next packet as a frame.
    pub(super) fn transmit_frame(&mut self, now: Time, max_payload_len: usize) -> Option<Vec<u8>> {
        while self.process_work(now) {}
        self.engine.poll_transmit(now, &self.memory[..], |_| max_payload_len).as_ref().map(encode_frame)
    }

    pub(super) fn receive_frame(&mut self, now: Time, frame: &[u8]) {
        self.engine.handle_frame(now, &self.memory[..], frame);
    }

    pub(super) fn read_events(&mut self) {
        let rings = &self.memory[..];
        while self.is_reading_events
            && let Some(entry) = self.events.pop(rings)
        {
            match Event::decode(entry).unwrap() {
                Event::Datagram(_, payload) => self.datagrams.push(read_bytes(payload)),
                Event::Sent(event) => self.sent_count += event.count,
                Event::FlowFailed(event) => self.failure = Some(event.cause),
                Event::ReadComplete(event) => self.read_errors.push(event.error),
                _ => {}
            }
            self.events.release_entries(rings);
        }
    }
}

/// A discrete-event simulation of two nodes, in which node 0 sends to node 1 on [`FLOW`].
pub(super) struct Fixture {
    pub(super) nodes: [Node; 2],
    pub(super) now: Time,
    /// The probability of each of loss, corruption, duplication and reordering.
    pub(super) fault_probability: f64,
    pub(super) link_delay: Duration,
    /// Longer frames are dropped.
    pub(super) max_frame_len: usize,
    pub(super) rng: fastrand::Rng,
    /// The destination node and the bytes of each frame in flight, by arrival time and then by send order.
    in_flight: BTreeMap<(Time, u64), (usize, Vec<u8>)>,
    frame_count: u64,
}

impl Fixture {
    /// The flow's initial sequence number is the low 32 bits of `start_time`.
    pub(super) fn new(seed: u64, start_time: Time) -> Fixture {
        let mut nodes = [Node::new(0), Node::new(1)];
        nodes[0].open_flow(1);
        Fixture {
            nodes,
            now: start_time,
            fault_probability: 0.0,
            link_delay: Duration::from_micros(5),
            max_frame_len: usize::MAX,
            rng: fastrand::Rng::with_seed(seed),
            in_flight: BTreeMap::new(),
            frame_count: 0,
        }
    }

    /// Stops the engine of node 1, delivers its shutdown packets, and reopens [`FLOW`]. The new node 1 has not started:
    /// the link drops all frames until the test resets `max_frame_len`.
    pub(super) fn shut_down_receiver(&mut self) {
        let previous = std::mem::replace(&mut self.nodes[1], Node::new(1));
        self.nodes[0].post(work::CloseFlow { flow: FLOW });
        for packet in previous.engine.into_shutdown_packets() {
            self.nodes[0].receive_frame(self.now, &encode_frame(&packet));
        }
        self.nodes[0].open_flow(1);
        self.max_frame_len = 0;
    }

    /// Posts a datagram that is never coalesced.
    pub(super) fn send(&mut self, datagram: &[u8]) {
        self.send_with_key(CoalesceKey::exclusive(Opcode::Datagram), datagram);
    }

    pub(super) fn send_with_key(&mut self, key: CoalesceKey, datagram: &[u8]) {
        while !self.nodes[0].try_post(work::SendInline { flow: FLOW, key }, datagram) {
            self.step();
        }
    }

    fn queue_frame(&mut self, destination: usize, mut frame: Vec<u8>) {
        if frame.len() > self.max_frame_len {
            return;
        }
        let [is_lost, is_corrupted, is_duplicated, is_delayed] =
            [(); 4].map(|()| self.rng.f64() < self.fault_probability);
        if is_corrupted {
            let bit = self.rng.usize(..8 * frame.len());
            frame[bit / 8] ^= 1 << (bit % 8);
        }
        for copy_index in u32::from(is_lost)..1 + u32::from(is_duplicated) {
            let delay_factor = if is_delayed || copy_index == 1 { self.rng.u32(2..20) } else { 1 };
            self.frame_count += 1;
            let arrival_time = self.now + self.link_delay * delay_factor;
            self.in_flight.insert((arrival_time, self.frame_count), (destination, frame.clone()));
        }
    }

    /// Runs both engines until they are idle, and advances the clock to the next arrival or timeout.
    pub(super) fn step(&mut self) {
        while let Some(entry) = self.in_flight.first_entry().filter(|entry| entry.key().0 <= self.now) {
            let (destination, frame) = entry.remove();
            self.nodes[destination].receive_frame(self.now, &frame);
        }
        for source in 0..2 {
            self.nodes[source].read_events();
            // The random payload limit gives retransmissions different packet boundaries.
            while let Some(frame) = self.nodes[source].transmit_frame(self.now, self.rng.usize(200..9000)) {
                self.queue_frame(1 - source, frame);
            }
            self.nodes[source].read_events();
        }
        let timeouts = self.nodes.iter().map(|node| node.engine.next_timeout());
        let next_arrival_time = self.in_flight.keys().next().map(|(time, _)| *time);
        self.now = timeouts.chain(next_arrival_time).fold(self.now + Duration::from_secs(1), Time::min);
    }

    /// Runs until `predicate` holds or `timeout` has passed, and returns whether it holds.
    pub(super) fn run_until(&mut self, timeout: Duration, predicate: impl Fn(&Fixture) -> bool) -> bool {
        let deadline = self.now + timeout;
        while !predicate(self) && self.now < deadline {
            self.step();
        }
        predicate(self)
    }

    pub(super) fn run_for(&mut self, duration: Duration) {
        self.run_until(duration, |_| false);
    }

    /// Returns whether node 0 has completed exactly `count` operations within a minute.
    pub(super) fn run_until_sent(&mut self, count: usize) -> bool {
        self.run_until(Duration::from_secs(60), |fixture| fixture.nodes[0].sent_count as usize == count)
    }

    /// Returns the error with which the flow fails within `timeout`.
    pub(super) fn run_until_failure(&mut self, timeout: Duration) -> Option<Cause> {
        self.run_until(timeout, |fixture| fixture.nodes[0].failure.is_some());
        self.nodes[0].failure
    }
}
