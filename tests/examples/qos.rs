//! Measures the latency of a VI that shares a NIC with eight bulk transfers, first in the best-effort class and then in
//! the higher-priority control class.
//!
//! The example runs on an emulated Myrinet-2000 in virtual time, so it does not need `lanai sim`.

use std::error::Error;
use std::time::Duration;

use lanai_firmware::Simulation;
use lanai_firmware::cluster::Cluster;
use lanai_userlib::{Adapter, Class, Descriptor, Queue, Result, Vi, ViAttributes};

const TIMEOUT: Duration = Duration::from_secs(5);
const BULK_BYTES: usize = 4 << 20;
const MESSAGE_COUNT: u32 = 100;

/// Returns a connected pair of VIs in `class`.
fn connect_vis(local: &Adapter, remote: &Adapter, class: Class) -> Result<(Vi, Vi)> {
    let attributes = ViAttributes { service: class.into(), ..ViAttributes::default() };
    let (sender, receiver) = (local.vi(attributes)?, remote.vi(attributes)?);
    sender.connect_local(&receiver, TIMEOUT)?;
    Ok((sender, receiver))
}

/// Returns the mean one-way latency of a small message in `class` during `transfer_count` bulk transfers.
fn measure_latency(
    local: &Adapter,
    remote: &Adapter,
    class: Class,
    transfer_count: usize,
) -> Result<Duration> {
    let (sender, receiver) = connect_vis(local, remote, class)?;
    let bulk = (0..transfer_count)
        .map(|_| connect_vis(local, remote, Class::BestEffort))
        .collect::<Result<Vec<_>>>()?;
    for (source, sink) in &bulk {
        sink.post_receive(remote.buffer(BULK_BYTES)?, 0)?;
        source.post_send(Descriptor::send(local.buffer(BULK_BYTES)?))?;
    }

    let (runtime, mut total) = (local.runtime(), Duration::ZERO);
    for _ in 0..MESSAGE_COUNT {
        receiver.post_receive(remote.buffer(64)?, 0)?;
        runtime.sleep(Duration::from_micros(37));
        let send_time = runtime.now();
        sender.send_copy(b"status", None, 0)?;
        receiver.wait(Queue::Receive, TIMEOUT)?.result?;
        total += runtime.now() - send_time;
    }

    for (_, sink) in &bulk {
        sink.wait(Queue::Receive, TIMEOUT)?.result?;
    }
    Ok(total / MESSAGE_COUNT)
}

fn main() -> std::result::Result<(), Box<dyn Error>> {
    let simulation = Simulation::new(&"clock = 'virtual'".parse::<Cluster>()?)?;
    let (local, remote) = (Adapter::new(simulation.device(0)?)?, Adapter::new(simulation.device(1)?)?);
    println!("idle link:                   {:.1?}", measure_latency(&local, &remote, Class::BestEffort, 0)?);
    println!("under load, as best effort:  {:.1?}", measure_latency(&local, &remote, Class::BestEffort, 8)?);
    println!("under load, as control:      {:.1?}", measure_latency(&local, &remote, Class::Control, 8)?);
    Ok(())
}
