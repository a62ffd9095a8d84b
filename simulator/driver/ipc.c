/* Legacy IPC. An importer gets addresses and pays nothing; it doesn't see the exporter's bytes. */
#include <sys/random.h>

#include "driver.h"

struct ipc_memory {
    char magic[16];
    uint64_t process, block_id;
    size_t size;
    int card;
};

_Static_assert(sizeof(struct ipc_memory) <= sizeof(CUipcMemHandle), "must fit in a handle");

#define IPC_MAGIC "simulated IPC"

static struct table imports;

static uint64_t this_process(void) {
    static uint64_t token;
    while (!token && getrandom(&token, sizeof token, 0) < 0);
    return token;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    ENTER();
    struct block *block = block_around(address);
    VALID(handle && block && block->use == USE_LINEAR);
    struct ipc_memory memory = {IPC_MAGIC, this_process(), block->id, block->requested,
                                block->device->card};
    *handle = (CUipcMemHandle){0};
    memcpy(handle, &memory, offsetof(struct ipc_memory, card) + sizeof memory.card);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    ENTER();
    CURRENT_CONTEXT(context);
    struct ipc_memory memory;
    memcpy(&memory, &handle, sizeof memory);
    VALID(address && memcmp(memory.magic, IPC_MAGIC, sizeof IPC_MAGIC) == 0);
    REQUIRE(memory.process != this_process(), CUDA_ERROR_INVALID_CONTEXT);

    uint64_t key = memory.process + memory.block_id + (context->id << 40);
    struct block *block = table_find(&imports, key);
    if (!block) {
        block = block_alone(memory.size, USE_IPC);
        REQUIRE(block, CUDA_ERROR_OUT_OF_MEMORY);
        struct device *owner = device_on_card(memory.card);
        block->device = owner ? owner : context->device;
        block->context = memory_owner(context);
        block->import.key = key;
        block->import.opens = 0;
        list_add(&block->context->blocks, &block->siblings);
        table_add(&imports, key, block);
    }
    block->import.opens++;
    ANSWER(address, block->address);
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    return cuIpcOpenMemHandle_v2(address, handle, flags);
}

void ipc_forget(struct block *block) {
    table_remove(&imports, block->import.key);
    block_delete(block);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER();
    struct block *block = block_at(address);
    VALID(block && block->use == USE_IPC);
    if (--block->import.opens == 0) ipc_forget(block);
    return CUDA_SUCCESS;
}

/* Every event is always complete, so a shared one needs nothing from its exporter. */

CUresult cuIpcGetEventHandle(CUipcEventHandle *handle, CUevent event) {
    VALID(handle);
    TRY(cuEventQuery(event));
    ANSWER(handle, (CUipcEventHandle){IPC_MAGIC});
}

CUresult cuIpcOpenEventHandle(CUevent *event, CUipcEventHandle handle) {
    VALID(memcmp(&handle, IPC_MAGIC, sizeof IPC_MAGIC) == 0);
    return cuEventCreate(event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
}
