//! The parameters that a backend chooses for its engine.

use crate::offload::OffloadHandler;
use crate::qos::admission::AdmissionControl;
use crate::qos::proportional::ProportionalScheduler;
use crate::qos::scheduler::Scheduler;

/// The parameters of an [`Engine`](crate::Engine), which are fixed for its lifetime.
pub struct EngineConfig {
    /// Initial congestion window of each flow, in bytes. The default is 1 MiB.
    pub initial_window: u32,
    /// Whether consecutive unsent batches of a flow are coalesced into one operation. A timing model disables this,
    /// so that each posted batch is sent separately. The default is `true`.
    pub coalesce_batches: bool,
    /// Whether packets between the library and its own offload handler are transmitted like remote packets, so that
    /// a timing model can account for them. By default the engine delivers them internally.
    pub emit_offload_packets: bool,
    /// The packet scheduler. The default is [`ProportionalScheduler`].
    pub scheduler: Box<dyn Scheduler>,
    /// Admission control. Without it, all bandwidth reservations are rejected.
    pub admission_control: Option<Box<dyn AdmissionControl>>,
    /// The service at [`Endpoint::OFFLOAD`](crate::Endpoint::OFFLOAD). A backend that sets one must also call
    /// [`Engine::poll_multicast`](crate::Engine::poll_multicast).
    pub offload_handler: Option<Box<dyn OffloadHandler>>,
}

impl Default for EngineConfig {
    fn default() -> EngineConfig {
        EngineConfig {
            initial_window: 1 << 20,
            coalesce_batches: true,
            emit_offload_packets: false,
            scheduler: Box::new(ProportionalScheduler::default()),
            admission_control: None,
            offload_handler: None,
        }
    }
}
