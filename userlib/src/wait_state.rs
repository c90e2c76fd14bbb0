//! The bookkeeping for threads that poll or sleep on an adapter. It does no I/O.
//!
//! At most one sleeping thread, the leader, blocks on the device's interrupt. The others block on an event count.

const CHANGED: u8 = 1;
const POLLED: u8 = 2;
const POLL_WAS_EMPTY: u8 = 4;
/// A change other than that of the leader.
const EVENT: u8 = 8;

#[derive(Default)]
pub(crate) struct WaitState {
    /// What has happened since the lock was taken. One byte, so that an unlock with nothing to report costs one test.
    flags: u8,
    sleeper_count: usize,
    has_leader: bool,
}

/// The actions that are due when the adapter's lock is released.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct UnlockActions {
    pub(crate) wakeup: Wakeup,
    /// Whether the state changed, which ends the calling thread's backoff.
    pub(crate) has_changed: bool,
    /// Whether the change can concern the application, which makes its file descriptor readable.
    pub(crate) has_event: bool,
    /// Whether the application polled, which makes the progress thread pause.
    pub(crate) has_polled: bool,
    /// Whether the calling thread must spin or yield, because its poll found no event.
    pub(crate) needs_backoff: bool,
}

/// The sleeping threads that must be woken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Wakeup {
    #[default]
    None,
    Followers,
    LeaderAndFollowers,
}

/// What a sleeping thread blocks on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SleepRole {
    /// Blocks on the device's interrupt.
    Leader,
    /// Blocks until another thread reports a change.
    Follower,
}

impl WaitState {
    /// Records a change that a sleeping thread may be waiting for.
    #[inline(always)]
    pub(crate) fn mark_changed(&mut self) {
        self.flags |= CHANGED | EVENT;
    }

    /// Records that an application thread has polled.
    #[inline(always)]
    pub(crate) fn mark_polled(&mut self) {
        self.flags |= POLLED;
    }

    /// Sets whether the caller's last poll found no event.
    #[inline(always)]
    pub(crate) fn set_poll_was_empty(&mut self, was_empty: bool) {
        self.flags = (self.flags & !POLL_WAS_EMPTY) | (u8::from(was_empty) * POLL_WAS_EMPTY);
    }

    #[inline(always)]
    pub(crate) fn has_unlock_actions(&self) -> bool {
        self.flags != 0
    }

    #[inline(always)]
    pub(crate) fn take_unlock_actions(&mut self) -> UnlockActions {
        let flags = self.flags;
        let wakeup = self.take_wakeup();
        self.flags = 0;
        UnlockActions {
            wakeup,
            has_changed: flags & CHANGED != 0,
            has_event: flags & EVENT != 0,
            has_polled: flags & POLLED != 0,
            needs_backoff: flags & (POLL_WAS_EMPTY | CHANGED) == POLL_WAS_EMPTY,
        }
    }

    /// Clears the change flag, and returns the threads that must be woken for it.
    #[inline(always)]
    pub(crate) fn take_wakeup(&mut self) -> Wakeup {
        let has_changed = self.flags & CHANGED != 0;
        self.flags &= !CHANGED;
        match (has_changed && self.sleeper_count != 0, self.has_leader) {
            (false, _) => Wakeup::None,
            (true, false) => Wakeup::Followers,
            (true, true) => Wakeup::LeaderAndFollowers,
        }
    }

    /// Registers the calling thread as a sleeper. It becomes the leader if there is none.
    pub(crate) fn begin_sleep(&mut self) -> SleepRole {
        self.sleeper_count += 1;
        if std::mem::replace(&mut self.has_leader, true) { SleepRole::Follower } else { SleepRole::Leader }
    }

    /// Reverses [`begin_sleep`](Self::begin_sleep), which returned `role`.
    pub(crate) fn end_sleep(&mut self, role: SleepRole) {
        self.sleeper_count -= 1;
        if role == SleepRole::Leader {
            self.has_leader = false;
            // The followers must wake, so that one of them becomes the leader.
            self.flags |= CHANGED;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn change_wakes_only_existing_sleepers_and_only_once() {
        let mut state = WaitState::default();
        state.mark_changed();
        assert_eq!(state.take_unlock_actions().wakeup, Wakeup::None);
        state.begin_sleep();
        state.mark_changed();
        assert_eq!(state.take_unlock_actions().wakeup, Wakeup::LeaderAndFollowers);
        assert!(!state.has_unlock_actions());
    }

    #[test]
    fn follower_is_woken_and_promoted_when_leader_ends_sleep() {
        let mut state = WaitState::default();
        assert_eq!([state.begin_sleep(), state.begin_sleep()], [SleepRole::Leader, SleepRole::Follower]);
        state.end_sleep(SleepRole::Leader);
        assert_eq!(state.take_wakeup(), Wakeup::Followers);
        state.end_sleep(SleepRole::Follower);
        assert_eq!(state.begin_sleep(), SleepRole::Leader);
    }

    #[test]
    fn empty_poll_needs_backoff_unless_state_changed() {
        let mut state = WaitState::default();
        state.set_poll_was_empty(true);
        assert!(state.take_unlock_actions().needs_backoff);
        state.set_poll_was_empty(true);
        state.mark_changed();
        assert!(!state.take_unlock_actions().needs_backoff);
    }
}
