//! The handshake that waits until all members of a new group have opened their ports.
//!
//! A message is lost if its destination port opens late or still belongs to an earlier group. Each member therefore
//! repeats a hello message to rank 0 until it gets a reply, and rank 0 replies when it has one from every member.

use std::time::Duration;

use lanai_protocol::Deadline;

use super::context::GroupContext;
use super::error::GroupError;
use crate::port::Channel;
use crate::{Envelope, Error, Filter, PortAddr, Result};

/// The tag of a hello message. The payload is the group ID, a hash of the sender's member list.
const HELLO_TAG: u64 = 0;
/// The tag of rank 0's reply. The payload is empty on success, and otherwise an error message.
const REPLY_TAG: u64 = 1;
/// The initial interval between hello messages. It doubles after each one.
const MIN_HELLO_INTERVAL: Duration = Duration::from_millis(10);
const MAX_HELLO_INTERVAL: Duration = Duration::from_millis(500);

pub(super) fn run_bootstrap(context: &GroupContext, timeout: Duration) -> Result<()> {
    if context.rank() == 0 {
        run_bootstrap_root(context, timeout)
    } else {
        run_bootstrap_member(context, timeout).inspect_err(|_| context.port().shut_down())
    }
}

/// Discards repeated hello messages, which would otherwise stay in the unexpected-message queue.
pub(super) fn discard_bootstrap_messages(context: &GroupContext) {
    context.port().discard_all(Channel::Bootstrap, Filter::ANY);
}

fn send_message(context: &GroupContext, destination: PortAddr, tag: u64, payload: &[u8]) -> Result<()> {
    context.port().inject_on_channel(Channel::Bootstrap, Envelope::new(destination, tag), payload)
}

/// Returns a message's source and payload, or `None` after `timeout`.
fn receive_message(
    context: &GroupContext,
    filter: Filter,
    timeout: Duration,
) -> Result<Option<(PortAddr, Vec<u8>)>> {
    match context.port().receive_vec_on_channel(Channel::Bootstrap, filter, timeout) {
        Ok((message, payload)) => Ok(Some((message.peer, payload))),
        Err(Error::Timeout { .. }) => Ok(None),
        Err(error) => Err(error),
    }
}

fn run_bootstrap_member(context: &GroupContext, timeout: Duration) -> Result<()> {
    let root_address = context.members().addresses()[0];
    let reply_filter = Filter::tag(REPLY_TAG).from(root_address);
    let mut deadline = Deadline::new(context.runtime().now(), timeout);
    let mut interval = MIN_HELLO_INTERVAL;
    let reply = loop {
        send_message(context, root_address, HELLO_TAG, &context.id().to_le_bytes())?;
        if let Some((_, reply)) = receive_message(context, reply_filter, interval.min(deadline.remaining()))?
        {
            break reply;
        }
        if deadline.has_expired(context.runtime().now()) {
            return Err(GroupError::Absent { rank: 0, timeout }.into());
        }
        interval = MAX_HELLO_INTERVAL.min(2 * interval);
    };
    if !reply.is_empty() {
        return Err(GroupError::Reported { rank: 0, reason: String::from_utf8_lossy(&reply).into() }.into());
    }
    // No hello message may stay in flight and reach a later group. The loss of earlier ones is expected.
    _ = context.port().flush(timeout);
    Ok(())
}

fn run_bootstrap_root(context: &GroupContext, timeout: Duration) -> Result<()> {
    let (runtime, members) = (context.runtime(), context.members());
    let mut deadline = Deadline::new(runtime.now(), timeout);
    let mut has_joined = vec![false; members.size()];
    let mut missing_count = members.size() - 1;
    let mut mismatch = None;
    while missing_count > 0 {
        let has_expired = deadline.has_expired(runtime.now());
        let hello = receive_message(context, Filter::tag(HELLO_TAG), deadline.next_check() - runtime.now())?;
        let Some((peer, group_id)) = hello else {
            if has_expired {
                break;
            }
            continue;
        };
        // A sender that is not a member may belong to the next group on this port.
        let Some(rank) = members.rank_of(peer) else { continue };
        if !has_joined[rank] {
            has_joined[rank] = true;
            missing_count -= 1;
        }
        if group_id != context.id().to_le_bytes() {
            mismatch.get_or_insert(GroupError::OtherMembers { rank });
        }
    }
    let missing_rank = (1..members.size()).find(|rank| !has_joined[*rank]);
    let failure = mismatch.or(missing_rank.map(|rank| GroupError::Absent { rank, timeout }));
    let reply = failure.as_ref().map(GroupError::to_string).unwrap_or_default();
    for (address, _) in members.addresses().iter().zip(has_joined).filter(|(_, has_joined)| *has_joined) {
        send_message(context, *address, REPLY_TAG, reply.as_bytes())?;
    }
    failure.map_or(Ok(()), |failure| Err(failure.into()))
}
