//! Random calls on one port of each node, checked against [`PortModel`].

use std::collections::HashMap;
use std::time::Duration;

use lanai_userlib::port::{Completion, Operation};
use lanai_userlib::{Cause, Envelope, Error, Filter, Port, PortOptions, Priority};

use crate::port_model::{PortModel, PostedReceive};
use crate::scenario::{DEFAULT_SEED_COUNT, DRAIN_TIMEOUT, NODE_COUNT, Scenario, make_payload, run_scenarios};

const MAX_LEN: usize = 100_000;
const CALL_COUNT: usize = 400;
/// Tag values, including 0 and the maximum, because no value is reserved.
const TAGS: [u64; 3] = [0, 1, u64::MAX];
const CONTEXT_IDS: [u32; 2] = [0, u32::MAX];

struct Workload<'a> {
    scenario: &'a mut Scenario,
    ports: Vec<Port>,
    model: PortModel,
    /// Node and parameters of each incomplete receive, by context.
    receives: HashMap<u64, (usize, PostedReceive)>,
    next_sequence: u64,
}

impl Workload<'_> {
    fn new(scenario: &mut Scenario) -> Workload<'_> {
        // Small enough for a slow receiver to apply backpressure.
        let options =
            PortOptions { unexpected_bytes: 16 << scenario.random.u32(8..14), ..PortOptions::default() };
        let ports =
            scenario.adapters.iter().map(|adapter| adapter.open_port(Some(1), options).unwrap()).collect();
        Workload { scenario, ports, model: PortModel::default(), receives: HashMap::new(), next_sequence: 0 }
    }

    fn allocate_sequence(&mut self) -> u64 {
        self.next_sequence += 1;
        self.next_sequence - 1
    }

    fn check_failure_allowed(&self, failure: impl std::fmt::Debug) {
        assert!(self.scenario.allows_failures, "no outage exceeded the peer timeout: {failure:?}");
    }

    fn choose_filter(&mut self) -> Filter {
        let random = &mut self.scenario.random;
        Filter {
            from: random.bool().then(|| self.ports[random.usize(..NODE_COUNT)].address()),
            tag: random.choice(TAGS).unwrap(),
            ignore: random.choice([0, 1, u64::MAX]).unwrap(),
            context_id: random.choice(CONTEXT_IDS).unwrap(),
        }
    }

    fn send_message(&mut self, node: usize) {
        let (id, len) = (self.allocate_sequence(), self.scenario.choose_len(MAX_LEN));
        let random = &mut self.scenario.random;
        let envelope = Envelope {
            to: self.ports[random.usize(..NODE_COUNT)].address(),
            tag: random.choice(TAGS).unwrap(),
            context_id: random.choice(CONTEXT_IDS).unwrap(),
            data: Some(id),
            priority: if random.u8(..4) == 0 { Priority::High } else { Priority::Low },
        };
        let (port, is_injected, payload) = (&self.ports[node], random.bool(), make_payload(id, len));
        let result = match is_injected {
            true => port.inject(envelope, &payload),
            false => {
                port.send(envelope, self.scenario.allocate_buffer(node, payload), !id).map_err(Error::from)
            }
        };
        match result {
            Ok(()) => self.model.record_send(port.address(), envelope, len, is_injected),
            Err(error) => assert!(matches!(error, Error::Full(_)), "{error}"),
        }
    }

    fn post_receive(&mut self, node: usize) {
        let receive = PostedReceive { sequence: self.allocate_sequence(), filter: self.choose_filter() };
        let buffer = self.scenario.allocate_buffer(node, vec![0; MAX_LEN]);
        self.ports[node].receive(receive.filter, buffer, !receive.sequence).unwrap();
        self.receives.insert(!receive.sequence, (node, receive));
    }

    /// Returns whether a message arrived or its loss was reported.
    fn receive_blocking(&mut self, node: usize, filter: Filter, timeout: Duration) -> bool {
        let receive = PostedReceive { sequence: self.allocate_sequence(), filter };
        let port = &self.ports[node];
        match port.receive_vec(filter, timeout) {
            Ok((message, bytes)) => self.model.record_delivery(port.address(), receive, message, &bytes),
            Err(Error::Timeout { .. }) => return false,
            Err(Error::Fault(fault)) => {
                self.check_failure_allowed(fault);
                self.model.record_receive_fault(port.address(), fault.peer);
            }
            Err(error) => panic!("{error}"),
        }
        true
    }

    fn cancel_receive(&mut self, node: usize) {
        let contexts =
            self.receives.iter().filter(|(_, (owner, _))| *owner == node).map(|(context, _)| *context);
        contexts.max().map(|context| self.ports[node].cancel(context));
    }

    fn flush_port(&mut self, node: usize, timeout: Duration) {
        match self.ports[node].flush(timeout) {
            Ok(()) => self.model.record_flush(self.ports[node].address(), true),
            Err(Error::Timeout { .. }) => {}
            Err(Error::Fault(fault)) => {
                self.check_failure_allowed(fault);
                self.model.record_flush(self.ports[node].address(), false);
            }
            Err(error) => panic!("{error}"),
        }
    }

    fn reap_completions(&mut self, node: usize) {
        while let Some(Completion { context, operation, message, buffer, result }) = self.ports[node].poll() {
            if result.is_err_and(|fault| fault.cause != Cause::Cancelled) {
                self.check_failure_allowed(result);
            }
            if operation == Operation::Send {
                self.model.record_send_completion(!context, result.is_ok());
                continue;
            }
            let (owner, receive) = self.receives.remove(&context).expect("each receive completes once");
            assert_eq!((owner, operation), (node, Operation::Receive));
            match (result, message.data) {
                (Ok(()), _) => {
                    self.model.record_delivery(self.ports[node].address(), receive, message, &buffer)
                }
                (Err(_), Some(id)) => self.model.record_failed_receive(id),
                (Err(_), None) => {}
            }
        }
    }

    fn make_random_calls(&mut self) {
        let mut slow_receiver = 0;
        for _ in 0..CALL_COUNT {
            let node = self.scenario.random.usize(..NODE_COUNT);
            let timeout = Duration::from_micros(self.scenario.choose_len(1 << 16) as u64);
            match self.scenario.random.u8(..100) {
                ..40 => self.send_message(node),
                40..52 => self.scenario.apply_disturbance(),
                52 => slow_receiver = node,
                53..58 => self.flush_port(node, timeout),
                _ if node == slow_receiver => {}
                58..76 => self.post_receive(node),
                76..80 => self.cancel_receive(node),
                80..90 => {
                    let filter = self.choose_filter();
                    self.receive_blocking(node, filter, timeout);
                }
                _ => self.reap_completions(node),
            }
        }
    }

    /// Receives until every send has a result and no further message arrives.
    fn drain_ports(&mut self) {
        const POLL_INTERVAL: Duration = Duration::from_millis(200);
        self.scenario.restore_links();
        let mut idle_time = Duration::ZERO;
        while self.model.has_pending_sends() || idle_time < 5 * POLL_INTERVAL {
            assert!(idle_time < DRAIN_TIMEOUT, "a send never completes");
            self.scenario.sleep(POLL_INTERVAL);
            idle_time += POLL_INTERVAL;
            for node in 0..NODE_COUNT {
                for context_id in CONTEXT_IDS {
                    while self.receive_blocking(node, Filter { context_id, ..Filter::ANY }, POLL_INTERVAL) {
                        idle_time = Duration::ZERO;
                    }
                }
                self.flush_port(node, Duration::ZERO);
                self.reap_completions(node);
            }
        }
    }
}

#[test]
fn port_message_arrives_once_or_its_loss_is_reported() {
    let counts = run_scenarios(|scenario| {
        let mut workload = Workload::new(scenario);
        workload.make_random_calls();
        workload.drain_ports();
        workload.model.verify_final_state()
    });
    println!("delivered and lost messages: {counts:?}");
    assert!(counts.iter().all(|(delivered, _)| *delivered > 0));
    assert!(
        counts.len() < DEFAULT_SEED_COUNT || counts.iter().any(|(_, lost)| *lost > 0),
        "no outage lost a message"
    );
}
