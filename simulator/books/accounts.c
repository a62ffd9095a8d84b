/* Changes a card's total and one holder's balance as a single step, without a lock.
 *
 * The holder writes down its next balance, then swaps in a new total that names the holder. That
 * swap is the moment of the change. Whoever reads the total next brings the named balance up to
 * date, so it doesn't matter if the holder never runs again.
 */
#include "layout.h"

static union total read_total(struct shared *shared, int card) {
    for (;;) {
        union total total = {shared->cards[card].total};
        struct account *account = &shared->accounts[total.holder][card];
        union balance balance = {account->balance};
        union total pending = {.serial = balance.serial + 1};
        if (pending.serial != total.serial) return total;

        union balance closed = {.bytes = 0, .serial = balance.serial + 1};
        uint64_t next = total.closing ? closed.word : account->next_balance;
        if (shared->cards[card].total == total.word)
            atomic_compare_exchange_strong(&account->balance, &balance.word, next);
    }
}

/* The peak is raised before a total is replaced, so no death can lose it. */
static bool replace_total(struct shared *shared, int card, union total old, union total new) {
    uint64_t peak = shared->cards[card].peak;
    while (peak < old.used &&
           !atomic_compare_exchange_weak(&shared->cards[card].peak, &peak, (uint64_t)old.used));
    return atomic_compare_exchange_strong(&shared->cards[card].total, &old.word, new.word);
}

static bool try_add(struct shared *shared, int holder, int card, union total old, int64_t bytes) {
    struct account *account = &shared->accounts[holder][card];
    union balance now = {account->balance};
    union balance next = {.bytes = (uint64_t)now.bytes + bytes, .serial = now.serial + 1};
    union total new = {.used = (uint64_t)old.used + bytes, .holder = holder, .serial = next.serial};

    atomic_store_explicit(&account->next_balance, next.word, memory_order_release);
    if (!replace_total(shared, card, old, new)) return false;
    atomic_store_explicit(&account->balance, next.word, memory_order_release);
    return true;
}

void account_add(struct shared *shared, int holder, int card, int64_t bytes) {
    while (!try_add(shared, holder, card, read_total(shared, card), bytes));
}

uint64_t account_bytes(struct shared *shared, int holder, int card) {
    read_total(shared, card);
    return (union balance){shared->accounts[holder][card].balance}.bytes;
}

/* Empties the account of a dead holder. Any number of processes may do so at once. */
void account_close(struct shared *shared, int holder, int card, uint64_t ticket) {
    for (;;) {
        union total old = read_total(shared, card);
        union balance balance = {shared->accounts[holder][card].balance};
        if (balance.bytes == 0 || shared->holders[holder].ticket != ticket) return;
        replace_total(shared, card, old,
                      (union total){.used = old.used - balance.bytes,
                                    .holder = holder,
                                    .closing = true,
                                    .serial = balance.serial + 1});
    }
}

bool books_take(struct books *books, int holder, int card, uint64_t bytes) {
    struct shared *shared = books->shared;
    uint64_t capacity = shared->machine.cards[card].capacity;
    if (bytes > capacity) return false;

    for (;;) {
        union total old = read_total(shared, card);
        uint64_t wanted = (uint64_t)old.used + bytes;
        /* What the dead held must cause neither a refusal nor a new peak. */
        if (wanted > capacity || wanted > shared->cards[card].peak) {
            remove_dead_holders(books);
            old = read_total(shared, card);
            if ((uint64_t)old.used + bytes > capacity) return false;
        }
        if (try_add(shared, holder, card, old, (int64_t)bytes)) return true;
    }
}

void books_give(struct books *books, int holder, int card, uint64_t bytes) {
    account_add(books->shared, holder, card, -(int64_t)bytes);
}

uint64_t books_used(struct books *books, int card) {
    remove_dead_holders(books);
    return read_total(books->shared, card).used;
}

uint64_t books_free(struct books *books, int card) {
    uint64_t capacity = books->shared->machine.cards[card].capacity;
    uint64_t used = books_used(books, card);
    return used < capacity ? capacity - used : 0;
}

uint64_t books_peak(struct books *books, int card) {
    uint64_t used = read_total(books->shared, card).used;
    uint64_t peak = books->shared->cards[card].peak;
    return used > peak ? used : peak;
}
