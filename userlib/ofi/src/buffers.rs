//! The application's memory for one operation.

use std::ffi::c_void;

use lanai_userlib::Buffer;
use lanai_userlib::port::MAX_LEN;
use lanai_userlib::provider::rebind_raw_buffer;

use crate::error::{Result, reject_argument};
use crate::ffi::borrow_slice;
use crate::limits::MAX_IOV_COUNT;
use crate::sys::iovec;

/// The maximum number of entries in a [`BufferCache`].
const MAX_CACHED_BUFFERS: usize = 4096;

/// The [`Buffer`]s of completed operations. Reusing one saves a heap allocation for each message.
#[derive(Default)]
pub(crate) struct BufferCache(Vec<Buffer>);

impl BufferCache {
    /// Keeps `buffer`, which must not own its memory, for reuse.
    #[inline(always)]
    pub(crate) fn recycle(&mut self, buffer: Buffer) {
        if self.0.len() < MAX_CACHED_BUFFERS {
            self.0.push(buffer);
        }
    }
}

/// A range of application memory that belongs to the provider until its operation completes.
pub(crate) struct UserBuffer {
    start: *mut u8,
    len: usize,
}

impl UserBuffer {
    #[inline(always)]
    pub(crate) fn into_buffer(self, cache: &mut BufferCache) -> Buffer {
        let Some(mut buffer) = cache.0.pop() else { return self.into_new_buffer() };
        // SAFETY: guaranteed by the caller of the constructor of `UserMemory`.
        unsafe { rebind_raw_buffer(&mut buffer, self.start, self.len) };
        buffer
    }

    pub(crate) fn into_new_buffer(self) -> Buffer {
        // SAFETY: guaranteed by the caller of the constructor of `UserMemory`.
        unsafe { Buffer::from_raw(self.start, self.len) }
    }

    fn as_slice(&self) -> &[u8] {
        // SAFETY: guaranteed by the caller of the constructor of `UserMemory`.
        unsafe { borrow_slice(self.start, self.len) }
    }
}

/// The destination buffers of a vectored receive or read, which is posted with a bounce buffer.
pub(crate) struct ScatterList(Vec<Buffer>);

impl ScatterList {
    /// Copies `bytes` to the buffers in order.
    pub(crate) fn scatter(self, mut bytes: &[u8]) {
        for mut buffer in self.0 {
            let (prefix, remainder) = bytes.split_at(buffer.len().min(bytes.len()));
            buffer[..prefix.len()].copy_from_slice(prefix);
            bytes = remainder;
        }
    }
}

/// The memory that an operation posts on its port.
pub(crate) enum PostedMemory {
    InPlace(UserBuffer),
    /// A bounce buffer, with the buffers to which a receive or a read copies it.
    Bounce(Buffer, Option<Box<ScatterList>>),
}

/// The buffers that the application passed to one call.
pub(crate) enum UserMemory {
    Contiguous(UserBuffer),
    Vectored(Vec<UserBuffer>),
}

impl UserMemory {
    /// # Safety
    /// The `len` bytes at `start` belong to the provider until the operation completes. They are writable if the
    /// operation writes them.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(start: *const c_void, len: usize) -> UserMemory {
        UserMemory::Contiguous(UserBuffer { start: start.cast_mut().cast(), len })
    }

    /// # Safety
    /// `iov` has `count` entries, and each meets the requirements of [`from_raw`](Self::from_raw).
    #[inline(always)]
    pub(crate) unsafe fn from_iov(iov: *const iovec, count: usize) -> Result<UserMemory> {
        if count > MAX_IOV_COUNT {
            let reason = format_args!("the iov count is {count}; expected at most {MAX_IOV_COUNT}");
            return Err(reject_argument(reason));
        }
        let convert = |entry: &iovec| UserBuffer { start: entry.iov_base.cast(), len: entry.iov_len };
        // SAFETY: guaranteed by the caller.
        Ok(match unsafe { borrow_slice(iov, count) } {
            [] => UserMemory::Contiguous(UserBuffer { start: std::ptr::null_mut(), len: 0 }),
            [entry] => UserMemory::Contiguous(convert(entry)),
            entries => UserMemory::Vectored(entries.iter().map(convert).collect()),
        })
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        match self {
            UserMemory::Contiguous(buffer) => buffer.len,
            UserMemory::Vectored(buffers) => buffers.iter().map(|buffer| buffer.len).sum(),
        }
    }

    /// Prepares the memory for a send or a write. With `must_copy`, the application may reuse it immediately.
    #[inline(always)]
    pub(crate) fn into_source(self, must_copy: bool) -> PostedMemory {
        let bytes = match self {
            UserMemory::Contiguous(buffer) if !must_copy => return PostedMemory::InPlace(buffer),
            UserMemory::Contiguous(buffer) => buffer.as_slice().to_vec(),
            UserMemory::Vectored(buffers) => {
                Vec::from_iter(buffers.iter().map(UserBuffer::as_slice)).concat()
            }
        };
        PostedMemory::Bounce(bytes.into(), None)
    }

    /// Prepares the memory for a receive or a read.
    #[inline(always)]
    pub(crate) fn into_destination(self) -> PostedMemory {
        let len = self.len().min(MAX_LEN);
        match self {
            UserMemory::Contiguous(buffer) => PostedMemory::InPlace(buffer),
            UserMemory::Vectored(buffers) => {
                let scatter_list =
                    ScatterList(buffers.into_iter().map(UserBuffer::into_new_buffer).collect());
                PostedMemory::Bounce(vec![0; len].into(), Some(Box::new(scatter_list)))
            }
        }
    }
}
