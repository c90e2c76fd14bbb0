//! A device model's interface for transmitting.

use std::sync::Arc;

use lanai_hal::Span;
use lanai_protocol::MacAddr;
use lanai_transport::{ArbitrationRequest, Packet};

use crate::frame::{Frame, FrameCost};
use crate::id::FunctionId;

/// The way in which transport packets can reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerPath {
    /// The peer has a [`PacketSink`](super::PacketSink), and [`TxPort::send_direct`] can reach it during this poll.
    Direct(FunctionId),
    /// The peer has a packet sink, but packets must be framed. The cause is `direct-path = false`, a timed clock, a
    /// link fault, a capture or the peer's failure.
    Framed,
    /// The peer is outside the emulator, is the sender itself, or has no packet sink.
    Ethernet,
}

/// A function's access to the network during one poll. Frames are copied or dropped before each method returns.
pub trait TxPort {
    /// Returns the number of frames that the model should send before it calls this method again.
    ///
    /// On a timed clock the result is at most 1. After a result of 0, the function is polled again when the link is
    /// available. Excess frames are accepted and queued in the NIC.
    fn capacity(&mut self) -> usize;

    /// Returns the same as [`TxPort::capacity`], for a next frame with the traffic class and tier in `request`. Only a
    /// model that schedules its queues by priority needs this.
    fn request_link(&mut self, request: ArbitrationRequest) -> usize;

    /// Transmits `frames` in order, each at the cost of [`FrameCost::from_ethernet_frame`].
    fn send(&mut self, frames: &[Frame<'_>]);

    /// Transmits `frame`, which the timing model charges with `cost`.
    fn send_with_cost(&mut self, frame: &Frame<'_>, cost: FrameCost);

    /// Transmits one frame that the switches replicate to the other functions in `members`.
    ///
    /// `build_frame` receives the channel's multicast address, and returns the frame and its cost. The channel stays
    /// open as long as the allocation of `members` exists.
    fn send_multicast(
        &mut self,
        members: &Arc<[MacAddr]>,
        build_frame: &dyn Fn(MacAddr) -> (Vec<u8>, FrameCost),
    );

    /// Returns the path to the function that owns `mac`.
    fn find_peer(&mut self, mac: MacAddr) -> PeerPath;

    /// Passes `packet` to the packet sink of `peer`, for which [`TxPort::find_peer`] has returned
    /// [`PeerPath::Direct`] during this poll.
    fn send_direct(&mut self, peer: FunctionId, packet: &Packet<'_, Span<'_>>, is_first_request: bool);
}
