//! The parameters of one collective call, on which all members must agree.

use std::fmt;

use super::reduce::Reduction;

/// A collective operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Operation {
    /// No member returns before all members have called.
    Barrier,
    /// Copies the root's data to all members.
    Broadcast,
    /// Reduces all members' data to the root.
    Reduce,
    /// Reduces all members' data, and delivers the result to every member.
    AllReduce,
    /// Collects one block from each member at the root.
    Gather,
    /// Distributes one block from the root to each member.
    Scatter,
    /// Collects one block from each member at every member.
    AllGather,
    /// Sends a separate block from each member to each member.
    AllToAll,
    /// Reduces all members' data, and delivers one block of the result to each member.
    ReduceScatter,
    /// Computes an inclusive prefix reduction in rank order.
    Scan,
}

impl Operation {
    /// Returns whether the call's data consists of one block for each member.
    pub fn has_blocks(self) -> bool {
        use Operation::*;
        matches!(self, Gather | Scatter | AllGather | AllToAll | ReduceScatter)
    }

    /// Returns whether the operation has a root rank.
    pub fn has_root(self) -> bool {
        matches!(self, Operation::Broadcast | Operation::Reduce | Operation::Gather | Operation::Scatter)
    }

    /// Returns whether some member can complete the operation without input from all other members.
    pub fn is_non_synchronizing(self) -> bool {
        self.has_root() || self == Operation::Scan
    }
}

/// The communication pattern of a collective.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::FromRepr, strum::VariantArray,
)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum Algorithm {
    /// Linear: a separate send to each member.
    Direct,
    /// A binomial tree.
    Tree,
    /// A ring, in which each member sends to the next rank.
    Ring,
    /// Recursive doubling, with recursive halving for large reductions.
    Doubling,
    /// A radix-4 tree towards the root, and switch multicast from the root.
    Multicast,
    /// Hierarchical: trees within each cluster, and one crossing of each WAN link.
    TwoLayer,
}

/// The processor that executes a schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr)]
#[strum(serialize_all = "kebab-case")]
pub enum Site {
    /// The members' host threads.
    Host,
    /// The firmware of the members' NICs (collective offload).
    Card,
}

/// The parameters of one collective call. Every message of the call carries them, so mismatches are detected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// The collective operation.
    pub operation: Operation,
    /// The communication pattern.
    pub algorithm: Algorithm,
    /// The processor that executes the schedule.
    pub site: Site,
    /// The root rank, or 0 if the operation has no root.
    pub root: usize,
    /// The length in bytes of the data, or of one block if the operation [has blocks](Operation::has_blocks).
    pub len: usize,
    /// The properties of the reduction operator.
    pub reduction: Reduction,
    /// Whether a [non-synchronizing](Operation::is_non_synchronizing) operation completes only after all members
    /// have made this call.
    pub confirm: bool,
}

impl Call {
    /// The maximum value of [`len`](Call::len).
    pub const MAX_LEN: usize = (1 << 40) - 1;

    /// Returns whether the firmware implements this operation and operator.
    pub fn is_offloadable(&self) -> bool {
        match self.operation {
            Operation::Barrier | Operation::Broadcast => true,
            Operation::Reduce | Operation::AllReduce => self.reduction.builtin.is_some(),
            _ => false,
        }
    }

    /// Returns the call with an unsupported algorithm or site replaced by the closest supported one.
    pub fn to_supported(self) -> Call {
        use Algorithm::*;
        use Operation::*;
        let site = if self.is_offloadable() { self.site } else { Site::Host };
        let algorithm = match (self.operation, self.algorithm) {
            (AllToAll | Scan, Tree | Multicast) => Doubling,
            (_, Multicast) if site == Site::Host => Tree,
            (Reduce | Gather | Scatter, Doubling) => Tree,
            (_, algorithm) => algorithm,
        };
        Call { algorithm, site, ..self }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.operation)?;
        if self.operation != Operation::Barrier {
            write!(f, " of {} bytes{}", self.len, if self.operation.has_blocks() { " each" } else { "" })?;
        }
        if self.operation.has_root() {
            write!(f, " with root {}", self.root)?;
        }
        write!(f, " ({} on the {}", self.algorithm, self.site)?;
        if self.reduction != Reduction::NONE {
            write!(f, ", {}", self.reduction)?;
        }
        if self.operation.is_non_synchronizing() && !self.confirm {
            f.write_str(", unconfirmed")?;
        }
        f.write_str(")")
    }
}
