/* The behaviour of libvipl's functions. The argument is the name of a case. Needs nic0 to nic2. */
#include "fixture.h"

_Static_assert(sizeof(VIP_DESCRIPTOR) == 64 && offsetof(VIP_DESCRIPTOR, DS) == 32, "descriptor");
_Static_assert(offsetof(VIP_CONTROL_SEGMENT, SegCount) == 12 && offsetof(VIP_CONTROL_SEGMENT, Status) == 28 &&
               offsetof(VIP_CONTROL_SEGMENT, ImmediateData) == 20, "control segment");
_Static_assert(offsetof(VIP_DATA_SEGMENT, Length) == 12 && offsetof(VIP_NET_ADDRESS, HostAddress) == 4,
               "data segment and address");

static void transfers_deliver_data_and_status(void)
{
    for (size_t index = 0; index < DATA_LEN; index++)
        a.data[index] = index % 251;
    ASSERT_OK(VipPostRecv(b.vi, build_message(&b, 0, DATA_LEN), b.region));
    connect_vis();
    ASSERT_EQ(VipRecvDone(b.vi, &completed), VIP_NOT_DONE);
    ASSERT_EQ(VipRecvWait(b.vi, 1, &completed), VIP_TIMEOUT);
    ASSERT_EQ(VipSendDone(a.vi, &completed), VIP_DESCRIPTOR_ERROR);
    ASSERT_EQ(completed, NULL);

    VIP_DESCRIPTOR gather = {.CS = {.SegCount = 2, .Control = VIP_CONTROL_IMMEDIATE, .ImmediateData = 42},
                             .DS = {build_segment(&a, 100, DATA_LEN - 100), build_segment(&a, 0, 100)}};
    a.descriptors[0] = gather;
    ASSERT_OK(VipPostSend(a.vi, a.descriptors, a.region));
    ASSERT_OK(VipRecvWait(b.vi, VIP_INFINITE, &completed));
    ASSERT_EQ(completed, b.descriptors);
    ASSERT_EQ(completed->CS.Status, VIP_STATUS_DONE | VIP_STATUS_OP_RECEIVE | VIP_STATUS_IMMEDIATE);
    ASSERT_EQ(completed->CS.ImmediateData, 42);
    ASSERT_EQ(completed->CS.Length, DATA_LEN);
    ASSERT_EQ(memcmp(b.data, a.data + 100, DATA_LEN - 100) | memcmp(b.data + DATA_LEN - 100, a.data, 100), 0);
    ASSERT_OK(VipSendWait(a.vi, TIMEOUT_MS, &completed));
    ASSERT_EQ(completed->CS.Status, VIP_STATUS_DONE | VIP_STATUS_OP_SEND);

    ASSERT_OK(VipPostRecv(b.vi, build_message(&b, 0, 0), b.region));
    ASSERT_OK(VipPostSend(a.vi, build_rdma(VIP_CONTROL_OP_RDMAWRITE | VIP_CONTROL_IMMEDIATE, 7, 9000), a.region));
    ASSERT_OK(VipRecvWait(b.vi, TIMEOUT_MS, &completed));
    ASSERT_EQ(completed->CS.Status, VIP_STATUS_DONE | VIP_STATUS_OP_REMOTE_RDMA_WRITE | VIP_STATUS_IMMEDIATE);
    ASSERT_EQ(memcmp(b.data + 7, a.data, 9000), 0);
    ASSERT_OK(VipSendWait(a.vi, TIMEOUT_MS, &completed));
    ASSERT_EQ(completed->CS.Status, VIP_STATUS_DONE | VIP_STATUS_OP_RDMA_WRITE);

    ASSERT_OK(VipPostSend(a.vi, build_rdma(VIP_CONTROL_OP_RDMAREAD | VIP_CONTROL_QFENCE, 0, DATA_LEN), a.region));
    ASSERT_OK(VipSendWait(a.vi, TIMEOUT_MS, &completed));
    ASSERT_EQ(completed->CS.Status, VIP_STATUS_DONE | VIP_STATUS_OP_RDMA_READ);
    ASSERT_EQ(memcmp(a.data, b.data, DATA_LEN), 0);
}

/* Checks that `send` fails with `error` and breaks the connection, then reconnects both VIs. */
static void expect_send_failure(VIP_DESCRIPTOR *send, VIP_UINT32 error)
{
    ASSERT_OK(VipPostSend(a.vi, send, a.region));
    ASSERT_EQ(VipSendWait(a.vi, TIMEOUT_MS, &completed), VIP_DESCRIPTOR_ERROR);
    ASSERT_EQ(completed->CS.Status & ~VIP_STATUS_OP_MASK, VIP_STATUS_DONE | error);
    ASSERT_EQ(query_state(a.vi), VIP_STATE_ERROR);
    ASSERT_OK(VipDisconnect(a.vi));
    ASSERT_OK(VipDisconnect(b.vi));
    connect_vis();
}

static void invalid_descriptors_complete_with_error_status(void)
{
    VIP_MEM_ATTRIBUTES memory_attributes;
    memset(a.data, 1, DATA_LEN);
    connect_vis();
    expect_send_failure(build_message(&a, 0, 8), VIP_STATUS_REMOTE_DESC_ERROR);
    expect_send_failure(build_rdma(VIP_CONTROL_OP_RESERVED, 0, 8), VIP_STATUS_FORMAT_ERROR);
    expect_send_failure(build_rdma(VIP_CONTROL_OP_RDMAWRITE, DATA_LEN - 4, 8), VIP_STATUS_RDMA_PROT_ERROR);
    build_message(&a, 0, 8)->DS[0].Local.Handle ^= 1u << 30;
    expect_send_failure(a.descriptors, VIP_STATUS_PROTECTION_ERROR);

    ASSERT_OK(VipQueryMem(b.nic, &b, b.region, &memory_attributes));
    ASSERT_EQ(memory_attributes.Ptag, b.attributes.Ptag);
    ASSERT_OK(VipCreatePtag(b.nic, &memory_attributes.Ptag));
    ASSERT_OK(VipSetMemAttributes(b.nic, &b, b.region, &memory_attributes));
    expect_send_failure(build_rdma(VIP_CONTROL_OP_RDMAWRITE, 0, 8), VIP_STATUS_RDMA_PROT_ERROR);
    ASSERT_EQ(memchr(b.data, 1, DATA_LEN), NULL);

    ASSERT_OK(VipPostRecv(a.vi, build_message(&a, 1, 8), a.region));
    ASSERT_OK(VipDisconnect(a.vi));
    ASSERT_EQ(VipRecvDone(a.vi, &completed), VIP_DESCRIPTOR_ERROR);
    ASSERT_EQ(completed->CS.Status & VIP_STATUS_ERROR_MASK, VIP_STATUS_DESC_FLUSHED_ERROR);
}

static void invalid_arguments_are_rejected(void)
{
    VIP_NIC_HANDLE nic;
    VIP_VI_HANDLE vi;
    VIP_VI_ATTRIBUTES attributes;
#define EXPECT_REJECTED(change, code) \
    (attributes = a.attributes, attributes.change, ASSERT_EQ(VipCreateVi(a.nic, &attributes, NULL, NULL, &vi), code))
    EXPECT_REJECTED(ReliabilityLevel = 3, VIP_INVALID_RELIABILITY_LEVEL);
    EXPECT_REJECTED(ReliabilityLevel = VIP_SERVICE_UNRELIABLE, VIP_INVALID_RDMAREAD);
    EXPECT_REJECTED(MaxTransferSize = 1UL << 31, VIP_INVALID_MTU);
    EXPECT_REJECTED(QoS = (VIP_QOS)8, VIP_INVALID_QOS);
    EXPECT_REJECTED(Ptag = b.attributes.Ptag, VIP_INVALID_PTAG);
    ASSERT_EQ(VipOpenNic("eth0", &nic), VIP_INVALID_PARAMETER);
    ASSERT_EQ(VipOpenNic(NULL, &nic), VIP_INVALID_PARAMETER);
    ASSERT_EQ(VipOpenNic("VINIC99", &nic), VIP_ERROR_RESOURCE);
    ASSERT_EQ(VipDisconnect(a.nic), VIP_INVALID_PARAMETER);
    ASSERT_EQ(VipPostSend(a.vi, NULL, a.region), VIP_INVALID_PARAMETER);
    build_message(&a, 0, 8)->CS.SegCount = 60000;
    ASSERT_EQ(VipPostSend(a.vi, a.descriptors, a.region), VIP_INVALID_PARAMETER);

    connect_vis();
    attributes = a.attributes;
    attributes.MaxTransferSize = 64;
    ASSERT_EQ(VipSetViAttributes(a.vi, &attributes), VIP_INVALID_STATE);
    ASSERT_EQ(VipDestroyVi(a.vi), VIP_INVALID_STATE);
    ASSERT_EQ(VipDestroyPtag(a.nic, a.attributes.Ptag), VIP_ERROR_RESOURCE);
    ASSERT_OK(VipDisconnect(a.vi));
    ASSERT_OK(VipDestroyVi(a.vi));
    ASSERT_EQ(VipDestroyVi(a.vi), VIP_INVALID_PARAMETER);
    ASSERT_EQ(VipDeregisterMem(a.nic, a.data, a.region), VIP_INVALID_PARAMETER);
    ASSERT_OK(VipDeregisterMem(a.nic, &a, a.region));
    ASSERT_OK(VipDestroyPtag(a.nic, a.attributes.Ptag));
}

static void *connect_twice(void *unused)
{
    VIP_VI_ATTRIBUTES server;
    ASSERT_EQ(VipConnectRequest(a.vi, &a.address.net, &b.address.net, TIMEOUT_MS, &server), VIP_REJECT);
    ASSERT_OK(VipConnectRequest(a.vi, &a.address.net, &b.address.net, TIMEOUT_MS, &server));
    ASSERT_EQ(server.MaxTransferSize, DATA_LEN);
    return unused;
}

static void server_rejects_then_accepts_client(void)
{
    VIP_CONN_HANDLE request;
    VIP_VI_ATTRIBUTES small_mtu_attributes = b.attributes;
    net_address client;
    pthread_t thread;
    ASSERT_EQ(VipConnectRequest(a.vi, &a.address.net, &b.address.net, TIMEOUT_MS, &remote_attributes), VIP_NO_MATCH);
    ASSERT_EQ(VipConnectWait(b.nic, &b.address.net, 0, &client.net, &remote_attributes, &request), VIP_TIMEOUT);
    pthread_create(&thread, NULL, connect_twice, NULL);
    ASSERT_OK(VipConnectWait(b.nic, &b.address.net, TIMEOUT_MS, &client.net, &remote_attributes, &request));
    ASSERT_EQ(memcmp(&client, &a.address, 12), 0);
    ASSERT_OK(VipConnectReject(request));
    ASSERT_EQ(VipConnectAccept(request, b.vi), VIP_INVALID_PARAMETER);

    ASSERT_OK(VipConnectWait(b.nic, &b.address.net, TIMEOUT_MS, &client.net, &remote_attributes, &request));
    small_mtu_attributes.MaxTransferSize = 64;
    ASSERT_OK(VipSetViAttributes(b.vi, &small_mtu_attributes));
    ASSERT_EQ(VipConnectAccept(request, b.vi), VIP_INVALID_MTU);
    ASSERT_OK(VipSetViAttributes(b.vi, &b.attributes));
    ASSERT_OK(VipConnectAccept(request, b.vi));
    pthread_join(thread, NULL);
    ASSERT_EQ(query_state(a.vi), VIP_STATE_CONNECTED);
}

static void handle_completion(VIP_PVOID endpoint, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_DESCRIPTOR *descriptor)
{
    ASSERT_EQ(nic, ((struct endpoint *)endpoint)->nic);
    ASSERT_EQ(vi, ((struct endpoint *)endpoint)->vi);
    ASSERT_EQ(descriptor->CS.Length, 8);
    sem_post(&handler_semaphore);
}

static void handle_error(VIP_PVOID endpoint, VIP_ERROR_DESCRIPTOR *error)
{
    ASSERT_EQ(error->ViHandle, ((struct endpoint *)endpoint)->vi);
    ASSERT_EQ(error->ResourceCode, VIP_RESOURCE_VI);
    ASSERT_EQ(error->ErrorCode, VIP_ERROR_CONN_LOST);
    sem_post(&handler_semaphore);
}

static void *wait_until_closed(void *unused)
{
    VIP_DESCRIPTOR *descriptor;
    ASSERT_EQ(VipRecvWait(a.vi, VIP_INFINITE, &descriptor), VIP_INVALID_PARAMETER);
    return unused;
}

static void handlers_run_for_completions_and_errors(void)
{
    pthread_t thread;
    connect_vis();
    ASSERT_OK(VipPostRecv(b.vi, build_message(&b, 0, 8), b.region));
    ASSERT_OK(VipRecvNotify(b.vi, &b, handle_completion));
    ASSERT_OK(VipPostSend(a.vi, build_message(&a, 0, 8), a.region));
    ASSERT_OK(VipSendNotify(a.vi, &a, handle_completion));
    wait_for_handler();
    wait_for_handler();

    ASSERT_OK(VipErrorCallback(b.nic, &b, handle_error));
    ASSERT_OK(VipPostRecv(a.vi, build_message(&a, 0, 8), a.region));
    pthread_create(&thread, NULL, wait_until_closed, NULL);
    ASSERT_OK(VipCloseNic(a.nic));
    wait_for_handler();
    pthread_join(thread, NULL);
    open_endpoint(&a, "nic0");
}

static void post_semaphore(VIP_PVOID semaphore, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_DESCRIPTOR *descriptor)
{
    ASSERT_EQ(nic == b.nic && vi == b.vi && descriptor == b.descriptors, 1);
    sem_post(semaphore);
}

static void notify_request_survives_broken_connection(void)
{
    connect_vis();
    ASSERT_OK(VipRecvNotify(b.vi, &handler_semaphore, post_semaphore));
    ASSERT_OK(VipDisconnect(a.vi));
    while (query_state(b.vi) != VIP_STATE_ERROR)
        usleep(1000);
    usleep(50000);
    ASSERT_OK(VipPostRecv(b.vi, build_message(&b, 0, 8), b.region));
    wait_for_handler();
}

static void handle_cq_entry(VIP_PVOID context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_BOOLEAN is_receive)
{
    ASSERT_EQ(nic == b.nic && vi == b.vi && is_receive, 1);
    sem_post(context);
}

static void completion_queue_reports_receives(void)
{
    VIP_CQ_HANDLE cq;
    VIP_VI_HANDLE vi;
    VIP_BOOLEAN is_receive;
    ASSERT_OK(VipCreateCQ(b.nic, 1, &cq));
    ASSERT_OK(VipResizeCQ(cq, 16));
    ASSERT_EQ(VipCreateVi(a.nic, &a.attributes, cq, NULL, &vi), VIP_INVALID_PARAMETER);
    ASSERT_OK(VipCreateVi(b.nic, &b.attributes, NULL, cq, &b.vi));
    connect_vis();
    ASSERT_EQ(VipCQDone(cq, &vi, &is_receive), VIP_NOT_DONE);
    ASSERT_EQ(VipRecvWait(b.vi, 0, &completed), VIP_ERROR_RESOURCE);
    for (int slot = 0; slot < 2; slot++) {
        ASSERT_OK(VipPostRecv(b.vi, build_message(&b, slot, 8), b.region));
        ASSERT_OK(VipPostSend(a.vi, build_message(&a, slot, 8), a.region));
    }
    ASSERT_OK(VipCQWait(cq, TIMEOUT_MS, &vi, &is_receive));
    ASSERT_EQ(vi == b.vi && is_receive, 1);
    ASSERT_OK(VipCQNotify(cq, &handler_semaphore, handle_cq_entry));
    wait_for_handler();
    ASSERT_OK(VipRecvDone(b.vi, &completed));
    ASSERT_OK(VipRecvDone(b.vi, &completed));
    ASSERT_EQ(VipDestroyCQ(cq), VIP_ERROR_RESOURCE);
    ASSERT_OK(VipDisconnect(b.vi));
    ASSERT_OK(VipDestroyVi(b.vi));
    ASSERT_OK(VipDestroyCQ(cq));
}

enum { ROUND_COUNT = 500 };

/* Reposts the oldest completed descriptor, which the other thread may have posted. */
static void *send_repeatedly(void *first)
{
    VIP_DESCRIPTOR *next = first;
    for (int round = 0; round < ROUND_COUNT; round++) {
        ASSERT_OK(VipPostSend(a.vi, next, a.region));
        ASSERT_OK(VipSendWait(a.vi, TIMEOUT_MS, &next));
    }
    return NULL;
}

static void concurrent_senders_complete_in_order(void)
{
    VIP_DESCRIPTOR *receives = (VIP_DESCRIPTOR *)b.data;
    pthread_t senders[2];
    connect_vis();
    for (int slot = 0; slot < 2 * ROUND_COUNT; slot++)
        ASSERT_OK(VipPostRecv(b.vi, &receives[slot], b.region));
    for (int slot = 0; slot < 2; slot++)
        pthread_create(&senders[slot], NULL, send_repeatedly, build_message(&a, slot, 0));
    for (int slot = 0; slot < 2 * ROUND_COUNT; slot++) {
        ASSERT_OK(VipRecvWait(b.vi, TIMEOUT_MS, &completed));
        ASSERT_EQ(completed, &receives[slot]);
    }
    for (int slot = 0; slot < 2; slot++)
        pthread_join(senders[slot], NULL);
}

static void name_service_resolves_and_discovers_hosts(void)
{
    net_address resolved = {.net.HostAddressLen = 6};
    VIP_NET_ADDRESS *addresses[] = {&resolved.net};
    VIP_AUTODISCOVERY_LIST list = {1, addresses, 0};
    char name[16];
    VIP_ULONG name_len = 3;
    FILE *hosts = fopen("hosts", "w");
    fputs("# the lab\r\n\r\n00-60-DD-00-00-10\tBeta b  # nic1\r\n", hosts);
    fclose(hosts);

    ASSERT_EQ(VipNSGetHostByName(a.nic, "nic1", &resolved.net, 0), VIP_ERROR_NAMESERVICE);
    ASSERT_EQ(VipNSInit(a.nic, "missing"), VIP_ERROR_NAMESERVICE);
    ASSERT_OK(VipNSInit(a.nic, "hosts"));
    for (char **alias = (char *[]){"beta", "b", "nic1", "00:60:dd:00:00:10", NULL}; *alias; alias++) {
        memset(resolved.bytes + 4, 0, 6);
        ASSERT_OK(VipNSGetHostByName(a.nic, *alias, &resolved.net, 0));
        ASSERT_EQ(memcmp(resolved.bytes + 4, b.address.bytes + 4, 6), 0);
    }
    ASSERT_EQ(VipNSGetHostByName(a.nic, "beta", &resolved.net, 1), VIP_ERROR_NAMESERVICE);
    ASSERT_EQ(VipNSGetHostByAddr(a.nic, &b.address.net, name, &name_len), VIP_INVALID_PARAMETER);
    ASSERT_OK(VipNSGetHostByAddr(a.nic, &b.address.net, name, &name_len));
    ASSERT_EQ(strcmp(name, "Beta"), 0);

    /* No process has opened nic2, so it does not respond. */
    ASSERT_EQ(VipQuerySystemManagementInfo(a.nic, VIP_SMI_AUTODISCOVERY, &list), VIP_ERROR_RESOURCE);
    ASSERT_EQ(list.NumAdAddrs, 1);
    memset(&resolved, 0, sizeof resolved);
    ASSERT_OK(VipQuerySystemManagementInfo(a.nic, VIP_SMI_AUTODISCOVERY, &list));
    ASSERT_EQ(memcmp(resolved.bytes + 4, b.address.bytes + 4, 6), 0);
    ASSERT_OK(VipNSShutdown(a.nic));
}

static void device_loss_flushes_descriptors(void)
{
    connect_vis();
    ASSERT_OK(VipPostRecv(a.vi, build_message(&a, 0, 8), a.region));
    ASSERT_EQ(kill(atoi(getenv("FIRMWARE_PID")), SIGKILL), 0);
    ASSERT_EQ(VipRecvWait(a.vi, TIMEOUT_MS, &completed), VIP_DESCRIPTOR_ERROR);
    ASSERT_OK(VipPostSend(a.vi, build_message(&a, 1, 8), a.region));
    ASSERT_EQ(VipSendDone(a.vi, &completed), VIP_DESCRIPTOR_ERROR);
    ASSERT_EQ(completed->CS.Status, VIP_STATUS_DONE | VIP_STATUS_DESC_FLUSHED_ERROR);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(transfers_deliver_data_and_status),
        CASE(invalid_descriptors_complete_with_error_status),
        CASE(invalid_arguments_are_rejected),
        CASE(server_rejects_then_accepts_client),
        CASE(handlers_run_for_completions_and_errors),
        CASE(completion_queue_reports_receives),
        CASE(concurrent_senders_complete_in_order),
        CASE(name_service_resolves_and_discovers_hosts),
        CASE(device_loss_flushes_descriptors),
        CASE(notify_request_survives_broken_connection),
    };
    return run_case(cases, sizeof cases / sizeof *cases, argc, argv);
}
