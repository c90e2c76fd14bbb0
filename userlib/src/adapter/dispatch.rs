//! Routes the engine's events, and the events that the memory registry and the flow table return, to VIs and ports.
//! This is the only place where control passes from a lower layer to a higher one.

use lanai_hal::Span;
use lanai_transport::{Cause, Counters, Endpoint, Entry, Event, FlowId, RawEntry, event};

use crate::context::TxContext;
use crate::fault::{EventError, EventResult};
use crate::flow::operation::CompletionAction;
use crate::flow::route::FlowOwner;
use crate::flow::state::Flow;
use crate::memory::registry::{ReleasedSink, SinkOwner};
use crate::port::state::PortState;
use crate::port::table::PortTable;
use crate::vi::cm::manager::{ConnectionManager, handle_manager_failure};
use crate::vi::context::ViContext;
use crate::vi::state::ViState;
use crate::vi::table::ViTable;

/// The engine's latest replies to the adapter's own requests.
#[derive(Default)]
pub(super) struct EngineReplies {
    /// Serial number of the last `Sync` request that the engine has processed.
    pub(super) sync_serial: u64,
    /// The counters at that time.
    pub(super) counters: Counters,
    /// The cause of the last failure of a ping flow.
    pub(super) ping_failure: Option<Cause>,
}

pub(super) struct Dispatcher<'a> {
    pub(super) tx: &'a mut TxContext,
    pub(super) vis: &'a mut ViTable,
    pub(super) connections: &'a mut ConnectionManager,
    pub(super) ports: &'a mut PortTable,
    pub(super) replies: &'a mut EngineReplies,
}

impl Dispatcher<'_> {
    /// Handles one event. The events of small messages bypass [`Event`], whose decoding costs a second branch table.
    #[inline(always)]
    pub(super) fn dispatch_event(&mut self, entry: RawEntry<Span<'_>>) -> EventResult {
        match entry.kind {
            event::Sent::KIND => self.handle_sent(entry.parse()?.0),
            event::PackedSend::KIND => {
                let (send, records) = entry.parse()?;
                self.handle_packed_send(send, records)
            }
            event::Datagram::KIND => {
                let (datagram, records) = entry.parse()?;
                self.handle_datagram(datagram, records);
                Ok(())
            }
            _ => self.decode_and_dispatch(entry),
        }
    }

    #[inline(never)]
    fn decode_and_dispatch(&mut self, entry: RawEntry<Span<'_>>) -> EventResult {
        let tx = &mut *self.tx;
        match Event::decode(entry)? {
            Event::Sent(sent) => self.handle_sent(sent)?,
            Event::FlowFailed(failure) => self.handle_flow_failed(failure)?,
            Event::FlowClosed(closed) => self.handle_flow_closed(closed.flow)?,
            Event::ReservationDenied(denial) => {
                tx.flows.handle_reservation_denied(denial.flow, denial.error)?
            }
            Event::ReadRequest(request) => tx.flows.handle_read_request(&mut tx.channel, &tx.memory, request),
            Event::ConfirmRequest(request) => {
                tx.flows.handle_confirm_request(&mut tx.channel, &tx.memory, request)
            }

            Event::WriteData(write, bytes) => tx.memory.handle_write_data(write.key, write.offset, bytes)?,
            Event::ReadComplete(read) => {
                let sink = tx.memory.handle_read_complete(read.key, read.error)?;
                self.route_released_sink(sink);
            }
            Event::KeyRevoked(revoked) => {
                let sink = tx.memory.handle_revoked(revoked.key)?;
                self.route_released_sink(sink);
            }

            Event::PackedSend(send, records) => self.handle_packed_send(send, records)?,
            Event::ReceiveData(data, bytes) => {
                let (vi, cx) = self.find_receiving_vi(data.vi)?;
                vi.handle_data(&cx, data.offset as usize, bytes)?;
            }
            Event::ReceiveComplete(message) => {
                let (vi, mut cx) = self.find_receiving_vi(message.vi)?;
                vi.handle_message(&mut cx, message)?;
            }
            Event::ViFailed(failure) => {
                // The engine reports the cause as the sender sees it.
                let cause = if failure.cause == Cause::RemoteLength { Cause::Length } else { failure.cause };
                self.notify_vi(failure.vi, |vi, cx| vi.break_connection(cx, cause));
            }
            Event::Unbound(unbound) => self.notify_vi(unbound.endpoint, ViState::handle_released),

            Event::Datagram(datagram, records) => self.handle_datagram(datagram, records),
            Event::PortControl(header, records) => self.ports.handle_control_records(tx, header, records),
            Event::RemoteWrite(write) => self.ports.handle_remote_write(tx, write),

            Event::Synced(synced) => {
                self.replies.sync_serial = synced.serial;
                self.replies.counters = synced.counters;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn handle_packed_send(&mut self, send: event::PackedSend, records: Span<'_>) -> EventResult {
        let (vi, mut cx) = self.find_receiving_vi(send.vi)?;
        vi.handle_records(&mut cx, records)
    }

    #[inline(always)]
    fn handle_datagram(&mut self, datagram: event::Datagram, payload: Span<'_>) {
        if datagram.target == Endpoint::MANAGER {
            self.connections.handle_message(self.tx, self.vis, datagram.peer, payload);
        } else {
            self.ports.handle_datagram(self.tx, datagram, payload);
        }
    }

    #[inline(always)]
    fn find_receiving_vi(&mut self, endpoint: Endpoint) -> EventResult<(&mut ViState, ViContext<'_>)> {
        self.vis.find(self.tx, endpoint).ok_or(EventError::UnknownVi { endpoint })
    }

    /// Calls `handler` for the VI of `endpoint`. An event for a port, or for an earlier connection, is ignored.
    #[inline(always)]
    fn notify_vi(&mut self, endpoint: Endpoint, handler: impl FnOnce(&mut ViState, &mut ViContext<'_>)) {
        if let Some((vi, mut cx)) = self.vis.find(self.tx, endpoint) {
            handler(vi, &mut cx);
        }
    }

    #[inline(always)]
    fn handle_sent(&mut self, event::Sent { flow, count }: event::Sent) -> EventResult {
        let mut acknowledgement = self.tx.flows.begin_acknowledgement(flow, count)?;
        let owner = acknowledgement.owner;
        while let Some(action) = self.tx.flows.pop_acknowledged(&mut acknowledgement) {
            match (action, owner) {
                (CompletionAction::None | CompletionAction::ReportLoss, _) => {}
                (CompletionAction::Count(count), FlowOwner::Vi(endpoint)) => {
                    self.notify_vi(endpoint, |vi, cx| vi.handle_acknowledged(cx, count));
                }
                (_, FlowOwner::Port(index, slot)) => {
                    let (_, mut cx) = self.ports.borrow(self.tx, index);
                    PortState::handle_operation_end(&mut cx, slot, action, None);
                }
                _ => {}
            }
        }
        if self.tx.flows.finish_acknowledgement(&mut self.tx.channel, &self.tx.memory, acknowledgement) {
            self.route_eviction(owner);
        }
        Ok(())
    }

    #[cold]
    fn handle_flow_failed(&mut self, failure: event::FlowFailed) -> EventResult {
        let Some(flow) = self.tx.flows.handle_failed(&mut self.tx.channel, &self.tx.memory, failure)? else {
            return Ok(());
        };
        let cause = failure.cause;
        match flow.owner {
            FlowOwner::Ping => self.replies.ping_failure = Some(cause),
            FlowOwner::ConnectionManager => handle_manager_failure(self.tx, self.vis, flow.route.peer, cause),
            FlowOwner::Vi(endpoint) => self.notify_vi(endpoint, |vi, cx| vi.break_connection(cx, cause)),
            FlowOwner::Port(index, _) => {
                let (port, mut cx) = self.ports.borrow(self.tx, index);
                port.handle_flow_failed(&mut cx, &flow, cause);
            }
        }
        Ok(())
    }

    #[cold]
    fn handle_flow_closed(&mut self, id: FlowId) -> EventResult {
        let flow = self.tx.flows.handle_closed(&mut self.tx.channel, &self.tx.memory, id)?;
        match flow.owner {
            FlowOwner::Ping | FlowOwner::ConnectionManager => {}
            // The VI fails its other descriptors when its teardown finishes.
            FlowOwner::Vi(endpoint) => self.notify_vi(endpoint, |vi, cx| {
                vi.handle_acknowledged(cx, flow.delivered_count);
                vi.handle_released(cx);
            }),
            FlowOwner::Port(index, slot) => {
                let (_, mut cx) = self.ports.borrow(self.tx, index);
                PortState::handle_flow_closed(&mut cx, slot, &flow);
            }
        }
        Ok(())
    }

    #[cold]
    fn route_eviction(&mut self, owner: FlowOwner) {
        if let FlowOwner::Port(index, _) = owner {
            PortState::handle_flow_evicted(&mut self.ports.borrow(self.tx, index).1);
        }
    }

    #[inline(never)]
    fn route_released_sink(&mut self, sink: Option<ReleasedSink>) {
        let Some(ReleasedSink { owner, key, cause }) = sink else { return };
        match owner {
            SinkOwner::Descriptor { vi, sequence } => {
                self.notify_vi(vi, |vi, cx| vi.handle_sink_released(cx, sequence, key, cause));
            }
            SinkOwner::Request { port, slot } => {
                let (_, mut cx) = self.ports.borrow(self.tx, port);
                PortState::handle_sink_released(&mut cx, slot, cause);
            }
        }
    }

    /// Closes the flows that have stayed idle, and tells their owners.
    pub(super) fn evict_idle_flows(&mut self) {
        for owner in self.tx.flows.evict_idle_flows(&mut self.tx.channel, &self.tx.memory) {
            self.route_eviction(owner);
        }
    }

    /// Fails every operation after a device failure, by generating the events that the stopped engine cannot post.
    #[cold]
    pub(super) fn fail_all_operations(&mut self) -> EventResult {
        self.vis.for_each(self.tx, ViState::handle_device_failure);
        self.ports.handle_device_failure(self.tx);
        for key in self.tx.memory.collect_keys() {
            self.tx.memory.revoke_key(&mut self.tx.channel, key, Cause::DeviceLost);
            let sink = self.tx.memory.handle_revoked(key)?;
            self.route_released_sink(sink);
        }
        for flow in Vec::from_iter(self.tx.flows.iter().map(Flow::id)) {
            self.tx.close_flow(flow, Cause::DeviceLost);
            self.handle_flow_closed(flow)?;
        }
        self.vis.for_each(self.tx, ViState::force_release);
        self.tx.wait.mark_changed();
        Ok(())
    }
}
