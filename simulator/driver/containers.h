/* Lists and hash tables, both valid when zeroed. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Zeroed memory. Aborts if the host has none. */
void *allocate(size_t size);

struct link {
    struct link *next, **place;
};

struct list {
    struct link *first;
};

#define ITEM(link, type, member) ((struct type *)((char *)(link) - offsetof(struct type, member)))

/* The body may remove the current link. */
#define EACH_LINK(name, list)                                                                    \
    for (struct link *name = (list)->first, *name##_next; name && (name##_next = name->next, 1); \
         name = name##_next)

static inline void list_add(struct list *list, struct link *link) {
    *link = (struct link){list->first, &list->first};
    if (link->next) link->next->place = &link->next;
    list->first = link;
}

/* Does nothing to a link that is in no list. */
static inline void list_remove(struct link *link) {
    if (link->place) *link->place = link->next;
    if (link->next) link->next->place = link->place;
    *link = (struct link){0};
}

/* Keys are never 0. */
struct table {
    struct entry {
        uint64_t key;
        void *value;
    } *entries;
    size_t capacity, count;
};

void *table_find(const struct table *, uint64_t key);
void table_add(struct table *, uint64_t key, void *value);
void table_remove(struct table *, uint64_t key);
