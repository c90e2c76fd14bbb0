//! A randomly configured cluster, and the faults and pauses that a test injects between API calls.

use std::env;
use std::time::Duration;

use lanai_harness::{Backend, Fault, Setup, Testbed};
use lanai_userlib::{Adapter, AdapterOptions, Buffer, Port};

/// Default for `LANAI_SEED_COUNT`. A run with at least this many seeds must contain a failure, which shows that the
/// outages have an effect.
pub(crate) const DEFAULT_SEED_COUNT: usize = 64;
pub(crate) const NODE_COUNT: usize = 3;
pub(crate) const PEER_TIMEOUT: Duration = Duration::from_secs(2);
/// Time limit for an operation to complete or fail after fault injection has ended.
pub(crate) const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);
/// Number of the port whose batch pauses a node. No test uses this number.
const PAUSE_PORT: u16 = 999;

pub(crate) struct Scenario {
    pub(crate) random: fastrand::Rng,
    pub(crate) adapters: Vec<Adapter>,
    /// Whether outages and pauses may exceed [`PEER_TIMEOUT`]. Otherwise no operation may fail.
    pub(crate) allows_failures: bool,
    pause_ports: Vec<Port>,
    /// Declared last so that it is dropped last, and reports violations during adapter shutdown.
    testbed: Testbed,
}

/// Runs `test` on one scenario for each seed, and returns the results.
pub(crate) fn run_scenarios<T>(test: impl Fn(&mut Scenario) -> T) -> Vec<T> {
    let read_number =
        |name, default| env::var(name).map_or(default, |text: String| text.parse().expect(name));
    let first_seed = read_number("LANAI_SEED", 0);
    let run_seed = |seed| {
        println!("LANAI_SEED={seed}");
        let mut scenario = Scenario::new(seed);
        let result = test(&mut scenario);
        scenario.adapters.iter().for_each(|adapter| adapter.check_device().unwrap());
        result
    };
    (first_seed..first_seed + read_number("LANAI_SEED_COUNT", DEFAULT_SEED_COUNT as u64))
        .map(run_seed)
        .collect()
}

/// Returns the deterministic payload of message `id`.
pub(crate) fn make_payload(id: u64, len: usize) -> Vec<u8> {
    lanai_test_support::random_bytes(len, id)
}

impl Scenario {
    fn new(seed: u64) -> Scenario {
        // Bit 0 of the seed allows failures, and bit 1 disables the direct path.
        let testbed = Setup::new(NODE_COUNT).seed(seed).direct_path(seed & 2 == 0).start(Backend::InProcess);
        let mut random = fastrand::Rng::with_seed(seed);
        let options = AdapterOptions::default().with_peer_timeout(PEER_TIMEOUT);
        let open_adapter = |node| match random.bool() {
            true => Adapter::new_with(testbed.device(node), &options).unwrap(),
            false => Adapter::on_host_with(testbed.nic(node), &options).unwrap(),
        };
        let adapters: Vec<Adapter> = (0..NODE_COUNT).map(open_adapter).collect();
        let pause_ports = adapters.iter().map(|adapter| adapter.port(PAUSE_PORT).unwrap()).collect();
        Scenario { random, adapters, allows_failures: seed % 2 == 1, pause_ports, testbed }
    }

    pub(crate) fn sleep(&self, duration: Duration) {
        self.testbed.runtime().sleep(duration);
    }

    /// Returns a log-uniformly distributed length of at most `max_len`.
    pub(crate) fn choose_len(&mut self, max_len: usize) -> usize {
        let limit = max_len >> self.random.u32(..max_len.ilog2());
        self.random.usize(..=limit)
    }

    /// Returns `bytes` in a DMA-mapped buffer of `node` or in unmapped heap memory, chosen at random.
    pub(crate) fn allocate_buffer(&mut self, node: usize, bytes: Vec<u8>) -> Buffer {
        if self.random.bool() {
            return bytes.into();
        }
        let mut buffer = self.adapters[node].buffer(bytes.len()).unwrap();
        buffer.copy_from_slice(&bytes);
        buffer
    }

    /// Performs one random action: injects or clears a link fault, starts an outage, pauses a node, or sleeps.
    pub(crate) fn apply_disturbance(&mut self) {
        let node = self.random.usize(..NODE_COUNT);
        let max_duration = if self.allows_failures { 3 * PEER_TIMEOUT } else { PEER_TIMEOUT / 8 };
        let duration = max_duration.mul_f64(self.random.f64());
        let probability = self.random.f64() / 10.0;
        match self.random.u8(..12) {
            0 => self.testbed.inject(node, Fault::Loss(probability)),
            1 => self.testbed.inject(node, Fault::Duplication(probability)),
            2 => self.testbed.inject(node, Fault::Reordering(probability)),
            3 => self.testbed.inject(node, Fault::Delay(duration / 100)),
            4 | 5 => self.testbed.inject(node, Fault::Clear),
            6 => self.run_outage(node, duration),
            7 => {
                // The batch blocks the node's progress thread, and with it a software transport.
                let _pause = self.pause_ports[node].batch();
                self.sleep(duration);
            }
            _ => return self.sleep(duration / 1000),
        }
        if !self.allows_failures {
            // Consecutive outages must not add up to the peer timeout.
            self.sleep(2 * duration);
        }
    }

    /// Takes the link of `node` down for `duration`. If failures are allowed, the link may stay down afterwards, so
    /// that API calls are made during the outage.
    fn run_outage(&mut self, node: usize, duration: Duration) {
        self.testbed.inject(node, Fault::LinkDown);
        self.sleep(duration);
        if !self.allows_failures || self.random.bool() {
            self.testbed.inject(node, Fault::LinkUp);
        }
    }

    pub(crate) fn restore_links(&self) {
        (0..NODE_COUNT).for_each(|node| self.testbed.inject(node, Fault::Clear));
    }
}
