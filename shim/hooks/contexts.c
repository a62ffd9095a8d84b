// Contexts. Each costs memory that can be known only afterwards, and takes its linear memory
// and arrays with it when it goes. VMM and pool memory survive it.
//
// An allocation's owner number is odd for a context that the program created, and even for a
// card's primary one. The primary's number rises before each call that might end it, so what
// another thread allocates after bringing it back is not dropped with the old.
#include "hooks/hooks.h"

// Created contexts, with `bytes` counting their attachments; and green ones, for their card.
static PER_PROCESS struct table created, green;
static PER_PROCESS _Atomic uint32_t ever_created;

bool primary_is_active(CUdevice ordinal) {
    int active = 0;
    cuda()->cuDevicePrimaryCtxGetState(ordinal, &(unsigned){0}, &active);
    return active;
}

CUcontext current_created_context(void) {
    CUcontext context = NULL;
    if (ever_created) cuda()->cuCtxGetCurrent(&context);
    return context;
}

uint32_t owner_number(const struct device *device, CUcontext context) {
    struct record *record = context ? table_find(&created, (uintptr_t)context) : NULL;
    return record ? record->owner : device->primary;
}

bool owned_by(const struct record *record, struct owner owner) {
    if (record->ordinal != owner.ordinal) return false;
    if (owner.number % 2) return record->owner == owner.number;
    return record->owner % 2 == 0 && record->owner <= owner.number;
}

// Creating

static uint64_t excess(struct device *device) {
    lock();
    uint64_t bytes = device_shortfall(device, 0);
    unlock();
    return bytes;
}

// A context's cost can't be reserved. But a quota that is already over gets no more of them.
static CUresult begin_create(struct claim *claim, CUdevice ordinal, bool is_new) {
    CUresult result = claim_open(claim, ordinal < 0 ? MAX_DEVICES : ordinal);
    if (result || !is_new) return result;
    struct device *device = claim->device;
    if (excess(device)) device_refresh(device);
    if (excess(device)) pools_trim(device, excess(device), NULL);
    return excess(device) ? claim_refuse(claim) : CUDA_SUCCESS;
}

static CUresult end_create(const struct claim *claim, CUresult result) {
    if (result == CUDA_ERROR_OUT_OF_MEMORY) device_refuse(claim->device, BY_CARD, claim->call, 0);
    if (!result) overhead_measure(claim->device, true);
    return result;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice ordinal) {
    if (unlimited()) return cuda()->cuDevicePrimaryCtxRetain(context, ordinal);
    struct claim claim = {.call = "cuDevicePrimaryCtxRetain"};
    bool is_new = !primary_is_active(ordinal);
    CUresult result = begin_create(&claim, ordinal, is_new);
    if (result) return result;
    result = cuda()->cuDevicePrimaryCtxRetain(context, ordinal);
    return is_new ? end_create(&claim, result) : result;
}

// A green context is a share of the primary one, which it retains.
CUresult cuGreenCtxCreate(CUgreenCtx *context, CUdevResourceDesc resources, CUdevice ordinal,
                          unsigned flags) {
    if (unlimited()) return cuda()->cuGreenCtxCreate(context, resources, ordinal, flags);
    struct claim claim = {.call = "cuGreenCtxCreate"};
    CUresult result = begin_create(&claim, ordinal, true);
    if (result) return result;
    if (!(result = cuda()->cuGreenCtxCreate(context, resources, ordinal, flags))) {
        lock();
        table_put(&green, (struct record){(uintptr_t)*context, .ordinal = ordinal});
        unlock();
    }
    return end_create(&claim, result);
}

static void note_created(struct device *device, CUcontext context) {
    lock();
    table_put(&created, (struct record){(uintptr_t)context, .bytes = 1, .ordinal = device->ordinal,
                                        .owner = 2 * ever_created++ + 1});
    device->contexts++;
    unlock();
}

#define CREATE(context, ordinal, form)                                  \
    if (unlimited()) return cuda()->form;                               \
    struct claim claim = {.call = "cuCtxCreate"};                       \
    CUresult result = begin_create(&claim, ordinal, true);              \
    if (result) return result;                                          \
    if (!(result = cuda()->form)) note_created(claim.device, *context); \
    return end_create(&claim, result)

CUresult cuCtxCreate(CUcontext *context, unsigned flags, CUdevice ordinal) {
    CREATE(context, ordinal, cuCtxCreate(context, flags, ordinal));
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice ordinal) {
    CREATE(context, ordinal, cuCtxCreate_v2(context, flags, ordinal));
}

CUresult cuCtxCreate_v3(CUcontext *context, CUexecAffinityParam *affinities, int count,
                        unsigned flags, CUdevice ordinal) {
    CREATE(context, ordinal, cuCtxCreate_v3(context, affinities, count, flags, ordinal));
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned flags,
                        CUdevice ordinal) {
    CREATE(context, ordinal, cuCtxCreate_v4(context, parameters, flags, ordinal));
}

CUresult cuCtxAttach(CUcontext *context, unsigned flags) {
    CUresult result = cuda()->cuCtxAttach(context, flags);
    if (result || !keeping_books()) return result;
    lock();
    struct record *record = table_find(&created, (uintptr_t)*context);
    if (record) record->bytes++;
    unlock();
    return CUDA_SUCCESS;
}

// A larger stack or heap is reserved at once.
CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
    CUresult result = cuda()->cuCtxSetLimit(limit, value);
    if (!result && keeping_books())
        EACH_ADMITTED (device) overhead_measure(device, false);
    return result;
}

// Ending

static void end_teardown(struct owner owner, bool gone) {
    struct device *device = &devices[owner.ordinal];
    lock();
    device->busy--;
    if (gone) {
        device->contexts -= owner.number % 2;
        pointers_drop_owned(owner);
        arrays_drop_owned(owner);
    }
    unlock();
    if (gone) overhead_measure(device, false);
}

static bool begin_primary_teardown(CUdevice ordinal, struct owner *owner) {
    if (!keeping_books() || (unsigned)ordinal >= MAX_DEVICES || !devices[ordinal].admitted)
        return false;
    lock();
    *owner = (struct owner){ordinal, devices[ordinal].primary};
    devices[ordinal].primary += 2;
    devices[ordinal].busy++;
    unlock();
    return true;
}

static CUresult end_primary(CUresult (*call)(CUdevice), CUdevice ordinal, bool reset) {
    struct owner owner;
    if (!begin_primary_teardown(ordinal, &owner)) return call(ordinal);
    CUresult result = call(ordinal);
    end_teardown(owner, !result && (reset || !primary_is_active(ordinal)));
    return result;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice ordinal) {
    return end_primary(cuda()->cuDevicePrimaryCtxRelease, ordinal, false);
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice ordinal) {
    return end_primary(cuda()->cuDevicePrimaryCtxRelease_v2, ordinal, false);
}

CUresult cuDevicePrimaryCtxReset(CUdevice ordinal) {
    return end_primary(cuda()->cuDevicePrimaryCtxReset, ordinal, true);
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice ordinal) {
    return end_primary(cuda()->cuDevicePrimaryCtxReset_v2, ordinal, true);
}

CUresult cuGreenCtxDestroy(CUgreenCtx context) {
    if (!keeping_books()) return cuda()->cuGreenCtxDestroy(context);
    lock();
    struct record record = table_take(&green, (uintptr_t)context);
    unlock();
    struct owner owner;
    bool known = record.key && begin_primary_teardown(record.ordinal, &owner);
    CUresult result = cuda()->cuGreenCtxDestroy(context);
    if (known) end_teardown(owner, !result && !primary_is_active(record.ordinal));
    return result;
}

static CUresult end_created(CUresult (*call)(CUcontext), CUcontext context, bool detach) {
    if (!keeping_books()) return call(context);
    lock();
    struct record record = table_take(&created, (uintptr_t)context), rest = record;
    bool last = !detach || --rest.bytes == 0;
    if (record.key && !last) table_put(&created, rest);
    if (record.key) devices[record.ordinal].busy++;
    unlock();

    CUresult result = call(context);
    if (!record.key) return result;
    if (result) {
        lock();
        table_put(&created, record);
        unlock();
    }
    end_teardown((struct owner){record.ordinal, record.owner}, last && !result);
    return result;
}

CUresult cuCtxDestroy(CUcontext context) {
    return end_created(cuda()->cuCtxDestroy, context, false);
}

CUresult cuCtxDestroy_v2(CUcontext context) {
    return end_created(cuda()->cuCtxDestroy_v2, context, false);
}

CUresult cuCtxDetach(CUcontext context) { return end_created(cuda()->cuCtxDetach, context, true); }
