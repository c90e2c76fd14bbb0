/* Peers in other processes that stop, are killed or exit. The argument is `lossy` on a link that loses frames. */
#include "fixture.h"
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

/* The library's default peer timeout is 10 s. */
enum { STOP_SECONDS = 12, WRITER_COUNT = 8 };

static struct endpoint local;
static uint64_t region_key;
static int writer_index;

/* Runs `body` in a child that has its own endpoint in `local`. Parent and child become each other's peer. */
static pid_t spawn_peer(const char *device, void (*body)(void))
{
    int sockets[2];
    unsigned char address[ADDRESS_LEN];
    ASSERT_OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        open_endpoint(&local, device);
    }
    close(sockets[child != 0]);
    ASSERT_EQ(write(sockets[child == 0], local.address, ADDRESS_LEN), ADDRESS_LEN);
    ASSERT_EQ(read(sockets[child == 0], address, ADDRESS_LEN), ADDRESS_LEN);
    close(sockets[child == 0]);
    ASSERT_EQ(memcmp(address, local.address, MAC_LEN) != 0, 1);
    /* A child may get the address of the previous one. The first call finds nothing to remove. */
    fi_av_remove(local.av, &local.peer, 1, 0);
    insert_peer(&local, address);
    if (child == 0) {
        body();
        _exit(0);
    }
    return child;
}

static void expect_exit_status(pid_t child, int expected)
{
    int status;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_EQ(status, expected);
}

static void send_message(void)
{
    ASSERT_OK(fi_send(local.ep, local.data, DATA_LEN, NULL, local.peer, &local));
    expect_completion(&local, &local, FI_MSG | FI_SEND);
}

static void receive_message(void)
{
    ASSERT_OK(fi_recv(local.ep, local.data, DATA_LEN, NULL, local.peer, &local));
    expect_completion(&local, &local, FI_MSG | FI_RECV);
}

static void send_stop_and_receive(void)
{
    send_message();
    raise(SIGSTOP);
    receive_message();
    close_endpoint(&local);
}

/* Returns a peer that has sent a message and is now stopped, with a send to it outstanding. */
static pid_t send_to_stopped_peer(void)
{
    int status;
    pid_t child = spawn_peer("nic1", send_stop_and_receive);
    receive_message();
    ASSERT_EQ(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status), 1);
    ASSERT_OK(fi_send(local.ep, local.data, DATA_LEN, NULL, local.peer, &local));
    return child;
}

static void forked_child_gets_its_own_function_of_the_same_nic(void)
{
    pid_t child = spawn_peer("nic0", send_message);
    receive_message();
    expect_exit_status(child, 0);
}

static void close_in_forked_child_keeps_parent_endpoint_open(void)
{
    pid_t child = fork();
    if (child == 0) {
        close_endpoint(&local);
        exit(0);
    }
    expect_exit_status(child, 0);
    child = spawn_peer("nic1", send_message);
    receive_message();
    expect_exit_status(child, 0);
}

static void send_to_stopped_peer_completes_after_resume(void)
{
    pid_t child = send_to_stopped_peer();
    ASSERT_EQ(fi_cq_sread(local.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, STOP_SECONDS * 1000), -FI_EAGAIN);
    kill(child, SIGCONT);
    expect_completion(&local, &local, FI_MSG | FI_SEND);
    expect_exit_status(child, 0);
}

/* The failure must occur within TIMEOUT_MS, far below the default peer timeout. */
static void expect_peer_failure(void)
{
    struct fi_cq_err_entry entry = {0};
    ASSERT_EQ(fi_cq_sread(local.cq, &entry, 1, NULL, TIMEOUT_MS), -FI_EAVAIL);
    ASSERT_EQ(fi_cq_readerr(local.cq, &entry, 0), 1);
    ASSERT_EQ(entry.err == FI_ECONNRESET || entry.err == FI_EHOSTUNREACH, 1);
}

static void killed_peer_fails_before_the_timeout(void)
{
    pid_t child = send_to_stopped_peer();
    kill(child, SIGKILL);
    expect_exit_status(child, SIGKILL);
    expect_peer_failure();
}

static void stopped_peer_fails_after_the_configured_timeout(void)
{
    close_endpoint(&local);
    setenv("FI_LANAI_PEER_TIMEOUT", "2.5", 1);
    open_endpoint(&local, "nic0");
    pid_t child = send_to_stopped_peer();
    expect_peer_failure();
    kill(child, SIGKILL);
    expect_exit_status(child, SIGKILL);
}

static void write_with_data(void)
{
    ASSERT_OK(fi_writedata(local.ep, "x", 1, NULL, writer_index, local.peer, writer_index, region_key, &local));
    expect_completion(&local, &local, FI_RMA | FI_WRITE);
}

static void completed_write_is_reported_although_the_writer_exits(void)
{
    struct fid_mr *region = register_region(&local, local.data, DATA_LEN);
    region_key = fi_mr_key(region);
    for (writer_index = 0; writer_index < WRITER_COUNT; writer_index++) {
        expect_exit_status(spawn_peer("nic1", write_with_data), 0);
        ASSERT_EQ(expect_completion(&local, NULL, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA).data, writer_index);
        ASSERT_EQ(local.data[writer_index], 'x');
    }
    ASSERT_OK(fi_close(&region->fid));
}

int main(int argc, char **argv)
{
    alarm(240);
    open_endpoint(&local, "nic0");
    if (argc > 1 && strcmp(argv[1], "lossy") == 0) {
        RUN(completed_write_is_reported_although_the_writer_exits);
    } else if (getenv("LANAI_TRANSPORT")) {
        /* With the software transport, a stopped process acknowledges nothing. */
        RUN(send_to_stopped_peer_completes_after_resume);
        RUN(stopped_peer_fails_after_the_configured_timeout);
    } else {
        RUN(forked_child_gets_its_own_function_of_the_same_nic);
        RUN(close_in_forked_child_keeps_parent_endpoint_open);
        RUN(killed_peer_fails_before_the_timeout);
    }
    close_endpoint(&local);
    return 0;
}
