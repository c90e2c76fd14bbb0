//! The attributes, states and addresses of VIs.

use lanai_protocol::{Class, MacAddr};
use lanai_transport::{MAX_MESSAGE, Service};

use crate::fault::Fault;
use crate::memory::attributes::ProtectionTag;

/// Maximum value of [`ViAttributes::depth`].
pub const MAX_DEPTH: usize = 1 << 16;
/// Maximum length in bytes of a message for [`Vi::inject`](crate::Vi::inject).
pub const MAX_INJECT: usize = lanai_transport::record::MAX_RECORD_PAYLOAD;
/// Maximum number of VIs on one adapter.
pub const MAX_VIS: usize = 1 << 16;

/// The delivery guarantee of a VI. The discriminants are VIPL's values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::FromRepr)]
pub enum Reliability {
    /// A message arrives at most once and is never corrupted. A lost message does not break the connection.
    Unreliable = 1,
    /// Messages arrive exactly once and in order. A send completes when the peer's transport has acknowledged it.
    #[default]
    Delivery = 2,
    /// As `Delivery`, and an RDMA write completes only when its data is in the peer's memory, DMA-mapped or not.
    Reception = 4,
}

/// The configuration of a VI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ViAttributes {
    /// Delivery guarantee. It must be equal at both ends.
    pub reliability: Reliability,
    /// Maximum message length in bytes. It must be equal at both ends.
    pub max_message_len: usize,
    /// Traffic class, weight and rate limit of outgoing traffic. The class must be equal at both ends.
    pub service: Service,
    /// Protection tag. The VI and its peer can access only regions with the same tag.
    pub tag: ProtectionTag,
    /// Whether the peer may write to regions that allow RDMA writes.
    pub rdma_write: bool,
    /// Whether the peer may read from regions that allow RDMA reads.
    pub rdma_read: bool,
    /// Capacity of each queue. A descriptor occupies its entry until its completion is taken.
    pub depth: usize,
    /// Identifies the VI in a [`CompletionEntry`](super::CompletionEntry), and in the result of
    /// [`Adapter::wait_broken_connection`](crate::Adapter::wait_broken_connection).
    pub context: u64,
}

impl Default for ViAttributes {
    fn default() -> ViAttributes {
        ViAttributes {
            reliability: Reliability::default(),
            max_message_len: MAX_MESSAGE,
            service: Class::BestEffort.into(),
            tag: ProtectionTag::default(),
            rdma_write: true,
            rdma_read: true,
            depth: 4096,
            context: 0,
        }
    }
}

impl ViAttributes {
    /// Returns the first attribute that prevents a connection to a VI with the attributes `remote`.
    pub(super) fn find_mismatch(&self, remote: &ViAttributes) -> Option<Mismatch> {
        if self.reliability != remote.reliability {
            Some(Mismatch::Reliability)
        } else if self.max_message_len != remote.max_message_len {
            Some(Mismatch::MaxMessageLen)
        } else if self.service.class() != remote.service.class() {
            Some(Mismatch::Class)
        } else {
            None
        }
    }
}

/// An attribute that differs between the two ends of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Mismatch {
    /// [`ViAttributes::reliability`].
    #[strum(to_string = "reliability")]
    Reliability,
    /// [`ViAttributes::max_message_len`].
    #[strum(to_string = "maximum message length")]
    MaxMessageLen,
    /// The class in [`ViAttributes::service`].
    #[strum(to_string = "traffic class")]
    Class,
}

/// The connection state of a VI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum State {
    /// Not connected. Receives can be posted.
    #[strum(to_string = "idle")]
    Idle,
    /// A connection request has been sent.
    #[strum(to_string = "connecting")]
    Pending,
    /// Messages can be sent and received.
    #[strum(to_string = "connected")]
    Connected,
    /// The connection failed, or the peer disconnected. [`Vi::disconnect`](crate::Vi::disconnect) makes the VI idle.
    #[strum(to_string = "broken ({0})")]
    Error(Fault),
}

/// A name of up to [`MAX_DISCRIMINATOR`](super::MAX_DISCRIMINATOR) bytes that identifies a listener or a VI on a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Discriminator(pub Vec<u8>);

impl<T: AsRef<[u8]> + ?Sized> From<&T> for Discriminator {
    fn from(bytes: &T) -> Discriminator {
        Discriminator(bytes.as_ref().into())
    }
}

/// The address of one end of a connection.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ViAddr {
    /// MAC address of the adapter.
    pub node: MacAddr,
    /// Name of the listener or VI on that adapter.
    pub discriminator: Discriminator,
}

impl ViAddr {
    /// Creates the address of `discriminator` on `node`.
    pub fn new(node: MacAddr, discriminator: impl Into<Discriminator>) -> ViAddr {
        ViAddr { node, discriminator: discriminator.into() }
    }
}
