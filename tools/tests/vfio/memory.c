// DMA to each kind of memory, and the lifetime of VFIO files across dup and fork.
#include "fixture.h"

#include <endian.h>
#include <pthread.h>
#include <stdatomic.h>

#define IOVA (1 << 20)
#define HUGEPAGE_SIZE (2 << 20)
#define COMMAND_MAILBOX 0xf80000
#define GET_SEND_RING_SIZE 11

// Runs a firmware command whose reply the NIC writes to `iova`, and checks that it arrives in `reply`.
static void check_dma_write(char *bar, uint32_t iova, volatile void *reply) {
    volatile uint32_t *mailbox = (uint32_t *)(bar + COMMAND_MAILBOX), *words = reply;
    const uint32_t request[16] = {GET_SEND_RING_SIZE, [5] = iova};
    words[0] = 0, words[1] = UINT32_MAX;
    for (int index = 0; index < 16; index++) mailbox[index] = htobe32(request[index]);
    CHECK(be32toh(words[0]) == 16384 && words[1] == 0);
}

// Maps `len` bytes of `memory`, and checks that their contents are kept and that DMA reaches the last page.
static void check_dma_mapping(struct vfio vfio, char *bar, char *memory, size_t len) {
    strcpy(memory, "kept");
    CHECK(map_dma(vfio.container, memory, IOVA, len) == 0 && strcmp(memory, "kept") == 0);
    check_dma_write(bar, IOVA + len - 8, memory + len - 8);
    CHECK(unmap_dma(vfio.container, 0, IOVA, len) == (long)len);
}

void dma_reaches_each_kind_of_memory(void) {
    // The program maps and closes this file before it opens a device.
    int file = memfd_create("hugepages", MFD_HUGETLB);
    CHECK(ftruncate(file, HUGEPAGE_SIZE) == 0);
    char *shared = mmap(NULL, 4 * PAGE_SIZE, READ_WRITE, MAP_SHARED, file, PAGE_SIZE);
    CHECK(close(file) == 0);
    struct vfio vfio = open_vfio(VFIO_TYPE1v2_IOMMU);
    char *bar = map_bar(vfio.device, 0);
    _Alignas(PAGE_SIZE) char on_stack[PAGE_SIZE];
    check_dma_mapping(vfio, bar, shared + PAGE_SIZE, 2 * PAGE_SIZE);
    check_dma_mapping(vfio, bar, aligned_alloc(PAGE_SIZE, PAGE_SIZE), PAGE_SIZE);
    check_dma_mapping(vfio, bar, on_stack, PAGE_SIZE);
    for (int flags = MAP_SHARED; flags <= MAP_PRIVATE; flags++) {
        char *hugepage = map_anonymous(PAGE_SIZE, flags | MAP_HUGETLB);
        CHECK((uintptr_t)hugepage % HUGEPAGE_SIZE == 0);
        check_dma_mapping(vfio, bar, hugepage, HUGEPAGE_SIZE);
    }

    // One range covers a shared and a private mapping, and the address of the latter is reused many times.
    for (int round = 0; round < 40; round++) {
        CHECK(mmap(shared + PAGE_SIZE, PAGE_SIZE, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
        check_dma_mapping(vfio, bar, shared, 2 * PAGE_SIZE);
    }
    CHECK_ERRNO(fcntl(512 + 30, F_GETFD), EBADF);
}

void mapping_reaches_device_that_opens_later(void) {
    struct vfio vfio = open_vfio(VFIO_TYPE1_IOMMU);
    char *memory = map_anonymous(PAGE_SIZE, MAP_PRIVATE);
    int group = open("/dev/vfio/1", O_RDWR);
    CHECK(map_dma(vfio.container, memory, IOVA, PAGE_SIZE) == 0);
    CHECK(ioctl(group, VFIO_GROUP_SET_CONTAINER, &vfio.container) == 0);
    int device = ioctl(group, VFIO_GROUP_GET_DEVICE_FD, "f000:01:00.0");
    enable_bus_master(device);
    check_dma_write(map_bar(device, 0), IOVA, memory);
}

static atomic_bool is_stopping;

// Increments the counter at `argument` until `is_stopping`, and checks that no increment is lost.
static void *increment_counter(void *argument) {
    volatile uint64_t *counter = argument;
    for (uint64_t expected = 1; !is_stopping; expected++) CHECK(++*counter == expected);
    return NULL;
}

void mapping_private_memory_loses_no_concurrent_store(void) {
    int container = open_vfio(VFIO_TYPE1_IOMMU).container;
    const size_t len = 16 << 20;
    volatile uint64_t *memory = map_anonymous(len, MAP_PRIVATE);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, increment_counter, (void *)memory) == 0);
    while (*memory == 0) sched_yield();
    CHECK(map_dma(container, memory, 0, len) == 0);
    for (uint64_t count = *memory; *memory == count;) sched_yield();
    is_stopping = 1;
    CHECK(pthread_join(thread, NULL) == 0);
}

void device_stays_open_until_last_duplicate_and_mapping(void) {
    struct vfio vfio = open_vfio(VFIO_TYPE1_IOMMU);
    int container = dup(vfio.container), device = fcntl(vfio.device, F_DUPFD, 100);
    CHECK(dup2(device, 10) == 10 && close(device) == 0 && close(vfio.device) == 0);
    CHECK(close(vfio.container) == 0 && close(vfio.group) == 0);
    char *bar = map_bar(10, 0), *memory = map_anonymous(PAGE_SIZE, MAP_SHARED);
    CHECK(map_dma(container, memory, IOVA, PAGE_SIZE) == 0 && dup2(STDERR_FILENO, 10) == 10);
    CHECK(munmap(bar, COMMAND_MAILBOX) == 0);
    check_dma_write(bar, IOVA, memory);
    CHECK_ERRNO(open("/dev/vfio/0", O_RDWR), EBUSY);
    CHECK(munmap(bar, 16 << 20) == 0 && open("/dev/vfio/0", O_RDWR) >= 0);
}

void forked_child_shares_device_but_not_private_memory(void) {
    struct vfio vfio = open_vfio(VFIO_TYPE1_IOMMU);
    char *bar = map_bar(vfio.device, 0), *shared = map_anonymous(PAGE_SIZE, MAP_SHARED);
    volatile char *private = map_anonymous(PAGE_SIZE, MAP_PRIVATE);
    volatile uint32_t *msix_table = map_bar(vfio.device, 2);
    CHECK(map_dma(vfio.container, shared, IOVA, PAGE_SIZE) == 0 && map_dma(vfio.container, private, 0, PAGE_SIZE) == 0);
    private[100] = 1;
    pid_t child = fork();
    int is_child = child == 0;
    CHECK(private[100] == 1);
    private[100] = 2 + is_child;
    for (uint32_t value = 0; value < 300; value++) {
        msix_table[is_child] = value;
        CHECK(msix_table[is_child] == value);
    }
    if (is_child) {
        check_dma_write(bar, IOVA, shared);
        CHECK(close(vfio.device) == 0 && munmap(bar, 16 << 20) == 0 && munmap((void *)msix_table, 1 << 20) == 0);
        _exit(0);
    }
    CHECK(wait_for_child(child) == 0 && private[100] == 2 && msix_table[1] == 299);
    check_dma_write(bar, 0, private);
}

void device_outlives_process_that_opened_it(void) {
    int results[2], parent_exit[2];
    char result;
    CHECK(pipe(results) == 0);
    if (fork() == 0) {
        struct vfio vfio = open_vfio(VFIO_TYPE1_IOMMU);
        CHECK(pipe(parent_exit) == 0);
        if (fork() != 0) exit(0);
        CHECK(close(parent_exit[1]) == 0 && read(parent_exit[0], &result, 1) == 0);
        check_dma_mapping(vfio, map_bar(vfio.device, 0), map_anonymous(PAGE_SIZE, MAP_PRIVATE), PAGE_SIZE);
        _exit(write(results[1], "y", 1) != 1);
    }
    CHECK(close(results[1]) == 0 && read(results[0], &result, 1) == 1);
}

void write_to_unmapped_iova(void) {
    struct vfio vfio = open_vfio(VFIO_TYPE1_IOMMU);
    const uint32_t request[16] = {htobe32(GET_SEND_RING_SIZE), [5] = htobe32(IOVA)};
    CHECK(pwrite(vfio.device, request, sizeof request, COMMAND_MAILBOX) == sizeof request);
}
