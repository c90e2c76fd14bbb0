//! A loom model test of the library's sleeping and waking. It runs the real adapter, with its progress thread, against
//! the real engine, on threads that loom schedules.
//!
//! A thread can be preempted wherever it reads the clock, prepares to wait or calls its backend. Memory is sequentially
//! consistent. The clock advances only when all threads sleep, so a lost wakeup shows as a wait that took time.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::Duration;

use lanai_driver::{BusAddr, MacAddr, Result, Time};
use lanai_hal::{
    Access, BarLayout, Device, Executor, Interrupt, InterruptKind, MappedRegion, Region, Runtime, lock_mutex,
};
use lanai_transport::{Engine, EngineConfig, ring};

use super::handle::Adapter;
use crate::backend::traits::{Backend, StartedBackend};
use crate::buffer::extent::ProcessMemory;

const STACK_WORDS: usize = 32 << 10;
/// Maximum number of preemptions in one run. `LOOM_MAX_PREEMPTIONS` overrides it.
const MAX_PREEMPTIONS: usize = 1;

struct Thread {
    handle: loom::thread::Thread,
    is_woken: AtomicBool,
    /// `None` unless the thread sleeps.
    deadline: Mutex<Option<Time>>,
}

impl Wake for Thread {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        lock_mutex(&self.deadline).take();
        self.handle.unpark();
    }
}

#[derive(Default)]
struct Threads {
    now: Mutex<Time>,
    running: Mutex<Vec<Arc<Thread>>>,
    /// Loom explores a thread switch at each access to this atomic.
    preemption_point: loom::sync::atomic::AtomicUsize,
}

impl Threads {
    fn allow_preemption(&self) {
        self.preemption_point.fetch_add(1, SeqCst);
    }

    fn add_thread(&self, handle: loom::thread::Thread) {
        lock_mutex(&self.running).push(Arc::new(Thread {
            handle,
            is_woken: false.into(),
            deadline: Mutex::new(None),
        }));
    }

    fn find_current(&self) -> Arc<Thread> {
        let id = loom::thread::current().id();
        lock_mutex(&self.running).iter().find(|thread| thread.handle.id() == id).unwrap().clone()
    }

    fn advance_if_all_sleep(&self) {
        let earliest =
            lock_mutex(&self.running).iter().min_by_key(|thread| *lock_mutex(&thread.deadline)).cloned();
        if let Some((thread, deadline)) =
            earliest.and_then(|thread| Some((thread.clone(), (*lock_mutex(&thread.deadline))?)))
        {
            *lock_mutex(&self.now) = deadline;
            thread.wake();
        }
    }
}

struct LoomExecutor(Arc<Threads>);

impl Executor for LoomExecutor {
    fn now(&self) -> Time {
        self.0.allow_preemption();
        *lock_mutex(&self.0.now)
    }

    fn park_until(&self, deadline: Time) {
        let thread = self.0.find_current();
        if self.now() < deadline && !thread.is_woken.load(SeqCst) {
            *lock_mutex(&thread.deadline) = Some(deadline);
            self.0.advance_if_all_sleep();
            while !thread.is_woken.load(SeqCst) {
                loom::thread::park();
            }
        }
        thread.is_woken.store(false, SeqCst);
    }

    fn waker(&self) -> Waker {
        self.0.allow_preemption();
        self.0.find_current().into()
    }

    fn spawn(&self, body: Box<dyn FnOnce() + Send>) -> Result<()> {
        let threads = self.0.clone();
        let spawned = loom::thread::Builder::new().stack_size(STACK_WORDS).spawn(move || {
            body();
            let current = threads.find_current();
            lock_mutex(&threads.running).retain(|thread| !Arc::ptr_eq(thread, &current));
            threads.advance_if_all_sleep();
        });
        self.0.add_thread(spawned.unwrap().thread().clone());
        Ok(())
    }

    fn empty_poll(&self) {
        self.0.allow_preemption();
    }
}

/// A NIC whose engine runs on a separate thread.
#[derive(Clone)]
struct MockNic {
    runtime: Runtime,
    doorbell: Interrupt,
    is_stopped: Arc<AtomicBool>,
}

impl Backend for MockNic {
    fn ring_doorbell(&mut self) -> Result<()> {
        self.doorbell.raise();
        self.poll().map(drop)
    }

    fn poll(&mut self) -> Result<bool> {
        self.runtime.empty_poll();
        Ok(false)
    }

    fn prepare_to_sleep(&mut self) -> Result<Time> {
        Ok(Time::NEVER)
    }

    fn stop(&mut self) -> Result<()> {
        self.is_stopped.store(true, SeqCst);
        self.doorbell.raise();
        Ok(())
    }
}

macro_rules! unreachable_methods {
    ($(fn $name:ident($($argument:ty),*) -> $value:ty;)*) => {
        $(fn $name(&self, $(_: $argument),*) -> Result<$value> { unreachable!() })*
    };
}

// SAFETY: the mock allocates and maps no memory.
#[allow(unsafe_code)]
unsafe impl Device for MockNic {
    fn claim_state(&self) -> &lanai_hal::ClaimState {
        unreachable!()
    }

    fn name(&self) -> &str {
        "model"
    }

    fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    unreachable_methods! {
        fn read(Region, usize, &mut [u8]) -> ();
        fn write(Region, usize, &[u8]) -> ();
        fn map_bar(u8) -> BarLayout;
        fn allocate(usize) -> MappedRegion;
        fn map_dma(&MappedRegion, Access) -> BusAddr;
        fn unmap_dma(BusAddr, usize) -> ();
        fn vector_count(InterruptKind) -> usize;
        fn set_interrupts(InterruptKind, usize) -> Vec<Interrupt>;
        fn reset() -> ();
    }
}

fn open_adapter(runtime: &Runtime, raises_interrupts: bool) -> Adapter {
    let [doorbell, interrupt] = [(); 2].map(|()| Interrupt::new(runtime).unwrap());
    let nic = MockNic { runtime: runtime.clone(), doorbell, is_stopped: Arc::default() };
    let (mac, rings) = (MacAddr([2; 6]), MappedRegion::new_anonymous(ring::SHARED_BYTES).unwrap());
    let address = BusAddr(rings.span().as_ptr().as_ptr().expose_provenance() as u64);
    let (firmware_nic, firmware_interrupt) = (nic.clone(), interrupt.clone());
    let firmware = move || {
        let mut engine = Engine::new(mac, address, EngineConfig::default());
        while firmware_nic.doorbell.wait(Time::NEVER) && !firmware_nic.is_stopped.load(SeqCst) {
            // SAFETY: the engine runs only until the adapter, which keeps the rings mapped, stops it.
            #[allow(unsafe_code)]
            let memory = unsafe { ProcessMemory::new() };
            engine.process_work(Time::ZERO, memory);
            if engine.take_interrupt() && raises_interrupts {
                firmware_nic.runtime.empty_poll();
                firmware_interrupt.raise();
            }
        }
    };
    runtime.spawn("firmware", firmware).unwrap();
    let (backend, device) = (Box::new(nic.clone()), Arc::new(nic));
    Adapter::start(
        StartedBackend { backend, device, mac, rings, interrupt, is_offloaded: true },
        &Default::default(),
    )
    .unwrap()
}

#[derive(Default)]
struct RunCounts {
    total: AtomicU64,
    /// Number of runs in which a query failed, or a thread was woken by a timer.
    delayed: AtomicU64,
}

/// Explores the schedules in which two threads query the engine's counters and then close the adapter.
fn explore_schedules(raises_interrupts: bool) -> Arc<RunCounts> {
    let counts = Arc::<RunCounts>::default();
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound.get_or_insert(MAX_PREEMPTIONS);
    let model_counts = counts.clone();
    checker.check(move || {
        let runtime = Runtime::simulated(Arc::new(LoomExecutor(Arc::default())));
        let (thread_runtime, counts) = (runtime.clone(), model_counts.clone());
        let application = move || {
            let adapter = open_adapter(&thread_runtime, raises_interrupts);
            let (start_time, second_adapter) = (thread_runtime.now(), adapter.clone());
            let second_thread =
                thread_runtime.spawn("second", move || second_adapter.query_counters().is_ok());
            let is_first_ok = adapter.query_counters().is_ok();
            let is_second_ok = second_thread.unwrap().join(Duration::from_secs(60)).unwrap();
            drop(adapter);
            let is_delayed = !is_first_ok || !is_second_ok || thread_runtime.now() != start_time;
            counts.delayed.fetch_add(is_delayed.into(), SeqCst);
            counts.total.fetch_add(1, SeqCst);
        };
        runtime.spawn("first", application).unwrap();
    });
    counts
}

#[test]
fn waiters_wake_without_timer_in_every_schedule() {
    let counts = explore_schedules(true);
    let (delayed_count, total_count) = (counts.delayed.load(SeqCst), counts.total.load(SeqCst));
    assert!(delayed_count == 0 && total_count > 100, "{delayed_count} of {total_count} runs needed a timer");
}

#[test]
fn model_detects_lost_wakeup_when_device_raises_no_interrupt() {
    assert_ne!(explore_schedules(false).delayed.load(SeqCst), 0);
}
