//! Fixtures and fuzz targets that the end-to-end tests in `tests/tests` and the libFuzzer binary in `tests/fuzz` share.

#![allow(clippy::missing_panics_doc, reason = "every fixture reports a test failure by panicking")]

pub mod frames;
pub mod fuzz;
pub mod raw_driver;
pub mod raw_intel_driver;
pub mod raw_virtio;

/// Returns `len` pseudorandom bytes that are determined by `seed`.
pub fn random_bytes(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
