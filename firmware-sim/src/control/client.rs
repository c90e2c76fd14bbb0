//! The client of the control socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use lanai_hal::channel::connect;
use lanai_hal::socket_directory::CONTROL_SOCKET;
use lanai_hal::{Error, Result};
use serde::de::DeserializeOwned;

use super::protocol::{Report, Request, Response, WatchReply};
use crate::fault::{ActiveFault, Fault, InjectionResult};
use crate::id::FunctionSelector;
use crate::stats::Status;
use crate::trace::StreamKind;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection to the control socket of a firmware process.
pub struct Control {
    name: String,
    socket: BufReader<UnixStream>,
}

impl Control {
    /// Connects to the firmware process that serves `directory`.
    ///
    /// # Errors
    ///
    /// Fails if the control socket does not exist or accepts no connection within 10 s.
    pub fn connect(directory: &Path) -> Result<Control> {
        let socket = connect(&directory.join(CONTROL_SOCKET), REQUEST_TIMEOUT)?;
        socket.set_read_timeout(Some(REQUEST_TIMEOUT)).map_err(Error::system("set a read timeout"))?;
        Ok(Control {
            name: format!("the cluster in {}", directory.display()),
            socket: BufReader::new(socket),
        })
    }

    /// Queries the counters and violations.
    ///
    /// # Errors
    ///
    /// See [`Control::send_request`].
    pub fn status(&mut self) -> Result<Status> {
        self.send_request(&Request::Status)
    }

    /// Queries the active faults. A link that is down is listed as [`Fault::LinkDown`].
    ///
    /// # Errors
    ///
    /// See [`Control::send_request`].
    pub fn list_faults(&mut self) -> Result<Vec<ActiveFault>> {
        self.send_request(&Request::Faults)
    }

    /// Injects `fault` into `target`.
    ///
    /// # Errors
    ///
    /// See [`Control::send_request`].
    pub fn inject(&mut self, target: impl Into<FunctionSelector>, fault: Fault) -> Result<InjectionResult> {
        self.send_request(&Request::Inject { target: target.into(), fault })
    }

    /// Starts a capture or a trace. Recording has begun when this returns.
    ///
    /// # Errors
    ///
    /// See [`Control::send_request`].
    pub fn watch(mut self, target: impl Into<FunctionSelector>, subject: StreamKind) -> Result<ReportStream> {
        let reply: WatchReply = self.send_request(&Request::Watch { target: target.into(), subject })?;
        // A link can be idle indefinitely.
        self.socket.get_ref().set_read_timeout(None).map_err(Error::system("clear a read timeout"))?;
        Ok(ReportStream { socket: self.socket, clock_origin: Duration::from_nanos(reply.clock_origin_nanos) })
    }

    /// Sends `request`, and parses the response as a `T`.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Invalid`] if the request is rejected, [`Error::Timeout`] if there is no response within
    /// 10 s, [`Error::Gone`] if the connection is closed, and [`Error::DeviceProtocol`] if the response is malformed.
    pub fn send_request<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        let line = self.exchange_lines(request).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => {
                Error::Timeout { operation: "a control request".into(), timeout: REQUEST_TIMEOUT }
            }
            _ => Error::Gone { device: self.name.clone() },
        })?;
        match serde_json::from_str(&line).map_err(Error::malformed)? {
            Response::Ok(value) => Ok(value),
            Response::Error(reason) => Err(Error::invalid_input(reason)),
        }
    }

    fn exchange_lines(&mut self, request: &Request) -> io::Result<String> {
        self.socket.get_mut().write_all((serde_json::to_string(request)? + "\n").as_bytes())?;
        let mut line = String::new();
        self.socket.read_line(&mut line)?;
        if line.ends_with('\n') { Ok(line) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }
}

/// A running capture or trace. The iteration ends when it is stopped, or when the firmware process ends.
pub struct ReportStream {
    socket: BufReader<UnixStream>,
    clock_origin: Duration,
}

impl ReportStream {
    /// Returns the Unix time at which [`TraceRecord::nanos`](crate::trace::TraceRecord::nanos) was zero.
    pub fn clock_origin(&self) -> Duration {
        self.clock_origin
    }

    /// Returns a callback with which any thread can stop the recording. Earlier records are still delivered.
    ///
    /// # Errors
    ///
    /// Fails if the socket cannot be duplicated.
    pub fn stop_callback(&self) -> Result<impl Fn() + Send + use<>> {
        let socket = self.socket.get_ref().try_clone().map_err(Error::system("duplicate a socket"))?;
        // This fails only if the stream has ended already.
        Ok(move || _ = socket.shutdown(Shutdown::Write))
    }

    /// Returns whether no complete report is buffered, so that the caller should flush its output before it blocks.
    pub fn is_drained(&self) -> bool {
        !self.socket.buffer().contains(&b'\n')
    }
}

impl Iterator for ReportStream {
    type Item = Report;

    fn next(&mut self) -> Option<Report> {
        let mut line = String::new();
        self.socket.read_line(&mut line).ok()?;
        serde_json::from_str(&line).ok()
    }
}
