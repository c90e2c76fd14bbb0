//! Valid and invalid network configurations.

use lanai_fabric::{NetworkConfig, Topology};

use crate::{build_network, configure_deadlocking_ring, parse_config};

#[test]
fn topology_parse_accepts_common_spellings_and_reports_errors() {
    for (text, expected) in
        [("Mesh: 8 X 8", "mesh:8x8"), ("torus:4×4", "torus:4x4"), ("clos:64/16", "clos:64")]
    {
        assert_eq!(text.parse::<Topology>().unwrap().to_string(), expected);
    }
    for (text, expected) in [
        ("mesh", "expected crossbar"),
        ("mesh:8x0", "cannot be 0"),
        ("mesh:99999999999999999999999x9", "8192 nodes"),
        ("mesh:80x80", "4096 switches"),
        ("crossbar:129", "try clos:129"),
        ("clos:64/7", "even"),
    ] {
        let message = text.parse::<Topology>().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn explicit_cables_form_a_network() {
    let cables = "cable = [{ ends = ['nic0', 's0.0'] }, { ends = ['NIC1', 'switch1.3'] }, \
                  { ends = ['s0.7', 's1.0'], rate = '10 Mb/s' }]";
    let network = build_network(cables);
    assert_eq!(network.routes().find_route(0, 1).unwrap(), [7, 3]);
    assert_eq!((parse_config(cables).node_count(), network.site_of(1)), (Some(2), 1));
    assert_eq!(
        build_network("cable = [{ ends = ['nic0', 'nic1'] }]").routes().find_route(1, 0).unwrap(),
        [0; 0]
    );
}

#[test]
fn default_topology_depends_on_node_count() {
    assert_eq!(NetworkConfig::default().build(128).unwrap().wiring().switch_count(), 1);
    assert_eq!(NetworkConfig::default().build(1024).unwrap().wiring().switch_count(), 320);
    assert_eq!(parse_config("wide-area.clusters = 4").build(32).unwrap().site_of(31), 3);
}

#[test]
fn build_error_reports_key_and_cause() {
    let format_route =
        |ports| format!("topology = 'chain:3'\nroute = [{{ from = 0, to = 2, ports = {ports} }}]");
    for (text, expected) in [
        ("rate = '2 b/s'", "rate: 2 b/s is not from"),
        ("length = '3 m'\ndelay = '1 us'", "length: specify a length or a delay"),
        ("go-mark = 56", "go-mark: the GO watermark"),
        ("wide-area.clusters = 3", "wide-area.clusters: 2 nodes cannot be divided into 3"),
        ("wide-area.clusters = 0", "wide-area.clusters: 0 is not"),
        (
            "cable = [{ ends = ['n0', 's0.0'] }, { ends = ['n1', 's0.0'] }]",
            "cable.1.ends: switch0.0 already has a cable",
        ),
        (
            "cable = [{ ends = ['n0', 's0.0'] }, { ends = ['n1', 's1.0'] }]",
            "cable: there is no path from nic1 to nic0",
        ),
        ("cable = [{ ends = ['n1', 's0.0'] }]", "cable: nic0 has no cable"),
        ("cable = [{ ends = ['n0', 's99999999.0'] }]", "cable.0.ends: switch99999999.0 exceeds the limits"),
        (&format_route("[2, 0]"), "route.0.ports: the route leads to nic1"),
        (&format_route("[2, 2]"), "ends inside switch2"),
        (&format_route("[2, 9]"), "switch1 has no cable on port 9"),
        (&format_route("[0, 1]"), "reaches nic0 before its end"),
    ] {
        let message = parse_config(text).build(2).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn build_reports_cycle_when_custom_routes_can_deadlock() {
    let message = configure_deadlocking_ring("").build(0).unwrap_err().to_string();
    for switch in 0..4 {
        assert!(message.contains(&format!("switch{switch}.2 -> switch{}.1", (switch + 1) % 4)), "{message}");
    }
}
