/* User objects: a destructor that runs once no graph or caller refers to it. */
#include "stream.h"

struct user_object {
    struct object object;
    struct work destructor;
    uint64_t references;
};

/* A graph's or an executable's share of the references. */
struct share {
    struct link siblings;
    struct user_object *user_object;
    unsigned count;
};

#define USER_OBJECT(name, handle) OBJECT(user_object, name, handle, CUDA_ERROR_INVALID_VALUE)

static void release(struct user_object *user_object, unsigned count) {
    if ((user_object->references -= count)) return;
    struct work destructor = user_object->destructor;
    object_delete(user_object);
    work_run(&destructor);
}

static void add_share(struct list *shares, struct user_object *user_object, unsigned count) {
    struct share *share = allocate(sizeof *share);
    share->user_object = user_object;
    share->count = count;
    user_object->references += count;
    list_add(shares, &share->siblings);
}

void user_objects_copy(struct list *to, const struct list *from) {
    EACH_LINK (link, from) add_share(to, ITEM(link, share, siblings)->user_object, 1);
}

void user_objects_release(struct list *shares) {
    EACH_LINK (link, shares) {
        struct share *share = ITEM(link, share, siblings);
        release(share->user_object, share->count);
        free(share);
    }
}

CUresult cuUserObjectCreate(CUuserObject *handle, void *argument, CUhostFn destroy,
                            unsigned references, unsigned flags) {
    ENTER();
    VALID(handle && destroy && references && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    struct user_object *user_object = NEW(user_object);
    user_object->destructor = (struct work){CU_GRAPH_NODE_TYPE_HOST, .host = {destroy, argument}};
    user_object->references = references;
    ANSWER(handle, (CUuserObject)user_object);
}

CUresult cuUserObjectRetain(CUuserObject handle, unsigned count) {
    ENTER();
    USER_OBJECT(user_object, handle);
    ANSWER(&user_object->references, user_object->references + count);
}

CUresult cuUserObjectRelease(CUuserObject handle, unsigned count) {
    ENTER();
    USER_OBJECT(user_object, handle);
    VALID(count && count <= user_object->references);
    release(user_object, count);
    return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph_handle, CUuserObject handle, unsigned count,
                                 unsigned flags) {
    ENTER();
    GRAPH(graph, graph_handle);
    USER_OBJECT(user_object, handle);
    bool move = flags & CU_GRAPH_USER_OBJECT_MOVE;
    VALID(count && (!move || count <= user_object->references));
    add_share(&graph->user_objects, user_object, count);
    if (move) user_object->references -= count;
    return CUDA_SUCCESS;
}
