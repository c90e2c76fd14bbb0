//! TSP: the travelling salesman problem, by branch and bound. Ranks take tour prefixes from a job queue. The bound is
//! fixed, so the amount of work is the same in every run.

use std::time::Duration;

use lanai_userlib::group::Own;
use lanai_userlib::{Group, Result};

use super::program::{PartialResult, Program, RankContext, partition_range};

pub(super) const PROGRAM: Program = Program {
    name: "tsp",
    optimization: Some("each site has a job queue, which steals from the others when it is empty"),
    unit_cost: Duration::from_micros(20),
    work_unit: "search node",
    run_sequential,
    run_parallel,
};

const CITY_COUNT: usize = 12;

/// The three cities after the first.
type Job = [u8; 3];

// The first element of a message to a queue holds one of these message types.
const JOB_REQUEST: u8 = 0;
const STEAL_REQUEST: u8 = 1;
const STEAL_REPLY: u8 = 2;
const QUEUE_FINISHED: u8 = 3;

const WORKER_TAG: u32 = 0;
const QUEUE_TAG: u32 = 1;

struct Problem {
    distances: [[u32; CITY_COUNT]; CITY_COUNT],
    /// The length of the nearest-neighbour tour.
    bound: u32,
}

impl Problem {
    fn new(seed: u64) -> Problem {
        let mut rng = fastrand::Rng::with_seed(seed);
        let positions = [(); CITY_COUNT].map(|()| (rng.f64(), rng.f64()));
        let distances =
            positions.map(|(x, y)| positions.map(|(u, v)| (1000.0 * (x - u).hypot(y - v)) as u32));
        let (mut unvisited, mut city, mut length) = (Vec::from_iter(1..CITY_COUNT), 0, 0);
        while let Some(index) = (0..unvisited.len()).min_by_key(|&index| distances[city][unvisited[index]]) {
            length += distances[city][unvisited[index]];
            city = unvisited.remove(index);
        }
        Problem { distances, bound: length + distances[city][0] }
    }

    /// Returns the length of the shortest tour that continues from `city` through the cities in `unvisited_mask`, or
    /// `u32::MAX` if the bound excludes all of them. Adds the visited search nodes to `node_count`.
    fn search_tours(&self, city: usize, unvisited_mask: u32, length: u32, node_count: &mut usize) -> u32 {
        *node_count += 1;
        let closed_length = length + self.distances[city][0];
        if unvisited_mask == 0 {
            return closed_length;
        }
        // Distances are truncated to integers, so the triangle inequality can be violated by up to 1 for each city.
        if closed_length > self.bound + CITY_COUNT as u32 {
            return u32::MAX;
        }
        let next_cities = (1..CITY_COUNT).filter(|next| unvisited_mask & 1 << next != 0);
        let lengths = next_cities.map(|next| {
            let next_length = length + self.distances[city][next];
            self.search_tours(next, unvisited_mask & !(1 << next), next_length, node_count)
        });
        lengths.fold(u32::MAX, u32::min)
    }

    fn solve_job(&self, job: Job, node_count: &mut usize) -> u32 {
        let (mut city, mut unvisited_mask, mut length) = (0, (1 << CITY_COUNT) - 2, 0);
        for next in job.map(usize::from) {
            unvisited_mask &= !(1 << next);
            length += self.distances[city][next];
            city = next;
        }
        self.search_tours(city, unvisited_mask, length, node_count)
    }
}

fn generate_jobs(seed: u64) -> Vec<Job> {
    let cities = || 1..CITY_COUNT as u8;
    let triples = cities().flat_map(|a| cities().flat_map(move |b| cities().map(move |c| [a, b, c])));
    let mut jobs = Vec::from_iter(triples.filter(|[a, b, c]| a != b && a != c && b != c));
    fastrand::Rng::with_seed(seed).shuffle(&mut jobs);
    jobs
}

/// Returns the shortest length and the number of search nodes, which verifies that each job ran once.
fn run_sequential(seed: u64, _: usize) -> Vec<f64> {
    let (problem, mut node_count) = (Problem::new(seed), 0);
    let lengths = generate_jobs(seed).into_iter().map(|job| problem.solve_job(job, &mut node_count));
    vec![lengths.fold(u32::MAX, u32::min).into(), node_count as f64]
}

/// Distributes `jobs` to `worker_count` workers, until neither this queue nor `other_queues` have any.
fn run_job_queue(
    group: &Group,
    mut jobs: Vec<Job>,
    mut worker_count: usize,
    other_queues: &[usize],
    timeout: Duration,
) -> Result<()> {
    let send_to_queue = |rank, message_type: u8, jobs: &[Job]| {
        group.send(rank, QUEUE_TAG, &[&[[message_type; 3]], jobs].concat())
    };
    let mut waiting_workers = Vec::new();
    let mut pending_steal_count = 0;
    let mut active_queue_count = other_queues.len();
    // False once a round of steal requests has returned no job.
    let mut can_steal = !other_queues.is_empty();
    while worker_count + active_queue_count + pending_steal_count > 0 {
        let message = group.receive::<Job>(None, Some(QUEUE_TAG), timeout)?;
        match message.data[0][0] {
            JOB_REQUEST => waiting_workers.push(message.from),
            STEAL_REQUEST => {
                let stolen_jobs = jobs.split_off(jobs.len() - jobs.len() / (other_queues.len() + 1));
                send_to_queue(message.from, STEAL_REPLY, &stolen_jobs)?;
            }
            STEAL_REPLY => {
                jobs.extend(&message.data[1..]);
                pending_steal_count -= 1;
                can_steal |= message.data.len() > 1;
            }
            _ => active_queue_count -= 1,
        }
        while let Some(worker) =
            waiting_workers.pop_if(|_| !jobs.is_empty() || (pending_steal_count == 0 && !can_steal))
        {
            // An empty reply terminates the worker.
            let job = jobs.pop();
            group.send(worker, WORKER_TAG, job.as_slice())?;
            worker_count -= usize::from(job.is_none());
            if worker_count == 0 {
                other_queues.iter().try_for_each(|&rank| send_to_queue(rank, QUEUE_FINISHED, &[]))?;
            }
        }
        if !waiting_workers.is_empty() && pending_steal_count == 0 {
            pending_steal_count = other_queues.len();
            can_steal = false;
            other_queues.iter().try_for_each(|&rank| send_to_queue(rank, STEAL_REQUEST, &[]))?;
        }
    }
    Ok(())
}

fn run_parallel(context: &RankContext<'_>) -> Result<PartialResult> {
    let (group, timeout, problem) = (context.group, context.timeout, Problem::new(context.seed));
    // The workers of a pool share the queue on the pool's first rank.
    let single_pool = [Vec::from_iter(0..context.rank_count)];
    let pools = if context.is_topology_aware { group.clusters() } else { &single_pool };
    let pool_index = if context.is_topology_aware { group.cluster_of(context.rank) } else { 0 };
    let (queue_rank, worker_count) = (pools[pool_index][0], pools[pool_index].len());
    let queue_handle = (queue_rank == context.rank).then(|| {
        let all_jobs = generate_jobs(context.seed);
        let jobs = all_jobs[partition_range(all_jobs.len(), pool_index, pools.len())].to_vec();
        let other_queues =
            Vec::from_iter(pools.iter().map(|pool| pool[0]).filter(|&rank| rank != queue_rank));
        group.start(move |group| run_job_queue(group, jobs, worker_count, &other_queues, timeout))
    });
    let (mut min_length, mut total_node_count) = (u32::MAX, 0);
    loop {
        group.send(queue_rank, QUEUE_TAG, &[[JOB_REQUEST; 3]])?;
        let [job] = context.receive(queue_rank, WORKER_TAG)?[..] else { break };
        let mut node_count = 0;
        min_length = min_length.min(problem.solve_job(job, &mut node_count));
        context.simulate_work(node_count);
        total_node_count += node_count;
    }
    queue_handle.map(|handle| handle.wait()).transpose()?;
    let min_and_sum = Own::commutative(|a: [u64; 2], b: [u64; 2]| [a[0].min(b[0]), a[1] + b[1]]);
    let result = group.reduce(&[[min_length.into(), total_node_count as u64]], min_and_sum, 0)?;
    Ok(result.into_iter().flatten().flatten().map(|value| value as f64).enumerate().collect())
}
