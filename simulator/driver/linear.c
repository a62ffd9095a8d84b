/* Plain, pitched, managed and pinned host memory.
 *
 * Up to half a page is packed into pages that the context's other small allocations share.
 * Anything larger takes whole pages of its own.
 */
#include "driver.h"

/* Managed memory is counted as if it had all been touched on the card that allocated it. */
static struct device *payer(struct device *device, enum use use) {
    return use == USE_HOST ? NULL : device;
}

static struct heap *small_heap(struct context *context, enum use use) {
    return use == USE_LINEAR    ? &context->small
           : use == USE_MANAGED ? &context->small_managed
                                : &context->small_host;
}

static CUresult take_pages(struct device *device, struct heap *heap, size_t size, enum use use,
                           struct block **block) {
    size_t bytes = round_up(size, machine->page_size);
    TRY(device_take(payer(device, use), bytes));
    if ((*block = heap_grow(heap, bytes, size, use))) return CUDA_SUCCESS;
    device_give(payer(device, use), bytes);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult allocate_linear(CUdeviceptr *address, size_t requested, enum use use,
                                unsigned flags) {
    ENTER_SLOWLY();
    CURRENT_CONTEXT(context);
    VALID(address && requested);
    TRY(capture_check_unsafe_call());
    REQUIRE(requested <= MAX_BYTES, CUDA_ERROR_OUT_OF_MEMORY);

    context = memory_owner(context);
    size_t size = round_up(requested, ALIGNMENT);
    struct heap *heap = size <= machine->page_size / 2 ? small_heap(context, use) : NULL;
    struct block *block = heap ? heap_take(heap, size, use) : NULL;
    if (!block) TRY(take_pages(context->device, heap, size, use, &block));
    block->requested = requested;
    block->device = context->device;
    block->context = context;
    block->host_flags = flags;
    list_add(&context->blocks, &block->siblings);
    ANSWER(address, block->address);
}

void linear_free(struct block *block) {
    if (block->use == USE_IPC) {
        ipc_forget(block);
        return;
    }
    struct device *device = payer(block->device, block->use);
    size_t bytes = round_up(block->size, machine->page_size);
    if (block_delete(block)) device_give(device, bytes);
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size) {
    return allocate_linear(address, size, USE_LINEAR, 0);
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
                            unsigned element_size) {
    VALID(pitch && (element_size == 4 || element_size == 8 || element_size == 16));
    size_t row = round_up(MIN(width, MAX_BYTES), ALIGNMENT), size;
    if (__builtin_mul_overflow(row, height, &size)) size = SIZE_MAX;
    TRY(allocate_linear(address, size, USE_LINEAR, 0));
    ANSWER(pitch, row);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags) {
    VALID(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST);
    return allocate_linear(address, size, USE_MANAGED, 0);
}

CUresult device_memory_free(CUdeviceptr address, struct stream *stream) {
    if (!address) return CUDA_SUCCESS;
    struct block *block = block_at(address);
    VALID(block);
    switch (block->use) {
    case USE_LINEAR:
    case USE_MANAGED: linear_free(block); return CUDA_SUCCESS;
    case USE_POOL: pool_free(block, stream); return CUDA_SUCCESS;
    case USE_GRAPH: return graph_memory_free(block);
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    ENTER();
    TRY(capture_check_unsafe_call());
    return device_memory_free(address, NULL);
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    READY();
    CURRENT_CONTEXT(context);
    if (free_bytes) *free_bytes = device_free_bytes(context->device);
    if (total_bytes) *total_bytes = machine->cards[context->device->card].capacity;
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pointer, size_t size, unsigned flags) {
    VALID(pointer);
    CUdeviceptr address = 0;
    if (size) TRY(allocate_linear(&address, size, USE_HOST, flags));
    ANSWER(pointer, (void *)address);
}

CUresult cuMemAllocHost_v2(void **pointer, size_t size) { return cuMemHostAlloc(pointer, size, 0); }

CUresult cuMemFreeHost(void *pointer) {
    ENTER();
    if (!pointer) return CUDA_SUCCESS;
    struct block *block = block_at((CUdeviceptr)pointer);
    VALID(block && block->use == USE_HOST);
    linear_free(block);
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetFlags(unsigned *flags, void *pointer) {
    ENTER();
    struct block *block = block_around((CUdeviceptr)pointer);
    VALID(flags && block && block->use == USE_HOST);
    ANSWER(flags, block->host_flags);
}
