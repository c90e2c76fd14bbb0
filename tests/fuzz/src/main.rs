//! Runs the target selected by `LANAI_FUZZ` under libFuzzer, after writing its seeds to `LANAI_FUZZ_CORPUS`.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, process};

use lanai_test_support::fuzz::{FuzzTarget, TARGETS, find_target};

static TARGET: LazyLock<&FuzzTarget> = LazyLock::new(|| {
    let name = env::var("LANAI_FUZZ").unwrap_or_default();
    find_target(&name).unwrap_or_else(|| {
        eprintln!("unknown fuzz target {name:?}; expected one of:");
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        process::exit(2)
    })
});

fn write_seed_corpus() {
    let seeds = (TARGET.make_seeds)();
    let Some(corpus_directory) = env::var_os("LANAI_FUZZ_CORPUS") else { return };
    for (index, seed) in seeds.into_iter().enumerate() {
        let path = Path::new(&corpus_directory).join(format!("seed-{index}"));
        fs::write(&path, seed).unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
    }
}

libfuzzer_sys::fuzz_target!(init: write_seed_corpus(), |bytes: &[u8]| (TARGET.run)(bytes));
