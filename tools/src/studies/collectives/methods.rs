//! The cluster, the calls and the implementations that the collectives study compares.

use lanai_firmware::cluster::Cluster;
use lanai_userlib::GroupOptions;
use lanai_userlib::group::{Algorithm, Operation, Site};

use crate::error::{CommandError, Result};
use crate::studies::collective_trial::Trial;

/// An operation and its size in bytes.
pub(super) type Call = (Operation, usize);

pub(super) const BROADCAST_1_KIB: Call = (Operation::Broadcast, 1024);
pub(super) const BARRIER: Call = (Operation::Barrier, 0);
pub(super) const CALLS: [Call; 6] = [
    BROADCAST_1_KIB,
    (Operation::Broadcast, 8),
    (Operation::Broadcast, 32 << 10),
    BARRIER,
    (Operation::Reduce, 8),
    (Operation::AllGather, 64),
];

/// An implementation of the collectives.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Method {
    pub(super) name: &'static str,
    pub(super) algorithm: Algorithm,
    /// Whether the algorithm runs on the host or on the NIC.
    pub(super) site: Site,
    is_synchronizing: bool,
}

pub(super) const HOST_TREE: Method = Method::new("host tree", Algorithm::Tree, Site::Host);
pub(super) const NIC_TREE: Method = Method::new("NIC tree", Algorithm::Tree, Site::Card);
pub(super) const MULTICAST: Method = Method::new("multicast", Algorithm::Multicast, Site::Card);
pub(super) const METHODS: [Method; 7] = [
    Method::new("separate sends", Algorithm::Direct, Site::Host),
    HOST_TREE,
    Method::new("host doubling", Algorithm::Doubling, Site::Host),
    NIC_TREE,
    Method::new("NIC doubling", Algorithm::Doubling, Site::Card),
    MULTICAST,
    Method { name: "multicast, confirmed", is_synchronizing: true, ..MULTICAST },
];

impl Method {
    const fn new(name: &'static str, algorithm: Algorithm, site: Site) -> Method {
        Method { name, algorithm, site, is_synchronizing: false }
    }

    pub(super) fn to_trial(self, (operation, size_bytes): Call) -> Trial {
        let (algorithm, site) = (Some(self.algorithm), Some(self.site));
        let options = GroupOptions { algorithm, site, confirm: self.is_synchronizing, ..Default::default() };
        Trial { operation, size_bytes, root: 0, options }
    }

    /// Returns whether the method has its own implementation of `operation`.
    pub(super) fn supports(self, operation: Operation) -> bool {
        match operation {
            Operation::AllGather => self.site == Site::Host,
            Operation::Barrier => !self.is_synchronizing,
            Operation::Broadcast => self.site == Site::Host || self.algorithm != Algorithm::Doubling,
            _ => self.algorithm != Algorithm::Doubling,
        }
    }
}

/// Returns a chain of three switches with links of `profile`, and at least `rank_count` nodes.
pub(super) fn build_cluster(profile: &str, rank_count: usize) -> Result<Cluster> {
    let network = format!("topology = 'chain:3x{}'\nprofile = '{profile}'", rank_count.div_ceil(3));
    format!("clock = 'virtual'\n[network]\n{network}").parse().map_err(CommandError::failed)
}
