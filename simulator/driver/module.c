/* Modules, libraries and launches. A launch computes nothing, but can take memory.
 *
 * A context's modules are packed into shared pages. A library takes nothing until a context first
 * uses it, and then becomes a module of that context.
 */
#include <stdio.h>

#include "image.h"
#include "stream.h"

struct module {
    struct object object;
    struct image image;
    struct context *context; /* NULL in a library */
    struct list functions;
    struct list instances; /* a library's modules */
    struct link instance;
};

/* In a library, this is what CUDA calls a kernel. */
struct function {
    struct object object;
    struct module *module;
    int attributes[CU_FUNC_ATTRIBUTE_MAX];
    char name[];
};

#define MODULE(name, handle) OBJECT(module, name, handle, CUDA_ERROR_INVALID_HANDLE)
#define FUNCTION(name, handle) OBJECT(function, name, handle, CUDA_ERROR_INVALID_HANDLE)

static size_t code_pages(size_t bytes) { return round_up(bytes, machine->page_size); }

static void release_module(void *itself) {
    struct module *module = itself;
    EACH_LINK (link, &module->functions) object_delete(ITEM(link, object, siblings));
    EACH_LINK (link, &module->instances) object_delete(ITEM(link, module, instance));
    list_remove(&module->instance);

    struct context *context = module->context;
    if (context) {
        size_t before = code_pages(context->code_bytes);
        context->code_bytes -= module->image.bytes;
        device_give(context->device, before - code_pages(context->code_bytes));
    }
}

static CUresult load(struct image image, struct module **module) {
    CURRENT_CONTEXT(context);
    context = memory_owner(context);
    REQUIRE(image.bytes <= MAX_BYTES, CUDA_ERROR_OUT_OF_MEMORY);
    size_t total = context->code_bytes + image.bytes;
    TRY(device_take(context->device, code_pages(total) - code_pages(context->code_bytes)));
    context->code_bytes = total;
    *module = NEW(module);
    (*module)->image = image;
    (*module)->context = context;
    context_own(context, *module, release_module);
    return CUDA_SUCCESS;
}

/* The module itself, or a library's module in the current context. */
static CUresult loaded(struct module *library, struct module **module) {
    if (library->context) ANSWER(module, library);
    CURRENT_CONTEXT(context);
    EACH_LINK (link, &library->instances)
        if (ITEM(link, module, instance)->context == memory_owner(context))
            ANSWER(module, ITEM(link, module, instance));
    TRY(load(library->image, module));
    list_add(&library->instances, &(*module)->instance);
    return CUDA_SUCCESS;
}

static CUresult load_code(void *handle, const void *code, bool as_library) {
    ENTER();
    VALID(handle && code);
    struct module *module;
    if (as_library) {
        module = NEW(module);
        module->image = image_measure(code);
        module->object.release = release_module;
    } else {
        TRY(load(image_measure(code), &module));
    }
    memcpy(handle, &module, sizeof module);
    return CUDA_SUCCESS;
}

static CUresult load_file(void *handle, const char *path, bool as_library) {
    VALID(path);
    FILE *file = fopen(path, "rbe");
    REQUIRE(file, CUDA_ERROR_FILE_NOT_FOUND);
    char code[64 << 10] = {0}; /* enough for a binary's header, and the start of PTX */
    size_t size = fread(code, 1, sizeof code - 1, file);
    fclose(file);
    return size ? load_code(handle, code, as_library) : CUDA_ERROR_INVALID_IMAGE;
}

static CUresult unload(void *handle) {
    ENTER();
    MODULE(module, handle);
    object_delete(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) { return load_file(module, path, false); }
CUresult cuModuleLoadData(CUmodule *module, const void *code) {
    return load_code(module, code, false);
}
CUresult cuModuleLoadFatBinary(CUmodule *module, const void *code) {
    return load_code(module, code, false);
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *code, unsigned count,
                            CUjit_option *options, void **values) {
    return load_code(module, code, false);
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *jit_options,
                           void **jit_values, unsigned jit_count, CUlibraryOption *options,
                           void **values, unsigned count) {
    return load_code(library, code, true);
}

CUresult cuLibraryLoadFromFile(CUlibrary *library, const char *path, CUjit_option *jit_options,
                               void **jit_values, unsigned jit_count, CUlibraryOption *options,
                               void **values, unsigned count) {
    return load_file(library, path, true);
}

CUresult cuModuleUnload(CUmodule module) { return unload(module); }
CUresult cuLibraryUnload(CUlibrary library) { return unload(library); }

CUresult cuModuleGetLoadingMode(CUmoduleLoadingMode *mode) {
    VALID(mode);
    ANSWER(mode, CU_MODULE_LAZY_LOADING);
}

CUresult cuLibraryGetModule(CUmodule *handle, CUlibrary library_handle) {
    ENTER();
    MODULE(library, library_handle);
    VALID(handle);
    struct module *module;
    TRY(loaded(library, &module));
    ANSWER(handle, (CUmodule)module);
}

/* Functions */

/* Code is never parsed for names, so every name is found. */
static CUfunction function_named(struct module *module, const char *name) {
    EACH_LINK (link, &module->functions)
        if (strcmp(ITEM(link, function, object.siblings)->name, name) == 0)
            return (CUfunction)ITEM(link, function, object.siblings);

    struct function *function = object_new(KIND_function, sizeof *function + strlen(name) + 1);
    strcpy(function->name, name);
    function->module = module;
    int *attributes = function->attributes;
    attributes[CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = 1024;
    attributes[CU_FUNC_ATTRIBUTE_NUM_REGS] = 32;
    attributes[CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES] = module->image.stack_bytes;
    attributes[CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES] = 48 << 10;
    attributes[CU_FUNC_ATTRIBUTE_PTX_VERSION] = COMPUTE_MAJOR * 10 + COMPUTE_MINOR;
    attributes[CU_FUNC_ATTRIBUTE_BINARY_VERSION] = COMPUTE_MAJOR * 10 + COMPUTE_MINOR;
    list_add(&module->functions, &function->object.siblings);
    return (CUfunction)function;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule handle, const char *name) {
    ENTER();
    MODULE(module, handle);
    VALID(function && name);
    ANSWER(function, function_named(module, name));
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    return cuModuleGetFunction((CUfunction *)kernel, (CUmodule)library, name);
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel handle) {
    ENTER();
    FUNCTION(kernel, handle);
    VALID(function);
    struct module *module;
    TRY(loaded(kernel->module, &module));
    ANSWER(function, function_named(module, kernel->name));
}

CUresult cuFuncGetName(const char **name, CUfunction handle) {
    ENTER();
    FUNCTION(function, handle);
    VALID(name);
    ANSWER(name, function->name);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction handle) {
    ENTER();
    FUNCTION(function, handle);
    VALID(value && attribute < CU_FUNC_ATTRIBUTE_MAX);
    ANSWER(value, function->attributes[attribute]);
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
    ENTER();
    FUNCTION(function, handle);
    VALID(attribute >= CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
          attribute < CU_FUNC_ATTRIBUTE_MAX);
    ANSWER(&function->attributes[attribute], value);
}

CUresult cuKernelGetName(const char **name, CUkernel kernel) {
    return cuFuncGetName(name, (CUfunction)kernel);
}

CUresult cuKernelGetAttribute(int *value, CUfunction_attribute attribute, CUkernel kernel,
                              CUdevice ordinal) {
    return cuFuncGetAttribute(value, attribute, (CUfunction)kernel);
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice ordinal) {
    return cuFuncSetAttribute((CUfunction)kernel, attribute, value);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads,
                                                     size_t shared_bytes) {
    VALID(blocks && threads > 0);
    ANSWER(blocks, MIN(THREADS_PER_MULTIPROCESSOR / threads, 32));
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, CUfunction function,
                                                              int threads, size_t shared_bytes,
                                                              unsigned flags) {
    return cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}

/* Launches */

static CUresult launch(CUfunction handle, CUstream stream) {
    ENTER();
    FUNCTION(function, handle);
    struct module *module;
    TRY(loaded(function->module, &module));
    TRY(context_grow_stack(module->context, module->image.stack_bytes));
    return stream_submit(stream, (struct work){.type = CU_GRAPH_NODE_TYPE_KERNEL});
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **arguments, void **extra) {
    return launch(function, stream);
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x, unsigned grid_y,
                                   unsigned grid_z, unsigned block_x, unsigned block_y,
                                   unsigned block_z, unsigned shared_bytes, CUstream stream,
                                   void **arguments) {
    return launch(function, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **extra) {
    VALID(config);
    return launch(function, config->hStream);
}
