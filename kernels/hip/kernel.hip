// The one kernel. It interprets a program, so its code does not grow with the number of collectives or algorithms.
#include "kernels/hip/collectives.hpp"
#include "kernels/hip/messages.hpp"

DEVICE void count_finished(const tutti_gpu_work &work) {
    const tutti_gpu_address finished = ADDRESS_OF(work.state, tutti_gpu_state, finished_blocks);
    release();
    if (fetch_add(finished, 1) != work.blocks - 1)
        return;
    acquire();
    post(finished, 0, 0);
    release();
    post(work.status, WORD_OF(tutti_gpu_status, finished), work.ticket);
}

// Later work on the stream would take a failed kernel's output for a result, so the kernel holds the stream until the
// program has seen the error, and the network has let go of its buffers.
DEVICE void hold_stream(const tutti_gpu_work &work) {
    post(work.state, WORD_OF(tutti_gpu_state, broken), 1);
    post(work.status, WORD_OF(tutti_gpu_status, gave_up), 1);
    for (uint32_t polls = 0; polls++ % POLLS_PER_CHECK || !poll(work.status, WORD_OF(tutti_gpu_status, release));)
        doze();
    while (work.job && !poll(work.status, WORD_OF(tutti_gpu_status, let_go)))
        doze();
}

// One launch at a time has the proxy. Its first block takes the lock, and tells the proxy to begin.
DEVICE bool begin_job(Block &block) {
    const tutti_gpu_work &work = block.shared.work;
    if (!uniform_address(work.job))
        return true;
    if (thread_index() == 0) {
        uint64_t holder;
        for (uint32_t polls = 0;
             (holder = compare_and_swap(ADDRESS_OF(work.state, tutti_gpu_state, job), 0, work.job)) &&
             holder != work.job && block.persists(polls);) {
        }
        if (!holder)
            post(work.status, WORD_OF(tutti_gpu_status, job), work.job);
    }
    return !block.has_failed();
}

// The last block waits until the proxy has sent everything, since the process may exit once the stream goes on.
DEVICE bool end_job(Block &block) {
    const tutti_gpu_work &work = block.shared.work;
    const tutti_gpu_address finished = ADDRESS_OF(work.state, tutti_gpu_state, job_blocks);
    if (!uniform_address(work.job))
        return true;
    if (thread_index() == 0) {
        release(); // the last block must see the job that the first has named
        if (fetch_add(finished, 1) == work.blocks - 1) {
            acquire();
            for (uint32_t polls = 0; poll(work.status, WORD_OF(tutti_gpu_status, job)) && block.persists(polls);) {
            }
            post(finished, 0, 0);
            if (!block.gave_up)
                unlock(ADDRESS_OF(work.state, tutti_gpu_state, job));
        }
    }
    return !block.has_failed();
}

DEVICE bool take_lease(tutti_gpu_address lease) {
    post(lease + sizeof(tutti_gpu_lease), block_index(), 1);
    release();
    return !poll(lease, WORD_OF(tutti_gpu_lease, revoked));
}

// One block performs the setups, newest first. It stops at one that is done, since all older ones are too.
DEVICE void set_up(tutti_gpu_address setup, uint32_t threads) {
    for (; setup && !uniform((uint32_t)poll(setup, WORD_OF(tutti_gpu_setup, done)));
         setup = uniform_address(poll(setup, WORD_OF(tutti_gpu_setup, older)))) {
        const tutti_gpu_address to = poll(setup, WORD_OF(tutti_gpu_setup, to));
        const uint32_t words = (uint32_t)poll(setup, WORD_OF(tutti_gpu_setup, word_count));
        ROLLED
        for (uint32_t i = thread_index(); i < words; i += threads)
            at<uint64_t>(to)[i] = 0;
        barrier();
        if (thread_index() < poll(setup, WORD_OF(tutti_gpu_setup, given_count))) {
            release(); // a peer that sees its key must see the zeros
            post(to, thread_index(), poll(setup, WORD_OF(tutti_gpu_setup, given) + thread_index()));
        }
        if (thread_index() == 0)
            post(setup, WORD_OF(tutti_gpu_setup, done), 1);
    }
}

DEVICE void run_block(Shared &shared, tutti_gpu_address arguments) {
    const auto given = at<tutti_gpu_arguments>(arguments);
    if (!given->program_bytes) {
        set_up(given->program, given->threads);
        return;
    }
    if (given->program)
        acquire(); // a cache may still hold an earlier program from that place in host memory
    Block block = {shared, given->program ? given->program : ADDRESS_OF(arguments, tutti_gpu_arguments, inline_program),
                   given->program_bytes, given->threads};
    if (thread_index() < 2)
        shared.votes[thread_index()] = 0;
    block.fetch<Vector>(0); // all of a short program
    const auto assignment =
        block.fetch<tutti_gpu_assignment>(block.program_bytes - (block_index() + 1) * sizeof(tutti_gpu_assignment));
    const uint32_t work = uniform(assignment->work), channel = uniform(assignment->channel);
    block.keep(shared.work, work);
    if (uniform_address(shared.work.lease))
        block.may_zero_copy = block.any(thread_index() == 0 && take_lease(shared.work.lease));
    const bool works =
        !block.any(thread_index() == 0 && poll(shared.work.state, WORD_OF(tutti_gpu_state, broken))) &&
        begin_job(block) &&
        (uniform(shared.work.strand_count) ? run_messages(block, work + sizeof shared.work)
                                           : run_collectives(block, work + sizeof shared.work, channel)) &&
        end_job(block);
    if (!works && thread_index() == 0)
        hold_stream(shared.work);
    if (works && thread_index() == 0 && shared.work.lease)
        post(shared.work.lease + sizeof(tutti_gpu_lease), block_index(), 0);
    if (works && thread_index() == 0 && shared.work.ticket)
        count_finished(shared.work);
}

KERNEL(tutti_kernel, tutti_gpu_arguments, TUTTI_GPU_MAX_THREADS) {
    BLOCK_SHARED(Shared, shared);
    run_block(shared, KERNEL_ARGUMENTS);
}
