//! The connection manager: it queues requests for listeners, and applies incoming CM messages to VIs.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use lanai_hal::Span;
use lanai_protocol::MacAddr;
use lanai_transport::cm::{CmMessage, CmMessageKind};
use lanai_transport::{Cause, Endpoint};
use rustc_hash::FxHashMap;
use zerocopy::FromBytes;

use super::message::{RemoteVi, build_message, decode_attributes, send_message, send_rejection, send_reply};
use crate::context::TxContext;
use crate::error::{EndpointName, Error, Result};
use crate::vi::attributes::{Discriminator, State, ViAddr};
use crate::vi::connection::{ConnectAttempt, Connection};
use crate::vi::table::ViTable;

/// Maximum number of queued requests on one listener. Further requests are rejected.
const MAX_LISTENER_BACKLOG: usize = 4096;

#[derive(Default)]
pub(crate) struct ConnectionManager {
    /// The clients that wait on each listener, oldest first.
    listeners: FxHashMap<Discriminator, VecDeque<RemoteVi>>,
}

impl ConnectionManager {
    pub(in crate::vi) fn add_listener(&mut self, discriminator: Discriminator) -> Result<()> {
        match self.listeners.entry(discriminator) {
            Entry::Occupied(entry) => Err(Error::InUse(EndpointName::Listener(entry.key().clone()))),
            Entry::Vacant(entry) => {
                entry.insert(VecDeque::new());
                Ok(())
            }
        }
    }

    /// Removes a listener, and sends its queued clients a `NoMatch` reply.
    pub(in crate::vi) fn remove_listener(&mut self, tx: &mut TxContext, discriminator: &Discriminator) {
        for client in self.listeners.remove(discriminator).into_iter().flatten() {
            send_rejection(tx, client.address.node, CmMessageKind::NoMatch, client.endpoint);
        }
    }

    /// Removes the oldest request of a listener.
    pub(in crate::vi) fn take_request(&mut self, discriminator: &Discriminator) -> Option<RemoteVi> {
        self.listeners.get_mut(discriminator)?.pop_front()
    }

    /// Handles a datagram from the connection manager of `peer`. A malformed or stale message is dropped.
    pub(crate) fn handle_message(
        &mut self,
        tx: &mut TxContext,
        vis: &mut ViTable,
        peer: MacAddr,
        bytes: Span<'_>,
    ) {
        let Ok(message) = CmMessage::read_from_bytes(&bytes.to_vec()) else { return };
        let Some(kind) = CmMessageKind::from_repr(message.kind) else { return };
        let Some((source_name, target_name)) = message.discriminators() else { return };
        let sender = RemoteVi {
            address: ViAddr::new(peer, source_name),
            endpoint: Endpoint(message.source.get()),
            attributes: decode_attributes(&message),
        };
        match kind {
            CmMessageKind::Request => self.handle_request(tx, sender, &target_name.into()),
            CmMessageKind::PeerRequest => handle_peer_request(tx, vis, &sender, &target_name.into()),
            _ => handle_addressed_message(tx, vis, &sender, kind, &message),
        }
    }

    fn handle_request(&mut self, tx: &mut TxContext, client: RemoteVi, discriminator: &Discriminator) {
        let rejection = match self.listeners.get_mut(discriminator) {
            Some(backlog) if backlog.len() < MAX_LISTENER_BACKLOG => return backlog.push_back(client),
            Some(_) => CmMessageKind::Reject,
            None => CmMessageKind::NoMatch,
        };
        send_rejection(tx, client.address.node, rejection, client.endpoint);
    }
}

/// Handles the failure of a flow to the connection manager of `peer`.
pub(crate) fn handle_manager_failure(tx: &mut TxContext, vis: &mut ViTable, peer: MacAddr, cause: Cause) {
    vis.for_each(tx, |vi, cx| {
        if vi.connection().peer() == peer {
            vi.handle_manager_failure(cx, cause);
        }
    });
}

/// Connects `sender` to the VI that waits for it under the name `local_name`.
fn handle_peer_request(tx: &mut TxContext, vis: &mut ViTable, sender: &RemoteVi, local_name: &Discriminator) {
    let peer = sender.address.node;
    let is_counterpart = |connection: &&Connection| {
        let ConnectAttempt::Peer { local, remote, .. } = connection.attempt() else { return false };
        let is_sender = peer == tx.mac && sender.endpoint == connection.endpoint();
        let names_match = local == local_name && *remote == sender.address.discriminator;
        names_match && connection.peer() == peer && !is_sender
    };
    // If no VI waits yet, the request that it sends later makes the connection.
    let Some(index) = vis.iter_connections().find(is_counterpart).map(Connection::index) else { return };
    let (vi, mut cx) = vis.borrow(tx, index);
    match vi.connection().attributes().find_mismatch(&sender.attributes) {
        None => vi.connection_mut().accept(cx.tx, sender),
        Some(mismatch) => {
            let reply = vi.connection().build_message(CmMessageKind::Mismatch, sender.endpoint);
            send_message(cx.tx, peer, reply);
            vi.abort_attempt(&mut cx, Error::Mismatch(mismatch));
        }
    }
}

/// Handles a reply or a disconnect message, which identifies its target VI by endpoint.
fn handle_addressed_message(
    tx: &mut TxContext,
    vis: &mut ViTable,
    sender: &RemoteVi,
    kind: CmMessageKind,
    message: &CmMessage,
) {
    let (peer, target) = (sender.address.node, Endpoint(message.target.get()));
    if let Some((vi, mut cx)) = vis.find(tx, target).filter(|(vi, _)| vi.connection().peer() == peer) {
        let is_pending = vi.connection().state() == State::Pending;
        match kind {
            CmMessageKind::Accept if vi.connection_mut().handle_accept(cx.tx, sender) => return,
            CmMessageKind::Reject if is_pending => vi.abort_attempt(&mut cx, Error::Rejected(peer)),
            CmMessageKind::NoMatch if is_pending => vi.abort_attempt(&mut cx, Error::NoMatch(peer)),
            CmMessageKind::Mismatch if is_pending => {
                if let Some(mismatch) = vi.connection().attributes().find_mismatch(&sender.attributes) {
                    vi.abort_attempt(&mut cx, Error::Mismatch(mismatch));
                }
            }
            CmMessageKind::Disconnect => {
                let cause = Cause::from_repr(message.cause.get()).unwrap_or(Cause::Closed);
                vi.handle_disconnect(&mut cx, sender.endpoint, cause);
            }
            _ => {}
        }
    }
    if kind == CmMessageKind::Accept {
        // The local VI has aborted its attempt, so the sender must drop its half of the connection.
        let reply = build_message(CmMessageKind::Disconnect, target, sender.endpoint, &sender.attributes);
        send_reply(tx, peer, reply);
    }
}
