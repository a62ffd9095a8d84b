/* Launches. No kernel computes, so one driver kernel stands for all that a program was built with.
 */
#include <pthread.h>

#include "runtime.h"

static struct {
    uint32_t magic, version;
    void *data, *file;
} wrapper = {.magic = 0x466243b1, .version = 1};

static CUkernel built_in;

static void load_built_in(void) {
    CUlibrary library;
    if (driver.cuLibraryLoadData(&library, &wrapper, NULL, NULL, 0, NULL, NULL, 0) == CUDA_SUCCESS)
        driver.cuLibraryGetKernel(&built_in, library, "built_in");
}

/* Programs name a kernel by its host function's address, or by a handle from a library. */
static CUfunction kernel_for(const void *function) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (driver.cuKernelGetName(&(const char *){NULL}, (CUkernel)function) == CUDA_SUCCESS)
        return (CUfunction)function;
    pthread_once(&once, load_built_in);
    return (CUfunction)built_in;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream) {
    IN_CONTEXT(cuLaunchKernel(kernel_for(function), grid.x, grid.y, grid.z, block.x, block.y,
                              block.z, shared_bytes, stream, arguments, NULL));
}

cudaError_t cudaLaunchCooperativeKernel(const void *function, dim3 grid, dim3 block,
                                        void **arguments, size_t shared_bytes,
                                        cudaStream_t stream) {
    return cudaLaunchKernel(function, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function,
                                void **arguments) {
    VALID(config);
    return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments,
                            config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    VALID(attributes);
    TRY(start_context());
    *attributes = (struct cudaFuncAttributes){0};
#define GET(member, name)                                                        \
    TRY(driver.cuFuncGetAttribute(&attributes->member, CU_FUNC_ATTRIBUTE_##name, \
                                  kernel_for(function)))
    GET(maxThreadsPerBlock, MAX_THREADS_PER_BLOCK);
    GET(numRegs, NUM_REGS);
    GET(ptxVersion, PTX_VERSION);
    GET(binaryVersion, BINARY_VERSION);
    GET(maxDynamicSharedSizeBytes, MAX_DYNAMIC_SHARED_SIZE_BYTES);
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks,
                                                                   const void *function,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned flags) {
    IN_CONTEXT(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, kernel_for(function),
                                                                    threads, shared_bytes, flags));
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *function,
                                                          int threads, size_t shared_bytes) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads,
                                                                  shared_bytes, 0);
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t *library, const void *code,
                                enum cudaJitOption *jit_options, void **jit_values,
                                unsigned jit_count, enum cudaLibraryOption *options, void **values,
                                unsigned count) {
    FORWARD(cuLibraryLoadData(library, code, (CUjit_option *)jit_options, jit_values, jit_count,
                              (CUlibraryOption *)options, values, count));
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t *kernel, cudaLibrary_t library, const char *name) {
    FORWARD(cuLibraryGetKernel(kernel, library, name));
}

cudaError_t cudaLibraryUnload(cudaLibrary_t library) { FORWARD(cuLibraryUnload(library)); }

/* What nvcc's generated code calls: see crt/host_runtime.h. */

struct configuration {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
};

enum { MAX_NESTED_LAUNCHES = 8 };

static _Thread_local struct configuration configurations[MAX_NESTED_LAUNCHES];
static _Thread_local int depth;

EXPORT void **__cudaRegisterFatBinary(void *fat_binary) { return fat_binary; }

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                            cudaStream_t stream) {
    VALID(depth < MAX_NESTED_LAUNCHES);
    configurations[depth++] = (struct configuration){grid, block, shared_bytes, stream};
    return cudaSuccess;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes,
                                              cudaStream_t *stream) {
    TRY(depth ? cudaSuccess : cudaErrorMissingConfiguration);
    const struct configuration *top = &configurations[--depth];
    *grid = top->grid;
    *block = top->block;
    *shared_bytes = top->shared_bytes;
    *stream = top->stream;
    return cudaSuccess;
}

cudaError_t cudaGetKernel(cudaKernel_t *kernel, const void *function) {
    VALID(kernel);
    *kernel = (cudaKernel_t)function;
    return cudaSuccess;
}

EXPORT cudaError_t __cudaGetKernel(cudaKernel_t *kernel, const void *function) {
    return cudaGetKernel(kernel, function);
}

EXPORT cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **arguments,
                                      size_t shared_bytes, cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

EXPORT cudaError_t __cudaLaunchKernel_ptsz(cudaKernel_t kernel, dim3 grid, dim3 block,
                                           void **arguments, size_t shared_bytes,
                                           cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes,
                            stream ? stream : cudaStreamPerThread);
}
