//! The library's state in one process, its lock, and its handling of `fork`.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::{process, ptr};

use corosensei::stack::DefaultStack;
use lanai_hal::lock_mutex;

use crate::error::report;
use crate::memory::bars::BarMappings;
use crate::memory::private::Snapshot;
use crate::memory::shared::SharedFiles;
use crate::paths;
use crate::vfio::files::VfioFiles;

/// The value in glibc's `pthread.h`.
const PTHREAD_CANCEL_DISABLE: c_int = 1;

// Enabling cancellation unwinds if the thread has asynchronous cancellation and a pending request.
unsafe extern "C-unwind" {
    fn pthread_setcancelstate(state: c_int, old_state: *mut c_int) -> c_int;
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) vfio_files: VfioFiles,
    pub(crate) shared_files: SharedFiles,
    pub(crate) bars: BarMappings,
    /// `None` until the program opens a VFIO file.
    pub(crate) trap: Option<TrapState>,
}

/// The state of the installed `SIGSEGV` handler.
pub(crate) struct TrapState {
    /// The action that the program believes to be installed.
    pub(crate) program_action: libc::sigaction,
    /// The stack for the emulation of instructions, since the program's alternate signal stack may be small.
    pub(crate) stack: DefaultStack,
}

// SAFETY: every `Rc` and `Cell` in the state is used only by the thread that holds its lock.
unsafe impl Send for State {}

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
/// The process that owns `STATE`. A child of `vfork` shares the memory, but not the file descriptors or signal actions.
static OWNER_PID: AtomicU32 = AtomicU32::new(0);

type PendingFork = (StateGuard, Vec<Snapshot>);

// These have no destructors, so that they work in signal handlers and while a thread exits.
thread_local! {
    static HOLDS_LOCK: Cell<bool> = const { Cell::new(false) };
    /// Carries the lock and the snapshots from [`prepare_fork`] to the handler that follows the fork.
    static PENDING_FORK: ManuallyDrop<Cell<Option<PendingFork>>> =
        const { ManuallyDrop::new(Cell::new(None)) };
}

/// The lock on the state. All signals are blocked while it is held, because their handlers may access registers.
/// Thread cancellation is disabled, because it would abandon a request or an update of the state.
pub(crate) struct StateGuard {
    state: ManuallyDrop<MutexGuard<'static, State>>,
    /// The signal mask to restore.
    saved_mask: Option<libc::sigset_t>,
    saved_cancel_state: c_int,
}

/// Returns whether the calling thread holds the lock, in which case a hook's caller is the library itself.
pub(crate) fn holds_lock() -> bool {
    HOLDS_LOCK.get()
}

/// Locks the state for a hook. Returns `None` if the hook must pass the call on unchanged.
pub(crate) fn lock() -> Option<StateGuard> {
    if holds_lock() || ![0, process::id()].contains(&OWNER_PID.load(Relaxed)) {
        return None;
    }
    // SAFETY: both sets are valid, and zeros are a valid `sigset_t`.
    let saved_mask = unsafe {
        let [mut all_signals, mut saved_mask] = mem::zeroed();
        libc::sigfillset(&mut all_signals);
        set_signal_mask(&all_signals, &mut saved_mask);
        saved_mask
    };
    let mut guard = lock_in_signal_handler();
    guard.saved_mask = Some(saved_mask);
    Some(guard)
}

/// Locks the state in a thread that has blocked all signals.
pub(crate) fn lock_in_signal_handler() -> StateGuard {
    let saved_cancel_state = replace_cancel_state(PTHREAD_CANCEL_DISABLE);
    HOLDS_LOCK.set(true);
    StateGuard { state: ManuallyDrop::new(lock_mutex(&STATE)), saved_mask: None, saved_cancel_state }
}

/// Sets the thread's cancelability state to `new_state`, and returns the previous one.
fn replace_cancel_state(new_state: c_int) -> c_int {
    let mut old_state = 0;
    // SAFETY: `old_state` is valid for a write. glibc only updates a word of the thread atomically, which is safe in a
    // signal handler.
    unsafe { pthread_setcancelstate(new_state, &mut old_state) };
    old_state
}

/// Sets the thread's signal mask without passing through a hook, and stores the previous one unless `old` is null.
///
/// # Safety
/// `old` is null or valid for a write.
pub(crate) unsafe fn set_signal_mask(mask: &libc::sigset_t, old: *mut libc::sigset_t) {
    const KERNEL_SIGSET_SIZE: usize = 8;
    // SAFETY: the kernel accesses the first 8 bytes of each set.
    unsafe {
        libc::syscall(
            libc::SYS_rt_sigprocmask,
            libc::SIG_SETMASK,
            ptr::from_ref(mask),
            old,
            KERNEL_SIGSET_SIZE,
        )
    };
}

impl Drop for StateGuard {
    fn drop(&mut self) {
        // SAFETY: the guard is not used again.
        unsafe { ManuallyDrop::drop(&mut self.state) };
        HOLDS_LOCK.set(false);
        // This precedes the signal mask, because the handler of a pending signal may not return.
        replace_cancel_state(self.saved_cancel_state);
        if let Some(mask) = &self.saved_mask {
            // SAFETY: the pointer is null.
            unsafe { set_signal_mask(mask, ptr::null_mut()) };
        }
    }
}

impl Deref for StateGuard {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for StateGuard {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static INITIALIZE: extern "C" fn() = initialize;

extern "C" fn initialize() {
    OWNER_PID.store(process::id(), Relaxed);
    // The program may clear its environment later.
    paths::root();
    // SAFETY: the handlers are plain functions, and a preloaded library is never unloaded.
    unsafe { libc::pthread_atfork(Some(prepare_fork), Some(resume_parent), Some(start_child)) };
}

extern "C" fn prepare_fork() {
    let Some(state) = lock() else { return };
    state
        .vfio_files
        .iter_devices()
        .chain(state.bars.iter_devices())
        .for_each(|open| open.device().mark_shared());
    let snapshots = state.shared_files.snapshot_private_memory();
    PENDING_FORK.with(|pending| pending.set(Some((state, snapshots))));
}

extern "C" fn resume_parent() {
    drop(PENDING_FORK.with(|pending| pending.take()));
}

extern "C" fn start_child() {
    let Some((_state, snapshots)) = PENDING_FORK.with(|pending| pending.take()) else { return };
    OWNER_PID.store(process::id(), Relaxed);
    if let Err(errno) = snapshots.into_iter().try_for_each(Snapshot::install) {
        report(format_args!("fork: the child shares private DMA memory with its parent: {errno}"));
    }
}
