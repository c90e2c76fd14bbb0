//! The firmware process's end of a control connection.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, SystemTime};

use lanai_hal::Runtime;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::{Value, json};

use super::event_loop::ServerHandle;
use crate::control::{Report, Request, Response, WatchReply};
use crate::id::FunctionSelector;
use crate::trace::{Recorder, StreamKind};

/// The time that a client has to read a response.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: u64 = 1 << 16;
/// The poll interval of an empty recorder. Polling saves the data thread a wake-up call for each record.
const STREAM_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };

pub(super) fn serve(socket: UnixStream, handle: &ServerHandle) {
    if let Err(error) = handle_requests(&socket, handle) {
        log::debug!("a control connection ended: {error}");
    }
}

fn handle_requests(socket: &UnixStream, handle: &ServerHandle) -> io::Result<()> {
    socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
    let mut requests = BufReader::new(socket);
    loop {
        let mut line = Vec::new();
        match requests.by_ref().take(MAX_REQUEST_BYTES).read_until(b'\n', &mut line)? as u64 {
            0 => return Ok(()),
            MAX_REQUEST_BYTES => {
                return send_error(socket, format_args!("the limit is {MAX_REQUEST_BYTES} bytes"));
            }
            _ if line.trim_ascii().is_empty() => continue,
            _ => {}
        }
        match serde_json::from_slice::<Request>(&line) {
            Err(error) => send_error(socket, error)?,
            Ok(Request::Watch { target, subject }) => return handle_watch(socket, handle, target, subject),
            Ok(request) => {
                match handle.with_firmware(|firmware, now| firmware.handle_request(now, request)) {
                    None => return Ok(()),
                    Some(Err(error)) => send_error(socket, error)?,
                    Some(Ok(value)) => send_response(socket, &Response::Ok(value))?,
                }
            }
        }
    }
}

fn handle_watch(
    socket: &UnixStream,
    handle: &ServerHandle,
    target: FunctionSelector,
    kind: StreamKind,
) -> io::Result<()> {
    let recorder = match handle.with_firmware(move |firmware, _| firmware.start_recording(target, kind)) {
        None => return Ok(()),
        Some(Err(error)) => return send_error(socket, error),
        Some(Ok(recorder)) => recorder,
    };
    let unix_nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    let reply =
        WatchReply { clock_origin_nanos: unix_nanos.saturating_sub(Runtime::system().now().as_nanos()) };
    let result = send_response(socket, &Response::Ok(json!(reply)))
        .and_then(|()| stream_records(socket, handle, &recorder));
    handle.submit(move |state, _| state.firmware_mut().stop_recording(&recorder));
    result
}

/// Streams records until the client shuts down its socket, and then sends the records that are still queued.
fn stream_records(socket: &UnixStream, handle: &ServerHandle, recorder: &Recorder) -> io::Result<()> {
    // A reader can pause indefinitely, because it blocks only this thread.
    socket.set_write_timeout(None)?;
    let (mut lines, mut reported_drop_count) = (BufWriter::with_capacity(1 << 16, socket), 0);
    let mut write_reports = |reports: &mut dyn Iterator<Item = Report>| {
        for report in reports {
            serde_json::to_writer(&mut lines, &report)?;
            lines.write_all(b"\n")?;
        }
        lines.flush()
    };
    loop {
        let timeout = if recorder.queued_count() == 0 { STREAM_INTERVAL } else { Timespec::default() };
        let is_closed =
            poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&timeout)).is_ok_and(|ready| ready > 0);
        let is_final = is_closed || handle.is_stopped();
        write_reports(
            &mut std::iter::from_fn(|| recorder.pop()).take(recorder.queued_count()).map(Report::Record),
        )?;
        if reported_drop_count != recorder.dropped_count() {
            reported_drop_count = recorder.dropped_count();
            write_reports(&mut std::iter::once(Report::Missed(reported_drop_count)))?;
        }
        if is_final {
            return Ok(());
        }
    }
}

fn send_error(socket: &UnixStream, error: impl ToString) -> io::Result<()> {
    send_response(socket, &Response::Error(error.to_string()))
}

fn send_response(mut socket: &UnixStream, response: &Response<Value>) -> io::Result<()> {
    socket.write_all((serde_json::to_string(response)? + "\n").as_bytes())
}
