//! Encoding, decoding and sending of CM messages.

use lanai_protocol::{Class, MacAddr};
use lanai_transport::cm::{CmMessage, CmMessageKind};
use lanai_transport::{AccessFlags, Endpoint, FlowId, Opcode};
use zerocopy::{FromZeros, IntoBytes};

use crate::context::TxContext;
use crate::flow::operation::Tracking;
use crate::flow::route::{FlowOwner, Route};
use crate::vi::attributes::{Reliability, ViAddr, ViAttributes};

/// The VI that sent a CM message.
pub(in crate::vi) struct RemoteVi {
    pub(in crate::vi) address: ViAddr,
    pub(in crate::vi) endpoint: Endpoint,
    pub(in crate::vi) attributes: ViAttributes,
}

/// Builds a message from the VI at `source`, which has `attributes`, to the VI at `target`.
pub(in crate::vi) fn build_message(
    kind: CmMessageKind,
    source: Endpoint,
    target: Endpoint,
    attributes: &ViAttributes,
) -> CmMessage {
    CmMessage {
        kind: kind as u8,
        reliability: attributes.reliability as u8,
        priority: attributes.service.class().priority(),
        access: AccessFlags::new(attributes.rdma_read, attributes.rdma_write).bits(),
        max_message_len: (attributes.max_message_len as u32).into(),
        source: source.0.into(),
        target: target.0.into(),
        ..CmMessage::new_zeroed()
    }
}

/// Returns the attributes of the VI that sent `message`. Attributes that are not transmitted have their defaults.
pub(super) fn decode_attributes(message: &CmMessage) -> ViAttributes {
    let access = AccessFlags::from_bits_retain(message.access);
    ViAttributes {
        reliability: Reliability::from_repr(message.reliability.into()).unwrap_or_default(),
        max_message_len: message.max_message_len.get() as usize,
        service: Class::from_priority(message.priority).into(),
        rdma_read: access.contains(AccessFlags::READ),
        rdma_write: access.contains(AccessFlags::WRITE),
        ..ViAttributes::default()
    }
}

/// Returns the flow to the connection manager of `peer`, and opens it if necessary.
pub(in crate::vi) fn open_manager_flow(tx: &mut TxContext, peer: MacAddr) -> FlowId {
    let route = Route::connection_manager(peer);
    tx.flows.find_or_open(&mut tx.channel, route, FlowOwner::ConnectionManager, Class::Control.into())
}

pub(in crate::vi) fn send_message(tx: &mut TxContext, peer: MacAddr, message: CmMessage) {
    let flow = open_manager_flow(tx, peer);
    let record = tx.append_record(flow, Opcode::Datagram, size_of::<CmMessage>(), Tracking::None);
    record.copy_from_slice(message.as_bytes());
    // A datagram holds exactly one message.
    tx.flush_staged();
}

/// Sends a reply that `peer` can trigger at any rate. The reply is dropped while the flow to `peer` is backlogged.
pub(super) fn send_reply(tx: &mut TxContext, peer: MacAddr, message: CmMessage) {
    let flow = open_manager_flow(tx, peer);
    if !tx.flows.get(flow).is_backlogged() {
        send_message(tx, peer, message);
    }
}

/// Sends the negative reply `kind` to the request from the VI at `requester` on `peer`.
pub(super) fn send_rejection(tx: &mut TxContext, peer: MacAddr, kind: CmMessageKind, requester: Endpoint) {
    send_reply(tx, peer, build_message(kind, Endpoint::default(), requester, &ViAttributes::default()));
}
