//! The error type of all commands, and its mapping to exit codes.

use std::fmt::Display;
use std::io;
use std::process::ExitCode;

use lanai_firmware::sim::SimError;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub(crate) type Result<T> = std::result::Result<T, CommandError>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum CommandError {
    /// A check or a device failed. The exit code is 1.
    #[error("{0}")]
    Failed(String),
    /// An argument or an input file is invalid. The exit code is 2.
    #[error("{0}")]
    InvalidInput(String),
    /// An I/O operation failed. The exit code is 1.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl CommandError {
    pub(crate) fn failed(cause: impl Display) -> CommandError {
        CommandError::Failed(cause.to_string())
    }

    pub(crate) fn invalid_input(cause: impl Display) -> CommandError {
        CommandError::InvalidInput(cause.to_string())
    }

    /// Returns true if the error is `EPIPE` and standard output has no reader, as after `| head`.
    ///
    /// Polling standard output distinguishes this case from `EPIPE` on a socket, which must be reported.
    pub(crate) fn is_stdout_closed(&self) -> bool {
        let stdout = io::stdout();
        let mut poll_fds = [PollFd::new(&stdout, PollFlags::OUT)];
        matches!(self, CommandError::Io(error) if error.kind() == io::ErrorKind::BrokenPipe)
            && poll(&mut poll_fds, Some(&Timespec::default())).is_ok()
            && poll_fds[0].revents().contains(PollFlags::ERR)
    }

    pub(crate) fn exit_code(&self) -> ExitCode {
        ExitCode::from(if matches!(self, CommandError::InvalidInput(_)) { 2 } else { 1 })
    }
}

impl From<lanai_userlib::Error> for CommandError {
    fn from(error: lanai_userlib::Error) -> CommandError {
        use lanai_userlib::Error::{Device, Invalid};
        match error {
            Invalid(_) | Device(lanai_driver::Error::Invalid(_)) => CommandError::invalid_input(error),
            _ => CommandError::failed(error),
        }
    }
}

impl From<SimError> for CommandError {
    fn from(error: SimError) -> CommandError {
        if error.is_invalid_input() {
            CommandError::invalid_input(error)
        } else {
            CommandError::failed(error)
        }
    }
}

impl From<lanai_driver::Error> for CommandError {
    fn from(error: lanai_driver::Error) -> CommandError {
        lanai_userlib::Error::Device(error).into()
    }
}
