//! Dispatch of work requests to the engine's components.

use lanai_protocol::Time;

use super::Engine;
use super::error::WorkQueueError;
use crate::memory::SharedSlice;
use crate::queue::entry::{DecodeError, Entry, RawEntry};
use crate::queue::{event, work};

impl Engine {
    /// Processes up to `max_count` work requests, and returns whether it processed any.
    pub(super) fn process_requests(&mut self, now: Time, rings: impl SharedSlice, max_count: usize) -> bool {
        let initial_position = self.work_ring.position();
        for _ in 0..max_count {
            if self.send_flows.is_work_stalled(&self.host) {
                self.host.arm_interrupt_for_stall();
                break;
            }
            let Some(entry) = self.work_ring.pop(rings) else { break };
            if let Err(error) = self.dispatch_request(now, rings, entry) {
                self.host.fail(error);
                break;
            }
        }
        self.work_ring.release_entries(rings);
        self.work_ring.position() != initial_position
    }

    /// Matches on the type code, so that no [`WorkRequest`](crate::WorkRequest) is built for each message.
    #[inline]
    fn dispatch_request<S: SharedSlice>(
        &mut self,
        now: Time,
        rings: S,
        entry: RawEntry<S>,
    ) -> Result<(), WorkQueueError> {
        match entry.kind {
            work::SendInline::KIND => {
                let (request, batch) = entry.parse()?;
                self.send_flows.queue_batch(now, request, batch)?;
            }
            work::Transfer::KIND => {
                let (request, payload) = entry.parse()?;
                self.send_flows.queue_transfer(now, request, payload)?;
            }
            work::PostReceives::KIND => {
                let (work::PostReceives { vi }, segments) = entry.parse()?;
                self.endpoints.post_receives(vi, segments)?;
            }
            work::OpenFlow::KIND => {
                self.host.post_events(rings, self.send_flows.open_flow(now, entry.decode()?)?)
            }
            work::SetQos::KIND => self.send_flows.set_qos(entry.decode()?)?,
            work::ReserveRate::KIND => {
                self.host.post_events(rings, self.send_flows.reserve_rate(entry.decode()?)?)
            }
            work::CloseFlow::KIND => {
                let work::CloseFlow { flow } = entry.decode()?;
                self.send_flows.close_flow(now, flow)?;
                self.host.post_event(rings, event::FlowClosed { flow });
            }
            work::AbortReply::KIND => {
                let work::AbortReply { key, cause, peer } = entry.decode()?;
                if peer.is_multicast() {
                    return Err(WorkQueueError::MulticastPeer(peer));
                }
                self.send_flows.abort_reply(now, peer, key, cause);
            }
            work::Configure::KIND => self.send_flows.configure(entry.decode()?)?,
            work::RegisterRegion::KIND => self.regions.register_region(entry.decode()?),
            work::RegisterSink::KIND => self.regions.register_sink(entry.decode()?),
            work::RevokeKey::KIND => {
                let work::RevokeKey { key } = entry.decode()?;
                self.regions.revoke(key);
                self.host.post_event(rings, event::KeyRevoked { key });
            }
            work::BindPort::KIND => self.endpoints.bind_port(entry.decode()?)?,
            work::BindVi::KIND => self.endpoints.bind_vi(entry.decode()?)?,
            work::Unbind::KIND => {
                let work::Unbind { endpoint } = entry.decode()?;
                self.endpoints.unbind(endpoint);
                self.host.post_event(rings, event::Unbound { endpoint });
            }
            work::PausePeer::KIND => {
                let request = entry.decode()?;
                if self.pauses.update_peer(request)? {
                    self.receive_flows.resume_deferred(|flow| flow.peer() == request.peer);
                }
            }
            work::PauseSender::KIND => {
                let request @ work::PauseSender { peer, target, .. } = entry.decode()?;
                if self.pauses.update_sender(request) {
                    self.receive_flows.resume_deferred(|flow| flow.peer() == peer && flow.target() == target);
                }
            }
            work::ArmInterrupt::KIND => self.host.arm_interrupt(entry.decode()?),
            work::Sync::KIND => {
                let work::Sync { serial } = entry.decode()?;
                self.host.post_event(rings, event::Synced { serial, counters: self.counters() });
            }
            kind => return Err(DecodeError::UnknownKind { kind }.into()),
        }
        Ok(())
    }
}
