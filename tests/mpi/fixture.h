/* Endpoints and assertions for the tests of the libfabric provider. */
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define ASSERT_EQ(actual, expected) assert_equal((long)(actual), (long)(expected), #actual, __FILE__, __LINE__)
#define ASSERT_OK(call) ASSERT_EQ(call, 0)
#define RUN(test) (fprintf(stderr, "%s\n", #test), test())
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

enum { TIMEOUT_MS = 60000, DATA_LEN = 300000, ADDRESS_LEN = 8, MAC_LEN = 6 };

struct endpoint {
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    unsigned char address[ADDRESS_LEN];
    fi_addr_t peer;
    char data[DATA_LEN];
};

static inline void assert_equal(long actual, long expected, const char *expression, const char *file, int line)
{
    if (actual != expected) {
        fprintf(stderr, "%s:%d: %s is %ld; expected %ld\n", file, line, expression, actual, expected);
        exit(1);
    }
}

/* `device` may be NULL. */
static inline struct fi_info *create_hints(const char *device)
{
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_SOURCE | FI_DIRECTED_RECV;
    hints->domain_attr->name = device ? strdup(device) : NULL;
    hints->domain_attr->mr_mode = FI_MR_PROV_KEY;
    return hints;
}

/* Frees `hints`. Returns NULL if they cannot be satisfied. */
static inline struct fi_info *query_info(struct fi_info *hints)
{
    struct fi_info *info = NULL;
    int result = fi_getinfo(fi_version(), NULL, NULL, 0, hints, &info);
    ASSERT_EQ(result, info ? 0 : -FI_ENODATA);
    fi_freeinfo(hints);
    return info;
}

/* Frees `info`. */
static inline void open_from_info(struct endpoint *endpoint, struct fi_info *info)
{
    struct fi_cq_attr cq = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
    ASSERT_EQ(info != NULL, 1);
    ASSERT_OK(fi_fabric(info->fabric_attr, &endpoint->fabric, NULL));
    ASSERT_OK(fi_domain(endpoint->fabric, info, &endpoint->domain, NULL));
    ASSERT_OK(fi_av_open(endpoint->domain, &(struct fi_av_attr){0}, &endpoint->av, NULL));
    ASSERT_OK(fi_cq_open(endpoint->domain, &cq, &endpoint->cq, NULL));
    ASSERT_OK(fi_endpoint(endpoint->domain, info, &endpoint->ep, &endpoint->ep));
    ASSERT_EQ(fi_inject(endpoint->ep, "", 0, 0), -FI_EOPBADSTATE);
    ASSERT_OK(fi_ep_bind(endpoint->ep, &endpoint->av->fid, 0));
    ASSERT_EQ(fi_enable(endpoint->ep), -FI_ENOCQ);
    ASSERT_OK(fi_ep_bind(endpoint->ep, &endpoint->cq->fid, FI_TRANSMIT | FI_RECV));
    ASSERT_OK(fi_enable(endpoint->ep));
    ASSERT_OK(fi_getname(&endpoint->ep->fid, endpoint->address, &(size_t){ADDRESS_LEN}));
    fi_freeinfo(info);
}

static inline void open_endpoint(struct endpoint *endpoint, const char *device)
{
    open_from_info(endpoint, query_info(create_hints(device)));
}

static inline void insert_peer(struct endpoint *endpoint, const unsigned char *address)
{
    ASSERT_EQ(fi_av_insert(endpoint->av, address, 1, &endpoint->peer, 0, NULL), 1);
}

static inline void open_pair(struct endpoint *first, struct endpoint *second)
{
    open_endpoint(first, "nic0");
    open_endpoint(second, "nic1");
    insert_peer(first, second->address);
    insert_peer(second, first->address);
}

static inline void close_endpoint(struct endpoint *endpoint)
{
    ASSERT_EQ(fi_close(&endpoint->cq->fid), -FI_EBUSY);
    ASSERT_OK(fi_close(&endpoint->ep->fid));
    ASSERT_OK(fi_close(&endpoint->cq->fid));
    ASSERT_OK(fi_close(&endpoint->av->fid));
    ASSERT_OK(fi_close(&endpoint->domain->fid));
    ASSERT_OK(fi_close(&endpoint->fabric->fid));
}

static inline struct fid_mr *register_region(struct endpoint *endpoint, void *start, size_t len)
{
    struct fid_mr *region;
    ASSERT_OK(fi_mr_reg(endpoint->domain, start, len, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
    return region;
}

static inline struct fi_cq_tagged_entry expect_completion(struct endpoint *endpoint, void *context, uint64_t flags)
{
    struct fi_cq_tagged_entry entry;
    fi_addr_t source;
    ASSERT_EQ(fi_cq_sreadfrom(endpoint->cq, &entry, 1, &source, NULL, TIMEOUT_MS), 1);
    ASSERT_EQ(entry.op_context, context);
    ASSERT_EQ(entry.flags, flags);
    if (flags & FI_RECV)
        ASSERT_EQ(source, endpoint->peer);
    return entry;
}

static inline struct fi_cq_err_entry expect_error(struct endpoint *endpoint, void *context, int error)
{
    struct fi_cq_err_entry entry = {0};
    ASSERT_EQ(fi_cq_sread(endpoint->cq, &entry, 1, NULL, TIMEOUT_MS), -FI_EAVAIL);
    ASSERT_EQ(fi_cq_readerr(endpoint->cq, &entry, 0), 1);
    ASSERT_EQ(entry.op_context, context);
    ASSERT_EQ(entry.err, error);
    return entry;
}

static inline void expect_no_entry(struct endpoint *endpoint)
{
    ASSERT_EQ(fi_cq_sread(endpoint->cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, 20), -FI_EAGAIN);
}
