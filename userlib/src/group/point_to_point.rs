//! Point-to-point messages between ranks. They use a channel of their own, so they never match collective messages.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use lanai_protocol::Deadline;
use zerocopy::IntoBytes;

use super::context::GroupContext;
use super::element::Element;
use super::exchange::FULL_QUEUE_RETRY_DELAY;
use crate::allocation::allocate_zeroed;
use crate::port::{Channel, MAX_EAGER};
use crate::{Envelope, Error, Filter, Message, Result};

/// Marks the tag of a segment other than the last. The low 32 bits of the tag are the message's ID.
const SEGMENT_TAG: u64 = 1 << 32;
/// The maximum length in bytes of a segmented message. All segments are queued together, so a larger message uses
/// the rendezvous protocol even on a WAN link.
const MAX_SEGMENTED_LEN: usize = 4 << 20;
/// The maximum time for which a send retries while the queue to its destination is full.
const FULL_QUEUE_TIMEOUT: Duration = Duration::from_secs(60);
/// The interval at which a leaving member discards incoming messages.
const DISCARD_INTERVAL: Duration = Duration::from_millis(100);

/// A point-to-point message from a member of a group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Received<T> {
    /// The sender's rank.
    pub from: usize,
    /// The tag that the sender specified.
    pub tag: u32,
    /// The payload.
    pub data: Vec<T>,
}

#[derive(Default)]
pub(super) struct MessageSender {
    /// The ID of the next segmented message.
    next_message_id: AtomicU32,
}

impl MessageSender {
    pub(super) fn send_message(
        &self,
        context: &GroupContext,
        rank: usize,
        tag: u32,
        payload: &[u8],
    ) -> Result<()> {
        context.check_open()?;
        let address = context.members().resolve_rank("destination rank", rank)?;
        let envelope = context.build_envelope(address, tag.into());
        let is_segmented = context.is_in_remote_cluster(rank)
            && (MAX_EAGER + 1..=MAX_SEGMENTED_LEN).contains(&payload.len());
        let segments = if is_segmented { self.split_message(envelope, payload) } else { Vec::new() };
        let mut deadline = None;
        while let Err(error) = context.port().send_group_message((envelope, payload), &segments) {
            context.check_open()?;
            let now = context.runtime().now();
            let deadline = deadline.get_or_insert_with(|| Deadline::new(now, FULL_QUEUE_TIMEOUT));
            if !matches!(error, Error::Full(_)) || deadline.has_expired(now) {
                return Err(error);
            }
            context.runtime().sleep(FULL_QUEUE_RETRY_DELAY);
        }
        Ok(())
    }

    /// Splits `payload` into eager segments, which cross a WAN link without a handshake.
    ///
    /// Only the last segment has the message's tag, so a receive matches only when all segments have arrived. Its
    /// remote data holds the message ID in the high 32 bits and the total length in the low 32 bits.
    fn split_message<'a>(&self, envelope: Envelope, payload: &'a [u8]) -> Vec<(Envelope, &'a [u8])> {
        let message_id = u64::from(self.next_message_id.fetch_add(1, Relaxed));
        let segment_envelope = Envelope { tag: SEGMENT_TAG | message_id, ..envelope };
        let mut segments =
            Vec::from_iter(payload.chunks(MAX_EAGER).map(|segment| (segment_envelope, segment)));
        if let Some((last_envelope, _)) = segments.last_mut() {
            *last_envelope = Envelope { data: Some(message_id << 32 | payload.len() as u64), ..envelope };
        }
        segments
    }
}

pub(super) fn receive_message<T: Element>(
    context: &GroupContext,
    source_rank: Option<usize>,
    tag: Option<u32>,
    timeout: Duration,
) -> Result<Received<T>> {
    context.check_open()?;
    let filter = Filter {
        from: source_rank.map(|rank| context.members().resolve_rank("source rank", rank)).transpose()?,
        tag: tag.unwrap_or(0).into(),
        ignore: if tag.is_some() { 0 } else { u32::MAX.into() },
        context_id: context.id(),
    };
    let (message, last_segment) = context.port().receive_group_message(filter, timeout).or_else(|error| {
        context.check_open()?;
        Err(error)
    })?;
    let payload = reassemble_message(context, &message, last_segment)?;
    let Some(from) = context.members().rank_of(message.peer) else {
        return Err(Error::invalid("sender", message.peer, "one of the members"));
    };
    let mut data = allocate_zeroed::<T>(payload.len().checked_div(size_of::<T>()).unwrap_or(0))?;
    if size_of_val(&data[..]) != payload.len() {
        return Err(Error::invalid(
            "message length",
            format_args!("{} bytes, from rank {from}", payload.len()),
            format_args!("a multiple of the size of {}", std::any::type_name::<T>()),
        ));
    }
    data.as_mut_bytes().copy_from_slice(&payload);
    Ok(Received { from, tag: message.tag as u32, data })
}

/// Prepends the earlier segments of `message`, if it has any, to `last_segment`.
fn reassemble_message(context: &GroupContext, message: &Message, last_segment: Vec<u8>) -> Result<Vec<u8>> {
    let Some(remote_data) = message.data else { return Ok(last_segment) };
    let (message_id, total_len) = (remote_data >> 32, remote_data as u32 as usize);
    let filter =
        Filter { context_id: context.id(), ..Filter::tag(SEGMENT_TAG | message_id).from(message.peer) };
    let mut payload = Vec::new();
    while payload.len() + last_segment.len() < total_len {
        let (_, segment) =
            context.port().receive_vec_on_channel(Channel::GroupMessage, filter, Duration::ZERO)?;
        payload.extend(segment);
    }
    payload.extend(last_segment);
    Ok(payload)
}

/// Waits until all sent messages have arrived, and reports a possible loss.
pub(super) fn flush_messages(context: &GroupContext, timeout: Duration) -> Result<()> {
    match context.port().flush(timeout) {
        // The fault may be that of a bootstrap or collective message, so only `find_message_loss` decides the result.
        Ok(()) | Err(Error::Fault(_)) => {
            context.find_message_loss().map_or(Ok(()), |(_, fault)| Err(fault.into()))
        }
        Err(error) => Err(error),
    }
}

/// Waits up to `timeout` until this member's messages have been delivered. Incoming messages are discarded
/// meanwhile, because their senders may be draining too.
pub(super) fn drain_messages(context: &GroupContext, timeout: Duration) {
    let mut deadline = Deadline::new(context.runtime().now(), timeout);
    loop {
        context.port().discard_all(Channel::GroupMessage, context.build_wildcard_filter());
        match flush_messages(context, DISCARD_INTERVAL) {
            Ok(()) => return,
            Err(Error::Timeout { .. }) if !deadline.has_expired(context.runtime().now()) => {}
            Err(error) => {
                log::warn!("rank {} leaves its group with undelivered messages: {error}", context.rank());
                return;
            }
        }
    }
}
