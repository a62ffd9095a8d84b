// A hash table from a driver's address or handle to what we know of it. Callers hold the lock.
#pragma once

#include "base.h"

struct record {
    uint64_t key;  // 0 marks an empty place
    union {
        uint64_t bytes;
        void *object;
    };
    // One word, since a copy stalls on parts that were just stored one by one.
    uint64_t owner : 32;  // the context whose end frees it (contexts.c)
    uint64_t kind : 16, ordinal : 16;
};

struct table {
    struct record *records;
    size_t count, size;  // `size` is 0 or a power of two
};

// Every place, empty ones too. After a removal, look at the same place again.
#define EACH_RECORD(place, table) \
    for (struct record *place = (table).records; place < (table).records + (table).size; place++)

bool table_grow(struct table *table);

static inline size_t table_home(const struct table *table, uint64_t key) {
    return key * UINT64_C(0x9e3779b97f4a7c15) >> (64 - __builtin_ctzll(table->size));
}

// The key's record, or the empty place where it would go.
static inline struct record *table_place(const struct table *table, uint64_t key) {
    size_t i = table_home(table, key);
    while (table->records[i].key && table->records[i].key != key) i = (i + 1) & (table->size - 1);
    return &table->records[i];
}

static inline struct record *table_find(const struct table *table, uint64_t key) {
    struct record *record = table->count ? table_place(table, key) : NULL;
    return record && record->key ? record : NULL;
}

// Stores `record`, and returns the one that it replaced (key 0 if none). Should the host be out
// of memory, the record is dropped: its charge then stays, which errs on the safe side.
static inline struct record table_put(struct table *table, struct record record) {
    if (table->count * 4 >= table->size * 3 && !table_grow(table)) return (struct record){0};
    struct record *place = table_place(table, record.key), replaced = *place;
    table->count += !replaced.key;
    *place = record;
    return replaced;
}

// Closes the gap by moving later records back, so lookups never slow down with churn.
static inline void table_remove(struct table *table, struct record *record) {
    size_t mask = table->size - 1, gap = (size_t)(record - table->records);
    for (size_t i = (gap + 1) & mask; table->records[i].key; i = (i + 1) & mask) {
        if (((i - table_home(table, table->records[i].key)) & mask) < ((i - gap) & mask)) continue;
        table->records[gap] = table->records[i];
        gap = i;
    }
    table->records[gap].key = 0;
    table->count--;
}

// Removes and returns the key's record (key 0 if none).
static inline struct record table_take(struct table *table, uint64_t key) {
    struct record *place = table_find(table, key), record = {0};
    if (place) {
        record = *place;
        table_remove(table, place);
    }
    return record;
}
