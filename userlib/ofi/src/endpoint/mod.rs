//! An endpoint: posting operations on its port, and moving their completions to its queues.
//!
//! The lock order is: a completion queue's endpoint list, `claims`, the port's batch, a completion queue's entries.

mod bindings;
mod completions;
mod operations;
mod request;
mod tracked_port;

use std::sync::Mutex;
use std::time::{Duration, Instant};

pub(crate) use bindings::{Bindings, Direction};
use completions::CompletionReporter;
use lanai_hal::lock_mutex;
use lanai_userlib::port::{Batch, Claim, Completion, MAX_EAGER, MAX_LEN, Operation};
use lanai_userlib::provider::PortBatchExt;
use lanai_userlib::{
    Buffer, Envelope, Error, Filter, MacAddr, MemoryHandle, Message, Port, PortOptions, PostError, Priority,
    RemoteAddr,
};
use operations::{OperationId, OperationTable, PendingOperation};
use request::to_context_id;
pub(crate) use request::{MessageKind, Request};
use rustc_hash::FxHashMap;
use tracked_port::{PostState, TrackedPort};

use crate::av::FI_ADDR_UNSPEC;
use crate::buffers::{PostedMemory, UserMemory};
use crate::domain::Domain;
use crate::entries::{EntryWriter, ErrorDetails};
use crate::error::{Errno, Result, check_flags, log_failure, reject_argument};
use crate::ffi::Context;
use crate::hints::{Hints, hint, parse_traffic_class};
use crate::limits::{DEFAULT_TX_QUEUE_SIZE, OPERATION_FLAGS};
use crate::sys::*;

/// The time for which `fi_close` waits for injected data, whose delivery the application cannot wait for.
const INJECT_LINGER: Duration = Duration::from_secs(10);
/// The time for which `fi_close` waits for other eager messages that are in flight.
const SEND_LINGER: Duration = Duration::from_secs(1);

pub(crate) struct Endpoint {
    port: TrackedPort,
    bindings: Bindings,
    caps: u64,
    /// The context of error entries whose operation has none.
    context: Context,
    tx_queue_size: usize,
    /// The messages that `FI_PEEK | FI_CLAIM` has claimed, by context.
    claims: Mutex<FxHashMap<Context, Claim>>,
}

#[inline(always)]
fn check_length(len: usize, is_inject: bool) -> Result {
    let max_len = if is_inject { MAX_EAGER } else { MAX_LEN };
    if len > max_len {
        let reason = format_args!("the length is {len} bytes; expected at most {max_len}");
        return Err(log_failure(libc::EMSGSIZE, reason));
    }
    Ok(())
}

/// Inserts `operation` into the operation table, and returns its ID and the buffer to post.
#[inline(always)]
fn track_operation(
    state: &mut PostState,
    operation: PendingOperation,
    memory: PostedMemory,
) -> (OperationId, Buffer) {
    let (buffer, is_in_place, scatter_list) = match memory {
        PostedMemory::InPlace(buffer) => (buffer.into_buffer(&mut state.buffers), true, None),
        PostedMemory::Bounce(buffer, scatter_list) => (buffer, false, scatter_list),
    };
    (state.operations.insert(PendingOperation { is_in_place, scatter_list, ..operation }), buffer)
}

impl Endpoint {
    pub(crate) fn open(domain: &Domain, hints: Hints<'_>, context: Context) -> Result<Endpoint> {
        let source = hints.validate().and_then(|()| hints.source_address()).map_err(|_| Errno::INVALID)?;
        let (source, adapter) = (source.unwrap_or_default(), domain.adapter());
        if source.node != MacAddr::default() && source.node != adapter.mac() {
            let reason = format_args!(
                "the source address is {}; {} has {}",
                source.node,
                domain.name(),
                adapter.mac()
            );
            return Err(log_failure(libc::EADDRNOTAVAIL, reason));
        }
        let tclasses = [hint!(hints.tx_attr.tclass), hint!(hints.domain_attr.tclass), domain.traffic_class()];
        let tclass = tclasses.into_iter().find(|tclass| *tclass != FI_TC_UNSPEC).unwrap_or(FI_TC_UNSPEC);
        let caps = hints.resolve_caps(true);
        let is_rma_target = caps & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0;
        let options = PortOptions {
            // A new protection tag matches no region, so it denies all remote access.
            tag: if is_rma_target { domain.protection_tag() } else { adapter.allocate_protection_tag() },
            send_tokens: PortOptions::UNLIMITED,
            receive_tokens: PortOptions::UNLIMITED,
            low: parse_traffic_class(tclass)?.into(),
            ..PortOptions::default()
        };
        let port = adapter.open_port(Some(source.port).filter(|number| *number != 0), options)?;
        // These completions are identified by `Operation::Inject`, so the context argument is unused.
        port.report_lost_injections(0);
        let bindings = Bindings::default();
        bindings.set_default_flags(Direction::Transmit, hint!(hints.tx_attr.op_flags))?;
        bindings.set_default_flags(Direction::Receive, hint!(hints.rx_attr.op_flags))?;
        Ok(Endpoint {
            port: TrackedPort::new(port),
            bindings,
            caps,
            context,
            tx_queue_size: DEFAULT_TX_QUEUE_SIZE.max(hint!(hints.tx_attr.size)),
            claims: Mutex::default(),
        })
    }

    #[inline(always)]
    pub(crate) fn port(&self) -> &Port {
        self.port.port()
    }

    #[inline(always)]
    pub(crate) fn bindings(&self) -> &Bindings {
        &self.bindings
    }

    pub(crate) fn enable(&self) -> Result {
        self.bindings.enable(self.caps)
    }

    /// Describes an operation whose completion entry has `flags`.
    #[inline(always)]
    fn describe_operation(&self, request: &Request, flags: u64) -> Result<PendingOperation> {
        let direction = if flags & FI_RECV == 0 { Direction::Transmit } else { Direction::Receive };
        let reports_success = request.context.is_some()
            && (!self.bindings.queue(direction)?.is_selective || request.has_flag(FI_COMPLETION));
        // Other sends and receives wait for the peer's application, so a limit on them could cause a deadlock.
        let is_limited = flags & FI_RMA != 0 || (flags & FI_SEND != 0 && request.has_flag(FI_INJECT));
        let context = request.context.unwrap_or(self.context);
        Ok(PendingOperation { context, flags, reports_success, is_limited, ..PendingOperation::default() })
    }

    /// Inserts `operation` into the operation table, and calls `post` with its buffer and ID. The port is locked for
    /// both steps, so a cancellation finds a receive in the table and on the port, or in neither.
    #[inline(always)]
    fn post_operation(
        &self,
        operation: PendingOperation,
        memory: PostedMemory,
        post: impl FnOnce(&mut Batch<'_>, Buffer, OperationId) -> std::result::Result<(), Box<PostError>>,
    ) -> Result {
        let mut port = self.port.lock();
        let state = port.state();
        if operation.is_limited && state.operations.limited_count() >= self.tx_queue_size {
            drop(port);
            return Err(self.handle_full_queue());
        }
        // A program that requests no completion entries need not read its queue.
        let must_reap = !operation.is_limited && state.operations.len() >= self.tx_queue_size;
        let (id, buffer) = track_operation(state, operation, memory);
        if let Err(error) = post(port.batch(), buffer, id) {
            port.state().operations.remove(id);
            drop(port);
            return Err(error.into());
        }
        drop(port);
        if must_reap {
            std::hint::cold_path();
            self.poll_completions(false);
        }
        Ok(())
    }

    /// Reaps completed operations, unless at least `tx_queue_size` entries are unread, and returns `FI_EAGAIN`.
    #[cold]
    fn handle_full_queue(&self) -> Errno {
        let unread_count = self.bindings.queue(Direction::Transmit).map_or(0, |queue| queue.entries.len());
        if unread_count < self.tx_queue_size {
            self.poll_completions(true);
        }
        Errno::AGAIN
    }

    #[inline(always)]
    fn build_envelope(
        &self,
        kind: MessageKind,
        tag: u64,
        peer: fi_addr_t,
        data: Option<u64>,
    ) -> Result<Envelope> {
        let destination = self.bindings.av()?.resolve(peer)?;
        Ok(Envelope { context_id: to_context_id(kind), data, ..Envelope::new(destination, tag) })
    }

    #[inline(always)]
    fn build_filter(&self, kind: MessageKind, tag: u64, ignore: u64, peer: fi_addr_t) -> Result<Filter> {
        let av = self.bindings.av()?;
        let is_directed = self.caps & FI_DIRECTED_RECV != 0 && peer != FI_ADDR_UNSPEC;
        let from = if is_directed { Some(av.resolve(peer)?) } else { None };
        Ok(Filter { from, tag, ignore, context_id: to_context_id(kind) })
    }

    #[inline(always)]
    pub(crate) fn inject_message(
        &self,
        kind: MessageKind,
        tag: u64,
        peer: fi_addr_t,
        data: Option<u64>,
        bytes: &[u8],
    ) -> Result {
        check_length(bytes.len(), true)?;
        Ok(self.port().inject(self.build_envelope(kind, tag, peer, data)?, bytes)?)
    }

    #[inline(always)]
    pub(crate) fn post_send(
        &self,
        kind: MessageKind,
        tag: u64,
        request: Request,
        memory: UserMemory,
    ) -> Result {
        check_flags(request.flags, OPERATION_FLAGS)?;
        check_length(memory.len(), request.has_flag(FI_INJECT))?;
        let envelope = self.build_envelope(kind, tag, request.peer, request.remote_data())?;
        let operation = self.describe_operation(&request, kind | FI_SEND)?;
        let memory = memory.into_source(request.has_flag(FI_INJECT));
        self.post_operation(operation, memory, |batch, buffer, id| {
            if request.has_flag(FI_DELIVERY_COMPLETE) {
                batch.send_confirmed(envelope, buffer, id)
            } else {
                batch.send(envelope, buffer, id)
            }
        })
    }

    #[inline(always)]
    pub(crate) fn post_receive(
        &self,
        kind: MessageKind,
        tag: u64,
        ignore: u64,
        request: Request,
        memory: UserMemory,
    ) -> Result {
        check_flags(request.flags, OPERATION_FLAGS)?;
        let filter = self.build_filter(kind, tag, ignore, request.peer)?;
        let operation = self.describe_operation(&request, kind | FI_RECV)?;
        self.post_operation(operation, memory.into_destination(), |batch, buffer, id| {
            batch.receive(filter, buffer, id)
        })
    }

    /// Posts an RMA operation. `access` is `FI_READ` or `FI_WRITE`.
    pub(crate) fn post_rma(
        &self,
        access: u64,
        request: Request,
        memory: UserMemory,
        address: u64,
        key: u64,
    ) -> Result {
        let peer = self.bindings.av()?.resolve(request.peer)?;
        let is_inject = access == FI_WRITE && request.has_flag(FI_INJECT);
        check_flags(request.flags, OPERATION_FLAGS)?;
        check_length(memory.len(), is_inject)?;
        // No region has the key 0, so the target rejects a key above 32 bits like any other invalid key.
        let remote = RemoteAddr { address, handle: MemoryHandle(key.try_into().unwrap_or(0)) };
        let operation = self.describe_operation(&request, FI_RMA | access)?;
        let memory =
            if access == FI_READ { memory.into_destination() } else { memory.into_source(is_inject) };
        self.post_operation(operation, memory, |batch, buffer, id| match request.remote_data() {
            _ if access == FI_READ => batch.get(peer, Priority::Low, buffer, remote, id),
            Some(data) => batch.put_with_data(peer, Priority::Low, buffer, remote, data, id),
            None => batch.put(peer, Priority::Low, buffer, remote, id),
        })
    }

    /// Searches the unexpected tagged messages. With `FI_CLAIM` or `FI_DISCARD`, also removes the match.
    pub(crate) fn peek_message(&self, tag: u64, ignore: u64, request: Request) -> Result {
        check_flags(request.flags, OPERATION_FLAGS | FI_PEEK | FI_CLAIM | FI_DISCARD)?;
        let filter = self.build_filter(FI_TAGGED, tag, ignore, request.peer)?;
        let context = request.context.unwrap_or(0);
        // Checked first, so that no message is claimed if the result cannot be reported.
        self.bindings.queue(Direction::Receive)?;
        let message = match request.flags & (FI_CLAIM | FI_DISCARD) {
            0 => self.port().peek(filter),
            FI_CLAIM => self.claim_message(filter, context)?,
            _ => self.port().claim(filter).map(|claim| self.discard_message(claim)),
        };
        match message {
            Some(message) => self.report_peek(context, &message, None),
            None => {
                self.report_peek(context, &Message { tag, ..Message::default() }, Some(Errno(libc::ENOMSG)))
            }
        }
    }

    /// Reserves the oldest message that matches `filter` for a later receive with `context`.
    fn claim_message(&self, filter: Filter, context: Context) -> Result<Option<Message>> {
        let mut claims = lock_mutex(&self.claims);
        if context == 0 || claims.contains_key(&context) {
            return Err(reject_argument("FI_CLAIM needs a non-null context that has no claimed message"));
        }
        Ok(self.port().claim(filter).map(|claim| *claims.entry(context).or_insert(claim).message()))
    }

    fn discard_message(&self, claim: Claim) -> Message {
        let message = *claim.message();
        self.port().discard(claim);
        message
    }

    fn report_peek(&self, context: Context, message: &Message, error: Option<Errno>) -> Result {
        let queue = &self.bindings.queue(Direction::Receive)?.entries;
        let reporter = CompletionReporter::new(&self.bindings, self.caps);
        let entry = reporter.build_entry(context, FI_TAGGED | FI_RECV, message);
        match error.map(|errno| ErrorDetails { errno, cause: None, overflow_len: 0 }) {
            None => EntryWriter::default().push_success(queue, entry),
            Some(details) => EntryWriter::default().push_error(queue, entry, details),
        }
        queue.wake_waiters(self.port().adapter());
        Ok(())
    }

    /// Receives or discards the message that a peek with the same context has claimed.
    pub(crate) fn receive_claimed(&self, request: Request, memory: UserMemory) -> Result {
        check_flags(request.flags, OPERATION_FLAGS | FI_CLAIM | FI_DISCARD)?;
        let context = request.context.unwrap_or(0);
        let Some(claim) = lock_mutex(&self.claims).remove(&context) else {
            return Err(reject_argument(format_args!("context {context:#x} has no claimed message")));
        };
        if request.has_flag(FI_DISCARD) {
            return self.report_peek(context, &self.discard_message(claim), None);
        }
        let operation = self.describe_operation(&request, FI_TAGGED | FI_RECV)?;
        let memory = memory.into_destination();
        let (id, buffer) = track_operation(self.port.lock().state(), operation, memory);
        self.port().receive_claimed(claim, buffer, id).map_err(|error| {
            self.port.lock().state().operations.remove(id);
            error.into()
        })
    }

    /// Cancels one unmatched receive with `context`, if there is one.
    pub(crate) fn cancel_receive(&self, context: Context) {
        let mut port = self.port.lock();
        while let Some(id) = port.state().operations.next_cancel_candidate(context) {
            if port.batch().cancel(id) {
                return;
            }
        }
    }

    /// Removes the operation of `completion` from `table`. Builds one for a lost `fi_inject` message or a peer's write,
    /// which are not in `table`.
    #[inline(always)]
    fn take_operation(
        &self,
        table: &mut OperationTable,
        completion: &Completion,
    ) -> Option<PendingOperation> {
        let (context, flags) = match completion.operation {
            Operation::Inject => (self.context, FI_SEND),
            Operation::RemoteWrite if self.caps & FI_REMOTE_WRITE == 0 => return None,
            Operation::RemoteWrite => (0, FI_RMA | FI_REMOTE_WRITE),
            _ => return Some(table.remove(completion.context)),
        };
        Some(PendingOperation { context, flags, reports_success: true, ..PendingOperation::default() })
    }

    /// Moves the port's completions to the completion queues. The port stays locked, so a blocked reader finds
    /// each completion on the port or in a queue.
    pub(crate) fn poll_completions(&self, may_yield: bool) {
        let mut port = self.port.lock();
        let mut next_completion = port.batch().poll();
        if !may_yield {
            port.batch().skip_backoff();
        }
        let mut reporter = CompletionReporter::new(&self.bindings, self.caps);
        while let Some(completion) = next_completion {
            let state = port.state();
            if let Some(operation) = self.take_operation(&mut state.operations, &completion) {
                let is_in_place = operation.is_in_place;
                reporter.report_completion(operation, &completion);
                if is_in_place {
                    state.buffers.recycle(completion.buffer);
                }
            }
            next_completion = port.batch().take_completion();
        }
        port.state().operations.shrink_if_idle();
    }

    /// Waits for injected data, then discards all other operations without reporting them and releases their memory.
    pub(crate) fn close(&self) {
        let deadline = Instant::now() + INJECT_LINGER;
        let flush_error =
            self.port().flush(SEND_LINGER).err().filter(|error| !matches!(error, Error::Timeout { .. }));
        let drain_error = self.drain_unreported(deadline).err();
        let close_error = self.port().close(deadline.saturating_duration_since(Instant::now())).err();
        if let Some(error) = drain_error.or(close_error).or(flush_error) {
            log::warn!(
                "endpoint {} closed with data that may be undelivered: {error}",
                self.port().address()
            );
        }
    }

    /// Waits for the writes and copied sends that generate no completion entry, such as `fi_inject_write`.
    fn drain_unreported(&self, deadline: Instant) -> lanai_userlib::Result<()> {
        let is_unreported = |operation: &PendingOperation| operation.is_limited && !operation.reports_success;
        let mut remaining_count =
            self.port.lock().state().operations.iter().filter(|operation| is_unreported(operation)).count();
        let mut result = Ok(());
        while remaining_count != 0 {
            let completion = self.port().wait(deadline.saturating_duration_since(Instant::now()))?;
            let operation = self.take_operation(&mut self.port.lock().state().operations, &completion);
            if operation.as_ref().is_some_and(is_unreported) {
                remaining_count -= 1;
                result = result.and(completion.result);
            }
        }
        Ok(result?)
    }
}
