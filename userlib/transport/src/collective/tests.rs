//! Executes all members' schedules against each other through in-memory queues.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use strum::VariantArray;
use zerocopy::{FromBytes, IntoBytes};

use super::*;

/// The map `x -> a x + b`, as `[a, b]`. Composition of such maps is associative but not commutative.
type Affine = [u32; 2];

fn combine_operands(commutes: bool, [a, b]: Affine, [c, d]: Affine) -> Affine {
    if commutes {
        [a.wrapping_add(c), b.wrapping_add(d)]
    } else {
        [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
    }
}

/// The messages on which a member's state depends.
#[derive(Clone)]
struct CausalHistory {
    /// A bitmap of the ranks from which a chain of messages leads to the member.
    known_ranks: [u64; 4],
    /// The maximum number of WAN links in any such chain.
    wan_hop_count: usize,
}

struct RunResult {
    data: Vec<Vec<Affine>>,
    histories: Vec<CausalHistory>,
    wan_bytes: usize,
}

fn generate_input(call: &Call, size: usize, rank: usize) -> Vec<Affine> {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    let count = call.len / 8 * if call.operation.has_blocks() { size } else { 1 };
    (0..count).map(|_| [random.u32(..) | 1, random.u32(..)]).collect()
}

fn run_schedules(call: &Call, layout: &ClusterLayout) -> RunResult {
    let size = layout.size();
    let schedules: Vec<_> = (0..size).map(|rank| Schedule::new(call, layout, rank)).collect();
    let mut workspaces: Vec<_> = (0..size)
        .map(|rank| {
            [generate_input(call, size, rank).as_bytes(), &vec![0xee; schedules[rank].scratch_len]].concat()
        })
        .collect();
    let mut histories = vec![CausalHistory { known_ranks: [0; 4], wan_hop_count: 0 }; size];
    for (rank, history) in histories.iter_mut().enumerate() {
        history.known_ranks[rank / 64] = 1 << (rank % 64);
    }
    let mut queues: FxHashMap<_, VecDeque<(Vec<u8>, CausalHistory)>> = FxHashMap::default();
    let mut next_steps = vec![0; size];
    let mut runnable_ranks = Vec::from_iter(0..size);
    let mut wan_bytes = 0;
    let operator = |left, right| combine_operands(call.reduction.commutes, left, right);
    while let Some(rank) = runnable_ranks.pop() {
        while let Some(step) = schedules[rank].steps.get(next_steps[rank]).cloned() {
            let (workspace, history) = (&mut workspaces[rank], &mut histories[rank]);
            let step = match step {
                ScheduleStep::Multicast { bytes } if rank != call.root => ScheduleStep::Receive {
                    from: call.root,
                    lane: MessageType::Confirm,
                    bytes,
                    merge: Merge::Replace,
                },
                step => step,
            };
            let mut send = |to, lane, bytes: &[u8]| {
                let wan_hops = usize::from(layout.cluster_of(to) != layout.cluster_of(rank));
                wan_bytes += wan_hops * bytes.len();
                let history = CausalHistory { wan_hop_count: history.wan_hop_count + wan_hops, ..*history };
                queues.entry((rank, to, lane)).or_default().push_back((bytes.to_vec(), history));
                runnable_ranks.push(to);
            };
            match step {
                ScheduleStep::Send { to, lane, bytes } => send(to, lane, &workspace[bytes]),
                ScheduleStep::Multicast { bytes } => {
                    for to in (0..size).filter(|to| *to != rank) {
                        send(to, MessageType::Confirm, &workspace[bytes.clone()]);
                    }
                }
                ScheduleStep::Receive { from, lane, bytes, merge } => {
                    let queue = queues.entry((from, rank, lane)).or_default();
                    let Some((message, sender_history)) = queue.pop_front() else { break };
                    assert_eq!(message.len(), bytes.len(), "{call}");
                    merge_with(merge, &mut workspace[bytes], &message, operator);
                    for (word, sender_word) in history.known_ranks.iter_mut().zip(sender_history.known_ranks)
                    {
                        *word |= sender_word;
                    }
                    history.wan_hop_count = history.wan_hop_count.max(sender_history.wan_hop_count);
                }
                ScheduleStep::Copy { from, bytes, merge } => {
                    let source = workspace[from..][..bytes.len()].to_vec();
                    merge_with(merge, &mut workspace[bytes], &source, operator);
                }
            }
            next_steps[rank] += 1;
        }
    }
    let is_complete = (0..size).all(|rank| next_steps[rank] == schedules[rank].steps.len());
    assert!(is_complete, "{call} deadlocks with {size} members");
    assert!(queues.values().all(VecDeque::is_empty), "{call} leaves unreceived messages with {size} members");
    let data = workspaces.iter().zip(&schedules).map(|(workspace, schedule)| {
        let operands = workspace[..workspace.len() - schedule.scratch_len].chunks(8);
        operands.map(|bytes| Affine::read_from_bytes(bytes).unwrap()).collect()
    });
    RunResult { data: data.collect(), histories, wan_bytes }
}

/// Runs `call`, and compares each member's data with a sequential computation. For a confirmed call, also checks
/// that each member depends on all ranks.
fn run_and_verify(call: &Call, layout: &ClusterLayout) -> RunResult {
    let (size, root, block_len) = (layout.size(), call.root, call.len / 8);
    let result = run_schedules(call, layout);
    let inputs: Vec<_> = (0..size).map(|rank| generate_input(call, size, rank)).collect();
    let mut prefixes = inputs.clone();
    for rank in 1..size {
        let pairs = prefixes[rank - 1].iter().zip(&inputs[rank]);
        prefixes[rank] =
            pairs.map(|(left, right)| combine_operands(call.reduction.commutes, *left, *right)).collect();
    }
    let block = |data: &[Affine], rank: usize| data[rank * block_len..][..block_len].to_vec();
    for (rank, data) in result.data.iter().enumerate() {
        let (actual, expected) = match call.operation {
            Operation::Reduce | Operation::Gather if rank != root => continue,
            Operation::Broadcast => (data.clone(), inputs[root].clone()),
            Operation::Barrier | Operation::Reduce | Operation::AllReduce => {
                (data.clone(), prefixes[size - 1].clone())
            }
            Operation::Gather | Operation::AllGather => {
                (data.clone(), (0..size).flat_map(|from| block(&inputs[from], from)).collect())
            }
            Operation::Scatter => (block(data, rank), block(&inputs[root], rank)),
            Operation::AllToAll => {
                (data.clone(), inputs.iter().flat_map(|input| block(input, rank)).collect())
            }
            Operation::ReduceScatter => (block(data, rank), block(&prefixes[size - 1], rank)),
            Operation::Scan => (data.clone(), prefixes[rank].clone()),
        };
        assert!(actual == expected, "{call} has a wrong result at rank {rank} of {size}");
    }
    for history in result.histories.iter().filter(|_| call.confirm) {
        let known_count: u32 = history.known_ranks.iter().map(|word| word.count_ones()).sum();
        assert_eq!(known_count, size as u32, "{call}");
    }
    result
}

fn build_call(operation: Operation, algorithm: Algorithm, root: usize, count: usize, commutes: bool) -> Call {
    let supports_multicast = matches!(
        operation,
        Operation::Barrier | Operation::Broadcast | Operation::Reduce | Operation::AllReduce
    );
    let call = Call {
        operation,
        algorithm,
        site: Site::Host,
        root: if operation.has_root() { root } else { 0 },
        len: if operation == Operation::Barrier { 0 } else { 8 * count },
        reduction: Reduction { builtin: None, width: 8, commutes },
        confirm: true,
    };
    if algorithm == Algorithm::Multicast && supports_multicast { call } else { call.to_supported() }
}

/// Returns one call for each combination of operation and algorithm.
fn all_calls(root: usize, count: usize, commutes: bool) -> impl Iterator<Item = Call> {
    Operation::VARIANTS.iter().flat_map(move |&operation| {
        Algorithm::VARIANTS
            .iter()
            .map(move |&algorithm| build_call(operation, algorithm, root, count, commutes))
    })
}

#[test]
fn algorithms_match_sequential_result_and_synchronize() {
    let mut random = fastrand::Rng::with_seed(8);
    for size in 1..=33 {
        let contiguous = ClusterLayout::new((0..size).map(|rank| rank / 5));
        let interleaved = ClusterLayout::new((0..size).map(|_| random.u8(..4)));
        for layout in [contiguous, interleaved] {
            for commutes in [false, true] {
                for call in all_calls(random.usize(..size), random.usize(1..4), commutes) {
                    run_and_verify(&call, &layout);
                }
            }
        }
    }
    let layout = ClusterLayout::new((0..256).map(|rank| rank % 3));
    for call in all_calls(77, 1, true) {
        run_and_verify(&call, &layout);
    }
}

#[test]
fn unconfirmed_calls_are_correct_for_each_root() {
    let layout = ClusterLayout::new([0, 1, 1, 0, 2, 2, 2, 1, 0, 3, 3]);
    for call in (0..layout.size()).flat_map(|root| all_calls(root, 2, false)) {
        run_and_verify(&Call { confirm: false, ..call }, &layout);
    }
}

#[test]
fn all_reduce_is_correct_with_recursive_halving() {
    let call = build_call(Operation::AllReduce, Algorithm::Doubling, 0, 2051, true);
    for size in [2, 3, 7, 8, 13] {
        run_and_verify(&call, &ClusterLayout::new(vec![0; size]));
    }
}

#[test]
fn two_layer_uses_one_wan_hop_and_minimal_bytes() {
    let layout = ClusterLayout::new((0..32).map(|rank| rank / 8));
    let wan_block_counts = [0, 3, 3, 12, 24, 24, 96, 768, 96, 6];
    for (&operation, block_count) in Operation::VARIANTS.iter().zip(wan_block_counts) {
        let result = run_and_verify(&build_call(operation, Algorithm::TwoLayer, 11, 1, true), &layout);
        assert_eq!(
            result.histories.iter().map(|history| history.wan_hop_count).max(),
            Some(1),
            "{operation}"
        );
        assert_eq!(result.wan_bytes, 8 * block_count, "{operation}");
    }
}

#[test]
fn message_tag_round_trips_at_field_limits() {
    let builtin = Builtin { kind: NumberKind::F64, reducer: Reducer::Xor }.into();
    let user_defined = Reduction { builtin: None, width: Reduction::MAX_WIDTH, commutes: false };
    for (call, reduction) in
        all_calls(MAX_MEMBERS - 1, 1, true).zip([builtin, user_defined].into_iter().cycle())
    {
        let call = Call { reduction, len: Call::MAX_LEN, ..call };
        let tag =
            MessageTag { call_index: u32::MAX, message_type: MessageType::Response, sequence: 2047, call };
        assert_eq!(MessageTag::from_words(tag.to_words()), Some(tag));
    }
}
