//! Hooks for the VIPL and libfabric bindings. They are not part of the stable API.

mod registry;

use std::time::Duration;

pub use registry::AdapterRegistry;

use crate::adapter::handle::Adapter;
use crate::buffer::owned::Buffer;
use crate::error::Result;
use crate::memory::attributes::MemoryHandle;
use crate::port::{self, Port};
use crate::vi;

/// The callback of [`PortExt::set_delivery_hook`]. Its arguments are the receive's context and the received bytes.
pub type DeliveryHook = Box<dyn Fn(u64, &[u8]) + Send>;

/// Waiting on several ports of one adapter.
pub trait AdapterExt {
    /// Waits until one of `ports` has a completion, which is not removed, or until `should_return` returns true.
    /// `should_return` runs under the adapter's lock, after each event and each [`wake_waiters`](Self::wake_waiters).
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) if a port belongs to another adapter,
    /// [`Error::Timeout`](crate::Error::Timeout), and [`Error::DeviceLost`](crate::Error::DeviceLost).
    fn wait_any(&self, ports: &[&Port], timeout: Duration, should_return: impl FnMut() -> bool)
    -> Result<()>;

    /// Makes all threads that are blocked on this adapter check their conditions again.
    fn wake_waiters(&self);
}

impl AdapterExt for Adapter {
    fn wait_any(
        &self,
        ports: &[&Port],
        timeout: Duration,
        should_return: impl FnMut() -> bool,
    ) -> Result<()> {
        self.wait_for_any_port(ports, timeout, should_return)
    }

    fn wake_waiters(&self) {
        self.lock().tx.wait.mark_changed();
    }
}

/// Delivery-complete semantics for receives into several buffers.
pub trait PortExt {
    /// Sets a callback that runs for each receive that a confirmed send has filled, just before the confirmation is
    /// sent. It runs under the lock that a [`port::Batch`] holds, so it must not call the library.
    fn set_delivery_hook(&self, hook: DeliveryHook);
}

impl PortExt for Port {
    fn set_delivery_hook(&self, hook: DeliveryHook) {
        self.install_delivery_hook(hook);
    }
}

/// Polling several ports in turn.
pub trait PortBatchExt {
    /// Disables the backoff (spin or `sched_yield`) that runs when this batch is dropped after an empty poll.
    fn skip_backoff(&mut self);
}

impl PortBatchExt for port::Batch<'_> {
    #[inline]
    fn skip_backoff(&mut self) {
        self.cancel_backoff();
    }
}

/// Validation of descriptors that are stored in registered memory.
pub trait ViBatchExt {
    /// Returns the number of bytes from `address` to the end of `region`, whatever its protection tag. Returns `None`
    /// if `address` is outside the region, and after a device failure.
    fn region_len_from(&self, region: MemoryHandle, address: u64) -> Option<usize>;
}

impl ViBatchExt for vi::Batch<'_> {
    #[inline(always)]
    fn region_len_from(&self, region: MemoryHandle, address: u64) -> Option<usize> {
        self.find_region_len_from(region, address)
    }
}

/// Replaces `buffer` with [`Buffer::from_raw`]`(start, len)`, without a heap allocation.
///
/// # Safety
/// As for [`Buffer::from_raw`].
#[inline]
#[allow(unsafe_code)]
pub unsafe fn rebind_raw_buffer(buffer: &mut Buffer, start: *mut u8, len: usize) {
    // SAFETY: the caller guarantees the contract of `from_raw`.
    unsafe { buffer.rebind_raw(start, len) }
}
