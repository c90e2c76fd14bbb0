//! The messaging stages. Each runs on the software transport and, if a NIC supports it, on the offloaded transport.

use std::time::Duration;

use lanai_userlib::{
    Adapter, Buffer, Cause, Descriptor, Envelope, Filter, MemoryAttributes, Queue, Reliability, Vi,
    ViAttributes,
};

use super::fixture::Fixture;
use super::frames::generate_payload;
use super::result::{StageResult, ensure};

const TIMEOUT: Duration = Duration::from_secs(15);
/// Covers an empty message, small messages, both sides of the single-frame limit, and multi-frame messages.
const MESSAGE_SIZES: [usize; 7] = [0, 8, 256, 1400, 1500, 9000, 300_000];

/// Runs `check` on each available transport backend, and returns a description of those backends.
fn run_on_each_backend(
    fixture: &Fixture,
    check: fn(&Adapter, &Adapter) -> StageResult<()>,
) -> StageResult<&'static str> {
    let [local, remote] = fixture.open_nic_pair()?.map(Adapter::on_host);
    check(&local?, &remote?)?;
    if !fixture.config.extension {
        return Ok("software transport");
    }
    let (local, remote) = (Adapter::new(fixture.device.clone())?, Adapter::new(fixture.peer()?.clone())?);
    if !local.is_offloaded() && !remote.is_offloaded() {
        return Ok("software transport");
    }
    check(&local, &remote).map(|()| "software and offloaded transports")
}

/// Returns a library buffer that holds the test payload of `len` bytes.
fn allocate_payload(adapter: &Adapter, len: usize) -> StageResult<Buffer> {
    let mut buffer = adapter.buffer(len)?;
    buffer.copy_from_slice(&generate_payload(len));
    Ok(buffer)
}

fn connect_vi_pair(local: &Adapter, remote: &Adapter) -> StageResult<[Vi; 2]> {
    let attributes = ViAttributes { reliability: Reliability::Reception, ..ViAttributes::default() };
    let pair = [local.vi(attributes)?, remote.vi(attributes)?];
    pair[0].connect_local(&pair[1], TIMEOUT)?;
    Ok(pair)
}

fn verify_payload(bytes: &[u8], len: usize, operation: &str) -> StageResult<()> {
    ensure(bytes == generate_payload(len), || format!("{operation} of {len} bytes is corrupted"))
}

pub(crate) fn check_messages(fixture: &Fixture) -> StageResult {
    let backends = run_on_each_backend(fixture, |local, remote| {
        let [local_vi, remote_vi] = connect_vi_pair(local, remote)?;
        for (sender, receiver) in [(&local_vi, &remote_vi), (&remote_vi, &local_vi)] {
            for len in MESSAGE_SIZES {
                receiver.post_receive(receiver.adapter().buffer(len)?, 0)?;
                sender.post_send(Descriptor::send(allocate_payload(sender.adapter(), len)?))?;
            }
            for len in MESSAGE_SIZES {
                verify_payload(&receiver.wait(Queue::Receive, TIMEOUT)?.into_buffer()?, len, "a message")?;
                sender.wait(Queue::Send, TIMEOUT)?.result?;
            }
        }
        Ok(())
    })?;
    Ok(format!("{} sizes in each direction on a VI, {backends}", MESSAGE_SIZES.len()))
}

pub(crate) fn check_rdma(fixture: &Fixture) -> StageResult {
    let backends = run_on_each_backend(fixture, |local, remote| {
        let [vi, _peer] = connect_vi_pair(local, remote)?;
        let region =
            remote.register(vec![0; MESSAGE_SIZES[MESSAGE_SIZES.len() - 1]], MemoryAttributes::SHARED)?;
        for len in MESSAGE_SIZES {
            vi.post_send(Descriptor::write(allocate_payload(local, len)?, region.remote()))?;
            vi.post_send(Descriptor::read(local.buffer(len)?, region.remote()))?;
            vi.wait(Queue::Send, TIMEOUT)?.result?;
            verify_payload(&vi.wait(Queue::Send, TIMEOUT)?.into_buffer()?, len, "a write and a read")?;
        }
        vi.post_send(Descriptor::write(local.buffer(2)?, region.remote().offset(region.size() - 1)))?;
        let result = vi.wait(Queue::Send, TIMEOUT)?.result.map_err(|fault| fault.cause);
        ensure(result == Err(Cause::RemoteProtection), || {
            format!("a write beyond the region completed with {result:?}; expected RemoteProtection")
        })?;
        let len = region.size();
        verify_payload(&region.deregister(), len, "a region")
    })?;
    Ok(format!("writes, reads and a rejected write, {backends}"))
}

pub(crate) fn check_ports(fixture: &Fixture) -> StageResult {
    let backends = run_on_each_backend(fixture, |local, remote| {
        let (sender, receiver) = (local.port(1)?, remote.port(1)?);
        for len in MESSAGE_SIZES {
            sender.inject(Envelope::new(receiver.address(), len as u64), &generate_payload(len))?;
        }
        for len in MESSAGE_SIZES.into_iter().rev() {
            let (_, payload) = receiver.receive_vec(Filter::tag(len as u64), TIMEOUT)?;
            verify_payload(&payload, len, "a tagged message")?;
        }
        Ok(sender.flush(TIMEOUT)?)
    })?;
    Ok(format!("{} tagged messages received in reverse order, {backends}", MESSAGE_SIZES.len()))
}
