// The kernel that interprets a program, so that its code does not grow with the number of collectives or algorithms.
#pragma once

#include "kernels/hip/collectives.hpp"
#include "kernels/hip/messages.hpp"

// Returns where the block reads its program. See tutti_gpu_arguments.
DEVICE tutti_gpu_address find_program(const tutti_gpu_arguments &arguments) {
    if (!arguments.copy)
        return arguments.program;
    const tutti_gpu_address key = arguments.copy - (block_index() + 1) * sizeof(uint64_t);
    if (load_constant<uint64_t>(key) == arguments.key)
        return arguments.copy;
    for (uint32_t offset = thread_index() * sizeof(Vector); offset < arguments.program_bytes;
         offset += arguments.threads * sizeof(Vector))
        store(arguments.copy + offset, poll_vector({arguments.program, arguments.program_bytes}, offset));
    barrier();
    if (thread_index() == 0)
        store(key, arguments.key);
    return arguments.program;
}

// One launch at a time has the proxy. Its first block takes the lock, and tells the proxy to begin.
DEVICE void begin_job(Block &block, uint64_t job) {
    uint64_t holder;
    for (uint32_t polls = 0;
         (holder = compare_and_swap(ADDRESS_OF(block.shared.work.state, tutti_gpu_state, job), 0, job)) &&
         holder != job && block.persists(polls);) {
    }
    acquire(); // it must see that the last holder is done with the handoffs
    if (!holder)
        post(block.status, WORD_OF(tutti_gpu_status, job), job);
}

// The last block waits until the proxy has sent everything, since the process may exit once the stream goes on.
DEVICE void end_job(Block &block) {
    const tutti_gpu_work &work = block.shared.work;
    if (!arrives_last(ADDRESS_OF(work.state, tutti_gpu_state, job_blocks), work.blocks))
        return;
    acquire(); // it must see the job that the first block has named
    for (uint32_t polls = 0; poll(block.status, WORD_OF(tutti_gpu_status, job)) && block.persists(polls);) {
    }
    if (!block.gave_up)
        unlock(ADDRESS_OF(work.state, tutti_gpu_state, job));
}

// These two are for the block's first thread.
DEVICE void begin_work(Block &block, uint64_t job) {
    block.gave_up = poll(block.shared.work.state, WORD_OF(tutti_gpu_state, broken));
    if (job && !block.gave_up)
        begin_job(block, job);
}

// A block that has failed also waits until the network has let go of the program's buffers.
DEVICE void end_work(Block &block, uint64_t job, uint64_t ticket) {
    const tutti_gpu_work &work = block.shared.work;
    if (job && !block.gave_up)
        end_job(block);
    if (block.gave_up) {
        block.hold_stream(work.state);
        while (job && !poll(block.status, WORD_OF(tutti_gpu_status, let_go)))
            doze();
        return;
    }
    if (work.lease)
        post(work.lease + sizeof(tutti_gpu_lease), block_index(), 0);
    if (ticket && arrives_last(ADDRESS_OF(work.state, tutti_gpu_state, finished_blocks), work.blocks))
        post(block.status, WORD_OF(tutti_gpu_status, finished), ticket);
}

DEVICE void interpret(Shared &shared, const tutti_gpu_arguments &arguments) {
    Block block = {{},
                   shared,
                   find_program(arguments),
                   arguments.program_bytes,
                   arguments.threads,
                   arguments.collective_sequence,
                   arguments.message_sequence};
    if (thread_index() < 2)
        shared.votes[thread_index()] = 0;
    block.fetch<Vector>(0); // all of a short program
    const auto assignment =
        block.fetch<tutti_gpu_assignment>(block.program_bytes - (block_index() + 1) * sizeof(tutti_gpu_assignment));
    const uint32_t work = uniform(assignment->work), channel = uniform(assignment->channel);
    block.keep(shared.work, work);
    block.status = uniform_address(shared.work.status);
    if (uniform_address(shared.work.lease))
        block.may_zero_copy =
            block.any(thread_index() == 0 && !take_lease(shared.work.lease + sizeof(tutti_gpu_lease),
                                                         ADDRESS_OF(shared.work.lease, tutti_gpu_lease, revoked)));
    if (thread_index() == 0)
        begin_work(block, shared.work.job + arguments.job);
    block.gave_up = block.has_failed() ||
                    !(uniform(shared.work.strand_count) ? run_messages(block, work + sizeof shared.work)
                                                        : run_collectives(block, work + sizeof shared.work, channel));
    if (thread_index() == 0)
        end_work(block, shared.work.job + arguments.job, shared.work.ticket + arguments.ticket);
}
