//! Violations of the interface between a driver and its device.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Mutex;

use lanai_hal::lock_mutex;
use serde::{Deserialize, Deserializer, Serialize};

use crate::id::FunctionId;

/// A rule of the interface between a driver and its device, identified by its name.
///
/// The associated constants apply to any NIC, and each describes what violates it. A device model declares further
/// rules with [`Rule::new`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Rule(&'static str);

#[expect(non_upper_case_globals, reason = "these names are released")]
impl Rule {
    /// DMA to an unmapped bus address.
    pub const UnmappedDma: Rule = Rule::new("unmapped-dma");
    /// DMA that the mapping's permissions exclude, such as a write to a read-only mapping.
    pub const ForbiddenDma: Rule = Rule::new("forbidden-dma");
    /// DMA while bus mastering is disabled.
    pub const BusMasterOff: Rule = Rule::new("bus-master-off");
    /// A misaligned address for a structure that the device writes in 32-bit words.
    pub const UnalignedAddress: Rule = Rule::new("unaligned-address");
    /// A send request that was published before all of its descriptors were written.
    pub const HalfWrittenRequest: Rule = Rule::new("half-written-request");
    /// Descriptor flags that are invalid at the descriptor's position in its request.
    pub const BadFlags: Rule = Rule::new("bad-flags");
    /// A frame longer than the device's maximum.
    pub const OversizeFrame: Rule = Rule::new("oversize-frame");
    /// A checksum offset outside the frame.
    pub const BadChecksumOffset: Rule = Rule::new("bad-checksum-offset");
    /// A TSO request with invalid headers or an invalid MSS.
    pub const BadSegmentation: Rule = Rule::new("bad-segmentation");
    /// A ring index, such as a tail, that is not below the ring's size.
    pub const IndexOutOfRange: Rule = Rule::new("index-out-of-range");
    /// Publishing more descriptors than the ring has free slots.
    pub const RingOverrun: Rule = Rule::new("ring-overrun");
    /// Strict mode: writing a descriptor that the device owns.
    pub const DescriptorChanged: Rule = Rule::new("descriptor-changed");
    /// Strict mode: writing a send buffer before its completion.
    pub const BufferChanged: Rule = Rule::new("buffer-changed");
    /// Strict mode: a descriptor with reserved bits set.
    pub const ReservedBits: Rule = Rule::new("reserved-bits");
    /// Strict mode: a frame that the driver did not pad to 60 bytes.
    pub const UnpaddedFrame: Rule = Rule::new("unpadded-frame");
    /// Strict mode: a receive buffer that is posted while the device still owns it.
    pub const BufferPostedTwice: Rule = Rule::new("buffer-posted-twice");
    /// Strict mode: a completion slot that the driver did not zero before the ring wrapped around to it.
    pub const CompletionOverrun: Rule = Rule::new("completion-overrun");
    /// Strict mode: unmapping memory that contains a posted buffer, a ring or another structure in use.
    pub const UnmappedInUse: Rule = Rule::new("unmapped-in-use");
    /// Strict mode: changing a ring address or a buffer size while the interface is up.
    pub const SetupWhileUp: Rule = Rule::new("setup-while-up");
    /// Strict mode: a write to a BAR offset that has no register.
    pub const StrayWrite: Rule = Rule::new("stray-write");
    /// An injected fault stopped the function. This is not a driver error and is not counted as a violation.
    pub const InjectedFault: Rule = Rule::new("injected-fault");
    /// A vfio-user message that cannot be parsed.
    pub const MalformedMessage: Rule = Rule::new("malformed-message");
    /// A vfio-user client that stopped reading messages or replying to them.
    pub const StalledClient: Rule = Rule::new("stalled-client");
    /// Truncating a file that is mapped for DMA.
    pub const ShrunkenMemory: Rule = Rule::new("shrunken-memory");
    /// DMA to memory without a file descriptor, when the client or the device model does not support DMA messages.
    pub const UnsharedMemory: Rule = Rule::new("unshared-memory");

    /// Declares the rule with `name`, which by convention is in lower case with hyphens.
    pub const fn new(name: &'static str) -> Rule {
        Rule(name)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0)
    }
}

impl<'de> Deserialize<'de> for Rule {
    /// Interns the name, because it can belong to a model that only the firmware process contains.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Rule, D::Error> {
        static INTERNED_NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        let name = String::deserialize(deserializer)?;
        let mut names = lock_mutex(&INTERNED_NAMES);
        let interned = names.get(name.as_str()).copied().unwrap_or_else(|| name.leak());
        names.insert(interned);
        Ok(Rule(interned))
    }
}

/// The report of one violated [`Rule`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Violation {
    /// The function whose driver violated the rule.
    pub function: FunctionId,
    /// The violated rule.
    pub rule: Rule,
    /// The location and the values involved, such as the queue, slot and descriptor.
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}: {}", self.function, self.rule, self.detail)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rule_round_trips_as_its_name() {
        for (rule, json) in
            [(Rule::UnmappedDma, r#""unmapped-dma""#), (Rule::new("chain-loop"), r#""chain-loop""#)]
        {
            assert_eq!(serde_json::to_string(&rule).unwrap(), json);
            assert_eq!(serde_json::from_str::<Rule>(json).unwrap(), rule);
        }
    }
}
