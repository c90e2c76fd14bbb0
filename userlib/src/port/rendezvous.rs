//! The payload phase of the rendezvous protocol. Once a receive has matched a ready-to-send (RTS) record, the receiver
//! sends a clear-to-send (CTS) record with a sink key for each chunk, and the sender replies with that chunk.

use lanai_transport::record::{ControlKind, ControlRecord};
use lanai_transport::{Cause, MemoryKey, OperationHeader};

use super::address::PortAddr;
use super::completion::Completion;
use super::context::PortContext;
use super::message::{Message, Priority};
use super::request::{Owner, Request, Stage};
use super::wire::{ReadyToSend, RequestId, build_control_record};
use crate::buffer::extent::Extent;
use crate::context::TxContext;
use crate::flow::operation::{CompletionAction, Transfer};
use crate::ids::RequestSlot;

/// Starts to receive as much of the message of `ready_to_send` as the buffer of `completion` holds. The port is open.
pub(super) fn start_receive(
    cx: &mut PortContext<'_>,
    ready_to_send: ReadyToSend,
    mut completion: Completion,
    owner: Owner,
) -> RequestId {
    completion.fit_buffer_to_message();
    let request = cx.insert_request(completion, owner);
    request.peer_request = Some(ready_to_send.request);
    request.needs_confirmation = ready_to_send.is_confirmed;
    let id = request.id;
    // Receives get sink keys in the order of their matches.
    if !cx.shared.sink_waiters.is_empty() || !try_send_clear_to_send(cx, id.slot()) {
        cx.shared.sink_waiters.push_back((cx.io.flows.index(), id));
    }
    id
}

/// Sends the CTS records of the queued receive in `slot`. Returns false if too few sink keys are free.
pub(super) fn try_send_clear_to_send(cx: &mut PortContext<'_>, slot: RequestSlot) -> bool {
    let request = cx.io.requests.get_by_slot(slot);
    let chunk_count = request.chunk_count();
    if !cx.tx.memory.has_sink_capacity(chunk_count) {
        return false;
    }
    request.stage = Stage::Submitted;
    let Message { peer, priority, .. } = request.completion.message;
    let peer_request = request.peer_request.unwrap_or(RequestId(0));
    for chunk_index in 0..chunk_count {
        let request = cx.io.requests.get_by_slot(slot);
        let Some(chunk) = request.find_chunk(cx.tx, chunk_index) else { break };
        let is_last = chunk_index + 1 == chunk_count;
        let record = ControlRecord {
            chunk_index: (chunk_index as u16).into(),
            len: (chunk.len() as u32).into(),
            sink_key: request.register_sink(cx.tx, cx.io.flows.index(), chunk).0.into(),
            source_request: request.id.0.into(),
            ..build_control_record(ControlKind::ClearToSend, is_last, peer_request)
        };
        cx.borrow_control().send_record(peer, priority, record);
    }
    true
}

/// Replies to the CTS `record` from `peer` with the requested chunk, or with an error if the send has failed.
pub(super) fn handle_clear_to_send(cx: &mut PortContext<'_>, peer: PortAddr, record: &ControlRecord) {
    let (id, sink_key) = (RequestId(record.target_request.get()), MemoryKey(record.sink_key.get()));
    let request = cx.io.requests.get(id).filter(|request| request.peer() == peer);
    let (priority, reply) = match request.and_then(|request| take_next_chunk(cx.tx, request, record)) {
        Some((priority, chunk)) => {
            let reply = Transfer::new(OperationHeader::reply(sink_key, chunk.len() as u32), chunk);
            (priority, reply.with_action(CompletionAction::Request(id.slot())))
        }
        None => {
            let header = OperationHeader::reply(sink_key, 0).with_error(Cause::Unreachable);
            (Priority::Low, Transfer::without_payload(header))
        }
    };
    let flow = cx.io.flows.find_or_open(cx.tx, cx.io.flows.payload_route(peer.node, priority));
    cx.tx.submit_reply(flow.id, reply);
}

/// Returns the memory that `record` requests, if that is the next chunk of the send `request`, and adds a reference.
fn take_next_chunk(
    tx: &TxContext,
    request: &mut Request,
    record: &ControlRecord,
) -> Option<(Priority, Extent)> {
    let chunk_index = record.chunk_index.get();
    if request.stage != (Stage::AwaitingClearToSend { chunk_index }) {
        return None;
    }
    let chunk = request.find_chunk(tx, chunk_index.into())?.get(0, record.len.get() as usize)?;
    let is_last = record.flag != 0;
    request.stage =
        if is_last { Stage::Submitted } else { Stage::AwaitingClearToSend { chunk_index: chunk_index + 1 } };
    request.peer_request = Some(RequestId(record.source_request.get()));
    request.add_reference();
    Some((request.completion.message.priority, chunk))
}
