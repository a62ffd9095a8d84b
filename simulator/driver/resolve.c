/* cuGetProcAddress and the names of errors. */
#include "resolve.h"

#include "driver.h"

CUresult cuGetProcAddress_v2(const char *name, void **address, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
    VALID(name && address);
    *address = NULL;
    VALID(version <= driver_version && flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);

    bool known = false, per_thread = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    for (const struct form *form = forms; form->name; form++) {
        if (strcmp(form->name, name) != 0) continue;
        known = true;
        if (form->version <= version && (per_thread || !form->per_thread)) *address = form->address;
    }
    if (status)
        *status = *address ? CU_GET_PROC_ADDRESS_SUCCESS
                  : known  ? CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT
                           : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **address, int version, cuuint64_t flags) {
    return cuGetProcAddress_v2(name, address, version, flags, NULL);
}

static CUresult describe_error(CUresult error, const char **text, bool by_name) {
    VALID(text);
    switch (error) {
#define ERROR(name, description) \
    case name: ANSWER(text, by_name ? #name : description);
#include "driver_errors.inc"
    }
    *text = NULL;
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult error, const char **text) {
    return describe_error(error, text, true);
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    return describe_error(error, text, false);
}
