// The layout of a quota's file. It is written here only: Python reads it through snapshot.c.
#pragma once

#include "base.h"

#define LEDGER_MAGIC UINT64_C(0x61746f7571796172)  // "rayquota"
#define LEDGER_VERSION 1
#define LEDGER_SUFFIX ".quota"
#define NO_LIMIT UINT64_MAX

enum { MAX_CARDS = 32, MAX_MEMBERS = 2048, MAX_REFUSALS = 32, MAX_HOLDERS = 8, UUID_SIZE = 48 };

// A card's `promise`. Any greater value is a bid that is being checked (admission.c).
enum { UNPROMISED, PROMISED };

struct card {
    // Fixed once the card is listed; `seal` is their checksum.
    char uuid[UUID_SIZE];
    uint64_t capacity, limit, seal;

    // The part of the limit that was given up, which counts as reserved, and its own checksum.
    uint64_t returned, returned_seal;

    _Atomic uint64_t promise;
    uint64_t used, reserved;  // sums over the members' shares, rebuilt after a death
    uint64_t peak, largest_request, refusals;
    uint64_t joint_peak;  // with no limit: the most that living members' own peaks added up to
};

// A figure that is damaged, or half written, leaves the whole limit promised.
static inline uint64_t limit_in_force(const struct card *card) {
    bool sound = card->returned_seal == (card->returned ^ card->seal);
    return minus(card->limit, sound ? card->returned : 0);
}

// One member's part of one card.
struct share {
    uint64_t used;
    uint64_t reserved;  // for driver calls in flight
    uint64_t overhead;  // the part of `used` that the driver took unasked
    uint64_t peak;      // kept only where there is no limit
};

struct slot {
    _Atomic uint32_t generation;  // tells a slot's successive owners apart
    int32_t pid, leader, rank;
    uint32_t is_member;  // else a hold, which only keeps the quota alive
    uint32_t estimated;  // a bit per card whose overhead NVML could not measure
    char program[16];
    struct share shares[MAX_CARDS];
};

#define REFUSAL_CAUSES(X)                                             \
    X(QUOTA, "quota")     /* it did not fit in the limit */           \
    X(CARD, "card")       /* it fitted, but the driver refused */     \
    X(PROMISE, "promise") /* other quotas hold the card's promises */ \
    X(FOREIGN, "foreign") /* the quota has nothing on that card */

enum cause {
#define X(cause, name) BY_##cause,
    REFUSAL_CAUSES(X)
#undef X
};

// A member that had memory on the card when a request was refused.
struct holder {
    uint64_t used, elsewhere;  // on this card, and on the quota's others
    int32_t pid, rank;
    uint32_t orphan;
    char program[16];
};

struct refusal {
    uint64_t time, recovered;  // wall clock; `recovered` is when a retry succeeded, or 0
    uint64_t requested, limit, used;
    uint64_t pieces;              // what the request had already got, if it came in pieces
    uint64_t own, orphaned;       // parts of `used`: the asker's and the orphans'
    uint64_t card_free, managed;  // the card's free bytes, and those charged to any quota
    int32_t pid, rank;
    int visible;  // how many cards the asker could see
    uint32_t cause;
    char call[28], uuid[UUID_SIZE];
    struct holder holders[MAX_HOLDERS];  // the largest, in no order
};

struct header {
    uint64_t magic;
    uint32_t version;
    _Atomic uint32_t lock;  // 0, or the token of the slot that holds it
    _Atomic uint32_t card_count, slot_count;
    _Atomic uint64_t bids;
    uint64_t created, ended, context_estimate;
    char name[128], kind[16];
    struct card cards[MAX_CARDS];
};

struct quota_file {
    struct header header;
    uint64_t refusal_count;
    struct refusal refusals[MAX_REFUSALS];  // a ring of the latest
    uint64_t note_time;
    char note[2048];  // the last out-of-memory error that a member's framework raised
    struct slot slots[MAX_MEMBERS];
};

// Liveness is kept by the kernel, as open-file-description locks on these byte offsets.
// A slot is TAKEN while it is being cleared of its last owner, and also LIVE from then on.
enum { TAKEN_LOCKS = 0, LIVE_LOCKS = MAX_MEMBERS };
