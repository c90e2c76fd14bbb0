//! The receive side of the engine: sequencing and acknowledgement of packets, and placement of their payloads.

mod flow;
mod flow_table;
mod placement;

pub(super) use self::flow::Sequencing;
pub(super) use self::flow_table::{OpenError, ReceiveFlowId, ReceiveFlows};
pub(super) use self::placement::{Placement, Rejection};
