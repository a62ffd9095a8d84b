/* Hands out device addresses.
 *
 * An arena is mapped once and cut into spans of one size, a power of two, which are recycled. A
 * span holds one block, or several that a heap splits and joins.
 */
#include <sys/mman.h>

#include "driver.h"

enum { ADDRESS_BITS = 48, ARENA_BITS = 30, GAPS_TRIED = 16 };

struct arena {
    CUdeviceptr base;
    int span_bits;
    struct span spans[];
};

static struct arena *arenas[1 << (ADDRESS_BITS - ARENA_BITS)]; /* by address */
static struct span *unused_spans[ADDRESS_BITS];                /* by size */
static struct table blocks;                                    /* by address; no gaps */

static int log2_floor(size_t size) { return 63 - __builtin_clzll(size); }

static void add_arena(int span_bits) {
    size_t unit = (size_t)1 << ARENA_BITS, span_size = (size_t)1 << span_bits;
    size_t size = MAX(unit, span_size), count = size / span_size;
    void *memory = mmap(NULL, size + unit, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return;
    madvise(memory, size + unit, MADV_NOHUGEPAGE);
    madvise(memory, size + unit, MADV_DONTDUMP);

    struct arena *arena = allocate(sizeof *arena + count * sizeof(struct span));
    arena->base = round_up((uintptr_t)memory, unit);
    arena->span_bits = span_bits;
    for (size_t offset = 0; offset < size; offset += unit)
        arenas[(arena->base + offset) >> ARENA_BITS] = arena;
    while (count--) {
        arena->spans[count] = (struct span){.base = arena->base + count * span_size,
                                            .size = span_size,
                                            .next_unused = unused_spans[span_bits]};
        unused_spans[span_bits] = &arena->spans[count];
    }
}

/* A block that covers a new span of at least this size. */
static struct block *new_span(size_t size) {
    if (size > MAX_BYTES) return NULL;
    int bits = log2_floor(MAX(size, machine->page_size) - 1) + 1;
    if (!unused_spans[bits]) add_arena(bits);
    struct span *span = unused_spans[bits];
    if (!span) return NULL;
    unused_spans[bits] = span->next_unused;

    struct block *block = span->first = allocate(sizeof *block);
    block->address = span->base;
    block->size = span->size;
    block->span = span;
    return block;
}

static void add_gap(struct block *gap) {
    int bin = log2_floor(gap->size);
    list_add(&gap->heap->gaps[bin], &gap->siblings);
    gap->heap->filled_bins |= (uint64_t)1 << bin;
}

static void remove_gap(struct block *gap) {
    int bin = log2_floor(gap->size);
    list_remove(&gap->siblings);
    if (!gap->heap->gaps[bin].first) gap->heap->filled_bins &= ~((uint64_t)1 << bin);
}

static struct block *occupy(struct block *block, size_t size, enum use use) {
    if (block->heap && block->size > size) {
        struct block *rest = allocate(sizeof *rest);
        rest->address = block->address + size;
        rest->size = block->size - size;
        rest->span = block->span;
        rest->heap = block->heap;
        rest->before = block;
        rest->after = block->after;
        if (rest->after) rest->after->before = rest;
        block->after = rest;
        add_gap(rest);
    }
    block->size = block->requested = size;
    block->use = use;
    block->id = new_id();
    table_add(&blocks, block->address, block);
    return block;
}

struct block *block_alone(size_t size, enum use use) { return heap_grow(NULL, size, size, use); }

struct block *heap_grow(struct heap *heap, size_t span_size, size_t size, enum use use) {
    struct block *block = new_span(span_size);
    if (!block) return NULL;
    block->heap = heap;
    return occupy(block, size, use);
}

static struct block *find_gap(struct heap *heap, size_t size) {
    int bin = log2_floor(size), tried = 0;
    for (struct link *link = heap->gaps[bin].first; link && tried++ < GAPS_TRIED; link = link->next)
        if (ITEM(link, block, siblings)->size >= size) return ITEM(link, block, siblings);
    uint64_t larger = heap->filled_bins >> bin >> 1;
    return larger ? ITEM(heap->gaps[bin + 1 + __builtin_ctzll(larger)].first, block, siblings)
                  : NULL;
}

struct block *heap_take(struct heap *heap, size_t size, enum use use) {
    struct block *gap = find_gap(heap, size);
    if (!gap) return NULL;
    remove_gap(gap);
    return occupy(gap, size, use);
}

static void absorb_next(struct block *block) {
    struct block *next = block->after;
    block->size += next->size;
    block->after = next->after;
    if (block->after) block->after->before = block;
    free(next);
}

bool block_delete(struct block *block) {
    table_remove(&blocks, block->address);
    list_remove(&block->siblings);
    block->use = USE_NONE;
    block->context = NULL;
    if (block->after && block->after->use == USE_NONE) {
        remove_gap(block->after);
        absorb_next(block);
    }
    if (block->before && block->before->use == USE_NONE) {
        block = block->before;
        remove_gap(block);
        absorb_next(block);
    }
    if (block->before || block->after) {
        add_gap(block);
        return false;
    }

    struct span *span = block->span, **unused = &unused_spans[log2_floor(span->size)];
    span->first = NULL;
    span->next_unused = *unused;
    *unused = span;
    free(block);
    return true;
}

struct block *block_at(CUdeviceptr address) { return table_find(&blocks, address); }

struct block *block_around(CUdeviceptr address) {
    struct block *block = block_at(address);
    if (block) return block;
    struct arena *arena = address >> ADDRESS_BITS ? NULL : arenas[address >> ARENA_BITS];
    if (!arena) return NULL;
    block = arena->spans[(address - arena->base) >> arena->span_bits].first;
    while (block && address >= block->address + block->size) block = block->after;
    return block && block->use != USE_NONE ? block : NULL;
}
