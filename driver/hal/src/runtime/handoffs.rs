//! Loom model check that `Signal` loses no wake-up.

#[path = "signal.rs"]
#[allow(clippy::duplicate_mod, unreachable_pub, reason = "compiled a second time, against loom's atomics")]
mod signal;

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use lanai_loom::sync::atomic::AtomicBool;
use lanai_loom::{DEADLOCK, FrozenRuntime, assert_fails_when_relaxed, assert_model_passes, spawn, sync};
use lanai_protocol::Time;

type Runtime = FrozenRuntime<Time>;

#[test]
fn signal_wakes_waiter_when_earlier_notification_is_in_progress() {
    fn model() {
        let shared = Rc::new((signal::Signal::default(), AtomicBool::new(false)));
        for sets_condition in [false, true] {
            let shared = shared.clone();
            spawn(move || {
                let (signal, condition) = &*shared;
                if sets_condition {
                    condition.store(true, Relaxed);
                }
                signal.notify();
            });
        }
        let (signal, condition) = &*shared;
        let result =
            signal.wait_for(&Runtime::default(), Time::NEVER, || condition.load(Relaxed).then_some(()));
        assert!(result.is_some());
    }
    assert_model_passes(model);
    for operation in ["fetch_add", "load", "store"] {
        assert_fails_when_relaxed("signal.rs", operation, DEADLOCK, model);
    }
}
