//! Fuzzes measurement files and saved delay models. Invariants: parsed samples can be fitted, and a model is unchanged
//! by saving and parsing it.

use lanai_fabric::predict::{
    DecimalMark, DelayModel, FitError, ImportOptions, TimeUnit, import_measurements,
};

pub(super) fn make_seeds() -> Vec<Vec<u8>> {
    type Row = fn(u64, f64) -> String;
    let formats: [(&str, Row); 9] = [
        ("bytes,latency_us", |bytes, us| format!("{bytes},{us}")),
        ("Size (KiB);RTT (ms);note", |bytes, us| format!("{bytes};{us:.2};n/a").replace('.', ",")),
        ("# OSU MPI Latency Test\n# Size  Avg Latency(us)", |bytes, us| format!("{bytes}   {us}")),
        ("| length | min time | mean time |", |bytes, us| format!("| {bytes} KiB | 1 ns | {us} ms |")),
        ("\"size\"\t\"delay [ns]\"", |bytes, us| format!("\"{bytes},000\"\t{us:e}")),
        ("", |bytes, us| format!("{bytes} {} {:.8}", bytes as f64 * 8.0 / us / 1.048576, us / 1e6)),
        ("", |bytes, us| format!("1: {bytes} bytes 9 times --> 8.5 Mbps in {us} usec")),
        ("", |bytes, us| format!(r#"{{"name":"msg-latency","value":{us},"unit":"us","bytes":{bytes}}}"#)),
        ("", |bytes, us| format!("msg-latency {us} us bytes={bytes}")),
    ];
    let sweep = || (0..12).map(|power| 1 << power).map(|bytes| (bytes, 2.5 + (bytes / 64) as f64));
    let table = |(header, row): (&str, Row)| {
        sweep().fold(format!("{header}\n"), |text, (bytes, us)| text + &row(bytes, us) + "\n")
    };
    let samples = import_measurements(&table(formats[0]), &ImportOptions::default()).unwrap().samples;
    let saved = DelayModel::fit(&samples, 3).unwrap().model.to_string();
    formats.map(table).into_iter().chain([saved]).map(String::into_bytes).collect()
}

pub(super) fn run(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    if DelayModel::is_model_file(&text) {
        return text.parse().iter().for_each(check_model);
    }
    let explicit_options = |column: Option<&str>, unit, decimal| ImportOptions {
        column: column.map(String::from),
        unit,
        decimal: Some(decimal),
        table: column.map(String::from).filter(|_| bytes.len().is_multiple_of(2)),
    };
    let options = [
        ImportOptions::default(),
        explicit_options(Some("2"), TimeUnit::Nanoseconds.into(), DecimalMark::Comma),
        explicit_options(None, None, DecimalMark::Point),
    ];
    for (options, max_segments) in options.iter().zip([4, 16, 1]) {
        match import_measurements(&text, options)
            .map(|measured| DelayModel::fit(&measured.samples, max_segments))
        {
            Ok(Ok(fit)) => {
                assert!(fit.model.segments().len() <= max_segments);
                assert!(fit.model.evaluate(&fit.samples).unwrap().max.is_finite());
                check_model(&fit.model);
            }
            Ok(Err(error)) => assert!(matches!(error, FitError::TooFewSizes(_)), "{error}"),
            Err(error) => assert!(error.line.is_none_or(|line| line <= text.split(['\n', '\r']).count())),
        }
    }
}

fn check_model(model: &DelayModel) {
    assert_eq!(model.to_string().parse::<DelayModel>().unwrap(), *model);
    for bytes in model.segments().iter().map(|segment| segment.from_bytes).chain([1500, u64::MAX]) {
        assert!((0.0..f64::INFINITY).contains(&model.delay_us(bytes)), "{bytes} bytes in {model}");
    }
}
