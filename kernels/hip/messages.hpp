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
    bool on_network = false;
    uint32_t messages_left = 0;
    // These describe the current message.
    tutti_gpu_header header = {};
    tutti_gpu_address address = 0, remote_address = 0;
    uint64_t bytes = 0, offset = 0;
    uint32_t slice = 0, channels = 0;

    // Reads a record of the program, as Block::fetch does.
    template <class Record> DEVICE static Record read(tutti_gpu_address start) {
        struct {
            uint64_t words[sizeof(Record) / sizeof(uint64_t)];
        } copy;
        UNROLLED
        for (uint32_t i = 0; i < sizeof(Record) / sizeof(uint64_t); i++)
            copy.words[i] = poll(start, i);
        return bit_cast<Record>(copy);
    }

    DEVICE void take_up(tutti_gpu_address at_record) {
        const auto record = read<tutti_gpu_strand>(at_record);
        conn = {record.info, record.channel, record.sends != 0};
        next_message = block.program + record.first_message;
        messages_left = record.message_count;
        on_network = record.on_network;
        stage = LOCKING;
    }

    DEVICE uint32_t frame_bytes() const {
        return least<uint64_t>(slice, bytes - offset);
    }

    // Skips messages that are too short to use this channel.
    DEVICE void find_frame() {
        for (; offset >= bytes && messages_left; messages_left--, next_message += sizeof(tutti_gpu_message)) {
            const auto message = read<tutti_gpu_message>(next_message);
            header = {{message.signature[0], add_to_sequence(message.signature[1], block.message_sequence)}, 0, 0};
            address = message.address;
            remote_address = message.remote_address;
            bytes = message.bytes;
            slice = message.slice;
            channels = message.channels;
            // Over the network, a queue's frames take the channels in turn, whose number is a power of two.
            const uint32_t frame =
                on_network ? (conn.channel - (uint32_t)header.signature[0]) & (channels - 1) : conn.channel;
            offset = frame < channels ? (uint64_t)frame * slice : bytes;
            conn.frame = on_network ? header.signature[0] + frame : conn.frame;
        }
        stage = offset < bytes ? MOVING : RETURNING;
        if (on_network) {
            conn.handoff = conn.info + conn.frame % TUTTI_GPU_MESSAGE_HANDOFFS * sizeof(tutti_gpu_handoff);
            conn.place = remote_address;
        }
    }

    DEVICE bool try_to_begin(Job &job) {
        if (conn.sends) {
            if (!conn.has_room(frame_bytes()))
                return false;
            job.from = address + offset;
            job.from_flag = 0;
            conn.aim(job, header, frame_bytes(),
                     remote_address && !on_network && block.may_zero_copy ? remote_address + offset : 0);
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
        if (stage == LOCKING && (on_network || try_lock(lock))) {
            if (!on_network)
                conn.open();
            find_frame();
        }
        const bool begins = stage == MOVING && try_to_begin(job);
        // Once the stream has gone on, a zero-copy buffer may change.
        const bool ends = stage == RETURNING && (!conn.sends || !conn.zero_copy || conn.is_acknowledged(conn.frame));
        if (begins || ends)
            conn.settle(block);
        else if (stage == LOCKING)
            block.persists(conn.polls);
        else
            conn.persists(block, header.signature);
        if (ends && !on_network)
            unlock(lock);
        if (ends)
            stage = DONE;
        return begins;
    }

    DEVICE void finish_frame(const Job &job) {
        if (conn.sends && (header.detail || job.to == job.from))
            conn.expose(job.from, frame_bytes(), offset < (uint64_t)channels * slice);
        if (conn.sends)
            conn.publish(header, frame_bytes());
        else
            conn.acknowledge(block, header);
        offset += (uint64_t)channels * slice;
        conn.frame += on_network ? channels : 0;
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
            if (strand.conn.sends && strand.conn.zero_copy)
                strand.conn.withdraw();
            return false;
        }
        if (ready)
            strand.finish_frame(block.shared.jobs[thread_index()]);
    }
    return true;
}
