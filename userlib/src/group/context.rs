//! The state that all of a group's components read: its port, members, topology and failure.

use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, OnceLock};

use lanai_hal::Runtime;
use rustc_hash::FxBuildHasher;

use super::error::{AdapterFailure, GroupError, GroupResult};
use super::members::MemberTable;
use super::selection::Topology;
use crate::{Envelope, Error, Fault, Filter, Port, PortAddr};

/// Immutable after group creation, except that the failure is set once.
pub(super) struct GroupContext {
    port: Arc<Port>,
    /// The context ID of the group's messages, on the port's internal channels.
    id: u32,
    members: MemberTable,
    topology: Topology,
    failure: OnceLock<GroupError>,
}

fn derive_group_id(seed: impl Hash) -> u32 {
    (FxBuildHasher.hash_one(seed) >> 32) as u32
}

impl GroupContext {
    /// Creates the context for the bootstrap, with one cluster and no offload. The ID depends only on `members`.
    pub(super) fn new(port: Port, members: MemberTable) -> GroupContext {
        GroupContext {
            port: Arc::new(port),
            id: derive_group_id(members.addresses()),
            topology: Topology::flat(members.size()),
            members,
            failure: OnceLock::new(),
        }
    }

    /// Returns a context on the same port with `topology`, and with an ID derived from this one and `id_seed`.
    pub(super) fn derive(&self, topology: Topology, id_seed: impl Hash) -> GroupContext {
        GroupContext {
            port: self.port.clone(),
            id: derive_group_id((self.id, id_seed)),
            members: self.members.clone(),
            topology,
            failure: OnceLock::new(),
        }
    }

    pub(super) fn disable_offload(&mut self) {
        self.topology.can_offload = false;
    }

    pub(super) fn port(&self) -> &Port {
        &self.port
    }

    pub(super) fn runtime(&self) -> &Runtime {
        self.port.adapter().runtime()
    }

    pub(super) fn id(&self) -> u32 {
        self.id
    }

    pub(super) fn members(&self) -> &MemberTable {
        &self.members
    }

    pub(super) fn rank(&self) -> usize {
        self.members.local_rank()
    }

    pub(super) fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Returns whether the path to `rank` crosses a WAN link.
    pub(super) fn is_in_remote_cluster(&self, rank: usize) -> bool {
        self.topology.layout.cluster_of(rank) != self.topology.layout.cluster_of(self.rank())
    }

    /// Returns an envelope with the group's context ID.
    pub(super) fn build_envelope(&self, destination: PortAddr, tag: u64) -> Envelope {
        Envelope { context_id: self.id, ..Envelope::new(destination, tag) }
    }

    /// Returns a filter that matches any message with the group's context ID.
    pub(super) fn build_wildcard_filter(&self) -> Filter {
        Filter { context_id: self.id, ..Filter::ANY }
    }

    /// Returns a rank to which a point-to-point message may have been lost.
    pub(super) fn find_message_loss(&self) -> Option<(usize, Fault)> {
        let (peer, cause) = self.port.find_group_message_loss()?;
        Some((self.members.rank_of(peer)?, Fault { peer: peer.node, cause }))
    }

    /// Returns the error that closed the group, if there is one.
    pub(super) fn check_open(&self) -> GroupResult {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Records `error` as the group's failure. Returns false if the group has already failed.
    pub(super) fn record_failure(&self, error: &GroupError) -> bool {
        self.failure.set(error.clone()).is_ok()
    }
}

// `Error` contains `GroupError`, so the conversions are here to keep the two error modules free of a cycle.

impl From<GroupError> for Error {
    fn from(error: GroupError) -> Error {
        Error::Group(Box::new(error))
    }
}

impl From<Error> for GroupError {
    fn from(error: Error) -> GroupError {
        GroupError::Adapter(AdapterFailure::new(error))
    }
}
