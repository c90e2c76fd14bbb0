//! Admission control for bandwidth reservations.

use crate::network::Network;
use crate::units::Rate;
use crate::wiring::{Hop, LinkId};

/// A reservation that exceeds the unreserved bandwidth of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "link {link} cannot carry {requested}: {:.3} Mb/s of it can still be reserved",
    *available_bits_per_second as f64 / 1e6
)]
pub struct AdmissionError {
    /// The first link on the route with too little bandwidth.
    pub link: Hop,
    /// The requested rate.
    pub requested: Rate,
    /// The bandwidth that can still be reserved on `link`.
    pub available_bits_per_second: u64,
}

/// Bandwidth on every link of a route. It stays reserved until [`AdmissionControl::release`] is called.
#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub struct Reservation {
    links: Vec<LinkId>,
    rate: Rate,
}

impl Reservation {
    /// Returns the reserved rate.
    pub fn rate(&self) -> Rate {
        self.rate
    }

    /// Returns the links of the route.
    pub fn links(&self) -> &[LinkId] {
        &self.links
    }
}

/// The reserved bandwidth of each link of a network.
#[derive(Debug)]
pub struct AdmissionControl {
    network: Network,
    /// In bits per second, by link index.
    reserved_rates: Vec<u64>,
}

impl AdmissionControl {
    /// Creates the state for `network`, with no reservations.
    pub fn new(network: Network) -> AdmissionControl {
        AdmissionControl { reserved_rates: vec![0; network.wiring().links().len()], network }
    }

    /// Reserves `rate` on all of `links`.
    ///
    /// # Errors
    ///
    /// Fails, and reserves nothing, if a link has less than `rate` available.
    pub fn reserve(&mut self, links: Vec<LinkId>, rate: Rate) -> Result<Reservation, AdmissionError> {
        self.add_rate(&links, rate)?;
        Ok(Reservation { links, rate })
    }

    /// Changes the rate of `reservation`.
    ///
    /// # Errors
    ///
    /// Fails, and keeps the previous rate, if a link cannot carry `rate`.
    pub fn change_rate(&mut self, reservation: &mut Reservation, rate: Rate) -> Result<(), AdmissionError> {
        self.subtract_rate(&reservation.links, reservation.rate);
        if let Err(error) = self.add_rate(&reservation.links, rate) {
            for link in &reservation.links {
                self.reserved_rates[link.index()] += reservation.rate.bits_per_second();
            }
            return Err(error);
        }
        reservation.rate = rate;
        Ok(())
    }

    /// Releases the bandwidth of `reservation`.
    pub fn release(&mut self, reservation: Reservation) {
        self.subtract_rate(&reservation.links, reservation.rate);
    }

    /// Returns the sum of the reservations on `link`.
    pub fn reserved_bits_per_second(&self, link: LinkId) -> u64 {
        self.reserved_rates[link.index()]
    }

    /// Returns the limit for the sum of the reservations on `link`.
    pub fn reservable_bits_per_second(&self, link: LinkId) -> u64 {
        let params = self.network.wiring().cable(link).params;
        let payload_rate = params.rate.bits_per_second() as f64 * params.framing.efficiency();
        (payload_rate * self.network.reservable_fraction()).round() as u64
    }

    /// Adds `rate` to all of `links`, or to none.
    fn add_rate(&mut self, links: &[LinkId], rate: Rate) -> Result<(), AdmissionError> {
        for (index, &link) in links.iter().enumerate() {
            let available_bits_per_second =
                self.reservable_bits_per_second(link) - self.reserved_bits_per_second(link);
            if rate.bits_per_second() > available_bits_per_second {
                self.subtract_rate(&links[..index], rate);
                let link = self.network.wiring().hop(link);
                return Err(AdmissionError { link, requested: rate, available_bits_per_second });
            }
            self.reserved_rates[link.index()] += rate.bits_per_second();
        }
        Ok(())
    }

    fn subtract_rate(&mut self, links: &[LinkId], rate: Rate) {
        for link in links {
            self.reserved_rates[link.index()] -= rate.bits_per_second();
        }
    }
}
