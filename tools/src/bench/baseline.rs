//! `copy` and `cache-line`: the hardware limits with which the other results are compared.

use std::hint::{black_box, spin_loop};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;

use lanai_userlib::MAX_MESSAGE;

use super::options::{Options, check_size};
use crate::error::Result;
use crate::report::Row;

/// The amount of work per iteration, which amortizes the cost of reading the clock.
const ROUND_TRIPS_PER_ITERATION: u64 = 64;
const BYTES_PER_ITERATION: usize = 1 << 20;
const STOP: u64 = u64::MAX;

pub(crate) fn measure_copy(options: &Options) -> Result<Vec<Row>> {
    let size = options.size.unwrap_or(1 << 20);
    check_size(size, 1..=MAX_MESSAGE)?;
    let (source, mut destination, copy_count) =
        (vec![1u8; size], vec![0; size], BYTES_PER_ITERATION.div_ceil(size));
    let rate = options.measure_rate(|| {
        (0..copy_count).for_each(|_| black_box(&mut destination).copy_from_slice(black_box(&source)));
        Ok((copy_count * size) as u64)
    })?;
    Ok(vec![Row::new("copy", rate / 1e9, "GB/s").with("bytes", size)])
}

#[repr(align(128))]
struct SharedCounter(AtomicU64);

impl SharedCounter {
    /// Spins until the counter is at least `sequence`, and returns its value. Yields periodically in case both
    /// threads share a core.
    fn wait_until_at_least(&self, sequence: u64) -> u64 {
        loop {
            for _ in 0..256 {
                match self.0.load(Acquire) {
                    value if value >= sequence => return value,
                    _ => spin_loop(),
                }
            }
            thread::yield_now();
        }
    }
}

pub(crate) fn measure_cache_line(options: &Options) -> Result<Vec<Row>> {
    let (counter, mut sequence) = (SharedCounter(AtomicU64::new(0)), 0);
    let rate = thread::scope(|scope| {
        scope.spawn(|| {
            let mut sequence = 1;
            while counter.wait_until_at_least(sequence) != STOP {
                counter.0.store(sequence + 1, Release);
                sequence += 2;
            }
        });
        let rate = options.measure_rate(|| {
            for _ in 0..ROUND_TRIPS_PER_ITERATION {
                counter.0.store(sequence + 1, Release);
                sequence = counter.wait_until_at_least(sequence + 2);
            }
            Ok(2 * ROUND_TRIPS_PER_ITERATION)
        });
        counter.0.store(STOP, Release);
        rate
    })?;
    Ok(vec![Row::new("cache-line", 1e6 / rate, "us")])
}
