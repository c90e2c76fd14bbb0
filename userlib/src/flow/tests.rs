use lanai_protocol::Class;
use lanai_transport::{Cause, Endpoint, FlowId, MemoryKey, Opcode, OperationHeader, WorkRequest, event};

use super::operation::{CompletionAction, Tracking, Transfer};
use super::route::{FlowOwner, Route};
use crate::context::TxContext;
use crate::fault::EventError;
use crate::mock_engine::{MockEngine, PEER_MAC};

const OWNER: FlowOwner = FlowOwner::Ping;
/// The number of operations in flight at which the window closes.
const WINDOW: u32 = 1024;

fn open_flow(tx: &mut TxContext, lane: u8) -> FlowId {
    let route = Route { source: Endpoint::port(1), peer: PEER_MAC, target: Endpoint::port(2), lane };
    tx.flows.find_or_open(&mut tx.channel, route, OWNER, Class::BestEffort.into())
}

/// Processes a `Sent` event, and returns the actions that the dispatcher would route.
fn acknowledge(tx: &mut TxContext, flow: FlowId, count: u32) -> Result<Vec<CompletionAction>, EventError> {
    let mut acknowledgement = tx.flows.begin_acknowledgement(flow, count)?;
    let actions = std::iter::from_fn(|| tx.flows.pop_acknowledged(&mut acknowledgement)).collect();
    tx.flows.finish_acknowledgement(&mut tx.channel, &tx.memory, acknowledgement);
    Ok(actions)
}

/// Returns the flow and the payload length of each posted batch.
fn take_batches(engine: &mut MockEngine) -> Vec<(FlowId, usize)> {
    let batches = engine.take_requests().into_iter().filter_map(|request| match request {
        WorkRequest::SendInline(entry, payload) => Some((entry.flow, payload.len())),
        _ => None,
    });
    batches.collect()
}

#[test]
fn records_are_coalesced_until_flow_tracking_or_length_differs() {
    let (mut engine, mut tx) = MockEngine::start();
    let (first, second) = (open_flow(&mut tx, 0), open_flow(&mut tx, 1));
    for (flow, len, tracking) in [
        (first, 10, Tracking::Counted),
        (first, 20, Tracking::Counted),
        (first, 4000, Tracking::None),
        (first, 100, Tracking::None),
        (second, 5, Tracking::None),
    ] {
        tx.append_record(flow, Opcode::Datagram, len, tracking);
    }
    tx.flush_staged();
    assert_eq!(take_batches(&mut engine), [(first, 30), (first, 4000), (first, 100), (second, 5)]);
    assert_eq!(acknowledge(&mut tx, first, 3), Ok(vec![CompletionAction::Count(2), CompletionAction::None]));
}

#[test]
fn batches_beyond_window_are_coalesced_and_posted_after_acknowledgement() {
    let (mut engine, mut tx) = MockEngine::start();
    let flow = open_flow(&mut tx, 0);
    for _ in 0..WINDOW + 3 {
        tx.append_record(flow, Opcode::Datagram, 8, Tracking::Counted);
        tx.flush_staged();
    }
    assert_eq!(take_batches(&mut engine).len(), WINDOW as usize);
    assert_eq!(acknowledge(&mut tx, flow, WINDOW), Ok(vec![CompletionAction::Count(WINDOW)]));
    assert_eq!(take_batches(&mut engine), [(flow, 24)]);
    assert_eq!(acknowledge(&mut tx, flow, 1), Ok(vec![CompletionAction::Count(3)]));
}

#[test]
fn invalid_events_are_rejected_with_their_cause() {
    let (_engine, mut tx) = MockEngine::start();
    let (flow, unknown_flow) = (open_flow(&mut tx, 0), FlowId(9));
    tx.probe_if_idle(flow);
    assert_eq!(acknowledge(&mut tx, unknown_flow, 1), Err(EventError::UnknownFlow { flow: unknown_flow }));
    let error = acknowledge(&mut tx, flow, 2).unwrap_err();
    assert_eq!(error.to_string(), "flow 0 has 1 operations in flight, but count is 2");
    let result = tx.flows.handle_closed(&mut tx.channel, &tx.memory, flow);
    assert_eq!(result.unwrap_err(), EventError::UnrequestedClose { flow });
}

#[test]
fn failed_flow_returns_unacknowledged_actions_and_aborts_replies() {
    let (mut engine, mut tx) = MockEngine::start();
    let (flow, sink_key) = (open_flow(&mut tx, 0), MemoryKey(7));
    tx.append_record(flow, Opcode::Datagram, 8, Tracking::Counted);
    tx.submit_reply(flow, Transfer::without_payload(OperationHeader::reply(sink_key, 0)));
    let failure = event::FlowFailed { flow, cause: Cause::Unreachable, delivered_count: 5 };
    let failed_flow = tx.flows.handle_failed(&mut tx.channel, &tx.memory, failure).unwrap().unwrap();
    assert!(failed_flow.owner == OWNER && failed_flow.had_outstanding_data);
    assert_ne!(open_flow(&mut tx, 0), flow, "a closing flow must not be reused");

    let closed_flow = tx.flows.handle_closed(&mut tx.channel, &tx.memory, flow).unwrap();
    assert_eq!(closed_flow.actions, [CompletionAction::Count(1), CompletionAction::None]);
    assert_eq!((closed_flow.cause, closed_flow.delivered_count), (Cause::Unreachable, 1));
    let last_request = engine.take_requests().pop();
    assert!(matches!(last_request, Some(WorkRequest::AbortReply(abort)) if abort.key == sink_key));
}

#[test]
fn empty_reply_is_outstanding_data_but_keepalive_is_not() {
    let (_engine, mut tx) = MockEngine::start();
    let flow = open_flow(&mut tx, 0);
    tx.probe_if_idle(flow);
    assert!(!tx.flows.get(flow).has_outstanding_data());
    tx.submit_reply(flow, Transfer::without_payload(OperationHeader::reply(MemoryKey(7), 0)));
    assert!(tx.flows.get(flow).has_outstanding_data());
    acknowledge(&mut tx, flow, 2).unwrap();
    assert!(!tx.flows.get(flow).has_outstanding_data());
}

#[test]
fn sixth_scan_evicts_idle_flow_unless_it_has_reservation() {
    let (_engine, mut tx) = MockEngine::start();
    let (idle_flow, reserved_flow) = (open_flow(&mut tx, 0), open_flow(&mut tx, 1));
    tx.flows.get_mut(reserved_flow).request_reservation(&mut tx.channel, 1000);
    let eviction_counts = [(); 7].map(|()| tx.flows.evict_idle_flows(&mut tx.channel, &tx.memory).len());
    assert_eq!(eviction_counts, [0, 0, 0, 0, 0, 1, 0]);
    assert!(!tx.flows.get(idle_flow).is_open() && tx.flows.get(reserved_flow).is_open());
}
