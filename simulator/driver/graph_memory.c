/* The memory of allocation nodes.
 *
 * A node gets its address when it is created, and reuses one that an earlier node has freed where
 * that is large enough. Backing is reserved at upload or launch, is shared by all of a device's
 * graphs, and stays until cuDeviceGraphMemTrim.
 */
#include "stream.h"

struct region {
    struct block *block;
    uint64_t graph_id;
    struct node *freed_by; /* in its own graph, and valid only there */
    bool freed_elsewhere;
    bool live;      /* a launch left it allocated */
    bool counted;   /* scratch, for graph_memory_back */
    int references; /* nodes, steps, and one for being live */
};

static struct backing {
    size_t live;
    cuuint64_t used, used_high, reserved, reserved_high;
} backings[MAX_CARDS]; /* by ordinal */

static struct backing *backing_of(const struct region *region) {
    return &backings[region->block->device->ordinal];
}

static bool is_allocation(const struct work *work) {
    return work->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC;
}
static bool is_free(const struct work *work) { return work->type == CU_GRAPH_NODE_TYPE_MEM_FREE; }

static void release_region(struct region *region) {
    if (--region->references) return;
    struct backing *backing = backing_of(region);
    backing->used = round_up(backing->live, machine->pool_step);
    block_delete(region->block);
    free(region);
}

void work_retain(const struct work *work) {
    if (is_allocation(work) || is_free(work)) work->region->references++;
}

void work_release(const struct work *work) {
    if (is_allocation(work) || is_free(work)) release_region(work->region);
}

static void set_live(struct region *region, bool live) {
    if (region->live == live) return;
    region->live = live;
    backing_of(region)->live += live ? region->block->size : -region->block->size;
    if (live)
        region->references++;
    else
        release_region(region);
}

bool graph_memory_is_live(struct block *block) { return block->region->live; }

CUresult graph_memory_free(struct block *block) {
    VALID(block->region->live);
    set_live(block->region, false);
    return CUDA_SUCCESS;
}

/* Nodes */

static struct region *reusable_region(struct graph *graph, const struct nodes *dependencies,
                                      struct device *device, size_t size) {
    struct region *best = NULL;
    graph_mark_ancestors(graph, dependencies);
    for (size_t i = 0; i < graph->nodes.count; i++) {
        struct node *node = graph->nodes.items[i];
        if (!node->marked || !is_free(&node->work)) continue;
        struct region *region = node->work.region;
        if (region->graph_id == graph->id && region->freed_by == node &&
            region->block->device == device && region->block->size >= size &&
            (!best || region->block->size < best->block->size))
            best = region;
    }
    return best;
}

CUresult graph_add_allocation(struct graph *graph, const struct nodes *dependencies,
                              CUDA_MEM_ALLOC_NODE_PARAMS *params, struct node **node) {
    struct device *device;
    TRY(device_at(params->poolProps.location, &device));
    VALID(device && params->bytesize &&
          params->poolProps.allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
    VALID(!graph->is_child);
    REQUIRE(params->bytesize <= MAX_BYTES, CUDA_ERROR_OUT_OF_MEMORY);

    size_t size = round_up(params->bytesize, ALIGNMENT);
    struct region *region = reusable_region(graph, dependencies, device, size);
    if (!region) {
        struct block *block = block_alone(size, USE_GRAPH);
        REQUIRE(block, CUDA_ERROR_OUT_OF_MEMORY);
        block->device = device;
        block->region = region = allocate(sizeof *region);
        region->block = block;
        region->graph_id = graph->id;
    }
    region->freed_by = NULL;
    params->dptr = region->block->address;
    graph->has_memory_nodes = true;
    *node = graph_add(graph, dependencies,
                      (struct work){CU_GRAPH_NODE_TYPE_MEM_ALLOC, .region = region});
    ANSWER(&(*node)->allocation, *params);
}

CUresult graph_add_free(struct graph *graph, const struct nodes *dependencies, CUdeviceptr address,
                        struct node **node) {
    struct block *block = block_at(address);
    VALID(block && block->use == USE_GRAPH && !graph->is_child);
    struct region *region = block->region;
    bool own = region->graph_id == graph->id;
    VALID(!region->freed_by && !(own && region->freed_elsewhere));

    graph->has_memory_nodes = true;
    *node = graph_add(graph, dependencies,
                      (struct work){CU_GRAPH_NODE_TYPE_MEM_FREE, .region = region});
    if (own)
        region->freed_by = *node;
    else
        region->freed_elsewhere = true;
    ANSWER(&(*node)->allocation.dptr, address);
}

/* Backing */

CUresult graph_memory_back(const struct work *steps, size_t count) {
    size_t wanted[MAX_CARDS] = {0};
    for (size_t i = 0; i < count; i++)
        if (is_allocation(&steps[i])) steps[i].region->counted = steps[i].region->live;
    for (size_t i = 0; i < count; i++)
        if (is_allocation(&steps[i]) && !steps[i].region->counted) {
            steps[i].region->counted = true;
            wanted[steps[i].region->block->device->ordinal] += steps[i].region->block->size;
        }

    for (int ordinal = 0; ordinal < MAX_CARDS; ordinal++) {
        struct backing *backing = &backings[ordinal];
        size_t needed = round_up(backing->live + wanted[ordinal], machine->pool_step);
        if (needed > backing->reserved) {
            TRY(device_take(device_find(ordinal), needed - backing->reserved));
            backing->reserved = needed;
        }
        backing->used = MAX(backing->used, needed);
        backing->used_high = MAX(backing->used_high, backing->used);
        backing->reserved_high = MAX(backing->reserved_high, backing->reserved);
    }
    return CUDA_SUCCESS;
}

CUresult graph_memory_launch(const struct work *steps, size_t count, bool auto_free) {
    for (size_t i = 0; i < count; i++)
        VALID(!is_allocation(&steps[i]) || !steps[i].region->live || auto_free);
    TRY(graph_memory_back(steps, count));
    for (size_t i = 0; i < count; i++)
        if (is_allocation(&steps[i]) || is_free(&steps[i]))
            set_live(steps[i].region, is_allocation(&steps[i]));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGraphMemTrim(CUdevice ordinal) {
    ENTER();
    DEVICE(device, ordinal);
    struct backing *backing = &backings[ordinal];
    backing->used = round_up(backing->live, machine->pool_step);
    device_give(device, backing->reserved - backing->used);
    ANSWER(&backing->reserved, backing->used);
}

CUresult cuDeviceGetGraphMemAttribute(CUdevice ordinal, CUgraphMem_attribute attribute,
                                      void *value) {
    ENTER();
    DEVICE(device, ordinal);
    VALID(value);
    switch (attribute) {
    case CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT: ANSWER((cuuint64_t *)value, backings[ordinal].used);
    case CU_GRAPH_MEM_ATTR_USED_MEM_HIGH: ANSWER((cuuint64_t *)value, backings[ordinal].used_high);
    case CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT:
        ANSWER((cuuint64_t *)value, backings[ordinal].reserved);
    case CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH:
        ANSWER((cuuint64_t *)value, backings[ordinal].reserved_high);
    }
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceSetGraphMemAttribute(CUdevice ordinal, CUgraphMem_attribute attribute,
                                      void *value) {
    ENTER();
    DEVICE(device, ordinal);
    VALID(value && *(cuuint64_t *)value == 0);
    if (attribute == CU_GRAPH_MEM_ATTR_USED_MEM_HIGH)
        ANSWER(&backings[ordinal].used_high, backings[ordinal].used);
    VALID(attribute == CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH);
    ANSWER(&backings[ordinal].reserved_high, backings[ordinal].reserved);
}
