/* Copies and fills. Large ones are skipped, so that a large tensor costs the host nothing. */
#include "stream.h"

enum { LARGEST_COPY = 1 << 20 };

static void copy(const struct work *work) {
    if (work->copy.height > LARGEST_COPY / work->copy.width) return;
    for (size_t row = 0; row < work->copy.height; row++)
        memmove(work->copy.to + row * work->copy.to_pitch,
                work->copy.from + row * work->copy.from_pitch, work->copy.width);
}

static void fill(const struct work *work) {
    size_t size = work->fill.element_size;
    if (work->fill.count > LARGEST_COPY / size) return;
    if (size == 1)
        memset(work->fill.to, work->fill.value, work->fill.count);
    else
        for (size_t i = 0; i < work->fill.count; i++)
            memcpy(work->fill.to + i * size, &work->fill.value, size);
}

void work_run(const struct work *work) {
    if (work->type == CU_GRAPH_NODE_TYPE_MEMCPY) copy(work);
    if (work->type == CU_GRAPH_NODE_TYPE_MEMSET) fill(work);
    if (work->type == CU_GRAPH_NODE_TYPE_HOST) {
        driver_unlock();
        work->host.function(work->host.argument);
        driver_lock();
    }
}

/* A call without Async in its name waits for stream 0, which a capture forbids. */
static CUresult submit(struct work work, CUstream handle, bool wait) {
    ENTER();
    if (wait) {
        STREAM(stream, handle);
        REQUIRE(!stream->capture, capture_refuse(stream->capture));
    }
    return stream_submit(handle, work);
}

static CUresult submit_copy(uintptr_t to, size_t to_pitch, uintptr_t from, size_t from_pitch,
                            size_t width, size_t height, CUstream stream, bool wait) {
    if (!width || !height) return CUDA_SUCCESS;
    VALID(to && from);
    struct work work = {CU_GRAPH_NODE_TYPE_MEMCPY,
                        .copy = {(char *)to, (char *)from, to_pitch, from_pitch, width, height}};
    return submit(work, stream, wait);
}

#define COPY(name, async_name, To, From)                                                  \
    CUresult name(To to, From from, size_t size) {                                        \
        return submit_copy((uintptr_t)to, 0, (uintptr_t)from, 0, size, 1, NULL, true);    \
    }                                                                                     \
    CUresult async_name(To to, From from, size_t size, CUstream stream) {                 \
        return submit_copy((uintptr_t)to, 0, (uintptr_t)from, 0, size, 1, stream, false); \
    }

COPY(cuMemcpy, cuMemcpyAsync, CUdeviceptr, CUdeviceptr)
COPY(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, CUdeviceptr, CUdeviceptr)
COPY(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, CUdeviceptr, const void *)
COPY(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, void *, CUdeviceptr)

CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                      CUcontext from_context, size_t size) {
    return cuMemcpy(to, from, size);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t size, CUstream stream) {
    return cuMemcpyAsync(to, from, size, stream);
}

static CUresult copy_2d(const CUDA_MEMCPY2D *c, CUstream stream, bool wait) {
    VALID(c);
    REQUIRE(c->srcMemoryType != CU_MEMORYTYPE_ARRAY && c->dstMemoryType != CU_MEMORYTYPE_ARRAY,
            CUDA_ERROR_NOT_SUPPORTED);
    uintptr_t from = c->srcMemoryType == CU_MEMORYTYPE_HOST ? (uintptr_t)c->srcHost : c->srcDevice;
    uintptr_t to = c->dstMemoryType == CU_MEMORYTYPE_HOST ? (uintptr_t)c->dstHost : c->dstDevice;
    return submit_copy(to + c->dstY * c->dstPitch + c->dstXInBytes, c->dstPitch,
                       from + c->srcY * c->srcPitch + c->srcXInBytes, c->srcPitch, c->WidthInBytes,
                       c->Height, stream, wait);
}

CUresult cuMemcpy2D_v2(const CUDA_MEMCPY2D *c) { return copy_2d(c, NULL, true); }
CUresult cuMemcpy2DUnaligned_v2(const CUDA_MEMCPY2D *c) { return copy_2d(c, NULL, true); }
CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *c, CUstream stream) {
    return copy_2d(c, stream, false);
}

static CUresult submit_fill(CUdeviceptr to, uint32_t value, size_t element_size, size_t count,
                            CUstream stream, bool wait) {
    if (!count) return CUDA_SUCCESS;
    VALID(to);
    struct work work = {CU_GRAPH_NODE_TYPE_MEMSET,
                        .fill = {(char *)to, count, element_size, value}};
    return submit(work, stream, wait);
}

#define FILL(bits)                                                                      \
    CUresult cuMemsetD##bits##_v2(CUdeviceptr to, uint##bits##_t value, size_t count) { \
        return submit_fill(to, value, sizeof value, count, NULL, true);                 \
    }                                                                                   \
    CUresult cuMemsetD##bits##Async(CUdeviceptr to, uint##bits##_t value, size_t count, \
                                    CUstream stream) {                                  \
        return submit_fill(to, value, sizeof value, count, stream, false);              \
    }

FILL(8)
FILL(16)
FILL(32)
