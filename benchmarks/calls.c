// Times driver calls, reached as the CUDA runtime reaches them.
//
//   calls CALL COUNT LIVE THREADS
//
// It prints the card's size as it sees it. Then, for each line on stdin, it makes COUNT calls on
// each thread and prints the nanoseconds that took.
// LIVE small allocations stay allocated meanwhile.
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define SIZE (2 << 20)

#define CALLS(X)                      \
    X(cuInit, 2000)                   \
    X(cuDevicePrimaryCtxRetain, 7000) \
    X(cuCtxSetCurrent, 4000)          \
    X(cuMemAlloc, 3020)               \
    X(cuMemFree, 3020)                \
    X(cuMemGetInfo, 3020)             \
    X(cuMemCreate, 10020)             \
    X(cuMemRelease, 10020)            \
    X(cuMemAllocAsync, 11020)         \
    X(cuMemFreeAsync, 11020)          \
    X(cuModuleLoadData, 2000)         \
    X(cuModuleGetFunction, 2000)      \
    X(cuLaunchKernel, 4000)           \
    X(cuStreamSynchronize, 2000)

#define X(name, version) __typeof__(name) *name;
static struct {
    CALLS(X)
} cu;
#undef X

#define CHECK(call) check(call, #call)

static void check(CUresult result, const char *call) {
    if (!result) return;
    fprintf(stderr, "%s returned %d\n", call, result);
    exit(1);
}

static CUcontext context;
static CUfunction kernel;
static long count;

static void pair_of(size_t size) {
    CUdeviceptr address;
    CHECK(cu.cuMemAlloc(&address, size));
    CHECK(cu.cuMemFree(address));
}

static void plain(void) { pair_of(SIZE); }
static void small(void) { pair_of(4096); }

static void async(void) {
    CUdeviceptr address;
    CHECK(cu.cuMemAllocAsync(&address, SIZE, NULL));
    CHECK(cu.cuMemFreeAsync(address, NULL));
}

static void vmm(void) {
    static const CUmemAllocationProp where = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                              .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemGenericAllocationHandle handle;
    CHECK(cu.cuMemCreate(&handle, SIZE, &where, 0));
    CHECK(cu.cuMemRelease(handle));
}

static void info(void) {
    size_t free, total;
    CHECK(cu.cuMemGetInfo(&free, &total));
}

static void launch(void) {
    CHECK(cu.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
}
static void synchronize(void) { CHECK(cu.cuStreamSynchronize(NULL)); }

static const struct call {
    const char *name;
    void (*make)(void);
} calls[] = {{"plain", plain},
             {"small", small},
             {"async", async},
             {"vmm", vmm},
             {"info", info},
             {"launch", launch},
             {"synchronize", synchronize},
             {NULL, NULL}};

// Instructions are counted inside this function only.
__attribute__((noinline)) static void *measured(void *argument) {
    const struct call *call = argument;
    CHECK(cu.cuCtxSetCurrent(context));
    for (long i = 0; i < count; i++) call->make();
    return NULL;
}

static void start(void) {
    __typeof__(cuGetProcAddress) *resolve =
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
#define X(name, version) CHECK(resolve(#name, (void **)&cu.name, version, 0, NULL));
    CALLS(X)
#undef X
    CHECK(cu.cuInit(0));
    CHECK(cu.cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cu.cuCtxSetCurrent(context));
}

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

int main(int argc, char **argv) {
    const struct call *call = calls;
    while (argc == 5 && call->name && strcmp(call->name, argv[1]) != 0) call++;
    if (argc != 5 || !call->name) return 2;
    count = atol(argv[2]);
    int threads = atoi(argv[4]);

    start();
    if (call->make == launch) {
        CUmodule module;
        CHECK(cu.cuModuleLoadData(&module, ".version 7.0\n.target sm_70\n.address_size 64\n"
                                           ".visible .entry idle() { ret; }\n"));
        CHECK(cu.cuModuleGetFunction(&kernel, module, "idle"));
    }
    for (long live = atol(argv[3]); live--;) CHECK(cu.cuMemAlloc(&(CUdeviceptr){0}, 4096));
    setlinebuf(stdout);
    size_t free, total;
    CHECK(cu.cuMemGetInfo(&free, &total));
    printf("%zu\n", total);

    for (pthread_t others[threads]; getchar() != EOF;) {
        long long began = now();
        for (int i = 1; i < threads; i++) pthread_create(&others[i], NULL, measured, (void *)call);
        measured((void *)call);
        for (int i = 1; i < threads; i++) pthread_join(others[i], NULL);
        printf("%lld\n", now() - began);
    }
}
