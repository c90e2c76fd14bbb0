use fastrand::Rng;

use lanai_protocol::MacAddr;

use super::queries::{Context, PostedReceive, UnexpectedMessage};
use super::queue::MatchQueue;
use super::step_counter::STEP_COUNT;
use crate::port::address::{PeerSet, PortAddr};
use crate::port::message::{Filter, Message};

type ReceiveQueue = MatchQueue<PostedReceive<u64>>;
type MessageQueue = MatchQueue<UnexpectedMessage<u64>>;

fn build_address(port: u64) -> PortAddr {
    PortAddr { port: port as u16, ..PortAddr::default() }
}

fn build_message(port: u64, tag: u64) -> Message {
    Message { peer: build_address(port), tag, ..Message::default() }
}

fn generate_message(rng: &mut Rng) -> Message {
    Message { context_id: rng.u32(..2), ..build_message(rng.u64(..4), rng.u64(..256)) }
}

/// Generates a filter whose mask is one of `mask_count` values, or all ones.
fn generate_filter(rng: &mut Rng, mask_count: u64) -> Filter {
    let Message { peer, tag, context_id, .. } = generate_message(rng);
    let ignore = if rng.u8(..16) == 0 { u64::MAX } else { rng.u64(..mask_count) };
    Filter { from: rng.bool().then_some(peer), tag, ignore, context_id }
}

/// Alternates between phases in which the queue grows and phases in which it drains.
fn should_push(rng: &mut Rng, step: u64) -> bool {
    rng.u8(..10) < if step % 2000 < 500 { 8 } else { 1 }
}

/// Removes the first match by linear search, as the reference model.
fn take_first<T>(model: &mut Vec<T>, predicate: impl FnMut(&T) -> bool) -> Option<T> {
    model.iter().position(predicate).map(|position| model.remove(position))
}

#[test]
fn receive_queue_agrees_with_linear_search() {
    for seed in 0..20 {
        let (mut rng, mut queue, mut model) = (Rng::with_seed(seed), ReceiveQueue::default(), Vec::new());
        for id in 0..6000 {
            if should_push(&mut rng, id) {
                let (filter, context) =
                    (generate_filter(&mut rng, [4, 256][seed as usize % 2]), rng.u64(..64));
                queue.push(PostedReceive { filter, context, buffer: id });
                model.push((filter, context, id));
            } else if rng.bool() {
                let message = generate_message(&mut rng);
                let expected = take_first(&mut model, |(filter, ..)| filter.matches(&message));
                assert_eq!(queue.take(&message).map(|entry| entry.buffer), expected.map(|entry| entry.2));
            } else if rng.u8(..) != 0 {
                let context = rng.u64(..64);
                let expected = take_first(&mut model, |entry| entry.1 == context);
                assert_eq!(
                    queue.take(&Context(context)).map(|entry| entry.buffer),
                    expected.map(|entry| entry.2)
                );
            } else {
                let sender = build_address(rng.u64(..4));
                let peers = if rng.u8(..8) == 0 { PeerSet::Node(sender.node) } else { PeerSet::Port(sender) };
                let is_selected =
                    |filter: &Filter| filter.from.is_some_and(|from| peers.to_range().contains(&from));
                let taken = std::iter::from_fn(|| queue.take(&peers)).map(|entry| entry.buffer);
                assert!(taken.eq(model.extract_if(.., |entry| is_selected(&entry.0)).map(|entry| entry.2)));
            }
            assert_eq!(queue.is_empty(), model.is_empty());
        }
        assert!(queue.iter().map(|entry| entry.buffer).eq(model.iter().map(|entry| entry.2)));
    }
}

#[test]
fn message_queue_agrees_with_linear_search() {
    for seed in 0..20 {
        let (mut rng, mut queue, mut model) = (Rng::with_seed(seed), MessageQueue::default(), Vec::new());
        for id in 0..6000 {
            if should_push(&mut rng, id) {
                let message = generate_message(&mut rng);
                queue.push(UnexpectedMessage { message, payload: id });
                model.push((message, id));
                continue;
            }
            let filter = generate_filter(&mut rng, [4, 256][seed as usize % 2]);
            let expected =
                take_first(&mut model, |(message, _)| filter.matches(message)).map(|entry| entry.1);
            if rng.bool() {
                assert_eq!(queue.find(&filter).map(|entry| entry.payload), expected);
            }
            assert_eq!(queue.take(&filter).map(|entry| entry.payload), expected);
        }
        assert!(queue.iter().map(|entry| entry.payload).eq(model.iter().map(|entry| entry.1)));
    }
}

/// Filters that each select the message `build_message(n % 8, n << 8)`, or an older one that is interchangeable.
const FILTER_BUILDERS: [fn(u64) -> Filter; 5] = [
    |n| Filter::tag(n << 8),
    |n| Filter::tag(n << 8).from(build_address(n % 8)),
    |n| Filter::ANY.from(build_address(n % 8)),
    |n| Filter { ignore: 0xff, ..Filter::tag(n << 8 | 0x55) },
    |n| Filter { ignore: n % 32, from: (n % 3 == 0).then(|| build_address(n % 8)), ..Filter::tag(n << 8) },
];

/// Returns `0..count`, grouped by sender, last sender and last message first.
fn build_worst_case_order(count: u64) -> impl Iterator<Item = u64> {
    (0..8).rev().flat_map(move |sender| (0..count / 8).rev().map(move |n| 8 * n + sender))
}

fn assert_linear_cost(workload: impl Fn(u64)) {
    let [small, large] = [2048, 8 * 2048].map(|count| {
        STEP_COUNT.set(0);
        workload(count);
        STEP_COUNT.get()
    });
    assert!(small >= 2048 && large < 10 * small, "8 times the work took {large} steps instead of {small}");
}

fn post_receives(count: u64, build_filter: fn(u64) -> Filter) -> ReceiveQueue {
    let mut queue = ReceiveQueue::default();
    (0..count).for_each(|n| queue.push(PostedReceive { filter: build_filter(n), context: n, buffer: n }));
    queue
}

#[test]
fn unexpected_messages_taken_out_of_order_cost_linear_steps() {
    for build_filter in FILTER_BUILDERS {
        assert_linear_cost(|count| {
            let mut queue = MessageQueue::default();
            for n in 0..count {
                queue.push(UnexpectedMessage { message: build_message(n % 8, n << 8), payload: n });
            }
            build_worst_case_order(count).for_each(|n| assert!(queue.take(&build_filter(n)).is_some()));
        });
    }
}

#[test]
fn posted_receives_matched_out_of_order_cost_linear_steps() {
    for build_filter in FILTER_BUILDERS {
        assert_linear_cost(|count| {
            let mut queue = post_receives(count, build_filter);
            build_worst_case_order(count)
                .for_each(|n| assert!(queue.take(&build_message(n % 8, n << 8)).is_some()));
        });
    }
}

#[test]
fn cost_of_each_message_with_many_masks_is_independent_of_queue_length() {
    const MASK_COUNT: u64 = 128;
    let count_steps_per_message = |message_count: u64| {
        let mut queue = MessageQueue::default();
        for n in 0..message_count {
            queue.push(UnexpectedMessage { message: build_message(0, n << 8), payload: n });
        }
        STEP_COUNT.set(0);
        for n in (0..message_count).rev() {
            let filter = Filter { ignore: n % MASK_COUNT, ..Filter::tag(n << 8) };
            assert_eq!(queue.take(&filter).unwrap().payload, n);
        }
        STEP_COUNT.get() / message_count
    };
    for step_count in [256, 2048].map(count_steps_per_message) {
        assert!(step_count <= 3 * MASK_COUNT, "a message took {step_count} steps with {MASK_COUNT} masks");
    }
}

#[test]
fn cancellation_in_reverse_order_costs_linear_steps() {
    assert_linear_cost(|count| {
        let mut queue = post_receives(count, Filter::tag);
        (0..count).rev().for_each(|n| assert_eq!(queue.take(&Context(n)).unwrap().buffer, n));
    });
}

#[test]
fn failure_of_each_sender_costs_linear_steps() {
    fn build_sender(n: u64) -> PortAddr {
        PortAddr { node: MacAddr([2, 0, 0, 0, (n >> 8) as u8, n as u8]), port: 1 }
    }
    for build_peers in [PeerSet::Port, |sender: PortAddr| PeerSet::Node(sender.node)] {
        assert_linear_cost(|count| {
            let mut queue = post_receives(count, |n| Filter::ANY.from(build_sender(n)));
            for n in (0..count).rev() {
                let taken = std::iter::from_fn(|| queue.take(&build_peers(build_sender(n))));
                assert!(taken.map(|entry| entry.buffer).eq([n]));
            }
        });
    }
}

#[test]
fn stream_behind_unmatched_receives_costs_linear_steps_and_bounded_memory() {
    assert_linear_cost(|count| {
        let mut queue = post_receives(count, Filter::tag);
        for first_tag in (count..9 * count).step_by(32) {
            let tags = first_tag..first_tag + 32;
            for tag in tags.clone() {
                queue.push(PostedReceive { filter: Filter::tag(tag), context: tag, buffer: tag });
            }
            tags.rev().for_each(|tag| assert_eq!(queue.take(&build_message(0, tag)).unwrap().buffer, tag));
            assert!(queue.indexed_slot_count() as u64 <= 2 * count);
        }
    });
}

#[test]
fn match_at_head_costs_one_step() {
    let mut queue = post_receives(1000, Filter::tag);
    STEP_COUNT.set(0);
    (0..1000).for_each(|tag| assert!(queue.take(&build_message(0, tag)).is_some()));
    assert_eq!(STEP_COUNT.get(), 1000);
}
