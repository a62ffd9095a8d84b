// A quota's file as JSON, for Python. It takes no lock, so a stopped member can't block it.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "ledger/ledger.h"

#define NUMBER(record, field) fprintf(out, "\"" #field "\":%" PRIu64 ",", (uint64_t)(record)->field)
#define SIGNED(record, field) fprintf(out, "\"" #field "\":%" PRId32 ",", (record)->field)
#define TEXT(record, field) write_text(out, #field, (record)->field, sizeof(record)->field)

// Each byte becomes the code point of its value, so any content at all is valid JSON.
static void write_text(FILE *out, const char *key, const char *text, size_t size) {
    fprintf(out, "\"%s\":\"", key);
    for (const unsigned char *c = (const unsigned char *)text; size-- && *c; c++) {
        if (*c < ' ' || *c > '~' || *c == '"' || *c == '\\')
            fprintf(out, "\\u%04x", *c);
        else
            fputc(*c, out);
    }
    fputs("\",", out);
}

// Every item ends in a comma. Closing an object or a list takes back the last one.
static void finish(FILE *out, bool empty, const char *closer) {
    if (!empty) fseek(out, -1, SEEK_CUR);
    fputs(closer, out);
}

static void write_cards(FILE *out, const struct header *header) {
    fputs("\"cards\":[", out);
    for (unsigned i = 0; i < header->card_count; i++) {
        const struct card *card = &header->cards[i];
        fputc('{', out);
        TEXT(card, uuid);
        NUMBER(card, capacity);
        fprintf(out, "\"limit\":%" PRIu64 ",", limit_in_force(card));
        NUMBER(card, peak);
        NUMBER(card, joint_peak);
        NUMBER(card, largest_request);
        NUMBER(card, refusals);
        fprintf(out, "\"promised\":%s},", card->promise == PROMISED ? "true" : "false");
    }
    finish(out, !header->card_count, "],");
}

static void write_holders(FILE *out, const struct refusal *refusal) {
    fputs("\"holders\":[", out);
    for (unsigned i = 0; i < MAX_HOLDERS && refusal->holders[i].used; i++) {
        const struct holder *holder = &refusal->holders[i];
        fputc('{', out);
        SIGNED(holder, pid);
        SIGNED(holder, rank);
        TEXT(holder, program);
        NUMBER(holder, used);
        NUMBER(holder, elsewhere);
        fprintf(out, "\"orphan\":%s},", holder->orphan ? "true" : "false");
    }
    finish(out, !refusal->holders[0].used, "],");
}

static void write_refusals(FILE *out, const struct quota_file *file) {
    static const char *const causes[] = {
#define X(cause, name) name,
        REFUSAL_CAUSES(X)
#undef X
    };
    fputs("\"refusals\":[", out);
    for (uint64_t i = minus(file->refusal_count, MAX_REFUSALS); i < file->refusal_count; i++) {
        const struct refusal *refusal = &file->refusals[i % MAX_REFUSALS];
        fputc('{', out);
        TEXT(refusal, uuid);
        TEXT(refusal, call);
        NUMBER(refusal, time);
        NUMBER(refusal, recovered);
        NUMBER(refusal, requested);
        NUMBER(refusal, pieces);
        NUMBER(refusal, limit);
        NUMBER(refusal, used);
        NUMBER(refusal, own);
        NUMBER(refusal, orphaned);
        NUMBER(refusal, card_free);
        NUMBER(refusal, managed);
        SIGNED(refusal, pid);
        SIGNED(refusal, rank);
        SIGNED(refusal, visible);
        write_holders(out, refusal);
        fprintf(out, "\"cause\":\"%s\"},", causes[refusal->cause % COUNT(causes)]);
    }
    finish(out, !file->refusal_count, "],");
}

static void write_member(FILE *out, const struct slot *slot, unsigned cards, bool orphan) {
    fputc('{', out);
    SIGNED(slot, pid);
    SIGNED(slot, rank);
    TEXT(slot, program);
    fprintf(out, "\"orphan\":%s,\"shares\":[", orphan ? "true" : "false");
    for (unsigned i = 0; i < cards; i++)
        fprintf(out, "[%" PRIu64 ",%" PRIu64 ",%s],", slot->shares[i].used,
                slot->shares[i].overhead, slot->estimated >> i & 1 ? "true" : "false");
    finish(out, !cards, "]},");
}

static void write_members(FILE *out, int fd, struct quota_file *file) {
    // Liveness first: a slot is cleared before it comes alive, so no dead charge is read.
    unsigned count = slot_count(&file->header);
    bool live[MAX_MEMBERS], empty = true;
    for (unsigned i = 0; i < count; i++) live[i] = file_locked(fd, LIVE_LOCKS + i, 1);
    ssize_t got =
        pread(fd, file->slots, count * sizeof *file->slots, offsetof(struct quota_file, slots));
    count = got < 0 ? 0 : (unsigned)((size_t)got / sizeof *file->slots);

    fputs("\"members\":[", out);
    for (unsigned i = 0; i < count; i++) {
        if (!live[i] || !file->slots[i].is_member) continue;
        write_member(out, &file->slots[i], file->header.card_count,
                     is_orphan(file->slots, live, count, i));
        empty = false;
    }
    finish(out, empty, "],");
}

// Returns text to pass to rayquota_free().
EXPORT char *rayquota_read(const char *path) {
    int fd = file_open(path);
    if (fd < 0) return NULL;
    struct quota_file *file = malloc(sizeof *file);
    char *json = NULL;
    size_t length;
    FILE *out;
    if (file && file_read(fd, path, &file->header, offsetof(struct quota_file, slots)) == SOUND &&
        (out = open_memstream(&json, &length))) {
        fputc('{', out);
        TEXT(&file->header, name);
        TEXT(&file->header, kind);
        NUMBER(&file->header, created);
        TEXT(file, note);
        NUMBER(file, note_time);
        write_cards(out, &file->header);
        write_refusals(out, file);
        write_members(out, fd, file);
        fprintf(out, "\"live\":%s}", file_live(fd) ? "true" : "false");
        fclose(out);
    }
    free(file);
    close(fd);
    return json;
}

EXPORT void rayquota_free(char *json) { free(json); }
