/* Connects a VI on each of two NICs, then times checked messages between them.
 *
 *     cc -O2 pingpong.c $(pkg-config --cflags --libs vipl) -o pingpong
 *     lanai exec -- ./pingpong [BYTES [COUNT]]
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <vipl.h>

enum { TIMEOUT_MS = 30000, MOST_IN_FLIGHT = 256, STREAM_BYTES = 2 << 20 };

#define MUST(call) must((call), #call)

static void must(VIP_RETURN code, const char *call)
{
    if (code != VIP_SUCCESS) {
        fprintf(stderr, "%s returned %d; LANAI_LOG=info says why\n", call, code);
        exit(1);
    }
}

/* One registered region holds `slots` descriptors, then a buffer for each. */
struct end {
    VIP_NIC_HANDLE nic;
    VIP_VI_HANDLE vi;
    VIP_MEM_HANDLE region;
    VIP_DESCRIPTOR *descriptors;
    union {
        VIP_NET_ADDRESS address;
        char room[16];
    };
};

static void open_end(struct end *end, const char *device, size_t bytes, size_t slots)
{
    VIP_MEM_ATTRIBUTES memory = {0};
    VIP_NIC_ATTRIBUTES nic;
    void *start;

    MUST(VipOpenNic(device, &end->nic));
    MUST(VipCreatePtag(end->nic, &memory.Ptag));
    /* VipRegisterMem takes any memory, at the price of a copy. */
    MUST(LanaiAllocateMem(end->nic, slots * (sizeof(VIP_DESCRIPTOR) + bytes), &memory, &start, &end->region));
    end->descriptors = start;
    for (size_t slot = 0; slot < slots; slot++) {
        char *buffer = (char *)(end->descriptors + slots) + slot * bytes;
        end->descriptors[slot].CS.SegCount = 1;
        end->descriptors[slot].DS[0].Local = (VIP_DATA_SEGMENT){{.Address = buffer}, end->region, bytes};
    }

    VIP_VI_ATTRIBUTES attributes = {
        .ReliabilityLevel = VIP_SERVICE_RELIABLE_DELIVERY, .MaxTransferSize = bytes, .Ptag = memory.Ptag};
    MUST(VipCreateVi(end->nic, &attributes, NULL, NULL, &end->vi));
    MUST(VipQueryNic(end->nic, &nic));
    end->address = (VIP_NET_ADDRESS){.HostAddressLen = nic.NicAddressLen};
    memcpy(end->room + 4, nic.LocalNicAddress, nic.NicAddressLen);
}

/* Sends `count` numbered messages, and waits until they have all arrived. */
static void move(struct end *from, struct end *to, size_t count, size_t first)
{
    VIP_DESCRIPTOR *done;

    for (size_t slot = 0; slot < count; slot++)
        MUST(VipPostRecv(to->vi, &to->descriptors[slot], to->region));
    for (size_t slot = 0, number = first; slot < count; slot++, number++) {
        memcpy(from->descriptors[slot].DS[0].Local.Data.Address, &number, sizeof number);
        MUST(VipPostSend(from->vi, &from->descriptors[slot], from->region));
    }
    for (size_t number = first; number < first + count; number++) {
        MUST(VipRecvWait(to->vi, TIMEOUT_MS, &done));
        if (memcmp(done->DS[0].Local.Data.Address, &number, sizeof number) != 0) {
            fprintf(stderr, "message %zu is damaged\n", number);
            exit(1);
        }
    }
    for (size_t slot = 0; slot < count; slot++)
        MUST(VipSendWait(from->vi, TIMEOUT_MS, &done));
}

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
    long bytes = argc > 1 ? atol(argv[1]) : 8, count = argc > 2 ? atol(argv[2]) : 100000;
    if (bytes < 8 || count < 1) {
        fprintf(stderr, "usage: %s [BYTES [COUNT]], with 8 bytes or more\n", argv[0]);
        return 2;
    }
    long window = STREAM_BYTES / bytes < MOST_IN_FLIGHT ? STREAM_BYTES / bytes + 1 : MOST_IN_FLIGHT, sent;
    struct end ends[2], *a = &ends[0], *b = &ends[1];
    VIP_VI_ATTRIBUTES peer;

    open_end(a, "VINIC0", bytes, window);
    open_end(b, "VINIC1", bytes, window);
    MUST(VipConnectPeerRequest(a->vi, &a->address, &b->address, TIMEOUT_MS));
    MUST(VipConnectPeerRequest(b->vi, &b->address, &a->address, TIMEOUT_MS));
    MUST(VipConnectPeerWait(a->vi, &peer));
    MUST(VipConnectPeerWait(b->vi, &peer));

    double start = seconds();
    for (sent = 0; sent < count; sent++)
        move(&ends[sent % 2], &ends[1 - sent % 2], 1, sent);
    printf("%ld B one way: %.3f us\n", bytes, (seconds() - start) / sent * 1e6);

    start = seconds();
    for (sent = 0; sent < count; sent += window)
        move(a, b, window, sent);
    double rate = sent / (seconds() - start);
    printf("%ld B stream: %.3f Mmsg/s, %.3f GB/s\n", bytes, rate / 1e6, rate * bytes / 1e9);

    MUST(VipCloseNic(a->nic));
    MUST(VipCloseNic(b->nic));
    return 0;
}
