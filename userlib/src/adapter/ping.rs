//! Measurement of the round-trip time to another node's transport.

use std::time::Duration;

use lanai_protocol::{Class, MacAddr};
use lanai_transport::{Cause, MAX_INLINE, Opcode};

use super::handle::Adapter;
use super::state::AdapterState;
use crate::error::{Error, Result, check_range};
use crate::fault::Fault;
use crate::flow::operation::Tracking;
use crate::flow::route::{FlowOwner, Route};

/// Maximum payload length in bytes for [`Adapter::ping`].
pub const MAX_PING_LEN: usize = MAX_INLINE;
const PAYLOAD_BYTE: u8 = 0x55;

impl Adapter {
    /// Sends `len` bytes to `node`, and returns the time until their acknowledgement. The transport of any open adapter
    /// acknowledges them, without involving its application.
    ///
    /// # Errors
    /// [`Error::Invalid`] unless `len` is 1 to [`MAX_PING_LEN`] and `node` is a unicast address, [`Error::Fault`] if
    /// the flow to `node` fails, [`Error::Timeout`], and [`Error::DeviceLost`].
    pub fn ping(&self, node: MacAddr, len: usize, timeout: Duration) -> Result<Duration> {
        check_range("ping length", len, 1..=MAX_PING_LEN)?;
        if node.is_multicast() {
            return Err(Error::multicast_destination(node));
        }
        let route = Route::ping(node);
        let start_time = self.runtime().now();
        {
            let tx = &mut self.lock().tx;
            tx.channel.check_device()?;
            let flow =
                tx.flows.find_or_open(&mut tx.channel, route, FlowOwner::Ping, Class::BestEffort.into());
            tx.append_record(flow, Opcode::Keepalive, len, Tracking::None).fill(PAYLOAD_BYTE);
        }
        match self.wait("ping", timeout, |state| find_ping_result(state, route)) {
            Ok(result) => result.map(|()| self.runtime().now() - start_time),
            Err(error) => {
                let tx = &mut self.lock().tx;
                if let Some(flow) = tx.flows.find(&route) {
                    tx.close_flow(flow, Cause::Cancelled);
                }
                Err(error)
            }
        }
    }
}

/// Returns the result of the ping on `route`, or `None` while it is unacknowledged.
fn find_ping_result(state: &AdapterState, route: Route) -> Option<Result<()>> {
    match state.tx.flows.find(&route) {
        Some(flow) => state.tx.flows.get(flow).is_idle().then_some(Ok(())),
        None => {
            let fault = Fault { peer: route.peer, cause: state.last_ping_failure() };
            Some(state.tx.channel.check_device().and(Err(fault.into())))
        }
    }
}
