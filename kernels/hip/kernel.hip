// The one kernel. It interprets a program, so its code does not grow with the number of collectives or algorithms.
#include "kernels/hip/collectives.hpp"
#include "kernels/hip/messages.hpp"

DEVICE void count_finished(const tutti_gpu_team &team) {
    const tutti_gpu_address finished = ADDRESS_OF(team.state, tutti_gpu_state, finished_blocks);
    release();
    if (fetch_add(finished, 1) != team.blocks - 1)
        return;
    acquire();
    post(finished, 0, 0);
    release();
    post(team.status, WORD_OF(tutti_gpu_status, finished), team.ticket);
}

// Work behind the kernel would take its output for a result, so the stream waits until the program knows better.
DEVICE void hold_stream(const tutti_gpu_team &team) {
    post(team.state, WORD_OF(tutti_gpu_state, broken), 1);
    post(team.status, WORD_OF(tutti_gpu_status, gave_up), 1);
    for (uint32_t polls = 0; polls++ % POLLS_PER_CHECK || !poll(team.status, WORD_OF(tutti_gpu_status, release));)
        doze();
}

DEVICE void run_block(Shared &shared, tutti_gpu_address arguments) {
    const auto given = at<tutti_gpu_arguments>(arguments);
    Block block = {shared, given->program ? given->program : ADDRESS_OF(arguments, tutti_gpu_arguments, inline_program),
                   given->program_bytes, given->threads};
    if (thread_index() < 2)
        shared.votes[thread_index()] = 0;
    block.fetch<Vector>(0); // all of a short program
    const auto assignment =
        block.fetch<tutti_gpu_assignment>(block.program_bytes - (block_index() + 1) * sizeof(tutti_gpu_assignment));
    const uint32_t team = uniform(assignment->team), stripe = uniform(assignment->stripe);
    block.keep(shared.team, team);
    const bool works = !block.any(thread_index() == 0 && poll(shared.team.state, WORD_OF(tutti_gpu_state, broken))) &&
                       (uniform(shared.team.strand_count) ? run_messages(block, team + sizeof shared.team)
                                                          : run_collectives(block, team + sizeof shared.team, stripe));
    if (!works && thread_index() == 0)
        hold_stream(shared.team);
    if (works && thread_index() == 0 && shared.team.ticket)
        count_finished(shared.team);
}

KERNEL(tutti_kernel, tutti_gpu_arguments, TUTTI_GPU_MAX_THREADS) {
    BLOCK_SHARED(Shared, shared);
    run_block(shared, KERNEL_ARGUMENTS);
}
