// What the families of hooks need from each other.
#pragma once

#include "claim.h"
#include "table.h"

// Whether a hook that frees or reports has books to keep.
static inline bool keeping_books(void) { return member_standing() == JOINED; }

// contexts.c. Linear memory and arrays die with their context, so each records an owner number.
struct owner {
    CUdevice ordinal;
    uint32_t number;
};

bool primary_is_active(CUdevice ordinal);
CUcontext current_created_context(void);

// With the lock held:
uint32_t owner_number(const struct device *device, CUcontext context);
bool owned_by(const struct record *record, struct owner owner);

// linear.c, with the lock held.
void pointers_add_pooled(CUdeviceptr address, uint64_t bytes, struct pool *pool);
uint64_t pointers_pinned(const struct pool *pool);  // the steps that its allocations touch
void pointers_drop_owned(struct owner owner);

// arrays.c, with the lock held.
void arrays_drop_owned(struct owner owner);

// graphs.c, with the lock held.
void graphs_forget_pointer(CUdeviceptr address);

// vmm.c. Physical memory lasts as long as any reference to it.
struct backing;
void vmm_drop_closed_exports(void);

// With the lock held:
struct backing *backing_hold(CUmemGenericAllocationHandle handle);
void backing_drop(struct backing *backing);
