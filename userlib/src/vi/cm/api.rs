//! The public calls that connect VIs, as client and server or as peers.

use std::time::Duration;

use lanai_protocol::Deadline;
use lanai_transport::Cause;
use lanai_transport::cm::{CmMessageKind, MAX_DISCRIMINATOR};

use super::message::{RemoteVi, send_rejection};
use crate::adapter::handle::Adapter;
use crate::adapter::progress::KEEPALIVE_INTERVAL;
use crate::adapter::shared::AdapterGuard;
use crate::error::{Error, Result, check_range};
use crate::fault::Fault;
use crate::vi::api::Vi;
use crate::vi::attributes::{Discriminator, State, ViAddr, ViAttributes};
use crate::vi::connection::{ConnectAttempt, PEER_CONNECT_OPERATION};

/// Queues the connection requests for one discriminator. When it is dropped, queued requests fail with
/// [`Error::NoMatch`].
pub struct Listener {
    adapter: Adapter,
    discriminator: Discriminator,
}

/// A client's connection request. Dropping it before it has been accepted rejects it.
pub struct ConnectRequest {
    adapter: Adapter,
    client: RemoteVi,
    is_accepted: bool,
}

fn validate_discriminator(discriminator: &Discriminator) -> Result<()> {
    check_range("discriminator length", discriminator.0.len(), 0..=MAX_DISCRIMINATOR)
}

impl Adapter {
    /// Starts to queue connection requests for `discriminator`.
    ///
    /// # Errors
    /// [`Error::Invalid`] if `discriminator` is longer than [`MAX_DISCRIMINATOR`], and [`Error::InUse`] if it already
    /// has a listener.
    pub fn listen(&self, discriminator: impl Into<Discriminator>) -> Result<Listener> {
        let discriminator = discriminator.into();
        validate_discriminator(&discriminator)?;
        self.lock().connections.add_listener(discriminator.clone())?;
        Ok(Listener { adapter: self.clone(), discriminator })
    }
}

impl Listener {
    /// Returns the address that clients pass to [`Vi::connect`].
    pub fn address(&self) -> ViAddr {
        ViAddr { node: self.adapter.mac(), discriminator: self.discriminator.clone() }
    }

    /// Waits for the next connection request.
    ///
    /// # Errors
    /// [`Error::Timeout`] or [`Error::DeviceLost`].
    pub fn wait(&self, timeout: Duration) -> Result<ConnectRequest> {
        let client = self.adapter.wait("wait for a connection request", timeout, |state| {
            state.connections.take_request(&self.discriminator)
        })?;
        Ok(ConnectRequest { adapter: self.adapter.clone(), client, is_accepted: false })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.adapter.is_inherited() {
            let state = &mut *self.adapter.lock();
            state.connections.remove_listener(&mut state.tx, &self.discriminator);
        }
    }
}

impl ConnectRequest {
    /// Returns the client's address.
    pub fn client(&self) -> &ViAddr {
        &self.client.address
    }

    /// Returns the reliability, maximum message length, traffic class and RDMA permissions of the client's VI.
    pub fn attributes(&self) -> ViAttributes {
        self.client.attributes
    }

    /// Connects the idle `vi` to the client. After an error, the request can still be accepted or rejected.
    ///
    /// # Errors
    /// [`Error::Mismatch`] if the attributes of the two VIs are incompatible, [`Error::State`] if `vi` is not idle,
    /// [`Error::Invalid`] if the request is already accepted or `vi` belongs to another adapter, and
    /// [`Error::DeviceLost`].
    pub fn accept(&mut self, vi: &Vi) -> Result<()> {
        if self.is_accepted {
            return Err(Error::invalid("the connection request", "already accepted", "a pending request"));
        }
        self.adapter.check_same(vi.adapter(), "the VI")?;
        let mut state = vi.lock_idle()?;
        let (vi, mut cx) = state.borrow_vi(vi.index());
        if let Some(mismatch) = vi.connection().attributes().find_mismatch(&self.client.attributes) {
            return Err(Error::Mismatch(mismatch));
        }
        vi.bind(&mut cx, self.client.address.node);
        vi.connection_mut().accept(cx.tx, &self.client);
        self.is_accepted = true;
        vi.connection_mut().take_attempt_result().unwrap_or(Ok(()))
    }

    /// Rejects the request. The client's call fails with [`Error::Rejected`].
    pub fn reject(self) {}
}

impl Drop for ConnectRequest {
    fn drop(&mut self) {
        if !self.is_accepted && !self.adapter.is_inherited() {
            let RemoteVi { address, endpoint, .. } = &self.client;
            send_rejection(&mut self.adapter.lock().tx, address.node, CmMessageKind::Reject, *endpoint);
        }
    }
}

impl Vi {
    /// Connects to the [`Listener`] at `server`, with `local` as this VI's discriminator. After an error the VI is
    /// idle.
    ///
    /// # Errors
    /// [`Error::NoMatch`], without waiting, if `server` has no listener; [`Error::Rejected`]; [`Error::Timeout`];
    /// [`Error::Fault`] if the node is unreachable; and the errors of [`start_peer_connect`](Self::start_peer_connect).
    pub fn connect(&self, local: impl Into<Discriminator>, server: &ViAddr, timeout: Duration) -> Result<()> {
        let local = local.into();
        let try_connect = || {
            self.start_attempt(&local, server, ConnectAttempt::Client)?;
            self.wait_for_attempt("connect", timeout, timeout)
        };
        match try_connect() {
            // The request used a flow to an earlier process at that address.
            Err(Error::Fault(Fault { cause: Cause::PeerGone, .. })) => try_connect(),
            result => result,
        }
    }

    /// Connects to the VI that makes the same call with the two discriminators swapped. The calls may come in either
    /// order.
    ///
    /// # Errors
    /// As for [`start_peer_connect`](Self::start_peer_connect) and [`wait_peer_connect`](Self::wait_peer_connect).
    pub fn connect_peer(
        &self,
        local: impl Into<Discriminator>,
        peer: &ViAddr,
        timeout: Duration,
    ) -> Result<()> {
        self.start_peer_connect(local, peer, timeout)?;
        self.wait_peer_connect()
    }

    /// Connects to `other`, a VI of this process on any adapter.
    ///
    /// # Errors
    /// As for [`connect_peer`](Self::connect_peer).
    pub fn connect_local(&self, other: &Vi, timeout: Duration) -> Result<()> {
        let build_address = |vi: &Vi| ViAddr::new(vi.adapter().mac(), &format!("local {}", vi.index().0));
        let (local, remote) = (build_address(self), build_address(other));
        self.start_peer_connect(local.discriminator.clone(), &remote, timeout)?;
        other.connect_peer(remote.discriminator, &local, timeout).inspect_err(|_| self.disconnect())?;
        self.wait_peer_connect()
    }

    /// Starts [`connect_peer`](Self::connect_peer) without blocking.
    ///
    /// # Errors
    /// [`Error::Invalid`] if a discriminator is too long or the node address is multicast, [`Error::State`] if the VI
    /// is not idle, and [`Error::DeviceLost`].
    pub fn start_peer_connect(
        &self,
        local: impl Into<Discriminator>,
        peer: &ViAddr,
        timeout: Duration,
    ) -> Result<()> {
        let local = local.into();
        // The progress thread checks the deadline in each keepalive interval, even if the caller never does.
        let deadline =
            Deadline::new(self.adapter().runtime().now(), timeout).with_check_interval(KEEPALIVE_INTERVAL);
        let remote = peer.discriminator.clone();
        let attempt = ConnectAttempt::Peer { local: local.clone(), remote, deadline, timeout };
        self.start_attempt(&local, peer, attempt)
    }

    /// Returns the result of [`start_peer_connect`](Self::start_peer_connect), or `None` while it is in progress.
    pub fn poll_peer_connect(&self) -> Option<Result<()>> {
        let now = self.adapter().runtime().now();
        let mut state = self.adapter().lock();
        state.poll_with_backoff();
        let (vi, mut cx) = state.borrow_vi(self.index());
        vi.expire_attempt(&mut cx, now);
        vi.connection_mut().take_attempt_result()
    }

    /// Waits for the result of [`start_peer_connect`](Self::start_peer_connect).
    ///
    /// # Errors
    /// [`Error::Mismatch`] if the attributes of the two VIs are incompatible, [`Error::Timeout`], [`Error::State`] if
    /// no attempt was started, and [`Error::DeviceLost`].
    pub fn wait_peer_connect(&self) -> Result<()> {
        let mut state = self.adapter().lock();
        let (vi, mut cx) = state.borrow_vi(self.index());
        vi.expire_attempt(&mut cx, self.adapter().runtime().now());
        let (remaining_time, timeout) = match *vi.connection().attempt() {
            ConnectAttempt::Peer { deadline, timeout, .. } => (deadline.remaining(), timeout),
            _ => (Duration::ZERO, Duration::ZERO),
        };
        drop(state);
        self.wait_for_attempt(PEER_CONNECT_OPERATION, remaining_time, timeout)
    }

    /// Returns the reliability, maximum message length, traffic class and RDMA permissions of the peer of the current
    /// or last connection.
    pub fn remote_attributes(&self) -> Option<ViAttributes> {
        self.adapter().lock().vis.get(self.index()).connection().remote_attributes()
    }

    /// Locks the adapter once the VI's last teardown has finished. Fails unless the VI is idle.
    fn lock_idle(&self) -> Result<AdapterGuard<'_>> {
        self.wait_until_released();
        let state = self.adapter().lock();
        state.tx.channel.check_device()?;
        let vi = state.vis.get(self.index());
        if vi.connection().state() != State::Idle || !vi.is_released() {
            return Err(Error::State(vi.connection().state()));
        }
        Ok(state)
    }

    fn start_attempt(&self, local: &Discriminator, remote: &ViAddr, attempt: ConnectAttempt) -> Result<()> {
        validate_discriminator(local)?;
        validate_discriminator(&remote.discriminator)?;
        if remote.node.is_multicast() {
            return Err(Error::multicast_destination(remote.node));
        }
        let mut state = self.lock_idle()?;
        let (vi, mut cx) = state.borrow_vi(self.index());
        vi.bind(&mut cx, remote.node);
        vi.connection_mut().start_attempt(cx.tx, local, &remote.discriminator, attempt);
        Ok(())
    }

    /// Waits up to `remaining_time` for the attempt's result, and then aborts it. The error reports `timeout`.
    fn wait_for_attempt(
        &self,
        operation: &'static str,
        remaining_time: Duration,
        timeout: Duration,
    ) -> Result<()> {
        let adapter = self.adapter();
        let result = adapter.wait(operation, remaining_time, |state| {
            state.borrow_vi(self.index()).0.connection_mut().take_attempt_result()
        });
        result.unwrap_or_else(|error| {
            let mut state = adapter.lock();
            let (vi, mut cx) = state.borrow_vi(self.index());
            // The result may have arrived since the wait ended.
            if let Some(result) = vi.connection_mut().take_attempt_result() {
                return result;
            }
            vi.abort_attempt(&mut cx, error);
            vi.connection_mut().take_attempt_result();
            cx.tx.channel.check_device()?;
            Err(Error::Timeout { operation, timeout })
        })
    }
}
