#include "table.h"

#include <stdlib.h>

COLD bool table_grow(struct table *table) {
    struct table grown = {.count = table->count, .size = table->size ? 2 * table->size : 64};
    if (!(grown.records = calloc(grown.size, sizeof *grown.records))) return false;
    for (struct record *old = table->records; table->size--; old++)
        if (old->key) *table_place(&grown, old->key) = *old;
    free(table->records);
    *table = grown;
    return true;
}
