//! Remote memory access: the transport operations of a put or a get.

use lanai_transport::{FlowId, OperationHeader, WriteNotification};

use super::completion::Operation;
use super::context::PortContext;
use super::message::Message;
use super::request::{CHUNK_BYTES, Request};
use crate::buffer::extent::Extent;
use crate::flow::operation::{CompletionAction, Transfer};
use crate::ids::RequestSlot;
use crate::memory::attributes::RemoteAddr;

/// Returns the number of sink keys that the put or get `request` needs.
pub(super) fn count_sinks(request: &Request) -> usize {
    if request.completion.operation == Operation::Put { 1 } else { request.chunk_count() }
}

/// Submits one write for each chunk, and then a confirmation request. That request carries the remote data, and the
/// target replies to it once the writes are placed.
pub(super) fn submit_put(cx: &mut PortContext<'_>, slot: RequestSlot, flow: FlowId, remote: RemoteAddr) {
    let request = cx.io.requests.get_by_slot(slot);
    let Message { len, data, .. } = request.completion.message;
    let build_write = |offset, payload: Extent| {
        let RemoteAddr { address, handle } = remote.offset(offset);
        Transfer::new(OperationHeader::write(handle.key(), address, payload.len() as u32, None), payload)
    };
    if request.chunk_count() > 1 {
        // An empty write checks the end of the range first. The target drops all writes after a rejected one, so a put
        // that exceeds its region writes nothing.
        cx.tx.submit(flow, build_write(len, Extent::EMPTY));
    }
    // An empty put with remote data is only a notification, and needs no valid key.
    let write_count = if len == 0 && data.is_some() { 0 } else { request.chunk_count() };
    for chunk_index in 0..write_count {
        let Some(chunk) = request.find_chunk(cx.tx, chunk_index) else { break };
        request.add_reference();
        let action = CompletionAction::Request(slot);
        cx.tx.submit(flow, build_write(chunk_index * CHUNK_BYTES, chunk).with_action(action));
    }
    let sink_key = request.register_sink(cx.tx, cx.io.flows.index(), Extent::EMPTY);
    let notification = data.map(|data| WriteNotification { data, len: len as u64 });
    cx.tx.submit(flow, Transfer::without_payload(OperationHeader::confirm(sink_key, notification)));
}

/// Submits one read for each chunk.
pub(super) fn submit_get(cx: &mut PortContext<'_>, slot: RequestSlot, flow: FlowId, remote: RemoteAddr) {
    let request = cx.io.requests.get_by_slot(slot);
    for chunk_index in 0..request.chunk_count() {
        let Some(chunk) = request.find_chunk(cx.tx, chunk_index) else { break };
        let RemoteAddr { address, handle } = remote.offset(chunk_index * CHUNK_BYTES);
        let sink_key = request.register_sink(cx.tx, cx.io.flows.index(), chunk);
        let header = OperationHeader::read(handle.key(), address, chunk.len() as u32, sink_key);
        cx.tx.submit(flow, Transfer::without_payload(header));
    }
}
