//! FFT: a one-dimensional Fourier transform, computed on a square matrix with three transposes. Each transpose sends
//! nearly all the data between sites, so there is no topology-aware variant.

use std::f64::consts::TAU;
use std::time::Duration;

use lanai_userlib::group::Algorithm;
use lanai_userlib::{Error, GroupOptions, Result};

use super::program::{PartialResult, Program, RankContext};

pub(super) const PROGRAM: Program = Program {
    name: "fft",
    optimization: None,
    unit_cost: Duration::from_micros(2),
    work_unit: "butterfly",
    run_sequential,
    run_parallel,
};

const MATRIX_SIZE: usize = 128;
const POINT_COUNT: usize = MATRIX_SIZE * MATRIX_SIZE;

type Complex = [f64; 2];

fn generate_point(seed: u64, index: usize) -> Complex {
    let mut rng = fastrand::Rng::with_seed(seed.wrapping_mul(POINT_COUNT as u64).wrapping_add(index as u64));
    [rng.f64() - 0.5, rng.f64() - 0.5]
}

/// Multiplies by the twiddle factor `exp(-2πi * numerator / denominator)`.
fn apply_twiddle_factor([re, im]: Complex, numerator: usize, denominator: usize) -> Complex {
    let (sin, cos) = (-TAU * numerator as f64 / denominator as f64).sin_cos();
    [re * cos - im * sin, re * sin + im * cos]
}

/// Computes a radix-2 FFT. The length of `points` must be a power of two.
fn transform_in_place(points: &mut [Complex]) {
    let bits = points.len().ilog2();
    for index in 0..points.len() {
        points.swap(index, index.max(index.reverse_bits() >> (usize::BITS - bits)));
    }
    for half_length in (0..bits).map(|bit| 1 << bit) {
        for (low, high) in points.chunks_mut(2 * half_length).map(|block| block.split_at_mut(half_length)) {
            for (index, (low, high)) in low.iter_mut().zip(high).enumerate() {
                let [re, im] = apply_twiddle_factor(*high, index, 2 * half_length);
                (*low, *high) = ([low[0] + re, low[1] + im], [low[0] - re, low[1] - im]);
            }
        }
    }
}

fn run_sequential(seed: u64, _: usize) -> Vec<f64> {
    let mut points = Vec::from_iter((0..POINT_COUNT).map(|index| generate_point(seed, index)));
    transform_in_place(&mut points);
    points.into_flattened()
}

/// Exchanges this rank's rows for the same columns.
fn transpose_matrix(context: &RankContext<'_>, points: &mut [Complex]) -> Result<()> {
    let row_count = points.len() / MATRIX_SIZE;
    let mut blocks = Vec::from_iter(
        (0..points.len()).map(|index| points[index % row_count * MATRIX_SIZE + index / row_count]),
    );
    context.group.all_to_all(&mut blocks)?;
    for (index, point) in blocks.into_iter().enumerate() {
        points[index / row_count % row_count * MATRIX_SIZE
            + index / (row_count * row_count) * row_count
            + index % row_count] = point;
    }
    Ok(())
}

fn run_parallel(context: &RankContext<'_>) -> Result<PartialResult> {
    if !MATRIX_SIZE.is_multiple_of(context.rank_count) {
        return Err(Error::invalid("rank count", context.rank_count, format!("a divisor of {MATRIX_SIZE}")));
    }
    context.group.set_options(GroupOptions { algorithm: Some(Algorithm::Direct), ..context.group.options() });
    let local_range = context.local_range(POINT_COUNT);
    let mut points = Vec::from_iter(local_range.clone().map(|index| generate_point(context.seed, index)));
    let transform_rows = |points: &mut [Complex]| {
        points.chunks_mut(MATRIX_SIZE).for_each(transform_in_place);
        context.simulate_work(points.len() / 2 * MATRIX_SIZE.ilog2() as usize);
    };
    transpose_matrix(context, &mut points)?;
    transform_rows(&mut points);
    for (index, point) in local_range.clone().zip(&mut points) {
        *point = apply_twiddle_factor(*point, (index / MATRIX_SIZE) * (index % MATRIX_SIZE), POINT_COUNT);
    }
    context.simulate_work(points.len());
    transpose_matrix(context, &mut points)?;
    transform_rows(&mut points);
    transpose_matrix(context, &mut points)?;
    Ok((2 * local_range.start..).zip(points.into_flattened()).collect())
}
