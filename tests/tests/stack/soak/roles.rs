//! The server and client processes that generate the soak test's traffic.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{io, panic, process, thread};

use lanai_driver::{Config, MacAddr, Nic};
use lanai_test_support::frames::make_frame;
use lanai_userlib::group::{Site, Sum};
use lanai_userlib::{Adapter, Error, Group, GroupOptions, PortAddr, Result};

use super::echo::{self, EchoClient};
use super::{NIC_COUNT, REPORT_PREFIX, slow_receiver};

static SHOULD_STOP: AtomicBool = AtomicBool::new(false);

/// Runs the client with `client_id`, or the server if it is `None`. A panic on any thread terminates the process.
pub(super) fn run_role(client_id: Option<u64>) {
    let default_hook = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        default_hook(panic);
        process::exit(1);
    }));
    thread::spawn(|| {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        SHOULD_STOP.store(true, Relaxed);
    });
    client_id.map_or_else(run_server, run_transient_client);
    process::exit(0);
}

/// Sleeps for up to 100 ms, so that the idle and wakeup paths are exercised. Returns `false` when the test has ended.
fn pause_and_continue(random: &mut fastrand::Rng) -> bool {
    thread::sleep(Duration::from_micros(random.u64(..100_000)));
    !SHOULD_STOP.load(Relaxed)
}

fn open_nic(number: usize) -> lanai_driver::Result<Nic> {
    Nic::open(lanai_driver::open(&format!("nic{number}"))?, &Config::default())
}

fn open_adapter(number: usize, uses_software_transport: bool) -> Result<Adapter> {
    if uses_software_transport {
        Adapter::on_host(open_nic(number)?)
    } else {
        Adapter::new(lanai_driver::open(&format!("nic{number}"))?)
    }
}

/// Runs a random number of rounds with one echo server. An error is allowed only if this client's NIC has failed.
fn run_transient_client(id: u64) {
    let mut random = fastrand::Rng::with_seed(id);
    let adapter = match open_adapter(random.usize(..NIC_COUNT), random.bool()) {
        Err(Error::Device(_)) => return,
        opened => opened.unwrap(),
    };
    let mut run_rounds = || {
        let mut client = EchoClient::connect(&adapter, id, MacAddr::emulated(random.usize(..NIC_COUNT), 0))?;
        (0..random.usize(1..40))
            .take_while(|_| pause_and_continue(&mut random))
            .try_for_each(|_| client.run_round())
    };
    if let Err(error) = run_rounds() {
        assert!(adapter.query_counters().is_err(), "client {id} at {}: {error}", adapter.mac());
    }
}

/// Runs rounds on `client` until the test ends, and returns their number.
fn run_echo_rounds(client: &mut EchoClient, seed: u64) -> usize {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut round_count = 0;
    loop {
        client.run_round().unwrap();
        round_count += 1;
        if !pause_and_continue(&mut random) {
            return round_count;
        }
    }
}

/// Runs echo, collective, slow-receiver and Ethernet traffic on all NICs until the test ends, and prints the totals.
fn run_server() {
    let adapters: [Adapter; NIC_COUNT] =
        std::array::from_fn(|number| open_adapter(number, number == 2).unwrap());
    let nics: [Nic; NIC_COUNT] = std::array::from_fn(|number| open_nic(number).unwrap());
    adapters.iter().for_each(echo::start_server);
    slow_receiver::start_receiver(&adapters[0]);
    let adapters = &adapters;
    let mut clients: [EchoClient; NIC_COUNT] = std::array::from_fn(|number| {
        EchoClient::connect(&adapters[number], number as u64, adapters[(number + 1) % NIC_COUNT].mac())
            .unwrap()
    });
    println!("{REPORT_PREFIX}ready");
    let (round_count, all_reduce_count, (frame_count, recovery_count)) = thread::scope(|scope| {
        let clients = Vec::from_iter(
            clients
                .iter_mut()
                .zip(0..)
                .map(|(client, seed)| scope.spawn(move || run_echo_rounds(client, seed))),
        );
        let members = Vec::from_iter(
            (0..NIC_COUNT).map(|rank| scope.spawn(move || run_all_reduces(adapters, rank).unwrap())),
        );
        for (sender, adapter) in adapters.iter().enumerate() {
            scope.spawn(move || {
                slow_receiver::send_until(adapter, adapters[0].mac(), sender, &SHOULD_STOP).unwrap()
            });
        }
        let ethernet = run_ethernet_traffic(nics);
        let sum_results = |threads: Vec<thread::ScopedJoinHandle<usize>>| -> usize {
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        };
        (sum_results(clients), sum_results(members) / NIC_COUNT, ethernet)
    });
    let [vi_message_count, port_message_count, byte_count] =
        [&echo::VI_MESSAGE_COUNT, &echo::PORT_MESSAGE_COUNT, &echo::BYTE_COUNT]
            .map(|count| count.load(Relaxed));
    let retransmission_count: u64 =
        adapters.iter().map(|adapter| adapter.query_counters().unwrap().retransmitted).sum();
    println!(
        "{REPORT_PREFIX}{vi_message_count} VI and {port_message_count} port messages of {byte_count} bytes echoed, \
         {} RDMA accesses by the server, {all_reduce_count} all-reduces, {frame_count} frames, \
         {recovery_count} recoveries, {retransmission_count} retransmissions, {} messages to the slow receiver",
        4 * round_count,
        slow_receiver::RECEIVED_COUNT.load(Relaxed)
    );
}

/// Runs all-reduces on the group of all three adapters, and on the subgroup with the same transport backend, which can
/// use NIC offload. Returns the number of all-reduces.
fn run_all_reduces(adapters: &[Adapter], rank: usize) -> Result<usize> {
    let members = Vec::from_iter(adapters.iter().map(|adapter| PortAddr { node: adapter.mac(), port: 2 }));
    let options = GroupOptions { site: Some(Site::Card), ..GroupOptions::default() };
    let world = Group::create(adapters[rank].port(2)?, &members, options)?;
    let same_transport = world.split(adapters[rank].is_offloaded().into(), 0)?;
    let mut random = fastrand::Rng::with_seed(rank as u64);
    for round in 1.. {
        for group in [&world, &same_transport] {
            let operand =
                |rank: usize| (0..round * 37 % 3000).map(move |index| (index * (rank + round)) as u64);
            let mut sums = Vec::from_iter(operand(group.rank()));
            group.all_reduce(&mut sums, Sum)?;
            for rank in 0..group.size() {
                sums.iter_mut().zip(operand(rank)).for_each(|(sum, value)| *sum = sum.wrapping_sub(value));
            }
            assert!(sums.iter().all(|remainder| *remainder == 0), "round {round}");
        }
        let mut stop_votes = [u8::from(!pause_and_continue(&mut random))];
        world.all_reduce(&mut stop_votes, Sum)?;
        if stop_votes != [0] {
            return Ok(3 * round);
        }
    }
    unreachable!()
}

/// Sends frames in a ring over `nics`, and recovers each NIC that fails. Frames may be lost or duplicated, but not
/// corrupted. Returns the numbers of received frames and of recoveries.
fn run_ethernet_traffic(mut nics: [Nic; NIC_COUNT]) -> (usize, usize) {
    let (mut random, macs) = (fastrand::Rng::with_seed(0), nics.each_ref().map(Nic::mac));
    let make_frame_for =
        |to: usize, len: usize| make_frame(macs[to], macs[(to + 1) % NIC_COUNT], len, len as u64);
    let (mut frame_count, mut recovery_count, mut consecutive_failures) = (0, 0, [0; NIC_COUNT]);
    while pause_and_continue(&mut random) {
        for (index, nic) in nics.iter_mut().enumerate() {
            let mut send_and_receive = || {
                (0..32).try_for_each(|_| {
                    nic.send_frame(&make_frame_for(
                        (index + NIC_COUNT - 1) % NIC_COUNT,
                        random.usize(60..1515),
                    ))
                })?;
                while let Some(packet) = nic.receive_frame(Duration::ZERO)? {
                    assert!(*packet == make_frame_for(index, packet.len()));
                    frame_count += 1;
                }
                lanai_driver::Result::Ok(())
            };
            let Err(error) = send_and_receive() else {
                consecutive_failures[index] = 0;
                continue;
            };
            consecutive_failures[index] += 1;
            assert!(error.is_recoverable() && consecutive_failures[index] < 10, "{error}");
            recovery_count += usize::from(nic.recover().is_ok());
        }
    }
    (frame_count, recovery_count)
}
