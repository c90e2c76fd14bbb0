//! Valid VI, port, RDMA and collective workloads, which run while a device or link corrupts their traffic.

use std::time::Duration;

use lanai_driver::Nic;
use lanai_firmware::Simulation;
use lanai_userlib::group::{Algorithm, Site, Sum};
use lanai_userlib::{
    Adapter, Buffer, Descriptor, Envelope, Filter, Group, GroupOptions, MemoryAttributes, PortAddr, Priority,
    Queue, Reliability, Result, Vi, ViAddr, ViAttributes,
};

use super::frames::small_nic_config;
use super::input::Input;
use crate::random_bytes;

const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq, Eq)]
enum WorkloadKind {
    ViMessages,
    Rdma,
    Ports,
    Broadcast,
    AllReduce,
}

pub(super) struct Workload {
    kind: WorkloadKind,
    /// Bit `n` is set if NIC `n` uses the software transport.
    software_transport_mask: u8,
    /// Bits that select among the variants of each workload kind.
    variant_bits: u8,
    payload: Vec<u8>,
}

impl Workload {
    pub(super) const NODE_COUNT: usize = 3;

    pub(super) fn new(input: &mut Input) -> Workload {
        use WorkloadKind::*;
        let kind = input.choose(&[ViMessages, Rdma, Ports, Broadcast, AllReduce]);
        // Combining two bits per NIC selects the software transport with probability 1/4.
        let transport_bits = input.next_byte();
        let software_transport_mask = transport_bits & (transport_bits >> 4);
        Workload {
            kind,
            software_transport_mask,
            variant_bits: input.next_byte(),
            payload: random_bytes(input.next_len(10_000), 0),
        }
    }

    pub(super) fn open_adapters(&self, simulation: &Simulation) -> Result<Vec<Adapter>> {
        let open = |nic| match (simulation.device(nic)?, self.software_transport_mask >> nic & 1) {
            (device, 0) => Adapter::new(device),
            (device, _) => Adapter::on_host(Nic::open(device, &small_nic_config())?),
        };
        let is_collective = matches!(self.kind, WorkloadKind::Broadcast | WorkloadKind::AllReduce);
        let adapter_count = if is_collective { Workload::NODE_COUNT } else { 2 };
        (0..adapter_count).map(open).collect()
    }

    /// Runs the workload, and returns whether all received data was correct.
    pub(super) fn run(&self, adapters: &[Adapter]) -> Result<bool> {
        let (local, remote) = (&adapters[0], &adapters[1]);
        match self.kind {
            WorkloadKind::ViMessages => self.run_vi_messages(local, remote),
            WorkloadKind::Rdma => self.run_rdma(local, remote),
            WorkloadKind::Ports => self.run_ports(local, remote),
            WorkloadKind::Broadcast | WorkloadKind::AllReduce => self.run_collectives(adapters),
        }
    }

    fn has_variant_bit(&self, bit: u8) -> bool {
        self.variant_bits >> bit & 1 != 0
    }

    fn allocate_buffer(&self, adapter: &Adapter) -> Result<Buffer> {
        if self.has_variant_bit(0) {
            Ok(vec![0; self.payload.len()].into())
        } else {
            adapter.buffer(self.payload.len())
        }
    }

    fn make_payload_buffer(&self, adapter: &Adapter) -> Result<Buffer> {
        let mut buffer = self.allocate_buffer(adapter)?;
        buffer.copy_from_slice(&self.payload);
        Ok(buffer)
    }

    fn connect_vis(&self, local: &Adapter, remote: &Adapter, reliability: Reliability) -> Result<(Vi, Vi)> {
        let attributes = ViAttributes { reliability, ..ViAttributes::default() };
        let (sender, receiver) = (local.vi(attributes)?, remote.vi(attributes)?);
        if self.has_variant_bit(1) {
            return sender.connect_local(&receiver, TIMEOUT).map(|()| (sender, receiver));
        }
        let listener = remote.listen("server")?;
        let accept = move || listener.wait(TIMEOUT)?.accept(&receiver).map(|()| receiver);
        let server = remote.runtime().spawn("server", accept)?;
        let connected = sender.connect("client", &ViAddr::new(remote.mac(), "server"), TIMEOUT);
        let receiver = server.join(Duration::MAX).unwrap()?;
        connected.map(|()| (sender, receiver))
    }

    fn run_vi_messages(&self, local: &Adapter, remote: &Adapter) -> Result<bool> {
        let reliability = if self.has_variant_bit(2) && self.has_variant_bit(3) {
            Reliability::Unreliable
        } else {
            Reliability::Delivery
        };
        let (sender, receiver) = self.connect_vis(local, remote, reliability)?;
        let region = remote.register(self.allocate_buffer(remote)?, MemoryAttributes::default())?;
        let len = self.payload.len();
        receiver.post_receive(self.allocate_buffer(remote)?, 0)?;
        receiver.post_receive(vec![region.segment(0..len / 3), region.segment(len / 3..len)], 0)?;
        for _ in 0..2 {
            sender.post_send(Descriptor::send(self.make_payload_buffer(local)?).immediate(7))?;
        }
        let first =
            receiver.wait(Queue::Receive, TIMEOUT).and_then(|completion| Ok(completion.into_buffer()?));
        if reliability == Reliability::Unreliable {
            return Ok(first.ok().is_none_or(|first| *first == self.payload));
        }
        let second = receiver.wait(Queue::Receive, TIMEOUT)?;
        second.result?;
        sender.wait(Queue::Send, TIMEOUT)?.result?;
        Ok(*first? == self.payload && second.immediate == Some(7) && *region.deregister() == self.payload)
    }

    fn run_rdma(&self, local: &Adapter, remote: &Adapter) -> Result<bool> {
        let (sender, receiver) = self.connect_vis(
            local,
            remote,
            if self.has_variant_bit(2) { Reliability::Reception } else { Reliability::Delivery },
        )?;
        let region = remote.register(self.allocate_buffer(remote)?, MemoryAttributes::SHARED)?;
        receiver.post_receive(remote.buffer(8)?, 0)?;
        sender
            .post_send(Descriptor::write(self.make_payload_buffer(local)?, region.remote()).immediate(1))?;
        sender.post_send(Descriptor::read(self.allocate_buffer(local)?, region.remote()))?;
        sender.wait(Queue::Send, TIMEOUT)?.result?;
        Ok(*sender.wait(Queue::Send, TIMEOUT)?.into_buffer()? == self.payload)
    }

    fn run_ports(&self, local: &Adapter, remote: &Adapter) -> Result<bool> {
        let (sender, receiver) = (local.port(1)?, remote.port(1)?);
        let region = remote.register(self.allocate_buffer(remote)?, MemoryAttributes::SHARED)?;
        let envelope =
            Envelope { data: self.has_variant_bit(1).then_some(9), ..Envelope::new(receiver.address(), 5) };
        sender.send(envelope, self.make_payload_buffer(local)?, 0)?;
        sender.put(
            receiver.address(),
            Priority::Low,
            self.make_payload_buffer(local)?,
            region.remote(),
            0,
        )?;
        sender.get(receiver.address(), Priority::Low, self.allocate_buffer(local)?, region.remote(), 0)?;
        local.runtime().sleep(Duration::from_micros(if self.has_variant_bit(2) { 200 } else { 0 }));
        receiver.receive(Filter::ANY.from(sender.address()), self.allocate_buffer(remote)?, 0)?;
        [&receiver, &sender, &sender, &sender].iter().try_fold(true, |is_correct, port| {
            let completion = port.wait(TIMEOUT)?;
            completion.result?;
            Ok(is_correct && *completion.buffer == self.payload)
        })
    }

    fn run_collectives(&self, adapters: &[Adapter]) -> Result<bool> {
        let members =
            Vec::from_iter(adapters.iter().map(|adapter| PortAddr { node: adapter.mac(), port: 1 }));
        let options = GroupOptions {
            algorithm: Algorithm::from_repr(usize::from(self.variant_bits % 8)),
            site: Some(if self.has_variant_bit(3) { Site::Host } else { Site::Card }),
            confirm: self.has_variant_bit(4),
            timeout: TIMEOUT,
            cluster: None,
        };
        let start = |adapter: &Adapter| {
            let (port, members, bytes, kind) =
                (adapter.port(1)?, members.clone(), self.payload.clone(), self.kind);
            let run_member = move || -> Result<bool> {
                let group = Group::create(port, &members, options)?;
                let mut data = if group.rank() == 1 { bytes.clone() } else { vec![0; bytes.len()] };
                if kind == WorkloadKind::Broadcast {
                    group.broadcast(&mut data, 1)?;
                } else {
                    group.all_reduce(&mut data, Sum)?;
                }
                group.barrier().map(|()| data == bytes)
            };
            Ok(adapter.runtime().spawn("member", run_member)?)
        };
        let threads = Vec::from_iter(adapters.iter().map(start));
        let join_member = |thread: Result<lanai_driver::seam::JoinHandle<_>>| {
            thread?.join(Duration::from_secs(600)).unwrap()
        };
        let results: Vec<Result<bool>> = threads.into_iter().map(join_member).collect();
        results.into_iter().try_fold(true, |is_correct, result| Ok(is_correct & result?))
    }
}
