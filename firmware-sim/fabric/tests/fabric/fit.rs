//! Fitting, cross-validation and the model file.

use lanai_fabric::predict::{DelayModel, ModelError, Sample, Segment};

pub(crate) fn generate_samples(
    sizes: impl Iterator<Item = u64>,
    get_delay_us: impl Fn(f64) -> f64,
) -> Vec<Sample> {
    sizes.map(|bytes| Sample { size_bytes: bytes, delay_us: get_delay_us(bytes as f64) }).collect()
}

/// Returns a delay with a step at 1,000 bytes and a slope change at 8,000 bytes.
pub(crate) fn compute_synthetic_delay_us(bytes: f64) -> f64 {
    match bytes {
        ..1000.0 => 5.0 + 0.01 * bytes,
        ..8000.0 => 20.0 + 0.008 * bytes,
        _ => 84.0 + 0.003 * (bytes - 8000.0),
    }
}

fn get_breakpoints(model: &DelayModel) -> Vec<u64> {
    model.segments()[1..].iter().map(|segment| segment.from_bytes).collect()
}

#[test]
fn fit_finds_breakpoints_despite_noise_and_outliers() {
    let mut spurious_count = 0;
    for (seed, step) in (0..40).zip([100, 100, 50, 7].into_iter().cycle()) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut samples = generate_samples((0..20_000).step_by(step), compute_synthetic_delay_us);
        for sample in &mut samples {
            sample.delay_us *= 0.99 + 0.02 * rng.f64();
            if rng.u32(..20) == 0 {
                sample.delay_us *= [0.4, 1.2, 2.0, 30.0][rng.usize(..4)] + 0.3 * rng.f64();
            }
        }
        rng.shuffle(&mut samples);
        let model = DelayModel::fit(&samples, 6).unwrap().model;
        let breakpoints = get_breakpoints(&model);
        for expected in [1000, 8000] {
            assert!(
                breakpoints.iter().any(|breakpoint| breakpoint.abs_diff(expected) <= 300),
                "seed {seed}: {breakpoints:?}"
            );
        }
        spurious_count += breakpoints.len() - 2;
        let errors = model
            .evaluate(&generate_samples(
                [10, 500, 2000, 7000, 9000, 19_000].into_iter(),
                compute_synthetic_delay_us,
            ))
            .unwrap();
        assert!(errors.max < 0.015, "seed {seed}: {errors:?}");
    }
    // An outlier just before the step can lie on the next segment's line, where it is undetectable.
    assert!(spurious_count <= 2, "{spurious_count}");
}

#[test]
fn fit_excludes_outlier_at_any_position_of_power_of_two_sweep() {
    let exact_samples = generate_samples((0..22).map(|power| 1 << power), compute_synthetic_delay_us);
    assert_eq!(DelayModel::fit(&exact_samples, 4).unwrap().outliers, []);
    for index in 0..exact_samples.len() {
        let mut samples = exact_samples.clone();
        samples[index].delay_us *= 3.0;
        let fit = DelayModel::fit(&samples, 4).unwrap();
        assert!(fit.outliers.contains(&samples[index]), "{index}");
        // Next to a breakpoint, the excluded size may belong to either segment.
        let distant_samples: Vec<_> = exact_samples
            .iter()
            .copied()
            .filter(|sample| !(512..=8192).contains(&sample.size_bytes))
            .collect();
        assert!(fit.model.evaluate(&distant_samples).unwrap().max < 0.01, "{index}: {fit:?}");
    }
}

#[test]
fn fit_uses_one_segment_for_linear_data_at_any_scale() {
    for max_bytes in [1_u64 << 8, 1 << 40] {
        let samples =
            generate_samples((0..=64).map(|step| step * (max_bytes / 64)), |bytes| 3.0 + bytes / 250.0);
        let model = DelayModel::fit(&samples, 4).unwrap().model;
        assert_eq!(model.segments().len(), 1);
        assert!(model.evaluate(&samples).unwrap().max < 1e-9);
    }
}

#[test]
fn fit_predicts_no_negative_delay_for_random_samples() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut generate_sample = || Sample {
            size_bytes: rng.u64(..) >> rng.u32(11..64),
            delay_us: 10_f64.powf(rng.f64() * 9.0 - 2.0),
        };
        let samples: Vec<Sample> = std::iter::repeat_with(&mut generate_sample).take(12).collect();
        let model = DelayModel::fit(&samples, 4).unwrap().model;
        assert!(samples.iter().all(|sample| model.delay_us(sample.size_bytes / 2) >= 0.0));
    }
}

#[test]
fn model_file_version_1_loads_and_invalid_files_are_rejected() {
    let saved = "format = \"lanai-delay-model\"\nversion = 1\nadded-later = true\n\
                 [[segment]]\nfrom-bytes = 0\nintercept-us = 2\nus-per-byte = 0.5\n\
                 [[segment]]\nfrom-bytes = 10\nintercept-us = 9.0\nus-per-byte = 0.25\n";
    let model: DelayModel = saved.parse().unwrap();
    assert_eq!((model.delay_us(9), model.delay_us(10)), (6.5, 11.5));
    assert_eq!(model.to_string().parse::<DelayModel>().unwrap(), model);
    let parse_modified = |from, to| saved.replace(from, to).parse::<DelayModel>().unwrap_err();
    assert!(matches!(parse_modified("version = 1", "version = 2"), ModelError::UnsupportedVersion(2)));
    assert!(matches!(parse_modified("= 10", "= 0"), ModelError::UnorderedSegment(2)));
    assert!(matches!(parse_modified("0.25", "nan"), ModelError::InvalidSegment(2)));
}

#[test]
fn short_sweep_excludes_warm_up_in_first_size() {
    let mut samples =
        generate_samples([64, 256, 1024, 4096, 65_536].into_iter(), |bytes| 8.0 + bytes / 1000.0);
    samples[0].delay_us = 700.0;
    let fit = DelayModel::fit(&samples, 4).unwrap();
    assert_eq!(fit.outliers, samples[..1]);
    let validation = fit.cross_validate(4).unwrap();
    assert!(validation.errors.max < 0.01 && validation.errors_with_outliers.max > 0.98, "{validation:?}");
}

#[test]
fn cross_validation_reports_error_that_in_sample_fit_does_not_show() {
    // Two segments pass through all four points, but a line through any three misses the fourth.
    let samples = [(0, 10.0), (100, 10.0), (200, 20.0), (300, 40.0)]
        .map(|(size_bytes, delay_us)| Sample { size_bytes, delay_us });
    let fit = DelayModel::fit(&samples, 4).unwrap();
    assert!(fit.model.evaluate(&samples).unwrap().max < 1e-9);
    let validation = fit.cross_validate(4).unwrap();
    assert!(validation.fold_count == 4 && validation.errors.median > 0.2, "{validation:?}");

    let line = generate_samples(0..1000, |bytes| 3.0 + bytes / 250.0);
    let validation = DelayModel::fit(&line, 4).unwrap().cross_validate(4).unwrap();
    assert!(validation.fold_count == 5 && validation.errors.max < 1e-9, "{validation:?}");
    assert_eq!(DelayModel::fit(&line[..2], 4).unwrap().cross_validate(4), None);
}

#[test]
fn model_saved_by_first_release_loads_every_value() {
    let saved = r#"# One-way delay in microseconds = intercept-us + us-per-byte * bytes
format = "lanai-delay-model"
version = 1

[[segment]]
from-bytes = 0
intercept-us = 5.0
us-per-byte = 0.009999999999999998

[[segment]]
from-bytes = 1000
intercept-us = 25.0
us-per-byte = 0.005
"#;
    assert!(DelayModel::is_model_file(saved));
    let model: DelayModel = saved.parse().unwrap();
    let expected = [
        Segment { from_bytes: 0, intercept_us: 5.0, us_per_byte: 0.009999999999999998 },
        Segment { from_bytes: 1000, intercept_us: 25.0, us_per_byte: 0.005 },
    ];
    assert_eq!(model.segments(), expected);
    assert_eq!(model.to_string(), saved);
}
