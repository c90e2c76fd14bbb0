//! The mapping from MAC addresses to functions.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use lanai_hal::lock_mutex;
use lanai_protocol::MacAddr;

use crate::id::FunctionId;

/// The factory addresses, which are computed from node and function numbers, and the addresses set by drivers.
pub(crate) struct AddressTable {
    node_numbers: Range<usize>,
    custom_addresses: Mutex<BTreeMap<MacAddr, FunctionId>>,
}

impl AddressTable {
    /// Creates the table of a cluster whose NICs have `node_numbers`.
    pub(crate) fn new(node_numbers: Range<usize>) -> AddressTable {
        AddressTable { node_numbers, custom_addresses: Mutex::default() }
    }

    pub(crate) fn factory_address(&self, id: FunctionId) -> MacAddr {
        MacAddr::emulated(self.node_numbers.start + id.nic, id.function)
    }

    /// Returns the function that owns `mac`. The owner of a factory address need not be connected.
    #[inline(always)]
    pub(crate) fn find_owner(&self, mac: MacAddr) -> Option<FunctionId> {
        match self.find_factory_owner(mac) {
            None => self.find_custom_owner(mac),
            owner => owner,
        }
    }

    #[inline]
    fn find_factory_owner(&self, mac: MacAddr) -> Option<FunctionId> {
        let (node, function) = mac.emulated_location()?;
        self.node_numbers
            .contains(&node)
            .then(|| FunctionId { nic: node - self.node_numbers.start, function })
    }

    #[inline(never)]
    fn find_custom_owner(&self, mac: MacAddr) -> Option<FunctionId> {
        lock_mutex(&self.custom_addresses).get(&mac).copied()
    }

    /// Replaces the custom address of `id` with `mac`. Returns `false` if `mac` is multicast or has another owner.
    pub(crate) fn claim(&self, id: FunctionId, mac: MacAddr) -> bool {
        if mac.is_multicast() || self.find_owner(mac).is_some_and(|owner| owner != id) {
            return false;
        }
        self.release(id);
        if self.find_factory_owner(mac).is_none() {
            lock_mutex(&self.custom_addresses).insert(mac, id);
        }
        true
    }

    /// Removes the custom address of `id`.
    pub(crate) fn release(&self, id: FunctionId) {
        lock_mutex(&self.custom_addresses).retain(|_, owner| *owner != id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claim_fails_until_other_owner_releases_address() {
        let table = AddressTable::new(4..6);
        let [first, second] = [0, 1].map(|nic| FunctionId { nic, function: 0 });
        let custom = MacAddr([2, 0, 0, 0, 0, 9]);
        assert!(!table.claim(first, table.factory_address(second)));
        assert!(table.claim(first, custom));
        assert!(!table.claim(second, custom));
        table.release(first);
        assert!(table.claim(second, custom));
        assert_eq!(table.find_owner(custom), Some(second));
    }
}
