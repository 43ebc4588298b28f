// A Connection is one thread's handle on one direction of a channel, for one frame at a time. It never blocks.
// Over the network it stands for one handoff.
#pragma once

#include "kernels/hip/block.hpp"
#include "kernels/hip/ll.hpp"

// Mixes the first, the middle and the last whole word of aligned data.
DEVICE uint64_t sample_of(tutti_gpu_address data, uint32_t bytes) {
    const uint32_t last = bytes / sizeof(uint64_t) - 1;
    return load<uint64_t>(data) + 3 * load<uint64_t>(data + last / 2 * sizeof(uint64_t)) +
           5 * load<uint64_t>(data + last * sizeof(uint64_t));
}

struct Connection {
    tutti_gpu_address info;
    uint32_t channel;
    bool sends;
    uint32_t protocol = TUTTI_GPU_BY_SIZE, shot = 0;

    tutti_gpu_address handoff = 0, place = 0; // over the network

    bool zero_copy = false, cleared = false;
    tutti_gpu_address own = 0, peer = 0; // the channel's ends
    uint64_t frame = 0, acknowledged = 0;
    uint32_t polls = 0;

    DEVICE tutti_gpu_address cursor() const {
        return ADDRESS_OF(info, tutti_gpu_connection_info, cursors) + (2 * channel + sends) * sizeof(tutti_gpu_cursor);
    }

    DEVICE void open() {
        own = LOAD(info, tutti_gpu_connection_info, own_channels) + channel * sizeof(tutti_gpu_channel);
        peer = LOAD(info, tutti_gpu_connection_info, peer_channels) + channel * sizeof(tutti_gpu_channel);
        frame = LOAD(cursor(), tutti_gpu_cursor, frames);
        acknowledged = sends ? LOAD(cursor(), tutti_gpu_cursor, acknowledged) : 0;
        cleared = sends ? acknowledged : frame;
    }

    DEVICE void advance() {
        push(ADDRESS_OF(cursor(), tutti_gpu_cursor, frames), ++frame);
        if (sends)
            push(ADDRESS_OF(cursor(), tutti_gpu_cursor, acknowledged), acknowledged);
    }

    DEVICE tutti_gpu_address slot() const {
        return ADDRESS_OF(sends ? peer : own, tutti_gpu_channel, slots) +
               frame % TUTTI_GPU_SLOTS * sizeof(tutti_gpu_slot);
    }

    DEVICE bool is_shot() const {
        return protocol >= TUTTI_GPU_FIRST_SHOT && !handoff;
    }

    // Returns the LL flag for data of this size, or 0 if the data is Simple.
    DEVICE uint32_t data_flag(uint32_t bytes) const {
        if (is_shot())
            return TUTTI_GPU_SHOT_FLAG(shot);
        return protocol == TUTTI_GPU_BY_SIZE && bytes <= TUTTI_GPU_SMALL_BYTES && !handoff ? TUTTI_GPU_FLAG(frame) : 0;
    }

    DEVICE tutti_gpu_address data(uint32_t bytes) const {
        if (is_shot())
            return load<tutti_gpu_address>(sends ? ADDRESS_OF(info, tutti_gpu_connection_info, peer_shots)
                                                 : ADDRESS_OF(info, tutti_gpu_connection_info, own_shots)) +
                   shot_buffer_offset(channel, shot, LOAD(info, tutti_gpu_connection_info, shot_buffer_bytes));
        if (data_flag(bytes))
            return ADDRESS_OF(slot(), tutti_gpu_slot, small);
        return load<tutti_gpu_address>(sends ? ADDRESS_OF(info, tutti_gpu_connection_info, peer_data)
                                             : ADDRESS_OF(info, tutti_gpu_connection_info, own_data)) +
               ((uint64_t)channel * TUTTI_GPU_SIMPLE_SLOTS + frame % TUTTI_GPU_SIMPLE_SLOTS) *
                   LOAD(info, tutti_gpu_connection_info, slot_bytes);
    }

    // Returns true once the peer has cleared this end, which holds junk until then.
    DEVICE bool is_cleared() {
        if (!cleared && poll(LOAD(info, tutti_gpu_connection_info, own_channels), WORD_OF(tutti_gpu_channel, key)) ==
                            LOAD(info, tutti_gpu_connection_info, key)) {
            acquire();
            cleared = true;
        }
        return cleared;
    }

    DEVICE bool is_handed_over() {
        if (place <= TUTTI_GPU_FILLED && (place = poll(handoff, WORD_OF(tutti_gpu_handoff, place))) > TUTTI_GPU_FILLED)
            acquire();
        return place > TUTTI_GPU_FILLED;
    }

    // ---- Telling the host ----

    DEVICE tutti_gpu_address watch() const {
        return LOAD(info, tutti_gpu_connection_info, watches) + (2 * channel + sends) * sizeof(tutti_gpu_watch);
    }

    // Call the first after each try that failed, and the second after the one that worked. The proxy knows its own
    // waits. A wait for a shot is known by the shot's number, since it is reported for the data too.
    DEVICE bool persists(Waiter &waiter, const uint64_t (&signature)[2]) {
        if (!waiter.gave_up && waiter.persists(polls) && is_time_to_report(polls) && !handoff)
            report_wait(watch(), signature, is_shot() ? shot : frame, polls);
        return !waiter.gave_up;
    }

    DEVICE void settle(const Waiter &waiter) {
        if (polls >= POLLS_PER_CHECK && !waiter.gave_up && !handoff)
            report_end_of_wait(watch());
        polls = 0;
    }

    // Repeats `attempt` until it works. A wave's lanes leave the loop together, so each does all that it has to within
    // the loop: what it has found must not wait for another lane's peer.
    template <class Attempt> DEVICE void await(Waiter &waiter, const uint64_t (&signature)[2], Attempt attempt) {
        bool waits = true;
        do {
            if (waits && attempt()) {
                settle(waiter);
                waits = false;
            } else if (waits) {
                waits = persists(waiter, signature);
            }
        } while (any_lane(waits));
    }

    // Call it when the header has arrived, and has another signature.
    DEVICE void fail_for_mismatch(Waiter &waiter, const uint64_t (&signature)[2]) {
        ROLLED
        for (uint32_t i = 0; i < 4 && !waiter.gave_up; i++) {
            uint64_t word;
            while ((word = poll(slot(), i)) >> 32 != TUTTI_GPU_FLAG(frame) && waiter.persists(polls)) {
            }
            push(ADDRESS_OF(watch(), tutti_gpu_watch, heard) + 4ull * i, (uint32_t)word);
        }
        if (!waiter.gave_up)
            waiter.fail(watch(), TUTTI_GPU_MISMATCH, signature);
    }

    // ---- Sending: has_room, aim, the job, and publish; for zero-copy, also is_acknowledged ----

    DEVICE bool is_acknowledged(uint64_t frames) {
        if (acknowledged < frames && is_cleared()) {
            const uint64_t told = poll(own, WORD_OF(tutti_gpu_channel, acknowledged));
            acknowledged = told > acknowledged ? told : acknowledged; // a shot may have shown more
        }
        return acknowledged >= frames;
    }

    DEVICE bool has_room(uint32_t bytes) {
        const uint32_t slots = data_flag(bytes) ? TUTTI_GPU_SLOTS : TUTTI_GPU_SIMPLE_SLOTS;
        if (handoff)
            return is_handed_over();
        return protocol == TUTTI_GPU_SECOND_SHOT || frame < slots || is_acknowledged(frame - slots + 1);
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

    // The receiver or the network device will read this data where it is. That needs a cache written back, unless the
    // block has done so since the data was stored.
    DEVICE void expose(tutti_gpu_address source, uint32_t bytes, bool may_be_cached) const {
        if (!handoff)
            post(slot(), WORD_OF(tutti_gpu_slot, sample), sample_of(source, bytes));
        if (may_be_cached)
            release();
    }

    DEVICE void publish(const tutti_gpu_header &header, uint32_t bytes) {
        if (handoff)
            post(handoff, WORD_OF(tutti_gpu_handoff, scalar), header.scalar);
        if (!data_flag(bytes))
            release_posts(); // the receiver, or the proxy and the network device, must see the data first
        if (handoff) {
            post(handoff, WORD_OF(tutti_gpu_handoff, place), TUTTI_GPU_FILLED);
        } else if (protocol != TUTTI_GPU_SECOND_SHOT) {
            const uint64_t members[] = {header.signature[0], header.signature[1], header.scalar, header.detail};
            UNROLLED
            for (uint32_t i = 0; i < TUTTI_GPU_HEADER_WORDS; i++)
                post(slot(), i, TUTTI_GPU_WORD(members[i / 2] >> i % 2 * 32, TUTTI_GPU_FLAG(frame)));
            pad_slot(!is_shot() && data_flag(bytes) ? bytes : 0, 0, 1);
            end_send();
        }
    }

    DEVICE void pad_slot(uint32_t bytes, uint32_t lane, uint32_t lanes) const {
        if (TUTTI_GPU_PADS(frame))
            pad(ADDRESS_OF(slot(), tutti_gpu_slot, small), bytes, sizeof(tutti_gpu_slot::small), lane, lanes);
    }

    // The block sends nothing more until it has the peer's shot, which stands for an acknowledgement of earlier frames.
    DEVICE void end_send() {
        if (is_shot())
            acknowledged = frame;
        advance();
    }

    DEVICE void withdraw() const {
        post(peer, WORD_OF(tutti_gpu_channel, withdrawn), 1);
    }

    // ---- Receiving: try_receive, the job, and acknowledge ----

    // Reads the header's scalar and detail. A frame of another call fails the block.
    DEVICE bool has_header(Waiter &waiter, tutti_gpu_header &header) {
        if (!is_cleared())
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
        header.scalar = members[2];
        header.detail = members[3];
        if (members[0] != header.signature[0] || members[1] != header.signature[1])
            fail_for_mismatch(waiter, header.signature);
        return !waiter.gave_up;
    }

    DEVICE bool was_withdrawn() const {
        return poll(own, WORD_OF(tutti_gpu_channel, withdrawn));
    }

    // A withdrawn buffer may have been freed. A sample differs if the sender has mapped other memory at the address.
    DEVICE bool can_read_in_place(Waiter &waiter, const tutti_gpu_header &header, uint32_t bytes) const {
        const bool withdrawn = was_withdrawn();
        if (withdrawn || sample_of(header.detail, bytes) != poll(slot(), WORD_OF(tutti_gpu_slot, sample)))
            waiter.fail(watch(), withdrawn || was_withdrawn() ? TUTTI_GPU_WITHDRAWN : TUTTI_GPU_REMAPPED,
                        header.signature);
        return !waiter.gave_up;
    }

    // Sets the job's source, and the header's scalar. Over the network, the proxy has checked the signature, and the
    // scalar stays in the handoff.
    DEVICE bool try_receive(Waiter &waiter, Job &job, tutti_gpu_header &header, uint32_t bytes) {
        if (handoff) {
            const bool has_arrived = is_handed_over();
            job.from = place;
            job.from_flag = 0;
            return has_arrived;
        }
        if (protocol != TUTTI_GPU_SECOND_SHOT && !has_header(waiter, header))
            return false;
        if (data_flag(bytes)) {
            job.watch = watch();
            job.signature[0] = header.signature[0];
            job.signature[1] = header.signature[1];
        } else {
            acquire();
        }
        zero_copy = header.detail != 0;
        if (zero_copy && !can_read_in_place(waiter, header, bytes))
            return false;
        job.from = zero_copy ? header.detail : data(bytes);
        job.from_flag = data_flag(bytes);
        return true;
    }

    // Call it after a barrier that follows the block's last load of the data.
    DEVICE void acknowledge(Waiter &waiter, const tutti_gpu_header &header) {
        if (handoff) {
            post(handoff, WORD_OF(tutti_gpu_handoff, place), TUTTI_GPU_TAKEN);
        } else if (zero_copy && was_withdrawn()) {
            waiter.fail(watch(), TUTTI_GPU_WITHDRAWN, header.signature);
        } else if (protocol != TUTTI_GPU_SECOND_SHOT) {
            advance();
            if (!is_shot())
                post(peer, WORD_OF(tutti_gpu_channel, acknowledged), frame);
        }
    }
};
