// Runs a block's sends and receives. Thread i polls one strand, which is the queue of messages for one peer and
// direction. It never blocks, so messages match in any order of calls. Then all threads move the frames that are ready.
#pragma once

#include "kernels/hip/connection.hpp"
#include "kernels/hip/copy.hpp"

struct Strand {
    enum Stage { LOCKING, MOVING, RETURNING, DONE };

    Block &block;
    Stage stage = DONE;
    Connection conn = {};
    tutti_gpu_address next_message = 0;
    uint32_t messages_left = 0;
    // These describe the current message.
    tutti_gpu_header header = {};
    tutti_gpu_address address = 0, remote_address = 0;
    uint64_t bytes = 0, offset = 0;
    uint32_t slice = 0, channels = 0;

    DEVICE void take_up(tutti_gpu_address at_record) {
        const auto record = at<tutti_gpu_strand>(at_record);
        conn = {record->info, record->channel, record->sends != 0};
        next_message = block.program + record->first_message;
        messages_left = record->message_count;
        stage = LOCKING;
    }

    DEVICE uint32_t frame_bytes() const {
        return least<uint64_t>(slice, bytes - offset);
    }

    // Skips messages that are too short to use this channel.
    DEVICE void find_frame() {
        for (; offset >= bytes && messages_left; messages_left--, next_message += sizeof(tutti_gpu_message)) {
            const auto message = at<tutti_gpu_message>(next_message);
            header = {{message->signature[0], message->signature[1]}, 0, 0};
            address = message->address;
            remote_address = message->remote_address;
            bytes = message->bytes;
            slice = message->slice;
            channels = message->channels;
            offset = conn.channel < channels ? (uint64_t)conn.channel * slice : bytes;
        }
        stage = offset < bytes ? MOVING : RETURNING;
        if (stage == MOVING && !conn.sends)
            conn.want(header, frame_bytes());
    }

    DEVICE bool try_to_begin(Job &job) {
        if (conn.sends) {
            if (!conn.has_room())
                return false;
            job.from = address + offset;
            job.from_flag = 0;
            conn.aim(job, header, frame_bytes(), remote_address ? remote_address + offset : 0);
        } else {
            if (!conn.try_receive(block, job, header, frame_bytes()))
                return false;
            job.to = address + offset;
            job.to_flag = 0;
            job.bytes = frame_bytes();
        }
        return true;
    }

    // Polls the strand once. Returns true if the job is ready.
    DEVICE bool look(Job &job) {
        const tutti_gpu_address lock = ADDRESS_OF(conn.cursor(), tutti_gpu_cursor, lock);
        job.bytes = 0;
        if (block.gave_up)
            return false;
        if (stage == LOCKING && try_lock(lock)) {
            conn.open();
            find_frame();
        }
        const bool begins = stage == MOVING && try_to_begin(job);
        // Once the stream has gone on, a zero-copy buffer may change; or the process may end, and its proxy with it.
        const bool lingers = conn.sends && (conn.zero_copy || conn.proxied);
        const bool ends = stage == RETURNING && (!lingers || conn.is_acknowledged(conn.frame) || conn.is_excused());
        if (begins || ends)
            conn.settle(block);
        else if (stage == LOCKING)
            block.persists(conn.polls);
        else
            conn.persists(block, header);
        if (ends) {
            unlock(lock);
            stage = DONE;
        }
        return begins;
    }

    DEVICE void finish_frame() {
        if (conn.sends)
            conn.publish(header, frame_bytes());
        else
            conn.acknowledge(block, header);
        offset += (uint64_t)channels * slice;
        find_frame();
    }
};

DEVICE bool run_messages(Block &block, uint32_t offset) {
    const uint32_t count = uniform(block.shared.work.strand_count);
    Strand strand = {block};
    if (thread_index() < count)
        strand.take_up(block.program + offset + thread_index() * sizeof(tutti_gpu_strand));
    while (block.any(strand.stage != Strand::DONE)) {
        const bool ready = strand.stage != Strand::DONE && strand.look(block.shared.jobs[thread_index()]);
        if (block.any(ready))
            do_jobs(block, 0, count, uniform(block.shared.work.largest_frame));
        if (block.has_failed()) {
            strand.conn.withdraw();
            return false;
        }
        if (ready)
            strand.finish_frame();
    }
    return true;
}
