/* A handle is an object's address. Every live one is listed, so a bad handle is an error. */
#include "driver.h"

static struct table objects;

void *object_new(enum kind kind, size_t size) {
    struct object *object = allocate(size);
    object->kind = kind;
    table_add(&objects, (uintptr_t)object, object);
    return object;
}

void *object_find(uintptr_t handle, enum kind kind) {
    struct object *object = table_find(&objects, handle);
    return object && object->kind == kind ? object : NULL;
}

void object_delete(void *itself) {
    struct object *object = itself;
    table_remove(&objects, (uintptr_t)object);
    list_remove(&object->siblings);
    if (object->release) object->release(object);
    free(object);
}

uint64_t new_id(void) {
    static uint64_t last;
    return ++last;
}
