use lanai_hal::Span;
use lanai_transport::record::{Channel, ControlKind, ControlRecord};
use lanai_transport::{Cause, Opcode, WorkRequest};

use super::address::{PeerSet, PortAddr};
use super::completion::{Completion, Operation};
use super::context::PortContext;
use super::match_queue::queries::PostedReceive;
use super::message::{Envelope, Filter, MAX_EAGER, Message, Priority};
use super::options::PortOptions;
use super::request_result::abort_request;
use super::state::PortState;
use super::table::PortTable;
use super::wire::{self, Body, ReadyToSend, RequestId};
use crate::context::TxContext;
use crate::error::Error;
use crate::flow::route::FlowOwner;
use crate::flow::state::FailedFlow;
use crate::ids::PortIndex;
use crate::mock_engine::{MockEngine, PEER_MAC};

const PEER: PortAddr = PortAddr { node: PEER_MAC, port: 1 };
const OTHER_PEER: PortAddr = PortAddr { node: PEER_MAC, port: 2 };
const READY_TO_SEND: Body<&[u8]> =
    Body::ReadyToSend(ReadyToSend { request: RequestId(77), is_confirmed: false });

struct Fixture {
    engine: MockEngine,
    tx: TxContext,
    ports: PortTable,
    index: PortIndex,
}

impl Fixture {
    fn new() -> Fixture {
        let ((engine, mut tx), mut ports) = (MockEngine::start(), PortTable::new(0));
        let (index, _) = ports.open(&mut tx, Some(1), &PortOptions::default()).unwrap();
        Fixture { engine, tx, ports, index }
    }

    fn borrow_port(&mut self) -> (&mut PortState, PortContext<'_>) {
        self.ports.borrow(&mut self.tx, self.index)
    }

    fn post_receive(&mut self, filter: Filter, context: u64) {
        let (port, mut cx) = self.borrow_port();
        cx.io.completions.acquire_receive_token().unwrap();
        let receive = PostedReceive { filter, context, buffer: vec![0; 8].into() };
        port.matcher.post_receive(&mut cx, receive);
    }

    fn post_rendezvous_send(&mut self, to: PortAddr, context: u64) {
        let (port, mut cx) = self.borrow_port();
        cx.io.completions.acquire_send_token().unwrap();
        let message = Message::from_envelope(Envelope::new(to, 0), MAX_EAGER + 1);
        let completion = Completion::new(Operation::Send, message, vec![0; message.len].into(), context);
        port.sender.send(&mut cx, completion);
    }

    /// Passes the port a datagram from [`PEER`] with one record.
    fn receive_record(&mut self, tag: u64, body: Body<&[u8]>) {
        let message = Message { tag, len: 100_000, ..Message::default() };
        let mut record = vec![0; wire::record_len(&message, body)];
        wire::emit_record(&mut record, Channel::Application, &message, body);
        let (port, mut cx) = self.borrow_port();
        port.matcher.handle_datagram(&mut cx, PEER, Span::from(&mut record[..]));
    }

    fn take_completions(&mut self) -> Vec<Completion> {
        std::iter::from_fn(|| self.borrow_port().1.take_completion(0)).collect()
    }

    /// Returns the target request of each clear-to-send record that the port has sent.
    fn take_clear_to_send_targets(&mut self) -> Vec<u64> {
        self.tx.flush_staged();
        let targets = self.engine.take_requests().into_iter().filter_map(|request| {
            let WorkRequest::SendInline(entry, payload) = request else { return None };
            let record: ControlRecord =
                (entry.key.opcode() == Opcode::PortControl).then(|| payload.read(0))?;
            (record.kind == ControlKind::ClearToSend as u8).then(|| record.target_request.get())
        });
        targets.collect()
    }
}

#[test]
fn open_fails_for_number_in_use_until_port_is_removed() {
    let Fixture { mut tx, mut ports, index, .. } = Fixture::new();
    assert!(matches!(ports.open(&mut tx, Some(1), &PortOptions::default()), Err(Error::InUse(_))));
    ports.remove(index, 1);
    assert!(ports.open(&mut tx, Some(1), &PortOptions::default()).is_ok());
}

#[test]
fn eager_message_matches_receive_posted_before_or_after_it() {
    let mut fixture = Fixture::new();
    fixture.post_receive(Filter::tag(2), 20);
    fixture.receive_record(1, Body::Eager(b"early"));
    fixture.receive_record(2, Body::Eager(b"too long for 8"));
    fixture.post_receive(Filter::tag(1), 10);
    let results = fixture.take_completions().into_iter().map(|completion| {
        (completion.context, completion.buffer.to_vec(), completion.result.map_err(|fault| fault.cause))
    });
    assert!(results.eq([(20, b"too long".to_vec(), Err(Cause::Length)), (10, b"early".to_vec(), Ok(()))]));
}

#[test]
fn clear_to_send_is_sent_only_after_receive_matches() {
    let mut fixture = Fixture::new();
    fixture.receive_record(1, READY_TO_SEND);
    fixture.post_receive(Filter::tag(2), 0);
    assert!(fixture.take_clear_to_send_targets().is_empty());
    fixture.post_receive(Filter::tag(1), 0);
    assert_eq!(fixture.take_clear_to_send_targets(), [77]);
}

#[test]
fn flow_failure_fails_only_operations_with_that_peer() {
    let mut fixture = Fixture::new();
    fixture.post_receive(Filter::ANY, 0);
    fixture.post_receive(Filter::ANY.from(OTHER_PEER), 1);
    fixture.post_receive(Filter::ANY.from(PEER), 2);
    fixture.post_rendezvous_send(OTHER_PEER, 3);
    fixture.post_rendezvous_send(PEER, 4);
    let (port, mut cx) = fixture.borrow_port();
    let route = cx.io.flows.record_route(PEER, Priority::Low);
    let flow = FailedFlow { owner: FlowOwner::Ping, route, had_outstanding_data: false };
    port.handle_flow_failed(&mut cx, &flow, Cause::PeerGone);
    let completions = fixture.take_completions();
    assert!(completions.iter().all(|completion| completion.result.unwrap_err().cause == Cause::PeerGone));
    assert!(completions.iter().map(|completion| completion.context).eq([2, 4]));
}

#[test]
fn peer_index_follows_requests_inserted_and_removed_after_it_was_built() {
    let mut fixture = Fixture::new();
    let count_requests = |fixture: &mut Fixture| {
        [PeerSet::Port(PEER), PeerSet::Node(PEER_MAC)]
            .map(|peers| fixture.borrow_port().1.io.requests.find_by_peer(peers).len())
    };
    fixture.post_rendezvous_send(OTHER_PEER, 0);
    assert_eq!(count_requests(&mut fixture), [0, 1]);
    fixture.post_rendezvous_send(PEER, 0);
    assert_eq!(count_requests(&mut fixture), [1, 2]);
    let (_, mut cx) = fixture.borrow_port();
    let id = cx.io.requests.find_by_peer(PeerSet::Port(PEER))[0];
    abort_request(&mut cx, id, Cause::Cancelled);
    assert_eq!(count_requests(&mut fixture), [0, 1]);
}

#[test]
fn keepalive_discards_claimed_message_only_after_its_key_is_dropped() {
    let mut fixture = Fixture::new();
    let run_keepalive = |fixture: &mut Fixture| {
        fixture.ports.run_keepalive(&mut fixture.tx);
        fixture.take_clear_to_send_targets()
    };
    fixture.receive_record(1, READY_TO_SEND);
    let (port, mut cx) = fixture.borrow_port();
    let entry = port.matcher.take_unexpected(&mut cx, Channel::Application, &Filter::ANY).unwrap();
    let key = port.matcher.insert_claimed(entry);
    assert!(run_keepalive(&mut fixture).is_empty());
    drop(key);
    assert_eq!(run_keepalive(&mut fixture), [77]);
}
