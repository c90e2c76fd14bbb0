//! Interrupt acknowledgement. A token is the NIC's permission to interrupt. Each interrupt consumes one, and the driver
//! returns it by writing to a claim word in SRAM.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering};

use lanai_hal::{Barrier, MappedRegion};
use lanai_protocol::myri10g::{InterruptBlock, TOKEN};

// Offsets of the two claim words.
const RECEIVE_CLAIM_OFFSET: usize = 0;
const INTERRUPT_CLAIM_OFFSET: usize = 4;

/// A slice's interrupt block and claim words.
#[derive(Clone)]
pub(super) struct Tokens {
    block: MappedRegion,
    claims: MappedRegion,
    barrier: Barrier,
    link_up: Arc<AtomicBool>,
}

impl Tokens {
    pub(super) fn new(block: MappedRegion, claims: MappedRegion, barrier: Barrier) -> Tokens {
        Tokens { block, claims, barrier, link_up: Arc::default() }
    }

    /// Returns the link state in the last interrupt with statistics. Only slice 0's interrupts report it.
    pub(super) fn is_link_up(&self) -> bool {
        self.link_up.load(Ordering::Relaxed)
    }

    /// Returns the number of send requests that the NIC has completed since its reset.
    #[inline]
    pub(super) fn read_send_count(&self) -> u32 {
        let count = self.block.span().atomic::<AtomicU32>(offset_of!(InterruptBlock, send_count));
        u32::from_be(count.load(Ordering::Acquire))
    }

    /// If the NIC has interrupted, returns the consumed tokens to it, and returns a copy of its interrupt block.
    #[inline]
    pub(super) fn acknowledge_interrupt(&self) -> Option<InterruptBlock> {
        let valid = self.block.span().atomic::<AtomicU8>(offset_of!(InterruptBlock, valid));
        let causes = valid.load(Ordering::Acquire);
        if causes == 0 {
            return None;
        }
        self.barrier.order_loads();
        let block: InterruptBlock = self.block.span().read(0);
        valid.store(0, Ordering::Relaxed);
        if causes & InterruptBlock::RECEIVED != 0 {
            self.return_token(RECEIVE_CLAIM_OFFSET);
        }
        self.return_token(INTERRUPT_CLAIM_OFFSET);
        self.barrier.order_stores();
        if block.statistics_updated != 0 {
            self.link_up.store(block.link == InterruptBlock::LINK_UP, Ordering::Relaxed);
        }
        Some(block)
    }

    fn return_token(&self, offset: usize) {
        self.barrier.order_stores();
        self.claims.span().register(offset).write(TOKEN.to_be());
    }
}
