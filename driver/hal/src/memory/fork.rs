//! Isolates a child of `fork` from its parent's devices.
//!
//! A child would otherwise share DMA memory and BARs with its parent, reset the device when it drops its copy of a
//! driver, and keep the device open after the parent exits. `pthread_atfork` handlers give the child a snapshot of
//! the DMA memory, zeroed pages in place of each BAR, and an unused eventfd in place of each device file descriptor.
//! `posix_spawn` and `vfork` run no handlers, and need none: every file descriptor is close-on-exec.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{DupFlags, dup3};
use rustix::mm::{
    MapFlags, MprotectFlags, MremapFlags, ProtFlags, mmap_anonymous, mprotect, mremap_fixed, munmap,
};

use crate::{Error, Result, Span, lock_mutex};

/// The number of forks between the first process that used this module and the current one.
static GENERATION: AtomicU32 = AtomicU32::new(0);
static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { resources: BTreeMap::new(), next_id: 0, inert_file: None });

thread_local! {
    /// Carries the registry's lock and the snapshots from [`prepare_fork`] to the handler that follows the fork.
    /// It has no destructor, so that it still works for a fork from an `atexit` handler.
    static PENDING_FORK: ManuallyDrop<Cell<Option<PendingFork>>> = const { ManuallyDrop::new(Cell::new(None)) };
}

/// Identifies the process that created an object, without a system call.
#[derive(Clone, Copy, Debug)]
pub struct ProcessGeneration(u32);

impl Default for ProcessGeneration {
    fn default() -> ProcessGeneration {
        ProcessGeneration::current()
    }
}

impl ProcessGeneration {
    /// Returns the generation of the calling process.
    pub fn current() -> ProcessGeneration {
        install_handlers();
        ProcessGeneration(GENERATION.load(Relaxed))
    }

    /// Returns whether the calling process is a forked child of the one that created this value.
    #[inline(always)]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }

    /// Checks that the calling process is the one that opened `device`.
    ///
    /// # Errors
    /// [`Error::Inherited`] in a forked child.
    #[inline]
    pub fn check_owner(self, device: &str) -> Result<()> {
        if self.is_inherited() { Err(Error::Inherited { device: device.into() }) } else { Ok(()) }
    }
}

#[derive(Clone, Copy)]
enum Resource {
    File(RawFd),
    /// A `MAP_SHARED` range.
    Mapping {
        start: NonNull<u8>,
        len: usize,
        contents: ChildContents,
    },
}

// SAFETY: the pointer refers to a mapping of the whole process, which only the fork handlers access through it.
unsafe impl Send for Resource {}

/// The contents of the private memory that replaces a shared mapping in a child.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ChildContents {
    /// The bytes at the time of the fork.
    Snapshot,
    /// Zeros, for device registers and for files that another process may truncate.
    Zeros,
}

struct Registry {
    resources: BTreeMap<u64, Resource>,
    next_id: u64,
    /// The eventfd that replaces each registered file in a child. It is opened with the first registered file, since
    /// the process may have no free descriptor when it forks.
    inert_file: Option<OwnedFd>,
}

/// Excludes one resource from forked children until it is dropped.
#[derive(Debug)]
pub(super) struct ForkExclusion(u64);

/// Owns a device file or socket that forked children must not use or keep open. In a child, its file descriptor
/// refers to an eventfd, on which device and socket operations fail.
#[derive(Debug)]
pub struct ProcessLocal<T> {
    /// Declared first, so that it is dropped before the file is closed.
    _exclusion: ForkExclusion,
    file: T,
}

impl<T: AsRawFd> ProcessLocal<T> {
    /// Wraps `file`, whose file descriptor must stay open until the result is dropped.
    ///
    /// # Errors
    /// If the process has no free file descriptor for the eventfd, which all instances share.
    pub fn new(file: T) -> Result<ProcessLocal<T>> {
        let mut registry = lock_registry();
        if registry.inert_file.is_none() {
            let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
            registry.inert_file = Some(eventfd(0, flags).map_err(Error::system("create an eventfd"))?);
        }
        Ok(ProcessLocal { _exclusion: registry.insert(Resource::File(file.as_raw_fd())), file })
    }
}

impl<T> Deref for ProcessLocal<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.file
    }
}

impl ForkExclusion {
    /// Registers a range that is replaced by private memory in a child.
    ///
    /// # Safety
    /// The range is one whole mapping, and the result is dropped before that is unmapped.
    pub(super) unsafe fn for_mapping(
        start: NonNull<u8>,
        len: usize,
        contents: ChildContents,
    ) -> ForkExclusion {
        lock_registry().insert(Resource::Mapping { start, len, contents })
    }
}

impl Drop for ForkExclusion {
    fn drop(&mut self) {
        lock_mutex(&REGISTRY).resources.remove(&self.0);
    }
}

impl Registry {
    fn insert(&mut self, resource: Resource) -> ForkExclusion {
        self.next_id += 1;
        self.resources.insert(self.next_id, resource);
        ForkExclusion(self.next_id)
    }
}

fn lock_registry() -> MutexGuard<'static, Registry> {
    install_handlers();
    lock_mutex(&REGISTRY)
}

fn install_handlers() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: the handlers are plain functions, which the C library unregisters if this library is unloaded.
        let status =
            unsafe { libc::pthread_atfork(Some(prepare_fork), Some(resume_parent), Some(start_child)) };
        assert_eq!(status, 0, "pthread_atfork is out of memory");
    });
}

/// Private memory that replaces a shared mapping in the child. The parent only unmaps it.
struct Snapshot {
    start: *mut c_void,
    len: usize,
}

impl Snapshot {
    fn new(source: Span<'_>, contents: ChildContents) -> rustix::io::Result<Snapshot> {
        let (protection, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        let len = source.len();
        // SAFETY: the kernel selects the address, so no memory in use is replaced.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, protection, flags) }?;
        if contents == ChildContents::Snapshot {
            // SAFETY: the mapping is new, zeroed and `len` bytes long.
            source.read_bytes(0, unsafe { std::slice::from_raw_parts_mut(start.cast(), len) });
        }
        Ok(Snapshot { start, len })
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        // SAFETY: this is the range that `mmap` returned, and nothing else refers to it.
        _ = unsafe { munmap(self.start, self.len) };
    }
}

struct PendingFork {
    registry: MutexGuard<'static, Registry>,
    /// The snapshots, keyed by resource id. A mapping whose snapshot failed has no entry.
    snapshots: BTreeMap<u64, Snapshot>,
}

/// Takes the snapshots before the fork, because afterwards the parent is free to change the memory.
extern "C" fn prepare_fork() {
    let registry = lock_mutex(&REGISTRY);
    let mut snapshots = BTreeMap::new();
    for (&id, &resource) in &registry.resources {
        let Resource::Mapping { start, len, contents } = resource else { continue };
        // SAFETY: a registered range stays mapped while the registry is locked.
        let source = unsafe { Span::from_raw(start, len) };
        snapshots.extend(Snapshot::new(source, contents).map(|snapshot| (id, snapshot)));
    }
    PENDING_FORK.with(|pending| pending.set(Some(PendingFork { registry, snapshots })));
}

extern "C" fn resume_parent() {
    drop(PENDING_FORK.with(|pending| pending.take()));
}

extern "C" fn start_child() {
    GENERATION.fetch_add(1, Relaxed);
    let Some(PendingFork { mut registry, mut snapshots }) = PENDING_FORK.with(|pending| pending.take())
    else {
        return;
    };
    // The replacements are private to the child, so they are unregistered and a grandchild inherits them normally.
    for (id, resource) in std::mem::take(&mut registry.resources) {
        match resource {
            Resource::File(file) => {
                // SAFETY: a registered file is open, and `ManuallyDrop` leaves it open for its owner.
                let mut file = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(file) });
                // With two open descriptors and no other thread, `dup3` cannot fail.
                _ = registry
                    .inert_file
                    .as_ref()
                    .map(|inert_file| dup3(inert_file, &mut file, DupFlags::CLOEXEC));
            }
            Resource::Mapping { start, len, .. } => {
                // SAFETY: a registered range is one whole mapping, and this is the only thread.
                unsafe { replace_mapping(start.as_ptr().cast(), len, snapshots.remove(&id)) }
            }
        }
    }
}

/// Moves `snapshot` over the range. If that is impossible the range becomes inaccessible, so that the child faults
/// instead of writing to its parent's memory.
///
/// # Safety
/// The range is one whole mapping that no other thread accesses.
unsafe fn replace_mapping(start: *mut c_void, len: usize, snapshot: Option<Snapshot>) {
    // SAFETY: only that range is replaced, and the snapshot is forgotten once it has moved.
    unsafe {
        match snapshot {
            Some(snapshot) if mremap_fixed(snapshot.start, len, len, MremapFlags::MAYMOVE, start).is_ok() => {
                std::mem::forget(snapshot);
            }
            _ => _ = mprotect(start, len, MprotectFlags::empty()),
        }
    }
}
