// A card as this process knows it: by its CUDA ordinal, which never leaves the process.
#pragma once

#include "driver.h"
#include "member.h"

enum { MAX_DEVICES = 64 };

// Where memory lives, when that is no ordinal.
enum { ON_HOST = -1, ON_CURRENT_DEVICE = -2, UNKNOWN_PLACE = -3 };

// Whether NVML's entry for our PID is taken to be this process.
enum identity { UNTESTED, LISTED, UNLISTED };

struct device {
    _Atomic bool identified, admitted;
    CUdevice ordinal;
    char uuid[UUID_SIZE];
    uint64_t page;  // the unit in which the driver takes memory

    // Its entry in the quota, and our share of that; null if the quota has nothing here.
    struct card *card;
    struct share *share;
    int index;
    uint64_t limit;  // a private copy, which damage to the file can't lift

    // Under the lock.
    unsigned busy;            // driver calls in flight that take or free memory
    unsigned contexts;        // besides the primary one
    uint32_t primary;         // the owner number of the primary context's allocations
    uint64_t opened, closed;  // running totals of the most that each claim could take
    uint64_t gaps_wanted;     // bytes in flight that count on the gaps in our pages
    uint64_t changes;         // how often our share has changed
    uint64_t reaped;          // the tick at which we last looked for dead members
    uint64_t seen;            // the card's free bytes plus the quota's use, when last reported
    uint64_t refused;         // one more than the ring position of a refusal that may be retried
    _Atomic uint64_t pieces;  // small VMM handles created since one was last mapped or released
    uint64_t managed;         // the part of our charge that NVML may not count
    bool measured;            // whether our overhead is a figure from NVML
    bool complained;

    // Under the lock, for overhead.c.
    unsigned contexts_measured;
    uint64_t context_cost;

    // For overhead.c, with no lock.
    _Atomic enum identity identity;
    _Atomic uint64_t measure_due;
};

extern struct device devices[MAX_DEVICES];
extern _Atomic uint64_t admitted_devices;  // a bit per ordinal

#define EACH_ADMITTED(device)                                      \
    for (uint64_t bits = admitted_devices; bits; bits &= bits - 1) \
        for (struct device *device = &devices[__builtin_ctzll(bits)]; device; device = NULL)

CUresult device_identify(CUdevice ordinal);
CUresult device_admit(struct device *device, const char *call, uint64_t requested);
int place_of(const CUmemLocation *location);

static inline CUresult device_find(CUdevice ordinal, struct device **device) {
    if ((unsigned)ordinal >= MAX_DEVICES || !devices[ordinal].identified) {
        CUresult result = device_identify(ordinal);
        if (result) return result;
    }
    *device = &devices[ordinal];
    return CUDA_SUCCESS;
}

// Brings the charges up to date with all that changes unseen, and drops those of the dead.
void device_refresh(struct device *device);

// Records an out-of-memory answer, and returns it.
CUresult device_refuse(struct device *device, enum cause cause, const char *call,
                       uint64_t requested);

// overhead.c
bool nvml_handle(const char *uuid, nvmlDevice_t *handle);
void overhead_prepare(struct device *device);
void overhead_measure(struct device *device, bool new_context);

static inline void overhead_measure_if_due(struct device *device) {
    if (member.tick >= device->measure_due) overhead_measure(device, false);
}

// The rest is called with the lock held.

void device_raise_peak(struct device *device);
void device_raise_joint_peak(struct device *device);
void device_reap_if_due(struct device *device);

// How far past the limit `bytes` more would take the living members, were nothing in flight.
uint64_t device_shortfall(struct device *device, uint64_t bytes);

static inline uint64_t device_room(const struct device *device) {
    return minus(device->limit, plus(device->card->used, device->card->reserved));
}

static inline void device_reserve(struct device *device, uint64_t bytes) {
    device->share->reserved += bytes;
    device->card->reserved += bytes;
}

static inline void device_unreserve(struct device *device, uint64_t bytes) {
    device->share->reserved = minus(device->share->reserved, bytes);
    device->card->reserved = minus(device->card->reserved, bytes);
}

static inline void device_charge(struct device *device, uint64_t bytes) {
    device->share->used += bytes;
    device->card->used += bytes;
    device->changes++;
    if (device->card->used > device->card->peak) device_raise_peak(device);
    if (device->limit == NO_LIMIT && device->share->used > device->share->peak)
        device_raise_joint_peak(device);
}

static inline void device_refund(struct device *device, uint64_t bytes) {
    device->share->used = minus(device->share->used, bytes);
    device->card->used = minus(device->card->used, bytes);
    device->changes++;
}
