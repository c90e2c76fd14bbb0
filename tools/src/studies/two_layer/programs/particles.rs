//! Vector arithmetic and time integration for the particle simulations.

use super::program::PartialResult;

pub(super) type Vector = [f64; 3];

/// Adds `scale * vector` to `target`.
pub(super) fn add_scaled(target: &mut Vector, scale: f64, vector: Vector) {
    for (sum, component) in target.iter_mut().zip(vector) {
        *sum += scale * component;
    }
}

/// Returns the displacement from `start` to `end`, and its squared length.
pub(super) fn compute_displacement(start: Vector, end: Vector) -> (Vector, f64) {
    let [x, y, z] = [end[0] - start[0], end[1] - start[1], end[2] - start[2]];
    ([x, y, z], x * x + y * y + z * z)
}

/// Advances the particles by `time_step` with the semi-implicit Euler method.
pub(super) fn advance_particles(
    positions: &mut [Vector],
    velocities: &mut [Vector],
    accelerations: &[Vector],
    time_step: f64,
) {
    for ((position, velocity), acceleration) in positions.iter_mut().zip(velocities).zip(accelerations) {
        add_scaled(velocity, time_step, *acceleration);
        add_scaled(position, time_step, *velocity);
    }
}

/// Returns the components of `vectors`, the first of which belongs to particle `first_index`.
pub(super) fn to_partial_result(first_index: usize, vectors: &[Vector]) -> PartialResult {
    (3 * first_index..).zip(vectors.as_flattened().iter().copied()).collect()
}
