//! The cache of predecoded basic blocks.
//!
//! The host writes to SRAM without any notification, so each block keeps a copy of its words. The copy is compared
//! with the SRAM at the block's first use in each *epoch*. An epoch ends with each run of the chip, with each copy by
//! the copy engine, and with each store to a word of a block.

use zerocopy::FromZeros;

use super::predecode::MicroOp;
use crate::sram::{Sram, WORD_COUNT};

/// The cache is emptied when it has more operations. The vendor's firmware needs about a third as many.
const MAX_OPERATIONS: usize = 1 << 16;
/// The maximum number of instructions before the jump of a block.
const MAX_STRAIGHT_LEN: usize = 64;

/// Sequential instructions, of which only the last three can be a jump and its delay slots.
#[derive(Clone, Copy, FromZeros)]
struct Block {
    /// The epoch in which the block was last compared with the SRAM.
    epoch: u64,
    /// The index of the first operation.
    start: u32,
    len: u32,
}

/// The detection of stores to code.
pub(super) struct CodeWatch {
    epoch: u64,
    /// Set at least for the words of the blocks that have been used in this epoch.
    is_code: Box<[bool; WORD_COUNT]>,
}

impl CodeWatch {
    pub(super) fn start_epoch(&mut self) {
        self.epoch += 1;
    }

    /// Handles a store to `address` in SRAM, and returns whether it may have changed a block.
    #[inline(always)]
    pub(super) fn record_store(&mut self, address: u32) -> bool {
        let is_code = &mut self.is_code[address as usize / 4 % WORD_COUNT];
        if !*is_code {
            return false;
        }
        std::hint::cold_path();
        *is_code = false;
        true
    }
}

pub(super) struct CodeCache {
    operations: Vec<MicroOp>,
    /// The word of each operation, in memory byte order.
    raw_words: Vec<u32>,
    /// The block that starts at each word of SRAM, or one of length 0.
    blocks: Box<[Block; WORD_COUNT]>,
    watch: CodeWatch,
}

/// Allocates a table of which only the pages for executed code are ever touched.
fn allocate_table<T: FromZeros>() -> Box<[T; WORD_COUNT]> {
    <[T; WORD_COUNT]>::new_box_zeroed().expect("the allocator is out of memory")
}

impl CodeCache {
    pub(super) fn new() -> CodeCache {
        let watch = CodeWatch { epoch: 1, is_code: allocate_table() };
        CodeCache { operations: Vec::new(), raw_words: Vec::new(), blocks: allocate_table(), watch }
    }

    pub(super) fn watch_mut(&mut self) -> &mut CodeWatch {
        &mut self.watch
    }

    /// Returns the operations of the block at word `index`, if it has been loaded in this epoch. There are none if the
    /// first instruction has no handler.
    #[inline(always)]
    pub(super) fn find_current_block(&mut self, index: usize) -> Option<(&[MicroOp], &mut CodeWatch)> {
        let Block { epoch, start, len } = self.blocks[index];
        let operations = &self.operations[start as usize..start as usize + len as usize];
        (epoch == self.watch.epoch).then_some((operations, &mut self.watch))
    }

    /// Makes the block at word `index` current, and returns the number of instructions that had to be translated.
    #[inline(never)]
    pub(super) fn load_block(&mut self, sram: Sram<'_>, index: usize) -> usize {
        let Block { start, len, .. } = self.blocks[index];
        let raw_words = &self.raw_words[start as usize..][..len as usize];
        let is_valid =
            len > 0 && raw_words.iter().zip(index..).all(|(word, index)| *word == sram.raw_word(index));
        if !is_valid {
            self.blocks[index] = self.translate_block(sram, index);
        }
        let block = &mut self.blocks[index];
        block.epoch = self.watch.epoch;
        self.watch.is_code[index..][..block.len as usize].fill(true);
        if is_valid { 0 } else { block.len as usize }
    }

    fn translate_block(&mut self, sram: Sram<'_>, first_index: usize) -> Block {
        if self.operations.len() > MAX_OPERATIONS {
            self.operations.clear();
            self.raw_words.clear();
            self.blocks = allocate_table();
        }
        let start = self.operations.len();
        let mut translate = |position: usize| {
            let raw_word = sram.raw_word(Some(first_index + position).filter(|index| *index < WORD_COUNT)?);
            let operation = MicroOp::from_word(u32::from_be(raw_word), position)?;
            self.operations.push(operation);
            self.raw_words.push(raw_word);
            Some(operation.kind)
        };
        let mut len = 0;
        while len < MAX_STRAIGHT_LEN
            && let Some(kind) = translate(len)
        {
            let slot_count = kind.delay_slot_count();
            // Every jump in a block takes effect at its end, which permits a branch in the first slot of a load. A store
            // there could change the second slot.
            let is_valid_slot = |slot| {
                translate(len + slot).is_some_and(|kind| match slot_count - slot {
                    0 => kind.delay_slot_count() == 0,
                    later_count => kind.delay_slot_count() <= later_count && !kind.is_store(),
                })
            };
            if !(1..=slot_count).all(is_valid_slot) {
                break;
            }
            len += 1 + slot_count;
            if slot_count > 0 {
                break;
            }
        }
        self.operations.truncate(start + len);
        self.raw_words.truncate(start + len);
        Block { epoch: 0, start: start as u32, len: len as u32 }
    }
}
