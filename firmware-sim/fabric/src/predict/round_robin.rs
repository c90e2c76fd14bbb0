//! Queueing delays at one link that serves its inputs round-robin, a whole packet at a time.

use std::collections::BTreeMap;

/// The minimum number of sampled queueing delays for each distinct [`Demand`].
const MIN_SAMPLE_COUNT: usize = 4000;
/// A fixed seed makes predictions repeatable.
const SEED: u64 = 1;

/// The link time that one message needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Demand {
    packet_nanos: u128,
    total_nanos: u128,
}

impl Demand {
    /// Creates the demand of a message that occupies the link for `total_us`, in packets of at most `packet_us`.
    pub(super) fn new(packet_us: f64, total_us: f64) -> Demand {
        let to_nanos = |time_us: f64| u128::from(((time_us * 1e3).round() as u64).max(1));
        Demand { packet_nanos: to_nanos(packet_us), total_nanos: to_nanos(total_us) }
    }
}

/// Samples the queueing delays of each distinct demand, for start times that are independent and uniform within
/// `spread_nanos`. The delays are in microseconds, in ascending order.
pub(super) fn sample_waits(demands: &[Demand], spread_nanos: u128) -> BTreeMap<Demand, Vec<f64>> {
    let mut rng = fastrand::Rng::with_seed(SEED);
    let mut waits: BTreeMap<Demand, Vec<f64>> = demands.iter().map(|&demand| (demand, Vec::new())).collect();
    while waits.values().any(|waits| waits.len() < MIN_SAMPLE_COUNT) {
        let start_times = Vec::from_iter(demands.iter().map(|_| rng.u128(..=spread_nanos)));
        for (demand, wait_nanos) in demands.iter().zip(simulate_waits(demands, &start_times)) {
            waits.entry(*demand).or_default().push(wait_nanos as f64 / 1e3);
        }
    }
    waits.values_mut().for_each(|waits| waits.sort_unstable_by(f64::total_cmp));
    waits
}

/// Returns how many nanoseconds later each message completes than it would on an idle link.
fn simulate_waits(demands: &[Demand], start_times: &[u128]) -> Vec<u128> {
    let mut remaining_nanos = Vec::from_iter(demands.iter().map(|demand| demand.total_nanos));
    let (mut waits, mut now) = (vec![0; demands.len()], 0);
    loop {
        let active = Vec::from_iter(
            (0..demands.len()).filter(|&index| start_times[index] <= now && remaining_nanos[index] > 0),
        );
        let next_start = start_times.iter().copied().filter(|&start| start > now).min();
        let Some(rounds_to_completion) =
            active.iter().map(|&index| (remaining_nanos[index] - 1) / demands[index].packet_nanos).min()
        else {
            let Some(start) = next_start else { return waits };
            now = start;
            continue;
        };
        // Rounds in which no message starts or completes take one step, so the cost does not depend on the sizes.
        let round_nanos: u128 = active.iter().map(|&index| demands[index].packet_nanos).sum();
        let skipped_rounds =
            rounds_to_completion.min(next_start.map_or(u128::MAX, |start| (start - now - 1) / round_nanos));
        for &index in &active {
            remaining_nanos[index] -= skipped_rounds * demands[index].packet_nanos;
        }
        now += skipped_rounds * round_nanos;

        for (index, demand) in demands.iter().enumerate() {
            if start_times[index] <= now && remaining_nanos[index] > 0 {
                let packet_nanos = remaining_nanos[index].min(demand.packet_nanos);
                now += packet_nanos;
                remaining_nanos[index] -= packet_nanos;
                if remaining_nanos[index] == 0 {
                    waits[index] = now - start_times[index] - demand.total_nanos;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn message_waits_for_rest_of_packet_in_progress() {
        let demands = [Demand::new(10.0, 10.0); 2];
        assert_eq!(simulate_waits(&demands, &[0, 4000]), [0, 6000]);
        assert_eq!(simulate_waits(&demands, &[0, 10_000]), [0, 0]);
    }

    #[test]
    fn long_messages_alternate_packets_while_they_overlap() {
        // The second starts halfway through the first, whose remaining 5e11 packets alternate with its own.
        let demands = [Demand::new(0.001, 1e9); 2];
        let half: u128 = 500_000_000_000;
        assert_eq!(simulate_waits(&demands, &[0, half]), [half, half]);
    }

    #[test]
    fn sampled_waits_match_closed_form_for_two_single_packets() {
        // With starts uniform within one packet time T, P(wait <= w) = 1/2 + (w / T)^2 / 2.
        let demand = Demand::new(10.0, 10.0);
        let waits = &sample_waits(&[demand; 2], 10_000)[&demand];
        for wait_us in [0.0, 5.0, 9.0] {
            let fraction = waits.partition_point(|&wait| wait <= wait_us) as f64 / waits.len() as f64;
            assert!((fraction - (0.5 + wait_us * wait_us / 200.0)).abs() < 0.02, "{wait_us}: {fraction}");
        }
    }
}
