//! Strict mode's record of the chains that the device owns in one queue.

use std::collections::BTreeSet;
use std::fmt::Display;

use lanai_protocol::BusAddr;
use lanai_protocol::virtio::ring::{INDIRECT, WRITE};

use super::chain::{Chain, Descriptor, MAX_REQUEST_LEN};
use super::ring::{Ring, RingError};
use super::rules;
use crate::device::DeviceContext;
use crate::toolkit::OwnedDescriptors;
use crate::trace::TraceCategory;
use crate::violation::Rule;

/// Something that must not be published again while the device owns it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Resource {
    SplitDescriptor(u16),
    ReceiveBuffer(BusAddr),
}

pub(super) struct OwnedChains {
    is_receive_queue: bool,
    /// The position after the last recorded chain.
    end: usize,
    descriptors: OwnedDescriptors<Descriptor>,
    resources: BTreeSet<Resource>,
    /// The slots of a packed ring that still hold the flags which the driver wrote in the previous pass.
    has_driver_flags: Vec<bool>,
    chain: Chain,
}

impl OwnedChains {
    pub(super) fn new(size: usize, is_receive_queue: bool) -> OwnedChains {
        let (descriptors, resources, chain) = Default::default();
        OwnedChains {
            is_receive_queue,
            end: 0,
            descriptors,
            resources,
            has_driver_flags: vec![false; size],
            chain,
        }
    }

    #[inline]
    pub(super) fn end(&self) -> usize {
        self.end
    }

    /// Returns the resources of the current chain, each with its descriptor.
    fn list_resources(&self, is_packed: bool) -> Vec<(Resource, Descriptor)> {
        let split = self.chain.descriptors[..self.chain.direct_count].iter().filter(|_| !is_packed);
        let buffers = self.chain.buffers().filter(|buffer| self.is_receive_queue && buffer.len > 0);
        split
            .map(|descriptor| (Resource::SplitDescriptor(descriptor.index), *descriptor))
            .chain(buffers.map(|buffer| (Resource::ReceiveBuffer(buffer.address), *buffer)))
            .collect()
    }

    /// Records the newly published chains of the queue `name`, whose oldest owned chain is at `start`. After an
    /// error, [`OwnedChains::end`] is the position of the invalid chain.
    pub(super) fn record_new(
        &mut self,
        context: &DeviceContext,
        ring: &Ring<'_>,
        name: impl Display,
        start: usize,
    ) -> Result<(), RingError> {
        let layout = ring.layout();
        while ring.read_chain(self.end, &mut self.chain)? {
            let (slot, slot_count, size) =
                (layout.slot(self.end), self.chain.slot_count.into(), layout.size());
            if layout.distance(start, self.end) + slot_count > size {
                return Err((
                    Rule::RingOverrun,
                    format!("the device owns all {size} slots ({})", self.chain),
                ));
            }
            for (resource, descriptor) in self.list_resources(layout.is_packed()) {
                let kind =
                    if matches!(resource, Resource::ReceiveBuffer(_)) { "buffer" } else { "descriptor" };
                if !self.resources.insert(resource) {
                    return Err((
                        Rule::BufferPostedTwice,
                        format!("the device still owns the {kind} ({descriptor})"),
                    ));
                }
            }
            context.tracer().trace(TraceCategory::Ring, format_args!("{name}, slot {slot}: {}", self.chain));
            let is_bounded = self.chain.total_len() <= MAX_REQUEST_LEN;
            for descriptor in &self.chain.descriptors {
                let is_send_buffer = is_bounded && !descriptor.has_flag(WRITE | INDIRECT);
                let buffer = is_send_buffer.then_some((descriptor.address, descriptor.len));
                self.descriptors.record(context, *descriptor, buffer);
            }
            for _ in 0..slot_count {
                self.has_driver_flags[layout.slot(self.end)] = true;
                self.end = layout.advance(self.end, 1);
            }
        }
        if layout.is_packed()
            && !self.has_driver_flags[layout.slot(self.end)]
            && let Some(descriptor) = ring.find_inverted_descriptor(self.end)
        {
            let cause = "AVAIL and USED are inverted; the wrap counter starts at 1, and flips in each pass";
            return Err((rules::BAD_WRAP_COUNTER, format!("{cause} ({descriptor})")));
        }
        Ok(())
    }

    /// Removes the oldest chain, which is at `position`, and checks that it is unchanged. Returns the next position.
    pub(super) fn release(
        &mut self,
        context: &DeviceContext,
        ring: &Ring<'_>,
        location: impl Display,
        position: usize,
    ) -> Result<usize, RingError> {
        if !ring.read_chain(position, &mut self.chain)? {
            return Err((Rule::DescriptorChanged, "the driver took back an available descriptor".into()));
        }
        for descriptor in &self.chain.descriptors {
            self.descriptors.release(context, &location, descriptor);
        }
        for (resource, _) in self.list_resources(ring.layout().is_packed()) {
            self.resources.remove(&resource);
        }
        self.has_driver_flags[ring.layout().slot(position)] = false;
        Ok(ring.layout().advance(position, self.chain.slot_count.into()))
    }
}
