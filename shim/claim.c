// What happens to a request that doesn't fit at the first try.
#include "claim.h"

#include "pool.h"

// Requests in flight may fail, or take less than they reserved. They get this long to settle.
#define PATIENCE (200 * MILLISECOND)

static uint64_t need(const struct claim *claim, uint64_t most) {
    if (!claim->least || (claim->pool && claim->pool->overgrown)) return most;
    return least_of(claim->least(claim), most);
}

// How far the request is from fitting, were nothing in flight.
static uint64_t shortfall(const struct claim *claim, uint64_t most) {
    uint64_t bytes = need(claim, most);
    lock();
    hold_reap(&member.hold);
    uint64_t room = minus(claim->device->limit, claim->device->card->used);
    unlock();
    return minus(bytes, room);
}

COLD CUresult claim_insist(struct claim *claim, uint64_t most) {
    if (claim->least && claim_try(claim, need(claim, most))) return CUDA_SUCCESS;

    device_refresh(claim->device);
    pools_trim(claim->device, shortfall(claim, most), claim->pool);

    uint64_t deadline = nanoseconds(CLOCK_MONOTONIC) + PATIENCE;
    while (!claim_try(claim, need(claim, most))) {
        if (shortfall(claim, most) || nanoseconds(CLOCK_MONOTONIC) > deadline)
            return claim_refuse(claim);
        nap(MILLISECOND / 10);
    }
    return CUDA_SUCCESS;
}

COLD CUresult claim_fail(struct claim *claim, CUresult result) {
    lock();
    claim_close(claim);
    unlock();
    if (result != CUDA_ERROR_OUT_OF_MEMORY) return result;
    return device_refuse(claim->device, BY_CARD, claim->call, claim->requested);
}

COLD bool claim_fits_after_all(const struct claim *claim, uint64_t taken) {
    if (taken > device_room(claim->device)) hold_reap(&member.hold);
    return taken <= device_room(claim->device);
}

// Frameworks answer a refusal by emptying their cache and asking again. That is no failure.
COLD void claim_note_recovery(const struct claim *claim) {
    struct quota_file *file = member.hold.file;
    uint64_t position = claim->device->refused - 1;
    struct refusal *refusal = &file->refusals[position % MAX_REFUSALS];
    if (file->refusal_count - position <= MAX_REFUSALS && claim->requested >= refusal->requested)
        refusal->recovered = nanoseconds(CLOCK_REALTIME);
    else if (claim->device->pieces)
        return;  // the rest of this request is still to come
    claim->device->refused = 0;
}
