//! The execution of a call in the firmware.

use lanai_transport::collective::offload::{
    CHUNK_WINDOW, CONFIRM_INTERVAL, MAX_CHUNK_LEN, OffloadHeader, OffloadOpcode, host_receives_result,
    host_supplies_data, starts_without_host,
};
use lanai_transport::collective::{Call, MessageType};

use super::context::GroupContext;
use super::error::{GroupError, GroupResult};
use super::exchange::{MessageExchange, PendingMessage};
use super::firmware::FirmwareClient;

/// Splits calls into chunks, submits them to the firmware and collects the results.
#[derive(Default)]
pub(super) struct OffloadExecutor {
    /// The index of the next call's first chunk. Indexes increase over the lifetime of the group.
    next_chunk_index: u32,
}

impl OffloadExecutor {
    pub(super) fn execute_call(
        &mut self,
        context: &GroupContext,
        exchange: &mut MessageExchange,
        call: Call,
        data: &mut [u8],
    ) -> GroupResult {
        let (firmware, rank) = (FirmwareClient::new(context), context.rank());
        let tag = exchange.build_tag(MessageType::Data);
        let chunk_count = call.len.div_ceil(MAX_CHUNK_LEN).max(1);
        let first_index = self.next_chunk_index;
        self.next_chunk_index = first_index.wrapping_add(chunk_count as u32);

        let chunk_range = |chunk: usize| chunk * MAX_CHUNK_LEN..call.len.min((chunk + 1) * MAX_CHUNK_LEN);
        let result_len = |chunk| if host_receives_result(&call, rank) { chunk_range(chunk).len() } else { 0 };
        let build_header = |chunk: usize| {
            let index = first_index.wrapping_add(chunk as u32);
            // Every chunk carries the tag of the whole call, so confirming the first confirms the call.
            let confirm = (call.confirm && chunk == 0) || index % CONFIRM_INTERVAL == CONFIRM_INTERVAL - 1;
            let len = chunk_range(chunk).len() as u16;
            OffloadHeader { confirm: confirm.into(), len: len.into(), ..firmware.build_header(tag, index) }
        };

        let mut is_complete = vec![false; chunk_count];
        let (mut oldest_chunk, mut submitted_count) = (0, 0);
        while oldest_chunk < chunk_count {
            while submitted_count < chunk_count.min(oldest_chunk + CHUNK_WINDOW) {
                let header = build_header(submitted_count);
                if !starts_without_host(&header.chunk_call(call), rank) {
                    let chunk_data = &data[chunk_range(submitted_count)];
                    let payload = if host_supplies_data(&call, rank) { chunk_data } else { &[] };
                    firmware.send_request(OffloadOpcode::Start, header, payload)?;
                }
                submitted_count += 1;
            }
            let message = exchange.wait_for_result(build_header(oldest_chunk))?;
            let (chunk, result) = parse_result(&message, first_index)
                .filter(|(chunk, result)| *chunk < chunk_count && result.len() == result_len(*chunk))
                .ok_or(GroupError::UnexpectedMessage { call })?;
            data[chunk_range(chunk)][..result.len()].copy_from_slice(result);
            is_complete[chunk] = true;
            while is_complete.get(oldest_chunk) == Some(&true) {
                oldest_chunk += 1;
            }
        }
        Ok(())
    }
}

/// Returns a result's chunk index relative to `first_index`, and its data.
fn parse_result(message: &PendingMessage, first_index: u32) -> Option<(usize, &[u8])> {
    let (index, data) = message.eager_payload().split_first_chunk()?;
    Some((u32::from_le_bytes(*index).wrapping_sub(first_index) as usize, data))
}
