/* The shared file's layout. */
#pragma once

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>

#include "books.h"

/* A card's total, and the change that produced it. See accounts.c. */
union total {
    uint64_t word;
    struct {
        uint64_t used : 41, holder : 12, closing : 1, serial : 10;
    };
};

union balance {
    uint64_t word;
    struct {
        uint64_t bytes : 41, serial : 23;
    };
};

struct account {
    _Atomic uint64_t balance, next_balance;
    _Atomic int contexts;
};

enum holder_kind { HOLDER_PROCESS, HOLDER_EXPORT, HOLDER_STRANGER, HOLDER_KINDS };

struct holder {
    _Atomic uint64_t ticket; /* 0 if vacant; never reused; its remainder is the holder's kind */
    _Atomic uint64_t whose;  /* an export's creator (a ticket), or a stranger's PID */
    pthread_mutex_t pulse;   /* robust and never unlocked: the kernel marks its thread's death */
};

struct shared {
    struct machine machine;
    _Atomic uint64_t tickets, contexts_created;
    _Atomic int holder_count; /* no holder has ever had this index or a higher one */
    struct {
        _Alignas(64) _Atomic uint64_t total;
        _Atomic uint64_t peak;
    } cards[MAX_CARDS];
    struct holder holders[MAX_HOLDERS];
    struct account accounts[MAX_HOLDERS][MAX_CARDS];
};

struct books {
    struct shared *shared;
    int file; /* closing any descriptor of this file would drop the process's lock on it */
    int directory;
};

uint64_t account_bytes(struct shared *, int holder, int card);
void account_add(struct shared *, int holder, int card, int64_t bytes);
void account_close(struct shared *, int holder, int card, uint64_t ticket);
void remove_dead_holders(struct books *);
