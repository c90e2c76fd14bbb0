//! Loom checks of the wake-up protocol.

#[path = "doorbell.rs"]
#[allow(clippy::duplicate_mod, unreachable_pub, reason = "compiled a second time, against loom's atomics")]
mod doorbell;

use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use lanai_loom::sync::atomic::{AtomicU32, fence};
use lanai_loom::sync::{self, Notify};
use lanai_loom::{
    DEADLOCK, assert_fails_when_relaxed, assert_model_fails, assert_model_passes, spawn, yield_now,
};

use self::doorbell::IdleState;
use crate::Time;

/// Publishes two bursts while the firmware goes idle. Without `has_timed_polls`, only the doorbell wakes the firmware.
fn run_doorbell_model(has_timed_polls: bool) {
    const BURST_COUNT: u32 = 2;

    let shared = Rc::new(([0; 2].map(AtomicU32::new), Notify::new()));
    let driver = shared.clone();
    spawn(move || {
        let ([published_count, need_wakeup], wakeup) = &*driver;
        for count in 1..=BURST_COUNT {
            published_count.store(count, Release);
            if doorbell::take_wakeup_request(need_wakeup) {
                wakeup.notify();
            }
        }
    });
    let ([published_count, need_wakeup], wakeup) = &*shared;
    let mut idle_state = IdleState::new(!has_timed_polls);
    for count in 1..=BURST_COUNT {
        let mut next_poll_time = idle_state.request_wakeup(need_wakeup, Time::ZERO);
        while published_count.load(Acquire) < count {
            // Loom's yield models the passing of time: a later load does not return the same stale value.
            if next_poll_time == Time::NEVER {
                wakeup.wait();
            } else {
                yield_now();
            }
            next_poll_time = idle_state.request_wakeup(need_wakeup, Time::ZERO);
        }
        doorbell::cancel_wakeup_request(need_wakeup);
    }
}

#[test]
fn firmware_finds_work_that_is_published_as_it_goes_idle() {
    assert_model_passes(|| run_doorbell_model(true));
    assert_model_fails(DEADLOCK, || run_doorbell_model(false));
}

#[test]
fn idle_poll_interval_doubles_until_activity_resets_it() {
    assert_model_passes(|| {
        let (mut idle_state, need_wakeup) = (IdleState::new(false), AtomicU32::new(0));
        let mut now = Time::ZERO;
        for interval_us in [100, 200, 400, 800] {
            let next_poll_time = idle_state.request_wakeup(&need_wakeup, now);
            assert_eq!(next_poll_time - now, Duration::from_micros(interval_us));
            now = next_poll_time;
        }
        doorbell::cancel_wakeup_request(&need_wakeup);
        assert_eq!(idle_state.request_wakeup(&need_wakeup, now) - now, Duration::from_micros(100));
    });
}

/// Only `request_wakeup` is production code here. The rest reproduces, in order, the accesses of the driver's
/// `Nic::wait` and of the firmware's interrupt delivery, with the two tokens merged into one.
#[test]
fn driver_wakes_when_frame_arrives_during_token_return() {
    const FRAME_COUNT: u32 = 2;

    fn model() {
        let shared = Rc::new(([0; 3].map(AtomicU32::new), Notify::new()));
        let firmware = shared.clone();
        spawn(move || {
            let ([completion_count, token, valid], interrupt) = &*firmware;
            let need_wakeup = AtomicU32::new(0);
            let try_interrupt = || {
                let has_token = token.load(Acquire) != 0;
                if has_token {
                    token.store(0, Relaxed);
                    valid.store(1, Release);
                    interrupt.notify();
                }
                has_token
            };
            for count in 1..=FRAME_COUNT {
                completion_count.store(count, Release);
                if !try_interrupt() {
                    IdleState::new(true).request_wakeup(&need_wakeup, Time::ZERO);
                    try_interrupt();
                }
            }
        });
        let ([completion_count, token, valid], interrupt) = &*shared;
        let mut has_token = true;
        loop {
            if valid.load(Acquire) != 0 {
                valid.store(0, Relaxed);
                has_token = true;
            }
            if std::mem::take(&mut has_token) {
                token.store(1, Release);
            }
            fence(SeqCst);
            if completion_count.load(Relaxed) == FRAME_COUNT {
                break;
            }
            interrupt.wait();
        }
    }
    assert_model_passes(model);
    assert_fails_when_relaxed("doorbell.rs", "fence", DEADLOCK, model);
    assert_fails_when_relaxed("handoffs.rs", "fence", DEADLOCK, model);
}
