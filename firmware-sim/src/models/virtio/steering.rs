//! The hash of a received frame, and the choice of its queue (5.1.6.4.3, 5.1.6.5.6 and 5.1.6.5.7).

use lanai_protocol::checksum::Sum;
use lanai_protocol::virtio::header::HashReport;

use crate::frame::Frame;
use crate::toolkit::{HashTypes, HeaderBuffer, Headers, Toeplitz};

/// A prime, so that both bytes of a flow's sum select its entry.
const FLOW_TABLE_LEN: usize = 251;

enum Mode {
    /// Every frame goes to this pair.
    Fixed(usize),
    /// A flow goes to the pair that last sent one of its frames.
    Automatic { pair_count: usize, flow_table: Vec<usize> },
    /// The length of `table` is a power of two.
    Rss { table: Vec<usize>, unclassified_pair: usize },
}

pub(super) struct Steering {
    mode: Mode,
    toeplitz: Toeplitz,
    hash_types: HashTypes,
}

/// Returns the entry of the flow table for `headers`, which is the same in both directions.
fn find_flow_index(headers: &Headers<'_>) -> usize {
    usize::from((Sum::of(headers.addresses()) + Sum::of(headers.ports().unwrap_or_default())).0)
        % FLOW_TABLE_LEN
}

impl Steering {
    pub(super) fn new() -> Steering {
        Steering { mode: Mode::Fixed(0), toeplitz: Toeplitz::default(), hash_types: HashTypes::empty() }
    }

    pub(super) fn set_hash(&mut self, hash_types: HashTypes, key: &[u8]) {
        self.hash_types = hash_types;
        self.toeplitz.set_key(key);
    }

    pub(super) fn select_automatic(&mut self, pair_count: usize) {
        let flow_table = (0..FLOW_TABLE_LEN).map(|index| index % pair_count).collect();
        self.mode = if pair_count == 1 { Mode::Fixed(0) } else { Mode::Automatic { pair_count, flow_table } };
    }

    pub(super) fn select_rss(&mut self, table: Vec<usize>, unclassified_pair: usize) {
        self.mode = match table.iter().all(|pair| *pair == unclassified_pair) {
            true => Mode::Fixed(unclassified_pair),
            false => Mode::Rss { table, unclassified_pair },
        };
    }

    /// Returns the pair that receives every frame, if there is one.
    #[inline]
    pub(super) fn fixed_pair(&self) -> Option<usize> {
        if let Mode::Fixed(pair) = self.mode { Some(pair) } else { None }
    }

    #[inline]
    pub(super) fn select_pair(&self, frame: &Frame<'_>, buffer: &mut HeaderBuffer) -> usize {
        let headers = Headers::parse(frame, buffer);
        match &self.mode {
            Mode::Fixed(pair) => *pair,
            Mode::Automatic { flow_table, .. } => {
                headers.map_or(0, |headers| flow_table[find_flow_index(&headers)])
            }
            Mode::Rss { table, unclassified_pair } => headers
                .and_then(|headers| self.toeplitz.hash(&headers, self.hash_types))
                .map_or(*unclassified_pair, |(hash, _)| table[hash as usize & (table.len() - 1)]),
        }
    }

    /// With automatic steering, assigns the flows of `frames` to `pair`, which has sent them.
    #[inline]
    pub(super) fn learn_flows(&mut self, frames: &[Frame<'_>], pair: usize) {
        if let Mode::Automatic { pair_count, flow_table } = &mut self.mode
            && pair < *pair_count
        {
            let mut buffer = HeaderBuffer::default();
            for frame in frames {
                Headers::parse(frame, &mut buffer)
                    .inspect(|headers| flow_table[find_flow_index(headers)] = pair);
            }
        }
    }

    #[inline]
    pub(super) fn compute_report(&self, headers: &Headers<'_>) -> HashReport {
        self.toeplitz.hash(headers, self.hash_types).map_or_else(HashReport::default, |(hash, hash_type)| {
            let hash_type = hash_type.bits().trailing_zeros() as u16 + 1;
            HashReport { hash: hash.into(), hash_type: hash_type.into(), ..HashReport::default() }
        })
    }
}
