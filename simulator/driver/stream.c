/* Streams, events and synchronisation. */
#include "stream.h"

#include <time.h>

#define EVENT(name, handle) OBJECT(event, name, handle, CUDA_ERROR_INVALID_HANDLE)

static struct table per_thread_streams; /* by context and thread */

uint64_t thread_number(void) {
    static _Thread_local uint64_t number;
    static uint64_t last;
    return number ? number : (number = ++last);
}

static void release_stream(void *itself) {
    struct stream *stream = itself;
    capture_abandon(stream);
    if (stream->thread_key) table_remove(&per_thread_streams, stream->thread_key);
    free(stream->frontier.items);
}

struct stream *stream_new(struct context *context, unsigned flags, int priority) {
    struct stream *stream = NEW(stream);
    stream->context = context;
    stream->flags = flags;
    stream->priority = MAX(HIGHEST_PRIORITY, MIN(priority, 0));
    stream->id = new_id();
    context_own(context, stream, release_stream);
    return stream;
}

static struct stream *this_threads_stream(struct context *context) {
    uint64_t key = context->id << 24 ^ thread_number();
    struct stream *stream = table_find(&per_thread_streams, key);
    if (!stream) {
        stream = stream_new(context, CU_STREAM_DEFAULT, 0);
        table_add(&per_thread_streams, stream->thread_key = key, stream);
    }
    return stream;
}

CUresult stream_find(CUstream handle, struct stream **found) {
    if (!handle) handle = per_thread_stream ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
    if (handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
        OBJECT(stream, stream, handle, CUDA_ERROR_INVALID_HANDLE);
        ANSWER(found, stream);
    }
    CURRENT_CONTEXT(context);
    if (handle == CU_STREAM_PER_THREAD) ANSWER(found, this_threads_stream(context));
    if (!context->legacy_stream) context->legacy_stream = stream_new(context, CU_STREAM_DEFAULT, 0);
    ANSWER(found, context->legacy_stream);
}

CUresult stream_submit(CUstream handle, struct work work) {
    USABLE_STREAM(stream, handle);
    if (stream->capture)
        capture_advance(stream, graph_add(capture_graph(stream), &stream->frontier, work));
    else
        work_run(&work);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int priority) {
    ENTER();
    CURRENT_CONTEXT(context);
    VALID(handle && flags <= CU_STREAM_NON_BLOCKING);
    ANSWER(handle, (CUstream)stream_new(context, flags, priority));
}

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
    return cuStreamCreateWithPriority(handle, flags, 0);
}

CUresult cuStreamDestroy_v2(CUstream handle) {
    ENTER();
    OBJECT(stream, stream, handle, CUDA_ERROR_INVALID_HANDLE);
    object_delete(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream handle) { return cuStreamDestroy_v2(handle); }

#define QUERY(output, value) \
    ENTER();                 \
    STREAM(stream, handle);  \
    VALID(output);           \
    ANSWER(output, value)

CUresult cuStreamGetFlags(CUstream handle, unsigned *flags) { QUERY(flags, stream->flags); }
CUresult cuStreamGetPriority(CUstream handle, int *priority) { QUERY(priority, stream->priority); }
CUresult cuStreamGetId(CUstream handle, unsigned long long *id) { QUERY(id, stream->id); }
CUresult cuStreamGetCtx(CUstream handle, CUcontext *context) {
    QUERY(context, (CUcontext)stream->context);
}
CUresult cuStreamGetDevice(CUstream handle, CUdevice *device) {
    QUERY(device, stream->context->device->ordinal);
}
CUresult cuStreamGetGreenCtx(CUstream handle, CUgreenCtx *green) {
    QUERY(green, (CUgreenCtx)stream->context->green);
}

CUresult cuStreamGetCtx_v2(CUstream handle, CUcontext *context, CUgreenCtx *green) {
    if (green) TRY(cuStreamGetGreenCtx(handle, green));
    QUERY(context, (CUcontext)memory_owner(stream->context));
}

/* Host functions */

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
    ENTER();
    VALID(function);
    return stream_submit(stream,
                         (struct work){CU_GRAPH_NODE_TYPE_HOST, .host = {function, argument}});
}

static CUresult see_stream(CUstream handle, bool synchronize) {
    ENTER();
    USABLE_STREAM(stream, handle);
    if (stream->capture) return capture_refuse(stream->capture);
    pools_see_stream(stream->id, UINT64_MAX);
    if (synchronize) pools_release_excess();
    return CUDA_SUCCESS;
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void *argument,
                             unsigned flags) {
    VALID(callback && flags == 0);
    TRY(see_stream(stream, false));
    callback(stream, CUDA_SUCCESS, argument);
    return CUDA_SUCCESS;
}

/* Waiting */

CUresult cuStreamQuery(CUstream handle) { return see_stream(handle, false); }
CUresult cuStreamSynchronize(CUstream handle) { return see_stream(handle, true); }

CUresult cuCtxSynchronize_v2(CUcontext handle) {
    ENTER();
    CONTEXT(context, handle);
    TRY(capture_check_context(context));
    pools_see_context(context);
    pools_release_excess();
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) { return cuCtxSynchronize_v2(NULL); }

static CUresult see_event(CUevent handle, bool synchronize) {
    ENTER();
    EVENT(event, handle);
    TRY(capture_check_event(event));
    pools_see_stream(event->stream_id, event->moment);
    if (synchronize) pools_release_excess();
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent handle) { return see_event(handle, false); }
CUresult cuEventSynchronize(CUevent handle) { return see_event(handle, true); }

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent event_handle, unsigned flags) {
    ENTER();
    USABLE_STREAM(stream, stream_handle);
    EVENT(event, event_handle);
    return flags & CU_EVENT_WAIT_EXTERNAL ? CUDA_SUCCESS : capture_wait(stream, event);
}

/* Events */

static void release_event(void *itself) { free(((struct event *)itself)->frontier.items); }

CUresult cuEventCreate(CUevent *handle, unsigned flags) {
    ENTER();
    CURRENT_CONTEXT(context);
    VALID(handle);
    struct event *event = NEW(event);
    event->flags = flags;
    context_own(context, event, release_event);
    ANSWER(handle, (CUevent)event);
}

CUresult cuEventDestroy_v2(CUevent handle) {
    ENTER();
    EVENT(event, handle);
    object_delete(event);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent handle) { return cuEventDestroy_v2(handle); }

CUresult cuEventRecordWithFlags(CUevent event_handle, CUstream stream_handle, unsigned flags) {
    ENTER();
    USABLE_STREAM(stream, stream_handle);
    EVENT(event, event_handle);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    event->stream_id = stream->id;
    event->moment = new_id();
    event->capture_id = 0;
    if (stream->capture && !(flags & CU_EVENT_RECORD_EXTERNAL)) capture_record(stream, event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    return cuEventRecordWithFlags(event, stream, 0);
}

CUresult cuEventElapsedTime_v2(float *milliseconds, CUevent start_handle, CUevent end_handle) {
    ENTER();
    EVENT(start, start_handle);
    EVENT(end, end_handle);
    VALID(milliseconds);
    REQUIRE(start->moment && end->moment &&
                !((start->flags | end->flags) & CU_EVENT_DISABLE_TIMING),
            CUDA_ERROR_INVALID_HANDLE);
    ANSWER(milliseconds, end->milliseconds - start->milliseconds);
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    return cuEventElapsedTime_v2(milliseconds, start, end);
}
