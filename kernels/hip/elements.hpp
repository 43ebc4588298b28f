// Defines how each element type is decoded, compared, divided and encoded. The results match the CPU's bit for bit.
#pragma once

#include "kernels/hip/kernels.h"
#include "kernels/hip/platform.hpp"

DEVICE float power_of_two(uint32_t biased_exponent) {
    return bit_cast<float>(biased_exponent << F32_MANTISSA_BITS);
}

DEVICE float decode_small_float(const small_float &format, uint32_t code) {
    const uint32_t sign_bit = 1u << (format.bits - 1), rebias = F32_BIAS - format.bias;
    const uint32_t magnitude = code & (sign_bit - 1);
    uint32_t value = magnitude >> format.mantissa_bits
                         ? (magnitude << (F32_MANTISSA_BITS - format.mantissa_bits)) + (rebias << F32_MANTISSA_BITS)
                         : bit_cast<uint32_t>((float)magnitude * power_of_two(rebias + 1 - format.mantissa_bits));
    value = magnitude > format.largest ? F32_INFINITY : value;
    value = magnitude > format.infinity || code == format.nan ? F32_NAN : value;
    return bit_cast<float>(value | (code & sign_bit) << (32 - format.bits));
}

// Drops the low `shift` bits, rounding to nearest and ties to even.
DEVICE uint32_t round_off(uint32_t bits, uint32_t shift) {
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

DEVICE uint32_t encode_small_float(const small_float &format, float value) {
    const uint32_t shift = F32_MANTISSA_BITS - format.mantissa_bits, rebias = F32_BIAS - format.bias;
    const uint32_t bits = bit_cast<uint32_t>(value), absolute = bits & ~F32_SIGN;
    const float addend = power_of_two(rebias + 1 + shift); // its last place is one subnormal step
    uint32_t magnitude = absolute >> F32_MANTISSA_BITS > rebias
                             ? round_off(absolute - (rebias << F32_MANTISSA_BITS), shift)
                             : bit_cast<uint32_t>(bit_cast<float>(absolute) + addend) - bit_cast<uint32_t>(addend);
    magnitude = magnitude > format.largest ? format.overflow : magnitude;
    magnitude = absolute == F32_INFINITY ? format.infinity : magnitude;
    const uint32_t code = magnitude | (bits & F32_SIGN) >> (32 - format.bits);
    return absolute > F32_INFINITY ? format.nan : code == format.nan ? 0 : code;
}

// Code is an element's bits, and Wide what it accumulates in. Integers do so unsigned, which wraps.
template <class CodeType, class WideType> struct Integer {
    using Code = CodeType;
    using Wide = WideType;
    static constexpr bool has_wide_partials = false, scales_averages = false;
    Wide sign_bit; // 0 if unsigned

    DEVICE explicit Integer(bool is_signed) : sign_bit((Wide)is_signed << (8 * sizeof(Code) - 1)) {
    }

    DEVICE Wide decode(Code code) const {
        return code;
    }

    DEVICE Code encode(Wide value) const {
        return (Code)value;
    }

    DEVICE bool replaces(Wide total, Wide lower, Wide upper) const {
        return (lower ^ sign_bit) < (upper ^ sign_bit);
    }

    DEVICE Wide divide(Wide value, Wide divisor) const {
        const bool negative = value & sign_bit;
        const Wide quotient = (Code)(negative ? 0 - value : value) / divisor;
        return negative ? 0 - quotient : quotient;
    }
};

template <class CodeType, class WideType> struct Floating {
    using Code = CodeType;
    using Wide = WideType;
    static constexpr bool has_wide_partials = sizeof(Code) < sizeof(Wide);
    static constexpr bool scales_averages = true; // see tutti_average_scale

    // Min and max pass over NaN, and keep the earlier of two equal values.
    DEVICE bool replaces(Wide total, Wide lower, Wide upper) const {
        return lower < upper || __builtin_isnan(total);
    }

    DEVICE Wide divide(Wide value, Wide divisor) const {
        return value / divisor;
    }
};

// Infinities and NaNs stay as they are.
DEVICE float cap(float value, float largest) {
    const uint32_t bits = bit_cast<uint32_t>(value), absolute = bits & ~F32_SIGN, limit = bit_cast<uint32_t>(largest);
    return absolute > limit && absolute < F32_INFINITY ? bit_cast<float>(limit | (bits & F32_SIGN)) : value;
}

// Each of these types encodes every NaN as one canonical NaN.
struct Float32 : Floating<uint32_t, float> {
    DEVICE float decode(Code code) const {
        return bit_cast<float>(code);
    }

    DEVICE Code encode(float value) const {
        return __builtin_isnan(value) ? F32_NAN : bit_cast<Code>(value);
    }
};

struct Float64 : Floating<uint64_t, double> {
    DEVICE double decode(Code code) const {
        return bit_cast<double>(code);
    }

    DEVICE Code encode(double value) const {
        return __builtin_isnan(value) ? F64_NAN : bit_cast<Code>(value);
    }
};

struct Bfloat16 : Floating<uint16_t, float> {
    DEVICE float decode(Code code) const {
        return bit_cast<float>((uint32_t)code << 16);
    }

    DEVICE Code encode(float value) const {
        return (Code)round_off(Float32().encode(value), 16);
    }

    DEVICE float divide(float value, float divisor) const {
        return cap(value / divisor, BF16_LARGEST);
    }
};

struct Float16 : Floating<uint16_t, float> {
    static constexpr bool scales_averages = false;

    DEVICE float decode(Code code) const {
        return half_to_float(code);
    }

    DEVICE Code encode(float value) const {
        return (Code)(__builtin_isnan(value) ? F16_NAN : float_to_half(value));
    }

    DEVICE float divide(float value, float divisor) const {
        return cap(value / divisor, F16_LARGEST);
    }
};

struct Float8 : Floating<uint8_t, float> {
    static constexpr bool scales_averages = false;
    small_float format;

    DEVICE explicit Float8(const small_float &given)
        : format{8,
                 uniform(given.mantissa_bits),
                 uniform(given.bias),
                 uniform(given.largest),
                 uniform(given.infinity),
                 uniform(given.overflow),
                 uniform(given.nan)} {
    }

    DEVICE float decode(Code code) const {
        return decode_small_float(format, code);
    }

    DEVICE Code encode(float value) const {
        return (Code)encode_small_float(format, value);
    }
};

template <class Code> DEVICE Code lane_of(Vector vector, int lane) {
    if constexpr (sizeof(Code) == 8)
        return (uint64_t)vector[2 * lane + 1] << 32 | vector[2 * lane];
    else
        return (Code)(vector[lane * (int)sizeof(Code) / 4] >> lane * sizeof(Code) % 4 * 8);
}

// The lane must be zero.
template <class Code> DEVICE void set_lane(Vector &vector, int lane, Code code) {
    if constexpr (sizeof(Code) == 8) {
        vector[2 * lane] = (uint32_t)code;
        vector[2 * lane + 1] = (uint32_t)(code >> 32);
    } else {
        vector[lane * (int)sizeof(Code) / 4] |= (uint32_t)code << lane * sizeof(Code) % 4 * 8;
    }
}

// Folds one more term into the totals. Scaled sums and averages fold as sums.
template <class Element, class Wide, int LANES>
DEVICE void fold_into(const Element &element, uint32_t fold, Wide (&totals)[LANES], const Wide (&next)[LANES]) {
    const auto for_each_lane = [](auto action) {
        UNROLLED
        for (int i = 0; i < LANES; i++)
            action(i);
    };
    if (fold == TUTTI_FOLD_PRODUCT)
        for_each_lane([&](int i) { totals[i] *= next[i]; });
    else if (fold == TUTTI_FOLD_MAX)
        for_each_lane(
            [&](int i) { totals[i] = element.replaces(totals[i], totals[i], next[i]) ? next[i] : totals[i]; });
    else if (fold == TUTTI_FOLD_MIN)
        for_each_lane(
            [&](int i) { totals[i] = element.replaces(totals[i], next[i], totals[i]) ? next[i] : totals[i]; });
    else
        for_each_lane([&](int i) { totals[i] += next[i]; });
}

// Calls `action` with the element of that kind.
template <class Action>
DEVICE void with_element(uint32_t kind, bool is_signed, const small_float &format, Action action) {
    switch (kind) {
    case TUTTI_GPU_INT8:
        return action(Integer<uint8_t, uint32_t>(is_signed));
    case TUTTI_GPU_INT32:
        return action(Integer<uint32_t, uint32_t>(is_signed));
    case TUTTI_GPU_INT64:
        return action(Integer<uint64_t, uint64_t>(is_signed));
    case TUTTI_GPU_FLOAT8:
        return action(Float8(format));
    case TUTTI_GPU_FLOAT16:
        return action(Float16());
    case TUTTI_GPU_BFLOAT16:
        return action(Bfloat16());
    case TUTTI_GPU_FLOAT32:
        return action(Float32());
    default:
        return action(Float64());
    }
}
