//! Admission control for the flows of all NICs.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Mutex};

use lanai_fabric::units::Rate;
use lanai_fabric::{Network, Reservation};
use lanai_hal::lock_mutex;
use lanai_protocol::MacAddr;
use lanai_transport::{AdmissionControl, AdmissionError, LinkEnd, SendFlowId};

use crate::address_table::AddressTable;

/// The bandwidth reservations on all links of the network.
pub(crate) struct SharedAdmission {
    network: Network,
    addresses: Arc<AddressTable>,
    admission: Mutex<lanai_fabric::AdmissionControl>,
}

impl SharedAdmission {
    pub(crate) fn new(network: Network, addresses: Arc<AddressTable>) -> SharedAdmission {
        SharedAdmission {
            admission: lanai_fabric::AdmissionControl::new(network.clone()).into(),
            network,
            addresses,
        }
    }

    /// Creates the admission control of one engine on `nic`. The engine is dropped with its function, so the
    /// reservations of a process that exits are released.
    pub(crate) fn create_client(self: &Arc<Self>, nic: usize) -> Box<dyn AdmissionControl> {
        Box::new(EngineReservations { shared: self.clone(), nic, reservations: BTreeMap::new() })
    }
}

struct EngineReservations {
    shared: Arc<SharedAdmission>,
    nic: usize,
    reservations: BTreeMap<SendFlowId, Reservation>,
}

impl AdmissionControl for EngineReservations {
    fn reserve_rate(
        &mut self,
        flow: SendFlowId,
        peer: MacAddr,
        bytes_per_second: u64,
    ) -> Result<(), AdmissionError> {
        let (mut admission, rate) =
            (lock_mutex(&self.shared.admission), Rate::from_bytes_per_second(bytes_per_second));
        match (self.reservations.entry(flow), bytes_per_second) {
            (Entry::Vacant(_), 0) => Ok(()),
            (Entry::Occupied(entry), 0) => {
                admission.release(entry.remove());
                Ok(())
            }
            (Entry::Occupied(entry), _) => admission.change_rate(entry.into_mut(), rate),
            (Entry::Vacant(entry), _) => {
                let owner = self.shared.addresses.find_owner(peer);
                let links =
                    owner.and_then(|owner| self.shared.network.routes().find_links(self.nic, owner.nic));
                let links = links.ok_or(AdmissionError::NoRoute { peer })?;
                admission.reserve(links, rate).map(|reservation| _ = entry.insert(reservation))
            }
        }
        .map_err(|error| AdmissionError::LinkFull {
            from: convert_link_end(error.link.from),
            to: convert_link_end(error.link.to),
            requested_bits_per_sec: error.requested.bits_per_second(),
            available_bits_per_sec: error.available_bits_per_second,
        })
    }
}

fn convert_link_end(end: lanai_fabric::CableEnd) -> LinkEnd {
    match end {
        lanai_fabric::CableEnd::Node(index) => LinkEnd::Nic(index as u32),
        lanai_fabric::CableEnd::SwitchPort(index, port) => {
            LinkEnd::Switch { index: index as u32, port: port as u32 }
        }
    }
}

impl Drop for EngineReservations {
    fn drop(&mut self) {
        let mut admission = lock_mutex(&self.shared.admission);
        std::mem::take(&mut self.reservations)
            .into_values()
            .for_each(|reservation| admission.release(reservation));
    }
}
