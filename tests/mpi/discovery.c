/* The results of fi_getinfo, and the properties of the objects that are opened from them. Needs four NICs. */
#include "fixture.h"
#include <rdma/fi_atomic.h>

enum { NIC_COUNT = 4 };

static struct endpoint a, b;

static struct fi_info *query_source(const char *device, const unsigned char *mac, const char *service)
{
    struct fi_info *hints = create_hints(device), *info = NULL;
    char node[3 * MAC_LEN];
    sprintf(node, "%02x:%02x:%02x:%02x:%02x:%02x", mac[0], mac[1], mac[2], mac[3], mac[4], mac[5]);
    int result = fi_getinfo(fi_version(), node, service, FI_SOURCE, hints, &info);
    ASSERT_EQ(result, info ? 0 : -FI_ENODATA);
    fi_freeinfo(hints);
    return info;
}

/* Checks that the list `info` has one entry, for the domain `name`. Returns `info`. */
static struct fi_info *expect_only_domain(struct fi_info *info, const char *name)
{
    ASSERT_EQ(info && !info->next, 1);
    ASSERT_OK(strcmp(info->domain_attr->name, name));
    return info;
}

static void getinfo_lists_every_nic_in_order(void)
{
    struct fi_info *list = query_info(create_hints(NULL));
    int count = 0;
    for (struct fi_info *info = list; info; info = info->next)
        ASSERT_EQ(atoi(info->domain_attr->name + strlen("nic")), count++);
    ASSERT_EQ(count, NIC_COUNT);
    fi_freeinfo(list);

    setenv("FI_LANAI_DEVICE", "nic999,nic2", 1);
    fi_freeinfo(expect_only_domain(query_info(create_hints(NULL)), "nic2"));
    unsetenv("FI_LANAI_DEVICE");
}

static void getinfo_lists_only_the_nic_of_the_local_rank(void)
{
    setenv("MPI_LOCALRANKID", "6", 1);
    fi_freeinfo(expect_only_domain(query_info(create_hints(NULL)), "nic2"));
    fi_freeinfo(expect_only_domain(query_info(create_hints("nic1")), "nic1"));
    unsetenv("MPI_LOCALRANKID");
}

static void source_address_selects_nic_and_port(void)
{
    open_endpoint(&a, "nic2");
    open_from_info(&b, expect_only_domain(query_source(NULL, a.address, "77"), "nic2"));
    ASSERT_OK(memcmp(b.address, a.address, MAC_LEN));
    ASSERT_EQ(b.address[6] << 8 | b.address[7], 77);
    close_endpoint(&b);

    /* The next NIC, which this process has not opened. Each NIC has 16 addresses. */
    unsigned char mac[MAC_LEN];
    memcpy(mac, a.address, MAC_LEN);
    mac[5] += 16;
    open_from_info(&b, expect_only_domain(query_source(NULL, mac, NULL), "nic3"));
    ASSERT_OK(memcmp(b.address, mac, MAC_LEN));
    close_endpoint(&b);
    close_endpoint(&a);
}

static void source_address_of_no_nic_or_another_nic_is_rejected(void)
{
    struct fid_ep *ep;
    open_endpoint(&a, "nic0");
    open_endpoint(&b, "nic1");
    ASSERT_EQ(query_source(NULL, (unsigned char[]){2, 0, 0, 0, 0, 1}, NULL), NULL);
    ASSERT_EQ(query_source("nic1", a.address, NULL), NULL);
    struct fi_info *info = query_source(NULL, a.address, NULL);
    ASSERT_EQ(fi_endpoint(b.domain, info, &ep, NULL), -FI_EADDRNOTAVAIL);
    fi_freeinfo(info);
    close_endpoint(&b);
    close_endpoint(&a);
}

static void two_names_of_a_nic_give_one_address(void)
{
    char socket_path[4096];
    snprintf(socket_path, sizeof socket_path, "%s/./nic1.sock", getenv("LANAI_DIR"));
    open_endpoint(&a, "nic1");
    open_endpoint(&b, socket_path);
    ASSERT_OK(memcmp(a.address, b.address, MAC_LEN));
    close_endpoint(&b);
    close_endpoint(&a);
}

static void open_domain_in_hints_restricts_the_list(void)
{
    struct fi_info *hints = create_hints(NULL);
    open_endpoint(&a, "nic3");
    hints->domain_attr->domain = a.domain;
    fi_freeinfo(expect_only_domain(query_info(hints), "nic3"));
    close_endpoint(&a);
}

static void hints_are_satisfied_or_rejected(void)
{
    struct fi_info *hints, *info;
#define QUERY_WITH(assignment) (hints = create_hints("nic0"), hints->assignment, query_info(hints))
    ASSERT_EQ(QUERY_WITH(domain_attr->mr_mode = 0), NULL);
    ASSERT_EQ(QUERY_WITH(domain_attr->mr_key_size = 9), NULL);
    ASSERT_EQ(QUERY_WITH(domain_attr->cq_cnt = 1 << 20), NULL);
    ASSERT_EQ(QUERY_WITH(tx_attr->tclass = FI_TC_NETWORK_CTRL + 1), NULL);
    ASSERT_EQ(QUERY_WITH(tx_attr->op_flags = FI_MATCH_COMPLETE), NULL);
    open_from_info(&a, QUERY_WITH(tx_attr->tclass = fi_tc_dscp_set(46)));
    close_endpoint(&a);

    hints = create_hints("nic0");
    hints->caps = FI_MSG;
    hints->rx_attr->caps = FI_MSG | FI_RECV | FI_SOURCE;
    hints->tx_attr->size = hints->rx_attr->size = 1 << 20;
    info = query_info(hints);
    ASSERT_EQ(info != NULL, 1);
    ASSERT_EQ(info->caps & (FI_SEND | FI_SOURCE | FI_RMA), FI_SEND | FI_SOURCE);
    ASSERT_EQ(info->rx_attr->caps, FI_MSG | FI_RECV | FI_SOURCE);
    ASSERT_EQ(info->tx_attr->size >= 1 << 20 && info->rx_attr->size >= 1 << 20, 1);
    fi_freeinfo(info);
}

static void unsupported_arguments_are_rejected(void)
{
    struct fid_av *av;
    struct fid_mr *region;
    struct fid_domain *domain;
    open_endpoint(&a, "nic0");
    insert_peer(&a, a.address);
    ASSERT_EQ(fi_av_open(a.domain, &(struct fi_av_attr){.type = 9}, &av, NULL), -FI_EINVAL);
    ASSERT_EQ(fi_av_remove(a.av, &a.peer, 1, FI_MORE), -FI_EBADFLAGS);
    ASSERT_EQ(fi_mr_reg(a.domain, a.data, DATA_LEN, FI_REMOTE_WRITE, 8, 0, 0, &region, NULL), -FI_EINVAL);

    struct fi_info *info = query_info(create_hints("nic0"));
    setenv("FI_LANAI_PEER_TIMEOUT", "soon", 1);
    ASSERT_EQ(fi_domain(a.fabric, info, &domain, NULL), -FI_EINVAL);
    unsetenv("FI_LANAI_PEER_TIMEOUT");
    info->caps |= FI_ATOMIC;
    ASSERT_EQ(fi_domain(a.fabric, info, &domain, NULL), -FI_EINVAL);
    fi_freeinfo(info);
    close_endpoint(&a);
}

static void unsupported_functions_return_errors(void)
{
    open_endpoint(&a, "nic0");
    ASSERT_EQ(fi_cntr_open(a.domain, &(struct fi_cntr_attr){0}, &(struct fid_cntr *){NULL}, NULL), -FI_ENOSYS);
    ASSERT_EQ(fi_atomic(a.ep, a.data, 1, NULL, 0, 0, 0, FI_INT8, FI_SUM, NULL), -FI_ENOSYS);
    ASSERT_EQ(fi_setopt(&a.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, a.data, 8), -FI_ENOPROTOOPT);
    close_endpoint(&a);
}

static void event_queue_keeps_event_after_peek_or_short_read(void)
{
    struct fid_eq *eq;
    uint32_t kind;
    open_endpoint(&a, "nic0");
    ASSERT_OK(fi_eq_open(a.fabric, &(struct fi_eq_attr){.flags = FI_WRITE}, &eq, NULL));
    ASSERT_EQ(fi_eq_write(eq, 7, "event", 6, 0), 6);
    ASSERT_EQ(fi_eq_read(eq, &kind, a.data, 5, 0), -FI_ETOOSMALL);
    ASSERT_EQ(fi_eq_read(eq, &kind, a.data, 6, FI_PEEK), 6);
    ASSERT_EQ(fi_eq_read(eq, &kind, b.data, 6, 0), 6);
    ASSERT_EQ(kind == 7 && strcmp(a.data, "event") == 0 && strcmp(b.data, "event") == 0, 1);
    ASSERT_EQ(fi_eq_read(eq, &kind, a.data, 6, 0), -FI_EAGAIN);
    ASSERT_EQ(fi_eq_readerr(eq, &(struct fi_eq_err_entry){0}, 0), -FI_EAGAIN);
    ASSERT_OK(fi_close(&eq->fid));
    close_endpoint(&a);
}

static void endpoint_without_remote_caps_is_no_rma_target(void)
{
    struct fi_info *hints = create_hints("nic1");
    hints->caps = FI_RMA | FI_READ | FI_WRITE;
    open_from_info(&b, query_info(hints));
    open_endpoint(&a, "nic0");
    insert_peer(&a, b.address);
    struct fid_mr *region = register_region(&b, b.data, DATA_LEN);
    ASSERT_OK(fi_write(a.ep, "x", 1, NULL, a.peer, 0, fi_mr_key(region), &a));
    expect_error(&a, &a, FI_EACCES);
    ASSERT_EQ(b.data[0], 0);
    ASSERT_OK(fi_close(&region->fid));
    close_endpoint(&b);
    close_endpoint(&a);
}

int main(void)
{
    alarm(120);
    RUN(getinfo_lists_every_nic_in_order);
    RUN(getinfo_lists_only_the_nic_of_the_local_rank);
    RUN(source_address_selects_nic_and_port);
    RUN(source_address_of_no_nic_or_another_nic_is_rejected);
    RUN(two_names_of_a_nic_give_one_address);
    RUN(open_domain_in_hints_restricts_the_list);
    RUN(hints_are_satisfied_or_rejected);
    RUN(unsupported_arguments_are_rejected);
    RUN(endpoint_without_remote_caps_is_no_rma_target);
    RUN(unsupported_functions_return_errors);
    RUN(event_queue_keeps_event_after_peek_or_short_read);
    return 0;
}
