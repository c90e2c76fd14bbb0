//! Per-sender accounting of the memory that a port holds for its senders, with no I/O.

use rustc_hash::{FxHashMap, FxHashSet};

use super::address::PortAddr;

/// Number of bytes charged for a queue entry, in addition to its payload.
pub(super) const ENTRY_OVERHEAD_BYTES: usize = 192;
/// Minimum of the total limit. It leaves capacity for the eager messages that are in flight when a sender is told to
/// use rendezvous.
const MIN_TOTAL_LIMIT_BYTES: usize = 64 << 20;

/// The flow control state of one sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SenderMode {
    #[default]
    Eager,
    /// The sender keeps the payload of each message until a receive matches that message.
    Rendezvous,
    /// The engine defers the sender's packets.
    Paused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ModeChange {
    pub(super) sender: PortAddr,
    pub(super) old: SenderMode,
    pub(super) new: SenderMode,
}

#[derive(Default)]
struct Account {
    bytes: usize,
    mode: SenderMode,
}

/// The accounts of all senders of one port.
///
/// A sender that holds more than its guaranteed share uses rendezvous once the total exceeds the eager limit. It is
/// paused once it holds more than `total_limit - total_bytes`, so one sender can never exhaust `total_limit`.
pub(super) struct UnexpectedBudget {
    eager_limit: usize,
    total_limit: usize,
    guaranteed_bytes: usize,
    total_bytes: usize,
    /// Only senders that hold memory have an account.
    accounts: FxHashMap<PortAddr, Account>,
    /// The senders whose mode is not [`SenderMode::Eager`].
    restricted: FxHashSet<PortAddr>,
    /// When `total_bytes` falls to this value, the modes of all restricted senders are computed again.
    recompute_threshold: usize,
}

impl UnexpectedBudget {
    pub(super) fn new(eager_limit: usize) -> UnexpectedBudget {
        UnexpectedBudget {
            eager_limit,
            total_limit: eager_limit.saturating_mul(4).max(MIN_TOTAL_LIMIT_BYTES),
            guaranteed_bytes: eager_limit / 1024,
            total_bytes: 0,
            accounts: FxHashMap::default(),
            restricted: FxHashSet::default(),
            recompute_threshold: 0,
        }
    }

    #[inline]
    pub(super) fn mode(&self, sender: PortAddr) -> SenderMode {
        if self.restricted.contains(&sender) { self.accounts[&sender].mode } else { SenderMode::Eager }
    }

    pub(super) fn paused_senders(&self) -> impl Iterator<Item = PortAddr> {
        self.restricted.iter().copied().filter(|sender| self.mode(*sender) == SenderMode::Paused)
    }

    /// Adds `bytes` to the account of `sender`.
    #[inline]
    pub(super) fn charge(&mut self, sender: PortAddr, bytes: usize) -> Option<ModeChange> {
        self.total_bytes += bytes;
        let account = self.accounts.entry(sender).or_default();
        account.bytes += bytes;
        if self.total_bytes <= self.eager_limit {
            return None;
        }
        let (held_bytes, old) = (account.bytes, account.mode);
        self.recompute_threshold = self.recompute_threshold.max(self.next_recompute_threshold());
        self.set_mode(sender, old.max(self.compute_mode(held_bytes, self.total_bytes)))
    }

    /// Subtracts `bytes`, which were charged earlier, from the account of `sender`.
    #[inline]
    pub(super) fn release(&mut self, sender: PortAddr, bytes: usize) -> Vec<ModeChange> {
        let Some(account) = self.accounts.get_mut(&sender) else { return Vec::new() };
        account.bytes -= bytes;
        self.total_bytes -= bytes;
        let is_empty = account.bytes == 0;
        let changes = if self.restricted.is_empty() { Vec::new() } else { self.relax_modes(sender) };
        if is_empty {
            self.accounts.remove(&sender);
        }
        changes
    }

    /// Frees the unused capacity of the hash tables.
    pub(super) fn shrink_to_fit(&mut self) {
        self.accounts.shrink_to_fit();
        self.restricted.shrink_to_fit();
    }

    fn compute_mode(&self, held_bytes: usize, total_bytes: usize) -> SenderMode {
        if held_bytes <= self.guaranteed_bytes || total_bytes <= self.eager_limit {
            SenderMode::Eager
        } else if held_bytes <= self.total_limit.saturating_sub(total_bytes) {
            SenderMode::Rendezvous
        } else {
            SenderMode::Paused
        }
    }

    /// Returns the total at which the modes are next recomputed.
    /// That visits every restricted sender, so the total must first fall by an eighth.
    fn next_recompute_threshold(&self) -> usize {
        self.total_bytes - self.total_bytes.div_ceil(8)
    }

    #[cold]
    fn relax_modes(&mut self, sender: PortAddr) -> Vec<ModeChange> {
        if self.total_bytes > self.recompute_threshold {
            return Vec::from_iter(self.relax_mode(sender));
        }
        self.recompute_threshold = self.next_recompute_threshold();
        let senders = Vec::from_iter(self.restricted.iter().copied());
        senders.into_iter().filter_map(|sender| self.relax_mode(sender)).collect()
    }

    /// Relaxes the mode of `sender`. For hysteresis, a restriction ends only if it would not apply with 25% more memory
    /// in use.
    fn relax_mode(&mut self, sender: PortAddr) -> Option<ModeChange> {
        let Account { bytes, mode } = self.accounts[&sender];
        let relaxed = self.compute_mode(bytes + bytes / 4, self.total_bytes + self.total_bytes / 4);
        self.set_mode(sender, mode.min(relaxed))
    }

    fn set_mode(&mut self, sender: PortAddr, new: SenderMode) -> Option<ModeChange> {
        let old = std::mem::replace(&mut self.accounts.get_mut(&sender)?.mode, new);
        if old == new {
            return None;
        }
        if new == SenderMode::Eager {
            self.restricted.remove(&sender);
        } else {
            self.restricted.insert(sender);
        }
        Some(ModeChange { sender, old, new })
    }
}

#[cfg(test)]
mod tests {
    use super::SenderMode::*;
    use super::*;

    const MIB: usize = 1 << 20;

    fn build_address(port: u16) -> PortAddr {
        PortAddr { port, ..PortAddr::default() }
    }

    /// Charges 1 MiB at a time, and returns the MiB that the sender holds when its mode becomes `mode`.
    fn charge_until(budget: &mut UnexpectedBudget, port: u16, mode: SenderMode) -> usize {
        while budget.charge(build_address(port), MIB).is_none_or(|change| change.new != mode) {}
        budget.accounts[&build_address(port)].bytes / MIB
    }

    #[test]
    fn charge_restricts_only_senders_above_guaranteed_share() {
        let mut budget = UnexpectedBudget::new(256 * MIB);
        assert_eq!(charge_until(&mut budget, 0, Rendezvous), 257);
        assert_eq!(charge_until(&mut budget, 0, Paused), 513);
        assert_eq!(budget.charge(build_address(1), 256 << 10), None);
        assert_eq!(charge_until(&mut budget, 2, Rendezvous), 1);
        assert_eq!(charge_until(&mut budget, 2, Paused), 256);
    }

    #[test]
    fn total_stays_bounded_when_all_senders_run_until_paused() {
        let mut budget = UnexpectedBudget::new(256 * MIB);
        (0..100).for_each(|port| _ = charge_until(&mut budget, port, Paused));
        assert!(budget.total_bytes <= (1024 + 100) * MIB);
    }

    #[test]
    fn restriction_ends_when_another_sender_is_drained() {
        let mut budget = UnexpectedBudget::new(256 * MIB);
        let held_mib = charge_until(&mut budget, 0, Paused);
        charge_until(&mut budget, 1, Rendezvous);
        let changes = (0..held_mib).flat_map(|_| budget.release(build_address(0), MIB));
        let mut changes = Vec::from_iter(changes.map(|change| (change.sender.port, change.new)));
        changes.sort();
        assert_eq!(changes, [(0, Eager), (0, Rendezvous), (1, Eager)]);
        assert_eq!(budget.release(build_address(1), MIB), []);
        assert!(budget.accounts.is_empty() && budget.restricted.is_empty());
    }

    #[test]
    fn zero_limit_restricts_sender_until_its_account_is_empty() {
        let (mut budget, sender) = (UnexpectedBudget::new(0), build_address(0));
        assert_eq!(budget.charge(sender, 2), Some(ModeChange { sender, old: Eager, new: Rendezvous }));
        assert_eq!(budget.release(sender, 1), []);
        assert_eq!(budget.release(sender, 1), [ModeChange { sender, old: Rendezvous, new: Eager }]);
    }
}
