//! [`Claim`]: a message that has been removed from matching.

use std::fmt;

use super::matcher::{ClaimKey, Matcher, Payload, UnmatchedMessage, discard_message};
use super::message::Message;
use crate::adapter::handle::Adapter;
use crate::ids::PortIndex;

/// A message that no receive can match any more. [`Port::receive_claimed`](super::Port::receive_claimed) receives it.
///
/// Dropping a claim has the effect of [`Port::discard`](super::Port::discard), so a rendezvous sender does not wait
/// forever. If the thread holds a batch, the message is discarded within a second instead of immediately.
#[must_use]
pub struct Claim {
    message: Message,
    /// `None` once the message has been received or discarded.
    contents: Option<Contents>,
}

enum Contents {
    /// An eager message, or a message of a collective, which the group always receives or discards explicitly.
    Owned(Payload),
    /// A rendezvous message, which stays in its port.
    Stored { adapter: Adapter, port: PortIndex, key: ClaimKey },
}

impl Claim {
    /// Creates a claim with no effect on drop.
    pub(super) fn from_owned(entry: UnmatchedMessage) -> Claim {
        Claim { message: entry.message, contents: Some(Contents::Owned(entry.payload)) }
    }

    /// Creates the application's claim for `entry`, which `matcher` of `port` has removed from its unexpected queue.
    pub(super) fn new(
        adapter: &Adapter,
        port: PortIndex,
        matcher: &mut Matcher,
        entry: UnmatchedMessage,
    ) -> Claim {
        if matches!(entry.payload, Payload::Buffered(_)) {
            return Claim::from_owned(entry);
        }
        let message = entry.message;
        let key = matcher.insert_claimed(entry);
        Claim { message, contents: Some(Contents::Stored { adapter: adapter.clone(), port, key }) }
    }

    /// Returns the metadata of the message.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// Returns the payload of an eager message, which needs no receive. Otherwise returns the claim.
    pub(crate) fn into_bytes(mut self) -> Result<Vec<u8>, Claim> {
        match &mut self.contents {
            Some(Contents::Owned(Payload::Buffered(bytes))) => Ok(std::mem::take(bytes)),
            _ => Err(self),
        }
    }

    /// Takes the message out of the claim. Returns `None` if it is stored in another port than that of `matcher`.
    pub(super) fn take_message(&mut self, matcher: &mut Matcher) -> Option<UnmatchedMessage> {
        if let Some(Contents::Stored { key, .. }) = &self.contents {
            let entry = matcher.take_claimed(key)?;
            self.contents = None;
            return Some(entry);
        }
        let Some(Contents::Owned(payload)) = self.contents.take() else { return None };
        Some(UnmatchedMessage { message: self.message, payload })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let Some(Contents::Stored { adapter, port, key }) = &self.contents else { return };
        if adapter.is_inherited() || adapter.is_locked_by_current_thread() {
            return;
        }
        let mut state = adapter.lock();
        if state.ports.contains(*port) {
            let (port, mut cx) = state.borrow_port(*port);
            if let Some(entry) = port.matcher.take_claimed(key) {
                discard_message(&mut cx, entry);
            }
        }
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Claim").field(&self.message).finish()
    }
}
