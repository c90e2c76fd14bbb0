//! A latency-critical VI shares a card with eight bulk transfers, first without a class and then with one.
//!
//! It runs on an emulated Myrinet-2000 in virtual time, so it needs no `lanai sim`.

use std::error::Error;
use std::time::Duration;

use lanai_firmware::Simulation;
use lanai_firmware::cluster::Cluster;
use lanai_userlib::{Adapter, Class, Descriptor, Queue, Result, Vi, ViAttributes};

const PATIENCE: Duration = Duration::from_secs(5);
const BULK_BYTES: usize = 4 << 20;
const MESSAGES: u32 = 100;

fn connect(from: &Adapter, to: &Adapter, class: Class) -> Result<(Vi, Vi)> {
    let attributes = ViAttributes { service: class.into(), ..ViAttributes::default() };
    let (sender, receiver) = (from.vi(attributes)?, to.vi(attributes)?);
    sender.connect_local(&receiver, PATIENCE)?;
    Ok((sender, receiver))
}

/// The mean time that a short message of `class` takes while so many bulk transfers run.
fn latency(from: &Adapter, to: &Adapter, class: Class, transfers: usize) -> Result<Duration> {
    let (sender, receiver) = connect(from, to, class)?;
    let bulk = (0..transfers).map(|_| connect(from, to, Class::BestEffort)).collect::<Result<Vec<_>>>()?;
    for (source, sink) in &bulk {
        sink.post_receive(to.buffer(BULK_BYTES)?, 0)?;
        source.post_send(Descriptor::send(from.buffer(BULK_BYTES)?))?;
    }

    let (runtime, mut total) = (from.runtime(), Duration::ZERO);
    for _ in 0..MESSAGES {
        receiver.post_receive(to.buffer(64)?, 0)?;
        runtime.sleep(Duration::from_micros(37));
        let sent = runtime.now();
        sender.send_copy(b"urgent", None, 0)?;
        receiver.wait(Queue::Receive, PATIENCE)?.result?;
        total += runtime.now() - sent;
    }

    for (_, sink) in &bulk {
        sink.wait(Queue::Receive, PATIENCE)?.result?;
    }
    Ok(total / MESSAGES)
}

fn main() -> std::result::Result<(), Box<dyn Error>> {
    let simulation = Simulation::new(&"clock = 'virtual'".parse::<Cluster>()?)?;
    let (from, to) = (Adapter::new(simulation.device(0)?)?, Adapter::new(simulation.device(1)?)?);
    println!("alone:                       {:.1?}", latency(&from, &to, Class::BestEffort, 0)?);
    println!("beside bulk, as best effort: {:.1?}", latency(&from, &to, Class::BestEffort, 8)?);
    println!("beside bulk, as control:     {:.1?}", latency(&from, &to, Class::Control, 8)?);
    Ok(())
}
