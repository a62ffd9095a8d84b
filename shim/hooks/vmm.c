// Virtual memory management. The creator pays for a piece of physical memory until its last
// handle, mapping and exported descriptor in this process are gone. Importers pay nothing.
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>

#include "hooks/hooks.h"

struct backing {
    struct device *device;
    uint64_t bytes;
    unsigned references;  // of every kind, exports included
    unsigned exports;
};

struct mapping {
    struct backing *backing;  // null for memory that isn't ours to pay for
    uint64_t address, bytes;
    struct mapping *next;
};

struct export {
    struct backing *backing;
    int fd;
    ino_t inode;
    struct export *next;
};

static PER_PROCESS struct table handles, mappings;
static PER_PROCESS struct export *_Atomic exports;

// References. These functions are called with the lock held.

static struct backing *backing_of(CUmemGenericAllocationHandle handle) {
    struct record *record = table_find(&handles, handle);
    return record ? record->object : NULL;
}

struct backing *backing_hold(CUmemGenericAllocationHandle handle) {
    struct backing *backing = backing_of(handle);
    if (backing) backing->references++;
    return backing;
}

void backing_drop(struct backing *backing) {
    if (!backing || --backing->references) return;
    device_refund(backing->device, backing->bytes);
    free(backing);
}

// A handle's record counts, in `owner`, how many releases it is due.
static void add_handle(CUmemGenericAllocationHandle handle, struct backing *backing) {
    struct record *record = table_find(&handles, handle);
    if (record && record->object == backing)
        record->owner++;
    else
        table_put(&handles, (struct record){handle, .object = backing, .owner = 1});
}

static void add_mapping(struct mapping *mapping) {
    table_put(&mappings, (struct record){mapping->address, .object = mapping});
}

// Exported descriptors. We can't see close(), and the number may be reused for another of the
// driver's files, even with the same inode. So each is also marked by setting its I/O signal to
// SIGIO, which is the default anyway.

static ino_t inode_of(int fd) {
    struct stat status;
    return inspect(fd, &status) ? status.st_ino : 0;
}

static bool is_open(const struct export *export) {
    return fcntl(export->fd, F_GETSIG) == SIGIO && inode_of(export->fd) == export->inode;
}

// Drops the closed exports that are all that keeps their memory, and any that had `reused_fd`.
static void drop_exports(int reused_fd) {
    struct export *kept = NULL;
    for (struct export *export = exports, *next; export; export = next) {
        struct backing *backing = export->backing;
        next = export->next;
        if (export->fd == reused_fd ||
            (backing->references == backing->exports && !is_open(export))) {
            backing->exports--;
            backing_drop(backing);
            free(export);
        } else {
            export->next = kept;
            kept = export;
        }
    }
    exports = kept;
}

void vmm_drop_closed_exports(void) {
    if (!exports) return;
    lock();
    drop_exports(-1);
    unlock();
}

// torch's expandable segments take one request as a run of small handles, and map them only once
// they have them all. So such a run is recorded as one request.
#define LARGEST_PIECE (64 * MIB)

static void end_run(struct backing *backing) {
    if (!backing || !backing->device->pieces) return;
    store(backing->device->pieces, 0);
    backing->device->refused = 0;
}

// The hooks

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    int place = properties ? place_of(&properties->location) : ON_HOST;
    if (place == ON_HOST || unlimited())
        return cuda()->cuMemCreate(handle, bytes, properties, flags);

    struct claim claim = {.call = "cuMemCreate", .requested = bytes};
    CUresult result = claim_open(&claim, place);
    bool is_piece = bytes <= LARGEST_PIECE;
    if (!result && is_piece) claim.requested += claim.device->pieces;
    if (!result) result = claim_reserve(&claim, bytes);
    if (result) return result;
    struct backing *backing = malloc(sizeof *backing);
    if (!backing) return claim_fail(&claim, CUDA_ERROR_OUT_OF_MEMORY);
    if ((result = cuda()->cuMemCreate(handle, bytes, properties, flags))) {
        free(backing);
        return claim_fail(&claim, result);
    }
    *backing = (struct backing){.device = claim.device, .bytes = bytes, .references = 1};
    lock();
    add_handle(*handle, backing);
    store(claim.device->pieces, is_piece ? claim.requested : 0);
    claim_settle(&claim, bytes);
    unlock();
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    if (!keeping_books()) return cuda()->cuMemRelease(handle);
    lock();
    struct record *record = table_find(&handles, handle);
    struct backing *backing = record ? record->object : NULL;
    if (record && --record->owner == 0) table_remove(&handles, record);
    if (backing) backing->device->busy++;
    end_run(backing);
    unlock();

    CUresult result = cuda()->cuMemRelease(handle);
    if (!backing) return result;

    lock();
    backing->device->busy--;
    bool exported = backing->exports;
    if (result)
        add_handle(handle, backing);
    else
        backing_drop(backing);
    if (exported) drop_exports(-1);
    unlock();
    return result;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    if (!keeping_books()) return cuda()->cuMemMap(address, bytes, offset, handle, flags);
    struct mapping *mapping = malloc(sizeof *mapping);
    if (!mapping) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = cuda()->cuMemMap(address, bytes, offset, handle, flags);
    if (result) {
        free(mapping);
        return result;
    }
    lock();
    *mapping = (struct mapping){backing_hold(handle), address, bytes, NULL};
    add_mapping(mapping);
    end_run(mapping->backing);
    unlock();
    return CUDA_SUCCESS;
}

static struct mapping *take_mapping(uint64_t address, struct mapping *taken) {
    struct mapping *mapping = table_take(&mappings, address).object;
    if (!mapping) return NULL;
    if (mapping->backing) mapping->backing->device->busy++;
    mapping->next = taken;
    return mapping;
}

// One call may unmap several mappings. They usually touch; only past a gap is there a search.
static struct mapping *take_range(uint64_t start, uint64_t end) {
    struct mapping *taken = NULL;
    for (struct mapping *next; start < end && (next = take_mapping(start, taken)); taken = next)
        start += next->bytes;
    if (start >= end) return taken;
    EACH_RECORD (place, mappings)
        while (place->key > start && place->key < end) taken = take_mapping(place->key, taken);
    return taken;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    if (!keeping_books()) return cuda()->cuMemUnmap(address, bytes);
    lock();
    struct mapping *taken = take_range(address, plus(address, bytes));
    unlock();

    CUresult result = cuda()->cuMemUnmap(address, bytes);

    lock();
    bool exported = false;
    for (struct mapping *mapping = taken; mapping; mapping = taken) {
        taken = mapping->next;
        if (mapping->backing) {
            mapping->backing->device->busy--;
            exported |= mapping->backing->exports > 0;
        }
        if (result) {
            add_mapping(mapping);
        } else {
            backing_drop(mapping->backing);
            free(mapping);
        }
    }
    if (exported) drop_exports(-1);
    unlock();
    return result;
}

static struct backing *backing_at(uint64_t address) {
    struct record *start = table_find(&mappings, address);
    if (start) return ((struct mapping *)start->object)->backing;
    EACH_RECORD (place, mappings) {
        struct mapping *mapping = place->object;
        if (place->key && address - place->key < mapping->bytes) return mapping->backing;
    }
    return NULL;
}

static void hold_as(CUmemGenericAllocationHandle handle, struct backing *backing) {
    if (!backing) return;
    backing->references++;
    add_handle(handle, backing);
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    CUresult result = cuda()->cuMemRetainAllocationHandle(handle, address);
    if (result || !keeping_books()) return result;
    lock();
    struct backing *backing = backing_of(*handle);
    hold_as(*handle, backing ? backing : backing_at((uintptr_t)address));
    unlock();
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    CUresult result = cuda()->cuMemExportToShareableHandle(shareable, handle, type, flags);
    if (result || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || !keeping_books())
        return result;
    int fd = *(int *)shareable;
    struct export *export = malloc(sizeof *export);
    lock();
    drop_exports(fd);
    struct backing *backing = export ? backing_hold(handle) : NULL;
    if (backing) {
        fcntl(fd, F_SETSIG, SIGIO);
        backing->exports++;
        *export = (struct export){backing, fd, inode_of(fd), exports};
        exports = export;
    }
    unlock();
    if (!backing) free(export);
    return CUDA_SUCCESS;
}

// A process that imports its own export holds one more reference to what it already pays for.
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shareable,
                                        CUmemAllocationHandleType type) {
    CUresult result = cuda()->cuMemImportFromShareableHandle(handle, shareable, type);
    if (result || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || !keeping_books())
        return result;
    int fd = (int)(intptr_t)shareable;
    lock();
    for (struct export *export = exports; export; export = export->next)
        if (export->fd == fd && is_open(export)) hold_as(*handle, export->backing);
    unlock();
    return CUDA_SUCCESS;
}
