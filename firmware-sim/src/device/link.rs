//! A function's attachment to the network.

use std::cell::Cell;
use std::sync::Arc;

use lanai_protocol::{Class, MacAddr};
use lanai_transport::AdmissionControl;

use crate::address_table::AddressTable;
use crate::admission::SharedAdmission;
use crate::id::FunctionId;

/// The parameters of a NIC on a timed clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkTiming {
    /// Index of the NIC's site in a wide-area network; 0 in any other network.
    pub site: usize,
    /// The maximum payload of a transport packet in bytes.
    pub max_payload_len: usize,
}

/// The link state of one function, and its entries in the switch's forwarding tables.
pub struct LinkState {
    id: FunctionId,
    is_up: bool,
    /// Other functions of the same NIC are connected.
    is_shared: bool,
    is_promiscuous: Cell<bool>,
    is_mapper: Cell<bool>,
    /// The class of the last frame that was sent on a contended link.
    last_class: Cell<Class>,
    timing: Option<LinkTiming>,
    addresses: Arc<AddressTable>,
    admission: Arc<SharedAdmission>,
}

impl LinkState {
    pub(crate) fn new(
        id: FunctionId,
        is_up: bool,
        timing: Option<LinkTiming>,
        addresses: Arc<AddressTable>,
        admission: Arc<SharedAdmission>,
    ) -> LinkState {
        let (is_promiscuous, is_mapper, last_class) = Default::default();
        LinkState {
            id,
            is_up,
            is_shared: false,
            is_promiscuous,
            is_mapper,
            last_class,
            timing,
            addresses,
            admission,
        }
    }

    /// Returns whether the NIC's link is up.
    #[inline]
    pub fn is_up(&self) -> bool {
        self.is_up
    }

    /// Returns the NIC's timing parameters, or `None` on the `fast` clock.
    #[inline]
    pub fn timing(&self) -> Option<LinkTiming> {
        self.timing
    }

    /// Returns whether the link is timed or shared with other functions. If it is neither,
    /// [`TxPort::request_link`](super::TxPort::request_link) always grants a full burst.
    #[inline]
    pub fn is_contended(&self) -> bool {
        self.timing.is_some() || self.is_shared
    }

    /// Makes the switch forward frames for `mac` to this function, in addition to those for its factory address.
    /// Returns `false` if `mac` is a multicast address or belongs to another function.
    pub fn claim_address(&self, mac: MacAddr) -> bool {
        self.addresses.claim(self.id, mac)
    }

    /// Returns whether the switch floods frames for unknown unicast addresses to this function.
    #[inline]
    pub fn is_promiscuous(&self) -> bool {
        self.is_promiscuous.get()
    }

    /// Sets [`LinkState::is_promiscuous`].
    pub fn set_promiscuous(&self, is_promiscuous: bool) {
        self.is_promiscuous.set(is_promiscuous);
    }

    /// Selects whether the network source-routes this function's mapper packets, instead of switching them.
    pub fn set_mapper(&self, is_mapper: bool) {
        self.is_mapper.set(is_mapper);
    }

    /// Creates the admission control for one transport engine. Dropping it releases the engine's reservations.
    pub fn create_admission_control(&self) -> Box<dyn AdmissionControl> {
        self.admission.create_client(self.id.nic)
    }

    #[inline]
    pub(crate) fn is_mapper(&self) -> bool {
        self.is_mapper.get()
    }

    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        self.is_shared
    }

    pub(crate) fn last_class(&self) -> &Cell<Class> {
        &self.last_class
    }

    pub(crate) fn set_shared(&mut self, is_shared: bool) {
        self.is_shared = is_shared;
    }

    pub(crate) fn set_up(&mut self, is_up: bool) {
        self.is_up = is_up;
    }

    /// Removes the address set by [`LinkState::claim_address`].
    pub(crate) fn release_address(&self) {
        self.addresses.release(self.id);
    }

    /// Replaces the switch's address table with an empty one, so that address changes have no effect on forwarding.
    pub(crate) fn detach_from_switch(&mut self) {
        self.addresses = Arc::new(AddressTable::new(0..0));
    }
}
