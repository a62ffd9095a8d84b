// What happens to a request that doesn't fit at the first try.
#include "claim.h"

// Requests in flight may fail, or take less than they reserved. They get this long to settle.
#define PATIENCE (200 * MILLISECOND)

enum company { ALONE, WITH_OTHERS };  // whether to count this process's requests in flight

// With the lock held: the least that the request could add to the charge.
static uint64_t need(const struct claim *claim, enum company company) {
    const struct pool *pool = claim->pool;
    if (!claim->reusable) return claim->most;
    uint64_t wanted = claim->requested, paid = claim->reusable(claim);
    if (company == WITH_OTHERS) {
        wanted = plus(wanted, pool ? pool->wanted : claim->device->gaps_wanted);
        paid += pool ? pool->reserved : 0;
    }
    uint64_t unit = pool ? pool->step : claim->device->page;
    return least_of(round_up(minus(wanted, paid), unit), claim->most);
}

static bool try_again(struct claim *claim, bool reusing) {
    if (claim->pool)
        pool_read_and_lock(claim->pool);
    else
        lock();
    if (claim->pool && claim->pool->overgrown) reusing = false;
    bool fits =
        claim_try(claim, claim->most) || (reusing && claim_try(claim, need(claim, WITH_OTHERS)));
    unlock();
    return fits;
}

// How far the request is from fitting, were nothing in flight.
static uint64_t shortfall(const struct claim *claim) {
    lock();
    uint64_t bytes = device_shortfall(claim->device, need(claim, ALONE));
    unlock();
    return bytes;
}

COLD CUresult claim_insist(struct claim *claim) {
    if (claim->hasty && try_again(claim, true)) return CUDA_SUCCESS;

    device_refresh(claim->device);
    if (try_again(claim, false)) return CUDA_SUCCESS;
    pools_trim(claim->device, shortfall(claim), claim->pool);

    uint64_t deadline = nanoseconds(CLOCK_MONOTONIC) + PATIENCE;
    while (!try_again(claim, true)) {
        if (shortfall(claim) || nanoseconds(CLOCK_MONOTONIC) > deadline) return claim_refuse(claim);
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
