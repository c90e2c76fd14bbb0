//! The state of the [`ReadTransaction`](crate::device::ReadTransaction) attempt that is running on a function.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::task::Poll;

use lanai_protocol::BusAddr;

use super::remote::{RemoteMemory, Transfer, TransferError};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum AttemptState {
    /// No transaction is running.
    #[default]
    Inactive,
    /// The attempt has no remote reads.
    Local,
    /// The attempt has remote reads, and none was outstanding.
    Remote,
    /// The attempt has reached an outstanding read.
    Pending,
}

#[derive(Default)]
pub(in crate::device) struct ReadAttempt {
    state: Cell<AttemptState>,
    transfers: RefCell<Vec<Arc<Transfer>>>,
    /// The index in `transfers` of the attempt's next remote read.
    next_index: Cell<usize>,
}

impl ReadAttempt {
    pub(super) fn is_active(&self) -> bool {
        self.state.get() != AttemptState::Inactive
    }

    pub(in crate::device) fn is_pending(&self) -> bool {
        self.state.get() == AttemptState::Pending
    }

    /// Runs `operation`. `saved_transfers` holds the reads of a pending operation between its attempts.
    #[inline]
    pub(super) fn run<T>(
        &self,
        saved_transfers: &mut Vec<Arc<Transfer>>,
        operation: impl FnOnce() -> T,
    ) -> Poll<T> {
        self.state.set(AttemptState::Local);
        if !saved_transfers.is_empty() {
            self.restore_transfers(std::mem::take(saved_transfers));
        }
        let result = operation();
        match self.state.replace(AttemptState::Inactive) {
            AttemptState::Inactive | AttemptState::Local => Poll::Ready(result),
            AttemptState::Remote => {
                self.take_transfers();
                Poll::Ready(result)
            }
            AttemptState::Pending => {
                *saved_transfers = self.take_transfers();
                Poll::Pending
            }
        }
    }

    #[cold]
    fn restore_transfers(&self, transfers: Vec<Arc<Transfer>>) {
        self.transfers.replace(transfers);
        self.state.set(AttemptState::Remote);
    }

    #[cold]
    fn take_transfers(&self) -> Vec<Arc<Transfer>> {
        self.next_index.set(0);
        self.transfers.take()
    }

    /// Fills `data` if the same read of an earlier attempt has completed. Submits the read if it is new.
    pub(super) fn read(
        &self,
        memory: &dyn RemoteMemory,
        address: BusAddr,
        data: &mut [u8],
    ) -> Poll<Result<(), TransferError>> {
        let mut transfers = self.transfers.borrow_mut();
        let index = self.next_index.replace(self.next_index.get() + 1);
        let is_same_read =
            |earlier: &Arc<Transfer>| earlier.address() == address && earlier.byte_count() == data.len();
        if !transfers.get(index).is_some_and(is_same_read) {
            let transfer = Transfer::new_read(address, data.len());
            transfers.truncate(index);
            transfers.push(transfer.clone());
            memory.submit(transfer);
        }
        let Some(result) = transfers[index].result() else {
            self.state.set(AttemptState::Pending);
            return Poll::Pending;
        };
        if !self.is_pending() {
            self.state.set(AttemptState::Remote);
        }
        Poll::Ready(result.map(|bytes| data.copy_from_slice(bytes)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::dma::remote::mock::MockMemory;

    #[derive(Default)]
    struct Fixture {
        memory: MockMemory,
        attempt: ReadAttempt,
    }

    impl Fixture {
        fn read_byte(&self, address: u8) -> Option<u8> {
            let mut data = [0];
            self.attempt.read(&self.memory, BusAddr(address.into()), &mut data).is_ready().then_some(data[0])
        }

        /// Completes the outstanding reads with `value`, and returns their addresses.
        fn complete_reads(&self, value: u8) -> Vec<u64> {
            let transfers = self.memory.take_submitted();
            transfers.iter().for_each(|transfer| transfer.complete(Ok(vec![value])));
            transfers.iter().map(|transfer| transfer.address().0).collect()
        }
    }

    #[test]
    fn dependent_reads_are_each_submitted_once() {
        let (fixture, mut saved) = (Fixture::default(), Vec::new());
        let follow_pointer = || fixture.read_byte(fixture.read_byte(1)?);
        let has_outstanding =
            |saved: &[Arc<Transfer>]| saved.iter().any(|transfer| transfer.result().is_none());
        for (address, value) in [(1, 9), (9, 42)] {
            assert!(fixture.attempt.run(&mut saved, follow_pointer).is_pending());
            assert!(has_outstanding(&saved));
            assert_eq!(fixture.complete_reads(value), [address]);
            assert!(!has_outstanding(&saved));
        }
        assert_eq!(fixture.attempt.run(&mut saved, follow_pointer), Poll::Ready(Some(42)));
    }

    #[test]
    fn read_is_submitted_again_in_the_next_operation() {
        let (fixture, mut saved) = (Fixture::default(), Vec::new());
        for value in [5, 6] {
            assert!(fixture.attempt.run(&mut saved, || fixture.read_byte(1)).is_pending());
            assert_eq!(fixture.complete_reads(value), [1]);
            assert_eq!(fixture.attempt.run(&mut saved, || fixture.read_byte(1)), Poll::Ready(Some(value)));
        }
    }

    #[test]
    fn read_ignores_old_data_when_its_address_changes_between_attempts() {
        let (fixture, mut saved) = (Fixture::default(), Vec::new());
        for address in [1, 2] {
            assert!(fixture.attempt.run(&mut saved, || fixture.read_byte(address)).is_pending());
            assert_eq!(fixture.complete_reads(5), [u64::from(address)]);
        }
    }
}
