//! Support for the `handoffs` unit tests, which check cross-thread synchronization with loom.
//!
//! Loom runs a model in every interleaving of its threads, with every stale read that the memory orderings allow.
//! No timer fires in a model, so a lost wake-up is reported as a deadlock.
//!
//! A source file under test imports its atomics from `super::sync`, which is `std::sync`. Its crate's `handoffs` module
//! compiles the file a second time, with [`sync`] under that name. The checks thus run in an ordinary test build. Each
//! check also runs with one ordering weakened, and must then fail.

mod runtime;
pub mod sync;

pub use loom::cell::Cell;
pub use loom::thread::{spawn, yield_now};
pub use runtime::FrozenRuntime;

/// Part of loom's panic message when all threads are blocked.
pub const DEADLOCK: &str = "deadlock";
/// Part of loom's panic message for a data race.
pub const DATA_RACE: &str = "Causality violation";

/// The default limit on preemptions in one execution. `LOOM_MAX_PREEMPTIONS` overrides it.
const DEFAULT_MAX_PREEMPTIONS: usize = 3;

/// Runs `model` in every interleaving.
///
/// # Panics
/// If any execution panics, deadlocks or has a data race.
pub fn assert_model_passes(model: fn()) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound.get_or_insert(DEFAULT_MAX_PREEMPTIONS);
    checker.check(model);
}

/// Runs `model` with every `operation` (such as "load" or "fence") in the source file `file_name` made `Relaxed`.
///
/// # Panics
/// Unless an execution fails with a message that contains `expected_message`.
#[track_caller]
pub fn assert_fails_when_relaxed(
    file_name: &'static str,
    operation: &'static str,
    expected_message: &str,
    model: fn(),
) {
    sync::atomic::RELAXED_OPERATION.set(Some((file_name, operation)));
    assert_model_fails(expected_message, model);
    sync::atomic::RELAXED_OPERATION.set(None);
}

/// Runs `model` in every interleaving.
///
/// # Panics
/// Unless an execution fails with a message that contains `expected_message`.
#[track_caller]
pub fn assert_model_fails(expected_message: &str, model: fn()) {
    let result = std::panic::catch_unwind(|| assert_model_passes(model));
    let Err(panic) = result else { panic!("the model passed; expected the failure {expected_message:?}") };
    let message =
        panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    assert!(message.is_some_and(|message| message.contains(expected_message)), "{message:?}");
}
