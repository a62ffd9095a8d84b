// Matching CUDA's ordinals to the quota's cards, admitting them, and recording refusals.
#include "device.h"

#include <stdio.h>
#include <string.h>

#include "hooks/hooks.h"

PER_PROCESS struct device devices[MAX_DEVICES];
PER_PROCESS _Atomic uint64_t admitted_devices;

enum { LOCATION_IN_DOMAIN = 6 };  // newer than our cuda.h; the ordinal is its id's low byte

int place_of(const CUmemLocation *location) {
    switch ((int)location->type) {
    case CU_MEM_LOCATION_TYPE_NONE: return ON_CURRENT_DEVICE;
    case CU_MEM_LOCATION_TYPE_DEVICE: return location->id < 0 ? MAX_DEVICES : location->id;
    case LOCATION_IN_DOMAIN: return location->id & 0xff;
    case CU_MEM_LOCATION_TYPE_HOST:
    case CU_MEM_LOCATION_TYPE_HOST_NUMA:
    case CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT: return ON_HOST;
    default: return UNKNOWN_PLACE;
    }
}

static void format_uuid(char text[UUID_SIZE], const CUuuid *uuid) {
    text += sprintf(text, "GPU");
    for (int i = 0; i < 16; i++) {
        bool dash = i == 0 || (i >= 4 && i <= 10 && i % 2 == 0);
        text += sprintf(text, dash ? "-%02x" : "%02x", (unsigned char)uuid->bytes[i]);
    }
}

static uint64_t page_size(CUdevice ordinal) {
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .location = {CU_MEM_LOCATION_TYPE_DEVICE, ordinal}};
    size_t page = 0;
    cuda()->cuMemGetAllocationGranularity(&page, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    return __builtin_popcountll(page) == 1 ? page : 2 * MIB;
}

// With the lock held. Another member may have added the card since we last looked.
static bool find_card(struct device *device) {
    struct header *header = &member.hold.file->header;
    if (!device->card && (device->index = card_index(header, device->uuid)) >= 0) {
        device->card = &header->cards[device->index];
        device->share = &member.hold.slot->shares[device->index];
        device->limit = device->card->limit;
    }
    return device->card;
}

COLD CUresult device_identify(CUdevice ordinal) {
    if (ordinal == UNKNOWN_PLACE) {
        say("cannot tell which card a new kind of memory location is on; upgrade rayquota");
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    CUuuid uuid;
    CUresult result = cuda()->cuDeviceGetUuid_v2(&uuid, ordinal);
    if (result) return result;
    if ((unsigned)ordinal >= MAX_DEVICES) {
        say("a process in a quota can use only its first %d cards", MAX_DEVICES);
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    uint64_t page = page_size(ordinal);

    struct device *device = &devices[ordinal];
    lock();
    if (!device->identified) {
        device->ordinal = ordinal;
        device->page = page;
        format_uuid(device->uuid, &uuid);
        device->identified = true;
    }
    unlock();
    return CUDA_SUCCESS;
}

static void complain_once(struct device *device) {
    lock();
    bool again = device->complained;
    device->complained = true;
    unlock();
    if (!again) say("%s", rayquota_error());
}

COLD CUresult device_admit(struct device *device, const char *call, uint64_t requested) {
    lock();
    bool ours = find_card(device);
    unlock();
    if (!ours) {
        fail("quota \"%s\" has no memory on %s (CUDA device %d), which is not one of its cards",
             name_text(member.hold.file->header.name).chars, device->uuid, device->ordinal);
        complain_once(device);
        return device_refuse(device, BY_FOREIGN, call, requested);
    }
    enum admission verdict = rayquota_promise(&member.hold, device->index);
    if (verdict != ADMITTED) {
        complain_once(device);
        if (verdict == UNREADABLE) return CUDA_ERROR_NOT_PERMITTED;
        return device_refuse(device, BY_PROMISE, call, requested);
    }
    overhead_prepare(device);
    member.took_memory = true;
    admitted_devices |= UINT64_C(1) << device->ordinal;
    device->admitted = true;
    return CUDA_SUCCESS;
}

COLD void device_refresh(struct device *device) {
    overhead_measure(device, false);
    lock();
    hold_reap(&member.hold);
    unlock();
}

EXPORT void rayquota_refresh(void) {
    if (member_standing() == JOINED)
        EACH_ADMITTED (device) device_refresh(device);
}

void device_reap_if_due(struct device *device) {
    if (device->card->used == device->share->used || device->reaped == member.tick) return;
    device->reaped = member.tick;
    hold_reap(&member.hold);
}

uint64_t device_shortfall(struct device *device, uint64_t bytes) {
    if (plus(device->card->used, plus(device->card->reserved, bytes)) > device->limit)
        hold_reap(&member.hold);
    return minus(plus(device->card->used, bytes), device->limit);
}

// The charge of a member that has died must not count towards a peak.
void device_raise_peak(struct device *device) {
    device_reap_if_due(device);
    device->card->peak = most_of(device->card->peak, device->card->used);
}

// Members whose peaks came one after another may reach them together in the next run.
COLD void device_raise_joint_peak(struct device *device) {
    device->share->peak = device->share->used;
    uint64_t sum = hold_sum_peaks(&member.hold, device->index);
    device->card->joint_peak = most_of(device->card->joint_peak, sum);
}

// From NVML, as cuMemGetInfo needs a context and may not be allowed during a stream capture.
static uint64_t card_free(const struct device *device) {
    nvmlDevice_t handle;
    nvmlMemory_t memory;
    bool known = nvml_handle(device->uuid, &handle) &&
                 nvml()->nvmlDeviceGetMemoryInfo(handle, &memory) == NVML_SUCCESS;
    return known ? memory.free : 0;
}

COLD CUresult device_refuse(struct device *device, enum cause cause, const char *call,
                            uint64_t requested) {
    struct quota_file *file = member.hold.file;
    struct refusal refusal = {.time = nanoseconds(CLOCK_REALTIME),
                              .cause = cause,
                              .requested = requested,
                              .card_free = card_free(device),
                              .pid = getpid()};
    snprintf(refusal.call, sizeof refusal.call, "%s", call);
    memcpy(refusal.uuid, device->uuid, UUID_SIZE);
    cuda()->cuDeviceGetCount(&refusal.visible);
    if (cause != BY_QUOTA) refusal.managed = ledger_used(&member.hold, device->uuid);

    lock();
    refusal.rank = member.hold.slot->rank;
    if (device->card) {
        refusal.limit = device->limit;
        refusal.used = device->card->used;
        refusal.own = device->share->used;
        if (requested > device->pieces && strcmp(call, "cuMemCreate") == 0)
            refusal.pieces = device->pieces;
        hold_list_holders(&member.hold, device->index, &refusal);
        refusal.managed += refusal.used;
        device->card->refusals++;
    }
    file->refusals[file->refusal_count % MAX_REFUSALS] = refusal;
    device->refused = ++file->refusal_count;
    device->pieces = 0;
    unlock();
    return CUDA_ERROR_OUT_OF_MEMORY;
}
