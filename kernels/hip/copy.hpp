// Runs a block's copy jobs. Neighbouring waves take different jobs, so that all connections are busy at once.
#pragma once

#include "kernels/hip/block.hpp"

// Each lane has this many loads in flight.
constexpr uint32_t COPY_UNROLL = 4;

// A load past the end repeats the last unit, so that none has a branch around it.
template <class Unit> DEVICE void copy_units(tutti_gpu_address to, tutti_gpu_address from, uint32_t count) {
    for (uint32_t first = thread_index() % wave_size(); first < count; first += COPY_UNROLL * wave_size()) {
        Unit units[COPY_UNROLL];
        UNROLLED
        for (uint32_t i = 0; i < COPY_UNROLL; i++)
            units[i] = at<Unit>(from)[least(first + i * wave_size(), count - 1)];
        UNROLLED
        for (uint32_t i = 0; i < COPY_UNROLL; i++)
            if (first + i * wave_size() < count)
                at<Unit>(to)[first + i * wave_size()] = units[i];
    }
}

DEVICE void copy_simple(tutti_gpu_address to, tutti_gpu_address from, uint32_t bytes) {
    uint32_t misalignment = (uint32_t)(to | from), rest = bytes;
    if (misalignment % sizeof(Vector) == 0) {
        copy_units<Vector>(to, from, bytes / sizeof(Vector));
        rest %= sizeof(Vector);
    } else if (misalignment % 4 == 0) {
        copy_units<uint32_t>(to, from, bytes / 4);
        rest %= 4;
    } else if (misalignment % 2 == 0) {
        copy_units<uint16_t>(to, from, bytes / 2);
        rest %= 2;
    }
    copy_units<uint8_t>(to + bytes - rest, from + bytes - rest, rest);
}

// These move the first `bytes` of a word, or all of it, at any alignment.
DEVICE uint32_t load_word(tutti_gpu_address from, uint32_t bytes) {
    if (from % 4 == 0 && bytes >= 4)
        return *at<uint32_t>(from);
    uint32_t word = 0;
    UNROLLED
    for (uint32_t i = 0; i < 4; i++)
        word |= (uint32_t)at<uint8_t>(from)[least(i, bytes - 1)] << 8 * i;
    return word;
}

DEVICE void store_word(tutti_gpu_address to, uint32_t word, uint32_t bytes) {
    if (to % 4 == 0 && bytes >= 4) {
        *at<uint32_t>(to) = word;
        return;
    }
    UNROLLED
    for (uint32_t i = 0; i < 4; i++)
        if (i < bytes)
            at<uint8_t>(to)[i] = (uint8_t)(word >> 8 * i);
}

// A header goes ahead of LL data, so a sender that dies may leave just the header.
DEVICE bool persists_for_data(Block &block, const Job &listed, uint32_t &polls) {
    if (!block.persists(polls) || polls % POLLS_PER_CHECK)
        return !block.gave_up;
    const tutti_gpu_address header = listed.from - offsetof(tutti_gpu_slot, small);
    ROLLED
    for (uint32_t i = 0; i < 2; i++)
        post(listed.watch, WORD_OF(tutti_gpu_watch, own) + i,
             poll(header, 2 * i + 1) << 32 | (uint32_t)poll(header, 2 * i));
    post(listed.watch, WORD_OF(tutti_gpu_watch, polls), polls);
    release();
    post(listed.watch, 0, TUTTI_GPU_WAITING);
    return true;
}

// `job` is a uniform copy of `listed`.
DEVICE void copy_ll(Block &block, const Job &job, const Job &listed) {
    const uint32_t count = (job.bytes + 3) / 4;
    for (uint32_t first = thread_index() % wave_size(); first < count; first += COPY_UNROLL * wave_size()) {
        uint64_t words[COPY_UNROLL];
        uint32_t polls = 0;
        bool missing;
        do {
            missing = false;
            UNROLLED
            for (uint32_t i = 0; i < COPY_UNROLL; i++) {
                uint64_t index = least(first + i * wave_size(), count - 1);
                words[i] =
                    job.from_flag ? poll(job.from, index) : load_word(job.from + 4 * index, job.bytes - 4 * index);
            }
            UNROLLED
            for (uint64_t word : words)
                missing |= word >> 32 != job.from_flag;
        } while (missing && persists_for_data(block, listed, polls));
        if (polls >= POLLS_PER_CHECK && !missing)
            post(listed.watch, 0, TUTTI_GPU_FINE);
        UNROLLED
        for (uint32_t i = 0; i < COPY_UNROLL; i++) {
            uint64_t index = first + i * wave_size();
            if (index < count && job.to_flag)
                post(job.to, index, TUTTI_GPU_WORD(words[i], job.to_flag));
            else if (index < count && !missing)
                store_word(job.to + 4 * index, (uint32_t)words[i], job.bytes - 4 * index);
        }
    }
}

// No job has more than `largest` bytes.
DEVICE void do_jobs(Block &block, uint32_t first_job, uint32_t job_count, uint32_t largest) {
    const uint32_t piece = COPY_UNROLL * wave_size() * TUTTI_GPU_VECTOR_BYTES, pieces = (largest + piece - 1) / piece;
    for (uint32_t turn = uniform(thread_index() / wave_size()); turn < job_count * pieces;
         turn += block.threads / wave_size()) {
        const Job &listed = block.shared.jobs[first_job + turn % job_count];
        const uint32_t offset = turn / job_count * piece, bytes = uniform(listed.bytes);
        if (offset >= bytes)
            continue;
        const Job job = {uniform_address(listed.to),        uniform_address(listed.from),        bytes,
                         (uint16_t)uniform(listed.to_flag), (uint16_t)uniform(listed.from_flag), 0};
        if (job.to_flag || job.from_flag)
            copy_ll(block, job, listed);
        else if (job.to != job.from) // the network uses a registered buffer in place
            copy_simple(job.to + offset, job.from + offset, least(piece, bytes - offset));
    }
}
