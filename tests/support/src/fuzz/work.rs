//! Fuzzes work-ring entries, including collective requests, on a function that has open flows to a conforming peer.
//! Invariants: the peer never fails, and its memory is written only where it granted write access.

use std::time::Duration;

use lanai_driver::myri10g::{Card, Extension};
use lanai_driver::seam::{DmaMemory, Span};
use lanai_firmware::Simulation;
use lanai_firmware::cluster::{Clock, Cluster};
use lanai_protocol::myri10g::Command;
use lanai_protocol::{BusAddr, Class, MacAddr};
use lanai_transport::collective::offload::{self, MemberEntry, OffloadHeader};
use lanai_transport::collective::{
    Algorithm, Builtin, Call, MessageTag, MessageType, NumberKind, Operation, Reducer, Site,
};
use lanai_transport::record::{self, PortHeader, PortKind};
use lanai_transport::ring::{self, Consumer, Producer};
use lanai_transport::work::{self, ReceiveSegment};
use lanai_transport::{
    ATTACH_COMMAND, AccessFlags, CoalesceKey, Endpoint, Entry, Flags, FlowId, Header, MemoryKey, Opcode,
    OperationHeader, Packet, Payload, ProtectionTag, Service, ViIndex, WriteNotification,
};
use zerocopy::IntoBytes;

use super::frames::inject_frame;
use super::input::Input;
use crate::random_bytes;

const PORT: Endpoint = Endpoint::port(1);
const VI: Endpoint = Endpoint::vi(ViIndex(0), 1);
const UNRELIABLE_VI: Endpoint = Endpoint::vi(ViIndex(1), 1);
const TAG: ProtectionTag = ProtectionTag(0);
const SINK_KEY: MemoryKey = MemoryKey(3);
const ENDPOINTS: [Endpoint; 5] = [PORT, VI, UNRELIABLE_VI, Endpoint::MANAGER, Endpoint::OFFLOAD];
/// The flows that both sides open, by flow ID: source, target, and whether the target is on the remote NIC.
const FLOWS: [(Endpoint, Endpoint, bool); 6] = [
    (PORT, PORT, true),
    (VI, VI, true),
    (UNRELIABLE_VI, UNRELIABLE_VI, true),
    (PORT, PORT, false),
    (PORT, Endpoint::OFFLOAD, false),
    (Endpoint::OFFLOAD, Endpoint::OFFLOAD, true),
];
const LOCAL_OFFLOAD_FLOW: FlowId = FlowId(4);
const REMOTE_OFFLOAD_FLOW: FlowId = FlowId(5);
/// Size of the remotely writable area, which follows the rings and lies between two guard areas.
const WRITABLE_BYTES: usize = 0x1_0000;
/// Size of each guard area, which peers must not write.
const GUARD_BYTES: usize = 0x1000;

/// Posts entries directly to a function's work ring, in place of the user library.
struct RawLibrary {
    card: Card,
    extension: Extension,
    memory: DmaMemory,
    work: Producer<ring::WorkRing>,
    events: Consumer<ring::EventRing>,
    rank: usize,
}

impl RawLibrary {
    fn attach(simulation: &Simulation, rank: usize) -> RawLibrary {
        let device = simulation.device(rank).unwrap();
        let card = Card::open(&device).unwrap();
        let extension = card.enable_extension(Default::default()).unwrap().unwrap();
        let memory = DmaMemory::new(&device, ring::SHARED_BYTES + WRITABLE_BYTES + 2 * GUARD_BYTES).unwrap();
        card.tell(Command(ATTACH_COMMAND), memory.address(), 0).unwrap();
        let (work, events) = (Producer::default(), Consumer::default());
        let mut library = RawLibrary { card, extension, memory, work, events, rank };
        library.open_endpoints(&mut Input::default());
        library
    }

    fn open_endpoints(&mut self, empty_input: &mut Input) {
        let (peer, bus_address) = (mac_of_rank(1 - self.rank), Some(self.data_address(0)));
        for endpoint in &ENDPOINTS[..4] {
            self.post_bind(empty_input, *endpoint, peer, AccessFlags::all(), *endpoint != UNRELIABLE_VI);
        }
        for ((source, target, is_remote), flow) in FLOWS.into_iter().zip((0..).map(FlowId)) {
            let peer = if is_remote { peer } else { mac_of_rank(self.rank) };
            let (service, is_reliable) = (Service::default(), source != UNRELIABLE_VI);
            self.post_entry(
                empty_input,
                work::OpenFlow { flow, source, target, service, peer, is_reliable },
                &[],
            );
        }
        for (key, bus_address, len, access) in [
            (MemoryKey(0), bus_address, WRITABLE_BYTES, AccessFlags::all()),
            (MemoryKey(1), None, WRITABLE_BYTES, AccessFlags::all()),
            (MemoryKey(2), Some(self.data_address(WRITABLE_BYTES)), GUARD_BYTES, AccessFlags::READ),
        ] {
            let region =
                work::RegisterRegion { key, bus_address, len: len as u64, access, base_address: 0, tag: TAG };
            self.post_entry(empty_input, region, &[]);
        }
        self.post_entry(empty_input, work::RegisterSink { key: SINK_KEY, bus_address, len: 64, peer }, &[]);
        let members =
            [0, 1].map(|rank| MemberEntry { node: mac_of_rank(rank), cluster: (rank as u16).into() });
        self.post_collective_request(empty_input, offload::OffloadOpcode::Join, 2, members.as_bytes());
    }

    /// Returns the bus address of `offset` in the writable area.
    fn data_address(&self, offset: usize) -> BusAddr {
        self.memory.address() + ring::SHARED_BYTES + GUARD_BYTES + offset
    }

    fn post_entry<E: Entry>(&mut self, input: &mut Input, entry: E, tail: &[u8]) {
        let body = input.maybe_mutate_message(entry.encode().as_bytes());
        self.work.push_bytes(self.memory.span(), E::KIND, &body, Payload::Bytes(tail));
        self.extension.wake_firmware().unwrap();
    }

    fn make_collective_header(
        &self,
        input: &mut Input,
        opcode: offload::OffloadOpcode,
        chunk_index: u32,
    ) -> OffloadHeader {
        let call = Call {
            operation: Operation::from_repr(input.next_below(4)).unwrap(),
            algorithm: Algorithm::from_repr(input.next_below(6)).unwrap(),
            site: Site::Card,
            root: input.next_below(2),
            len: input.choose(&[8, 0, 3, offload::MAX_CHUNK_LEN]),
            reduction: Builtin { kind: NumberKind::U32, reducer: Reducer::Sum }.into(),
            confirm: input.next_bool(),
        };
        OffloadHeader {
            opcode: opcode as u8,
            confirm: call.confirm.into(),
            source_rank: (self.rank as u16).into(),
            destination_rank: OffloadHeader::ALL_RANKS.into(),
            len: (call.len as u16).into(),
            chunk_index: chunk_index.into(),
            tag: MessageTag { call_index: 0, message_type: MessageType::Data, sequence: 0, call }
                .to_words()
                .map(Into::into),
            ..OffloadHeader::default()
        }
    }

    fn post_collective_request(
        &mut self,
        input: &mut Input,
        opcode: offload::OffloadOpcode,
        chunk_index: u32,
        bytes: &[u8],
    ) {
        let offload_header = self.make_collective_header(input, opcode, chunk_index);
        self.post_collective_message(input, offload_header, bytes);
    }

    fn post_collective_message(&mut self, input: &mut Input, offload_header: OffloadHeader, bytes: &[u8]) {
        let message = input.maybe_mutate_message([offload_header.as_bytes(), bytes].concat());
        let header = PortHeader::new(PortKind::Eager, message.len(), 0, 0, false, false);
        let (flow, bytes) = match offload_header.opcode < offload::OffloadOpcode::Step as u8 {
            true => (LOCAL_OFFLOAD_FLOW, [header.as_bytes(), &message].concat()),
            false => (REMOTE_OFFLOAD_FLOW, message),
        };
        self.post_entry(
            &mut Input::default(),
            work::SendInline { flow, key: CoalesceKey::new(PORT, Opcode::Datagram, false) },
            &bytes,
        );
    }

    fn post_bind(
        &mut self,
        input: &mut Input,
        endpoint: Endpoint,
        peer: MacAddr,
        access: AccessFlags,
        is_reliable: bool,
    ) {
        if endpoint.is_vi() {
            self.post_entry(input, work::BindVi { vi: endpoint, tag: TAG, peer, access, is_reliable }, &[]);
        } else {
            self.post_entry(input, work::BindPort { port: endpoint, tag: TAG, access }, &[]);
        }
    }

    fn post_receive(&mut self, input: &mut Input, vi: Endpoint, bus_address: Option<BusAddr>, len: u32) {
        let last_address = self.data_address(WRITABLE_BYTES - len as usize);
        let segments =
            [ReceiveSegment::new(bus_address, len, len), ReceiveSegment::new(Some(last_address), len, 0)];
        let segments = input.maybe_mutate_message(segments.as_bytes());
        self.post_entry(input, work::PostReceives { vi }, &segments);
    }

    fn post_transfer(&mut self, input: &mut Input, flow: u32) {
        let len = input.next_len(WRITABLE_BYTES) as u32;
        let (is_first, is_last, immediate) = input.choose(&[
            (true, true, None),
            (true, true, None),
            (true, true, Some(3)),
            (true, false, None),
            (false, true, None),
            (false, false, None),
        ]);
        let (address, key) = (input.next_number(), MemoryKey(input.next_below(5) as u32));
        let notification = immediate.map(|_| WriteNotification { data: address, len: len.into() });
        let mut operation = input.choose(&[
            OperationHeader::message(Opcode::Datagram, len),
            OperationHeader::message(Opcode::PackedSend, len),
            OperationHeader::send(len, immediate),
            OperationHeader::write(key, address, len, immediate),
            OperationHeader::read(key, address, len, SINK_KEY),
            OperationHeader::confirm(SINK_KEY, notification),
            OperationHeader::message(Opcode::PortControl, len),
            OperationHeader::reply(key, len),
        ]);
        if !is_first {
            operation = operation.advance(0);
        }
        if !is_last {
            operation = operation.with_more_fragments();
        }
        let (source, payload) = if len < 2000 && input.next_bool() {
            (None, random_bytes(len as usize, 1))
        } else {
            (Some(self.data_address(0)), Vec::new())
        };
        self.post_entry(input, work::Transfer { source, flow: FlowId(flow), len, operation }, &payload);
    }

    fn post_control_entry(&mut self, input: &mut Input, flow: FlowId) {
        let (key, endpoint, number) =
            (MemoryKey(input.next_below(5) as u32), input.choose(&ENDPOINTS), input.next_number());
        let (peer, bus_address) =
            (mac_of_rank(input.next_below(3)), input.choose(&[Some(self.data_address(0)), None]));
        let service =
            Service::from(input.choose(Class::ALL)).weighted(input.next_number() as u32).capped(number);
        let open = work::OpenFlow {
            flow: FlowId(6 + key.0),
            source: PORT,
            target: endpoint,
            service,
            peer,
            is_reliable: flow != FlowId(0),
        };
        match input.next_below(12) {
            0 => self.post_entry(input, open, &[]),
            1 | 2 => self.post_entry(input, work::SetQos { flow, service }, &[]),
            3 | 4 => self.post_entry(input, work::ReserveRate { flow, rate: number }, &[]),
            5 => self.post_entry(input, work::CloseFlow { flow }, &[]),
            6 => {
                self.post_entry(input, work::RegisterSink { bus_address, len: number as u32, key, peer }, &[])
            }
            7 => self.post_entry(input, work::RevokeKey { key }, &[]),
            8 => self.post_bind(
                input,
                endpoint,
                peer,
                AccessFlags::from_bits_truncate(number as u8),
                number & 4 == 0,
            ),
            9 => self.post_entry(input, work::Unbind { endpoint }, &[]),
            10 => self.post_entry(input, work::ArmInterrupt { position: number as u32 }, &[]),
            _ => {
                let access = AccessFlags::all();
                let region = work::RegisterRegion {
                    bus_address,
                    base_address: number,
                    len: 64,
                    key,
                    tag: TAG,
                    access,
                };
                self.post_entry(input, region, &[]);
            }
        }
    }

    fn drain_events(&mut self) {
        while self.events.pop(self.memory.span()).is_some() {
            self.events.release_entries(self.memory.span());
        }
    }
}

fn mac_of_rank(rank: usize) -> MacAddr {
    MacAddr::emulated(rank, 0)
}

/// Builds a packet with a valid CRC that opens a new flow.
fn make_unsolicited_packet(input: &mut Input) -> Vec<u8> {
    let payload = random_bytes(input.next_len(9000), 2);
    let len = (payload.len() as u32).into();
    let header = Header {
        opcode: 1 + input.next_below(11) as u8,
        flags: input.next_byte() | Flags::OPENING.bits(),
        flow: (input.next_below(8) as u32).into(),
        session: input.next_number().into(),
        target: input.choose(&ENDPOINTS).0.into(),
        ..Header::default().with_operation(OperationHeader::write(
            MemoryKey(input.next_below(5) as u32),
            0,
            payload.len() as u32,
            None,
        ))
    };
    let header = Header { sequence: (header.session.get() as u32).into(), ..header };
    let (header, [from, to]) = (
        Header { payload_len: len, ..input.maybe_mutate_value(header) },
        [3, 2].map(|limit| mac_of_rank(input.next_below(limit))),
    );
    let packet =
        Packet::<Span> { source_mac: from, destination_mac: to, header, payload: Payload::Bytes(&payload) };
    let mut frame = vec![0; packet.frame_len()];
    packet.emit(&mut frame);
    frame
}

pub(super) fn run(bytes: &[u8]) {
    let (input, empty_input) = (&mut Input::new(bytes), &mut Input::default());
    let clock = input.choose(&[Clock::Fast, Clock::Fast, Clock::Virtual]);
    let simulation = Simulation::new(&Cluster { clock, ..Cluster::new(2) }).unwrap();
    let [mut fuzzed, mut peer] = [0, 1].map(|rank| RawLibrary::attach(&simulation, rank));
    while !input.is_empty() {
        let action = input.next_byte();
        let flow = u32::from(action / 16) % 7;
        match action % 16 {
            0..4 => fuzzed.post_transfer(input, flow % 4),
            4..6 => fuzzed.post_control_entry(input, FlowId(flow)),
            6 => {
                let (len, opcode) =
                    (input.next_len(600), if flow == 0 { Opcode::Datagram } else { Opcode::PackedSend });
                let records = input.maybe_mutate_message(
                    [&record::encode_header(len, Some(1))[..], &random_bytes(len, 3)].concat().repeat(2),
                );
                let key = match flow / 3 {
                    0 => CoalesceKey::exclusive(opcode),
                    group => CoalesceKey::new(PORT, opcode, group == 2),
                };
                fuzzed.post_entry(input, work::SendInline { flow: FlowId(flow % 3), key }, &records);
            }
            7..9 => {
                let (vi, len) = (input.choose(&ENDPOINTS[1..3]), input.next_len(WRITABLE_BYTES / 2) as u32);
                let bus_address = input.choose(&[Some(peer.data_address(0)), None]);
                peer.post_receive(empty_input, vi, bus_address, len);
                fuzzed.post_receive(input, vi, bus_address, len);
            }
            9..12 => {
                let opcode = offload::OffloadOpcode::from_repr(input.next_byte() % 16)
                    .unwrap_or(offload::OffloadOpcode::Start);
                let offload_header = fuzzed.make_collective_header(input, opcode, flow % 3);
                let bytes = random_bytes(offload_header.len.get().into(), 4);
                fuzzed.post_collective_message(input, offload_header, &bytes);
                peer.post_collective_message(
                    empty_input,
                    OffloadHeader {
                        opcode: offload::OffloadOpcode::Start as u8,
                        source_rank: 1.into(),
                        ..offload_header
                    },
                    &bytes,
                );
            }
            12 => inject_frame(&simulation, make_unsolicited_packet(input)),
            13 => peer.post_transfer(
                &mut Input::new(&[input.next_byte(), 0, 9, 0, 0, 0, input.next_byte()]),
                flow % 2,
            ),
            14 if action == 254 => simulation.runtime().sleep(Duration::from_secs(11)),
            _ => simulation.runtime().sleep(input.next_delay()),
        }
        peer.drain_events();
    }
    simulation.runtime().sleep(Duration::from_millis(6));
    assert!(simulation.status().violations.iter().all(|violation| violation.function.nic == 0));
    peer.extension.check_failure().unwrap();
    let data = peer.memory.span().slice_from(ring::SHARED_BYTES);
    assert!(
        [0, GUARD_BYTES + WRITABLE_BYTES]
            .iter()
            .all(|start| data.at(*start, GUARD_BYTES).to_vec() == [0; GUARD_BYTES])
    );
    fuzzed.card.ask(Command::RESET, 0).unwrap();
}
