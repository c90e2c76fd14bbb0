//! Typed indices into the simulator's tables.

/// The index of an in-flight packet in the packet table. It is reused after the packet completes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct PacketId(pub(super) u32);

/// The index of an input buffer: `link index * VC count + VC index`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct BufferId(pub(super) u32);

impl PacketId {
    #[inline]
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

impl BufferId {
    #[inline]
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}
