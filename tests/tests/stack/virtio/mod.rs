//! Tests that are specific to virtio-net.

mod driver;
mod model;
mod wrong_drivers;

use lanai_harness::{Model, Setup};
use lanai_protocol::virtio::Features;

/// The features that select split and packed rings.
const BOTH_FORMATS: [Features; 2] = [Features::empty(), Features::RING_PACKED];

/// Returns a cluster whose first NIC is a virtio-net device, and whose second is a Myri-10G.
fn create_setup() -> Setup {
    Setup::from_file(&format!("nodes = 2\n[[nic]]\nnode = 0\nmodel = '{}'", Model::VirtioNet))
}
