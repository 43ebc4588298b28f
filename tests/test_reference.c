/* The scalar reference, which the other tests trust, against the float formats' specifications. */
#include "tests/support/harness.h"
#include "tests/support/reference.h"

#include <math.h>

/* The figures are IEEE 754's, the OCP 8-bit floating point specification's, and those of AMD's FNUZ formats. */
static const struct specification {
    ncclDataType_t type;
    bool fnuz, has_infinity;
    unsigned codes_per_binade, largest_code, nan_code;
    double smallest, largest;
} specifications[] = {
    {ncclFloat8e4m3, false, false, 8, 0x7e, 0x7f, 0x1p-9, 448},
    {ncclFloat8e5m2, false, true, 4, 0x7b, 0x7f, 0x1p-16, 57344},
    {ncclFloat8e4m3, true, false, 8, 0x7f, 0x80, 0x1p-10, 240},
    {ncclFloat8e5m2, true, false, 4, 0x7f, 0x80, 0x1p-17, 57344},
    {ncclFloat16, false, true, 1024, 0x7bff, 0x7e00, 0x1p-24, 65504},
    {ncclBfloat16, false, true, 128, 0x7f7f, 0x7fc0, 0x1p-133, 0x1.fep127},
};
enum { EIGHT_BIT_FORMATS = 4, ALL_FORMATS = sizeof specifications / sizeof *specifications };

static double value_of[1 << 16];

static unsigned sign_of(const struct specification *format) {
    return 1u << (8 * reference_size(format->type) - 1);
}

/* Counts up from zero, with no bit fields or bias: the step doubles in each binade after the first normal one. */
static void tabulate(const struct specification *format) {
    double value = 0, step = format->smallest;
    for (unsigned code = 0; code < sign_of(format); code++) {
        bool is_infinity = format->has_infinity && code == format->largest_code + 1;
        value_of[code] = code <= format->largest_code ? value : is_infinity ? INFINITY : NAN;
        value_of[code | sign_of(format)] = -value_of[code];
        if (code > format->codes_per_binade && (code & (format->codes_per_binade - 1)) == 0)
            step *= 2;
        value += step;
    }
    value_of[format->nan_code] = NAN;
    assert_true(value_of[format->largest_code] == format->largest);
}

/* By searching the table. Finite values saturate. */
static unsigned nearest_code(const struct specification *format, double value) {
    if (isnan(value))
        return format->nan_code;
    unsigned low = 0, high = format->largest_code;
    while (low < high) {
        unsigned middle = (low + high) / 2;
        double tie = (value_of[middle] + value_of[middle + 1]) / 2;
        if (fabs(value) > tie || (fabs(value) == tie && middle % 2))
            low = middle + 1;
        else
            high = middle;
    }
    unsigned magnitude = low + (isinf(value) && format->has_infinity);
    return signbit(value) && (magnitude || !format->fnuz) ? magnitude | sign_of(format) : magnitude;
}

static void assert_encodes_to_nearest(const struct specification *format, double value) {
    uint16_t code = 0;
    reference_encode(format->type, format->fnuz, value, &code);
    assert_int_equal(code, nearest_code(format, value));
}

static void every_code_and_tie_converts_as_specified(void **state) {
    for (const struct specification *format = specifications; format < specifications + ALL_FORMATS; format++) {
        tabulate(format);
        for (unsigned code = 0; code < 2 * sign_of(format); code++) {
            double value = value_of[code], decoded = reference_decode(format->type, format->fnuz, &(uint16_t){code});
            assert_true(isnan(value) ? isnan(decoded) : decoded == value);
            assert_encodes_to_nearest(format, value);
            if (code % sign_of(format) >= format->largest_code)
                continue;
            double tie = (value + value_of[code + 1]) / 2;
            assert_encodes_to_nearest(format, tie);
            assert_encodes_to_nearest(format, nextafter(tie, 0));
            assert_encodes_to_nearest(format, nextafter(tie, 2 * tie));
        }
    }
}

static uint8_t reduce_pair(const struct specification *format, int op, uint8_t first, uint8_t second) {
    const void *inputs[] = {&first, &second}, *scalars[] = {&second, &second};
    uint8_t result;
    reference_reduce(&(struct reference_job){format->type, op, format->fnuz, 1, 2, inputs, scalars}, &result);
    return result;
}

static void every_pair_of_8_bit_floats_reduces_as_specified(void **state) {
    for (const struct specification *format = specifications; format < specifications + EIGHT_BIT_FORMATS; format++) {
        tabulate(format);
        for (unsigned pair = 0; pair < 1 << 16; pair++) {
            uint8_t first = (uint8_t)pair, second = (uint8_t)(pair >> 8);
            float a = (float)value_of[first], b = (float)value_of[second];
            assert_int_equal(reduce_pair(format, ncclSum, first, second), nearest_code(format, a + b));
            assert_int_equal(reduce_pair(format, ncclProd, first, second), nearest_code(format, a * b));
            assert_int_equal(reduce_pair(format, ncclAvg, first, second), nearest_code(format, (a + b) / 2));
            assert_int_equal(reduce_pair(format, ncclNumOps, first, second), nearest_code(format, a * b + b * b));
        }
    }
}

static void exact_values_reduce_alike_in_any_order(void **state) {
    enum { INPUTS = 16, COUNT = 2000 };
    static _Alignas(double) char data[INPUTS][COUNT * sizeof(double)], results[2][COUNT * sizeof(double)];
    const void *forwards[INPUTS], *shuffled[INPUTS];
    for (ncclDataType_t type = 0; type < ncclNumTypes; type++) {
        for (int input = 0; input < INPUTS; input++) {
            reference_fill(data[input], COUNT, type, false, true, test_seed() + (uint64_t)input);
            forwards[input] = shuffled[(7 * input + 3) % INPUTS] = data[input];
        }
        assert_memory_not_equal(data[0], data[1], COUNT);
        for (int op = 0; op <= ncclNumOps; op++) {
            reference_reduce(&(struct reference_job){type, op, false, COUNT, INPUTS, forwards, forwards}, results[0]);
            reference_reduce(&(struct reference_job){type, op, false, COUNT, INPUTS, shuffled, shuffled}, results[1]);
            assert_memory_equal(results[0], results[1], COUNT * reference_size(type));
        }
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(every_code_and_tie_converts_as_specified),
        TEST(every_pair_of_8_bit_floats_reduces_as_specified),
        TEST(exact_values_reduce_alike_in_any_order),
    };
    return RUN_TESTS(tests, argc, argv);
}
