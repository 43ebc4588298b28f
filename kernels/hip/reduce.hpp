// Reductions by a whole block. A thread loads from up to eight inputs (terms) at once, and then folds them in order.
//
// Terms are aligned for vectors, so reading the last vector whole is safe. Partial results are never in the user's
// buffers, so reading past their end is safe too.
#pragma once

#include "kernels/hip/copy.hpp"
#include "kernels/hip/elements.hpp"

// A Reduction is the same in all threads.
struct Reduction {
    uint32_t result; // its operand. The terms are the next ones.
    uint32_t term_count, count, fold, divisor;
    uint32_t partial_terms; // the first ones
    uint32_t forward_count; // these operands follow the terms, and get the result too
    bool result_is_partial;
    bool partials_are_wide; // otherwise they are elements, which have been scaled already
};

DEVICE void store_vector(tutti_gpu_address to, Vector vector, uint32_t bytes) {
    if (to % sizeof vector == 0 && bytes >= sizeof vector) {
        store(to, vector);
        return;
    }
    UNROLLED
    for (int i = 0; i < 4; i++)
        if (4u * i < bytes)
            store_word(to + 4ull * i, vector[i], bytes - 4 * i);
}

// Each thread loads VECTORS vectors from each of TERMS_AT_ONCE terms.
template <class Element, uint32_t TERMS_AT_ONCE, int VECTORS> struct Reducer {
    using Code = typename Element::Code;
    using Wide = typename Element::Wide;
    static constexpr int LANES = sizeof(Vector) / sizeof(Code);

    const Shared &shared;
    const Element element;
    const Reduction job;
    Wide totals[VECTORS * LANES];

    template <class Action> DEVICE static void for_each_lane(Action action) {
        UNROLLED
        for (int i = 0; i < VECTORS * LANES; i++)
            action(i);
    }

    DEVICE tutti_gpu_address address_of(uint32_t operand) const {
        return uniform_address(shared.addresses[operand]);
    }

    DEVICE tutti_gpu_address forward(uint32_t index) const {
        return address_of(job.result + 1 + job.term_count + index);
    }

    DEVICE void take(uint32_t term, const Vector (&loaded)[VECTORS]) {
        Wide next[VECTORS * LANES];
        for_each_lane([&](int i) { next[i] = element.decode(lane_of<Code>(loaded[i / LANES], i % LANES)); });
        if (job.fold == TUTTI_FOLD_SCALED_SUM && term >= job.partial_terms) {
            const Wide factor = element.decode((Code)shared.scalars[job.result + 1 + term]);
            for_each_lane([&](int i) { next[i] *= factor; });
        }
        fold(term, next);
    }

    DEVICE void fold(uint32_t term, const Wide (&next)[VECTORS * LANES]) {
        if (term == 0)
            for_each_lane([&](int i) { totals[i] = next[i]; });
        else
            fold_into(element, job.fold, totals, next);
    }

    // Folds the terms that are float32 partial results, and returns their number.
    DEVICE uint32_t take_wide_partials(const uint32_t (&indices)[VECTORS]) {
        if constexpr (Element::has_wide_partials) {
            if (!job.partials_are_wide)
                return 0;
            ROLLED
            for (uint32_t term = 0; term < job.partial_terms; term++) {
                const tutti_gpu_address partial = address_of(job.result + 1 + term);
                Wide next[VECTORS * LANES];
                for_each_lane([&](int i) {
                    const uint32_t vector = indices[i / LANES] * (LANES / 4) + i % LANES / 4;
                    next[i] =
                        bit_cast<float>(lane_of<uint32_t>(load<Vector>(partial + vector * sizeof(Vector)), i % 4));
                });
                fold(term, next);
            }
            return job.partial_terms;
        }
        return 0;
    }

    // Bytes take so many instructions each that their terms share the code, and move down the registers to get there.
    DEVICE void take_loaded(uint32_t first, Vector (&loaded)[TERMS_AT_ONCE][VECTORS]) {
        if constexpr (sizeof(Code) == 1) {
            ROLLED
            for (uint32_t term = first; term < least(first + TERMS_AT_ONCE, job.term_count); term++) {
                take(term, loaded[0]);
                UNROLLED
                for (uint32_t i = 1; i < TERMS_AT_ONCE; i++)
                    loaded[i - 1][0] = loaded[i][0];
            }
        } else {
            UNROLLED
            for (uint32_t i = 0; i < TERMS_AT_ONCE; i++)
                if (first + i < job.term_count)
                    take(first + i, loaded[i]);
        }
    }

    DEVICE void take_terms(const uint32_t (&indices)[VECTORS]) {
        for (uint32_t first = take_wide_partials(indices); first < job.term_count; first += TERMS_AT_ONCE) {
            Vector loaded[TERMS_AT_ONCE][VECTORS] = {};
            UNROLLED
            for (uint32_t i = 0; i < TERMS_AT_ONCE; i++) {
                if (first + i >= job.term_count)
                    continue;
                const tutti_gpu_address term = address_of(job.result + 1 + first + i);
                UNROLLED
                for (int v = 0; v < VECTORS; v++)
                    loaded[i][v] = load<Vector>(term + (uint32_t)(indices[v] * sizeof(Vector)));
            }
            take_loaded(first, loaded);
        }
    }

    // A forward's slot has room for the whole of the last vector.
    DEVICE void store_result(const Wide *values, uint32_t index) const {
        Vector vectors[(LANES + 3) / 4] = {};
        if constexpr (Element::has_wide_partials) {
            if (job.result_is_partial && job.partials_are_wide) {
                UNROLLED
                for (int i = 0; i < LANES; i++)
                    set_lane(vectors[i / 4], i % 4, bit_cast<uint32_t>(values[i]));
                UNROLLED
                for (int i = 0; i < LANES / 4; i++)
                    store(address_of(job.result) + (index * (LANES / 4) + i) * sizeof(Vector), vectors[i]);
                return;
            }
        }
        UNROLLED
        for (int i = 0; i < LANES; i++)
            set_lane(vectors[0], i, element.encode(values[i]));
        ROLLED
        for (uint32_t i = 0; i < job.forward_count; i++)
            push_vector({forward(i), UINT32_MAX}, index * sizeof(Vector), vectors[0]);
        store_vector(address_of(job.result) + index * sizeof(Vector), vectors[0],
                     (job.count - index * LANES) * sizeof(Code));
    }

    DEVICE Wide average_scale() const {
        return element.decode((Code)shared.collective.scalar);
    }

    DEVICE Wide sum_element(uint32_t index, Wide scale) const {
        Wide total = -0.0f;
        ROLLED
        for (uint32_t term = 0; term < job.term_count; term++)
            total += element.decode(load<Code>(address_of(job.result + 1 + term) + index * sizeof(Code))) * scale;
        return total;
    }

    // Redoes the vectors in which an unscaled sum is not finite. It goes element by element, which spares registers.
    DEVICE void average_again(uint32_t first, uint32_t threads) const {
        ROLLED
        for (uint32_t i = 0; i < VECTORS * LANES; i++) {
            const uint32_t index = (first + i / LANES * threads) * LANES + i % LANES;
            if (index >= job.count)
                return;
            const Wide scale = __builtin_isnan(sum_element(index, 1) * 0) ? average_scale() : 1;
            const Code code = element.encode(element.divide(sum_element(index, scale), (Wide)job.divisor * scale));
            store(address_of(job.result) + index * sizeof(Code), code);
            ROLLED
            for (uint32_t other = 0; other < job.forward_count; other++)
                push(forward(other) + index * sizeof(Code), code);
        }
    }

    // Returns false if it has stored the results itself.
    DEVICE bool divide(uint32_t first, uint32_t threads) {
        Wide divisor = (Wide)job.divisor;
        if (job.fold == TUTTI_FOLD_SCALED_SUM) {
            divisor *= average_scale();
        } else if constexpr (Element::scales_averages) {
            Wide zero_or_nan = 0;
            for_each_lane([&](int i) { zero_or_nan += totals[i] * 0; });
            if (__builtin_isnan(zero_or_nan)) {
                average_again(first, threads);
                return false;
            }
        }
        for_each_lane([&](int i) { totals[i] = element.divide(totals[i], divisor); });
        return true;
    }

    DEVICE void run(uint32_t threads) {
        const uint32_t vectors = (job.count + LANES - 1) / LANES;
        for (uint32_t first = thread_index(); first < vectors; first += VECTORS * threads) {
            uint32_t indices[VECTORS];
            UNROLLED
            for (int v = 0; v < VECTORS; v++)
                indices[v] = least(first + v * threads, vectors - 1);
            for_each_lane([&](int i) { totals[i] = 0; });
            take_terms(indices);
            if (job.divisor && !divide(first, threads))
                continue;
            UNROLLED
            for (int v = 0; v < VECTORS; v++)
                if (first + v * threads < vectors)
                    store_result(&totals[v * LANES], indices[v]);
        }
    }
};

template <class Element> DEVICE void reduce_as(const Block &block, Element element, const Reduction &job) {
    // Two terms leave room for more of each, as far as the totals fit in 16 registers.
    constexpr int vectors = 4 * sizeof(typename Element::Code) / sizeof(typename Element::Wide);
    if (vectors > 1 && job.term_count <= 2)
        Reducer<Element, 2, vectors>{block.shared, element, job, {}}.run(block.threads);
    else
        Reducer<Element, 8, 1>{block.shared, element, job, {}}.run(block.threads);
}

DEVICE void reduce(const Block &block, const Reduction &job) {
    const tutti_gpu_collective &collective = block.shared.collective;
    with_element(uniform(collective.element), uniform(collective.is_signed), collective.format,
                 [&](auto element) { reduce_as(block, element, job); });
}
