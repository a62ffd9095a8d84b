// Small things that every file of the shim uses.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define COLD __attribute__((cold, noinline))
#define PRINTF(format_index) __attribute__((format(printf, format_index, format_index + 1)))
#define COUNT(array) (sizeof(array) / sizeof *(array))

// For an atomic that is written under a lock, where a plain `=` would add a needless fence.
#define store(atomic, value) atomic_store_explicit(&(atomic), value, memory_order_release)

#define MIB (UINT64_C(1) << 20)
#define MILLISECOND UINT64_C(1000000)

static inline uint64_t least_of(uint64_t a, uint64_t b) { return a < b ? a : b; }
static inline uint64_t most_of(uint64_t a, uint64_t b) { return a > b ? a : b; }

// Sizes come from the program and may be absurd, so arithmetic on them saturates.
static inline uint64_t minus(uint64_t a, uint64_t b) { return a > b ? a - b : 0; }
static inline uint64_t plus(uint64_t a, uint64_t b) { return a + b < a ? UINT64_MAX : a + b; }

static inline uint64_t times(uint64_t a, uint64_t b) {
    uint64_t product;
    return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

static inline uint64_t round_up(uint64_t bytes, uint64_t power_of_two) {
    return plus(bytes, power_of_two - 1) & ~(power_of_two - 1);
}

static inline uint64_t nanoseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000 * MILLISECOND + (uint64_t)now.tv_nsec;
}

// Not nanosleep(): that is a cancellation point, and a driver call must run to its end.
static inline void nap(uint64_t ns) {
    syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = (long)ns}, NULL);
}

// fstat() became a symbol only in glibc 2.33, and the shim must load on 2.28.
static inline bool inspect(int fd, struct stat *status) {
    return syscall(SYS_fstat, fd, status) == 0;
}

// message.c: why the last ledger call on this thread failed, and lines for stderr.
PRINTF(1) bool fail(const char *format, ...);
PRINTF(1) void say(const char *format, ...);
EXPORT const char *rayquota_error(void);

struct text {
    char chars[160];
};
struct text size_text(uint64_t bytes);
struct text name_text(const char *name);
