//! Reference-counted memory mappings.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use lanai_protocol::pci::Access;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, MremapFlags, madvise, mremap_fixed, munmap};
use rustix::process::{Resource, getrlimit};

use crate::memory::fork::{ChildContents, ForkExclusion};
use crate::{Error, Result, Span, lock_mutex};

/// The granularity of DMA mappings in bytes.
pub const PAGE_SIZE: usize = 4096;

/// One `mmap`, which is unmapped on drop.
struct Mapping {
    start: NonNull<u8>,
    len: usize,
    kind: MappingKind,
    /// Set for `MAP_SHARED` memory.
    fork_exclusion: Option<ForkExclusion>,
}

enum MappingKind {
    Private,
    /// A file from a device or another process. If it is sealed against shrinking, no access can raise `SIGBUS`.
    File {
        is_sealed: bool,
    },
    /// This process's sealed memfd. `private_view` is an untouched `MAP_PRIVATE` mapping of the same pages, so that
    /// [`MappedRegion::make_private`] works after the file descriptor has been closed.
    Memfd {
        private_view: Mutex<Option<MappedRegion>>,
    },
}

// SAFETY: the memory is accessed only through `Span`, which tolerates concurrent writes.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        drop(self.fork_exclusion.take());
        // SAFETY: this is the range that `mmap` returned, and every `Span` borrows from an owner of `self`.
        if let Err(error) = unsafe { munmap(self.start.as_ptr().cast(), self.len) } {
            log::warn!("cannot unmap {} bytes: {error}", self.len);
        }
    }
}

/// A shared handle on a range of mapped memory. [`MappedRegion::span`] provides access to the bytes.
#[derive(Clone)]
pub struct MappedRegion {
    start: NonNull<u8>,
    len: usize,
    mapping: Arc<Mapping>,
    /// The file that `mapping` maps from offset 0, if another process may map it too.
    file: Option<Arc<OwnedFd>>,
}

// SAFETY: `start` points into `mapping`, which is `Send` and `Sync`.
unsafe impl Send for MappedRegion {}
// SAFETY: as for `Send`.
unsafe impl Sync for MappedRegion {}

impl MappedRegion {
    /// Maps `len` bytes of zeroed private memory, whose pages are allocated on first access.
    ///
    /// # Errors
    /// [`Error::System`] if `mmap` fails.
    pub fn new_anonymous(len: usize) -> Result<MappedRegion> {
        MappedRegion::map_anonymous(len, MapFlags::NORESERVE)
    }

    /// Maps `len` bytes of zeroed hugepages. `len` must be a multiple of 2 MiB.
    ///
    /// # Errors
    /// [`Error::System`] if `mmap` fails, as it does when too few hugepages are free.
    pub fn new_hugepages(len: usize) -> Result<MappedRegion> {
        MappedRegion::map_anonymous(len, MapFlags::HUGETLB | MapFlags::HUGE_2MB)
    }

    fn map_anonymous(len: usize, flags: MapFlags) -> Result<MappedRegion> {
        let start = map_pages(None, len, Access::READ_WRITE, flags | MapFlags::PRIVATE);
        MappedRegion::from_mapping(start, len, MappingKind::Private)
    }

    /// Maps `len` bytes of a new zeroed memfd called `name`, which another process can map. The memfd is sealed against
    /// resizing.
    ///
    /// # Errors
    /// [`Error::System`] if a system call fails, or with `EFBIG` if `len` exceeds `RLIMIT_FSIZE`.
    pub fn new_shared(name: &str, len: usize) -> Result<MappedRegion> {
        // The limit applies to a memfd too, and `ftruncate` would kill the process with SIGXFSZ.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| len as u64 > limit) {
            let action = format!(
                "create {len} bytes of shared memory with a file size limit (`ulimit -f`) of {limit} bytes"
            );
            return Err(Error::system(action)(Errno::FBIG));
        }
        let create = || {
            let file = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            ftruncate(&file, len as u64)?;
            fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            rustix::io::Result::Ok(file)
        };
        let file = create().map_err(Error::system("create shared memory"))?;
        let map = |flags, kind| {
            MappedRegion::from_mapping(
                map_pages(Some((file.as_fd(), 0)), len, Access::READ_WRITE, flags),
                len,
                kind,
            )
        };
        let private_view =
            Mutex::new(Some(map(MapFlags::PRIVATE | MapFlags::NORESERVE, MappingKind::Private)?));
        let region = map(MapFlags::SHARED, MappingKind::Memfd { private_view })?;
        Ok(MappedRegion { file: Some(Arc::new(file)), ..region })
    }

    /// Maps `len` bytes at `offset` in `file`, without keeping a file descriptor. As with any mapping, a write without
    /// [`Access::WRITE`] or an access beyond the end of the file raises a signal.
    ///
    /// # Errors
    /// [`Error::System`] if `mmap` fails.
    pub fn map_file(file: impl AsFd, offset: u64, len: usize, access: Access) -> Result<MappedRegion> {
        let is_sealed = fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let start = map_pages(Some((file.as_fd(), offset)), len, access, MapFlags::SHARED);
        MappedRegion::from_mapping(start, len, MappingKind::File { is_sealed })
    }

    /// Maps the pages of `parts` a second time, contiguously. Returns `None` if that fails, or unless each part is
    /// whole pages of a file that is sealed against shrinking.
    pub fn concatenate(parts: &[&MappedRegion]) -> Option<MappedRegion> {
        let page_size = rustix::param::page_size();
        let is_page_aligned =
            |part: &MappedRegion| (part.start.addr().get() | part.len).is_multiple_of(page_size);
        let is_sealed = |part: &MappedRegion| {
            matches!(part.mapping.kind, MappingKind::File { is_sealed: true } | MappingKind::Memfd { .. })
        };
        if !parts.iter().all(|part| is_sealed(part) && is_page_aligned(part)) {
            return None;
        }
        let len = parts.iter().try_fold(0usize, |len, part| len.checked_add(part.len))?;
        let (concatenated, mut offset) = (MappedRegion::new_anonymous(len).ok()?, 0);
        for run in parts.chunk_by(|previous, next| previous.is_followed_by(next)) {
            let len = run.iter().map(|part| part.len).sum();
            let (from, to) = (run[0].start.as_ptr(), concatenated.span().at(offset, len).as_ptr().as_ptr());
            // SAFETY: an old length of 0 leaves the source mapped. The replaced range is part of `concatenated`, to
            // which there is no other reference yet.
            if unsafe { mremap_fixed(from.cast(), 0, len, MremapFlags::MAYMOVE, to.cast()) }.is_err() {
                // The failure may have unmapped a range that another thread has since mapped, so it must not be
                // unmapped again.
                std::mem::forget(concatenated);
                return None;
            }
            offset += len;
        }
        Some(concatenated)
    }

    /// Returns whether `next` starts at the end of this region, in the same mapping.
    pub fn is_followed_by(&self, next: &MappedRegion) -> bool {
        Arc::ptr_eq(&self.mapping, &next.mapping)
            && self.start.addr().get() + self.len == next.start.addr().get()
    }

    fn from_mapping(start: MapResult, len: usize, kind: MappingKind) -> Result<MappedRegion> {
        let start = start.and_then(|start| NonNull::new(start.cast()).ok_or(Errno::FAULT));
        let start = start.map_err(|error| Error::system(format!("map {len} bytes"))(error))?;
        let child_contents = match kind {
            MappingKind::Private => None,
            MappingKind::File { .. } => Some(ChildContents::Zeros),
            MappingKind::Memfd { .. } => Some(ChildContents::Snapshot),
        };
        // SAFETY: the range is one new mapping, and `Mapping::drop` drops the exclusion before it unmaps.
        let fork_exclusion =
            child_contents.map(|contents| unsafe { ForkExclusion::for_mapping(start, len, contents) });
        let mapping = Arc::new(Mapping { start, len, kind, fork_exclusion });
        Ok(MappedRegion { start, len, mapping, file: None })
    }

    /// Returns a view of the bytes.
    #[inline]
    pub fn span(&self) -> Span<'_> {
        // SAFETY: the range is inside `mapping`, which the borrow keeps alive.
        unsafe { Span::from_raw(self.start, self.len) }
    }

    /// Returns the length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns a handle on the `len` bytes at `offset`, or `None` if that range is outside the region.
    pub fn get(&self, offset: usize, len: usize) -> Option<MappedRegion> {
        let start = self.span().get(offset, len)?.as_ptr();
        Some(MappedRegion { start, len, ..self.clone() })
    }

    /// Returns whether any other handle on the same mapping exists.
    pub fn has_other_handles(&self) -> bool {
        Arc::strong_count(&self.mapping) > 1
    }

    /// Returns the file through which another process can map this region, and the region's offset in it.
    pub fn file(&self) -> Option<(BorrowedFd<'_>, u64)> {
        Some((
            self.file.as_ref()?.as_fd(),
            (self.start.addr().get() - self.mapping.start.addr().get()) as u64,
        ))
    }

    /// Returns a handle on the same range that does not keep the file descriptor open.
    pub fn without_file(&self) -> MappedRegion {
        MappedRegion { file: None, ..self.clone() }
    }

    /// Replaces a whole [`MappedRegion::new_shared`] mapping by a copy that no other process can access. Returns `None`
    /// for any other memory, and after the first call.
    pub(crate) fn make_private(&self) -> Option<Result<()>> {
        let MappingKind::Memfd { private_view } = &self.mapping.kind else { return None };
        let view = lock_mutex(private_view).take_if(|view| view.len == self.len)?;
        let (from, to) = (view.start.as_ptr().cast(), self.start.as_ptr().cast());
        // `mremap` frees the view's address range for other mappings, so it must not be unmapped again.
        std::mem::forget(view);
        // SAFETY: exactly this range is replaced, in one step and by the same bytes, so no thread's write is lost.
        // Populating then copies each page, without changing it.
        let result = unsafe {
            mremap_fixed(from, self.len, self.len, MremapFlags::MAYMOVE, to)
                .and_then(|_| madvise(to, self.len, Advice::LinuxPopulateWrite))
        };
        Some(result.map_err(Error::system("make shared memory private")))
    }

    /// Frees the pages of [`MappedRegion::new_anonymous`] or [`MappedRegion::new_shared`] memory, which then reads as
    /// zeros.
    ///
    /// # Errors
    /// If the region is not whole pages, or `madvise` fails.
    pub fn discard(&self) -> Result<()> {
        if !self.len.is_multiple_of(rustix::param::page_size()) {
            return Err(Error::invalid_argument(
                "the length to discard",
                self.len,
                "a multiple of the page size",
            ));
        }
        let is_memfd = matches!(self.mapping.kind, MappingKind::Memfd { .. });
        let advice = if is_memfd { Advice::LinuxRemove } else { Advice::LinuxDontNeed };
        // SAFETY: only this range changes, and it stays mapped. A `Span` tolerates that like any concurrent write.
        unsafe { madvise(self.start.as_ptr().cast(), self.len, advice) }
            .map_err(Error::system("discard memory"))
    }
}

type MapResult = rustix::io::Result<*mut std::ffi::c_void>;

/// Maps anonymous memory, or `file` at its offset. This calls the C library, where the preload library intercepts
/// requests for BARs and hugepages.
fn map_pages(file: Option<(BorrowedFd<'_>, u64)>, len: usize, access: Access, flags: MapFlags) -> MapResult {
    let protection = libc::PROT_READ | if access.contains(Access::WRITE) { libc::PROT_WRITE } else { 0 };
    let flags = flags.bits() as libc::c_int | if file.is_some() { 0 } else { libc::MAP_ANONYMOUS };
    let (fd, offset) = file.map_or((-1, 0), |(file, offset)| (file.as_raw_fd(), offset as libc::off_t));
    // SAFETY: the kernel selects the address, so no memory in use is replaced.
    match unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, fd, offset) } {
        libc::MAP_FAILED => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        start => Ok(start),
    }
}

impl fmt::Debug for MappedRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MappedRegion({:p}, {} bytes)", self.start, self.len)
    }
}
