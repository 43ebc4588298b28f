#include "tests/support/reference.h"

#include "tests/support/random.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* A float of 8 or 16 bits, as its specification describes it. */
struct format {
    int mantissa_bits, bias;
    double largest;
    unsigned sign, infinity, nan; /* codes; infinity is 0 if there is none */
    bool saturates;
};

static const struct format *narrow_format(ncclDataType_t type, bool fnuz) {
    static const struct format half = {10, 15, 65504, 0x8000, 0x7c00, 0x7e00, false},
                               bfloat = {7, 127, 0x1.fep127, 0x8000, 0x7f80, 0x7fc0, false},
                               e4m3 = {3, 7, 448, 0x80, 0, 0x7f, true}, e5m2 = {2, 15, 57344, 0x80, 0x7c, 0x7f, true},
                               e4m3_fnuz = {3, 8, 240, 0x80, 0, 0x80, true},
                               e5m2_fnuz = {2, 16, 57344, 0x80, 0, 0x80, true};
    if (type == ncclFloat8e4m3)
        return fnuz ? &e4m3_fnuz : &e4m3;
    if (type == ncclFloat8e5m2)
        return fnuz ? &e5m2_fnuz : &e5m2;
    return type == ncclFloat16 ? &half : &bfloat;
}

size_t reference_size(ncclDataType_t type) {
    static const size_t sizes[ncclNumTypes] = {
        [ncclInt8] = 1,    [ncclUint8] = 1,    [ncclInt32] = 4,      [ncclUint32] = 4,
        [ncclInt64] = 8,   [ncclUint64] = 8,   [ncclFloat16] = 2,    [ncclFloat32] = 4,
        [ncclFloat64] = 8, [ncclBfloat16] = 2, [ncclFloat8e4m3] = 1, [ncclFloat8e5m2] = 1};
    return sizes[type];
}

double reference_largest(ncclDataType_t type, bool fnuz) {
    return type == ncclFloat64 ? DBL_MAX : type == ncclFloat32 ? FLT_MAX : narrow_format(type, fnuz)->largest;
}

static bool is_integer(ncclDataType_t type) {
    return type <= ncclUint64;
}

static bool is_signed(ncclDataType_t type) {
    return type != ncclUint8 && type != ncclUint32 && type != ncclUint64;
}

/* Signed integers come sign-extended. */
static inline uint64_t load_bits(ncclDataType_t type, const void *element) {
    switch (reference_size(type)) {
    case 1:
        return type == ncclInt8 ? (uint64_t)(*(const int8_t *)element) : *(const uint8_t *)element;
    case 2:
        return *(const uint16_t *)element;
    case 4:
        return type == ncclInt32 ? (uint64_t)(*(const int32_t *)element) : *(const uint32_t *)element;
    default:
        return *(const uint64_t *)element;
    }
}

static inline void store_bits(ncclDataType_t type, uint64_t bits, void *element) {
    switch (reference_size(type)) {
    case 1:
        *(uint8_t *)element = (uint8_t)bits;
        break;
    case 2:
        *(uint16_t *)element = (uint16_t)bits;
        break;
    case 4:
        *(uint32_t *)element = (uint32_t)bits;
        break;
    default:
        *(uint64_t *)element = bits;
    }
}

/* These two do the work of ldexp and ilogb, which are too slow for large buffers. */
union double_bits {
    double value;
    uint64_t bits;
};
enum { DOUBLE_MANTISSA_BITS = 52, DOUBLE_BIAS = 1023 };

static double two_to_the(int exponent) {
    return (union double_bits){.bits = (uint64_t)(exponent + DOUBLE_BIAS) << DOUBLE_MANTISSA_BITS}.value;
}

static int exponent_of(double positive) {
    return (int)((union double_bits){.value = positive}.bits >> DOUBLE_MANTISSA_BITS) - DOUBLE_BIAS;
}

/* Looking the sign up spares a branch that random data would defeat. */
static double with_sign(double magnitude, bool negative) {
    static const double signs[] = {1, -1};
    return magnitude * signs[negative];
}

static double decode_narrow(const struct format *format, unsigned code) {
    unsigned magnitude = code & ~format->sign, implicit_one = 1u << format->mantissa_bits;
    int exponent = (int)(magnitude >> format->mantissa_bits);
    unsigned steps = (magnitude & (implicit_one - 1)) + (exponent ? implicit_one : 0);
    double value = steps * two_to_the((exponent ? exponent : 1) - format->bias - format->mantissa_bits);
    if (value > format->largest)
        value = magnitude == format->infinity ? INFINITY : NAN;
    return code == format->nan ? NAN : with_sign(value, code & format->sign);
}

static unsigned encode_magnitude(const struct format *format, double value) {
    if (isinf(value) && format->infinity)
        return format->infinity;
    if (value > format->largest && format->saturates)
        value = format->largest;
    int least_exponent = 1 - format->bias;
    int exponent = exponent_of(value) > least_exponent ? exponent_of(value) : least_exponent;
    double step = two_to_the(exponent - format->mantissa_bits), steps = rint(value / step);
    if (steps * step > format->largest)
        return format->infinity;
    return ((unsigned)(exponent - least_exponent) << format->mantissa_bits) + (unsigned)steps;
}

static unsigned encode_narrow(const struct format *format, double value) {
    if (isnan(value))
        return format->nan;
    unsigned code = encode_magnitude(format, fabs(value)) | (signbit(value) != 0) * format->sign;
    return code == format->nan ? 0 : code; /* FNUZ has no negative zero */
}

static inline double decode_float(ncclDataType_t type, bool fnuz, const void *element) {
    if (type == ncclFloat32)
        return *(const float *)element;
    if (type == ncclFloat64)
        return *(const double *)element;
    return decode_narrow(narrow_format(type, fnuz), (unsigned)load_bits(type, element));
}

double reference_decode(ncclDataType_t type, bool fnuz, const void *element) {
    if (!is_integer(type))
        return decode_float(type, fnuz, element);
    uint64_t bits = load_bits(type, element);
    return is_signed(type) ? (double)(int64_t)bits : (double)bits;
}

void reference_encode(ncclDataType_t type, bool fnuz, double value, void *element) {
    if (is_integer(type))
        store_bits(type, value < 0 ? (uint64_t)(int64_t)value : (uint64_t)value, element);
    else if (type == ncclFloat32)
        *(float *)element = isnan(value) ? NAN : (float)value;
    else if (type == ncclFloat64)
        *(double *)element = isnan(value) ? NAN : value;
    else
        store_bits(type, encode_narrow(narrow_format(type, fnuz), value), element);
}

static uint64_t fold_integers(const struct reference_job *job, uint64_t total, uint64_t next) {
    if (job->op != ncclMax && job->op != ncclMin)
        return job->op == ncclProd ? total * next : total + next;
    bool next_is_greater = is_signed(job->type) ? (int64_t)next > (int64_t)total : next > total;
    return next_is_greater == (job->op == ncclMax) ? next : total;
}

static void reduce_integer(const struct reference_job *job, size_t offset, void *output) {
    uint64_t total = 0, divisor = (uint64_t)job->input_count;
    for (int input = 0; input < job->input_count; input++) {
        uint64_t next = load_bits(job->type, (const char *)job->inputs[input] + offset);
        if (job->op == ncclNumOps)
            next *= load_bits(job->type, job->scalars[input]);
        total = input ? fold_integers(job, total, next) : next;
    }
    store_bits(job->type, total, output);
    if (job->op != ncclAvg)
        return;
    uint64_t sum = load_bits(job->type, output);
    store_bits(job->type, is_signed(job->type) ? (uint64_t)((int64_t)sum / (int64_t)divisor) : sum / divisor, output);
}

/* A double has over twice a float's precision, so one operation rounded to each in turn equals float arithmetic. */
static double to_accumulator(const struct reference_job *job, double value) {
    return job->type == ncclFloat64 ? value : (float)value;
}

static double fold_floats(const struct reference_job *job, double total, double next) {
    if (job->op != ncclMax && job->op != ncclMin)
        return to_accumulator(job, job->op == ncclProd ? total * next : total + next);
    if (isnan(total))
        return next;
    return job->op == ncclMax ? (next > total ? next : total) : (next < total ? next : total);
}

static double fold_scaled(const struct reference_job *job, size_t offset, double scale) {
    double total = 0;
    for (int input = 0; input < job->input_count; input++) {
        double next = decode_float(job->type, job->fnuz, (const char *)job->inputs[input] + offset);
        if (job->op == ncclNumOps)
            next = to_accumulator(job, next * decode_float(job->type, job->fnuz, job->scalars[input]));
        next = to_accumulator(job, next * scale);
        total = input ? fold_floats(job, total, next) : next;
    }
    return total;
}

static void reduce_float(const struct reference_job *job, bool scales_first, size_t offset, void *output) {
    double total = fold_scaled(job, offset, 1), scale = 1;
    if (job->op == ncclAvg && (scales_first || !isfinite(total))) {
        while (scale * job->input_count > 1)
            scale /= 2;
        total = fold_scaled(job, offset, scale);
    }
    if (job->op == ncclAvg)
        total = to_accumulator(job, total / (scale * job->input_count));
    reference_encode(job->type, job->fnuz, total, output);
}

static void reduce_each(const struct reference_job *job, bool scales_first, void *output) {
    size_t size = reference_size(job->type), bytes = job->count * size;
    if (bytes && job->input_count == 1 && job->op != ncclNumOps) {
        memmove(output, job->inputs[0], bytes);
        return;
    }
    for (size_t offset = 0; offset < bytes; offset += size) {
        if (is_integer(job->type))
            reduce_integer(job, offset, (char *)output + offset);
        else
            reduce_float(job, scales_first, offset, (char *)output + offset);
    }
}

void reference_reduce(const struct reference_job *job, void *output) {
    enum { MOST_UNSCALED_INPUTS = 16 };
    reduce_each(job, job->input_count > MOST_UNSCALED_INPUTS, output);
}

void reference_reduce_in_steps(const struct reference_job *job, void *output) {
    reduce_each(job, true, output);
}

enum { EXACT_VALUES = 16, ONE_SPECIAL_IN = 64 };

/* Integers wrap, so their order never matters; odd ones keep a product from ending as zero. */
static void fill_exact(char *buffer, size_t count, ncclDataType_t type, bool fnuz, uint64_t state) {
    static const double integers[] = {1, 2, 3, 5, 7, 9, 11, 13}, floats[] = {0.125, 0.25, 0.5, 1, 1, 2, 4, 8};
    size_t size = reference_size(type);
    _Alignas(uint64_t) unsigned char values[EXACT_VALUES][sizeof(uint64_t)];
    for (int i = 0; i < EXACT_VALUES; i++) {
        double magnitude = is_integer(type) ? integers[i / 2] : floats[i / 2];
        reference_encode(type, fnuz, with_sign(magnitude, i % 2 && is_signed(type)), values[i]);
    }
    for (size_t i = 0; i < count; i++)
        memcpy(buffer + i * size, values[random_below(&state, EXACT_VALUES)], size);
}

static void fill_special_float(void *element, ncclDataType_t type, bool fnuz, uint64_t *state) {
    uint64_t sign = (uint64_t)1 << (8 * reference_size(type) - 1), bits = random_bits(state);
    switch (random_below(state, 5)) {
    case 0:
        reference_encode(type, fnuz, with_sign(0, bits & 1), element);
        break;
    case 1:
        reference_encode(type, fnuz, with_sign(INFINITY, bits & 1), element);
        break;
    case 2: /* subnormal */
        store_bits(type, bits & (sign | 3), element);
        break;
    case 3: /* NaN with a payload, or in an 8-bit format something large */
        store_bits(type, bits | ((sign - 1) & ~(uint64_t)7), element);
        break;
    default:
        store_bits(type, bits, element);
    }
}

static double moderate_float(uint64_t bits) {
    double fraction = (double)(int64_t)bits * 0x1p-63;
    return fraction * two_to_the((int)(bits % 4));
}

void reference_fill(void *buffer, size_t count, ncclDataType_t type, bool fnuz, bool exact, uint64_t seed) {
    uint64_t state = random_bits(&seed);
    if (exact) {
        fill_exact(buffer, count, type, fnuz, state);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        void *element = (char *)buffer + i * reference_size(type);
        uint64_t bits = random_bits(&state);
        if (is_integer(type))
            store_bits(type, bits, element);
        else if ((bits >> 2) % ONE_SPECIAL_IN)
            reference_encode(type, fnuz, moderate_float(bits), element);
        else
            fill_special_float(element, type, fnuz, &state);
    }
}
