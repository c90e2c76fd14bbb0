//! The state that a connection's thread shares with the data thread.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use crossbeam_queue::SegQueue;
use lanai_hal::channel::Channel;
use lanai_protocol::vfio_user::Capabilities;
use rustix::event::{EventfdFlags, eventfd};

use crate::device::dma::remote::{RemoteMemory, Transfer, TransferError};

/// The time that a client has to send its first message, to finish a message, to accept a reply, or to make progress
/// on its DMA messages.
pub(super) const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// The maximum data in one DMA message. A socket that polls as writable accepts this much without blocking.
const MAX_MESSAGE_BYTES: usize = 32 << 10;
/// The maximum number of outstanding transfers of one client, which keeps their 16-bit message IDs distinct.
const MAX_OUTSTANDING_TRANSFERS: usize = u16::MAX as usize;

pub(super) struct ConnectionState {
    /// Unique for the lifetime of the process, unlike the function number.
    pub(super) id: u64,
    pub(super) channel: Channel,
}

impl ConnectionState {
    pub(super) fn new(channel: Channel) -> ConnectionState {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        ConnectionState { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), channel }
    }
}

/// A lock-free queue of transfers from the data thread to a connection's thread. Its file descriptor is readable
/// whenever the queue can be non-empty.
pub(super) struct TransferQueue {
    transfers: SegQueue<Arc<Transfer>>,
    max_transfer_size: usize,
    outstanding_count: AtomicUsize,
    event: OwnedFd,
    is_signalled: AtomicBool,
}

impl TransferQueue {
    /// Creates the queue for a client with the limits `client`.
    pub(super) fn new(client: Capabilities) -> rustix::io::Result<TransferQueue> {
        Ok(TransferQueue {
            transfers: SegQueue::new(),
            max_transfer_size: client.bytes_per_transfer().min(MAX_MESSAGE_BYTES),
            outstanding_count: AtomicUsize::new(0),
            event: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            is_signalled: AtomicBool::new(false),
        })
    }

    /// Removes the transfers that have been submitted so far.
    pub(super) fn drain(&self) -> impl Iterator<Item = Arc<Transfer>> {
        // The flag is cleared only with the event, so a set flag means that the event is, or will be, readable.
        if self.is_signalled.load(Ordering::SeqCst) && rustix::io::read(&self.event, &mut [0; 8]).is_ok() {
            self.is_signalled.swap(false, Ordering::SeqCst);
        }
        std::iter::from_fn(|| self.transfers.pop()).take(self.transfers.len())
    }

    /// Records that one transfer is no longer outstanding.
    pub(super) fn release_one(&self) {
        self.outstanding_count.fetch_sub(1, Ordering::Relaxed);
    }
}

impl RemoteMemory for TransferQueue {
    fn max_transfer_size(&self) -> usize {
        self.max_transfer_size
    }

    fn submit(&self, transfer: Arc<Transfer>) {
        if self.outstanding_count.load(Ordering::Relaxed) >= MAX_OUTSTANDING_TRANSFERS {
            return transfer.complete(Err(TransferError::QueueFull));
        }
        self.outstanding_count.fetch_add(1, Ordering::Relaxed);
        self.transfers.push(transfer);
        if !self.is_signalled.swap(true, Ordering::SeqCst) {
            // The counter is 0 here, so the write cannot fail.
            _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }
}

impl AsFd for TransferQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
