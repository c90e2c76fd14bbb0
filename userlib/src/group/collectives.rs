//! The blocking collectives: argument validation and the layout of each operation's data.

use lanai_transport::collective::{Call, Operation, Reduction};
use zerocopy::IntoBytes;

use super::api::Group;
use super::element::{Element, Operator};
use super::host_executor::MergeFunction;
use super::selection::build_call;
use crate::allocation::allocate_zeroed;
use crate::{Error, Result};

impl Group {
    /// Waits until all members have called this.
    ///
    /// # Errors
    /// [`Error::Group`] if the members' calls differ, or a member fails or times out. The group is then closed.
    pub fn barrier(&self) -> Result<()> {
        self.run_transfer(build_call(Operation::Barrier, 0, 0), &mut [])
    }

    /// Copies the `data` of rank `root` to the `data` of all members.
    ///
    /// # Errors
    /// [`Error::Invalid`] if an argument is out of range, which leaves the group open. Otherwise as for
    /// [`barrier`](Self::barrier).
    pub fn broadcast<T: Element>(&self, data: &mut [T], root: usize) -> Result<()> {
        self.run_transfer(build_call(Operation::Broadcast, root, size_of_val(data)), data.as_mut_bytes())
    }

    /// Reduces all members' `data`, element by element. Returns the result at `root`, and `None` at other ranks.
    ///
    /// # Errors
    /// As for [`broadcast`](Self::broadcast).
    ///
    /// # Panics
    /// If `operator` panics.
    pub fn reduce<T: Element>(
        &self,
        data: &[T],
        operator: impl Operator<T>,
        root: usize,
    ) -> Result<Option<Vec<T>>> {
        let mut result = data.to_vec();
        self.run_reduction(build_call(Operation::Reduce, root, size_of_val(data)), &mut result, operator)?;
        Ok((self.rank() == root).then_some(result))
    }

    /// Replaces `data` with the reduction of all members' `data`. The results are bitwise identical on all members.
    ///
    /// # Errors
    /// As for [`broadcast`](Self::broadcast).
    ///
    /// # Panics
    /// If `operator` panics.
    pub fn all_reduce<T: Element>(&self, data: &mut [T], operator: impl Operator<T>) -> Result<()> {
        self.run_reduction(build_call(Operation::AllReduce, 0, size_of_val(data)), data, operator)
    }

    /// Returns all members' blocks in rank order at `root`, and `None` at other ranks.
    ///
    /// # Errors
    /// As for [`broadcast`](Self::broadcast).
    pub fn gather<T: Element>(&self, block: &[T], root: usize) -> Result<Option<Vec<T>>> {
        let mut blocks = self.allocate_blocks(block)?;
        self.run_transfer(build_call(Operation::Gather, root, size_of_val(block)), blocks.as_mut_bytes())?;
        Ok((self.rank() == root).then_some(blocks))
    }

    /// Returns this member's block of `len` elements from the `blocks` of rank `root`. At other ranks `blocks` is
    /// ignored.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the root does not pass `len` elements for each member. Otherwise as for
    /// [`broadcast`](Self::broadcast).
    pub fn scatter<T: Element>(&self, blocks: &[T], len: usize, root: usize) -> Result<Vec<T>> {
        let total_len = len.saturating_mul(self.size());
        let mut blocks = self.skip_call_on_error(if self.rank() != root {
            allocate_zeroed(total_len)
        } else if blocks.len() == total_len {
            Ok(blocks.to_vec())
        } else {
            let expected = format_args!("{len} for each of {} members", self.size());
            Err(Error::invalid("element count", blocks.len(), expected))
        })?;
        let call = build_call(Operation::Scatter, root, len.saturating_mul(size_of::<T>()));
        self.run_transfer(call, blocks.as_mut_bytes())?;
        Ok(self.copy_own_block(&blocks))
    }

    /// Returns all members' blocks in rank order.
    ///
    /// # Errors
    /// As for [`broadcast`](Self::broadcast).
    pub fn all_gather<T: Element>(&self, block: &[T]) -> Result<Vec<T>> {
        let mut blocks = self.allocate_blocks(block)?;
        self.run_transfer(build_call(Operation::AllGather, 0, size_of_val(block)), blocks.as_mut_bytes())?;
        Ok(blocks)
    }

    /// Sends block `r` of `blocks` to rank `r`, and replaces it with that rank's block for this member.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the length of `blocks` is not a multiple of the group's size. Otherwise as for
    /// [`broadcast`](Self::broadcast).
    pub fn all_to_all<T: Element>(&self, blocks: &mut [T]) -> Result<()> {
        let call = build_call(Operation::AllToAll, 0, self.compute_block_len(blocks)?);
        self.run_transfer(call, blocks.as_mut_bytes())
    }

    /// Reduces all members' `blocks`, and returns the block of the result whose index is this member's rank.
    ///
    /// # Errors
    /// As for [`all_to_all`](Self::all_to_all).
    ///
    /// # Panics
    /// If `operator` panics.
    pub fn reduce_scatter<T: Element>(&self, blocks: &[T], operator: impl Operator<T>) -> Result<Vec<T>> {
        let call = build_call(Operation::ReduceScatter, 0, self.compute_block_len(blocks)?);
        let mut blocks = blocks.to_vec();
        self.run_reduction(call, &mut blocks, operator)?;
        Ok(self.copy_own_block(&blocks))
    }

    /// Replaces `data` with the reduction of the `data` of ranks 0 to this member's rank, inclusive.
    ///
    /// # Errors
    /// As for [`broadcast`](Self::broadcast).
    ///
    /// # Panics
    /// If `operator` panics.
    pub fn scan<T: Element>(&self, data: &mut [T], operator: impl Operator<T>) -> Result<()> {
        self.run_reduction(build_call(Operation::Scan, 0, size_of_val(data)), data, operator)
    }

    /// Returns the length in bytes of one block of `blocks`, which has one for each member.
    fn compute_block_len<T>(&self, blocks: &[T]) -> Result<usize> {
        if blocks.len().is_multiple_of(self.size()) {
            return Ok(size_of_val(blocks) / self.size());
        }
        let expected = format_args!("a multiple of the member count, {}", self.size());
        self.skip_call_on_error(Err(Error::invalid("element count", blocks.len(), expected)))
    }

    /// Allocates one block for each rank, and copies `own_block` to this member's.
    fn allocate_blocks<T: Element>(&self, own_block: &[T]) -> Result<Vec<T>> {
        let len = own_block.len();
        let mut blocks = self.skip_call_on_error(allocate_zeroed(len.saturating_mul(self.size())))?;
        blocks[self.rank() * len..][..len].copy_from_slice(own_block);
        Ok(blocks)
    }

    fn copy_own_block<T: Element>(&self, blocks: &[T]) -> Vec<T> {
        let len = blocks.len() / self.size();
        blocks[self.rank() * len..][..len].to_vec()
    }

    fn run_transfer(&self, call: Call, data: &mut [u8]) -> Result<()> {
        // Without a reduction, only empty barrier and confirmation messages are combined.
        self.run_call(call, data, &|_, _, _| ())
    }

    fn run_reduction<T: Element>(
        &self,
        call: Call,
        data: &mut [T],
        operator: impl Operator<T>,
    ) -> Result<()> {
        let call = Call { reduction: operator.reduction(), ..call };
        self.run_call(call, data.as_mut_bytes(), &|merge, target, source| {
            operator.merge(merge, target, source)
        })
    }

    fn run_call(&self, call: Call, data: &mut [u8], merge_function: MergeFunction<'_>) -> Result<()> {
        self.skip_call_on_error(self.validate_call(&call))?;
        Ok(self.lock_executor().execute_call(call, data, merge_function)?)
    }

    fn validate_call(&self, call: &Call) -> Result<()> {
        self.context().members().resolve_rank("root", call.root)?;
        if call.len > Call::MAX_LEN {
            return Err(Error::out_of_range("length in bytes", call.len, 0..=Call::MAX_LEN));
        }
        let valid_widths = 1..=Reduction::MAX_WIDTH;
        if !valid_widths.contains(&call.reduction.width) {
            return Err(Error::out_of_range("operand size in bytes", call.reduction.width, valid_widths));
        }
        Ok(())
    }

    /// Returns `result`. If it is an error, first advances the call index past the rejected call.
    pub(super) fn skip_call_on_error<T>(&self, result: Result<T>) -> Result<T> {
        if result.is_err() {
            self.lock_executor().skip_call()?;
        }
        result
    }
}
