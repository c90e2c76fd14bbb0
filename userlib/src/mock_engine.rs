//! A test double for the transport engine. It decodes the work ring, and unit tests call the event handlers directly.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use lanai_hal::{MappedRegion, Span};
use lanai_protocol::{MacAddr, Time};
use lanai_transport::WorkRequest;
use lanai_transport::ring::{self, Consumer};

use crate::backend::traits::Backend;
use crate::buffer::allocator::BufferAllocator;
use crate::channel::CommandChannel;
use crate::context::TxContext;

pub(crate) const LOCAL_MAC: MacAddr = MacAddr([2, 0, 0, 0, 0, 1]);
pub(crate) const PEER_MAC: MacAddr = MacAddr([2, 0, 0, 0, 0, 2]);

struct DoorbellCounter(Arc<AtomicUsize>);

impl Backend for DoorbellCounter {
    fn ring_doorbell(&mut self) -> lanai_driver::Result<()> {
        self.0.fetch_add(1, Relaxed);
        Ok(())
    }

    fn poll(&mut self) -> lanai_driver::Result<bool> {
        Ok(false)
    }

    fn prepare_to_sleep(&mut self) -> lanai_driver::Result<Time> {
        Ok(Time::NEVER)
    }

    fn stop(&mut self) -> lanai_driver::Result<()> {
        Ok(())
    }
}

pub(crate) struct MockEngine {
    rings: MappedRegion,
    consumer: Consumer<ring::WorkRing>,
    doorbell_count: Arc<AtomicUsize>,
}

impl MockEngine {
    /// Returns an engine, and the context whose channel posts to it.
    pub(crate) fn start() -> (MockEngine, TxContext) {
        let rings = MappedRegion::new_anonymous(ring::SHARED_BYTES).unwrap();
        let doorbell_count = Arc::<AtomicUsize>::default();
        let allocator = Arc::new(BufferAllocator::new("mock", None));
        let backend = Box::new(DoorbellCounter(doorbell_count.clone()));
        let channel = CommandChannel::new(backend, rings.clone(), allocator.clone());
        let engine = MockEngine { rings, consumer: Consumer::default(), doorbell_count };
        (engine, TxContext::new(channel, allocator, LOCAL_MAC, 0))
    }

    /// Removes all requests from the work ring. Their payloads are valid until the next post.
    pub(crate) fn take_requests<'a>(&'a mut self) -> Vec<WorkRequest<Span<'a>>> {
        let rings = self.rings.span();
        let entries = std::iter::from_fn(|| self.consumer.pop(rings));
        let requests = entries.map(|entry| WorkRequest::decode(entry).unwrap()).collect();
        self.consumer.release_entries(rings);
        requests
    }

    pub(crate) fn doorbell_count(&self) -> usize {
        self.doorbell_count.load(Relaxed)
    }
}
