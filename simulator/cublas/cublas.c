/* The cuBLAS and cuBLASLt calls behind a matrix product. They compute nothing.
 *
 * This library is preloaded in front of NVIDIA's two, whose other calls fail on its blank handles.
 * The types follow cuBLAS's documentation, since its headers are not among the build's wheels.
 */
#include <stdint.h>
#include <stdlib.h>

#include "ignore.h"

#define EXPORT __attribute__((visibility("default")))

enum { SUCCESS = 0, ALLOC_FAILED = 3, HANDLE_SIZE = 64 << 10, DESCRIPTOR_SIZE = 512 };

struct heuristic {
    uint64_t algorithm[8];
    size_t workspace_size;
    int state;
    float waves;
    int reserved[4];
};

#define BLANK_OBJECT(create, destroy, size)                          \
    EXPORT int create(void **object) {                               \
        return (*object = calloc(1, size)) ? SUCCESS : ALLOC_FAILED; \
    }                                                                \
    EXPORT int destroy(void *object) {                               \
        free(object);                                                \
        return SUCCESS;                                              \
    }

BLANK_OBJECT(cublasCreate_v2, cublasDestroy_v2, HANDLE_SIZE)
BLANK_OBJECT(cublasLtCreate, cublasLtDestroy, HANDLE_SIZE)
BLANK_OBJECT(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy, DESCRIPTOR_SIZE)
BLANK_OBJECT(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy, DESCRIPTOR_SIZE)
BLANK_OBJECT(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy, DESCRIPTOR_SIZE)

static int default_mode(int *mode) {
    *mode = 0;
    return SUCCESS;
}

EXPORT int cublasGetMathMode(void *handle, int *mode) { return default_mode(mode); }
EXPORT int cublasGetPointerMode_v2(void *handle, int *mode) { return default_mode(mode); }

EXPORT int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                          void *d, void *preference, int wanted,
                                          struct heuristic *results, int *found) {
    results[0] = (struct heuristic){.waves = 1};
    *found = 1;
    return SUCCESS;
}

IGNORE(cublasSetMathMode)
IGNORE(cublasSetPointerMode_v2)
IGNORE(cublasSetSmCountTarget)
IGNORE(cublasSetStream_v2)
IGNORE(cublasSetWorkspace_v2)
IGNORE(cublasLtMatmulDescSetAttribute)
IGNORE(cublasLtMatmulPreferenceSetAttribute)
IGNORE(cublasLtMatrixLayoutSetAttribute)

#define IGNORE_EVERY_TYPE(name) \
    IGNORE(cublasS##name)       \
    IGNORE(cublasD##name)       \
    IGNORE(cublasC##name)       \
    IGNORE(cublasZ##name)

IGNORE_EVERY_TYPE(gemm_v2)
IGNORE_EVERY_TYPE(gemmBatched)
IGNORE_EVERY_TYPE(gemmStridedBatched)
IGNORE_EVERY_TYPE(gemv_v2)
IGNORE_EVERY_TYPE(trsm_v2)
IGNORE_EVERY_TYPE(trsmBatched)
IGNORE(cublasGemmEx)
IGNORE(cublasGemmBatchedEx)
IGNORE(cublasGemmStridedBatchedEx)
IGNORE(cublasSgemmEx)
IGNORE(cublasLtMatmul)
IGNORE(cublasDotEx)
IGNORE(cublasSdot_v2)
IGNORE(cublasDdot_v2)
IGNORE(cublasCdotc_v2)
IGNORE(cublasCdotu_v2)
IGNORE(cublasZdotc_v2)
IGNORE(cublasZdotu_v2)
