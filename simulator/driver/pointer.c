/* What an address belongs to, and host memory that the program registered. */
#include "driver.h"

struct range {
    CUdeviceptr start;
    size_t size;
    enum use use;
    struct device *device;
    struct context *context;
    struct pool *pool;
    uint64_t id;
};

struct registration {
    struct link siblings;
    struct range range;
};

static struct list registrations;

static struct registration *registration_over(CUdeviceptr start, size_t size) {
    EACH_LINK (link, &registrations) {
        struct registration *found = ITEM(link, registration, siblings);
        if (start < found->range.start + found->range.size && found->range.start < start + size)
            return found;
    }
    return NULL;
}

/* Its use is USE_NONE if CUDA doesn't know the address. */
static struct range range_around(CUdeviceptr address) {
    struct block *block = block_around(address);
    if (!block) {
        struct registration *registration = registration_over(address, 1);
        return registration ? registration->range : (struct range){0};
    }
    if (block->use == USE_RESERVED) {
        struct mapping *mapping = mapping_around(address);
        return mapping ? (struct range){mapping->address, mapping->size, USE_RESERVED,
                                        mapping->physical->device, .id = block->id}
                       : (struct range){0};
    }
    if (block->use == USE_GRAPH && !graph_memory_is_live(block)) return (struct range){0};
    return (struct range){block->address, block->requested,
                          block->use,     block->device,
                          block->context, block->use == USE_POOL ? block->pool : NULL,
                          block->id};
}

static CUresult get_attribute(void *value, CUpointer_attribute attribute, CUdeviceptr address,
                              struct range range) {
    VALID(value);
    bool known = range.use != USE_NONE, on_host = range.use == USE_HOST || !range.device;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: ANSWER((void **)value, range.context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        ANSWER((unsigned *)value, !known ? 0 : on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: ANSWER((CUdeviceptr *)value, known ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        ANSWER((void **)value, on_host || range.use == USE_MANAGED ? (void *)address : NULL);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: ANSWER((unsigned long long *)value, range.id);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: ANSWER((unsigned *)value, range.use == USE_MANAGED);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        ANSWER((int *)value, range.device ? range.device->ordinal : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        ANSWER((unsigned *)value, range.use == USE_LINEAR);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        ANSWER((CUdeviceptr *)value,
               range.use == USE_RESERVED ? block_around(address)->address : range.start);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        ANSWER((size_t *)value,
               range.use == USE_RESERVED ? block_around(address)->requested : range.size);
    case CU_POINTER_ATTRIBUTE_MAPPED: ANSWER((unsigned *)value, known);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: ANSWER((void **)value, range.pool);
    default: return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER();
    struct range range = range_around(address);
    VALID(range.use != USE_NONE);
    return get_attribute(value, attribute, address, range);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address) {
    ENTER();
    VALID(attributes && values);
    struct range range = range_around(address);
    for (unsigned i = 0; i < count; i++)
        TRY(get_attribute(values[i], attributes[i], address, range));
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
    ENTER();
    struct range range = range_around(address);
    REQUIRE(range.use != USE_NONE, CUDA_ERROR_NOT_FOUND);
    if (start) *start = range.start;
    if (size) *size = range.size;
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *address, void *pointer, unsigned flags) {
    ENTER();
    VALID(address && flags == 0 && range_around((CUdeviceptr)pointer).use == USE_HOST);
    ANSWER(address, (CUdeviceptr)pointer);
}

CUresult cuMemHostRegister_v2(void *pointer, size_t size, unsigned flags) {
    ENTER();
    CURRENT_CONTEXT(context);
    CUdeviceptr start = (CUdeviceptr)pointer;
    VALID(start && size);
    REQUIRE(!registration_over(start, size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    struct registration *registration = allocate(sizeof *registration);
    registration->range =
        (struct range){start, size, USE_HOST, context->device, context, .id = new_id()};
    list_add(&registrations, &registration->siblings);
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *pointer) {
    ENTER();
    struct registration *registration = registration_over((CUdeviceptr)pointer, 1);
    REQUIRE(registration && registration->range.start == (CUdeviceptr)pointer,
            CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    list_remove(&registration->siblings);
    free(registration);
    return CUDA_SUCCESS;
}
