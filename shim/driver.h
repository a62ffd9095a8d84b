// NVIDIA's libraries: the calls that the shim hooks, and the others that it makes.
#pragma once

#include <cuda.h>
#include <nvml.h>

#include "base.h"

// Each hook is listed once, with the CUDA version that introduced its form. The list serves the
// exports, dlsym and cuGetProcAddress. A call's forms go oldest first, and a twin after its
// original. Kernel launches are not here: they go straight through.
// clang-format off
#define CUDA_HOOKS(X)                           \
    X(cuGetProcAddress, 11030)                  \
    X(cuGetProcAddress_v2, 12000)               \
    /* hooks/view.c */                          \
    X(cuMemGetInfo_v2, 3020)                    \
    X(cuDeviceTotalMem_v2, 3020)                \
    /* hooks/linear.c */                        \
    X(cuMemAlloc_v2, 3020)                      \
    X(cuMemAllocPitch_v2, 3020)                 \
    X(cuMemAllocManaged, 6000)                  \
    X(cuMemFree_v2, 3020)                       \
    X(cuMemFreeAsync, 11020)                    \
    X(cuMemFreeAsync_ptsz, 11020)               \
    /* hooks/arrays.c */                        \
    X(cuArrayCreate_v2, 3020)                   \
    X(cuArray3DCreate_v2, 3020)                 \
    X(cuArrayDestroy, 2000)                     \
    X(cuMipmappedArrayCreate, 5000)             \
    X(cuMipmappedArrayDestroy, 5000)            \
    X(cuMemMapArrayAsync, 11010)                \
    X(cuMemMapArrayAsync_ptsz, 11010)           \
    /* hooks/vmm.c */                           \
    X(cuMemCreate, 10020)                       \
    X(cuMemRelease, 10020)                      \
    X(cuMemMap, 10020)                          \
    X(cuMemUnmap, 10020)                        \
    X(cuMemRetainAllocationHandle, 11000)       \
    X(cuMemExportToShareableHandle, 10020)      \
    X(cuMemImportFromShareableHandle, 10020)    \
    /* hooks/pools.c */                         \
    X(cuMemAllocAsync, 11020)                   \
    X(cuMemAllocAsync_ptsz, 11020)              \
    X(cuMemAllocFromPoolAsync, 11020)           \
    X(cuMemAllocFromPoolAsync_ptsz, 11020)      \
    X(cuMemPoolCreate, 11020)                   \
    X(cuMemPoolDestroy, 11020)                  \
    X(cuMemPoolTrimTo, 11020)                   \
    X(cuDeviceGetDefaultMemPool, 11020)         \
    X(cuDeviceGetMemPool, 11020)                \
    X(cuMemGetDefaultMemPool, 13000)            \
    X(cuMemGetMemPool, 13000)                   \
    X(cuStreamSynchronize, 2000)                \
    X(cuStreamSynchronize_ptsz, 7000)           \
    X(cuEventSynchronize, 2000)                 \
    X(cuCtxSynchronize, 2000)                   \
    X(cuCtxSynchronize_v2, 13000)               \
    /* hooks/graphs.c */                        \
    X(cuGraphInstantiate, 10000)                \
    X(cuGraphInstantiate_v2, 11000)             \
    X(cuGraphInstantiateWithFlags, 11040)       \
    X(cuGraphInstantiateWithParams, 12000)      \
    X(cuGraphInstantiateWithParams_ptsz, 12000) \
    X(cuGraphExecUpdate, 10020)                 \
    X(cuGraphExecUpdate_v2, 12000)              \
    X(cuGraphExecDestroy, 10000)                \
    X(cuGraphUpload, 11010)                     \
    X(cuGraphUpload_ptsz, 11010)                \
    X(cuGraphLaunch, 10000)                     \
    X(cuGraphLaunch_ptsz, 10000)                \
    X(cuDeviceGraphMemTrim, 11040)              \
    /* hooks/contexts.c */                      \
    X(cuDevicePrimaryCtxRetain, 7000)           \
    X(cuDevicePrimaryCtxRelease, 7000)          \
    X(cuDevicePrimaryCtxRelease_v2, 11000)      \
    X(cuDevicePrimaryCtxReset, 7000)            \
    X(cuDevicePrimaryCtxReset_v2, 11000)        \
    X(cuCtxCreate, 2000)                        \
    X(cuCtxCreate_v2, 3020)                     \
    X(cuCtxCreate_v3, 11040)                    \
    X(cuCtxCreate_v4, 12050)                    \
    X(cuCtxDestroy, 2000)                       \
    X(cuCtxDestroy_v2, 4000)                    \
    X(cuCtxAttach, 2000)                        \
    X(cuCtxDetach, 2000)                        \
    X(cuGreenCtxCreate, 12040)                  \
    X(cuGreenCtxDestroy, 12040)                 \
    X(cuCtxSetLimit, 3010)

#define NVML_HOOKS(X)             \
    X(nvmlDeviceGetMemoryInfo, 0) \
    X(nvmlDeviceGetMemoryInfo_v2, 0)

#define CUDA_CALLS(X)                           \
    X(cuArrayGetMemoryRequirements, 0)          \
    X(cuCtxGetCurrent, 0)                       \
    X(cuCtxGetDevice, 0)                        \
    X(cuCtxPopCurrent_v2, 0)                    \
    X(cuCtxPushCurrent_v2, 0)                   \
    X(cuDeviceGetCount, 0)                      \
    X(cuDeviceGetGraphMemAttribute, 0)          \
    X(cuDeviceGetUuid_v2, 0)                    \
    X(cuDevicePrimaryCtxGetState, 0)            \
    X(cuGraphChildGraphNodeGetGraph, 0)         \
    X(cuGraphGetNodes, 0)                       \
    X(cuGraphMemAllocNodeGetParams, 0)          \
    X(cuGraphMemFreeNodeGetParams, 0)           \
    X(cuGraphNodeGetType, 0)                    \
    X(cuMemGetAllocationGranularity, 0)         \
    X(cuMemPoolGetAttribute, 0)                 \
    X(cuMipmappedArrayGetMemoryRequirements, 0) \
    X(cuStreamGetCtx, 0)                        \
    X(cuStreamGetCtx_ptsz, 0)                   \
    X(cuStreamIsCapturing, 0)                   \
    X(cuStreamIsCapturing_ptsz, 0)

#define NVML_CALLS(X)                             \
    X(nvmlDeviceGetComputeRunningProcesses_v3, 0) \
    X(nvmlDeviceGetHandleByUUID, 0)               \
    X(nvmlDeviceGetUUID, 0)                       \
    X(nvmlInit_v2, 0)

#define X(symbol, version) EXPORT __typeof__(symbol) symbol;
CUDA_HOOKS(X) NVML_HOOKS(X)
#undef X

#define X(symbol, version) __typeof__(symbol) *symbol;
struct cuda { CUDA_HOOKS(X) CUDA_CALLS(X) };
struct nvml { NVML_HOOKS(X) NVML_CALLS(X) };
#undef X
// clang-format on

// The real functions. One that the library lacks returns "not found", so none is null.
extern const struct cuda *_Atomic real_cuda;
extern const struct nvml *_Atomic real_nvml;
const struct cuda *load_cuda(void);
const struct nvml *load_nvml(void);

static inline const struct cuda *cuda(void) {
    const struct cuda *loaded = real_cuda;
    return loaded ? loaded : load_cuda();
}

static inline const struct nvml *nvml(void) {
    const struct nvml *loaded = real_nvml;
    return loaded ? loaded : load_nvml();
}
