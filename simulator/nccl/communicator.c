/* Creating and destroying communicators. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "nccl.h"

enum { VERSION = 23007, BUFFER_BYTES = 32 << 20, NO_COLOR = -1 };

static const char *_Atomic last_error = "";

enum result fail(enum result result, const char *reason) {
    last_error = reason;
    return result;
}

EXPORT const char *ncclGetLastError(struct communicator *communicator) { return last_error; }

EXPORT const char *ncclGetErrorString(enum result result) {
    static const char *const names[] = {
        "no error",         "unhandled cuda error", "unhandled system error", "internal error",
        "invalid argument", "invalid usage",        "remote process exited"};
    return result <= REMOTE_ERROR ? names[result] : "unknown result code";
}

static enum result answer(int *output, int value) {
    *output = value;
    return SUCCESS;
}

static enum result check_cuda(cudaError_t error) {
    return error ? fail(CUDA_ERROR, cudaGetErrorString(error)) : SUCCESS;
}

static enum result check_system(bool succeeded) {
    return succeeded ? SUCCESS : fail(SYSTEM_ERROR, strerror(errno));
}

EXPORT enum result ncclGetVersion(int *version) { return answer(version, VERSION); }

EXPORT enum result ncclGetUniqueId(struct unique_id *id) {
    *id = (struct unique_id){0};
    return check_system(getrandom(&id->token, sizeof id->token, 0) > 0);
}

/* Connecting */

/* An abstract address leaves no file behind, and reaches ranks in other simulations. */
static struct sockaddr_un address_of(const struct communicator *communicator, int rank) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "rayquota-nccl-%" PRIx64 "-%d",
             communicator->token, rank);
    return address;
}

static int new_socket(void) { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

static enum result call_rank(struct communicator *self, int rank) {
    struct sockaddr_un address = address_of(self, rank);
    int line = self->to[rank] = self->from[rank] = new_socket();
    while (connect(line, (struct sockaddr *)&address, sizeof address) < 0) {
        TRY(check_system(errno == ECONNREFUSED || errno == EINTR));
        usleep(10000);
    }
    return check_system(send(line, &self->rank, sizeof self->rank, MSG_NOSIGNAL) > 0);
}

static enum result answer_rank(struct communicator *self, int listener) {
    int rank, line = TEMP_FAILURE_RETRY(accept4(listener, NULL, NULL, SOCK_CLOEXEC));
    TRY(check_system(line >= 0));
    if (TEMP_FAILURE_RETRY(recv(line, &rank, sizeof rank, MSG_WAITALL)) != sizeof rank ||
        rank <= self->rank || rank >= self->size) {
        close(line);
        return fail(REMOTE_ERROR, "a rank left, or disagrees about the number of ranks");
    }
    self->to[rank] = self->from[rank] = line;
    return SUCCESS;
}

/* Each rank calls those below it and answers those above. */
static enum result connect_ranks(struct communicator *self, int listener) {
    struct sockaddr_un address = address_of(self, self->rank);
    int loop[2];
    TRY(check_system(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 &&
                     listen(listener, MAX_RANKS) == 0 &&
                     socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, loop) == 0));
    self->to[self->rank] = loop[0];
    self->from[self->rank] = loop[1];
    for (int rank = 0; rank < self->size; rank++)
        if (rank != self->rank)
            TRY(rank < self->rank ? call_rank(self, rank) : answer_rank(self, listener));
    return SUCCESS;
}

static enum result check_cards_differ(struct communicator *self) {
    struct cudaDeviceProp properties;
    cudaUUID_t cards[MAX_RANKS];
    TRY(check_cuda(cudaGetDeviceProperties(&properties, self->device)));
    TRY(exchange(self, &properties.uuid, cards, sizeof *cards));
    for (int a = 0; a < self->size; a++)
        for (int b = 0; b < a; b++)
            if (memcmp(&cards[a], &cards[b], sizeof *cards) == 0)
                return fail(INVALID_USAGE, "Duplicate GPU detected: two ranks are on one card");
    return SUCCESS;
}

static enum result start(struct communicator *self) {
    int listener = new_socket();
    enum result connected = connect_ranks(self, listener);
    close(listener);
    TRY(connected);
    TRY(check_cuda(cudaGetDevice(&self->device)));
    TRY(check_cards_differ(self));
    return check_cuda(cudaMalloc(&self->buffers, BUFFER_BYTES));
}

/* Wakes any thread that is waiting on the communicator, so it can't be freed. */
EXPORT enum result ncclCommAbort(struct communicator *self) {
    if (!self) return SUCCESS;
    for (int rank = 0; rank < self->size; rank++) shutdown(self->from[rank], SHUT_RDWR);
    if (self->buffers) cudaFree(self->buffers);
    self->buffers = NULL;
    return SUCCESS;
}

EXPORT enum result ncclCommDestroy(struct communicator *self) {
    if (!self) return SUCCESS;
    ncclCommAbort(self);
    for (int rank = 0; rank < self->size; rank++) close(self->from[rank]);
    close(self->to[self->rank]);
    free(self);
    return SUCCESS;
}

EXPORT enum result ncclCommInitRank(struct communicator **handle, int size, struct unique_id id,
                                    int rank) {
    if (!handle || rank < 0 || rank >= size || size > MAX_RANKS) return INVALID_ARGUMENT;
    struct communicator *self = malloc(sizeof *self);
    TRY(check_system(self));
    *self = (struct communicator){.token = id.token, .rank = rank, .size = size};
    for (int i = 0; i < size; i++) self->to[i] = self->from[i] = -1;
    enum result result = start(self);
    if (result != SUCCESS) ncclCommDestroy(self);
    *handle = result == SUCCESS ? self : NULL;
    return result;
}

EXPORT enum result ncclCommInitRankConfig(struct communicator **handle, int size,
                                          struct unique_id id, int rank, void *config) {
    return ncclCommInitRank(handle, size, id, rank);
}

EXPORT enum result ncclCommInitRankScalable(struct communicator **handle, int size, int rank,
                                            int id_count, struct unique_id *ids, void *config) {
    return ncclCommInitRank(handle, size, ids[0], rank);
}

EXPORT enum result ncclCommSplit(struct communicator *parent, int color, int key,
                                 struct communicator **handle, void *config) {
    struct choice {
        int color, key;
        uint64_t token;
    } mine = {color, key, 0}, all[MAX_RANKS];
    struct unique_id id;
    TRY(ncclGetUniqueId(&id));
    mine.token = id.token;
    TRY(exchange(parent, &mine, all, sizeof mine));

    int size = 0, rank = 0;
    for (int i = 0; i < parent->size; i++)
        if (all[i].color == color) {
            size++;
            rank += all[i].key < key || (all[i].key == key && i < parent->rank);
            id.token = all[i].token;
        }
    *handle = NULL;
    return color == NO_COLOR ? SUCCESS : ncclCommInitRank(handle, size, id, rank);
}

EXPORT enum result ncclCommCount(struct communicator *self, int *size) {
    return answer(size, self->size);
}
EXPORT enum result ncclCommUserRank(struct communicator *self, int *rank) {
    return answer(rank, self->rank);
}
EXPORT enum result ncclCommCuDevice(struct communicator *self, int *device) {
    return answer(device, self->device);
}
EXPORT enum result ncclCommGetAsyncError(struct communicator *self, int *error) {
    return answer(error, self->failure);
}
EXPORT enum result ncclCommFinalize(struct communicator *self) { return SUCCESS; }

/* Memory */

EXPORT enum result ncclMemAlloc(void **pointer, size_t size) {
    return check_cuda(cudaMalloc(pointer, size));
}
EXPORT enum result ncclMemFree(void *pointer) { return check_cuda(cudaFree(pointer)); }
EXPORT enum result ncclCommDeregister(struct communicator *self, void *handle) { return SUCCESS; }

EXPORT enum result ncclCommRegister(struct communicator *self, void *buffer, size_t size,
                                    void **handle) {
    *handle = buffer;
    return SUCCESS;
}

#define UNSUPPORTED(name) \
    EXPORT enum result name(void) { return fail(INVALID_USAGE, #name " is not simulated"); }

UNSUPPORTED(ncclCommGetUniqueId)
UNSUPPORTED(ncclCommGrow)
UNSUPPORTED(ncclCommInitAll)
UNSUPPORTED(ncclCommMemStats)
UNSUPPORTED(ncclCommQueryProperties)
UNSUPPORTED(ncclCommResume)
UNSUPPORTED(ncclCommRevoke)
UNSUPPORTED(ncclCommShrink)
UNSUPPORTED(ncclCommSuspend)
UNSUPPORTED(ncclCommWindowDeregister)
UNSUPPORTED(ncclCommWindowRegister)
UNSUPPORTED(ncclDevCommCreate)
UNSUPPORTED(ncclDevCommDestroy)
UNSUPPORTED(ncclGetLsaMultimemDevicePointer)
UNSUPPORTED(ncclGetPeerDevicePointer)
UNSUPPORTED(ncclGroupSimulateEnd)
UNSUPPORTED(ncclPutSignal)
UNSUPPORTED(ncclRedOpCreatePreMulSum)
UNSUPPORTED(ncclRedOpDestroy)
UNSUPPORTED(ncclSignal)
UNSUPPORTED(ncclWaitSignal)
UNSUPPORTED(ncclWinGetUserPtr)
