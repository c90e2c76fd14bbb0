//! The sender's state machine for one flow: go-back-N retransmission, driven by acknowledgements and probes.

use std::time::Duration;

use lanai_protocol::{Class, MacAddr, Time};

use super::congestion::CongestionWindow;
use super::operation::{Account, Operation, SendBuffer};
use super::queue::{Fragment, SendQueue};
use super::retransmit_timer::RetransmitTimer;
use super::rtt::RttEstimator;
use crate::cause::Cause;
use crate::engine::peer_table::Peer;
use crate::ids::{Endpoint, FlowId};
use crate::limits::{DEFAULT_PEER_TIMEOUT, PEER_TIMEOUT_RANGE};
use crate::memory::SharedSlice;
use crate::qos::scheduler::SendFlowId;
use crate::queue::coalesce::CoalesceKey;
use crate::wire::header::{Header, to_timestamp_us};
use crate::wire::operation::{Flags, Opcode};

/// After this many consecutive retransmissions without progress, each further one requires a probe.
const MAX_STALLED_RETRANSMITS: u8 = 16;
/// Minimum timeout of an established flow, in round trips.
const MIN_TIMEOUT_RTT_COUNT: u32 = 8;
/// Maximum wait for a remote port to be bound.
const MAX_OPEN_TIMEOUT: Duration = DEFAULT_PEER_TIMEOUT;
/// Timeout of a new flow to a peer that has exited, unless the RTT requires a longer one. It covers the scheduling
/// delays of a restarted process at the same address.
const PEER_RESTART_TIMEOUT: Duration = Duration::from_millis(200);
/// Multiplies the timeout of a flow's first acknowledgement if the RTT is unknown or long.
const LONG_RTT_TIMEOUT_FACTOR: u32 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    /// The library, which uses this identifier for the flow.
    Library(FlowId),
    /// The engine, which opens flows for replies and for the offload handler.
    Engine,
}

/// The destination and the traffic class of a flow.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::engine) struct Route {
    pub(in crate::engine) peer: MacAddr,
    pub(in crate::engine) source: Endpoint,
    pub(in crate::engine) target: Endpoint,
    pub(in crate::engine) class: Class,
}

/// The action that an expired retransmission timer requires.
pub(super) enum TimeoutAction {
    SendProbe,
    Fail(Cause),
}

pub(super) struct SendFlow {
    /// `None` after the flow has failed or been closed.
    owner: Option<Owner>,
    route: Route,
    is_reliable: bool,
    session: u64,
    queue: SendQueue,
    rtt: RttEstimator,
    window: CongestionWindow,
    timer: RetransmitTimer,
    retransmit_epoch: u8,
    stalled_retransmit_count: u8,
    /// Whether a probe has been sent since a black-holed flow last retransmitted.
    has_probed: bool,
    /// Whether the receiver has applied backpressure.
    is_paused: bool,
    /// The cause in the last retryable reset, while the flow is not established.
    open_error: Option<Cause>,
}

impl SendFlow {
    pub(super) fn new(
        now: Time,
        owner: Owner,
        route: Route,
        is_reliable: bool,
        session: u64,
        initial_window: u32,
    ) -> SendFlow {
        SendFlow {
            owner: Some(owner),
            route,
            is_reliable,
            session,
            queue: SendQueue::new(session as u32),
            rtt: RttEstimator::default(),
            window: CongestionWindow::new(initial_window),
            timer: RetransmitTimer::new(now),
            retransmit_epoch: 0,
            stalled_retransmit_count: 0,
            has_probed: false,
            is_paused: false,
            open_error: None,
        }
    }

    #[inline]
    pub(super) fn owner(&self) -> Option<Owner> {
        self.owner
    }

    #[inline]
    pub(super) fn route(&self) -> &Route {
        &self.route
    }

    pub(super) fn set_class(&mut self, class: Class) {
        self.route.class = class;
    }

    #[inline]
    pub(super) fn is_reliable(&self) -> bool {
        self.is_reliable
    }

    #[inline]
    pub(super) fn session(&self) -> u64 {
        self.session
    }

    #[inline]
    pub(super) fn queue(&self) -> &SendQueue {
        &self.queue
    }

    #[inline]
    pub(super) fn deadline(&self) -> Time {
        self.timer.deadline()
    }

    pub(super) fn smoothed_rtt_us(&self) -> Option<u32> {
        self.rtt.smoothed_us()
    }

    /// Returns whether the flow has received an acknowledgement.
    #[inline]
    pub(super) fn is_established(&self) -> bool {
        self.rtt.smoothed_us().is_some()
    }

    /// Returns whether the peer responds to probes but receives no data, as when the path drops long frames.
    #[inline]
    pub(super) fn is_black_holed(&self) -> bool {
        self.stalled_retransmit_count >= MAX_STALLED_RETRANSMITS
    }

    /// Returns whether the flow carries the engine's replies to reads and confirmation requests.
    pub(super) fn is_reply_flow(&self) -> bool {
        self.owner == Some(Owner::Engine) && self.route.source == Endpoint::MANAGER
    }

    #[inline]
    pub(super) fn can_send(&self) -> bool {
        self.queue.has_data_to_send()
            && !self.is_paused
            && self.window.has_capacity(self.queue.in_flight_len())
    }

    #[inline(always)]
    pub(super) fn push(&mut self, buffer: &mut SendBuffer, operation: Operation, key: Option<CoalesceKey>) {
        buffer.charge(self.account(), 1, operation.inline_payload().len());
        self.queue.push(operation, key);
    }

    /// Appends `batch` to the last operation if `key` permits it, and returns whether it did.
    #[inline]
    pub(super) fn try_coalesce(
        &mut self,
        buffer: &mut SendBuffer,
        key: CoalesceKey,
        batch: impl SharedSlice,
    ) -> bool {
        let is_coalesced = self.queue.try_coalesce(key, batch, self.is_reliable);
        if is_coalesced {
            buffer.charge(Account::Library, 0, batch.size());
        }
        is_coalesced
    }

    /// Returns a header with no operation, at the current send position.
    #[inline]
    pub(super) fn build_header(&self, now: Time, id: SendFlowId, opcode: Opcode) -> Header {
        Header {
            opcode: opcode as u8,
            flags: if self.is_established() { 0 } else { Flags::OPENING.bits() },
            version_and_class: self.route.class.into(),
            retransmit_epoch: self.retransmit_epoch,
            flow: id.0.into(),
            session: self.session.into(),
            sequence: self.queue.next_sequence().into(),
            timestamp_us: to_timestamp_us(now).into(),
            source: self.route.source.0.into(),
            target: self.route.target.0.into(),
            ..Header::default()
        }
    }

    /// Returns the header and the fragment of the next packet, with at most `max_len` bytes of payload. The caller
    /// must have checked [`can_send`](Self::can_send).
    #[inline]
    pub(super) fn take_packet(
        &mut self,
        now: Time,
        id: SendFlowId,
        max_len: u32,
        peer_timeout: Duration,
    ) -> (Header, Fragment) {
        if self.is_reliable && !self.queue.is_awaiting_ack() {
            self.timer.restart_wait(now);
            self.timer.start(now, self.rtt.retransmission_timeout(), peer_timeout);
        }
        let sequence = self.queue.next_sequence().into();
        let fragment = self.queue.take_fragment(max_len);
        let header = Header {
            sequence,
            sequence_len: fragment.sequence_len.into(),
            payload_len: fragment.len.into(),
            ..self.build_header(now, id, fragment.header.opcode())
        };
        (header.with_operation(fragment.header), fragment)
    }

    /// Processes an acknowledgement, and returns the number of work requests that it completes.
    #[inline]
    pub(super) fn handle_ack(
        &mut self,
        now: Time,
        buffer: &mut SendBuffer,
        ack: &Header,
        peer_timeout: Duration,
    ) -> u32 {
        let sequence = ack.sequence.get();
        if !self.queue.is_valid_ack(sequence) {
            return 0;
        }
        let acked_len = sequence.wrapping_sub(self.queue.acked_sequence());
        let is_current_epoch = ack.retransmit_epoch == self.retransmit_epoch;
        let reports_loss = is_current_epoch && ack.has_flag(Flags::GAP);
        if acked_len != 0 || ack.has_flag(Flags::BUSY) {
            self.stalled_retransmit_count = 0;
        } else if self.is_black_holed() {
            // The acknowledgement does not restart the peer timeout, so the flow fails unless data is delivered.
            if reports_loss && std::mem::take(&mut self.has_probed) {
                self.start_retransmission();
            }
            return 0;
        }
        self.rtt.add_sample(to_timestamp_us(now).wrapping_sub(ack.timestamp_us.get()));
        self.open_error = None;
        self.timer.restart_wait(now);
        let completed_count = self.complete_until(buffer, sequence);
        if ack.has_flag(Flags::BUSY) {
            self.is_paused |= is_current_epoch && self.queue.is_awaiting_ack();
        } else if self.is_paused {
            self.is_paused = false;
            self.start_retransmission();
        } else if reports_loss && self.queue.in_flight_len() != 0 {
            self.window.handle_loss(self.queue.in_flight_len());
            self.timer.reset_backoff();
            self.stalled_retransmit_count += 1;
            self.start_retransmission();
        } else {
            self.window.handle_ack(acked_len);
        }
        if acked_len != 0 {
            self.timer.reset_backoff();
        }
        if self.queue.is_awaiting_ack() {
            self.timer.start(now, self.rtt.retransmission_timeout(), peer_timeout);
        } else {
            self.timer.stop();
        }
        completed_count
    }

    /// Marks all data before `sequence` as delivered, and returns the number of work requests that this completes.
    #[inline]
    pub(super) fn complete_until(&mut self, buffer: &mut SendBuffer, sequence: u32) -> u32 {
        let (account, mut completed_count) = (self.account(), 0);
        if self.queue.is_valid_ack(sequence) {
            self.queue.acknowledge(sequence, |operation| {
                completed_count += 1 + u32::from(operation.coalesced_count);
                buffer.release(account, operation);
            });
        }
        completed_count
    }

    /// Records that the receiver cannot open the flow yet. The flow keeps probing, and fails with `cause` on timeout.
    pub(super) fn record_open_error(&mut self, cause: Cause) {
        if !self.is_established() {
            self.open_error = Some(cause);
        }
    }

    /// Processes the expiration of the retransmission timer. `peer` is the peer table's entry for the destination.
    pub(super) fn handle_timeout(
        &mut self,
        now: Time,
        peer: Option<Peer>,
        peer_timeout: Duration,
    ) -> TimeoutAction {
        let has_exited = peer.is_some_and(|peer| peer.has_exited);
        let timeout = self.failure_timeout(peer, peer_timeout);
        if (has_exited && self.is_established()) || self.timer.handle_expiration(now, timeout) {
            let cause =
                if has_exited { Cause::PeerGone } else { self.open_error.unwrap_or(Cause::Unreachable) };
            return TimeoutAction::Fail(cause);
        }
        self.has_probed = true;
        self.timer.start(now, self.rtt.retransmission_timeout(), timeout.min(peer_timeout));
        TimeoutAction::SendProbe
    }

    /// Returns how long the flow may go without an acknowledgement before it fails.
    fn failure_timeout(&self, peer: Option<Peer>, peer_timeout: Duration) -> Duration {
        if let Some(Peer { has_exited: true, rtt_us, min_sampled_rtt_us, .. }) = peer {
            let rtt_us = min_sampled_rtt_us.unwrap_or(rtt_us);
            let max_timeout = peer_timeout.min(MAX_OPEN_TIMEOUT) * LONG_RTT_TIMEOUT_FACTOR;
            return PEER_RESTART_TIMEOUT.max(min_timeout_for_rtt(rtt_us)).min(max_timeout);
        }
        let timeout = if self.open_error.is_some() {
            peer_timeout.min(MAX_OPEN_TIMEOUT)
        } else if self.is_reply_flow() && !self.is_black_holed() {
            // The requester may have a longer timeout, and cannot be notified of a failure during an outage.
            *PEER_TIMEOUT_RANGE.end()
        } else {
            peer_timeout
        };
        let may_have_long_rtt = peer.is_none_or(|peer| min_timeout_for_rtt(peer.rtt_us) > peer_timeout);
        match self.rtt.smoothed_us() {
            Some(rtt_us) => timeout.max(min_timeout_for_rtt(rtt_us)),
            None if self.open_error.is_none() && may_have_long_rtt => timeout * LONG_RTT_TIMEOUT_FACTOR,
            None => timeout,
        }
    }

    /// Frees the spare capacity of a flow that has no operations, and returns how long it has been idle.
    pub(super) fn shrink_if_idle(&mut self, now: Time) -> Option<Duration> {
        self.queue.operations().is_empty().then(|| {
            self.queue.shrink();
            self.timer.wait_time(now)
        })
    }

    /// Drops all operations and stops the timer.
    pub(super) fn terminate(&mut self, buffer: &mut SendBuffer) {
        for operation in self.queue.take_operations() {
            buffer.release(self.account(), operation);
        }
        self.owner = None;
        self.timer.stop();
    }

    #[inline]
    fn account(&self) -> Account {
        if self.owner == Some(Owner::Engine) { Account::Engine } else { Account::Library }
    }

    fn start_retransmission(&mut self) {
        self.retransmit_epoch = self.retransmit_epoch.wrapping_add(1);
        self.queue.rewind();
    }
}

fn min_timeout_for_rtt(rtt_us: u32) -> Duration {
    Duration::from_micros(rtt_us.into()) * MIN_TIMEOUT_RTT_COUNT
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::send::operation::Source;
    use crate::wire::operation::OperationHeader;

    /// A flow that has sent one 300-byte message in three packets, starting at sequence number 0.
    struct Fixture {
        flow: SendFlow,
        buffer: SendBuffer,
    }

    impl Fixture {
        fn new() -> Fixture {
            let port = Endpoint::port(1);
            let route = Route { peer: MacAddr([2; 6]), source: port, target: port, class: Class::default() };
            let flow = SendFlow::new(Time::ZERO, Owner::Library(FlowId(0)), route, true, 0, 1 << 20);
            let mut fixture = Fixture { flow, buffer: SendBuffer::default() };
            let operation = Operation::new(OperationHeader::send(300, None), 300, Source::Empty);
            fixture.flow.push(&mut fixture.buffer, operation, None);
            assert_eq!(fixture.send_all(), [0, 100, 200]);
            fixture
        }

        /// Returns the sequence numbers of the packets that the flow can send.
        fn send_all(&mut self) -> Vec<u32> {
            let mut sequences = Vec::new();
            while self.flow.can_send() {
                let (header, _) = self.flow.take_packet(Time::ZERO, SendFlowId(0), 100, DEFAULT_PEER_TIMEOUT);
                sequences.push(header.sequence.get());
            }
            sequences
        }

        fn acknowledge(&mut self, sequence: u32, flags: Flags) -> u32 {
            let ack = Header { sequence: sequence.into(), flags: flags.bits(), ..Header::default() };
            self.flow.handle_ack(Time::ZERO, &mut self.buffer, &ack, DEFAULT_PEER_TIMEOUT)
        }
    }

    #[test]
    fn duplicate_gap_acks_cause_one_retransmission() {
        let mut fixture = Fixture::new();
        fixture.acknowledge(100, Flags::GAP);
        assert_eq!(fixture.send_all(), [100, 200]);
        fixture.acknowledge(100, Flags::GAP);
        assert!(fixture.send_all().is_empty());
        assert_eq!(fixture.acknowledge(301, Flags::empty()), 1);
        assert_eq!(fixture.flow.deadline(), Time::NEVER);
    }

    #[test]
    fn busy_ack_pauses_flow_until_next_ack() {
        let mut fixture = Fixture::new();
        fixture.acknowledge(200, Flags::BUSY | Flags::GAP);
        assert!(fixture.send_all().is_empty());
        fixture.acknowledge(200, Flags::empty());
        assert_eq!(fixture.send_all(), [200]);
    }
}
