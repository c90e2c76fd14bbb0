//! The receiver's state machine for one flow.

use std::time::Duration;

use lanai_protocol::{Class, MacAddr, Time};

use crate::cause::Cause;
use crate::ids::Endpoint;
use crate::wire::header::{Header, ResetReason, sequence_precedes, to_timestamp_us};
use crate::wire::operation::{Flags, Opcode};

/// After this long without a packet, a flow may be replaced by a lower session of another incarnation, whose clock may
/// have restarted.
const CLOCK_RESET_DELAY: Duration = Duration::from_secs(5);
/// How long a closed flow is kept, so that a delayed duplicate of its first packet cannot open it again.
const TIME_WAIT: Duration = Duration::from_secs(120);

/// The reassembly state of a flow's current message.
#[derive(Default)]
pub(in crate::engine) struct Reassembly {
    /// The received fragments of a datagram or a batch, which is delivered as one event.
    pub(super) bytes: Vec<u8>,
    pub(super) placed_len: u32,
    /// Whether the message's first fragment was accepted. Otherwise its later fragments are dropped.
    pub(super) is_active: bool,
    /// Whether a write has been rejected since the last confirmation request.
    pub(super) has_rejected_write: bool,
    /// Whether a write has gone through the event ring since the last confirmation request.
    pub(super) has_bounced_write: bool,
}

/// The position of a packet relative to the expected sequence number.
#[derive(Debug, PartialEq, Eq)]
pub(in crate::engine) enum Sequencing {
    InOrder,
    /// A duplicate, a packet after a gap, or a packet for a flow that has been reset.
    OutOfOrder,
    Probe,
}

#[derive(Default)]
pub(in crate::engine) struct ReceiveFlow {
    peer: MacAddr,
    /// The sender's identifier of the flow.
    sender_flow_id: u32,
    session: u64,
    incarnation: u32,
    target: Endpoint,
    expected_sequence: u32,
    /// When the last packet arrived or the flow was closed.
    last_activity_time: Time,
    echoed_timestamp_us: u32,
    echoed_retransmit_epoch: u8,
    class: Class,
    has_gap: bool,
    is_busy: bool,
    /// Whether the sender has closed the flow or exited.
    is_closed: bool,
    reset_reason: Option<ResetReason>,
    reassembly: Reassembly,
}

impl ReceiveFlow {
    /// Returns the flow that `header` opens.
    pub(super) fn new(peer: MacAddr, header: &Header) -> ReceiveFlow {
        ReceiveFlow {
            peer,
            sender_flow_id: header.flow.get(),
            session: header.session.get(),
            incarnation: header.incarnation.get(),
            target: header.target_endpoint(),
            expected_sequence: header.session.get() as u32,
            ..ReceiveFlow::default()
        }
    }

    #[inline]
    pub(in crate::engine) fn peer(&self) -> MacAddr {
        self.peer
    }

    #[inline]
    pub(in crate::engine) fn target(&self) -> Endpoint {
        self.target
    }

    #[inline]
    pub(super) fn session(&self) -> u64 {
        self.session
    }

    pub(super) fn incarnation(&self) -> u32 {
        self.incarnation
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed
    }

    #[inline]
    pub(in crate::engine) fn reassembly_mut(&mut self) -> &mut Reassembly {
        &mut self.reassembly
    }

    /// Returns whether `header`, which has this flow's identifier and another session, belongs to an earlier flow.
    pub(super) fn supersedes(&self, now: Time, header: &Header) -> bool {
        let has_same_clock =
            header.incarnation.get() == self.incarnation || now - self.last_activity_time < CLOCK_RESET_DELAY;
        header.session.get() < self.session && has_same_clock
    }

    /// Records the arrival of a data packet or a probe, and classifies it. An unreliable flow skips over gaps.
    #[inline]
    pub(in crate::engine) fn check_sequence(
        &mut self,
        now: Time,
        header: &Header,
        is_reliable: bool,
    ) -> Sequencing {
        self.last_activity_time = now;
        self.echoed_timestamp_us = header.timestamp_us.get();
        self.class = header.class();
        let sequence = header.sequence.get();
        let follows_gap = sequence_precedes(self.expected_sequence, sequence);
        if follows_gap && !is_reliable {
            self.expected_sequence = sequence;
            self.reassembly.is_active = false;
        }
        if header.opcode == Opcode::Probe as u8 {
            self.has_gap = follows_gap;
            self.is_busy = false;
            self.echoed_retransmit_epoch = header.retransmit_epoch;
            return Sequencing::Probe;
        }
        if sequence == self.expected_sequence && self.reset_reason.is_none() {
            return Sequencing::InOrder;
        }
        if follows_gap {
            self.has_gap = true;
            self.echoed_retransmit_epoch = header.retransmit_epoch;
        }
        Sequencing::OutOfOrder
    }

    /// Returns a lower bound of the round-trip time, if the sender of `probe` has had no acknowledgement yet. The
    /// session is the sender's clock when it opened the flow.
    pub(in crate::engine) fn estimate_rtt_lower_bound_us(&self, probe: &Header) -> Option<u32> {
        let open_time_us = to_timestamp_us(Time::from_nanos(self.session));
        let wait_us = probe.timestamp_us.get().wrapping_sub(open_time_us).cast_signed().max(0);
        probe.has_flag(Flags::OPENING).then_some(wait_us.cast_unsigned())
    }

    /// Advances past an in-order packet.
    #[inline]
    pub(in crate::engine) fn accept_packet(&mut self, header: &Header) {
        self.expected_sequence = self.expected_sequence.wrapping_add(header.sequence_len.get());
        self.is_busy = false;
    }

    /// Advances past an in-order packet that could not be placed, and drops the rest of its message.
    pub(in crate::engine) fn drop_message(&mut self, header: &Header) {
        self.reassembly.is_active = false;
        self.accept_packet(header);
    }

    /// Makes the next acknowledgement pause the sender at the packet `header`.
    pub(super) fn pause_sender(&mut self, header: &Header) {
        self.is_busy = true;
        self.echoed_retransmit_epoch = header.retransmit_epoch;
    }

    /// Makes the next acknowledgement request a retransmission from the expected sequence number.
    pub(super) fn resume_sender(&mut self) {
        self.is_busy = false;
        self.has_gap = true;
    }

    /// Makes all later acknowledgements resets.
    pub(in crate::engine) fn reset(&mut self, reason: ResetReason) {
        self.reset_reason = Some(reason);
    }

    pub(super) fn close(&mut self, now: Time) {
        self.is_closed = true;
        self.last_activity_time = now;
    }

    /// Returns whether the flow has been closed for [`TIME_WAIT`].
    pub(super) fn has_expired(&self, now: Time) -> bool {
        self.is_closed && now - self.last_activity_time >= TIME_WAIT
    }

    /// Returns the acknowledgement or the reset for the current state. A gap is reported once.
    #[inline]
    pub(super) fn take_ack(&mut self) -> Header {
        let mut flags = Flags::empty();
        flags.set(Flags::GAP, std::mem::take(&mut self.has_gap));
        flags.set(Flags::BUSY, self.is_busy);
        let ack = Header {
            opcode: Opcode::Ack as u8,
            flags: flags.bits(),
            version_and_class: self.class.into(),
            retransmit_epoch: self.echoed_retransmit_epoch,
            flow: self.sender_flow_id.into(),
            session: self.session.into(),
            sequence: self.expected_sequence.into(),
            timestamp_us: self.echoed_timestamp_us.into(),
            ..Header::default()
        };
        self.reset_reason.map_or(ack, |reason| ack.with_reset(reason))
    }

    /// Returns the flow's final reset, with `cause` unless the flow has already been reset.
    pub(super) fn into_reset(mut self, cause: Cause) -> Header {
        self.reset_reason.get_or_insert(cause.into());
        self.take_ack()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_packet(sequence: u32) -> Header {
        let opcode = Opcode::Send as u8;
        Header { opcode, sequence: sequence.into(), sequence_len: 10.into(), ..Header::default() }
    }

    #[test]
    fn reliable_flow_drops_packet_after_gap_and_reports_gap_once() {
        let mut flow = ReceiveFlow::new(MacAddr([2; 6]), &build_packet(0));
        assert_eq!(flow.check_sequence(Time::ZERO, &build_packet(10), true), Sequencing::OutOfOrder);
        assert!(flow.take_ack().has_flag(Flags::GAP));
        assert!(!flow.take_ack().has_flag(Flags::GAP));
        assert_eq!(flow.check_sequence(Time::ZERO, &build_packet(0), true), Sequencing::InOrder);
        flow.accept_packet(&build_packet(0));
        assert_eq!(flow.check_sequence(Time::ZERO, &build_packet(0), true), Sequencing::OutOfOrder);
        let ack = flow.take_ack();
        assert_eq!((ack.sequence.get(), ack.flags), (10, 0));
    }

    #[test]
    fn unreliable_flow_skips_gap_and_drops_partial_message() {
        let mut flow = ReceiveFlow::new(MacAddr([2; 6]), &build_packet(0));
        flow.reassembly.is_active = true;
        assert_eq!(flow.check_sequence(Time::ZERO, &build_packet(10), false), Sequencing::InOrder);
        assert!(!flow.reassembly.is_active);
    }
}
