/* Creates and opens the books, and describes the cards. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "layout.h"

static struct books *map_books(const char *directory, int flags) {
    struct books *books = malloc(sizeof *books);
    if (!books) return NULL;
    books->directory = open(directory, O_PATH | O_DIRECTORY | O_CLOEXEC);
    books->file = openat(books->directory, "books", O_RDWR | O_CLOEXEC | flags, 0600);
    books->shared = MAP_FAILED;
    if (books->file >= 0 && (!flags || ftruncate(books->file, sizeof(struct shared)) == 0))
        books->shared =
            mmap(NULL, sizeof(struct shared), PROT_READ | PROT_WRITE, MAP_SHARED, books->file, 0);
    if (books->shared != MAP_FAILED) return books;
    books_close(books);
    return NULL;
}

struct books *books_create(const char *directory) { return map_books(directory, O_CREAT | O_EXCL); }

struct books *books_open(const char *directory) {
    return directory ? map_books(directory, 0) : NULL;
}

void books_close(struct books *books) {
    if (books->shared != MAP_FAILED) munmap(books->shared, sizeof(struct shared));
    if (books->file >= 0) close(books->file);
    if (books->directory >= 0) close(books->directory);
    free(books);
}

const struct machine *books_machine(const struct books *books) { return &books->shared->machine; }

bool books_set(struct books *books, const char *setting, uint64_t value) {
#define SET(name)                            \
    if (strcmp(setting, #name) == 0) {       \
        books->shared->machine.name = value; \
        return true;                         \
    }
    SETTINGS(SET)
    return false;
}

bool books_add_card(struct books *books, uint64_t capacity, const unsigned char *uuid,
                    const char *name, int cuda_rank) {
    struct machine *machine = &books->shared->machine;
    if (machine->card_count == MAX_CARDS) return false;
    struct card *card = &machine->cards[machine->card_count++];
    *card = (struct card){.capacity = capacity, .cuda_rank = cuda_rank};
    memcpy(card->uuid, uuid, sizeof card->uuid);
    snprintf(card->name, sizeof card->name, "%s", name);
    return true;
}

void card_uuid(const struct card *card, bool slice, unsigned char uuid[16]) {
    for (int i = 0; i < 16; i++) uuid[i] = slice ? ~card->uuid[i] : card->uuid[i];
}

void card_uuid_text(const struct card *card, bool slice, char text[UUID_TEXT_SIZE]) {
    unsigned char uuid[16];
    card_uuid(card, slice, uuid);
    text = stpcpy(text, slice ? "MIG" : "GPU");
    for (int i = 0; i < 16; i++)
        text += sprintf(text, i % 2 == 0 && i != 2 && i <= 10 ? "-%02x" : "%02x", uuid[i]);
}

int card_on_bus(const struct machine *machine, const char *bus_id) {
    unsigned domain, bus, device;
    if (sscanf(bus_id, "%x:%x:%x", &domain, &bus, &device) != 3) {
        domain = 0;
        if (sscanf(bus_id, "%x:%x", &bus, &device) != 2) return -1;
    }
    for (int card = 0; card < machine->card_count; card++)
        if (domain == 0 && bus == card_bus(card) && device == 0) return card;
    return -1;
}
