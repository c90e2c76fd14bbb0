//! Runs one program on each node of a simulated cluster, in virtual time.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lanai_driver::Time;
use lanai_firmware::Simulation;
use lanai_firmware::cluster::{Cluster, ClusterError};
use lanai_hal::{Runtime, Signal, lock_mutex};
use lanai_userlib::{Adapter, Group, GroupOptions, Port, PortAddr};

/// Timeout of each group operation, and time limit of each phase, in virtual time.
const RANK_TIMEOUT: Duration = Duration::from_secs(3600);
/// Delay before each phase, which lets the last acknowledgements of the previous phase arrive.
const IDLE_GAP: Duration = Duration::from_millis(900);

/// The reason why a run failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The cluster configuration is invalid.
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    /// A dimension of a [`Grid`](crate::grid::Grid) is zero or empty.
    #[error(
        "the grid is empty: site_count and nodes_per_site must be nonzero, and latencies and rates nonempty"
    )]
    EmptyGrid,
    /// The index and the error of the first rank that failed.
    #[error("rank {0}: {1}")]
    Rank(usize, lanai_userlib::Error),
}

/// The results of one execution of a program, which all ranks start at the same time.
#[derive(Clone, Debug)]
pub struct Phase<T> {
    /// Virtual time that the program took, indexed by rank.
    pub times: Vec<Duration>,
    /// Return value of the program, indexed by rank.
    pub results: Vec<T>,
}

impl<T> Phase<T> {
    /// Returns the virtual time that the slowest rank took.
    pub fn elapsed(&self) -> Duration {
        self.times.iter().copied().max().unwrap_or_default()
    }
}

/// A rank's return value with its type erased, so that the runner is compiled once for all programs.
type AnyResult = Box<dyn Any + Send>;
type Program = dyn Fn(&Group, usize) -> lanai_userlib::Result<AnyResult> + Send + Sync;

/// Synchronizes the ranks before each phase without using the network, so that no message affects the timing.
#[derive(Default)]
struct PhaseBarrier {
    state: Mutex<BarrierState>,
    changed: Signal,
}

#[derive(Default)]
struct BarrierState {
    /// Total number of calls to [`PhaseBarrier::wait`].
    arrival_count: usize,
    is_aborted: bool,
    first_error: Option<Error>,
}

impl PhaseBarrier {
    /// Waits until `arrival_count` reaches `expected_count`. Returns false if a rank aborts the run instead.
    fn wait(&self, runtime: &Runtime, expected_count: usize) -> bool {
        let arrival_count = {
            let mut state = lock_mutex(&self.state);
            state.arrival_count += 1;
            state.arrival_count
        };
        if arrival_count == expected_count {
            self.changed.notify();
        }
        let poll = || {
            let state = lock_mutex(&self.state);
            (state.is_aborted || state.arrival_count >= expected_count).then_some(!state.is_aborted)
        };
        self.changed.wait_for(runtime, Time::NEVER, poll) == Some(true)
    }

    /// Releases all waiting ranks. `error` is `None` after a panic, which joining the thread propagates.
    fn abort(&self, error: Option<Error>) {
        let mut state = lock_mutex(&self.state);
        state.is_aborted = true;
        state.first_error = state.first_error.take().or(error);
        drop(state);
        self.changed.notify();
    }
}

/// The state that the threads of all ranks share.
struct Job {
    members: Vec<PortAddr>,
    phase_count: usize,
    program: Box<Program>,
    barrier: PhaseBarrier,
}

impl Job {
    /// Returns the duration and the result of each phase on the rank that owns `port`.
    fn run_rank(&self, port: Port) -> lanai_userlib::Result<Vec<(Duration, AnyResult)>> {
        let options = GroupOptions { timeout: RANK_TIMEOUT, ..GroupOptions::default() };
        let group = Group::create(port, &self.members, options)?;
        let runtime = group.runtime();
        let mut results = Vec::new();
        // The barrier after the last phase keeps the group open until all ranks have finished.
        while self.barrier.wait(runtime, self.members.len() * (results.len() + 1))
            && results.len() < self.phase_count
        {
            runtime.sleep(IDLE_GAP);
            let start = runtime.now();
            let result = (self.program)(&group, results.len())?;
            results.push((runtime.now() - start, result));
        }
        Ok(results)
    }

    /// Calls [`run_rank`](Self::run_rank), and aborts the other ranks if that fails or panics.
    fn run_rank_or_abort(&self, rank: usize, port: Port) -> Vec<(Duration, AnyResult)> {
        match panic::catch_unwind(AssertUnwindSafe(|| self.run_rank(port))) {
            Ok(Ok(results)) => results,
            Ok(Err(error)) => {
                self.barrier.abort(Some(Error::Rank(rank, error)));
                Vec::new()
            }
            Err(payload) => {
                self.barrier.abort(None);
                panic::resume_unwind(payload)
            }
        }
    }
}

/// Runs `program` on each node of `cluster`, with node `n` as rank `n` of one group.
///
/// Computation takes no virtual time unless `program` accounts for it with `group.runtime().spend(..)`.
///
/// # Errors
///
/// Returns [`Error::Cluster`] if `cluster` is invalid, and [`Error::Rank`] for the first rank that fails.
///
/// # Panics
///
/// Panics if `program` panics.
pub fn run<T: Send + 'static>(
    cluster: &Cluster,
    program: impl Fn(&Group) -> lanai_userlib::Result<T> + Send + Sync + 'static,
) -> Result<Phase<T>, Error> {
    Ok(run_phases(cluster, cluster.nodes, 1, move |group, _| program(group))?.remove(0))
}

/// Runs `program` `phase_count` times on the first `rank_count` nodes of `cluster`, passing it the phase index.
///
/// # Errors
///
/// Returns [`Error::Cluster`] if `cluster` is invalid, and [`Error::Rank`] for the first rank that fails.
///
/// # Panics
///
/// Panics if `program` panics.
pub fn run_phases<T: Send + 'static>(
    cluster: &Cluster,
    rank_count: usize,
    phase_count: usize,
    program: impl Fn(&Group, usize) -> lanai_userlib::Result<T> + Send + Sync + 'static,
) -> Result<Vec<Phase<T>>, Error> {
    let program: Box<Program> = Box::new(move |group, index| Ok(Box::new(program(group, index)?)));
    Ok(run_job(cluster, rank_count, phase_count, program)?.into_iter().map(downcast_results).collect())
}

fn downcast_results<T: 'static>(Phase { times, results }: Phase<AnyResult>) -> Phase<T> {
    let downcast = |result: AnyResult| *result.downcast().expect("the program returns `T`");
    Phase { times, results: results.into_iter().map(downcast).collect() }
}

fn run_job(
    cluster: &Cluster,
    rank_count: usize,
    phase_count: usize,
    program: Box<Program>,
) -> Result<Vec<Phase<AnyResult>>, Error> {
    let simulation = Simulation::new(cluster)?;
    let open_port = |node| Adapter::new(simulation.device(node)?)?.port(1);
    let mut ports = Vec::new();
    for rank in 0..rank_count {
        ports.push(open_port(rank).map_err(|error| Error::Rank(rank, error))?);
    }
    let members = ports.iter().map(Port::address).collect();
    let job = Arc::new(Job { members, phase_count, program, barrier: PhaseBarrier::default() });
    let mut threads = Vec::new();
    for (rank, port) in ports.into_iter().enumerate() {
        let job = job.clone();
        let thread = simulation.runtime().spawn("rank", move || job.run_rank_or_abort(rank, port));
        threads.push(thread.map_err(|error| Error::Rank(rank, error.into()))?);
    }

    let mut phases: Vec<_> =
        (0..phase_count).map(|_| Phase { times: Vec::new(), results: Vec::new() }).collect();
    let join_timeout = RANK_TIMEOUT * (2 + phase_count as u32);
    for (rank, thread) in threads.into_iter().enumerate() {
        let results = thread.join(join_timeout).map_err(|error| Error::Rank(rank, error.into()))?;
        for (phase, (time, result)) in phases.iter_mut().zip(results) {
            phase.times.push(time);
            phase.results.push(result);
        }
    }
    lock_mutex(&job.barrier.state).first_error.take().map_or(Ok(phases), Err)
}
