/* Virtual memory management.
 *
 * Physical memory lasts until its last handle, mapping and exported descriptor are gone. Contents
 * belong to the address, so two mappings of the same memory don't see each other's bytes.
 */
#include <fcntl.h>
#include <unistd.h>

#include "driver.h"

/* What an exported descriptor's file holds. */
struct export {
    char magic[16];
    CUmemAllocationProp properties;
    size_t size;
    int card; /* or -1 for the host */
};

#define EXPORT_MAGIC "simulated VMM"

#define PHYSICAL(name, handle)                                \
    OBJECT(physical, name, handle, CUDA_ERROR_INVALID_VALUE); \
    VALID(name->handles > 0)

static bool is_whole_pages(size_t bytes) { return (bytes & (machine->page_size - 1)) == 0; }

static CUresult check_properties(const CUmemAllocationProp *properties, struct device **device) {
    VALID(properties && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
    VALID(properties->location.type != CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT);
    REQUIRE(!(properties->requestedHandleTypes & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
            CUDA_ERROR_NOT_SUPPORTED);
    return device_at(properties->location, device);
}

static CUmemGenericAllocationHandle new_physical(const CUmemAllocationProp *properties,
                                                 struct device *device, size_t size, int file) {
    struct physical *physical = NEW(physical);
    physical->properties = *properties;
    physical->device = device;
    physical->size = size;
    physical->handles = 1;
    physical->file = file;
    return (uintptr_t)physical;
}

static void delete_if_unused(struct physical *physical) {
    if (physical->handles || physical->mappings) return;
    if (physical->file >= 0)
        close(physical->file);
    else
        device_give(physical->device, physical->size);
    object_delete(physical);
}

void physical_unmap(struct physical *physical) {
    physical->mappings--;
    delete_if_unused(physical);
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    READY();
    VALID(granularity && properties);
    ANSWER(granularity, machine->page_size);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    ENTER_SLOWLY();
    struct device *device;
    TRY(check_properties(properties, &device));
    VALID(handle && size && is_whole_pages(size) && flags == 0);
    REQUIRE(size <= MAX_BYTES, CUDA_ERROR_OUT_OF_MEMORY);
    TRY(device_take(device, size));
    ANSWER(handle, new_physical(properties, device, size, -1));
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER();
    PHYSICAL(physical, handle);
    physical->handles--;
    delete_if_unused(physical);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    ENTER();
    struct mapping *mapping = mapping_around((CUdeviceptr)address);
    VALID(handle && mapping);
    mapping->physical->handles++;
    ANSWER(handle, (uintptr_t)mapping->physical);
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                                CUmemGenericAllocationHandle handle) {
    ENTER();
    PHYSICAL(physical, handle);
    VALID(properties);
    ANSWER(properties, physical->properties);
}

/* Sharing */

CUresult cuMemExportToShareableHandle(void *descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    ENTER();
    PHYSICAL(physical, handle);
    VALID(descriptor && flags == 0 && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    VALID(physical->properties.requestedHandleTypes & type);
    if (physical->file < 0) physical->file = device_export(physical->device, physical->size);

    struct export export = {EXPORT_MAGIC, physical->properties, physical->size,
                            physical->device ? physical->device->card : -1};
    REQUIRE(pwrite(physical->file, &export, sizeof export, 0) == sizeof export,
            CUDA_ERROR_OPERATING_SYSTEM);
    int copy = fcntl(physical->file, F_DUPFD_CLOEXEC, 0);
    REQUIRE(copy >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    ANSWER((int *)descriptor, copy);
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *descriptor,
                                        CUmemAllocationHandleType type) {
    ENTER();
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED);
    int file = (int)(intptr_t)descriptor;
    struct export export;
    VALID(handle && pread(file, &export, sizeof export, 0) == sizeof export);
    VALID(memcmp(export.magic, EXPORT_MAGIC, sizeof EXPORT_MAGIC) == 0);
    struct device *device = device_on_card(export.card);
    REQUIRE(device || export.card < 0, CUDA_ERROR_INVALID_DEVICE);
    if (device)
        export.properties.location = (CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, device->ordinal};
    int copy = fcntl(file, F_DUPFD_CLOEXEC, 0);
    REQUIRE(copy >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    ANSWER(handle, new_physical(&export.properties, device, export.size, copy));
}

/* Addresses and mappings */

static size_t page_count(size_t bytes) { return bytes >> __builtin_ctzll(machine->page_size); }

/* The reservation's entries for a range that lies inside one, or NULL. */
static struct mapping **find_pages(CUdeviceptr address, size_t size) {
    struct block *block = block_around(address);
    if (!block || block->use != USE_RESERVED || size > block->address + block->requested - address)
        return NULL;
    return &block->pages[page_count(address - block->address)];
}

struct mapping *mapping_around(CUdeviceptr address) {
    struct mapping **pages = find_pages(address, 1);
    return pages ? *pages : NULL;
}

static bool is_unmapped(struct mapping **pages, size_t size) {
    for (size_t i = 0; i < page_count(size); i++)
        if (pages[i]) return false;
    return true;
}

/* The entries for a range that is exactly one or more mappings, or NULL. */
static struct mapping **find_mappings(CUdeviceptr address, size_t size) {
    struct mapping **pages = find_pages(address, size);
    size_t offset = 0;
    while (pages && offset < size) {
        struct mapping *mapping = pages[page_count(offset)];
        if (!mapping || mapping->address != address + offset) return NULL;
        offset += mapping->size;
    }
    return size && offset == size ? pages : NULL;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    ENTER();
    VALID(address && size && is_whole_pages(size) && powerof2(alignment) && flags == 0);
    REQUIRE(alignment <= 1 << 30, CUDA_ERROR_NOT_SUPPORTED);
    struct block *block = block_alone(MAX(size, alignment), USE_RESERVED);
    REQUIRE(block, CUDA_ERROR_OUT_OF_MEMORY);
    block->requested = size;
    block->pages = allocate(page_count(size) * sizeof *block->pages);
    ANSWER(address, block->address);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    ENTER();
    struct block *block = block_at(address);
    VALID(block && block->use == USE_RESERVED && block->requested == size);
    VALID(is_unmapped(block->pages, size));
    free(block->pages);
    block_delete(block);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ENTER();
    PHYSICAL(physical, handle);
    struct mapping **pages = find_pages(address, size);
    VALID(pages && size && is_whole_pages(address | size) && flags == 0);
    VALID(offset == 0 && size <= physical->size && is_unmapped(pages, size));

    struct mapping *mapping = allocate(sizeof *mapping);
    *mapping = (struct mapping){.address = address, .size = size, .physical = physical};
    for (size_t i = 0; i < page_count(size); i++) pages[i] = mapping;
    physical->mappings++;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    ENTER();
    struct mapping **pages = find_mappings(address, size);
    VALID(pages);
    for (size_t i = 0; i < page_count(size);) {
        struct mapping *mapping = pages[i];
        i += page_count(mapping->size);
        physical_unmap(mapping->physical);
        free(mapping);
    }
    memset(pages, 0, page_count(size) * sizeof *pages);
    return CUDA_SUCCESS;
}

static int access_index(struct device *device) { return device ? device->ordinal : MAX_CARDS; }

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
                        size_t count) {
    ENTER();
    struct mapping **pages = find_mappings(address, size);
    VALID(pages && access && count);
    for (; count; count--, access++) {
        struct device *device;
        TRY(device_at(access->location, &device));
        for (size_t i = 0; i < page_count(size); i += page_count(pages[i]->size))
            pages[i]->access[access_index(device)] = access->flags;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location,
                        CUdeviceptr address) {
    ENTER();
    struct mapping *mapping = mapping_around(address);
    VALID(flags && location && mapping);
    struct device *device;
    TRY(device_at(*location, &device));
    ANSWER(flags, mapping->access[access_index(device)]);
}
