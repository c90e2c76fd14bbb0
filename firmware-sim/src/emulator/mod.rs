//! The emulator core: all functions and their network, as a state machine without I/O or a clock.

mod bus;
mod faults;
mod inspect;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lanai_protocol::Time;

use crate::cluster::{Clock, Cluster, ClusterError};
use crate::device::{DeviceContext, DeviceModel, DeviceParams, ModelFactory, PollResult, ResetCause};
use crate::error::{Error, Result, check_selector};
use crate::fault::FaultSchedule;
use crate::frame::Frame;
use crate::function::Function;
use crate::function_table::FunctionTable;
use crate::id::FunctionId;
use crate::models::create_cluster_factory;
use crate::network::{Network, Uplink};
use crate::trace::Recorder;

/// The time for which a function without work stays active, while other functions keep the emulator running.
const IDLE_TIMEOUT: Duration = Duration::from_millis(1);

/// The emulator core. A back end passes in the drivers' accesses, and calls [`Firmware::step`] in a loop.
///
/// Every method that can run a device model takes the current time, which must not decrease.
pub struct Firmware {
    functions: FunctionTable,
    network: Network,
    factory: ModelFactory,
    fault_schedule: FaultSchedule,
    recorders: Vec<Arc<Recorder>>,
    /// The sum of the counters of all disconnected functions.
    disconnected_totals: BTreeMap<String, u64>,
    is_in_process: bool,
    is_strict: bool,
    interrupt_latency: Duration,
}

impl Firmware {
    /// Creates an emulator of `cluster` with the built-in device models that it selects.
    ///
    /// # Errors
    ///
    /// Fails if [`Cluster::validate`] does, if a firmware image cannot be loaded, or if a planned fault names a
    /// command that the model lacks.
    pub fn new(cluster: &Cluster) -> std::result::Result<Firmware, ClusterError> {
        Firmware::build(cluster, None)
    }

    /// Creates an emulator of `cluster` whose device models come from `factory`, except for the nodes whose `[[nic]]`
    /// table selects a model.
    ///
    /// # Errors
    ///
    /// Fails for the same reasons as [`Firmware::new`].
    pub fn with_model(
        cluster: &Cluster,
        factory: impl Fn(DeviceParams) -> lanai_hal::Result<Box<dyn DeviceModel>> + Send + 'static,
    ) -> std::result::Result<Firmware, ClusterError> {
        Firmware::build(cluster, Some(Box::new(factory)))
    }

    fn build(
        cluster: &Cluster,
        custom_factory: Option<ModelFactory>,
    ) -> std::result::Result<Firmware, ClusterError> {
        cluster.validate()?;
        let is_timed = cluster.clock != Clock::Fast;
        let firmware = Firmware {
            functions: FunctionTable::new(cluster.nodes),
            network: Network::new(cluster)?,
            factory: create_cluster_factory(cluster, custom_factory)?,
            fault_schedule: FaultSchedule::new(&cluster.faults),
            recorders: Vec::new(),
            disconnected_totals: BTreeMap::new(),
            is_in_process: false,
            is_strict: cluster.strict,
            interrupt_latency: if is_timed {
                cluster.card_timing().interrupt_latency.0
            } else {
                Duration::ZERO
            },
        };
        for (index, planned) in cluster.faults.iter().enumerate() {
            firmware
                .check_command_name(planned.target(), planned.what)
                .map_err(|error| ClusterError::invalid(&format!("fault.{index}.what"), error))?;
        }
        Ok(firmware)
    }

    /// Returns the number of NICs.
    pub fn nic_count(&self) -> usize {
        self.network.nic_count()
    }

    /// Declares that the drivers run on the emulator's thread, in virtual time.
    pub(crate) fn set_in_process(&mut self) {
        self.is_in_process = true;
        self.functions.disable_poll_timers();
    }

    /// Returns whether strict mode is enabled.
    pub(crate) fn is_strict(&self) -> bool {
        self.is_strict
    }

    /// Schedules a poll of each function whose driver can give it work without a trap.
    pub(crate) fn activate_polled(&mut self) {
        self.functions.activate_polled();
    }

    /// Lets the model of `id` inspect its memory between two stores of its driver.
    pub(crate) fn observe_stores(&mut self, now: Time, id: FunctionId) {
        self.functions.observe_stores(now, id);
    }

    /// Returns the delay from an interrupt until a sleeping thread runs in virtual time.
    pub(crate) fn interrupt_latency(&self) -> Duration {
        self.interrupt_latency
    }

    /// Powers on the lowest free function of `nic`.
    pub(crate) fn connect(&mut self, now: Time, nic: usize) -> Result<FunctionId> {
        check_selector(nic.into(), self.nic_count())?;
        let free_id = FunctionId::all_on_nic(nic).find(|id| self.functions.get(*id).is_none());
        let id = free_id.ok_or(Error::NoFreeFunction { nic })?;
        let mut function = self.create_function(id, self.is_in_process)?;
        function.context.tracer_mut().attach(&self.recorders);
        self.functions.insert(function);
        self.network.update_link_sharing(now, &mut self.functions.all(), id);
        self.access(now, id, |function| function.reset(now, ResetCause::Host))?;
        self.inject_planned_faults(now);
        Ok(id)
    }

    /// Creates the function `id`, which must be valid. It needs a reset before use.
    fn create_function(&self, id: FunctionId, in_process: bool) -> Result<Function> {
        let params = DeviceParams { id, mac: self.network.factory_address(id), in_process };
        let model = (self.factory)(params).map_err(Error::CreateModel)?;
        let context =
            DeviceContext::new(id, model.config_space(), self.network.create_link(id), self.is_strict);
        Ok(Function { model, context })
    }

    /// Removes the function `id` and its DMA mappings, if it is connected.
    pub fn disconnect(&mut self, now: Time, id: FunctionId) {
        if let Some(mut function) = self.functions.remove(id) {
            self.network.advance_clock(now);
            self.network.detach_function(now, &mut function, &mut self.functions.all());
            function.context.stats().add_to(&mut self.disconnected_totals);
        }
    }

    /// Runs `operation` on the function `id`, and schedules a poll of it.
    pub(crate) fn access<T>(
        &mut self,
        now: Time,
        id: FunctionId,
        operation: impl FnOnce(&mut Function) -> T,
    ) -> Result<T> {
        self.network.advance_clock(now);
        self.functions.all().with_function(now, id, operation).ok_or(Error::NotConnected { id })
    }

    /// Runs `operation` on the model and context of the function `id`, and schedules a poll of it. A test can
    /// downcast the model through [`Any`](std::any::Any).
    ///
    /// # Errors
    ///
    /// Returns [`Error::NotConnected`] if `id` is not connected.
    pub fn with_function<T>(
        &mut self,
        now: Time,
        id: FunctionId,
        operation: impl FnOnce(&mut dyn DeviceModel, &DeviceContext) -> T,
    ) -> Result<T> {
        self.access(now, id, |function| operation(&mut *function.model, &function.context))
    }

    /// Sets the link of `nic` up or down.
    ///
    /// # Errors
    ///
    /// Returns [`Error::UnknownNic`] if `nic` is out of range.
    pub fn set_link(&mut self, nic: usize, is_up: bool) -> Result<()> {
        check_selector(nic.into(), self.nic_count())?;
        self.network.set_link_up(nic, is_up);
        for id in FunctionId::all_on_nic(nic) {
            if let Some(context) = self.functions.context_mut(id) {
                context.link_mut().set_up(is_up);
            }
        }
        Ok(())
    }

    /// Connects the switch to an external network.
    pub fn set_uplink(&mut self, uplink: Uplink) {
        self.network.switch_mut().set_uplink(uplink);
    }

    /// Forwards a `frame` from the external network, without delay on any clock.
    pub fn receive_from_uplink(&mut self, now: Time, frame: Frame<'_>) {
        self.network.advance_clock(now);
        self.network.switch_mut().forward(now, &mut self.functions.all(), None, &[frame]);
    }

    /// Processes the events that are due at `now`, and polls each active function once.
    pub fn step(&mut self, now: Time) -> PollResult {
        self.step_with_observer(now, |_| ())
    }

    /// Runs a [`Firmware::step`], and calls `on_data_sent` after each poll that sent more than control packets.
    pub(crate) fn step_with_observer(
        &mut self,
        now: Time,
        on_data_sent: impl FnMut(FunctionId),
    ) -> PollResult {
        self.poll_all(now, IDLE_TIMEOUT, on_data_sent)
    }

    /// Runs a step in which every function without work becomes idle. Returns the time until which the caller can
    /// sleep unless a driver makes an access, or `None` if there is work.
    pub(crate) fn enter_idle(&mut self, now: Time) -> Option<Time> {
        match self.poll_all(now, Duration::ZERO, |_| ()) {
            PollResult::Idle { until } if !self.functions.has_active() => Some(until),
            _ => None,
        }
    }

    fn poll_all(
        &mut self,
        now: Time,
        idle_timeout: Duration,
        mut on_data_sent: impl FnMut(FunctionId),
    ) -> PollResult {
        if now >= self.fault_schedule.next_time() {
            self.inject_planned_faults(now);
        }
        let Firmware { functions, network, .. } = self;
        let mut result = PollResult::IDLE;
        while let Some((id, time)) = network.process_events(now, &mut functions.all()) {
            let poll_result = functions.poll_one(time, id, |function, peers| {
                network.poll_function(time, function, peers, &mut on_data_sent)
            });
            if poll_result == PollResult::Busy {
                result = PollResult::Busy;
            }
        }
        functions.activate_expired(now);
        if network.switch_mut().deliver_delayed(now, &mut functions.all()) {
            result = PollResult::Busy;
        }
        let poll_result = functions.poll_active(now, idle_timeout, |function, peers| {
            network.poll_function(now, function, peers, &mut on_data_sent)
        });
        let until =
            functions.next_timer().min(network.next_event_time()).min(self.fault_schedule.next_time());
        result.merge(poll_result).merge(PollResult::Idle { until })
    }
}
