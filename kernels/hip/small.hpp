// The small kernels: an all-reduce, a reduce-scatter or an all-gather in one or two shots (memory.h). They follow the
// interpreter's protocol, so each rank may choose either.
//
// On AMD's GPUs a wave's load completes only after its earlier stores, so a wave that sent and then polled would wait
// for a round trip. Each group of waves therefore has one role. The block has one barrier: before it every input has
// been read and every signature checked, and only after it is any output stored.
#pragma once

#include "kernels/hip/small_headers.hpp"
#include "kernels/hip/small_reduce.hpp"

struct Verdicts {
    uint64_t refusals[TUTTI_GPU_HEADER_THREADS / 8]; // a byte for each thread that checks a header
    uint32_t has_failed;
};

template <tutti_gpu_kernel_number kernel> struct SmallKernel : Waiter {
    // In a two-shot, the receivers send the second shot and the senders receive it.
    static constexpr bool has_two_shots = kernel == TUTTI_GPU_TWO_SHOT;
    // A thread of a peer's group has this many units under way.
    static constexpr uint32_t UNROLL = 4;

    tutti_gpu_small_call call;
    Verdicts &verdicts;
    uint32_t shot = 0, is_broken = 0;
    bool has_passed_barrier = false;

    // ---- Where things are ----

    DEVICE uint32_t start_of(uint32_t rank) const {
        return rank * call.stride + block_index() * call.frame_bytes;
    }

    // Returns the bytes of a rank's share that are this block's.
    DEVICE uint32_t bytes_of(uint32_t rank) const {
        const uint32_t bytes = least(call.frame_bytes, call.share - block_index() * call.frame_bytes);
        return !has_two_shots ? bytes : start_of(rank) < call.total ? least(bytes, call.total - start_of(rank)) : 0;
    }

    DEVICE Window input_for(uint32_t rank) const {
        return {call.input + start_of(kernel == TUTTI_GPU_ALL_GATHER ? 0 : rank), bytes_of(rank)};
    }

    DEVICE Window output_from(uint32_t rank) const {
        return {call.output + start_of(kernel == TUTTI_GPU_ONE_SHOT ? 0 : rank), bytes_of(rank)};
    }

    DEVICE tutti_gpu_address shot_counter() const {
        return ADDRESS_OF(call.state, tutti_gpu_state, shots) + 4ull * block_index();
    }

    DEVICE tutti_gpu_address buffers_to(uint32_t rank) const {
        return load_constant<tutti_gpu_address>(
            ADDRESS_OF(peer_info(call, rank), tutti_gpu_connection_info, peer_shots));
    }

    DEVICE tutti_gpu_address buffers_from(uint32_t rank) const {
        return load_constant<tutti_gpu_address>(
            ADDRESS_OF(peer_info(call, rank), tutti_gpu_connection_info, own_shots));
    }

    DEVICE Window words_in(tutti_gpu_address buffers, uint32_t number, uint32_t bytes) const {
        return {buffers + shot_buffer_offset(block_index(), number, call.shot_buffer_bytes), ll_bytes(bytes)};
    }

    // ---- The program's buffers, whose aligned words can be read whole ----

    DEVICE static Unit load_unit(Window from, uint32_t offset) {
        const uint32_t last = (from.bytes - 1) / 4 * 4;
        if (has_two_shots && !from.bytes)
            return 0;
        return make_unit(load<uint32_t>(from.start + least(offset, last)),
                         load<uint32_t>(from.start + least(offset + 4, last)));
    }

    DEVICE static void store_unit(Window to, uint32_t offset, Unit unit) {
        if (offset + TUTTI_GPU_UNIT_BYTES <= to.bytes) {
            store(to.start + offset, (uint32_t)unit);
            store(to.start + offset + 4, (uint32_t)(unit >> 32));
            return;
        }
        // Indexing by the offset would trip check_hoists.py.
        ROLLED
        for (tutti_gpu_address byte = to.start + offset; offset < to.bytes; offset++, unit >>= 8)
            store(byte++, (uint8_t)unit);
    }

    // ---- What all roles do ----

    // Call it once all of a role's first loads are under way, since it waits for those of `run`.
    DEVICE void begin() {
        const uint32_t zero = zero_here();
        shot = uniform(shot + zero);
        gave_up |= uniform(is_broken + zero) != 0;
    }

    DEVICE void pass_barrier() {
        uint64_t refusals = 0;
        if (has_passed_barrier)
            return;
        has_passed_barrier = true;
        if (shot)
            shared_barrier();
        else
            barrier(); // all threads must see the zeros that a header's thread has acquired
        UNROLLED
        for (uint64_t some : verdicts.refusals)
            refusals |= some;
        gave_up |= refusals != 0;
    }

    // The sets have a bit for each peer.
    DEVICE void report(uint32_t missing, uint32_t reported, uint32_t polls) const {
        const tutti_gpu_small_call fresh = read_again(call);
        ROLLED
        for (uint32_t rank = 0; rank < fresh.nranks; rank++) {
            const tutti_gpu_address watch = Connection{peer_info(fresh, rank), block_index(), false}.watch();
            if (missing >> rank & 1)
                report_wait(watch, fresh.signature, shot, polls);
            else if (reported >> rank & 1)
                report_end_of_wait(watch);
        }
    }

    // Calls `poll_once` until it returns no peers. One that dies may leave just its header, so this wait is reported
    // too.
    template <class Poll> DEVICE void await(Poll poll_once) {
        uint32_t polls = 0, reported = 0, missing;
        do {
            missing = poll_once();
            if (missing | reported) {
                if (missing && !persists(polls))
                    missing = 0;
                if (!missing || is_time_to_report(polls)) {
                    report(missing, reported, polls);
                    reported = missing;
                }
            }
        } while (missing);
    }

    // The first data is awaited together with the headers, and so before the barrier. But the very first shot's buffer
    // may hold junk until the headers have come.
    template <class Poll> DEVICE void receive(bool has_data, Poll poll_once) {
        if (!shot)
            pass_barrier();
        if (has_data && !gave_up)
            await(poll_once);
    }

    DEVICE void pad_shot(tutti_gpu_address buffers, uint32_t number, uint32_t bytes, uint32_t lane,
                         uint32_t lanes) const {
        if (TUTTI_GPU_SHOT_PADS(number) && !gave_up)
            pad(words_in(buffers, number, 0).start, bytes, call.shot_buffer_bytes, lane, lanes);
    }

    // ---- Headers ----

    DEVICE void send_headers(uint32_t lane) {
        HeaderThread thread(call, lane, true);
        begin();
        thread.conn.shot = shot;
        if (thread.has_peer && !gave_up)
            thread.send(*this);
        pass_barrier();
        thread.advance();
    }

    DEVICE void check_headers(uint32_t lane) {
        HeaderThread thread(call, lane, false);
        begin();
        thread.conn.shot = shot;
        if (thread.has_peer && !gave_up)
            thread.check(*this);
        if (lane < TUTTI_GPU_HEADER_THREADS)
            ((uint8_t *)verdicts.refusals)[lane] = gave_up;
        pass_barrier();
        thread.advance();
        if (lane == 0)
            push(shot_counter(), shot + 1 + has_two_shots);
    }

    // ---- A peer's group ----

    struct Member {
        uint32_t peer, lane;
    };

    DEVICE Member find_member(uint32_t thread) const {
        const uint32_t group = uniform(thread >> call.group_log2);
        return {group + (group >= call.rank), thread - (group << call.group_log2)};
    }

    DEVICE uint32_t group_step() const {
        return TUTTI_GPU_UNIT_BYTES << call.group_log2;
    }

    // Calls `action` for the units of a step. A short frame skips all but the first.
    template <class Action> DEVICE void for_each_unit(uint32_t bytes, uint32_t offset, Action action) const {
        action(0, offset);
        if (bytes <= group_step())
            return;
        UNROLLED
        for (uint32_t i = 1; i < UNROLL; i++)
            action(i, offset + i * group_step());
    }

    DEVICE void send_input(Member member) {
        const Window from = input_for(member.peer);
        tutti_gpu_address buffers = buffers_to(member.peer);
        uint32_t start = 0;
        do {
            const uint32_t first = start + member.lane * TUTTI_GPU_UNIT_BYTES;
            Unit units[UNROLL] = {};
            for_each_unit(from.bytes, first, [&](uint32_t i, uint32_t offset) { units[i] = load_unit(from, offset); });
            need_now(buffers);
            begin();
            if (!gave_up)
                for_each_unit(from.bytes, first, [&](uint32_t i, uint32_t offset) {
                    post_vector(words_in(buffers, shot, from.bytes), 2 * offset,
                                flagged(units[i], TUTTI_GPU_SHOT_FLAG(shot)));
                });
        } while ((start += UNROLL * group_step()) < from.bytes);
        pad_shot(buffers, shot, from.bytes, member.lane, 1u << call.group_log2);
        pass_barrier();
    }

    DEVICE void gather(Member member, tutti_gpu_address buffers, uint32_t number) {
        const Window to = output_from(member.peer), words = words_in(buffers, number, to.bytes);
        uint32_t start = 0;
        do {
            const uint32_t first = start + member.lane * TUTTI_GPU_UNIT_BYTES;
            Vector vectors[UNROLL] = {};
            receive(first < to.bytes, [&] {
                bool missing = false;
                for_each_unit(to.bytes, first,
                              [&](uint32_t i, uint32_t offset) { vectors[i] = poll_vector(words, 2 * offset); });
                for_each_unit(to.bytes, first, [&](uint32_t i, uint32_t offset) {
                    missing |= offset < to.bytes && !has_flag(vectors[i], TUTTI_GPU_SHOT_FLAG(number));
                });
                return (uint32_t)missing << member.peer;
            });
            pass_barrier();
            if (!gave_up)
                for_each_unit(to.bytes, first,
                              [&](uint32_t i, uint32_t offset) { store_unit(to, offset, unit_of(vectors[i])); });
        } while ((start += UNROLL * group_step()) < to.bytes);
    }

    // The groups take its steps in turn.
    DEVICE void copy_own_share(Member member) const {
        const Window from = input_for(call.rank), to = output_from(call.rank);
        const uint32_t step = UNROLL * group_step(), group = member.peer - (member.peer > call.rank);
        for (uint32_t start = group * step; start < to.bytes && !gave_up; start += (call.nranks - 1) * step) {
            const uint32_t first = start + member.lane * TUTTI_GPU_UNIT_BYTES;
            Unit units[UNROLL] = {};
            for_each_unit(to.bytes, first, [&](uint32_t i, uint32_t offset) { units[i] = load_unit(from, offset); });
            for_each_unit(to.bytes, first, [&](uint32_t i, uint32_t offset) { store_unit(to, offset, units[i]); });
        }
    }

    DEVICE void send(uint32_t thread) {
        const Member member = find_member(thread);
        send_input(member);
        if constexpr (has_two_shots)
            gather(member, buffers_from(member.peer), shot + 1);
        if constexpr (kernel == TUTTI_GPU_ALL_GATHER)
            copy_own_share(member);
    }

    DEVICE void receive_shares(uint32_t thread) {
        const Member member = find_member(thread);
        tutti_gpu_address buffers = buffers_from(member.peer);
        need_now(buffers);
        begin();
        gather(member, buffers, shot);
    }

    // ---- A reduction's receivers, each of which polls all peers at once ----

    // Gets a unit of each of the first RANKS ranks. The windows of those that are not peers are empty.
    template <uint32_t RANKS> DEVICE void receive_terms(Units &terms, uint32_t offset) {
        const uint32_t peers = ((1u << call.nranks) - 1) ^ 1u << call.rank;
        const Unit own = load_unit(input_for(call.rank), offset);
        tutti_gpu_address buffers[RANKS];
        UNROLLED
        for (uint32_t rank = 0; rank < RANKS; rank++)
            buffers[rank] = buffers_from(rank);
        UNROLLED
        for (tutti_gpu_address &buffer : buffers)
            need_now(buffer);
        begin();
        const Window words = words_in(0, shot, bytes_of(call.rank));
        receive(offset < bytes_of(call.rank), [&] {
            Vector vectors[RANKS];
            uint32_t missing = 0;
            UNROLLED
            for (uint32_t rank = 0; rank < RANKS; rank++)
                vectors[rank] =
                    poll_vector({buffers[rank] + words.start, peers >> rank & 1 ? words.bytes : 0}, 2 * offset);
            UNROLLED
            for (uint32_t rank = 0; rank < RANKS; rank++) {
                missing |= (uint32_t)!has_flag(vectors[rank], TUTTI_GPU_SHOT_FLAG(shot)) << rank;
                terms[rank] = unit_of(vectors[rank]);
            }
            return missing & peers;
        });
        UNROLLED
        for (uint32_t rank = 0; rank < RANKS; rank++)
            terms[rank] = rank == call.rank ? own : terms[rank];
    }

    DEVICE void forward(Unit result, uint32_t offset) const {
        ROLLED
        for (uint32_t rank = 0; rank < call.nranks; rank++)
            if (rank != call.rank)
                post_vector(words_in(buffers_to(rank), shot + 1, bytes_of(call.rank)), 2 * offset,
                            flagged(result, TUTTI_GPU_SHOT_FLAG(shot + 1)));
    }

    // Most calls take one step, which should not pay for preparing a loop. So each step reads the arguments anew.
    DEVICE void reduce(uint32_t thread) {
        uint32_t start = 0;
        do {
            const uint32_t offset = start + thread * TUTTI_GPU_UNIT_BYTES;
            Units terms = {};
            call = read_again(call);
            if (call.nranks == 2)
                receive_terms<2>(terms, offset);
            else if (call.nranks <= 4)
                receive_terms<4>(terms, offset);
            else
                receive_terms<TUTTI_GPU_SHOT_RANKS>(terms, offset);
            pass_barrier();
            if (offset < bytes_of(call.rank) && !gave_up) {
                const Unit result = reduce_units(call, terms);
                if constexpr (has_two_shots)
                    forward(result, offset);
                store_unit(output_from(call.rank), offset, result);
            }
        } while ((start += call.receivers * TUTTI_GPU_UNIT_BYTES) < bytes_of(call.rank));
        ROLLED
        for (uint32_t rank = 0; has_two_shots && TUTTI_GPU_SHOT_PADS(shot + 1) && rank < call.nranks; rank++)
            if (rank != call.rank)
                pad_shot(buffers_to(rank), shot + 1, bytes_of(call.rank), thread, call.receivers);
    }

    // ---- The whole ----

    DEVICE tutti_gpu_address lock() const {
        return ADDRESS_OF(call.state, tutti_gpu_state, locks) + 8ull * block_index();
    }

    // If the wait ends in vain, the other threads find the rank broken.
    DEVICE void take_lock() {
        if (thread_index() == 0) {
            for (uint32_t polls = 0; !try_lock(lock()) && persists(polls);) {
            }
            if (gave_up)
                post(call.state, WORD_OF(tutti_gpu_state, broken), 1);
            verdicts.has_failed = false;
        }
        barrier();
    }

    DEVICE void give_lock_back() const {
        if (gave_up)
            verdicts.has_failed = true;
        barrier();
        if (thread_index() == 0 && !verdicts.has_failed) {
            release_posts(); // the lock guards the cursors and the shot counter, which have been pushed
            post(lock(), 0, 0);
        }
    }

    DEVICE void run() {
        const uint32_t thread = thread_index(), wave = uniform(thread);
        const uint32_t headers = call.receivers + ((call.nranks - 1) << call.group_log2);
        const bool locks = call.locks;
        if (locks)
            take_lock();
        shot = load<uint32_t>(shot_counter());
        is_broken = load<uint32_t>(ADDRESS_OF(call.state, tutti_gpu_state, broken));
        if (wave >= headers + call.header_threads)
            check_headers(thread - headers - call.header_threads);
        else if (wave >= headers)
            send_headers(thread - headers);
        else if (wave >= call.receivers)
            send(thread - call.receivers);
        else if constexpr (kernel == TUTTI_GPU_ALL_GATHER)
            receive_shares(thread);
        else
            reduce(thread);
        if (locks)
            give_lock_back();
        if (gave_up)
            hold_stream(call.state);
    }
};
