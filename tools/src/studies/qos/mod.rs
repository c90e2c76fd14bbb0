//! Tests whether two virtual channels provide the QoS of eight (Martínez et al.).

mod experiment;
mod report;
mod workload;

use experiment::{Results, RunParams};

use super::output::Study;
use crate::error::Result;

pub(super) fn run(study: &mut Study) -> Result<()> {
    let params = if study.is_full() { RunParams::FULL } else { RunParams::DEFAULT };
    let results = Results::measure(params, study.seed())?;
    report::write_report(study, &results)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use lanai_fabric::ChannelPolicy;
    use lanai_protocol::Class;

    use super::experiment::{LOAD_COUNT, Metric, POLICIES, measure_run};
    use super::*;
    use crate::report::Reporter;

    #[test]
    fn control_p99_at_full_load_triples_on_two_ordered_channels() {
        let RunParams { run_count, duration, .. } = RunParams::DEFAULT;
        let [per_class_us, ordered_us] = [ChannelPolicy::PerClass, ChannelPolicy::TwoOrdered].map(|policy| {
            let runs = (0..run_count).map(|seed| measure_run(policy, 1.0, seed, duration).unwrap());
            runs.map(|run| run.value(Class::Control, Metric::P99Latency)).sum::<f64>() / run_count as f64
        });
        assert!(
            (6.3..6.9).contains(&per_class_us) && (15.0..26.0).contains(&ordered_us),
            "{per_class_us}, {ordered_us}"
        );
    }

    #[test]
    fn short_study_writes_files_and_ranks_policies_by_order_errors() {
        let output_directory = tempfile::tempdir().unwrap();
        let mut study = Study::create(output_directory.path(), false, 1, Reporter { json: true }).unwrap();
        let params = RunParams { run_count: 2, t_quantile: 12.706, duration: Duration::from_micros(40) };
        report::write_report(&mut study, &Results::measure(params, 1).unwrap()).unwrap();

        let read_file = |name| std::fs::read_to_string(study.output_path(name)).unwrap();
        let row_count = POLICIES.len() * LOAD_COUNT * Class::COUNT * Metric::ALL.len();
        assert_eq!(read_file("classes.csv").lines().count(), 1 + row_count);
        assert!(read_file("latency-p99-two-ordered.svg").contains("controlled-load"));
        assert!(read_file("summary.md").contains("two-ordered, QoS classes, latency-p99"));
        let switches = read_file("switches.csv");
        let [per_class, plain, ordered] = POLICIES.map(|policy| {
            let row = switches.lines().rfind(|row| row.starts_with(&policy.to_string())).unwrap();
            row.rsplit(',').next().unwrap().parse::<f64>().unwrap()
        });
        assert!(per_class == 0.0 && per_class < ordered && ordered < plain, "order errors: {switches}");
    }
}
