//! The six programs of Plaat, Bal and Hofman, in topology-unaware and topology-aware variants.
//!
//! They compute real results for small problems, and advance virtual time by an assumed cost for each unit of work.
//! The costs are high enough that a small problem is compute-bound on one site, as a large one would be.

mod asp;
mod awari;
mod barnes_hut;
mod exchange;
mod fft;
mod particles;
mod program;
mod tsp;
mod water;

pub(super) use program::{PartialResult, Program, Variant, matches_expected};

pub(super) const PROGRAMS: [&Program; 6] =
    [&water::PROGRAM, &barnes_hut::PROGRAM, &tsp::PROGRAM, &asp::PROGRAM, &awari::PROGRAM, &fft::PROGRAM];

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use lanai::grid::Grid;
    use lanai::ranks::{self, Phase};

    use super::*;

    const SEED: u64 = 5;
    const RANK_COUNT: usize = 8;

    fn run_on_two_sites(program: &'static Program, variant: Variant) -> Phase<PartialResult> {
        let grid = Grid { site_count: 2, nodes_per_site: RANK_COUNT / 2, ..Grid::default() };
        let cluster = grid.build_cluster(Duration::from_millis(3), grid.rates[1]).unwrap();
        ranks::run(&cluster, move |group| program.run(group, variant, SEED)).unwrap()
    }

    #[test]
    fn programs_match_sequential_result_and_are_deterministic() {
        for program in PROGRAMS {
            let mut expected = (program.run_sequential)(SEED, RANK_COUNT);
            let [plain, aware, repeated] = [Variant::Plain, Variant::Aware, Variant::Aware]
                .map(|variant| run_on_two_sites(program, variant));
            assert!(matches_expected(&plain.results, &expected), "{}", program.name);
            assert!(matches_expected(&aware.results, &expected), "{}", program.name);
            assert_eq!(aware.times, repeated.times, "{}", program.name);
            expected[1] += 0.5;
            assert!(!matches_expected(&plain.results, &expected));
        }
    }

    #[test]
    fn plain_direct_variant_matches_sequential_result_and_skips_fft() {
        for program in PROGRAMS {
            let has_variant = program.variants().contains(&Variant::PlainDirect);
            assert_eq!(has_variant, program.name != "fft");
            if has_variant {
                let run = run_on_two_sites(program, Variant::PlainDirect);
                assert!(
                    matches_expected(&run.results, &(program.run_sequential)(SEED, RANK_COUNT)),
                    "{}",
                    program.name
                );
            }
        }
    }
}
