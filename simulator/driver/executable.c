/* Instantiating and launching graphs. */
#include "stream.h"

struct executable {
    struct object object;
    struct graph *graph; /* set while this is the one instance that memory nodes allow */
    cuuint64_t flags;
    struct list user_objects;
    size_t count;
    struct work steps[];
};

#define EXECUTABLE(name, handle) OBJECT(executable, name, handle, CUDA_ERROR_INVALID_VALUE)

static size_t count_steps(const struct graph *graph) {
    size_t count = 0;
    for (size_t i = 0; i < graph->nodes.count; i++)
        count += graph->nodes.items[i]->child ? count_steps(graph->nodes.items[i]->child) : 1;
    return count;
}

static void add_steps(struct executable *executable, const struct graph *graph) {
    user_objects_copy(&executable->user_objects, &graph->user_objects);
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const struct node *node = graph->nodes.items[i];
        if (node->child) {
            add_steps(executable, node->child);
        } else {
            executable->steps[executable->count++] = node->work;
            work_retain(&node->work);
        }
    }
}

void executable_lose_graph(struct executable *executable) { executable->graph = NULL; }

static void release_executable(void *itself) {
    struct executable *executable = itself;
    if (executable->graph) executable->graph->executable = NULL;
    for (size_t i = 0; i < executable->count; i++) work_release(&executable->steps[i]);
    user_objects_release(&executable->user_objects);
}

static CUresult instantiate(CUgraphExec *handle, CUgraph graph_handle, cuuint64_t flags) {
    ENTER();
    GRAPH(graph, graph_handle);
    VALID(handle && !graph->is_child && !graph->is_capturing);
    REQUIRE(!graph->executable, CUDA_ERROR_NOT_SUPPORTED);
    struct executable *executable =
        object_new(KIND_executable, sizeof *executable + count_steps(graph) * sizeof(struct work));
    executable->object.release = release_executable;
    executable->flags = flags & ~CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD;
    add_steps(executable, graph);
    if (graph->has_memory_nodes) {
        graph->executable = executable;
        executable->graph = graph;
    }
    ANSWER(handle, (CUgraphExec)executable);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long flags) {
    VALID(!(flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD));
    return instantiate(executable, graph, flags);
}

CUresult cuGraphInstantiate_v2(CUgraphExec *executable, CUgraph graph, CUgraphNode *error_node,
                               char *log, size_t log_size) {
    return instantiate(executable, graph, 0);
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, CUgraphNode *error_node,
                            char *log, size_t log_size) {
    return instantiate(executable, graph, 0);
}

CUresult cuGraphInstantiateWithParams(CUgraphExec *executable, CUgraph graph,
                                      CUDA_GRAPH_INSTANTIATE_PARAMS *params) {
    VALID(params);
    params->hErrNode_out = NULL;
    params->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
    TRY(instantiate(executable, graph, params->flags));
    if (params->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) {
        CUresult result = cuGraphUpload(*executable, params->hUploadStream);
        if (result != CUDA_SUCCESS) {
            cuGraphExecDestroy(*executable);
            *executable = NULL;
            return result;
        }
    }
    ANSWER(&params->result_out, CUDA_GRAPH_INSTANTIATE_SUCCESS);
}

CUresult cuGraphExecGetFlags(CUgraphExec handle, cuuint64_t *flags) {
    ENTER();
    EXECUTABLE(executable, handle);
    VALID(flags);
    ANSWER(flags, executable->flags);
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
    ENTER();
    EXECUTABLE(executable, handle);
    object_delete(executable);
    return CUDA_SUCCESS;
}

static CUresult submit(CUgraphExec handle, CUstream stream_handle, bool run) {
    ENTER_SLOWLY();
    EXECUTABLE(executable, handle);
    USABLE_STREAM(stream, stream_handle);
    REQUIRE(!stream->capture, capture_refuse(stream->capture));
    if (!run) return graph_memory_back(executable->steps, executable->count);
    TRY(graph_memory_launch(executable->steps, executable->count,
                            executable->flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH));
    for (size_t i = 0; i < executable->count; i++) work_run(&executable->steps[i]);
    return CUDA_SUCCESS;
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) {
    return submit(executable, stream, false);
}
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    return submit(executable, stream, true);
}
