// Graphs that allocate. Their memory arrives at upload or launch, from one pool per card, so
// each graph is measured when it is instantiated and admitted when it is launched.
#include <stdlib.h>

#include "hooks/hooks.h"

// One of a graph's allocation nodes or, with no bytes, one of its free nodes.
struct block {
    CUdeviceptr address;
    uint64_t bytes;
    int ordinal;
};

struct plan {
    uint64_t ordinals;  // a bit for each card that it allocates on
    size_t count;
    struct block *blocks;  // by address
};

static PER_PROCESS struct table plans;
static PER_PROCESS _Atomic bool any_plans;

// Allocations that a graph made and didn't free. Other graphs can't reuse their memory.
static PER_PROCESS struct table outliving;

// Measuring

static void free_plan(struct plan *plan) {
    if (plan) free(plan->blocks);
    free(plan);
}

static CUresult add_block(struct plan *plan, struct block block) {
    if ((plan->count & (plan->count - 1)) == 0) {
        void *blocks = realloc(plan->blocks, most_of(2 * plan->count, 1) * sizeof block);
        if (!blocks) return CUDA_ERROR_OUT_OF_MEMORY;
        plan->blocks = blocks;
    }
    plan->blocks[plan->count++] = block;
    if (block.bytes) plan->ordinals |= UINT64_C(1) << block.ordinal;
    return CUDA_SUCCESS;
}

static CUresult add_graph(struct plan *plan, CUgraph graph);

static CUresult add_node(struct plan *plan, CUgraphNode node) {
    CUgraphNodeType type;
    CUresult result = cuda()->cuGraphNodeGetType(node, &type);
    if (!result && type == CU_GRAPH_NODE_TYPE_GRAPH) {
        CUgraph child;
        result = cuda()->cuGraphChildGraphNodeGetGraph(node, &child);
        if (!result) result = add_graph(plan, child);
    } else if (!result && type == CU_GRAPH_NODE_TYPE_MEM_FREE) {
        struct block block = {0};
        result = cuda()->cuGraphMemFreeNodeGetParams(node, &block.address);
        if (!result) result = add_block(plan, block);
    } else if (!result && type == CU_GRAPH_NODE_TYPE_MEM_ALLOC) {
        CUDA_MEM_ALLOC_NODE_PARAMS allocation;
        if ((result = cuda()->cuGraphMemAllocNodeGetParams(node, &allocation))) return result;
        int place = place_of(&allocation.poolProps.location);
        if (place == ON_HOST) return CUDA_SUCCESS;
        if (place == ON_CURRENT_DEVICE) result = cuda()->cuCtxGetDevice(&place);
        if (!result) result = device_identify(place);
        if (!result)
            result = add_block(plan, (struct block){allocation.dptr, allocation.bytesize, place});
    }
    return result;
}

static CUresult add_graph(struct plan *plan, CUgraph graph) {
    size_t count = 0;
    CUresult result = cuda()->cuGraphGetNodes(graph, NULL, &count);
    if (result || !count) return result;
    CUgraphNode *nodes = calloc(count, sizeof *nodes);
    result = nodes ? cuda()->cuGraphGetNodes(graph, nodes, &count) : CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t i = 0; !result && i < count; i++) result = add_node(plan, nodes[i]);
    free(nodes);
    return result;
}

static int by_address(const void *left, const void *right) {
    const struct block *a = left, *b = right;
    return (a->address > b->address) - (a->address < b->address);
}

// `*plan` stays null for a graph with no memory nodes, which then costs nothing to launch.
static CUresult measure(CUgraph graph, struct plan **plan) {
    *plan = NULL;
    if (member.standing == OUTSIDE) return CUDA_SUCCESS;
    if (!keeping_books()) return CUDA_ERROR_NOT_PERMITTED;
    struct plan *made = calloc(1, sizeof *made);
    CUresult result = made ? add_graph(made, graph) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result || !made->count) {
        free_plan(made);
        return result;
    }
    qsort(made->blocks, made->count, sizeof *made->blocks, by_address);
    *plan = made;
    any_plans = true;
    return CUDA_SUCCESS;
}

static struct plan *swap_plan(CUgraphExec exec, struct plan *plan) {
    if (!any_plans || !keeping_books()) return plan;
    lock();
    struct plan *old = table_take(&plans, (uintptr_t)exec).object;
    if (plan) table_put(&plans, (struct record){(uintptr_t)exec, .object = plan});
    unlock();
    return old;
}

// The body of each hook that gives an executable graph its nodes.
#define INSTANTIATE(exec, graph, call)                \
    struct plan *plan;                                \
    CUresult result = measure(graph, &plan);          \
    if (!result) result = cuda()->call;               \
    free_plan(result ? plan : swap_plan(exec, plan)); \
    return result

CUresult cuGraphInstantiate(CUgraphExec *exec, CUgraph graph, CUgraphNode *culprit, char *log,
                            size_t size) {
    INSTANTIATE(*exec, graph, cuGraphInstantiate(exec, graph, culprit, log, size));
}

CUresult cuGraphInstantiate_v2(CUgraphExec *exec, CUgraph graph, CUgraphNode *culprit, char *log,
                               size_t size) {
    INSTANTIATE(*exec, graph, cuGraphInstantiate_v2(exec, graph, culprit, log, size));
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *exec, CUgraph graph, unsigned long long flags) {
    INSTANTIATE(*exec, graph, cuGraphInstantiateWithFlags(exec, graph, flags));
}

CUresult cuGraphExecUpdate(CUgraphExec exec, CUgraph graph, CUgraphNode *culprit,
                           CUgraphExecUpdateResult *outcome) {
    INSTANTIATE(exec, graph, cuGraphExecUpdate(exec, graph, culprit, outcome));
}

CUresult cuGraphExecUpdate_v2(CUgraphExec exec, CUgraph graph,
                              CUgraphExecUpdateResultInfo *outcome) {
    INSTANTIATE(exec, graph, cuGraphExecUpdate_v2(exec, graph, outcome));
}

CUresult cuGraphExecDestroy(CUgraphExec exec) {
    struct plan *plan = swap_plan(exec, NULL);
    CUresult result = cuda()->cuGraphExecDestroy(exec);
    free_plan(result ? swap_plan(exec, plan) : plan);
    return result;
}

// Admitting

#define EACH_BLOCK(block, plan) \
    for (const struct block *block = plan->blocks; block < plan->blocks + plan->count; block++)

// Allocations whose lifetimes don't overlap share addresses, and so they share memory.
static uint64_t footprint(const struct plan *plan, CUdevice ordinal) {
    uint64_t bytes = 0, reached = 0, page = devices[ordinal].page;
    EACH_BLOCK (block, plan) {
        if (!block->bytes || block->ordinal != ordinal) continue;
        uint64_t end = round_up(plus(block->address, block->bytes), page);
        bytes += minus(end, most_of(block->address & -page, reached));
        reached = most_of(reached, end);
    }
    return bytes;
}

static uint64_t reusable(const struct claim *claim) {
    const struct plan *plan = claim->context;
    uint64_t bytes = pool_spare(claim->pool);
    EACH_BLOCK (block, plan)
        if (block->ordinal == claim->device->ordinal && table_find(&outliving, block->address))
            bytes += block->bytes;
    return bytes;
}

static CUresult reserve(struct claim *claim, struct plan *plan, CUdevice ordinal, bool hasty) {
    *claim = (struct claim){.call = "cuGraphLaunch",
                            .requested = footprint(plan, ordinal),
                            .reusable = reusable,
                            .context = plan,
                            .hasty = hasty};
    CUresult result = claim_open(claim, ordinal);
    if (result) return result;
    if (!(claim->pool = pool_of_graphs(claim->device))) return CUDA_ERROR_OUT_OF_MEMORY;
    return claim_reserve(claim, round_up(claim->requested, claim->pool->step));
}

void graphs_forget_pointer(CUdeviceptr address) {
    struct record record = table_take(&outliving, address);
    if (record.key) pool_of_graphs(&devices[record.ordinal])->live -= record.bytes;
}

// After a launch: an address outlives it if the graph allocates it more often than it frees it.
static void note_outliving(const struct plan *plan) {
    const struct block *allocation = NULL, *last = plan->blocks + plan->count - 1;
    int balance = 0;
    lock();
    EACH_BLOCK (block, plan) {
        balance += block->bytes ? 1 : -1;
        if (block->bytes && (!allocation || block->bytes < allocation->bytes)) allocation = block;
        if (block < last && block[1].address == block->address) continue;
        graphs_forget_pointer(block->address);
        if (balance > 0) {
            table_put(&outliving, (struct record){block->address, .bytes = allocation->bytes,
                                                  .ordinal = allocation->ordinal});
            pool_of_graphs(&devices[allocation->ordinal])->live += allocation->bytes;
        }
        allocation = NULL;
        balance = 0;
    }
    unlock();
}

typedef CUresult graph_call(CUgraphExec exec, CUstream stream);

// A launch can't be taken back but an upload can, so each launch is tried as an upload first.
COLD static CUresult admit(struct plan *plan, graph_call *upload, graph_call *launch,
                           CUgraphExec exec, CUstream stream, bool hasty) {
    struct claim claims[MAX_DEVICES], *end = claims, *overdrawn = NULL;
    CUresult result = CUDA_SUCCESS;
    for (uint64_t bits = plan->ordinals; bits && !result; bits &= bits - 1)
        if (!(result = reserve(end, plan, __builtin_ctzll(bits), hasty))) end++;
    bool reserved = !result;
    if (reserved) result = upload(exec, stream);
    for (struct claim *claim = claims; !result && claim < end; claim++) {
        pool_read_and_lock(claim->pool);
        if (claim->pool->overgrown) overdrawn = claim;
        unlock();
    }
    if (!result && !overdrawn && launch && !(result = launch(exec, stream))) note_outliving(plan);

    for (struct claim *claim = claims; claim < end; claim++) {
        if (overdrawn) pool_trim(claim->pool);
        pool_read_and_lock(claim->pool);
        claim_close(claim);
        unlock();
    }
    if (overdrawn && hasty) return admit(plan, upload, launch, exec, stream, false);
    if (overdrawn) return claim_refuse(overdrawn);
    if (reserved && end > claims && result == CUDA_ERROR_OUT_OF_MEMORY)
        device_refuse(claims->device, BY_CARD, claims->call, claims->requested);
    return result;
}

static inline CUresult run(graph_call *upload, graph_call *launch, CUgraphExec exec,
                           CUstream stream) {
    struct plan *plan = NULL;
    if (any_plans) {
        if (!keeping_books()) return CUDA_ERROR_NOT_PERMITTED;
        lock();
        struct record *record = table_find(&plans, (uintptr_t)exec);
        if (record) plan = record->object;
        unlock();
    }
    return plan ? admit(plan, upload, launch, exec, stream, true)
                : (launch ? launch : upload)(exec, stream);
}

CUresult cuGraphUpload(CUgraphExec exec, CUstream stream) {
    return run(cuda()->cuGraphUpload, NULL, exec, stream);
}

CUresult cuGraphUpload_ptsz(CUgraphExec exec, CUstream stream) {
    return run(cuda()->cuGraphUpload_ptsz, NULL, exec, stream);
}

CUresult cuGraphLaunch(CUgraphExec exec, CUstream stream) {
    return run(cuda()->cuGraphUpload, cuda()->cuGraphLaunch, exec, stream);
}

CUresult cuGraphLaunch_ptsz(CUgraphExec exec, CUstream stream) {
    return run(cuda()->cuGraphUpload_ptsz, cuda()->cuGraphLaunch_ptsz, exec, stream);
}

// This form can upload as well. That part is taken out, to go through our own upload.
static CUresult instantiate_with(__typeof__(cuGraphInstantiateWithParams) *instantiate,
                                 graph_call *upload, CUgraphExec *exec, CUgraph graph,
                                 CUDA_GRAPH_INSTANTIATE_PARAMS *parameters) {
    struct plan *plan;
    CUresult result = measure(graph, &plan);
    if (result) return result;
    cuuint64_t uploading =
        plan && parameters ? parameters->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD : 0;
    if (uploading) parameters->flags ^= uploading;
    result = instantiate(exec, graph, parameters);
    if (uploading) parameters->flags ^= uploading;
    free_plan(result ? plan : swap_plan(*exec, plan));
    if (!result && uploading && (result = upload(*exec, parameters->hUploadStream))) {
        cuGraphExecDestroy(*exec);
        *exec = NULL;
        parameters->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
    }
    return result;
}

CUresult cuGraphInstantiateWithParams(CUgraphExec *exec, CUgraph graph,
                                      CUDA_GRAPH_INSTANTIATE_PARAMS *parameters) {
    return instantiate_with(cuda()->cuGraphInstantiateWithParams, cuGraphUpload, exec, graph,
                            parameters);
}

CUresult cuGraphInstantiateWithParams_ptsz(CUgraphExec *exec, CUgraph graph,
                                           CUDA_GRAPH_INSTANTIATE_PARAMS *parameters) {
    return instantiate_with(cuda()->cuGraphInstantiateWithParams_ptsz, cuGraphUpload_ptsz, exec,
                            graph, parameters);
}

CUresult cuDeviceGraphMemTrim(CUdevice ordinal) {
    CUresult result = cuda()->cuDeviceGraphMemTrim(ordinal);
    if (!result && any_plans && keeping_books())
        EACH_ADMITTED (device) pools_refresh(device);
    return result;
}
