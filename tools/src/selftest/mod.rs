//! The stages of `lanai selftest`, which are the same for all NICs and backends.

mod bring_up;
mod fixture;
mod frames;
pub(crate) mod junit;
mod messaging;
mod offloads;
mod result;

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

pub(crate) use fixture::Fixture;
use result::StageResult;
pub(crate) use result::{StageError, StageReport};

use crate::thread::spawn_thread;

const OPEN_STAGE: &str = "open";

pub(crate) const STAGES: &[Stage] = &[
    Stage { name: "identity", is_prerequisite: true, run: bring_up::check_identity },
    Stage { name: "reset", is_prerequisite: true, run: bring_up::check_reset },
    Stage { name: "dma", is_prerequisite: true, run: bring_up::check_dma },
    Stage { name: "link", is_prerequisite: true, run: bring_up::check_link },
    Stage { name: "interrupts", is_prerequisite: false, run: bring_up::check_interrupts },
    Stage { name: "send", is_prerequisite: false, run: frames::check_send },
    Stage { name: "receive", is_prerequisite: false, run: frames::check_receive },
    Stage { name: "checksums", is_prerequisite: false, run: frames::check_checksums },
    Stage { name: "multicast", is_prerequisite: false, run: frames::check_multicast },
    Stage { name: "segmentation", is_prerequisite: false, run: offloads::check_segmentation },
    Stage { name: "queues", is_prerequisite: false, run: offloads::check_queues },
    Stage { name: "messages", is_prerequisite: false, run: messaging::check_messages },
    Stage { name: "rdma", is_prerequisite: false, run: messaging::check_rdma },
    Stage { name: "ports", is_prerequisite: false, run: messaging::check_ports },
];

pub(crate) struct Stage {
    pub name: &'static str,
    /// If true, a failure of this stage skips the remaining stages.
    is_prerequisite: bool,
    run: fn(&Fixture) -> StageResult,
}

/// Runs `work` on a new thread. After a timeout the thread is detached, and may still be running.
///
/// The outer error reports a timeout or a panic.
fn run_with_timeout<T: Send + 'static>(
    timeout: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> StageResult<T> {
    let (sender, receiver) = mpsc::channel();
    spawn_thread("stage", move || _ = sender.send(work()))?;
    receiver.recv_timeout(timeout).map_err(|error| match error {
        RecvTimeoutError::Timeout => {
            StageError::Failed(format!("the stage exceeded its deadline of {timeout:?}"))
        }
        RecvTimeoutError::Disconnected => StageError::Failed("the stage panicked".into()),
    })
}

/// Opens the fixture as the stage `open`, and then runs `stages`. Calls `on_report` as each stage finishes.
pub(crate) fn run_stages(
    open_fixture: impl FnOnce() -> StageResult<Fixture> + Send + 'static,
    stages: impl Iterator<Item = &'static Stage>,
    timeout: Duration,
    mut on_report: impl FnMut(&StageReport) -> io::Result<()>,
) -> io::Result<Vec<StageReport>> {
    let mut reports = Vec::new();
    let mut record = |stage, start: Instant, result| {
        let report = StageReport { stage, duration: start.elapsed(), result };
        on_report(&report).map(|()| reports.push(report))
    };
    let start = Instant::now();
    let open_result = run_with_timeout(timeout, open_fixture).flatten().map(Arc::new);
    // `fixture` becomes `Err(stage name)` when a failed stage makes it unusable.
    let mut fixture = open_result.as_ref().cloned().map_err(|_| OPEN_STAGE);
    record(OPEN_STAGE, start, open_result.map(|fixture| fixture.describe()))?;
    for stage in stages {
        let start = Instant::now();
        let timed_result = match fixture.clone() {
            Ok(fixture) => run_with_timeout(timeout, move || (stage.run)(&fixture)),
            Err(failed_stage) => Ok(Err(StageError::Skipped(format!("stage {failed_stage} failed")))),
        };
        let has_failed = matches!(timed_result, Ok(Err(StageError::Failed(_))));
        // A stage that timed out may still be using the devices.
        if timed_result.is_err() || (stage.is_prerequisite && has_failed) {
            fixture = Err(stage.name);
        }
        record(stage.name, start, timed_result.flatten())?;
    }
    Ok(reports)
}
