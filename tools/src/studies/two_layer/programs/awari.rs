//! Awari: an endgame database for the board game, by retrograde analysis. Each position has bounds on the gain of the
//! player to move. When they tighten, updates go to the preceding positions, in rounds until no bound changes.
//!
//! With so few stones, a move never wraps around the board. A player need not leave the opponent a move, and a player
//! who cannot move loses the remaining stones.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use lanai_userlib::Result;
use lanai_userlib::group::Sum;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::program::{PartialResult, Program, RankContext};

pub(super) const PROGRAM: Program = Program {
    name: "awari",
    optimization: Some("a round's updates for another site are combined into one message"),
    unit_cost: Duration::from_micros(200),
    work_unit: "update",
    run_sequential,
    run_parallel,
};

const MAX_STONES: u8 = 4;
const TO_LEADER_TAG: u32 = 0;
const BETWEEN_LEADERS_TAG: u32 = 1;
const FROM_LEADER_TAG: u32 = 2;
const PIT_COUNT: usize = 12;
const PITS_PER_PLAYER: usize = PIT_COUNT / 2;

/// The pits of the player to move, followed by the opponent's.
type Board = [u8; PIT_COUNT];
/// The lower and upper bound of the net gain of the player to move.
type Bounds = [i8; 2];

/// New bounds for one move from a position.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Update {
    position: u16,
    pit: u16,
    bounds: Bounds,
}

struct Position {
    board: Board,
    /// The moves that lead to this position: the index of the preceding position, the pit, and the captured stones.
    predecessors: Vec<(usize, usize, i8)>,
}

static POSITIONS: LazyLock<Vec<Position>> = LazyLock::new(|| {
    let mut boards = vec![[0; PIT_COUNT]];
    for pit in 0..PIT_COUNT {
        let fill_pit = |board: Board| {
            (0..=MAX_STONES - count_stones(&board) as u8).map(move |count| {
                let mut board = board;
                board[pit] = count;
                board
            })
        };
        boards = boards.into_iter().flat_map(fill_pit).collect();
    }
    let indices: BTreeMap<_, _> = boards.iter().zip(0..).collect();
    let mut positions =
        Vec::from_iter(boards.iter().map(|&board| Position { board, predecessors: Vec::new() }));
    for (from, board) in boards.iter().enumerate() {
        for pit in (0..PITS_PER_PLAYER).filter(|pit| board[*pit] != 0) {
            let next = apply_move(*board, pit);
            let index: usize = indices[&next];
            positions[index].predecessors.push((from, pit, count_stones(board) - count_stones(&next)));
        }
    }
    positions
});

fn count_stones(board: &Board) -> i8 {
    board.iter().sum::<u8>() as i8
}

/// Returns the board after a move from `pit`, from the opponent's side.
fn apply_move(mut board: Board, pit: usize) -> Board {
    let mut last = pit + usize::from(std::mem::take(&mut board[pit]));
    board[pit + 1..=last].iter_mut().for_each(|count| *count += 1);
    while last >= PITS_PER_PLAYER && matches!(board[last], 2 | 3) {
        board[last] = 0;
        last -= 1;
    }
    board.rotate_left(PITS_PER_PLAYER);
    board
}

/// The bounds of the moves of the positions whose index is `first_position` plus a multiple of `stride`.
struct Database {
    stride: usize,
    first_position: usize,
    moves: Vec<[Bounds; PITS_PER_PLAYER]>,
}

fn compute_bounds(moves: &[Bounds; PITS_PER_PLAYER]) -> Bounds {
    [0, 1].map(|side| moves.iter().map(|bounds| bounds[side]).fold(i8::MIN, i8::max))
}

fn push_updates(position: usize, [lower, upper]: Bounds, updates: &mut Vec<Update>) {
    updates.extend(POSITIONS[position].predecessors.iter().map(|&(from, pit, captured)| Update {
        position: from as u16,
        pit: pit as u16,
        bounds: [captured - upper, captured - lower],
    }));
}

impl Database {
    /// Returns the database and the updates of the first round.
    fn new(first_position: usize, stride: usize) -> (Database, Vec<Update>) {
        let (mut moves, mut updates) = (Vec::new(), Vec::new());
        for (index, Position { board, .. }) in
            POSITIONS.iter().enumerate().skip(first_position).step_by(stride)
        {
            let stone_count = count_stones(board);
            moves.push(std::array::from_fn(|pit| {
                [-stone_count, if board[pit] == 0 { -stone_count } else { stone_count }]
            }));
            push_updates(index, compute_bounds(&moves[moves.len() - 1]), &mut updates);
        }
        (Database { stride, first_position, moves }, updates)
    }

    /// Applies the updates of one round, and returns those of the next.
    fn apply_updates(&mut self, updates: &[Update]) -> Vec<Update> {
        let (mut previous_bounds, mut next) = (BTreeMap::new(), Vec::new());
        for update in updates {
            let moves = &mut self.moves[usize::from(update.position) / self.stride];
            previous_bounds.entry(usize::from(update.position)).or_insert_with(|| compute_bounds(moves));
            moves[usize::from(update.pit)] = update.bounds;
        }
        for (position, previous_bounds) in previous_bounds {
            let bounds = compute_bounds(&self.moves[position / self.stride]);
            if bounds != previous_bounds {
                push_updates(position, bounds, &mut next);
            }
        }
        next
    }

    fn to_partial_result(&self) -> PartialResult {
        let to_elements = |(index, moves)| {
            (2 * (self.first_position + index * self.stride)..).zip(compute_bounds(moves).map(f64::from))
        };
        self.moves.iter().enumerate().flat_map(to_elements).collect()
    }
}

fn run_sequential(_: u64, _: usize) -> Vec<f64> {
    let (mut database, mut updates) = Database::new(0, 1);
    while !updates.is_empty() {
        updates = database.apply_updates(&updates);
    }
    database.to_partial_result().into_iter().map(|(_, bound)| bound).collect()
}

fn partition_updates(
    updates: &[Update],
    bin_count: usize,
    get_bin: impl Fn(usize) -> usize,
) -> Vec<Vec<Update>> {
    let mut bins = vec![Vec::new(); bin_count];
    for update in updates {
        bins[get_bin(update.position.into())].push(*update);
    }
    bins
}

/// Sends one message to each rank that has updates. Returns this rank's updates, or `None` if no rank has any.
fn route_directly(context: &RankContext<'_>, round: u32, updates: &[Update]) -> Result<Option<Vec<Update>>> {
    let bins = partition_updates(updates, context.rank_count, |position| position % context.rank_count);
    let mut counts = Vec::from_iter(bins.iter().map(|bin| u16::from(!bin.is_empty())));
    for (to, bin) in bins.iter().enumerate().filter(|(_, bin)| !bin.is_empty()) {
        context.group.send(to, round, bin)?;
    }
    context.group.all_reduce(&mut counts, Sum)?;
    let mut received = Vec::new();
    for _ in 0..counts[context.rank] {
        received.extend(context.group.receive::<Update>(None, Some(round), context.timeout)?.data);
    }
    Ok(counts.iter().any(|count| *count != 0).then_some(received))
}

/// Routes the updates through the first rank of each site. A message from such a leader starts with a marker update
/// unless the analysis has finished.
fn route_by_site(context: &RankContext<'_>, updates: &[Update]) -> Result<Option<Vec<Update>>> {
    let (group, site_ranks) = (context.group, context.site_ranks(context.rank));
    let add_marker =
        |is_active: bool, updates: &[Update]| [is_active.then(Update::default).as_slice(), updates].concat();
    group.send(site_ranks[0], TO_LEADER_TAG, updates)?;
    if context.rank == site_ranks[0] {
        let mut site_updates: Vec<Update> = Vec::new();
        for &from in site_ranks {
            site_updates.extend(context.receive::<Update>(from, TO_LEADER_TAG)?);
        }
        let bins = partition_updates(&site_updates, group.clusters().len(), |position| {
            group.cluster_of(position % context.rank_count)
        });
        for (ranks, bin) in group.clusters().iter().zip(bins) {
            group.send(ranks[0], BETWEEN_LEADERS_TAG, &add_marker(!site_updates.is_empty(), &bin))?;
        }
        let (mut is_active, mut received) = (false, Vec::new());
        for ranks in group.clusters() {
            let message = context.receive::<Update>(ranks[0], BETWEEN_LEADERS_TAG)?;
            if let Some((_marker, updates)) = message.split_first() {
                is_active = true;
                received.extend(updates);
            }
        }
        let bins = partition_updates(&received, context.rank_count, |position| position % context.rank_count);
        site_ranks
            .iter()
            .try_for_each(|&to| group.send(to, FROM_LEADER_TAG, &add_marker(is_active, &bins[to])))?;
    }
    let message = context.receive::<Update>(site_ranks[0], FROM_LEADER_TAG)?;
    Ok(message.split_first().map(|(_marker, updates)| updates.to_vec()))
}

fn run_parallel(context: &RankContext<'_>) -> Result<PartialResult> {
    let (mut database, mut updates) = Database::new(context.rank, context.rank_count);
    for round in 0.. {
        let received = if context.is_topology_aware {
            route_by_site(context, &updates)
        } else {
            route_directly(context, round, &updates)
        };
        let Some(received) = received? else { break };
        context.simulate_work(received.len());
        updates = database.apply_updates(&received);
    }
    Ok(database.to_partial_result())
}
