/* Two endpoints with one VI each, and assertions, for the tests of libvipl. */
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include <vipl.h>

#define ASSERT_EQ(actual, expected) assert_equal((long)(actual), (long)(expected), #actual, __LINE__)
#define ASSERT_OK(call) ASSERT_EQ(call, VIP_SUCCESS)

enum { TIMEOUT_MS = 30000, DATA_LEN = 200000 };

static inline void assert_equal(long actual, long expected, const char *expression, int line)
{
    if (actual != expected) {
        fprintf(stderr, "line %d: %s is %#lx; expected %#lx\n", line, expression, actual, expected);
        exit(1);
    }
}

typedef union {
    VIP_NET_ADDRESS net;
    VIP_UINT8 bytes[4 + 6 + 64];
} net_address;

static struct endpoint {
    _Alignas(VIP_DESCRIPTOR_ALIGNMENT) VIP_DESCRIPTOR descriptors[4];
    char data[DATA_LEN];
    VIP_NIC_HANDLE nic;
    VIP_VI_HANDLE vi;
    VIP_MEM_HANDLE region;
    VIP_VI_ATTRIBUTES attributes;
    net_address address;
} a, b;

static VIP_DESCRIPTOR *completed;
static VIP_VI_ATTRIBUTES remote_attributes;
static sem_t handler_semaphore;

static inline void open_endpoint(struct endpoint *endpoint, const char *device)
{
    VIP_MEM_ATTRIBUTES memory_attributes = {.EnableRdmaWrite = VIP_TRUE, .EnableRdmaRead = VIP_TRUE};
    VIP_NIC_ATTRIBUTES nic;
    ASSERT_OK(VipOpenNic(device, &endpoint->nic));
    ASSERT_OK(VipCreatePtag(endpoint->nic, &memory_attributes.Ptag));
    size_t region_len = offsetof(struct endpoint, nic);
    ASSERT_OK(VipRegisterMem(endpoint->nic, endpoint, region_len, &memory_attributes, &endpoint->region));
    endpoint->attributes =
        (VIP_VI_ATTRIBUTES){VIP_SERVICE_RELIABLE_RECEPTION, DATA_LEN, (VIP_QOS)5, memory_attributes.Ptag, 1, 1};
    ASSERT_OK(VipCreateVi(endpoint->nic, &endpoint->attributes, NULL, NULL, &endpoint->vi));
    ASSERT_OK(VipQueryNic(endpoint->nic, &nic));
    ASSERT_EQ(nic.RDMAReadSupport, VIP_SERVICE_RELIABLE_DELIVERY | VIP_SERVICE_RELIABLE_RECEPTION);
    ASSERT_EQ(nic.MaxDiscriminatorLen, 64);
    endpoint->address.net = (VIP_NET_ADDRESS){.HostAddressLen = nic.NicAddressLen, .DiscriminatorLen = 2};
    memcpy(endpoint->address.bytes + 4, nic.LocalNicAddress, 6);
    memcpy(endpoint->address.bytes + 10, device, 2);
}

static inline void connect_vis(void)
{
    ASSERT_OK(VipConnectPeerRequest(a.vi, &a.address.net, &b.address.net, VIP_INFINITE));
    ASSERT_EQ(VipConnectPeerDone(a.vi, &remote_attributes), VIP_NOT_DONE);
    ASSERT_OK(VipConnectPeerRequest(b.vi, &b.address.net, &a.address.net, TIMEOUT_MS));
    ASSERT_OK(VipConnectPeerWait(a.vi, &remote_attributes));
    ASSERT_OK(VipConnectPeerWait(b.vi, &remote_attributes));
    ASSERT_EQ(remote_attributes.QoS, 5);
}

static inline VIP_DESCRIPTOR_SEGMENT build_segment(struct endpoint *endpoint, size_t offset, VIP_UINT32 length)
{
    return (VIP_DESCRIPTOR_SEGMENT){.Local = {{.Address = endpoint->data + offset}, endpoint->region, length}};
}

static inline VIP_DESCRIPTOR *build_message(struct endpoint *endpoint, int slot, VIP_UINT32 length)
{
    endpoint->descriptors[slot] = (VIP_DESCRIPTOR){.CS = {.SegCount = 1}, .DS = {build_segment(endpoint, 0, length)}};
    return &endpoint->descriptors[slot];
}

/* Builds an RDMA descriptor between the start of `a.data` and `offset` in `b.data`. */
static inline VIP_DESCRIPTOR *build_rdma(VIP_UINT16 control, size_t offset, VIP_UINT32 length)
{
    a.descriptors[0] = (VIP_DESCRIPTOR){.CS = {.SegCount = 2, .Control = control, .ImmediateData = 77},
                                        .DS = {build_segment(&b, offset, 0), build_segment(&a, 0, length)}};
    return a.descriptors;
}

static inline VIP_VI_STATE query_state(VIP_VI_HANDLE vi)
{
    VIP_VI_STATE vi_state;
    VIP_BOOLEAN is_send_queue_empty, is_receive_queue_empty;
    ASSERT_OK(VipQueryVi(vi, &vi_state, &remote_attributes, &is_send_queue_empty, &is_receive_queue_empty));
    return vi_state;
}

static inline void wait_for_handler(void)
{
    ASSERT_EQ(sem_timedwait(&handler_semaphore, &(struct timespec){.tv_sec = time(NULL) + TIMEOUT_MS / 1000}), 0);
}

#define CASE(name) {#name, name}

struct test_case {
    const char *name;
    void (*run)(void);
};

/* Runs the case that the argument names, with `a` on nic0 and `b` on nic1. Without an
 * argument, lists the cases. */
static inline int run_case(const struct test_case *cases, size_t case_count, int argc, char **argv)
{
    for (size_t index = 0; index < case_count; index++) {
        if (argc == 1) {
            puts(cases[index].name);
        } else if (strcmp(argv[1], cases[index].name) == 0) {
            alarm(120);
            sem_init(&handler_semaphore, 0, 0);
            open_endpoint(&a, "VINIC");
            open_endpoint(&b, "nic1");
            cases[index].run();
            ASSERT_OK(VipCloseNic(a.nic));
            ASSERT_OK(VipCloseNic(b.nic));
            return 0;
        }
    }
    return argc == 1 ? 0 : 2;
}
