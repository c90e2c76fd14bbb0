//! The state of each remote engine, which outlives individual flows.

use lanai_protocol::MacAddr;
use rustc_hash::FxHashMap;

/// The most recent engine at one MAC address.
#[derive(Clone, Copy, Default)]
pub(super) struct Peer {
    incarnation: u32,
    /// Whether the engine has sent a `Shutdown` packet.
    pub(super) has_exited: bool,
    /// The estimated round-trip time, for flows that have no sample yet.
    pub(super) rtt_us: u32,
    /// The smallest measured round-trip time. Unlike `rtt_us`, it is not inflated by an outage.
    pub(super) min_sampled_rtt_us: Option<u32>,
}

#[derive(Default)]
pub(super) struct PeerTable(FxHashMap<MacAddr, Peer>);

impl PeerTable {
    pub(super) fn get(&self, mac: MacAddr) -> Option<Peer> {
        self.0.get(&mac).copied()
    }

    /// Records that the engine at `mac` has `incarnation`, and returns whether it replaces an earlier engine.
    pub(super) fn update_incarnation(&mut self, mac: MacAddr, incarnation: u32) -> bool {
        let peer = self.0.entry(mac).or_insert(Peer { incarnation, ..Peer::default() });
        let has_restarted = peer.incarnation != incarnation;
        if has_restarted {
            // The new engine is on the same path, so the round-trip time still applies.
            *peer = Peer { incarnation, has_exited: false, ..*peer };
        }
        has_restarted
    }

    /// Records a round-trip time sample.
    pub(super) fn record_rtt(&mut self, mac: MacAddr, rtt_us: u32) {
        if let Some(peer) = self.0.get_mut(&mac) {
            peer.rtt_us = rtt_us;
            peer.min_sampled_rtt_us =
                Some(peer.min_sampled_rtt_us.map_or(rtt_us, |min_us| min_us.min(rtt_us)));
        }
    }

    /// Records a lower bound of the round-trip time, which can only raise the estimate.
    pub(super) fn record_rtt_lower_bound(&mut self, mac: MacAddr, lower_bound_us: u32) {
        if let Some(peer) = self.0.get_mut(&mac) {
            peer.rtt_us = peer.rtt_us.max(lower_bound_us);
        }
    }

    /// Records a `Shutdown` packet, unless it is from an engine that has already been replaced.
    pub(super) fn record_exit(&mut self, mac: MacAddr, incarnation: u32) {
        if let Some(peer) = self.0.get_mut(&mac) {
            peer.has_exited |= peer.incarnation == incarnation;
        }
    }

    /// Returns whether the engine at `mac` has `incarnation` and is not known to have exited.
    pub(super) fn is_running(&self, mac: MacAddr, incarnation: u32) -> bool {
        self.get(mac).is_some_and(|peer| peer.incarnation == incarnation && !peer.has_exited)
    }

    /// Returns the addresses of the engines that are not known to have exited.
    pub(super) fn into_running(self) -> impl Iterator<Item = MacAddr> {
        self.0.into_iter().filter(|(_, peer)| !peer.has_exited).map(|(mac, _)| mac)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAC: MacAddr = MacAddr([2, 0, 0, 0, 0, 1]);

    #[test]
    fn exit_of_earlier_incarnation_does_not_affect_current_incarnation() {
        let mut peers = PeerTable::default();
        assert!(!peers.update_incarnation(MAC, 1));
        peers.record_exit(MAC, 1);
        assert!(!peers.is_running(MAC, 1));
        assert!(peers.update_incarnation(MAC, 2));
        peers.record_exit(MAC, 1);
        assert!(peers.is_running(MAC, 2) && !peers.is_running(MAC, 1));
    }
}
