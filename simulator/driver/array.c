/* Arrays and mipmapped arrays. They take memory but hold no contents. */
#include "stream.h"

enum { TILE = 64 << 10, LARGEST_EXTENT = 1 << 17, MAX_LEVELS = 18 };
enum { UNBACKED = CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING };

struct array {
    struct object object; /* of KIND_array or KIND_mipmap */
    struct device *device;
    CUDA_ARRAY3D_DESCRIPTOR shape;
    size_t size;
    struct list bindings;
    bool is_level;
    unsigned level_count;
    struct array *levels[MAX_LEVELS];
};

/* Physical memory that cuMemMapArrayAsync has put behind part of an array. */
struct binding {
    struct link siblings;
    CUarrayMapInfo part;
    struct physical *physical;
};

#define ARRAY(name, handle, kind)                                \
    struct array *name = object_find((uintptr_t)(handle), kind); \
    REQUIRE(name, CUDA_ERROR_INVALID_HANDLE)

/* 0 for the formats that aren't modelled: block-compressed and video. */
static size_t element_size(const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    switch (shape->Format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
    case CU_AD_FORMAT_UNORM_INT8X1 ... CU_AD_FORMAT_UNORM_INT8X4:
    case CU_AD_FORMAT_SNORM_INT8X1 ... CU_AD_FORMAT_SNORM_INT8X4: return shape->NumChannels;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
    case CU_AD_FORMAT_UNORM_INT16X1 ... CU_AD_FORMAT_UNORM_INT16X4:
    case CU_AD_FORMAT_SNORM_INT16X1 ... CU_AD_FORMAT_SNORM_INT16X4: return shape->NumChannels * 2;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT: return shape->NumChannels * 4;
    default: return 0;
    }
}

static bool depth_counts_layers(const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    return shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
}

static size_t halve(size_t extent, unsigned times) { return extent ? MAX(extent >> times, 1) : 0; }

static CUDA_ARRAY3D_DESCRIPTOR level_shape(CUDA_ARRAY3D_DESCRIPTOR shape, unsigned level) {
    shape.Width = halve(shape.Width, level);
    shape.Height = halve(shape.Height, level);
    if (!depth_counts_layers(&shape)) shape.Depth = halve(shape.Depth, level);
    return shape;
}

static size_t bytes_of(CUDA_ARRAY3D_DESCRIPTOR shape) {
    return round_up(shape.Width * element_size(&shape), ALIGNMENT) * MAX(shape.Height, 1) *
           MAX(shape.Depth, 1);
}

static void unbind(struct binding *binding) {
    physical_unmap(binding->physical);
    list_remove(&binding->siblings);
    free(binding);
}

static void release_array(void *itself) {
    struct array *array = itself;
    EACH_LINK (link, &array->bindings) unbind(ITEM(link, binding, siblings));
    for (unsigned level = 0; level < array->level_count; level++)
        if (array->levels[level]) object_delete(array->levels[level]);
    if (!(array->shape.Flags & UNBACKED)) device_give(array->device, array->size);
}

static CUresult create(void *handle, enum kind kind, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                       unsigned levels) {
    ENTER_SLOWLY();
    CURRENT_CONTEXT(context);
    VALID(handle && shape && shape->Width && (shape->Flags & UNBACKED) != UNBACKED);
    VALID(shape->NumChannels == 1 || shape->NumChannels == 2 || shape->NumChannels == 4);
    VALID(shape->Height || !shape->Depth || shape->Flags & CUDA_ARRAY3D_LAYERED);
    VALID(MAX(shape->Width, MAX(shape->Height, shape->Depth)) <= LARGEST_EXTENT);
    REQUIRE(element_size(shape), CUDA_ERROR_NOT_SUPPORTED);
    TRY(capture_check_unsafe_call());

    size_t longest =
        MAX(MAX(shape->Width, shape->Height), depth_counts_layers(shape) ? 0 : shape->Depth);
    size_t size = bytes_of(*shape);
    unsigned count = 1;
    for (; count < levels && longest >> count; count++)
        size += bytes_of(level_shape(*shape, count));
    size = round_up(size, TILE);
    if (!(shape->Flags & UNBACKED)) TRY(device_take(context->device, size));

    struct array *array = object_new(kind, sizeof *array);
    array->device = context->device;
    array->shape = *shape;
    array->size = size;
    array->level_count = count;
    context_own(memory_owner(context), array, release_array);
    memcpy(handle, &array, sizeof array);
    return CUDA_SUCCESS;
}

CUresult cuArray3DCreate_v2(CUarray *handle, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    return create(handle, KIND_array, shape, 1);
}

CUresult cuArrayCreate_v2(CUarray *handle, const CUDA_ARRAY_DESCRIPTOR *shape) {
    VALID(shape);
    return cuArray3DCreate_v2(handle,
                              &(CUDA_ARRAY3D_DESCRIPTOR){.Width = shape->Width,
                                                         .Height = shape->Height,
                                                         .Format = shape->Format,
                                                         .NumChannels = shape->NumChannels});
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *handle, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                                unsigned levels) {
    return create(handle, KIND_mipmap, shape, levels);
}

static CUresult destroy(void *handle, enum kind kind) {
    ENTER();
    ARRAY(array, handle, kind);
    VALID(!array->is_level);
    object_delete(array);
    return CUDA_SUCCESS;
}

CUresult cuArrayDestroy(CUarray handle) { return destroy(handle, KIND_array); }
CUresult cuMipmappedArrayDestroy(CUmipmappedArray handle) { return destroy(handle, KIND_mipmap); }

CUresult cuMipmappedArrayGetLevel(CUarray *handle, CUmipmappedArray mipmap_handle, unsigned level) {
    ENTER();
    ARRAY(mipmap, mipmap_handle, KIND_mipmap);
    VALID(handle && level < mipmap->level_count);
    if (!mipmap->levels[level]) {
        struct array *array = mipmap->levels[level] = NEW(array);
        array->device = mipmap->device;
        array->shape = level_shape(mipmap->shape, level);
        array->is_level = true;
    }
    ANSWER(handle, (CUarray)mipmap->levels[level]);
}

CUresult cuArray3DGetDescriptor_v2(CUDA_ARRAY3D_DESCRIPTOR *shape, CUarray handle) {
    ENTER();
    ARRAY(array, handle, KIND_array);
    VALID(shape);
    ANSWER(shape, array->shape);
}

CUresult cuArrayGetDescriptor_v2(CUDA_ARRAY_DESCRIPTOR *flat, CUarray handle) {
    CUDA_ARRAY3D_DESCRIPTOR shape;
    TRY(cuArray3DGetDescriptor_v2(&shape, handle));
    VALID(flat && !shape.Depth);
    ANSWER(flat,
           ((CUDA_ARRAY_DESCRIPTOR){shape.Width, shape.Height, shape.Format, shape.NumChannels}));
}

static CUresult get_requirements(CUDA_ARRAY_MEMORY_REQUIREMENTS *needs, void *handle,
                                 enum kind kind, CUdevice ordinal) {
    ENTER();
    ARRAY(array, handle, kind);
    DEVICE(device, ordinal);
    VALID(needs && !array->is_level && array->shape.Flags & CUDA_ARRAY3D_DEFERRED_MAPPING);
    ANSWER(needs, ((CUDA_ARRAY_MEMORY_REQUIREMENTS){.size = array->size, .alignment = TILE}));
}

CUresult cuArrayGetMemoryRequirements(CUDA_ARRAY_MEMORY_REQUIREMENTS *needs, CUarray array,
                                      CUdevice ordinal) {
    return get_requirements(needs, array, KIND_array, ordinal);
}

CUresult cuMipmappedArrayGetMemoryRequirements(CUDA_ARRAY_MEMORY_REQUIREMENTS *needs,
                                               CUmipmappedArray mipmap, CUdevice ordinal) {
    return get_requirements(needs, mipmap, KIND_mipmap, ordinal);
}

/* Mapping */

#define SPANS(outer, inner, start, length) \
    (outer.start <= inner.start && inner.start + inner.length <= outer.start + outer.length)

static bool covers(const CUarrayMapInfo *outer, const CUarrayMapInfo *inner) {
    __auto_type a = outer->subresource;
    __auto_type b = inner->subresource;
    if (outer->subresourceType != inner->subresourceType) return false;
    if (outer->subresourceType == CU_ARRAY_SPARSE_SUBRESOURCE_TYPE_MIPTAIL)
        return a.miptail.layer == b.miptail.layer && SPANS(a.miptail, b.miptail, offset, size);
    return a.sparseLevel.level == b.sparseLevel.level &&
           a.sparseLevel.layer == b.sparseLevel.layer &&
           SPANS(a.sparseLevel, b.sparseLevel, offsetX, extentWidth) &&
           SPANS(a.sparseLevel, b.sparseLevel, offsetY, extentHeight) &&
           SPANS(a.sparseLevel, b.sparseLevel, offsetZ, extentDepth);
}

static CUresult map_part(const CUarrayMapInfo *part) {
    bool mipmapped = part->resourceType == CU_RESOURCE_TYPE_MIPMAPPED_ARRAY;
    ARRAY(array, part->resource.array, mipmapped ? KIND_mipmap : KIND_array);
    VALID(array->shape.Flags & UNBACKED && !array->is_level);
    bool whole = array->shape.Flags & CUDA_ARRAY3D_DEFERRED_MAPPING;

    struct binding *binding = NULL;
    if (part->memOperationType == CU_MEM_OPERATION_TYPE_MAP) {
        OBJECT(physical, physical, part->memHandle.memHandle, CUDA_ERROR_INVALID_VALUE);
        VALID(physical->handles && physical->device == array->device);
        VALID(physical->properties.allocFlags.usage & CU_MEM_CREATE_USAGE_TILE_POOL);
        VALID(part->offset < physical->size &&
              (!whole || array->size <= physical->size - part->offset));
        binding = allocate(sizeof *binding);
        *binding = (struct binding){.part = *part, .physical = physical};
        physical->mappings++;
    }
    EACH_LINK (link, &array->bindings)
        if (whole || covers(part, &ITEM(link, binding, siblings)->part))
            unbind(ITEM(link, binding, siblings));
    if (binding) list_add(&array->bindings, &binding->siblings);
    return CUDA_SUCCESS;
}

CUresult cuMemMapArrayAsync(CUarrayMapInfo *parts, unsigned count, CUstream handle) {
    ENTER();
    USABLE_STREAM(stream, handle);
    REQUIRE(!stream->capture, capture_refuse(stream->capture));
    VALID(parts || !count);
    for (unsigned i = 0; i < count; i++) TRY(map_part(&parts[i]));
    return CUDA_SUCCESS;
}
