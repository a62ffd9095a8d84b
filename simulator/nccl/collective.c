/* Collectives and point-to-point calls. Each finishes before it returns, or at its group's end.
 *
 * Every one is some ranks sending a piece to some ranks. A piece too large to copy is replaced by
 * one byte, so the ranks still wait for each other.
 */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "nccl.h"

enum { EVERYONE = -1, LARGEST_PIECE = 1 << 20 };

struct operation {
    struct communicator *communicator;
    const char *input;
    char *output;
    size_t count; /* of elements in a piece */
    enum type type;
    enum reduction reduction;
    int sender, receiver;
    bool scatter; /* the input holds a piece for each receiver */
    char *received;
};

struct transfer {
    struct pollfd line;
    char *data;
    size_t left;
};

static _Thread_local struct {
    int depth;
    size_t count;
    struct operation *operations;
} group;

static bool includes(int who, int rank) { return who == EVERYONE || who == rank; }
static bool sends(const struct operation *op) {
    return op->input && includes(op->sender, op->communicator->rank);
}
static bool receives(const struct operation *op) {
    return op->output && includes(op->receiver, op->communicator->rank);
}
static size_t piece_size(const struct operation *op) { return op->count * type_size(op->type); }
static int sender_count(const struct operation *op) {
    return op->sender == EVERYONE ? op->communicator->size : 1;
}

static struct transfer *plan(struct operation *op, struct transfer *next) {
    struct communicator *self = op->communicator;
    bool real = piece_size(op) <= LARGEST_PIECE;
    size_t size = real ? piece_size(op) : 1;
    char *place = op->received = malloc(size * sender_count(op));
    if (!place) abort();
    for (int rank = 0; rank < self->size; rank++) {
        if (sends(op) && includes(op->receiver, rank)) {
            const char *piece = real ? op->input + (op->scatter ? rank * size : 0) : "";
            *next++ =
                (struct transfer){{.fd = self->to[rank], .events = POLLOUT}, (char *)piece, size};
        }
        if (receives(op) && includes(op->sender, rank)) {
            *next++ = (struct transfer){{.fd = self->from[rank], .events = POLLIN}, place, size};
            place += size;
        }
    }
    return next;
}

static bool advance(struct transfer *transfer) {
    bool out = transfer->line.events == POLLOUT;
    ssize_t moved =
        out ? send(transfer->line.fd, transfer->data, transfer->left, MSG_DONTWAIT | MSG_NOSIGNAL)
            : recv(transfer->line.fd, transfer->data, transfer->left, MSG_DONTWAIT);
    if (moved <= 0) return moved < 0 && errno == EAGAIN;
    transfer->data += moved;
    transfer->left -= moved;
    return true;
}

static bool is_among(struct pollfd line, const struct pollfd *lines, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (lines[i].fd == line.fd && lines[i].events == line.events) return true;
    return false;
}

/* Transfers that share a socket and a direction go in order; the rest go together. */
static enum result move(struct transfer *transfers, size_t count, struct pollfd *waiting) {
    for (;;) {
        size_t blocked = 0;
        for (struct transfer *transfer = transfers; transfer < transfers + count; transfer++) {
            if (!transfer->left || is_among(transfer->line, waiting, blocked)) continue;
            if (!advance(transfer)) return fail(REMOTE_ERROR, "another rank has exited");
            if (transfer->left) waiting[blocked++] = transfer->line;
        }
        if (!blocked) return SUCCESS;
        poll(waiting, blocked, -1);
    }
}

static void deliver(const struct operation *op) {
    if (!receives(op) || piece_size(op) > LARGEST_PIECE) return;
    if (op->reduction == NO_REDUCTION)
        memcpy(op->output, op->received, piece_size(op) * sender_count(op));
    else
        reduce(op->output, op->received, sender_count(op), op->count, op->type, op->reduction);
}

static enum result run(struct operation *operations, size_t count) {
    size_t most = 1;
    for (size_t i = 0; i < count; i++) most += 2 * operations[i].communicator->size;
    struct transfer *transfers = calloc(most, sizeof *transfers), *end = transfers;
    struct pollfd *waiting = calloc(most, sizeof *waiting);
    if (!transfers || !waiting) abort();
    for (size_t i = 0; i < count; i++) end = plan(&operations[i], end);

    enum result result = move(transfers, end - transfers, waiting);
    for (size_t i = 0; i < count; i++) {
        if (result == SUCCESS)
            deliver(&operations[i]);
        else
            operations[i].communicator->failure = result;
        free(operations[i].received);
    }
    free(transfers);
    free(waiting);
    return result;
}

enum result exchange(struct communicator *self, const void *mine, void *all, size_t size) {
    return run(&(struct operation){self, mine, all, size, INT8, NO_REDUCTION, EVERYONE, EVERYONE,
                                   false, NULL},
               1);
}

static enum result submit(struct operation op, cudaStream_t stream) {
    if (!op.communicator || op.type >= TYPES || op.reduction > AVERAGE ||
        op.sender >= op.communicator->size || op.receiver >= op.communicator->size)
        return INVALID_ARGUMENT;
    /* Like any other kernel in a graph, a captured one does nothing when it is replayed. */
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    if (stream) cudaStreamIsCapturing(stream, &capture);
    if (!op.count || capture != cudaStreamCaptureStatusNone) return SUCCESS;
    if (!group.depth) return run(&op, 1);
    if (!(group.operations = reallocarray(group.operations, group.count + 1, sizeof op))) abort();
    group.operations[group.count++] = op;
    return SUCCESS;
}

EXPORT enum result ncclGroupStart(void) {
    group.depth++;
    return SUCCESS;
}

EXPORT enum result ncclGroupEnd(void) {
    if (!group.depth) return fail(INVALID_USAGE, "ncclGroupEnd without ncclGroupStart");
    if (--group.depth) return SUCCESS;
    enum result result = run(group.operations, group.count);
    free(group.operations);
    group.operations = NULL;
    group.count = 0;
    return result;
}

#define BUFFERS const void *input, void *output, size_t count, enum type type
#define ON struct communicator *self, cudaStream_t stream
#define SUBMIT(reduction, sender, receiver, scatter)                                      \
    return submit((struct operation){self, input, output, count, type, reduction, sender, \
                                     receiver, scatter, NULL},                            \
                  stream)

EXPORT enum result ncclAllReduce(BUFFERS, enum reduction how, ON) {
    SUBMIT(how, EVERYONE, EVERYONE, false);
}
EXPORT enum result ncclReduce(BUFFERS, enum reduction how, int root, ON) {
    SUBMIT(how, EVERYONE, root, false);
}
EXPORT enum result ncclReduceScatter(BUFFERS, enum reduction how, ON) {
    SUBMIT(how, EVERYONE, EVERYONE, true);
}
EXPORT enum result ncclAllGather(BUFFERS, ON) { SUBMIT(NO_REDUCTION, EVERYONE, EVERYONE, false); }
EXPORT enum result ncclAlltoAll(BUFFERS, ON) { SUBMIT(NO_REDUCTION, EVERYONE, EVERYONE, true); }
EXPORT enum result ncclGather(BUFFERS, int root, ON) {
    SUBMIT(NO_REDUCTION, EVERYONE, root, false);
}
EXPORT enum result ncclScatter(BUFFERS, int root, ON) {
    SUBMIT(NO_REDUCTION, root, EVERYONE, true);
}
EXPORT enum result ncclBroadcast(BUFFERS, int root, ON) {
    SUBMIT(NO_REDUCTION, root, EVERYONE, false);
}

EXPORT enum result ncclBcast(void *buffer, size_t count, enum type type, int root, ON) {
    return ncclBroadcast(buffer, buffer, count, type, root, self, stream);
}

EXPORT enum result ncclSend(const void *input, size_t count, enum type type, int peer, ON) {
    void *output = NULL;
    SUBMIT(NO_REDUCTION, self->rank, peer, false);
}

EXPORT enum result ncclRecv(void *output, size_t count, enum type type, int peer, ON) {
    const void *input = NULL;
    SUBMIT(NO_REDUCTION, peer, self->rank, false);
}
