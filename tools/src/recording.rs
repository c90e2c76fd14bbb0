//! Receives a packet capture or an event trace from a firmware process.

use std::io::{self, Write};
use std::time::Duration;

use lanai_driver::DeviceName;
use lanai_firmware::control::{Report, ReportStream};
use lanai_firmware::trace::{StreamKind, TraceRecord};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::control::connect_control;
use crate::error::Result;
use crate::thread::spawn_thread;

/// A capture or trace stream. It ends on SIGINT or SIGTERM, or when the firmware process exits.
pub(crate) struct Recording(ReportStream);

/// The totals of a finished recording.
#[derive(Default)]
pub(crate) struct RecordingStats {
    pub written_count: u64,
    /// Number of records that the firmware dropped because its buffer for this reader was full.
    pub dropped_count: u64,
    /// True if the reader closed the output pipe, as `head` does.
    pub is_output_closed: bool,
}

impl Recording {
    pub(crate) fn start(device: &DeviceName, kind: StreamKind) -> Result<Recording> {
        let (control, target) = connect_control(device)?;
        let reports = control.watch(target, kind)?;
        let (stop, mut signals) = (reports.stop_callback()?, Signals::new([SIGINT, SIGTERM])?);
        spawn_thread("signals", move || {
            // The first signal ends the stream after its backlog. The second exits, in case the output is blocked.
            let mut signals = signals.forever();
            signals.next();
            stop();
            signals.next();
            std::process::exit(1);
        })?;
        Ok(Recording(reports))
    }

    /// Returns the time since the Unix epoch that corresponds to a record timestamp of zero.
    pub(crate) fn clock_origin(&self) -> Duration {
        self.0.clock_origin()
    }

    /// Passes each record to `write_record`, until the stream ends or `max_count` records have been written.
    ///
    /// `write_record` returns false for a record that it skips.
    pub(crate) fn write_to(
        mut self,
        output: &mut dyn Write,
        max_count: Option<u64>,
        write_record: &mut dyn FnMut(&mut dyn Write, TraceRecord) -> io::Result<bool>,
    ) -> Result<RecordingStats> {
        let mut stats = RecordingStats::default();
        let mut copy_records = || {
            while Some(stats.written_count) != max_count
                && let Some(report) = self.0.next()
            {
                match report {
                    Report::Record(record) => stats.written_count += u64::from(write_record(output, record)?),
                    Report::Missed(dropped_count) => stats.dropped_count = dropped_count,
                }
                if self.0.is_drained() {
                    output.flush()?;
                }
            }
            output.flush()
        };
        match copy_records() {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => stats.is_output_closed = true,
            result => result?,
        }
        Ok(stats)
    }
}
