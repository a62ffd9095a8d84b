// Arrays and mipmapped arrays, and the VMM memory that may be mapped into them.
#include <stdlib.h>

#include "hooks/hooks.h"

struct binding {
    CUarrayMapInfo region;
    struct backing *backing;
    struct binding *next;
};

struct array {
    uint64_t bytes;
    struct binding *bindings;
};

static PER_PROCESS struct table arrays;

// Sizing

static uint64_t estimate(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    bool narrow =
        shape->Format == CU_AD_FORMAT_UNSIGNED_INT8 || shape->Format == CU_AD_FORMAT_SIGNED_INT8;
    bool half = shape->Format == CU_AD_FORMAT_UNSIGNED_INT16 ||
                shape->Format == CU_AD_FORMAT_SIGNED_INT16 || shape->Format == CU_AD_FORMAT_HALF;
    uint64_t row = round_up(times(shape->Width, shape->NumChannels * (narrow ? 1
                                                                      : half ? 2
                                                                             : 4)),
                            512);
    uint64_t bytes = times(times(row, most_of(shape->Height, 1)), most_of(shape->Depth, 1));
    return levels > 1 ? plus(bytes, shape->Height ? bytes / 3 : bytes) : bytes;
}

// The driver gives the size only of an array whose memory is deferred, and such an array takes
// none. So we create a deferred twin and ask about that. `levels` is 0 for a plain array.
static uint64_t size_of(CUDA_ARRAY3D_DESCRIPTOR shape, unsigned levels, CUdevice ordinal) {
    if (shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) return 0;
    shape.Flags |= CUDA_ARRAY3D_DEFERRED_MAPPING;
    CUDA_ARRAY_MEMORY_REQUIREMENTS needs = {0};
    CUarray plain;
    CUmipmappedArray mipmapped;
    if (!levels && cuda()->cuArray3DCreate_v2(&plain, &shape) == CUDA_SUCCESS) {
        cuda()->cuArrayGetMemoryRequirements(&needs, plain, ordinal);
        cuda()->cuArrayDestroy(plain);
    }
    if (levels && cuda()->cuMipmappedArrayCreate(&mipmapped, &shape, levels) == CUDA_SUCCESS) {
        cuda()->cuMipmappedArrayGetMemoryRequirements(&needs, mipmapped, ordinal);
        cuda()->cuMipmappedArrayDestroy(mipmapped);
    }
    return needs.size ? needs.size : estimate(&shape, levels);
}

// Creating and destroying

static void drop(struct record record) {
    struct array *array = record.object;
    device_refund(&devices[record.ordinal], array->bytes);
    for (struct binding *binding; (binding = array->bindings); free(binding)) {
        array->bindings = binding->next;
        backing_drop(binding->backing);
    }
    free(array);
}

void arrays_drop_owned(struct owner owner) {
    EACH_RECORD (place, arrays)
        while (place->key && owned_by(place, owner)) drop(table_take(&arrays, place->key));
}

static CUresult reserve(struct claim *claim, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                        unsigned levels) {
    CUresult result = claim_open(claim, ON_CURRENT_DEVICE);
    if (result) return result;
    claim->requested = size_of(*shape, levels, claim->device->ordinal);
    if ((result = claim_reserve(claim, claim->requested))) return result;
    claim->context = calloc(1, sizeof(struct array));
    return claim->context ? CUDA_SUCCESS : claim_fail(claim, CUDA_ERROR_OUT_OF_MEMORY);
}

static CUresult settle(struct claim *claim, CUresult result, void *handle) {
    struct array *array = claim->context;
    if (result) {
        free(array);
        return claim_fail(claim, result);
    }
    array->bytes = claim->requested;
    struct record record = {(uintptr_t)handle, .object = array, .ordinal = claim->device->ordinal};
    CUcontext context = current_created_context();
    lock();
    record.owner = owner_number(claim->device, context);
    struct record stale = table_put(&arrays, record);
    if (stale.key) drop(stale);
    claim_settle(claim, array->bytes);
    unlock();
    return CUDA_SUCCESS;
}

CUresult cuArrayCreate_v2(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *flat) {
    if (!flat || unlimited()) return cuda()->cuArrayCreate_v2(array, flat);
    CUDA_ARRAY3D_DESCRIPTOR shape = {flat->Width,  flat->Height,      0,
                                     flat->Format, flat->NumChannels, 0};
    struct claim claim = {.call = "cuArrayCreate"};
    CUresult result = reserve(&claim, &shape, 0);
    if (result) return result;
    result = cuda()->cuArrayCreate_v2(array, flat);
    return settle(&claim, result, result ? NULL : *array);
}

CUresult cuArray3DCreate_v2(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    if (!shape || unlimited()) return cuda()->cuArray3DCreate_v2(array, shape);
    struct claim claim = {.call = "cuArray3DCreate"};
    CUresult result = reserve(&claim, shape, 0);
    if (result) return result;
    result = cuda()->cuArray3DCreate_v2(array, shape);
    return settle(&claim, result, result ? NULL : *array);
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                                unsigned levels) {
    if (!shape || unlimited()) return cuda()->cuMipmappedArrayCreate(array, shape, levels);
    struct claim claim = {.call = "cuMipmappedArrayCreate"};
    CUresult result = reserve(&claim, shape, levels ? levels : 1);
    if (result) return result;
    result = cuda()->cuMipmappedArrayCreate(array, shape, levels);
    return settle(&claim, result, result ? NULL : *array);
}

static struct record begin_destroy(void *handle) {
    if (!keeping_books()) return (struct record){0};
    lock();
    struct record record = table_take(&arrays, (uintptr_t)handle);
    if (record.key) devices[record.ordinal].busy++;
    unlock();
    return record;
}

static CUresult end_destroy(struct record record, CUresult result) {
    if (!record.key) return result;
    lock();
    devices[record.ordinal].busy--;
    if (result)
        table_put(&arrays, record);
    else
        drop(record);
    unlock();
    return result;
}

CUresult cuArrayDestroy(CUarray array) {
    struct record record = begin_destroy(array);
    return end_destroy(record, cuda()->cuArrayDestroy(array));
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) {
    struct record record = begin_destroy(array);
    return end_destroy(record, cuda()->cuMipmappedArrayDestroy(array));
}

// Mapping VMM memory into an array

static bool spans(uint64_t start, uint64_t length, uint64_t inner_start, uint64_t inner_length) {
    return start <= inner_start && inner_start + inner_length <= start + length;
}

static bool covers(const CUarrayMapInfo *outer, const CUarrayMapInfo *inner) {
    if (outer->subresourceType != inner->subresourceType) return false;
    if (outer->subresourceType == CU_ARRAY_SPARSE_SUBRESOURCE_TYPE_MIPTAIL) {
        __auto_type a = outer->subresource.miptail;
        __auto_type b = inner->subresource.miptail;
        return a.layer == b.layer && spans(a.offset, a.size, b.offset, b.size);
    }
    __auto_type a = outer->subresource.sparseLevel;
    __auto_type b = inner->subresource.sparseLevel;
    return a.level == b.level && a.layer == b.layer &&
           spans(a.offsetX, a.extentWidth, b.offsetX, b.extentWidth) &&
           spans(a.offsetY, a.extentHeight, b.offsetY, b.extentHeight) &&
           spans(a.offsetZ, a.extentDepth, b.offsetZ, b.extentDepth);
}

// A binding lasts until one later operation covers all of it, or the array is destroyed.
static void rebind(const CUarrayMapInfo *operation) {
    struct record *record = table_find(&arrays, (uintptr_t)operation->resource.array);
    if (!record) return;
    struct array *array = record->object;
    struct backing *backing = operation->memOperationType == CU_MEM_OPERATION_TYPE_MAP
                                  ? backing_hold(operation->memHandle.memHandle)
                                  : NULL;
    for (struct binding **link = &array->bindings, *old; (old = *link);) {
        if (!covers(operation, &old->region)) {
            link = &old->next;
            continue;
        }
        *link = old->next;
        backing_drop(old->backing);
        free(old);
    }
    struct binding *binding = backing ? malloc(sizeof *binding) : NULL;
    if (!binding) return;
    *binding = (struct binding){*operation, backing, array->bindings};
    array->bindings = binding;
}

static CUresult mapped(CUresult result, const CUarrayMapInfo *operations, unsigned count) {
    if (result || !keeping_books()) return result;
    lock();
    for (unsigned i = 0; i < count; i++) rebind(&operations[i]);
    unlock();
    return CUDA_SUCCESS;
}

CUresult cuMemMapArrayAsync(CUarrayMapInfo *operations, unsigned count, CUstream stream) {
    return mapped(cuda()->cuMemMapArrayAsync(operations, count, stream), operations, count);
}

CUresult cuMemMapArrayAsync_ptsz(CUarrayMapInfo *operations, unsigned count, CUstream stream) {
    return mapped(cuda()->cuMemMapArrayAsync_ptsz(operations, count, stream), operations, count);
}
