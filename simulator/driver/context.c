/* Contexts, and the memory that they take unasked.
 *
 * A context's record is never freed, because another thread may still have it current.
 */
#include "driver.h"

enum { STACK_DEPTH = 64, DEFAULT_STACK_SIZE = 1024, MAX_STACK_SIZE = 512 << 10 };

static _Thread_local struct {
    struct context *current, *below[STACK_DEPTH];
    int depth;
} thread;

static CUresult push(struct context *context) {
    REQUIRE(thread.depth < STACK_DEPTH, CUDA_ERROR_NOT_SUPPORTED);
    thread.below[thread.depth++] = thread.current;
    ANSWER(&thread.current, context);
}

static void pop(void) { thread.current = thread.depth ? thread.below[--thread.depth] : NULL; }

CUresult context_find(CUcontext handle, struct context **context) {
    *context = handle ? object_find((uintptr_t)handle, KIND_context) : thread.current;
    REQUIRE(*context, CUDA_ERROR_INVALID_CONTEXT);
    return (*context)->active ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

struct context *context_new(struct device *device, unsigned flags) {
    struct context *context = NEW(context);
    context->device = device;
    context->flags = flags;
    context->multiprocessors = MULTIPROCESSORS;
    context->id = new_id();
    return context;
}

void context_own(struct context *context, void *itself, void (*release)(void *)) {
    struct object *object = itself;
    object->release = release;
    list_add(&context->objects, &object->siblings);
}

void context_delete_objects(struct context *context) {
    while (context->objects.first) object_delete(ITEM(context->objects.first, object, siblings));
    context->legacy_stream = NULL;
    pools_see_context(context);
}

static CUresult activate(struct context *context) {
    TRY(device_take(context->device, machine->context_cost));
    device_count_context(context->device, +1);
    context->limits[CU_LIMIT_STACK_SIZE] = DEFAULT_STACK_SIZE;
    context->limits[CU_LIMIT_PRINTF_FIFO_SIZE] = 1 << 20;
    context->limits[CU_LIMIT_MALLOC_HEAP_SIZE] = 8 << 20;
    context->active = true;
    return CUDA_SUCCESS;
}

/* VMM, pool and graph memory belong to no context, so they survive. */
static void deactivate(struct context *context) {
    if (!context->active) return;
    context_delete_objects(context);
    while (context->blocks.first) linear_free(ITEM(context->blocks.first, block, siblings));
    device_give(context->device, machine->context_cost + context->local_memory);
    device_count_context(context->device, -1);
    context->local_memory = context->peers = 0;
    context->active = false;
}

/* The primary context */

static struct context *primary(struct device *device) {
    return device->primary ? device->primary : (device->primary = context_new(device, 0));
}

CUresult context_retain_primary(struct device *device) {
    struct context *context = primary(device);
    if (!context->active) TRY(activate(context));
    context->references++;
    return CUDA_SUCCESS;
}

CUresult context_release_primary(struct device *device) {
    struct context *context = primary(device);
    REQUIRE(context->references > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (--context->references == 0) deactivate(context);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice ordinal, unsigned *flags, int *active) {
    ENTER();
    DEVICE(device, ordinal);
    VALID(flags && active);
    *flags = primary(device)->flags;
    ANSWER(active, primary(device)->active);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *handle, CUdevice ordinal) {
    unsigned flags;
    int active;
    TRY(cuDevicePrimaryCtxGetState(ordinal, &flags, &active));
    if (!active) delay_context();
    ENTER();
    DEVICE(device, ordinal);
    VALID(handle);
    TRY(context_retain_primary(device));
    ANSWER(handle, (CUcontext)device->primary);
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice ordinal) {
    ENTER();
    DEVICE(device, ordinal);
    return context_release_primary(device);
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice ordinal) {
    ENTER();
    DEVICE(device, ordinal);
    deactivate(primary(device));
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice ordinal, unsigned flags) {
    ENTER();
    DEVICE(device, ordinal);
    VALID(!(flags & ~CU_CTX_FLAGS_MASK));
    ANSWER(&primary(device)->flags, flags);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice ordinal) {
    return cuDevicePrimaryCtxRelease_v2(ordinal);
}
CUresult cuDevicePrimaryCtxReset(CUdevice ordinal) { return cuDevicePrimaryCtxReset_v2(ordinal); }

CUresult cuDevicePrimaryCtxSetFlags(CUdevice ordinal, unsigned flags) {
    return cuDevicePrimaryCtxSetFlags_v2(ordinal, flags);
}

/* Created contexts */

CUresult cuCtxCreate_v3(CUcontext *handle, CUexecAffinityParam *affinity, int count, unsigned flags,
                        CUdevice ordinal) {
    delay_context();
    ENTER();
    DEVICE(device, ordinal);
    VALID(handle && !(flags & ~CU_CTX_FLAGS_MASK) && count >= 0 && (affinity || !count));
    REQUIRE(count == 0, CUDA_ERROR_UNSUPPORTED_EXEC_AFFINITY); /* as without MPS */
    struct context *context = context_new(device, flags);
    CUresult result = activate(context);
    if (result == CUDA_SUCCESS && (result = push(context)) == CUDA_SUCCESS) {
        context->references = 1;
        ANSWER(handle, (CUcontext)context);
    }
    deactivate(context);
    object_delete(context);
    return result;
}

CUresult cuCtxCreate_v4(CUcontext *handle, CUctxCreateParams *params, unsigned flags,
                        CUdevice ordinal) {
    REQUIRE(!params || !params->cigParams, CUDA_ERROR_NOT_SUPPORTED);
    return cuCtxCreate_v3(handle, params ? params->execAffinityParams : NULL,
                          params ? params->numExecAffinityParams : 0, flags, ordinal);
}

CUresult cuCtxCreate_v2(CUcontext *handle, unsigned flags, CUdevice ordinal) {
    return cuCtxCreate_v3(handle, NULL, 0, flags, ordinal);
}

CUresult cuCtxCreate(CUcontext *handle, unsigned flags, CUdevice ordinal) {
    return cuCtxCreate_v2(handle, flags, ordinal);
}

static CUresult destroy(CUcontext handle, bool only_if_last) {
    ENTER();
    VALID(handle);
    CONTEXT(context, handle);
    REQUIRE(context != context->device->primary && !context->primary, CUDA_ERROR_INVALID_CONTEXT);
    if (only_if_last) {
        REQUIRE(context == thread.current, CUDA_ERROR_INVALID_CONTEXT);
        if (--context->references > 0) return CUDA_SUCCESS;
    }
    deactivate(context);
    if (context == thread.current) pop();
    return CUDA_SUCCESS;
}

CUresult cuCtxDestroy_v2(CUcontext handle) { return destroy(handle, false); }
CUresult cuCtxDestroy(CUcontext handle) { return destroy(handle, false); }
CUresult cuCtxDetach(CUcontext handle) { return destroy(handle, true); }

CUresult cuCtxAttach(CUcontext *handle, unsigned flags) {
    ENTER();
    CURRENT_CONTEXT(context);
    VALID(handle && flags == 0);
    context->references++;
    ANSWER(handle, (CUcontext)context);
}

/* The thread's current context */

CUresult cuCtxGetCurrent(CUcontext *handle) {
    READY();
    VALID(handle);
    ANSWER(handle, (CUcontext)thread.current);
}

CUresult cuCtxSetCurrent(CUcontext handle) {
    ENTER();
    if (!handle) {
        pop();
        return CUDA_SUCCESS;
    }
    OBJECT(context, context, handle, CUDA_ERROR_INVALID_CONTEXT);
    ANSWER(&thread.current, context);
}

CUresult cuCtxPushCurrent_v2(CUcontext handle) {
    ENTER();
    OBJECT(context, context, handle, CUDA_ERROR_INVALID_CONTEXT);
    return push(context);
}

CUresult cuCtxPopCurrent_v2(CUcontext *handle) {
    READY();
    REQUIRE(thread.current, CUDA_ERROR_INVALID_CONTEXT);
    if (handle) *handle = (CUcontext)thread.current;
    pop();
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext handle) { return cuCtxPushCurrent_v2(handle); }
CUresult cuCtxPopCurrent(CUcontext *handle) { return cuCtxPopCurrent_v2(handle); }

/* Queries */

#define QUERY(handle, output, value) \
    ENTER();                         \
    CONTEXT(context, handle);        \
    VALID(output);                   \
    ANSWER(output, value)

CUresult cuCtxGetDevice(CUdevice *ordinal) {
    READY();
    CURRENT_CONTEXT(context);
    VALID(ordinal);
    ANSWER(ordinal, context->device->ordinal);
}

CUresult cuCtxGetDevice_v2(CUdevice *ordinal, CUcontext handle) {
    QUERY(handle, ordinal, context->device->ordinal);
}
CUresult cuCtxGetFlags(unsigned *flags) { QUERY(NULL, flags, context->flags); }
CUresult cuCtxGetId(CUcontext handle, unsigned long long *id) { QUERY(handle, id, context->id); }
CUresult cuCtxGetApiVersion(CUcontext handle, unsigned *version) { QUERY(handle, version, 3020); }

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    if (least) *least = 0;
    if (greatest) *greatest = HIGHEST_PRIORITY;
    return CUDA_SUCCESS;
}

static CUresult set_peer_access(CUcontext peer_handle, bool enabled) {
    ENTER();
    CURRENT_CONTEXT(context);
    CONTEXT(peer, peer_handle);
    REQUIRE(peer->device != context->device && !machine->mig, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    uint32_t bit = 1u << peer->device->ordinal;
    REQUIRE(enabled == !(context->peers & bit),
            enabled ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED : CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
    ANSWER(&context->peers, context->peers ^ bit);
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    return set_peer_access(peer, true);
}
CUresult cuCtxDisablePeerAccess(CUcontext peer) { return set_peer_access(peer, false); }

/* Limits */

/* Every thread that the card can run gets a stack. The default size is in the context's cost. */
static CUresult set_stack(struct context *context, size_t size) {
    VALID(size <= MAX_STACK_SIZE);
    size_t extra = MAX(size, DEFAULT_STACK_SIZE) - DEFAULT_STACK_SIZE;
    size_t bytes =
        round_up(extra * MULTIPROCESSORS * THREADS_PER_MULTIPROCESSOR, machine->page_size);
    if (bytes > context->local_memory)
        TRY(device_take(context->device, bytes - context->local_memory));
    else
        device_give(context->device, context->local_memory - bytes);
    context->local_memory = bytes;
    ANSWER(&context->limits[CU_LIMIT_STACK_SIZE], size);
}

CUresult context_grow_stack(struct context *context, size_t size) {
    context = memory_owner(context);
    return size > context->limits[CU_LIMIT_STACK_SIZE] ? set_stack(context, size) : CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
    ENTER();
    CURRENT_CONTEXT(context);
    VALID(limit < CU_LIMIT_MAX);
    if (limit == CU_LIMIT_STACK_SIZE) return set_stack(memory_owner(context), value);
    ANSWER(&memory_owner(context)->limits[limit], value);
}

CUresult cuCtxGetLimit(size_t *value, CUlimit limit) {
    VALID(limit < CU_LIMIT_MAX);
    QUERY(NULL, value, memory_owner(context)->limits[limit]);
}
