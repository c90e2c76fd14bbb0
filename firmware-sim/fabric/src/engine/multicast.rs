//! Multicast distribution trees.

use std::collections::{BTreeSet, VecDeque};

use crate::wiring::{LinkId, Wiring};

/// The identifier of a multicast channel from one node to a set of nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MulticastId(u32);

/// A switch, and one link on which it sends a copy.
type Branch = (usize, LinkId);

struct Tree {
    source: usize,
    members: Vec<usize>,
    /// In ascending order.
    branches: Vec<Branch>,
}

/// The tree of each multicast channel. Identifiers are not reused.
#[derive(Default)]
pub(super) struct MulticastTable {
    trees: Vec<Tree>,
}

impl MulticastTable {
    pub(super) fn open(
        &mut self,
        wiring: &Wiring,
        is_down: impl Fn(LinkId) -> bool,
        source: usize,
        members: &[usize],
    ) -> MulticastId {
        let branches = compute_branches(wiring, is_down, source, members);
        self.trees.push(Tree { source, members: members.into(), branches });
        MulticastId(self.trees.len() as u32 - 1)
    }

    pub(super) fn close(&mut self, id: MulticastId) {
        let tree = &mut self.trees[id.0 as usize];
        tree.members = Vec::new();
        tree.branches = Vec::new();
    }

    /// Recomputes every tree after a link has changed its state.
    pub(super) fn rebuild(&mut self, wiring: &Wiring, is_down: impl Fn(LinkId) -> bool) {
        for tree in self.trees.iter_mut().filter(|tree| !tree.members.is_empty()) {
            tree.branches = compute_branches(wiring, &is_down, tree.source, &tree.members);
        }
    }

    pub(super) fn source(&self, id: MulticastId) -> usize {
        self.trees[id.0 as usize].source
    }

    /// Returns the links on which `switch` sends copies of the packets of channel `id`.
    pub(super) fn output_links(
        &self,
        id: MulticastId,
        switch: usize,
    ) -> impl ExactSizeIterator<Item = LinkId> {
        let branches = &self.trees[id.0 as usize].branches;
        let [start, end] =
            [switch, switch + 1].map(|bound| branches.partition_point(|branch| branch.0 < bound));
        branches[start..end].iter().map(|branch| branch.1)
    }
}

/// Computes the shortest-path tree from `source` over the links that are up, pruned to `members`.
fn compute_branches(
    wiring: &Wiring,
    is_down: impl Fn(LinkId) -> bool,
    source: usize,
    members: &[usize],
) -> Vec<Branch> {
    let mut parent_links = vec![None; wiring.switch_count()];
    let mut frontier = VecDeque::from([wiring.node_link(source)]);
    while let Some(link) = frontier.pop_front() {
        let Some(switch) = wiring.hop(link).to.switch() else { continue };
        if parent_links[switch].is_none() && !is_down(link) {
            parent_links[switch] = Some(link);
            frontier.extend(wiring.trunks(switch).map(|(link, _)| link));
        }
    }
    let mut branches = BTreeSet::new();
    for &member in members {
        let mut link = wiring.node_link(member).reverse();
        while let Some(switch) = wiring.hop(link).from.switch()
            && let Some(parent_link) = parent_links[switch]
            && branches.insert((switch, link))
        {
            link = parent_link;
        }
    }
    branches.into_iter().collect()
}
