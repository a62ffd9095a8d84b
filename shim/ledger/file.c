// Creating, checking and removing a quota's file.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "ledger/ledger.h"

int file_open(const char *path) {
    int fd = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0) fail("cannot open the ledger file %s: %m", path);
    return fd;
}

bool file_lock(int fd, off_t start, off_t length) {
    struct flock range = {.l_type = F_WRLCK, .l_start = start, .l_len = length};
    return fcntl(fd, F_OFD_SETLK, &range) == 0;
}

// When the kernel won't say, the answer is yes: a charge that stays is the safe mistake.
bool file_locked(int fd, off_t start, off_t length) {
    struct flock range = {.l_type = F_WRLCK, .l_start = start, .l_len = length};
    return fcntl(fd, F_OFD_GETLK, &range) != 0 || range.l_type != F_UNLCK;
}

uint64_t card_seal(const struct card *card) {
    uint64_t seal = LEDGER_MAGIC;
    for (size_t i = 0; i < offsetof(struct card, seal); i++)
        seal = (seal ^ ((const unsigned char *)card)[i]) * UINT64_C(0x100000001b3);
    return seal;
}

int card_index(const struct header *header, const char *uuid) {
    for (unsigned i = 0; i < least_of(header->card_count, MAX_CARDS); i++)
        if (strncmp(header->cards[i].uuid, uuid, UUID_SIZE) == 0) return (int)i;
    return -1;
}

bool is_orphan(const struct slot *slots, const bool *live, unsigned count, unsigned index) {
    if (!slots[index].leader) return false;
    for (unsigned i = 0; i < count; i++)
        if (live[i] && slots[i].pid == slots[index].leader) return false;
    return true;
}

static bool is_sound(const struct header *header) {
    if (header->magic != LEDGER_MAGIC || header->card_count > MAX_CARDS ||
        header->slot_count > MAX_MEMBERS || header->name[sizeof header->name - 1])
        return false;
    for (unsigned i = 0; i < header->card_count; i++)
        if (header->cards[i].seal != card_seal(&header->cards[i])) return false;
    return true;
}

// Copies the file's first `bytes`, a header at least. Unlike a mapping, a copy can't fault.
enum health file_read(int fd, const char *path, struct header *into, size_t bytes) {
    ssize_t got = pread(fd, into, bytes, 0);
    if (got >= (ssize_t)offsetof(struct header, lock) && into->magic == LEDGER_MAGIC &&
        into->version != LEDGER_VERSION) {
        fail("the ledger file %s has layout version %u, and this rayquota has version %u; use one "
             "rayquota release per node, or give each its own RAYQUOTA_DIR",
             path, into->version, LEDGER_VERSION);
        return OTHER_VERSION;
    }
    if (got == (ssize_t)bytes && lseek(fd, 0, SEEK_END) == sizeof(struct quota_file) &&
        is_sound(into))
        return SOUND;
    fail("the ledger file %s is truncated or garbled; restart the programs in that quota", path);
    return DAMAGED;
}

// Writes an empty quota. The caller links it into place, so no one sees it half made.
EXPORT bool rayquota_create(const char *path, const char *name, const char *kind,
                            uint64_t context_estimate) {
    struct header header = {.magic = LEDGER_MAGIC,
                            .version = LEDGER_VERSION,
                            .created = nanoseconds(CLOCK_REALTIME),
                            .context_estimate = context_estimate};
    snprintf(header.name, sizeof header.name, "%s", name);
    snprintf(header.kind, sizeof header.kind, "%s", kind);

    // The file is sparse, and touching a hole in a full folder is a SIGBUS. So its pages are
    // allocated before use: these now, and each slot's when it is taken.
    int fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    bool made = fd >= 0 && ftruncate(fd, sizeof(struct quota_file)) == 0 &&
                (errno = posix_fallocate(fd, 0, offsetof(struct quota_file, slots))) == 0 &&
                pwrite(fd, &header, sizeof header, 0) == sizeof header;
    if (!made) fail("cannot create the ledger file %s: %m", path);
    if (fd >= 0) close(fd);
    return made;
}

// When the quota was first seen with no one in it: 0 while it lives, and 1 if it is unreadable.
EXPORT uint64_t rayquota_ended(const char *path) {
    int fd = file_open(path);
    if (fd < 0) return 1;
    uint64_t ended = 0;
    if (!file_locked(fd, 0, 0)) {
        struct header header;
        ended = file_read(fd, path, &header, sizeof header) == SOUND ? header.ended : 1;
        if (!ended) {
            ended = nanoseconds(CLOCK_REALTIME);
            if (pwrite(fd, &ended, sizeof ended, offsetof(struct header, ended)) < 0) ended = 1;
        }
    }
    close(fd);
    return ended;
}

// Removes the file unless someone is in it. Locking every slot keeps joiners out meanwhile.
EXPORT void rayquota_remove(const char *path) {
    int fd = file_open(path);
    if (fd < 0) return;
    struct stat status;
    if (file_lock(fd, 0, 0) && inspect(fd, &status) && status.st_nlink) unlink(path);
    close(fd);
}
