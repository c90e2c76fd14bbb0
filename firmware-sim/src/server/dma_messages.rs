//! Transfers as `DMA_READ` and `DMA_WRITE` messages. Any number may be outstanding.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use lanai_hal::Runtime;
use lanai_hal::channel::{Channel, ChannelError, Message};
use lanai_protocol::Deadline;
use lanai_protocol::vfio_user::{Command, DmaAccess, Header, parse};
use zerocopy::IntoBytes;

use super::connection_state::{CLIENT_TIMEOUT, TransferQueue};
use crate::device::dma::remote::{Transfer, TransferError};

/// The DMA messages of one connection.
pub(super) struct DmaMessages {
    queue: Arc<TransferQueue>,
    unsent: VecDeque<Arc<Transfer>>,
    /// The sent transfers, by message ID. A completed one is `None` until all earlier ones have completed.
    awaiting_reply: VecDeque<Option<Arc<Transfer>>>,
    /// The message ID of the first entry of `awaiting_reply`.
    first_id: u16,
    /// Runs while a transfer is outstanding, and restarts when a message is sent or the oldest transfer completes.
    deadline: Option<Deadline>,
    has_legacy_layout: bool,
}

impl DmaMessages {
    pub(super) fn new(queue: TransferQueue) -> DmaMessages {
        DmaMessages {
            queue: Arc::new(queue),
            unsent: VecDeque::new(),
            awaiting_reply: VecDeque::new(),
            first_id: 0,
            deadline: None,
            has_legacy_layout: false,
        }
    }

    /// Returns the queue to which the data thread submits transfers.
    pub(super) fn queue(&self) -> &Arc<TransferQueue> {
        &self.queue
    }

    /// Collects the submitted transfers. Returns `true` if any was completed without a message.
    pub(super) fn collect_submitted(&mut self) -> bool {
        self.unsent.extend(self.queue.drain());
        let must_reject = self.has_legacy_layout && self.has_unsent();
        if must_reject {
            for transfer in self.unsent.drain(..) {
                transfer.complete(Err(TransferError::LegacyLayout));
                self.queue.release_one();
            }
        }
        must_reject
    }

    pub(super) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Returns the time until the next call is due, or `None` if no transfer is outstanding. After
    /// `CLIENT_TIMEOUT` without progress, fails with the oldest outstanding transfer.
    pub(super) fn check_deadline(&mut self) -> Result<Option<Duration>, Arc<Transfer>> {
        let Some(oldest) = self.awaiting_reply.front().and_then(Option::as_ref).or(self.unsent.front())
        else {
            self.deadline = None;
            return Ok(None);
        };
        let now = Runtime::system().now();
        let deadline = self.deadline.get_or_insert_with(|| Deadline::new(now, CLIENT_TIMEOUT));
        if deadline.has_expired(now) { Err(oldest.clone()) } else { Ok(Some(deadline.next_check() - now)) }
    }

    /// Sends the oldest unsent transfer, if there is one.
    pub(super) fn send_next(&mut self, channel: &Channel) -> Result<(), ChannelError> {
        let Some(transfer) = self.unsent.pop_front() else { return Ok(()) };
        let id = self.first_id.wrapping_add(self.awaiting_reply.len() as u16);
        let access = DmaAccess { address: transfer.address().0, count: transfer.byte_count() as u64 };
        let parts = [access.as_bytes(), transfer.write_data().unwrap_or_default()];
        channel.send(Header::request(id, select_command(&transfer)), parts, &[])?;
        self.awaiting_reply.push_back(Some(transfer));
        self.deadline = None;
        Ok(())
    }

    /// Completes the transfer that `reply` answers. Returns `false` if it matches none.
    pub(super) fn handle_reply(&mut self, reply: &Message) -> bool {
        let entry = self.awaiting_reply.get_mut(usize::from(reply.header.id.wrapping_sub(self.first_id)));
        let matches_command =
            |transfer: &mut Arc<Transfer>| select_command(transfer) as u16 == reply.header.command;
        let Some(transfer) = entry.and_then(|entry| entry.take_if(matches_command)) else { return false };
        let result = parse_reply(&transfer, reply);
        self.has_legacy_layout |= result == Err(TransferError::LegacyLayout);
        transfer.complete(result);
        while self.awaiting_reply.pop_front_if(|entry| entry.is_none()).is_some() {
            self.queue.release_one();
            (self.first_id, self.deadline) = (self.first_id.wrapping_add(1), None);
        }
        true
    }
}

fn select_command(transfer: &Transfer) -> Command {
    if transfer.write_data().is_some() { Command::DmaWrite } else { Command::DmaRead }
}

/// QEMU before 11.1 has a 32-bit count, with the data directly after it. Its reply to a write has no payload,
/// and its reply to a read has data in the upper half of the specification's count.
fn parse_reply(transfer: &Transfer, reply: &Message) -> Result<Vec<u8>, TransferError> {
    if let Some(errno) = reply.header.error() {
        return Err(TransferError::Rejected { errno });
    }
    let expected_count = transfer.byte_count() as u64;
    match parse::<DmaAccess>(&reply.payload) {
        Ok((access, data)) if access.count == expected_count => Ok(data.to_vec()),
        Ok((access, _)) if u64::from(access.count as u32) == expected_count => {
            Err(TransferError::LegacyLayout)
        }
        Ok((access, _)) => Err(TransferError::WrongLength { byte_count: access.count }),
        Err(_) if reply.payload.is_empty() && transfer.write_data().is_some() => {
            Err(TransferError::LegacyLayout)
        }
        Err(_) => Err(TransferError::WrongLength { byte_count: 0 }),
    }
}
