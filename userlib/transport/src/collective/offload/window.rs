//! The sliding window of chunks that one member's firmware has in progress.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};

use super::chunk::Chunk;
use super::member::LocalMember;
use super::message::{CHUNK_WINDOW, CONFIRM_INTERVAL, OffloadMessage, OffloadOpcode};
use crate::OffloadSender;

/// The size of the window. Messages for chunks outside it are dropped.
const MAX_CHUNKS: u32 = 4 * CONFIRM_INTERVAL;
/// A start request is deferred while its chunk is at least this far ahead of the oldest unfinished one. The other
/// members then block at the next confirmed chunk, which keeps them within [`MAX_CHUNKS`].
const DEFER_THRESHOLD: u32 = 2 * CONFIRM_INTERVAL;

pub(super) struct ChunkWindow {
    member: LocalMember,
    /// The index of the oldest unfinished chunk.
    oldest_index: u32,
    chunks: BTreeMap<u32, Chunk>,
    /// The deferred start requests, each with a copy of its payload.
    deferred: VecDeque<(OffloadMessage<'static>, Vec<u8>)>,
}

impl ChunkWindow {
    pub(super) fn new(member: LocalMember) -> ChunkWindow {
        ChunkWindow { member, oldest_index: 0, chunks: BTreeMap::new(), deferred: VecDeque::new() }
    }

    pub(super) fn member(&self) -> &LocalMember {
        &self.member
    }

    pub(super) fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    /// Passes `message` to its chunk, and returns the rank that the chunk then waits for.
    pub(super) fn handle_message(
        &mut self,
        sender: &mut dyn OffloadSender,
        message: &OffloadMessage<'_>,
    ) -> Option<usize> {
        let must_defer = |message: &OffloadMessage<'_>, oldest_index| {
            (DEFER_THRESHOLD..MAX_CHUNKS)
                .contains(&message.header.chunk_index.get().wrapping_sub(oldest_index))
        };
        let OffloadMessage { opcode, tag, header, payload } = *message;
        if opcode == OffloadOpcode::Start
            && must_defer(message, self.oldest_index)
            && self.deferred.len() < CHUNK_WINDOW
        {
            self.deferred.push_back((OffloadMessage { opcode, tag, header, payload: &[] }, payload.into()));
            return None;
        }
        let awaited_rank = self.deliver_message(sender, message);
        while let Some((request, payload)) =
            self.deferred.pop_front_if(|(request, _)| !must_defer(request, self.oldest_index))
        {
            self.deliver_message(sender, &OffloadMessage { payload: &payload, ..request });
        }
        awaited_rank
    }

    fn deliver_message(
        &mut self,
        sender: &mut dyn OffloadSender,
        message: &OffloadMessage<'_>,
    ) -> Option<usize> {
        let index = message.header.chunk_index.get();
        if index.wrapping_sub(self.oldest_index) >= MAX_CHUNKS {
            return None;
        }
        let chunk = match self.chunks.entry(index) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Chunk::new(&self.member, message)?),
        };
        chunk.handle_message(&self.member, sender, message);
        let awaited_rank = chunk.awaited_rank();
        while self.chunks.get(&self.oldest_index).is_some_and(Chunk::is_finished) {
            self.chunks.remove(&self.oldest_index);
            self.oldest_index = self.oldest_index.wrapping_add(1);
        }
        awaited_rank
    }
}
