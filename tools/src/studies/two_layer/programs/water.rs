//! Water: all-pairs molecular dynamics, with each molecule as one Lennard-Jones site. A rank receives the positions of
//! the following half of the ranks, and returns the forces on their molecules.

use std::time::Duration;

use lanai_userlib::Result;

use super::exchange::ExchangePlan;
use super::particles::{Vector, add_scaled, advance_particles, compute_displacement, to_partial_result};
use super::program::{PartialResult, Program, RankContext};

pub(super) const PROGRAM: Program = Program {
    name: "water",
    optimization: Some("each site caches positions and sums forces"),
    unit_cost: Duration::from_micros(10),
    work_unit: "pair of molecules",
    run_sequential,
    run_parallel,
};

const LATTICE_SIZE: usize = 10;
const MOLECULE_COUNT: usize = LATTICE_SIZE * LATTICE_SIZE * LATTICE_SIZE;
const STEP_COUNT: usize = 2;
const TIME_STEP: f64 = 0.005;
/// The tag of a message with forces is this plus the rank that owns the molecules.
const FORCES_TAG: u32 = 1 << 16;

/// Returns a cubic lattice with random displacements.
fn generate_positions(seed: u64) -> Vec<Vector> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let get_lattice_point = |index: usize| {
        [index % LATTICE_SIZE, index / LATTICE_SIZE % LATTICE_SIZE, index / LATTICE_SIZE / LATTICE_SIZE]
    };
    (0..MOLECULE_COUNT)
        .map(|index| get_lattice_point(index).map(|coordinate| 1.2 * coordinate as f64 + 0.2 * rng.f64()))
        .collect()
}

/// Adds the forces between one molecule and each of `other_positions` to both molecules.
fn add_pair_forces(
    position: Vector,
    force: &mut Vector,
    other_positions: &[Vector],
    other_forces: &mut [Vector],
) {
    for (other_position, other_force) in other_positions.iter().zip(other_forces) {
        let (displacement, squared_distance) = compute_displacement(position, *other_position);
        let inverse_square = squared_distance.recip();
        let inverse_sixth = inverse_square * inverse_square * inverse_square;
        let repulsion = 24.0 * inverse_square * inverse_sixth * (2.0 * inverse_sixth - 1.0);
        add_scaled(force, -repulsion, displacement);
        add_scaled(other_force, repulsion, displacement);
    }
}

fn compute_internal_forces(positions: &[Vector]) -> Vec<Vector> {
    let mut forces = vec![[0.0; 3]; positions.len()];
    for index in 0..positions.len() {
        let (earlier, remaining) = forces.split_at_mut(index);
        add_pair_forces(positions[index], &mut remaining[0], &positions[..index], earlier);
    }
    forces
}

fn run_sequential(seed: u64, _: usize) -> Vec<f64> {
    let (mut positions, mut velocities) = (generate_positions(seed), vec![[0.0; 3]; MOLECULE_COUNT]);
    for _ in 0..STEP_COUNT {
        let forces = compute_internal_forces(&positions);
        advance_particles(&mut positions, &mut velocities, &forces, TIME_STEP);
    }
    velocities.into_flattened()
}

fn run_parallel(context: &RankContext<'_>) -> Result<PartialResult> {
    let (local_range, rank_count) = (context.local_range(MOLECULE_COUNT), context.rank_count);
    let (mut positions, mut velocities) =
        (generate_positions(context.seed)[local_range.clone()].to_vec(), vec![[0.0; 3]; local_range.len()]);
    let plan = ExchangePlan::new(context, &|reader, owner| {
        let distance = (owner + rank_count - reader) % rank_count;
        distance > 0 && (2 * distance < rank_count || (2 * distance == rank_count && reader < owner))
    });
    let receive_forces = |forces: &mut [Vector], from: usize, owner: usize| -> Result<()> {
        for (force, contribution) in forces.iter_mut().zip(context.receive(from, FORCES_TAG + owner as u32)?)
        {
            add_scaled(force, 1.0, contribution);
        }
        Ok(())
    };
    for _ in 0..STEP_COUNT {
        let received = plan.exchange_data(context, |_| positions.clone())?;
        let mut forces = compute_internal_forces(&positions);
        context.simulate_work(local_range.len() * local_range.len().saturating_sub(1) / 2);
        let mut pending_sums = Vec::new();
        for (other_positions, (owner, relay_set)) in received.iter().zip(&plan.sources) {
            let mut other_forces = vec![[0.0; 3]; other_positions.len()];
            for (position, force) in positions.iter().zip(&mut forces) {
                add_pair_forces(*position, force, other_positions, &mut other_forces);
            }
            context.simulate_work(local_range.len() * other_positions.len());
            match relay_set[..] {
                [_] => context.group.send(*owner, FORCES_TAG + *owner as u32, &other_forces)?,
                [first, ..] if first != context.rank => {
                    context.group.send(first, FORCES_TAG + *owner as u32, &other_forces)?
                }
                _ => pending_sums.push((*owner, relay_set, other_forces)),
            }
        }
        for (owner, relay_set, mut other_forces) in pending_sums {
            relay_set[1..].iter().try_for_each(|&reader| receive_forces(&mut other_forces, reader, owner))?;
            context.group.send(owner, FORCES_TAG + owner as u32, &other_forces)?;
        }
        plan.relay_sets
            .iter()
            .try_for_each(|relay_set| receive_forces(&mut forces, relay_set[0], context.rank))?;
        advance_particles(&mut positions, &mut velocities, &forces, TIME_STEP);
    }
    Ok(to_partial_result(local_range.start, &velocities))
}
