/* Usage: churn THREADS
 *
 * Prints a line once CUDA has started, and allocates and frees from each thread until stdin closes.
 */
#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static CUcontext context;
static _Atomic int stopping;

static void check(CUresult result) {
    if (result != CUDA_SUCCESS) abort();
}

static void *churn(void *unused) {
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    check(cuCtxSetCurrent(context));
    for (size_t i = 0; !stopping; i++) {
        CUdeviceptr plain, pooled;
        CUmemGenericAllocationHandle handle;
        size_t free_bytes, total_bytes;
        check(cuMemAlloc(&plain, (size_t)1 << i % 26));
        check(cuMemCreate(&handle, 2 << 20, &properties, 0));
        check(cuMemAllocAsync(&pooled, (size_t)1 << i % 23, CU_STREAM_PER_THREAD));
        check(cuMemGetInfo(&free_bytes, &total_bytes));
        check(cuMemFree(plain));
        check(cuMemRelease(handle));
        check(cuMemFreeAsync(pooled, CU_STREAM_PER_THREAD));
        check(cuStreamSynchronize(CU_STREAM_PER_THREAD));
    }
    return unused;
}

int main(int argc, char **argv) {
    pthread_t threads[16];
    int count = argc > 1 ? atoi(argv[1]) : 0;
    check(cuInit(0));
    check(cuDevicePrimaryCtxRetain(&context, 0));
    for (int i = 0; i < count; i++) pthread_create(&threads[i], NULL, churn, NULL);
    puts("started");
    fflush(stdout);
    getchar();
    stopping = 1;
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
}
