//! Times single collective calls from a common start, and verifies their results.

use lanai::ranks::{self, Phase};
use lanai_firmware::cluster::Cluster;
use lanai_userlib::group::{Operation, Sum};
use lanai_userlib::{Group, GroupOptions};

use crate::error::{CommandError, Result};

/// One collective call.
#[derive(Clone, Copy)]
pub(super) struct Trial {
    pub(super) operation: Operation,
    /// The size of the data, or of one block if the operation has blocks. It must be a multiple of 8.
    pub(super) size_bytes: usize,
    pub(super) root: usize,
    pub(super) options: GroupOptions,
}

impl Trial {
    /// Makes the call, and returns whether its result on this rank is correct.
    pub(super) fn run(&self, group: &Group) -> lanai_userlib::Result<bool> {
        group.set_options(self.options);
        let (rank, rank_count, root, block_len) =
            (group.rank(), group.size(), self.root, self.size_bytes / 8);
        // Each input word encodes its rank and its offset in that rank's data.
        let get_input_word = |rank: usize, offset: usize| (rank as u64 + 1) << 32 | offset as u64;
        let get_offsets = |block: usize| block * block_len..(block + 1) * block_len;
        let get_input_block =
            |rank, block| get_offsets(block).map(move |offset| get_input_word(rank, offset));
        let get_expected_gather = |block| (0..rank_count).flat_map(move |rank| get_input_block(rank, block));
        let get_expected_sums = |rank_count: usize, block| {
            get_offsets(block)
                .map(move |offset| (0..rank_count).map(|rank| get_input_word(rank, offset)).sum::<u64>())
        };
        let block_count = if self.operation.has_blocks() { rank_count } else { 1 };
        let mut data = Vec::from_iter((0..block_count).flat_map(|block| get_input_block(rank, block)));
        Ok(match self.operation {
            Operation::Barrier => group.barrier().map(|()| true)?,
            Operation::Broadcast => {
                group.broadcast(&mut data, root).map(|()| get_input_block(root, 0).eq(data))?
            }
            Operation::Reduce => group
                .reduce(&data, Sum, root)?
                .map_or(rank != root, |result| get_expected_sums(rank_count, 0).eq(result)),
            Operation::AllReduce => {
                group.all_reduce(&mut data, Sum).map(|()| get_expected_sums(rank_count, 0).eq(data))?
            }
            Operation::Gather => group
                .gather(&data[..block_len], root)?
                .map_or(rank != root, |result| get_expected_gather(0).eq(result)),
            Operation::Scatter => get_input_block(root, rank).eq(group.scatter(&data, block_len, root)?),
            Operation::AllGather => get_expected_gather(0).eq(group.all_gather(&data[..block_len])?),
            Operation::AllToAll => {
                group.all_to_all(&mut data).map(|()| get_expected_gather(rank).eq(data))?
            }
            Operation::ReduceScatter => {
                get_expected_sums(rank_count, rank).eq(group.reduce_scatter(&data, Sum)?)
            }
            Operation::Scan => {
                group.scan(&mut data, Sum).map(|()| get_expected_sums(rank + 1, 0).eq(data))?
            }
        })
    }
}

/// Fails unless every rank's result in every phase was correct.
pub(super) fn verify_results(phases: &[Phase<bool>]) -> Result<()> {
    match phases.iter().find_map(|phase| phase.results.iter().position(|is_correct| !is_correct)) {
        Some(rank) => {
            Err(CommandError::failed(format!("a collective returned an incorrect result on rank {rank}")))
        }
        None => Ok(()),
    }
}

/// Returns the time from the common start of `phase` until its last rank finished.
pub(super) fn get_elapsed_us(phase: &Phase<bool>) -> f64 {
    phase.elapsed().as_secs_f64() * 1e6
}

/// Runs `trials` in order on the first `rank_count` nodes, and returns the duration of each in microseconds.
pub(super) fn time_trials(cluster: &Cluster, rank_count: usize, trials: Vec<Trial>) -> Result<Vec<f64>> {
    let phases =
        ranks::run_phases(cluster, rank_count, trials.len(), move |group, index| trials[index].run(group))?;
    verify_results(&phases)?;
    Ok(phases.iter().map(get_elapsed_us).collect())
}

impl From<ranks::Error> for CommandError {
    fn from(error: ranks::Error) -> CommandError {
        CommandError::failed(error)
    }
}
