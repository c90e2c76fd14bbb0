//! Recovery from SIGBUS when a client truncates a file that is mapped for DMA.
//!
//! An access to a page past the end of a file raises SIGBUS. If the address is in a guarded mapping, the handler
//! replaces the mapping with anonymous memory and sets a flag. The access then completes, and the data thread stops
//! the function before its next step. The data path has no additional cost.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{LazyLock, Mutex, OnceLock};
use std::{mem, ptr};

use lanai_hal::{MappedRegion, PAGE_SIZE, lock_mutex};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

/// The maximum number of mapped files of all clients. The kernel allows a process 65,530 mappings,
/// and the allocator needs some too.
const MAX_GUARDS: usize = 49_152;

/// A guarded range; free while `len` is 0.
struct GuardSlot {
    start: AtomicUsize,
    len: AtomicUsize,
    owner: AtomicU64,
    has_faulted: AtomicBool,
}

/// A fixed table, because a signal handler may neither lock nor access memory that can be freed.
static SLOTS: [GuardSlot; MAX_GUARDS] = [const {
    GuardSlot {
        start: AtomicUsize::new(0),
        len: AtomicUsize::new(0),
        owner: AtomicU64::new(0),
        has_faulted: AtomicBool::new(false),
    }
}; MAX_GUARDS];
static FREE_SLOTS: LazyLock<Mutex<Vec<&GuardSlot>>> =
    LazyLock::new(|| Mutex::new(SLOTS.iter().rev().collect()));
static FAULT_COUNT: AtomicU64 = AtomicU64::new(0);
static PREVIOUS_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

/// Returns the number of handled SIGBUS faults.
#[inline]
pub(super) fn fault_count() -> u64 {
    FAULT_COUNT.load(Relaxed)
}

/// Returns the owners of faulted guards that `is_selected` accepts. Each fault is reported once.
pub(super) fn take_faulted_owners(is_selected: impl Fn(u64) -> bool) -> Vec<u64> {
    let faulted =
        SLOTS.iter().filter(|slot| slot.has_faulted.load(SeqCst) && is_selected(slot.owner.load(SeqCst)));
    faulted
        .inspect(|slot| slot.has_faulted.store(false, SeqCst))
        .map(|slot| slot.owner.load(SeqCst))
        .collect()
}

/// Guards one mapping until it is dropped.
pub(super) struct SigbusGuard {
    slot: &'static GuardSlot,
    region: MappedRegion,
}

impl SigbusGuard {
    /// Guards `region`, which must be a complete mapping. Returns `None` if the table is full.
    pub(super) fn new(region: MappedRegion, owner: u64) -> Option<SigbusGuard> {
        PREVIOUS_ACTION.get_or_init(install_handler);
        let slot = lock_mutex(&FREE_SLOTS).pop()?;
        slot.has_faulted.store(false, SeqCst);
        slot.owner.store(owner, SeqCst);
        slot.start.store(region.span().as_ptr().expose_provenance().get(), SeqCst);
        slot.len.store(region.len(), SeqCst);
        Some(SigbusGuard { slot, region })
    }

    pub(super) fn region(&self) -> &MappedRegion {
        &self.region
    }
}

impl Drop for SigbusGuard {
    fn drop(&mut self) {
        self.slot.len.store(0, SeqCst);
        lock_mutex(&FREE_SLOTS).push(self.slot);
    }
}

fn install_handler() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the signature that SA_SIGINFO requires.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
        action.sa_sigaction = handle_sigbus as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

extern "C" fn handle_sigbus(_signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`, and SIGBUS fills in its address.
    let address = unsafe { (*info).si_addr() }.addr();
    if !SLOTS.iter().any(|slot| replace_mapping(slot, address))
        && let Some(previous) = PREVIOUS_ACTION.get()
    {
        // The address is not guarded. The fault repeats on return, and goes to the previous handler.
        // SAFETY: `previous` came from the kernel, and `sigaction` may be called in a handler.
        unsafe { libc::sigaction(libc::SIGBUS, previous, ptr::null_mut()) };
    }
}

fn replace_mapping(slot: &GuardSlot, address: usize) -> bool {
    let (start, len) = (slot.start.load(SeqCst), slot.len.load(SeqCst));
    // Another thread may be reusing the slot; reading `start` twice detects a torn read of `start` and `len`.
    if address.wrapping_sub(start) >= len || slot.start.load(SeqCst) != start {
        return false;
    }
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the faulting thread is using this range, so its `MappedRegion` is alive. The range stays mapped,
    // and to a `Span` the new contents are a write by another process.
    let replaced = unsafe { mmap_anonymous(ptr::with_exposed_provenance_mut(start), len, access, flags) };
    if let Ok(memory) = replaced {
        // The faulting access reads all ones, as after a PCI master abort. Zeros would look like a success status.
        // SAFETY: a mapping is whole pages, so the page around `address` is within it.
        unsafe { memory.cast::<u8>().add((address - start) & !(PAGE_SIZE - 1)).write_bytes(0xff, PAGE_SIZE) };
    }
    slot.has_faulted.store(true, SeqCst);
    FAULT_COUNT.fetch_add(1, SeqCst);
    replaced.is_ok()
}
