// A member's own view: the limit is the card's total, and free is what it could still take.
#include "hooks/hooks.h"

struct view {
    uint64_t total, free;
};

static struct view narrowed(struct view real, uint64_t limit, uint64_t used) {
    if (limit == NO_LIMIT) return real;
    return (struct view){least_of(limit, real.total), least_of(minus(limit, used), real.free)};
}

// For a card that this process may not have used yet.
static struct view view_of(const char *uuid, struct view real) {
    EACH_ADMITTED (device)
        if (card_index(&member.hold.file->header, uuid) == device->index) device_refresh(device);
    lock();
    hold_reap(&member.hold);
    const struct header *header = &member.hold.file->header;
    int index = card_index(header, uuid);
    struct view view = {0};
    if (index >= 0) view = narrowed(real, header->cards[index].limit, header->cards[index].used);
    unlock();
    return view;
}

// Whatever changes unseen, a member's death or the driver's own use, moves the card's free
// memory but not the quota's count. While their sum holds still there is nothing to look up.
static inline struct view view_of_admitted(struct device *device, struct view real) {
    lock();
    if (device->seen != real.free + device->card->used) {
        unlock();
        device_refresh(device);
        lock();
        device->seen = real.free + device->card->used;
    }
    device_reap_if_due(device);
    struct view view = narrowed(real, device->limit, device->card->used);
    unlock();
    return view;
}

CUresult cuMemGetInfo_v2(size_t *free, size_t *total) {
    if (!keeping_books()) return cuda()->cuMemGetInfo_v2(free, total);
    size_t real_free, real_total;
    CUdevice ordinal;
    struct device *device;
    CUresult result = cuda()->cuMemGetInfo_v2(&real_free, &real_total);
    if (!result) result = cuda()->cuCtxGetDevice(&ordinal);
    if (!result) result = device_find(ordinal, &device);
    if (result) return result;

    // The runtime may have made this context by a private route, in which case it is news to us.
    if (!device->admitted) device_admit(device, "cuMemGetInfo", 0);
    struct view view = {real_total, real_free};
    view = device->admitted ? view_of_admitted(device, view) : view_of(device->uuid, view);
    if (free) *free = view.free;
    if (total) *total = view.total;
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *total, CUdevice ordinal) {
    CUresult result = cuda()->cuDeviceTotalMem_v2(total, ordinal);
    struct device *device;
    if (result || !keeping_books() || (result = device_find(ordinal, &device))) return result;
    const struct header *header = &member.hold.file->header;
    int index = card_index(header, device->uuid);
    *total = index < 0 ? 0 : least_of(*total, header->cards[index].limit);
    return CUDA_SUCCESS;
}

static _Thread_local bool seeing_physical;

// Lets rayquota's own tools, on this thread, read NVML's true figures from inside a quota.
EXPORT void rayquota_see_physical(bool on) { seeing_physical = on; }

// Returns whether `view` was narrowed.
static bool narrow_for_nvml(nvmlDevice_t handle, struct view *view) {
    char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
    if (seeing_physical || !keeping_books()) return false;
    if (nvml()->nvmlDeviceGetUUID(handle, uuid, sizeof uuid) != NVML_SUCCESS) return false;
    uint64_t physical = view->total;
    *view = view_of(uuid, *view);
    return view->total != physical;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t handle, nvmlMemory_t *memory) {
    nvmlReturn_t result = nvml()->nvmlDeviceGetMemoryInfo(handle, memory);
    if (result != NVML_SUCCESS) return result;
    struct view view = {memory->total, memory->free};
    if (narrow_for_nvml(handle, &view))
        *memory = (nvmlMemory_t){view.total, view.free, view.total - view.free};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t handle, nvmlMemory_v2_t *memory) {
    nvmlReturn_t result = nvml()->nvmlDeviceGetMemoryInfo_v2(handle, memory);
    if (result != NVML_SUCCESS) return result;
    struct view view = {memory->total, memory->free};
    if (narrow_for_nvml(handle, &view))
        *memory =
            (nvmlMemory_v2_t){memory->version, view.total, 0, view.free, view.total - view.free};
    return NVML_SUCCESS;
}
