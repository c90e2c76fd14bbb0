/* Connects a VI on each of two NICs, then measures latency and throughput with verified messages.
 *
 *     cc -O2 pingpong.c $(pkg-config --cflags --libs vipl) -o pingpong
 *     lanai exec -- ./pingpong [BYTES [COUNT]]
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <vipl.h>

enum { TIMEOUT_MS = 30000, MAX_IN_FLIGHT = 256, STREAM_BYTES = 2 << 20 };

#define CHECK(call) check_result((call), #call)

static void check_result(VIP_RETURN code, const char *call)
{
    if (code != VIP_SUCCESS) {
        fprintf(stderr, "%s returned %d; set LANAI_LOG=info to log the reason\n", call, code);
        exit(1);
    }
}

/* One registered region holds `slot_count` descriptors, followed by one buffer for each. */
struct endpoint {
    VIP_NIC_HANDLE nic;
    VIP_VI_HANDLE vi;
    VIP_MEM_HANDLE region;
    VIP_DESCRIPTOR *descriptors;
    union {
        VIP_NET_ADDRESS address;
        char address_bytes[16];
    };
};

static void open_endpoint(struct endpoint *endpoint, const char *device, size_t bytes, size_t slot_count)
{
    VIP_MEM_ATTRIBUTES memory_attributes = {0};
    VIP_NIC_ATTRIBUTES nic;
    void *start;

    CHECK(VipOpenNic(device, &endpoint->nic));
    CHECK(VipCreatePtag(endpoint->nic, &memory_attributes.Ptag));
    /* VipRegisterMem accepts any memory, but copies the data through bounce buffers. */
    size_t region_len = slot_count * (sizeof(VIP_DESCRIPTOR) + bytes);
    CHECK(LanaiAllocateMem(endpoint->nic, region_len, &memory_attributes, &start, &endpoint->region));
    endpoint->descriptors = start;
    for (size_t slot = 0; slot < slot_count; slot++) {
        char *buffer = (char *)(endpoint->descriptors + slot_count) + slot * bytes;
        endpoint->descriptors[slot].CS.SegCount = 1;
        endpoint->descriptors[slot].DS[0].Local = (VIP_DATA_SEGMENT){{.Address = buffer}, endpoint->region, bytes};
    }

    VIP_VI_ATTRIBUTES attributes = {
        .ReliabilityLevel = VIP_SERVICE_RELIABLE_DELIVERY, .MaxTransferSize = bytes, .Ptag = memory_attributes.Ptag};
    CHECK(VipCreateVi(endpoint->nic, &attributes, NULL, NULL, &endpoint->vi));
    CHECK(VipQueryNic(endpoint->nic, &nic));
    endpoint->address = (VIP_NET_ADDRESS){.HostAddressLen = nic.NicAddressLen};
    memcpy(endpoint->address_bytes + 4, nic.LocalNicAddress, nic.NicAddressLen);
}

/* Sends `count` numbered messages, and waits until they have all arrived. */
static void transfer_messages(struct endpoint *sender, struct endpoint *receiver, size_t count, size_t first_number)
{
    VIP_DESCRIPTOR *completed;

    for (size_t slot = 0; slot < count; slot++)
        CHECK(VipPostRecv(receiver->vi, &receiver->descriptors[slot], receiver->region));
    for (size_t slot = 0, number = first_number; slot < count; slot++, number++) {
        memcpy(sender->descriptors[slot].DS[0].Local.Data.Address, &number, sizeof number);
        CHECK(VipPostSend(sender->vi, &sender->descriptors[slot], sender->region));
    }
    for (size_t number = first_number; number < first_number + count; number++) {
        CHECK(VipRecvWait(receiver->vi, TIMEOUT_MS, &completed));
        if (memcmp(completed->DS[0].Local.Data.Address, &number, sizeof number) != 0) {
            fprintf(stderr, "message %zu is corrupted\n", number);
            exit(1);
        }
    }
    for (size_t slot = 0; slot < count; slot++)
        CHECK(VipSendWait(sender->vi, TIMEOUT_MS, &completed));
}

static double read_clock_seconds(void)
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
    long window = STREAM_BYTES / bytes < MAX_IN_FLIGHT ? STREAM_BYTES / bytes + 1 : MAX_IN_FLIGHT;
    long sent_count;
    struct endpoint endpoints[2], *a = &endpoints[0], *b = &endpoints[1];
    VIP_VI_ATTRIBUTES peer;

    open_endpoint(a, "VINIC0", bytes, window);
    open_endpoint(b, "VINIC1", bytes, window);
    CHECK(VipConnectPeerRequest(a->vi, &a->address, &b->address, TIMEOUT_MS));
    CHECK(VipConnectPeerRequest(b->vi, &b->address, &a->address, TIMEOUT_MS));
    CHECK(VipConnectPeerWait(a->vi, &peer));
    CHECK(VipConnectPeerWait(b->vi, &peer));

    double start = read_clock_seconds();
    for (sent_count = 0; sent_count < count; sent_count++)
        transfer_messages(&endpoints[sent_count % 2], &endpoints[1 - sent_count % 2], 1, sent_count);
    printf("%ld B one way: %.3f us\n", bytes, (read_clock_seconds() - start) / sent_count * 1e6);

    start = read_clock_seconds();
    for (sent_count = 0; sent_count < count; sent_count += window)
        transfer_messages(a, b, window, sent_count);
    double rate = sent_count / (read_clock_seconds() - start);
    printf("%ld B stream: %.3f Mmsg/s, %.3f GB/s\n", bytes, rate / 1e6, rate * bytes / 1e9);

    CHECK(VipCloseNic(a->nic));
    CHECK(VipCloseNic(b->nic));
    return 0;
}
