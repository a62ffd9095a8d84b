// This process as a member of its quota.
#pragma once

#include "ledger/ledger.h"

enum standing {
    OUTSIDE,  // in no quota: every call passes through
    JOINED,
    SHUT_OUT,  // in a quota whose books it can't keep: it may take no memory
};

struct member {
    _Atomic enum standing standing;
    _Atomic uint64_t tick;  // the coarse clock at the last check of the ledger file
    _Atomic bool took_memory;
    struct hold hold;
};

extern struct member member;

enum standing member_check(uint64_t now);

// Every hook starts here. At most once per clock tick it checks that the file is still sound.
static inline enum standing member_standing(void) {
    if (member.standing == OUTSIDE) return OUTSIDE;
    uint64_t now = nanoseconds(CLOCK_MONOTONIC_COARSE);
    return member.standing == JOINED && now == member.tick ? JOINED : member_check(now);
}

// The quota's lock also guards this process's own records, so a call takes just one lock.
static inline void lock(void) { hold_lock(&member.hold); }
static inline void unlock(void) { hold_unlock(&member.hold); }

// State that describes this process's GPU memory, which a forked child must not inherit.
// The linker gathers it in one section, and member.c zeroes that section in the child.
#define PER_PROCESS __attribute__((section("per_process")))
