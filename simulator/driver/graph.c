/* Building and inspecting graphs. */
#include "stream.h"

#define NODE(name, handle) OBJECT(node, name, handle, CUDA_ERROR_INVALID_VALUE)

void nodes_add(struct nodes *nodes, struct node *node) {
    if (nodes->count == nodes->capacity) {
        nodes->capacity = nodes->capacity * 2 + 1;
        struct node **items = allocate(nodes->capacity * sizeof *items);
        for (size_t i = 0; i < nodes->count; i++) items[i] = nodes->items[i];
        free(nodes->items);
        nodes->items = items;
    }
    nodes->items[nodes->count++] = node;
}

static size_t index_of(const struct nodes *nodes, const struct node *node) {
    size_t i = 0;
    while (i < nodes->count && nodes->items[i] != node) i++;
    return i;
}

void nodes_merge(struct nodes *nodes, const struct nodes *more) {
    for (size_t i = 0; i < more->count; i++)
        if (index_of(nodes, more->items[i]) == nodes->count) nodes_add(nodes, more->items[i]);
}

CUresult nodes_from(struct graph *graph, const CUgraphNode *handles, size_t count,
                    struct nodes *view) {
    VALID(handles || !count);
    for (size_t i = 0; i < count; i++) {
        NODE(node, handles[i]);
        VALID(node->graph == graph);
    }
    ANSWER(view, ((struct nodes){.items = (struct node **)handles, .count = count}));
}

static void release_node(void *itself) {
    struct node *node = itself;
    if (node->child) object_delete(node->child);
    work_release(&node->work);
    free(node->dependencies.items);
}

static void release_graph(void *itself) {
    struct graph *graph = itself;
    if (graph->executable) executable_lose_graph(graph->executable);
    for (size_t i = 0; i < graph->nodes.count; i++) object_delete(graph->nodes.items[i]);
    free(graph->nodes.items);
    user_objects_release(&graph->user_objects);
}

struct graph *graph_new(void) {
    struct graph *graph = NEW(graph);
    graph->id = new_id();
    graph->object.release = release_graph;
    return graph;
}

struct node *graph_add(struct graph *graph, const struct nodes *dependencies, struct work work) {
    struct node *node = NEW(node);
    node->object.release = release_node;
    node->graph = graph;
    node->work = work;
    work_retain(&work);
    nodes_merge(&node->dependencies, dependencies);
    nodes_add(&graph->nodes, node);
    return node;
}

static void mark(const struct nodes *nodes, bool marked) {
    for (size_t i = 0; i < nodes->count; i++) nodes->items[i]->marked = marked;
}

void graph_mark_ancestors(struct graph *graph, const struct nodes *nodes) {
    mark(&graph->nodes, false);
    mark(nodes, true);
    for (size_t i = graph->nodes.count; i-- > 0;)
        if (graph->nodes.items[i]->marked) mark(&graph->nodes.items[i]->dependencies, true);
}

static struct graph *clone_graph(const struct graph *original) {
    struct graph *graph = graph_new();
    for (size_t i = 0; i < original->nodes.count; i++) {
        const struct node *source = original->nodes.items[i];
        struct node *node = graph_add(graph, &source->dependencies, source->work);
        for (size_t j = 0; j < node->dependencies.count; j++) {
            struct node **dependency = &node->dependencies.items[j];
            *dependency = graph->nodes.items[index_of(&original->nodes, *dependency)];
        }
        if (source->child) (node->child = clone_graph(source->child))->is_child = true;
    }
    user_objects_copy(&graph->user_objects, &original->user_objects);
    return graph;
}

CUresult cuGraphCreate(CUgraph *handle, unsigned flags) {
    ENTER();
    VALID(handle && flags == 0);
    ANSWER(handle, (CUgraph)graph_new());
}

CUresult cuGraphClone(CUgraph *handle, CUgraph original_handle) {
    ENTER();
    GRAPH(original, original_handle);
    VALID(handle);
    REQUIRE(!original->has_memory_nodes, CUDA_ERROR_NOT_SUPPORTED);
    ANSWER(handle, (CUgraph)clone_graph(original));
}

CUresult cuGraphDestroy(CUgraph handle) {
    ENTER();
    GRAPH(graph, handle);
    VALID(!graph->is_child && !graph->is_capturing);
    object_delete(graph);
    return CUDA_SUCCESS;
}

/* Adding nodes */

static CUresult add_child(struct graph *graph, const struct nodes *dependencies,
                          CUDA_CHILD_GRAPH_NODE_PARAMS params, struct node **node) {
    GRAPH(child, params.graph);
    if (params.ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE) {
        VALID(driver_version >= 12090 && child != graph && !child->is_child &&
              !child->is_capturing);
    } else {
        REQUIRE(!child->has_memory_nodes, CUDA_ERROR_NOT_SUPPORTED);
        child = clone_graph(child);
    }
    child->is_child = true;
    graph->has_memory_nodes |= child->has_memory_nodes;
    *node = graph_add(graph, dependencies, (struct work){.type = CU_GRAPH_NODE_TYPE_GRAPH});
    ANSWER(&(*node)->child, child);
}

static CUresult add_allocation(struct graph *graph, const struct nodes *dependencies,
                               CUDA_MEM_ALLOC_NODE_PARAMS_v2 *params, struct node **node) {
    CUDA_MEM_ALLOC_NODE_PARAMS v1 = {.poolProps = params->poolProps, .bytesize = params->bytesize};
    TRY(graph_add_allocation(graph, dependencies, &v1, node));
    ANSWER(&params->dptr, v1.dptr);
}

static CUresult add_node(struct graph *graph, const struct nodes *dependencies,
                         CUgraphNodeParams *params, struct node **node) {
    struct work work = {.type = params->type};
    switch (params->type) {
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        return add_allocation(graph, dependencies, &params->alloc, node);
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
        return graph_add_free(graph, dependencies, params->free.dptr, node);
    case CU_GRAPH_NODE_TYPE_GRAPH: return add_child(graph, dependencies, params->graph, node);
    case CU_GRAPH_NODE_TYPE_HOST:
        VALID(params->host.fn);
        work.host.function = params->host.fn;
        work.host.argument = params->host.userData;
        /* fall through */
    case CU_GRAPH_NODE_TYPE_EMPTY:
    case CU_GRAPH_NODE_TYPE_KERNEL: ANSWER(node, graph_add(graph, dependencies, work));
    default: return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult cuGraphAddNode(CUgraphNode *handle, CUgraph graph_handle, const CUgraphNode *after,
                        size_t count, CUgraphNodeParams *params) {
    ENTER();
    GRAPH(graph, graph_handle);
    VALID(handle && params);
    struct nodes dependencies;
    TRY(nodes_from(graph, after, count, &dependencies));
    struct node *node;
    TRY(add_node(graph, &dependencies, params, &node));
    ANSWER(handle, (CUgraphNode)node);
}

CUresult cuGraphAddNode_v2(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                           const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *params) {
    return cuGraphAddNode(node, graph, after, count, params);
}

#define ADD(kind, ...)                        \
    cuGraphAddNode(node, graph, after, count, \
                   &(CUgraphNodeParams){.type = CU_GRAPH_NODE_TYPE_##kind, __VA_ARGS__})

CUresult cuGraphAddEmptyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                             size_t count) {
    return ADD(EMPTY);
}

CUresult cuGraphAddKernelNode_v2(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                                 size_t count, const CUDA_KERNEL_NODE_PARAMS *params) {
    return ADD(KERNEL);
}

CUresult cuGraphAddChildGraphNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                                  size_t count, CUgraph child) {
    return ADD(GRAPH, .graph.graph = child);
}

CUresult cuGraphAddMemFreeNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                               size_t count, CUdeviceptr address) {
    return ADD(MEM_FREE, .free.dptr = address);
}

CUresult cuGraphAddMemAllocNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                                size_t count, CUDA_MEM_ALLOC_NODE_PARAMS *params) {
    VALID(params);
    CUgraphNodeParams general = {
        .type = CU_GRAPH_NODE_TYPE_MEM_ALLOC,
        .alloc = {.poolProps = params->poolProps, .bytesize = params->bytesize}};
    TRY(cuGraphAddNode(node, graph, after, count, &general));
    ANSWER(&params->dptr, general.alloc.dptr);
}

/* Inspecting */

static CUresult list_nodes(const struct nodes *nodes, CUgraphNode *handles, size_t *count) {
    VALID(count);
    for (size_t i = 0; handles && i < *count; i++)
        handles[i] = i < nodes->count ? (CUgraphNode)nodes->items[i] : NULL;
    *count = handles ? MIN(*count, nodes->count) : nodes->count;
    return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph handle, CUgraphNode *nodes, size_t *count) {
    ENTER();
    GRAPH(graph, handle);
    return list_nodes(&graph->nodes, nodes, count);
}

CUresult cuGraphNodeGetDependencies_v2(CUgraphNode handle, CUgraphNode *nodes,
                                       CUgraphEdgeData *edges, size_t *count) {
    ENTER();
    NODE(node, handle);
    TRY(list_nodes(&node->dependencies, nodes, count));
    if (nodes && edges) memset(edges, 0, *count * sizeof *edges);
    return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetDependencies(CUgraphNode node, CUgraphNode *nodes, size_t *count) {
    return cuGraphNodeGetDependencies_v2(node, nodes, NULL, count);
}

CUresult cuGraphGetEdges(CUgraph handle, CUgraphNode *from, CUgraphNode *to, size_t *count) {
    ENTER();
    GRAPH(graph, handle);
    VALID(count && !from == !to);
    struct nodes sources = {0}, targets = {0};
    for (size_t i = 0; i < graph->nodes.count; i++)
        for (size_t j = 0; j < graph->nodes.items[i]->dependencies.count; j++) {
            nodes_add(&sources, graph->nodes.items[i]->dependencies.items[j]);
            nodes_add(&targets, graph->nodes.items[i]);
        }
    list_nodes(&sources, from, &(size_t){*count});
    list_nodes(&targets, to, count);
    free(sources.items);
    free(targets.items);
    return CUDA_SUCCESS;
}

CUresult cuGraphGetEdges_v2(CUgraph graph, CUgraphNode *from, CUgraphNode *to,
                            CUgraphEdgeData *edges, size_t *count) {
    TRY(cuGraphGetEdges(graph, from, to, count));
    if (from && edges) memset(edges, 0, *count * sizeof *edges);
    return CUDA_SUCCESS;
}

#define QUERY(output, condition, value) \
    ENTER();                            \
    NODE(node, handle);                 \
    VALID(output && (condition));       \
    ANSWER(output, value)

CUresult cuGraphNodeGetType(CUgraphNode handle, CUgraphNodeType *type) {
    QUERY(type, true, node->work.type);
}

CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode handle, CUgraph *graph) {
    QUERY(graph, node->child, (CUgraph)node->child);
}

CUresult cuGraphMemAllocNodeGetParams(CUgraphNode handle, CUDA_MEM_ALLOC_NODE_PARAMS *params) {
    QUERY(params, node->work.type == CU_GRAPH_NODE_TYPE_MEM_ALLOC, node->allocation);
}

CUresult cuGraphMemFreeNodeGetParams(CUgraphNode handle, CUdeviceptr *address) {
    QUERY(address, node->work.type == CU_GRAPH_NODE_TYPE_MEM_FREE, node->allocation.dptr);
}
