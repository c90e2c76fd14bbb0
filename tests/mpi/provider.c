/* The features that libfabric programs other than MPI use: I/O vectors, RMA, error entries and blocking reads. */
#include "fixture.h"
#include <pthread.h>
#include <stdatomic.h>

enum { SEND_DEPTH = 16384 };

static struct endpoint a, b;

static void messages_are_gathered_scattered_truncated_and_cancelled(void)
{
    struct iovec source_iov[] = {{a.data + 50, DATA_LEN - 50}, {a.data, 50}};
    struct iovec destination_iov[] = {{b.data, 9}, {b.data + 9, DATA_LEN - 9}};
    ASSERT_OK(fi_trecv(b.ep, b.data, 4, NULL, b.peer, 0x10, 0xf, &a));
    ASSERT_OK(fi_recvv(b.ep, destination_iov, NULL, 2, FI_ADDR_UNSPEC, &b));
    ASSERT_OK(fi_sendv(a.ep, source_iov, NULL, 2, a.peer, &a));
    ASSERT_EQ(expect_completion(&b, &b, FI_MSG | FI_RECV).len, DATA_LEN);
    expect_completion(&a, &a, FI_MSG | FI_SEND);
    ASSERT_OK(memcmp(b.data, a.data + 50, DATA_LEN - 50) | memcmp(b.data + DATA_LEN - 50, a.data, 50));

    ASSERT_OK(fi_tinjectdata(a.ep, "ten bytes", 10, 1ULL << 63, a.peer, 0x17));
    struct fi_cq_err_entry truncated = expect_error(&b, &a, FI_ETRUNC);
    ASSERT_EQ(truncated.len == 4 && truncated.olen == 6 && truncated.tag == 0x17 && truncated.data == 1ULL << 63, 1);

    ASSERT_OK(fi_recv(b.ep, b.data, 4, NULL, b.peer, &b));
    ASSERT_OK(fi_cancel(&b.ep->fid, &b));
    expect_error(&b, &b, FI_ECANCELED);
    ASSERT_EQ(fi_send(a.ep, a.data, 1, NULL, 99, NULL), -FI_EINVAL);
    ASSERT_EQ(fi_inject(a.ep, a.data, DATA_LEN, a.peer), -FI_EMSGSIZE);
}

static void claimed_message_is_discarded(void)
{
    struct fi_context context;
    struct fi_msg_tagged peek = {.addr = FI_ADDR_UNSPEC, .tag = 5, .context = &context};
    ASSERT_OK(fi_trecvmsg(b.ep, &peek, FI_PEEK));
    expect_error(&b, &context, FI_ENOMSG);

    ASSERT_OK(fi_tsend(a.ep, a.data, DATA_LEN, NULL, a.peer, 5, &a));
    ASSERT_OK(fi_inject(a.ep, "", 0, a.peer));
    ASSERT_OK(fi_recv(b.ep, NULL, 0, NULL, b.peer, &b));
    expect_completion(&b, &b, FI_MSG | FI_RECV);
    ASSERT_OK(fi_trecvmsg(b.ep, &peek, FI_PEEK | FI_CLAIM));
    ASSERT_EQ(expect_completion(&b, &context, FI_TAGGED | FI_RECV).len, DATA_LEN);
    ASSERT_OK(fi_trecvmsg(b.ep, &peek, FI_CLAIM | FI_DISCARD));
    expect_completion(&b, &context, FI_TAGGED | FI_RECV);
    expect_completion(&a, &a, FI_TAGGED | FI_SEND);
}

static void rma_transfers_data_within_region_bounds(void)
{
    struct fid_mr *region;
    struct fi_cq_tagged_entry entry;
    memset(b.data, 0, DATA_LEN);
    ASSERT_OK(fi_mr_reg(b.domain, b.data, DATA_LEN, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
    ASSERT_OK(fi_writedata(a.ep, a.data, DATA_LEN - 7, NULL, 42, a.peer, 7, fi_mr_key(region), &a));
    ASSERT_EQ(expect_completion(&b, NULL, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA).data, 42);
    ASSERT_OK(memcmp(b.data + 7, a.data, DATA_LEN - 7));
    expect_completion(&a, &a, FI_RMA | FI_WRITE);

    ASSERT_OK(fi_read(a.ep, a.data, DATA_LEN, NULL, a.peer, 0, fi_mr_key(region), &a));
    expect_completion(&a, &a, FI_RMA | FI_READ);
    ASSERT_OK(memcmp(b.data, a.data, DATA_LEN));

    ASSERT_OK(fi_writedata(a.ep, "outside", 8, NULL, 43, a.peer, DATA_LEN - 4, fi_mr_key(region), &a));
    expect_error(&a, &a, FI_EACCES);
    ASSERT_OK(memcmp(b.data, a.data, DATA_LEN));
    ASSERT_EQ(fi_cq_sread(b.cq, &entry, 1, NULL, 20), -FI_EAGAIN);
    ASSERT_OK(fi_close(&region->fid));
}

/* Retries a post while it returns FI_EAGAIN, without reading a completion queue. */
#define RETRY_WHILE_EAGAIN(call)                                        \
    do {                                                                \
        long result, retry_count = TIMEOUT_MS;                          \
        while ((result = (call)) == -FI_EAGAIN && retry_count--)        \
            usleep(1000);                                               \
        assert_equal(result, 0, #call, __FILE__, __LINE__);             \
    } while (0)

/* Progress is automatic, so a program that requests no completions need not read its queue. */
static void injected_writes_progress_without_cq_reads(void)
{
    struct fid_mr *region;
    ASSERT_OK(fi_mr_reg(b.domain, b.data, DATA_LEN, FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
    for (int index = 0; index < 2 * SEND_DEPTH; index++)
        RETRY_WHILE_EAGAIN(fi_inject_write(a.ep, a.data + index, 1, a.peer, index, fi_mr_key(region)));
    RETRY_WHILE_EAGAIN(fi_write(a.ep, a.data, 1, NULL, a.peer, 0, fi_mr_key(region), &a));
    expect_completion(&a, &a, FI_RMA | FI_WRITE);
    ASSERT_OK(memcmp(b.data, a.data, 2 * SEND_DEPTH));
    ASSERT_OK(fi_close(&region->fid));
}

static void unread_completions_apply_backpressure(void)
{
    struct fid_mr *region;
    int posted_count = 0;
    ASSERT_OK(fi_mr_reg(b.domain, b.data, DATA_LEN, FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
    for (int rejection_count = 0; rejection_count < 200;) {
        if (fi_write(a.ep, a.data, 1, NULL, a.peer, 0, fi_mr_key(region), &a) == 0) {
            posted_count++;
        } else {
            rejection_count++;
            usleep(1000);
        }
        ASSERT_EQ(posted_count <= 3 * SEND_DEPTH, 1);
    }
    while (posted_count--)
        expect_completion(&a, &a, FI_RMA | FI_WRITE);
    ASSERT_OK(fi_close(&region->fid));
}

static void invalid_arguments_are_rejected(void)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    const char *invalid_names[] = {"eth0", "nic999", "nic0.1", "./absent.sock"};
    for (size_t index = 0; index < sizeof invalid_names / sizeof *invalid_names; index++) {
        free(hints->domain_attr->name);
        hints->domain_attr->name = strdup(invalid_names[index]);
        ASSERT_EQ(fi_getinfo(fi_version(), NULL, NULL, 0, hints, &info), -FI_ENODATA);
    }
    fi_freeinfo(hints);

    struct fid_mr *region;
    struct fi_mr_attr attr_with_auth_key = {
        .mr_iov = &(struct iovec){b.data, DATA_LEN},
        .iov_count = 1,
        .access = FI_REMOTE_WRITE,
        .auth_key = (uint8_t *)"key",
        .auth_key_size = 3,
    };
    ASSERT_EQ(fi_mr_regattr(b.domain, &attr_with_auth_key, 0, &region), -FI_EINVAL);
    ASSERT_EQ(fi_trecvmsg(b.ep, &(struct fi_msg_tagged){.addr = FI_ADDR_UNSPEC}, FI_PEEK | FI_CLAIM), -FI_EINVAL);

    int error = 0;
    ASSERT_EQ(fi_av_insertsvc(b.av, "no MAC address", "1", NULL, FI_SYNC_ERR, &error), 0);
    ASSERT_EQ(error, FI_EADDRNOTAVAIL);
}

/* A peer that was inserted twice is still reported as the source after its first entry is removed. */
static void duplicate_address_stays_source_after_removal(void)
{
    fi_addr_t first = b.peer;
    insert_peer(&b, a.address);
    ASSERT_OK(fi_av_remove(b.av, &first, 1, 0));
    ASSERT_OK(fi_inject(a.ep, "", 0, a.peer));
    ASSERT_OK(fi_recv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, &b));
    expect_completion(&b, &b, FI_MSG | FI_RECV);
}

static atomic_int blocked_count;

static void *wait_for_signal(void *unused)
{
    struct fi_cq_tagged_entry entry;
    blocked_count++;
    ASSERT_EQ(fi_cq_sread(a.cq, &entry, 1, NULL, -1), -FI_EAGAIN);
    return unused;
}

/* One fi_cq_signal interrupts all blocked reads, or the next read if none is blocked. */
static void cq_signal_interrupts_blocked_reads(void)
{
    pthread_t waiters[3];
    for (int index = 0; index < 3; index++)
        pthread_create(&waiters[index], NULL, wait_for_signal, NULL);
    while (blocked_count < 3)
        usleep(1000);
    sleep(1);
    ASSERT_OK(fi_cq_signal(a.cq));
    for (int index = 0; index < 3; index++)
        pthread_join(waiters[index], NULL);
    ASSERT_OK(fi_cq_signal(a.cq));
    wait_for_signal(NULL);
}

/* Any argument skips the two tests that fill the transmit queue. */
int main(int argc, char **argv)
{
    (void)argv;
    alarm(120);
    for (size_t index = 0; index < DATA_LEN; index++)
        a.data[index] = index % 251;
    open_pair(&a, &b);
    RUN(messages_are_gathered_scattered_truncated_and_cancelled);
    RUN(claimed_message_is_discarded);
    RUN(rma_transfers_data_within_region_bounds);
    if (argc == 1) {
        RUN(injected_writes_progress_without_cq_reads);
        RUN(unread_completions_apply_backpressure);
    }
    RUN(invalid_arguments_are_rejected);
    RUN(duplicate_address_stays_source_after_removal);
    RUN(cq_signal_interrupts_blocked_reads);

    ASSERT_OK(fi_recv(a.ep, a.data, 1, NULL, a.peer, &a));
    close_endpoint(&b);
    expect_error(&a, &a, FI_ECONNRESET);
    ASSERT_OK(fi_inject(a.ep, "lost", 4, a.peer));
    ASSERT_EQ(expect_error(&a, &a.ep, FI_ECONNRESET).flags, FI_SEND);
    close_endpoint(&a);
    return 0;
}
