//! The topology-unaware algorithms, which assume that all links have the same cost.

use std::ops::Range;

use super::builder::ScheduleBuilder;
use super::subgroup::{Displacements, Subgroup, span_blocks};
use super::tree::TreeNode;
use crate::collective::call::Algorithm::{self, Direct, Doubling, Multicast, Ring, Tree};
use crate::collective::call::{Call, Operation};
use crate::collective::reduce::Merge::{self, AsLeftOperand, AsRightOperand, Replace};

/// The length in bytes from which a recursive-doubling all-reduce starts with recursive halving, so that each member
/// reduces only a fraction of the data.
const MIN_HALVING_LEN: usize = 16 << 10;

/// A mapping of a subgroup onto a hypercube. If the size is not a power of two, each of the first vertices holds two
/// members, and the lower one represents both.
struct Hypercube<'a> {
    subgroup: Subgroup<'a>,
    vertex_count: usize,
    /// The local member's vertex.
    vertex: usize,
}

impl<'a> Hypercube<'a> {
    fn new(subgroup: Subgroup<'a>) -> Hypercube<'a> {
        let vertex_count = 1 << subgroup.size().ilog2();
        let pair_count = subgroup.size() - vertex_count;
        let index = subgroup.own_index();
        let vertex = if index < 2 * pair_count { index / 2 } else { index - pair_count };
        Hypercube { subgroup, vertex_count, vertex }
    }

    /// Returns the lowest subgroup index at `vertex`.
    fn first_index(&self, vertex: usize) -> usize {
        vertex + vertex.min(self.subgroup.size() - self.vertex_count)
    }

    /// Returns the rank that represents the local member, if that is another member.
    fn representative(&self) -> Option<usize> {
        (self.first_index(self.vertex) != self.subgroup.own_index()).then(|| self.subgroup.rank_before(1))
    }

    /// Returns the other rank that the local member represents.
    fn represented(&self) -> Option<usize> {
        let shares_vertex = self.first_index(self.vertex + 1) > self.subgroup.own_index() + 1;
        shares_vertex.then(|| self.subgroup.rank_after(1))
    }

    /// Returns the rank at the neighbouring vertex whose number differs in the bit `distance`.
    fn partner(&self, distance: usize) -> usize {
        self.subgroup.rank(self.first_index(self.vertex ^ distance))
    }

    /// Returns the byte ranges of the local member's and the partner's subcubes of `distance` vertices.
    fn subcube_ranges(&self, distance: usize, displacements: Displacements<'_>) -> [Range<usize>; 2] {
        [self.vertex, self.vertex ^ distance].map(|vertex| {
            let first_vertex = vertex & !(distance - 1);
            span_blocks(
                displacements,
                self.first_index(first_vertex)..self.first_index(first_vertex + distance),
            )
        })
    }
}

fn locate_block(displacements: Displacements<'_>, index: usize) -> Range<usize> {
    span_blocks(displacements, index..index + 1)
}

fn powers_of_two_below(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().ilog2()).map(|bit| 1 << bit)
}

impl ScheduleBuilder {
    /// Appends the steps of the builder's call. `group` contains all ranks.
    pub(super) fn add_flat_steps(&mut self, group: Subgroup<'_>) {
        let Call { operation, algorithm, root, len, .. } = self.call();
        let node = TreeNode::new(algorithm, group, root);
        let displacements = &|index| index * len;
        // `Call::confirm` needs messages both to and from the root. The data goes in one direction, and empty messages
        // go in the other.
        let binomial_tree = |root| TreeNode::new(Tree, group, root);
        match operation {
            Operation::Barrier | Operation::AllReduce => self.all_reduce(algorithm, group),
            Operation::Broadcast => {
                let confirmation_node = if algorithm == Multicast { &node } else { &binomial_tree(root) };
                self.add_confirmation(|builder| builder.reduce_up(confirmation_node, 0..0));
                if algorithm == Doubling {
                    let displacements = self.split_evenly(group);
                    self.scatter_down(&node, &displacements);
                    self.all_gather(Doubling, group, &displacements);
                } else {
                    self.broadcast_or_multicast(&node, 0..len);
                }
            }
            Operation::Reduce => {
                self.reduce_up(&node, 0..len);
                self.add_confirmation(|builder| builder.broadcast_or_multicast(&binomial_tree(root), 0..0));
            }
            Operation::Gather => {
                self.gather_up(&node, displacements);
                self.add_confirmation(|builder| builder.broadcast_down(&binomial_tree(root), 0..0));
            }
            Operation::Scatter => {
                self.add_confirmation(|builder| builder.reduce_up(&binomial_tree(root), 0..0));
                self.scatter_down(&node, displacements);
            }
            Operation::AllGather => self.all_gather(algorithm, group, displacements),
            Operation::AllToAll => self.all_to_all(algorithm, group),
            Operation::ReduceScatter => self.reduce_scatter(algorithm, group, displacements),
            Operation::Scan => {
                self.scan(algorithm, group);
                self.add_confirmation(|builder| {
                    builder.broadcast_down(&binomial_tree(group.size() - 1), 0..0)
                });
            }
        }
    }

    /// Copies the root's `bytes` to all members: by multicast if that is the call's algorithm, and otherwise along
    /// the topology of `node`.
    fn broadcast_or_multicast(&mut self, node: &TreeNode, bytes: Range<usize>) {
        match self.call().algorithm {
            Multicast => self.multicast(bytes),
            _ => self.broadcast_down(node, bytes),
        }
    }

    /// Returns displacements that divide the data, at operand boundaries, into one nearly equal block for each member.
    fn split_evenly(&self, subgroup: Subgroup<'_>) -> impl Fn(usize) -> usize + use<> {
        let (width, size) = (self.call().reduction.width, subgroup.size());
        let operand_count = self.call().len / width;
        move |index| operand_count * index / size * width
    }

    pub(super) fn all_reduce(&mut self, algorithm: Algorithm, subgroup: Subgroup<'_>) {
        let Call { root, len, reduction, .. } = self.call();
        match algorithm {
            Direct => {
                for distance in 1..subgroup.size() {
                    self.send(subgroup.rank_after(distance), 0..len);
                }
                // All members combine the operands in the same order, so their results are bitwise identical.
                let own_operand = self.copy_to_scratch(0..len);
                for index in 0..subgroup.size() {
                    let merge = if index == 0 { Replace } else { AsRightOperand };
                    if index == subgroup.own_index() {
                        self.copy(own_operand, 0..len, merge);
                    } else {
                        self.receive(subgroup.rank(index), 0..len, merge);
                    }
                }
            }
            Doubling if len < MIN_HALVING_LEN || !reduction.commutes => {
                self.all_reduce_by_doubling(&Hypercube::new(subgroup), 0..len);
            }
            Ring | Doubling if reduction.commutes && len != 0 => {
                let displacements = self.split_evenly(subgroup);
                self.reduce_scatter(algorithm, subgroup, &displacements);
                self.all_gather(algorithm, subgroup, &displacements);
            }
            _ => {
                let node = TreeNode::new(algorithm, subgroup, root);
                self.reduce_up(&node, 0..len);
                self.broadcast_or_multicast(&node, 0..len);
            }
        }
    }

    /// Exchanges and reduces all of `bytes` with one partner for each dimension.
    fn all_reduce_by_doubling(&mut self, cube: &Hypercube<'_>, bytes: Range<usize>) {
        if let Some(representative) = cube.representative() {
            self.send(representative, bytes.clone());
            return self.receive(representative, bytes, Replace);
        }
        if let Some(represented) = cube.represented() {
            self.receive(represented, bytes.clone(), AsRightOperand);
        }
        for distance in powers_of_two_below(cube.vertex_count) {
            let merge = if cube.vertex & distance == 0 { AsRightOperand } else { AsLeftOperand };
            self.send(cube.partner(distance), bytes.clone());
            self.receive(cube.partner(distance), bytes.clone(), merge);
        }
        if let Some(represented) = cube.represented() {
            self.send(represented, bytes);
        }
    }

    pub(super) fn all_gather(
        &mut self,
        algorithm: Algorithm,
        subgroup: Subgroup<'_>,
        displacements: Displacements<'_>,
    ) {
        let own_block = locate_block(displacements, subgroup.own_index());
        let all_blocks = span_blocks(displacements, 0..subgroup.size());
        match algorithm {
            Direct => {
                for distance in 1..subgroup.size() {
                    self.send(subgroup.rank_after(distance), own_block.clone());
                }
                for index in (1..subgroup.size()).map(|distance| subgroup.index_before(distance)) {
                    self.receive(subgroup.rank(index), locate_block(displacements, index), Replace);
                }
            }
            Ring => self.pass_around_ring(subgroup, displacements, 0, Replace),
            Doubling => {
                let cube = Hypercube::new(subgroup);
                if let Some(representative) = cube.representative() {
                    self.send(representative, own_block);
                    return self.receive(representative, all_blocks, Replace);
                }
                if let Some(represented) = cube.represented() {
                    self.receive(represented, locate_block(displacements, subgroup.own_index() + 1), Replace);
                }
                for distance in powers_of_two_below(cube.vertex_count) {
                    let [own_range, partner_range] = cube.subcube_ranges(distance, displacements);
                    self.send(cube.partner(distance), own_range);
                    self.receive(cube.partner(distance), partner_range, Replace);
                }
                if let Some(represented) = cube.represented() {
                    self.send(represented, all_blocks);
                }
            }
            _ => {
                let node = TreeNode::new(Tree, subgroup, 0);
                self.gather_up(&node, displacements);
                self.broadcast_down(&node, all_blocks);
            }
        }
    }

    pub(super) fn reduce_scatter(
        &mut self,
        algorithm: Algorithm,
        subgroup: Subgroup<'_>,
        displacements: Displacements<'_>,
    ) {
        let own_block = locate_block(displacements, subgroup.own_index());
        let all_blocks = span_blocks(displacements, 0..subgroup.size());
        let commutes = self.call().reduction.commutes;
        match algorithm {
            Direct => {
                for index in (1..subgroup.size()).map(|distance| subgroup.index_after(distance)) {
                    self.send(subgroup.rank(index), locate_block(displacements, index));
                }
                self.reduce_up(&TreeNode::new(Direct, subgroup, subgroup.own_index()), own_block);
            }
            Ring if commutes => self.pass_around_ring(subgroup, displacements, 1, AsLeftOperand),
            Doubling if commutes => {
                let cube = Hypercube::new(subgroup);
                if let Some(representative) = cube.representative() {
                    self.send(representative, all_blocks);
                    return self.receive(representative, own_block, Replace);
                }
                if let Some(represented) = cube.represented() {
                    self.receive(represented, all_blocks, AsRightOperand);
                }
                for distance in powers_of_two_below(cube.vertex_count).rev() {
                    let [own_range, partner_range] = cube.subcube_ranges(distance, displacements);
                    self.send(cube.partner(distance), partner_range);
                    self.receive(cube.partner(distance), own_range, AsRightOperand);
                }
                if let Some(represented) = cube.represented() {
                    self.send(represented, locate_block(displacements, subgroup.own_index() + 1));
                }
            }
            _ => {
                let node = TreeNode::new(algorithm, subgroup, 0);
                self.reduce_up(&node, all_blocks);
                self.scatter_down(&node, displacements);
            }
        }
    }

    /// Passes each block once around the ring. Block `i` starts at the member with index `i + start_distance`.
    fn pass_around_ring(
        &mut self,
        subgroup: Subgroup<'_>,
        displacements: Displacements<'_>,
        start_distance: usize,
        merge: Merge,
    ) {
        for distance in start_distance..start_distance + subgroup.size() - 1 {
            let sent_block = locate_block(displacements, subgroup.index_before(distance));
            let received_block = locate_block(displacements, subgroup.index_before(distance + 1));
            self.send(subgroup.rank_after(1), sent_block);
            self.receive(subgroup.rank_before(1), received_block, merge);
        }
    }

    /// Exchanges blocks among the members of `subgroup`. Blocks are indexed by group rank.
    pub(super) fn all_to_all(&mut self, algorithm: Algorithm, subgroup: Subgroup<'_>) {
        let size = subgroup.size();
        match algorithm {
            Direct => {
                for to in (1..size).map(|distance| subgroup.rank_after(distance)) {
                    self.send(to, self.block_range(0, to));
                }
                for from in (1..size).map(|distance| subgroup.rank_before(distance)) {
                    self.receive(from, self.block_range(0, from), Replace);
                }
            }
            Ring => {
                let input = self.copy_to_scratch(0..size * self.call().len);
                for distance in 1..size {
                    let (to, from) = (subgroup.rank_after(distance), subgroup.rank_before(distance));
                    self.send(to, self.block_range(input, to));
                    self.receive(from, self.block_range(0, from), Replace);
                }
            }
            // Bruck's algorithm: a block makes one hop for each set bit in the distance to its destination.
            _ => {
                for hop in powers_of_two_below(size) {
                    let distances = (0..size).filter(|distance| distance & hop != 0);
                    let blocks = Vec::from_iter(distances.map(|distance| subgroup.index_after(distance)));
                    let packed = self.pack(&blocks);
                    self.send(subgroup.rank_after(hop), packed.clone());
                    self.receive(subgroup.rank_before(hop), packed.clone(), Replace);
                    self.unpack(packed.start, &blocks);
                }
                let current_order = Vec::from_iter((0..size).map(|distance| subgroup.index_after(distance)));
                let final_order = Vec::from_iter((0..size).map(|distance| subgroup.index_before(distance)));
                let packed = self.pack(&current_order);
                self.unpack(packed.start, &final_order);
            }
        }
    }

    pub(super) fn scan(&mut self, algorithm: Algorithm, subgroup: Subgroup<'_>) {
        let (own_index, size, len) = (subgroup.own_index(), subgroup.size(), self.call().len);
        match algorithm {
            Direct => {
                for index in own_index + 1..size {
                    self.send(subgroup.rank(index), 0..len);
                }
                for index in (0..own_index).rev() {
                    self.receive(subgroup.rank(index), 0..len, AsLeftOperand);
                }
            }
            Ring => {
                if own_index > 0 {
                    self.receive(subgroup.rank_before(1), 0..len, AsLeftOperand);
                }
                if own_index + 1 < size {
                    self.send(subgroup.rank_after(1), 0..len);
                }
            }
            _ => {
                for distance in powers_of_two_below(size) {
                    if own_index + distance < size {
                        self.send(subgroup.rank_after(distance), 0..len);
                    }
                    if distance <= own_index {
                        self.receive(subgroup.rank_before(distance), 0..len, AsLeftOperand);
                    }
                }
            }
        }
    }
}
