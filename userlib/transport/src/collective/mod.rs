//! Collective operations, expressed as schedules that either the host or the firmware executes.
//!
//! [`Schedule::new`] translates a [`Call`] into one member's sends, receives and copies. The steps fix the order in
//! which operands are combined, so a floating-point result does not depend on the arrival order of messages.
//! [`offload`] executes schedules in the firmware.

mod algorithms;
mod call;
mod layout;
pub mod offload;
mod reduce;
mod schedule;
mod tag;
#[cfg(test)]
mod tests;

pub use call::{Algorithm, Call, Operation, Site};
pub use layout::{ClusterLayout, MAX_MEMBERS};
pub use reduce::{Builtin, Merge, NumberKind, Reducer, Reduction, merge_with};
pub use schedule::{Schedule, ScheduleStep};
pub use tag::{MessageTag, MessageType, SequenceCounters};
