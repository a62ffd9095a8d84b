/* Stream capture, and the calls that invalidate it. */
#include "stream.h"

struct capture {
    uint64_t id, thread;
    CUstreamCaptureMode mode;
    struct stream *origin;
    struct graph *graph;
    bool owns_graph, invalidated;
};

static struct list capturing; /* streams */
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static struct stream *stream_of(struct link *link) { return ITEM(link, stream, capturing); }

static CUresult invalidate(struct capture *capture, CUresult error) {
    capture->invalidated = true;
    return error;
}

CUresult capture_refuse(struct capture *capture) {
    return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

CUresult capture_check_unsafe_call(void) {
    CUresult result = CUDA_SUCCESS;
    EACH_LINK (link, &capturing) {
        struct capture *capture = stream_of(link)->capture;
        bool forbidden = capture->thread == thread_number()
                             ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
                                   thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED
                             : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                   thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
        if (forbidden) result = capture_refuse(capture);
    }
    return result;
}

CUresult capture_check_context(struct context *context) {
    CUresult result = CUDA_SUCCESS;
    EACH_LINK (link, &capturing)
        if (stream_of(link)->context == context) result = capture_refuse(stream_of(link)->capture);
    return result;
}

/* The legacy stream waits for every blocking stream, which a capturing one can't allow. */
static struct capture *capture_blocking(struct stream *stream) {
    if (stream == stream->context->legacy_stream)
        EACH_LINK (link, &capturing) {
            struct stream *other = stream_of(link);
            if (other->context == stream->context && !(other->flags & CU_STREAM_NON_BLOCKING))
                return other->capture;
        }
    return NULL;
}

CUresult capture_check_stream(struct stream *stream) {
    struct capture *blocking = capture_blocking(stream);
    REQUIRE(!blocking, invalidate(blocking, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT));
    REQUIRE(!stream->capture || !stream->capture->invalidated,
            CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    return CUDA_SUCCESS;
}

static struct capture *capture_of(struct event *event) {
    EACH_LINK (link, &capturing)
        if (stream_of(link)->capture->id == event->capture_id) return stream_of(link)->capture;
    return NULL;
}

CUresult capture_check_event(struct event *event) {
    struct capture *capture = capture_of(event);
    return capture ? invalidate(capture, CUDA_ERROR_CAPTURED_EVENT) : CUDA_SUCCESS;
}

struct graph *capture_graph(struct stream *stream) { return stream->capture->graph; }

void capture_advance(struct stream *stream, struct node *node) {
    stream->frontier.count = 0;
    nodes_add(&stream->frontier, node);
}

static void join(struct stream *stream, struct capture *capture) {
    stream->capture = capture;
    stream->frontier.count = 0;
    list_add(&capturing, &stream->capturing);
}

static void part(struct stream *stream) {
    stream->capture = NULL;
    list_remove(&stream->capturing);
}

void capture_record(struct stream *stream, struct event *event) {
    event->capture_id = stream->capture->id;
    event->frontier.count = 0;
    nodes_merge(&event->frontier, &stream->frontier);
}

CUresult capture_wait(struct stream *stream, struct event *event) {
    struct capture *capture = capture_of(event);
    if (!capture) return CUDA_SUCCESS;
    REQUIRE(stream != stream->context->legacy_stream,
            invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT));
    if (!stream->capture) join(stream, capture);
    REQUIRE(stream->capture == capture, invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_MERGE));
    nodes_merge(&stream->frontier, &event->frontier);
    return CUDA_SUCCESS;
}

/* Beginning and ending */

static CUresult begin(CUstream handle, struct graph *graph, const struct nodes *dependencies,
                      CUstreamCaptureMode mode) {
    STREAM(stream, handle);
    VALID(mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    REQUIRE(stream != stream->context->legacy_stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!stream->capture && !(graph && graph->is_capturing), CUDA_ERROR_ILLEGAL_STATE);
    struct capture *capture = allocate(sizeof *capture);
    *capture = (struct capture){.id = new_id(),
                                .thread = thread_number(),
                                .mode = mode,
                                .origin = stream,
                                .graph = graph ? graph : graph_new(),
                                .owns_graph = !graph};
    capture->graph->is_capturing = true;
    join(stream, capture);
    nodes_merge(&stream->frontier, dependencies);
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
    ENTER();
    return begin(stream, NULL, &(struct nodes){0}, mode);
}

CUresult cuStreamBeginCapture(CUstream stream) {
    return cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph handle, const CUgraphNode *nodes,
                                     const CUgraphEdgeData *edges, size_t count,
                                     CUstreamCaptureMode mode) {
    ENTER();
    GRAPH(graph, handle);
    struct nodes dependencies;
    TRY(nodes_from(graph, nodes, count, &dependencies));
    return begin(stream, graph, &dependencies, mode);
}

static bool is_joined(struct capture *capture) {
    graph_mark_ancestors(capture->graph, &capture->origin->frontier);
    EACH_LINK (link, &capturing) {
        struct stream *stream = stream_of(link);
        for (size_t i = 0; stream->capture == capture && i < stream->frontier.count; i++)
            if (!stream->frontier.items[i]->marked) return false;
    }
    return true;
}

static void end(struct capture *capture, bool keep_graph) {
    EACH_LINK (link, &capturing)
        if (stream_of(link)->capture == capture) part(stream_of(link));
    capture->graph->is_capturing = false;
    if (!keep_graph && capture->owns_graph) object_delete(capture->graph);
    free(capture);
}

void capture_abandon(struct stream *stream) {
    if (stream->capture && stream->capture->origin == stream) end(stream->capture, false);
    part(stream);
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
    ENTER();
    STREAM(stream, handle);
    struct capture *capture = stream->capture;
    REQUIRE(capture, CUDA_ERROR_ILLEGAL_STATE);
    REQUIRE(capture->origin == stream, invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED));
    REQUIRE(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == thread_number(),
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    CUresult result = capture->invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                      : is_joined(capture) ? CUDA_SUCCESS
                                           : CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    if (graph) *graph = result == CUDA_SUCCESS ? (CUgraph)capture->graph : NULL;
    end(capture, result == CUDA_SUCCESS);
    return result;
}

/* Queries */

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    VALID(mode && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    CUstreamCaptureMode old = thread_mode;
    thread_mode = *mode;
    ANSWER(mode, old);
}

CUresult cuStreamGetCaptureInfo_v3(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **dependencies,
                                   const CUgraphEdgeData **edges, size_t *count) {
    ENTER();
    STREAM(stream, handle);
    VALID(status);
    REQUIRE(!capture_blocking(stream), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    struct capture *capture = stream->capture;
    if (!capture) ANSWER(status, CU_STREAM_CAPTURE_STATUS_NONE);
    if (id) *id = capture->id;
    if (graph) *graph = (CUgraph)capture->graph;
    if (dependencies) *dependencies = (CUgraphNode *)stream->frontier.items;
    if (edges) *edges = NULL;
    if (count) *count = stream->frontier.count;
    ANSWER(status, capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                        : CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **dependencies,
                                   size_t *count) {
    return cuStreamGetCaptureInfo_v3(stream, status, id, graph, dependencies, NULL, count);
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id) {
    return cuStreamGetCaptureInfo_v2(stream, status, id, NULL, NULL, NULL);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return cuStreamGetCaptureInfo(stream, status, NULL);
}

CUresult cuStreamUpdateCaptureDependencies(CUstream handle, CUgraphNode *nodes, size_t count,
                                           unsigned flags) {
    ENTER();
    USABLE_STREAM(stream, handle);
    REQUIRE(stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    struct nodes dependencies;
    TRY(nodes_from(capture_graph(stream), nodes, count, &dependencies));
    if (flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES) stream->frontier.count = 0;
    nodes_merge(&stream->frontier, &dependencies);
    return CUDA_SUCCESS;
}

CUresult cuStreamUpdateCaptureDependencies_v2(CUstream stream, CUgraphNode *nodes,
                                              const CUgraphEdgeData *edges, size_t count,
                                              unsigned flags) {
    return cuStreamUpdateCaptureDependencies(stream, nodes, count, flags);
}
