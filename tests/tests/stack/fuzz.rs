//! Runs each fuzz target on its seeds and on a few seeded mutations of them.

use lanai_test_support::fuzz::{TARGETS, find_target};

/// Declares a test for each target, with its default number of inputs.
macro_rules! fuzz_tests {
    ($($name:ident: $run_count:literal;)*) => {
        const _: () = assert!([$($run_count),*].len() == TARGETS.len(), "every fuzz target needs a test");
        $(
            #[test]
            fn $name() {
                run_target(stringify!($name), $run_count);
            }
        )*
    };
}

fuzz_tests! {
    cluster: 600;
    elf: 1000;
    frames: 150;
    image: 100;
    intel_82576: 100;
    intel_82599: 100;
    interpreter: 150;
    mailboxes: 200;
    mapping: 60;
    measurements: 3000;
    packets: 100;
    vfio_client: 100;
    vfio_server: 60;
    virtio_registers: 80;
    virtio_rings: 120;
    work: 200;
    write_backs: 150;
}

fn read_env_number(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is {text:?}; expected an integer")))
}

/// Replaces up to 11 bytes of `input` with up to 11 bytes from one of `seeds`.
fn splice_from_seed(input: &mut Vec<u8>, seeds: &[Vec<u8>], random: &mut fastrand::Rng) {
    let source = &seeds[random.usize(..seeds.len())];
    let start = random.usize(..=input.len());
    let replacement = source.iter().skip(random.usize(..source.len())).take(random.usize(..12));
    let end = input.len().min(start + random.usize(..12));
    input.splice(start..end, replacement.copied());
}

/// Runs the target `name` on its seeds, and then on mutated seeds. `LANAI_FUZZ_RUNS` overrides `default_run_count`.
fn run_target(name: &str, default_run_count: u64) {
    let target = find_target(name).unwrap();
    let run_count = read_env_number("LANAI_FUZZ_RUNS").unwrap_or(default_run_count) as usize;
    let mut random = fastrand::Rng::with_seed(read_env_number("LANAI_SEED").unwrap_or(0));
    let seeds = (target.make_seeds)();
    for run_index in 0..run_count {
        let mut input = seeds[run_index % seeds.len()].clone();
        let mutation_count = if run_index < seeds.len() { 0 } else { random.usize(1..4) };
        for _ in 0..mutation_count {
            splice_from_seed(&mut input, &seeds, &mut random);
        }
        let result = std::panic::catch_unwind(|| (target.run)(&input));
        assert!(result.is_ok(), "run {run_index} failed on b\"{}\"", input.escape_ascii());
    }
}
