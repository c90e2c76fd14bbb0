//! The rule for coalescing batches of records, which the library and the engine both apply.

use super::field::{Field, InvalidCode, decode_data_opcode, impl_field};
use crate::ids::Endpoint;
use crate::wire::operation::Opcode;

/// Maximum length of a coalesced batch on a reliable flow.
const MAX_RELIABLE_BATCH_LEN: usize = 4096;
/// Maximum length on an unreliable flow, where a batch must fit in one standard Ethernet frame.
const MAX_UNRELIABLE_BATCH_LEN: usize = 1408;

/// Returns the length up to which batches are coalesced on a flow.
#[inline]
pub const fn max_batch_len(is_reliable: bool) -> usize {
    if is_reliable { MAX_RELIABLE_BATCH_LEN } else { MAX_UNRELIABLE_BATCH_LEN }
}

/// Identifies the consecutive batches of one flow that may be concatenated into one operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CoalesceKey {
    opcode: Opcode,
    group: Group,
}

/// Tracked and untracked records are not mixed, because a reset reports only how many records were delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
enum Group {
    /// The batch is never coalesced.
    Exclusive,
    /// No record has a completion.
    Untracked,
    /// Every record has a completion.
    Tracked,
}

impl CoalesceKey {
    /// Returns the key of a batch from the endpoint `source`. `is_tracked` specifies whether its records have
    /// completions. Batches from the connection manager are never coalesced, since each is one undelimited message.
    #[inline]
    pub fn new(source: Endpoint, opcode: Opcode, is_tracked: bool) -> CoalesceKey {
        let group = match (source, is_tracked) {
            (Endpoint::MANAGER, _) => Group::Exclusive,
            (_, false) => Group::Untracked,
            (_, true) => Group::Tracked,
        };
        CoalesceKey { opcode, group }
    }

    /// Returns the key of a batch that is never coalesced.
    #[inline]
    pub fn exclusive(opcode: Opcode) -> CoalesceKey {
        CoalesceKey { opcode, group: Group::Exclusive }
    }

    /// Returns the opcode with which the batch is sent.
    #[inline]
    pub fn opcode(self) -> Opcode {
        self.opcode
    }

    /// Returns whether a batch with the key `next` may be appended to a batch with this key, if the result has
    /// `total_len` bytes.
    #[inline]
    pub fn can_coalesce(self, next: CoalesceKey, total_len: usize, is_reliable: bool) -> bool {
        self == next && self.group != Group::Exclusive && total_len <= max_batch_len(is_reliable)
    }
}

impl_field!(CoalesceKey as [u8; 2], |key| [key.opcode as u8, key.group as u8], |[opcode, group]| {
    let group = Group::from_repr(group).ok_or(InvalidCode(group.into()))?;
    Ok(CoalesceKey { opcode: decode_data_opcode(opcode)?, group })
});

#[cfg(test)]
mod tests {
    use super::*;

    const PORT: Endpoint = Endpoint::port(1);

    #[test]
    fn batches_coalesce_only_with_same_opcode_and_tracking() {
        let key = CoalesceKey::new(PORT, Opcode::Datagram, true);
        assert!(key.can_coalesce(key, 100, true));
        assert!(!key.can_coalesce(CoalesceKey::new(PORT, Opcode::Datagram, false), 100, true));
        assert!(!key.can_coalesce(CoalesceKey::new(PORT, Opcode::PortControl, true), 100, true));
        let manager_key = CoalesceKey::new(Endpoint::MANAGER, Opcode::Datagram, false);
        assert!(!manager_key.can_coalesce(manager_key, 100, true));
    }

    #[test]
    fn batches_coalesce_up_to_length_limit_of_flow() {
        let key = CoalesceKey::new(PORT, Opcode::Datagram, false);
        for (is_reliable, limit) in [(true, 4096), (false, 1408)] {
            assert!(key.can_coalesce(key, limit, is_reliable));
            assert!(!key.can_coalesce(key, limit + 1, is_reliable));
        }
    }
}
