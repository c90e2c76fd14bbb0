//! The conversion of a port's completions to the entries of an endpoint's completion queues.

use lanai_userlib::port::Completion;
use lanai_userlib::{Cause, Message};

use super::bindings::{Bindings, Direction};
use super::operations::PendingOperation;
use crate::av::FI_ADDR_NOTAVAIL;
use crate::entries::{Entry, EntryQueue, EntryWriter, ErrorDetails};
use crate::ffi::Context;
use crate::sys::*;

/// Writes one endpoint's entries. It may keep a queue locked until it is dropped.
pub(super) struct CompletionReporter<'a> {
    bindings: &'a Bindings,
    caps: u64,
    writer: EntryWriter<'a>,
}

impl<'a> CompletionReporter<'a> {
    #[inline(always)]
    pub(super) fn new(bindings: &'a Bindings, caps: u64) -> CompletionReporter<'a> {
        CompletionReporter { bindings, caps, writer: EntryWriter::default() }
    }

    #[inline(always)]
    pub(super) fn report_completion(&mut self, operation: PendingOperation, completion: &Completion) {
        let PendingOperation { context, flags, reports_success, scatter_list, .. } = operation;
        let cause = completion.result.err().map(|fault| fault.cause);
        if let Some(scatter_list) = scatter_list
            && matches!(cause, None | Some(Cause::Length))
        {
            scatter_list.scatter(&completion.buffer);
        }
        let (direction, data) = if flags & (FI_RECV | FI_REMOTE_WRITE) != 0 {
            (Direction::Receive, completion.message.data)
        } else {
            (Direction::Transmit, None)
        };
        if !reports_success && cause.is_none() {
            return;
        }
        let Ok(queue) = self.bindings.queue(direction) else { return };
        let entry = self.build_entry(context, flags, &Message { data, ..completion.message });
        match cause {
            None => self.writer.push_success(&queue.entries, entry),
            Some(cause) => self.report_failure(&queue.entries, entry, cause, completion),
        }
    }

    #[cold]
    fn report_failure(&mut self, queue: &'a EntryQueue, entry: Entry, cause: Cause, completion: &Completion) {
        if !matches!(cause, Cause::Length | Cause::Cancelled) {
            log::warn!("{:?} with peer {} failed: {cause}", completion.operation, completion.message.peer);
        }
        let (len, overflow_len) = match cause {
            Cause::Length => (completion.buffer.len(), completion.message.len - completion.buffer.len()),
            _ => (0, 0),
        };
        let details = ErrorDetails { errno: cause.into(), cause: Some(cause), overflow_len };
        self.writer.push_error(queue, Entry { len, ..entry }, details);
    }

    #[inline(always)]
    pub(super) fn build_entry(&self, context: Context, flags: u64, message: &Message) -> Entry {
        let source = match self.caps & FI_SOURCE {
            0 => FI_ADDR_NOTAVAIL,
            _ => self.bindings.av().map_or(FI_ADDR_NOTAVAIL, |av| av.find_index(message.peer)),
        };
        Entry {
            context,
            flags: if message.data.is_some() { flags | FI_REMOTE_CQ_DATA } else { flags },
            len: message.len,
            data: message.data.unwrap_or(0),
            tag: message.tag,
            source,
        }
    }
}
