//! A port that receives more slowly than its senders send, so that they are under backpressure throughout.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use lanai_userlib::{Adapter, Envelope, Filter, MacAddr, PortAddr, PortOptions, Result};

use super::echo::make_message;
use super::{NIC_COUNT, TIMEOUT};

const PORT: u16 = 3;
/// Messages per burst. A burst exceeds the receiver's budget for unexpected messages.
const BURST_LEN: u64 = 32;
const UNEXPECTED_BYTES: usize = 16 << 10;

pub(super) static RECEIVED_COUNT: AtomicU64 = AtomicU64::new(0);

/// Starts a thread that checks that each sender's messages arrive intact and without a gap.
pub(super) fn start_receiver(adapter: &Adapter) {
    let options = PortOptions { unexpected_bytes: UNEXPECTED_BYTES, ..PortOptions::default() };
    let port = adapter.open_port(Some(PORT), options).unwrap();
    thread::spawn(move || {
        let mut expected_numbers = [0; NIC_COUNT];
        loop {
            let (received, bytes) = port.receive_vec(Filter::ANY, Duration::MAX).unwrap();
            let number = &mut expected_numbers[received.tag as usize];
            assert_eq!(received.data, Some(*number));
            assert!(bytes == make_message(received.tag, *number));
            *number += 1;
            RECEIVED_COUNT.fetch_add(1, Relaxed);
            thread::sleep(Duration::from_millis(10));
        }
    });
}

/// Sends bursts of numbered messages to the receiver on `node` until `stop` is set.
pub(super) fn send_until(adapter: &Adapter, node: MacAddr, sender: usize, stop: &AtomicBool) -> Result<()> {
    let port = adapter.open_port(None, PortOptions::default())?;
    let envelope = Envelope::new(PortAddr { node, port: PORT }, sender as u64);
    for burst in (0..).take_while(|_| !stop.load(Relaxed)) {
        for number in burst * BURST_LEN..(burst + 1) * BURST_LEN {
            port.send(
                Envelope { data: Some(number), ..envelope },
                make_message(envelope.tag, number).into(),
                0,
            )?;
        }
        for _ in 0..BURST_LEN {
            port.wait(TIMEOUT)?.result?;
        }
    }
    Ok(())
}
