//! Sends bursts of minimum-length frames from one NIC to another. The driver's work is in two functions that never
//! block, so that `callgrind --toggle-collect` can count its instructions per packet.
//!
//! `cargo run --release -p lanai-driver --example bursts -- nic0 nic1`

use std::error::Error;
use std::time::Duration;

use lanai_driver::ethernet::{HEADER_LEN, Header, MIN_FRAME};
use lanai_driver::{Config, Nic, Packet};
use zerocopy::IntoBytes;

const BURST_SIZE: usize = 32;
const BURST_COUNT: usize = 512;
const TIMEOUT: Duration = Duration::from_secs(10);

#[inline(never)]
fn send_burst(nic: &mut Nic, header: &Header, packets: &mut Vec<Packet>) -> lanai_driver::Result<usize> {
    nic.alloc_burst(packets, BURST_SIZE, MIN_FRAME)?;
    packets.iter_mut().for_each(|packet| packet[..HEADER_LEN].copy_from_slice(header.as_bytes()));
    nic.send(packets)
}

#[inline(never)]
fn receive_burst(nic: &mut Nic, packets: &mut Vec<Packet>) -> lanai_driver::Result<usize> {
    let received = nic.receive(packets, BURST_SIZE);
    packets.clear();
    received
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [from, to] = &arguments[..] else { return Err("usage: bursts DEVICE DEVICE".into()) };
    let open = |name| Nic::open(lanai_driver::open(name)?, &Config::default());
    let (mut sender, mut receiver) = (open(from)?, open(to)?);
    let runtime = sender.runtime().clone();
    runtime.poll_for("the link", TIMEOUT, || Ok((sender.link_up()? && receiver.link_up()?).then_some(())))?;

    let header = Header::new(receiver.mac(), sender.mac(), 0x88b5);
    let (mut packets, mut sent, mut received) = (Vec::with_capacity(BURST_SIZE), 0, 0);
    for _ in 0..BURST_COUNT {
        sent += send_burst(&mut sender, &header, &mut packets)?;
        while received < sent {
            // Sleep until the whole burst has arrived, so that it is received in one call.
            runtime.sleep(Duration::from_millis(2));
            if !receiver.wait(TIMEOUT)? {
                return Err(format!("only {received} of {sent} frames arrived").into());
            }
            received += receive_burst(&mut receiver, &mut packets)?;
        }
    }
    println!("{received} frames");
    Ok(())
}
