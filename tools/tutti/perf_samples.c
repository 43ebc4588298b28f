#include "tools/tutti/perf_samples.h"

#include <math.h>

enum { FEWEST_SAMPLES = 1024, WIDEST_WINDOW = 64 };
/* More doublings or halvings than this could leave the normal range of an 8-bit float. */
enum { SCALING_FACTORS = 5 };

struct float_format {
    int precision; /* in bits, with the implicit one */
    int bias;
};

static const struct float_format float_formats[ncclNumTypes] = {
    [ncclFloat16] = {11, 15},  [ncclFloat32] = {24, 127}, [ncclFloat64] = {53, 1023},
    [ncclBfloat16] = {8, 127}, [ncclFloat8e4m3] = {4, 7}, [ncclFloat8e5m2] = {3, 15},
};

/* The ranks that take part in a sample: `width` of them from `first`, going round. */
struct window {
    int first, width;
    uint64_t seed;
};

static bool is_float(ncclDataType_t type) {
    return float_formats[type].precision != 0;
}

static uint64_t top_bit(ncclDataType_t type) {
    return (uint64_t)1 << ((8 << tutti_type_log2(type)) - 1);
}

static uint64_t all_bits(ncclDataType_t type) {
    return 2 * top_bit(type) - 1;
}

static int rank_at(const struct sample_request *request, struct window window, int position) {
    return (window.first + position) % request->nranks;
}

/* ---- Integers wrap, so any values will do. ---- */

static uint64_t sign_bit(ncclDataType_t type) {
    return type == ncclInt8 || type == ncclInt32 || type == ncclInt64 ? top_bit(type) : 0;
}

static uint64_t integer_scalar(int rank) {
    return 2 * (uint64_t)rank + 3;
}

static uint64_t neutral_integer(const struct sample_request *request) {
    if (request->op == ncclMax || request->op == ncclMin)
        return sign_bit(request->type) ^ (request->op == ncclMin ? all_bits(request->type) : 0);
    return request->op == ncclProd;
}

static uint64_t combine_integers(const struct sample_request *request, uint64_t total, uint64_t value, int rank) {
    /* With the sign flipped, signed values are in unsigned order. */
    uint64_t sign = sign_bit(request->type);
    switch (request->op) {
    case ncclProd:
        return total * value;
    case ncclMax:
        return (value ^ sign) > (total ^ sign) ? value : total;
    case ncclMin:
        return (value ^ sign) < (total ^ sign) ? value : total;
    case TUTTI_PRE_MUL_SUM:
        return total + value * integer_scalar(rank);
    default:
        return total + value;
    }
}

static uint64_t average_integer(const struct sample_request *request, uint64_t sum) {
    bool negative = sum & sign_bit(request->type);
    uint64_t quotient = ((negative ? -sum : sum) & all_bits(request->type)) / (uint64_t)request->nranks;
    return negative ? -quotient : quotient;
}

static struct sample integer_sample(const struct sample_request *request, struct window window) {
    uint64_t input = neutral_integer(request), total = input;
    for (int position = 0; position < window.width; position++) {
        int rank = rank_at(request, window, position);
        /* A product of odd factors never wraps to zero. */
        uint64_t value =
            (scramble(window.seed, (uint64_t)position) | (request->op == ncclProd)) & all_bits(request->type);
        total = combine_integers(request, total, value, rank);
        if (rank == request->rank)
            input = value;
    }
    if (request->op == ncclAvg)
        total = average_integer(request, total);
    return (struct sample){input, total & all_bits(request->type)};
}

/* ---- Floats are chosen so that every partial result is exact. ---- */

/* Rounds to nearest, ties to even. The value is within the type's range. */
static uint64_t encode_float(const struct sample_request *request, double value) {
    struct float_format format = float_formats[request->type];
    bool fnuz = request->fnuz && tutti_type_log2(request->type) == 0;
    int lowest = 1 - format.bias - fnuz, fraction_bits = format.precision - 1;
    int exponent = fabs(value) < ldexp(1, lowest) ? lowest : ilogb(value);
    /* The implicit one carries into the exponent's field. */
    uint64_t magnitude = ((uint64_t)(exponent - lowest) << fraction_bits) +
                         (uint64_t)nearbyint(ldexp(fabs(value), fraction_bits - exponent));
    bool has_sign = value < 0 && (magnitude || !fnuz);
    return magnitude | (has_sign ? top_bit(request->type) : 0);
}

/* The type holds every whole number up to this one. */
static uint64_t exact_limit(ncclDataType_t type) {
    return (uint64_t)1 << float_formats[type].precision;
}

static double float_scalar(int rank) {
    return 1 << (rank + 1) % 3;
}

/* A quarter to four: it varies the exponent. */
static double unit_of(struct window window) {
    return ldexp(1, (int)(window.seed % 5) - 2);
}

static double neutral_float(const struct sample_request *request, struct window window) {
    double beyond_all = (double)exact_limit(request->type) * unit_of(window);
    if (request->op == ncclMax || request->op == ncclMin)
        return request->op == ncclMax ? -beyond_all : beyond_all;
    return request->op == ncclProd;
}

/* Terms are whole units that together stay within the limit. Of factors, one has a fraction, and the rest are powers
 * of two. */
static double float_magnitude(const struct sample_request *request, struct window window, int position, uint64_t bits) {
    uint64_t limit = exact_limit(request->type);
    if (request->op == ncclProd && position == 0)
        return 1 + 2 * (double)(bits % (limit / 2)) / (double)limit;
    if (request->op == ncclProd)
        return position > SCALING_FACTORS ? 1 : bits % 2 ? 2 : 0.5;
    uint64_t largest = request->op == ncclMax || request->op == ncclMin ? limit : limit / (uint64_t)window.width;
    return (double)(1 + bits % largest) * unit_of(window);
}

static double combine_floats(int op, double total, double value) {
    if (op == ncclMax || op == ncclMin)
        return op == ncclMax ? fmax(total, value) : fmin(total, value);
    return op == ncclProd ? total * value : total + value;
}

static struct sample float_sample(const struct sample_request *request, struct window window) {
    double input = neutral_float(request, window), total = input;
    for (int position = 0; position < window.width; position++) {
        uint64_t bits = scramble(window.seed, (uint64_t)position);
        double value = float_magnitude(request, window, position, bits / 2) * (bits % 2 ? -1 : 1);
        total = combine_floats(request->op, total, value);
        if (rank_at(request, window, position) == request->rank)
            input = request->op == TUTTI_PRE_MUL_SUM ? value / float_scalar(request->rank) : value;
    }
    /* The division is the one inexact step. Narrow floats make it in float32. */
    if (request->op == ncclAvg)
        total = request->type == ncclFloat64 ? total / request->nranks : (float)total / (float)request->nranks;
    return (struct sample){encode_float(request, input), encode_float(request, total)};
}

size_t count_samples(int nranks) {
    return tutti_max(FEWEST_SAMPLES, (size_t)nranks);
}

struct sample work_out_sample(const struct sample_request *request, size_t index) {
    size_t nranks = (size_t)request->nranks, width = tutti_min(nranks, WIDEST_WINDOW);
    if (is_float(request->type))
        width = tutti_min(width, exact_limit(request->type));
    struct window window = {(int)(index % nranks), (int)width, scramble(0, index)};
    return is_float(request->type) ? float_sample(request, window) : integer_sample(request, window);
}

uint64_t sample_scalar(const struct sample_request *request) {
    return is_float(request->type) ? encode_float(request, float_scalar(request->rank)) : integer_scalar(request->rank);
}
