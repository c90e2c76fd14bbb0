//! The peers and senders to which the library has applied backpressure.

use lanai_protocol::MacAddr;
use rustc_hash::{FxHashMap, FxHashSet};

use super::error::WorkQueueError;
use crate::ids::Endpoint;
use crate::limits::MAX_FLOWS;
use crate::queue::work::{PausePeer, PauseSender};

#[derive(Default)]
pub(super) struct PauseTable {
    /// The pause count of each peer to which the library has too many outstanding replies.
    peers: FxHashMap<MacAddr, u32>,
    /// The local port, the peer and the remote port of each paused sender.
    senders: FxHashSet<(Endpoint, MacAddr, Endpoint)>,
}

impl PauseTable {
    /// Applies `request`, and returns whether it resumed the peer.
    pub(super) fn update_peer(&mut self, request: PausePeer) -> Result<bool, WorkQueueError> {
        let PausePeer { peer, is_paused } = request;
        let previous_count = self.peers.remove(&peer).unwrap_or(0);
        let count = previous_count
            .checked_add_signed(if is_paused { 1 } else { -1 })
            .filter(|_| self.peers.len() < MAX_FLOWS)
            .ok_or(WorkQueueError::PauseCount(peer))?;
        if count != 0 {
            self.peers.insert(peer, count);
        }
        Ok(count == 0)
    }

    /// Applies `request`, and returns whether it resumed the sender.
    pub(super) fn update_sender(&mut self, request: PauseSender) -> bool {
        let sender = (request.target, request.peer, request.source);
        if !request.is_paused {
            return self.senders.remove(&sender);
        }
        if self.senders.len() < MAX_FLOWS {
            self.senders.insert(sender);
        }
        false
    }

    #[inline]
    pub(super) fn is_peer_paused(&self, peer: MacAddr) -> bool {
        self.peers.contains_key(&peer)
    }

    #[inline]
    pub(super) fn is_sender_paused(&self, target: Endpoint, peer: MacAddr, source: Endpoint) -> bool {
        !self.senders.is_empty() && self.senders.contains(&(target, peer, source))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peer_resumes_when_pause_count_reaches_zero() {
        let (mut table, peer) = (PauseTable::default(), MacAddr([2; 6]));
        let results = [true, true, false, false, false]
            .map(|is_paused| table.update_peer(PausePeer { peer, is_paused }));
        assert_eq!(
            results,
            [Ok(false), Ok(false), Ok(false), Ok(true), Err(WorkQueueError::PauseCount(peer))]
        );
    }
}
