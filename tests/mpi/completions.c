/* The timing and the guarantees of completions and error entries. */
#include "fixture.h"
#include <signal.h>
#include <sys/time.h>

enum { ROUND_COUNT = 10, EAGER_LEN = 8192 };

static const size_t LENGTHS[] = {8, EAGER_LEN, EAGER_LEN + 1, DATA_LEN};
static struct endpoint a, b;

static void readerr_finds_a_cancelled_receive_without_a_read(void)
{
    struct fi_cq_err_entry entry = {0};
    ASSERT_OK(fi_recv(b.ep, b.data, 1, NULL, b.peer, &a));
    ASSERT_OK(fi_trecv(b.ep, b.data, 1, NULL, b.peer, 1, 0, &b));
    struct fi_msg message = {&(struct iovec){a.data, 1}, NULL, 1, a.peer, &a, 0};
    ASSERT_OK(fi_sendmsg(a.ep, &message, FI_DELIVERY_COMPLETE));
    expect_completion(&a, &a, FI_MSG | FI_SEND);

    /* The error entry is queued after the completion of the first receive. */
    ASSERT_OK(fi_cancel(&b.ep->fid, &b));
    ASSERT_EQ(fi_cq_readerr(b.cq, &entry, 0), 1);
    ASSERT_EQ(entry.op_context == &b && entry.err == FI_ECANCELED, 1);
    ASSERT_EQ(fi_cq_readerr(b.cq, &entry, 0), -FI_EAGAIN);
    expect_completion(&b, &a, FI_MSG | FI_RECV);
}

static void receives_accept_completion_levels_and_remote_data(void)
{
    const uint64_t flags[] = {FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_REMOTE_CQ_DATA};
    for (size_t index = 0; index < COUNT_OF(flags); index++) {
        struct fi_msg message = {&(struct iovec){b.data, 1}, NULL, 1, b.peer, &b, 0};
        ASSERT_OK(fi_recvmsg(b.ep, &message, flags[index]));
        ASSERT_OK(fi_inject(a.ep, "x", 1, a.peer));
        expect_completion(&b, &b, FI_MSG | FI_RECV);
        ASSERT_OK(fi_trecvmsg(b.ep, &(struct fi_msg_tagged){.addr = b.peer, .context = &b}, FI_PEEK | flags[index]));
        expect_error(&b, &b, FI_ENOMSG);
    }
}

static void no_context_tag_or_data_value_is_reserved(void)
{
    for (uint64_t value = UINT64_MAX - 2; value != 2; value++) {
        ASSERT_OK(fi_trecv(b.ep, b.data, 1, NULL, b.peer, value, 0, (void *)value));
        ASSERT_OK(fi_tsenddata(a.ep, a.data, 1, NULL, value, a.peer, value, (void *)value));
        struct fi_cq_tagged_entry entry = expect_completion(&b, (void *)value, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
        ASSERT_EQ(entry.tag == value && entry.data == value, 1);
        expect_completion(&a, (void *)value, FI_TAGGED | FI_SEND);
    }
}

static void second_claim_with_one_context_loses_no_message(void)
{
    struct fi_context context;
    struct fi_msg_tagged message = {&(struct iovec){b.data, 1}, NULL, 1, b.peer, 5, 0, &context, 0};
    ASSERT_OK(fi_tinject(a.ep, "1", 1, a.peer, 5));
    ASSERT_OK(fi_tinject(a.ep, "2", 1, a.peer, 5));
    ASSERT_OK(fi_inject(a.ep, "", 0, a.peer));
    ASSERT_OK(fi_recv(b.ep, NULL, 0, NULL, b.peer, &b));
    expect_completion(&b, &b, FI_MSG | FI_RECV);
    for (char expected = '1'; expected <= '2'; expected++) {
        ASSERT_OK(fi_trecvmsg(b.ep, &message, FI_PEEK | FI_CLAIM));
        expect_completion(&b, &context, FI_TAGGED | FI_RECV);
        ASSERT_EQ(fi_trecvmsg(b.ep, &message, FI_PEEK | FI_CLAIM), -FI_EINVAL);
        ASSERT_OK(fi_trecvmsg(b.ep, &message, FI_CLAIM));
        expect_completion(&b, &context, FI_TAGGED | FI_RECV);
        ASSERT_EQ(b.data[0], expected);
    }
}

/* The receiver makes no call between its post and the comparison. */
static void delivery_complete_send_has_filled_the_posted_buffers(void)
{
    for (int round = 1; round <= ROUND_COUNT; round++) {
        for (size_t index = 0; index < COUNT_OF(LENGTHS); index++) {
            size_t len = LENGTHS[index];
            struct iovec contiguous = {b.data, len}, halves[] = {{b.data, len / 2}, {b.data + len / 2, len - len / 2}};
            memset(a.data, round * COUNT_OF(LENGTHS) + index, len);
            ASSERT_OK(fi_recvv(b.ep, round % 2 ? &contiguous : halves, NULL, round % 2 ? 1 : 2, b.peer, &b));
            expect_no_entry(&b);
            struct fi_msg message = {&(struct iovec){a.data, len}, NULL, 1, a.peer, &a, 0};
            ASSERT_OK(fi_sendmsg(a.ep, &message, FI_DELIVERY_COMPLETE));
            expect_completion(&a, &a, FI_MSG | FI_SEND);
            ASSERT_OK(memcmp(b.data, a.data, len));
            ASSERT_EQ(expect_completion(&b, &b, FI_MSG | FI_RECV).len, len);
        }
    }
}

static void write_with_data_is_reported_after_its_region_is_closed(void)
{
    for (size_t index = 0; index < COUNT_OF(LENGTHS); index++) {
        struct fid_mr *region = register_region(&b, b.data, DATA_LEN);
        memset(a.data, 100 + index, LENGTHS[index]);
        ASSERT_OK(fi_writedata(a.ep, a.data, LENGTHS[index], NULL, index, a.peer, 0, fi_mr_key(region), &a));
        expect_completion(&a, &a, FI_RMA | FI_WRITE);
        ASSERT_OK(memcmp(b.data, a.data, LENGTHS[index]));
        ASSERT_OK(fi_close(&region->fid));
        struct fi_cq_tagged_entry entry = expect_completion(&b, NULL, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
        ASSERT_EQ(entry.data == index && entry.len == LENGTHS[index], 1);
    }
}

static void rejected_write_with_data_is_not_reported_at_the_target(void)
{
    struct fid_mr *region;
    ASSERT_OK(fi_mr_reg(b.domain, b.data, DATA_LEN, FI_REMOTE_READ, 0, 0, 0, &region, NULL));
    ASSERT_OK(fi_writedata(a.ep, a.data, 8, NULL, 1, a.peer, 0, fi_mr_key(region), &a));
    expect_error(&a, &a, FI_EACCES);
    ASSERT_OK(fi_close(&region->fid));
    expect_no_entry(&b);
}

static void handle_signal(int number)
{
    (void)number;
}

static void handled_signal_interrupts_blocking_read(void)
{
    struct fid_eq *eq;
    struct fi_cq_tagged_entry entry;
    struct timeval interval = {.tv_usec = 100000};
    ASSERT_OK(fi_eq_open(a.fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &eq, NULL));
    signal(SIGALRM, handle_signal);
    struct itimerval watchdog;
    setitimer(ITIMER_REAL, &(struct itimerval){interval, interval}, &watchdog);
    ASSERT_EQ(fi_cq_sread(a.cq, &entry, 1, NULL, -1), -FI_EAGAIN);
    ASSERT_EQ(fi_eq_sread(eq, &(uint32_t){0}, &entry, sizeof entry, -1, 0), -FI_EAGAIN);
    setitimer(ITIMER_REAL, &watchdog, NULL);
    signal(SIGALRM, SIG_DFL);
    ASSERT_OK(fi_close(&eq->fid));

    sigset_t mask;
    sigprocmask(SIG_BLOCK, NULL, &mask);
    ASSERT_EQ(sigismember(&mask, SIGALRM), 0);
}

static void close_discards_unmatched_sends_and_delivers_injected_data(void)
{
    struct fid_mr *region = register_region(&b, b.data, DATA_LEN);
    memset(a.data, 7, DATA_LEN);
    ASSERT_OK(fi_tsend(a.ep, a.data, DATA_LEN, NULL, a.peer, 9, &a));
    ASSERT_OK(fi_inject(a.ep, "last", 5, a.peer));
    ASSERT_OK(fi_inject_write(a.ep, a.data, EAGER_LEN, a.peer, 0, fi_mr_key(region)));
    /* A close that waits for the match takes 10 s, so this alarm would fail the test. */
    unsigned remaining_seconds = alarm(9);
    close_endpoint(&a);
    alarm(remaining_seconds);
    ASSERT_OK(fi_close(&region->fid));
    ASSERT_OK(memcmp(b.data, a.data, EAGER_LEN));
    ASSERT_OK(fi_recv(b.ep, b.data, 5, NULL, FI_ADDR_UNSPEC, &b));
    expect_completion(&b, &b, FI_MSG | FI_RECV);
    ASSERT_OK(strcmp(b.data, "last"));
}

int main(void)
{
    alarm(120);
    open_pair(&a, &b);
    RUN(readerr_finds_a_cancelled_receive_without_a_read);
    RUN(receives_accept_completion_levels_and_remote_data);
    RUN(no_context_tag_or_data_value_is_reserved);
    RUN(second_claim_with_one_context_loses_no_message);
    RUN(delivery_complete_send_has_filled_the_posted_buffers);
    RUN(write_with_data_is_reported_after_its_region_is_closed);
    RUN(rejected_write_with_data_is_not_reported_at_the_target);
    RUN(handled_signal_interrupts_blocking_read);
    RUN(close_discards_unmatched_sends_and_delivers_injected_data);
    close_endpoint(&b);
    return 0;
}
