// Joining a quota: at load, after a fork, or when Python binds the process.
#include "member.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

struct member member;

static pthread_mutex_t joining = PTHREAD_MUTEX_INITIALIZER;
static char quota_path[PATH_MAX];
static int32_t leader, rank = -1;
static bool damaged;
static PER_PROCESS bool complained;

static void forget_memory(void) {
    extern char __start_per_process[] __attribute__((visibility("hidden")));
    extern char __stop_per_process[] __attribute__((visibility("hidden")));
    memset(__start_per_process, 0, (size_t)(__stop_per_process - __start_per_process));
    member.took_memory = false;
}

static void introduce(void) {
    lock();
    member.hold.slot->leader = leader;
    member.hold.slot->rank = rank;
    member.hold.slot->is_member = true;
    unlock();
}

static bool join(void) {
    bool joined = hold_open(&member.hold, quota_path);
    if (joined) introduce();
    member.standing = joined ? JOINED : SHUT_OUT;
    return joined;
}

static void complain(const char *consequence) {
    if (!complained) say("%s. %s.", rayquota_error(), consequence);
    complained = true;
}

static void check_file(void) {
    struct stat status;
    int fd = hold_probe(&member.hold, &status);
    if (fd < 0 || !status.st_nlink) {
        if (fd >= 0) fail("the ledger file %s was removed", quota_path);
        complain("This process keeps its limit, but the rest of the node can't see it");
    }
    struct header header;
    if (fd < 0 || file_read(fd, quota_path, &header, sizeof header) == SOUND) return;

    // Touching a truncated mapping is a SIGBUS, so calls in flight get blank memory instead.
    damaged = true;
    complained = false;
    member.standing = SHUT_OUT;
    mmap(member.hold.file, sizeof *member.hold.file, PROT_READ | PROT_WRITE,
         MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

COLD enum standing member_check(uint64_t now) {
    pthread_mutex_lock(&joining);
    if (member.standing == SHUT_OUT && !damaged) join();
    if (member.standing == JOINED && member.tick != now) check_file();
    if (member.standing == SHUT_OUT) complain("This process may take no GPU memory");
    member.tick = now;
    pthread_mutex_unlock(&joining);
    return member.standing;
}

static void before_fork(void) { pthread_mutex_lock(&joining); }
static void after_fork(void) { pthread_mutex_unlock(&joining); }

static void join_as_child(void) {
    after_fork();
    forget_memory();
    if (member.standing == JOINED) {
        member.hold.anchor = NULL;  // the parent's; it is not mapped here
        hold_release(&member.hold);
    }
    damaged = false;
    if (member.standing != OUTSIDE) join();
}

static int32_t number_in(const char *variable, int32_t otherwise) {
    const char *digit = getenv(variable);
    if (!digit || *digit < '0' || *digit > '9') return otherwise;
    int32_t number = 0;
    while (*digit >= '0' && *digit <= '9' && number < INT32_MAX / 10)
        number = number * 10 + (*digit++ - '0');
    return number;
}

// A process that can't join says nothing yet: most never use a GPU.
__attribute__((constructor)) static void join_at_load(void) {
    hold_guard_forks();
    pthread_atfork(before_fork, after_fork, join_as_child);
    const char *path = getenv("RAYQUOTA_QUOTA");
    if (!path || !*path) return;
    leader = number_in("RAYQUOTA_LEADER", 0);
    rank = number_in("RANK", -1);  // as torchrun sets it
    snprintf(quota_path, sizeof quota_path, "%s", path);
    join();
    errno = 0;  // as a program may expect at its start
}

// Moves this process to the quota at `path`, or out of any if that is empty.
// No other thread may be using the GPU.
EXPORT bool rayquota_bind(const char *path, int32_t new_rank) {
    bool moving = strcmp(path, quota_path) != 0 || (member.standing == SHUT_OUT && !damaged);
    if (moving && member.took_memory)
        return fail("this process already holds GPU memory, so it cannot change its quota");

    pthread_mutex_lock(&joining);
    leader = getpid();
    rank = new_rank;
    if (moving) {
        if (member.standing == JOINED) hold_release(&member.hold);
        member.standing = OUTSIDE;
        damaged = false;
        forget_memory();
        snprintf(quota_path, sizeof quota_path, "%s", path);
        if (*path) join();
    } else if (member.standing == JOINED) {
        introduce();
    }
    pthread_mutex_unlock(&joining);
    return member.standing != SHUT_OUT;
}

EXPORT const char *rayquota_current(void) { return quota_path; }

// Keeps a framework's out-of-memory error for `rayquota explain`.
EXPORT void rayquota_note(const char *text) {
    if (member_standing() != JOINED) return;
    struct quota_file *file = member.hold.file;
    lock();
    snprintf(file->note, sizeof file->note, "%s", text);
    file->note_time = nanoseconds(CLOCK_REALTIME);
    unlock();
}
