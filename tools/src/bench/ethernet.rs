//! `eth-rate` and `eth-latency`.

use lanai_driver::ethernet::HEADER_LEN;
use lanai_driver::{Config, MacAddr, Nic};

use super::benchmark::Benchmark;
use super::frames::{Pattern, Sink, Source};
use super::options::{Options, PROGRESS_TIMEOUT};
use super::testbed::Testbed;
use crate::error::{CommandError, Result};
use crate::report::Row;

/// Maximum number of frames in flight. The NIC drops a frame if no receive buffer is posted.
const WINDOW: u64 = 256;
/// Number of received frames for which a receiver in another process sends one credit frame.
const FRAMES_PER_CREDIT: u64 = WINDOW / 2;

fn open_nic(testbed: &Testbed, nic: usize, options: &Options, pattern: Pattern) -> Result<Nic> {
    let mtu = (pattern.max_len() - HEADER_LEN).max(1500);
    let config = Config { mtu, extension: !options.no_extension, ..Config::default() };
    Ok(Nic::open(testbed.open_device(nic)?, &config)?)
}

/// Waits for frames, verifies them, and returns their number.
fn wait_for_frames(nic: &mut Nic, sink: &mut Sink) -> Result<u64> {
    if !nic.wait(PROGRESS_TIMEOUT)? {
        return Err(CommandError::failed(format!("no frame received for {PROGRESS_TIMEOUT:?}")));
    }
    sink.receive(nic)
}

pub(crate) fn measure_rate(options: &Options) -> Result<Vec<Row>> {
    let (pattern, nic_count) = (Pattern::new(options)?, usize::from(options.nics));
    if !nic_count.is_multiple_of(2) || options.processes && nic_count != 2 {
        return Err(CommandError::invalid_input(
            "eth-rate uses pairs of NICs: --nics must be even, and 2 with --processes",
        ));
    }
    let mut testbed = Testbed::new(options, nic_count)?;
    let (rate, lost_count) = if let Some(receiver) = options.peer_of {
        return send_stream(&mut open_nic(&testbed, 0, options, pattern)?, receiver, pattern);
    } else if options.processes {
        let mut nic = open_nic(&testbed, 0, options, pattern)?;
        testbed.start_peer(Benchmark::EthRate, options, nic.mac())?;
        receive_stream(&mut nic, options, pattern)?
    } else {
        stream_in_pairs(&testbed, options, pattern)?
    };
    let row = |name, value, unit| options.new_row(name, value, unit).with("bytes", pattern.mean_len());
    Ok(vec![
        row("eth-rate", rate / 1e6, "Mpps").with("nics", nic_count).with("lost", lost_count),
        row("eth-throughput", rate * pattern.mean_len() as f64 * 8.0 / 1e9, "Gb/s"),
    ])
}

/// Returns the rate in frames per second, and the number of lost frames.
fn stream_in_pairs(testbed: &Testbed, options: &Options, pattern: Pattern) -> Result<(f64, u64)> {
    let open_pair = |index: usize| {
        let sender = open_nic(testbed, 2 * index, options, pattern)?;
        let receiver = open_nic(testbed, 2 * index + 1, options, pattern)?;
        Ok((Source::new(&sender, receiver.mac(), pattern), sender, Sink::new(pattern), receiver))
    };
    let mut pairs = (0..usize::from(options.nics / 2)).map(open_pair).collect::<Result<Vec<_>>>()?;
    let rate = options.measure_rate(|| {
        let mut verified_count = 0;
        for (source, sender, sink, receiver) in &mut pairs {
            source.send(sender, sink.expected_sequence + WINDOW)?;
            verified_count += sink.receive(receiver)?;
        }
        Ok(verified_count)
    })?;
    Ok((rate, pairs.iter().map(|(_, _, sink, _)| sink.lost_count).sum()))
}

/// Runs the sender in the peer process, until the parent kills it.
fn send_stream<T>(nic: &mut Nic, receiver: MacAddr, pattern: Pattern) -> Result<T> {
    let (mut source, mut credits) = (Source::new(nic, receiver, pattern), Sink::new(Pattern::MINIMAL));
    loop {
        let limit = credits.expected_sequence * FRAMES_PER_CREDIT + WINDOW;
        if source.send(nic, limit)? == 0 && source.next_sequence == limit {
            wait_for_frames(nic, &mut credits)?;
        }
    }
}

fn receive_stream(nic: &mut Nic, options: &Options, pattern: Pattern) -> Result<(f64, u64)> {
    let mut sink = Sink::new(pattern);
    let sender = wait_for_sender(nic, &mut sink)?;
    let mut credits = Source::new(nic, sender, Pattern::MINIMAL);
    let rate = options.measure_rate(|| {
        if credits.next_sequence < sink.expected_sequence / FRAMES_PER_CREDIT {
            credits.send(nic, sink.expected_sequence / FRAMES_PER_CREDIT)?;
        }
        wait_for_frames(nic, &mut sink)
    })?;
    Ok((rate, sink.lost_count))
}

fn wait_for_sender(nic: &mut Nic, sink: &mut Sink) -> Result<MacAddr> {
    loop {
        wait_for_frames(nic, sink)?;
        if let Some(sender) = sink.sender {
            return Ok(sender);
        }
    }
}

/// One endpoint of a ping-pong.
struct Endpoint {
    nic: Nic,
    source: Source,
    sink: Sink,
}

impl Endpoint {
    fn new(nic: Nic, peer: MacAddr, pattern: Pattern) -> Endpoint {
        Endpoint { source: Source::new(&nic, peer, pattern), sink: Sink::new(pattern), nic }
    }

    fn send_frame(&mut self) -> Result<()> {
        self.source.send(&mut self.nic, self.source.next_sequence + 1).map(drop)
    }

    fn receive_frame(&mut self) -> Result<()> {
        while wait_for_frames(&mut self.nic, &mut self.sink)? == 0 {}
        Ok(())
    }
}

pub(crate) fn measure_latency(options: &Options) -> Result<Vec<Row>> {
    let pattern = Pattern::new(options)?;
    let mut testbed = Testbed::new(options, 2)?;
    let mut nic = open_nic(&testbed, 0, options, pattern)?;
    if let Some(peer) = options.peer_of {
        let mut endpoint = Endpoint::new(nic, peer, pattern);
        loop {
            endpoint.send_frame()?;
            endpoint.receive_frame()?;
        }
    }
    if options.processes {
        testbed.start_peer(Benchmark::EthLatency, options, nic.mac())?;
        let peer = wait_for_sender(&mut nic, &mut Sink::new(pattern))?;
        let mut endpoint = Endpoint::new(nic, peer, pattern);
        return options.measure_latency("eth-latency", pattern.mean_len(), || {
            endpoint.send_frame().and_then(|()| endpoint.receive_frame())
        });
    }
    let other = open_nic(&testbed, 1, options, pattern)?;
    let (mac, other_mac) = (nic.mac(), other.mac());
    let (mut local, mut remote) =
        (Endpoint::new(nic, other_mac, pattern), Endpoint::new(other, mac, pattern));
    options.measure_latency("eth-latency", pattern.mean_len(), || {
        local.send_frame()?;
        remote.receive_frame()?;
        remote.send_frame()?;
        local.receive_frame()
    })
}
