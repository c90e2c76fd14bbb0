//! The topology-aware algorithms for clusters connected by WAN links, based on the MagPIe library.
//!
//! Each cluster has a leader. No byte crosses a WAN link twice, and no chain of dependent messages crosses more than
//! one WAN link.

use super::builder::ScheduleBuilder;
use super::subgroup::Subgroup;
use super::tree::TreeNode;
use crate::collective::call::Algorithm::{Direct, Doubling, Tree};
use crate::collective::call::{Call, Operation};
use crate::collective::layout::ClusterLayout;
use crate::collective::reduce::Merge::{AsLeftOperand, AsRightOperand, Replace};

/// The local member's position in the two-level hierarchy.
struct Hierarchy<'a> {
    layout: &'a ClusterLayout,
    rank: usize,
    cluster: usize,
    root_cluster: usize,
    /// The leader of each cluster: the call's root in its cluster, and the lowest rank in the others.
    leader_ranks: Vec<usize>,
    /// The members of the local cluster.
    local: Subgroup<'a>,
    /// The binomial tree of the local cluster, rooted at its leader.
    local_tree: TreeNode,
}

impl<'a> Hierarchy<'a> {
    fn new(layout: &'a ClusterLayout, rank: usize, root: usize) -> Hierarchy<'a> {
        let (cluster, root_cluster) = (layout.cluster_of(rank), layout.cluster_of(root));
        let mut leader_ranks: Vec<_> = layout.clusters().iter().map(|ranks| ranks[0]).collect();
        leader_ranks[root_cluster] = root;
        let local_ranks = &layout.clusters()[cluster];
        let local = Subgroup::new(local_ranks, rank);
        let leader_index = Subgroup::new(local_ranks, leader_ranks[cluster]).own_index();
        let local_tree = TreeNode::new(Tree, local, leader_index);
        Hierarchy { layout, rank, cluster, root_cluster, leader_ranks, local, local_tree }
    }

    fn is_leader(&self) -> bool {
        self.leader_ranks[self.cluster] == self.rank
    }

    /// Returns the subgroup of all leaders if the local member is a leader.
    fn leaders(&self) -> Option<Subgroup<'_>> {
        self.is_leader().then(|| Subgroup::new(&self.leader_ranks, self.rank))
    }

    /// Returns the star of all leaders, centred on the call's root, if the local member is a leader.
    fn leader_star(&self) -> Option<TreeNode> {
        self.leaders().map(|leaders| TreeNode::new(Direct, leaders, self.root_cluster))
    }

    /// Returns the other leaders if the local member is a leader, and no ranks otherwise.
    fn peer_leaders(&self) -> impl Iterator<Item = usize> {
        self.leader_ranks.iter().copied().filter(|leader| self.is_leader() && *leader != self.rank)
    }
}

impl ScheduleBuilder {
    /// Appends the steps of `rank` for the builder's call.
    pub(super) fn add_hierarchical_steps(&mut self, layout: &ClusterLayout, rank: usize) {
        let Call { operation, root, len, reduction, .. } = self.call();
        let needs_rank_order = operation == Operation::Scan || !reduction.commutes;
        let runs = needs_rank_order.then(|| layout.split_into_runs());
        let hierarchy = &Hierarchy::new(runs.as_ref().unwrap_or(layout), rank, root);
        let local_tree = &hierarchy.local_tree;

        // The confirmation is sent first and received last, so it crosses the WAN links in parallel with the data.
        self.add_confirmation(|builder| {
            builder.reduce_up(local_tree, 0..0);
            hierarchy.peer_leaders().for_each(|leader| builder.send(leader, 0..0));
        });
        match operation {
            Operation::Barrier | Operation::AllReduce => {
                self.reduce_up(local_tree, 0..len);
                if let Some(leaders) = hierarchy.leaders() {
                    self.all_reduce(Direct, leaders);
                }
                self.broadcast_down(local_tree, 0..len);
            }
            Operation::Broadcast => {
                if let Some(star) = hierarchy.leader_star() {
                    self.broadcast_down(&star, 0..len);
                }
                self.broadcast_down(local_tree, 0..len);
            }
            Operation::Reduce => {
                self.reduce_up(local_tree, 0..len);
                if let Some(star) = hierarchy.leader_star() {
                    self.reduce_up(&star, 0..len);
                }
            }
            Operation::AllToAll => self.all_to_all_with_relays(hierarchy),
            Operation::Scan => self.scan_runs(hierarchy),
            _ => self.add_block_operation(hierarchy),
        }
        self.add_confirmation(|builder| {
            hierarchy.peer_leaders().for_each(|leader| builder.receive(leader, 0..0, Replace));
            builder.broadcast_down(local_tree, 0..0);
        });
    }

    /// Appends a gather, scatter, all-gather or reduce-scatter. The blocks are first sorted by cluster, so that each
    /// cluster's blocks form one message.
    fn add_block_operation(&mut self, hierarchy: &Hierarchy<'_>) {
        let Call { operation, len, .. } = self.call();
        let (clusters, local_tree) = (hierarchy.layout.clusters(), &hierarchy.local_tree);
        let sorted_ranks = clusters.concat();
        let needs_packing = !sorted_ranks.is_sorted();
        let start = if needs_packing { self.pack(&sorted_ranks).start } else { 0 };
        let mut cluster_offsets = vec![start];
        for (cluster, ranks) in clusters.iter().enumerate() {
            cluster_offsets.push(cluster_offsets[cluster] + ranks.len() * len);
        }
        let cluster_displacements = &|cluster| cluster_offsets[cluster];
        let local_displacements = &|index| cluster_offsets[hierarchy.cluster] + index * len;
        let all_blocks = start..start + sorted_ranks.len() * len;
        match operation {
            Operation::Gather => {
                self.gather_up(local_tree, local_displacements);
                if let Some(star) = hierarchy.leader_star() {
                    self.gather_up(&star, cluster_displacements);
                }
            }
            Operation::Scatter => {
                if let Some(star) = hierarchy.leader_star() {
                    self.scatter_down(&star, cluster_displacements);
                }
                self.scatter_down(local_tree, local_displacements);
            }
            Operation::AllGather => {
                self.gather_up(local_tree, local_displacements);
                if let Some(leaders) = hierarchy.leaders() {
                    self.all_gather(Direct, leaders, cluster_displacements);
                }
                self.broadcast_down(local_tree, all_blocks);
            }
            _ => {
                self.reduce_up(local_tree, all_blocks);
                if let Some(leaders) = hierarchy.leaders() {
                    self.reduce_scatter(Direct, leaders, cluster_displacements);
                }
                self.scatter_down(local_tree, local_displacements);
            }
        }
        if needs_packing {
            self.unpack(start, &sorted_ranks);
        }
    }

    /// Appends an all-to-all. A member sends its blocks for a remote cluster as one message to a relay in that
    /// cluster, which distributes them. The relay's index is the sender's index modulo the size of the cluster.
    fn all_to_all_with_relays(&mut self, hierarchy: &Hierarchy<'_>) {
        let (clusters, local) = (hierarchy.layout.clusters(), hierarchy.local);
        let own_index = local.own_index();
        let remote_clusters =
            (1..clusters.len()).map(|distance| &clusters[(hierarchy.cluster + distance) % clusters.len()]);
        for ranks in remote_clusters.clone() {
            let packed = self.pack(ranks);
            self.send(ranks[own_index % ranks.len()], packed);
        }
        self.all_to_all(Direct, local);
        let senders_and_relays =
            remote_clusters.flat_map(|ranks| ranks.iter().copied().zip((0..local.size()).cycle()));
        for (sender, _) in senders_and_relays.clone().filter(|(_, relay)| *relay == own_index) {
            let packed = self.allocate_scratch(local.size() * self.call().len);
            self.receive(sender, packed.clone(), Replace);
            for index in (1..local.size()).map(|distance| local.index_after(distance)) {
                self.send(local.rank(index), self.block_range(packed.start, index));
            }
            self.copy(self.block_range(packed.start, own_index).start, self.block_range(0, sender), Replace);
        }
        for (sender, relay) in senders_and_relays.filter(|(_, relay)| *relay != own_index) {
            self.receive(local.rank(relay), self.block_range(0, sender), Replace);
        }
    }

    /// Appends a scan. Each run of consecutive ranks scans locally, and its last member sends the run's total to the
    /// leaders of all later runs.
    fn scan_runs(&mut self, hierarchy: &Hierarchy<'_>) {
        let (len, local) = (self.call().len, hierarchy.local);
        self.scan(Doubling, local);
        if local.own_index() == local.size() - 1 {
            for &leader in &hierarchy.leader_ranks[hierarchy.cluster + 1..] {
                self.send(leader, 0..len);
            }
        }
        if hierarchy.cluster == 0 {
            return;
        }
        let prefix = self.allocate_scratch(len);
        if hierarchy.is_leader() {
            for (run, ranks) in hierarchy.layout.clusters()[..hierarchy.cluster].iter().enumerate() {
                let merge = if run == 0 { Replace } else { AsRightOperand };
                self.receive(ranks[ranks.len() - 1], prefix.clone(), merge);
            }
        }
        self.broadcast_down(&hierarchy.local_tree, prefix.clone());
        self.copy(prefix.start, 0..len, AsLeftOperand);
    }
}
