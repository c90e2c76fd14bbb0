//! DMA reads that can complete asynchronously.

use std::sync::Arc;
use std::task::Poll;

use super::remote::Transfer;
use crate::device::context::DeviceContext;

/// The DMA reads of one operation of a device model, such as fetching a frame.
///
/// A read of local memory completes immediately. A read of remote memory is only submitted: it returns an error, and
/// the attempt is [`Poll::Pending`]. When the model repeats the operation, the same reads return their data. An
/// operation must therefore perform its reads before it changes any state. To cancel it, drop the transaction.
#[derive(Default)]
pub struct ReadTransaction {
    transfers: Vec<Arc<Transfer>>,
}

impl ReadTransaction {
    /// Attempts `operation` once. After a pending read, [`DeviceContext::fail`] has no effect until it returns.
    ///
    /// When reads complete, the emulator calls [`resume_dma`](crate::device::PciDevice::resume_dma) and then polls.
    #[inline]
    pub fn run<T>(&mut self, context: &DeviceContext, operation: impl FnOnce() -> T) -> Poll<T> {
        context.dma_engine().read_attempt().run(&mut self.transfers, operation)
    }

    /// Returns whether a read is outstanding, so that another attempt would also be pending.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.transfers.iter().any(|transfer| transfer.result().is_none())
    }
}
