// Takes and frees GPU memory from several threads: churn THREADS ROUNDS SEED, 0 rounds for ever.
// It exits with 1 on any error but out-of-memory.
#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MIB (1ull << 20)

static unsigned rounds;

static int took(CUresult result) {
    if (result && result != CUDA_ERROR_OUT_OF_MEMORY) {
        fprintf(stderr, "CUDA error %d\n", result);
        _exit(1);
    }
    return !result;
}

static void use_vmm(size_t size, CUdeviceptr range) {
    CUmemAllocationProp where = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemGenericAllocationHandle handle;
    if (!took(cuMemCreate(&handle, size, &where, 0))) return;
    took(cuMemMap(range, size, 0, handle, 0));
    took(cuMemRelease(handle));
    took(cuMemUnmap(range, size));
}

static void use_pool(size_t size, CUstream stream) {
    CUmemPoolProps where = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                            .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemoryPool pool;
    CUdeviceptr address;
    took(cuMemPoolCreate(&pool, &where));
    if (took(cuMemAllocFromPoolAsync(&address, size, pool, stream)))
        took(cuMemFreeAsync(address, stream));
    took(cuStreamSynchronize(stream));
    took(cuMemPoolDestroy(pool));
}

// What this leaves in the pool's cache goes at any thread's next synchronise.
static void use_shared_pool(size_t size, CUstream stream) {
    CUdeviceptr address;
    if (took(cuMemAllocAsync(&address, size, stream))) took(cuMemFreeAsync(address, stream));
}

static void use_graph(size_t size, CUstream stream) {
    CUDA_MEM_ALLOC_NODE_PARAMS allocation = {
        .poolProps = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                      .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}},
        .bytesize = size};
    CUgraph graph;
    CUgraphNode taking, freeing;
    CUgraphExec exec;
    took(cuGraphCreate(&graph, 0));
    took(cuGraphAddMemAllocNode(&taking, graph, NULL, 0, &allocation));
    took(cuGraphAddMemFreeNode(&freeing, graph, &taking, 1, allocation.dptr));
    took(cuGraphInstantiate(&exec, graph, 0));
    took(cuGraphLaunch(exec, stream));
    took(cuStreamSynchronize(stream));
    took(cuGraphExecDestroy(exec));
    took(cuGraphDestroy(graph));
    took(cuDeviceGraphMemTrim(0));
}

static void use_array(size_t size) {
    CUDA_ARRAY_DESCRIPTOR shape = {16384, size / 65536, CU_AD_FORMAT_UNSIGNED_INT8, 4};
    CUarray array;
    if (took(cuArrayCreate(&array, &shape))) took(cuArrayDestroy(array));
}

static void *churn(void *argument) {
    unsigned seed = (unsigned)(size_t)argument;
    CUcontext context;
    CUstream stream;
    CUdeviceptr held[8] = {0}, range;
    if (!took(cuDevicePrimaryCtxRetain(&context, 0))) return NULL;
    took(cuCtxSetCurrent(context));
    took(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    took(cuMemAddressReserve(&range, 1024 * MIB, 0, 0, 0));

    for (unsigned round = 0; !rounds || round < rounds; round++) {
        size_t size = (1 + rand_r(&seed) % 8) * 32 * MIB, free, total;
        CUdeviceptr *slot = &held[rand_r(&seed) % 8];
        took(cuMemFree(*slot));
        *slot = 0;
        switch (rand_r(&seed) % 12) {
        case 0: took(cuMemAlloc(slot, size)); break;
        case 1: took(cuMemAlloc(slot, 64 << 10)); break;
        case 2: took(cuMemAllocManaged(slot, size, CU_MEM_ATTACH_GLOBAL)); break;
        case 3: took(cuMemAllocPitch(slot, &total, 16000, size / 16384, 4)); break;
        case 4: use_vmm(size, range); break;
        case 5: use_pool(size, stream); break;
        case 6: use_graph(size, stream); break;
        case 7: use_array(size); break;
        case 8: took(cuMemGetInfo(&free, &total)); break;
        default: use_shared_pool(size, stream);
        }
    }
    for (int i = 0; i < 8; i++) took(cuMemFree(held[i]));
    return NULL;
}

int main(int count, char **arguments) {
    if (count != 4) return 2;
    int threads = atoi(arguments[1]);
    rounds = (unsigned)atoi(arguments[2]);
    pthread_t ids[threads];
    took(cuInit(0));
    for (int i = 0; i < threads; i++)
        pthread_create(&ids[i], NULL, churn, (void *)(size_t)(atoi(arguments[3]) * 64 + i));
    for (int i = 0; i < threads; i++) pthread_join(ids[i], NULL);
}
