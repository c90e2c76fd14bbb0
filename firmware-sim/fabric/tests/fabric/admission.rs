//! Admission control.

use lanai_fabric::units::Rate;
use lanai_fabric::{AdmissionControl, Reservation};
use proptest::prelude::*;

use crate::build_topology;
use crate::properties::create_seeded_config;

#[test]
fn reserve_reports_first_link_without_capacity() {
    let network = build_topology("chain:2x2");
    let mut admission = AdmissionControl::new(network.clone());
    let (find_links, rate) =
        (|from, to| network.routes().find_links(from, to).unwrap(), "1 Gb/s".parse().unwrap());
    let first = admission.reserve(find_links(0, 2), rate).unwrap();
    assert_eq!(
        admission.reserve(find_links(1, 3), rate).unwrap_err().to_string(),
        "link switch0.3 -> switch1.2 cannot carry 1 Gb/s: 800.000 Mb/s of it can still be reserved"
    );
    assert!(admission.reserve(find_links(3, 1), rate).is_ok());
    admission.release(first);
    assert!(admission.reserve(find_links(1, 3), rate).is_ok());
}

proptest! {
    #![proptest_config(create_seeded_config(50))]

    #[test]
    fn reserved_rates_match_reservations_and_stay_within_limit(seed: u64) {
        let (network, mut rng) = (build_topology("mesh:3x3"), fastrand::Rng::with_seed(seed));
        let (mut admission, mut reservations) = (AdmissionControl::new(network.clone()), Vec::<Reservation>::new());
        for _ in 0..200 {
            let rate = Rate::from_bits_per_second(rng.u64(..1_200_000_000));
            match (rng.u8(..4), rng.choice(0..reservations.len())) {
                (0, Some(index)) => admission.release(reservations.swap_remove(index)),
                (1, Some(index)) => {
                    let is_granted = admission.change_rate(&mut reservations[index], rate).is_ok();
                    prop_assert_eq!(is_granted, reservations[index].rate() == rate);
                }
                _ => {
                    let links = network.routes().find_links(rng.usize(..9), rng.usize(..9)).unwrap();
                    let max_reserved_rate = 1_800_000_000 - rate.bits_per_second();
                    let fits = links.iter().all(|&link| admission.reserved_bits_per_second(link) <= max_reserved_rate);
                    let granted = admission.reserve(links, rate);
                    prop_assert_eq!(granted.is_ok(), fits);
                    reservations.extend(granted);
                }
            }
            for link in network.wiring().links() {
                let on_link = reservations.iter().filter(|reservation| reservation.links().contains(&link));
                let reserved_rate: u64 = on_link.map(|reservation| reservation.rate().bits_per_second()).sum();
                prop_assert_eq!(reserved_rate, admission.reserved_bits_per_second(link));
                prop_assert!(reserved_rate <= 1_800_000_000);
            }
        }
    }
}
