//! Moves bursts of short frames from one card to another. The driver's work is in two functions that never
//! wait, so that `callgrind --toggle-collect` can count its instructions per packet.
//!
//! `cargo run --release -p lanai-driver --example bursts -- nic0 nic1`

use std::error::Error;
use std::time::Duration;

use lanai_driver::ethernet::{HEADER_LEN, Header, MIN_FRAME};
use lanai_driver::{Config, Nic, Packet};
use zerocopy::IntoBytes;

const BURST: usize = 32;
const BURSTS: usize = 512;
const PATIENCE: Duration = Duration::from_secs(10);

#[inline(never)]
fn send_burst(nic: &mut Nic, header: &Header, packets: &mut Vec<Packet>) -> lanai_driver::Result<usize> {
    nic.alloc_burst(packets, BURST, MIN_FRAME)?;
    packets.iter_mut().for_each(|packet| packet[..HEADER_LEN].copy_from_slice(header.as_bytes()));
    nic.send(packets)
}

#[inline(never)]
fn receive_burst(nic: &mut Nic, packets: &mut Vec<Packet>) -> lanai_driver::Result<usize> {
    let received = nic.receive(packets, BURST);
    packets.clear();
    received
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [from, to] = &arguments[..] else { return Err("usage: bursts DEVICE DEVICE".into()) };
    let open = |name| Nic::open(lanai_driver::open(name)?, &Config::default());
    let (mut sender, mut receiver) = (open(from)?, open(to)?);
    let runtime = sender.runtime().clone();
    runtime.poll_for(
        "the link",
        PATIENCE,
        || Ok((sender.link_up()? && receiver.link_up()?).then_some(())),
    )?;

    let header = Header::new(receiver.mac(), sender.mac(), 0x88b5);
    let (mut packets, mut sent, mut received) = (Vec::with_capacity(BURST), 0, 0);
    for _ in 0..BURSTS {
        sent += send_burst(&mut sender, &header, &mut packets)?;
        while received < sent {
            // The pause lets the whole burst arrive.
            runtime.sleep(Duration::from_millis(2));
            if !receiver.wait(PATIENCE)? {
                return Err(format!("only {received} of {sent} frames arrived").into());
            }
            received += receive_burst(&mut receiver, &mut packets)?;
        }
    }
    println!("{received} frames");
    Ok(())
}
