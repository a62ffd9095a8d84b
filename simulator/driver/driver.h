/* libcuda.so.1: what its files share.
 *
 * One mutex guards all of a process's state. An entry point takes it with ENTER() and gives it up
 * on return; everything else here expects it to be held. Work on a stream completes at once.
 */
#pragma once

#define __CUDA_API_VERSION_INTERNAL /* declares every version of every call under its own name */
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "books/books.h"
#include "containers.h"

#define REQUIRE(condition, error)       \
    do {                                \
        if (!(condition)) return error; \
    } while (0)

#define VALID(condition) REQUIRE(condition, CUDA_ERROR_INVALID_VALUE)

#define TRY(call)                     \
    do {                              \
        CUresult failure_ = (call);   \
        REQUIRE(!failure_, failure_); \
    } while (0)

#define ANSWER(output, value) return *(output) = (value), CUDA_SUCCESS

#define READY() REQUIRE(driver_is_ready(), CUDA_ERROR_NOT_INITIALIZED)

#define ENTER() \
    READY();    \
    __attribute__((cleanup(leave), unused)) int locked_ = (driver_lock(), 0)

/* For a call that takes memory: it sleeps both before and after, so races can fall either side. */
#define ENTER_SLOWLY()                                              \
    __attribute__((cleanup(delay_allocation), unused)) int slowed_; \
    delay_allocation(&slowed_);                                     \
    ENTER()

/* These declare a variable, or return the error for a bad handle. */
#define DEVICE(name, ordinal)                   \
    struct device *name = device_find(ordinal); \
    REQUIRE(name, CUDA_ERROR_INVALID_DEVICE)

#define CONTEXT(name, handle) \
    struct context *name;     \
    TRY(context_find(handle, &name))

#define CURRENT_CONTEXT(name) CONTEXT(name, NULL)

#define OBJECT(type, name, handle, error)                              \
    struct type *name = object_find((uintptr_t)(handle), KIND_##type); \
    REQUIRE(name, error)

enum {
    MULTIPROCESSORS = 108,
    THREADS_PER_MULTIPROCESSOR = 2048,
    ALIGNMENT = 512,
    HIGHEST_PRIORITY = -5
};

/* No card is this large, and sums of such sizes can't overflow. */
#define MAX_BYTES ((size_t)1 << 44)

static inline size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) & -unit; }

/* device.c */

struct device {
    CUdevice ordinal;
    int card;
    struct context *primary;
};

extern const struct machine *machine;
extern const int driver_version;
extern _Thread_local bool per_thread_stream; /* set while a _ptsz or _ptds twin runs */

bool driver_is_ready(void);
void driver_lock(void);
void driver_unlock(void);
static inline void leave(int *locked) { driver_unlock(); }

struct device *device_find(CUdevice ordinal);
CUresult device_at(CUmemLocation, struct device **); /* gives NULL for host memory */

/* A NULL device is the host, which has no limit. */
CUresult device_take(struct device *, size_t bytes);
void device_give(struct device *, size_t bytes);
size_t device_free_bytes(struct device *);
int device_export(struct device *, size_t bytes);
void device_count_context(struct device *, int change);
struct device *device_on_card(int card);

/* Call these outside ENTER(). */
void delay_allocation(int *scope);
void delay_context(void);

/* object.c: what a handle points to */

enum kind {
    KIND_context,
    KIND_stream,
    KIND_event,
    KIND_pool,
    KIND_physical,
    KIND_array,
    KIND_mipmap,
    KIND_graph,
    KIND_node,
    KIND_executable,
    KIND_user_object,
    KIND_module,
    KIND_function,
    KIND_resources,
    KIND_green,
};

struct object {
    enum kind kind;
    struct link siblings;          /* in a context's objects, if one owns it */
    void (*release)(void *itself); /* optional; runs before the object is freed */
};

#define NEW(type) ((struct type *)object_new(KIND_##type, sizeof(struct type)))

void *object_new(enum kind, size_t size);
void *object_find(uintptr_t handle, enum kind);
void object_delete(void *object);
uint64_t new_id(void);

/* address.c: the device address space, which is ordinary memory that nothing has touched yet */

enum use {
    USE_NONE,
    USE_LINEAR,
    USE_MANAGED,
    USE_HOST,
    USE_IPC,
    USE_RESERVED,
    USE_POOL,
    USE_GRAPH
};

struct span {
    CUdeviceptr base;
    size_t size;
    struct block *first;
    struct span *next_unused;
    unsigned *step_users; /* see pool.c */
};

enum { HEAP_BINS = 64 };

/* The gaps in a set of spans, by the logarithm of their size. */
struct heap {
    uint64_t filled_bins;
    struct list gaps[HEAP_BINS];
};

struct block {
    CUdeviceptr address;
    size_t size, requested;
    enum use use;
    struct link siblings; /* in a heap's gaps, or in a context's blocks */
    struct span *span;
    struct heap *heap; /* NULL if the block has its span to itself */
    struct block *before, *after;
    struct device *device;
    struct context *context;
    uint64_t id;
    union {
        unsigned host_flags;
        struct {
            uint64_t key;
            int opens;
        } import;
        struct mapping **pages;
        struct pool *pool;
        struct region *region;
    };
};

/* The first three return NULL where there is no room. */
struct block *block_alone(size_t size, enum use);
struct block *heap_take(struct heap *, size_t size, enum use);
struct block *heap_grow(struct heap *, size_t span_size, size_t size, enum use);
bool block_delete(struct block *); /* true if that emptied its span */
struct block *block_at(CUdeviceptr);
struct block *block_around(CUdeviceptr);

/* context.c */

struct context {
    struct object object;
    struct device *device;
    struct context *primary; /* set in a green context, which uses the primary one's memory */
    _Atomic bool active;
    int references;
    unsigned flags, multiprocessors;
    uint64_t id;
    size_t limits[CU_LIMIT_MAX];
    size_t local_memory, code_bytes;
    struct list objects, blocks;
    struct heap small, small_managed, small_host;
    struct stream *legacy_stream;
    struct green *green;
    uint32_t peers; /* a bit for each ordinal */
};

static inline struct context *memory_owner(struct context *context) {
    return context->primary ? context->primary : context;
}

CUresult context_find(CUcontext handle_or_null, struct context **);
struct context *context_new(struct device *, unsigned flags);
CUresult context_retain_primary(struct device *);
CUresult context_release_primary(struct device *);
void context_delete_objects(struct context *);
void context_own(struct context *, void *object, void (*release)(void *));
CUresult context_grow_stack(struct context *, size_t bytes_per_thread);

/* linear.c */

void linear_free(struct block *);
CUresult device_memory_free(CUdeviceptr, struct stream *stream_or_null);

/* virtual.c */

struct physical {
    struct object object;
    CUmemAllocationProp properties;
    struct device *device;
    size_t size;
    int handles, mappings;
    int file; /* once exported or imported, a descriptor that keeps the memory alive; else -1 */
};

struct mapping {
    CUdeviceptr address;
    size_t size;
    struct physical *physical;
    unsigned char access[MAX_CARDS + 1]; /* by ordinal, then the host's */
};

struct mapping *mapping_around(CUdeviceptr);
void physical_unmap(struct physical *);

/* ipc.c */

void ipc_forget(struct block *);

/* pool.c */

void pool_free(struct block *, struct stream *stream_or_null);

/* The host has seen work complete: all of a context's, or one stream's up to a moment. */
void pools_see_context(struct context *);
void pools_see_stream(uint64_t stream_id, uint64_t moment);
void pools_release_excess(void);

/* graph_memory.c */

CUresult graph_memory_free(struct block *);
bool graph_memory_is_live(struct block *);

/* capture.c */

CUresult capture_check_unsafe_call(void);
