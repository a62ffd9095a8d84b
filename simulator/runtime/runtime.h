/* libcudart.so.13: what its files share.
 *
 * The runtime keeps no books. It reaches the driver as NVIDIA's does, through cuGetProcAddress, so
 * whatever hooks the real one hooks this one. The two APIs number their errors and flags alike.
 */
#pragma once

#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>
#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include <stdbool.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

/* A member for each call in cudart-lookups.tsv, named for the form that its version selects. */
struct calls {
#define CALL(symbol) __typeof__(symbol) *symbol;
#include "runtime_calls.inc"
#undef CALL
};

extern struct calls drivers[2];              /* the legacy forms, then the per-thread ones */
extern _Thread_local bool per_thread_stream; /* set while a _ptsz or _ptds twin runs */

#define driver (drivers[per_thread_stream])

int start_driver(void);
int start_context(void); /* gives the thread a context if it has none */
int primary_context(int device, CUcontext *);
cudaError_t remember(int result); /* for cudaGetLastError */

#define TRY(call)                                \
    do {                                         \
        int failure_ = (call);                   \
        if (failure_) return remember(failure_); \
    } while (0)

#define VALID(condition) TRY((condition) ? cudaSuccess : cudaErrorInvalidValue)

/* Each is the whole body of a call that the driver has too. */
#define FORWARD(call)    \
    TRY(start_driver()); \
    return remember(driver.call)

#define IN_CONTEXT(call)  \
    TRY(start_context()); \
    return remember(driver.call)
