//! Transmission (5.1.6.2). A frame with one descriptor and no offload is sent directly from the driver's memory.

use arrayvec::ArrayVec;
use lanai_hal::Span;
use lanai_protocol::ethernet::MIN_FRAME;
use lanai_protocol::pci::Access;
use lanai_protocol::virtio::Features;
use lanai_protocol::virtio::header::{
    DATA_VALID, GSO_ECN, GSO_NONE, GSO_TCPV4, GSO_TCPV6, GSO_UDP_L4, Header, NEEDS_CSUM, header_len,
};
use lanai_protocol::virtio::ring::WRITE;
use zerocopy::FromBytes;

use super::chain::{Chain, MAX_REQUEST_LEN};
use super::features::check_negotiated;
use super::queue::Virtqueue;
use super::ring::{Ring, RingError, UsedChain};
use super::rules;
use super::settings::{MAX_FRAME_LEN, Settings};
use crate::device::{DeviceContext, TxPort};
use crate::frame::{Frame, MAX_BURST};
use crate::stats::Counter;
use crate::toolkit::{ChecksumRequest, Gatherer, Offloads, Segmentation};
use crate::violation::Rule;

/// The number of leading bytes of a frame that automatic steering parses.
const FLOW_PREFIX_LEN: usize = 128;

#[derive(Default)]
pub(super) struct Transmitter {
    chain: Chain,
    gatherer: Gatherer,
}

impl Transmitter {
    /// Sends one burst from `queue`, which belongs to `pair` and has a chain. Returns `false` if the link is busy.
    #[inline]
    pub(super) fn send_burst(
        &mut self,
        context: &DeviceContext,
        tx: &mut dyn TxPort,
        settings: &mut Settings,
        (queue, ring, pair): (&mut Virtqueue, &Ring<'_>, usize),
    ) -> bool {
        if pair >= settings.send_queue_limit && context.is_strict() {
            let detail =
                format!("only {} send queues have been enabled by a command", settings.send_queue_limit);
            queue.report(context, queue.position(), (rules::INACTIVE_QUEUE, detail));
            return true;
        }
        let limit = tx.capacity().min(MAX_BURST);
        if limit > 0
            && !send_simple_frames(context, tx, settings, (queue, ring, pair), limit)
            && let Err(error) = self.send_chain(context, tx, settings, (queue, ring, pair))
        {
            queue.report(context, queue.position(), error);
        }
        limit > 0
    }

    #[inline(never)]
    fn send_chain(
        &mut self,
        context: &DeviceContext,
        tx: &mut dyn TxPort,
        settings: &mut Settings,
        (queue, ring, pair): (&mut Virtqueue, &Ring<'_>, usize),
    ) -> Result<(), RingError> {
        let Transmitter { chain, gatherer } = self;
        if !(queue.read_chain(context, ring, queue.position(), chain)? && queue.consume(context, ring, 1)) {
            return Ok(());
        }
        let header = gather_packet(context, chain, header_len(settings.features), gatherer)?;
        let offloads = decode_offloads(context, settings.features, queue, &header)
            .map_err(|(rule, detail)| (rule, format!("{detail} ({chain})")))?;
        if context.has_failed() {
            return Ok(());
        }
        let mut prefix: ArrayVec<u8, FLOW_PREFIX_LEN> =
            gatherer.bytes().iter().take(FLOW_PREFIX_LEN).copied().collect();
        settings.steering.learn_flows(Frame::new(&mut prefix[..]).as_slice(), pair);
        let stats = queue.stats_mut();
        if offloads.segmentation.is_none() && gatherer.bytes().len() > MAX_FRAME_LEN {
            // The driver cannot know this limit, so it is not a violation.
            context.stats().add(Counter::SentFrames, 1);
            context.stats().add(Counter::TooLong, 1);
            stats.drop_count += 1;
        } else {
            let sent = gatherer
                .send(context, tx, &offloads)
                .map_err(|error| (error.rule(), format!("{error} ({chain})")))?;
            stats.frame_count += sent.frame_count as u64;
            stats.byte_count += sent.byte_count as u64;
        }
        queue.complete(ring, &[UsedChain { id: chain.id, slot_count: chain.slot_count, written_len: 0 }], 1);
        Ok(())
    }
}

/// Sends up to `limit` consecutive frames that have one descriptor and need neither an offload nor padding. Returns
/// `false` if the next frame is not one.
#[inline(never)]
fn send_simple_frames(
    context: &DeviceContext,
    tx: &mut dyn TxPort,
    settings: &mut Settings,
    (queue, ring, pair): (&mut Virtqueue, &Ring<'_>, usize),
    limit: usize,
) -> bool {
    let header_len = header_len(settings.features);
    let mut cursor = context.dma().cursor(Access::READ);
    let mut packets = ArrayVec::<Span<'_>, MAX_BURST>::new();
    let mut used = ArrayVec::<UsedChain, MAX_BURST>::new();
    // All frames are prefetched before any is read, so that the cache misses overlap. Prefetching for ownership saves
    // the driver a cache-line upgrade when it writes the next frame to the buffer.
    ring.scan_single_descriptors(
        queue.position(),
        limit,
        0,
        #[inline(always)]
        |id, descriptor| {
            let is_valid_len = (MIN_FRAME..=MAX_FRAME_LEN).contains(&descriptor.len.wrapping_sub(header_len));
            let Some(packet) = cursor.span(descriptor.address, descriptor.len).filter(|_| is_valid_len)
            else {
                return false;
            };
            packet.prefetch_for_write(header_len);
            packets.push(packet);
            used.push(UsedChain { id, slot_count: 1, written_len: 0 });
            true
        },
    );
    let (mut frames, mut byte_count) = (ArrayVec::<Frame<'_>, MAX_BURST>::new(), 0);
    frames.extend(packets.iter().map_while(|packet| {
        // These are the flags and the segmentation type.
        let frame = Frame::new(packet.slice_from(header_len)).filter(|_| packet.read::<u16>(0) == 0)?;
        byte_count += frame.size() as u64;
        Some(frame)
    }));
    if !frames.is_empty() && queue.consume(context, ring, frames.len()) {
        settings.steering.learn_flows(&frames, pair);
        tx.send(&frames);
        queue.complete(ring, &used[..frames.len()], frames.len());
        queue.stats_mut().frame_count += frames.len() as u64;
        queue.stats_mut().byte_count += byte_count;
    }
    !frames.is_empty()
}

/// Reads the packet in `chain`. Leaves its frame in `gatherer`, and returns its header.
fn gather_packet(
    context: &DeviceContext,
    chain: &Chain,
    header_len: usize,
    gatherer: &mut Gatherer,
) -> Result<Header, RingError> {
    let len = chain.total_len();
    if len > MAX_REQUEST_LEN {
        return Err((
            Rule::OversizeFrame,
            format!("the packet has {len} bytes; at most {MAX_REQUEST_LEN} ({chain})"),
        ));
    }
    gatherer.clear();
    for buffer in chain.buffers() {
        // DPDK sets this flag on the header in a packed ring's indirect table, so it is tolerated by default.
        if buffer.has_flag(WRITE) && context.is_strict() {
            return Err((Rule::BadFlags, format!("a send buffer is device-writable ({buffer})")));
        }
        gatherer
            .append(context, buffer.address, buffer.len)
            .map_err(|error| (error.rule, format!("{error} ({buffer})")))?;
    }
    let Some((header, _)) = Header::read_from_prefix(gatherer.bytes()).ok().filter(|_| len >= header_len)
    else {
        return Err((rules::BUFFER_TOO_SHORT, format!("the header alone has {header_len} bytes ({chain})")));
    };
    gatherer.remove_prefix(header_len);
    Ok(header)
}

fn decode_offloads(
    context: &DeviceContext,
    features: Features,
    queue: &Virtqueue,
    header: &Header,
) -> Result<Offloads, RingError> {
    let Header { flags, gso_type, .. } = *header;
    let needs_checksum = flags & NEEDS_CSUM != 0;
    let mut required = match gso_type & !GSO_ECN {
        GSO_NONE => Features::empty(),
        GSO_TCPV4 => Features::HOST_TSO4,
        GSO_TCPV6 => Features::HOST_TSO6,
        GSO_UDP_L4 => Features::HOST_USO,
        _ => {
            return Err((
                Rule::BadSegmentation,
                format!("the header has the unsupported gso_type {gso_type:#x}"),
            ));
        }
    };
    let segmentation = (!required.is_empty()).then(|| Segmentation {
        is_tcp: required != Features::HOST_USO,
        mss: header.mss.into(),
        header_len: None,
        max_frame_len: MAX_FRAME_LEN,
    });
    if context.is_strict() && (flags & DATA_VALID != 0 || (segmentation.is_some() && !needs_checksum)) {
        let expected = "no DATA_VALID, and NEEDS_CSUM with segmentation";
        return Err((Rule::BadFlags, format!("the header has the flags {flags:#x}; expected {expected}")));
    }
    required.set(Features::CSUM, needs_checksum);
    required.set(Features::HOST_ECN, gso_type & GSO_ECN != 0);
    let location = queue.format_location(queue.position());
    let operation = format_args!("{location}: a header with flags {flags:#x} and gso_type {gso_type:#x}");
    check_negotiated(context, features, required, operation);
    let start = usize::from(header.checksum_start);
    let checksum = ChecksumRequest { start, field_offset: start + usize::from(header.checksum_offset) };
    Ok(Offloads {
        checksum: needs_checksum.then_some(checksum),
        segmentation,
        pads: true,
        ..Offloads::default()
    })
}
