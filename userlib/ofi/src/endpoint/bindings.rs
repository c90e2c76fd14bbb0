//! The address vector and the completion queues that are bound to an endpoint, and its default operation flags.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use crate::av::AddressVector;
use crate::entries::EntryQueue;
use crate::error::{Errno, Result, check_flags, reject_argument};
use crate::limits::OPERATION_FLAGS;
use crate::sys::*;

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Transmit,
    Receive,
}

pub(super) struct QueueBinding {
    pub(super) entries: Arc<EntryQueue>,
    /// Whether a success generates an entry only if the operation has `FI_COMPLETION`.
    pub(super) is_selective: bool,
}

/// Each binding is set once, before the endpoint is enabled, so data transfer calls read it without a lock.
#[derive(Default)]
pub(crate) struct Bindings {
    av: OnceLock<Arc<AddressVector>>,
    /// The value of `av`, once the endpoint is enabled.
    enabled_av: OnceLock<Arc<AddressVector>>,
    /// Indexed by [`Direction`].
    queues: [OnceLock<QueueBinding>; 2],
    /// The flags of calls that have no `flags` parameter, indexed by [`Direction`].
    default_flags: [AtomicU64; 2],
}

impl Bindings {
    pub(crate) fn bind_av(&self, av: Arc<AddressVector>) -> Result {
        self.av.set(av).map_err(|_| Errno::INVALID)
    }

    pub(crate) fn bind_queue(
        &self,
        direction: Direction,
        entries: Arc<EntryQueue>,
        is_selective: bool,
    ) -> Result {
        let result = self.queues[direction as usize].set(QueueBinding { entries, is_selective });
        result.map_err(|_| reject_argument("the endpoint already has a completion queue for that direction"))
    }

    /// Enables the endpoint, if it has the bindings that `caps` requires.
    pub(super) fn enable(&self, caps: u64) -> Result {
        let av = self.av.get().ok_or(Errno(FI_ENOAV))?;
        if caps & (FI_SEND | FI_READ | FI_WRITE) != 0 {
            self.queue(Direction::Transmit)?;
        }
        if caps & FI_RECV != 0 {
            self.queue(Direction::Receive)?;
        }
        self.enabled_av.get_or_init(|| av.clone());
        Ok(())
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.enabled_av.get().is_some()
    }

    /// Returns the address vector, or `FI_EOPBADSTATE` if the endpoint is not enabled.
    #[inline(always)]
    pub(super) fn av(&self) -> Result<&AddressVector> {
        self.enabled_av.get().map(|av| &**av).ok_or(Errno(FI_EOPBADSTATE))
    }

    #[inline(always)]
    pub(super) fn queue(&self, direction: Direction) -> Result<&QueueBinding> {
        self.queues[direction as usize].get().ok_or(Errno(FI_ENOCQ))
    }

    #[inline(always)]
    pub(crate) fn default_flags(&self, direction: Direction) -> u64 {
        self.default_flags[direction as usize].load(Relaxed)
    }

    pub(crate) fn set_default_flags(&self, direction: Direction, flags: u64) -> Result {
        check_flags(flags, OPERATION_FLAGS)?;
        self.default_flags[direction as usize].store(flags, Relaxed);
        Ok(())
    }
}
