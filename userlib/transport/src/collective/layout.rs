//! The partition of a group's ranks into clusters. Clusters are connected to each other by WAN links.

use std::collections::BTreeMap;

/// The maximum number of members of a group.
pub const MAX_MEMBERS: usize = 8192;

/// A group's ranks, by cluster. Clusters are numbered in the order of their lowest ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterLayout {
    cluster_of: Vec<usize>,
    clusters: Vec<Vec<usize>>,
}

impl ClusterLayout {
    /// Builds a layout from one cluster identifier for each rank. Ranks with equal identifiers share a cluster.
    pub fn new<N: Ord>(cluster_ids: impl IntoIterator<Item = N>) -> ClusterLayout {
        let mut layout = ClusterLayout { cluster_of: Vec::new(), clusters: Vec::new() };
        let mut cluster_indexes = BTreeMap::new();
        for (rank, cluster_id) in cluster_ids.into_iter().enumerate() {
            let cluster = *cluster_indexes.entry(cluster_id).or_insert_with(|| {
                layout.clusters.push(Vec::new());
                layout.clusters.len() - 1
            });
            layout.cluster_of.push(cluster);
            layout.clusters[cluster].push(rank);
        }
        layout
    }

    /// Returns the number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.cluster_of.len()
    }

    /// Returns the index of the cluster that contains `rank`.
    ///
    /// # Panics
    /// If `rank` is not below [`size`](Self::size).
    #[inline]
    pub fn cluster_of(&self, rank: usize) -> usize {
        self.cluster_of[rank]
    }

    /// Returns the ranks of each cluster, in ascending order.
    #[inline]
    pub fn clusters(&self) -> &[Vec<usize>] {
        &self.clusters
    }

    /// Returns a layout in which each run of consecutive ranks of one cluster is a cluster. Operands that must be
    /// combined in rank order need this.
    pub(super) fn split_into_runs(&self) -> ClusterLayout {
        let runs = self.cluster_of.chunk_by(usize::eq).enumerate();
        ClusterLayout::new(runs.flat_map(|(run, ranks)| std::iter::repeat_n(run, ranks.len())))
    }
}
