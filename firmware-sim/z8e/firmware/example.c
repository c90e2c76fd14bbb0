/* A small firmware for the LANai Z8E, with as much of the Myri-10G host interface as lanai's driver needs to send and
 * receive standard frames on one queue, and one command of its own. docs/firmware.md is the guide.
 *
 *     clang --target=lanai -O2 -ffreestanding -c example.c
 */
#include <stdbool.h>

#include "runtime.h"
#include "z8e.h"

enum { SEND_SLOT_COUNT = 64, RECEIVE_SLOT_COUNT = 256, MAX_FRAME_LEN = 1518, ETHERNET_HEADER_LEN = 14 };
enum { MAILBOX_COMMAND = 0xf80000, MAILBOX_HANDOFF = 0xfc0000, MAILBOX_KEEP_ALIVE = 0xfc01c0, MAILBOX_WORDS = 16 };
enum { STATUS_OK, STATUS_UNKNOWN_COMMAND, STATUS_OUT_OF_RANGE, STATUS_BUSY };
enum {
    RESET = 1, SET_COMPLETION_RING = 3, SET_BIG_SIZE, SET_SMALL_SIZE, SEND_RING_OFFSET, SMALL_RING_OFFSET,
    BIG_RING_OFFSET, CLAIM_OFFSET, SEND_RING_SIZE = 11, RECEIVE_RING_SIZE, SET_COMPLETION_SIZE, UP, DOWN, SET_MTU,
    COALESCING_OFFSET, PROMISCUOUS_ON = 20, PROMISCUOUS_OFF, SET_MAC, PAUSE_OFF = 24, ALL_MULTICAST_ON = 26,
    ALL_MULTICAST_OFF, JOIN_GROUP, LEAVE_GROUP, LEAVE_ALL_GROUPS, SET_INTERRUPT_BLOCK,
    ADD_ARGUMENTS = 0x100,
};

/* The loader stores this variable's address where drivers look for it. */
const struct {
    uint32_t len;
    char type[4], version[128];
    uint32_t unused, sram_size, strings_offset, strings_len, optional_fields[10];
} firmware_header = {
    .len = sizeof firmware_header, .type = {'E', 'T', 'H', ' '}, .version = "1.4.57 example",
    .sram_size = SRAM_SIZE, .strings_offset = EEPROM_STRINGS, .strings_len = EEPROM_STRINGS_SIZE,
};

/* Configuration space, which is little-endian: the IDs, the class, a BAR0 of 16 MiB and an MSI capability. */
enum { MSI = 0x44 };
static _Alignas(4) uint8_t config[256] = {
    0xc1, 0x14, 0x08, 0x00, [0x06] = 0x10, [0x0b] = 0x02, [0x10] = 0x0c, [0x34] = MSI, [MSI] = 0x05, 0x00, 0x80,
};
static const uint8_t writable_config_bits[256] = {
    [0x04] = 0x06, [0x13] = 0xff, 0xff, 0xff, 0xff, 0xff,
    [MSI + 2] = 0x01, 0x00, 0xfc, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff,
};

/* The variables that the host writes through BAR0. */
static volatile _Alignas(64) struct send_descriptor {
    struct bus_address address;
    uint16_t checksum_offset, len;
    uint8_t unused, piece_count, checksum_start, flags;
} send_ring[SEND_SLOT_COUNT];
static volatile _Alignas(64) struct bus_address receive_rings[2][RECEIVE_SLOT_COUNT];
static volatile _Alignas(8) struct { uint32_t receive, interrupt; } tokens;
static volatile uint32_t coalescing_us;

/* The state that a reset clears. */
static struct {
    struct bus_address completion_ring, interrupt_block;
    uint32_t completion_ring_size, completion_offset, max_small_len;
    uint32_t send_index, receive_indices[2], ethernet_offset;
    _Alignas(4) uint8_t mac[6];
    bool is_up, is_promiscuous;
    struct {
        uint32_t unused[6], send_count, link_up, other_drops[3], too_long_count, no_buffer_counts[2], free_read_tags;
        uint8_t is_send_stopped, down_event_count, has_statistics, causes;
    } block;
} nic;
enum { CAUSE_RECEIVE = 1, CAUSE_OTHER = 2 };

static enum { IDLE, READING, TRANSMITTING } send_state;
static uint32_t send_len, pending_read_count;
static uint32_t mailbox[MAILBOX_WORDS], written_mailbox_words;
static volatile uint32_t reply[2];

static void reset_nic(void)
{
    PORT_ENABLES = ENABLE_PCIE;
    memset(&nic, 0, sizeof nic);
    memset((void *)send_ring, 0, sizeof send_ring);
    memset((void *)receive_rings, 0xff, sizeof receive_rings);
    nic.block.free_read_tags = 15;
    tokens.interrupt = 1;
}

/* Executes the request in the mailbox, stores its result in reply[0], and returns its status. */
static uint32_t execute_command(uint32_t command, uint32_t first, uint32_t second)
{
    switch (command) {
    case ADD_ARGUMENTS: reply[0] = first + second; break;
    case SEND_RING_OFFSET: reply[0] = (uint32_t)send_ring; break;
    case SMALL_RING_OFFSET: reply[0] = (uint32_t)receive_rings[0]; break;
    case BIG_RING_OFFSET: reply[0] = (uint32_t)receive_rings[1]; break;
    case CLAIM_OFFSET: reply[0] = (uint32_t)&tokens; break;
    case COALESCING_OFFSET: reply[0] = (uint32_t)&coalescing_us; break;
    case SEND_RING_SIZE: reply[0] = sizeof send_ring; break;
    case RECEIVE_RING_SIZE: reply[0] = sizeof receive_rings[0]; break;
    case SET_COMPLETION_RING: nic.completion_ring = (struct bus_address){second, first}; break;
    case SET_INTERRUPT_BLOCK: nic.interrupt_block = (struct bus_address){second, first}; break;
    case SET_COMPLETION_SIZE: nic.completion_ring_size = first & 0x7fffffff; break;
    case SET_SMALL_SIZE: nic.max_small_len = first; break;
    case SET_MTU: return first <= MAX_FRAME_LEN ? STATUS_OK : STATUS_OUT_OF_RANGE;
    case PROMISCUOUS_ON: case PROMISCUOUS_OFF: nic.is_promiscuous = command == PROMISCUOUS_ON; break;
    case SET_MAC:
        second <<= 16;
        memcpy(nic.mac, &first, 4);
        memcpy(nic.mac + 4, &second, 2);
        break;
    case RESET:
        if (send_state != IDLE)
            return STATUS_BUSY;
        reset_nic();
        break;
    case UP: case DOWN:
        write_log(command == UP ? "up\n" : "down\n");
        nic.is_up = command == UP;
        nic.ethernet_offset = ETHERNET_LIMIT = 0;
        PORT_ENABLES = ENABLE_PCIE;
        PORT_ENABLES = ENABLE_PCIE | (nic.is_up ? ENABLE_ETHERNET : 0);
        nic.block.down_event_count += command == DOWN;
        nic.block.causes |= CAUSE_OTHER;
        break;
    /* Every multicast frame is accepted, every frame fits one buffer, and no pause frame is sent. */
    case ALL_MULTICAST_ON ... LEAVE_ALL_GROUPS: case SET_BIG_SIZE: case PAUSE_OFF: break;
    default: return STATUS_UNKNOWN_COMMAND;
    }
    return STATUS_OK;
}

/* Stores one word that the host has written to BAR0 above the SRAM, and answers a mailbox that is then complete. */
static void write_mailbox(uint32_t offset, uint32_t word)
{
    uint32_t base = offset & -sizeof mailbox, index = offset / 4 % MAILBOX_WORDS;
    if (base != MAILBOX_COMMAND && base != MAILBOX_HANDOFF && base != MAILBOX_KEEP_ALIVE)
        return;
    mailbox[index] = word;
    written_mailbox_words |= 1 << index;
    if (written_mailbox_words != (1 << MAILBOX_WORDS) - 1)
        return;
    written_mailbox_words = reply[0] = 0;
    if (base == MAILBOX_COMMAND) {
        reply[1] = execute_command(mailbox[0], mailbox[1], mailbox[2]);
        write_host((struct bus_address){mailbox[4], mailbox[5]}, (uint32_t)reply, sizeof reply, 0);
        return;
    }
    /* Both boot requests are only confirmed, so a driver that finds the vendor's image keeps running this one. */
    if (base == MAILBOX_HANDOFF)
        write_log("ignoring a handoff\n");
    reply[0] = mailbox[2];
    write_host((struct bus_address){mailbox[0], mailbox[1]}, (uint32_t)reply, 4, 0);
}

static uint32_t record_offset;

static uint32_t read_record_word(uint32_t index)
{
    return WORD_AT(PCIE_RING + (record_offset + 4 * index) % PCIE_RING_SIZE);
}

static void handle_config_request(bool is_write, uint32_t requester, uint32_t target)
{
    uint32_t offset = target & 0xffc, data = read_record_word(4);
    pcie_id = target & 0xffff0000;
    for (uint32_t index = 0; index < 4 && is_write && offset < sizeof config; index++) {
        uint8_t mask = requester >> index & 1 ? writable_config_bits[offset + index] : 0;
        config[offset + index] = (config[offset + index] & ~mask) | (data >> (24 - 8 * index) & mask);
    }
    reply[0] = offset < sizeof config ? WORD_AT(config + offset) : 0;
    send_completion(requester, 0, (uint32_t)reply, is_write ? 0 : 1);
}

/* Handles one record of the PCIe ring: a TLP from the host, or the end of a read. */
static void handle_pcie_record(void)
{
    uint32_t kind = read_record_word(0) >> 27, record_len = 4 * (read_record_word(0) >> 16 & 0x7ff);
    uint32_t type = read_record_word(1) >> 24, word_count = read_record_word(1) & 0x3ff;
    uint32_t address_index = type & TLP_64_BIT ? 4 : 3, offset = read_record_word(address_index) & 0xfffffc;
    if (kind == RECORD_READ_DONE) {
        pending_read_count--;
        record_len = 16;
    } else if (kind == RECORD_BAR0_WRITE || kind == RECORD_BAR0_WRITE_64) {
        for (uint32_t index = 0; index < word_count; index++)
            write_mailbox(offset + 4 * index, read_record_word(address_index + 1 + index));
    } else if ((type & ~TLP_HAS_DATA) == TLP_CONFIG) {
        handle_config_request(type & TLP_HAS_DATA, read_record_word(2), read_record_word(3));
    } else if ((type & ~TLP_64_BIT) == TLP_MEMORY) {
        send_completion(read_record_word(2), offset, offset + 4 * word_count <= SRAM_SIZE ? offset : 0, word_count);
    }
    record_offset = (record_offset + ((record_len + 15) & ~15u)) % PCIE_RING_SIZE;
    PCIE_WAITING_COUNT = 0;
    PCIE_LIMIT = (record_offset + PCIE_RING_WINDOW) % PCIE_RING_SIZE;
}

/* Advances the current frame by one step. Its bytes go from the host to the PCIe port, and from there to the wire. */
static void poll_send_ring(void)
{
    enum { PLAIN_FRAME = 0x10, INSERT_CHECKSUM = 0x08, READ_TAG_COUNT = 16 };
    volatile struct send_descriptor *first = &send_ring[nic.send_index % SEND_SLOT_COUNT];
    if (send_state == IDLE && nic.is_up && first->flags != 0) {
        if ((first->flags & (PLAIN_FRAME | INSERT_CHECKSUM)) != PLAIN_FRAME)
            write_log("ignoring an offload\n");
        pending_read_count = first->piece_count % READ_TAG_COUNT;
        send_len = 0;
        for (uint32_t tag = 0; tag < pending_read_count; tag++) {
            volatile struct send_descriptor *piece = &send_ring[nic.send_index++ % SEND_SLOT_COUNT];
            request_read((struct bus_address){piece->address.high, piece->address.low}, piece->len, send_len, tag);
            send_len += piece->len;
            piece->flags = 0;
        }
        send_state = READING;
    } else if (send_state == READING && pending_read_count == 0) {
        ETHERNET_SEND = IN_OTHER_PORT;
        ETHERNET_SEND = send_len | LAST_SEGMENT;
        send_state = TRANSMITTING;
    } else if (send_state == TRANSMITTING && ETHERNET_SENT_COUNT != 0) {
        ETHERNET_SENT_COUNT = 0;
        nic.block.send_count++;
        nic.block.causes |= CAUSE_OTHER;
        send_state = IDLE;
    }
}

/* Writes the frame of len bytes at offset in the Ethernet port to the next posted buffer, and then its completion. */
static void deliver_frame(uint32_t offset, uint32_t len)
{
    uint32_t ring = len > nic.max_small_len;
    volatile struct bus_address *slot = &receive_rings[ring][nic.receive_indices[ring] % RECEIVE_SLOT_COUNT];
    uint32_t low = slot->low;
    nic.block.causes |= CAUSE_RECEIVE;
    if (len > MAX_FRAME_LEN) {
        nic.block.too_long_count++;
    } else if (low & 1) {
        nic.block.no_buffer_counts[ring]++;
    } else {
        write_host((struct bus_address){slot->high, (low & ~3u) + 2}, IN_OTHER_PORT | offset, len, ETHERNET_HEADER_LEN);
        slot->low = ~0u;
        nic.receive_indices[ring]++;
        reply[0] = (uint32_t)PCIE_CHECKSUM << 16 | len;
        struct bus_address completion = {nic.completion_ring.high, nic.completion_ring.low + nic.completion_offset};
        write_host(completion, (uint32_t)reply, 4, 0);
        nic.completion_offset = (nic.completion_offset + 4) & (nic.completion_ring_size - 1);
    }
}

/* Filters the oldest record of the Ethernet ring: 8 bytes with the error bits and the length, the frame and its FCS. */
static void handle_ethernet_record(void)
{
    uint32_t record = ETHERNET_RING + nic.ethernet_offset, len = HALF_AT(record + 6);
    bool is_unicast_match = WORD_AT(record + 8) == WORD_AT(nic.mac) && HALF_AT(record + 12) == HALF_AT(nic.mac + 4);
    bool is_multicast = BYTE_AT(record + 8) & 1;
    if (HALF_AT(record + 4) == 0 && (is_unicast_match || is_multicast || nic.is_promiscuous))
        deliver_frame(nic.ethernet_offset + 8, len - 4);
    nic.ethernet_offset += (8 + len + 15) & ~15u;
    if (nic.ethernet_offset >= ETHERNET_RING_SIZE)
        nic.ethernet_offset -= ETHERNET_RING_SIZE;
    ETHERNET_WAITING_COUNT = 0;
    ETHERNET_LIMIT = nic.ethernet_offset;
}

static void poll_link(void)
{
    STATUS = STATUS_LINK_WAS_DOWN;
    uint32_t link_up = !(STATUS & STATUS_LINK_WAS_DOWN);
    if (nic.is_up && link_up != nic.block.link_up)
        nic.block.causes |= CAUSE_OTHER;
    nic.block.link_up = link_up;
}

/* Spends the interrupt token: writes the interrupt block with its last word last, and then the MSI. */
static void raise_interrupt(void)
{
    struct bus_address last_word = {nic.interrupt_block.high, nic.interrupt_block.low + sizeof nic.block - 4};
    tokens.interrupt = 0;
    nic.block.has_statistics = 1;
    write_host(nic.interrupt_block, (uint32_t)&nic.block, sizeof nic.block - 4, 0);
    write_host(last_word, (uint32_t)&nic.block.is_send_stopped, 4, 0);
    nic.block.causes = nic.block.down_event_count = 0;
    if (config[MSI + 2] & 1) {
        struct bus_address address = {__builtin_bswap32(WORD_AT(config + MSI + 8)),
                                      __builtin_bswap32(WORD_AT(config + MSI + 4))};
        write_host(address, (uint32_t)&config[MSI + 12], 4, 0);
    }
}

int main(void)
{
    start_pcie_port();
    reset_nic();
    write_log("example firmware started\n");
    for (;;) {
        if (PCIE_WAITING_COUNT != 0)
            handle_pcie_record();
        if (ETHERNET_WAITING_COUNT != 0)
            handle_ethernet_record();
        poll_send_ring();
        poll_link();
        if (nic.block.causes != 0 && tokens.interrupt != 0)
            raise_interrupt();
    }
}
