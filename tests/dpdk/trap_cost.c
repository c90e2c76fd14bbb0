// Prints the median cost in microseconds of a trapped register access on an 82599, or of a bare SIGSEGV.
// Usage: trap_cost read|write|bare
#include "fixture.h"

#include <time.h>

#define STATUS 0x8
#define EIMC 0x888
#define BATCH_COUNT 51
#define ACCESSES_PER_BATCH 500
// The length of `mov (%rdi), %eax`.
#define INSTRUCTION_LEN 2

static void skip_instruction(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] += INSTRUCTION_LEN;
}

static double read_clock_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int compare_doubles(const void *left, const void *right) {
    return (*(double *)left > *(double *)right) - (*(double *)left < *(double *)right);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    int is_bare = strcmp(argv[1], "bare") == 0, is_write = strcmp(argv[1], "write") == 0;
    char *bar = is_bare ? mmap(NULL, PAGE_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                        : map_bar(open_vfio(VFIO_TYPE1_IOMMU).device, 0);
    if (is_bare) sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = skip_instruction, .sa_flags = SA_SIGINFO}, NULL);
    double costs_us[BATCH_COUNT];
    uint32_t value = 0;
    for (int batch = 0; batch < BATCH_COUNT; batch++) {
        double start_us = read_clock_us();
        for (int count = 0; count < ACCESSES_PER_BATCH; count++) {
            if (is_write) *(volatile uint32_t *)(bar + EIMC) = 1;
            else __asm__ volatile("mov (%%rdi), %%eax" : "+a"(value) : "D"(bar + STATUS));
        }
        costs_us[batch] = (read_clock_us() - start_us) / ACCESSES_PER_BATCH;
    }
    CHECK(value != UINT32_MAX);
    qsort(costs_us, BATCH_COUNT, sizeof *costs_us, compare_doubles);
    printf("%.2f\n", costs_us[BATCH_COUNT / 2]);
    return 0;
}
