//! Receive-side scaling: the Toeplitz hash of a frame's addresses and ports.

use super::headers::Headers;

/// The length of two IPv6 addresses and two ports.
const MAX_INPUT_LEN: usize = 36;

bitflags::bitflags! {
    /// The kinds of packet that RSS hashes. The TCP and UDP types include the ports. The bits are those of virtio-net.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct HashTypes: u32 {
        /// The addresses of any IPv4 packet.
        const IPV4 = 1 << 0;
        /// TCP over IPv4.
        const TCP_IPV4 = 1 << 1;
        /// UDP over IPv4.
        const UDP_IPV4 = 1 << 2;
        /// The addresses of any IPv6 packet.
        const IPV6 = 1 << 3;
        /// TCP over IPv6.
        const TCP_IPV6 = 1 << 4;
        /// UDP over IPv6.
        const UDP_IPV6 = 1 << 5;
    }
}

/// The Toeplitz hash function for one key. The default key is all zeros.
#[derive(Default)]
pub struct Toeplitz {
    key: Vec<u8>,
    /// The hash of each byte value at each input position. Empty until a key is set.
    tables: Vec<[u32; 256]>,
}

impl Toeplitz {
    /// Sets the key, which is extended with zeros to 40 bytes. This is cheap if `key` is unchanged.
    #[inline]
    pub fn set_key(&mut self, key: &[u8]) {
        if self.key != key {
            self.key = key.into();
            self.tables = (0..MAX_INPUT_LEN).map(|position| build_table(key, position)).collect();
        }
    }

    /// Returns the hash of `headers` and its type, which is the most specific of the `enabled` ones that apply.
    #[inline]
    pub fn hash(&self, headers: &Headers<'_>, enabled: HashTypes) -> Option<(u32, HashTypes)> {
        let [ip, tcp, udp] = match headers.ip().is_v6 {
            false => [HashTypes::IPV4, HashTypes::TCP_IPV4, HashTypes::UDP_IPV4],
            true => [HashTypes::IPV6, HashTypes::TCP_IPV6, HashTypes::UDP_IPV6],
        };
        let transport_type = headers.ip().transport.map(|transport| if transport.is_tcp { tcp } else { udp });
        let (hash_type, ports) = match transport_type.zip(headers.ports()) {
            Some((hash_type, ports)) if enabled.contains(hash_type) => (hash_type, ports),
            _ if enabled.contains(ip) => (ip, &[][..]),
            _ => return None,
        };
        let addresses = headers.addresses();
        Some((self.hash_bytes(0, addresses) ^ self.hash_bytes(addresses.len(), ports), hash_type))
    }

    #[inline]
    fn hash_bytes(&self, position: usize, bytes: &[u8]) -> u32 {
        let tables = self.tables.iter().skip(position);
        tables.zip(bytes).fold(0, |hash, (table, byte)| hash ^ table[usize::from(*byte)])
    }
}

/// Returns, for each value of the input byte at `position`, the XOR of the 32 key bits that start at each set bit.
#[cold]
fn build_table(key: &[u8], position: usize) -> [u32; 256] {
    let window = u64::from_be_bytes(std::array::from_fn(|index| *key.get(position + index).unwrap_or(&0)));
    let mut table = [0; 256];
    for value in 1..table.len() {
        table[value] = table[value & (value - 1)] ^ (window >> (25 + value.trailing_zeros())) as u32;
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first IPv4 example of Microsoft's RSS specification.
    #[test]
    fn toeplitz_matches_published_hashes() {
        let mut toeplitz = Toeplitz::default();
        toeplitz.set_key(&0x6d5a56da255b0ec24167253d43a38fb0u128.to_be_bytes());
        let input = [66, 9, 149, 187, 161, 142, 100, 80, 0x0a, 0xea, 0x06, 0xe6];
        assert_eq!(toeplitz.hash_bytes(0, &input[..8]), 0x323e8fc2);
        assert_eq!(toeplitz.hash_bytes(0, &input), 0x51ccc178);
    }
}
