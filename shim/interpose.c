// The three ways to the driver all lead to the hooks: linking (they are exported), dlsym and
// cuGetProcAddress.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

#if defined(__x86_64__)
#define OLDEST_GLIBC "GLIBC_2.2.5"
#elif defined(__aarch64__)
#define OLDEST_GLIBC "GLIBC_2.17"
#else
#error "rayquota's shim supports x86-64 and AArch64"
#endif

// Whichever glibc builds the shim, it must load on 2.28.
__asm__(".symver dlopen, dlopen@" OLDEST_GLIBC);
__asm__(".symver dlvsym, dlvsym@" OLDEST_GLIBC);

// A sanitizer's runtime calls dlsym before it is ready to check anything.
#define UNCHECKED __attribute__((no_sanitize("address", "thread", "undefined")))

#define CUDA_LIBRARY "libcuda.so.1"
#define NVML_LIBRARY "libnvidia-ml.so.1"

static const struct hook {
    const char *symbol;
    int version;
    void *function;
} hooks[] = {
#define X(symbol, version) {#symbol, version, (void *)symbol},
    CUDA_HOOKS(X) NVML_HOOKS(X)
#undef X
};

typedef void *lookup(void *handle, const char *symbol);

UNCHECKED static lookup *real_dlsym(void) {
    static lookup *_Atomic found;
    if (!found) found = (lookup *)dlvsym(RTLD_NEXT, "dlsym", OLDEST_GLIBC);
    return found;
}

// Loading the real functions

const struct cuda *_Atomic real_cuda;
const struct nvml *_Atomic real_nvml;

static CUresult cuda_missing(void) { return CUDA_ERROR_NOT_FOUND; }
static nvmlReturn_t nvml_missing(void) { return NVML_ERROR_FUNCTION_NOT_FOUND; }

static void *resolve(void *library, const char *symbol, void *missing) {
    void *function = library ? real_dlsym()(library, symbol) : NULL;
    return function ? function : missing;
}

// No lock: one held across dlopen would deadlock with a library constructor that calls CUDA.
// Threads that race each fill a table, and the first to finish publishes its own.
#define LOADER(api, name, symbols)                                                    \
    COLD const struct api *load_##api(void) {                                         \
        void *library = dlopen(name, RTLD_LAZY), *missing = (void *)api##_missing;    \
        struct api *table = malloc(sizeof *table);                                    \
        *table = (struct api){symbols};                                               \
        const struct api *first = NULL;                                               \
        if (!atomic_compare_exchange_strong(&real_##api, &first, table)) free(table); \
        return real_##api;                                                            \
    }
#define X(symbol, version) .symbol = resolve(library, #symbol, missing),
LOADER(cuda, CUDA_LIBRARY, CUDA_HOOKS(X) CUDA_CALLS(X))
LOADER(nvml, NVML_LIBRARY, NVML_HOOKS(X) NVML_CALLS(X))
#undef X

EXPORT bool rayquota_cuda_started(void) {
    return dlopen(CUDA_LIBRARY, RTLD_LAZY | RTLD_NOLOAD) &&
           cuda()->cuCtxGetCurrent(&(CUcontext){0}) != CUDA_ERROR_NOT_INITIALIZED;
}

// dlsym

static const struct hook *hook_exported_as(const char *symbol) {
    for (const struct hook *hook = hooks; hook < hooks + COUNT(hooks); hook++)
        if (strcmp(hook->symbol, symbol) == 0) return hook;
    return NULL;
}

// Answers with a hook exactly where the answer would have been the driver's function.
static void *dlsym_hooked(void *handle, const char *symbol) {
    void *library = dlopen(*symbol == 'c' ? CUDA_LIBRARY : NVML_LIBRARY, RTLD_LAZY | RTLD_NOLOAD);
    void *drivers = resolve(library, symbol, NULL), *hook = hook_exported_as(symbol)->function;
    if (handle != RTLD_DEFAULT && handle != RTLD_NEXT) {
        void *answer = real_dlsym()(handle, symbol);
        if (answer != hook) return answer && answer == drivers ? hook : answer;
    }
    // The search covers our own exports, which must not stand for calls that the driver lacks.
    return drivers ? hook : real_dlsym()(RTLD_NEXT, symbol);
}

UNCHECKED __attribute__((used)) lookup *choose_dlsym(const char *symbol) {
    bool candidate = symbol && ((symbol[0] == 'c' && symbol[1] == 'u') ||
                                (symbol[0] == 'n' && symbol[1] == 'v'));
    return candidate && hook_exported_as(symbol) ? dlsym_hooked : real_dlsym();
}

// glibc reads dlsym's return address to resolve RTLD_NEXT and RTLD_DEFAULT for the caller, so
// the real one must be jumped to, not called. C can't promise that at every optimisation level.
__asm__(".pushsection .text\n"
        ".globl dlsym\n"
        ".type dlsym, %function\n"
        ".p2align 4\n"
        "dlsym:\n"
#if defined(__x86_64__)
        "    endbr64\n"
        "    push %rdi\n"
        "    push %rsi\n"
        "    push %rsi\n"  // aligns the stack
        "    mov %rsi, %rdi\n"
        "    call choose_dlsym\n"
        "    pop %rsi\n"
        "    pop %rsi\n"
        "    pop %rdi\n"
        "    jmp *%rax\n"
#else
        "    hint 34\n"  // bti c
        "    stp x29, x30, [sp, -32]!\n"
        "    stp x0, x1, [sp, 16]\n"
        "    mov x0, x1\n"
        "    bl choose_dlsym\n"
        "    mov x16, x0\n"
        "    ldp x0, x1, [sp, 16]\n"
        "    ldp x29, x30, [sp], 32\n"
        "    br x16\n"
#endif
        ".size dlsym, . - dlsym\n"
        ".popsection\n");

// cuGetProcAddress

// The newest form of `name` that is not above `version`, as the driver would choose it.
static const struct hook *hook_for(const char *name, int version, cuuint64_t flags) {
    bool per_thread = flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    size_t length = strlen(name);
    const struct hook *best = NULL;
    for (const struct hook *hook = hooks; hook < hooks + COUNT(hooks); hook++) {
        if (strncmp(hook->symbol, name, length) != 0 || hook->version > version) continue;
        const char *suffix = hook->symbol + length;
        if ((*suffix && *suffix != '_') || (!per_thread && strstr(suffix, "_ptsz"))) continue;
        best = hook;  // the list has each call's forms in rising order
    }
    return best;
}

static CUresult substitute(CUresult result, const char *name, void **function, int version,
                           cuuint64_t flags) {
    const struct hook *hook = !result && *function ? hook_for(name, version, flags) : NULL;
    if (!hook) return result;

    // A newer driver may have a form that we have never seen. Our hook would garble its
    // arguments, and the driver's own function would escape the quota.
    void *known = *function;
    if (version > CUDA_VERSION) cuda()->cuGetProcAddress(name, &known, CUDA_VERSION, flags);
    if (known != *function) {
        say("this driver has a form of %s that this rayquota cannot limit; upgrade rayquota", name);
        *function = NULL;
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    *function = hook->function;
    return result;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    CUresult result = cuda()->cuGetProcAddress(name, function, version, flags);
    return substitute(result, name, function, version, flags);
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
    CUresult result = cuda()->cuGetProcAddress_v2(name, function, version, flags, status);
    return substitute(result, name, function, version, flags);
}
