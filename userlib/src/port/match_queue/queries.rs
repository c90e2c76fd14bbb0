//! The entries of a port's two match queues, and the queries on them.
//!
//! Filters with the same [`Wildcards`] compare the same fields, so among them matching is a hash lookup.

use lanai_protocol::MacAddr;
use rustc_hash::{FxHashMap, FxHashSet};

use super::hash_index::HashIndex;
use super::queue::{Query, QueueEntry};
use super::step_counter::count_step;
use crate::port::address::{PeerSet, PortAddr};
use crate::port::message::{Filter, Message};

/// Each set of wildcards has its own index of the unexpected queue, with one entry for each message. The indexes may
/// have this many entries in total, which bounds their memory. A filter whose index would exceed it searches linearly.
const MAX_INDEX_ENTRIES: usize = 1 << 23;
/// For a long queue, the limit is raised to allow this many complete indexes.
const MIN_INDEX_COUNT: usize = 64;

/// The parts of a message that a filter ignores.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Wildcards {
    any_sender: bool,
    tag_bits: u64,
}

impl Wildcards {
    fn from_filter(filter: &Filter) -> Wildcards {
        Wildcards { any_sender: filter.from.is_none(), tag_bits: filter.ignore }
    }

    /// Returns the only normalized filter with these wildcards that matches `message`.
    fn build_filter(self, message: &Message) -> Filter {
        let from = (!self.any_sender).then_some(message.peer);
        normalize_filter(&Filter {
            from,
            tag: message.tag,
            ignore: self.tag_bits,
            context_id: message.context_id,
        })
    }
}

/// Clears the ignored bits of the tag, so that equivalent filters are equal.
fn normalize_filter(filter: &Filter) -> Filter {
    Filter { tag: filter.tag & !filter.ignore, ..*filter }
}

/// A receive that no message has matched.
pub(in crate::port) struct PostedReceive<B> {
    pub(in crate::port) filter: Filter,
    pub(in crate::port) context: u64,
    pub(in crate::port) buffer: B,
}

#[derive(Default)]
pub(in crate::port) struct ReceiveIndex {
    by_filter: HashIndex<Filter>,
    /// The wildcards of the filters in `by_filter`. A message needs one lookup for each.
    wildcards: FxHashSet<Wildcards>,
    by_context: HashIndex<u64>,
    by_sender: HashIndex<Option<PortAddr>>,
    by_node: HashIndex<Option<MacAddr>>,
}

impl<B> QueueEntry for PostedReceive<B> {
    type Index = ReceiveIndex;
}

impl<B> Query<PostedReceive<B>> for Message {
    #[inline(always)]
    fn matches(&self, receive: &PostedReceive<B>) -> bool {
        receive.filter.matches(self)
    }

    fn search(&self, index: &mut ReceiveIndex, slots: &[Option<PostedReceive<B>>]) -> Option<usize> {
        let ReceiveIndex { by_filter, wildcards, .. } = index;
        by_filter.update(slots, |receive| {
            wildcards.insert(Wildcards::from_filter(&receive.filter));
            normalize_filter(&receive.filter)
        });
        wildcards
            .iter()
            .filter_map(|wildcards| by_filter.find_first(&wildcards.build_filter(self), slots))
            .min()
    }
}

/// Selects posted receives by their context.
pub(in crate::port) struct Context(pub(in crate::port) u64);

impl<B> Query<PostedReceive<B>> for Context {
    fn matches(&self, receive: &PostedReceive<B>) -> bool {
        receive.context == self.0
    }

    fn search(&self, index: &mut ReceiveIndex, slots: &[Option<PostedReceive<B>>]) -> Option<usize> {
        index.by_context.update(slots, |receive| receive.context);
        index.by_context.find_first(&self.0, slots)
    }
}

/// Selects the posted receives whose filters specify a sender in the set.
impl<B> Query<PostedReceive<B>> for PeerSet {
    fn matches(&self, receive: &PostedReceive<B>) -> bool {
        receive.filter.from.is_some_and(|sender| self.to_range().contains(&sender))
    }

    fn search(&self, index: &mut ReceiveIndex, slots: &[Option<PostedReceive<B>>]) -> Option<usize> {
        match *self {
            PeerSet::Port(sender) => {
                index.by_sender.update(slots, |receive| receive.filter.from);
                index.by_sender.find_first(&Some(sender), slots)
            }
            PeerSet::Node(node) => {
                index.by_node.update(slots, |receive| receive.filter.from.map(|sender| sender.node));
                index.by_node.find_first(&Some(node), slots)
            }
        }
    }
}

/// A message that no receive has matched.
#[derive(Debug)]
pub(in crate::port) struct UnexpectedMessage<P> {
    pub(in crate::port) message: Message,
    pub(in crate::port) payload: P,
}

/// One index of all messages for each set of wildcards that a filter has used.
#[derive(Default)]
pub(in crate::port) struct MessageIndex {
    by_wildcards: FxHashMap<Wildcards, HashIndex<Filter>>,
    /// The sum of the slot counts of all indexes.
    entry_count: usize,
}

impl<P> QueueEntry for UnexpectedMessage<P> {
    type Index = MessageIndex;
}

impl<P> Query<UnexpectedMessage<P>> for Filter {
    #[inline(always)]
    fn matches(&self, entry: &UnexpectedMessage<P>) -> bool {
        Filter::matches(self, &entry.message)
    }

    fn search(&self, indexes: &mut MessageIndex, slots: &[Option<UnexpectedMessage<P>>]) -> Option<usize> {
        let wildcards = Wildcards::from_filter(self);
        let indexed_count = indexes.by_wildcards.get(&wildcards).map_or(0, HashIndex::slot_count);
        let entry_count = indexes.entry_count + slots.len() - indexed_count;
        if entry_count > MAX_INDEX_ENTRIES.max(MIN_INDEX_COUNT * slots.len()) {
            let mut slots = slots.iter().inspect(|_| count_step());
            return slots.position(|slot| slot.as_ref().is_some_and(|entry| Query::matches(self, entry)));
        }
        indexes.entry_count = entry_count;
        let index = indexes.by_wildcards.entry(wildcards).or_default();
        index.update(slots, |entry| wildcards.build_filter(&entry.message));
        index.find_first(&normalize_filter(self), slots)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn search_builds_no_index_beyond_entry_limit_and_still_finds_oldest_match() {
        let build_slot =
            |tag| Some(UnexpectedMessage { message: Message { tag, ..Message::default() }, payload: () });
        let slots = [0, 6, 7].map(build_slot);
        let mut indexes =
            MessageIndex { entry_count: MAX_INDEX_ENTRIES - slots.len(), ..MessageIndex::default() };
        assert_eq!(Filter::tag(7).search(&mut indexes, &slots), Some(2));
        assert_eq!(Filter { ignore: 1, ..Filter::tag(7) }.search(&mut indexes, &slots), Some(1));
        assert_eq!((indexes.by_wildcards.len(), indexes.entry_count), (1, MAX_INDEX_ENTRIES));
    }
}
