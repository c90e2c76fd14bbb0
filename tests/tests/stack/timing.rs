//! Tests of the timed network and the mapper with the real driver and user library.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use lanai_driver::{Config, Error};
use lanai_fabric::mapper::{CLAIM_COMMAND, MapperMessage, MapperPacket};
use lanai_harness::{Backend, Counter, Setup, Testbed, mapper};
use lanai_userlib::{Adapter, Envelope, Filter, Port};

const TIMEOUT: Duration = Duration::from_secs(60);

fn open_port(testbed: &Testbed, nic: usize) -> Port {
    Adapter::new(testbed.device(nic)).unwrap().port(1).unwrap()
}

fn make_pattern(tag: u64, len: usize) -> Vec<u8> {
    (0..len as u64).map(|offset| (offset * 7 + tag) as u8).collect()
}

/// Echoes `message_count` messages of `len` bytes through `server`, verifies them, and returns the elapsed time.
fn measure_echo(client: Port, server: Port, message_count: u64, len: usize) -> Duration {
    let (runtime, peer) = (client.adapter().runtime().clone(), server.address());
    let echo_server = move || {
        for _ in 0..message_count {
            let (message, bytes) = server.receive_vec(Filter::ANY, TIMEOUT).unwrap();
            server.inject(Envelope::new(message.peer, message.tag), &bytes).unwrap();
        }
    };
    let (echo_server, start) = (runtime.spawn("echo", echo_server).unwrap(), runtime.now());
    for tag in 0..message_count {
        client.inject(Envelope::new(peer, tag), &make_pattern(tag, len)).unwrap();
        let (message, bytes) = client.receive_vec(Filter::ANY, TIMEOUT).unwrap();
        assert_eq!((message.tag, bytes), (tag, make_pattern(tag, len)));
    }
    let elapsed = runtime.now() - start;
    echo_server.join(TIMEOUT).unwrap();
    elapsed
}

#[test]
fn echo_runs_on_all_three_clocks() {
    let run = |clock: &str, backend| {
        let testbed =
            Setup::from_file(&format!("clock = '{clock}'\nnetwork.rate = '10 MB/s'")).start(backend);
        measure_echo(open_port(&testbed, 0), open_port(&testbed, 1), 5, 20_000)
    };
    let serialization_time = Duration::from_millis(2 * 5 * 2);
    run("fast", Backend::Process);
    assert!(run("paced", Backend::Process) > serialization_time);
    let modelled = run("virtual", Backend::InProcess);
    assert!((serialization_time..serialization_time.mul_f64(1.1)).contains(&modelled), "{modelled:?}");
    assert_eq!(run("virtual", Backend::InProcess), modelled);
}

#[test]
fn messages_arrive_over_timed_network_with_loss_and_corruption() {
    let text =
        "network = { topology = 'torus:3x3', corruption = '1%' }\n[[link]]\nloss = '2%'\nreordering = '2%'";
    let testbed = Setup::from_file(text).start(Backend::InProcess);
    measure_echo(open_port(&testbed, 0), open_port(&testbed, 8), 40, 30_000);
    assert!(testbed.total(Counter::BadCrc) > 0 && testbed.total(Counter::Lost) > 0);
}

#[test]
fn functions_of_one_nic_share_link_round_robin() {
    let testbed = Setup::from_file("clock = 'virtual'").start(Backend::InProcess);
    let (mut senders, mut receiver) = ([testbed.nic(0), testbed.nic(0), testbed.nic(0)], testbed.nic(1));
    for sender in &mut senders {
        let frame = [&receiver.mac().0[..], &sender.mac().0, &[0x88; 1000]].concat();
        (0..50).for_each(|_| sender.send_frame(&frame).unwrap());
    }
    let mut next_sender = || receiver.receive_frame(TIMEOUT).unwrap().unwrap()[11];
    let order: Vec<u8> = std::iter::repeat_with(&mut next_sender).take(150).collect();
    for function in 0..3 {
        assert!(
            (19..=21).contains(&order[..60].iter().filter(|&&sender| sender == function).count()),
            "{order:?}"
        );
    }
}

#[test]
fn broadcast_reaches_every_other_function_once() {
    let testbed = Setup::from_file("network.topology = 'chain:3'").start(Backend::InProcess);
    let mut nics = [0, 0, 1, 2, 2].map(|nic| testbed.nic(nic));
    nics[0].send_frame(&[0xff; 64]).unwrap();
    let received_counts = nics
        .map(|mut nic| std::iter::from_fn(|| nic.receive_frame(Duration::from_millis(1)).unwrap()).count());
    assert_eq!(received_counts, [0, 1, 1, 1, 1]);
}

#[test]
fn reliable_traffic_survives_link_failure_when_mapper_reroutes() {
    let text = "network.topology = 'mesh:2x2'\noutage = [{ cable = 'switch0.2', from = '400 ms' }]";
    let testbed = Setup::from_file(text).start(Backend::InProcess);
    let (mut mapper, runtime) = (mapper::open(testbed.device(2)).unwrap(), testbed.runtime().clone());
    assert_eq!(mapper.refresh().unwrap().unwrap().wiring.cables().len(), 8);
    let is_done = Arc::new(AtomicBool::new(false));
    let should_stop = is_done.clone();
    let run_mapper = move || {
        let maps =
            std::iter::repeat_with(|| mapper.refresh().unwrap()).take_while(|_| !should_stop.load(Relaxed));
        maps.flatten().map(|map| map.wiring.cables().len()).collect::<Vec<_>>()
    };
    let mapper_thread = runtime.spawn("mapper", run_mapper).unwrap();

    measure_echo(open_port(&testbed, 0), open_port(&testbed, 1), 300, 50_000);
    is_done.store(true, Relaxed);
    assert!(testbed.total(Counter::LinkDown) > 0, "the link must fail while the traffic is running");
    assert_eq!(mapper_thread.join(TIMEOUT).unwrap(), [7]);
}

#[test]
fn mapper_discovers_network_with_fast_and_paced_clocks() {
    for clock in ["fast", "paced"] {
        let testbed = Setup::from_file(&format!("clock = '{clock}'\nnodes = 5")).start(Backend::Process);
        let mut mapper = mapper::open(testbed.device(3)).unwrap();
        mapper.timeout = TIMEOUT;
        let map = mapper.refresh().unwrap().unwrap();
        assert_eq!((map.origin, map.nodes().count(), map.switches().count()), (3, 5, 1));
    }
}

#[test]
fn route_update_is_ignored_from_function_without_mapper_claim() {
    let testbed = Setup::from_file("clock = 'virtual'").start(Backend::InProcess);
    let mut nic = testbed.nic_with(0, &Config { extension: false, ..Config::default() });
    assert!(matches!(nic.extension_command(CLAIM_COMMAND, [0; 3]), Err(Error::Unsupported(_))));
    let route_removal = MapperPacket {
        request_id: 1,
        origin: 0,
        route: vec![0],
        message: MapperMessage::SetRoutes(vec![(1, None)]),
    };
    nic.send_frame(&route_removal.to_frame(nic.mac())).unwrap();
    nic.flush(TIMEOUT).unwrap();
    measure_echo(open_port(&testbed, 0), open_port(&testbed, 1), 1, 8);
}
