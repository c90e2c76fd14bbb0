//! [`Port`] and its public calls.

use std::time::Duration;

use lanai_protocol::MacAddr;
use lanai_transport::record::Channel;
use lanai_transport::{AdmissionError, Cause, Service};

use super::address::PortAddr;
use super::batch::Batch;
use super::claim::Claim;
use super::completion::{Completion, DeliveryHook};
use super::context::PortContext;
use super::flows::{PortFlows, is_record_route};
use super::match_queue::queries::PostedReceive;
use super::matcher::{discard_message, fail_receive};
use super::message::{Envelope, Filter, Message, Priority};
use super::options::PortOptions;
use super::state::PortState;
use crate::adapter::handle::Adapter;
use crate::buffer::owned::Buffer;
use crate::error::{Error, PostError, PostResult, Result};
use crate::fault::Fault;
use crate::flow::route::Route;
use crate::flow::state::Flow;
use crate::ids::PortIndex;
use crate::memory::attributes::RemoteAddr;

/// A connectionless endpoint for tagged messages and RDMA.
///
/// Each post takes a `context`, which is returned in its [`Completion`]. Every call takes the adapter's lock and rings
/// the doorbell. A [`Batch`] does that once for many calls.
///
/// Dropping a port, also during a panic, waits for its sends, puts and gets for up to the peer timeout and at least
/// 10 s, and then cancels the remaining operations. [`close`](Self::close) takes a timeout and returns the result.
pub struct Port {
    adapter: Adapter,
    index: PortIndex,
    address: PortAddr,
    /// A copy of [`PortOptions::monitor_senders`] that needs no lock.
    monitors_senders: bool,
}

impl Adapter {
    /// Opens port `number` with the default options.
    ///
    /// # Errors
    /// As for [`open_port`](Self::open_port).
    pub fn port(&self, number: u16) -> Result<Port> {
        self.open_port(Some(number), PortOptions::default())
    }

    /// Opens port `number`, or with `None` a port with any free number.
    ///
    /// # Errors
    /// [`Error::InUse`] if port `number` is open or is [`PortAddr::OFFLOAD_PORT`], [`Error::TooMany`] if no number is
    /// free, and [`Error::DeviceLost`].
    pub fn open_port(&self, number: Option<u16>, options: PortOptions) -> Result<Port> {
        let state = &mut *self.lock();
        let (index, number) = state.ports.open(&mut state.tx, number, &options)?;
        let address = PortAddr { node: self.mac(), port: number };
        Ok(Port { adapter: self.clone(), index, address, monitors_senders: options.monitor_senders })
    }

    pub(crate) fn wait_for_any_port(
        &self,
        ports: &[&Port],
        timeout: Duration,
        mut should_return: impl FnMut() -> bool,
    ) -> Result<()> {
        for port in ports {
            self.check_same(&port.adapter, "the port")?;
        }
        self.wait("wait for a completion", timeout, |state| {
            let has_completion = |port: &&Port| !state.borrow_port(port.index).1.io.completions.is_empty();
            (ports.iter().any(has_completion) || should_return()).then_some(())
        })
    }
}

/// Posting.
impl Port {
    /// Returns the address that other ports send to.
    #[inline]
    pub fn address(&self) -> PortAddr {
        self.address
    }

    /// Returns the adapter that the port was opened on.
    #[inline]
    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    /// Starts a batch of calls.
    ///
    /// # Panics
    /// If the calling thread already holds a batch on this adapter.
    #[inline(always)]
    pub fn batch(&self) -> Batch<'_> {
        Batch::new(&self.adapter, self.index)
    }

    /// Posts a send of the bytes in `buffer`. A rendezvous send, such as any of more than
    /// [`MAX_EAGER`](super::MAX_EAGER) bytes, completes only after a receive has matched it.
    ///
    /// If the destination port has never responded, the transport waits up to 10 s for it to open.
    ///
    /// # Errors
    /// The error holds `buffer` and one of: [`Error::Full`] if no send token is free; [`Error::Invalid`] if the
    /// destination is a multicast address or the length exceeds [`MAX_LEN`](super::MAX_LEN); [`Error::Fault`] if this
    /// port is closed; [`Error::DeviceLost`].
    #[inline]
    pub fn send(&self, envelope: Envelope, buffer: Buffer, context: u64) -> PostResult {
        self.batch().send(envelope, buffer, context)
    }

    /// Posts a delivery-complete send, which completes once the bytes are in the buffer of the matching receive. An
    /// eager message that matches no receive completes once it is in the unexpected queue.
    ///
    /// # Errors
    /// As for [`send`](Self::send).
    pub fn send_confirmed(&self, envelope: Envelope, buffer: Buffer, context: u64) -> PostResult {
        self.batch().send_confirmed(envelope, buffer, context)
    }

    /// Sends a copy of `bytes` with no token and no completion. [`flush`](Self::flush) reports a loss.
    ///
    /// # Errors
    /// [`Error::Full`] if too many messages to the peer are queued, and otherwise as for [`send`](Self::send).
    #[inline(always)]
    pub fn inject(&self, envelope: Envelope, bytes: &[u8]) -> Result<()> {
        self.batch().inject(envelope, bytes)
    }

    /// Enables a failed [`Operation::Inject`](super::Operation::Inject) completion with `context` for each possible
    /// loss of injected messages. One completion represents all eager messages to one peer, or one rendezvous message.
    pub fn report_lost_injections(&self, context: u64) {
        self.with_state(|_, cx| cx.io.injections.set_loss_context(context));
    }

    pub(crate) fn install_delivery_hook(&self, hook: DeliveryHook) {
        self.with_state(|_, cx| cx.io.completions.set_delivery_hook(hook));
    }

    /// Posts a receive for the oldest message that `filter` matches, which may already have arrived.
    ///
    /// # Errors
    /// The error holds `buffer` and one of: [`Error::Full`] if no receive token is free; [`Error::Fault`] if this port
    /// is closed; [`Error::DeviceLost`].
    #[inline(always)]
    pub fn receive(&self, filter: Filter, buffer: Buffer, context: u64) -> PostResult {
        self.batch().receive(filter, buffer, context)
    }

    /// Cancels the oldest unmatched receive with `context`, which then completes with [`Cause::Cancelled`]. Returns
    /// whether there was such a receive.
    pub fn cancel(&self, context: u64) -> bool {
        self.batch().cancel(context)
    }

    /// Posts an RDMA write of the bytes in `buffer` to `remote`, in a region with the protection tag of the port `to`.
    /// The put is ordered with the messages of the same `priority`.
    ///
    /// # Errors
    /// As for [`send`](Self::send).
    pub fn put(
        &self,
        to: PortAddr,
        priority: Priority,
        buffer: Buffer,
        remote: RemoteAddr,
        context: u64,
    ) -> PostResult {
        self.batch().put(to, priority, buffer, remote, context)
    }

    /// Posts a [`put`](Self::put) that also gives the port `to` an
    /// [`Operation::RemoteWrite`](super::Operation::RemoteWrite) completion with `data`, once all bytes are in the
    /// region. A rejected put gives no such completion. When the put completes, the target has both the bytes and the
    /// completion. With an empty `buffer`, `remote` is not checked.
    ///
    /// # Errors
    /// As for [`send`](Self::send).
    pub fn put_with_data(
        &self,
        to: PortAddr,
        priority: Priority,
        buffer: Buffer,
        remote: RemoteAddr,
        data: u64,
        context: u64,
    ) -> PostResult {
        self.batch().put_with_data(to, priority, buffer, remote, data, context)
    }

    /// Posts an RDMA read that fills `buffer`, up to its length, from `remote`, in a region with the protection tag of
    /// the port `to`.
    ///
    /// # Errors
    /// As for [`send`](Self::send).
    pub fn get(
        &self,
        to: PortAddr,
        priority: Priority,
        buffer: Buffer,
        remote: RemoteAddr,
        context: u64,
    ) -> PostResult {
        self.batch().get(to, priority, buffer, remote, context)
    }
}

/// Completions and unexpected messages.
impl Port {
    /// Removes the oldest completion, if there is one.
    #[inline]
    pub fn poll(&self) -> Option<Completion> {
        self.batch().poll()
    }

    /// Waits for a completion, and removes the oldest one.
    ///
    /// # Errors
    /// [`Error::Timeout`] or [`Error::DeviceLost`].
    #[inline]
    pub fn wait(&self, timeout: Duration) -> Result<Completion> {
        self.wait_until("wait for a completion", timeout, |_, cx| cx.take_completion(0))
    }

    /// Waits for a completion for which `predicate` is true, and removes the oldest such one. The others stay queued
    /// for other threads. `predicate` runs under the adapter's lock.
    ///
    /// # Errors
    /// [`Error::Timeout`] or [`Error::DeviceLost`].
    pub fn wait_for(
        &self,
        timeout: Duration,
        mut predicate: impl FnMut(&Completion) -> bool,
    ) -> Result<Completion> {
        self.wait_until("wait for a completion", timeout, |_, cx| {
            cx.take_completion(cx.io.completions.find_position(&mut predicate)?)
        })
    }

    /// Returns the metadata of the oldest unexpected message that `filter` matches, without removing the message.
    pub fn peek(&self, filter: Filter) -> Option<Message> {
        self.poll_for(|port, _| port.matcher.peek(Channel::Application, &filter))
    }

    /// Takes the message that [`peek`](Self::peek) would return, so that no receive can match it.
    pub fn claim(&self, filter: Filter) -> Option<Claim> {
        self.poll_for(|port, cx| self.try_claim(port, cx, &filter))
    }

    /// Waits for a message that `filter` matches, and [`claim`](Self::claim)s it.
    ///
    /// # Errors
    /// [`Error::Fault`] if `filter` specifies a sender that is lost or this port is closed, [`Error::Timeout`], and
    /// [`Error::DeviceLost`].
    pub fn wait_claim(&self, filter: Filter, timeout: Duration) -> Result<Claim> {
        let monitored_sender = self.select_monitored_sender(&filter);
        self.wait_for_message(monitored_sender, timeout, |port, cx| self.try_claim(port, cx, &filter).map(Ok))
    }

    fn try_claim(&self, port: &mut PortState, cx: &mut PortContext<'_>, filter: &Filter) -> Option<Claim> {
        let entry = port.matcher.take_unexpected(cx, Channel::Application, filter)?;
        Some(Claim::new(&self.adapter, self.index, &mut port.matcher, entry))
    }

    /// Posts a receive for the message of `claim`. It acquires a receive token even if none is free. If `claim` is for
    /// a rendezvous message of another port, the receive completes with [`Cause::Cancelled`].
    ///
    /// # Errors
    /// The error holds `buffer`, and [`Error::Fault`] if this port is closed or [`Error::DeviceLost`].
    pub fn receive_claimed(&self, mut claim: Claim, buffer: Buffer, context: u64) -> PostResult {
        self.with_state(|port, cx| {
            if let Err(error) = cx.check_open() {
                return Err(PostError::new(error, buffer));
            }
            cx.io.completions.force_receive_token();
            match claim.take_message(&mut port.matcher) {
                Some(entry) => port.matcher.receive_message(cx, entry, buffer, context),
                None => {
                    let receive = PostedReceive { filter: Filter::ANY, context, buffer };
                    fail_receive(cx, receive, Cause::Cancelled);
                    cx.tx.wait.mark_changed();
                }
            }
            Ok(())
        })
    }

    /// Drops the message of `claim` without receiving its payload. Its send completes successfully.
    pub fn discard(&self, mut claim: Claim) {
        self.with_state(|port, cx| {
            if let Some(entry) = claim.take_message(&mut port.matcher) {
                discard_message(cx, entry);
            }
        });
    }

    /// Waits for a complete unexpected message of any length that `filter` matches. Posted receives match first.
    ///
    /// # Errors
    /// [`Error::Timeout`] consumes nothing: a message that is still arriving continues to arrive, and keeps its
    /// position for later calls. [`Error::Fault`] if the message is lost, or as for [`wait_claim`](Self::wait_claim).
    pub fn receive_vec(&self, filter: Filter, timeout: Duration) -> Result<(Message, Vec<u8>)> {
        self.wait_for_message(self.select_monitored_sender(&filter), timeout, |port, cx| {
            port.matcher.take_complete_message(cx, Channel::Application, &filter)
        })
    }

    fn select_monitored_sender(&self, filter: &Filter) -> Option<PortAddr> {
        filter.from.filter(|_| self.monitors_senders)
    }

    /// Waits until `take_message` returns a result, the port closes, or `monitored_sender` is lost.
    pub(super) fn wait_for_message<T>(
        &self,
        monitored_sender: Option<PortAddr>,
        timeout: Duration,
        mut take_message: impl FnMut(&mut PortState, &mut PortContext<'_>) -> Option<Result<T>>,
    ) -> Result<T> {
        let mut waiter = None;
        let result = self.wait_until("wait for a matching message", timeout, |port, cx| {
            if let Some(result) = take_message(port, cx) {
                return Some(result);
            }
            if let Err(error) = cx.check_open() {
                return Some(Err(error));
            }
            let sender = monitored_sender?;
            let waiter = waiter.get_or_insert_with(|| port.monitor.add_waiter(sender));
            let cause = port.monitor.take_failure(waiter)?;
            Some(Err(Fault { peer: sender.node, cause }.into()))
        });
        if let Some(waiter) = waiter {
            self.with_state(|port, _| port.monitor.remove_waiter(waiter));
        }
        result?
    }

    /// Calls `body` under the adapter's lock.
    #[inline(always)]
    pub(super) fn with_state<T>(&self, body: impl FnOnce(&mut PortState, &mut PortContext<'_>) -> T) -> T {
        let mut state = self.adapter.lock();
        let (port, mut cx) = state.borrow_port(self.index);
        body(port, &mut cx)
    }

    /// Returns the value of `try_get` now, or after one burst of events.
    pub(super) fn poll_for<T>(
        &self,
        mut try_get: impl FnMut(&mut PortState, &mut PortContext<'_>) -> Option<T>,
    ) -> Option<T> {
        self.adapter.lock().poll_for(|state| {
            let (port, mut cx) = state.borrow_port(self.index);
            try_get(port, &mut cx)
        })
    }

    /// Waits until `try_get` returns a value.
    #[inline(always)]
    fn wait_until<T>(
        &self,
        operation: &'static str,
        timeout: Duration,
        mut try_get: impl FnMut(&mut PortState, &mut PortContext<'_>) -> Option<T>,
    ) -> Result<T> {
        self.adapter.wait(operation, timeout, |state| {
            let (port, mut cx) = state.borrow_port(self.index);
            try_get(port, &mut cx)
        })
    }
}

/// Quality of service.
impl Port {
    /// Changes the traffic class, weight and rate limit of all current and future flows with `priority`.
    pub fn set_service(&self, priority: Priority, service: Service) {
        self.with_state(|_, cx| cx.io.flows.set_service(cx.tx, priority, service));
    }

    /// Reserves `bytes_per_second` for puts and eager messages to `peer` at `priority`, as
    /// [`Vi::reserve`](crate::Vi::reserve) does. The reservation ends when the port closes or loses the peer.
    ///
    /// # Errors
    /// [`Error::NotAdmitted`] unless every link on the route has the capacity, and [`Error::Fault`] if the port is
    /// closed.
    pub fn reserve(&self, peer: PortAddr, priority: Priority, bytes_per_second: u64) -> Result<()> {
        self.reserve_on_route(bytes_per_second, |flows| flows.record_route(peer, priority))
    }

    /// Reserves `bytes_per_second` for rendezvous payloads at `priority`, which share one flow for all ports of `node`.
    ///
    /// # Errors
    /// As for [`reserve`](Self::reserve).
    pub fn reserve_long(&self, node: MacAddr, priority: Priority, bytes_per_second: u64) -> Result<()> {
        self.reserve_on_route(bytes_per_second, |flows| flows.payload_route(node, priority))
    }

    fn reserve_on_route(
        &self,
        bytes_per_second: u64,
        build_route: impl Fn(&PortFlows) -> Route,
    ) -> Result<()> {
        let mut requested_flow = None;
        self.adapter.reserve_rate(bytes_per_second, |state| {
            let (_, cx) = state.borrow_port(self.index);
            cx.check_open()?;
            let route = build_route(&cx.io.flows);
            let flow = *requested_flow.get_or_insert_with(|| cx.io.flows.find_or_open(cx.tx, route).id);
            if cx.tx.flows.find(&route) != Some(flow) {
                return Err(Error::NotAdmitted(Box::new(AdmissionError::FlowFailed)));
            }
            Ok(flow)
        })
    }
}

/// Flushing and closing.
impl Port {
    /// Waits until all injected messages and eager sends have arrived. An injected rendezvous message arrives when it
    /// is received.
    ///
    /// # Errors
    /// [`Error::Fault`] if any such message may have been lost since the last call, [`Error::Timeout`], and
    /// [`Error::DeviceLost`].
    pub fn flush(&self, timeout: Duration) -> Result<()> {
        self.wait_until_drained(timeout, |cx| cx.io.injections.is_idle(), Flow::has_outstanding_data)
    }

    /// Waits up to `timeout` for injected messages only, and then cancels all other operations. On return the NIC has
    /// released every buffer, and each posted operation has its completion. Later posts fail.
    ///
    /// # Errors
    /// As for [`flush`](Self::flush). The port is closed in any case.
    pub fn close(&self, timeout: Duration) -> Result<()> {
        let result = self.wait_until_drained(
            timeout,
            |cx| cx.io.injections.is_idle() && !cx.io.control.has_unacked_confirmations(),
            Flow::has_outstanding_loss_reports,
        );
        self.shut_down();
        result
    }

    /// Waits until `is_drained` is true and `is_busy` is false for each record flow, and then reports any loss.
    fn wait_until_drained(
        &self,
        timeout: Duration,
        is_drained: fn(&PortContext<'_>) -> bool,
        is_busy: fn(&Flow) -> bool,
    ) -> Result<()> {
        let loss = self.wait_until("flush", timeout, |_, cx| {
            let is_busy_record_flow = |flow: &Flow| is_record_route(&flow.route()) && is_busy(flow);
            let is_done =
                is_drained(cx) && !cx.tx.flows.iter_from(cx.io.flows.endpoint()).any(is_busy_record_flow);
            is_done.then(|| cx.io.injections.take_unflushed_loss())
        })?;
        loss.map_or(Ok(()), |fault| Err(fault.into()))
    }

    /// Cancels all operations, and waits until the engine holds no flow or sink buffer of the port.
    pub(crate) fn shut_down(&self) {
        self.with_state(|port, cx| port.shut_down(cx, Cause::Cancelled));
        self.adapter.wait_for_engine(|state| {
            let (_, cx) = state.borrow_port(self.index);
            cx.io.requests.is_idle() && !cx.io.flows.has_flows()
        });
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        if self.adapter.is_inherited() {
            return;
        }
        let result = self.wait_until_drained(
            self.adapter.options().linger_timeout(),
            |cx| cx.io.requests.is_idle() && !cx.io.control.has_unacked_confirmations(),
            Flow::has_outstanding_data,
        );
        match result {
            Err(error @ Error::Timeout { .. }) => {
                log::warn!("closing port {} with undelivered messages: {error}", self.address)
            }
            Err(error) => log::debug!("closing port {}: {error}", self.address),
            Ok(()) => {}
        }
        self.shut_down();
        // The port's buffers are dropped after the lock is released, since a buffer's owner may use the adapter.
        let _removed_port = self.adapter.lock().ports.remove(self.index, self.address.port);
    }
}
