//! Fuzzes cluster files and control socket requests. Invariant: a file that parses can be simulated.

use std::time::Duration;

use lanai_firmware::cluster::Cluster;
use lanai_firmware::control::Request;
use lanai_firmware::{Fault, FunctionId, Simulation};

use super::frames::small_nic_config;

pub(super) fn make_seeds() -> Vec<Vec<u8>> {
    macro_rules! examples {
        ($($name:literal)*) => { [$(include_str!(concat!("../../../../docs/clusters/", $name, ".toml"))),*] };
    }
    let files = examples!(
        "clos" "failing-card" "faulty-links" "outage" "own-cabling" "own-card" "two-sites" "wide-area"
    );
    let topologies = ["crossbar:3", "chain:2x2", "mesh:2x3", "torus:3x3"];
    let (function, target) = (FunctionId { nic: 0, function: 0 }, 0.into());
    let requests = [
        Request::Queues { target: Some(target), entries: 2 },
        Request::Inject { target, fault: Fault::Delay(Duration::from_millis(2)) },
        Request::Inject { target, fault: Fault::FailCommand(None) },
        Request::Peek { function, bar: Some(0), offset: 60, len: 4 },
        Request::Poke { function, bar: None, offset: 4, data: vec![6, 0] },
    ];
    let texts = (files.map(String::from).into_iter())
        .chain(topologies.map(|topology| format!("first-node = 7\n[network]\ntopology = '{topology}'\n")))
        .chain(requests.iter().map(|request| serde_json::to_string(request).unwrap()));
    let is_setting = |line: &&str| !line.starts_with('#');
    texts.map(|text| Vec::from_iter(text.lines().filter(is_setting)).join("\n").into()).collect()
}

pub(super) fn run(bytes: &[u8]) {
    if let Ok(request) = serde_json::from_slice::<Request>(bytes) {
        return send_frame_through_cluster(&Cluster::new(2), Some(request));
    }
    let text = String::from_utf8_lossy(bytes);
    match text.parse::<Cluster>() {
        Ok(cluster) => send_frame_through_cluster(&cluster, None),
        Err(error) => assert!(!error.to_string().is_empty()),
    }
}

/// Sends one frame from the first NIC to the last. Scheduled faults and `request` may make any call fail, but the
/// driver must cause no violation.
fn send_frame_through_cluster(cluster: &Cluster, request: Option<Request>) {
    let simulation = match Simulation::new(cluster) {
        // Only the device model can check the command name in a planned fault.
        Err(error) if error.to_string().contains("unknown command") => return,
        result => result.expect("a cluster file that parses must start"),
    };
    let is_poke = matches!(request, Some(Request::Poke { .. }));
    let send_frame = || {
        let open = |nic| lanai_driver::Nic::open(simulation.device(nic)?, &small_nic_config());
        let (mut first, mut last) = (open(0)?, open(cluster.nodes - 1)?);
        request
            .map(|request| {
                simulation
                    .with_firmware(|firmware| firmware.handle_request(simulation.runtime().now(), request))
            })
            .transpose()?;
        let frame = crate::frames::make_frame(last.mac(), first.mac(), 200, 0);
        first.send_frame(&frame)?;
        let arrived = last.receive_frame(Duration::from_secs(2))?;
        assert!(is_poke || arrived.is_none_or(|arrived| *arrived == frame));
        lanai_driver::Result::Ok(())
    };
    _ = send_frame();
    assert!(is_poke || simulation.status().violations.is_empty(), "{:?}", simulation.status().violations);
}
