//! Rooted topologies. For any root, every subtree covers consecutive indexes, so blocks need no rotation and
//! operands stay in rank order.

use std::ops::Range;

use super::builder::ScheduleBuilder;
use super::subgroup::{Displacements, Subgroup, span_blocks};
use crate::collective::call::Algorithm;
use crate::collective::reduce::Merge;

/// The radix for [`Algorithm::Multicast`]. Only messages towards the root use that tree, and an extra level costs
/// more than two extra children.
const MULTICAST_RADIX: usize = 4;

/// The local member's node in a rooted topology.
pub(super) struct TreeNode {
    parent_rank: Option<usize>,
    /// The subgroup indexes of this member and its descendants.
    subtree: Range<usize>,
    /// The rank and the subtree of each child, most distant first.
    children: Vec<(usize, Range<usize>)>,
    index: usize,
}

impl TreeNode {
    /// Builds a star for [`Algorithm::Direct`], two chains for [`Algorithm::Ring`], and a tree for other
    /// algorithms. `root` is an index in `subgroup`.
    pub(super) fn new(algorithm: Algorithm, subgroup: Subgroup<'_>, root: usize) -> TreeNode {
        let mut node = TreeNode {
            parent_rank: None,
            subtree: 0..subgroup.size(),
            children: Vec::new(),
            index: subgroup.own_index(),
        };
        match algorithm {
            Algorithm::Direct => node.build_star(subgroup, root),
            Algorithm::Ring => node.build_chains(subgroup, root),
            Algorithm::Multicast => node.build_tree(subgroup, root, MULTICAST_RADIX),
            _ => node.build_tree(subgroup, root, 2),
        }
        node
    }

    fn set_parent(&mut self, parent_rank: usize, subtree: Range<usize>) {
        self.parent_rank = Some(parent_rank);
        self.subtree = subtree;
    }

    fn build_star(&mut self, subgroup: Subgroup<'_>, root: usize) {
        if self.index == root {
            let leaves = (0..root).chain((root + 1..subgroup.size()).rev());
            self.children.extend(leaves.map(|leaf| (subgroup.rank(leaf), leaf..leaf + 1)));
        } else {
            self.set_parent(subgroup.rank(root), self.index..self.index + 1);
        }
    }

    /// Builds one chain from `root` down to index 0, and one up to the last index.
    fn build_chains(&mut self, subgroup: Subgroup<'_>, root: usize) {
        let (index, size) = (self.index, subgroup.size());
        if index < root {
            self.set_parent(subgroup.rank(index + 1), 0..index + 1);
        } else if index > root {
            self.set_parent(subgroup.rank(index - 1), index..size);
        }
        if 0 < index && index <= root {
            self.children.push((subgroup.rank(index - 1), 0..index));
        }
        if root <= index && index + 1 < size {
            self.children.push((subgroup.rank(index + 1), index + 1..size));
        }
    }

    /// Recursively splits the index range into `radix` parts. In each part that does not contain the range's root,
    /// the member closest to that root becomes its child and the root of the part.
    fn build_tree(&mut self, subgroup: Subgroup<'_>, mut root: usize, radix: usize) {
        let mut range = self.subtree.clone();
        while range.len() > 1 {
            let boundary = |part: usize| range.start + (part * range.len()).div_ceil(radix);
            let parts =
                (0..radix).map(|part| boundary(part)..boundary(part + 1)).filter(|part| !part.is_empty());
            let root_of = |part: &Range<usize>| root.clamp(part.start, part.end - 1);
            if root == self.index {
                let lower = parts.clone().filter(|part| part.end <= root);
                let upper = parts.clone().rev().filter(|part| part.start > root);
                self.children.extend(lower.chain(upper).map(|part| (subgroup.rank(root_of(&part)), part)));
            }
            let own_part = parts.clone().find(|part| part.contains(&self.index));
            let own_part = own_part.expect("the parts cover the range");
            let part_root = root_of(&own_part);
            if root != self.index && part_root == self.index {
                self.set_parent(subgroup.rank(root), own_part.clone());
            }
            root = part_root;
            range = own_part;
        }
    }
}

impl ScheduleBuilder {
    /// Copies the root's `bytes` to all members.
    pub(super) fn broadcast_down(&mut self, node: &TreeNode, bytes: Range<usize>) {
        self.forward_down(node, |_| bytes.clone());
    }

    /// Copies each of the root's blocks to its member.
    pub(super) fn scatter_down(&mut self, node: &TreeNode, displacements: Displacements<'_>) {
        self.forward_down(node, |subtree| span_blocks(displacements, subtree.clone()));
    }

    /// Reduces all members' `bytes` to the root.
    pub(super) fn reduce_up(&mut self, node: &TreeNode, bytes: Range<usize>) {
        let select_merge = |subtree: &Range<usize>| {
            if subtree.start < node.index { Merge::AsLeftOperand } else { Merge::AsRightOperand }
        };
        self.forward_up(node, |_| bytes.clone(), select_merge);
    }

    /// Copies each member's block to the root.
    pub(super) fn gather_up(&mut self, node: &TreeNode, displacements: Displacements<'_>) {
        self.forward_up(node, |subtree| span_blocks(displacements, subtree.clone()), |_| Merge::Replace);
    }

    /// Receives from the parent, then sends to each child. `bytes_of` maps a subtree to the range of its message.
    fn forward_down(&mut self, node: &TreeNode, bytes_of: impl Fn(&Range<usize>) -> Range<usize>) {
        if let Some(parent_rank) = node.parent_rank {
            self.receive(parent_rank, bytes_of(&node.subtree), Merge::Replace);
        }
        for (child_rank, subtree) in &node.children {
            self.send(*child_rank, bytes_of(subtree));
        }
    }

    /// Receives from each child, closest first, then sends to the parent.
    fn forward_up(
        &mut self,
        node: &TreeNode,
        bytes_of: impl Fn(&Range<usize>) -> Range<usize>,
        select_merge: impl Fn(&Range<usize>) -> Merge,
    ) {
        for (child_rank, subtree) in node.children.iter().rev() {
            self.receive(*child_rank, bytes_of(subtree), select_merge(subtree));
        }
        if let Some(parent_rank) = node.parent_rank {
            self.send(parent_rank, bytes_of(&node.subtree));
        }
    }
}
