/* libnvidia-ml.so.1: the cards' identity, memory and processes. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#pragma GCC visibility push(default)
#include <nvml.h>
#pragma GCC visibility pop

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "books/books.h"

struct nvmlDevice_st {
    int card;
    bool slice;
};

static struct books *books;
static const struct machine *machine;
static struct nvmlDevice_st handles[2][MAX_CARDS]; /* the cards, then their MIG slices */
static atomic_int users;

#define REQUIRE(condition, error)       \
    do {                                \
        if (!(condition)) return error; \
    } while (0)

#define ENTER(arguments_are_valid)                \
    REQUIRE(users > 0, NVML_ERROR_UNINITIALIZED); \
    REQUIRE(arguments_are_valid, NVML_ERROR_INVALID_ARGUMENT)

#define ANSWER(output, value) return *(output) = (value), NVML_SUCCESS

static bool is_device(nvmlDevice_t device) {
    return (uintptr_t)device - (uintptr_t)handles < sizeof handles;
}

static nvmlReturn_t copy_text(char *buffer, unsigned size, const char *text) {
    REQUIRE(strlen(text) < size, NVML_ERROR_INSUFFICIENT_SIZE);
    strcpy(buffer, text);
    return NVML_SUCCESS;
}

static void open_books(void) {
    books = books_open(getenv(BOOKS_VARIABLE));
    machine = books ? books_machine(books) : NULL;
    for (int slice = 0; slice < 2; slice++)
        for (int card = 0; card < MAX_CARDS; card++)
            handles[slice][card] = (struct nvmlDevice_st){card, slice};
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_books);
    REQUIRE(books, NVML_ERROR_DRIVER_NOT_LOADED);
    users++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
nvmlReturn_t nvmlInit(void) { return nvmlInitWithFlags(0); }

nvmlReturn_t nvmlShutdown(void) {
    ENTER(true);
    users--;
    return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t error) {
    switch (error) {
#define ERROR(name, description) \
    case name: return description;
#include "nvml_errors.inc"
    }
    return "unknown error";
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length) {
    ENTER(version);
    return copy_text(version, length, machine->driver_version < 13000 ? "535.0.0" : "580.0.0");
}

nvmlReturn_t nvmlSystemGetNVMLVersion(char *version, unsigned length) {
    ENTER(version);
    return copy_text(version, length, machine->driver_version < 13000 ? "12.535.0" : "13.580.0");
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version) {
    ENTER(version);
    ANSWER(version, (int)machine->driver_version);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) {
    return nvmlSystemGetCudaDriverVersion_v2(version);
}

/* Finding a card */

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER(count);
    ANSWER(count, machine->card_count);
}

nvmlReturn_t nvmlDeviceGetCount(unsigned *count) { return nvmlDeviceGetCount_v2(count); }

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    ENTER(device && index < (unsigned)machine->card_count);
    ANSWER(device, &handles[0][index]);
}

nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t *device) {
    return nvmlDeviceGetHandleByIndex_v2(index, device);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
    ENTER(uuid && device);
    for (unsigned slice = 0; slice <= machine->mig; slice++)
        for (int card = 0; card < machine->card_count; card++) {
            char text[UUID_TEXT_SIZE];
            card_uuid_text(&machine->cards[card], slice, text);
            if (strcmp(text, uuid) == 0) ANSWER(device, &handles[slice][card]);
        }
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, nvmlDevice_t *device) {
    ENTER(bus_id && device);
    int card = card_on_bus(machine, bus_id);
    REQUIRE(card >= 0, NVML_ERROR_NOT_FOUND);
    ANSWER(device, &handles[0][card]);
}

/* Describing a card */

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index) {
    ENTER(is_device(device) && index);
    ANSWER(index, device->card);
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *number) {
    return nvmlDeviceGetIndex(device, number);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length) {
    ENTER(is_device(device) && name);
    return copy_text(name, length, machine->cards[device->card].name);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length) {
    ENTER(is_device(device) && uuid);
    char text[UUID_TEXT_SIZE];
    card_uuid_text(&machine->cards[device->card], device->slice, text);
    return copy_text(uuid, length, text);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    ENTER(is_device(device) && pci);
    *pci = (nvmlPciInfo_t){.bus = card_bus(device->card), .pciDeviceId = 0x10de};
    snprintf(pci->busId, sizeof pci->busId, "00000000:%02X:00.0", (uint8_t)pci->bus);
    snprintf(pci->busIdLegacy, sizeof pci->busIdLegacy, "0000:%02X:00.0", (uint8_t)pci->bus);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor) {
    ENTER(is_device(device) && major && minor);
    *major = COMPUTE_MAJOR;
    ANSWER(minor, COMPUTE_MINOR);
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t *mode) {
    ENTER(is_device(device) && mode);
    ANSWER(mode, NVML_COMPUTEMODE_DEFAULT);
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
    ENTER(is_device(device) && rates);
    ANSWER(rates, (nvmlUtilization_t){0});
}

nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t a, nvmlDevice_t b, nvmlGpuP2PCapsIndex_t feature,
                                    nvmlGpuP2PStatus_t *status) {
    ENTER(is_device(a) && is_device(b) && status);
    ANSWER(status, feature == NVML_P2P_CAPS_INDEX_NVLINK ? NVML_P2P_STATUS_NOT_SUPPORTED
                                                         : NVML_P2P_STATUS_OK);
}

/* MIG */

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    ENTER(is_device(device) && !device->slice && current && pending);
    ANSWER(current, *pending = machine->mig);
}

nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t device, unsigned *answer) {
    ENTER(is_device(device) && answer);
    ANSWER(answer, device->slice);
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) {
    ENTER(is_device(device) && count);
    ANSWER(count, machine->mig);
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index,
                                                 nvmlDevice_t *slice) {
    ENTER(is_device(device) && slice);
    REQUIRE(index < machine->mig, NVML_ERROR_NOT_FOUND);
    ANSWER(slice, &handles[1][device->card]);
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t slice,
                                                          nvmlDevice_t *device) {
    ENTER(is_device(slice) && slice->slice && device);
    ANSWER(device, &handles[0][slice->card]);
}

/* Memory and processes */

static nvmlReturn_t read_memory(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    REQUIRE(!machine->integrated, NVML_ERROR_NOT_SUPPORTED);
    REQUIRE(device->slice == machine->mig, NVML_ERROR_NO_PERMISSION);
    memory->reserved = machine->reserve;
    memory->total = machine->cards[device->card].capacity + memory->reserved;
    memory->free = books_free(books, device->card);
    memory->used = memory->total - memory->reserved - memory->free;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    ENTER(is_device(device) && memory);
    REQUIRE(memory->version == nvmlMemory_v2, NVML_ERROR_ARGUMENT_VERSION_MISMATCH);
    return read_memory(device, memory);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    ENTER(is_device(device) && memory);
    nvmlMemory_v2_t v2;
    nvmlReturn_t result = read_memory(device, &v2);
    REQUIRE(result == NVML_SUCCESS, result);
    ANSWER(memory,
           ((nvmlMemory_t){.total = v2.total, .free = v2.free, .used = v2.total - v2.free}));
}

/* The first version's entry is a prefix of the later ones'. */
static nvmlReturn_t list_processes(nvmlDevice_t device, unsigned *count, void *entries,
                                   size_t entry_size) {
    ENTER(is_device(device) && count && (entries || !*count));
    REQUIRE(device->slice == machine->mig, NVML_ERROR_NO_PERMISSION);
    struct usage *list = malloc(MAX_HOLDERS * sizeof *list);
    REQUIRE(list, NVML_ERROR_MEMORY);
    bool host_pids = machine->nvml_pids == PIDS_HOST ||
                     (machine->nvml_pids == PIDS_MIXED && entry_size == sizeof(nvmlProcessInfo_t));
    unsigned instance = device->slice ? 0 : 0xFFFFFFFF, room = *count;

    *count = 0;
    for (int i = 0, found = books_processes(books, device->card, list); i < found; i++) {
        nvmlProcessInfo_t entry = {host_pids ? list[i].host_pid : list[i].pid, list[i].bytes,
                                   instance, instance};
        if (entry.pid && ++*count <= room)
            memcpy((char *)entries + (*count - 1) * entry_size, &entry, entry_size);
    }
    free(list);
    return *count <= room ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

static nvmlReturn_t list_nothing(nvmlDevice_t device, unsigned *count) {
    ENTER(is_device(device) && count);
    ANSWER(count, 0);
}

#define PROCESS_LISTS(version, entry)                                                             \
    nvmlReturn_t nvmlDeviceGetComputeRunningProcesses##version(nvmlDevice_t device,               \
                                                               unsigned *count, entry *list) {    \
        return list_processes(device, count, list, sizeof *list);                                 \
    }                                                                                             \
    nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses##version(nvmlDevice_t device,              \
                                                                unsigned *count, entry *list) {   \
        return list_nothing(device, count);                                                       \
    }                                                                                             \
    nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses##version(nvmlDevice_t device,            \
                                                                  unsigned *count, entry *list) { \
        return list_nothing(device, count);                                                       \
    }

PROCESS_LISTS(, nvmlProcessInfo_v1_t)
PROCESS_LISTS(_v2, nvmlProcessInfo_v2_t)
PROCESS_LISTS(_v3, nvmlProcessInfo_v2_t)
