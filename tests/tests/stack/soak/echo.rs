//! A server that echoes numbered messages on VIs and on a port, and its client. Both check every byte.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use lanai_userlib::vi::ConnectRequest;
use lanai_userlib::{
    Adapter, Buffer, Descriptor, Envelope, Error, Filter, MacAddr, MemoryAttributes, Port, PortAddr,
    Priority, Queue, RemoteAddr, Result, Vi, ViAddr, ViAttributes,
};

use super::TIMEOUT;

const DISCRIMINATOR: &str = "echo";
const PORT: u16 = 1;
const WINDOW_LEN: usize = 8;
const MAX_MESSAGE_LEN: usize = 1 << 17;

/// Number of VI messages that the servers in this process have verified.
pub(super) static VI_MESSAGE_COUNT: AtomicU64 = AtomicU64::new(0);
/// Number of verified port messages.
pub(super) static PORT_MESSAGE_COUNT: AtomicU64 = AtomicU64::new(0);
/// Total length of all verified messages.
pub(super) static BYTE_COUNT: AtomicU64 = AtomicU64::new(0);

/// Returns a message whose length and content are determined by `sender` and `number`.
pub(super) fn make_message(sender: u64, number: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(sender.rotate_left(32) ^ number);
    let limit = MAX_MESSAGE_LEN >> random.usize(..16);
    let mut bytes = vec![0; random.usize(..=limit)];
    random.fill(&mut bytes);
    bytes
}

#[track_caller]
fn verify_message(bytes: &[u8], sender: u64, number: u64, count: &AtomicU64) {
    assert!(
        bytes == make_message(sender, number),
        "message {number} of sender {sender} is corrupted ({} bytes)",
        bytes.len()
    );
    count.fetch_add(1, Relaxed);
    BYTE_COUNT.fetch_add(bytes.len() as u64, Relaxed);
}

/// Starts server threads that run until the process exits. Clients can be killed at any time, so a peer fault ends only
/// that client's connection.
pub(super) fn start_server(adapter: &Adapter) {
    let (listener, port) = (adapter.listen(DISCRIMINATOR).unwrap(), adapter.port(PORT).unwrap());
    let adapter = adapter.clone();
    let assert_ok_or_peer_fault =
        |result: Result<()>| assert!(matches!(result, Ok(()) | Err(Error::Fault(_))), "{result:?}");
    thread::spawn(move || {
        loop {
            let (request, adapter) = (listener.wait(std::time::Duration::MAX).unwrap(), adapter.clone());
            thread::spawn(move || assert_ok_or_peer_fault(echo_on_vi(&adapter, request)));
        }
    });
    thread::spawn(move || {
        for _ in 0..WINDOW_LEN {
            port.receive(Filter::ANY, vec![0; MAX_MESSAGE_LEN].into(), 0).unwrap();
        }
        loop {
            assert_ok_or_peer_fault(echo_on_port(&port));
        }
    });
}

fn echo_on_vi(adapter: &Adapter, mut request: ConnectRequest) -> Result<()> {
    let client = u64::from_le_bytes(request.client().discriminator.0[..].try_into().unwrap());
    let region =
        adapter.register(allocate_buffer(adapter, client, MAX_MESSAGE_LEN)?, MemoryAttributes::SHARED)?;
    let vi = adapter.vi(ViAttributes::default())?;
    (0..WINDOW_LEN).try_for_each(|_| {
        vi.post_receive(allocate_buffer(adapter, client >> 1, MAX_MESSAGE_LEN)?, 0).map_err(Error::from)
    })?;
    request.accept(&vi)?;
    vi.post_send(Descriptor::send(Buffer::from(region.remote().to_bytes().to_vec())))?;
    for number in 0.. {
        let buffer = vi.wait(Queue::Receive, 2 * TIMEOUT)?.into_buffer()?;
        verify_message(&buffer, client, number, &VI_MESSAGE_COUNT);
        vi.post_receive(allocate_buffer(adapter, client >> 1, MAX_MESSAGE_LEN)?, 0)?;
        vi.post_send(Descriptor::send(buffer))?;
        while vi.poll(Queue::Send).is_some() {}
    }
    Ok(())
}

fn echo_on_port(port: &Port) -> Result<()> {
    let completion = port.wait(std::time::Duration::MAX)?;
    let envelope = Envelope {
        data: completion.message.data,
        ..Envelope::new(completion.message.peer, completion.message.tag)
    };
    if completion.result.is_ok() {
        verify_message(&completion.buffer, envelope.tag, envelope.data.unwrap(), &PORT_MESSAGE_COUNT);
        port.inject(envelope, &completion.buffer)?;
    }
    Ok(port.receive(Filter::ANY, completion.buffer, 0)?)
}

/// Allocates a DMA-mapped buffer if bit 0 of `selector` is clear, and unmapped heap memory otherwise.
fn allocate_buffer(adapter: &Adapter, selector: u64, len: usize) -> Result<Buffer> {
    if selector & 1 == 0 { adapter.buffer(len) } else { Ok(vec![0; len].into()) }
}

pub(super) struct EchoClient {
    id: u64,
    vi: Vi,
    port: Port,
    server: PortAddr,
    region: RemoteAddr,
    sent_count: u64,
}

impl EchoClient {
    pub(super) fn connect(adapter: &Adapter, id: u64, server: MacAddr) -> Result<EchoClient> {
        let (vi, port) = (adapter.vi(ViAttributes::default())?, adapter.open_port(None, Default::default())?);
        vi.post_receive(adapter.buffer(12)?, 0)?;
        vi.connect(&id.to_le_bytes(), &ViAddr::new(server, DISCRIMINATOR), TIMEOUT)?;
        let region = vi.wait(Queue::Receive, TIMEOUT)?.into_buffer()?;
        let (server, region) = (PortAddr { node: server, port: PORT }, region[..].try_into().unwrap());
        Ok(EchoClient { id, vi, port, server, region: RemoteAddr::from_bytes(region), sent_count: 0 })
    }

    fn make_message_buffer(&self, number: u64) -> Result<Buffer> {
        let bytes = make_message(self.id, number);
        let mut buffer = allocate_buffer(self.vi.adapter(), number, bytes.len())?;
        buffer.copy_from_slice(&bytes);
        Ok(buffer)
    }

    /// Echoes `WINDOW_LEN` messages on both the VI and the port, and then performs an RDMA write and read on each.
    pub(super) fn run_round(&mut self) -> Result<()> {
        let (id, numbers) = (self.id, self.sent_count..self.sent_count + WINDOW_LEN as u64);
        let (vi, port, adapter) = (&self.vi, &self.port, self.vi.adapter());
        for number in numbers.clone() {
            vi.post_receive(allocate_buffer(adapter, number >> 1, make_message(id, number).len())?, 0)?;
            vi.post_send(Descriptor::send(self.make_message_buffer(number)?))?;
            port.inject(
                Envelope { data: Some(number), ..Envelope::new(self.server, id) },
                &self.make_message_buffer(number)?,
            )?;
        }
        // An eager message can complete, and be echoed, before a rendezvous message that was matched earlier.
        let mut echoes = Vec::new();
        for number in numbers.clone() {
            assert!(*vi.wait(Queue::Receive, TIMEOUT)?.into_buffer()? == make_message(id, number));
            vi.wait(Queue::Send, TIMEOUT)?.result?;
            let (echo, bytes) = port.receive_vec(Filter::tag(id), TIMEOUT)?;
            assert!(bytes == make_message(id, echo.data.unwrap()));
            echoes.extend(echo.data);
        }
        echoes.sort_unstable();
        assert_eq!(echoes, Vec::from_iter(numbers.clone()));
        port.flush(TIMEOUT)?;

        let [first, second] = [numbers.start, numbers.start + 1];
        vi.post_send(Descriptor::write(self.make_message_buffer(first)?, self.region))?;
        vi.post_send(Descriptor::read(
            allocate_buffer(adapter, id, make_message(id, first).len())?,
            self.region,
        ))?;
        vi.wait(Queue::Send, TIMEOUT)?.result?;
        assert!(*vi.wait(Queue::Send, TIMEOUT)?.into_buffer()? == make_message(id, first));
        port.put(self.server, Priority::Low, self.make_message_buffer(second)?, self.region, 0)?;
        port.get(
            self.server,
            Priority::Low,
            allocate_buffer(adapter, id, make_message(id, second).len())?,
            self.region,
            0,
        )?;
        for completion in [port.wait(TIMEOUT)?, port.wait(TIMEOUT)?] {
            completion.result?;
            assert!(*completion.buffer == make_message(id, second));
        }
        self.sent_count = numbers.end;
        Ok(())
    }
}
