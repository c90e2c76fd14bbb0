//! A copy of one descriptor chain, which is the same for both ring formats.

use std::fmt;

use lanai_protocol::BusAddr;
use lanai_protocol::virtio::ring::{INDIRECT, NEXT, PackedDescriptor, SplitDescriptor, WRITE};
use zerocopy::transmute;

/// The length of the longest packet or command. It allows for 64 KiB and the headers.
pub(super) const MAX_REQUEST_LEN: usize = (64 << 10) + 256;

/// A descriptor, and its index in its table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Descriptor {
    pub(super) index: u16,
    pub(super) address: BusAddr,
    pub(super) len: usize,
    pub(super) flags: u16,
    /// The index of the next descriptor in a split ring, and the buffer ID in a packed ring.
    pub(super) link: u16,
}

impl Descriptor {
    /// Decodes the two `words` of descriptor `index`, which are in the ring's byte order.
    #[inline(always)]
    pub(super) fn decode(index: usize, words: [u64; 2], is_packed: bool) -> Descriptor {
        let (address, len, flags, link) = if is_packed {
            let PackedDescriptor { address, len, id, flags } = transmute!(words);
            (address, len, flags, id)
        } else {
            let SplitDescriptor { address, len, flags, next } = transmute!(words);
            (address, len, flags, next)
        };
        Descriptor {
            index: index as u16,
            address: BusAddr(address.get()),
            len: len.get() as usize,
            flags: flags.get(),
            link: link.get(),
        }
    }

    #[inline]
    pub(super) fn has_flag(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }
}

impl fmt::Display for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Descriptor { index, address, len, flags, link } = self;
        write!(
            f,
            "descriptor {index}: address {address}, length {len}, next or ID {link}, flags {flags:#x}"
        )?;
        let names = [(NEXT, "next"), (WRITE, "write"), (INDIRECT, "indirect")];
        names.iter().filter(|(flag, _)| self.has_flag(*flag)).try_for_each(|(_, name)| write!(f, " {name}"))
    }
}

#[derive(Default)]
pub(super) struct Chain {
    /// The descriptors in the ring, followed by those in an indirect table.
    pub(super) descriptors: Vec<Descriptor>,
    /// The number of descriptors in the ring.
    pub(super) direct_count: usize,
    /// The value that identifies the chain to the driver.
    pub(super) id: u16,
    /// The number of ring positions that the chain occupies.
    pub(super) slot_count: u16,
}

impl Chain {
    /// Returns the descriptors that refer to data.
    pub(super) fn buffers(&self) -> impl Iterator<Item = &Descriptor> + Clone {
        self.descriptors.iter().filter(|descriptor| !descriptor.has_flag(INDIRECT))
    }

    pub(super) fn total_len(&self) -> usize {
        self.buffers().map(|buffer| buffer.len).sum()
    }
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_SHOWN_COUNT: usize = 6;
        for (index, descriptor) in self.descriptors.iter().take(MAX_SHOWN_COUNT).enumerate() {
            write!(f, "{}{descriptor}", if index == 0 { "" } else { "; " })?;
        }
        match self.descriptors.len().saturating_sub(MAX_SHOWN_COUNT) {
            0 => Ok(()),
            count => write!(f, "; and {count} more"),
        }
    }
}
