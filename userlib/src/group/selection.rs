//! Algorithm and site selection. The inputs are equal on all members, so all make the same choice.

use lanai_transport::collective::Algorithm::{self, Direct, Doubling, Multicast, Ring, Tree, TwoLayer};
use lanai_transport::collective::Operation::{self, *};
use lanai_transport::collective::{Call, ClusterLayout, Reduction, Site};

use super::options::GroupOptions;

/// The minimum group size for offload. Below it, the round trip to the firmware costs more than it saves.
const MIN_OFFLOAD_GROUP_SIZE: usize = 4;
/// The maximum length in bytes of an offloaded reduction, since a NIC's processor is slow at arithmetic.
const MAX_OFFLOAD_REDUCE_LEN: usize = 256;
/// The length in bytes up to which latency dominates the cost of a message. Above it, bandwidth does.
const MAX_LATENCY_BOUND_LEN: usize = 8 << 10;
/// The maximum block length in bytes for Bruck's all-to-all, which forwards blocks to save messages.
const MAX_BRUCK_BLOCK_LEN: usize = 256;
/// The minimum group size for Bruck's all-to-all.
const MIN_BRUCK_GROUP_SIZE: usize = 8;
/// The group size from which multicast gives the fastest offloaded barrier on a network with a timing model.
const MIN_MULTICAST_GROUP_SIZE: usize = 16;

/// The properties of the network between a group's members.
pub(super) struct Topology {
    pub(super) layout: ClusterLayout,
    /// Whether the firmware of every member has joined the group.
    pub(super) can_offload: bool,
    /// Whether the network has a timing model.
    pub(super) has_timing_model: bool,
}

impl Topology {
    /// Returns a topology of `size` members in one cluster, without offload.
    pub(super) fn flat(size: usize) -> Topology {
        Topology { layout: ClusterLayout::new(vec![0; size]), can_offload: false, has_timing_model: false }
    }

    fn has_wan_links(&self) -> bool {
        self.layout.clusters().len() > 1
    }
}

/// Returns a call whose algorithm, site and confirmation flag the executor has yet to select.
pub(super) const fn build_call(operation: Operation, root: usize, len: usize) -> Call {
    let reduction = Reduction::NONE;
    Call { operation, algorithm: Direct, site: Site::Host, root, len, reduction, confirm: false }
}

/// Returns `call` with its algorithm and site set.
pub(super) fn select_implementation(call: Call, options: &GroupOptions, topology: &Topology) -> Call {
    let site = match (options.site, options.algorithm) {
        _ if !topology.can_offload || !call.is_offloadable() => Site::Host,
        (Some(site), _) => site,
        (None, Some(Multicast)) => Site::Card,
        (None, Some(_)) => Site::Host,
        (None, None) => select_site(&call, topology),
    };
    let algorithm = options.algorithm.unwrap_or_else(|| select_algorithm(&call, site, topology));
    Call { site, algorithm, ..call }.to_supported()
}

fn select_site(call: &Call, topology: &Topology) -> Site {
    let max_len = match call.operation {
        Broadcast if topology.has_timing_model => usize::MAX,
        // Without a timing model a host sends a large message with one copy, which is faster than many chunks.
        Broadcast => MAX_LATENCY_BOUND_LEN,
        _ => MAX_OFFLOAD_REDUCE_LEN,
    };
    let is_offload_faster =
        topology.layout.size() >= MIN_OFFLOAD_GROUP_SIZE && !topology.has_wan_links() && call.len <= max_len;
    if is_offload_faster { Site::Card } else { Site::Host }
}

fn select_algorithm(call: &Call, site: Site, topology: &Topology) -> Algorithm {
    let size = topology.layout.size();
    let is_latency_bound = call.len <= MAX_LATENCY_BOUND_LEN;
    let is_offloaded = site == Site::Card;
    match call.operation {
        _ if topology.has_wan_links() => TwoLayer,
        Broadcast | Reduce if is_offloaded => Multicast,
        Barrier | AllReduce
            if is_offloaded && (size >= MIN_MULTICAST_GROUP_SIZE || !topology.has_timing_model) =>
        {
            Multicast
        }
        Broadcast if call.len > size * MAX_LATENCY_BOUND_LEN && size > 2 && topology.has_timing_model => {
            Doubling
        }
        Broadcast | Reduce => Tree,
        Gather | Scatter if is_latency_bound => Tree,
        Gather | Scatter => Direct,
        AllToAll if call.len > MAX_BRUCK_BLOCK_LEN || size < MIN_BRUCK_GROUP_SIZE => Direct,
        AllGather | ReduceScatter if !is_latency_bound && call.reduction.commutes => Ring,
        _ => Doubling,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select_algorithm_and_site(
        operation: Operation,
        len: usize,
        options: GroupOptions,
        cluster_ids: &[u8],
    ) -> (Algorithm, Site) {
        let topology =
            Topology { layout: ClusterLayout::new(cluster_ids), can_offload: true, has_timing_model: false };
        let call = select_implementation(build_call(operation, 0, len), &options, &topology);
        (call.algorithm, call.site)
    }

    #[test]
    fn default_offloads_only_small_calls_within_one_cluster() {
        let options = GroupOptions::default();
        assert_eq!(select_algorithm_and_site(Broadcast, 8192, options, &[0; 4]), (Multicast, Site::Card));
        assert_eq!(select_algorithm_and_site(Broadcast, 8193, options, &[0; 4]), (Tree, Site::Host));
        assert_eq!(select_algorithm_and_site(Barrier, 0, options, &[0; 3]), (Doubling, Site::Host));
        assert_eq!(select_algorithm_and_site(Barrier, 0, options, &[0, 0, 1, 1]), (TwoLayer, Site::Host));
    }

    #[test]
    fn unsupported_override_falls_back_to_host() {
        let options = GroupOptions { algorithm: Some(Multicast), ..GroupOptions::default() };
        assert_eq!(select_algorithm_and_site(Barrier, 0, options, &[0; 2]), (Multicast, Site::Card));
        assert_eq!(select_algorithm_and_site(Gather, 8, options, &[0; 2]), (Tree, Site::Host));
    }
}
