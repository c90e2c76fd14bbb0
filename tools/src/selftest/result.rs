//! The results of self-test stages.

use std::time::Duration;

/// The summary of a stage that passed, or the reason why it failed or was skipped.
pub(crate) type StageResult<T = String> = Result<T, StageError>;

#[derive(Debug)]
pub(crate) enum StageError {
    Failed(String),
    Skipped(String),
}

impl<E: std::error::Error> From<E> for StageError {
    fn from(error: E) -> StageError {
        StageError::Failed(error.to_string())
    }
}

/// Fails the stage with the message that `cause` returns, unless `condition` is true.
pub(crate) fn ensure(condition: bool, cause: impl FnOnce() -> String) -> StageResult<()> {
    if condition { Ok(()) } else { Err(StageError::Failed(cause())) }
}

pub(crate) struct StageReport {
    pub stage: &'static str,
    pub duration: Duration,
    pub result: StageResult,
}
