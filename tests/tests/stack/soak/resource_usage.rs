//! Resource usage of a process, read from `/proc`.

use std::fs;

#[derive(Clone, Copy, Debug)]
pub(super) struct ResourceUsage {
    private_kib: usize,
    shared_kib: usize,
    mapping_count: usize,
    pub(super) fd_count: usize,
    pub(super) thread_count: usize,
}

impl ResourceUsage {
    pub(super) fn sample(pid: u32) -> ResourceUsage {
        let read_proc_file = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
        let status = read_proc_file("status");
        let parse_field = |name| {
            status
                .split_once(name)
                .expect("the process has exited")
                .1
                .split_whitespace()
                .next()
                .unwrap()
                .parse()
                .unwrap()
        };
        ResourceUsage {
            private_kib: parse_field("RssAnon:"),
            shared_kib: parse_field("RssShmem:"),
            mapping_count: read_proc_file("maps").lines().count(),
            fd_count: fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(),
            thread_count: parse_field("Threads:"),
        }
    }

    /// Returns the minimum of each field over `samples`, which excludes the transient clients' usage but includes
    /// leaks.
    pub(super) fn minimum(samples: impl Iterator<Item = ResourceUsage>) -> ResourceUsage {
        let fieldwise_min = |left: ResourceUsage, right: ResourceUsage| ResourceUsage {
            private_kib: left.private_kib.min(right.private_kib),
            shared_kib: left.shared_kib.min(right.shared_kib),
            mapping_count: left.mapping_count.min(right.mapping_count),
            fd_count: left.fd_count.min(right.fd_count),
            thread_count: left.thread_count.min(right.thread_count),
        };
        samples.reduce(fieldwise_min).unwrap()
    }

    /// Returns whether each field exceeds its value in `earlier` by at most 25% plus a constant. The tolerance allows
    /// for pools, which stay at their peak size.
    pub(super) fn is_within_tolerance_of(self, earlier: ResourceUsage) -> bool {
        let is_within_tolerance = |current: usize, baseline: usize, allowance: usize| {
            current <= baseline + baseline / 4 + allowance
        };
        is_within_tolerance(self.private_kib, earlier.private_kib, 1024)
            && is_within_tolerance(self.shared_kib, earlier.shared_kib, 4096)
            && is_within_tolerance(self.mapping_count, earlier.mapping_count, 16)
            && is_within_tolerance(self.fd_count, earlier.fd_count, 4)
            && is_within_tolerance(self.thread_count, earlier.thread_count, 4)
    }
}
