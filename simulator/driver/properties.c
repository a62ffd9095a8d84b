/* What a card says about itself. */
#include <limits.h>
#include <stdio.h>

#include "driver.h"

#define ATTRIBUTE(name) [CU_DEVICE_ATTRIBUTE_##name]

/* Whatever is missing reads as 0, which for a feature means that it is unsupported. */
static const int attributes[CU_DEVICE_ATTRIBUTE_MAX] = {
    ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR) = COMPUTE_MAJOR,
    ATTRIBUTE(COMPUTE_CAPABILITY_MINOR) = COMPUTE_MINOR,
    ATTRIBUTE(MULTIPROCESSOR_COUNT) = MULTIPROCESSORS,
    ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR) = THREADS_PER_MULTIPROCESSOR,
    ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR) = 32,
    ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR) = 65536,
    ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) = 164 << 10,
    ATTRIBUTE(MAX_THREADS_PER_BLOCK) = 1024,
    ATTRIBUTE(MAX_REGISTERS_PER_BLOCK) = 65536,
    ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK) = 48 << 10,
    ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) = 163 << 10,
    ATTRIBUTE(RESERVED_SHARED_MEMORY_PER_BLOCK) = 1 << 10,
    ATTRIBUTE(MAX_BLOCK_DIM_X) = 1024,
    ATTRIBUTE(MAX_BLOCK_DIM_Y) = 1024,
    ATTRIBUTE(MAX_BLOCK_DIM_Z) = 64,
    ATTRIBUTE(MAX_GRID_DIM_X) = INT_MAX,
    ATTRIBUTE(MAX_GRID_DIM_Y) = 65535,
    ATTRIBUTE(MAX_GRID_DIM_Z) = 65535,
    ATTRIBUTE(WARP_SIZE) = 32,
    ATTRIBUTE(TOTAL_CONSTANT_MEMORY) = 64 << 10,
    ATTRIBUTE(L2_CACHE_SIZE) = 40 << 20,
    ATTRIBUTE(CLOCK_RATE) = 1410000,
    ATTRIBUTE(MEMORY_CLOCK_RATE) = 1215000,
    ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH) = 5120,
    ATTRIBUTE(MAX_PITCH) = INT_MAX,
    ATTRIBUTE(TEXTURE_ALIGNMENT) = ALIGNMENT,
    ATTRIBUTE(SURFACE_ALIGNMENT) = ALIGNMENT,
    ATTRIBUTE(TEXTURE_PITCH_ALIGNMENT) = 32,
    ATTRIBUTE(MAXIMUM_TEXTURE1D_WIDTH) = 131072,
    ATTRIBUTE(MAXIMUM_TEXTURE2D_WIDTH) = 131072,
    ATTRIBUTE(MAXIMUM_TEXTURE2D_HEIGHT) = 65536,
    ATTRIBUTE(MAXIMUM_TEXTURE3D_WIDTH) = 16384,
    ATTRIBUTE(MAXIMUM_TEXTURE3D_HEIGHT) = 16384,
    ATTRIBUTE(MAXIMUM_TEXTURE3D_DEPTH) = 16384,
    ATTRIBUTE(ASYNC_ENGINE_COUNT) = 3,
    ATTRIBUTE(NUMA_ID) = -1,
    ATTRIBUTE(CAN_MAP_HOST_MEMORY) = true,
    ATTRIBUTE(CONCURRENT_KERNELS) = true,
    ATTRIBUTE(CONCURRENT_MANAGED_ACCESS) = true,
    ATTRIBUTE(COOPERATIVE_LAUNCH) = true,
    ATTRIBUTE(DEFERRED_MAPPING_CUDA_ARRAY_SUPPORTED) = true,
    ATTRIBUTE(GPU_OVERLAP) = true,
    ATTRIBUTE(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) = true,
    ATTRIBUTE(HOST_MEMORY_POOLS_SUPPORTED) = true,
    ATTRIBUTE(HOST_NUMA_MEMORY_POOLS_SUPPORTED) = true,
    ATTRIBUTE(HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) = true,
    ATTRIBUTE(HOST_REGISTER_SUPPORTED) = true,
    ATTRIBUTE(HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) = true,
    ATTRIBUTE(IPC_EVENT_SUPPORTED) = true,
    ATTRIBUTE(MANAGED_MEMORY) = true,
    ATTRIBUTE(MEMORY_POOLS_SUPPORTED) = true,
    ATTRIBUTE(SPARSE_CUDA_ARRAY_SUPPORTED) = true,
    ATTRIBUTE(STREAM_PRIORITIES_SUPPORTED) = true,
    ATTRIBUTE(UNIFIED_ADDRESSING) = true,
    ATTRIBUTE(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) = true,
};

#define CARD(name, ordinal)  \
    READY();                 \
    DEVICE(device, ordinal); \
    const struct card *name = &machine->cards[device->card]

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice ordinal) {
    READY();
    DEVICE(device, ordinal);
    VALID(value && attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX);
    if (attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) ANSWER(value, card_bus(device->card));
    if (attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED) ANSWER(value, machine->integrated);
    ANSWER(value, attributes[attribute]);
}

CUresult cuDeviceComputeCapability(int *major, int *minor, CUdevice ordinal) {
    TRY(cuDeviceGetAttribute(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, ordinal));
    return cuDeviceGetAttribute(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, ordinal);
}

CUresult cuDeviceGetName(char *name, int length, CUdevice ordinal) {
    CARD(card, ordinal);
    VALID(name && length > 0);
    snprintf(name, length, "%s%s", card->name, machine->mig ? " MIG 1g" : "");
    return CUDA_SUCCESS;
}

static CUresult get_uuid(CUuuid *uuid, CUdevice ordinal, bool of_slice) {
    CARD(card, ordinal);
    VALID(uuid);
    card_uuid(card, of_slice && machine->mig, (unsigned char *)uuid->bytes);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice ordinal) { return get_uuid(uuid, ordinal, false); }
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice ordinal) {
    return get_uuid(uuid, ordinal, true);
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice ordinal) {
    CARD(card, ordinal);
    VALID(bytes);
    ANSWER(bytes, card->capacity);
}

CUresult cuDeviceGetPCIBusId(char *bus_id, int length, CUdevice ordinal) {
    READY();
    DEVICE(device, ordinal);
    VALID(bus_id && length > 0);
    snprintf(bus_id, length, "0000:%02X:00.0", card_bus(device->card));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetByPCIBusId(CUdevice *ordinal, const char *bus_id) {
    READY();
    VALID(ordinal && bus_id);
    struct device *device = device_on_card(card_on_bus(machine, bus_id));
    REQUIRE(device, CUDA_ERROR_INVALID_DEVICE);
    ANSWER(ordinal, device->ordinal);
}

CUresult cuDeviceCanAccessPeer(int *answer, CUdevice ordinal, CUdevice peer_ordinal) {
    READY();
    DEVICE(device, ordinal);
    DEVICE(peer, peer_ordinal);
    VALID(answer);
    ANSWER(answer, device != peer && !machine->mig);
}
