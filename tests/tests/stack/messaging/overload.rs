//! Overload causes backpressure or a typed error, and idle flows are freed.

use lanai_harness::FirmwareProcess;
use lanai_transport::MAX_FLOWS;
use lanai_userlib::{AdapterOptions, Envelope, Filter, MemoryAttributes, Port, PortAddr};

use super::timeouts::{LONG_TIMEOUT, open_adapter_with};
use super::*;

const MESSAGE_LEN: usize = 8000;

fn open_ports(adapter: &Adapter, count: u16) -> Vec<Port> {
    (100..100 + count).map(|number| adapter.port(number).unwrap()).collect()
}

fn inject_all_to_all(senders: &[Port], receivers: &[Port], bytes: &[u8]) {
    for sender in senders {
        let mut batch = sender.batch();
        receivers
            .iter()
            .for_each(|target_port| batch.inject(Envelope::new(target_port.address(), 0), bytes).unwrap());
    }
}

fn assert_all_to_all_arrives(senders: &[Port], receivers: &[Port], expected: &[u8]) {
    for receiver in receivers {
        for _ in senders {
            assert!(receiver.receive_vec(Filter::ANY, TIMEOUT).unwrap().1 == expected);
        }
        assert!(receiver.peek(Filter::ANY).is_none());
    }
}

fn assert_message_arrives(source_port: &Port, target_port: &Port, len: usize) {
    let bytes = random_bytes(len, 1);
    source_port.send(Envelope::new(target_port.address(), 0), bytes.clone().into(), 0).unwrap();
    assert!(target_port.receive_vec(Filter::ANY, TIMEOUT).unwrap().1 == bytes);
    source_port.wait(TIMEOUT).unwrap().result.unwrap();
}

#[test]
fn healthy_flow_and_registration_work_when_blocked_flows_exceed_send_buffer_budget() {
    for transport in [Transport::Offload, Transport::Software] {
        let simulation = Simulation::new(&Cluster::new(3)).unwrap();
        let sender = open_adapter_with(&simulation, 0, transport, LONG_TIMEOUT);
        let [blocked, healthy] = [1, 2].map(|nic| open_adapter(&simulation, nic, Transport::Offload));
        // 95 × 95 messages are 72 MB, and the engine's send buffer budget is 64 MiB.
        let (senders, receivers) = (open_ports(&sender, 95), open_ports(&blocked, 95));
        simulation.with_firmware(|firmware| firmware.set_link(1, false)).unwrap();
        let bytes = random_bytes(MESSAGE_LEN, 2);
        inject_all_to_all(&senders, &receivers, &bytes);

        let (source_port, target_port) = (sender.port(1).unwrap(), healthy.port(1).unwrap());
        [8, MESSAGE_LEN, 200_000]
            .into_iter()
            .for_each(|len| assert_message_arrives(&source_port, &target_port, len));
        drop(sender.register(vec![0; 64], MemoryAttributes::default()).unwrap());

        simulation.with_firmware(|firmware| firmware.set_link(1, true)).unwrap();
        assert_all_to_all_arrives(&senders, &receivers, &bytes);
    }
}

/// Allocates untouched buffers until the firmware rejects every further mapping.
fn exhaust_heap(adapter: &Adapter) -> Vec<Buffer> {
    let mut buffers = Vec::new();
    for len in (14..=40).rev().map(|exponent| 1 << exponent) {
        buffers.extend(std::iter::from_fn(|| adapter.buffer(len).ok()));
    }
    buffers
}

#[test]
fn unmapped_memory_is_sent_when_no_bounce_buffer_can_be_mapped() {
    let firmware = FirmwareProcess::start(2).unwrap();
    let options = AdapterOptions::default().with_peer_timeout(LONG_TIMEOUT);
    let [sender, receiver] =
        [0, 1].map(|nic| Adapter::new_with(firmware.open_device(nic).unwrap(), &options).unwrap());
    let (source_port, target_port) = (sender.port(1).unwrap(), receiver.port(1).unwrap());
    let _buffers = exhaust_heap(&sender);
    assert_message_arrives(&source_port, &target_port, 100_000);

    // Rate-limited flows exhaust the send buffer budget, after which even eager messages would need a bounce buffer.
    let (throttled, sinks) = (sender.port(2).unwrap(), open_ports(&receiver, 36));
    let unlimited = lanai_userlib::PortOptions::default().low;
    throttled.set_service(lanai_userlib::Priority::Low, unlimited.capped(1));
    let bytes = random_bytes(MESSAGE_LEN, 2);
    (0..128).for_each(|_| inject_all_to_all(std::slice::from_ref(&throttled), &sinks, &bytes));
    let sent_before = sender.query_counters().unwrap().sent;
    assert_message_arrives(&source_port, &target_port, MESSAGE_LEN);
    assert!(
        sender.query_counters().unwrap().sent - sent_before > 100,
        "the message must be sent in small fragments"
    );
    throttled.set_service(lanai_userlib::Priority::Low, unlimited);
    throttled.flush(4 * TIMEOUT).unwrap();
}

#[test]
fn send_fails_with_too_many_flows_and_succeeds_when_flows_are_idle() {
    run_with_direct_path(|local, remote| {
        let port_count = MAX_FLOWS.isqrt() as u16;
        let (senders, receivers) = (open_ports(&local, port_count), open_ports(&remote, port_count));
        let (source_port, target_port) = (local.port(1).unwrap(), remote.port(1).unwrap());
        // No virtual time passes here, so every flow is still busy.
        inject_all_to_all(&senders, &receivers, b"x");
        source_port.send(Envelope::new(target_port.address(), 0), vec![7].into(), 0).unwrap();
        let failed = source_port.wait(TIMEOUT).unwrap();
        assert_eq!((failed.result, &*failed.buffer), (fault_from(&remote, Cause::TooManyFlows), &[7][..]));

        assert_all_to_all_arrives(&senders, &receivers, b"x");
        senders.iter().for_each(|sender| sender.flush(TIMEOUT).unwrap());
        local.query_counters().unwrap();
        assert_message_arrives(&source_port, &target_port, 8);
    });
}

#[test]
fn flow_to_group_address_does_not_stop_adapter() {
    run_offloaded(|local, _| {
        let broadcast = PortAddr { node: lanai_userlib::MacAddr::BROADCAST, port: 1 };
        local.port(1).unwrap().reserve(broadcast, lanai_userlib::Priority::Low, 1000).unwrap_err();
        local.query_counters().unwrap();
    });
}

#[test]
fn idle_flows_close_and_reopen_unless_reserved() {
    with_and_without_direct_path(|simulation| {
        let [local, remote] = [0, 1].map(|nic| open_adapter(simulation, nic, Transport::Offload));
        let count_flows = || -> u32 {
            let functions = simulation.status().functions;
            functions.iter().flat_map(|function| &function.classes).map(|class| class.flows).sum()
        };
        let (source_port, target_port) = (local.port(1).unwrap(), remote.port(1).unwrap());
        let region = remote.register(remote.buffer(8).unwrap(), MemoryAttributes::SHARED).unwrap();
        for expected_flow_count in [0, 0, 1] {
            [8, 100_000].into_iter().for_each(|len| assert_message_arrives(&source_port, &target_port, len));
            source_port
                .get(
                    target_port.address(),
                    lanai_userlib::Priority::Low,
                    vec![0; 8].into(),
                    region.remote(),
                    0,
                )
                .unwrap();
            source_port.wait(TIMEOUT).unwrap().result.unwrap();
            assert!(count_flows() >= 4);
            if expected_flow_count == 1 {
                source_port.reserve(target_port.address(), lanai_userlib::Priority::Low, 1000).unwrap();
            }
            local.runtime().sleep(Duration::from_secs(10));
            assert_eq!(count_flows(), expected_flow_count);
        }
    });
}

fn is_paged_in(address: usize) -> bool {
    use std::os::unix::fs::FileExt;
    let mut entry = [0; 8];
    let offset = address / rustix::param::page_size() * entry.len();
    std::fs::File::open("/proc/self/pagemap").unwrap().read_exact_at(&mut entry, offset as u64).unwrap();
    u64::from_le_bytes(entry) >> 63 == 1
}

#[test]
fn heap_releases_unused_arenas_and_keeps_live_buffers() {
    for transport in [Transport::Offload, Transport::Software] {
        let simulation = Simulation::new(&Cluster::new(1)).unwrap();
        let adapter = open_adapter(&simulation, 0, transport);
        let kept = make_buffer(&adapter, true, &[7; 1000]);
        let burst: Vec<Buffer> = (0..30).map(|_| make_buffer(&adapter, true, &vec![1; 1 << 20])).collect();
        let addresses: Vec<usize> = burst.iter().map(|buffer| buffer.as_ptr().addr()).collect();
        let count_paged_in = || addresses.iter().filter(|address| is_paged_in(**address)).count();
        drop(burst);
        assert_eq!(count_paged_in(), addresses.len());
        adapter.runtime().sleep(Duration::from_secs(3));
        // Other tests' threads may have mapped some of the addresses again.
        assert!(count_paged_in() < addresses.len());
        assert!(*kept == [7; 1000] && *adapter.buffer(1 << 20).unwrap() == *vec![0; 1 << 20]);
    }
}
