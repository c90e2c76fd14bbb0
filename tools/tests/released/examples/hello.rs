//! Sends one frame from one NIC to another.
//!
//! With `lanai sim` running: `cargo run --example hello -- nic0 nic1`

use std::error::Error;
use std::time::Duration;

use lanai_driver::{Config, Nic};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, from, to] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: hello DEVICE DEVICE".into());
    };
    let mut sender = Nic::open(lanai_driver::open(from)?, &Config::default())?;
    let mut receiver = Nic::open(lanai_driver::open(to)?, &Config::default())?;

    sender.send_frame(&[&receiver.mac().0[..], &sender.mac().0, &[0x88, 0xb6], b"hello"].concat())?;

    let frame = receiver.receive_frame(Duration::from_secs(5))?.ok_or("nothing arrived")?;
    println!("{} got {:?}", receiver.mac(), str::from_utf8(&frame[14..19])?);
    Ok(())
}
