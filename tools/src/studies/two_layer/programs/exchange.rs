//! Distribution of each rank's data to the ranks that read it.
//!
//! A *relay set* is a set of readers that share one copy of an owner's data. The owner sends the copy to the set's
//! first rank, which forwards it. In a topology-aware program, all readers at a remote site form one set. Every other
//! reader is a set of one.

use lanai_userlib::Result;
use lanai_userlib::group::Element;

use super::program::RankContext;

pub(super) struct ExchangePlan {
    /// The relay sets of this rank's data.
    pub(super) relay_sets: Vec<Vec<usize>>,
    /// The owners whose data this rank reads, in cyclic order from this rank, each with this rank's relay set.
    pub(super) sources: Vec<(usize, Vec<usize>)>,
}

impl ExchangePlan {
    /// Creates the plan in which `is_reader(reader, owner)` specifies which ranks read which data.
    pub(super) fn new(context: &RankContext<'_>, is_reader: &dyn Fn(usize, usize) -> bool) -> ExchangePlan {
        let find_relay_sets = |owner: usize| {
            let mut relay_sets = Vec::new();
            for site_ranks in context.group.clusters() {
                let mut readers =
                    Vec::from_iter(site_ranks.iter().copied().filter(|&rank| is_reader(rank, owner)));
                if !context.is_topology_aware || site_ranks.contains(&owner) {
                    relay_sets.extend(readers.into_iter().map(|reader| vec![reader]));
                } else if let Some(first_index) = owner.checked_rem(readers.len()) {
                    readers.rotate_left(first_index);
                    relay_sets.push(readers);
                }
            }
            relay_sets
        };
        let owners = (1..context.rank_count).map(|distance| (context.rank + distance) % context.rank_count);
        let sources = owners.filter_map(|owner| {
            let relay_set =
                find_relay_sets(owner).into_iter().find(|relay_set| relay_set.contains(&context.rank))?;
            Some((owner, relay_set))
        });
        ExchangePlan { relay_sets: find_relay_sets(context.rank), sources: sources.collect() }
    }

    /// Sends `get_data(relay_set)` to each relay set, and returns the data of each of `sources`. A message's tag is
    /// the rank of its owner.
    pub(super) fn exchange_data<T: Element>(
        &self,
        context: &RankContext<'_>,
        get_data: impl Fn(&[usize]) -> Vec<T>,
    ) -> Result<Vec<Vec<T>>> {
        for relay_set in &self.relay_sets {
            context.group.send(relay_set[0], context.rank as u32, &get_data(relay_set))?;
        }
        let mut received = vec![Vec::new(); self.sources.len()];
        for (data, (owner, relay_set)) in received.iter_mut().zip(&self.sources) {
            if relay_set[0] == context.rank {
                *data = context.receive(*owner, *owner as u32)?;
                relay_set[1..]
                    .iter()
                    .try_for_each(|&reader| context.group.send(reader, *owner as u32, data))?;
            }
        }
        for (data, (owner, relay_set)) in received.iter_mut().zip(&self.sources) {
            if relay_set[0] != context.rank {
                *data = context.receive(relay_set[0], *owner as u32)?;
            }
        }
        Ok(received)
    }
}
