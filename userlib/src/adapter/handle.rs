//! [`Adapter`]: one process's handle on a NIC.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use lanai_driver::{Config, Nic};
use lanai_hal::{Device, Runtime};
use lanai_protocol::MacAddr;
use lanai_transport::{AccessFlags, Counters, Endpoint, FlowId, work};

use super::progress::ProgressThread;
use super::shared::{AdapterGuard, SharedAdapter};
use super::state::AdapterState;
use crate::backend::traits::StartedBackend;
use crate::backend::{offload, software};
use crate::buffer::allocator::BufferAllocator;
use crate::buffer::owned::Buffer;
use crate::channel::CommandChannel;
use crate::context::TxContext;
use crate::error::{Error, Result};
use crate::fault::DeviceFailure;
use crate::flow::state::Flow;
use crate::memory::attributes::ProtectionTag;
use crate::options::AdapterOptions;

/// Interval at which a thread that waits for the engine checks that the engine still responds.
const ENGINE_PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Time for which a closing adapter waits for the acknowledgement of its last replies and disconnect messages.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// An engine derives its session numbers from the clock. In virtual time, this delay makes them greater than those of
/// an earlier engine with the same address.
const SESSION_SEPARATION: Duration = Duration::from_micros(10);
/// 2^64 divided by the golden ratio: the multiplier of Fibonacci hashing.
const HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// A NIC that has been opened for messaging. Any thread may use it.
///
/// Clones refer to the same adapter. It closes when the last clone, and every object created from it, has been dropped.
#[derive(Clone)]
pub struct Adapter(Arc<OpenAdapter>);

struct OpenAdapter {
    shared: Arc<SharedAdapter>,
    device: Arc<dyn Device>,
    allocator: Arc<BufferAllocator>,
    mac: MacAddr,
    is_offloaded: bool,
    options: AdapterOptions,
    last_protection_tag: AtomicU32,
    /// `None` only during the drop.
    progress_thread: Option<ProgressThread>,
}

impl Adapter {
    /// Opens the device `name`: a PCI address, the path of a socket, or a name such as `nic3`.
    ///
    /// If the environment has `LANAI_TRANSPORT=host`, the adapter uses the software transport on any NIC.
    ///
    /// # Errors
    /// As for [`open_with`](Self::open_with).
    pub fn open(name: &str) -> Result<Adapter> {
        Adapter::open_with(name, &AdapterOptions::default())
    }

    /// Works as [`open`](Self::open) does, with `options`.
    ///
    /// # Errors
    /// [`Error::Invalid`] if an option or `LANAI_TRANSPORT` is invalid, and [`Error::Device`] if the device cannot be
    /// opened.
    pub fn open_with(name: &str, options: &AdapterOptions) -> Result<Adapter> {
        let device = lanai_driver::open(name)?;
        match std::env::var("LANAI_TRANSPORT").unwrap_or_default().to_ascii_lowercase().as_str() {
            "" => Adapter::new_with(device, options),
            "host" => Adapter::on_host_with(Nic::open(device, &Config::default())?, options),
            other => Err(Error::invalid("LANAI_TRANSPORT", format!("{other:?}"), "\"host\" or no value")),
        }
    }

    /// Opens `device` with the offloaded transport if its firmware has the lanai extension, and otherwise with the
    /// software transport.
    ///
    /// # Errors
    /// As for [`new_with`](Self::new_with).
    pub fn new(device: Arc<dyn Device>) -> Result<Adapter> {
        Adapter::new_with(device, &AdapterOptions::default())
    }

    /// Works as [`new`](Self::new) does, with `options`.
    ///
    /// # Errors
    /// [`Error::Invalid`] if an option is out of range, and [`Error::Device`] if the device cannot be started.
    pub fn new_with(device: Arc<dyn Device>, options: &AdapterOptions) -> Result<Adapter> {
        match offload::start_backend(&device)? {
            Some(backend) => Adapter::start(backend, options),
            None => Adapter::on_host_with(Nic::open(device, &Config::default())?, options),
        }
    }

    /// Runs the software transport over the Ethernet frames of `nic`. Frames of other protocols are dropped. Every peer
    /// must be able to receive frames of the NIC's MTU.
    ///
    /// # Errors
    /// As for [`on_host_with`](Self::on_host_with).
    pub fn on_host(nic: Nic) -> Result<Adapter> {
        Adapter::on_host_with(nic, &AdapterOptions::default())
    }

    /// Works as [`on_host`](Self::on_host) does, with `options`.
    ///
    /// # Errors
    /// [`Error::Invalid`] if an option is out of range, and [`Error::Device`] if the MTU of `nic` is too small.
    pub fn on_host_with(nic: Nic, options: &AdapterOptions) -> Result<Adapter> {
        Adapter::start(software::start_backend(nic, options.device_timeout())?, options)
    }

    pub(super) fn start(started: StartedBackend, options: &AdapterOptions) -> Result<Adapter> {
        options.validate()?;
        let StartedBackend { backend, device, mac, rings, interrupt, is_offloaded } = started;
        let runtime = device.runtime().clone();
        runtime.spend(SESSION_SEPARATION);
        // Peers may still hold the keys, request identifiers and endpoints of an earlier process with this address, so
        // each adapter starts its own at a different value.
        let id_seed = (runtime.now().as_nanos().wrapping_mul(HASH_MULTIPLIER) >> 32) as u32;
        let allocator = Arc::new(BufferAllocator::new(device.name(), is_offloaded.then(|| device.clone())));
        let mut channel = CommandChannel::new(backend, rings.clone(), allocator.clone());
        channel.post(work::Configure { peer_timeout_ns: options.peer_timeout.as_nanos() as u64 });
        channel.post(work::BindPort {
            port: Endpoint::MANAGER,
            tag: Default::default(),
            access: AccessFlags::empty(),
        });
        let tx = TxContext::new(channel, allocator.clone(), mac, id_seed);
        let mut state = AdapterState::new(tx, rings.clone(), id_seed);
        state.flush();
        let shared = Arc::new(SharedAdapter::new(state, rings, runtime, interrupt, options.poll_policy)?);
        let progress_thread = Some(ProgressThread::spawn(&shared, allocator.clone())?);
        Ok(Adapter(Arc::new(OpenAdapter {
            shared,
            device,
            allocator,
            mac,
            is_offloaded,
            options: options.clone(),
            last_protection_tag: AtomicU32::new(0),
            progress_thread,
        })))
    }

    /// Returns the MAC address that identifies this node to its peers.
    pub fn mac(&self) -> MacAddr {
        self.0.mac
    }

    /// Returns the options that the adapter was opened with.
    pub fn options(&self) -> &AdapterOptions {
        &self.0.options
    }

    /// Returns the adapter's PCI function.
    pub fn device(&self) -> &Arc<dyn Device> {
        &self.0.device
    }

    /// Returns the runtime that provides the adapter's clock and threads.
    pub fn runtime(&self) -> &Runtime {
        self.0.shared.runtime()
    }

    /// Returns whether the transport runs in the NIC's firmware.
    pub fn is_offloaded(&self) -> bool {
        self.0.is_offloaded
    }

    /// Allocates `len` zero bytes that this adapter's NIC can access without a bounce buffer.
    ///
    /// # Errors
    /// [`Error::Device`] if the memory cannot be allocated or mapped for DMA.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        self.0.allocator.allocate_zeroed(len)
    }

    /// Allocates a protection tag that differs from the default and from those allocated earlier.
    pub fn allocate_protection_tag(&self) -> ProtectionTag {
        let value = self.0.last_protection_tag.fetch_add(1, Relaxed).wrapping_add(1);
        ProtectionTag(lanai_transport::ProtectionTag(value))
    }

    /// Waits until the engine has processed all posted work, and returns its counters.
    ///
    /// # Errors
    /// [`Error::Timeout`] if the engine does not respond within the device timeout, and [`Error::DeviceLost`].
    pub fn query_counters(&self) -> Result<Counters> {
        let serial = self.lock().request_counters();
        self.wait("query of the transport's counters", self.0.options.device_timeout(), |state| {
            state.find_counters(serial)
        })
    }

    /// Checks that the device has not failed.
    ///
    /// # Errors
    /// [`Error::DeviceLost`] if it has.
    pub fn check_device(&self) -> Result<()> {
        self.lock().tx.channel.check_device()
    }

    /// Prepares for a sleep on [`descriptor`](Self::descriptor). Returns `false` if there may have been an event since the
    /// previous call. The caller must then poll its ports, VIs and requests, and call this again before it sleeps.
    ///
    /// # Errors
    /// [`Error::DeviceLost`] if the device has failed.
    pub fn arm(&self) -> Result<bool> {
        self.check_device()?;
        let is_armed = self.0.shared.arm_readiness();
        self.0.progress_thread.iter().for_each(ProgressThread::end_pause);
        Ok(is_armed)
    }

    /// Returns a file descriptor for `poll` or `epoll`, or `None` in virtual time. After [`arm`](Self::arm) it becomes
    /// readable at the next event on any endpoint, such as a message or a completion, or when the device fails.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.shared.readiness_descriptor()
    }

    pub(crate) fn allocator(&self) -> &BufferAllocator {
        &self.0.allocator
    }

    /// Checks that the argument `name`, which was created on `owner`, belongs to this adapter.
    pub(crate) fn check_same(&self, owner: &Adapter, name: &'static str) -> Result<()> {
        if Arc::ptr_eq(&self.0, &owner.0) { Ok(()) } else { Err(Error::foreign_adapter(name)) }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> AdapterGuard<'_> {
        self.0.shared.lock()
    }

    /// Returns whether this is a forked child's copy. A `Drop` then does nothing, since the lock may never be released.
    pub(crate) fn is_inherited(&self) -> bool {
        self.0.shared.is_inherited()
    }

    pub(crate) fn is_locked_by_current_thread(&self) -> bool {
        self.0.shared.is_locked_by_current_thread()
    }

    /// Blocks until `try_get`, which runs under the lock, returns a value. `operation` describes the wait in a timeout.
    #[inline]
    pub(crate) fn wait<T>(
        &self,
        operation: &'static str,
        timeout: Duration,
        try_get: impl FnMut(&mut AdapterState) -> Option<T>,
    ) -> Result<T> {
        self.0.shared.wait(operation, timeout, try_get)
    }

    /// Waits until the engine has processed all posted work.
    pub(crate) fn synchronize_engine(&self) -> Result<()> {
        self.query_counters().map(drop)
    }

    /// Waits until all posted work is in the work ring. Only then may a peer be told to rely on that work.
    pub(crate) fn wait_until_drained(&self) {
        let mut mark = None;
        self.wait_for_engine(|state| {
            let channel = &state.tx.channel;
            channel.is_drained_to(*mark.get_or_insert_with(|| channel.mark_position()))
        });
    }

    /// Waits until `is_done`, which depends only on the local engine, returns true. There is no timeout while the
    /// engine responds to `Sync` requests. Otherwise this call stops the engine, which releases all its resources.
    #[inline(never)]
    pub(crate) fn wait_for_engine(&self, mut is_done: impl FnMut(&mut AdapterState) -> bool) {
        while self
            .wait("wait for the engine", ENGINE_PROBE_INTERVAL, |state| is_done(state).then_some(()))
            .is_err()
        {
            if self.synchronize_engine().and_then(|()| self.check_device()).is_err() {
                let timeout = self.0.options.device_timeout();
                // This has no effect if the device has already failed.
                return self.lock().tx.channel.fail(DeviceFailure::Unresponsive { timeout });
            }
        }
    }

    /// Requests a reservation of `bytes_per_second` for the flow that `find_flow` returns, and waits for the result.
    pub(crate) fn reserve_rate(
        &self,
        bytes_per_second: u64,
        mut find_flow: impl FnMut(&mut AdapterState) -> Result<FlowId>,
    ) -> Result<()> {
        let was_active = {
            let state = &mut *self.lock();
            let flow = find_flow(state)?;
            state.tx.flows.get_mut(flow).request_reservation(&mut state.tx.channel, bytes_per_second)
        };
        // The engine replies only to a denial, and does so before it replies to the later `Sync` request.
        self.synchronize_engine()?;
        let mut state = self.lock();
        let flow = find_flow(&mut state)?;
        let result = state.tx.flows.get_mut(flow).finish_reservation(bytes_per_second, was_active);
        result.map_err(Error::NotAdmitted)
    }
}

/// Returns [`Adapter::descriptor`].
///
/// # Panics
/// In virtual time, which has no file descriptors.
impl AsFd for Adapter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor().expect("an adapter in virtual time has no file descriptor")
    }
}

impl AsRawFd for Adapter {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Drop for OpenAdapter {
    fn drop(&mut self) {
        if self.shared.is_inherited() {
            return;
        }
        let is_drained =
            |state: &mut AdapterState| (!state.tx.flows.iter().any(Flow::has_outstanding_data)).then_some(());
        if let Err(error) = self.shared.wait("flush of the closing adapter", CLOSE_TIMEOUT, is_drained) {
            log::debug!("{}: {error}", self.device.name());
        }
        if let Some(thread) = self.progress_thread.take()
            && let Err(error) = thread.stop(&self.shared, self.options.device_timeout())
        {
            log::warn!("{}: cannot stop the progress thread: {error}", self.device.name());
        }
        self.shared.lock().tx.channel.fail(DeviceFailure::Closed);
    }
}
