//! Bus addresses and MAC addresses.

use std::fmt;
use std::ops::Add;
use std::str::FromStr;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The address at which a device accesses host memory: an I/O virtual address (IOVA).
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BusAddr(pub u64);

impl BusAddr {
    /// Creates an address from its `high` and `low` 32 bits.
    pub const fn from_halves(high: u32, low: u32) -> BusAddr {
        BusAddr((high as u64) << 32 | low as u64)
    }

    /// Returns bits 63 to 32.
    pub const fn high(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// Returns bits 31 to 0.
    pub const fn low(self) -> u32 {
        self.0 as u32
    }
}

impl Add<usize> for BusAddr {
    type Output = BusAddr;

    /// Adds `bytes` with wrapping, because a driver can supply any address and it is validated only when it is used.
    #[inline]
    fn add(self, bytes: usize) -> BusAddr {
        BusAddr(self.0.wrapping_add(bytes as u64))
    }
}

impl fmt::Display for BusAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Debug for BusAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An Ethernet MAC address.
#[derive(
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(transparent)]
pub struct MacAddr(pub [u8; 6]);

impl MacAddr {
    /// The broadcast address.
    pub const BROADCAST: MacAddr = MacAddr([0xff; 6]);

    /// The number of PCI functions of one emulated node that have a factory address.
    pub const FUNCTIONS_PER_NODE: usize = 16;
    /// Myricom's OUI. The other 24 bits are the node index (20 bits) and the function index (4 bits).
    const EMULATED_OUI: [u8; 3] = [0x00, 0x60, 0xdd];

    /// Returns the factory address of `function` on the emulated `node`.
    pub fn emulated(node: usize, function: u8) -> MacAddr {
        let number = node * Self::FUNCTIONS_PER_NODE + usize::from(function);
        let ([a, b, c], [_, d, e, f]) = (Self::EMULATED_OUI, (number as u32).to_be_bytes());
        MacAddr([a, b, c, d, e, f])
    }

    /// Returns the node and function indices of an address from [`emulated`](Self::emulated), or `None` for another
    /// OUI.
    #[inline]
    pub fn emulated_location(self) -> Option<(usize, u8)> {
        let [a, b, c, d, e, f] = self.0;
        let number = u32::from_be_bytes([0, d, e, f]) as usize;
        ([a, b, c] == Self::EMULATED_OUI)
            .then_some((number / Self::FUNCTIONS_PER_NODE, (number % Self::FUNCTIONS_PER_NODE) as u8))
    }

    /// Returns whether this is a multicast address, which includes the broadcast address.
    #[inline]
    pub const fn is_multicast(self) -> bool {
        self.0[0] & 1 != 0
    }
}

impl fmt::Display for MacAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

impl fmt::Debug for MacAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The error for text that is not a MAC address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not an Ethernet address such as 00:60:dd:00:00:10")]
pub struct InvalidMac(String);

impl FromStr for MacAddr {
    type Err = InvalidMac;

    fn from_str(text: &str) -> Result<MacAddr, InvalidMac> {
        let bytes: Option<Vec<u8>> =
            text.split([':', '-']).map(|part| u8::from_str_radix(part, 16).ok()).collect();
        bytes.and_then(|bytes| bytes.try_into().ok()).map(MacAddr).ok_or_else(|| InvalidMac(text.into()))
    }
}

impl serde::Serialize for MacAddr {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for MacAddr {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<MacAddr, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
