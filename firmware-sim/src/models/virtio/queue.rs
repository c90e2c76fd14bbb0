//! The state of one running queue: its position, its notifications in both directions, and its counters.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use lanai_protocol::virtio::Features;
use lanai_protocol::virtio::control::{Coalescing, QueueStats};
use lanai_protocol::{BusAddr, Time};

use super::chain::Chain;
use super::features::check_negotiated;
use super::registers::{MAX_PAIR_COUNT, NO_KICK};
use super::ring::{Ring, RingError, RingLayout, UsedChain};
use super::rules;
use super::strict::OwnedChains;
use crate::device::{DeviceContext, PollResult};
use crate::stats::{QueueDirection, QueueStatus};
use crate::trace::TraceCategory;

/// After a kick, the device suppresses notifications and reads the ring until it has been empty this many times. In
/// strict mode it requests the next notification as soon as the ring is empty.
const MAX_EMPTY_POLLS: u32 = 256;

/// The purpose of a queue, with the index of its pair. It displays as the queue's name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Receive(usize),
    Send(usize),
    Control,
}

impl Role {
    /// Returns the role of queue `index` with the negotiated `features`, if it has one.
    pub(super) fn from_index(index: usize, features: Features) -> Option<Role> {
        match index.cmp(&features.control_queue_index(MAX_PAIR_COUNT)) {
            std::cmp::Ordering::Less if index.is_multiple_of(2) => Some(Role::Receive(index / 2)),
            std::cmp::Ordering::Less => Some(Role::Send(index / 2)),
            order => (order.is_eq() && features.contains(Features::CTRL_VQ)).then_some(Role::Control),
        }
    }

    #[inline]
    pub(super) fn is_receive(self) -> bool {
        matches!(self, Role::Receive(_))
    }
}

impl Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Role::Receive(pair) => write!(f, "receive queue {pair}"),
            Role::Send(pair) => write!(f, "send queue {pair}"),
            Role::Control => f.write_str("control queue"),
        }
    }
}

/// The used chains for which the device has not yet decided whether to interrupt.
#[derive(Default)]
struct PendingInterrupt {
    slot_count: usize,
    packet_count: usize,
    start_time: Option<Time>,
}

pub(super) struct Virtqueue {
    index: usize,
    role: Role,
    layout: RingLayout,
    features: Features,
    position: usize,
    /// The number of times that the device may still find the ring empty. At 0 it waits for a kick.
    remaining_poll_count: u32,
    /// The time since which a chain has been available without a kick.
    unkicked_since: Option<Time>,
    owned_chains: Option<Box<OwnedChains>>,
    coalescing: Coalescing,
    pending_interrupt: PendingInterrupt,
    stats: QueueStats,
}

impl Virtqueue {
    /// Starts queue `index`. Returns `None` after reporting a violation.
    pub(super) fn start(
        context: &DeviceContext,
        index: usize,
        role: Role,
        layout: RingLayout,
        features: Features,
    ) -> Option<Virtqueue> {
        layout
            .validate()
            .map_err(|(rule, detail)| context.fail(rule, format_args!("{role}: {detail}")))
            .ok()?;
        let mut queue = Virtqueue {
            index,
            role,
            layout,
            features,
            position: 0,
            remaining_poll_count: 0,
            unkicked_since: None,
            owned_chains: context
                .is_strict()
                .then(|| Box::new(OwnedChains::new(layout.size(), role.is_receive()))),
            coalescing: Coalescing::default(),
            pending_interrupt: PendingInterrupt::default(),
            stats: QueueStats::default(),
        };
        let ring = queue.open_ring(context)?;
        if context.is_strict() && !ring.is_zeroed() {
            let fields =
                if layout.is_packed() { "descriptors' USED flags" } else { "used ring's flags and index" };
            context.fail(rules::RING_NOT_ZEROED, format_args!("{role}: the {fields} are not 0"));
        }
        match role {
            // The device reads this ring when a frame arrives.
            Role::Receive(_) => ring.request_kick(None),
            _ => queue.wait_for_kick(&ring),
        }
        Some(queue)
    }

    #[inline]
    pub(super) fn index(&self) -> usize {
        self.index
    }

    #[inline]
    pub(super) fn role(&self) -> Role {
        self.role
    }

    /// Returns the position of the next chain.
    #[inline]
    pub(super) fn position(&self) -> usize {
        self.position
    }

    pub(super) fn coalescing_mut(&mut self) -> &mut Coalescing {
        &mut self.coalescing
    }

    #[inline]
    pub(super) fn stats_mut(&mut self) -> &mut QueueStats {
        &mut self.stats
    }

    pub(super) fn format_location(&self, position: usize) -> impl Display + use<> {
        let (role, slot) = (self.role, self.layout.slot(position));
        fmt::from_fn(move |f| write!(f, "{role}, slot {slot}"))
    }

    /// Reports the violation `error` by the chain at `position`.
    #[cold]
    pub(super) fn report(&self, context: &DeviceContext, position: usize, (rule, detail): RingError) {
        context.fail(rule, format_args!("{}: {detail}", self.format_location(position)));
    }

    /// Returns access to the queue's memory, or `None` after reporting the failed DMA.
    #[inline]
    pub(super) fn open_ring<'a>(&self, context: &'a DeviceContext) -> Option<Ring<'a>> {
        let ring = self.layout.open(context.dma());
        if ring.is_none() {
            let (rule, detail) = self.layout.diagnose_access(context.dma());
            context.fail(rule, format_args!("{}: {detail}", self.role));
        }
        ring
    }

    /// Copies the chain at `position` to `chain`. Returns `false` if none is available.
    pub(super) fn read_chain(
        &self,
        context: &DeviceContext,
        ring: &Ring<'_>,
        position: usize,
        chain: &mut Chain,
    ) -> Result<bool, RingError> {
        let is_available = ring.read_chain(position, chain)?;
        if is_available && chain.descriptors.len() > chain.direct_count {
            let operation = format_args!("{}: an indirect descriptor", self.format_location(position));
            check_negotiated(context, self.features, Features::INDIRECT_DESC, operation);
        }
        Ok(is_available)
    }

    /// In strict mode, validates and records the newly published chains.
    #[inline]
    pub(super) fn observe(&mut self, context: &DeviceContext) {
        if let Some(chains) = &mut self.owned_chains
            && let Some(ring) = self.layout.open(context.dma())
            && let Err(error) = chains.record_new(context, &ring, self.role, self.position)
        {
            let position = chains.end();
            self.report(context, position, error);
        }
    }

    /// Starts to consume the next `count` chains. Returns `false` if strict mode finds that one has changed.
    #[inline]
    pub(super) fn consume(&mut self, context: &DeviceContext, ring: &Ring<'_>, count: usize) -> bool {
        if self.owned_chains.is_some() {
            return self.release_chains(context, ring, count);
        }
        if context.tracer().is_tracing() {
            self.for_each_available(context, count, |slot, chain| {
                if let Ok(chain) = chain {
                    context
                        .tracer()
                        .trace(TraceCategory::Ring, format_args!("{}, slot {slot}: {chain}", self.role));
                }
            });
        }
        true
    }

    #[cold]
    fn release_chains(&mut self, context: &DeviceContext, ring: &Ring<'_>, count: usize) -> bool {
        self.observe(context);
        let mut position = self.position;
        for _ in 0..count {
            let location = self.format_location(position);
            let Some(chains) = self.owned_chains.as_mut().filter(|_| !context.has_failed()) else { break };
            match chains.release(context, ring, location, position) {
                Ok(next_position) => position = next_position,
                Err(error) => self.report(context, position, error),
            }
        }
        !context.has_failed()
    }

    /// Returns the consumed chains `used`, which held `packet_count` packets, to the driver.
    #[inline]
    pub(super) fn complete(&mut self, ring: &Ring<'_>, used: &[UsedChain], packet_count: usize) {
        let end = ring.write_used(self.position, used);
        self.pending_interrupt.slot_count += match self.layout.is_packed() {
            true => self.layout.distance(self.position, end),
            false => used.len(),
        };
        self.pending_interrupt.packet_count += packet_count;
        self.position = end;
    }

    fn wait_for_kick(&mut self, ring: &Ring<'_>) {
        ring.request_kick(Some(self.position));
        self.remaining_poll_count = ring.has_available(self.position).into();
    }

    /// Returns the ring of a send queue or the control queue if it has a chain, and the driver has notified the device.
    #[inline]
    pub(super) fn poll_ring<'a>(
        &mut self,
        context: &'a DeviceContext,
        doorbell: &AtomicU16,
    ) -> Option<Ring<'a>> {
        let is_kicked = doorbell.load(Ordering::Relaxed) != NO_KICK;
        if is_kicked || self.remaining_poll_count > 0 {
            self.poll_active_ring(context, is_kicked.then_some(doorbell))
        } else {
            None
        }
    }

    #[inline]
    fn poll_active_ring<'a>(
        &mut self,
        context: &'a DeviceContext,
        kick: Option<&AtomicU16>,
    ) -> Option<Ring<'a>> {
        let ring = self.open_ring(context)?;
        let max_poll_count = if context.is_strict() { 1 } else { MAX_EMPTY_POLLS };
        if let Some(doorbell) = kick {
            self.handle_kick(context, u16::from_le(doorbell.swap(NO_KICK, Ordering::Acquire)));
            ring.request_kick(None);
            self.remaining_poll_count = max_poll_count;
        }
        if ring.has_available(self.position) {
            self.remaining_poll_count = max_poll_count;
            return Some(ring);
        }
        self.remaining_poll_count -= 1;
        if self.remaining_poll_count == 0 {
            self.wait_for_kick(&ring);
            return (self.remaining_poll_count > 0).then_some(ring);
        }
        None
    }

    fn handle_kick(&mut self, context: &DeviceContext, value: u16) {
        let (role, index) = (self.role, self.index);
        context.tracer().trace(TraceCategory::Doorbell, format_args!("kick for {role}"));
        self.stats.notification_count += 1;
        self.unkicked_since = None;
        if usize::from(value) != index {
            context.fail_if_strict(
                rules::BAD_KICK,
                format_args!("{role}: the value is {value}; expected {index}"),
            );
        }
    }

    /// In strict mode, reports a chain that has waited `timeout` for its kick.
    #[inline]
    pub(super) fn check_kick_timeout(
        &mut self,
        context: &DeviceContext,
        now: Time,
        timeout: Duration,
    ) -> PollResult {
        let has_chain = self.owned_chains.as_ref().is_some_and(|chains| chains.end() != self.position);
        if !has_chain || self.remaining_poll_count > 0 {
            return PollResult::IDLE;
        }
        let until = *self.unkicked_since.get_or_insert(now) + timeout;
        if now < until {
            return PollResult::Idle { until };
        }
        let detail =
            format!("the chain has been available for {timeout:?} without the requested notification");
        self.report(context, self.position, (rules::MISSING_KICK, detail));
        PollResult::IDLE
    }

    /// Calls `raise_interrupt` if an interrupt is due and not suppressed. That returns whether the queue has a vector.
    #[inline]
    pub(super) fn poll_interrupt(
        &mut self,
        context: &DeviceContext,
        now: Time,
        raise_interrupt: impl FnOnce() -> bool,
    ) -> PollResult {
        let pending = &mut self.pending_interrupt;
        if pending.slot_count == 0 {
            return PollResult::IDLE;
        }
        let max_delay = Duration::from_micros(self.coalescing.max_delay_us.get().into());
        let until = *pending.start_time.get_or_insert(now) + max_delay;
        if now < until && pending.packet_count < self.coalescing.max_packets.get() as usize {
            return PollResult::Idle { until };
        }
        let slot_count = std::mem::take(pending).slot_count;
        let is_requested = |ring: Ring<'_>| ring.needs_interrupt(self.position, slot_count);
        if self.open_ring(context).is_some_and(is_requested) && raise_interrupt() {
            self.stats.interrupt_count += 1;
        }
        PollResult::IDLE
    }

    pub(super) fn describe_pending_interrupt(&self) -> Option<String> {
        let (role, count) = (self.role, self.pending_interrupt.packet_count);
        let Coalescing { max_packets, max_delay_us } = self.coalescing;
        (count > 0)
            .then(|| format!("{role}: {count} packets, coalesced up to {max_packets} or {max_delay_us} us"))
    }

    /// Calls `visit` with the slot and the contents of up to `limit` available chains. An invalid one is the last.
    #[cold]
    fn for_each_available(
        &self,
        context: &DeviceContext,
        limit: usize,
        mut visit: impl FnMut(usize, Result<&Chain, RingError>),
    ) {
        let Some(ring) = self.layout.open(context.dma()) else { return };
        let (mut position, mut chain) = (self.position, Chain::default());
        for _ in 0..limit {
            match ring.peek_chain(position, &mut chain) {
                Ok(true) => visit(self.layout.slot(position), Ok(&chain)),
                Ok(false) => return,
                Err(error) => return visit(self.layout.slot(position), Err(error)),
            }
            position = self.layout.advance(position, chain.slot_count.into());
        }
    }

    pub(super) fn to_status(&self, context: &DeviceContext, max_entries: usize) -> QueueStatus {
        let (mut depth, mut entries) = (0, Vec::new());
        self.for_each_available(context, self.layout.size(), |slot, chain| {
            depth += chain.as_ref().map_or(1, |chain| usize::from(chain.slot_count));
            if entries.len() < max_entries {
                entries.push((slot, chain.map_or_else(|(_, detail)| detail, Chain::to_string)));
            }
        });
        QueueStatus {
            name: self.role.to_string().replace(" queue", ""),
            direction: if self.role.is_receive() { QueueDirection::Receive } else { QueueDirection::Send },
            slots: self.layout.size(),
            next: self.layout.slot(self.position),
            depth,
            entries,
        }
    }

    pub(super) fn find_memory_user(
        &self,
        context: &DeviceContext,
        range: &RangeInclusive<BusAddr>,
    ) -> Option<String> {
        let role = self.role;
        let overlaps = |address: BusAddr, len: usize| {
            len > 0 && address <= *range.end() && address.0.saturating_add(len as u64 - 1) >= range.start().0
        };
        let area = self.layout.areas().into_iter().find(|area| overlaps(area.address, area.len));
        let mut user = area.map(|area| format!("the {} of {role} is at {}", area.name, area.address));
        self.for_each_available(context, self.layout.size(), |slot, chain| {
            let mut descriptors = chain.into_iter().flat_map(|chain| &chain.descriptors);
            if let Some(descriptor) =
                descriptors.find(|descriptor| overlaps(descriptor.address, descriptor.len))
            {
                user.get_or_insert_with(|| format!("{role}, slot {slot} is available ({descriptor})"));
            }
        });
        user
    }
}
