//! Decodes fuzzer input into a sequence of choices and mutations.

use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

/// The remaining fuzzer input. After it is exhausted, every choice selects the first option and nothing is mutated.
#[derive(Default)]
pub(super) struct Input {
    remaining: std::vec::IntoIter<u8>,
}

impl Input {
    pub(super) fn new(bytes: &[u8]) -> Input {
        Input { remaining: Vec::from(bytes).into_iter() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.remaining.len() == 0
    }

    pub(super) fn next_byte(&mut self) -> u8 {
        self.remaining.next().unwrap_or(0)
    }

    pub(super) fn next_bool(&mut self) -> bool {
        self.next_byte() & 1 != 0
    }

    /// Returns a number less than `limit`, consuming only as many bytes as `limit` requires.
    pub(super) fn next_below(&mut self, limit: usize) -> usize {
        let byte_count = (limit - 1).checked_ilog(256).map_or(0, |log| log + 1);
        (0..byte_count).fold(0, |value, _| value << 8 | usize::from(self.next_byte())) % limit
    }

    pub(super) fn choose<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.next_below(choices.len())].clone()
    }

    /// Returns a number that is usually small or close to a power of two.
    pub(super) fn next_number(&mut self) -> u64 {
        match self.next_byte() {
            small @ ..128 => u64::from(small % 8),
            power @ 128..192 => (1u64 << (power % 64)).wrapping_add_signed(self.choose(&[0, -1, 1, -4, -64])),
            192..224 => self.next_below(1 << 16) as u64,
            224..240 => !u64::from(self.next_byte()),
            _ => u64::from_le_bytes([(); 8].map(|()| self.next_byte())),
        }
    }

    /// Returns a log-uniformly distributed length of at most `max_len`.
    pub(super) fn next_len(&mut self, max_len: usize) -> usize {
        let limit = 1 << self.next_below(max_len.ilog2() as usize + 2);
        self.next_below(limit + 1).min(max_len)
    }

    pub(super) fn next_bytes(&mut self, max_len: usize) -> Vec<u8> {
        let len = self.next_len(max_len);
        self.remaining.by_ref().take(len).collect()
    }

    pub(super) fn next_delay(&mut self) -> Duration {
        Duration::from_micros(self.choose(&[1, 20, 300, 6000]))
    }

    /// Mutates one field of 1, 2, 4 or 8 bytes, usually within the first 128 bytes.
    pub(super) fn mutate_field(&mut self, bytes: &mut [u8]) {
        let (selector, len) = (self.next_byte(), bytes.len().max(1));
        let offset = self.next_below(if selector < 224 { len.min(128) } else { len });
        let number = self.next_number();
        let old_byte = bytes.get(offset).copied().unwrap_or(0);
        let new_field: &[u8] = match selector % 8 {
            0 => &[old_byte ^ (1 << (number % 8))],
            1 => &[old_byte.wrapping_add(number as u8)],
            2 => &[number as u8],
            3 => &(number as u16).to_le_bytes(),
            4 => &(number as u16).to_be_bytes(),
            5 => &(number as u32).to_le_bytes(),
            6 => &(number as u32).to_be_bytes(),
            _ => &number.to_le_bytes(),
        };
        let aligned_offset = offset - offset % new_field.len();
        for (byte, new_byte) in bytes[aligned_offset..].iter_mut().zip(new_field) {
            *byte = *new_byte;
        }
    }

    /// Mutates up to three fields if the next input byte exceeds 208.
    pub(super) fn maybe_mutate_fields(&mut self, bytes: &mut [u8]) {
        let mutation_count = self.next_byte().saturating_sub(208).div_ceil(16);
        for _ in 0..mutation_count {
            self.mutate_field(bytes);
        }
    }

    pub(super) fn maybe_mutate_value<T: FromBytes + IntoBytes>(&mut self, mut value: T) -> T {
        self.maybe_mutate_fields(value.as_mut_bytes());
        value
    }

    /// Applies [`Input::maybe_mutate_fields`], after possibly truncating or extending `bytes`.
    pub(super) fn maybe_mutate_message(&mut self, bytes: impl Into<Vec<u8>>) -> Vec<u8> {
        let mut bytes = bytes.into();
        match self.next_byte() {
            ..240 => {}
            240..248 => bytes.truncate(self.next_below(bytes.len() + 1)),
            _ => bytes.extend(self.next_bytes(64)),
        }
        self.maybe_mutate_fields(&mut bytes);
        bytes
    }
}
