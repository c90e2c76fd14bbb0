//! The ports of an adapter.

use lanai_hal::Span;
use lanai_transport::record::{ControlKind, ControlRecord};
use lanai_transport::{AccessFlags, Cause, Endpoint, MemoryKey, event, work};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::address::PortAddr;
use super::budget::ENTRY_OVERHEAD_BYTES;
use super::completion::{Completion, CompletionQueues, Operation};
use super::context::{PortContext, PortIo, SharedPortState};
use super::control::ControlState;
use super::deferred_records::DeferredRecords;
use super::flows::PortFlows;
use super::injections::InjectionTracker;
use super::message::Message;
use super::numbers::NumberAllocator;
use super::options::PortOptions;
use super::rendezvous::try_send_clear_to_send;
use super::request_table::RequestTable;
use super::state::PortState;
use super::wire::{self, Body, ReadyToSend};
use crate::buffer::owned::Buffer;
use crate::context::TxContext;
use crate::error::{EndpointName, Error, Resource, Result};
use crate::ids::PortIndex;

/// All the state of one port, in two parts that are borrowed separately.
pub(super) struct PortEntry {
    state: PortState,
    io: PortIo,
}

#[derive(Default)]
pub(crate) struct PortTable {
    ports: Slab<PortEntry>,
    indexes: FxHashMap<Endpoint, PortIndex>,
    numbers: NumberAllocator,
    shared: SharedPortState,
    /// The deferred records of removed ports. The next port with the same endpoint sends them.
    orphaned_records: FxHashMap<Endpoint, DeferredRecords>,
}

impl PortTable {
    /// Creates an empty table whose request serial numbers follow `id_seed`.
    pub(crate) fn new(id_seed: u32) -> PortTable {
        let shared = SharedPortState { last_request_serial: id_seed, ..SharedPortState::default() };
        PortTable { shared, ..PortTable::default() }
    }

    /// Opens port `number`, or the lowest free dynamic port, and returns its index and number.
    pub(super) fn open(
        &mut self,
        tx: &mut TxContext,
        number: Option<u16>,
        options: &PortOptions,
    ) -> Result<(PortIndex, u16)> {
        tx.channel.check_device()?;
        let is_open = |number| self.indexes.contains_key(&Endpoint::port(number));
        let number = match number {
            Some(number) if number == PortAddr::OFFLOAD_PORT || is_open(number) => {
                return Err(Error::InUse(EndpointName::Port(number)));
            }
            Some(number) => number,
            None => self.numbers.allocate(is_open).ok_or(Error::TooMany(Resource::PortTable))?,
        };
        let (index, endpoint) = (PortIndex(self.ports.vacant_key() as u32), Endpoint::port(number));
        let deferred_records = self.orphaned_records.remove(&endpoint).unwrap_or_default();
        let io = PortIo {
            flows: PortFlows::new(index, endpoint, options),
            control: ControlState::new(options.unexpected_bytes, deferred_records),
            completions: CompletionQueues::new(options),
            injections: InjectionTracker::default(),
            requests: RequestTable::default(),
        };
        self.ports.insert(PortEntry { state: PortState::new(options.monitor_senders), io });
        self.indexes.insert(endpoint, index);
        tx.memory.set_read_tag(endpoint, Some(options.tag));
        tx.channel.post(work::BindPort { port: endpoint, tag: options.tag.0, access: AccessFlags::all() });
        Ok((index, number))
    }

    /// Removes port `number`, which has been shut down and released, and returns its state.
    pub(super) fn remove(&mut self, index: PortIndex, number: u16) -> PortEntry {
        let endpoint = Endpoint::port(number);
        self.indexes.remove(&endpoint);
        self.numbers.release(number);
        self.shared.deferring_ports.remove(&index);
        let mut entry = self.ports.remove(index.0 as usize);
        let deferred_records = std::mem::take(entry.io.control.deferred_records());
        if !deferred_records.is_empty() {
            self.orphaned_records.insert(endpoint, deferred_records);
        }
        entry
    }

    pub(super) fn contains(&self, index: PortIndex) -> bool {
        self.ports.contains(index.0 as usize)
    }

    /// Returns the port at `index` with the context for its operations.
    #[inline(always)]
    pub(crate) fn borrow<'a>(
        &'a mut self,
        tx: &'a mut TxContext,
        index: PortIndex,
    ) -> (&'a mut PortState, PortContext<'a>) {
        let PortEntry { state, io } = &mut self.ports[index.0 as usize];
        (state, PortContext { tx, shared: &mut self.shared, io })
    }

    /// Returns the port at `endpoint`, if it is open, with the context for its operations.
    #[inline(always)]
    fn find_open<'a>(
        &'a mut self,
        tx: &'a mut TxContext,
        endpoint: Endpoint,
    ) -> Option<(&'a mut PortState, PortContext<'a>)> {
        let index = *self.indexes.get(&endpoint)?;
        Some(self.borrow(tx, index)).filter(|(_, cx)| !cx.io.flows.is_closed())
    }

    fn for_each_open(
        &mut self,
        tx: &mut TxContext,
        mut visit: impl FnMut(&mut PortState, &mut PortContext<'_>),
    ) {
        for (_, PortEntry { state, io }) in &mut self.ports {
            if !io.flows.is_closed() {
                visit(state, &mut PortContext { tx, shared: &mut self.shared, io });
            }
        }
    }

    #[inline(never)]
    pub(crate) fn handle_datagram(
        &mut self,
        tx: &mut TxContext,
        datagram: event::Datagram,
        records: Span<'_>,
    ) {
        let peer = PortAddr::from_endpoint(datagram.peer, datagram.source);
        match self.find_open(tx, datagram.target) {
            Some((port, mut cx)) => port.matcher.handle_datagram(&mut cx, peer, records),
            None => self.abort_late_requests(datagram.target, peer, records),
        }
    }

    /// Defers an abort for each request in `records`, which the engine acknowledged before the port `target` closed.
    #[cold]
    fn abort_late_requests(&mut self, target: Endpoint, peer: PortAddr, mut records: Span<'_>) {
        while let Some((_, _, body)) = wire::take_record(&mut records, peer) {
            let (Body::ConfirmedEager(request, _) | Body::ReadyToSend(ReadyToSend { request, .. })) = body
            else {
                continue;
            };
            let deferred_records = match self.indexes.get(&target) {
                Some(index) => self.ports[index.0 as usize].io.control.deferred_records(),
                None => self.orphaned_records.entry(target).or_default(),
            };
            deferred_records.push_closed_abort(peer, request);
        }
    }

    pub(crate) fn handle_control_records(
        &mut self,
        tx: &mut TxContext,
        header: event::PortControl,
        bytes: Span<'_>,
    ) {
        const RECORD_LEN: usize = size_of::<ControlRecord>();
        let peer = PortAddr::from_endpoint(header.peer, header.source);
        let records =
            (0..bytes.len() / RECORD_LEN).map(|position| bytes.read::<ControlRecord>(position * RECORD_LEN));
        if let Some((_, mut cx)) = self.find_open(tx, header.target) {
            return records.for_each(|record| PortState::handle_control(&mut cx, peer, &record));
        }
        // The engine acknowledged these records before the port closed, so no flow of the peer fails.
        for record in records.filter(|record| record.kind == ControlKind::ClearToSend as u8) {
            let key = MemoryKey(record.sink_key.get());
            tx.channel.post(work::AbortReply { key, cause: Cause::Closed, peer: peer.node });
        }
    }

    /// Reports that a put with remote data has been placed.
    pub(crate) fn handle_remote_write(&mut self, tx: &mut TxContext, write: event::RemoteWrite) {
        if let Some((_, mut cx)) = self.find_open(tx, write.target) {
            let peer = PortAddr::from_endpoint(write.peer, write.source);
            let message =
                Message { peer, data: Some(write.data), len: write.len as usize, ..Message::default() };
            cx.io.completions.push(Completion::new(Operation::RemoteWrite, message, Buffer::default(), 0));
            cx.borrow_control().charge_sender(peer, ENTRY_OVERHEAD_BYTES);
        }
    }

    /// Resumes the requests that wait for sink keys or for capacity in a flow. Called after each burst of events.
    #[inline(always)]
    pub(crate) fn resume_requests(&mut self, tx: &mut TxContext) {
        if !self.shared.sink_waiters.is_empty() {
            self.resume_receives(tx);
        }
        if !self.shared.deferring_ports.is_empty() {
            self.submit_deferred(tx);
        }
    }

    #[cold]
    fn resume_receives(&mut self, tx: &mut TxContext) {
        while let Some(&(index, id)) = self.shared.sink_waiters.front() {
            if self.contains(index) {
                let (_, mut cx) = self.borrow(tx, index);
                if cx.io.requests.is_queued(id) && !try_send_clear_to_send(&mut cx, id.slot()) {
                    return;
                }
            }
            self.shared.sink_waiters.pop_front();
        }
    }

    #[cold]
    fn submit_deferred(&mut self, tx: &mut TxContext) {
        let mut deferring_ports = std::mem::take(&mut self.shared.deferring_ports);
        deferring_ports.retain(|index| {
            let (port, mut cx) = self.borrow(tx, *index);
            port.sender.submit_deferred(&mut cx)
        });
        self.shared.deferring_ports = deferring_ports;
    }

    /// Runs once in each keepalive interval.
    pub(crate) fn run_keepalive(&mut self, tx: &mut TxContext) {
        self.orphaned_records.retain(|_, records| {
            records.count_interval();
            !records.is_empty()
        });
        self.for_each_open(tx, PortState::run_keepalive);
    }

    /// Shuts down all ports after a device failure.
    pub(crate) fn handle_device_failure(&mut self, tx: &mut TxContext) {
        self.for_each_open(tx, |port, cx| port.shut_down(cx, Cause::DeviceLost));
    }
}
