//! Exceeding a limit in `docs/limits.md` fails early, with an error that names the limit.

use std::fmt::Debug;
use std::process::Command;
use std::time::Duration;

use lanai_driver::{Config, Error, MacAddr, Nic};
use lanai_fabric::units::Size;
use lanai_harness::{Backend, Setup, Testbed};
use lanai_transport::cm::MAX_DISCRIMINATOR;
use lanai_transport::collective::MAX_MEMBERS;
use lanai_userlib::vi::{MAX_DEPTH, MAX_INJECT, MAX_VIS};
use lanai_userlib::{Adapter, Group, MAX_MESSAGE, MAX_PING_LEN, MAX_REGIONS, MAX_SEGMENTS, ViAttributes};

/// Limits the command to 500 MB of address space and 10 s of CPU time.
const RESOURCE_LIMIT_SCRIPT: &str = "ulimit -v 500000 && ulimit -t 10 && exec \"$0\" \"$@\"";

fn assert_rejected_under_resource_limits(arguments: &[&str], message: &str) {
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new("timeout");
    command.args(["60", "sh", "-c", RESOURCE_LIMIT_SCRIPT, env!("CARGO_BIN_EXE_lanai")]).args(arguments);
    let output = command.env("LANAI_DIR", directory.path()).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(2) && stderr.contains(message),
        "{arguments:?}: {}: {stderr}",
        output.status
    );
}

#[track_caller]
fn assert_error_contains<T>(result: Result<T, impl ToString + Debug>, message: &str) {
    let error = result.map(drop).unwrap_err().to_string();
    assert!(error.contains(message), "{error}");
}

#[test]
fn commands_reject_values_above_limits() {
    for (line, message) in [
        ("sim --nodes 8193", "1 to 8192"),
        ("sim /dev/zero", "limit of 16 MiB"),
        ("predict /dev/zero", "limit of 32 MiB"),
        ("traffic --packets 1e11", "1 to 1e10"),
        ("traffic --packet-bytes 17MiB", "16 MiB"),
        ("traffic --load 0.0001:1:0.0001", "1000"),
        ("traffic --load 1e-300", "40 days"),
        ("selftest nic0 --mtu 9001", "9000"),
        ("fault nic0 delay 61s", "60 s"),
    ] {
        assert_rejected_under_resource_limits(&Vec::from_iter(line.split(' ')), message);
    }
}

#[test]
fn sim_rejects_clusters_above_limits() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let wide_area =
        |clusters| format!("wide-area = {{ clusters = {clusters}, rate = '1 MB/s', delay = '1 ms' }}");
    for (network, message) in [
        ("topology = 'mesh:4096x4096x4096x4096x4096x4096'", "8192 nodes"),
        ("topology = 'chain:99999999999x99999999999'", "8192 nodes"),
        ("topology = 'mesh:65x64'", "4096 switches"),
        ("topology = 'clos:8192/4'", "4096 switches"),
        ("topology = 'mesh:2x2x2x2x2x2x2x2x2x2x2x2x2'", "12 dimensions"),
        ("topology = 'crossbar:129'", "128 ports"),
        ("cable = [{ ends = ['nic99999999999', 'switch0.0'] }]", "8192 nodes"),
        ("cable = [{ ends = ['nic0', 'switch999999999.0'] }]", "4096 switches"),
        (&wide_area(128), "1 to 127"),
        (&format!("topology = 'clos:1024'\n{}", wide_area(100)), "8192 nodes"),
        ("topology = 'clos:2048'\nroute = [{ from = 0, to = 1, ports = [1] }]", "1024 nodes"),
        ("store = '2 GiB'", "to 1 GiB"),
        ("rate = '2 Tb/s'", "to 1 Tb/s"),
        ("delay = '61 s'", "60 s"),
    ] {
        std::fs::write(&file, format!("[network]\n{network}")).unwrap();
        assert_rejected_under_resource_limits(&["sim", file.path().to_str().unwrap()], message);
    }
}

#[test]
fn nic_rejects_17th_function_and_out_of_range_config() {
    Setup::new(2).on_each_backend(|testbed| {
        let _functions = [(); 16].map(|()| testbed.device(0));
        assert_error_contains(testbed.try_device(0), "in use");
        assert_error_contains(
            Nic::open(testbed.device(1), &Config { mtu: 9001, ..Config::default() }),
            "68 to 9000",
        );
        assert_error_contains(Nic::open_queues(testbed.device(1), &Config::default(), 32), "16");
        assert_error_contains(testbed.nic(1).send_frame(&[0xff; 1600]), "1600");
        for len in [usize::MAX, 1 << 60] {
            assert_error_contains(Adapter::new(testbed.device(1)).unwrap().buffer(len), &len.to_string());
        }
    });
}

#[test]
fn connect_reports_firmware_out_of_memory() {
    let setup = Setup::new(1).custom_model(|_| Err(Error::system("map SRAM")(rustix::io::Errno::NOMEM)));
    assert_error_contains(
        setup.start(Backend::Process).try_device(0),
        "a connection: Cannot allocate memory",
    );
}

#[test]
fn adapter_rejects_values_above_limits_and_stays_usable() {
    let testbed = Testbed::in_process(2);
    let [adapter, peer] = [0, 1].map(|nic| Adapter::new(testbed.device(nic)).unwrap());
    let (port, defaults) = (adapter.port(1).unwrap(), ViAttributes::default());

    assert_error_contains(adapter.vi(ViAttributes { depth: MAX_DEPTH + 1, ..defaults }), "65536");
    assert_error_contains(
        adapter.vi(ViAttributes { max_message_len: MAX_MESSAGE + 1, ..defaults }),
        "1073741824",
    );
    assert_error_contains(adapter.listen("x".repeat(MAX_DISCRIMINATOR + 1).as_str()), "expected 0 to 64");
    assert_error_contains(adapter.ping(peer.mac(), MAX_PING_LEN + 1, Duration::from_secs(1)), "16384");
    let members = vec![port.address(); MAX_MEMBERS + 1];
    assert_error_contains(Group::create(port, &members, Default::default()), "8192");

    let register_region = || adapter.register(vec![0], Default::default());
    let _regions = Vec::from_iter((0..MAX_REGIONS).map(|_| register_region().unwrap()));
    assert_error_contains(register_region(), "region table has no free entry");
    let _vis = Vec::from_iter((0..MAX_VIS).map(|_| adapter.vi(defaults).unwrap()));
    assert_error_contains(adapter.vi(defaults), "VI table has no free entry");
    adapter.ping(peer.mac(), MAX_PING_LEN, Duration::from_secs(1)).unwrap();
}

#[test]
fn limits_page_matches_public_constants() {
    let (count, size) = (|limit: usize| limit.to_string(), |limit: usize| Size(limit as u64).to_string());
    let table = include_str!("../../docs/limits.md").replace(',', "");
    for (name, limit) in [
        ("Nodes", count(lanai_fabric::MAX_NODES)),
        ("Switches", count(lanai_fabric::MAX_SWITCHES)),
        ("Ports per switch", count(lanai_fabric::MAX_PORTS)),
        ("PCI functions per NIC", count(MacAddr::FUNCTIONS_PER_NODE)),
        ("DMA mappings per function", count(lanai_protocol::vfio_user::MAX_DMA_MAPS)),
        ("VIs", count(MAX_VIS)),
        ("Registered regions", count(MAX_REGIONS)),
        ("Descriptors per VI queue", count(MAX_DEPTH)),
        ("Segments per descriptor", count(MAX_SEGMENTS)),
        ("Members per group", count(MAX_MEMBERS)),
        ("Message or RDMA size on a VI", size(MAX_MESSAGE)),
        ("`inject` size on a VI", size(MAX_INJECT)),
        ("Discriminator length", size(MAX_DISCRIMINATOR)),
        ("Ping size", size(MAX_PING_LEN)),
    ] {
        assert!(table.contains(&format!("| {name} | {limit} |")), "{name}: {limit}");
    }
}
