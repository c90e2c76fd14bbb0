//! Loom checks of the data thread's inbox.

#[path = "queue.rs"]
#[allow(clippy::duplicate_mod, unreachable_pub, reason = "compiled a second time, against loom's atomics")]
mod queue;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Release};

use lanai_loom::sync::Notify;
use lanai_loom::sync::atomic::AtomicU64;
use lanai_loom::{DEADLOCK, FrozenRuntime, assert_fails_when_relaxed, assert_model_passes, spawn};
use lanai_protocol::Time;
use queue::Inbox;

type Runtime = FrozenRuntime<Time>;

/// The types that `queue` takes from `std::sync`.
mod sync {
    use std::cell::OnceCell;
    use std::sync::atomic::Ordering::{Acquire, Release};

    pub(super) use lanai_loom::sync::atomic;

    pub(super) struct OnceLock<T> {
        value: OnceCell<T>,
        is_set: atomic::AtomicBool,
    }

    impl<T> OnceLock<T> {
        pub(super) fn new() -> OnceLock<T> {
            OnceLock { value: OnceCell::new(), is_set: atomic::AtomicBool::new(false) }
        }

        pub(super) fn get(&self) -> Option<&T> {
            self.is_set.load(Acquire).then(|| self.value.get()).flatten()
        }

        pub(super) fn get_or_init(&self, create: impl FnOnce() -> T) {
            self.value.get_or_init(create);
            self.is_set.store(true, Release);
        }
    }
}

/// A model of crossbeam's queue, with only the release and acquire orderings that any queue provides.
struct SegQueue<T> {
    items: RefCell<VecDeque<T>>,
    len: AtomicU64,
}

impl<T> SegQueue<T> {
    fn new() -> SegQueue<T> {
        SegQueue { items: RefCell::default(), len: AtomicU64::new(0) }
    }

    fn push(&self, item: T) {
        self.items.borrow_mut().push_back(item);
        self.len.fetch_add(1, Release);
    }

    fn pop(&self) -> Option<T> {
        self.len.fetch_update(Acquire, Acquire, |len| len.checked_sub(1)).ok()?;
        self.items.borrow_mut().pop_front()
    }

    fn is_empty(&self) -> bool {
        self.len.load(Acquire) == 0
    }
}

#[test]
fn consumer_wakes_when_job_is_submitted_or_inbox_is_closed() {
    fn model() {
        let shared = Rc::new((Inbox::default(), Notify::new()));
        let client = shared.clone();
        spawn(move || {
            let (inbox, job_done) = &*client;
            inbox.submit(());
            job_done.wait();
            inbox.close();
        });
        let ((inbox, job_done), runtime) = (&*shared, Runtime::default());
        inbox.register_consumer(&runtime);
        while !inbox.is_closed() {
            if inbox.take().is_some() {
                job_done.notify();
            }
            // Any other wait on this thread consumes a pending wake-up.
            runtime.park_until(Time::ZERO);
            inbox.sleep(&runtime, Time::NEVER);
        }
    }
    assert_model_passes(model);
    assert_fails_when_relaxed("queue.rs", "fence", DEADLOCK, model);
}

#[test]
fn job_is_dropped_when_submitted_during_close() {
    fn model() {
        let (inbox, job) = (Rc::new(Inbox::default()), Rc::new(()));
        let client = spawn({
            let (inbox, job) = (inbox.clone(), job.clone());
            move || inbox.submit(job)
        });
        inbox.close();
        client.join().unwrap();
        assert_eq!(Rc::strong_count(&job), 1, "the job was leaked");
    }
    assert_model_passes(model);
    assert_fails_when_relaxed("queue.rs", "fence", "the job was leaked", model);
}
