//! The sending side of a port: it selects the eager or the rendezvous protocol, and submits sends, puts and gets to the
//! record flows in posting order.

use std::collections::VecDeque;

use lanai_transport::record::Channel;
use rustc_hash::FxHashMap;

use super::address::PortAddr;
use super::completion::{Completion, Operation};
use super::context::PortContext;
use super::flows::{PortFlow, UnackedRecord, send_record};
use super::message::{Envelope, MAX_EAGER, Message, Priority};
use super::request::{Owner, Stage};
use super::rma;
use super::wire::{Body, ReadyToSend, RequestId};
use crate::error::{Error, Resource, Result};
use crate::flow::operation::Tracking;
use crate::ids::RequestSlot;

/// Maximum number of injected messages that wait for rendezvous with one peer on one channel. For an application
/// message longer than [`MAX_EAGER`], the limit is the port's `send_tokens` instead.
const MAX_PENDING_INJECTIONS: usize = 16384;

#[derive(Default)]
pub(super) struct Sender {
    /// The requests that wait for capacity in a record flow or for sink keys, in posting order. No queue is empty.
    deferred: FxHashMap<(PortAddr, Priority), VecDeque<RequestId>>,
}

impl Sender {
    /// Starts the application's send of `completion.buffer`.
    #[inline(always)]
    pub(super) fn send(&mut self, cx: &mut PortContext<'_>, completion: Completion) {
        let Message { peer, priority, len, .. } = completion.message;
        match self.find_eager_flow(cx, Channel::Application, peer, priority, len) {
            Some(flow) => {
                let body = Body::Eager(&*completion.buffer);
                send_record(cx.tx, flow, Channel::Application, &completion.message, body, Tracking::Counted);
                cx.io.flows.track_record(flow, UnackedRecord::Send(completion));
            }
            None => _ = self.post_send(cx, completion, Owner::Application),
        }
    }

    /// Sends a copy of `bytes` with no completion.
    #[inline(always)]
    pub(super) fn inject(
        &mut self,
        cx: &mut PortContext<'_>,
        channel: Channel,
        envelope: Envelope,
        bytes: &[u8],
    ) -> Result<()> {
        cx.check_send(envelope.to, bytes.len())?;
        let Some(flow) = self.find_eager_flow(cx, channel, envelope.to, envelope.priority, bytes.len())
        else {
            let message = Message::from_envelope(envelope, bytes.len());
            return self.inject_by_rendezvous(cx, channel, message, bytes);
        };
        let message = Message::from_envelope(envelope, bytes.len());
        send_record(cx.tx, flow, channel, &message, Body::Eager(bytes), Tracking::LossOnly);
        Ok(())
    }

    /// Sends a group message: as the eager `segments` if there are any and the peer allows them, and otherwise as the
    /// single message `unsegmented`.
    pub(super) fn send_group_message(
        &mut self,
        cx: &mut PortContext<'_>,
        unsegmented: (Envelope, &[u8]),
        segments: &[(Envelope, &[u8])],
    ) -> Result<()> {
        const CHANNEL: Channel = Channel::GroupMessage;
        let (envelope, bytes) = unsegmented;
        cx.check_send(envelope.to, bytes.len())?;
        if let Some(fault) = cx.io.injections.find_group_message_loss(envelope.to) {
            return Err(fault.into());
        }
        let records = if segments.is_empty() { &[unsegmented] } else { segments };
        let first_len = records[0].1.len();
        let Some(flow) = self.find_eager_flow(cx, CHANNEL, envelope.to, envelope.priority, first_len) else {
            let message = Message::from_envelope(envelope, bytes.len());
            return self.inject_by_rendezvous(cx, CHANNEL, message, bytes);
        };
        for &(envelope, bytes) in records {
            let message = Message::from_envelope(envelope, bytes.len());
            send_record(cx.tx, flow, CHANNEL, &message, Body::Eager(bytes), Tracking::Counted);
            cx.io.flows.track_record(flow, UnackedRecord::GroupMessage);
        }
        cx.io.injections.add_pending(envelope.to, CHANNEL, records.len());
        Ok(())
    }

    /// Returns the flow on which a message of `len` bytes can be sent eagerly now.
    #[inline(always)]
    fn find_eager_flow(
        &self,
        cx: &mut PortContext<'_>,
        channel: Channel,
        peer: PortAddr,
        priority: Priority,
        len: usize,
    ) -> Option<PortFlow> {
        let flow = match cx.io.flows.find_cached(peer, priority) {
            Some(flow) if len <= MAX_EAGER => flow,
            _ => self.find_eager_flow_slow_path(cx, channel, peer, priority, len)?,
        };
        (!cx.tx.flows.get(flow.id).is_backlogged()).then_some(flow)
    }

    #[inline(never)]
    fn find_eager_flow_slow_path(
        &self,
        cx: &mut PortContext<'_>,
        channel: Channel,
        peer: PortAddr,
        priority: Priority,
        len: usize,
    ) -> Option<PortFlow> {
        if cx.io.control.needs_rendezvous(channel, peer, len) || self.deferred.contains_key(&(peer, priority))
        {
            return None;
        }
        let flow = cx.io.flows.find_or_open_record_flow(cx.tx, peer, priority);
        if !cx.io.control.is_throttled_by(peer) {
            cx.io.flows.set_cached(peer, priority, flow);
        }
        Some(flow)
    }

    /// Sends a copy of `bytes` by rendezvous. A message that needs no rendezvous gets here only if its flow is
    /// backlogged, and fails with [`Error::Full`].
    #[inline(never)]
    fn inject_by_rendezvous(
        &mut self,
        cx: &mut PortContext<'_>,
        channel: Channel,
        message: Message,
        bytes: &[u8],
    ) -> Result<()> {
        let is_limited_by_tokens = channel == Channel::Application && bytes.len() > MAX_EAGER;
        let limit =
            if is_limited_by_tokens { cx.io.completions.send_token_limit() } else { MAX_PENDING_INJECTIONS };
        if cx.io.injections.pending_count(message.peer, channel) >= limit
            || !cx.io.control.needs_rendezvous(channel, message.peer, bytes.len())
        {
            return Err(Error::Full(Resource::InjectionQueue));
        }
        let buffer = cx.tx.memory.allocator().allocate_copy(bytes)?;
        cx.io.injections.add_pending(message.peer, channel, 1);
        let completion = Completion::new(Operation::Send, message, buffer, 0);
        self.post_send(cx, completion, Owner::Injection(channel));
        Ok(())
    }

    /// Posts a request that sends `completion.buffer`.
    #[inline(never)]
    pub(super) fn post_send(
        &mut self,
        cx: &mut PortContext<'_>,
        completion: Completion,
        owner: Owner,
    ) -> RequestId {
        let id = cx.insert_request(completion, owner).id;
        self.submit_or_defer(cx, id);
        id
    }

    /// Submits the new send, put or get `id`, or defers it behind the earlier requests to its peer.
    pub(super) fn submit_or_defer(&mut self, cx: &mut PortContext<'_>, id: RequestId) {
        let Message { peer, priority, .. } = cx.io.requests.get_by_slot(id.slot()).completion.message;
        if self.deferred.contains_key(&(peer, priority)) || !try_submit(cx, id.slot()) {
            self.deferred.entry((peer, priority)).or_default().push_back(id);
            cx.io.flows.clear_cached();
            cx.shared.deferring_ports.insert(cx.io.flows.index());
        }
    }

    /// Submits the deferred requests that can now be submitted. Returns whether any remain.
    pub(super) fn submit_deferred(&mut self, cx: &mut PortContext<'_>) -> bool {
        self.deferred.retain(|_, queue| {
            // A request that is no longer queued has been aborted.
            let mut is_submitted =
                |id: &mut RequestId| !cx.io.requests.is_queued(*id) || try_submit(cx, id.slot());
            while queue.pop_front_if(&mut is_submitted).is_some() {}
            !queue.is_empty()
        });
        !self.deferred.is_empty()
    }

    /// Drops the queues of deferred requests to `peer`, all of which the caller aborts.
    pub(super) fn remove_deferred(&mut self, peer: PortAddr) {
        for priority in [Priority::Low, Priority::High] {
            self.deferred.remove(&(peer, priority));
        }
    }

    pub(super) fn release_idle_memory(&mut self) {
        self.deferred.shrink_to_fit();
    }
}

/// Submits the queued request in `slot`. Returns false if its flow is backlogged or too few sink keys are free.
fn try_submit(cx: &mut PortContext<'_>, slot: RequestSlot) -> bool {
    let request = cx.io.requests.get_by_slot(slot);
    let Message { peer, priority, .. } = request.completion.message;
    let flow = cx.io.flows.find_or_open_record_flow(cx.tx, peer, priority);
    let lacks_sink_keys =
        request.remote.is_some() && !cx.tx.memory.has_sink_capacity(rma::count_sinks(request));
    if cx.tx.flows.get(flow.id).is_backlogged() || lacks_sink_keys {
        return false;
    }
    request.stage = Stage::Submitted;
    match (request.completion.operation, request.remote) {
        (Operation::Put, Some(remote)) => rma::submit_put(cx, slot, flow.id, remote),
        (_, Some(remote)) => rma::submit_get(cx, slot, flow.id, remote),
        (_, None) => submit_send(cx, slot, flow),
    }
    true
}

fn submit_send(cx: &mut PortContext<'_>, slot: RequestSlot, flow: PortFlow) {
    let request = cx.io.requests.get_by_slot(slot);
    let (message, channel) = (request.completion.message, request.channel());
    if cx.io.control.needs_rendezvous(channel, message.peer, message.len) {
        request.stage = Stage::AwaitingClearToSend { chunk_index: 0 };
        let body =
            Body::ReadyToSend(ReadyToSend { request: request.id, is_confirmed: request.needs_confirmation });
        return send_record(cx.tx, flow, channel, &message, body, Tracking::None);
    }
    let bytes = &*request.completion.buffer;
    let body =
        if request.needs_confirmation { Body::ConfirmedEager(request.id, bytes) } else { Body::Eager(bytes) };
    send_record(cx.tx, flow, channel, &message, body, Tracking::Counted);
    cx.io.flows.track_record(flow, UnackedRecord::Request(slot));
    request.add_reference();
}
