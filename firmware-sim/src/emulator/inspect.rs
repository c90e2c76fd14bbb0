//! Status queries, recording and register access for tools. None of them connects a function.

use std::sync::Arc;

use lanai_protocol::Time;
use lanai_protocol::pci::Region;
use serde_json::{Value, json};

use super::Firmware;
use crate::control::Request;
use crate::device::{RegisterInfo, ResetCause};
use crate::error::{Error, Result, check_selector};
use crate::function::Function;
use crate::id::{FunctionId, FunctionSelector};
use crate::report::FunctionReport;
use crate::stats::{QueueStatus, Status};
use crate::trace::{Recorder, StreamKind};

/// The maximum number of functions in a report.
const MAX_REPORTED_FUNCTIONS: usize = 16;

impl Firmware {
    /// Describes the counters, queues, pending interrupts and latest trace messages of up to 16 connected functions,
    /// stopped ones first.
    pub fn report(&self) -> String {
        let mut functions: Vec<_> = self.functions.iter().collect();
        functions.sort_by_key(|function| !function.context.has_failed());
        functions
            .into_iter()
            .take(MAX_REPORTED_FUNCTIONS)
            .map(|function| FunctionReport(function).to_string())
            .collect()
    }

    /// Returns the counters and the recent violations.
    pub fn status(&self) -> Status {
        let mut totals = self.disconnected_totals.clone();
        self.network.switch().unattributed_stats().add_to(&mut totals);
        self.functions.iter().for_each(|function| function.context.stats().add_to(&mut totals));
        let to_status =
            |function: &Function| function.status(self.network.factory_address(function.context.id()));
        Status {
            nodes: self.nic_count(),
            functions: self.functions.iter().map(to_status).collect(),
            totals,
            violations: self.functions.violations(),
            worst_lag: self.network.max_lag(),
        }
    }

    /// Returns the queues of the connected functions in `target`, or of all if it is `None`. Each queue has up to
    /// `max_entries` decoded entries.
    pub fn list_queues(
        &self,
        target: Option<FunctionSelector>,
        max_entries: usize,
    ) -> Vec<(FunctionId, Vec<QueueStatus>)> {
        let is_selected =
            |function: &&Function| target.is_none_or(|target| target.matches(function.context.id()));
        let list_function_queues = |function: &Function| {
            let queues = function
                .model
                .inspector()
                .map(|inspector| inspector.list_queues(&function.context, max_entries));
            (function.context.id(), queues.unwrap_or_default())
        };
        self.functions.iter().filter(is_selected).map(list_function_queues).collect()
    }

    /// Starts to record the functions in `target`, including those that connect later.
    ///
    /// # Errors
    ///
    /// Fails if `target` is out of range.
    pub fn start_recording(
        &mut self,
        target: impl Into<FunctionSelector>,
        kind: StreamKind,
    ) -> Result<Arc<Recorder>> {
        let target = target.into();
        check_selector(target, self.nic_count())?;
        let recorder = Arc::new(Recorder::new(target, kind));
        self.recorders.push(recorder.clone());
        self.attach_recorders(target);
        Ok(recorder)
    }

    /// Detaches `recorder`. Its queued records remain readable.
    pub fn stop_recording(&mut self, recorder: &Arc<Recorder>) {
        self.recorders.retain(|other| !Arc::ptr_eq(other, recorder));
        self.attach_recorders(recorder.target());
    }

    fn attach_recorders(&mut self, target: FunctionSelector) {
        for id in target.functions() {
            if let Some(context) = self.functions.context_mut(id) {
                context.tracer_mut().attach(&self.recorders);
            }
        }
    }

    /// Executes a control-socket `request`, and returns the value of its `ok` response.
    ///
    /// # Errors
    ///
    /// Fails if a parameter is out of range, if the request needs a function that is not connected, and for
    /// [`Request::Watch`].
    pub fn handle_request(&mut self, now: Time, request: Request) -> Result<Value> {
        let to_region = |bar: Option<u8>| bar.map_or(Region::Config, Region::Bar);
        Ok(match request {
            Request::Status => json!(self.status()),
            Request::Queues { target, entries } => json!(self.list_queues(target, entries)),
            Request::Inject { target, fault } => json!(self.inject_fault(now, target, fault)?),
            Request::Report => json!(self.report()),
            Request::ViolationReport => json!(self.functions.violation_report()),
            Request::Faults => json!(self.list_faults()),
            Request::BarSize { function: id, bar } => match self.functions.get(id) {
                Some(function) => json!(function.model.bar_layout(bar).size),
                None => json!(self.create_detached_function(now, id)?.model.bar_layout(bar).size),
            },
            Request::Registers { function: id } => {
                check_selector(id.into(), self.nic_count())?;
                json!(RegisterInfo::list(self.create_function(id, true)?.model.registers()))
            }
            Request::ProcessorRegisters { function: id } => {
                let inspector = self.functions.get(id).ok_or(Error::NotConnected { id })?.model.inspector();
                json!(inspector.map(|inspector| inspector.read_processor_registers()).unwrap_or_default())
            }
            Request::Peek { function: id, bar, offset, len } => {
                json!(self.access(now, id, |function| function.peek(now, to_region(bar), offset, len))??)
            }
            Request::PeekPowerOn { function: id, bar, offset, len } => {
                json!(self.create_detached_function(now, id)?.peek(now, to_region(bar), offset, len)?)
            }
            Request::Poke { function: id, bar, offset, data } => {
                self.access(now, id, |function| function.poke(now, to_region(bar), offset, &data))??;
                Value::Null
            }
            Request::Watch { .. } => return Err(Error::WatchNeedsSocket),
        })
    }

    /// Creates a temporary instance of the function `id` in its power-on state, which does not affect the network.
    fn create_detached_function(&self, now: Time, id: FunctionId) -> Result<Function> {
        check_selector(id.into(), self.nic_count())?;
        let mut function = self.create_function(id, true)?;
        function.context.link_mut().detach_from_switch();
        function.reset(now, ResetCause::Host);
        Ok(function)
    }
}
