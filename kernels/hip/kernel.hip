// All the kernels of kernels.h, which make one code object.
#include "kernels/hip/interpreter.hpp"
#include "kernels/hip/one_sided.hpp"
#include "kernels/hip/set_up.hpp"
#include "kernels/hip/small.hpp"

KERNEL(tutti_set_up, tutti_gpu_setups, TUTTI_GPU_MAX_THREADS) {
    set_up(arguments.newest, arguments.threads);
}

KERNEL(tutti_stamp, tutti_gpu_stamping, TUTTI_GPU_MAX_THREADS) {
    const uint64_t clock = read_clock(), earlier = fetch_add(arguments.count, 1);
    const tutti_gpu_address stamp = arguments.ring + earlier % TUTTI_GPU_STAMPS * sizeof(tutti_gpu_stamp);
    post(stamp, WORD_OF(tutti_gpu_stamp, label), TUTTI_GPU_WORD(arguments.label, earlier + 1));
    post(stamp, WORD_OF(tutti_gpu_stamp, low), TUTTI_GPU_WORD(clock, earlier + 1));
    post(stamp, WORD_OF(tutti_gpu_stamp, high), TUTTI_GPU_WORD(clock >> 32, earlier + 1));
}

KERNEL(tutti_interpreter, tutti_gpu_arguments, TUTTI_GPU_MAX_THREADS) {
    BLOCK_SHARED(Shared, shared);
    interpret(shared, arguments);
}

KERNEL(tutti_put_signal, tutti_gpu_put, TUTTI_GPU_MAX_THREADS) {
    BLOCK_SHARED(uint64_t, shared);
    Put{{arguments.status}, arguments, shared}.run();
}

KERNEL(tutti_wait_signal, tutti_gpu_wait_signal, TUTTI_GPU_MAX_THREADS) {
    BLOCK_SHARED(uint64_t, shared);
    WaitSignal{{arguments.status}, arguments, shared}.run();
}

// This is an all-reduce if the stride is 0, and otherwise a reduce-scatter.
KERNEL(tutti_one_shot, tutti_gpu_small_call, TUTTI_GPU_MAX_SMALL_THREADS) {
    BLOCK_SHARED(Verdicts, verdicts);
    SmallKernel<TUTTI_GPU_ONE_SHOT>{{arguments.status}, arguments, verdicts}.run();
}

KERNEL(tutti_two_shot, tutti_gpu_small_call, TUTTI_GPU_MAX_SMALL_THREADS) {
    BLOCK_SHARED(Verdicts, verdicts);
    SmallKernel<TUTTI_GPU_TWO_SHOT>{{arguments.status}, arguments, verdicts}.run();
}

KERNEL(tutti_all_gather, tutti_gpu_small_call, TUTTI_GPU_MAX_SMALL_THREADS) {
    BLOCK_SHARED(Verdicts, verdicts);
    SmallKernel<TUTTI_GPU_ALL_GATHER>{{arguments.status}, arguments, verdicts}.run();
}
