/* libnccl.so.2: ranks in separate processes, joined pair by pair with Unix sockets.
 *
 * The types follow NCCL's documentation, since its header is not among the build's wheels.
 */
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum result {
    SUCCESS,
    CUDA_ERROR,
    SYSTEM_ERROR,
    INTERNAL_ERROR,
    INVALID_ARGUMENT,
    INVALID_USAGE,
    REMOTE_ERROR
};
enum type {
    INT8,
    UINT8,
    INT32,
    UINT32,
    INT64,
    UINT64,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    BFLOAT16,
    FLOAT8_E4M3,
    FLOAT8_E5M2,
    TYPES
};
enum reduction { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE, NO_REDUCTION = -1 };
enum { MAX_RANKS = 256 };

struct unique_id {
    uint64_t token;
    char unused[120];
};

struct communicator {
    uint64_t token;
    int rank, size, device;
    void *buffers;
    _Atomic enum result failure;
    int to[MAX_RANKS], from[MAX_RANKS]; /* one socket, except to and from the rank itself */
};

#define TRY(call)                      \
    do {                               \
        enum result failure_ = (call); \
        if (failure_) return failure_; \
    } while (0)

/* communicator.c */
enum result fail(enum result, const char *reason); /* for ncclGetLastError */

/* collective.c: gathers `size` bytes from every rank at once, even inside a group */
enum result exchange(struct communicator *, const void *mine, void *all, size_t size);

/* reduce.c */
size_t type_size(enum type);
void reduce(void *output, const void *inputs, int ranks, size_t count, enum type, enum reduction);
