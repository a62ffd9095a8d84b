// Memory that the driver takes unasked: contexts, modules and local memory.
//
// It is NVML's figure for this process, less what we have tracked. In a container, NVML may list
// the host's PIDs, and a stranger's may equal ours. So an entry counts as ours only if it was
// absent before our first context and present after it. Otherwise each context is estimated.
#include <stdlib.h>

#include "device.h"
#include "hooks/hooks.h"

// Routine measurements take at most a thousandth of the program's time.
enum { REST_FACTOR = 1000 };
#define SHORTEST_REST (20 * MILLISECOND)
#define LONGEST_REST (5000 * MILLISECOND)

bool nvml_handle(const char *uuid, nvmlDevice_t *handle) {
    nvmlReturn_t result = nvml()->nvmlDeviceGetHandleByUUID(uuid, handle);
    // We hold a reference of our own, so that the program's nvmlShutdown can't pull NVML away.
    static PER_PROCESS _Atomic bool started;
    if (!atomic_exchange(&started, true) || result == NVML_ERROR_UNINITIALIZED) {
        nvml()->nvmlInit_v2();
        result = nvml()->nvmlDeviceGetHandleByUUID(uuid, handle);
    }
    return result == NVML_SUCCESS;
}

// How many of the card's processes have our PID, or -1 if NVML won't say.
static int entries_with_our_pid(const struct device *device, uint64_t *bytes) {
    nvmlDevice_t handle;
    if (!nvml_handle(device->uuid, &handle)) return -1;
    unsigned count = 32;
    nvmlProcessInfo_t *list = NULL;
    nvmlReturn_t result = NVML_ERROR_INSUFFICIENT_SIZE;
    for (int tries = 0; tries < 8 && result == NVML_ERROR_INSUFFICIENT_SIZE; tries++) {
        free(list);
        if (!(list = calloc(count *= 2, sizeof *list))) return -1;
        result = nvml()->nvmlDeviceGetComputeRunningProcesses_v3(handle, &count, list);
    }
    int found = result == NVML_SUCCESS ? 0 : -1;
    for (unsigned i = 0, pid = (unsigned)getpid(); found >= 0 && i < count; i++) {
        if (list[i].pid != pid) continue;
        *bytes = list[i].usedGpuMemory;
        found++;
    }
    free(list);
    return found;
}

void overhead_prepare(struct device *device) {
    uint64_t bytes;
    bool stranger = !primary_is_active(device->ordinal) && entries_with_our_pid(device, &bytes) > 0;
    enum identity untested = UNTESTED;
    atomic_compare_exchange_strong(&device->identity, &untested, stranger ? UNLISTED : LISTED);
}

static void set_overhead(struct device *device, uint64_t bytes, bool estimated) {
    struct share *share = device->share;
    uint32_t bit = UINT32_C(1) << device->index;
    member.hold.slot->estimated = (member.hold.slot->estimated & ~bit) | (estimated ? bit : 0);
    if (bytes > share->overhead) device_charge(device, bytes - share->overhead);
    if (bytes < share->overhead) device_refund(device, share->overhead - bytes);
    share->overhead = bytes;
}

// The last figure stands until a context comes or goes. Each is then taken to cost what the first
// did when it was new.
static uint64_t expect(struct device *device, unsigned contexts, uint64_t at_least) {
    unsigned before = device->contexts_measured;
    device->contexts_measured = contexts;
    if (contexts && !before) device->context_cost = at_least / contexts;
    if (contexts < before) return contexts * device->context_cost;
    return device->share->overhead + (contexts - before) * device->context_cost;
}

// Tracked memory that has gone unseen would otherwise be taken out of the overhead.
static void catch_up(struct device *device) {
    vmm_drop_closed_exports();
    pools_refresh(device);
}

COLD void overhead_measure(struct device *device, bool new_context) {
    uint64_t start = nanoseconds(CLOCK_MONOTONIC);
    device->measure_due = start + LONGEST_REST;  // spares other threads the same work

    catch_up(device);
    lock();
    uint64_t tracked = minus(device->share->used, device->share->overhead);
    uint64_t changes = device->changes, closed = device->closed;
    bool quiet = !device->busy;
    unlock();

    uint64_t figure = 0;
    int entries = device->identity == LISTED ? entries_with_our_pid(device, &figure) : 0;
    if (new_context && entries == 0) device->identity = UNLISTED;
    bool measured = entries == 1 && figure != (uint64_t)NVML_VALUE_NOT_AVAILABLE;
    bool primary = primary_is_active(device->ordinal);
    catch_up(device);

    lock();
    unsigned contexts = device->contexts + primary;
    if (measured) {
        // Managed memory and calls in flight may or may not be in NVML's figure. Then it only
        // gives bounds, and the charge moves no further from what we expected than they require.
        quiet = quiet && !device->busy && device->changes == changes;
        uint64_t low = minus(figure, tracked + (device->opened - closed));
        uint64_t high = quiet ? minus(figure + device->managed, tracked) : UINT64_MAX;
        uint64_t expected = quiet ? expect(device, contexts, low) : device->share->overhead;
        set_overhead(device, least_of(most_of(expected, low), high), false);
        device->measured = true;
    } else if (!device->measured || !contexts || new_context) {  // else the last figure stands
        device->measured = false;
        set_overhead(device, times(contexts, member.hold.file->header.context_estimate), contexts);
    }
    unlock();

    uint64_t now = nanoseconds(CLOCK_MONOTONIC), rest = (now - start) * REST_FACTOR;
    device->measure_due = now + least_of(most_of(rest, SHORTEST_REST), LONGEST_REST);
}
