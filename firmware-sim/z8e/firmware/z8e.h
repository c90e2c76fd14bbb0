/* The memory map, the log and the PCIe port of the LANai Z8E. docs/z8e.md describes the chip. */
#ifndef LANAI_Z8E_H
#define LANAI_Z8E_H

#include <stdint.h>

#define BYTE_AT(address) (*(volatile uint8_t *)(address))
#define HALF_AT(address) (*(volatile uint16_t *)(address))
#define WORD_AT(address) (*(volatile uint32_t *)(address))

/* Special registers. Any write to a count subtracts one from it. */
#define ETHERNET_WAITING_COUNT HALF_AT(0xfffffe02)
#define ETHERNET_LIMIT HALF_AT(0xfffffe12)
#define ETHERNET_SEND WORD_AT(0xfffffe30)
#define ETHERNET_SENT_COUNT HALF_AT(0xfffffe3a)
#define PCIE_WAITING_COUNT HALF_AT(0xfffffe42)
#define PCIE_LIMIT HALF_AT(0xfffffe52)
#define PCIE_SEND WORD_AT(0xfffffe58)
#define PCIE_SENT_COUNT HALF_AT(0xfffffe60)
#define PCIE_SETTING WORD_AT(0xffffff90)
#define PCIE_ACKNOWLEDGED HALF_AT(0xffffff9a)
#define PCIE_CHECKSUM HALF_AT(0xffffffa0)
#define PORT_ENABLES BYTE_AT(0xffffffe8)
#define STATUS WORD_AT(0xfffffff8)

enum { ENABLE_ETHERNET = 1, ENABLE_PCIE = 6 };
enum { STATUS_LINK_WAS_DOWN = 1 };

/* Areas of the SRAM. */
enum {
    LOG_RING = 0x1dc9e8, LOG_RING_SIZE = 0x2000, LOG_BYTE_COUNT = 0x1de9f4,
    EEPROM_STRINGS = 0x1dfe00, EEPROM_STRINGS_SIZE = 256,
    PCIE_RING = 0x1e0000, PCIE_RING_SIZE = 0x8000, PCIE_RING_WINDOW = 0x1800,
    ETHERNET_RING = 0x1f4000, ETHERNET_RING_SIZE = 0xc000,
    SRAM_SIZE = 0x200000,
};

/* Both ports take a pointer and then a length for each segment of a packet. */
#define IN_OTHER_PORT 0x80000000u
enum { LAST_SEGMENT = 1 << 28, DESCRIBES_READ_TAG = 1 << 27 };

/* The kinds of records in the PCIe ring, and the first header byte of TLPs. */
enum { RECORD_BAR0_WRITE = 12, RECORD_BAR0_WRITE_64 = 13, RECORD_OTHER_TLP = 17, RECORD_READ_DONE = 18 };
enum { TLP_MEMORY = 0, TLP_CONFIG = 4, TLP_COMPLETION = 0x0a, TLP_64_BIT = 0x20, TLP_HAS_DATA = 0x40 };
enum { MAX_PAYLOAD_WORDS = 32, SETTING_SPLIT_SIZE = 0xa, PREFIX_SPLIT_WRITE = 0x10, SEQUENCE_MASK = 0xfff };

/* Appends text to the log, which `lanai trace` shows. A line ends with '\n'. */
static inline void write_log(const char *text)
{
    for (; *text != 0; text++) {
        BYTE_AT(LOG_RING + WORD_AT(LOG_BYTE_COUNT) % LOG_RING_SIZE) = (uint8_t)*text;
        WORD_AT(LOG_BYTE_COUNT)++;
    }
}

struct bus_address {
    uint32_t high, low;
};

/* The bus, device and function number, in the high half. A configuration request supplies it. */
static uint32_t pcie_id;
static uint32_t next_sequence;
/* The link-layer prefix, the TLP header, and padding for data that does not start at a word. */
static volatile uint32_t packet_header[6];

static inline void start_pcie_port(void)
{
    PCIE_SETTING = (uint32_t)SETTING_SPLIT_SIZE << 28 | MAX_PAYLOAD_WORDS;
    PCIE_LIMIT = PCIE_RING_WINDOW;
    PORT_ENABLES = ENABLE_PCIE;
}

/* Sends header_len bytes of packet_header and then data_len bytes at data, and waits for the acknowledgement. The
 * port turns the packet into tlp_count TLPs, and sums its bytes from checksum_start if that is not 0. */
static inline void send_packet(uint32_t header_len, uint32_t data, uint32_t data_len, uint32_t tlp_count,
                               uint32_t checksum_start)
{
    /* The port reads the SRAM, so the compiler must not move stores into or out of this function. */
    __asm__ volatile("" ::: "memory");
    packet_header[0] = (tlp_count > 1 ? PREFIX_SPLIT_WRITE << 24 : 0) | checksum_start << 16 | next_sequence;
    /* The other port's bytes are named first, although they are sent last. */
    if (data & IN_OTHER_PORT) {
        PCIE_SEND = data;
        PCIE_SEND = data_len;
        data_len = 0;
    }
    PCIE_SEND = (uint32_t)packet_header;
    PCIE_SEND = header_len | (data_len == 0 ? LAST_SEGMENT : 0);
    if (data_len != 0) {
        PCIE_SEND = data;
        PCIE_SEND = data_len | LAST_SEGMENT;
    }
    next_sequence = (next_sequence + tlp_count) & SEQUENCE_MASK;
    while (((PCIE_ACKNOWLEDGED + 1) & SEQUENCE_MASK) != next_sequence) {
    }
    PCIE_SENT_COUNT = 0;
    __asm__ volatile("" ::: "memory");
}

/* Builds the header of a request for len bytes at address, and returns its length with the prefix. */
static inline uint32_t build_request(uint32_t type, struct bus_address address, uint32_t len, uint32_t tag)
{
    uint32_t start = address.low & 3, word_count = (start + len + 3) / 4;
    uint32_t first_enables = 0xf << start & 0xf, last_enables = 0xf >> (-(start + len) & 3);
    uint32_t enables = word_count > 1 ? last_enables << 4 | first_enables : last_enables & first_enables;
    packet_header[1] = (type | (address.high != 0 ? TLP_64_BIT : 0)) << 24 | (word_count & 0x3ff);
    packet_header[2] = pcie_id | tag << 8 | enables;
    packet_header[3] = address.high != 0 ? address.high : address.low & ~3u;
    packet_header[4] = address.low & ~3u;
    return address.high != 0 ? 20 : 16;
}

/* Writes the len bytes at data to the host, within one 4 KiB page. If data is in the Ethernet port and summed_from is
 * not 0, PCIE_CHECKSUM then gives the sum of the bytes from that offset. */
static inline void write_host(struct bus_address address, uint32_t data, uint32_t len, uint32_t summed_from)
{
    uint32_t padding = address.low & 3;
    uint32_t header_len = build_request(TLP_MEMORY | TLP_HAS_DATA, address, len, 0) + padding;
    uint32_t tlp_count = (padding + len + 4 * MAX_PAYLOAD_WORDS - 1) / (4 * MAX_PAYLOAD_WORDS);
    send_packet(header_len, data, len, tlp_count, summed_from != 0 ? header_len + summed_from : 0);
}

/* Requests len bytes of host memory for buffer_offset in the PCIe port. A RECORD_READ_DONE with tag follows. */
static inline void request_read(struct bus_address address, uint32_t len, uint32_t buffer_offset, uint32_t tag)
{
    uint32_t skipped_len = address.low & 7;
    PCIE_SEND = buffer_offset;
    PCIE_SEND = DESCRIBES_READ_TAG | tag << 28 | skipped_len << 13 | len;
    address.low -= skipped_len;
    send_packet(build_request(TLP_MEMORY, address, skipped_len + len, tag), 0, 0, 1, 0);
}

/* Answers the request whose second header word is requester, with word_count words at data. */
static inline void send_completion(uint32_t requester, uint32_t lower_address, uint32_t data, uint32_t word_count)
{
    packet_header[1] = (TLP_COMPLETION | (word_count != 0 ? TLP_HAS_DATA : 0)) << 24 | word_count;
    packet_header[2] = pcie_id | (word_count != 0 ? 4 * word_count : 4);
    packet_header[3] = (requester & 0xffffff00) | (lower_address & 0x7f);
    send_packet(16, data, 4 * word_count, 1, 0);
}

#endif
