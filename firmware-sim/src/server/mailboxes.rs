//! The server's side of the register mailboxes, which the data thread polls.

use std::collections::BTreeMap;

use lanai_hal::MappedRegion;
use lanai_hal::register_mailbox::{RegisterData, RegisterMailbox};
use lanai_protocol::Time;
use lanai_protocol::vfio_user::region_from_index;

use crate::emulator::Firmware;
use crate::id::FunctionId;
use crate::violation::Rule;

#[derive(Default)]
pub(super) struct Mailboxes {
    open: Vec<(FunctionId, MappedRegion)>,
    closed: BTreeMap<FunctionId, MappedRegion>,
}

impl Mailboxes {
    /// Adds the closed mailbox in `memory` for the function `id`.
    pub(super) fn insert(&mut self, id: FunctionId, memory: MappedRegion) {
        self.closed.insert(id, memory);
    }

    pub(super) fn remove(&mut self, id: FunctionId) {
        self.open.retain(|(owner, _)| *owner != id);
        self.closed.remove(&id);
    }

    /// Starts to poll the mailbox of `id`, if it has one.
    pub(super) fn open(&mut self, id: FunctionId) {
        if let Some(memory) = self.closed.remove(&id) {
            RegisterMailbox::new(memory.span()).open();
            self.open.push((id, memory));
        }
    }

    /// Closes the mailboxes that have no pending request, and returns whether that is all of them.
    pub(super) fn try_close_all(&mut self) -> bool {
        let closed = self.open.extract_if(.., |(_, memory)| RegisterMailbox::new(memory.span()).try_close());
        self.closed.extend(closed);
        self.open.is_empty()
    }

    /// Executes the pending requests, and returns whether there were any.
    #[inline]
    pub(super) fn serve(&self, firmware: &mut Firmware, now: Time) -> bool {
        let mut has_served = false;
        for (id, memory) in &self.open {
            let mailbox = RegisterMailbox::new(memory.span());
            if mailbox.is_pending() {
                mailbox.complete(execute_request(firmware, now, *id, mailbox));
                has_served = true;
            }
        }
        has_served
    }
}

/// Returns the data of a read, which is all ones if the access is invalid.
fn execute_request(
    firmware: &mut Firmware,
    now: Time,
    id: FunctionId,
    mailbox: RegisterMailbox,
) -> RegisterData {
    let (access, write_data) = mailbox.read_request();
    let (mut data, offset) = (write_data.unwrap_or([0xff; _]), access.offset as usize);
    let result = match (region_from_index(access.region), data.get_mut(..access.count as usize)) {
        (Some(region), Some(bytes)) if write_data.is_some() => firmware.write(now, id, region, offset, bytes),
        (Some(region), Some(bytes)) => {
            firmware.access(now, id, |function| function.read(now, region, offset, bytes)).flatten()
        }
        _ => firmware.access(now, id, |function| {
            let detail =
                format_args!("the register mailbox holds {access:?}; expected up to 8 bytes of a region");
            function.context.fail(Rule::MalformedMessage, detail);
        }),
    };
    if let Err(error) = result {
        log::warn!("{id}: rejected an access in the register mailbox: {error}");
    }
    data
}
