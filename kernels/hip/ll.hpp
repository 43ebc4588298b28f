// LL data. A unit of 8 bytes travels as a vector of two words, each of which is half data and half flag.
#pragma once

#include "kernels/hip/platform.hpp"

using Unit = uint64_t;

DEVICE Unit make_unit(uint32_t low, uint32_t high) {
    return (Unit)high << 32 | low;
}

DEVICE Vector flagged(Unit unit, uint32_t flag) {
    return Vector{(uint32_t)unit, flag, (uint32_t)(unit >> 32), flag};
}

DEVICE bool has_flag(Vector words, uint32_t flag) {
    return words[1] == flag && words[3] == flag;
}

DEVICE Unit unit_of(Vector words) {
    return make_unit(words[0], words[2]);
}

// Returns the bytes of LL words that carry this much data.
DEVICE uint32_t ll_bytes(uint32_t bytes) {
    return (bytes + TUTTI_GPU_UNIT_BYTES - 1) / TUTTI_GPU_UNIT_BYTES * TUTTI_GPU_VECTOR_BYTES;
}

// See TUTTI_GPU_FLAG. The words have room for `capacity` bytes. `lanes` threads share the work.
DEVICE void pad(tutti_gpu_address words, uint32_t data_bytes, uint32_t capacity, uint32_t lane, uint32_t lanes) {
    ROLLED
    for (uint32_t word = ll_bytes(data_bytes) / sizeof(uint64_t) + lane; word < capacity / sizeof(uint64_t);
         word += lanes)
        post(words, word, 0);
}

DEVICE uint32_t shot_buffer_offset(uint32_t channel, uint32_t shot, uint32_t buffer_bytes) {
    return (2 * channel + shot % 2) * buffer_bytes;
}
