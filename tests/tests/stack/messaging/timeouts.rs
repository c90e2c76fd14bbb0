//! The peer timeout, slow links, and pauses.

use lanai_userlib::provider::AdapterExt;
use lanai_userlib::{
    AdapterOptions, Descriptor, Envelope, Error, Filter, MemoryAttributes, PortAddr, Priority, Queue,
};

use super::*;

pub(super) const LONG_TIMEOUT: Duration = Duration::from_secs(900);
const SECOND: Duration = Duration::from_secs(1);

pub(super) fn open_adapter_with(
    simulation: &Simulation,
    nic: usize,
    transport: Transport,
    peer_timeout: Duration,
) -> Adapter {
    let (device, options) =
        (simulation.device(nic).unwrap(), AdapterOptions::default().with_peer_timeout(peer_timeout));
    match transport {
        Transport::Offload => Adapter::new_with(device, &options),
        Transport::Software => {
            Adapter::on_host_with(Nic::open(device, &Config::default()).unwrap(), &options)
        }
    }
    .unwrap()
}

fn simulate_outage(simulation: &Simulation, nic: usize, duration: Duration) {
    simulation.with_firmware(|firmware| firmware.set_link(nic, false)).unwrap();
    simulation.runtime().sleep(duration);
    simulation.with_firmware(|firmware| firmware.set_link(nic, true)).unwrap();
}

#[test]
fn open_fails_when_peer_timeout_is_out_of_range() {
    let simulation = Simulation::new(&Cluster::new(1)).unwrap();
    for peer_timeout in [Duration::ZERO, Duration::MAX] {
        let options = AdapterOptions::default().with_peer_timeout(peer_timeout);
        let result = Adapter::new_with(simulation.device(0).unwrap(), &options);
        assert!(
            matches!(result, Err(error @ Error::Invalid(_)) if error.to_string().contains("peer_timeout"))
        );
    }
}

#[test]
fn long_peer_timeout_survives_outage_but_not_peer_exit() {
    for (cluster, transports) in all_configurations() {
        let simulation = start_simulation(&cluster);
        let [local, remote] =
            [0, 1].map(|nic| open_adapter_with(&simulation, nic, transports[nic], LONG_TIMEOUT));
        let ((sender, receiver), port) =
            (connect_vis(&local, &remote, ViAttributes::default()), local.port(1).unwrap());
        receiver.post_receive(remote.buffer(8).unwrap(), 0).unwrap();
        sender.send_copy(b"late", None, 0).unwrap();
        simulate_outage(&simulation, 1, 100 * SECOND);
        assert_eq!(*receiver.wait(Queue::Receive, SECOND).unwrap().into_buffer().unwrap(), *b"late");

        let unopened = Envelope::new(PortAddr { node: remote.mac(), port: 1 }, 0);
        let send_to_unopened_port = |timeout| {
            port.send(unopened, vec![0].into(), 0).unwrap();
            port.wait(timeout).unwrap().result.unwrap_err().cause
        };
        assert_eq!(send_to_unopened_port(11 * SECOND), Cause::Closed);
        sender.post_receive(local.buffer(8).unwrap(), 0).unwrap();
        drop((receiver, remote));
        sender.wait(Queue::Receive, SECOND).unwrap().result.unwrap_err();
        assert_eq!(send_to_unopened_port(SECOND / 2), Cause::PeerGone);
    }
}

#[test]
fn send_fails_promptly_after_peer_exit_and_reaches_successor() {
    for (cluster, transports) in all_configurations() {
        let simulation = start_simulation(&cluster);
        let open_adapter = |nic: usize| open_adapter_with(&simulation, nic, transports[nic], LONG_TIMEOUT);
        let (sender, receiver) = (open_adapter(0).port(1).unwrap(), open_adapter(1).port(1).unwrap());
        let envelope = Envelope::new(receiver.address(), 0);
        let post_send = || sender.send(envelope, vec![7].into(), 0).unwrap();
        let wait_for_send = || sender.wait(SECOND / 2).unwrap().result.map_err(|fault| fault.cause);
        post_send();
        assert_eq!(wait_for_send(), Ok(()));

        drop(receiver);
        // The first send uses the established flow, and the second opens a new one.
        for _ in 0..2 {
            post_send();
            assert_eq!(wait_for_send(), Err(Cause::PeerGone));
        }

        // A running successor gets the full timeout for opening its port.
        let successor = open_adapter(1);
        post_send();
        simulation.runtime().sleep(5 * SECOND);
        let receiver = successor.port(1).unwrap();
        assert_eq!(wait_for_send(), Ok(()));
        assert_eq!(receiver.receive_vec(Filter::ANY, SECOND).unwrap().1, [7]);
    }
}

#[test]
fn port_drop_waits_for_its_sends_as_long_as_the_peer_timeout() {
    for (cluster, transports) in all_configurations() {
        let simulation = start_simulation(&cluster);
        let open_port =
            |nic: usize| open_adapter_with(&simulation, nic, transports[nic], LONG_TIMEOUT).port(1).unwrap();
        let (sender, receiver) = (open_port(0), open_port(1));
        let envelope = Envelope::new(receiver.address(), 0);
        let send_and_drop = move || sender.inject(envelope, b"late").unwrap();
        let thread = simulation.runtime().spawn("sender", send_and_drop).unwrap();
        simulate_outage(&simulation, 1, 30 * SECOND);
        assert_eq!(receiver.receive_vec(Filter::ANY, 30 * SECOND).unwrap().1, b"late");
        thread.join(LONG_TIMEOUT).unwrap();
    }
}

#[test]
fn stream_survives_when_both_sides_open_flows_on_a_slow_path() {
    for transports in TRANSPORT_PAIRS {
        let testbed = lanai_harness::Testbed::in_process(2);
        let [sender, receiver] =
            [0, 1].map(|nic| open_adapter_on(testbed.device(nic), transports[nic]).port(1).unwrap());
        testbed.inject(0, "delay 5100ms".parse().unwrap());
        let messages = (0..8).map(|tag| (tag, random_bytes(if tag % 2 == 0 { 50_000 } else { 16 }, tag)));
        for (tag, bytes) in messages.clone() {
            sender.send(Envelope::new(receiver.address(), tag), bytes.into(), 0).unwrap();
        }
        for expected in messages {
            let (message, bytes) = receiver.receive_vec(Filter::ANY, LONG_TIMEOUT).unwrap();
            assert!((message.tag, bytes) == expected);
        }
    }
}

#[test]
fn messages_arrive_when_round_trip_exceeds_default_timeout() {
    for transports in TRANSPORT_PAIRS {
        let testbed = lanai_harness::Testbed::in_process(2);
        let [sender, receiver] =
            [0, 1].map(|nic| open_adapter_on(testbed.device(nic), transports[nic]).port(1).unwrap());
        testbed.inject(0, "delay 5100ms".parse().unwrap());
        for len in [8, 100_000, 8] {
            receiver.receive(Filter::ANY, vec![0; len].into(), 0).unwrap();
            sender.send(Envelope::new(receiver.address(), 0), random_bytes(len, 1).into(), 0).unwrap();
            let [sent, received] = [&sender, &receiver].map(|port| port.wait(LONG_TIMEOUT).unwrap());
            assert_eq!((sent.result, received.result), (Ok(()), Ok(())));
            assert!(*received.buffer == random_bytes(len, 1));
            // The next message needs new flows.
            testbed.runtime().sleep(20 * SECOND);
        }
    }
}

#[test]
fn get_completes_when_outage_exceeds_only_the_responders_timeout() {
    const LEN: usize = 8 << 20;
    for is_mapped in [true, false] {
        let simulation = Simulation::new(&"clock = 'virtual'".parse().unwrap()).unwrap();
        let local = open_adapter_with(&simulation, 0, Transport::Offload, LONG_TIMEOUT);
        let remote = open_adapter_with(&simulation, 1, Transport::Offload, SECOND);
        let (requester, responder, bytes) =
            (local.port(1).unwrap(), remote.port(1).unwrap(), random_bytes(LEN, 1));
        let region =
            remote.register(make_buffer(&remote, is_mapped, &bytes), MemoryAttributes::SHARED).unwrap();
        requester
            .get(responder.address(), Priority::Low, local.buffer(LEN).unwrap(), region.remote(), 0)
            .unwrap();
        wait_until(&local, || local.query_counters().unwrap().received_bytes > 200_000);
        simulate_outage(&simulation, 1, 5 * SECOND);
        let completion = requester.wait(TIMEOUT).unwrap();
        // The engine retransmits read responses from mapped memory. Responses that the library copies from unmapped
        // memory are discarded with their flow, and the loss is reported.
        match is_mapped {
            true => assert!(completion.result.is_ok() && *completion.buffer == bytes),
            false => assert_eq!(completion.result, fault_from(&remote, Cause::Unreachable)),
        }
    }
}

#[test]
fn wait_does_not_count_time_in_which_waiter_was_stopped() {
    run_offloaded(|local, _| {
        let (runtime, mut was_stopped) = (local.runtime(), false);
        let start = runtime.now();
        let stop_once = || {
            if runtime.now() > start && !std::mem::replace(&mut was_stopped, true) {
                runtime.sleep(25 * SECOND);
            }
            false
        };
        assert!(matches!(local.wait_any(&[], 3 * SECOND, stop_once), Err(Error::Timeout { .. })));
        assert!((27 * SECOND..29 * SECOND).contains(&(runtime.now() - start)));
    });
}

#[test]
fn vi_wait_and_flush_report_fault_when_no_descriptor_is_posted() {
    run_on_each_transport_pair(|local, remote| {
        let (vi, peer) = connect_vis(&local, &remote, ViAttributes::default());
        drop(peer);
        assert!(matches!(
            vi.wait(Queue::Receive, TIMEOUT),
            Err(Error::Fault(Fault { cause: Cause::Closed, .. }))
        ));

        let (vi, _peer) = connect_vis(
            &local,
            &remote,
            ViAttributes { service: vi.attributes().service.capped(1), ..vi.attributes() },
        );
        (0..100).for_each(|_| vi.inject(&[0; 500], None).unwrap());
        vi.disconnect();
        assert!(matches!(vi.flush(TIMEOUT), Err(Error::Fault(Fault { cause: Cause::Disconnected, .. }))));
        vi.flush(TIMEOUT).unwrap();
    });
}

#[test]
fn vi_dropped_during_panic_delivers_its_sends() {
    run_on_each_transport_pair(|local, remote| {
        let ((sender, receiver), bytes) =
            (connect_vis(&local, &remote, ViAttributes::default()), random_bytes(3 << 20, 1));
        receiver.post_receive(remote.buffer(bytes.len()).unwrap(), 0).unwrap();
        sender.post_send(Descriptor::send(Buffer::from(bytes.clone()))).unwrap();
        let drop_while_unwinding = std::panic::AssertUnwindSafe(move || {
            let _sender = sender;
            std::panic::resume_unwind(Box::new(()));
        });
        std::panic::catch_unwind(drop_while_unwinding).unwrap_err();
        assert!(*receiver.wait(Queue::Receive, TIMEOUT).unwrap().into_buffer().unwrap() == bytes);
    });
}

#[test]
fn software_transport_survives_stopped_firmware() {
    use rustix::process::{Pid, Signal, kill_process};
    let firmware = lanai_harness::FirmwareProcess::start(2).unwrap();
    let [sender, receiver] = [0, 1].map(|nic| {
        let nic = Nic::open(firmware.open_device(nic).unwrap(), &Config::default()).unwrap();
        let options = AdapterOptions::default().with_peer_timeout(LONG_TIMEOUT);
        Adapter::on_host_with(nic, &options).unwrap().port(1).unwrap()
    });
    let pid = Pid::from_raw(firmware.id() as i32).unwrap();
    kill_process(pid, Signal::STOP).unwrap();
    sender.send(Envelope::new(receiver.address(), 0), vec![7].into(), 0).unwrap();
    let while_stopped = sender.wait(5 * SECOND);
    kill_process(pid, Signal::CONT).unwrap();
    assert!(matches!(while_stopped, Err(Error::Timeout { .. })), "{while_stopped:?}");
    assert_eq!(sender.wait(TIMEOUT).unwrap().result, Ok(()));
    assert_eq!(receiver.receive_vec(Filter::ANY, TIMEOUT).unwrap().1, [7]);
}
