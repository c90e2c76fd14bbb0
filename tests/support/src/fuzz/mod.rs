//! Fuzz targets: functions that take arbitrary bytes and panic if an invariant is violated.
//!
//! `tests/tests/stack/fuzz.rs` runs each target on a few seeded inputs, and `tests/fuzz` runs it under libFuzzer.

mod cluster;
mod corrupting_device;
mod elf;
mod frames;
mod image;
mod input;
mod intel;
mod interpreter;
mod mailboxes;
mod mapping;
mod measurements;
mod packets;
mod vfio_client;
mod vfio_server;
mod virtio;
mod work;
mod workload;
mod write_backs;

/// A fuzz target and its seed corpus.
pub struct FuzzTarget {
    /// The name that selects the target in `tests/fuzz/run`.
    pub name: &'static str,
    /// Runs the target on one input.
    pub run: fn(&[u8]),
    /// Returns the seed corpus.
    pub make_seeds: fn() -> Vec<Vec<u8>>,
}

/// All fuzz targets.
pub const TARGETS: &[FuzzTarget] = &[
    FuzzTarget { name: "cluster", run: cluster::run, make_seeds: cluster::make_seeds },
    FuzzTarget { name: "elf", run: elf::run, make_seeds: make_random_seeds },
    FuzzTarget { name: "frames", run: frames::run, make_seeds: make_random_seeds },
    FuzzTarget { name: "image", run: image::run, make_seeds: image::make_seeds },
    FuzzTarget { name: "intel_82576", run: intel::run_82576, make_seeds: make_random_seeds },
    FuzzTarget { name: "intel_82599", run: intel::run_82599, make_seeds: make_random_seeds },
    FuzzTarget { name: "interpreter", run: interpreter::run, make_seeds: make_random_seeds },
    FuzzTarget { name: "mailboxes", run: mailboxes::run, make_seeds: make_random_seeds },
    FuzzTarget { name: "mapping", run: mapping::run, make_seeds: make_random_seeds },
    FuzzTarget { name: "measurements", run: measurements::run, make_seeds: measurements::make_seeds },
    FuzzTarget { name: "packets", run: packets::run, make_seeds: make_random_seeds },
    FuzzTarget { name: "vfio_client", run: vfio_client::run, make_seeds: make_random_seeds },
    FuzzTarget { name: "vfio_server", run: vfio_server::run, make_seeds: make_random_seeds },
    FuzzTarget { name: "virtio_registers", run: virtio::run_registers, make_seeds: make_random_seeds },
    FuzzTarget { name: "virtio_rings", run: virtio::run_rings, make_seeds: make_random_seeds },
    FuzzTarget { name: "work", run: work::run, make_seeds: make_random_seeds },
    FuzzTarget { name: "write_backs", run: write_backs::run, make_seeds: make_random_seeds },
];

/// Returns the target called `name`, if there is one.
pub fn find_target(name: &str) -> Option<&'static FuzzTarget> {
    TARGETS.iter().find(|target| target.name == name)
}

/// Returns seeds for a target that decodes its input into a sequence of choices, so that any bytes are valid.
fn make_random_seeds() -> Vec<Vec<u8>> {
    (0..64).map(|seed| crate::random_bytes(8 + 4 * seed, seed as u64)).collect()
}
