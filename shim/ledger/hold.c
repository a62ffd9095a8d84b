// A process's slot in a quota, and what happens to the slots of the dead.
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "ledger/ledger.h"

enum { SLOT_BITS = 13, FIRST_PROBE_FD = 200, SAMPLES = 16 };
_Static_assert(MAX_MEMBERS < 1 << SLOT_BITS, "a token holds a slot's index, plus one");

static uint32_t token_of(const struct quota_file *file, unsigned index) {
    return file->slots[index].generation << SLOT_BITS | (index + 1);
}

// A fork would share the descriptor that holds our locks, so none happens while it is open.
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static void stop_forks(void) { pthread_mutex_lock(&opening); }
static void allow_forks(void) { pthread_mutex_unlock(&opening); }
void hold_guard_forks(void) { pthread_atfork(stop_forks, allow_forks, allow_forks); }

static bool is_our_file(const struct hold *hold, int fd, struct stat *status) {
    return fd >= 0 && inspect(fd, status) && status->st_dev == hold->device &&
           status->st_ino == hold->inode;
}

// The program may close or reuse any descriptor, so ours is checked before every use.
int hold_probe(struct hold *hold, struct stat *status) {
    int known = hold->probe;
    if (is_our_file(hold, known, status)) return known;
    int fd = file_open(hold->path);
    if (fd < 0) return -1;
    int high = fcntl(fd, F_DUPFD_CLOEXEC, FIRST_PROBE_FD);
    if (high >= 0) {
        close(fd);
        fd = high;
    }
    bool ours = is_our_file(hold, fd, status);
    if (ours && atomic_compare_exchange_strong(&hold->probe, &known, fd)) return fd;
    close(fd);
    return ours ? known : -1;
}

static int probe(struct hold *hold) { return hold_probe(hold, &(struct stat){0}); }

// The shares are the truth, and each has one writer. A death may leave the sums half updated.
static void recount(struct quota_file *file) {
    for (unsigned card = 0; card < least_of(file->header.card_count, MAX_CARDS); card++) {
        struct card *sums = &file->header.cards[card];
        uint64_t used = 0, reserved = sums->limit - limit_in_force(sums);
        for (unsigned i = 0; i < slot_count(&file->header); i++) {
            used = plus(used, file->slots[i].shares[card].used);
            reserved = plus(reserved, file->slots[i].shares[card].reserved);
        }
        sums->used = used;
        sums->reserved = reserved;
    }
}

static bool has_charges(const struct quota_file *file, const struct slot *slot) {
    for (unsigned card = 0; card < least_of(file->header.card_count, MAX_CARDS); card++)
        if (slot->shares[card].used || slot->shares[card].reserved) return true;
    return false;
}

void hold_reap(struct hold *hold) {
    struct quota_file *file = hold->file;
    int fd = probe(hold);
    for (unsigned i = 0; i < slot_count(&file->header); i++) {
        struct slot *slot = &file->slots[i];
        if (slot != hold->slot && has_charges(file, slot) && !file_locked(fd, LIVE_LOCKS + i, 1))
            memset(slot->shares, 0, sizeof slot->shares);
    }
    recount(file);
}

static void list_holder(struct refusal *refusal, const struct slot *slot, int card, bool orphan) {
    struct holder *least = refusal->holders;
    for (unsigned i = 1; i < MAX_HOLDERS; i++)
        if (refusal->holders[i].used < least->used) least = &refusal->holders[i];
    if (slot->shares[card].used <= least->used) return;
    *least = (struct holder){slot->shares[card].used, 0, slot->pid, slot->rank, orphan, ""};
    memcpy(least->program, slot->program, sizeof least->program);
    for (int other = 0; other < MAX_CARDS; other++)
        if (other != card) least->elsewhere += slot->shares[other].used;
}

void hold_list_holders(struct hold *hold, int card, struct refusal *refusal) {
    const struct slot *slots = hold->file->slots;
    unsigned count = slot_count(&hold->file->header);
    bool live[MAX_MEMBERS];
    int fd = probe(hold);
    for (unsigned i = 0; i < count; i++) live[i] = file_locked(fd, LIVE_LOCKS + i, 1);
    for (unsigned i = 0; i < count; i++) {
        if (!live[i] || !slots[i].shares[card].used) continue;
        bool orphan = is_orphan(slots, live, count, i);
        if (orphan && &slots[i] != hold->slot) refusal->orphaned += slots[i].shares[card].used;
        list_holder(refusal, &slots[i], card, orphan);
    }
}

uint64_t hold_sum_peaks(struct hold *hold, int card) {
    uint64_t sum = 0;
    for (unsigned i = 0; i < slot_count(&hold->file->header); i++) {
        struct slot *slot = &hold->file->slots[i];
        uint64_t *peak = &slot->shares[card].peak;
        if (*peak && slot != hold->slot && !file_locked(probe(hold), LIVE_LOCKS + i, 1)) *peak = 0;
        sum = plus(sum, *peak);
    }
    return sum;
}

static bool owner_is_dead(struct hold *hold, uint32_t token) {
    unsigned index = (token & ((1 << SLOT_BITS) - 1)) - 1;
    if (token == hold->token) return false;
    if (index >= MAX_MEMBERS || !file_locked(probe(hold), TAKEN_LOCKS + index, 1)) return true;
    return token != token_of(hold->file, index);
}

// Sleeping at once, rather than spinning, leaves the lock's cache line with whoever is running.
COLD void hold_wait(struct hold *hold) {
    _Atomic uint32_t *lock = &hold->file->header.lock;
    for (unsigned naps = 1;; naps++) {
        nap(least_of(UINT64_C(20000) * naps * naps, 20 * MILLISECOND));
        uint32_t owner = atomic_load(lock);
        if (owner && (naps < 4 || !owner_is_dead(hold, owner))) continue;
        if (!atomic_compare_exchange_strong(lock, &owner, hold->token)) continue;
        if (owner) recount(hold->file);
        return;
    }
}

// A quota's promises lapse with its last member, but the dead can't erase them.
static void drop_lapsed_promises(struct quota_file *file, int fd) {
    if (file_live(fd)) return;
    for (unsigned card = 0; card < MAX_CARDS; card++) file->header.cards[card].promise = UNPROMISED;
}

// The kernel's list of locks is linear, so a full search would make a crowd's start cubic. We
// sample the used slots, then try the fresh ones, and only then search the used ones in full.
static int lock_free_slot(struct hold *hold, int fd) {
    unsigned used = slot_count(&hold->file->header), samples = (unsigned)least_of(used, SAMPLES);
    unsigned start = used > SAMPLES ? (unsigned)(nanoseconds(CLOCK_MONOTONIC) % used) : 0;
    for (unsigned i = 0; i < samples + MAX_MEMBERS; i++) {
        unsigned index =
            i < samples ? (start + i * used / samples) % used : (used + i - samples) % MAX_MEMBERS;
        if (file_lock(fd, TAKEN_LOCKS + index, 1)) return (int)index;
        if (errno == EAGAIN || errno == EACCES) continue;
        fail("cannot lock the ledger file %s: %m; set RAYQUOTA_DIR to a local folder", hold->path);
        return -1;
    }
    fail("quota \"%s\" already has %d members, the most that it can hold",
         name_text(hold->file->header.name).chars, MAX_MEMBERS);
    return -1;
}

static bool take_slot(struct hold *hold, int fd) {
    struct quota_file *file = hold->file;
    int found = lock_free_slot(hold, fd);
    if (found < 0) return false;
    unsigned index = (unsigned)found;
    struct stat status;
    if (!is_our_file(hold, fd, &status) || !status.st_nlink)
        return fail("the ledger file %s was removed", hold->path);
    if ((errno = posix_fallocate(fd, 0, offsetof(struct quota_file, slots[index + 1]))))
        return fail("cannot extend the ledger file %s: %m", hold->path);

    struct slot *slot = hold->slot = &file->slots[index];
    slot->generation++;
    hold->token = token_of(file, index);

    hold_lock(hold);
    bool inherited = has_charges(file, slot);
    memset(&slot->pid, 0, sizeof *slot - offsetof(struct slot, pid));
    slot->pid = getpid();
    slot->rank = -1;
    prctl(PR_GET_NAME, slot->program);
    if (file->header.slot_count <= index) file->header.slot_count = index + 1;
    if (inherited) recount(file);
    file->header.ended = 0;

    // Checked twice, in case the last of the others dies just as we come alive.
    drop_lapsed_promises(file, fd);
    bool live = file_lock(fd, LIVE_LOCKS + index, 1);
    drop_lapsed_promises(file, fd);
    hold_unlock(hold);
    return live || fail("cannot lock the ledger file %s: %m", hold->path);
}

// The locks hang on a mapping, not a descriptor. So the program can't close them by accident,
// a child doesn't inherit them, and they go exactly when our memory goes: at exec or death.
static bool anchor_slot(struct hold *hold) {
    int fd = file_open(hold->path);
    if (fd < 0) return false;
    hold->anchor = mmap(NULL, 1, PROT_NONE, MAP_SHARED, fd, 0);
    bool held = hold->anchor != MAP_FAILED && madvise(hold->anchor, 1, MADV_DONTFORK) == 0
                    ? take_slot(hold, fd)
                    : fail("cannot map the ledger file %s: %m", hold->path);
    if (!held && hold->anchor != MAP_FAILED) munmap(hold->anchor, 1);
    close(fd);
    return held;
}

static bool map_file(struct hold *hold) {
    int fd = file_open(hold->path);
    if (fd < 0) return false;
    struct header header;
    struct stat status;
    bool sound = file_read(fd, hold->path, &header, sizeof header) == SOUND && inspect(fd, &status);
    if (sound) {
        hold->device = status.st_dev;
        hold->inode = status.st_ino;
        hold->file = mmap(NULL, sizeof *hold->file, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        if (hold->file == MAP_FAILED) sound = fail("cannot map the ledger file %s: %m", hold->path);
    }
    close(fd);
    return sound;
}

// Safe in the child of a threaded fork: it makes only system calls.
bool hold_open(struct hold *hold, const char *path) {
    if (strlen(path) >= sizeof hold->path) return fail("the ledger's path is too long");
    memmove(hold->path, path, strlen(path) + 1);
    hold->probe = -1;
    if (!map_file(hold)) return false;
    stop_forks();
    bool held = anchor_slot(hold);
    allow_forks();
    if (!held) {
        hold->anchor = NULL;
        hold_release(hold);
    }
    return held;
}

void hold_release(struct hold *hold) {
    if (is_our_file(hold, hold->probe, &(struct stat){0})) close(hold->probe);
    if (hold->anchor) munmap(hold->anchor, 1);
    munmap(hold->file, sizeof *hold->file);
}

EXPORT struct hold *rayquota_hold(const char *path) {
    struct hold *hold = malloc(sizeof *hold);
    if (hold ? hold_open(hold, path) : fail("out of host memory")) return hold;
    free(hold);
    return NULL;
}

EXPORT void rayquota_release(struct hold *hold) {
    hold_release(hold);
    free(hold);
}

// Lists a card in the quota, once, and returns its index.
EXPORT int rayquota_add_card(struct hold *hold, const char *uuid, uint64_t capacity,
                             uint64_t limit) {
    struct header *header = &hold->file->header;
    hold_lock(hold);
    unsigned count = header->card_count;
    int index = card_index(header, uuid);
    if (index < 0 && count < MAX_CARDS) {
        struct card *card = &header->cards[index = (int)count];
        *card = (struct card){.capacity = capacity, .limit = limit};
        snprintf(card->uuid, sizeof card->uuid, "%s", uuid);
        card->seal = card_seal(card);
        header->card_count = count + 1;
    }
    hold_unlock(hold);
    if (index < 0) {
        fail("a quota can have at most %d cards", MAX_CARDS);
    } else if (header->cards[index].limit != limit) {
        fail("quota \"%s\" already has another limit on %s", name_text(header->name).chars, uuid);
        return -1;
    }
    return index;
}
