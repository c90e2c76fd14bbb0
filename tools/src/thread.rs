//! Starts the command's background threads.

use std::{io, thread};

/// Runs `body` on a detached thread.
pub(crate) fn spawn_thread(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // With a boxed `body`, the thread start-up code is compiled only once.
    let body: Box<dyn FnOnce() + Send> = Box::new(body);
    thread::Builder::new().name(name.into()).spawn(body).map(drop)
}
