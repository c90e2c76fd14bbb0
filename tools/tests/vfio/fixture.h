// Helpers for C programs that use kernel VFIO. The programs in the workspace's tests/dpdk/ use them too.
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/vfio.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE_SIZE 4096
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define DMA_READ_WRITE (VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE)
#define REGION_OFFSET(index) ((off_t)(index) << 40)
#define COMMAND_OFFSET (REGION_OFFSET(VFIO_PCI_CONFIG_REGION_INDEX) + 4)
#define BUS_MASTER 4
#define FIRST_ADDRESS "f000:00:00.0"

#define CHECK(condition)                                                                          \
    do {                                                                                          \
        if (!(condition)) {                                                                       \
            fprintf(stderr, "%s:%d: failed: %s (errno: %m)\n", __FILE__, __LINE__, #condition);   \
            _exit(99);                                                                            \
        }                                                                                         \
    } while (0)
#define CHECK_ERRNO(call, expected) CHECK((errno = 0, (long)(call) == -1) && errno == (expected))

struct vfio {
    int container, group, device;
};

static inline void enable_bus_master(int device) {
    uint16_t command;
    CHECK(pread(device, &command, 2, COMMAND_OFFSET) == 2);
    command |= BUS_MASTER;
    CHECK(pwrite(device, &command, 2, COMMAND_OFFSET) == 2);
}

// Opens the first NIC with the IOMMU type `iommu_type`, and enables bus mastering.
static inline struct vfio open_vfio(int iommu_type) {
    struct vfio vfio = {open("/dev/vfio/vfio", O_RDWR), open("/dev/vfio/0", O_RDWR), -1};
    CHECK(ioctl(vfio.group, VFIO_GROUP_SET_CONTAINER, &vfio.container) == 0);
    CHECK(ioctl(vfio.container, VFIO_SET_IOMMU, iommu_type) == 0);
    CHECK((vfio.device = ioctl(vfio.group, VFIO_GROUP_GET_DEVICE_FD, FIRST_ADDRESS)) >= 0);
    enable_bus_master(vfio.device);
    return vfio;
}

static inline void *map_bar(int device, int index) {
    struct vfio_region_info info = {.argsz = sizeof info, .index = index};
    CHECK(ioctl(device, VFIO_DEVICE_GET_REGION_INFO, &info) == 0);
    void *bar = mmap(NULL, info.size, READ_WRITE, MAP_SHARED, device, info.offset);
    CHECK(bar != MAP_FAILED);
    return bar;
}

static inline void *map_anonymous(size_t len, int flags) {
    void *memory = mmap(NULL, len, READ_WRITE, MAP_ANONYMOUS | flags, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static inline int map_dma(int container, volatile void *memory, uint64_t iova, uint64_t size) {
    struct vfio_iommu_type1_dma_map map = {sizeof map, DMA_READ_WRITE, (uintptr_t)memory, iova, size};
    return ioctl(container, VFIO_IOMMU_MAP_DMA, &map);
}

// Returns the number of unmapped bytes, or -1.
static inline long unmap_dma(int container, uint32_t flags, uint64_t iova, uint64_t size) {
    struct vfio_iommu_type1_dma_unmap unmap = {.argsz = sizeof unmap, .flags = flags, .iova = iova, .size = size};
    return ioctl(container, VFIO_IOMMU_UNMAP_DMA, &unmap) < 0 ? -1 : (long)unmap.size;
}

// Returns the wait status of `child`.
static inline int wait_for_child(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    return status;
}
