/* Green contexts: some multiprocessors of a primary context, whose memory they share. */
#include "stream.h"

enum { PARTITION = 4 };

struct resources {
    struct object object;
    unsigned multiprocessors;
};

struct green {
    struct object object;
    struct context *context;
};

#define GREEN(name, handle) OBJECT(green, name, handle, CUDA_ERROR_INVALID_CONTEXT)

static CUresult describe(CUdevResource *resource, CUdevResourceType type,
                         unsigned multiprocessors) {
    VALID(resource);
    REQUIRE(type == CU_DEV_RESOURCE_TYPE_SM, CUDA_ERROR_INVALID_RESOURCE_TYPE);
    ANSWER(resource,
           ((CUdevResource){.type = type, .sm = {multiprocessors, PARTITION, PARTITION}}));
}

CUresult cuDeviceGetDevResource(CUdevice ordinal, CUdevResource *resource, CUdevResourceType type) {
    READY();
    DEVICE(device, ordinal);
    return describe(resource, type, MULTIPROCESSORS);
}

CUresult cuCtxGetDevResource(CUcontext handle, CUdevResource *resource, CUdevResourceType type) {
    ENTER();
    CONTEXT(context, handle);
    return describe(resource, type, context->multiprocessors);
}

CUresult cuGreenCtxGetDevResource(CUgreenCtx handle, CUdevResource *resource,
                                  CUdevResourceType type) {
    ENTER();
    GREEN(green, handle);
    return describe(resource, type, green->context->multiprocessors);
}

CUresult cuDevSmResourceSplitByCount(CUdevResource *groups, unsigned *count,
                                     const CUdevResource *whole, CUdevResource *rest,
                                     unsigned flags, unsigned least) {
    READY();
    VALID(count && whole && least <= whole->sm.smCount);
    unsigned total = whole->sm.smCount, each = round_up(MAX(least, 1), PARTITION);
    *count = groups ? MIN(*count, total / each) : total / each;
    for (unsigned i = 0; groups && i < *count; i++) TRY(describe(&groups[i], whole->type, each));
    return rest ? describe(rest, whole->type, total - *count * each) : CUDA_SUCCESS;
}

CUresult cuDevResourceGenerateDesc(CUdevResourceDesc *handle, CUdevResource *parts,
                                   unsigned count) {
    ENTER();
    VALID(handle && parts && count);
    struct resources *resources = NEW(resources);
    for (unsigned i = 0; i < count; i++) resources->multiprocessors += parts[i].sm.smCount;
    ANSWER(handle, (CUdevResourceDesc)resources);
}

CUresult cuGreenCtxCreate(CUgreenCtx *handle, CUdevResourceDesc description, CUdevice ordinal,
                          unsigned flags) {
    delay_context();
    ENTER();
    DEVICE(device, ordinal);
    OBJECT(resources, resources, description, CUDA_ERROR_INVALID_VALUE);
    VALID(handle && flags == CU_GREEN_CTX_DEFAULT_STREAM);
    TRY(context_retain_primary(device));
    struct green *green = NEW(green);
    green->context = context_new(device, 0);
    green->context->primary = device->primary;
    green->context->green = green;
    green->context->multiprocessors = resources->multiprocessors;
    green->context->active = true;
    ANSWER(handle, (CUgreenCtx)green);
}

CUresult cuGreenCtxDestroy(CUgreenCtx handle) {
    ENTER();
    GREEN(green, handle);
    struct context *context = green->context;
    context_delete_objects(context);
    context->active = false;
    object_delete(green);
    return context_release_primary(context->device);
}

CUresult cuCtxFromGreenCtx(CUcontext *context, CUgreenCtx handle) {
    ENTER();
    GREEN(green, handle);
    VALID(context);
    ANSWER(context, (CUcontext)green->context);
}

CUresult cuGreenCtxStreamCreate(CUstream *stream, CUgreenCtx handle, unsigned flags, int priority) {
    ENTER();
    GREEN(green, handle);
    VALID(stream && flags == CU_STREAM_NON_BLOCKING);
    ANSWER(stream, (CUstream)stream_new(green->context, flags, priority));
}
