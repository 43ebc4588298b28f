#include "tools/tutti/perf_check.h"

#include <string.h>

/* Elements are made and compared in batches, with a loop for each width. */
enum { BATCH = 1024 };

/* What `source` has in its input from `offset` on; or, for ALL_RANKS, what those positions reduce to. */
static void make_batch(const struct call *call, const struct pattern *pattern, int source, size_t offset, size_t count,
                       uint64_t *batch) {
    if (!tutti_reduces(call->collective)) {
        uint64_t seed = scramble(pattern->seed, (uint64_t)source);
        for (size_t i = 0; i < count; i++)
            batch[i] = scramble(seed, offset + i);
        return;
    }
    uint64_t choices = count_samples(call->nranks);
    for (size_t i = 0; i < count; i++) {
        const struct sample *sample = &pattern->samples[(scramble(pattern->seed, offset + i) >> 32) * choices >> 32];
        batch[i] = source == ALL_RANKS ? sample->result : sample->input;
    }
}

enum action { WRITE, WRITE_INVERTED, COMPARE };

#define DEFINE_APPLY(bits)                                                                                             \
    static size_t apply_##bits(enum action action, const uint64_t *batch, size_t count, void *buffer) {                \
        uint##bits##_t *elements = buffer;                                                                             \
        size_t wrong = 0;                                                                                              \
        for (size_t i = 0; i < count; i++) {                                                                           \
            if (action == COMPARE)                                                                                     \
                wrong += elements[i] != (uint##bits##_t)batch[i];                                                      \
            else                                                                                                       \
                elements[i] = (uint##bits##_t)(action == WRITE ? batch[i] : ~batch[i]);                                \
        }                                                                                                              \
        return wrong;                                                                                                  \
    }
DEFINE_APPLY(8)
DEFINE_APPLY(16)
DEFINE_APPLY(32)
DEFINE_APPLY(64)

static __typeof__(apply_8) *const apply_by_shift[] = {apply_8, apply_16, apply_32, apply_64};

static uint64_t apply_to_piece(enum action action, const struct call *call, const struct pattern *pattern,
                               struct piece piece, char *buffer) {
    unsigned shift = tutti_type_log2(call->type);
    uint64_t batch[BATCH], wrong = 0;
    for (size_t done = 0; done < piece.count; done += BATCH) {
        size_t count = tutti_min(BATCH, piece.count - done);
        make_batch(call, pattern, piece.source, piece.source_offset + done, count, batch);
        wrong += apply_by_shift[shift](action, batch, count, buffer + ((piece.offset + done) << shift));
    }
    return wrong;
}

static uint64_t apply_to_output(enum action action, const struct call *call, const struct pattern *pattern) {
    uint64_t wrong = 0;
    for (int index = 0; index < count_pieces(call); index++)
        wrong += apply_to_piece(action, call, pattern, find_piece(call, index), call->output);
    return wrong;
}

/* The input comes second, since in place it overlaps the output. */
void fill_buffers(const struct call *call, const struct pattern *pattern) {
    apply_to_output(WRITE_INVERTED, call, pattern);
    apply_to_piece(WRITE, call, pattern, (struct piece){.source = call->rank, .count = input_count(call)}, call->input);
}

uint64_t count_wrong(const struct call *call, const struct pattern *pattern) {
    return apply_to_output(COMPARE, call, pattern);
}

struct mismatch find_first_wrong(const struct call *call, const struct pattern *pattern) {
    unsigned shift = tutti_type_log2(call->type);
    for (int index = 0; index < count_pieces(call); index++) {
        struct piece piece = find_piece(call, index);
        for (size_t i = 0; i < piece.count; i++) {
            struct mismatch mismatch = {.element = piece.offset + i};
            make_batch(call, pattern, piece.source, piece.source_offset + i, 1, &mismatch.expected);
            mismatch.expected &= UINT64_MAX >> (64 - (8 << shift));
            memcpy(&mismatch.found, call->output + (mismatch.element << shift), (size_t)1 << shift);
            if (mismatch.found != mismatch.expected)
                return mismatch;
        }
    }
    return (struct mismatch){0};
}

void store_element(ncclDataType_t type, uint64_t bits, void *element) {
    apply_by_shift[tutti_type_log2(type)](WRITE, &bits, 1, element);
}
