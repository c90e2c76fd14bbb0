//! The interface that the endpoints of the two C libraries share.

use std::ffi::CStr;
use std::fmt::Display;
use std::io;

use crate::bench::messaging::endpoint::{Endpoint, StreamConfig};

/// An endpoint that is built on a C library.
pub(crate) trait CApiEndpoint: Endpoint + Sized {
    /// The prefix that replaces `msg` in row names.
    const ROW_PREFIX: &str;

    fn open(device_name: &CStr, tx: StreamConfig, rx: StreamConfig) -> lanai_userlib::Result<Self>;
    fn connect(endpoints: [&Self; 2]) -> lanai_userlib::Result<()>;

    /// Waits for messages in flight, if closing the peer before they arrive would be reported as a loss.
    fn flush_sends(&mut self) -> lanai_userlib::Result<()> {
        Ok(())
    }
}

/// Returns the error for the C function `call`, which failed with `code`.
#[cold]
pub(super) fn call_error(call: &str, code: impl Display) -> lanai_userlib::Error {
    lanai_driver::Error::system(format!("call {call}"))(io::Error::other(format!("return code {code}")))
        .into()
}
