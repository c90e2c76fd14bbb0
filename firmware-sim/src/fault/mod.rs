//! Fault injection. The cluster file, `lanai fault` and the control socket use the same text form of a [`Fault`].

mod pending;
mod schedule;
mod spec;

pub use pending::{CommandFault, PendingFaults};
pub(crate) use schedule::FaultSchedule;
pub use schedule::PlannedFault;
pub use spec::{ActiveFault, CommandId, Fault, InjectionResult, InvalidFault, MAX_DELAY};
