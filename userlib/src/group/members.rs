//! The mapping between ranks and port addresses.

use std::sync::Arc;

use lanai_transport::collective::MAX_MEMBERS;
use rustc_hash::FxHashMap;

use crate::{Error, PortAddr, Result};

/// A group's port addresses in rank order, with the local rank. Clones share the tables.
#[derive(Clone, Debug)]
pub(super) struct MemberTable {
    local_rank: usize,
    addresses: Arc<[PortAddr]>,
    ranks: Arc<FxHashMap<PortAddr, usize>>,
}

impl MemberTable {
    /// # Errors
    /// [`Error::Invalid`] if `addresses` is too long, contains a duplicate or lacks `local_address`.
    pub(super) fn new(local_address: PortAddr, addresses: &[PortAddr]) -> Result<MemberTable> {
        if addresses.len() > MAX_MEMBERS {
            return Err(Error::out_of_range("member count", addresses.len(), 1..=MAX_MEMBERS));
        }
        let mut ranks = FxHashMap::default();
        for (rank, address) in addresses.iter().enumerate() {
            if ranks.insert(*address, rank).is_some() {
                return Err(Error::invalid("duplicate member", address, "distinct addresses"));
            }
        }
        let Some(&local_rank) = ranks.get(&local_address) else {
            return Err(Error::invalid("local port", local_address, "one of the members"));
        };
        Ok(MemberTable { local_rank, addresses: addresses.into(), ranks: Arc::new(ranks) })
    }

    pub(super) fn local_rank(&self) -> usize {
        self.local_rank
    }

    pub(super) fn size(&self) -> usize {
        self.addresses.len()
    }

    pub(super) fn addresses(&self) -> &[PortAddr] {
        &self.addresses
    }

    pub(super) fn rank_of(&self, address: PortAddr) -> Option<usize> {
        self.ranks.get(&address).copied()
    }

    /// Validates a rank that the application passed as the parameter `name`, and returns its address.
    pub(super) fn resolve_rank(&self, name: &'static str, rank: usize) -> Result<PortAddr> {
        self.addresses.get(rank).copied().ok_or_else(|| Error::out_of_range(name, rank, 0..=self.size() - 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_table(local_port: u16, ports: &[u16]) -> Result<MemberTable> {
        let address = |port: &u16| PortAddr { port: *port, ..PortAddr::default() };
        MemberTable::new(address(&local_port), &Vec::from_iter(ports.iter().map(address)))
    }

    #[test]
    fn ranks_follow_list_order() {
        let table = build_table(5, &[9, 5, 7]).unwrap();
        assert_eq!(table.local_rank(), 1);
        assert_eq!(table.rank_of(table.resolve_rank("root", 2).unwrap()), Some(2));
        assert_eq!(table.rank_of(PortAddr::default()), None);
        assert_eq!(table.resolve_rank("root", 3).unwrap_err().to_string(), "root is 3; expected 0 to 2");
    }

    #[test]
    fn new_rejects_duplicate_or_missing_address() {
        assert!(build_table(5, &[5, 7, 7]).unwrap_err().to_string().contains("duplicate member"));
        assert!(build_table(5, &[7]).unwrap_err().to_string().contains("one of the members"));
    }
}
