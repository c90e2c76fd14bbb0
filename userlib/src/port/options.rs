//! The configuration of a port.

use lanai_protocol::Class;
use lanai_transport::Service;

use crate::memory::attributes::ProtectionTag;

/// The settings for [`Adapter::open_port`](crate::Adapter::open_port).
#[derive(Clone, Copy, Debug)]
pub struct PortOptions {
    /// Protection tag. Through this port, peers can access only regions with the same tag.
    pub tag: ProtectionTag,
    /// Maximum number of sends, puts and gets whose completions have not been taken. Also the limit on pending injected
    /// messages to one peer, for a message longer than [`MAX_EAGER`](super::MAX_EAGER).
    pub send_tokens: usize,
    /// Maximum number of receives whose completions have not been taken.
    pub receive_tokens: usize,
    /// The eager budget in bytes. While unexpected messages exceed it, each sender that holds more than 1/1024 of the
    /// budget uses rendezvous for small messages too.
    pub unexpected_bytes: usize,
    /// Whether a receive from one specific port fails when that port is lost.
    pub monitor_senders: bool,
    /// Traffic class, weight and rate limit of each flow with [`Priority::Low`](super::Priority::Low).
    pub low: Service,
    /// Traffic class, weight and rate limit of each flow with [`Priority::High`](super::Priority::High).
    pub high: Service,
}

impl PortOptions {
    /// A token count with no limit. The port's queues then grow as needed.
    pub const UNLIMITED: usize = usize::MAX;
}

impl Default for PortOptions {
    fn default() -> PortOptions {
        PortOptions {
            tag: ProtectionTag::default(),
            send_tokens: 16384,
            receive_tokens: 16384,
            unexpected_bytes: 256 << 20,
            monitor_senders: true,
            low: Class::BestEffort.into(),
            high: Class::Control.into(),
        }
    }
}
