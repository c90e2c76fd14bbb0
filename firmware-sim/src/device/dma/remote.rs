//! DMA to memory that this process cannot map. The memory's owner executes each transfer asynchronously.

use std::fmt;
use std::io;
use std::sync::{Arc, OnceLock};

use lanai_protocol::BusAddr;

use crate::violation::Rule;

/// Memory that is accessed by sending transfer requests to its owner.
pub(crate) trait RemoteMemory: Send + Sync {
    /// Returns the maximum length of one transfer in bytes, at least 1.
    fn max_transfer_size(&self) -> usize;

    /// Starts `transfer` without blocking. Transfers execute in the order of submission. For each, the back end
    /// later calls [`Transfer::complete`] and then [`complete_dma`](crate::function::Function::complete_dma).
    fn submit(&self, transfer: Arc<Transfer>);
}

/// The reason why a [`Transfer`] failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum TransferError {
    /// The client replied with an error.
    #[error("the client replied with an error: {}", io::Error::from_raw_os_error(*errno))]
    Rejected {
        /// The errno of the reply.
        errno: i32,
    },
    /// The client transferred a different number of bytes.
    #[error("the client transferred {byte_count} bytes")]
    WrongLength {
        /// The length in the reply.
        byte_count: u64,
    },
    /// The client's DMA messages have a 32-bit count, so its data starts at a different offset.
    #[error(
        "the client uses the DMA message layout of QEMU before 11.1, which shifts the data by 4 bytes; upgrade \
         QEMU, or share the guest's memory (-object memory-backend-memfd,share=on)"
    )]
    LegacyLayout,
    /// The client has too many transfers outstanding.
    #[error("the client has too many transfers outstanding")]
    QueueFull,
}

impl TransferError {
    /// Returns the rule under which the function is stopped.
    pub(crate) fn rule(self) -> Rule {
        match self {
            TransferError::LegacyLayout => Rule::UnsharedMemory,
            _ => Rule::StalledClient,
        }
    }
}

/// One read or write of [`RemoteMemory`].
#[derive(Debug)]
pub(crate) struct Transfer {
    address: BusAddr,
    byte_count: usize,
    write_data: Option<Vec<u8>>,
    result: OnceLock<Result<Vec<u8>, TransferError>>,
}

impl Transfer {
    pub(crate) fn new_read(address: BusAddr, byte_count: usize) -> Arc<Transfer> {
        Arc::new(Transfer { address, byte_count, write_data: None, result: OnceLock::new() })
    }

    pub(crate) fn new_write(address: BusAddr, data: &[u8]) -> Arc<Transfer> {
        let (byte_count, write_data) = (data.len(), Some(data.to_vec()));
        Arc::new(Transfer { address, byte_count, write_data, result: OnceLock::new() })
    }

    /// Returns the bus address of the first byte.
    pub(crate) fn address(&self) -> BusAddr {
        self.address
    }

    /// Returns the length of the transfer.
    pub(crate) fn byte_count(&self) -> usize {
        self.byte_count
    }

    /// Returns the bytes to write, or `None` for a read.
    pub(crate) fn write_data(&self) -> Option<&[u8]> {
        self.write_data.as_deref()
    }

    /// Records `result`: the bytes of a read, or no bytes for a write. Only the first call has an effect.
    pub(crate) fn complete(&self, result: Result<Vec<u8>, TransferError>) {
        _ = self.result.set(result.and_then(|data| match data.len() {
            len if self.write_data.is_some() || len == self.byte_count => Ok(data),
            len => Err(TransferError::WrongLength { byte_count: len as u64 }),
        }));
    }

    /// Returns the result, or `None` while the transfer is outstanding.
    pub(crate) fn result(&self) -> Option<Result<&[u8], TransferError>> {
        self.result.get().map(|result| result.as_deref().map_err(|error| *error))
    }
}

impl fmt::Display for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operation = if self.write_data.is_some() { "write" } else { "read" };
        write!(f, "DMA {operation} of {} bytes at {}", self.byte_count, self.address)
    }
}

#[cfg(test)]
pub(crate) mod mock {
    use std::sync::Mutex;

    use super::*;

    /// Records transfers, for a test to complete.
    #[derive(Default)]
    pub(crate) struct MockMemory(Mutex<Vec<Arc<Transfer>>>);

    impl MockMemory {
        pub(crate) fn take_submitted(&self) -> Vec<Arc<Transfer>> {
            std::mem::take(&mut self.0.lock().unwrap())
        }
    }

    impl RemoteMemory for MockMemory {
        fn max_transfer_size(&self) -> usize {
            4096
        }

        fn submit(&self, transfer: Arc<Transfer>) {
            self.0.lock().unwrap().push(transfer);
        }
    }
}
