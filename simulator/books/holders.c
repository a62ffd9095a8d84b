/* Who holds memory, and whether they are still alive.
 *
 * A process locks the byte of the books that its ticket numbers. The kernel drops that lock at
 * death or exec, keeps it from forked children, and reports its owner in the asker's PID namespace.
 * Asking costs a system call, so it is skipped while the thread that joined is seen to be alive.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <linux/futex.h>
#include <stdio.h>
#include <unistd.h>

#include "layout.h"

enum { FIRST_HOST_PID = 1 << 22 }; /* above any PID that Linux gives out */

static enum holder_kind kind_of(uint64_t ticket) { return ticket % HOLDER_KINDS; }

static uint64_t new_ticket(struct books *books, enum holder_kind kind) {
    return ++books->shared->tickets * HOLDER_KINDS + kind;
}

static struct flock ticket_lock(uint64_t ticket) {
    return (struct flock){.l_type = F_WRLCK, .l_start = (off_t)ticket, .l_len = 1};
}

/* The lock's type is F_UNLCK if no one holds it. */
static struct flock find_lock(int file, uint64_t ticket) {
    struct flock lock = ticket_lock(ticket);
    fcntl(file, F_OFD_GETLK, &lock);
    return lock;
}

struct file_name {
    char text[32];
};

static struct file_name export_name(uint64_t ticket) {
    struct file_name name;
    snprintf(name.text, sizeof name.text, "export-%" PRIu64, ticket);
    return name;
}

static bool export_is_open(struct books *books, uint64_t ticket) {
    struct file_name name = export_name(ticket);
    int file = openat(books->directory, name.text, O_RDWR | O_CLOEXEC);
    if (file < 0) return faccessat(books->directory, name.text, F_OK, 0) == 0;
    bool open = find_lock(file, ticket).l_type != F_UNLCK;
    close(file);
    if (!open) unlinkat(books->directory, name.text, 0);
    return open;
}

static bool is_alive(struct books *books, struct holder *holder, uint64_t ticket) {
    switch (kind_of(ticket)) {
    case HOLDER_PROCESS:
        return __atomic_load_n(&holder->pulse.__data.__lock, __ATOMIC_ACQUIRE) & FUTEX_TID_MASK ||
               find_lock(books->file, ticket).l_type != F_UNLCK;
    case HOLDER_EXPORT: return export_is_open(books, ticket);
    default: return true;
    }
}

static void remove_holder(struct shared *shared, int index, uint64_t ticket) {
    for (int card = 0; card < shared->machine.card_count; card++)
        account_close(shared, index, card, ticket);
    atomic_compare_exchange_strong(&shared->holders[index].ticket, &ticket, 0);
}

void remove_dead_holders(struct books *books) {
    for (int index = 0, count = books->shared->holder_count; index < count; index++) {
        struct holder *holder = &books->shared->holders[index];
        uint64_t ticket = holder->ticket;
        if (ticket && !is_alive(books, holder, ticket)) remove_holder(books->shared, index, ticket);
    }
}

static int add_holder(struct books *books, uint64_t ticket, uint64_t whose) {
    struct shared *shared = books->shared;
    remove_dead_holders(books);
    for (int index = 0; index < MAX_HOLDERS; index++) {
        uint64_t vacant = 0;
        if (!atomic_compare_exchange_strong(&shared->holders[index].ticket, &vacant, ticket))
            continue;
        shared->holders[index].whose = whose;
        for (int card = 0; card < shared->machine.card_count; card++)
            shared->accounts[index][card].contexts = 0;
        int count = shared->holder_count;
        while (count <= index &&
               !atomic_compare_exchange_weak(&shared->holder_count, &count, index + 1));
        return index;
    }
    return NO_HOLDER;
}

static void start_pulse(pthread_mutex_t *pulse) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(pulse, &attributes);
    pthread_mutex_trylock(pulse);
}

static void record_start(struct books *books) {
    int file = openat(books->directory, "started", O_WRONLY | O_APPEND | O_CLOEXEC);
    dprintf(file, "%d\n", getpid());
    close(file);
}

int books_join(struct books *books) {
    uint64_t ticket = new_ticket(books, HOLDER_PROCESS);
    struct flock lock = ticket_lock(ticket);
    if (fcntl(books->file, F_SETLK, &lock) < 0) return NO_HOLDER;
    int index = add_holder(books, ticket, 0);
    if (index != NO_HOLDER) {
        start_pulse(&books->shared->holders[index].pulse);
        record_start(books);
    }
    return index;
}

void books_count_context(struct books *books, int holder, int card, int change) {
    books->shared->accounts[holder][card].contexts += change;
    if (change > 0) books->shared->contexts_created++;
}

uint64_t books_contexts_created(struct books *books) { return books->shared->contexts_created; }

int books_export(struct books *books, int holder, int card, uint64_t bytes) {
    uint64_t ticket = new_ticket(books, HOLDER_EXPORT);
    struct flock lock = ticket_lock(ticket);
    int file =
        openat(books->directory, export_name(ticket).text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0) return -1;
    int export = NO_HOLDER;
    if (fcntl(file, F_OFD_SETLK, &lock) == 0)
        export = add_holder(books, ticket, books->shared->holders[holder].ticket);
    if (export == NO_HOLDER) {
        close(file);
        return -1;
    }
    /* In this order, the bytes are never counted twice and a death in between leaks nothing. */
    account_add(books->shared, holder, card, -(int64_t)bytes);
    account_add(books->shared, export, card, (int64_t)bytes);
    return file;
}

bool books_add_stranger(struct books *books, int card, uint64_t bytes, uint32_t pid) {
    uint64_t ticket = new_ticket(books, HOLDER_STRANGER);
    int index = add_holder(books, ticket, pid);
    if (index == NO_HOLDER) return false;
    if (books_take(books, index, card, bytes)) return true;
    remove_holder(books->shared, index, ticket);
    return false;
}

void books_remove_strangers(struct books *books) {
    for (int index = 0; index < books->shared->holder_count; index++) {
        uint64_t ticket = books->shared->holders[index].ticket;
        if (kind_of(ticket) == HOLDER_STRANGER) remove_holder(books->shared, index, ticket);
    }
}

static uint32_t host_pid(uint64_t ticket) { return FIRST_HOST_PID + ticket / HOLDER_KINDS; }

/* Exported memory is listed under its creator, for as long as that process lives. */
static void add_export(struct usage *list, int count, uint64_t creator, uint64_t bytes) {
    for (int i = 0; i < count; i++)
        if (list[i].host_pid == host_pid(creator)) list[i].bytes += bytes;
}

int books_processes(struct books *books, int card, struct usage list[MAX_HOLDERS]) {
    struct shared *shared = books->shared;
    remove_dead_holders(books);

    int count = 0, holder_count = shared->holder_count;
    for (int index = 0; index < holder_count; index++) {
        uint64_t ticket = shared->holders[index].ticket, whose = shared->holders[index].whose;
        uint64_t bytes = account_bytes(shared, index, card);
        if (!ticket || !(bytes || shared->accounts[index][card].contexts)) continue;
        if (kind_of(ticket) == HOLDER_STRANGER)
            list[count++] = (struct usage){bytes, whose, whose};
        else if (kind_of(ticket) == HOLDER_PROCESS)
            list[count++] =
                (struct usage){bytes, find_lock(books->file, ticket).l_pid, host_pid(ticket)};
    }
    for (int index = 0; index < holder_count; index++)
        if (kind_of(shared->holders[index].ticket) == HOLDER_EXPORT)
            add_export(list, count, shared->holders[index].whose,
                       account_bytes(shared, index, card));
    return count;
}
