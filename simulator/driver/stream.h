/* Streams, and the graphs that can capture them. */
#pragma once

#include "driver.h"

/* What a stream does, or a node will do. A kernel does nothing. */
struct work {
    CUgraphNodeType type;
    union {
        struct {
            char *to;
            const char *from;
            size_t to_pitch, from_pitch, width, height;
        } copy;
        struct {
            char *to;
            size_t count, element_size;
            uint32_t value;
        } fill;
        struct {
            CUhostFn function;
            void *argument;
        } host;
        struct region *region; /* allocated or freed */
    };
};

struct nodes {
    struct node **items;
    size_t count, capacity;
};

struct stream {
    struct object object;
    struct context *context;
    unsigned flags;
    int priority;
    uint64_t id, thread_key;
    struct capture *capture;
    struct link capturing;
    struct nodes frontier; /* what the next captured node depends on */
};

struct event {
    struct object object;
    unsigned flags;
    uint64_t stream_id, moment, capture_id; /* all 0 until it is recorded */
    double milliseconds;
    struct nodes frontier;
};

struct graph {
    struct object object;
    uint64_t id;
    struct nodes nodes; /* each after those that it depends on */
    struct list user_objects;
    bool has_memory_nodes, is_child, is_capturing;
    struct executable *executable;
};

struct node {
    struct object object;
    struct graph *graph, *child;
    struct nodes dependencies;
    struct work work;
    CUDA_MEM_ALLOC_NODE_PARAMS allocation;
    bool marked;
};

/* stream.c */

#define STREAM(name, handle) \
    struct stream *name;     \
    TRY(stream_find(handle, &name))

/* For calls that put work on the stream or wait for it. */
#define USABLE_STREAM(name, handle) \
    STREAM(name, handle);           \
    TRY(capture_check_stream(name))

CUresult stream_find(CUstream, struct stream **);
struct stream *stream_new(struct context *, unsigned flags, int priority);
CUresult stream_submit(CUstream, struct work);
uint64_t thread_number(void);

/* copy.c */

void work_run(const struct work *); /* gives up the mutex while a host function runs */

/* capture.c */

CUresult capture_check_stream(struct stream *);
CUresult capture_refuse(struct capture *); /* invalidates it */
CUresult capture_check_context(struct context *);
CUresult capture_check_event(struct event *);
struct graph *capture_graph(struct stream *);
void capture_advance(struct stream *, struct node *);
void capture_record(struct stream *, struct event *);
CUresult capture_wait(struct stream *, struct event *);
void capture_abandon(struct stream *);

/* graph.c */

#define GRAPH(name, handle) OBJECT(graph, name, handle, CUDA_ERROR_INVALID_VALUE)

void nodes_add(struct nodes *, struct node *);
void nodes_merge(struct nodes *, const struct nodes *more);
CUresult nodes_from(struct graph *, const CUgraphNode *handles, size_t count, struct nodes *view);
struct graph *graph_new(void);
struct node *graph_add(struct graph *, const struct nodes *dependencies, struct work);
void graph_mark_ancestors(struct graph *, const struct nodes *); /* and the nodes themselves */

/* executable.c */

void executable_lose_graph(struct executable *);

/* user_object.c */

void user_objects_copy(struct list *to, const struct list *from);
void user_objects_release(struct list *);

/* graph_memory.c */

CUresult graph_add_allocation(struct graph *, const struct nodes *dependencies,
                              CUDA_MEM_ALLOC_NODE_PARAMS *, struct node **);
CUresult graph_add_free(struct graph *, const struct nodes *dependencies, CUdeviceptr,
                        struct node **);
void work_retain(const struct work *);
void work_release(const struct work *);
CUresult graph_memory_back(const struct work *steps, size_t count);
CUresult graph_memory_launch(const struct work *steps, size_t count, bool auto_free);
