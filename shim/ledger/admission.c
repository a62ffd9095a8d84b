// No card is promised twice, and no lock is shared between quotas.
//
// A quota publishes a bid in its own file, adds up everyone else's promises and bids, and then
// turns its bid into a promise. Of two that race, at least one sees the other. If a rival's bid
// is all that stands in the way, we cancel it and the rival tries again, so a bidder that is
// stopped half way holds up no one.
#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "ledger/ledger.h"

struct survey {
    const char *uuid;
    bool cancel_bids;
    uint64_t promised, bid, used;
    char holders[400];
};

// Returns what the rival's promise is afterwards.
static uint64_t cancel_bid(int fd, int card, uint64_t bid) {
    struct header *header = mmap(NULL, sizeof *header, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (header == MAP_FAILED) return bid;
    while (bid > PROMISED && !atomic_compare_exchange_weak(&header->cards[card].promise, &bid, 0)) {
    }
    munmap(header, sizeof *header);
    return bid > PROMISED ? UNPROMISED : bid;
}

static void name_holder(struct survey *survey, const struct header *header, uint64_t limit) {
    size_t length = strlen(survey->holders);
    char *end = survey->holders + length;
    size_t space = sizeof survey->holders - length;
    if (snprintf(end, space, "%s\"%s\" (%s)", length ? ", " : "", name_text(header->name).chars,
                 size_text(limit).chars) >= (int)space)
        strcpy(survey->holders + sizeof survey->holders - sizeof "...", "...");
}

static bool survey_file(struct survey *survey, int fd, const char *path) {
    if (!file_live(fd)) return true;
    struct header header;
    enum health health = file_read(fd, path, &header, sizeof header);
    // A damaged quota can allocate no more, so what it holds counts as unmanaged.
    if (health != SOUND) return health == DAMAGED;
    int index = card_index(&header, survey->uuid);
    if (index < 0) return true;

    const struct card *card = &header.cards[index];
    uint64_t promise = card->promise;
    if (promise > PROMISED && survey->cancel_bids) promise = cancel_bid(fd, index, promise);
    survey->used = plus(survey->used, card->used);
    if (promise > PROMISED) survey->bid = plus(survey->bid, card->limit);
    if (promise == PROMISED) {
        survey->promised = plus(survey->promised, limit_in_force(card));
        name_holder(survey, &header, limit_in_force(card));
    }
    return true;
}

// Adds up one card over every live quota in the folder but our own.
static bool survey_folder(struct survey *survey, const struct hold *hold) {
    const char *slash = strrchr(hold->path, '/');
    int prefix = slash ? (int)(slash + 1 - hold->path) : 0;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s.", prefix, hold->path);
    DIR *folder = opendir(path);
    if (!folder) return fail("cannot read the ledger folder %.*s: %m", prefix, path);

    bool readable = true, found_own = false;
    for (struct dirent *entry; readable && (entry = readdir(folder));) {
        const char *suffix = strrchr(entry->d_name, '.');
        if (!suffix || strcmp(suffix, LEDGER_SUFFIX) != 0) continue;
        snprintf(path + prefix, sizeof path - (size_t)prefix, "%s", entry->d_name);
        int fd = file_open(path);
        struct stat status;
        if (fd < 0) {
            readable = access(path, F_OK) != 0;  // it may have just been swept
            continue;
        }
        if (inspect(fd, &status) && status.st_ino == hold->inode)
            found_own = true;
        else
            readable = survey_file(survey, fd, path);
        close(fd);
    }
    closedir(folder);
    return readable && (found_own || fail("the ledger file %s was removed", hold->path));
}

uint64_t ledger_used(const struct hold *hold, const char *uuid) {
    struct survey survey = {.uuid = uuid};
    survey_folder(&survey, hold);
    return survey.used;
}

static enum admission judge(const struct hold *hold, const struct card *card) {
    for (bool cancel_bids = false;; cancel_bids = true) {
        struct survey others = {.uuid = card->uuid, .cancel_bids = cancel_bids};
        if (!survey_folder(&others, hold)) return UNREADABLE;
        uint64_t room = minus(card->capacity, others.promised);
        if (card->limit <= minus(room, others.bid)) return ADMITTED;
        if (card->limit <= room) continue;
        fail("quota \"%s\" needs %s on %s, which has %s left to promise%s%s",
             name_text(hold->file->header.name).chars, size_text(card->limit).chars, card->uuid,
             size_text(room).chars, *others.holders ? "; the rest is held by " : "",
             others.holders);
        return NO_ROOM;
    }
}

enum admission rayquota_promise(struct hold *hold, int index) {
    struct header *header = &hold->file->header;
    struct card *card = &header->cards[index];
    if (card->limit == NO_LIMIT) return ADMITTED;
    for (;;) {
        // Members of one quota share whichever bid stands.
        uint64_t standing = UNPROMISED, bid = PROMISED + 1 + header->bids++;
        if (!atomic_compare_exchange_strong(&card->promise, &standing, bid)) bid = standing;
        if (bid == PROMISED) return ADMITTED;

        enum admission verdict = judge(hold, card);
        uint64_t outcome = verdict == ADMITTED ? PROMISED : UNPROMISED;
        if (atomic_compare_exchange_strong(&card->promise, &bid, outcome)) return verdict;
        if (bid == PROMISED) return ADMITTED;
        if (verdict != ADMITTED) return verdict;
        nap(nanoseconds(CLOCK_MONOTONIC) * 7919 % (5 * MILLISECOND));  // outbid: break the tie
    }
}

// A sealed limit can't change under its readers, so the part that is given up is reserved for good.
EXPORT void rayquota_shrink(struct hold *hold) {
    struct header *header = &hold->file->header;
    hold_lock(hold);
    for (unsigned i = 0; i < least_of(header->card_count, MAX_CARDS); i++) {
        struct card *card = &header->cards[i];
        uint64_t room = minus(card->limit, plus(card->used, card->reserved));
        card->reserved += room;
        card->returned += room;
        card->returned_seal = card->returned ^ card->seal;
    }
    hold_unlock(hold);
}
