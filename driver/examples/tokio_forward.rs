//! Forwards frames in both directions between two NICs from a tokio task, without copying them or spinning.
//!
//!     lanai sim --nodes 4 &
//!     cargo run --example tokio_forward -- nic1 nic2 SECONDS

use std::error::Error;
use std::time::Duration;

use lanai_driver::{Config, Filter, Nic};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const BURST_SIZE: usize = 32;
/// The longest sleep. A NIC that has failed may raise no interrupt, and only a call on it detects the failure.
const MAX_SLEEP: Duration = Duration::from_millis(500);

#[allow(unsafe_code)]
fn register_nic(nic: Nic) -> std::io::Result<AsyncFd<Nic>> {
    // SAFETY: a `Nic` keeps the same file descriptor open until it is dropped, and this program never replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(nic, Interest::READABLE) }?)
}

/// Forwards until an error occurs.
async fn forward(ports: &mut [AsyncFd<Nic>; 2]) -> Result<(), Box<dyn Error>> {
    let mut burst = Vec::new();
    loop {
        for (source, destination) in [(0, 1), (1, 0)] {
            ports[source].get_mut().receive(&mut burst, BURST_SIZE)?;
            ports[destination].get_mut().send(&mut burst)?;
            // The frames that did not fit the send ring are dropped.
            burst.clear();
        }
        let [first, second] = ports;
        // `arm` returns `false` if more frames have arrived.
        if first.get_mut().arm()? && second.get_mut().arm()? {
            tokio::select! {
                guard = first.readable() => guard?.clear_ready(),
                guard = second.readable() => guard?.clear_ready(),
                () = tokio::time::sleep(MAX_SLEEP) => {}
            }
        } else {
            tokio::task::yield_now().await;
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [first, second, seconds] = &arguments[..] else {
        return Err("usage: tokio_forward DEVICE DEVICE SECONDS".into());
    };
    let duration = Duration::try_from_secs_f64(seconds.parse()?)?;
    let devices = [lanai_driver::open(first)?, lanai_driver::open(second)?];
    let mut nics: Vec<Nic> =
        Nic::open_group(&devices, &Config::default(), 1)?.into_iter().flatten().collect();
    for nic in &nics {
        nic.set_filter(&Filter { promiscuous: true, ..Filter::default() })?;
    }
    let mut ports = [register_nic(nics.remove(0))?, register_nic(nics.remove(0))?];
    println!("forwarding between {first} and {second}");
    if let Ok(result) = tokio::time::timeout(duration, forward(&mut ports)).await {
        result?;
    }
    for port in &mut ports {
        let stats = port.get_mut().stats()?;
        let name = port.get_ref().device().name();
        println!("{name}: received {} frames, sent {}", stats.received_frames, stats.sent_frames);
    }
    Ok(())
}
