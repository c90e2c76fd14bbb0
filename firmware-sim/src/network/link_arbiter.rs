//! Arbitration between the functions of one NIC for its link.
//!
//! A function's request describes its next frame, and stays valid until the function is polled again. The function
//! that wins is charged for the bytes that it then sends.

use lanai_protocol::Class;
use lanai_transport::{Arbiter, ArbitrationRequest};

/// The arbitration state of a NIC that has several connected functions. Functions are identified by their number,
/// and `sent_bytes` parameters are the function's `sent-bytes` counter.
#[derive(Default)]
pub(super) struct LinkArbiter {
    requests: Vec<(usize, ArbitrationRequest)>,
    arbiter: Arbiter,
    /// The request last granted to the function that is being polled, and its `sent_bytes` at that time.
    grant: Option<(ArbitrationRequest, u64)>,
    /// The last request of the function that is being polled lost to another function.
    has_lost: bool,
}

impl LinkArbiter {
    pub(super) fn cancel_request(&mut self, function: u8) {
        self.requests.retain(|&(requester, _)| requester != usize::from(function));
    }

    /// Replaces the request of `function`, and returns the function that may send next. Returns `None` if the class
    /// of `request` is not in `ready_classes`.
    pub(super) fn arbitrate(
        &mut self,
        function: u8,
        request: ArbitrationRequest,
        sent_bytes: u64,
        ready_classes: [bool; Class::COUNT],
    ) -> Option<u8> {
        self.charge_grant(function, sent_bytes);
        self.cancel_request(function);
        self.requests.push((function.into(), request));
        let is_ready = |request: &ArbitrationRequest| ready_classes[request.class.index()];
        let candidates = self.requests.iter().copied().filter(|(_, request)| is_ready(request));
        let selection = if is_ready(&request) { self.arbiter.select_sender(candidates) } else { None };
        let winner = selection.map(|(winner, _)| winner as u8);
        self.grant = (winner == Some(function)).then_some((request, sent_bytes));
        self.has_lost = winner.is_some_and(|winner| winner != function);
        winner
    }

    /// Ends the poll of `function`. Returns `true` if it lost to another function, and so must be polled again.
    pub(super) fn finish_poll(&mut self, function: u8, sent_bytes: u64) -> bool {
        self.charge_grant(function, sent_bytes);
        std::mem::take(&mut self.has_lost)
    }

    fn charge_grant(&mut self, function: u8, sent_bytes: u64) {
        if let Some((request, sent_bytes_at_grant)) = self.grant.take()
            && sent_bytes > sent_bytes_at_grant
        {
            self.arbiter.charge_sender(function.into(), request, (sent_bytes - sent_bytes_at_grant) as usize);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn request_loses_to_higher_class_until_that_request_is_cancelled() {
        let (mut arbiter, all_ready) = (LinkArbiter::default(), [true; Class::COUNT]);
        assert_eq!(arbiter.arbitrate(0, Class::Control.into(), 0, all_ready), Some(0));
        assert!(!arbiter.finish_poll(0, 0));
        assert_eq!(arbiter.arbitrate(1, Class::default().into(), 0, all_ready), Some(0));
        assert!(arbiter.finish_poll(1, 0));

        arbiter.cancel_request(0);
        assert_eq!(arbiter.arbitrate(1, Class::default().into(), 0, all_ready), Some(1));
        assert_eq!(arbiter.arbitrate(1, Class::default().into(), 0, [false; Class::COUNT]), None);
    }
}
