//! Runs independent jobs on all cores.

use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use indicatif::{ProgressBar, ProgressStyle};

/// Creates a progress bar on standard error. It is shown only on a terminal, and is cleared when dropped.
///
/// # Panics
///
/// Panics only if the built-in template is invalid.
pub fn create_progress_bar(step_count: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{wide_bar} {percent:>3}% {eta} left").expect("the template is valid");
    ProgressBar::new(step_count).with_style(style)
}

/// Runs `job` on each of `inputs` with a progress bar, and returns the outputs in the order of the inputs.
///
/// # Errors
///
/// Returns the error of the first input whose job failed, after all jobs have run.
pub fn run_in_parallel<I: Sync, O: Send, E: Send>(
    inputs: &[I],
    job: impl Fn(&I) -> Result<O, E> + Sync,
) -> Result<Vec<O>, E> {
    let progress_bar = create_progress_bar(inputs.len() as u64);
    let results = map_in_parallel(inputs, |input| {
        let result = job(input);
        progress_bar.inc(1);
        result
    });
    results.into_iter().collect()
}

/// Runs `job` on each of `inputs`, and returns the outputs in the order of the inputs.
///
/// # Panics
///
/// Panics if a job panics.
pub fn map_in_parallel<I: Sync, O: Send>(inputs: &[I], job: impl Fn(&I) -> O + Sync) -> Vec<O> {
    let slots = Vec::from_iter(inputs.iter().map(|_| Mutex::new(None)));
    run_jobs(inputs.len(), &|index| {
        let output = job(&inputs[index]);
        *slots[index].lock().expect("only this job uses the slot") = Some(output);
    });
    slots.into_iter().map(|slot| slot.into_inner().ok().flatten().expect("every job has run")).collect()
}

/// Calls `job` with each index below `job_count`, on one thread per core. It is not generic, to shorten the build.
fn run_jobs(job_count: usize, job: &(dyn Fn(usize) + Sync)) {
    let next_index = AtomicUsize::new(0);
    let run_worker = || {
        let indices = std::iter::repeat_with(|| next_index.fetch_add(1, Ordering::Relaxed));
        indices.take_while(|&index| index < job_count).for_each(job);
    };
    let worker_count = thread::available_parallelism().map_or(1, NonZeroUsize::get).min(job_count);
    thread::scope(|scope| {
        let workers = Vec::from_iter((0..worker_count).map(|_| scope.spawn(run_worker)));
        for worker in workers {
            worker.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload));
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn run_in_parallel_keeps_input_order_and_returns_first_error() {
        let inputs = Vec::from_iter(0..100);
        assert_eq!(run_in_parallel(&inputs, |&input| Ok::<u32, u32>(input)), Ok(inputs.clone()));
        assert_eq!(run_in_parallel(&inputs, |&input| if input < 40 { Ok(()) } else { Err(input) }), Err(40));
    }
}
