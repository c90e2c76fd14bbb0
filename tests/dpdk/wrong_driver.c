// A minimal 82599 driver that sends three frames, and makes the mistake that its argument names in the third.
// Usage: wrong_driver none|unmapped-buffer|missing-context|unfinished-request
#include "fixture.h"

#define DMATXCTL 0x4a80
#define TDBAL 0x6000
#define TDLEN 0x6008
#define TDT 0x6018
#define TXDCTL 0x6028
#define QUEUE_ENABLE (1 << 25)

// The command word and the status word of an advanced data descriptor.
#define DATA_DESCRIPTOR (3 << 20 | 1 << 29)
#define END_OF_PACKET (1 << 24)
#define INSERT_FCS (1 << 25)
#define REPORT_STATUS (1 << 27)
#define DONE 1
#define INSERT_CHECKSUM (1 << 9)
#define PAYLOAD_LEN_SHIFT 14

#define RING_IOVA (1 << 20)
#define SLOT_COUNT 64
#define FRAME_OFFSET 2048
#define FRAME_LEN 60

struct descriptor {
    uint64_t address;
    uint32_t command, status;
};

int main(int argc, char **argv) {
    CHECK(argc == 2);
    struct vfio vfio = open_vfio(VFIO_TYPE1_IOMMU);
    volatile uint32_t *registers = map_bar(vfio.device, 0);
    char *memory = map_anonymous(PAGE_SIZE, MAP_PRIVATE);
    volatile struct descriptor *ring = (void *)memory;
    memset(memory + FRAME_OFFSET, 0xff, 6);
    CHECK(map_dma(vfio.container, memory, RING_IOVA, PAGE_SIZE) == 0);
    registers[TDBAL / 4] = RING_IOVA;
    registers[TDLEN / 4] = SLOT_COUNT * sizeof *ring;
    registers[DMATXCTL / 4] |= 1;
    registers[TXDCTL / 4] = QUEUE_ENABLE;

    for (int slot = 0; slot < 3; slot++) {
        struct descriptor descriptor = {
            RING_IOVA + FRAME_OFFSET,
            DATA_DESCRIPTOR | END_OF_PACKET | INSERT_FCS | REPORT_STATUS | FRAME_LEN,
            FRAME_LEN << PAYLOAD_LEN_SHIFT,
        };
        const char *mistake = slot == 2 ? argv[1] : "none";
        if (strcmp(mistake, "unmapped-buffer") == 0) descriptor.address += PAGE_SIZE;
        if (strcmp(mistake, "missing-context") == 0) descriptor.status |= INSERT_CHECKSUM;
        if (strcmp(mistake, "unfinished-request") == 0) descriptor.command &= ~END_OF_PACKET;
        ring[slot] = descriptor;
        registers[TDT / 4] = slot + 1;
        // Like many drivers, this one ignores a transmit timeout, so only strict mode makes the command fail.
        int timeout_ms = strcmp(mistake, "none") == 0 ? 60000 : 1000;
        for (int elapsed_ms = 0; elapsed_ms < timeout_ms && !(ring[slot].status & DONE); elapsed_ms++) usleep(1000);
        printf("slot %d: %s\n", slot, ring[slot].status & DONE ? "sent" : "timed out");
    }
    return 0;
}
