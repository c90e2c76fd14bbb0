// The results and errno values of the VFIO calls, which are those of Linux.
#include "fixture.h"

#include <sys/eventfd.h>

#define NONE_TRIGGER (VFIO_IRQ_SET_DATA_NONE | VFIO_IRQ_SET_ACTION_TRIGGER)
#define EVENTFD_TRIGGER (VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER)

static uint32_t get_group_flags(int group) {
    struct vfio_group_status status = {.argsz = sizeof status};
    CHECK(ioctl(group, VFIO_GROUP_GET_STATUS, &status) == 0);
    return status.flags;
}

void container_and_group_enforce_setup_order(void) {
    int container = open("/dev/vfio/vfio", O_RDWR), group = open("/dev/vfio/0", O_RDWR), closed = 400;
    void *memory = map_anonymous(PAGE_SIZE, MAP_PRIVATE);
    CHECK_ERRNO(open("/dev/vfio/0", O_RDWR), EBUSY);
    CHECK_ERRNO(open("/dev/vfio/2", O_RDWR), ENOENT);
    CHECK(ioctl(container, VFIO_GET_API_VERSION) == VFIO_API_VERSION);
    CHECK(ioctl(container, VFIO_CHECK_EXTENSION, VFIO_TYPE1v2_IOMMU) == 1);
    CHECK(ioctl(container, VFIO_CHECK_EXTENSION, VFIO_NOIOMMU_IOMMU) == 0);
    CHECK_ERRNO(ioctl(container, VFIO_SET_IOMMU, VFIO_TYPE1_IOMMU), EINVAL);
    CHECK_ERRNO(map_dma(container, memory, 0, PAGE_SIZE), EINVAL);

    CHECK(get_group_flags(group) == VFIO_GROUP_FLAGS_VIABLE);
    CHECK_ERRNO(ioctl(group, VFIO_GROUP_GET_STATUS, &(struct vfio_group_status){.argsz = 4}), EINVAL);
    CHECK_ERRNO(ioctl(group, VFIO_GROUP_GET_STATUS, NULL), EFAULT);
    CHECK_ERRNO(ioctl(group, VFIO_GROUP_UNSET_CONTAINER), EINVAL);
    CHECK_ERRNO(ioctl(group, VFIO_GROUP_SET_CONTAINER, &closed), EBADF);
    CHECK_ERRNO(ioctl(group, VFIO_GROUP_SET_CONTAINER, &group), EBADFD);
    CHECK(ioctl(group, VFIO_GROUP_SET_CONTAINER, &container) == 0);
    CHECK_ERRNO(ioctl(group, VFIO_GROUP_SET_CONTAINER, &container), EINVAL);
    CHECK(get_group_flags(group) == (VFIO_GROUP_FLAGS_VIABLE | VFIO_GROUP_FLAGS_CONTAINER_SET));

    CHECK_ERRNO(ioctl(group, VFIO_GROUP_GET_DEVICE_FD, FIRST_ADDRESS), EINVAL);
    CHECK_ERRNO(ioctl(container, VFIO_SET_IOMMU, VFIO_SPAPR_TCE_IOMMU), ENODEV);
    CHECK(ioctl(container, VFIO_SET_IOMMU, VFIO_TYPE1_IOMMU) == 0);
    CHECK_ERRNO(ioctl(container, VFIO_SET_IOMMU, VFIO_TYPE1_IOMMU), EINVAL);
    CHECK_ERRNO(ioctl(group, VFIO_GROUP_GET_DEVICE_FD, "f000:01:00.0"), ENODEV);
    int device = ioctl(group, VFIO_GROUP_GET_DEVICE_FD, FIRST_ADDRESS);
    CHECK(fcntl(device, F_GETFD) == FD_CLOEXEC && fcntl(group, F_GETFD) == 0);
    CHECK(map_dma(container, memory, 0, PAGE_SIZE) == 0);
    CHECK_ERRNO(ioctl(group, VFIO_GROUP_UNSET_CONTAINER), EBUSY);

    // The container loses its IOMMU and its mappings with its last group.
    CHECK(close(device) == 0 && ioctl(group, VFIO_GROUP_UNSET_CONTAINER) == 0);
    CHECK(ioctl(group, VFIO_GROUP_SET_CONTAINER, &container) == 0);
    CHECK(ioctl(container, VFIO_SET_IOMMU, VFIO_TYPE1_IOMMU) == 0 && map_dma(container, memory, 0, PAGE_SIZE) == 0);
}

void iommu_v2_validates_ranges(void) {
    int container = open_vfio(VFIO_TYPE1v2_IOMMU).container;
    char *memory = map_anonymous(3 * PAGE_SIZE, MAP_PRIVATE);
    CHECK(munmap(memory + 2 * PAGE_SIZE, PAGE_SIZE) == 0);
    CHECK_ERRNO(map_dma(container, memory, 0, 3 * PAGE_SIZE), EFAULT);
    CHECK_ERRNO(map_dma(container, memory, 0, 0), EINVAL);
    CHECK_ERRNO(map_dma(container, memory, 1, PAGE_SIZE), EINVAL);
    CHECK_ERRNO(map_dma(container, memory, 0xfee00000, PAGE_SIZE), EINVAL);
    CHECK_ERRNO(map_dma(container, memory, -PAGE_SIZE, 2 * PAGE_SIZE), EINVAL);
    CHECK(map_dma(container, memory, 0, 2 * PAGE_SIZE) == 0 && map_dma(container, memory, 1 << 20, PAGE_SIZE) == 0);
    CHECK_ERRNO(map_dma(container, memory, PAGE_SIZE, PAGE_SIZE), EEXIST);
    CHECK_ERRNO(unmap_dma(container, 0, 0, PAGE_SIZE), EINVAL);
    CHECK_ERRNO(unmap_dma(container, 0, PAGE_SIZE, PAGE_SIZE), EINVAL);
    CHECK_ERRNO(unmap_dma(container, VFIO_DMA_UNMAP_FLAG_ALL, 0, PAGE_SIZE), EINVAL);
    CHECK(unmap_dma(container, 0, 2 * PAGE_SIZE, PAGE_SIZE) == 0);
    CHECK(unmap_dma(container, VFIO_DMA_UNMAP_FLAG_ALL, 0, 0) == 3 * PAGE_SIZE);
    CHECK(mprotect(memory, PAGE_SIZE, PROT_READ) == 0);
    CHECK_ERRNO(map_dma(container, memory, 0, PAGE_SIZE), EFAULT);

    struct vfio_iommu_type1_info info = {.argsz = sizeof info};
    CHECK(ioctl(container, VFIO_IOMMU_GET_INFO, &info) == 0);
    CHECK(info.iova_pgsizes & PAGE_SIZE && info.flags & VFIO_IOMMU_INFO_CAPS);
    CHECK(info.argsz > sizeof info && info.cap_offset == 0);
}

void iommu_v1_unmaps_whole_mappings(void) {
    int container = open_vfio(VFIO_TYPE1_IOMMU).container;
    CHECK(map_dma(container, map_anonymous(2 * PAGE_SIZE, MAP_SHARED), 0, 2 * PAGE_SIZE) == 0);
    CHECK(unmap_dma(container, 0, PAGE_SIZE, PAGE_SIZE) == 0);
    CHECK(unmap_dma(container, 0, 0, PAGE_SIZE) == 2 * PAGE_SIZE);
}

void regions_have_kernel_layout(void) {
    int device = open_vfio(VFIO_TYPE1_IOMMU).device;
    struct vfio_device_info info = {.argsz = sizeof info};
    CHECK(ioctl(device, VFIO_DEVICE_GET_INFO, &info) == 0);
    CHECK(info.flags == (VFIO_DEVICE_FLAGS_PCI | VFIO_DEVICE_FLAGS_RESET) && info.num_regions == 9 && info.num_irqs == 5);
    const uint32_t expected_flags[] = {7, 0, 7 | VFIO_REGION_INFO_FLAG_CAPS, 0, 0, 0, 0, 3};
    for (uint32_t index = 0; index < 8; index++) {
        struct vfio_region_info region = {.argsz = sizeof region, .index = index};
        CHECK(ioctl(device, VFIO_DEVICE_GET_REGION_INFO, &region) == 0);
        CHECK(region.flags == expected_flags[index] && region.offset == (uint64_t)REGION_OFFSET(index));
    }
    struct {
        struct vfio_region_info info;
        struct vfio_info_cap_header capability;
    } region = {.info = {.argsz = sizeof region, .index = 2}};
    CHECK(ioctl(device, VFIO_DEVICE_GET_REGION_INFO, &region) == 0 && region.info.cap_offset == sizeof region.info);
    CHECK(region.capability.id == VFIO_REGION_INFO_CAP_MSIX_MAPPABLE && region.capability.next == 0);
    region.info.index = VFIO_PCI_VGA_REGION_INDEX;
    CHECK_ERRNO(ioctl(device, VFIO_DEVICE_GET_REGION_INFO, &region), EINVAL);

    uint64_t value;
    off_t bar_end = 16 << 20, config = REGION_OFFSET(VFIO_PCI_CONFIG_REGION_INDEX);
    CHECK(pread(device, &value, 8, bar_end - 4) == 4);
    CHECK_ERRNO(pread(device, &value, 4, bar_end), EINVAL);
    CHECK_ERRNO(pread(device, &value, 8, config + 4092), EFAULT);
    CHECK(pread(device, &value, 8, REGION_OFFSET(2)) == 8 && value == UINT64_MAX); // the MSI-X table
    CHECK_ERRNO(mmap(NULL, PAGE_SIZE, READ_WRITE, MAP_PRIVATE, device, 0), EINVAL);
    CHECK_ERRNO(mmap(NULL, PAGE_SIZE, READ_WRITE, MAP_SHARED, device, bar_end), EINVAL);
    CHECK_ERRNO(mmap(NULL, PAGE_SIZE, READ_WRITE, MAP_SHARED, device, config), EINVAL);
}

void reset_restores_command_register_and_bars(void) {
    int device = open_vfio(VFIO_TYPE1_IOMMU).device;
    volatile uint32_t *msix_table = map_bar(device, 2);
    unsigned long sysfs_start, bar;
    uint16_t command;
    CHECK(fscanf(fopen("/sys/bus/pci/devices/" FIRST_ADDRESS "/resource", "r"), "%lx", &sysfs_start) == 1);
    msix_table[2] = 1;
    CHECK(ioctl(device, VFIO_DEVICE_RESET) == 0 && msix_table[2] == 0);
    CHECK(pread(device, &command, 2, COMMAND_OFFSET) == 2 && command == (2 | BUS_MASTER));
    CHECK(pread(device, &bar, 8, COMMAND_OFFSET + 12) == 8 && sysfs_start != 0 && (bar & ~0xf) == sysfs_start);
}

static int set_irqs(int device, uint32_t flags, uint32_t index, uint32_t start, uint32_t count, int first, int second) {
    uint32_t request[7] = {sizeof request, flags, index, start, count, first, second};
    return ioctl(device, VFIO_DEVICE_SET_IRQS, request);
}

void interrupts_follow_kernel_state_machine(void) {
    int device = open_vfio(VFIO_TYPE1_IOMMU).device, event = eventfd(0, EFD_NONBLOCK);
    const uint32_t msix = VFIO_PCI_MSIX_IRQ_INDEX, request = VFIO_PCI_REQ_IRQ_INDEX;
    struct vfio_irq_info info = {.argsz = sizeof info, .index = msix};
    eventfd_t count;
    CHECK(ioctl(device, VFIO_DEVICE_GET_IRQ_INFO, &info) == 0 && info.count == 64 && info.flags & VFIO_IRQ_INFO_EVENTFD);
    CHECK_ERRNO(set_irqs(device, NONE_TRIGGER, msix, 0, 0, 0, 0), EINVAL);
    CHECK_ERRNO(set_irqs(device, EVENTFD_TRIGGER, msix, 63, 2, event, event), EINVAL);
    CHECK_ERRNO(set_irqs(device, EVENTFD_TRIGGER, msix, 0, 3, event, event), EINVAL);
    CHECK_ERRNO(set_irqs(device, EVENTFD_TRIGGER, msix, 0, 1, 400, 0), EBADF);
    CHECK_ERRNO(set_irqs(device, EVENTFD_TRIGGER, msix, 0, 1, device, 0), EINVAL);
    CHECK(set_irqs(device, EVENTFD_TRIGGER, msix, 0, 2, -1, event) == 0);
    CHECK_ERRNO(set_irqs(device, EVENTFD_TRIGGER, msix, 2, 1, event, 0), EINVAL);
    CHECK_ERRNO(set_irqs(device, EVENTFD_TRIGGER, VFIO_PCI_MSI_IRQ_INDEX, 0, 1, event, 0), EINVAL);
    CHECK_ERRNO(set_irqs(device, VFIO_IRQ_SET_DATA_NONE | VFIO_IRQ_SET_ACTION_MASK, msix, 0, 1, 0, 0), ENOTTY);
    CHECK(set_irqs(device, NONE_TRIGGER, msix, 0, 2, 0, 0) == 0 && eventfd_read(event, &count) == 0 && count == 1);

    // The vectors stay enabled across a reset.
    CHECK(ioctl(device, VFIO_DEVICE_RESET) == 0 && system("lanai fault nic0 spurious-interrupt") == 0);
    CHECK(eventfd_read(event, &count) == 0 && count == 1);
    CHECK(set_irqs(device, NONE_TRIGGER, msix, 0, 0, 0, 0) == 0);
    CHECK(set_irqs(device, EVENTFD_TRIGGER, VFIO_PCI_INTX_IRQ_INDEX, 0, 1, event, 0) == 0);
    CHECK(set_irqs(device, VFIO_IRQ_SET_DATA_NONE | VFIO_IRQ_SET_ACTION_UNMASK, VFIO_PCI_INTX_IRQ_INDEX, 0, 1, 0, 0) == 0);

    CHECK_ERRNO(set_irqs(device, NONE_TRIGGER, request, 0, 0, 0, 0), EINVAL);
    CHECK(set_irqs(device, EVENTFD_TRIGGER, request, 0, 1, event, 0) == 0);
    CHECK(set_irqs(device, NONE_TRIGGER, request, 0, 1, 0, 0) == 0 && eventfd_read(event, &count) == 0 && count == 1);
    CHECK(set_irqs(device, NONE_TRIGGER, request, 0, 0, 0, 0) == 0);
}

void call_unsupported_ioctl(void) {
    CHECK_ERRNO(ioctl(open_vfio(VFIO_TYPE1_IOMMU).device, VFIO_DEVICE_IOEVENTFD, NULL), ENOTTY);
}
