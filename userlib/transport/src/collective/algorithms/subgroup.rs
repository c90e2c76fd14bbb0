//! The members that run one algorithm together, and the offsets of their blocks.

use std::ops::Range;

/// Maps an index in a [`Subgroup`] to the offset of that member's block. The subgroup's size maps to the end of
/// the last block.
pub(super) type Displacements<'a> = &'a dyn Fn(usize) -> usize;

/// Returns the byte range that covers the blocks of `indexes`.
pub(super) fn span_blocks(displacements: Displacements<'_>, indexes: Range<usize>) -> Range<usize> {
    displacements(indexes.start)..displacements(indexes.end)
}

/// An ordered subset of a group's ranks that includes the local member.
#[derive(Clone, Copy)]
pub(super) struct Subgroup<'a> {
    ranks: &'a [usize],
    own_index: usize,
}

impl<'a> Subgroup<'a> {
    /// # Panics
    /// If `own_rank` is not in `ranks`.
    pub(super) fn new(ranks: &'a [usize], own_rank: usize) -> Subgroup<'a> {
        let own_index = ranks.iter().position(|rank| *rank == own_rank);
        Subgroup { ranks, own_index: own_index.expect("`ranks` contains `own_rank`") }
    }

    pub(super) fn size(&self) -> usize {
        self.ranks.len()
    }

    pub(super) fn own_index(&self) -> usize {
        self.own_index
    }

    /// Returns the group rank of the member at `index`.
    pub(super) fn rank(&self, index: usize) -> usize {
        self.ranks[index]
    }

    /// Returns the local member's index plus `distance`, modulo the size.
    pub(super) fn index_after(&self, distance: usize) -> usize {
        (self.own_index + distance) % self.size()
    }

    /// Returns the local member's index minus `distance`, modulo the size. `distance` must not exceed the size.
    pub(super) fn index_before(&self, distance: usize) -> usize {
        self.index_after(self.size() - distance)
    }

    pub(super) fn rank_after(&self, distance: usize) -> usize {
        self.rank(self.index_after(distance))
    }

    pub(super) fn rank_before(&self, distance: usize) -> usize {
        self.rank(self.index_before(distance))
    }
}
