//! Reception (5.1.6.4). A frame that fits one descriptor is copied directly from the sender's memory.

use arrayvec::ArrayVec;
use lanai_hal::Span;
use lanai_protocol::checksum::Sum;
use lanai_protocol::pci::Access;
use lanai_protocol::virtio::Features;
use lanai_protocol::virtio::header::{BASIC_HEADER_LEN, DATA_VALID, HashReport, Header, header_len};
use lanai_protocol::virtio::ring::WRITE;
use zerocopy::{IntoBytes, transmute};

use super::chain::{Chain, Descriptor};
use super::queue::{Role, Virtqueue};
use super::ring::{Ring, RingError, UsedChain};
use super::rules;
use super::settings::Settings;
use crate::device::DeviceContext;
use crate::frame::{Frame, MAX_BURST};
use crate::stats::Counter;
use crate::toolkit::{HeaderBuffer, Headers, Scatterer, copy_frames};
use crate::violation::Rule;

#[derive(Default)]
pub(super) struct Receiver {
    chain: Chain,
    /// The buffers and the chains of a frame that is being scattered.
    buffers: Vec<Descriptor>,
    used: Vec<UsedChain>,
    scatterer: Scatterer,
}

/// Returns the header flags and the hash of `frame`, whose payload has the sum `sum`.
#[inline(always)]
fn inspect_frame(
    settings: &Settings,
    frame: &Frame<'_>,
    sum: Sum,
    buffer: &mut HeaderBuffer,
) -> (u8, HashReport) {
    let reports_hash = settings.features.contains(Features::HASH_REPORT);
    if (settings.verifies_checksums | reports_hash)
        && let Some(headers) = Headers::parse(frame, buffer)
    {
        let is_valid =
            settings.verifies_checksums && headers.verify_transport_checksum(frame, sum) == Some(true);
        let report =
            if reports_hash { settings.steering.compute_report(&headers) } else { HashReport::default() };
        return (if is_valid { DATA_VALID } else { 0 }, report);
    }
    (0, HashReport::default())
}

/// Writes the header of a frame in one buffer. A header usually equals the previous one in its buffer. It is then not
/// written, so that its cache line stays in the driver's cache.
#[inline(always)]
fn update_header(target: Span<'_>, flags: u8, report: HashReport) {
    let header = Header { flags, buffer_count: 1.into(), ..Header::default() };
    let (header_words, report_bits): ([u32; 3], u64) = (transmute!(header), transmute!(report));
    if target.read::<[u32; 3]>(0) != header_words {
        target.write(0, &header);
    }
    if target.len() > BASIC_HEADER_LEN && target.read::<u64>(BASIC_HEADER_LEN) != report_bits {
        target.write(BASIC_HEADER_LEN, &report);
    }
}

fn count_stored(context: &DeviceContext, queue: &mut Virtqueue, frames: &[Frame<'_>]) {
    let byte_count: usize = frames.iter().map(Frame::size).sum();
    context.stats().add(Counter::ReceivedFrames, frames.len());
    context.stats().add(Counter::ReceivedBytes, byte_count);
    queue.stats_mut().frame_count += frames.len() as u64;
    queue.stats_mut().byte_count += byte_count as u64;
}

impl Receiver {
    /// Stores `frames`, which have passed the receive filter, or counts them as dropped.
    #[inline]
    pub(super) fn steer_frames(
        &mut self,
        context: &DeviceContext,
        settings: &Settings,
        queues: &mut [Virtqueue],
        frames: &[Frame<'_>],
    ) {
        if let Some(pair) = settings.steering.fixed_pair() {
            return self.store_frames(context, settings, queues, pair, frames);
        }
        let mut buffer = HeaderBuffer::default();
        let pairs: ArrayVec<usize, MAX_BURST> =
            frames.iter().map(|frame| settings.steering.select_pair(frame, &mut buffer)).collect();
        let mut remaining_pairs = pairs.iter().fold(0u32, |set, pair| set | 1 << pair);
        while remaining_pairs != 0 {
            let pair = remaining_pairs.trailing_zeros() as usize;
            remaining_pairs &= remaining_pairs - 1;
            let mut selected = ArrayVec::<Frame<'_>, MAX_BURST>::new();
            selected.extend(
                frames.iter().zip(&pairs).filter(|(_, other)| **other == pair).map(|(frame, _)| *frame),
            );
            self.store_frames(context, settings, queues, pair, &selected);
        }
    }

    fn store_frames(
        &mut self,
        context: &DeviceContext,
        settings: &Settings,
        queues: &mut [Virtqueue],
        pair: usize,
        mut frames: &[Frame<'_>],
    ) {
        if let Some(queue) = queues.iter_mut().find(|queue| queue.role() == Role::Receive(pair))
            && let Some(ring) = queue.open_ring(context)
        {
            while let Some(first) = frames.first().filter(|_| !context.has_failed()) {
                let mut count = store_in_single_buffers(context, settings, queue, &ring, frames);
                if count == 0 {
                    count = self.store_scattered(context, settings, queue, &ring, first).into();
                }
                frames = &frames[count..];
            }
        }
        if !frames.is_empty() {
            context.stats().add(Counter::NotUp, frames.len());
        }
    }

    /// Stores `frame` in as many descriptors and chains as it needs, or counts it as dropped. Returns `false` after a
    /// violation.
    #[cold]
    fn store_scattered(
        &mut self,
        context: &DeviceContext,
        settings: &Settings,
        queue: &mut Virtqueue,
        ring: &Ring<'_>,
        frame: &Frame<'_>,
    ) -> bool {
        let (header_len, mut position) = (header_len(settings.features), queue.position());
        let mut remaining_len = header_len + frame.size();
        self.buffers.clear();
        self.used.clear();
        while remaining_len > 0 {
            let is_full = !(self.used.is_empty() || settings.features.contains(Features::MRG_RXBUF));
            match if is_full { Ok(None) } else { self.add_chain(context, queue, ring, position, header_len) }
            {
                Ok(Some(capacity)) => {
                    let Chain { id, slot_count, .. } = self.chain;
                    let written_len = capacity.min(remaining_len);
                    self.used.push(UsedChain { id, slot_count, written_len: written_len as u32 });
                    remaining_len -= written_len;
                    position = ring.layout().advance(position, slot_count.into());
                }
                Ok(None) => {
                    context.stats().add(if is_full { Counter::TooLong } else { Counter::NoBuffer }, 1);
                    queue.stats_mut().drop_count += 1;
                    queue.stats_mut().descriptor_drop_count += u64::from(!is_full);
                    return true;
                }
                Err(error) => {
                    queue.report(context, position, error);
                    return false;
                }
            }
        }
        if !queue.consume(context, ring, self.used.len()) {
            return false;
        }
        let (prefix, sum) = self.scatterer.load(header_len, frame);
        let (flags, report) = inspect_frame(settings, frame, sum, &mut HeaderBuffer::default());
        let header = Header { flags, buffer_count: (self.used.len() as u16).into(), ..Header::default() };
        prefix.copy_from_slice(&[header.as_bytes(), report.as_bytes()].concat()[..header_len]);
        for buffer in &self.buffers {
            if let Err(error) = self.scatterer.write_next(context, buffer.address, buffer.len) {
                queue.report(context, queue.position(), (error.rule, format!("{error} ({buffer})")));
                return false;
            }
        }
        queue.complete(ring, &self.used, 1);
        count_stored(context, queue, std::slice::from_ref(frame));
        true
    }

    /// Reads the chain at `position` and appends its buffers. Returns their total length, or `None` without a chain.
    fn add_chain(
        &mut self,
        context: &DeviceContext,
        queue: &Virtqueue,
        ring: &Ring<'_>,
        position: usize,
        header_len: usize,
    ) -> Result<Option<usize>, RingError> {
        if !queue.read_chain(context, ring, position, &mut self.chain)? {
            return Ok(None);
        }
        let chain = &self.chain;
        if let Some(buffer) = chain.buffers().find(|buffer| !buffer.has_flag(WRITE)) {
            return Err((Rule::BadFlags, format!("a receive buffer is not device-writable ({buffer})")));
        }
        // The used ring would be written before the posted writes to such a buffer complete.
        if let Some(buffer) = chain.buffers().find(|buffer| context.dma().is_remote(buffer.address)) {
            return Err((
                Rule::UnsharedMemory,
                format!("the buffer's mapping has no file descriptor ({buffer})"),
            ));
        }
        if chain.total_len() < header_len {
            return Err((
                rules::BUFFER_TOO_SHORT,
                format!("the header alone has {header_len} bytes ({chain})"),
            ));
        }
        self.buffers.extend(chain.buffers());
        Ok(Some(chain.total_len()))
    }
}

/// Stores the leading `frames` that each fit the next chain, if that is one descriptor. Returns their number.
#[inline]
fn store_in_single_buffers(
    context: &DeviceContext,
    settings: &Settings,
    queue: &mut Virtqueue,
    ring: &Ring<'_>,
    frames: &[Frame<'_>],
) -> usize {
    let header_len = header_len(settings.features);
    let mut cursor = context.dma().cursor(Access::WRITE);
    let (mut headers, mut targets) =
        (ArrayVec::<Span<'_>, MAX_BURST>::new(), ArrayVec::<Span<'_>, MAX_BURST>::new());
    let mut used = ArrayVec::<UsedChain, MAX_BURST>::new();
    ring.scan_single_descriptors(
        queue.position(),
        frames.len(),
        WRITE,
        #[inline(always)]
        |id, descriptor| {
            let len = header_len + frames[used.len()].size();
            let Some(buffer) = cursor.span(descriptor.address, len).filter(|_| len <= descriptor.len) else {
                return false;
            };
            buffer.prefetch_for_write(header_len);
            headers.push(buffer.at(0, header_len));
            targets.push(buffer.slice_from(header_len));
            used.push(UsedChain { id, slot_count: 1, written_len: len as u32 });
            true
        },
    );
    if used.is_empty() || !queue.consume(context, ring, used.len()) {
        return 0;
    }
    let mut buffer = HeaderBuffer::default();
    copy_frames(
        frames,
        &targets,
        #[inline(always)]
        |index, frame, sum| {
            let (flags, report) = inspect_frame(settings, frame, sum, &mut buffer);
            update_header(headers[index], flags, report);
        },
    );
    queue.complete(ring, &used, used.len());
    count_stored(context, queue, &frames[..used.len()]);
    used.len()
}
