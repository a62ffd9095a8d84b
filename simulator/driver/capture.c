#include "driver.h"
CUresult capture_check_unsafe_call(void) { return CUDA_SUCCESS; }
void ipc_forget(struct block *block) {}
void pool_free(struct block *block, struct stream *stream) {}
CUresult graph_memory_free(struct block *block) { return CUDA_ERROR_INVALID_VALUE; }
