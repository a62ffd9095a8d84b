/* Start-up, which cards a process sees, and its accounts on them. */
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>

#include "driver.h"

/* Newer than the headers: the low byte of its id is a device, and the next a part of that device.
 */
#define LOCATION_TYPE_LOCALITY_DOMAIN 6

const struct machine *machine;
_Thread_local bool per_thread_stream;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct books *books;
static int holder;
static struct device devices[MAX_CARDS];
static int device_count;
static CUresult start_result;
static bool *_Atomic ready; /* in a page that reads as zero in a forked child */

bool driver_is_ready(void) {
    bool *flag = ready;
    return flag && *flag;
}

void driver_lock(void) { pthread_mutex_lock(&mutex); }
void driver_unlock(void) { pthread_mutex_unlock(&mutex); }

static int card_in_place(long place) {
    const char *order = getenv("CUDA_DEVICE_ORDER");
    bool by_bus = order && strcmp(order, "PCI_BUS_ID") == 0;
    for (int card = 0; card < machine->card_count; card++)
        if ((by_bus ? card : machine->cards[card].cuda_rank) == place) return card;
    return -1;
}

/* The card that an entry of CUDA_VISIBLE_DEVICES names, or -1. */
static int card_named(const char *entry, size_t length) {
    char *end;
    long place = strtol(entry, &end, 10);
    if (end != entry) return card_in_place(place);

    int found = -1, matches = 0;
    for (int card = 0; card < machine->card_count; card++) {
        char uuid[UUID_TEXT_SIZE];
        card_uuid_text(&machine->cards[card], machine->mig && *entry == 'M', uuid);
        if (length > strlen("GPU-") && strncmp(uuid, entry, length) == 0) found = card, matches++;
    }
    return matches == 1 ? found : -1;
}

static void add_device(int card) {
    devices[device_count] = (struct device){.ordinal = device_count, .card = card};
    device_count++;
}

static CUresult find_devices(void) {
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    if (!entry)
        for (int place = 0; place < machine->card_count; place++) add_device(card_in_place(place));
    while (entry && *entry) {
        entry += strspn(entry, " ");
        size_t length = strcspn(entry, ",");
        int card = card_named(entry, length);
        if (card < 0) break;
        REQUIRE(!device_on_card(card), CUDA_ERROR_INVALID_DEVICE);
        add_device(card);
        entry += length + (entry[length] == ',');
    }
    return device_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

static CUresult start(void) {
    books = books_open(getenv(BOOKS_VARIABLE));
    REQUIRE(books, CUDA_ERROR_NO_DEVICE);
    machine = books_machine(books);
    holder = books_join(books);
    REQUIRE(holder != NO_HOLDER, CUDA_ERROR_OPERATING_SYSTEM);
    TRY(find_devices());

    bool *flag = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(flag != MAP_FAILED && madvise(flag, 1, MADV_WIPEONFORK) == 0,
            CUDA_ERROR_OPERATING_SYSTEM);
    *flag = true;
    ready = flag;
    return CUDA_SUCCESS;
}

static void start_once(void) { start_result = start(); }

CUresult cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    VALID(flags == 0);
    pthread_once(&once, start_once);
    TRY(start_result);
    READY();
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    VALID(version);
    ANSWER(version, driver_version);
}

struct device *device_find(CUdevice ordinal) {
    return ordinal >= 0 && ordinal < device_count ? &devices[ordinal] : NULL;
}

struct device *device_on_card(int card) {
    for (int ordinal = 0; ordinal < device_count; ordinal++)
        if (devices[ordinal].card == card) return &devices[ordinal];
    return NULL;
}

CUresult device_at(CUmemLocation location, struct device **device) {
    switch ((int)location.type) {
    case CU_MEM_LOCATION_TYPE_HOST:
    case CU_MEM_LOCATION_TYPE_HOST_NUMA:
    case CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT: ANSWER(device, NULL);
    case LOCATION_TYPE_LOCALITY_DOMAIN:
        VALID(driver_version >= 13000);
        location.id &= 0xff;
        /* fall through */
    case CU_MEM_LOCATION_TYPE_DEVICE:
        *device = device_find(location.id);
        return *device ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult device_take(struct device *device, size_t bytes) {
    bool taken = !device || !bytes || books_take(books, holder, device->card, bytes);
    return taken ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

void device_give(struct device *device, size_t bytes) {
    if (device && bytes) books_give(books, holder, device->card, bytes);
}

size_t device_free_bytes(struct device *device) { return books_free(books, device->card); }

int device_export(struct device *device, size_t bytes) {
    return books_export(books, holder, device ? device->card : 0, device ? bytes : 0);
}

void device_count_context(struct device *device, int change) {
    books_count_context(books, holder, device->card, change);
}

static void sleep_for(uint64_t nanoseconds) {
    struct timespec left = {nanoseconds / 1000000000, nanoseconds % 1000000000};
    while (nanosleep(&left, &left) < 0 && errno == EINTR);
}

void delay_allocation(__attribute__((unused)) int *scope) {
    if (driver_is_ready() && machine->alloc_delay_ns) sleep_for(machine->alloc_delay_ns / 2);
}

void delay_context(void) {
    if (driver_is_ready() && machine->context_delay_ns) sleep_for(machine->context_delay_ns);
}

CUresult cuDeviceGetCount(int *count) {
    READY();
    VALID(count);
    ANSWER(count, device_count);
}

CUresult cuDeviceGet(CUdevice *handle, int ordinal) {
    READY();
    VALID(handle);
    DEVICE(device, ordinal);
    ANSWER(handle, device->ordinal);
}
