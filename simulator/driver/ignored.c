/* Tuning and permissions, which change nothing where no kernel runs. */
#include "ignore.h"

IGNORE(cuCtxResetPersistingL2Cache)
IGNORE(cuCtxSetCacheConfig)
IGNORE(cuFuncSetCacheConfig)
IGNORE(cuKernelSetCacheConfig)
IGNORE(cuMemAdvise)
IGNORE(cuMemAdvise_v2)
IGNORE(cuMemPoolSetAccess)
IGNORE(cuPointerSetAttribute)
IGNORE(cuStreamAttachMemAsync)
IGNORE(cuStreamSetAttribute)

/* Managed memory is counted in full from the start, wherever it is sent. */
IGNORE(cuMemPrefetchAsync)
IGNORE(cuMemPrefetchAsync_v2)
