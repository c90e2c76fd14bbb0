// Register accesses beside the program's own use of signals. The MSI-X table serves as trapped memory.
#include "fixture.h"

#include <pthread.h>
#include <setjmp.h>
#include <sys/prctl.h>

static volatile uint32_t *registers;
static sigjmp_buf recovery;
static void *volatile fault_address;
static volatile sig_atomic_t signal_count;

static void map_registers(void) { registers = map_bar(open_vfio(VFIO_TYPE1_IOMMU).device, 2); }

static void record_fault(int number, siginfo_t *info, void *context) {
    CHECK(number == SIGSEGV && context);
    fault_address = info->si_addr;
    registers[1]++;
    siglongjmp(recovery, 1);
}

static void count_signal(int number) {
    (void)number;
    signal_count = ++registers[2];
}

static void check_fault_is_delivered(volatile char *address) {
    fault_address = NULL;
    if (!sigsetjmp(recovery, 1)) *address = 1;
    CHECK(fault_address == address);
}

void program_handler_gets_only_its_own_faults(void) {
    // A guard page precedes the alternate stack, which is as small as that of Rust's runtime.
    const size_t stack_size = sysconf(_SC_MINSIGSTKSZ) * 2 + 8192;
    char *guard = map_anonymous(PAGE_SIZE + stack_size, MAP_PRIVATE);
    struct sigaction action = {.sa_sigaction = record_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK}, current;
    CHECK(mprotect(guard, PAGE_SIZE, PROT_NONE) == 0 && sigaltstack(&(stack_t){guard + PAGE_SIZE, 0, stack_size}, NULL) == 0);
    CHECK(sigaction(SIGSEGV, &action, NULL) == 0);
    int device = open_vfio(VFIO_TYPE1_IOMMU).device;
    registers = map_bar(device, 2);
    CHECK(sigaction(SIGSEGV, NULL, &current) == 0 && current.sa_sigaction == record_fault);
    errno = EDOM;
    registers[0] = 7;
    CHECK(registers[0] == 7 && errno == EDOM && fault_address == NULL);
    check_fault_is_delivered(guard);
    check_fault_is_delivered(mmap(NULL, PAGE_SIZE, PROT_READ, MAP_SHARED, device, REGION_OFFSET(2)));
    CHECK(registers[1] == 2 && registers[0] == 7);

    CHECK((void *)signal(SIGSEGV, count_signal) == record_fault);
    CHECK(raise(SIGSEGV) == 0 && signal_count == 1);
    CHECK(signal(SIGSEGV, SIG_IGN) == count_signal && raise(SIGSEGV) == 0 && registers[2] == 1);
}

static void check_child_dies(void (*handler)(int), int flags, int is_raised) {
    pid_t child = fork();
    if (child == 0) {
        CHECK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL) == 0);
        _exit(is_raised ? raise(SIGSEGV) : *(volatile char *)fault_address);
    }
    int status = wait_for_child(child);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

void unhandled_fault_kills_program(void) {
    map_registers();
    check_child_dies(SIG_DFL, 0, 0);
    check_child_dies(SIG_DFL, 0, 1);
    check_child_dies(SIG_IGN, 0, 0);
    check_child_dies(count_signal, SA_RESETHAND, 0);
    CHECK(registers[2] == 1);
}

void access_succeeds_when_all_signals_are_blocked(void) {
    struct sigaction action = {.sa_handler = count_signal};
    sigset_t mask;
    CHECK(sigfillset(&mask) == 0 && sigfillset(&action.sa_mask) == 0 && sigaction(SIGUSR1, &action, NULL) == 0);
    CHECK(sigdelset(&mask, SIGALRM) == 0 && pthread_sigmask(SIG_BLOCK, &mask, NULL) == 0);
    map_registers();
    registers[2] = 10;
    CHECK(raise(SIGUSR1) == 0 && signal_count == 0 && sigdelset(&mask, SIGUSR1) == 0);
    CHECK_ERRNO(sigsuspend(&mask), EINTR);
    CHECK(signal_count == 11);
}

static void *increment_register(void *argument) {
    for (int count = 0; count < 300; count++) __asm__ volatile("lock incl %0" : "+m"(registers[0]));
    return argument;
}

void concurrent_threads_lose_no_access(void) {
    pthread_t thread;
    map_registers();
    CHECK(pthread_create(&thread, NULL, increment_register, NULL) == 0);
    increment_register(NULL);
    CHECK(pthread_join(thread, NULL) == 0 && registers[0] == 600);
}

// `close` is a cancellation point, and the library calls it while it holds its lock.
static void *close_with_pending_cancellation(void *argument) {
    int *fd = argument;
    CHECK(pthread_cancel(pthread_self()) == 0 && close(*fd) == 0);
    *fd = -1;
    pthread_testcancel();
    return NULL;
}

void cancellation_is_deferred_while_state_is_locked(void) {
    int device = open_vfio(VFIO_TYPE1_IOMMU).device, duplicate = dup(device);
    pthread_t thread;
    void *result;
    CHECK(duplicate >= 0 && pthread_create(&thread, NULL, close_with_pending_cancellation, &duplicate) == 0);
    CHECK(pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED && duplicate == -1);
    enable_bus_master(device);
}

// Stops a child repeatedly, until it is stopped while it holds the connection's mutex.
void read_while_child_is_stopped(void) {
    map_registers();
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
        for (;;) CHECK(registers[0] == 0);
    }
    do {
        CHECK(kill(child, SIGCONT) == 0 && usleep(1000) == 0 && kill(child, SIGSTOP) == 0);
        int status;
        CHECK(waitpid(child, &status, WUNTRACED) == child);
        if (!WIFSTOPPED(status)) fprintf(stderr, "the child's wait status is %#x\n", status);
        CHECK(WIFSTOPPED(status));
    } while (registers[0] != UINT32_MAX);
    CHECK(kill(child, SIGKILL) == 0);
    wait_for_child(child);
}

// The server's process ID is in FIRMWARE_PID.
void read_after_server_exit(void) {
    map_registers();
    CHECK(registers[0] == 0 && kill(atoi(getenv("FIRMWARE_PID")), SIGKILL) == 0);
    while (registers[0] != UINT32_MAX) usleep(1000);
}
