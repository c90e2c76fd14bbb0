//! The errors that close a group.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use lanai_transport::collective::Call;

use crate::fault::Fault;

pub(super) type GroupResult<T = ()> = Result<T, GroupError>;

/// The error that closed a group. Every later call on the group returns the same error.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum GroupError {
    /// Two members made calls with different parameters.
    #[error("rank {rank} called {remote_call}, but rank {local_rank} called {local_call}")]
    Disagreement {
        /// The other member's rank.
        rank: usize,
        /// The other member's call.
        remote_call: Call,
        /// The rank that detected the mismatch.
        local_rank: usize,
        /// The call of `local_rank`.
        local_call: Call,
    },
    /// A message arrived for an unconfirmed call that had already completed, so the calls did not match.
    #[error("call mismatch in an earlier collective: rank {rank} called {remote_call}")]
    Stray {
        /// The sender's rank.
        rank: usize,
        /// The sender's call.
        remote_call: Call,
    },
    /// A member has exited, left the group or stopped responding.
    #[error("rank {rank} is unreachable: {fault}")]
    Gone {
        /// The member's rank.
        rank: usize,
        /// The transport's error.
        fault: Fault,
    },
    /// The transport dropped a collective's message, because an outage exceeded the peer timeout.
    #[error("a message from rank {rank} was lost in an outage")]
    Lost {
        /// The sender's rank.
        rank: usize,
    },
    /// A message from this member's [`Group::send`](super::Group::send) may have been lost.
    #[error("a message to rank {rank} may have been lost: {fault}")]
    Undelivered {
        /// The destination rank.
        rank: usize,
        /// The transport's error.
        fault: Fault,
    },
    /// A member did not send or receive a message within the timeout.
    #[error("{call} timed out after waiting {timeout:?} for rank {rank}")]
    Timeout {
        /// The awaited rank, which may itself be waiting for another.
        rank: usize,
        /// This member's call.
        call: Call,
        /// The value of [`GroupOptions::timeout`](super::GroupOptions::timeout).
        timeout: Duration,
    },
    /// A member did not call [`Group::create`](super::Group::create) within the timeout.
    #[error("group creation timed out after waiting {timeout:?} for rank {rank}")]
    Absent {
        /// The missing rank.
        rank: usize,
        /// The value of [`GroupOptions::timeout`](super::GroupOptions::timeout).
        timeout: Duration,
    },
    /// A member passed a different member list to [`Group::create`](super::Group::create).
    #[error("the member list of rank {rank} differs from that of rank 0")]
    OtherMembers {
        /// The member's index in the list of rank 0.
        rank: usize,
    },
    /// Another member detected an error and aborted the group.
    #[error("rank {rank} aborted the group: {reason}")]
    Reported {
        /// The rank that detected the error.
        rank: usize,
        /// The message of that rank's error.
        reason: String,
    },
    /// This member's reduction operator panicked.
    #[error("the operator panicked in {call}")]
    OperatorPanicked {
        /// The call that used the operator.
        call: Call,
    },
    /// A panic outside the operator unwound an earlier call.
    #[error("{call} was interrupted by a panic")]
    Interrupted {
        /// The incomplete call.
        call: Call,
    },
    /// A message's length differs from the length in the schedule.
    #[error("{call} received a message of {len} bytes; expected {expected_len}")]
    LengthMismatch {
        /// This member's call.
        call: Call,
        /// The message's length in bytes.
        len: usize,
        /// The length of the receive step in bytes.
        expected_len: usize,
    },
    /// A peer or the firmware sent a message that matches no step or chunk of the call.
    #[error("{call} received a message that matches none of its steps")]
    UnexpectedMessage {
        /// This member's call.
        call: Call,
    },
    /// An operation on this member's adapter failed.
    #[error(transparent)]
    Adapter(AdapterFailure),
}

/// The [`Error`](crate::Error) of a failed adapter operation, shared by all clones of a [`GroupError`]. Two values
/// are equal if one is a clone of the other.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct AdapterFailure(Arc<dyn Error + Send + Sync>);

impl AdapterFailure {
    pub(super) fn new(error: impl Error + Send + Sync + 'static) -> AdapterFailure {
        AdapterFailure(Arc::new(error))
    }

    /// Returns the adapter's error, which can be downcast to [`Error`](crate::Error).
    pub fn as_error(&self) -> &(dyn Error + Send + Sync + 'static) {
        &*self.0
    }
}

impl PartialEq for AdapterFailure {
    fn eq(&self, other: &AdapterFailure) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for AdapterFailure {}
