//! Messaging tests in real time, with the firmware in a separate process.

use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::thread;

use lanai_driver::myri10g::Card;
use lanai_driver::seam::{DmaMemory, MappedRegion};
use lanai_harness::{FirmwareProcess, Rule};
use lanai_protocol::myri10g;
use lanai_protocol::pci::Access;
use lanai_transport::{
    ATTACH_COMMAND, Endpoint, FlowId, Opcode, OperationHeader, Payload, Service, ring, work,
};
use lanai_userlib::{
    Descriptor, Envelope, Error, Filter, MAX_MESSAGE, MemoryAttributes, MemoryHandle, Priority, Queue,
    Reliability, RemoteAddr, ViAddr,
};

use super::*;

fn open_process_adapter(firmware: &FirmwareProcess, nic: usize, transport: Transport) -> Adapter {
    open_adapter_on(firmware.open_device(nic).unwrap(), transport)
}

#[test]
fn threads_share_adapters_on_every_transport_pair() {
    let firmware = FirmwareProcess::start(2).unwrap();
    for [first, second] in TRANSPORT_PAIRS {
        let (local, remote) =
            (open_process_adapter(&firmware, 0, first), open_process_adapter(&firmware, 1, second));
        let (client, server) = (&local.port(1).unwrap(), &remote.port(1).unwrap());
        thread::scope(|scope| {
            for tag in 0..3 {
                scope.spawn(move || {
                    for len in (0..30).map(|round| round * 3000) {
                        client.inject(Envelope::new(server.address(), tag), &random_bytes(len, tag)).unwrap();
                        assert!(
                            client.receive_vec(Filter::tag(tag), TIMEOUT).unwrap().1
                                == random_bytes(len, tag)
                        );
                    }
                });
                scope.spawn(move || {
                    for _ in 0..30 {
                        let (message, bytes) = server.receive_vec(Filter::tag(tag), TIMEOUT).unwrap();
                        server.inject(Envelope::new(message.peer, tag), &bytes).unwrap();
                    }
                });
            }
        });
    }
}

#[test]
fn rdma_to_unmapped_memory_completes_without_calls_at_target() {
    let firmware = FirmwareProcess::start(2).unwrap();
    for transport in [Transport::Offload, Transport::Software] {
        let (local, remote) = (
            open_process_adapter(&firmware, 0, Transport::Offload),
            open_process_adapter(&firmware, 1, transport),
        );
        let (vi, _peer) = connect_vis(
            &local,
            &remote,
            ViAttributes { reliability: Reliability::Reception, ..ViAttributes::default() },
        );
        let bytes = random_bytes(6 << 20, 1);
        let region = remote.register(vec![0; bytes.len()], MemoryAttributes::SHARED).unwrap();
        vi.post_send(Descriptor::write(Buffer::from(bytes.clone()), region.remote())).unwrap();
        vi.post_send(Descriptor::read(local.buffer(bytes.len()).unwrap(), region.remote())).unwrap();
        vi.wait(Queue::Send, TIMEOUT).unwrap().result.unwrap();
        assert!(*vi.wait(Queue::Send, TIMEOUT).unwrap().into_buffer().unwrap() == bytes);
        assert!(region.deregister().into_vec() == bytes);
    }
}

#[test]
fn receive_fails_with_peer_address_when_peer_is_killed() {
    const SERVER_MAC_VARIABLE: &str = "LANAI_TEST_SERVER";
    if let Ok(server) = std::env::var(SERVER_MAC_VARIABLE) {
        let vi = Adapter::open("nic1").unwrap().vi(ViAttributes::default()).unwrap();
        vi.connect("", &ViAddr::new(server.parse().unwrap(), "server"), TIMEOUT).unwrap();
        return thread::sleep(TIMEOUT);
    }
    let firmware = FirmwareProcess::start(2).unwrap();
    let adapter = open_process_adapter(&firmware, 0, Transport::Offload);
    let (listener, vi) = (adapter.listen("server").unwrap(), adapter.vi(ViAttributes::default()).unwrap());
    let mut child = Command::new(std::env::current_exe().unwrap())
        .arg("receive_fails_with_peer_address_when_peer_is_killed")
        .env(SERVER_MAC_VARIABLE, adapter.mac().to_string())
        .env("LANAI_DIR", firmware.socket_directory())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    vi.post_receive(adapter.buffer(8).unwrap(), 0).unwrap();
    listener.wait(TIMEOUT).unwrap().accept(&vi).unwrap();
    adapter.ping(vi.peer(), 1, TIMEOUT).unwrap();
    child.kill().and(child.wait()).unwrap();
    let completion = vi.wait(Queue::Receive, TIMEOUT).unwrap();
    assert_eq!(
        (completion.is_flushed, completion.result),
        (true, Err(Fault { peer: vi.peer(), cause: Cause::PeerGone }))
    );
}

#[test]
fn all_buffers_are_returned_when_firmware_is_killed() {
    for transport in [Transport::Offload, Transport::Software] {
        let mut firmware = FirmwareProcess::start(2).unwrap();
        let (local, remote) =
            (open_process_adapter(&firmware, 0, transport), open_process_adapter(&firmware, 1, transport));
        let ((vi, _peer), port, remote_port) = (
            connect_vis(&local, &remote, ViAttributes::default()),
            local.port(1).unwrap(),
            remote.port(1).unwrap(),
        );
        let region = local.register(vec![5; 10], MemoryAttributes::SHARED).unwrap();
        vi.post_receive(local.buffer(8).unwrap(), 0).unwrap();
        port.receive(Filter::ANY, local.buffer(8).unwrap(), 0).unwrap();
        port.send(Envelope::new(remote_port.address(), 0), local.buffer(100_000).unwrap(), 0).unwrap();
        firmware.kill();
        assert_eq!(vi.wait(Queue::Receive, TIMEOUT).unwrap().result.unwrap_err().cause, Cause::DeviceLost);
        assert_eq!(
            [(); 2].map(|()| port.wait(TIMEOUT).unwrap().result.unwrap_err().cause),
            [Cause::DeviceLost; 2]
        );
        assert!(matches!(port.wait(TIMEOUT), Err(Error::DeviceLost(_))));
        assert!(matches!(
            port.inject(Envelope::new(remote_port.address(), 0), &[]),
            Err(Error::DeviceLost(_))
        ));
        assert_eq!(*region.deregister(), [5; 10]);
    }
}

#[test]
fn function_cannot_access_memory_of_sibling_function() {
    let firmware = FirmwareProcess::start(1).unwrap();
    let (owner, sibling) = (
        open_process_adapter(&firmware, 0, Transport::Offload),
        open_process_adapter(&firmware, 0, Transport::Offload),
    );
    let (owner_port, port) = (owner.port(1).unwrap(), sibling.port(1).unwrap());
    let private = MemoryAttributes { tag: owner.allocate_protection_tag(), ..MemoryAttributes::SHARED };
    let region = owner.register(make_buffer(&owner, true, &[7; 4096]), private).unwrap();
    // The owner's handle is invalid on the sibling's function. On the owner's function, the protection tag does not
    // match.
    for target in [owner_port.address(), port.address()] {
        for handle in [region.handle(), MemoryHandle(0)] {
            port.put(target, Priority::Low, vec![1; 8].into(), RemoteAddr { address: 0, handle }, 0).unwrap();
            port.get(target, Priority::Low, vec![1; 8].into(), RemoteAddr { address: 0, handle }, 0).unwrap();
            for completion in [(); 2].map(|()| port.wait(TIMEOUT).unwrap()) {
                assert_eq!(
                    (completion.result.unwrap_err().cause, &*completion.buffer),
                    (Cause::RemoteProtection, &[1; 8][..])
                );
            }
        }
    }
    assert!(*region.deregister() == [7; 4096]);
}

#[test]
fn transfer_from_bus_address_of_other_function_halts_sender() {
    let firmware = FirmwareProcess::start(1).unwrap();
    let (owner, device) = (firmware.open_device(0).unwrap(), firmware.open_device(0).unwrap());
    let card = Card::open(&device).unwrap();
    let extension = card.enable_extension(Default::default()).unwrap().unwrap();
    let rings = DmaMemory::new(&device, ring::SHARED_BYTES).unwrap();
    // The second mapping is above every bus address that `device` has mapped.
    let owner_mappings = [(); 2].map(|()| DmaMemory::new(&owner, 64 << 20).unwrap());
    card.tell(myri10g::Command(ATTACH_COMMAND), rings.address(), 0).unwrap();
    let mut ring = ring::Producer::<ring::WorkRing>::default();
    let (flow, port, service) = (FlowId(0), Endpoint::port(1), Service::default());
    let open =
        work::OpenFlow { flow, source: port, target: port, service, peer: card.mac(), is_reliable: true };
    let operation = OperationHeader::message(Opcode::Datagram, 64);
    let send = work::Transfer { source: Some(owner_mappings[1].address()), flow, len: 64, operation };
    assert!(ring.push(rings.span(), &open, Payload::EMPTY) && ring.push(rings.span(), &send, Payload::EMPTY));
    extension.wake_firmware().unwrap();
    device.runtime().poll_for("the failure", TIMEOUT, || Ok(extension.check_failure().err())).unwrap();
    let violations = firmware.connect_control().unwrap().status().unwrap().violations;
    assert_eq!(
        violations.iter().map(|violation| (violation.function.function, violation.rule)).collect::<Vec<_>>(),
        [(1, Rule::UnmappedDma)]
    );
}

struct MappedFile(MappedRegion);

#[allow(unsafe_code)]
impl AsMut<[u8]> for MappedFile {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the file is unlinked, and nothing else accesses it while this slice is borrowed.
        unsafe { std::slice::from_raw_parts_mut(self.0.span().as_ptr().as_ptr(), self.0.len()) }
    }
}

#[test]
fn rdma_reads_and_writes_memory_mapped_file() {
    const LEN: usize = 300_000;
    let firmware = FirmwareProcess::start(2).unwrap();
    for transport in [Transport::Offload, Transport::Software] {
        let (local, remote) = (
            open_process_adapter(&firmware, 0, Transport::Offload),
            open_process_adapter(&firmware, 1, transport),
        );
        let reliability = Reliability::Reception;
        let (vi, _peer) =
            connect_vis(&local, &remote, ViAttributes { reliability, ..ViAttributes::default() });
        let (file, mut bytes) = (tempfile::tempfile().unwrap(), random_bytes(LEN, 1));
        file.write_all_at(&bytes, 0).unwrap();
        let mapped = MappedFile(MappedRegion::map_file(&file, 0, LEN, Access::READ_WRITE).unwrap());
        let region = remote.register(Buffer::from_owner(mapped), MemoryAttributes::SHARED).unwrap();
        vi.post_send(Descriptor::read(local.buffer(LEN).unwrap(), region.remote())).unwrap();
        assert!(*vi.wait(Queue::Send, TIMEOUT).unwrap().into_buffer().unwrap() == bytes);
        vi.post_send(Descriptor::write(Buffer::from(random_bytes(LEN, 2)), region.remote())).unwrap();
        vi.wait(Queue::Send, TIMEOUT).unwrap().result.unwrap();
        drop(region);
        file.read_exact_at(&mut bytes, 0).unwrap();
        assert!(bytes == random_bytes(LEN, 2));
    }
}

#[test]
#[ignore = "needs 4 GiB of memory"]
fn maximum_size_message_arrives_on_vi_and_port() {
    let (firmware, bytes) = (FirmwareProcess::start(2).unwrap(), random_bytes(MAX_MESSAGE, 1));
    for (transport, is_mapped) in
        [(Transport::Offload, true), (Transport::Offload, false), (Transport::Software, false)]
    {
        let (local, remote) =
            (open_process_adapter(&firmware, 0, transport), open_process_adapter(&firmware, 1, transport));
        let (sender, receiver) = connect_vis(&local, &remote, ViAttributes::default());
        let receive_buffer =
            if is_mapped { remote.buffer(MAX_MESSAGE).unwrap() } else { vec![0; MAX_MESSAGE].into() };
        receiver.post_receive(receive_buffer, 0).unwrap();
        sender.post_send(Descriptor::send(make_buffer(&local, is_mapped, &bytes))).unwrap();
        let mut received = receiver.wait(Queue::Receive, 4 * TIMEOUT).unwrap().into_buffer().unwrap();
        assert!(*received == bytes);

        received.fill(0);
        let sent = sender.wait(Queue::Send, TIMEOUT).unwrap().into_buffer().unwrap();
        let (sender, receiver) = (local.port(1).unwrap(), remote.port(1).unwrap());
        receiver.receive(Filter::ANY, received, 0).unwrap();
        sender.send(Envelope::new(receiver.address(), 0), sent, 0).unwrap();
        assert!(*receiver.wait(4 * TIMEOUT).unwrap().buffer == bytes);
    }
}
