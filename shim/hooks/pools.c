// Stream-ordered allocation, and the calls at which a pool gives memory back.
#include "hooks/hooks.h"

// Allocating

// The driver's calls for one meaning of the default stream.
struct stream_calls {
    __typeof__(cuStreamIsCapturing) *is_capturing;
    __typeof__(cuStreamGetCtx) *get_context;
    __typeof__(cuMemAllocAsync) *allocate;
    __typeof__(cuMemAllocFromPoolAsync) *allocate_from;
    __typeof__(cuMemFreeAsync) *free;
};

#define STREAM_CALLS(twin)                                                                       \
    &(struct stream_calls){cuda()->cuStreamIsCapturing##twin, cuda()->cuStreamGetCtx##twin,      \
                           cuda()->cuMemAllocAsync##twin, cuda()->cuMemAllocFromPoolAsync##twin, \
                           cuda()->cuMemFreeAsync##twin}

static CUresult device_of_stream(const struct stream_calls *calls, CUstream stream,
                                 CUdevice *ordinal) {
    if ((uintptr_t)stream <= (uintptr_t)CU_STREAM_PER_THREAD)
        return cuda()->cuCtxGetDevice(ordinal);
    CUcontext context, current;
    CUresult result = calls->get_context(stream, &context);
    if (!result) result = cuda()->cuCtxGetCurrent(&current);
    if (result || context == current) return result ? result : cuda()->cuCtxGetDevice(ordinal);
    if ((result = cuda()->cuCtxPushCurrent_v2(context))) return result;
    result = cuda()->cuCtxGetDevice(ordinal);
    cuda()->cuCtxPopCurrent_v2(&context);
    return result;
}

static CUresult choose_pool(const struct stream_calls *calls, CUstream stream, CUmemoryPool handle,
                            struct pool **pool, int *place) {
    *pool = handle ? pool_find(handle) : NULL;
    if (*pool && (*place = (*pool)->place) != ON_CURRENT_DEVICE) return CUDA_SUCCESS;

    CUresult result = device_of_stream(calls, stream, place);
    if (!result && !handle) result = cuda()->cuDeviceGetMemPool(&handle, *place);
    if (result) return result;
    if (!*pool && !(*pool = pool_find(handle))) *pool = pool_add(handle, *place);
    if (!*pool) return CUDA_ERROR_OUT_OF_MEMORY;
    if ((*pool)->place == ON_CURRENT_DEVICE) (*pool)->place = *place;
    *place = (*pool)->place;
    return CUDA_SUCCESS;
}

// An allocation can use any number of idle steps, but the gaps in at most two that are in use.
static uint64_t reusable(const struct claim *claim) {
    const struct pool *pool = claim->pool;
    uint64_t spare = pool_spare(pool), gaps = 2 * pool->step;
    if (least_of(claim->requested, spare) <= gaps) return spare;
    return least_of(spare, minus(pool->charged, pointers_pinned(pool)) + gaps);
}

static inline CUresult forward(const struct stream_calls *calls, CUdeviceptr *address, size_t bytes,
                               const CUmemoryPool *handle, CUstream stream) {
    return handle ? calls->allocate_from(address, bytes, *handle, stream)
                  : calls->allocate(address, bytes, stream);
}

// Returns whether the allocation may stand.
static inline bool settle(const struct claim *claim, CUdeviceptr address) {
    pool_read_and_lock(claim->pool);
    bool fits = !claim->pool->overgrown;
    if (fits && address) pointers_add_pooled(address, claim->requested, claim->pool);
    if (fits)
        claim_settle(claim, 0);
    else
        claim_close(claim);
    unlock();
    return fits;
}

static inline CUresult allocate(const struct stream_calls *calls, CUdeviceptr *address,
                                size_t bytes, const CUmemoryPool *handle, CUstream stream) {
    if (unlimited()) return forward(calls, address, bytes, handle, stream);
    if (!keeping_books()) return CUDA_ERROR_NOT_PERMITTED;

    // A captured allocation takes nothing yet. It is the graph's, and is admitted at launch.
    CUstreamCaptureStatus capture;
    CUresult result = calls->is_capturing(stream, &capture);
    if (result) return result;
    if (capture || (handle && !*handle)) return forward(calls, address, bytes, handle, stream);

    struct claim claim = {.call = "cuMemAllocAsync", .requested = bytes, .reusable = reusable};
    int place;
    if ((result = choose_pool(calls, stream, handle ? *handle : NULL, &claim.pool, &place)))
        return result;
    if (place == ON_HOST) return forward(calls, address, bytes, handle, stream);

    struct pool *pool = claim.pool;
    if ((result = claim_open(&claim, place))) return result;
    if (!pool->device) pool->device = claim.device;
    for (claim.hasty = true;; claim.hasty = false) {
        if ((result = claim_reserve(&claim, round_up(bytes, pool->step)))) return result;
        if ((result = forward(calls, address, bytes, handle, stream))) {
            pool_refresh(pool);
            return claim_fail(&claim, result);
        }
        if (settle(&claim, *address)) return CUDA_SUCCESS;

        // The gaps were of no use after all. What the trim can't take back now stays charged
        // until the program next synchronises.
        calls->free(*address, stream);
        *address = 0;
        pool_trim(pool);
        if (!claim.hasty) return claim_refuse(&claim);
    }
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream) {
    return allocate(STREAM_CALLS(), address, bytes, NULL, stream);
}

CUresult cuMemAllocAsync_ptsz(CUdeviceptr *address, size_t bytes, CUstream stream) {
    return allocate(STREAM_CALLS(_ptsz), address, bytes, NULL, stream);
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t bytes, CUmemoryPool pool,
                                 CUstream stream) {
    return allocate(STREAM_CALLS(), address, bytes, &pool, stream);
}

CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *address, size_t bytes, CUmemoryPool pool,
                                      CUstream stream) {
    return allocate(STREAM_CALLS(_ptsz), address, bytes, &pool, stream);
}

// A pool can't be asked where it is, so that is noted when the program first gets its handle.

static CUresult note_pool(CUresult result, const CUmemoryPool *handle, int place) {
    if (!result && keeping_books() && !pool_find(*handle)) pool_add(*handle, place);
    return result;
}

// Managed memory may move to a card even if it starts on the host.
static int place_of_pool(const CUmemLocation *location, CUmemAllocationType type) {
    int place = place_of(location);
    return place == ON_HOST && type == CU_MEM_ALLOCATION_TYPE_MANAGED ? ON_CURRENT_DEVICE : place;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    CUresult result = cuda()->cuMemPoolCreate(pool, properties);
    if (result) return result;
    return note_pool(result, pool, place_of_pool(&properties->location, properties->allocType));
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice ordinal) {
    return note_pool(cuda()->cuDeviceGetDefaultMemPool(pool, ordinal), pool, ordinal);
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice ordinal) {
    return note_pool(cuda()->cuDeviceGetMemPool(pool, ordinal), pool, ordinal);
}

CUresult cuMemGetDefaultMemPool(CUmemoryPool *pool, CUmemLocation *location,
                                CUmemAllocationType type) {
    CUresult result = cuda()->cuMemGetDefaultMemPool(pool, location, type);
    return result ? result : note_pool(result, pool, place_of_pool(location, type));
}

CUresult cuMemGetMemPool(CUmemoryPool *pool, CUmemLocation *location, CUmemAllocationType type) {
    CUresult result = cuda()->cuMemGetMemPool(pool, location, type);
    return result ? result : note_pool(result, pool, place_of_pool(location, type));
}

// Giving back

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t keep) {
    CUresult result = cuda()->cuMemPoolTrimTo(handle, keep);
    struct pool *pool = keeping_books() ? pool_find(handle) : NULL;
    if (pool) pool_refresh(pool);
    return result;
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
    struct pool *pool = keeping_books() ? pool_find(handle) : NULL;
    if (!pool) return cuda()->cuMemPoolDestroy(handle);

    // This is the last chance to learn its size, which it keeps while it has allocations.
    if (pool->live) pool_trim(pool);
    lock();
    pool->live++;  // holds the charge, and the record, until the driver has answered
    pool->destroyed = true;
    unlock();
    while (pool->readers) nap(MILLISECOND / 10);

    CUresult result = cuda()->cuMemPoolDestroy(handle);
    lock();
    pool->destroyed = !result;
    pool->live--;
    unlock();
    pool_refresh(pool);
    return result;
}

// Pools release their cache when the program synchronises, and other members may be waiting for
// it. This is also the time to notice what the finished kernels made the driver take.
static CUresult synchronised(CUresult result) {
    if (!admitted_devices || !keeping_books()) return result;
    EACH_ADMITTED (device) {
        pools_refresh(device);
        overhead_measure_if_due(device);
    }
    return result;
}

CUresult cuStreamSynchronize(CUstream stream) {
    return synchronised(cuda()->cuStreamSynchronize(stream));
}

CUresult cuStreamSynchronize_ptsz(CUstream stream) {
    return synchronised(cuda()->cuStreamSynchronize_ptsz(stream));
}

CUresult cuEventSynchronize(CUevent event) {
    return synchronised(cuda()->cuEventSynchronize(event));
}

CUresult cuCtxSynchronize(void) { return synchronised(cuda()->cuCtxSynchronize()); }

CUresult cuCtxSynchronize_v2(CUcontext context) {
    return synchronised(cuda()->cuCtxSynchronize_v2(context));
}
