//! ASP: all-pairs shortest paths with the Floyd-Warshall algorithm. Each row is broadcast in turn. The broadcasts are
//! totally ordered: the sender first gets a sequence number from a sequencer.

use std::time::Duration;

use lanai_userlib::Result;

use super::program::{PartialResult, Program, RankContext, partition_range};

pub(super) const PROGRAM: Program = Program {
    name: "asp",
    optimization: Some("the sequencer moves to the sender's site, and a row enters each site once"),
    unit_cost: Duration::from_micros(1),
    work_unit: "relaxation",
    run_sequential,
    run_parallel,
};

const VERTEX_COUNT: usize = 128;
const REQUEST_TAG: u32 = 0;
const SEQUENCE_TAG: u32 = 1;

type Row = [u32; VERTEX_COUNT];

fn generate_row(seed: u64, from: usize) -> Row {
    let mut rng = fastrand::Rng::with_seed(seed.wrapping_mul(VERTEX_COUNT as u64).wrapping_add(from as u64));
    std::array::from_fn(|to| if to == from { 0 } else { rng.u32(1..1000) })
}

/// Shortens the distances in `rows` that have a shorter path through the vertex `pivot`.
fn relax_rows(rows: &mut [Row], pivot: usize, pivot_row: &[u32]) {
    for row in rows {
        let distance_to_pivot = row[pivot];
        for (distance, distance_from_pivot) in row.iter_mut().zip(pivot_row) {
            *distance = (*distance).min(distance_to_pivot + distance_from_pivot);
        }
    }
}

fn run_sequential(seed: u64, _: usize) -> Vec<f64> {
    let mut rows = Vec::from_iter((0..VERTEX_COUNT).map(|from| generate_row(seed, from)));
    for pivot in 0..VERTEX_COUNT {
        let pivot_row = rows[pivot];
        relax_rows(&mut rows, pivot, &pivot_row);
    }
    rows.as_flattened().iter().map(|&distance| distance.into()).collect()
}

fn run_parallel(context: &RankContext<'_>) -> Result<PartialResult> {
    let local_range = context.local_range(VERTEX_COUNT);
    let mut rows = Vec::from_iter(local_range.clone().map(|from| generate_row(context.seed, from)));
    // The sequence number follows the row in the message, so any rank that has the last row can become the sequencer.
    let mut message = [0; VERTEX_COUNT + 1];
    for owner in 0..context.rank_count {
        let sequencer = if context.is_topology_aware { context.site_ranks(owner)[0] } else { 0 };
        for pivot in partition_range(VERTEX_COUNT, owner, context.rank_count) {
            if context.rank == owner {
                context.group.send::<u32>(sequencer, REQUEST_TAG, &[])?;
            }
            if context.rank == sequencer {
                context.receive::<u32>(owner, REQUEST_TAG)?;
                context.group.send(owner, SEQUENCE_TAG, &[message[VERTEX_COUNT] + 1])?;
            }
            if context.rank == owner {
                message[..VERTEX_COUNT].copy_from_slice(&rows[pivot - local_range.start]);
                message[VERTEX_COUNT..].copy_from_slice(&context.receive(sequencer, SEQUENCE_TAG)?);
            }
            context.group.broadcast(&mut message, owner)?;
            relax_rows(&mut rows, message[VERTEX_COUNT] as usize - 1, &message[..VERTEX_COUNT]);
            context.simulate_work(rows.len() * VERTEX_COUNT);
        }
    }
    Ok((local_range.start * VERTEX_COUNT..)
        .zip(rows.as_flattened().iter().map(|&distance| distance.into()))
        .collect())
}
