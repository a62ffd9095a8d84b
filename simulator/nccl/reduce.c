/* Combines the ranks' pieces, element by element. */
#include "nccl.h"

size_t type_size(enum type type) {
    static const size_t sizes[TYPES] = {[INT8] = 1,     [UINT8] = 1,       [INT32] = 4,
                                        [UINT32] = 4,   [INT64] = 8,       [UINT64] = 8,
                                        [FLOAT16] = 2,  [FLOAT32] = 4,     [FLOAT64] = 8,
                                        [BFLOAT16] = 2, [FLOAT8_E4M3] = 1, [FLOAT8_E5M2] = 1};
    return sizes[type];
}

union single {
    float value;
    uint32_t bits;
};

/* Scaling by 2^112 moves an exponent between float16's bias and float32's. */
static float from_float16(uint16_t half) {
    union single number = {.bits = (half & 0x7fffu) << 13};
    number.value *= 0x1p112f;
    if ((half & 0x7c00) == 0x7c00) number.bits |= 0x7f800000;
    return half & 0x8000 ? -number.value : number.value;
}

static uint16_t to_float16(float value) {
    union single number = {value * 0x1p-112f};
    uint32_t size = ((number.bits & 0x7fffffff) + 0x1000) >> 13;
    return (number.bits >> 16 & 0x8000) | (value != value ? 0x7e00 : size > 0x7c00 ? 0x7c00 : size);
}

static float from_bfloat16(uint16_t half) {
    return (union single){.bits = (uint32_t)half << 16}.value;
}
static uint16_t to_bfloat16(float value) { return ((union single){value}.bits + 0x8000) >> 16; }

/* Sums and products are made in `Wide`, which for integers wraps instead of overflowing. */
#define REDUCE(Stored, Value, Wide, load, store)                               \
    for (size_t i = 0; i < count; i++) {                                       \
        Value total = load(((const Stored *)inputs)[i]);                       \
        for (int rank = 1; rank < ranks; rank++) {                             \
            Value next = load(((const Stored *)inputs)[rank * count + i]);     \
            total = how == PRODUCT   ? (Value)((Wide)total * (Wide)next)       \
                    : how == MAXIMUM ? (next > total ? next : total)           \
                    : how == MINIMUM ? (next < total ? next : total)           \
                                     : (Value)((Wide)total + (Wide)next);      \
        }                                                                      \
        ((Stored *)output)[i] = store(how == AVERAGE ? total / ranks : total); \
    }                                                                          \
    break

void reduce(void *output, const void *inputs, int ranks, size_t count, enum type type,
            enum reduction how) {
    switch (type) {
    case INT8: REDUCE(int8_t, int64_t, uint64_t, , );
    case UINT8: REDUCE(uint8_t, uint64_t, uint64_t, , );
    case INT32: REDUCE(int32_t, int64_t, uint64_t, , );
    case UINT32: REDUCE(uint32_t, uint64_t, uint64_t, , );
    case INT64: REDUCE(int64_t, int64_t, uint64_t, , );
    case UINT64: REDUCE(uint64_t, uint64_t, uint64_t, , );
    case FLOAT16: REDUCE(uint16_t, float, float, from_float16, to_float16);
    case BFLOAT16: REDUCE(uint16_t, float, float, from_bfloat16, to_bfloat16);
    case FLOAT32: REDUCE(float, float, float, , );
    case FLOAT64: REDUCE(double, double, double, , );
    default: /* like a kernel, an 8-bit float reduction computes nothing */ break;
    }
}
