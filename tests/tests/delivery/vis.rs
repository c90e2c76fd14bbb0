//! Random calls on a connected pair of VIs. The model is a queue: the messages received are a prefix of those sent.

use std::time::Duration;

use lanai_userlib::vi::{Completion, MAX_INJECT};
use lanai_userlib::{Descriptor, Error, Queue, Vi, ViAttributes};

use crate::scenario::{DEFAULT_SEED_COUNT, DRAIN_TIMEOUT, Scenario, make_payload, run_scenarios};

const MAX_LEN: usize = 100_000;
const CALL_COUNT: usize = 150;

struct Connection<'a> {
    scenario: &'a mut Scenario,
    sender: Vi,
    receiver: Vi,
    /// The length of each message that was sent, by id.
    lengths: Vec<usize>,
    /// Number of messages whose delivery has been confirmed to the sender.
    confirmed_count: usize,
    received_count: usize,
    has_send_failed: bool,
    has_receive_failed: bool,
}

impl Connection<'_> {
    fn new(scenario: &mut Scenario) -> Connection<'_> {
        let [sender, receiver] =
            [0, 1].map(|node| scenario.adapters[node].vi(ViAttributes::default()).unwrap());
        sender.connect_local(&receiver, DRAIN_TIMEOUT).unwrap();
        Connection {
            scenario,
            sender,
            receiver,
            lengths: Vec::new(),
            confirmed_count: 0,
            received_count: 0,
            has_send_failed: false,
            has_receive_failed: false,
        }
    }

    fn send_message(&mut self) {
        let (id, len) = (self.lengths.len() as u64, self.scenario.choose_len(MAX_LEN));
        self.receiver.post_receive(self.scenario.allocate_buffer(1, vec![0; len]), id).unwrap();
        self.lengths.push(len);
        if len <= MAX_INJECT && self.scenario.random.bool() {
            self.has_send_failed |= self.sender.inject(&make_payload(id, len), None).is_err();
        } else {
            let buffer = self.scenario.allocate_buffer(0, make_payload(id, len));
            self.sender.post_send(Descriptor::send(buffer).context(id)).unwrap();
        }
    }

    fn reap_completion(&mut self, queue: Queue, timeout: Duration) {
        let vi = if queue == Queue::Send { &self.sender } else { &self.receiver };
        let completion: Completion = match vi.wait(queue, timeout) {
            Err(Error::Timeout { .. }) if timeout < DRAIN_TIMEOUT => return,
            // A broken VI reports its fault when the queue is empty.
            Err(Error::Fault(_)) if vi.queued_count(queue) == 0 && self.scenario.allows_failures => return,
            result => result.unwrap(),
        };
        let id = completion.context;
        match (queue, completion.into_buffer()) {
            (Queue::Send, Ok(_)) => self.confirmed_count = self.confirmed_count.max(id as usize + 1),
            (Queue::Send, Err(_)) => self.has_send_failed = true,
            (Queue::Receive, Ok(buffer)) => {
                assert_eq!(id as usize, self.received_count, "a message was skipped");
                assert!(*buffer == make_payload(id, self.lengths[id as usize]), "message {id} is corrupted");
                self.received_count += 1;
            }
            (Queue::Receive, Err(_)) => self.has_receive_failed = true,
        }
    }

    fn flush_sender(&mut self, timeout: Duration) {
        match self.sender.flush(timeout) {
            Ok(()) => self.confirmed_count = self.lengths.len(),
            Err(Error::Timeout { .. }) if timeout < DRAIN_TIMEOUT => {}
            Err(Error::Fault(_) | Error::State(_)) => self.has_send_failed = true,
            Err(error) => panic!("{error}"),
        }
    }
}

#[test]
fn vi_message_arrives_once_or_its_loss_is_reported() {
    let failures = run_scenarios(|scenario| {
        let mut connection = Connection::new(scenario);
        for _ in 0..CALL_COUNT {
            let timeout = Duration::from_micros(connection.scenario.choose_len(1 << 16) as u64);
            match connection.scenario.random.u8(..10) {
                ..5 => connection.send_message(),
                5 | 6 => connection.scenario.apply_disturbance(),
                7 => connection.reap_completion(Queue::Send, timeout),
                8 => connection.reap_completion(Queue::Receive, timeout),
                _ => connection.flush_sender(timeout),
            }
        }
        connection.scenario.restore_links();
        connection.flush_sender(DRAIN_TIMEOUT);
        // Every descriptor completes, so neither side waits for a message that was lost.
        while connection.sender.queued_count(Queue::Send) > 0 {
            connection.reap_completion(Queue::Send, DRAIN_TIMEOUT);
        }
        while connection.receiver.queued_count(Queue::Receive) > 0 {
            connection.reap_completion(Queue::Receive, DRAIN_TIMEOUT);
        }
        let Connection { confirmed_count, received_count, has_send_failed, has_receive_failed, .. } =
            connection;
        assert!(
            received_count >= confirmed_count,
            "only {received_count} of {confirmed_count} confirmed messages arrived"
        );
        assert!(received_count == connection.lengths.len() || has_send_failed && has_receive_failed);
        assert!(connection.scenario.allows_failures || !(has_send_failed || has_receive_failed));
        has_send_failed
    });
    assert!(failures.len() < DEFAULT_SEED_COUNT || failures.contains(&true), "no outage broke a connection");
}
