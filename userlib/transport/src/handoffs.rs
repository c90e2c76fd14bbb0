//! A loom model of the work and event rings, with the memory orderings of `span.rs`.

#[path = "span.rs"]
#[allow(clippy::duplicate_mod, unreachable_pub, reason = "compiled a second time, against loom's atomics")]
mod span;

use std::borrow::Borrow;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use lanai_loom::sync::atomic::AtomicU32;
use lanai_loom::{Cell, DATA_RACE, assert_fails_when_relaxed, assert_model_passes, spawn, sync};
use zerocopy::{FromBytes, IntoBytes};

use crate::ring::{Consumer, Producer, RingLayout, StaticLayout};
use crate::{Payload, SharedSlice, work};

const LINE_LEN: usize = 64;
const WORD_LEN: usize = size_of::<u32>();
/// Four cache lines, so that four entries wrap the ring.
const RING: RingLayout = RingLayout::new(0, 4, 128);

#[derive(Default)]
struct SmallRing;

impl StaticLayout for SmallRing {
    const LAYOUT: RingLayout = RING;
}

/// A cache line whose accesses loom tracks. Only its first word is polled, so a race on the rest is an error.
struct CacheLine {
    first_word: AtomicU32,
    remainder: Cell<[u8; LINE_LEN - WORD_LEN]>,
}

impl CacheLine {
    fn read(&self, offset: usize, target: &mut [u8]) {
        let first_word = if offset < WORD_LEN { self.first_word.load(Relaxed) } else { 0 };
        let line = [&first_word.to_ne_bytes()[..], &self.remainder.get()].concat();
        target.copy_from_slice(&line[offset..][..target.len()]);
    }

    fn write(&self, offset: usize, mut bytes: &[u8]) {
        if offset < WORD_LEN {
            let word = bytes.split_off(..WORD_LEN).unwrap();
            self.first_word.store(u32::read_from_bytes(word).unwrap(), Relaxed);
        }
        let mut remainder = self.remainder.get();
        remainder[offset.saturating_sub(WORD_LEN)..][..bytes.len()].copy_from_slice(bytes);
        self.remainder.set(remainder);
    }
}

/// A mock of the HAL's `Span`, with the methods that `span.rs` calls.
#[derive(Clone, Copy)]
struct Span<'a> {
    lines: &'a [CacheLine],
    start: usize,
    len: usize,
}

impl<'a> Span<'a> {
    fn new(lines: &'a [CacheLine]) -> Span<'a> {
        Span { lines, start: 0, len: lines.len() * LINE_LEN }
    }

    fn len(self) -> usize {
        self.len
    }

    fn at(self, offset: usize, len: usize) -> Span<'a> {
        assert!(offset + len <= self.len);
        Span { start: self.start + offset, len, ..self }
    }

    /// Returns each line that the span overlaps, the offset in that line, and the span's range in it.
    fn split_into_lines(self) -> impl Iterator<Item = (&'a CacheLine, usize, Range<usize>)> {
        let starts_line =
            move |offset: &usize| *offset == 0 || (self.start + offset).is_multiple_of(LINE_LEN);
        (0..self.len).filter(starts_line).map(move |offset| {
            let (index, line_offset) = ((self.start + offset) / LINE_LEN, (self.start + offset) % LINE_LEN);
            (&self.lines[index], line_offset, offset..self.len.min(offset + LINE_LEN - line_offset))
        })
    }

    fn read_bytes(self, offset: usize, target: &mut [u8]) {
        for (line, line_offset, range) in self.at(offset, target.len()).split_into_lines() {
            line.read(line_offset, &mut target[range]);
        }
    }

    fn write_bytes(self, offset: usize, bytes: &[u8]) {
        for (line, line_offset, range) in self.at(offset, bytes.len()).split_into_lines() {
            line.write(line_offset, &bytes[range]);
        }
    }

    fn append_to(self, bytes: &mut Vec<u8>) {
        let start = bytes.len();
        bytes.resize(start + self.len, 0);
        self.read_bytes(0, &mut bytes[start..]);
    }

    fn store_ascending(self, offset: usize, bytes: &[u8]) {
        self.write_bytes(offset, bytes);
    }

    fn read<T: FromBytes + IntoBytes>(self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        self.read_bytes(offset, value.as_mut_bytes());
        value
    }

    fn copy_from(self, source: Span<'_>) {
        let mut bytes = Vec::new();
        source.append_to(&mut bytes);
        self.write_bytes(0, &bytes);
    }

    fn atomic<A>(self, offset: usize) -> &'a A
    where
        AtomicU32: Borrow<A>,
    {
        assert!((self.start + offset).is_multiple_of(LINE_LEN));
        self.lines[(self.start + offset) / LINE_LEN].first_word.borrow()
    }

    fn prefetch(self, _: usize) {}

    fn prefetch_for_write(self, _: usize) {}
}

fn pop_entry(consumer: &mut Consumer<SmallRing>, memory: Span<'_>) -> Option<(u64, Vec<u8>)> {
    let (work::Sync { serial }, payload) = consumer.pop(memory)?.parse().expect("the entry is complete");
    let mut bytes = vec![0; payload.size()];
    payload.copy_out(0, &mut bytes);
    consumer.release_entries(memory);
    Some((serial, bytes))
}

#[test]
fn ring_entries_arrive_complete_and_are_not_overwritten_during_read() {
    fn model() {
        // The first entry's second line starts with the stamp that the next pass over the ring expects there, and the
        // third entry extends past the end of the ring.
        let false_stamps = (!5u32).to_ne_bytes().repeat(16);
        let entries = [(0, false_stamps.clone()), (1, vec![1; 8]), (2, false_stamps), (3, vec![3; 8])];
        let create_line = |_| CacheLine { first_word: AtomicU32::new(0), remainder: Cell::new([0; _]) };
        let lines: Rc<[CacheLine]> = (0..RING.end() / LINE_LEN).map(create_line).collect();
        let reader = spawn({
            let lines = lines.clone();
            move || {
                let mut consumer = Consumer::default();
                let received: Vec<_> =
                    (0..5).map_while(|_| pop_entry(&mut consumer, Span::new(&lines))).collect();
                (received, consumer)
            }
        });
        let (mut producer, memory) = (Producer::<SmallRing>::default(), Span::new(&lines));
        let pushed_count = entries
            .iter()
            .take_while(|(serial, payload)| {
                producer.push(memory, &work::Sync { serial: *serial }, Payload::Bytes(payload))
            })
            .count();
        let (mut received, mut consumer) = reader.join().unwrap();
        received.extend(std::iter::from_fn(|| pop_entry(&mut consumer, memory)));
        assert_eq!(received, entries[..pushed_count]);
    }
    assert_model_passes(model);
    assert_fails_when_relaxed("span.rs", "store", DATA_RACE, model);
    assert_fails_when_relaxed("span.rs", "load", DATA_RACE, model);
}
