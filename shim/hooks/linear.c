// Memory known by its address: plain, pitched and managed allocations, and freeing any pointer.
//
// The driver takes whole pages, and packs allocations of up to half a page into shared ones. So
// the charge is for the pages that an allocation's addresses touch, each counted once.
#include <stdlib.h>

#include "hooks/hooks.h"

// A record that is passed through the stack costs more than the work that is done on it.
#define INLINE static inline __attribute__((always_inline))

enum { LINEAR, MANAGED, POOLED };  // a pooled allocation's `owner` is its pool's number
enum { ALIGNMENT = 512 };          // of an address, and of a pitch

static PER_PROCESS struct table pointers;

// Pages that are partly filled: `bytes` is how far, and `kind` whether more may be packed in.
static PER_PROCESS struct table pages;

// Adds or removes part of a page. Returns the page's size if that took or emptied it.
INLINE uint64_t count_part(struct record allocation, uint64_t start, uint64_t end, bool add) {
    uint64_t size = devices[allocation.ordinal].page, bytes = round_up(end - start, ALIGNMENT);
    struct record *page = table_find(&pages, start & -size);
    if (add && !page) {
        struct record opened = allocation;
        opened.key = start & -size;
        opened.bytes = bytes;
        opened.kind = allocation.bytes <= size / 2;
        table_put(&pages, opened);
        return size;
    }
    if (!page) return 0;
    page->bytes = add ? page->bytes + bytes : minus(page->bytes, bytes);
    if (page->bytes) return 0;
    table_remove(&pages, page);
    return size;
}

INLINE uint64_t count_pages(struct record allocation, bool add) {
    uint64_t size = devices[allocation.ordinal].page;
    uint64_t start = allocation.key, end = start + allocation.bytes;
    uint64_t first = round_up(start, size), last = end & -size;
    if (first > last) return count_part(allocation, start, end, add);
    return last - first + (start < first ? count_part(allocation, start, first, add) : 0) +
           (last < end ? count_part(allocation, last, end, add) : 0);
}

INLINE void drop(struct record record) {
    struct device *device = &devices[record.ordinal];
    if (record.kind == POOLED) {
        struct pool *pool = pool_numbered(record.owner);
        store(pool->live, pool->live - record.bytes);
        return;
    }
    uint64_t bytes = count_pages(record, false);
    if (record.kind == MANAGED) device->managed = minus(device->managed, bytes);
    device_refund(device, bytes);
}

// If the driver hands out an address that we still list, it was freed in a way we didn't see.
INLINE void add(struct record record) {
    struct record stale = table_put(&pointers, record);
    if (stale.key) drop(stale);
}

void pointers_add_pooled(CUdeviceptr address, uint64_t bytes, struct pool *pool) {
    store(pool->live, pool->live + bytes);
    add((struct record){address, .bytes = bytes, .owner = pool->number, .kind = POOLED,
                        .ordinal = pool->device->ordinal});
}

uint64_t pointers_pinned(const struct pool *pool) {
    struct table ends = {0};  // only an allocation's first and last steps can be shared
    uint64_t step = pool->step, inner = 0;
    EACH_RECORD (record, pointers) {
        if (!record->key || record->kind != POOLED || record->owner != pool->number) continue;
        uint64_t first = record->key / step, last = (record->key + record->bytes - 1) / step;
        inner += minus(last, first + 1);
        table_put(&ends, (struct record){.key = first + 1});
        table_put(&ends, (struct record){.key = last + 1});
    }
    free(ends.records);
    return (inner + ends.count) * step;
}

void pointers_drop_owned(struct owner owner) {
    EACH_RECORD (place, pointers)
        while (place->key && place->kind != POOLED && owned_by(place, owner))
            drop(table_take(&pointers, place->key));
}

// With under a page left in the quota, a small request may still fit in a page that we hold.
static uint64_t gaps_in_pages(const struct claim *claim) {
    uint64_t size = claim->device->page, bytes = round_up(claim->requested, ALIGNMENT), gaps = 0;
    if (bytes > size / 2) return 0;
    EACH_RECORD (page, pages)
        if (page->key && page->kind && page->ordinal == claim->device->ordinal &&
            page->bytes + bytes <= size)
            gaps += size - page->bytes;
    return gaps;
}

INLINE CUresult reserve(struct claim *claim) {
    claim->reusable = gaps_in_pages;
    CUresult result = claim_open(claim, ON_CURRENT_DEVICE);
    return result ? result : claim_reserve(claim, round_up(claim->requested, claim->device->page));
}

INLINE CUresult settle(struct claim *claim, CUresult result, CUdeviceptr *address, uint64_t bytes,
                       uint8_t kind) {
    if (result || !*address) return claim_fail(claim, result);
    struct record record = {*address, .bytes = bytes, .kind = kind,
                            .ordinal = claim->device->ordinal};
    CUcontext context = current_created_context();

    lock();
    record.owner = owner_number(claim->device, context);
    add(record);
    uint64_t taken = count_pages(record, true);
    bool fits = claim_settle(claim, taken);
    if (fits && kind == MANAGED) claim->device->managed += taken;
    if (!fits) {
        table_take(&pointers, record.key);
        count_pages(record, false);
    }
    unlock();
    if (fits) return CUDA_SUCCESS;

    cuda()->cuMemFree_v2(*address);
    *address = 0;
    return claim_refuse(claim);
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
    if (unlimited()) return cuda()->cuMemAlloc_v2(address, bytes);
    struct claim claim = {.call = "cuMemAlloc", .requested = bytes};
    CUresult result = reserve(&claim);
    if (result) return result;
    return settle(&claim, cuda()->cuMemAlloc_v2(address, bytes), address, bytes, LINEAR);
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
                            unsigned element) {
    if (unlimited()) return cuda()->cuMemAllocPitch_v2(address, pitch, width, height, element);
    struct claim claim = {.call = "cuMemAllocPitch",
                          .requested = times(round_up(width, ALIGNMENT), height)};
    CUresult result = reserve(&claim);
    if (result) return result;
    result = cuda()->cuMemAllocPitch_v2(address, pitch, width, height, element);
    return settle(&claim, result, address, result ? 0 : *pitch * height, LINEAR);
}

// Managed pages can arrive on the card at any time, and can't be refused then. So all count now.
CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags) {
    if (unlimited()) return cuda()->cuMemAllocManaged(address, bytes, flags);
    struct claim claim = {.call = "cuMemAllocManaged", .requested = bytes};
    CUresult result = reserve(&claim);
    if (result) return result;
    return settle(&claim, cuda()->cuMemAllocManaged(address, bytes, flags), address, bytes,
                  MANAGED);
}

// The record goes before the driver's call, as another thread may be given the address at once.
// The charge goes after it, as until then the memory is still taken.
INLINE struct record begin_free(CUdeviceptr address) {
    if (!address || !keeping_books()) return (struct record){0};
    lock();
    struct record record = table_take(&pointers, address);
    if (record.key)
        devices[record.ordinal].busy++;
    else
        graphs_forget_pointer(address);
    unlock();
    return record;
}

INLINE CUresult end_free(struct record record, CUresult result) {
    if (!record.key) return result;
    lock();
    devices[record.ordinal].busy--;
    if (result)
        add(record);
    else
        drop(record);
    unlock();
    return result;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    struct record record = begin_free(address);
    CUresult result = end_free(record, cuda()->cuMemFree_v2(address));
    if (record.key) pools_refresh(&devices[record.ordinal]);  // this call synchronises
    return result;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    struct record record = begin_free(address);
    return end_free(record, cuda()->cuMemFreeAsync(address, stream));
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream) {
    struct record record = begin_free(address);
    return end_free(record, cuda()->cuMemFreeAsync_ptsz(address, stream));
}
