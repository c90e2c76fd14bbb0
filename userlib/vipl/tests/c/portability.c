/* Compatibility with programs written for cLAN and M-VIA. The argument is the name of a case. */
#include "fixture.h"
#include <sched.h>
#include <sys/wait.h>

static void expect_nic_address(VIP_NIC_HANDLE nic, const struct endpoint *expected)
{
    VIP_NIC_ATTRIBUTES attributes;
    ASSERT_OK(VipQueryNic(nic, &attributes));
    ASSERT_EQ(memcmp(attributes.LocalNicAddress, expected->address.bytes + 4, 6), 0);
}

static void expect_name_opens(const char *device, const struct endpoint *expected)
{
    VIP_NIC_HANDLE nic;
    ASSERT_OK(VipOpenNic(device, &nic));
    expect_nic_address(nic, expected);
    ASSERT_OK(VipCloseNic(nic));
}

static void device_names_of_other_providers_open_the_same_nics(void)
{
    char socket_path[4096];
    snprintf(socket_path, sizeof socket_path, "%s/nic1.sock", getenv("LANAI_DIR"));
    expect_name_opens("/dev/clanvi0", &a);
    expect_name_opens("/dev/via_eth0", &a);
    expect_name_opens("/dev/clanvi1", &b);
    expect_name_opens("/dev/via_eth1", &b);
    expect_name_opens(socket_path, &b);
    setenv("LANAI_DEVICE", "nic1", 1);
    expect_name_opens("/dev/clanvi0", &b);
    expect_name_opens("VINIC0", &a);
    /* The fixture's handles still work after the others are closed. */
    connect_vis();
}

static void host_name_resolves_into_a_zeroed_address(void)
{
    char host_name[256];
    gethostname(host_name, sizeof host_name);
    ASSERT_OK(VipNSInit(b.nic, NULL));
    for (char **name = (char *[]){host_name, "localhost", "nic1", NULL}; *name; name++) {
        net_address resolved = {0};
        ASSERT_OK(VipNSGetHostByName(b.nic, *name, &resolved.net, 0));
        ASSERT_EQ(resolved.net.HostAddressLen, 6);
        ASSERT_EQ(memcmp(resolved.bytes + 4, b.address.bytes + 4, 6), 0);
    }
    net_address short_address = {.net.HostAddressLen = 4};
    ASSERT_EQ(VipNSGetHostByName(b.nic, "nic1", &short_address.net, 0), VIP_INVALID_PARAMETER);
}

static void null_ptag_selects_first_tag(void)
{
    VIP_MEM_ATTRIBUTES memory_attributes = {.EnableRdmaWrite = VIP_TRUE};
    a.attributes.Ptag = b.attributes.Ptag = NULL;
    ASSERT_OK(VipCreateVi(a.nic, &a.attributes, NULL, NULL, &a.vi));
    ASSERT_OK(VipCreateVi(b.nic, &b.attributes, NULL, NULL, &b.vi));
    connect_vis();
    a.data[0] = 1;
    ASSERT_OK(VipPostSend(a.vi, build_rdma(VIP_CONTROL_OP_RDMAWRITE, 0, 1), a.region));
    ASSERT_OK(VipSendWait(a.vi, TIMEOUT_MS, &completed));

    ASSERT_OK(VipCreatePtag(b.nic, &memory_attributes.Ptag));
    ASSERT_OK(VipSetMemAttributes(b.nic, &b, b.region, &memory_attributes));
    ASSERT_OK(VipPostSend(a.vi, build_rdma(VIP_CONTROL_OP_RDMAWRITE, 1, 1), a.region));
    ASSERT_EQ(VipSendWait(a.vi, TIMEOUT_MS, &completed), VIP_DESCRIPTOR_ERROR);
    ASSERT_EQ(b.data[0] == 1 && b.data[1] == 0, 1);
}

static void *request_connection(void *server)
{
    VIP_VI_ATTRIBUTES attributes;
    ASSERT_OK(VipConnectRequest(a.vi, &a.address.net, server, TIMEOUT_MS, &attributes));
    return NULL;
}

static void second_handle_accepts_clients_of_the_nic(void)
{
    VIP_NIC_HANDLE first = b.nic;
    VIP_CONN_HANDLE request;
    VIP_CQ_HANDLE cq;
    VIP_VI_HANDLE vi;
    net_address client, server = b.address;
    pthread_t thread;
    open_endpoint(&b, "nic1");
    expect_nic_address(first, &b);
    ASSERT_OK(VipCreateCQ(first, 1, &cq));
    ASSERT_EQ(VipCreateVi(b.nic, &b.attributes, cq, NULL, &vi), VIP_INVALID_PARAMETER);

    /* Both handles listen on one discriminator, and the listener stays open after the first is closed. */
    ASSERT_EQ(VipConnectWait(first, &b.address.net, 0, &client.net, &remote_attributes, &request), VIP_TIMEOUT);
    ASSERT_EQ(VipConnectWait(b.nic, &b.address.net, 0, &client.net, &remote_attributes, &request), VIP_TIMEOUT);
    ASSERT_OK(VipCloseNic(first));
    ASSERT_OK(VipNSInit(a.nic, NULL));
    ASSERT_OK(VipNSGetHostByName(a.nic, "nic1", &server.net, 0));
    pthread_create(&thread, NULL, request_connection, &server.net);
    ASSERT_OK(VipConnectWait(b.nic, &b.address.net, TIMEOUT_MS, &client.net, &remote_attributes, &request));
    ASSERT_OK(VipConnectAccept(request, b.vi));
    pthread_join(thread, NULL);
}

static void check_error_owner(VIP_PVOID nic, VIP_ERROR_DESCRIPTOR *error)
{
    ASSERT_EQ(nic == b.nic && error->NicHandle == b.nic && error->ViHandle == b.vi, 1);
    sem_post(&handler_semaphore);
}

static void errors_reach_only_the_handle_that_owns_the_vi(void)
{
    VIP_NIC_HANDLE other;
    ASSERT_OK(VipOpenNic("nic1", &other));
    ASSERT_OK(VipErrorCallback(other, other, check_error_owner));
    ASSERT_OK(VipErrorCallback(b.nic, b.nic, check_error_owner));
    for (int round = 0; round < 10; round++) {
        connect_vis();
        ASSERT_OK(VipDisconnect(a.vi));
        wait_for_handler();
        ASSERT_OK(VipDisconnect(b.vi));
    }
    ASSERT_OK(VipCloseNic(other));
}

/* The target polls its memory and makes no call. */
static void last_word_of_an_rdma_write_is_visible_last(void)
{
    volatile long *target = (volatile long *)b.data;
    long sequence = 0;
    connect_vis();
    for (size_t word_count = 40; word_count <= DATA_LEN / sizeof(long); word_count *= 5) {
        for (int round = 0; round < 50; round++) {
            sequence++;
            for (size_t index = 0; index < word_count; index++)
                ((long *)a.data)[index] = sequence;
            ASSERT_OK(VipPostSend(a.vi, build_rdma(VIP_CONTROL_OP_RDMAWRITE, 0, word_count * sizeof(long)), a.region));
            for (long poll_count = 1; target[word_count - 1] != sequence; poll_count++)
                if (poll_count % 10000 == 0)
                    sched_yield();
            for (size_t index = 0; index < word_count; index++)
                ASSERT_EQ(target[index], sequence);
            ASSERT_OK(VipSendWait(a.vi, TIMEOUT_MS, &completed));
        }
    }
}

static void close_in_forked_child_keeps_parent_connected(void)
{
    int status;
    connect_vis();
    if (fork() == 0)
        _exit(VipCloseNic(a.nic) | VipCloseNic(b.nic));
    wait(&status);
    ASSERT_EQ(status, 0);
    ASSERT_OK(VipPostRecv(b.vi, build_message(&b, 0, 8), b.region));
    ASSERT_OK(VipPostSend(a.vi, build_message(&a, 0, 8), a.region));
    ASSERT_OK(VipRecvWait(b.vi, TIMEOUT_MS, &completed));
}

static void invalid_peer_timeout_is_rejected(void)
{
    VIP_NIC_HANDLE nic;
    for (char **value = (char *[]){"soon", "-1", "0", NULL}; *value; value++) {
        setenv("LANAI_PEER_TIMEOUT", *value, 1);
        ASSERT_EQ(VipOpenNic("nic2", &nic), VIP_INVALID_PARAMETER);
    }
    setenv("LANAI_PEER_TIMEOUT", "900", 1);
    ASSERT_OK(VipOpenNic("nic2", &nic));
    ASSERT_OK(VipCloseNic(nic));
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        CASE(device_names_of_other_providers_open_the_same_nics),
        CASE(host_name_resolves_into_a_zeroed_address),
        CASE(null_ptag_selects_first_tag),
        CASE(second_handle_accepts_clients_of_the_nic),
        CASE(errors_reach_only_the_handle_that_owns_the_vi),
        CASE(last_word_of_an_rdma_write_is_visible_last),
        CASE(close_in_forked_child_keeps_parent_connected),
        CASE(invalid_peer_timeout_is_rejected),
    };
    return run_case(cases, sizeof cases / sizeof *cases, argc, argv);
}
