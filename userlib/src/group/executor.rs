//! The execution of one collective call at a time, on the host or in the firmware.

use std::sync::Arc;

use lanai_transport::collective::{Call, Site};

use super::context::GroupContext;
use super::error::GroupResult;
use super::exchange::MessageExchange;
use super::firmware::FirmwareClient;
use super::host_executor::{HostExecutor, MergeFunction};
use super::offload::OffloadExecutor;
use super::options::GroupOptions;
use super::point_to_point::drain_messages;
use super::selection::select_implementation;

/// The state that a collective call uses exclusively. Dropping it leaves the group.
pub(super) struct Executor {
    context: Arc<GroupContext>,
    options: GroupOptions,
    last_call: Option<Call>,
    exchange: MessageExchange,
    host: HostExecutor,
    offload: OffloadExecutor,
}

impl Executor {
    pub(super) fn new(context: Arc<GroupContext>, options: GroupOptions) -> Executor {
        Executor {
            exchange: MessageExchange::new(context.clone()),
            context,
            options,
            last_call: None,
            host: HostExecutor::default(),
            offload: OffloadExecutor::default(),
        }
    }

    pub(super) fn options(&self) -> GroupOptions {
        self.options
    }

    pub(super) fn set_options(&mut self, options: GroupOptions) {
        self.options = options;
    }

    pub(super) fn last_call(&self) -> Option<Call> {
        self.last_call
    }

    /// Advances the call index past a call that was rejected locally, so that other members cannot match this
    /// member's next call with that one.
    pub(super) fn skip_call(&mut self) -> GroupResult {
        self.exchange.check_ready()?;
        self.exchange.advance_call_index();
        Ok(())
    }

    /// Executes `call`, after setting its `algorithm`, `site` and `confirm` fields. An error closes the group.
    pub(super) fn execute_call(
        &mut self,
        call: Call,
        data: &mut [u8],
        merge_function: MergeFunction<'_>,
    ) -> GroupResult {
        self.exchange.check_ready()?;
        let confirm = self.options.confirm || !call.operation.is_non_synchronizing();
        let call = select_implementation(Call { confirm, ..call }, &self.options, self.context.topology());
        self.last_call = Some(call);
        let exchange = &mut self.exchange;
        let result = exchange.begin_call(call, self.options.timeout).and_then(|()| match call.site {
            Site::Host => self.host.execute_call(&self.context, exchange, call, data, merge_function),
            Site::Card => self.offload.execute_call(&self.context, exchange, call, data),
        });
        result.and_then(|()| exchange.end_call()).inspect_err(|error| exchange.abort_group(error))
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        if self.context.port().adapter().is_inherited() {
            return;
        }
        let firmware = FirmwareClient::new(&self.context);
        if self.exchange.check_ready().is_err() {
            return firmware.abort_group();
        }
        drain_messages(&self.context, self.options.timeout);
        if std::thread::panicking() { firmware.abort_group() } else { firmware.leave_group() }
    }
}
