#include "containers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *allocate(size_t size) {
    /* For small sizes, glibc's malloc has a fast path that its calloc lacks. */
    void *volatile memory = size < 1024 ? malloc(size + !size) : calloc(1, size);
    if (!memory) {
        fputs("rayquota simulator: out of host memory\n", stderr);
        abort();
    }
    return size < 1024 ? memset(memory, 0, size) : memory;
}

static size_t home(const struct table *table, uint64_t key) {
    return key * 0x9e3779b97f4a7c15u >> (__builtin_clzll(table->capacity) + 1);
}

/* The key's entry, or the empty one where it would go. */
static struct entry *probe(const struct table *table, uint64_t key) {
    size_t i = home(table, key);
    while (table->entries[i].key && table->entries[i].key != key)
        i = (i + 1) & (table->capacity - 1);
    return &table->entries[i];
}

void *table_find(const struct table *table, uint64_t key) {
    return table->count ? probe(table, key)->value : NULL;
}

void table_add(struct table *table, uint64_t key, void *value) {
    if (table->count * 2 >= table->capacity) {
        struct table old = *table;
        table->capacity = old.capacity ? old.capacity * 2 : 256;
        table->entries = allocate(table->capacity * sizeof *table->entries);
        for (size_t i = 0; i < old.capacity; i++)
            if (old.entries[i].key) *probe(table, old.entries[i].key) = old.entries[i];
        free(old.entries);
    }
    *probe(table, key) = (struct entry){key, value};
    table->count++;
}

void table_remove(struct table *table, uint64_t key) {
    size_t mask = table->capacity - 1, hole = probe(table, key) - table->entries;
    /* Pull back the entries that had to step over this one. */
    for (size_t i = (hole + 1) & mask; table->entries[i].key; i = (i + 1) & mask)
        if (((i - home(table, table->entries[i].key)) & mask) >= ((i - hole) & mask)) {
            table->entries[hole] = table->entries[i];
            hole = i;
        }
    table->entries[hole] = (struct entry){0};
    table->count--;
}
