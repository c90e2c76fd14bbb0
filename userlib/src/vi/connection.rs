//! The state machine of one VI's connection: its handshake, its endpoint and flow in the engine, and their release.

use std::time::Duration;

use lanai_protocol::{Deadline, MacAddr, Time};
use lanai_transport::cm::{CmMessage, CmMessageKind};
use lanai_transport::record::MAX_RECORD_PAYLOAD;
use lanai_transport::{AccessFlags, Cause, Endpoint, FlowId, ViIndex, work};

use super::attributes::{Discriminator, Reliability, State, ViAttributes};
use super::cm::message::{RemoteVi, build_message, open_manager_flow, send_message};
use crate::context::TxContext;
use crate::error::{Error, Result};
use crate::fault::Fault;
use crate::flow::route::{FlowOwner, Route};

pub(super) const PEER_CONNECT_OPERATION: &str = "peer-to-peer connect";

/// The progress of a VI's connection attempt.
#[derive(Default)]
pub(super) enum ConnectAttempt {
    #[default]
    None,
    /// A request has been sent to a listener.
    Client,
    /// A peer-to-peer request has been sent, and the VI waits for the peer's request or acceptance.
    Peer { local: Discriminator, remote: Discriminator, deadline: Deadline, timeout: Duration },
    /// The attempt has ended, and the caller has not taken the result.
    Finished(Result<()>),
}

/// A VI's current or last connection.
pub(super) struct Connection {
    index: ViIndex,
    attributes: ViAttributes,
    state: State,
    /// The local endpoint. Each connection has a new generation.
    endpoint: Endpoint,
    peer: MacAddr,
    /// Whether the engine accepts packets for `endpoint` and has been passed the pending receives.
    is_bound: bool,
    flow: Option<FlowId>,
    /// Number of `Unbound` and `FlowClosed` events that must arrive before the queues can be flushed.
    pending_release_count: u8,
    attempt: ConnectAttempt,
    /// The peer's endpoint, until either end has sent a disconnect message.
    remote_endpoint: Option<Endpoint>,
    remote_attributes: Option<ViAttributes>,
}

impl Connection {
    pub(super) fn new(index: ViIndex, attributes: ViAttributes) -> Connection {
        Connection {
            index,
            attributes,
            state: State::Idle,
            endpoint: Endpoint::default(),
            peer: MacAddr::default(),
            is_bound: false,
            flow: None,
            pending_release_count: 0,
            attempt: ConnectAttempt::None,
            remote_endpoint: None,
            remote_attributes: None,
        }
    }

    #[inline]
    pub(super) fn index(&self) -> ViIndex {
        self.index
    }

    #[inline]
    pub(super) fn attributes(&self) -> &ViAttributes {
        &self.attributes
    }

    #[inline]
    pub(super) fn state(&self) -> State {
        self.state
    }

    #[inline]
    pub(super) fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    pub(super) fn peer(&self) -> MacAddr {
        self.peer
    }

    #[inline]
    pub(super) fn is_bound(&self) -> bool {
        self.is_bound
    }

    #[inline]
    pub(super) fn flow(&self) -> Option<FlowId> {
        self.flow
    }

    pub(super) fn attempt(&self) -> &ConnectAttempt {
        &self.attempt
    }

    pub(super) fn remote_attributes(&self) -> Option<ViAttributes> {
        self.remote_attributes
    }

    pub(super) fn has_pending_releases(&self) -> bool {
        self.pending_release_count != 0
    }

    #[inline]
    pub(super) fn is_reliable(&self) -> bool {
        self.attributes.reliability != Reliability::Unreliable
    }

    /// Returns the maximum length of a message that is sent as a record, inside a work entry.
    #[inline(always)]
    pub(super) fn max_record_len(&self) -> usize {
        MAX_RECORD_PAYLOAD.min(self.attributes.max_message_len)
    }

    #[inline]
    pub(super) fn build_fault(&self, cause: Cause) -> Fault {
        Fault { peer: self.peer, cause }
    }

    /// Builds a CM message from this VI to the peer's endpoint `target`.
    pub(super) fn build_message(&self, kind: CmMessageKind, target: Endpoint) -> CmMessage {
        build_message(kind, self.endpoint, target, &self.attributes)
    }

    /// Changes the attributes. The reliability and the maximum message length can change only while the VI is idle.
    pub(super) fn set_attributes(&mut self, tx: &mut TxContext, attributes: ViAttributes) -> Result<()> {
        let changes_negotiated_attribute = self.attributes.reliability != attributes.reliability
            || self.attributes.max_message_len != attributes.max_message_len;
        if self.state != State::Idle && changes_negotiated_attribute {
            return Err(Error::State(self.state));
        }
        self.attributes = attributes;
        if self.is_bound {
            self.post_binding(tx);
        }
        if let Some(flow) = self.flow {
            tx.channel.post(work::SetQos { flow, service: attributes.service });
        }
        Ok(())
    }

    fn post_binding(&self, tx: &mut TxContext) {
        let Connection { attributes, endpoint, peer, .. } = *self;
        let access = AccessFlags::new(attributes.rdma_read, attributes.rdma_write);
        let is_reliable = self.is_reliable();
        tx.memory.set_read_tag(endpoint, attributes.rdma_read.then_some(attributes.tag));
        tx.channel.post(work::BindVi { vi: endpoint, tag: attributes.tag.0, peer, access, is_reliable });
    }

    /// Binds the new `endpoint`, which accepts packets from `peer`.
    pub(super) fn bind(&mut self, tx: &mut TxContext, endpoint: Endpoint, peer: MacAddr) {
        self.endpoint = endpoint;
        self.peer = peer;
        self.state = State::Pending;
        self.is_bound = true;
        self.remote_endpoint = None;
        self.post_binding(tx);
    }

    /// Sends the connection request of a bound VI from the discriminator `local` to `remote`.
    pub(super) fn start_attempt(
        &mut self,
        tx: &mut TxContext,
        local: &Discriminator,
        remote: &Discriminator,
        attempt: ConnectAttempt,
    ) {
        let kind = match attempt {
            ConnectAttempt::Client => CmMessageKind::Request,
            _ => CmMessageKind::PeerRequest,
        };
        let request = self.build_message(kind, Endpoint::default());
        send_message(tx, self.peer, request.with_discriminators(&local.0, &remote.0));
        self.attempt = attempt;
    }

    /// Connects a bound VI to `remote`.
    fn establish(&mut self, tx: &mut TxContext, remote: &RemoteVi) {
        let route = Route { source: self.endpoint, peer: self.peer, target: remote.endpoint, lane: 0 };
        let (owner, service) = (FlowOwner::Vi(self.endpoint), self.attributes.service);
        self.flow = Some(tx.flows.open(&mut tx.channel, route, owner, service, self.is_reliable()));
        self.state = State::Connected;
        self.remote_endpoint = Some(remote.endpoint);
        self.remote_attributes = Some(remote.attributes);
        self.attempt = ConnectAttempt::Finished(Ok(()));
        tx.wait.mark_changed();
    }

    /// Connects a bound VI to `remote`, and sends it an accept message.
    pub(super) fn accept(&mut self, tx: &mut TxContext, remote: &RemoteVi) {
        self.establish(tx, remote);
        send_message(tx, self.peer, self.build_message(CmMessageKind::Accept, remote.endpoint));
    }

    /// Handles an accept message. Returns false if the VI neither waits for one nor is connected to `sender`.
    pub(super) fn handle_accept(&mut self, tx: &mut TxContext, sender: &RemoteVi) -> bool {
        if self.state == State::Pending {
            self.establish(tx, sender);
        } else if self.remote_endpoint == Some(sender.endpoint) {
            self.remote_attributes = Some(sender.attributes);
        } else {
            return false;
        }
        true
    }

    /// Records a disconnect message. Returns the connection's flow, or `None` if `sender` is not the peer's endpoint.
    pub(super) fn handle_disconnect(&mut self, sender: Endpoint) -> Option<FlowId> {
        self.remote_endpoint.take_if(|remote| *remote == sender).and(self.flow)
    }

    /// Ends the connection attempt with `error`, or with no result for `None`.
    pub(super) fn end_attempt(&mut self, error: Option<Error>) {
        self.attempt = error.map_or(ConnectAttempt::None, |error| ConnectAttempt::Finished(Err(error)));
    }

    /// Returns [`Error::Timeout`] if the deadline of a peer-to-peer attempt has passed.
    pub(super) fn check_attempt_deadline(&mut self, now: Time) -> Result<()> {
        if let ConnectAttempt::Peer { ref mut deadline, timeout, .. } = self.attempt
            && deadline.has_expired(now)
        {
            return Err(Error::Timeout { operation: PEER_CONNECT_OPERATION, timeout });
        }
        Ok(())
    }

    /// Takes the result of the connection attempt, or returns `None` while the attempt is in progress.
    pub(super) fn take_attempt_result(&mut self) -> Option<Result<()>> {
        if matches!(self.attempt, ConnectAttempt::Client | ConnectAttempt::Peer { .. }) {
            return None;
        }
        Some(match (std::mem::take(&mut self.attempt), self.state) {
            (ConnectAttempt::Finished(result), _) => result,
            (_, State::Connected) => Ok(()),
            (_, state) => Err(Error::State(state)),
        })
    }

    /// Probes the peer of a bound VI. Without probes, an idle connection would never detect a lost peer.
    pub(super) fn probe_peer(&self, tx: &mut TxContext) {
        let flow = match self.flow {
            _ if !self.is_bound => return,
            Some(flow) if self.is_reliable() => flow,
            // The peer of a peer-to-peer attempt may not have started yet.
            _ if matches!(self.attempt, ConnectAttempt::Peer { .. }) => return,
            _ => open_manager_flow(tx, self.peer),
        };
        tx.probe_if_idle(flow);
    }

    /// Sends a disconnect message for the local `cause`, unless the peer is unreachable or already knows.
    pub(super) fn send_disconnect(&mut self, tx: &mut TxContext, cause: Cause, is_receive_fault: bool) {
        let Some(remote) = self.remote_endpoint.take() else { return };
        let remote_cause = match cause {
            _ if tx.channel.has_failed() => return,
            Cause::Unreachable | Cause::PeerGone | Cause::Closed | Cause::RemoteLength => return,
            Cause::NoReceive | Cause::RemoteProtection => cause,
            Cause::Length if is_receive_fault => Cause::RemoteLength,
            _ => Cause::Closed,
        };
        let mut message = self.build_message(CmMessageKind::Disconnect, remote);
        message.cause = (remote_cause as u32).into();
        send_message(tx, self.peer, message);
    }

    /// Enters `state`, and asks the engine to unbind the endpoint and to close the flow with `cause`.
    pub(super) fn request_release(&mut self, tx: &mut TxContext, state: State, cause: Cause) {
        self.state = state;
        if std::mem::take(&mut self.is_bound) {
            self.pending_release_count += 1;
            tx.memory.unbind_endpoint(&mut tx.channel, self.endpoint);
        }
        if let Some(flow) = self.flow.take() {
            self.pending_release_count += 1;
            tx.close_flow(flow, cause);
        }
    }

    /// Records the engine's confirmation of one release.
    pub(super) fn confirm_release(&mut self) {
        self.pending_release_count = self.pending_release_count.saturating_sub(1);
    }
}
