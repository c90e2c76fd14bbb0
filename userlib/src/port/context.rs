//! The lower layers that a port's matcher and sender borrow.

use std::collections::VecDeque;

use lanai_transport::Cause;
use rustc_hash::FxHashSet;

use super::address::PortAddr;
use super::budget::ENTRY_OVERHEAD_BYTES;
use super::completion::{Completion, CompletionQueues, Operation};
use super::control::{ControlChannel, ControlState};
use super::flows::PortFlows;
use super::injections::InjectionTracker;
use super::message::MAX_LEN;
use super::request::{Owner, Request};
use super::request_table::RequestTable;
use super::wire::RequestId;
use crate::context::TxContext;
use crate::error::{Error, Result};
use crate::fault::Fault;
use crate::ids::PortIndex;

/// The components of one port that its matcher and sender use. Each uses only those declared before it.
pub(super) struct PortIo {
    pub(super) flows: PortFlows,
    pub(super) control: ControlState,
    pub(super) completions: CompletionQueues,
    pub(super) injections: InjectionTracker,
    pub(super) requests: RequestTable,
}

/// The state that all ports of an adapter share. Eager sends and receives do not use it.
#[derive(Default)]
pub(super) struct SharedPortState {
    /// Shared, so that a port that is opened again does not repeat the identifiers of its predecessor.
    pub(super) last_request_serial: u32,
    /// The matched rendezvous receives that wait for sink keys, oldest first.
    pub(super) sink_waiters: VecDeque<(PortIndex, RequestId)>,
    /// The ports that may have deferred requests.
    pub(super) deferring_ports: FxHashSet<PortIndex>,
}

/// The borrows that an operation on one port needs, apart from that port's `PortState`.
pub(crate) struct PortContext<'a> {
    pub(super) tx: &'a mut TxContext,
    pub(super) shared: &'a mut SharedPortState,
    pub(super) io: &'a mut PortIo,
}

impl PortContext<'_> {
    /// Returns an error if the device has failed or the port is closed.
    #[inline(always)]
    pub(super) fn check_open(&self) -> Result<()> {
        self.tx.channel.check_device()?;
        if self.io.flows.is_closed() {
            return Err(Fault { peer: self.tx.mac, cause: Cause::Cancelled }.into());
        }
        Ok(())
    }

    /// Checks that the port can send `len` bytes to `peer`.
    #[inline(always)]
    pub(super) fn check_send(&self, peer: PortAddr, len: usize) -> Result<()> {
        self.check_open()?;
        if len > MAX_LEN {
            return Err(Error::out_of_range("message length", len, 0..=MAX_LEN));
        }
        if peer.node.is_multicast() {
            return Err(Error::multicast_destination(peer.node));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn borrow_control(&mut self) -> ControlChannel<'_> {
        ControlChannel::new(&mut self.io.control, &mut self.io.flows, self.tx)
    }

    /// Inserts a request for `completion`, whose result goes to `owner`.
    pub(super) fn insert_request(&mut self, completion: Completion, owner: Owner) -> &mut Request {
        self.shared.last_request_serial = self.shared.last_request_serial.wrapping_add(1);
        self.io.requests.insert(self.shared.last_request_serial, completion, owner)
    }

    /// Removes the application's completion at `position`, and releases its token or its charge.
    #[inline(always)]
    pub(super) fn take_completion(&mut self, position: usize) -> Option<Completion> {
        match self.io.completions.peek_operation(position)? {
            Operation::RemoteWrite => self.take_remote_write(position),
            _ => self.io.completions.take(position),
        }
    }

    #[cold]
    fn take_remote_write(&mut self, position: usize) -> Option<Completion> {
        let completion = self.io.completions.take(position)?;
        self.borrow_control().credit_sender(completion.message.peer, ENTRY_OVERHEAD_BYTES);
        Some(completion)
    }
}
