//! Interrupt causes, their masks, their routing to vectors, and moderation.
//!
//! A set of causes is a `u128`: bit n below 64 is the cause of vector n, and the bits from 64 are the other causes,
//! such as a link change.

use std::time::Duration;

use lanai_protocol::Time;
use lanai_protocol::intel::{GPIE_AUTO_MASK, GPIE_MSIX, IVAR_VALID};

use crate::device::{DeviceContext, PollResult};
use crate::stats::QueueDirection;
use crate::toolkit::{InterruptModerator, RegisterFile};

const MAX_VECTOR_COUNT: usize = 64;
const OTHER_CAUSES: u128 = u128::MAX << MAX_VECTOR_COUNT;
/// In a register with other causes: an unmasked one is pending.
const OTHER_SUMMARY: u32 = 1 << 31;

/// The function of an interrupt register.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Cause,
    SetCause,
    SetMask,
    ClearMask,
    AutoClear,
    AutoMask,
}

/// The causes that a register covers.
#[derive(Clone, Copy)]
pub(super) struct CauseBits {
    /// The vector of bit 0.
    pub(super) first_vector: usize,
    pub(super) vector_bits: u32,
    pub(super) other_bits: u32,
}

impl CauseBits {
    fn to_causes(self, value: u32) -> u128 {
        u128::from(value & self.vector_bits) << self.first_vector
            | u128::from(value & self.other_bits) << MAX_VECTOR_COUNT
    }

    fn to_register(self, causes: u128) -> u32 {
        (causes >> self.first_vector) as u32 & self.vector_bits
            | (causes >> MAX_VECTOR_COUNT) as u32 & self.other_bits
    }
}

/// What differs between the chips.
pub(super) struct InterruptLayout {
    pub(super) vector_count: usize,
    pub(super) find_register: fn(offset: usize) -> Option<(Role, CauseBits)>,
    pub(super) gpie: usize,
    /// The bit of GPIE with which a read of the cause register leaves the vectors' causes set, or 0.
    pub(super) keep_vector_causes_bit: u32,
    /// Returns the offset of the IVAR byte of a queue.
    pub(super) locate_route: fn(QueueDirection, queue: usize) -> usize,
    /// The offset of the IVAR byte of the other causes.
    pub(super) other_route: usize,
    /// Whether the other causes set the cause of their vector, and so are subject to its mask too.
    pub(super) masks_other_vector: bool,
    /// Returns the offset of a vector's EITR.
    pub(super) locate_eitr: fn(vector: usize) -> usize,
    /// The bits of EITR that hold the interval, in units of 250 ns.
    pub(super) interval_bits: u32,
    /// The vectors that have no bit in EIAC, and always clear their cause.
    pub(super) always_cleared: u64,
    /// The other causes that any receive queue and any send queue set.
    pub(super) queue_causes: [u32; 2],
    pub(super) link_cause: u32,
}

pub(super) struct Interrupts {
    layout: &'static InterruptLayout,
    pending: u128,
    /// The pending causes for which no interrupt has been raised.
    unsignalled: u128,
    enabled: u128,
    auto_clear: u128,
    auto_mask: u128,
    moderators: [InterruptModerator; MAX_VECTOR_COUNT],
}

impl Interrupts {
    pub(super) fn new(layout: &'static InterruptLayout) -> Interrupts {
        Interrupts {
            layout,
            pending: 0,
            unsignalled: 0,
            enabled: 0,
            auto_clear: layout.always_cleared.into(),
            auto_mask: 0,
            moderators: [InterruptModerator::default(); _],
        }
    }

    #[inline]
    fn set_causes(&mut self, causes: u128) {
        self.pending |= causes;
        self.unsignalled |= causes;
    }

    fn clear_causes(&mut self, causes: u128) {
        self.pending &= !causes;
        self.unsignalled &= !causes;
    }

    /// Returns the vector in the IVAR byte at `offset`, if it is valid.
    #[inline]
    fn read_route(&self, registers: &RegisterFile, offset: usize) -> Option<usize> {
        let route = registers.span().read::<u8>(offset);
        let vector = usize::from(route) % MAX_VECTOR_COUNT;
        (u32::from(route) & IVAR_VALID != 0 && vector < self.layout.vector_count).then_some(vector)
    }

    /// Records that a queue has written back descriptors.
    #[inline]
    pub(super) fn signal_queue(&mut self, registers: &RegisterFile, direction: QueueDirection, queue: usize) {
        let other_cause = self.layout.queue_causes[usize::from(direction == QueueDirection::Send)];
        let vector = self.read_route(registers, (self.layout.locate_route)(direction, queue));
        self.set_causes(u128::from(other_cause) << MAX_VECTOR_COUNT | vector.map_or(0, |vector| 1 << vector));
    }

    pub(super) fn signal_link_change(&mut self) {
        self.set_causes(u128::from(self.layout.link_cause) << MAX_VECTOR_COUNT);
    }

    /// If there is an interrupt register at `offset`, stores its value in `registers` for a read, and applies the read's
    /// side effects.
    pub(super) fn prepare_read(&mut self, context: &DeviceContext, registers: &RegisterFile, offset: usize) {
        let Some((role, bits)) = (self.layout.find_register)(offset) else { return };
        let has_other_cause = bits.other_bits != 0 && self.pending & self.enabled & OTHER_CAUSES != 0;
        let value = match role {
            Role::Cause | Role::SetCause if has_other_cause => bits.to_register(self.pending) | OTHER_SUMMARY,
            Role::Cause | Role::SetCause => bits.to_register(self.pending),
            Role::SetMask | Role::ClearMask => bits.to_register(self.enabled),
            Role::AutoClear => bits.to_register(self.auto_clear),
            Role::AutoMask => bits.to_register(self.auto_mask),
        };
        registers.set(offset, value);
        if role == Role::Cause && !context.is_peeking() {
            let (gpie, covered) = (registers.get(self.layout.gpie), bits.to_causes(u32::MAX));
            if gpie & GPIE_MSIX == 0 && self.pending & self.enabled != 0 {
                self.enabled &= !(self.auto_mask & covered);
            }
            let keeps_vectors = gpie & self.layout.keep_vector_causes_bit != 0;
            self.clear_causes(if keeps_vectors { covered & OTHER_CAUSES } else { covered });
            self.update_pin(context);
        }
    }

    /// Applies a write of `value` to `offset`, and returns whether there is an interrupt register there.
    pub(super) fn handle_write(&mut self, context: &DeviceContext, offset: usize, value: u32) -> bool {
        let Some((role, bits)) = (self.layout.find_register)(offset) else { return false };
        let (causes, covered) = (bits.to_causes(value), bits.to_causes(u32::MAX));
        match role {
            Role::Cause => self.clear_causes(causes),
            Role::SetCause => self.set_causes(causes),
            Role::SetMask => {
                self.unsignalled |= self.pending & causes & !self.enabled;
                self.enabled |= causes;
            }
            Role::ClearMask => self.enabled &= !causes,
            Role::AutoClear => self.auto_clear = self.auto_clear & !covered | causes,
            Role::AutoMask => self.auto_mask = self.auto_mask & !covered | causes,
        }
        self.update_pin(context);
        true
    }

    fn update_pin(&self, context: &DeviceContext) {
        if self.pending & self.enabled == 0 {
            context.interrupts().deassert();
        }
    }

    /// Raises the interrupts that are due.
    #[inline]
    pub(super) fn poll(
        &mut self,
        context: &DeviceContext,
        registers: &RegisterFile,
        now: Time,
    ) -> PollResult {
        match self.unsignalled & self.enabled {
            0 => PollResult::IDLE,
            ready => self.raise_ready(context, registers, now, ready),
        }
    }

    fn raise_ready(
        &mut self,
        context: &DeviceContext,
        registers: &RegisterFile,
        now: Time,
        ready: u128,
    ) -> PollResult {
        if registers.get(self.layout.gpie) & GPIE_MSIX == 0 {
            return self.try_raise(context, registers, now, 0, ready);
        }
        let mut result = PollResult::IDLE;
        let other_causes = ready & OTHER_CAUSES;
        match self.read_route(registers, self.layout.other_route).filter(|_| other_causes != 0) {
            Some(vector) if !self.layout.masks_other_vector => {
                result = self.try_raise(context, registers, now, vector, other_causes);
            }
            vector => {
                self.unsignalled &= !other_causes;
                self.set_causes(vector.map_or(0, |vector| 1 << vector));
            }
        }
        let mut vectors = (self.unsignalled & self.enabled) as u64;
        while vectors != 0 {
            let vector = vectors.trailing_zeros() as usize;
            result = result.merge(self.try_raise(context, registers, now, vector, 1 << vector));
            vectors &= vectors - 1;
        }
        result
    }

    /// Raises `vector` for `causes`, unless its moderation interval has not elapsed.
    fn try_raise(
        &mut self,
        context: &DeviceContext,
        registers: &RegisterFile,
        now: Time,
        vector: usize,
        causes: u128,
    ) -> PollResult {
        let eitr = registers.get((self.layout.locate_eitr)(vector));
        let interval = Duration::from_nanos(u64::from(eitr & self.layout.interval_bits) * 250);
        if let Err(until) = self.moderators[vector].try_interrupt(now, interval) {
            return PollResult::Idle { until };
        }
        let gpie = registers.get(self.layout.gpie);
        self.unsignalled &= !causes;
        if gpie & GPIE_MSIX != 0 {
            self.pending &= !(causes & self.auto_clear);
        }
        if gpie & GPIE_AUTO_MASK != 0 {
            self.enabled &= !(causes & self.auto_mask);
        }
        context.raise_interrupt(vector);
        PollResult::Busy
    }

    /// Describes the causes that have not led to an interrupt.
    pub(super) fn list_pending(&self) -> Vec<String> {
        let link_cause = MAX_VECTOR_COUNT + self.layout.link_cause.trailing_zeros() as usize;
        let describe = |bit: usize| {
            let name = if bit == link_cause { "link change".into() } else { format!("vector {bit}") };
            let reason = match (self.enabled >> bit & 1, self.auto_mask >> bit & 1) {
                (1, _) => "delayed by EITR",
                (_, 1) => "masked; it masks itself, and the driver has not written EIMS since",
                _ => "masked",
            };
            format!("{name}: {reason}")
        };
        let bits = (0..MAX_VECTOR_COUNT).chain([link_cause]);
        bits.filter(|bit| self.unsignalled >> bit & 1 != 0).map(describe).collect()
    }
}
