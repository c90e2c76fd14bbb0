//! Writes the stage results as JUnit XML.

use std::io::{self, Write};

use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

use super::result::{StageError, StageReport};

/// Replaces control characters, which XML 1.0 cannot represent. Some of the text comes from the device.
fn replace_control_characters(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub(crate) fn write_report(file: impl Write, device: &str, reports: &[StageReport]) -> io::Result<()> {
    let format_count = |predicate: fn(&StageError) -> bool| {
        reports.iter().filter(|report| report.result.as_ref().is_err_and(predicate)).count().to_string()
    };
    let format_seconds = |time: std::time::Duration| format!("{:.3}", time.as_secs_f64());
    let attributes = [
        ("name", replace_control_characters(&format!("lanai selftest {device}"))),
        ("tests", reports.len().to_string()),
        ("failures", format_count(|error| matches!(error, StageError::Failed(_)))),
        ("errors", "0".into()),
        ("skipped", format_count(|error| matches!(error, StageError::Skipped(_)))),
        ("time", format_seconds(reports.iter().map(|report| report.duration).sum())),
    ];
    let mut xml = Writer::new_with_indent(file, ' ', 2);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    let suite = xml
        .create_element("testsuite")
        .with_attributes(attributes.iter().map(|(key, value)| (*key, &**value)));
    suite.write_inner_content(|xml| {
        reports.iter().try_for_each(|report| {
            let time = format_seconds(report.duration);
            let attributes = [("classname", "selftest"), ("name", report.stage), ("time", &time)];
            let case = xml.create_element("testcase").with_attributes(attributes);
            case.write_inner_content(|xml| write_result(xml, report)).map(drop)
        })
    })?;
    writeln!(xml.get_mut())
}

fn write_result(xml: &mut Writer<impl Write>, report: &StageReport) -> io::Result<()> {
    let (tag, detail) = match &report.result {
        Ok(detail) => ("system-out", detail),
        Err(StageError::Failed(cause)) => ("failure", cause),
        Err(StageError::Skipped(reason)) => ("skipped", reason),
    };
    let (element, detail) = (xml.create_element(tag), replace_control_characters(detail));
    match report.result {
        Ok(_) => element.write_text_content(BytesText::new(&detail))?,
        Err(_) => element.with_attribute(("message", &*detail)).write_empty()?,
    };
    Ok(())
}
