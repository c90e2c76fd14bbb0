//! Schedules and their instructions.

use std::ops::Range;

use super::reduce::Merge;
use super::tag::MessageType;

/// One member's steps for one call.
///
/// If the operation [has blocks](super::Operation::has_blocks), the data holds one block for each rank, and a
/// member's own input or result is the block at the index of its rank.
#[derive(Clone, Debug, Default)]
pub struct Schedule {
    /// The steps, in execution order.
    pub steps: Vec<ScheduleStep>,
    /// The number of scratch bytes that follow the data in the workspace.
    pub scratch_len: usize,
}

/// One instruction of a schedule.
///
/// Ranges are byte offsets in the member's workspace, which is the call's data followed by scratch memory. No range
/// spans both. A *lane* is the ordered stream of messages of one type between two members. Messages in different lanes
/// are matched independently.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ScheduleStep {
    /// Sends the current contents of `bytes`, without waiting for the receiver.
    Send {
        /// The destination rank.
        to: usize,
        /// [`MessageType::Data`] or [`MessageType::Confirm`].
        lane: MessageType,
        /// The source range.
        bytes: Range<usize>,
    },
    /// Waits for a message and merges it into `bytes`.
    Receive {
        /// The source rank.
        from: usize,
        /// [`MessageType::Data`] or [`MessageType::Confirm`].
        lane: MessageType,
        /// The destination range.
        bytes: Range<usize>,
        /// The way in which the message is combined with `bytes`.
        merge: Merge,
    },
    /// Merges one range of the workspace into another that does not overlap it.
    Copy {
        /// The offset of the source range.
        from: usize,
        /// The destination range.
        bytes: Range<usize>,
        /// The way in which the source is combined with `bytes`.
        merge: Merge,
    },
    /// Multicasts `bytes` from the call's root; the other members wait for them. A schedule has at most one such
    /// step, and only if the firmware executes it.
    Multicast {
        /// The source range at the root, and the destination range at other members.
        bytes: Range<usize>,
    },
}
