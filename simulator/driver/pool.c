/* Stream-ordered pools.
 *
 * A pool's addresses are cut into steps, and a step needs backing while any allocation touches it.
 * Backing that no step needs stays reserved until a synchronisation or a trim releases it.
 */
#include "pool.h"

#include "stream.h"

#define POOL_SPAN ((size_t)16 << 30)

/* Frees on one stream that the host has not seen complete, so their backing can't be released. */
struct unseen {
    struct link siblings;
    struct context *context;
    uint64_t stream_id, moment;
    size_t bytes;
};

static struct list pools;

static void shrink(struct pool *pool, size_t keep) {
    size_t busy = pool->needed;
    EACH_LINK (link, &pool->unseen) busy += ITEM(link, unseen, siblings)->bytes;
    keep = round_up(MIN(MAX(keep, busy), pool->reserved), machine->pool_step);
    device_give(pool->device, pool->reserved - keep);
    pool->reserved = keep;
}

static void release_pool(void *itself) {
    struct pool *pool = itself;
    EACH_LINK (link, &pool->unseen) free(ITEM(link, unseen, siblings));
    device_give(pool->device, pool->reserved);
}

struct pool *pool_new(struct device *device, CUmemPoolProps properties) {
    struct pool *pool = NEW(pool);
    pool->device = device;
    pool->properties = properties;
    for (size_t i = 0; i < sizeof pool->reuse / sizeof *pool->reuse; i++) pool->reuse[i] = true;
    pool->object.release = release_pool;
    list_add(&pools, &pool->object.siblings);
    return pool;
}

/* Allocating and freeing */

/* Adds (+1) or removes (-1) a block from its steps. Only the first and last can be shared. */
static void count_steps(struct pool *pool, struct block *block, int change) {
    struct span *span = block->span;
    int bits = __builtin_ctzll(machine->pool_step);
    if (!span->step_users)
        span->step_users = allocate((span->size >> bits) * sizeof *span->step_users);
    size_t offset = block->address - span->base;
    size_t first = offset >> bits, last = (offset + block->size - 1) >> bits;

    size_t steps = last - first + 1;
    unsigned alone = change > 0;
    steps -= (span->step_users[first] += change) != alone;
    if (last != first) steps -= (span->step_users[last] += change) != alone;
    pool->needed += change * (steps << bits);
}

static void remove_block(struct pool *pool, struct block *block) {
    count_steps(pool, block, -1);
    block_delete(block);
}

static CUresult grow(struct pool *pool) {
    if (pool->needed <= pool->reserved) return CUDA_SUCCESS;
    size_t most = pool->properties.maxSize;
    REQUIRE(!most || pool->needed - machine->pool_step < most, CUDA_ERROR_OUT_OF_MEMORY);
    TRY(device_take(pool->device, pool->needed - pool->reserved));
    pool->reserved = pool->needed;
    pool->reserved_high = MAX(pool->reserved_high, pool->reserved);
    return CUDA_SUCCESS;
}

static struct unseen *unseen_on(struct pool *pool, struct stream *stream) {
    EACH_LINK (link, &pool->unseen)
        if (ITEM(link, unseen, siblings)->stream_id == stream->id)
            return ITEM(link, unseen, siblings);
    struct unseen *unseen = allocate(sizeof *unseen);
    unseen->context = stream->context;
    unseen->stream_id = stream->id;
    list_add(&pool->unseen, &unseen->siblings);
    return unseen;
}

static CUresult allocate_in_graph(CUdeviceptr *address, size_t size, struct pool *pool,
                                  struct stream *stream) {
    CUDA_MEM_ALLOC_NODE_PARAMS params = {.poolProps = {.allocType = pool->properties.allocType,
                                                       .location = pool->properties.location},
                                         .bytesize = size};
    struct node *node;
    TRY(graph_add_allocation(capture_graph(stream), &stream->frontier, &params, &node));
    capture_advance(stream, node);
    ANSWER(address, params.dptr);
}

static CUresult pool_allocate(CUdeviceptr *address, size_t requested, struct pool *pool,
                              struct stream *stream) {
    VALID(address);
    if (!requested) ANSWER(address, 0);
    if (stream->capture) return allocate_in_graph(address, requested, pool, stream);
    size_t most = pool->device ? machine->cards[pool->device->card].capacity : MAX_BYTES;
    REQUIRE(requested <= most, CUDA_ERROR_OUT_OF_MEMORY);

    size_t size = round_up(requested, ALIGNMENT);
    struct block *block = heap_take(&pool->heap, size, USE_POOL);
    if (!block) block = heap_grow(&pool->heap, MAX(size, POOL_SPAN), size, USE_POOL);
    REQUIRE(block, CUDA_ERROR_OUT_OF_MEMORY);
    count_steps(pool, block, +1);
    if (grow(pool) != CUDA_SUCCESS) {
        remove_block(pool, block);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }

    block->requested = requested;
    block->device = pool->device;
    block->pool = pool;
    pool->used += requested;
    pool->used_high = MAX(pool->used_high, pool->used);
    struct unseen *reused = unseen_on(pool, stream);
    reused->bytes -= MIN(reused->bytes, size);
    ANSWER(address, block->address);
}

void pool_free(struct block *block, struct stream *stream) {
    struct pool *pool = block->pool;
    if (stream) {
        struct unseen *unseen = unseen_on(pool, stream);
        unseen->bytes += block->size;
        unseen->moment = new_id();
    }
    pool->used -= block->requested;
    remove_block(pool, block);
    if (pool->destroyed && !pool->used) object_delete(pool);
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream handle) {
    ENTER_SLOWLY();
    USABLE_STREAM(stream, handle);
    return pool_allocate(address, size, pool_current(stream->context->device), stream);
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool_handle,
                                 CUstream stream_handle) {
    ENTER_SLOWLY();
    USABLE_STREAM(stream, stream_handle);
    POOL(pool, pool_handle);
    return pool_allocate(address, size, pool, stream);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
    ENTER();
    USABLE_STREAM(stream, handle);
    if (!address || !stream->capture) return device_memory_free(address, stream);
    struct node *node;
    TRY(graph_add_free(capture_graph(stream), &stream->frontier, address, &node));
    capture_advance(stream, node);
    return CUDA_SUCCESS;
}

/* Releasing backing */

static void see(struct context *context, uint64_t stream_id, uint64_t moment) {
    EACH_LINK (pool_link, &pools)
        EACH_LINK (link, &ITEM(pool_link, pool, object.siblings)->unseen) {
            struct unseen *unseen = ITEM(link, unseen, siblings);
            if (unseen->context == context || memory_owner(unseen->context) == context ||
                (unseen->stream_id == stream_id && unseen->moment <= moment)) {
                list_remove(link);
                free(unseen);
            }
        }
}

void pools_see_context(struct context *context) { see(context, 0, 0); }
void pools_see_stream(uint64_t stream_id, uint64_t moment) { see(NULL, stream_id, moment); }

void pools_release_excess(void) {
    EACH_LINK (link, &pools) {
        struct pool *pool = ITEM(link, pool, object.siblings);
        if (!pool->destroyed) shrink(pool, pool->threshold & -machine->pool_step);
    }
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t keep) {
    ENTER();
    POOL(pool, handle);
    shrink(pool, keep);
    return CUDA_SUCCESS;
}
