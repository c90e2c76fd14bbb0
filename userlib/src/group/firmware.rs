//! Requests to the collective offload in the local NIC's firmware.

use std::time::Duration;

use lanai_transport::collective::offload::{
    MAX_CHUNK_LEN, MemberEntry, NO_VALUE, OffloadHeader, OffloadOpcode,
};
use lanai_transport::collective::{MessageTag, MessageType, Operation};
use zerocopy::IntoBytes;

use super::context::GroupContext;
use super::selection::build_call;
use crate::port::Channel;
use crate::{Envelope, Filter, PortAddr, Result};

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(20);
/// The maximum time for which a leaving member waits until its firmware has delivered its messages.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(10);
/// The tag of requests that belong to no call. Its site is the host, so it differs from that of any offloaded call.
const CONTROL_TAG: MessageTag = MessageTag {
    call_index: 0,
    sequence: 0,
    message_type: MessageType::Response,
    call: build_call(Operation::Barrier, 0, 0),
};

/// Decodes the payload of a response. Returns `None` for [`NO_VALUE`] and for a truncated payload.
pub(super) fn parse_response(payload: &[u8]) -> Option<u32> {
    payload.first_chunk().map(|bytes| u32::from_le_bytes(*bytes)).filter(|value| *value != NO_VALUE)
}

/// Sends one group's requests to the firmware.
#[derive(Clone, Copy)]
pub(super) struct FirmwareClient<'a> {
    context: &'a GroupContext,
}

impl<'a> FirmwareClient<'a> {
    pub(super) fn new(context: &'a GroupContext) -> FirmwareClient<'a> {
        FirmwareClient { context }
    }

    pub(super) fn address(self) -> PortAddr {
        PortAddr { port: PortAddr::OFFLOAD_PORT, ..self.context.port().address() }
    }

    pub(super) fn build_header(self, tag: MessageTag, chunk_index: u32) -> OffloadHeader {
        OffloadHeader {
            source_rank: (self.context.rank() as u16).into(),
            group_id: self.context.id().into(),
            chunk_index: chunk_index.into(),
            tag: tag.to_words().map(Into::into),
            ..OffloadHeader::default()
        }
    }

    /// Sends a request without waiting for a response.
    pub(super) fn send_request(
        self,
        opcode: OffloadOpcode,
        header: OffloadHeader,
        payload: &[u8],
    ) -> Result<()> {
        let message = [OffloadHeader { opcode: opcode as u8, ..header }.as_bytes(), payload].concat();
        self.context.port().inject_on_channel(Channel::Collective, Envelope::new(self.address(), 0), &message)
    }

    /// Sends a request that belongs to no call, and waits for its response.
    fn execute_request(self, opcode: OffloadOpcode, payload: &[u8]) -> Result<Option<u32>> {
        // In these requests the `chunk_index` field carries the group size.
        let group_size = self.context.members().size() as u32;
        self.send_request(opcode, self.build_header(CONTROL_TAG, group_size), payload)?;
        let [tag, _] = CONTROL_TAG.to_words();
        let filter = Filter { context_id: self.context.id(), ..Filter::tag(tag).from(self.address()) };
        let (_, response) =
            self.context.port().receive_vec_on_channel(Channel::Collective, filter, RESPONSE_TIMEOUT)?;
        Ok(parse_response(&response))
    }

    /// Returns the NIC's cluster, or `None` if the network has no timing model.
    pub(super) fn query_cluster(self) -> Result<Option<u32>> {
        self.execute_request(OffloadOpcode::QueryCluster, &[])
    }

    /// Sends the member table. Returns false if the firmware cannot hold another group.
    pub(super) fn join_group(self) -> Result<bool> {
        let layout = &self.context.topology().layout;
        let build_entry = |(rank, address): (usize, &PortAddr)| MemberEntry {
            node: address.node,
            cluster: (layout.cluster_of(rank) as u16).into(),
        };
        let entries: Vec<_> =
            self.context.members().addresses().iter().enumerate().map(build_entry).collect();
        for entries in entries.chunks(MAX_CHUNK_LEN / size_of::<MemberEntry>()) {
            if self.execute_request(OffloadOpcode::Join, entries.as_bytes())?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Ends the membership after the firmware has delivered its messages and retransmissions to other members.
    /// Closing the adapter earlier would drop them.
    pub(super) fn leave_group(self) {
        if !self.context.topology().can_offload {
            return;
        }
        let result =
            self.context.runtime().poll_for("completion of offloaded collectives", LEAVE_TIMEOUT, || {
                // If the request fails, the firmware is unreachable, so the wait ends.
                Ok(self.execute_request(OffloadOpcode::Leave, &[]).unwrap_or(Some(0)))
            });
        if let Err(error) = result {
            log::debug!("rank {} aborts its offload membership: {error}", self.context.rank());
            self.abort_group();
        }
    }

    /// Ends the membership immediately.
    pub(super) fn abort_group(self) {
        if self.context.topology().can_offload {
            // If the request fails, the firmware has already lost the group's state.
            _ = self.send_request(OffloadOpcode::Abort, self.build_header(CONTROL_TAG, 0), &[]);
        }
    }
}
