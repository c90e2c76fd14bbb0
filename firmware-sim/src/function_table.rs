//! The table of connected functions, and the scheduling of their polls.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};
use std::time::Duration;

use lanai_protocol::Time;

use crate::device::{DeviceContext, PollResult};
use crate::function::Function;
use crate::id::{FUNCTIONS_PER_NIC, FunctionId};
use crate::report::FunctionReport;
use crate::violation::{Rule, Violation};

const MAX_LOGGED_VIOLATIONS: usize = 256;
// An idle function that needs polling is polled at 1/8 of the time since its last activity, within these limits.
const MIN_POLL_INTERVAL_NANOS: u64 = 1 << 10;
const MAX_POLL_INTERVAL_NANOS: u64 = 1 << 18;
/// After a second without activity, the maximum grows with the idle time to this.
const DORMANT_POLL_INTERVAL_NANOS: u64 = 1 << 21;
/// With many functions, the maximum is this for each of them, which bounds their total CPU time.
const POLL_INTERVAL_NANOS_PER_FUNCTION: u64 = 1 << 17;

/// Returns the next poll time of a function that needs polling. It is a multiple of a power of two, so that one
/// wake-up of the emulator serves all such functions.
fn compute_poll_time(now: Time, last_busy_time: Time, function_count: usize) -> Time {
    let idle_nanos = now.as_nanos().saturating_sub(last_busy_time.as_nanos());
    let max_interval = (idle_nanos / 2048)
        .clamp(MAX_POLL_INTERVAL_NANOS, DORMANT_POLL_INTERVAL_NANOS)
        .max(POLL_INTERVAL_NANOS_PER_FUNCTION * function_count as u64);
    let interval = 1 << (idle_nanos / 8).clamp(MIN_POLL_INTERVAL_NANOS, max_interval).ilog2();
    Time::from_nanos((now.as_nanos() / interval + 1).saturating_mul(interval))
}

struct Entry {
    function: Function,
    /// The function is in [`FunctionTable::active`].
    is_active: bool,
    last_busy_time: Time,
    /// The time of the function's earliest entry in [`FunctionTable::timers`].
    timer: Time,
}

impl Entry {
    #[inline]
    fn activate(&mut self, active: &mut Vec<FunctionId>) {
        if !self.is_active {
            self.is_active = true;
            active.push(self.function.context.id());
        }
    }

    #[inline]
    fn mark_busy(&mut self, now: Time) {
        self.last_busy_time = now;
        self.function.model.exit_idle();
    }

    #[inline]
    fn poll(
        &mut self,
        now: Time,
        peers: &mut Peers<'_>,
        poll: &mut impl FnMut(&mut Function, &mut Peers<'_>) -> PollResult,
    ) -> PollResult {
        self.function.context.tracer_mut().set_timestamp(now);
        let result = poll(&mut self.function, peers);
        if result == PollResult::Busy {
            self.mark_busy(now);
        }
        peers.violations.collect_from(&mut self.function);
        result
    }

    /// Polls the function, and makes it idle if it has had no work for `idle_timeout`. Also returns its next timer.
    #[inline]
    fn poll_or_enter_idle(
        &mut self,
        now: Time,
        idle_timeout: Duration,
        peers: &mut Peers<'_>,
        poll: &mut impl FnMut(&mut Function, &mut Peers<'_>) -> PollResult,
    ) -> (PollResult, Time) {
        let result = self.poll(now, peers, poll);
        if result == PollResult::Busy || now < self.last_busy_time + idle_timeout {
            return (result, Time::NEVER);
        }
        let Function { model, context } = &mut self.function;
        let max_poll_time = if context.has_failed() { Time::NEVER } else { model.enter_idle(context, now) };
        // This poll finds work that the driver published before it could see the doorbell request.
        let result = self.poll(now, peers, poll);
        let PollResult::Idle { until } = result else { return (result, Time::NEVER) };
        self.is_active = false;
        (result, until.min(max_poll_time))
    }
}

type Slot = Option<Box<Entry>>;

/// Returns the index of the slot of `id`. An invalid `id` gives an index that is out of bounds.
#[inline]
fn slot_index(id: FunctionId) -> usize {
    match usize::from(id.function) {
        function @ ..FUNCTIONS_PER_NIC => id.nic.saturating_mul(FUNCTIONS_PER_NIC) | function,
        _ => usize::MAX,
    }
}

#[derive(Default)]
struct ViolationLog {
    /// The most recent violations, oldest first.
    entries: VecDeque<Violation>,
    /// The state of the function at the last of them.
    last_report: String,
}

impl ViolationLog {
    /// If `function` has newly failed, logs the violation and halts the model.
    #[inline]
    fn collect_from(&mut self, function: &mut Function) {
        if let Some(violation) = function.context.take_unreported_violation() {
            self.record(function, violation);
        }
    }

    #[cold]
    fn record(&mut self, function: &mut Function, violation: Violation) {
        log::warn!("{violation}");
        if violation.rule != Rule::InjectedFault {
            if self.entries.len() == MAX_LOGGED_VIOLATIONS {
                self.entries.pop_front();
            }
            self.entries.push_back(violation.clone());
            self.last_report = FunctionReport(function).to_string();
        }
        function.model.halt(&function.context, &violation);
    }
}

/// The connected functions. An *active* function is polled in every step; an idle one can have a timer.
pub(crate) struct FunctionTable {
    slots: Vec<Slot>,
    active: Vec<FunctionId>,
    timers: BinaryHeap<Reverse<(Time, FunctionId)>>,
    violations: ViolationLog,
    connected_count: usize,
    /// If poll timers are disabled, the functions that needed polling when they became idle.
    polled: Option<BTreeSet<FunctionId>>,
}

impl FunctionTable {
    pub(crate) fn new(nic_count: usize) -> FunctionTable {
        FunctionTable {
            slots: std::iter::repeat_with(|| None).take(nic_count * FUNCTIONS_PER_NIC).collect(),
            active: Vec::new(),
            timers: BinaryHeap::new(),
            violations: ViolationLog::default(),
            connected_count: 0,
            polled: None,
        }
    }

    /// Leaves the functions that need polling to [`FunctionTable::activate_polled`], instead of polling them on timers.
    pub(crate) fn disable_poll_timers(&mut self) {
        self.polled = Some(BTreeSet::new());
    }

    pub(crate) fn activate_polled(&mut self) {
        while let Some(id) = self.polled.as_mut().and_then(BTreeSet::pop_first) {
            self.context_mut(id);
        }
    }

    /// Runs the store check of the function `id`, without activating it.
    pub(crate) fn observe_stores(&mut self, now: Time, id: FunctionId) {
        let Some(Some(entry)) = self.slots.get_mut(slot_index(id)) else { return };
        let Function { model, context } = &mut entry.function;
        if !context.has_failed() {
            context.tracer_mut().set_timestamp(now);
            model.observe_stores(context);
            self.violations.collect_from(&mut entry.function);
        }
    }

    /// Adds `function`, whose identifier must be valid and free, in the idle state.
    pub(crate) fn insert(&mut self, function: Function) {
        let index = slot_index(function.context.id());
        let entry = Entry { function, is_active: false, last_busy_time: Time::ZERO, timer: Time::NEVER };
        self.slots[index] = Some(Box::new(entry));
        self.connected_count += 1;
    }

    pub(crate) fn remove(&mut self, id: FunctionId) -> Option<Function> {
        self.active.retain(|other| *other != id);
        let entry = self.slots.get_mut(slot_index(id))?.take()?;
        self.connected_count -= 1;
        Some(entry.function)
    }

    pub(crate) fn get(&self, id: FunctionId) -> Option<&Function> {
        Some(&self.slots.get(slot_index(id))?.as_ref()?.function)
    }

    /// Returns the context of `id` for a change of its configuration, and activates the function.
    pub(crate) fn context_mut(&mut self, id: FunctionId) -> Option<&mut DeviceContext> {
        let entry = self.slots.get_mut(slot_index(id))?.as_mut()?;
        entry.activate(&mut self.active);
        Some(&mut entry.function.context)
    }

    /// Returns the connected functions in ascending order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Function> {
        self.slots.iter().flatten().map(|entry| &entry.function)
    }

    pub(crate) fn violations(&self) -> Vec<Violation> {
        self.violations.entries.iter().cloned().collect()
    }

    /// Returns the state that the function had at the most recent violation.
    pub(crate) fn violation_report(&self) -> &str {
        &self.violations.last_report
    }

    /// Returns a view of all functions, for use outside a poll.
    #[inline]
    pub(crate) fn all(&mut self) -> Peers<'_> {
        Peers {
            below: &mut self.slots,
            above: &mut [],
            active: &mut self.active,
            violations: &mut self.violations,
        }
    }

    /// Returns the entry of `id`, and a view of all other functions.
    #[inline]
    fn split(&mut self, id: FunctionId) -> Option<(&mut Entry, Peers<'_>)> {
        let (below, remainder) = self.slots.split_at_mut_checked(slot_index(id))?;
        let (slot, above) = remainder.split_first_mut()?;
        let peers = Peers { below, above, active: &mut self.active, violations: &mut self.violations };
        Some((slot.as_deref_mut()?, peers))
    }

    #[inline]
    pub(crate) fn has_active(&self) -> bool {
        !self.active.is_empty()
    }

    #[inline]
    pub(crate) fn next_timer(&self) -> Time {
        self.timers.peek().map_or(Time::NEVER, |Reverse((time, _))| *time)
    }

    /// Activates the functions whose timers have expired at `now`.
    #[inline]
    pub(crate) fn activate_expired(&mut self, now: Time) {
        while self.next_timer() <= now
            && let Some(Reverse((time, id))) = self.timers.pop()
        {
            if let Some(entry) = self.slots[slot_index(id)].as_mut().filter(|entry| entry.timer == time) {
                entry.timer = Time::NEVER;
                entry.activate(&mut self.active);
            }
        }
    }

    /// Activates the function `id`, and calls `poll` on it once.
    pub(crate) fn poll_one(
        &mut self,
        now: Time,
        id: FunctionId,
        mut poll: impl FnMut(&mut Function, &mut Peers<'_>) -> PollResult,
    ) -> PollResult {
        self.all().activate(now, id);
        self.split(id).map_or(PollResult::IDLE, |(entry, mut peers)| entry.poll(now, &mut peers, &mut poll))
    }

    /// Calls `poll` on each active function, and makes idle those that have had no work for `idle_timeout`.
    #[inline]
    pub(crate) fn poll_active(
        &mut self,
        now: Time,
        idle_timeout: Duration,
        mut poll: impl FnMut(&mut Function, &mut Peers<'_>) -> PollResult,
    ) -> PollResult {
        let mut merged_result = PollResult::IDLE;
        // A poll appends the functions that it activates, so the list is compacted in place.
        let (mut read_index, mut retained_count) = (0, 0);
        while let Some(&id) = self.active.get(read_index) {
            read_index += 1;
            let Some((entry, mut peers)) = self.split(id) else { continue };
            let (result, timer) = entry.poll_or_enter_idle(now, idle_timeout, &mut peers, &mut poll);
            merged_result = merged_result.merge(result);
            if entry.is_active {
                self.active[retained_count] = id;
                retained_count += 1;
            } else {
                self.schedule_idle(now, id, timer);
            }
        }
        self.active.truncate(retained_count);
        merged_result
    }

    /// Schedules the next poll of the function `id`, which has become idle until `timer`.
    fn schedule_idle(&mut self, now: Time, id: FunctionId, mut timer: Time) {
        let Some(entry) = &mut self.slots[slot_index(id)] else { return };
        let Function { model, context } = &entry.function;
        if !context.has_failed() && model.needs_polling(context) {
            match &mut self.polled {
                Some(polled) => _ = polled.insert(id),
                None => timer = timer.min(compute_poll_time(now, entry.last_busy_time, self.connected_count)),
            }
        }
        // An earlier timer stays in the heap, because a spurious poll costs less than its removal.
        if timer < entry.timer {
            entry.timer = timer;
            self.timers.push(Reverse((timer, id)));
        }
    }
}

/// A mutable view of the connected functions, excluding the one that is being polled.
pub(crate) struct Peers<'a> {
    /// The slots before the excluded one; all slots if none is excluded.
    below: &'a mut [Slot],
    /// The slots after the excluded one.
    above: &'a mut [Slot],
    active: &'a mut Vec<FunctionId>,
    violations: &'a mut ViolationLog,
}

/// Returns the entry of `id` in the two halves of a [`Peers`] view.
#[inline]
fn find_entry<'a>(below: &'a mut [Slot], above: &'a mut [Slot], id: FunctionId) -> Option<&'a mut Entry> {
    let index = slot_index(id);
    let slot = match index.checked_sub(below.len() + 1) {
        Some(above_index) => above.get_mut(above_index),
        None => below.get_mut(index),
    };
    slot?.as_deref_mut()
}

impl Peers<'_> {
    /// Returns the function `id` without activating it.
    #[inline]
    pub(crate) fn get_mut(&mut self, id: FunctionId) -> Option<&mut Function> {
        Some(&mut find_entry(self.below, self.above, id)?.function)
    }

    #[inline]
    pub(crate) fn context(&self, id: FunctionId) -> Option<&DeviceContext> {
        let index = slot_index(id);
        let slot = match index.checked_sub(self.below.len() + 1) {
            Some(above_index) => self.above.get(above_index),
            None => self.below.get(index),
        };
        Some(&slot?.as_ref()?.function.context)
    }

    pub(crate) fn contexts(&self) -> impl Iterator<Item = &DeviceContext> {
        self.below.iter().chain(self.above.iter()).flatten().map(|entry| &entry.function.context)
    }

    /// Activates the function `id`, runs `operation` on it and reports any violation. Returns `None` if `id` is not
    /// in this view.
    #[inline]
    pub(crate) fn with_function<T>(
        &mut self,
        now: Time,
        id: FunctionId,
        operation: impl FnOnce(&mut Function) -> T,
    ) -> Option<T> {
        let entry = find_entry(self.below, self.above, id)?;
        entry.activate(self.active);
        entry.mark_busy(now);
        entry.function.context.tracer_mut().set_timestamp(now);
        let result = operation(&mut entry.function);
        self.violations.collect_from(&mut entry.function);
        Some(result)
    }

    pub(crate) fn activate(&mut self, now: Time, id: FunctionId) {
        self.with_function(now, id, |_| ());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_functions_share_wake_ups_whose_rate_falls_with_their_number_and_idle_time() {
        for (function_count, start_nanos, expected_count) in
            [(2, 1 << 28, 1024), (2, 1 << 33, 128), (64, 1 << 28, 32), (1024, 1 << 33, 2)]
        {
            let (start, end) = (Time::from_nanos(start_nanos), Time::from_nanos(start_nanos + (1 << 28)));
            let list_poll_times = |index: usize| {
                let last_busy_time = Time::from_nanos(777 * index as u64);
                let next = move |now: &Time| Some(compute_poll_time(*now, last_busy_time, function_count));
                std::iter::successors(Some(start), next).take_while(|time| *time < end)
            };
            assert_eq!(
                BTreeSet::from_iter((0..function_count).flat_map(list_poll_times)).len(),
                expected_count
            );
        }
        assert!(compute_poll_time(Time::ZERO, Time::ZERO, 64) - Time::ZERO < Duration::from_micros(2));
    }
}
