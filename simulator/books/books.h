/* The simulated cards and who holds their memory, in one file that every process maps.
 *
 * Nothing here waits for another process, so one that is killed or stopped harms no other.
 * The driver, NVML and rayquota/simulator.py each use a copy of this code.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define BOOKS_VARIABLE "RAYQUOTA_SIMULATOR" /* names the simulation's directory */

enum { MAX_CARDS = 32, MAX_HOLDERS = 4096, NO_HOLDER = -1 };
enum { COMPUTE_MAJOR = 8, COMPUTE_MINOR = 0 }; /* every card is shaped like an A100 */
enum pid_view { PIDS_LOCAL, PIDS_HOST, PIDS_MIXED };

#define SETTINGS(X)     \
    X(context_cost)     \
    X(reserve)          \
    X(page_size)        \
    X(pool_step)        \
    X(nvml_pids)        \
    X(alloc_delay_ns)   \
    X(context_delay_ns) \
    X(driver_version)   \
    X(mig)              \
    X(integrated)

struct card {
    uint64_t capacity;
    unsigned char uuid[16];
    char name[64];
    int cuda_rank; /* its place in CUDA's default order */
};

struct machine {
#define FIELD(name) uint64_t name;
    SETTINGS(FIELD)
#undef FIELD
    int card_count;
    struct card cards[MAX_CARDS]; /* in NVML's order, which is also the bus order */
};

struct usage {
    uint64_t bytes;
    uint32_t pid;      /* in the caller's PID namespace, or 0 where it is invisible */
    uint32_t host_pid; /* never one that the caller could have */
};

struct books;

/* These two return NULL and set errno on failure. */
struct books *books_create(const char *directory);
struct books *books_open(const char *directory);
void books_close(struct books *);

bool books_set(struct books *, const char *setting, uint64_t value);
bool books_add_card(struct books *, uint64_t capacity, const unsigned char *uuid, const char *name,
                    int cuda_rank);
const struct machine *books_machine(const struct books *);

/* A holder has an account on each card, which only one thread at a time may change. */
int books_join(struct books *); /* the calling process, until it dies */
bool books_take(struct books *, int holder, int card, uint64_t bytes);
void books_give(struct books *, int holder, int card, uint64_t bytes);
void books_count_context(struct books *, int holder, int card, int change);

/* Moves bytes from a process to a new holder, which lasts until every copy of the returned
 * descriptor is closed. Returns -1 on failure. */
int books_export(struct books *, int holder, int card, uint64_t bytes);

bool books_add_stranger(struct books *, int card, uint64_t bytes, uint32_t pid);
void books_remove_strangers(struct books *);

/* These first take back what the dead held. */
uint64_t books_used(struct books *, int card);
uint64_t books_free(struct books *, int card);
int books_processes(struct books *, int card, struct usage list[MAX_HOLDERS]);

uint64_t books_peak(struct books *, int card);
uint64_t books_contexts_created(struct books *);

enum { UUID_TEXT_SIZE = sizeof "GPU-01234567-0123-0123-0123-0123456789ab" };

/* In MIG mode a card has one slice, which has a UUID of its own. */
void card_uuid(const struct card *, bool slice, unsigned char uuid[16]);
void card_uuid_text(const struct card *, bool slice, char text[UUID_TEXT_SIZE]);

static inline unsigned card_bus(int card) { return 0x10 + (unsigned)card; }
int card_on_bus(const struct machine *, const char *bus_id); /* or -1 */
