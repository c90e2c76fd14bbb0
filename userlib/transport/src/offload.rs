//! The interface for firmware services, such as collective offload, that run beside the engine.

use std::sync::Arc;

use lanai_protocol::{Class, MacAddr, Time};

use crate::ids::Endpoint;

/// A service that receives the datagrams for [`Endpoint::OFFLOAD`] without involving the host.
pub trait OffloadHandler: Send {
    /// Handles a datagram from the endpoint `source` of `peer`.
    fn handle_datagram(
        &mut self,
        now: Time,
        peer: MacAddr,
        source: Endpoint,
        bytes: &[u8],
        sender: &mut dyn OffloadSender,
    );
}

/// Sends datagrams from [`Endpoint::OFFLOAD`].
pub trait OffloadSender {
    /// Sends a reliable, ordered datagram of at most [`MAX_INLINE`](crate::MAX_INLINE) bytes. `peer` may be the
    /// function's own address.
    fn send_datagram(&mut self, peer: MacAddr, target: Endpoint, class: Class, bytes: &[u8]);

    /// Sends one unreliable packet to the offload handlers of all other `members`.
    fn send_multicast(&mut self, members: &Arc<[MacAddr]>, bytes: Vec<u8>);

    /// Returns whether all datagrams to other offload handlers have been acknowledged or have failed.
    fn is_drained(&self) -> bool;
}
