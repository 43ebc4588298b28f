// Runs a block's copy jobs. Neighbouring waves take different jobs, so that all connections are busy at once.
#pragma once

#include "kernels/hip/block.hpp"
#include "kernels/hip/ll.hpp"

// A wave moves a job in pieces of this many vectors for each lane.
constexpr uint32_t COPY_UNROLL = 4;

DEVICE uint32_t lane_index() {
    return thread_index() % wave_size();
}

// Calls `action` with a uniform copy of each of this wave's pieces, and with its job.
template <class Action>
DEVICE void for_each_piece(const Block &block, uint32_t first_job, uint32_t job_count, uint32_t largest,
                           Action action) {
    const uint32_t piece = COPY_UNROLL * wave_size() * TUTTI_GPU_VECTOR_BYTES, pieces = (largest + piece - 1) / piece;
    for (uint32_t turn = uniform(thread_index() / wave_size()); turn < job_count * pieces;
         turn += block.threads / wave_size()) {
        const Job &job = block.shared.jobs[first_job + turn % job_count];
        const uint32_t offset = turn / job_count * piece, bytes = uniform(job.bytes);
        const tutti_gpu_address to = uniform_address(job.to), from = uniform_address(job.from);
        const uint16_t to_flag = uniform(job.to_flag), from_flag = uniform(job.from_flag);
        if (offset < bytes && to != from) // the network uses a registered buffer in place
            action(Job{to + (to_flag ? 2 * offset : offset),
                       from + (from_flag ? 2 * offset : offset),
                       least(piece, bytes - offset),
                       to_flag,
                       from_flag,
                       0,
                       {}},
                   job);
    }
}

// Returns how much of a piece can be copied as vectors.
DEVICE uint32_t vector_bytes(const Job &piece) {
    const bool is_plain = !piece.to_flag && !piece.from_flag && (piece.to | piece.from) % sizeof(Vector) == 0;
    return is_plain ? piece.bytes / TUTTI_GPU_VECTOR_BYTES * TUTTI_GPU_VECTOR_BYTES : 0;
}

// AMD's loads and stores complete in order, so a wave loads its next piece before it stores this one. It then never
// waits for its latest stores, and has one to two pieces on the links. The windows' bounds take the place of branches.
DEVICE void copy_vectors(const Block &block, uint32_t first_job, uint32_t job_count, uint32_t largest) {
    Vector held[COPY_UNROLL] = {};
    Window target = {0, 0};
    const uint32_t first = lane_index() * TUTTI_GPU_VECTOR_BYTES;
    const auto offset_of = [&](uint32_t i) { return first + i * wave_size() * TUTTI_GPU_VECTOR_BYTES; };
    const auto store_held = [&] {
        UNROLLED
        for (uint32_t i = 0; i < COPY_UNROLL; i++)
            push_vector(target, offset_of(i), held[i]);
    };
    for_each_piece(block, first_job, job_count, largest, [&](const Job &piece, const Job &) {
        const uint32_t bytes = vector_bytes(piece);
        Vector next[COPY_UNROLL];
        if (!bytes)
            return;
        UNROLLED
        for (uint32_t i = 0; i < COPY_UNROLL; i++)
            next[i] = load_vector({piece.from, bytes}, offset_of(i));
        store_held();
        keep_schedule();
        UNROLLED
        for (uint32_t i = 0; i < COPY_UNROLL; i++)
            held[i] = next[i];
        target = {piece.to, bytes};
    });
    store_held();
}

// A load past the end repeats the last element, so that none has a branch around it.
template <class T> DEVICE void copy_elements(tutti_gpu_address to, tutti_gpu_address from, uint32_t count) {
    for (uint32_t first = lane_index(); first < count; first += COPY_UNROLL * wave_size()) {
        T elements[COPY_UNROLL];
        UNROLLED
        for (uint32_t i = 0; i < COPY_UNROLL; i++)
            elements[i] = load<T>(from + least(first + i * wave_size(), count - 1) * sizeof(T));
        UNROLLED
        for (uint32_t i = 0; i < COPY_UNROLL; i++)
            if (first + i * wave_size() < count)
                push(to + (first + i * wave_size()) * sizeof(T), elements[i]);
    }
}

DEVICE void copy_narrow(tutti_gpu_address to, tutti_gpu_address from, uint32_t bytes) {
    uint32_t misalignment = (uint32_t)(to | from), rest = bytes;
    if (misalignment % 4 == 0) {
        copy_elements<uint32_t>(to, from, bytes / 4);
        rest %= 4;
    } else if (misalignment % 2 == 0) {
        copy_elements<uint16_t>(to, from, bytes / 2);
        rest %= 2;
    }
    copy_elements<uint8_t>(to + bytes - rest, from + bytes - rest, rest);
}

// These move the first `bytes` of a word, or all of it, at any alignment.
DEVICE uint32_t load_word(tutti_gpu_address from, uint32_t bytes) {
    if (from % 4 == 0 && bytes >= 4)
        return load<uint32_t>(from);
    uint32_t word = 0;
    UNROLLED
    for (uint32_t i = 0; i < 4; i++)
        word |= (uint32_t)load<uint8_t>(from + least(i, bytes - 1)) << 8 * i;
    return word;
}

DEVICE void store_word(tutti_gpu_address to, uint32_t word, uint32_t bytes) {
    if (to % 4 == 0 && bytes >= 4) {
        store(to, word);
        return;
    }
    UNROLLED
    for (uint32_t i = 0; i < 4; i++)
        if (i < bytes)
            store(to + i, (uint8_t)(word >> 8 * i));
}

constexpr uint32_t LL_UNROLL = 2;

DEVICE uint32_t unit_offset(uint32_t first, uint32_t i) {
    return first + i * wave_size() * TUTTI_GPU_UNIT_BYTES;
}

DEVICE void send_ll(const Job &piece) {
    const uint32_t last_word = (piece.bytes - 1) / 4 * 4;
    for (uint32_t first = lane_index() * TUTTI_GPU_UNIT_BYTES; first < piece.bytes;
         first = unit_offset(first, LL_UNROLL)) {
        uint32_t words[2 * LL_UNROLL];
        UNROLLED
        for (uint32_t i = 0; i < 2 * LL_UNROLL; i++) {
            const uint32_t offset = least(unit_offset(first, i / 2) + i % 2 * 4, last_word);
            words[i] = load_word(piece.from + offset, piece.bytes - offset);
        }
        UNROLLED
        for (size_t i = 0; i < LL_UNROLL; i++)
            post_vector({piece.to, ll_bytes(piece.bytes)}, 2 * unit_offset(first, i),
                        flagged(make_unit(words[2 * i], words[2 * i + 1]), piece.to_flag));
    }
}

// A header may go ahead of LL data, so a sender that dies may leave just the header.
DEVICE void receive_ll(Block &block, const Job &piece, const Job &job) {
    const uint32_t last_vector = ll_bytes(piece.bytes) - TUTTI_GPU_VECTOR_BYTES;
    for (uint32_t first = lane_index() * TUTTI_GPU_UNIT_BYTES; first < piece.bytes;
         first = unit_offset(first, LL_UNROLL)) {
        Vector words[LL_UNROLL];
        uint32_t polls = 0;
        for (;;) {
            bool arrived = true;
            UNROLLED
            for (uint32_t i = 0; i < LL_UNROLL; i++) {
                words[i] =
                    poll_vector({piece.from, ll_bytes(piece.bytes)}, least(2 * unit_offset(first, i), last_vector));
                arrived &= has_flag(words[i], piece.from_flag);
            }
            if (arrived)
                break;
            if (!block.persists(polls))
                return;
            if (is_time_to_report(polls))
                report_wait(job.watch, job.signature, piece.from_flag, polls);
        }
        if (polls >= POLLS_PER_CHECK)
            report_end_of_wait(job.watch);
        UNROLLED
        for (uint32_t i = 0; i < 2 * LL_UNROLL; i++) {
            const uint32_t offset = unit_offset(first, i / 2) + i % 2 * 4;
            if (offset < piece.bytes)
                store_word(piece.to + offset, words[i / 2][(int)i % 2 * 2], piece.bytes - offset);
        }
    }
}

// No job has more than `largest` bytes.
DEVICE void do_jobs(Block &block, uint32_t first_job, uint32_t job_count, uint32_t largest) {
    copy_vectors(block, first_job, job_count, largest);
    for_each_piece(block, first_job, job_count, largest, [&](const Job &piece, const Job &job) {
        const uint32_t done = vector_bytes(piece);
        if (piece.to_flag)
            send_ll(piece);
        else if (piece.from_flag)
            receive_ll(block, piece, job);
        else if (done < piece.bytes)
            copy_narrow(piece.to + done, piece.from + done, piece.bytes - done);
    });
}
