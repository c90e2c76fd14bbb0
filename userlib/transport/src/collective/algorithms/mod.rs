//! The collective algorithms. Each is a method that appends one member's steps to a [`ScheduleBuilder`].

mod builder;
mod flat;
mod hierarchical;
mod subgroup;
mod tree;

use builder::ScheduleBuilder;
use subgroup::Subgroup;

use super::call::{Algorithm, Call};
use super::layout::ClusterLayout;
use super::schedule::Schedule;

impl Schedule {
    /// Builds the schedule of `rank` for a [supported](Call::to_supported) call.
    ///
    /// # Panics
    /// If `rank` or the call's root is not in `layout`.
    pub fn new(call: &Call, layout: &ClusterLayout, rank: usize) -> Schedule {
        let block_count = if call.operation.has_blocks() { layout.size() } else { 1 };
        let mut builder = ScheduleBuilder::new(*call, block_count * call.len);
        if call.algorithm == Algorithm::TwoLayer {
            builder.add_hierarchical_steps(layout, rank);
        } else {
            let ranks = Vec::from_iter(0..layout.size());
            builder.add_flat_steps(Subgroup::new(&ranks, rank));
        }
        builder.into_schedule()
    }
}
