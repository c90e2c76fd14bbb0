//! Connection management (CM) messages: datagrams between the [`Endpoint::MANAGER`](crate::Endpoint::MANAGER) ports
//! of two libraries, which connect and disconnect VIs.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Maximum length in bytes of a discriminator, which identifies a listener on a host.
pub const MAX_DISCRIMINATOR: usize = 64;

/// The type of a [`CmMessage`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum CmMessageKind {
    /// A client's connection request to a listener.
    Request = 1,
    /// A peer-to-peer connection request to the VI that waits for the sender.
    PeerRequest,
    /// The request was accepted, and the two VIs are connected.
    Accept,
    /// The listener rejected the request.
    Reject,
    /// The requested discriminator has no listener.
    NoMatch,
    /// The attributes of the sender's VI, which the message contains, are incompatible with the request.
    Mismatch,
    /// The sender has closed the connection.
    Disconnect,
}

/// A connection management message. The attributes are those of the sender's VI.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CmMessage {
    /// A [`CmMessageKind`].
    pub kind: u8,
    /// The reliability level, in VIPL's encoding.
    pub reliability: u8,
    /// The traffic class, as an 802.1p priority.
    pub priority: u8,
    /// The [`AccessFlags`](crate::AccessFlags).
    pub access: u8,
    /// Maximum message length in bytes.
    pub max_message_len: U32,
    /// The sender's [`Endpoint`](crate::Endpoint).
    pub source: U32,
    /// The receiver's [`Endpoint`](crate::Endpoint), or zero in a request.
    pub target: U32,
    /// The [`Cause`](crate::Cause) of a disconnection.
    pub cause: U32,
    /// Lengths of the two `discriminators`.
    pub discriminator_lens: [u8; 2],
    /// The sender's discriminator, then the receiver's.
    pub discriminators: [[u8; MAX_DISCRIMINATOR]; 2],
}

impl CmMessage {
    /// Sets the sender's and the receiver's discriminators.
    ///
    /// # Panics
    ///
    /// Panics if a discriminator is longer than [`MAX_DISCRIMINATOR`].
    #[must_use]
    pub fn with_discriminators(mut self, sender: &[u8], receiver: &[u8]) -> CmMessage {
        for (index, discriminator) in [sender, receiver].into_iter().enumerate() {
            self.discriminator_lens[index] = discriminator.len() as u8;
            self.discriminators[index][..discriminator.len()].copy_from_slice(discriminator);
        }
        self
    }

    /// Returns the sender's and the receiver's discriminators, or `None` if a length exceeds [`MAX_DISCRIMINATOR`].
    pub fn discriminators(&self) -> Option<(&[u8], &[u8])> {
        let sender = self.discriminators[0].get(..self.discriminator_lens[0].into())?;
        let receiver = self.discriminators[1].get(..self.discriminator_lens[1].into())?;
        Some((sender, receiver))
    }
}
