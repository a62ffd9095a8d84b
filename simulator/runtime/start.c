/* Finding the driver, choosing a context, and errors. */
#include <dlfcn.h>
#include <pthread.h>
#include <stddef.h>
#include <string.h>

#include "runtime.h"

enum { MAX_DEVICES = 64, UNUSED = -1 };

struct calls drivers[2];
_Thread_local bool per_thread_stream;

static _Thread_local cudaError_t last_error;
static int load_result, start_result;

static pthread_mutex_t primaries_mutex = PTHREAD_MUTEX_INITIALIZER;
static CUcontext primaries[MAX_DEVICES]; /* those that the runtime has retained */
static _Atomic bool ever_reset;

static const struct lookup {
    const char *name;
    int version, flags, offset;
} lookups[] = {
#define AT(symbol) offsetof(struct calls, symbol)
#include "runtime_lookups.inc"
};

static int load(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    __typeof__(cuGetProcAddress_v2) *resolve =
        library ? dlsym(library, "cuGetProcAddress_v2") : NULL;
    if (!resolve) return cudaErrorInsufficientDriver;

    for (size_t i = 0; i < sizeof lookups / sizeof *lookups; i++) {
        const struct lookup *lookup = &lookups[i];
        void *address = NULL;
        CUdriverProcAddressQueryResult status;
        resolve(lookup->name, &address, lookup->version, lookup->flags, &status);
        /* A call's legacy form comes first, and serves both tables unless a twin follows. */
        for (int table = lookup->flags != 0; table < 2 && lookup->offset != UNUSED; table++)
            memcpy((char *)&drivers[table] + lookup->offset, &address, sizeof address);
    }
    return cudaSuccess;
}

static void load_once(void) { load_result = load(); }

static int load_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    return load_result;
}

cudaError_t cudaDriverGetVersion(int *version) {
    VALID(version);
    *version = 0;
    return load_driver() == cudaSuccess ? remember(driver.cuDriverGetVersion(version))
                                        : cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    VALID(version);
    *version = CUDART_VERSION;
    return cudaSuccess;
}

static void start_once(void) {
    int version;
    cudaDriverGetVersion(&version);
    start_result = version < CUDART_VERSION ? cudaErrorInsufficientDriver : (int)driver.cuInit(0);
}

int start_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_once);
    return start_result;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **address, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    if (flags == cudaEnableDefault && per_thread_stream) flags = cudaEnablePerThreadDefaultStream;
    FORWARD(cuGetProcAddress_v2(name, address, version, flags,
                                (CUdriverProcAddressQueryResult *)status));
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **address, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status) {
    return cudaGetDriverEntryPointByVersion(name, address, CUDART_VERSION, flags, status);
}

/* Contexts */

int primary_context(int device, CUcontext *context) {
    TRY(start_driver());
    TRY(driver.cuDeviceGet(&device, device));
    pthread_mutex_lock(&primaries_mutex);
    int result =
        primaries[device] ? 0 : driver.cuDevicePrimaryCtxRetain(&primaries[device], device);
    *context = primaries[device];
    pthread_mutex_unlock(&primaries_mutex);
    return result;
}

cudaError_t cudaSetDevice(int device) {
    CUcontext context;
    TRY(primary_context(device, &context));
    return remember(driver.cuCtxSetCurrent(context));
}

cudaError_t cudaInitDevice(int device, unsigned device_flags, unsigned flags) {
    return remember(primary_context(device, &(CUcontext){NULL}));
}

/* The device that each primary context was on, for threads that still have a reset one current. */
static _Atomic(CUcontext) reset_primaries[MAX_DEVICES];

static int device_of_reset(CUcontext context) {
    for (int device = 0; ever_reset && device < MAX_DEVICES; device++)
        if (reset_primaries[device] == context) return device;
    return -1;
}

int start_context(void) {
    CUcontext context;
    TRY(start_driver());
    TRY(driver.cuCtxGetCurrent(&context));
    int device = context ? device_of_reset(context) : 0;
    return device < 0 ? cudaSuccess : cudaSetDevice(device);
}

cudaError_t cudaGetDevice(int *device) {
    CUcontext context;
    VALID(device);
    TRY(start_driver());
    TRY(driver.cuCtxGetCurrent(&context));
    *device = context ? device_of_reset(context) : 0;
    return *device < 0 ? remember(driver.cuCtxGetDevice(device)) : cudaSuccess;
}

cudaError_t cudaDeviceReset(void) {
    int device;
    TRY(cudaGetDevice(&device));
    pthread_mutex_lock(&primaries_mutex);
    int result = driver.cuDevicePrimaryCtxReset(device);
    if (result == cudaSuccess && primaries[device]) {
        result = driver.cuDevicePrimaryCtxRelease(device);
        reset_primaries[device] = primaries[device];
        primaries[device] = NULL;
        ever_reset = true;
    }
    pthread_mutex_unlock(&primaries_mutex);
    return remember(result);
}

/* Errors */

cudaError_t remember(int result) {
    if (result != cudaSuccess) last_error = result;
    return result;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

static const char *describe_error(cudaError_t error, bool by_name) {
    switch (error) {
#define ERROR(name, description) \
    case name: return by_name ? #name : description;
#include "runtime_errors.inc"
    default: return "unrecognized error code";
    }
}

const char *cudaGetErrorName(cudaError_t error) { return describe_error(error, true); }

const char *cudaGetErrorString(cudaError_t error) {
    /* Programs look for these words. */
    return error == cudaErrorMemoryAllocation ? "out of memory" : describe_error(error, false);
}
