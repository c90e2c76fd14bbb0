//! The control socket, through which tools inspect a firmware process and inject faults without using a function.
//!
//! Each request is one line of JSON, such as `{"request":"status"}`. The response is one line, `{"ok":…}` or
//! `{"error":"…"}`. After the response to [`Request::Watch`], each further line is a [`Report`].

mod client;
mod protocol;

pub use client::{Control, ReportStream};
pub use protocol::{Report, Request};
pub(crate) use protocol::{Response, WatchReply};
