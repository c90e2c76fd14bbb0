//! The control queue (virtio 1.2, 5.1.6.5).

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use lanai_hal::Device;
use lanai_protocol::virtio::control::{
    ACK_OK, Coalescing, Command, QueueStats, RECEIVE_STATS, RSS_TABLE_LEN, RssHeader, RssTrailer,
    StatsRequest,
};
use lanai_protocol::virtio::ring::{NEXT, WRITE};
use zerocopy::little_endian::U16;
use zerocopy::{FromZeros, IntoBytes};

use super::queue::{Virtqueue, create_descriptor};
use super::transport::{DEVICE_TIMEOUT, RequestError};
use crate::config::{Filter, RSS_KEY};
use crate::{Error, Result};

/// With more multicast groups than this, all multicast is enabled instead.
const MAX_GROUPS: usize = 64;
/// The offset in `Virtqueue::extra_memory` of the reply, which follows the request. It exceeds every request's length.
const REPLY_OFFSET: usize = 1024;

pub(super) struct ControlQueue {
    queue: Virtqueue,
    device: Arc<dyn Device>,
    /// Whether a command is still in flight after a timeout, so that its memory cannot be reused.
    is_busy: bool,
}

impl ControlQueue {
    pub(super) const DESCRIPTOR_COUNT: usize = 2;
    /// The longest reply has the statistics of 32 queues.
    pub(super) const MEMORY_LEN: usize = REPLY_OFFSET + 1 + 32 * size_of::<QueueStats>();

    pub(super) fn new(queue: Virtqueue, device: &Arc<dyn Device>) -> ControlQueue {
        ControlQueue { queue, device: device.clone(), is_busy: false }
    }

    pub(super) fn set_filter(&mut self, filter: &Filter) -> Result<()> {
        let is_exact = filter.groups.len() <= MAX_GROUPS;
        let groups = if is_exact { &filter.groups[..] } else { &[] };
        // The first table, for additional unicast addresses, is empty.
        let counts = [0, groups.len() as u32].map(u32::to_le);
        self.execute_command(Command::SetMacTables, &[counts.as_bytes(), groups.as_bytes()], &mut [])?;
        self.execute_command(
            Command::AllMulticast,
            &[(filter.all_multicast || !is_exact).as_bytes()],
            &mut [],
        )?;
        self.execute_command(Command::Promiscuous, &[filter.promiscuous.as_bytes()], &mut [])
    }

    /// Enables `pair_count` queue pairs with the device's automatic steering.
    pub(super) fn set_pair_count(&mut self, pair_count: u16) -> Result<()> {
        self.execute_command(Command::SetQueuePairs, &[&pair_count.to_le_bytes()], &mut [])
    }

    /// Enables the `hash_types`. With a `pair_count`, also enables that many pairs and spreads frames over them.
    pub(super) fn set_hash(&mut self, hash_types: u32, pair_count: Option<u16>) -> Result<()> {
        let (command, table) = match pair_count {
            Some(count) => {
                (Command::SetRss, (0..RSS_TABLE_LEN as u16).map(|index| U16::new(index % count)).collect())
            }
            None => (Command::SetHash, vec![U16::ZERO]),
        };
        let table_mask = U16::new(table.len() as u16 - 1);
        let header = RssHeader { hash_types: hash_types.into(), table_mask, unclassified_pair: U16::ZERO };
        let trailer =
            RssTrailer { send_queue_count: pair_count.unwrap_or(0).into(), key_len: RSS_KEY.len() as u8 };
        self.execute_command(
            command,
            &[header.as_bytes(), table.as_bytes(), trailer.as_bytes(), &RSS_KEY],
            &mut [],
        )
    }

    /// Delays each interrupt by `max_delay`, or until `max_packets` packets have completed.
    pub(super) fn set_coalescing(&mut self, max_delay: Duration, max_packets: usize) -> Result<()> {
        let max_delay_us = u32::try_from(max_delay.as_micros()).unwrap_or(u32::MAX).into();
        let coalescing = Coalescing { max_packets: (max_packets as u32).into(), max_delay_us };
        self.execute_command(Command::SetReceiveCoalescing, &[coalescing.as_bytes()], &mut [])?;
        self.execute_command(Command::SetSendCoalescing, &[coalescing.as_bytes()], &mut [])
    }

    /// Returns whether [`ControlQueue::read_receive_stats`] is supported.
    pub(super) fn query_receive_stats(&mut self) -> Result<bool> {
        let mut types = [0; 8];
        self.execute_command(Command::QueryStats, &[], &mut types)?;
        Ok(u64::from_le_bytes(types) & 1 << RECEIVE_STATS != 0)
    }

    /// Returns the statistics of the receive queues of the first `pair_count` pairs.
    pub(super) fn read_receive_stats(&mut self, pair_count: u16) -> Result<Vec<QueueStats>> {
        let types = (1 << RECEIVE_STATS).into();
        let create_request =
            |pair: u16| StatsRequest { queue_index: (2 * pair).into(), types, padding: [0; _] };
        let requests: Vec<_> = (0..pair_count).map(create_request).collect();
        let mut stats = vec![QueueStats::new_zeroed(); requests.len()];
        self.execute_command(Command::GetStats, &[requests.as_bytes()], stats.as_mut_bytes())?;
        Ok(stats)
    }

    /// Sends `command` with the concatenation of `data`, and fills `result`.
    fn execute_command(&mut self, command: Command, data: &[&[u8]], result: &mut [u8]) -> Result<()> {
        let operation = format_args!("control command {command}");
        if self.is_busy {
            self.wait_for_completion("an earlier control command")?;
        }
        let (memory, address) = self.queue.extra_memory();
        let request = [&(command as u16).to_be_bytes(), &data.concat()[..]].concat();
        memory.write_bytes(0, &request);
        memory.write(REPLY_OFFSET, &!ACK_OK);
        self.queue.descriptors().write(0, &create_descriptor(address, request.len(), NEXT));
        self.queue
            .descriptors()
            .write(1, &create_descriptor(address + REPLY_OFFSET, 1 + result.len(), WRITE));
        self.is_busy = true;
        self.queue.publish(1)?;
        self.wait_for_completion(operation)?;
        let (memory, _) = self.queue.extra_memory();
        memory.read_bytes(REPLY_OFFSET + 1, result);
        match memory.read(REPLY_OFFSET) {
            ACK_OK => Ok(()),
            ack => Err(Error::refused(operation, RequestError::ControlAck(ack))),
        }
    }

    fn wait_for_completion(&mut self, operation: impl Display) -> Result<()> {
        let poll_used = || self.device.check_present().map(|()| (self.queue.used_count() > 0).then_some(()));
        self.device.runtime().poll_for(operation, DEVICE_TIMEOUT, poll_used)?;
        self.queue.remove_used(1);
        self.is_busy = false;
        Ok(())
    }
}
