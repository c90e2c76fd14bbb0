//! Transaction-layer packets (TLPs) of PCI Express, as far as the chip and its root complex exchange them.

use std::fmt;

use lanai_protocol::BusAddr;

// The first header byte: two format bits and the type.
const HAS_DATA: u8 = 0x40;
const HAS_LONG_HEADER: u8 = 0x20;
const TYPE_MASK: u8 = 0x1f;
const MEMORY: u8 = 0x00;
const CONFIGURATION: u8 = 0x04;
const COMPLETION: u8 = 0x0a;
const MESSAGES: std::ops::RangeInclusive<u8> = 0x10..=0x17;
const LOCAL_MESSAGE: u8 = 0x14;
/// The bus, device and function number that configuration requests give the chip.
const CHIP_ID: u32 = 0x0100;
/// The number of data bytes that [`Tlp`]'s `Display` shows.
const MAX_DISPLAYED_BYTES: usize = 16;

/// One TLP. Addresses, offsets and lengths are exact to the byte, and stand for the header's byte enables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the description of each variant names its fields")]
pub enum Tlp<'a> {
    /// A request with `tag` for the `len` bytes at `address`.
    MemoryRead { address: BusAddr, len: usize, tag: u8 },
    /// A posted write of `data` at `address`. Bit n of `skipped_bytes` excludes byte n, in a write of up to 8 bytes.
    MemoryWrite { address: BusAddr, data: &'a [u8], skipped_bytes: u8 },
    /// A request with `tag` for the aligned word at `offset` in configuration space.
    ConfigRead { offset: usize, tag: u8 },
    /// A request with `tag` to write `data`, which is within one word, at `offset` in configuration space.
    ConfigWrite { offset: usize, data: &'a [u8], tag: u8 },
    /// The answer to the request with `tag`. `status` is 0 for success, and `data` is whole words.
    Completion { tag: u8, status: u8, data: &'a [u8] },
    /// The message with `code`.
    Message { code: u8 },
}

/// The first and last byte enables of a request for some words.
#[derive(Clone, Copy)]
struct ByteEnables(u8);

impl ByteEnables {
    /// Returns the enables of `len` bytes at `address`, and the number of words that they touch.
    fn from_range(address: u64, len: usize) -> (ByteEnables, usize) {
        let (start, end) = (address as usize % 4, address as usize % 4 + len);
        let (first, last) = (0xf << start & 0xf, 0xf >> (end.wrapping_neg() % 4));
        let word_count = end.div_ceil(4).max(1);
        let enables = if word_count > 1 { last << 4 | first } else { first & last };
        (ByteEnables(if len == 0 { 0 } else { enables }), word_count)
    }

    /// Returns the offsets from the first to the last enabled byte of `word_count` words, and a bit for each disabled
    /// byte between them. Returns `None` for a combination that PCI Express forbids.
    #[inline]
    fn to_range(self, word_count: usize) -> Option<(std::ops::Range<usize>, u8)> {
        let enables = if word_count == 1 { self.0 & 0xf } else { self.0 };
        if enables == 0 {
            return Some((0..0, 0));
        }
        let (start, end) = (enables.trailing_zeros(), 8 - enables.leading_zeros());
        let skipped_bytes = (!enables & (u8::MAX >> (8 - end))) >> start;
        let inner_len = 4 * word_count.saturating_sub(2);
        (inner_len == 0 || (skipped_bytes == 0 && start < 4 && end > 4))
            .then_some((start as usize..end as usize + inner_len, skipped_bytes))
    }
}

impl<'a> Tlp<'a> {
    /// The message code that asserts the INTA pin.
    pub const ASSERT_INTA: u8 = 0x20;
    /// The message code that deasserts the INTA pin.
    pub const DEASSERT_INTA: u8 = 0x24;

    /// Parses a TLP that an endpoint can send. Returns `None` if `bytes` is malformed or of another type.
    #[inline]
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Tlp<'a>> {
        let kind = *bytes.first()?;
        let (header, data) = bytes.split_at_checked(if kind & HAS_LONG_HEADER == 0 { 12 } else { 16 })?;
        let read_word = |index: usize| u32::from_be_bytes(header.as_chunks().0[index]);
        let word_count = (read_word(0).wrapping_sub(1) & 0x3ff) as usize + 1;
        match kind & TYPE_MASK {
            MEMORY => {
                let (high, low) =
                    if header.len() == 12 { (0, read_word(2)) } else { (read_word(2), read_word(3)) };
                let (range, skipped_bytes) = ByteEnables(header[7]).to_range(word_count)?;
                let address = BusAddr::from_halves(high, low & !3);
                let address = BusAddr(address.0.wrapping_add(range.start as u64));
                Some(if kind & HAS_DATA == 0 {
                    Tlp::MemoryRead { address, len: range.len(), tag: header[6] }
                } else {
                    Tlp::MemoryWrite { address, data: data.get(range)?, skipped_bytes }
                })
            }
            COMPLETION => {
                let data = if kind & HAS_DATA == 0 { &[] } else { data.get(..4 * word_count)? };
                Some(Tlp::Completion { tag: header[10], status: header[6] >> 5, data })
            }
            kind if MESSAGES.contains(&kind) => Some(Tlp::Message { code: header[7] }),
            _ => None,
        }
    }

    /// Appends the header and the data to `bytes`. The root complex has the requester ID 0.
    pub(crate) fn encode(&self, bytes: &mut Vec<u8>) {
        let (kind, address, len, tag, data) = match *self {
            Tlp::MemoryRead { address, len, tag } => (MEMORY, address.0, len, tag, None),
            Tlp::MemoryWrite { address, data, .. } => (MEMORY, address.0, data.len(), 0, Some(data)),
            Tlp::ConfigRead { offset, tag } => (CONFIGURATION, config_address(offset & !3), 4, tag, None),
            Tlp::ConfigWrite { offset, data, tag } => {
                (CONFIGURATION, config_address(offset), data.len(), tag, Some(data))
            }
            Tlp::Completion { tag, status, data } => {
                let format = if data.is_empty() { 0 } else { HAS_DATA };
                let [.., high, low] = (data.len() / 4).to_be_bytes();
                bytes.extend([format | COMPLETION, 0, high & 3, low, 0, 0, status << 5, 0, 0, 0, tag, 0]);
                return bytes.extend(data);
            }
            Tlp::Message { code } => {
                bytes.extend([HAS_LONG_HEADER | LOCAL_MESSAGE, 0, 0, 0, 0, 0, 0, code]);
                return bytes.extend([0; 8]);
            }
        };
        let (ByteEnables(mut enables), word_count) = ByteEnables::from_range(address, len);
        if let Tlp::MemoryWrite { skipped_bytes, .. } = self {
            enables &= !(skipped_bytes << (address % 4));
        }
        let is_long = address > u32::MAX.into();
        let format = if is_long { HAS_LONG_HEADER } else { 0 } | if data.is_some() { HAS_DATA } else { 0 };
        let [.., high, low] = word_count.to_be_bytes();
        bytes.extend([format | kind, 0, high & 3, low, 0, 0, tag, enables]);
        bytes.extend(&(address & !3).to_be_bytes()[if is_long { 0 } else { 4 }..]);
        if let Some(data) = data {
            let start = bytes.len();
            bytes.resize(start + 4 * word_count, 0);
            bytes[start + address as usize % 4..][..len].copy_from_slice(data);
        }
    }
}

/// Returns the third header word of a configuration request for `offset`, with the byte offset in its low bits.
fn config_address(offset: usize) -> u64 {
    u64::from(CHIP_ID << 16) | offset as u64 & 0xfff
}

impl fmt::Display for Tlp<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let data = match *self {
            Tlp::MemoryRead { address, len, tag } => {
                return write!(f, "read {len} bytes at {address}, tag {tag}");
            }
            Tlp::ConfigRead { offset, tag } => {
                return write!(f, "configuration read at {offset:#x}, tag {tag}");
            }
            Tlp::Message { code: Tlp::ASSERT_INTA } => return f.write_str("assert INTA"),
            Tlp::Message { code: Tlp::DEASSERT_INTA } => return f.write_str("deassert INTA"),
            Tlp::Message { code } => return write!(f, "message {code:#04x}"),
            Tlp::MemoryWrite { address, data, .. } => {
                write!(f, "write {} bytes at {address}", data.len()).map(|()| data)
            }
            Tlp::ConfigWrite { offset, data, tag } => {
                write!(f, "configuration write at {offset:#x}, tag {tag}").map(|()| data)
            }
            Tlp::Completion { tag, status, data } => {
                write!(f, "completion, tag {tag}, status {status}").map(|()| data)
            }
        }?;
        for (index, byte) in data.iter().take(MAX_DISPLAYED_BYTES).enumerate() {
            write!(f, "{} {byte:02x}", if index == 0 { ":" } else { "" })?;
        }
        f.write_str(if data.len() > MAX_DISPLAYED_BYTES { " ..." } else { "" })
    }
}
