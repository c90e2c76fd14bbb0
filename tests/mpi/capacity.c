/* More operations than the advertised queue sizes, and transfers above 1 GiB. */
#include "fixture.h"

enum { OPERATION_COUNT = 70000, RENDEZVOUS_LEN = 8200 };

static struct endpoint a, b;

static void drain_completions(struct endpoint *endpoint, long count)
{
    struct fi_cq_tagged_entry entries[64];
    while (count > 0) {
        long read_count = fi_cq_sread(endpoint->cq, entries, COUNT_OF(entries), NULL, TIMEOUT_MS);
        ASSERT_EQ(read_count > 0, 1);
        count -= read_count;
    }
}

static void unmatched_sends_do_not_block_a_later_one(void)
{
    enum { SEND_COUNT = 20000 };
    for (long tag = 0; tag < SEND_COUNT; tag++)
        ASSERT_OK(fi_tsend(a.ep, a.data, RENDEZVOUS_LEN, NULL, a.peer, tag, NULL));
    ASSERT_OK(fi_send(a.ep, a.data, 1, NULL, a.peer, &a));
    ASSERT_OK(fi_recv(b.ep, b.data, 1, NULL, b.peer, &b));
    expect_completion(&b, &b, FI_MSG | FI_RECV);
    expect_completion(&a, &a, FI_MSG | FI_SEND);

    char *buffers = malloc((size_t)SEND_COUNT * RENDEZVOUS_LEN);
    for (long tag = SEND_COUNT - 1; tag >= 0; tag--)
        ASSERT_OK(fi_trecv(b.ep, buffers + tag * RENDEZVOUS_LEN, RENDEZVOUS_LEN, NULL, b.peer, tag, 0, NULL));
    drain_completions(&b, SEND_COUNT);
    drain_completions(&a, SEND_COUNT);
    for (long tag = 0; tag < SEND_COUNT; tag++)
        ASSERT_OK(memcmp(buffers + tag * RENDEZVOUS_LEN, a.data, RENDEZVOUS_LEN));
    free(buffers);
}

static void receives_beyond_the_queue_size_are_posted_and_cancelled(void)
{
    for (long index = 0; index < OPERATION_COUNT; index++)
        ASSERT_OK(fi_trecv(b.ep, b.data + index, 1, NULL, b.peer, index, 0, b.data + index));
    for (long index = OPERATION_COUNT - 1; index >= 0; index--) {
        ASSERT_OK(fi_cancel(&b.ep->fid, b.data + index));
        ASSERT_EQ(expect_error(&b, b.data + index, FI_ECANCELED).tag, index);
    }
}

static void transfers_above_one_gibibyte_are_complete(void)
{
    const size_t len = (1UL << 30) + 4099, stride = 1 << 20;
    char *source = calloc(len, 1), *target = calloc(len, 1);
    for (size_t offset = 0; offset < len; offset += stride)
        memcpy(source + offset, &offset, sizeof offset);
    source[len - 1] = 1;
    ASSERT_OK(fi_recv(b.ep, target, len, NULL, b.peer, &b));
    ASSERT_OK(fi_send(a.ep, source, len, NULL, a.peer, &a));
    ASSERT_EQ(expect_completion(&b, &b, FI_MSG | FI_RECV).len, len);
    expect_completion(&a, &a, FI_MSG | FI_SEND);
    ASSERT_OK(memcmp(target, source, len));

    struct fid_mr *region = register_region(&b, target, len);
    ASSERT_OK(fi_writedata(a.ep, source + 1, len - 1, NULL, 3, a.peer, 0, fi_mr_key(region), &a));
    ASSERT_EQ(expect_completion(&b, NULL, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA).len, len - 1);
    ASSERT_OK(memcmp(target, source + 1, len - 1));
    expect_completion(&a, &a, FI_RMA | FI_WRITE);
    ASSERT_OK(fi_close(&region->fid));
    free(source);
    free(target);
}

int main(void)
{
    alarm(240);
    for (size_t index = 0; index < DATA_LEN; index++)
        a.data[index] = index % 251;
    open_pair(&a, &b);
    RUN(unmatched_sends_do_not_block_a_later_one);
    RUN(receives_beyond_the_queue_size_are_posted_and_cancelled);
    RUN(transfers_above_one_gibibyte_are_complete);
    close_endpoint(&a);
    close_endpoint(&b);
    return 0;
}
