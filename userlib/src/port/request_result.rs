//! The end of a request, and the delivery of its result to its owner and its peer.

use lanai_transport::Cause;

use super::completion::{CollectiveCompletion, Completion};
use super::context::PortContext;
use super::request::{Owner, Request, Stage};
use super::wire::RequestId;
use crate::ids::RequestSlot;

/// Handles the end of a flow operation or sink buffer of the request in `slot`. With a `cause` the request fails.
pub(super) fn release_reference(cx: &mut PortContext<'_>, slot: RequestSlot, cause: Option<Cause>) {
    let request = cx.io.requests.get_by_slot(slot);
    request.release_reference();
    if let Some(cause) = cause {
        request.completion.set_failure(cause);
        request.abort(cx.tx, cause);
    }
    finish_if_done(cx, slot);
}

/// Aborts request `id` with `cause`, if it is active.
pub(super) fn abort_request(cx: &mut PortContext<'_>, id: RequestId, cause: Cause) {
    if let Some(request) = cx.io.requests.get(id).filter(|request| request.stage != Stage::Finished) {
        request.abort(cx.tx, cause);
        finish_if_done(cx, id.slot());
    }
}

/// Finishes the request in `slot` if it no longer waits for anything.
pub(super) fn finish_if_done(cx: &mut PortContext<'_>, slot: RequestSlot) {
    if !cx.io.requests.get_by_slot(slot).is_done() {
        return;
    }
    notify_peer_request(cx, slot);
    if matches!(cx.io.requests.get_by_slot(slot).owner, Owner::Prefetch) {
        cx.io.requests.mark_finished(slot);
    } else {
        let Request { id, completion, owner, .. } = cx.io.requests.remove(slot);
        report_result(cx, id, completion, owner);
    }
}

/// Makes `owner` the recipient of the result of the prefetch `id`.
pub(super) fn reassign_prefetch(cx: &mut PortContext<'_>, id: RequestId, owner: Owner) {
    if let Some(completion) = cx.io.requests.take_finished(id) {
        report_result(cx, id, completion, owner);
    } else if let Some(request) = cx.io.requests.get(id) {
        request.owner = owner;
    }
}

/// Sends the other end of a rendezvous the result that the transport does not report to it.
fn notify_peer_request(cx: &mut PortContext<'_>, slot: RequestSlot) {
    let request = cx.io.requests.get_by_slot(slot);
    let Some(peer_request) = request.peer_request else { return };
    let Completion { message, result, .. } = request.completion;
    match result.map_err(|fault| fault.cause) {
        Ok(()) | Err(Cause::Length) if request.needs_confirmation => {
            if matches!(request.owner, Owner::Application) {
                cx.io.completions.run_delivery_hook(&request.completion);
            }
            cx.borrow_control().confirm_delivery(&message, peer_request);
        }
        Err(Cause::Unreachable | Cause::TooManyFlows | Cause::Protocol) => {
            cx.io.control.deferred_records().push_abort(message.peer, peer_request);
        }
        _ => {}
    }
}

fn report_result(cx: &mut PortContext<'_>, id: RequestId, completion: Completion, owner: Owner) {
    let (peer, result) = (completion.message.peer, completion.result);
    match owner {
        Owner::Application => cx.io.completions.push(completion),
        Owner::Injection(channel) => {
            let cause = result.err().map(|fault| fault.cause);
            cx.io.injections.finish_pending(&mut cx.io.completions, peer, channel, cause);
        }
        Owner::Collective { is_borrowed } => {
            let buffer = (!is_borrowed).then_some(completion.buffer);
            cx.io.completions.push_collective(CollectiveCompletion { id, peer, buffer, result });
        }
        Owner::MatchedPrefetch { buffer, context } => {
            let mut receive = Completion::new(completion.operation, completion.message, buffer, context);
            receive.fit_buffer_to_message();
            receive.result = result.and(receive.result);
            let len = receive.buffer.len();
            receive.buffer.copy_from_slice(&completion.buffer[..len]);
            cx.io.completions.push(receive);
        }
        Owner::Prefetch | Owner::Discard => {}
    }
}
