// A Connection is one thread's handle on one direction of a channel, for one frame at a time. It never blocks.
// Over the network it stands for one handoff.
#pragma once

#include "kernels/hip/block.hpp"

struct Connection {
    tutti_gpu_address info;
    uint32_t channel;
    bool sends;

    tutti_gpu_address handoff = 0, place = 0; // over the network

    bool zero_copy = false;
    tutti_gpu_address own = 0, peer = 0; // the channel's ends
    uint64_t frame = 0;
    uint32_t polls = 0;

    DEVICE tutti_gpu_address cursor() const {
        return ADDRESS_OF(info, tutti_gpu_connection_info, cursors) + (2 * channel + sends) * sizeof(tutti_gpu_cursor);
    }

    DEVICE void open() {
        const auto record = at<tutti_gpu_connection_info>(info);
        own = record->own_channels + channel * sizeof(tutti_gpu_channel);
        peer = record->peer_channels + channel * sizeof(tutti_gpu_channel);

        frame = at<tutti_gpu_cursor>(cursor())->frames;
    }

    DEVICE tutti_gpu_address slot() const {
        return ADDRESS_OF(sends ? peer : own, tutti_gpu_channel, slots) +
               frame % TUTTI_GPU_SLOTS * sizeof(tutti_gpu_slot);
    }

    // Returns the LL flag for data of this size, or 0 if the data is Simple.
    DEVICE uint32_t data_flag(uint32_t bytes) const {
        return bytes <= TUTTI_GPU_SMALL_BYTES && !handoff ? TUTTI_GPU_FLAG(frame) : 0;
    }

    DEVICE tutti_gpu_address data(uint32_t bytes) const {
        const auto record = at<tutti_gpu_connection_info>(info);
        if (bytes <= TUTTI_GPU_SMALL_BYTES)
            return ADDRESS_OF(slot(), tutti_gpu_slot, small);
        return (sends ? record->peer_data : record->own_data) +
               ((uint64_t)channel * TUTTI_GPU_SIMPLE_SLOTS + frame % TUTTI_GPU_SIMPLE_SLOTS) * record->slot_bytes;
    }

    // Returns true once the peer has cleared this end, which holds junk until then.
    DEVICE bool is_cleared() const {
        const auto record = at<tutti_gpu_connection_info>(info);
        if (poll(record->own_channels, WORD_OF(tutti_gpu_channel, key)) != record->key)
            return false;
        acquire();
        return true;
    }

    DEVICE bool is_handed_over() {
        if (place <= TUTTI_GPU_FILLED && (place = poll(handoff, WORD_OF(tutti_gpu_handoff, place))) > TUTTI_GPU_FILLED)
            acquire();
        return place > TUTTI_GPU_FILLED;
    }

    DEVICE void advance() {
        at<tutti_gpu_cursor>(cursor())->frames = ++frame;
    }

    DEVICE static void post_header(tutti_gpu_address to, tutti_gpu_header header, uint32_t flag) {
        const uint64_t members[] = {header.signature[0], header.signature[1], header.scalar, header.detail};
        UNROLLED
        for (uint32_t i = 0; i < TUTTI_GPU_HEADER_WORDS; i++)
            post(to, i, TUTTI_GPU_WORD(members[i / 2] >> i % 2 * 32, flag));
    }

    // ---- Telling the host ----

    DEVICE tutti_gpu_address watch() const {
        return at<tutti_gpu_connection_info>(info)->watches + (2 * channel + sends) * sizeof(tutti_gpu_watch);
    }

    DEVICE void report(tutti_gpu_trouble trouble, const tutti_gpu_header &header) const {
        post(watch(), WORD_OF(tutti_gpu_watch, frame), frame);
        post(watch(), WORD_OF(tutti_gpu_watch, polls), polls);
        post(watch(), WORD_OF(tutti_gpu_watch, own), header.signature[0]);
        post(watch(), WORD_OF(tutti_gpu_watch, own) + 1, header.signature[1]);
        release();
        post(watch(), 0, trouble);
    }

    DEVICE void fail(Block &block, tutti_gpu_trouble trouble, const tutti_gpu_header &header) const {
        report(trouble, header);
        release();
        post(block.shared.work.status, WORD_OF(tutti_gpu_status, stop), 1);
        block.gave_up = true;
    }

    // Call the first after each try that failed, and the second after the one that worked. The proxy knows its own
    // waits.
    DEVICE bool persists(Block &block, const tutti_gpu_header &header) {
        if (!block.gave_up && block.persists(polls) && polls % POLLS_PER_CHECK == 0 && !handoff)
            report(TUTTI_GPU_WAITING, header);
        return !block.gave_up;
    }

    DEVICE void settle(const Block &block) {
        if (polls >= POLLS_PER_CHECK && !block.gave_up && !handoff)
            post(watch(), 0, TUTTI_GPU_FINE);
        polls = 0;
    }

    // ---- Sending: has_room, aim, the job, and publish; for zero-copy, also is_acknowledged ----

    DEVICE bool is_acknowledged(uint64_t frames) const {
        const auto known = &at<tutti_gpu_cursor>(cursor())->acknowledged;
        if (*known < frames && (*known || is_cleared()))
            *known = poll(own, WORD_OF(tutti_gpu_channel, acknowledged));
        return *known >= frames;
    }

    DEVICE bool has_room(uint32_t bytes) {
        const uint32_t slots = data_flag(bytes) ? TUTTI_GPU_SLOTS : TUTTI_GPU_SIMPLE_SLOTS;
        return handoff ? is_handed_over() : frame < slots || is_acknowledged(frame - slots + 1);
    }

    // `remote_address` is the data as the receiver sees it, or 0.
    DEVICE void aim(Job &job, tutti_gpu_header &header, uint32_t bytes, tutti_gpu_address remote_address) {
        bool is_zero_copy = remote_address && bytes > TUTTI_GPU_SMALL_BYTES;
        zero_copy |= is_zero_copy;
        header.detail = is_zero_copy ? remote_address : 0;
        job.to = handoff ? place : data(bytes);
        job.to_flag = data_flag(bytes);
        job.bytes = is_zero_copy ? 0 : bytes;
    }

    DEVICE void publish(const tutti_gpu_header &header, uint32_t bytes) {
        if (handoff) {
            post(handoff, WORD_OF(tutti_gpu_handoff, scalar), header.scalar);
            release(); // the proxy and the network device must see the data first
            post(handoff, WORD_OF(tutti_gpu_handoff, place), TUTTI_GPU_FILLED);
            return;
        }
        if (!data_flag(bytes))
            release(); // the receiver must see the data before the header
        post_header(slot(), header, TUTTI_GPU_FLAG(frame));
        advance();
    }

    DEVICE void withdraw() const {
        if (zero_copy && sends)
            post(peer, WORD_OF(tutti_gpu_channel, withdrawn), 1);
    }

    // ---- Receiving: try_receive, the job, and acknowledge ----

    // Sets the job's source, and the header's scalar. A frame of another call fails the block; over the network, the
    // proxy has checked that, and the scalar stays in the handoff.
    DEVICE bool try_receive(Block &block, Job &job, tutti_gpu_header &header, uint32_t bytes) {
        if (handoff) {
            const bool has_arrived = is_handed_over();
            job.from = place;
            job.from_flag = 0;
            return has_arrived;
        }
        if (!frame && !is_cleared())
            return false;
        uint64_t members[TUTTI_GPU_HEADER_WORDS / 2] = {};
        bool arrived = true;
        UNROLLED
        for (uint32_t i = 0; i < TUTTI_GPU_HEADER_WORDS; i++) {
            uint64_t word = poll(slot(), i);
            arrived &= word >> 32 == TUTTI_GPU_FLAG(frame);
            members[i / 2] |= (uint64_t)(uint32_t)word << i % 2 * 32;
        }
        if (!arrived)
            return false;
        if (members[0] != header.signature[0] || members[1] != header.signature[1]) {
            post(watch(), WORD_OF(tutti_gpu_watch, heard), members[0]);
            post(watch(), WORD_OF(tutti_gpu_watch, heard) + 1, members[1]);
            fail(block, TUTTI_GPU_MISMATCH, header);
            return false;
        }
        if (data_flag(bytes))
            job.watch = watch();
        else
            acquire();
        header.scalar = members[2];
        zero_copy = members[3] != 0;
        if (zero_copy && was_withdrawn()) { // it may have been freed
            fail(block, TUTTI_GPU_WITHDRAWN, header);
            return false;
        }
        job.from = zero_copy ? members[3] : data(bytes);
        job.from_flag = data_flag(bytes);
        return true;
    }

    DEVICE bool was_withdrawn() const {
        acquire(); // what has been read of the data comes before the flag
        return poll(own, WORD_OF(tutti_gpu_channel, withdrawn));
    }

    // Call it once the whole block has read the data.
    DEVICE void acknowledge(Block &block, const tutti_gpu_header &header) {
        if (handoff) {
            post(handoff, WORD_OF(tutti_gpu_handoff, place), TUTTI_GPU_TAKEN);
            return;
        }
        if (zero_copy && was_withdrawn()) {
            fail(block, TUTTI_GPU_WITHDRAWN, header);
            return;
        }
        if (data_flag(0) == TUTTI_GPU_FLAGS) {
            for (uint32_t i = 0; i < 2 * TUTTI_GPU_SMALL_BYTES / TUTTI_GPU_VECTOR_BYTES; i++)
                at<Vector>(data(0))[i] = Vector{};
            release(); // or the sender's next words could be cleared
        }
        advance();
        post(peer, WORD_OF(tutti_gpu_channel, acknowledged), frame);
    }
};
