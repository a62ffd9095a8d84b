/* Allocating, copying and sharing memory. */
#include <string.h>

#include "runtime.h"

#define ADDRESS(pointer) ((CUdeviceptr)(pointer))
#define OUTPUT(pointer) ((CUdeviceptr *)(pointer))

static cudaError_t allocate_nothing(void **pointer) {
    VALID(pointer);
    *pointer = NULL;
    return remember(start_context());
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
    if (!size) return allocate_nothing(pointer);
    IN_CONTEXT(cuMemAlloc_v2(OUTPUT(pointer), size));
}

cudaError_t cudaMallocManaged(void **pointer, size_t size, unsigned flags) {
    if (!size) return allocate_nothing(pointer);
    IN_CONTEXT(cuMemAllocManaged(OUTPUT(pointer), size, flags));
}

cudaError_t cudaMallocPitch(void **pointer, size_t *pitch, size_t width, size_t height) {
    IN_CONTEXT(cuMemAllocPitch_v2(OUTPUT(pointer), pitch, width, height, 4));
}

cudaError_t cudaFree(void *pointer) {
    if (!pointer) return remember(start_context());
    IN_CONTEXT(cuMemFree_v2(ADDRESS(pointer)));
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    IN_CONTEXT(cuMemGetInfo_v2(free, total));
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes,
                                     const void *pointer) {
    VALID(attributes);
    TRY(start_driver());
    *attributes = (struct cudaPointerAttributes){0};
    unsigned managed;
    CUpointer_attribute wanted[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER,
        CU_POINTER_ATTRIBUTE_IS_MANAGED};
    void *values[] = {&attributes->type, &attributes->device, &attributes->devicePointer,
                      &attributes->hostPointer, &managed};
    TRY(driver.cuPointerGetAttributes(sizeof values / sizeof *values, wanted, values,
                                      ADDRESS(pointer)));
    if (managed) attributes->type = cudaMemoryTypeManaged;
    return cudaSuccess;
}

/* Host memory */

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    IN_CONTEXT(cuMemHostAlloc(pointer, size, flags));
}
cudaError_t cudaMallocHost(void **pointer, size_t size) { return cudaHostAlloc(pointer, size, 0); }
cudaError_t cudaFreeHost(void *pointer) { IN_CONTEXT(cuMemFreeHost(pointer)); }
cudaError_t cudaHostRegister(void *pointer, size_t size, unsigned flags) {
    IN_CONTEXT(cuMemHostRegister_v2(pointer, size, flags));
}
cudaError_t cudaHostUnregister(void *pointer) { IN_CONTEXT(cuMemHostUnregister(pointer)); }

cudaError_t cudaHostGetDevicePointer(void **pointer, void *host, unsigned flags) {
    IN_CONTEXT(cuMemHostGetDevicePointer_v2(OUTPUT(pointer), host, flags));
}

/* Pools */

cudaError_t cudaMallocAsync(void **pointer, size_t size, cudaStream_t stream) {
    IN_CONTEXT(cuMemAllocAsync(OUTPUT(pointer), size, stream));
}

cudaError_t cudaMallocFromPoolAsync(void **pointer, size_t size, cudaMemPool_t pool,
                                    cudaStream_t stream) {
    IN_CONTEXT(cuMemAllocFromPoolAsync(OUTPUT(pointer), size, pool, stream));
}

cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream) {
    IN_CONTEXT(cuMemFreeAsync(ADDRESS(pointer), stream));
}
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int device) {
    FORWARD(cuDeviceGetDefaultMemPool(pool, device));
}
cudaError_t cudaDeviceGetMemPool(cudaMemPool_t *pool, int device) {
    FORWARD(cuDeviceGetMemPool(pool, device));
}
cudaError_t cudaDeviceSetMemPool(int device, cudaMemPool_t pool) {
    FORWARD(cuDeviceSetMemPool(device, pool));
}
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t keep) {
    FORWARD(cuMemPoolTrimTo(pool, keep));
}
cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) { FORWARD(cuMemPoolDestroy(pool)); }

cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const struct cudaMemPoolProps *properties) {
    FORWARD(cuMemPoolCreate(pool, (const CUmemPoolProps *)properties));
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute,
                                    void *value) {
    FORWARD(cuMemPoolGetAttribute(pool, (CUmemPool_attribute)attribute, value));
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute,
                                    void *value) {
    FORWARD(cuMemPoolSetAttribute(pool, (CUmemPool_attribute)attribute, value));
}

/* Copies and fills. Addresses are unified, so a copy's direction doesn't matter. */

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    IN_CONTEXT(cuMemcpy(ADDRESS(to), ADDRESS(from), size));
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    IN_CONTEXT(cuMemcpyAsync(ADDRESS(to), ADDRESS(from), size, stream));
}

cudaError_t cudaMemcpyPeer(void *to, int to_device, const void *from, int from_device,
                           size_t size) {
    return cudaMemcpy(to, from, size, cudaMemcpyDefault);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device,
                                size_t size, cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

#define RECTANGLE                                            \
    &(CUDA_MEMCPY2D){.srcMemoryType = CU_MEMORYTYPE_UNIFIED, \
                     .srcDevice = ADDRESS(from),             \
                     .srcPitch = from_pitch,                 \
                     .dstMemoryType = CU_MEMORYTYPE_UNIFIED, \
                     .dstDevice = ADDRESS(to),               \
                     .dstPitch = to_pitch,                   \
                     .WidthInBytes = width,                  \
                     .Height = height}

cudaError_t cudaMemcpy2D(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                         size_t width, size_t height, enum cudaMemcpyKind kind) {
    IN_CONTEXT(cuMemcpy2DUnaligned_v2(RECTANGLE));
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                              size_t width, size_t height, enum cudaMemcpyKind kind,
                              cudaStream_t stream) {
    IN_CONTEXT(cuMemcpy2DAsync_v2(RECTANGLE, stream));
}

cudaError_t cudaMemset(void *to, int value, size_t size) {
    IN_CONTEXT(cuMemsetD8_v2(ADDRESS(to), value, size));
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
    IN_CONTEXT(cuMemsetD8Async(ADDRESS(to), value, size, stream));
}

/* A device variable lives in its twin on the host. */

cudaError_t cudaGetSymbolAddress(void **pointer, const void *symbol) {
    VALID(pointer);
    *pointer = (void *)symbol;
    return cudaSuccess;
}

cudaError_t cudaMemcpyToSymbol(const void *symbol, const void *from, size_t size, size_t offset,
                               enum cudaMemcpyKind kind) {
    return cudaMemcpy((char *)symbol + offset, from, size, kind);
}

/* IPC */

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *pointer) {
    IN_CONTEXT(cuIpcGetMemHandle((CUipcMemHandle *)handle, ADDRESS(pointer)));
}

cudaError_t cudaIpcOpenMemHandle(void **pointer, cudaIpcMemHandle_t handle, unsigned flags) {
    CUipcMemHandle same;
    memcpy(&same, &handle, sizeof same);
    IN_CONTEXT(cuIpcOpenMemHandle_v2(OUTPUT(pointer), same, flags));
}

cudaError_t cudaIpcCloseMemHandle(void *pointer) {
    IN_CONTEXT(cuIpcCloseMemHandle(ADDRESS(pointer)));
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t *handle, cudaEvent_t event) {
    IN_CONTEXT(cuIpcGetEventHandle((CUipcEventHandle *)handle, event));
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t handle) {
    CUipcEventHandle same;
    memcpy(&same, &handle, sizeof same);
    IN_CONTEXT(cuIpcOpenEventHandle(event, same));
}
