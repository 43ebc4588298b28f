// The small kernels' reduction. A thread folds one unit of each rank in its registers, in rank order, to the same bits
// as reduce.hpp.
#pragma once

#include "kernels/hip/elements.hpp"
#include "kernels/hip/ll.hpp"

using Units = Unit[TUTTI_GPU_SHOT_RANKS];

template <class Element> struct UnitReducer {
    using Code = typename Element::Code;
    using Wide = typename Element::Wide;
    static constexpr int LANES = TUTTI_GPU_UNIT_BYTES / sizeof(Code);
    using Values = Wide[LANES];

    const Element element;
    const uint32_t nranks, operation;
    const uint64_t average_scale;

    DEVICE void decode(Values &values, Unit unit) const {
        UNROLLED
        for (int i = 0; i < LANES; i++)
            values[i] = element.decode(lane_of<Code>(Vector{(uint32_t)unit, (uint32_t)(unit >> 32), 0, 0}, i));
    }

    DEVICE void sum(Values &totals, const Units &terms) const {
        UNROLLED
        for (uint32_t rank = 1; rank < TUTTI_GPU_SHOT_RANKS; rank++) {
            Values next;
            if (rank >= nranks)
                break;
            decode(next, terms[rank]);
            fold_into(element, TUTTI_FOLD_SUM, totals, next);
        }
    }

    // Registers cannot be indexed, so the terms move down instead. That keeps the code short. An average also sums the
    // scaled terms, in case the plain sum is not finite.
    DEVICE void fold(Values &totals, const Units &given) const {
        Units terms;
        UNROLLED
        for (int i = 1; i < TUTTI_GPU_SHOT_RANKS; i++)
            terms[i] = given[i];
        const Wide scale = element.decode((Code)average_scale);
        Values scaled;
        UNROLLED
        for (int i = 0; i < LANES; i++)
            scaled[i] = totals[i] * scale;
        ROLLED
        for (uint32_t rank = 1; rank < nranks; rank++) {
            Values next;
            decode(next, terms[1]);
            fold_into(element, operation, totals, next);
            UNROLLED
            for (int i = 0; i < LANES; i++)
                scaled[i] += next[i] * scale;
            UNROLLED
            for (int i = 1; i < TUTTI_GPU_SHOT_RANKS - 1; i++)
                terms[i] = terms[i + 1];
        }
        if (operation == TUTTI_FOLD_AVERAGE)
            divide(totals, scaled, scale);
    }

    DEVICE void divide(Values &totals, const Values &scaled, Wide scale) const {
        UNROLLED
        for (int i = 0; i < LANES; i++) {
            bool overflowed = false;
            if constexpr (Element::scales_averages)
                overflowed = __builtin_isnan(totals[i] * 0);
            totals[i] = element.divide(overflowed ? scaled[i] : totals[i], (Wide)nranks * (overflowed ? scale : 1));
        }
    }

    DEVICE Unit run(const Units &terms) const {
        Values totals;
        Vector result = {};
        decode(totals, terms[0]);
        if (sizeof(Code) > 1 && operation == TUTTI_FOLD_SUM)
            sum(totals, terms);
        else
            fold(totals, terms);
        UNROLLED
        for (int i = 0; i < LANES; i++)
            set_lane(result, i, element.encode(totals[i]));
        return make_unit(result[0], result[1]);
    }
};

DEVICE Unit reduce_units(const tutti_gpu_small_call &call, const Units &terms) {
    Unit result = 0;
    with_element(call.element, call.is_signed, call.format, [&](auto element) {
        result = UnitReducer<decltype(element)>{element, call.nranks, call.fold, call.scale}.run(terms);
    });
    return result;
}
