//! The address vector, which maps an `fi_addr_t` to a port address. Maps and tables both use the lowest free index.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lanai_hal::lock_mutex;
use lanai_userlib::{MacAddr, PortAddr};
use rustc_hash::FxHashMap;

use crate::error::{Result, reject_argument};
use crate::sys::{self, fi_addr_t};

pub(crate) const FI_ADDR_UNSPEC: fi_addr_t = sys::FI_ADDR_UNSPEC.cast_unsigned();
pub(crate) const FI_ADDR_NOTAVAIL: fi_addr_t = sys::FI_ADDR_NOTAVAIL.cast_unsigned();

#[derive(Default)]
pub(crate) struct AddressVector {
    /// The bytes of each address, or 0 for a free index. Data transfer calls read them without a lock.
    addresses: boxcar::Vec<AtomicU64>,
    index_table: Mutex<IndexTable>,
}

#[derive(Default)]
struct IndexTable {
    /// The indexes of each address, oldest first.
    by_address: FxHashMap<PortAddr, Vec<fi_addr_t>>,
    free: BTreeSet<usize>,
}

impl AddressVector {
    /// Returns the new index, or `None` if the MAC address is zero or a multicast address.
    pub(crate) fn insert(&self, address: PortAddr) -> Option<fi_addr_t> {
        if address.node.is_multicast() || address.node == MacAddr::default() {
            return None;
        }
        let mut table = lock_mutex(&self.index_table);
        let index = table.free.pop_first().unwrap_or_else(|| self.addresses.push(AtomicU64::new(0)));
        self.addresses[index].store(u64::from_ne_bytes(address.to_bytes()), Relaxed);
        table.by_address.entry(address).or_default().push(index as fi_addr_t);
        Some(index as fi_addr_t)
    }

    /// Frees `index`, and returns the address that it had.
    pub(crate) fn remove(&self, index: fi_addr_t) -> Option<PortAddr> {
        let mut table = lock_mutex(&self.index_table);
        let address = decode_address(self.addresses.get(index as usize)?.swap(0, Relaxed))?;
        let indexes = table.by_address.get_mut(&address)?;
        indexes.retain(|other| *other != index);
        if indexes.is_empty() {
            table.by_address.remove(&address);
        }
        table.free.insert(index as usize);
        Some(address)
    }

    #[inline(always)]
    pub(crate) fn resolve(&self, index: fi_addr_t) -> Result<PortAddr> {
        let address = self.addresses.get(index as usize).and_then(|word| decode_address(word.load(Relaxed)));
        address.ok_or_else(|| reject_argument(format_args!("fi_addr_t {index} is not in the address vector")))
    }

    /// Returns the oldest index of `address`, or [`FI_ADDR_NOTAVAIL`].
    pub(crate) fn find_index(&self, address: PortAddr) -> fi_addr_t {
        lock_mutex(&self.index_table).by_address.get(&address).map_or(FI_ADDR_NOTAVAIL, |indexes| indexes[0])
    }
}

#[inline(always)]
fn decode_address(word: u64) -> Option<PortAddr> {
    (word != 0).then(|| PortAddr::from_bytes(word.to_ne_bytes()))
}

/// Parses `node` as a MAC address and `service` as a port number. Each defaults to zero.
pub(crate) fn parse_address(node: Option<&str>, service: Option<&str>) -> Option<PortAddr> {
    Some(PortAddr {
        node: node.map_or(Some(MacAddr::default()), |node| node.parse().ok())?,
        port: service.map_or(Some(0), |service| service.parse().ok())?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removed_index_is_reused_and_duplicate_stays_resolvable() {
        let av = AddressVector::default();
        let address = parse_address(Some("02:00:00:00:00:01"), Some("7")).unwrap();
        assert_eq!(
            [av.insert(address), av.insert(address), av.insert(PortAddr::default())],
            [Some(0), Some(1), None]
        );
        assert_eq!([av.remove(0), av.remove(0)], [Some(address), None]);
        assert!(av.resolve(0).is_err());
        assert_eq!(av.find_index(address), 1);
        assert_eq!(av.insert(address), Some(0));
    }
}
