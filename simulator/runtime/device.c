/* Devices and their properties. */
#include "runtime.h"

cudaError_t cudaGetDeviceCount(int *count) {
    VALID(count);
    *count = 0;
    FORWARD(cuDeviceGetCount(count));
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    VALID(properties);
    TRY(start_driver());
    *properties = (struct cudaDeviceProp){0};
    TRY(driver.cuDeviceGetName(properties->name, sizeof properties->name, device));
    TRY(driver.cuDeviceGetUuid(&properties->uuid, device));
    TRY(driver.cuDeviceTotalMem_v2(&properties->totalGlobalMem, device));

    int value;
#define GET(member, attribute)                                                         \
    TRY(driver.cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_##attribute, device)); \
    properties->member = value
    GET(major, COMPUTE_CAPABILITY_MAJOR);
    GET(minor, COMPUTE_CAPABILITY_MINOR);
    GET(multiProcessorCount, MULTIPROCESSOR_COUNT);
    GET(maxThreadsPerMultiProcessor, MAX_THREADS_PER_MULTIPROCESSOR);
    GET(maxBlocksPerMultiProcessor, MAX_BLOCKS_PER_MULTIPROCESSOR);
    GET(regsPerMultiprocessor, MAX_REGISTERS_PER_MULTIPROCESSOR);
    GET(sharedMemPerMultiprocessor, MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
    GET(maxThreadsPerBlock, MAX_THREADS_PER_BLOCK);
    GET(regsPerBlock, MAX_REGISTERS_PER_BLOCK);
    GET(sharedMemPerBlock, MAX_SHARED_MEMORY_PER_BLOCK);
    GET(sharedMemPerBlockOptin, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    GET(reservedSharedMemPerBlock, RESERVED_SHARED_MEMORY_PER_BLOCK);
    GET(maxThreadsDim[0], MAX_BLOCK_DIM_X);
    GET(maxThreadsDim[1], MAX_BLOCK_DIM_Y);
    GET(maxThreadsDim[2], MAX_BLOCK_DIM_Z);
    GET(maxGridSize[0], MAX_GRID_DIM_X);
    GET(maxGridSize[1], MAX_GRID_DIM_Y);
    GET(maxGridSize[2], MAX_GRID_DIM_Z);
    GET(warpSize, WARP_SIZE);
    GET(totalConstMem, TOTAL_CONSTANT_MEMORY);
    GET(l2CacheSize, L2_CACHE_SIZE);
    GET(memoryBusWidth, GLOBAL_MEMORY_BUS_WIDTH);
    GET(memPitch, MAX_PITCH);
    GET(textureAlignment, TEXTURE_ALIGNMENT);
    GET(texturePitchAlignment, TEXTURE_PITCH_ALIGNMENT);
    GET(pciBusID, PCI_BUS_ID);
    GET(integrated, INTEGRATED);
    GET(asyncEngineCount, ASYNC_ENGINE_COUNT);
    GET(canMapHostMemory, CAN_MAP_HOST_MEMORY);
    GET(concurrentKernels, CONCURRENT_KERNELS);
    GET(concurrentManagedAccess, CONCURRENT_MANAGED_ACCESS);
    GET(cooperativeLaunch, COOPERATIVE_LAUNCH);
    GET(hostRegisterSupported, HOST_REGISTER_SUPPORTED);
    GET(ipcEventSupported, IPC_EVENT_SUPPORTED);
    GET(managedMemory, MANAGED_MEMORY);
    GET(memoryPoolsSupported, MEMORY_POOLS_SUPPORTED);
    GET(streamPrioritiesSupported, STREAM_PRIORITIES_SUPPORTED);
    GET(unifiedAddressing, UNIFIED_ADDRESSING);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    FORWARD(cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device));
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int length, int device) {
    FORWARD(cuDeviceGetPCIBusId(id, length, device));
}
cudaError_t cudaDeviceGetByPCIBusId(int *device, const char *id) {
    FORWARD(cuDeviceGetByPCIBusId(device, id));
}
cudaError_t cudaDeviceSynchronize(void) { IN_CONTEXT(cuCtxSynchronize()); }
cudaError_t cudaDeviceSetLimit(enum cudaLimit limit, size_t value) {
    IN_CONTEXT(cuCtxSetLimit((CUlimit)limit, value));
}
cudaError_t cudaDeviceGetLimit(size_t *value, enum cudaLimit limit) {
    IN_CONTEXT(cuCtxGetLimit(value, (CUlimit)limit));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    IN_CONTEXT(cuCtxGetStreamPriorityRange(least, greatest));
}

cudaError_t cudaDeviceCanAccessPeer(int *answer, int device, int peer) {
    FORWARD(cuDeviceCanAccessPeer(answer, device, peer));
}

cudaError_t cudaDeviceEnablePeerAccess(int device, unsigned flags) {
    CUcontext peer;
    TRY(primary_context(device, &peer));
    IN_CONTEXT(cuCtxEnablePeerAccess(peer, flags));
}

cudaError_t cudaDeviceDisablePeerAccess(int device) {
    CUcontext peer;
    TRY(primary_context(device, &peer));
    IN_CONTEXT(cuCtxDisablePeerAccess(peer));
}
