//! The failure of a vfio-user command.

use lanai_hal::channel::ChannelError;
use lanai_protocol::vfio_user::MessageError;
use rustix::io::Errno;

use crate::device::dma::address_space::MapError;
use crate::error::Error;

/// The reason why a command has no successful reply. The client receives only an errno.
#[derive(Debug, thiserror::Error)]
pub(super) enum CommandError {
    /// The request is valid, but cannot be executed. The reason is logged.
    #[error("{1}")]
    Rejected(Errno, String),
    /// The message violates the protocol, which stops the function.
    #[error("{0}")]
    Malformed(String),
    /// The connection has ended, so there is no reply.
    #[error(transparent)]
    Closed(#[from] ChannelError),
}

impl CommandError {
    pub(super) fn invalid(reason: impl Into<String>) -> CommandError {
        CommandError::Rejected(Errno::INVAL, reason.into())
    }
}

impl From<Error> for CommandError {
    fn from(error: Error) -> CommandError {
        CommandError::invalid(error.to_string())
    }
}

impl From<MapError> for CommandError {
    fn from(error: MapError) -> CommandError {
        let errno = match error {
            MapError::InvalidRange { .. } => Errno::INVAL,
            MapError::Overlap { .. } => Errno::EXIST,
            MapError::TooManyMappings => Errno::NOSPC,
        };
        CommandError::Rejected(errno, error.to_string())
    }
}

impl From<MessageError> for CommandError {
    fn from(error: MessageError) -> CommandError {
        CommandError::Malformed(error.to_string())
    }
}
