// Runs a rank's collectives on one channel. In a round, one thread manages each source or target, and all move data.
#pragma once

#include "kernels/hip/connection.hpp"
#include "kernels/hip/reduce.hpp"

// An operand, and its part in this pass.
struct Part {
    const tutti_gpu_operand &operand;
    bool active = false;
    uint32_t bytes = 0;
    uint64_t offset = 0; // from the start of its range

    DEVICE bool is(tutti_gpu_role role) const {
        return operand.role == role;
    }

    DEVICE bool sends() const {
        return active && operand.place >= TUTTI_GPU_ON_CONNECTION && (is(TUTTI_GPU_TO) || is(TUTTI_GPU_FORWARD));
    }

    DEVICE bool receives() const {
        return active && operand.place >= TUTTI_GPU_ON_CONNECTION && !sends();
    }
};

struct Round {
    Block &block;
    const tutti_gpu_round &round;
    const tutti_gpu_operand *operands;
    uint32_t channel, pass;

    DEVICE tutti_gpu_address workspace() const {
        return block.shared.work.workspace + channel * block.shared.work.workspace_stride;
    }

    // An empty range still has a first slice, so that ranks compare calls. A shot goes to every peer, even if empty.
    DEVICE Part find_part() const {
        const tutti_gpu_collective &collective = block.shared.collective;
        Part part = {operands[least(thread_index(), round.operand_count - 1u)]};
        const tutti_gpu_operand &operand = part.operand;
        if (thread_index() >= round.operand_count)
            return part;
        const uint32_t turn = pass - operand.lag;
        const uint32_t shift = operand.partial ? collective.partial_log2 : collective.type_log2;
        const uint32_t slice = tutti_gpu_slice(&collective, operand.count);
        const uint64_t first = ((uint64_t)turn * collective.channels + channel) * slice;
        const bool is_shot = round.protocol >= TUTTI_GPU_FIRST_SHOT && operand.place == TUTTI_GPU_ON_CONNECTION;
        part.active = pass >= operand.lag && (first == 0 || first < operand.count || is_shot);
        const uint32_t count = part.active && first < operand.count ? least<uint64_t>(slice, operand.count - first) : 0;
        part.bytes = count << shift;
        part.offset = operand.place == TUTTI_GPU_IN_SCRATCH
                          ? (uint64_t)(turn % collective.scratch_copies) * collective.slice << collective.partial_log2
                          : first << shift;
        block.shared.counts[thread_index()] = count;
        return part;
    }

    DEVICE tutti_gpu_header make_header(const Part &part) const {
        constexpr uint64_t count_bits = (1ull << 56) - 1;
        const tutti_gpu_collective &collective = block.shared.collective;
        const uint64_t count = collective.counts_vary ? part.operand.count & count_bits : 0;
        return {{collective.signature[0] | count, add_to_sequence(collective.signature[1], block.collective_sequence)},
                collective.scalar,
                0};
    }

    DEVICE void show_term(const Part &part, uint64_t scalar) const {
        Job &job = block.shared.jobs[part.operand.job];
        const bool is_readable = !job.from_flag && job.from % sizeof(Vector) == 0;
        job.to = is_readable ? job.from : workspace() + part.operand.detail;
        job.to_flag = 0;
        job.bytes = is_readable ? 0 : part.bytes;
        block.shared.addresses[thread_index()] = job.to;
        block.shared.scalars[thread_index()] = scalar;
    }

    // Fills in what the block needs of an operand that is local, or that has nothing to do.
    DEVICE void show_local(const Part &part) const {
        const tutti_gpu_operand &operand = part.operand;
        const tutti_gpu_address address =
            (operand.place == TUTTI_GPU_IN_SCRATCH ? workspace() : 0) + operand.address + part.offset;
        Job &job = block.shared.jobs[operand.job];
        if (part.is(TUTTI_GPU_TO)) {
            job.to = address;
            job.to_flag = 0;
            job.bytes = part.bytes;
        } else if (part.is(TUTTI_GPU_FROM) || part.is(TUTTI_GPU_TERM)) {
            job.from = address;
            job.from_flag = 0;
        } else {
            block.shared.addresses[thread_index()] = address;
        }
        if (part.is(TUTTI_GPU_TERM))
            show_term(part, block.shared.collective.scalar);
    }

    DEVICE void find_handoff(const Part &part, Connection &conn) const {
        const tutti_gpu_collective &collective = block.shared.collective;
        const uint32_t number =
            collective.first_handoff + pass * collective.handoff_count + (uint32_t)part.operand.address;
        conn.handoff = block.shared.work.handoffs +
                       (channel * TUTTI_GPU_HANDOFFS + number % TUTTI_GPU_HANDOFFS) * sizeof(tutti_gpu_handoff);
        if (part.sends() && part.operand.detail)
            conn.place = block.shared.work.first_sends + part.operand.detail - 1 + part.offset;
    }

    DEVICE void prepare(const Part &part, Connection &conn, tutti_gpu_header &header) const {
        if (part.active && part.operand.place == TUTTI_GPU_ON_NETWORK)
            find_handoff(part, conn);
        else if (part.sends() || part.receives())
            conn.open();
        else if (thread_index() < round.operand_count)
            show_local(part);
        converge();
        if (part.sends()) {
            conn.await(block, header.signature, [&] { return conn.has_room(part.bytes); });
            if (part.is(TUTTI_GPU_FORWARD))
                block.shared.addresses[thread_index()] = conn.data(part.bytes);
            else
                conn.aim(block.shared.jobs[part.operand.job], header, part.bytes,
                         part.operand.detail && !conn.handoff && block.may_zero_copy ? part.operand.detail + part.offset
                                                                                     : 0);
        }
    }

    DEVICE void await(const Part &part, Connection &conn, tutti_gpu_header &header) const {
        Job &job = block.shared.jobs[part.operand.job];
        conn.await(block, header.signature, [&] { return conn.try_receive(block, job, header, part.bytes); });
        if (conn.handoff && block.shared.collective.fold == TUTTI_FOLD_SCALED_SUM)
            header.scalar = poll(conn.handoff, WORD_OF(tutti_gpu_handoff, scalar));
        if (part.is(TUTTI_GPU_TERM))
            show_term(part, header.scalar);
    }

    // Returns true if an average must scale its terms before it adds them; see tutti_average_scale.
    DEVICE bool scales_first(const Reduction &job) const {
        const bool has_all_inputs = job.term_count == job.divisor && !job.partial_terms;
        return uniform_address(block.shared.collective.scalar) &&
               (!has_all_inputs || job.divisor > TUTTI_MOST_UNSCALED_RANKS);
    }

    DEVICE void reduce_all() const {
        const tutti_gpu_collective &collective = block.shared.collective;
        for (uint32_t result = uniform(round.first_result);
             result < uniform(round.operand_count - round.forward_count);) {
            const bool biased = uniform(operands[result].role) == TUTTI_GPU_BIASED_RESULT;
            const bool partial = uniform(operands[result].partial);
            const uint32_t fold = uniform(collective.fold);
            Reduction job = {result,
                             uniform(operands[result].term_count),
                             uniform(block.shared.counts[result]),
                             biased && fold > TUTTI_FOLD_MIN ? (uint32_t)TUTTI_FOLD_SUM : fold,
                             biased || partial ? 0 : uniform(collective.divisor),
                             uniform(operands[result].partial_terms),
                             uniform(round.forward_count),
                             partial,
                             uniform(collective.partial_log2) > uniform(collective.type_log2)};
            if (job.fold == TUTTI_FOLD_AVERAGE && scales_first(job))
                job.fold = TUTTI_FOLD_SCALED_SUM;
            reduce(block, job);
            result += 1 + job.term_count;
        }
    }

    DEVICE void pad_shots() const {
        if (uniform(round.protocol) < TUTTI_GPU_FIRST_SHOT || !TUTTI_GPU_SHOT_PADS(block.shot))
            return;
        for (const tutti_gpu_operand *to = operands; to < operands + round.operand_count; to++)
            if (to->role == TUTTI_GPU_TO && to->place == TUTTI_GPU_ON_CONNECTION)
                pad(block.shared.jobs[to->job].to, block.shared.jobs[to->job].bytes,
                    LOAD(to->address, tutti_gpu_connection_info, shot_buffer_bytes), thread_index(), block.threads);
    }

    // Returns false if the block has failed. The first turn of the loop sends, and the second receives.
    DEVICE bool exchange(const Part &part, Connection &conn) const {
        tutti_gpu_header header = make_header(part);
        const uint32_t sends = uniform(round.send_count), jobs = uniform(round.job_count);
        prepare(part, conn, header);
        for (uint32_t receiving = !sends; receiving < 1u + (jobs > sends); receiving++) {
            converge();
            if (receiving && part.receives())
                await(part, conn, header);
            if (block.has_failed())
                return false;
            if (!receiving)
                pad_shots();
            do_jobs(block, receiving ? sends : 0, receiving ? jobs - sends : sends,
                    uniform(block.shared.collective.largest_frame));
            const bool publishes = !receiving && part.sends() && part.is(TUTTI_GPU_TO);
            const Job &job = block.shared.jobs[part.operand.job];
            if (publishes && (conn.zero_copy || job.to == job.from))
                conn.expose(job.from, part.bytes, round.sends_results || pass == part.operand.lag);
            // A header need not wait for data that is LL or zero-copy.
            const bool early = conn.zero_copy || conn.data_flag(part.bytes);
            if (publishes && early)
                conn.publish(header, part.bytes);
            if (block.has_failed())
                return false;
            if (publishes && !early)
                conn.publish(header, part.bytes);
        }
        return true;
    }

    DEVICE bool run() const {
        const Part part = find_part();
        Connection conn = {part.operand.address, channel, part.sends(), uniform(round.protocol), block.shot};
        if (!exchange(part, conn))
            return false;
        if (uniform(round.first_result) < uniform(round.operand_count)) {
            reduce_all();
            barrier();
        }
        block.shot += conn.protocol >= TUTTI_GPU_FIRST_SHOT;
        if (part.receives())
            conn.acknowledge(block, make_header(part));
        if (uniform(round.forward_count) && block.has_failed()) // a term may have been withdrawn while it was read
            return false;
        if (part.sends() && part.is(TUTTI_GPU_FORWARD))
            conn.publish(make_header(part), part.bytes);
        converge();
        if (part.sends() && conn.zero_copy && round.awaits_readers)
            conn.await(block, make_header(part).signature, [&] { return conn.is_acknowledged(conn.frame); });
        return !block.has_failed();
    }

    // After a failure the stream will go on, and may change what the peers have yet to read in place.
    DEVICE void withdraw() const {
        const tutti_gpu_operand &operand = operands[least(thread_index(), round.operand_count - 1u)];
        if (operand.role != TUTTI_GPU_TO || operand.place != TUTTI_GPU_ON_CONNECTION || !operand.detail)
            return;
        Connection conn = {operand.address, channel, true};
        conn.open();
        conn.withdraw();
    }
};

// Calls `action` for each round of the collective at `start`, until it returns false.
template <class Action>
DEVICE bool for_each_round(Block &block, uint32_t start, uint32_t channel, uint32_t pass, Action action) {
    uint32_t offset = start + sizeof(tutti_gpu_collective);
    for (uint32_t left = uniform(block.shared.collective.round_count); left; left--) {
        const uint32_t operands = uniform(block.fetch<tutti_gpu_round>(offset)->operand_count);
        const uint32_t bytes = sizeof(tutti_gpu_round) + operands * sizeof(tutti_gpu_operand);
        const tutti_gpu_round *round = block.fetch<tutti_gpu_round>(offset, bytes);
        if (!action(Round{block, *round, (const tutti_gpu_operand *)(round + 1), channel, pass}))
            return false;
        offset += bytes;
    }
    return true;
}

// Counts a block in, once its stores can be seen. Returns true in the last of `blocks`, which has reset the counter.
DEVICE bool arrives_last(tutti_gpu_address counter, uint32_t blocks) {
    release();
    return fetch_add(counter, 1) == blocks - 1 && fetch_add(counter, 0 - (uint64_t)blocks);
}

// This is a grid barrier across the work record's blocks.
DEVICE bool grid_barrier(Block &block) {
    const tutti_gpu_address arrivals = ADDRESS_OF(block.shared.work.state, tutti_gpu_state, arrivals);
    const tutti_gpu_address generation = ADDRESS_OF(block.shared.work.state, tutti_gpu_state, generation);
    if (thread_index() == 0) {
        const uint64_t current = poll(generation);
        if (arrives_last(arrivals, block.shared.work.channels))
            post(generation, 0, current + 1);
        for (uint32_t polls = 0; poll(generation) == current && block.persists(polls);) {
        }
        acquire();
    }
    return !block.has_failed();
}

DEVICE void read_scalar(tutti_gpu_collective &collective) {
    if (thread_index() == 0)
        for (uint32_t i = 0; i < 1u << collective.type_log2; i++)
            collective.scalar |= (uint64_t)load<uint8_t>(collective.scalar_at + i) << 8 * i;
    barrier();
}

DEVICE bool run_collective(Block &block, uint32_t start, uint32_t channel) {
    tutti_gpu_collective &collective = block.shared.collective;
    if (uniform(collective.follows_hazard) && !grid_barrier(block))
        return false;
    const uint32_t channels = uniform(collective.channels), slices = uniform(collective.slice_count);
    if (channel >= least(channels, slices))
        return true;
    if (uniform_address(collective.scalar_at))
        read_scalar(collective);
    const uint32_t passes = (slices - channel + channels - 1) / channels + uniform(collective.max_lag);
    for (uint32_t pass = 0; pass < passes; pass++) {
        if (!for_each_round(block, start, channel, pass, [](const Round &round) { return round.run(); })) {
            for_each_round(block, start, channel, pass, [](const Round &round) { return round.withdraw(), true; });
            return false;
        }
    }
    return true;
}

DEVICE bool run_collectives(Block &block, uint32_t offset, uint32_t channel) {
    const tutti_gpu_address state = uniform_address(block.shared.work.state);
    const tutti_gpu_address lock = ADDRESS_OF(state, tutti_gpu_state, locks) + 8ull * channel;
    const tutti_gpu_address shots = ADDRESS_OF(state, tutti_gpu_state, shots) + 4ull * channel;
    for (uint32_t polls = 0; thread_index() == 0 && !try_lock(lock) && block.persists(polls);) {
    }
    if (block.has_failed())
        return false;
    block.shot = uniform(load<uint32_t>(shots));
    for (uint32_t left = uniform(block.shared.work.collective_count); left; left--) {
        block.keep(block.shared.collective, offset);
        if (!run_collective(block, offset, channel))
            return false;
        offset += uniform(block.shared.collective.bytes);
    }
    if (thread_index() == 0) {
        store(shots, block.shot);
        unlock(lock);
    }
    return true;
}
