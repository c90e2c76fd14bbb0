"""Builds IPv4 frames, computes their RSS hash, and converts them to and from capture files."""

import struct

TCP, UDP = 6, 17
ADDRESSES = bytes([198, 18, 0, 1, 198, 19, 0, 1])
DESTINATION_PORT = 9
# The default key of DPDK's three drivers.
RSS_KEY = bytes.fromhex("6d5a56da255b0ec24167253d43a38fb0d0ca2bcbae7b30b477cb2da38030f20c6a42b73bbeac01fa")


def compute_checksum(data):
    total = sum(word for (word,) in struct.iter_unpack("!H", data + bytes(len(data) % 2)))
    return 0xFFFF - (total - 1) % 0xFFFF - 1


def build_packet(protocol, source_port, payload, sequence=0, identification=0, checksum_error=0):
    """Returns an EtherType and an IPv4 packet. `checksum_error` is XORed into the TCP or UDP checksum."""
    def build_segment(checksum):
        if protocol == UDP:
            return struct.pack("!4H", source_port, DESTINATION_PORT, 8 + len(payload), checksum) + payload
        return struct.pack("!2H2I4H", source_port, DESTINATION_PORT, sequence, 1, 0x5010, 1000, checksum, 0) + payload

    def build_header(checksum):
        return struct.pack("!4H2BH", 0x4500, 20 + len(segment), identification, 0, 64, protocol, checksum) + ADDRESSES

    segment = build_segment(0)
    checksum = compute_checksum(ADDRESSES + struct.pack("!2H", protocol, len(segment)) + segment)
    return b"\x08\x00" + build_header(compute_checksum(build_header(0))) + build_segment(checksum ^ checksum_error)


def compute_rss_hash(source_port):
    data = ADDRESSES + struct.pack("!2H", source_port, DESTINATION_PORT)
    key, result = int.from_bytes(RSS_KEY, "big"), 0
    for index in range(8 * len(data)):
        if data[index // 8] << index % 8 & 0x80:
            result ^= key >> 8 * len(RSS_KEY) - 32 - index & 0xFFFFFFFF
    return result


def format_pcap(frames):
    records = (struct.pack("<4I", 0, 0, len(frame), len(frame)) + frame for frame in frames)
    return struct.pack("<I2H4I", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1) + b"".join(records)


def parse_pcapng(data):
    """Returns the frames in the enhanced packet blocks of `data`."""
    frames = []
    while data:
        block_type, block_len = struct.unpack_from("=2I", data)
        if block_type == 6:
            frames.append(data[28:28 + struct.unpack_from("=I", data, 20)[0]])
        data = data[block_len:]
    return frames
