//! An index from each region to the VIs that have used it, so that deregistration visits only those VIs.

use std::collections::BTreeSet;

use lanai_transport::ViIndex;

use crate::memory::attributes::MemoryHandle;

#[derive(Default)]
struct RegionUsers {
    /// Avoids a set insertion while one VI uses the region repeatedly.
    last_vi: Option<ViIndex>,
    vis: BTreeSet<ViIndex>,
}

/// Entries are removed only when their region is deregistered, so a listed VI may have no descriptor left.
#[derive(Default)]
pub(super) struct RegionIndex {
    /// Indexed by the key's table index, so all generations of a key share an entry.
    users: Vec<RegionUsers>,
}

impl RegionIndex {
    /// Records that `vi` has a descriptor with a segment in `region`.
    #[inline]
    pub(super) fn add_user(&mut self, region: MemoryHandle, vi: ViIndex) {
        if self.users.get(region.key().index()).is_none_or(|users| users.last_vi != Some(vi)) {
            self.insert_user(region, vi);
        }
    }

    #[inline(never)]
    fn insert_user(&mut self, region: MemoryHandle, vi: ViIndex) {
        let index = region.key().index();
        if index >= self.users.len() {
            self.users.resize_with(index + 1, RegionUsers::default);
        }
        self.users[index].last_vi = Some(vi);
        self.users[index].vis.insert(vi);
    }

    /// Removes and returns the VIs that have used `region`.
    pub(super) fn take_users(&mut self, region: MemoryHandle) -> BTreeSet<ViIndex> {
        self.users.get_mut(region.key().index()).map(std::mem::take).unwrap_or_default().vis
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn take_users_returns_only_users_of_that_region_since_last_call() {
        let mut index = RegionIndex::default();
        for (region, vi) in [(1, 7), (2, 8), (1, 9), (1, 7), (1, 7)] {
            index.add_user(MemoryHandle(region), ViIndex(vi));
        }
        assert_eq!(index.take_users(MemoryHandle(1)), [ViIndex(7), ViIndex(9)].into());
        index.add_user(MemoryHandle(1), ViIndex(7));
        assert_eq!(index.take_users(MemoryHandle(1)), [ViIndex(7)].into());
        assert!(index.take_users(MemoryHandle(3)).is_empty());
    }
}
