// The ledger: a folder with one shared file per quota. Calls that return false or -1 have
// left their reason in rayquota_error(). Python calls the exported ones through ctypes.
#pragma once

#include <limits.h>

#include "ledger/layout.h"

// file.c: a quota's file, seen from outside. Nothing here takes a quota's lock.
enum health { SOUND, DAMAGED, OTHER_VERSION };
int file_open(const char *path);
enum health file_read(int fd, const char *path, struct header *into, size_t bytes);
bool file_lock(int fd, off_t start, off_t length);
bool file_locked(int fd, off_t start, off_t length);
uint64_t card_seal(const struct card *card);
int card_index(const struct header *header, const char *uuid);
bool is_orphan(const struct slot *slots, const bool *live, unsigned count, unsigned index);

static inline bool file_live(int fd) { return file_locked(fd, LIVE_LOCKS, MAX_MEMBERS); }

static inline unsigned slot_count(const struct header *header) {
    return (unsigned)least_of(header->slot_count, MAX_MEMBERS);
}

// hold.c: one process's slot in a quota.
struct hold {
    struct quota_file *file;
    struct slot *slot;
    uint32_t token;
    void *anchor;       // the mapping that keeps our slot's kernel locks
    _Atomic int probe;  // a descriptor for asking who else is alive, or -1
    dev_t device;
    ino_t inode;
    char path[PATH_MAX];
};

bool hold_open(struct hold *hold, const char *path);
void hold_release(struct hold *hold);
int hold_probe(struct hold *hold, struct stat *status);
void hold_guard_forks(void);
void hold_wait(struct hold *hold);

// With the lock held:
void hold_reap(struct hold *hold);
void hold_list_holders(struct hold *hold, int card, struct refusal *refusal);
uint64_t hold_sum_peaks(struct hold *hold, int card);

// The quota's lock. It is held for a few instructions and never across a driver call.
static inline void hold_lock(struct hold *hold) {
    uint32_t unlocked = 0;
    if (!atomic_compare_exchange_strong_explicit(&hold->file->header.lock, &unlocked, hold->token,
                                                 memory_order_acquire, memory_order_relaxed))
        hold_wait(hold);
}

static inline void hold_unlock(struct hold *hold) { store(hold->file->header.lock, 0); }

// admission.c: promises across all the quotas of a folder.
enum admission { ADMITTED, NO_ROOM, UNREADABLE };
EXPORT enum admission rayquota_promise(struct hold *hold, int card);
uint64_t ledger_used(const struct hold *hold, const char *uuid);
