//! The virtual-time scheduler. When no thread is runnable, the emulator runs, and then the clock advances to the next
//! event.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Wake, Waker};
use std::thread::{self, ThreadId};
use std::time::Duration;

use lanai_hal::{Error, Result};
use lanai_hal::{Executor, MappedRegion, StoreObserver, StoreObserverPause, lock_mutex};
use lanai_protocol::Time;

use super::coroutine::{self, Coroutine};
use crate::emulator::Firmware;
use crate::id::FunctionId;

/// The task ID of the thread that created the simulation, which runs the scheduler while it waits.
const MAIN_TASK: usize = 0;
// An empty poll takes 1/64 of the time since the last event, within these limits, so that idle time needs few polls.
const MIN_POLL_DURATION: Duration = Duration::from_nanos(100);
const MAX_POLL_DURATION: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum TaskState {
    /// Running or ready. If `woken`, the next park returns immediately.
    Runnable {
        woken: bool,
    },
    Parked {
        until: Time,
    },
}

struct Task {
    state: TaskState,
    waker: Waker,
    /// `None` for the main thread, and while the coroutine runs.
    coroutine: Option<Coroutine>,
}

#[derive(Default)]
struct Schedule {
    tasks: Vec<Task>,
    free_ids: Vec<usize>,
    ready: VecDeque<usize>,
    timers: BTreeSet<(Time, usize)>,
    /// The last time at which the emulator had work or a thread was woken.
    last_event_time: Time,
    firmware_timer: Time,
    has_pending_wakeup: bool,
}

impl Schedule {
    fn add_task(&mut self, handle: &Arc<Mutex<Schedule>>, coroutine: Option<Coroutine>) -> usize {
        let id = self.free_ids.pop().unwrap_or(self.tasks.len());
        let waker = Arc::new(TaskWaker { schedule: Arc::downgrade(handle), id }).into();
        let task = Task { state: TaskState::Runnable { woken: false }, waker, coroutine };
        match self.tasks.get_mut(id) {
            Some(slot) => *slot = task,
            None => self.tasks.push(task),
        }
        id
    }

    fn wake(&mut self, id: usize) {
        let previous_state = self.tasks[id].state;
        self.tasks[id].state =
            TaskState::Runnable { woken: matches!(previous_state, TaskState::Runnable { .. }) };
        if let TaskState::Parked { until } = previous_state {
            self.timers.remove(&(until, id));
            self.ready.push_back(id);
        }
    }
}

struct TaskWaker {
    schedule: Weak<Mutex<Schedule>>,
    id: usize,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        if let Some(schedule) = self.schedule.upgrade() {
            let mut schedule = lock_mutex(&schedule);
            schedule.wake(self.id);
            schedule.has_pending_wakeup = true;
        }
    }
}

/// Exclusive access to the emulator, whose stores are not observed.
pub(super) struct FirmwareGuard<'a> {
    firmware: MutexGuard<'a, Firmware>,
    _pause: StoreObserverPause,
}

impl Deref for FirmwareGuard<'_> {
    type Target = Firmware;

    fn deref(&self) -> &Firmware {
        &self.firmware
    }
}

impl DerefMut for FirmwareGuard<'_> {
    fn deref_mut(&mut self) -> &mut Firmware {
        &mut self.firmware
    }
}

pub(super) struct SimExecutor {
    firmware: Mutex<Firmware>,
    /// Never locked while the firmware or a thread runs, since both wake threads.
    schedule: Arc<Mutex<Schedule>>,
    /// The end address of each range of memory that a function shares with its driver, by start address.
    shared_memory: Mutex<BTreeMap<(usize, FunctionId), usize>>,
    nanos: AtomicU64,
    /// The running task. It is outside `schedule`, because every lock of an adapter reads it.
    current_task: AtomicUsize,
    owner_thread: ThreadId,
    interrupt_latency: Duration,
}

impl SimExecutor {
    pub(super) fn new(firmware: Firmware) -> SimExecutor {
        let schedule = Arc::<Mutex<Schedule>>::default();
        lock_mutex(&schedule).add_task(&schedule, None);
        let interrupt_latency = firmware.interrupt_latency();
        SimExecutor {
            interrupt_latency,
            firmware: Mutex::new(firmware),
            schedule,
            shared_memory: Mutex::default(),
            nanos: 0.into(),
            current_task: MAIN_TASK.into(),
            owner_thread: thread::current().id(),
        }
    }

    pub(super) fn lock_firmware(&self) -> FirmwareGuard<'_> {
        FirmwareGuard { firmware: lock_mutex(&self.firmware), _pause: StoreObserverPause::start() }
    }

    /// Returns `None` if the emulator is running or has panicked.
    pub(super) fn try_lock_firmware(&self) -> Option<MutexGuard<'_, Firmware>> {
        self.firmware.try_lock().ok()
    }

    /// Shows the stores to `memory` to the model of `id`, and returns its start address.
    pub(super) fn watch_memory(&self, id: FunctionId, memory: &MappedRegion) -> usize {
        let start = memory.span().as_ptr().addr().get();
        lock_mutex(&self.shared_memory).insert((start, id), start + memory.len());
        start
    }

    /// Reverts [`SimExecutor::watch_memory`] for the memory at `start`, or for all memory of `id`.
    pub(super) fn unwatch_memory(&self, id: FunctionId, start: Option<usize>) {
        let mut shared_memory = lock_mutex(&self.shared_memory);
        match start {
            Some(start) => _ = shared_memory.remove(&(start, id)),
            None => shared_memory.retain(|(_, owner), _| *owner != id),
        }
    }

    /// Runs the ready threads without advancing the clock. Returns `true` when the main thread is next to run.
    pub(super) fn run_ready_tasks(&self) -> bool {
        let mut schedule = lock_mutex(&self.schedule);
        if self.current_task.load(Relaxed) != MAIN_TASK || thread::current().id() != self.owner_thread {
            return false;
        }
        while let Some(id) = schedule.ready.pop_front() {
            let Some(mut coroutine) = schedule.tasks[id].coroutine.take() else { return true };
            self.current_task.store(id, Relaxed);
            drop(schedule);
            let is_suspended = coroutine.resume();
            schedule = lock_mutex(&self.schedule);
            self.current_task.store(MAIN_TASK, Relaxed);
            if is_suspended {
                schedule.tasks[id].coroutine = Some(coroutine);
            } else {
                schedule.free_ids.push(id);
            }
        }
        false
    }

    /// Runs the emulator until it is idle. If that wakes no thread, advances the clock to the next timer.
    /// `has_driver_run` is whether a thread has run since the last call. Returns whether one is ready now.
    fn advance(&self, has_driver_run: bool) -> bool {
        let (now, mut firmware) = (self.now(), self.lock_firmware());
        if has_driver_run {
            firmware.activate_polled();
        }
        let mut has_worked = false;
        let firmware_timer = loop {
            match firmware.enter_idle(now) {
                Some(until) if until > now => break until,
                _ => has_worked = true,
            }
        };
        drop(firmware);
        let mut schedule = lock_mutex(&self.schedule);
        schedule.firmware_timer = firmware_timer;
        if std::mem::take(&mut schedule.has_pending_wakeup) || has_worked {
            schedule.last_event_time = now;
        }
        if schedule.ready.is_empty() {
            let next = firmware_timer.min(schedule.timers.first().map_or(Time::NEVER, |timer| timer.0));
            assert!(next != Time::NEVER, "deadlock: every thread of the simulation waits without a deadline");
            self.nanos.store(next.as_nanos(), Relaxed);
            while let Some(&(_, id)) = schedule.timers.first().filter(|timer| timer.0 <= next) {
                schedule.wake(id);
            }
        }
        !schedule.ready.is_empty()
    }
}

impl StoreObserver for SimExecutor {
    fn observe_store(&self, address: usize) {
        // The emulator is locked while it makes its own stores.
        let Some(mut firmware) = self.try_lock_firmware() else { return };
        let shared_memory = lock_mutex(&self.shared_memory);
        let candidates = shared_memory.range(..(address + 1, FunctionId { nic: 0, function: 0 })).rev();
        for ((_, id), _) in candidates.take_while(|(_, end)| address < **end) {
            firmware.observe_stores(self.now(), *id);
        }
    }
}

impl Executor for SimExecutor {
    fn now(&self) -> Time {
        Time::from_nanos(self.nanos.load(Relaxed))
    }

    fn park_until(&self, deadline: Time) {
        assert!(
            thread::current().id() == self.owner_thread,
            "in a simulation, start threads with Runtime::spawn"
        );
        let mut schedule = lock_mutex(&self.schedule);
        let (id, until) = (self.current_task.load(Relaxed), deadline.max(self.now()));
        if schedule.tasks[id].state == (TaskState::Runnable { woken: true }) {
            schedule.tasks[id].state = TaskState::Runnable { woken: false };
            return;
        }
        schedule.tasks[id].state = TaskState::Parked { until };
        schedule.timers.insert((until, id));
        drop(schedule);
        if id != MAIN_TASK {
            return coroutine::suspend();
        }
        let mut has_driver_run = true;
        while !self.run_ready_tasks() {
            has_driver_run = self.advance(has_driver_run);
        }
    }

    fn waker(&self) -> Waker {
        let schedule = lock_mutex(&self.schedule);
        schedule.tasks[self.current_task.load(Relaxed)].waker.clone()
    }

    fn current_thread_id(&self) -> usize {
        self.current_task.load(Relaxed) + 1
    }

    fn spawn(&self, body: Box<dyn FnOnce() + Send>) -> Result<()> {
        let coroutine =
            Coroutine::new(self.owner_thread, body).map_err(Error::system("allocate a coroutine stack"))?;
        let mut schedule = lock_mutex(&self.schedule);
        let id = schedule.add_task(&self.schedule, Some(coroutine));
        schedule.ready.push_back(id);
        Ok(())
    }

    fn interrupt_latency(&self) -> Duration {
        self.interrupt_latency
    }

    fn empty_poll(&self) {
        let (now, schedule) = (self.now(), lock_mutex(&self.schedule));
        let idle_duration =
            if schedule.has_pending_wakeup { Duration::ZERO } else { now - schedule.last_event_time };
        let scaled_end_time =
            (now + (idle_duration / 64).min(MAX_POLL_DURATION)).min(schedule.firmware_timer);
        drop(schedule);
        let until = scaled_end_time.max(now + MIN_POLL_DURATION);
        while self.now() < until {
            self.park_until(until);
        }
    }
}
