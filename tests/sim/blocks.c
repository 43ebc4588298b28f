/* Running kernels. A device has a thread for each compute unit, which takes the next block and runs it to its end. */
#include "kernels/hip/kernels.h"
#include "tests/sim/sim.h"
#include "tests/sim/weak.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

enum { MAX_THREADS = 1024, STACK_BYTES = 32 * 1024, DOZES_BEFORE_SLEEP = 48 };

#if defined(__x86_64__)
/* swapcontext makes a system call each time. */
typedef void *context;

void sim_switch(context *from, context *to);
__asm__(".text\n.hidden sim_switch\n.globl sim_switch\nsim_switch:\n"
        "push %rbp\npush %rbx\npush %r12\npush %r13\npush %r14\npush %r15\n"
        "mov %rsp, (%rdi)\nmov (%rsi), %rsp\n"
        "pop %r15\npop %r14\npop %r13\npop %r12\npop %rbx\npop %rbp\nret\n");

static void prepare(context *fiber, char *stack, void (*run)(void)) {
    void (**top)(void) = (void (**)(void))(stack + STACK_BYTES);
    top[-2] = run;
    *fiber = top - 8;
}
#else
typedef ucontext_t context;
#define sim_switch swapcontext

static void prepare(context *fiber, char *stack, void (*run)(void)) {
    getcontext(fiber);
    fiber->uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES};
    makecontext(fiber, run, 0);
}
#endif

/* Hundreds of blocks may wait at once, so they look less often as the wait goes on. */
enum { LONGEST_SLEEP_US = 4000 };

struct launch {
    struct launch *next;
    const struct work *work;
    unsigned started, ended;
};

struct unit {
    const struct work *work; /* whose value is the kernel's number */
    context scheduler, fibers[MAX_THREADS];
    enum { READY, AT_BARRIER, ENDED } states[MAX_THREADS];
    bool dozed;
    unsigned dozes; /* since the block last stored anything that others poll */
    _Alignas(16) char shared[SIM_SHARED_BYTES];
    _Alignas(16) char stacks[MAX_THREADS][STACK_BYTES];
};

/* Under the lock. */
static struct device {
    struct launch *launches; /* that have blocks to start */
    int units, idle_units, waiting_blocks;
    pthread_cond_t has_work;
} devices[MAX_DEVICES];

__thread struct sim_lane sim_lane;
static _Thread_local struct unit *unit;

static void step_aside(int state) {
    unit->states[sim_lane.thread] = state;
    sim_switch(&unit->fibers[sim_lane.thread], &unit->scheduler);
}

void sim_note_fence(unsigned effects) {
    if (effects & SIM_RELEASE)
        machine.write_backs++;
    if (effects & SIM_ACQUIRE)
        machine.invalidations++;
}

void sim_barrier(void) {
    if (!sim_lane.thread)
        machine.barriers++;
    step_aside(AT_BARRIER);
}

void sim_doze(void) {
    unit->dozed = true;
    step_aside(READY);
}

/* The host's clock, at the rate of the vendor's: 100 MHz on AMD's GPUs, and 1 GHz on NVIDIA's. */
uint64_t sim_read_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)(now.tv_sec * 1000000000 + now.tv_nsec) / (machine.poses_as_cuda ? 1 : 10);
}

void sim_note_post(void) {
    unit->dozes = 0;
    if (machine.posts_to_freeze > 0 && !--machine.posts_to_freeze)
        machine.posts_to_freeze = -1;
    while (machine.posts_to_freeze < 0)
        pause();
    if (sim_lane.jitters && sim_random(64) == 1)
        sim_doze();
}

static void run_thread(void) {
    sim_kernel(unit->work->value, unit->work->payload);
    step_aside(ENDED);
}

/* Gives each thread that can run a turn, and counts them by their state after it. */
static void sweep(unsigned threads, unsigned counts[3]) {
    unsigned first = sim_random(threads), stride = sim_random(2) ? threads - 1 : 1;
    for (unsigned i = 0, thread = first; i < threads; i++, thread = (thread + stride) % threads) {
        sim_lane.thread = thread;
        if (unit->states[thread] == READY)
            sim_switch(&unit->scheduler, &unit->fibers[thread]);
        counts[unit->states[thread]]++;
    }
}

static void run_block(const struct work *work, unsigned block) {
    const char *target = machine.targets[work->device];
    sim_lane = (struct sim_lane){.block = block,
                                 .wave_size = strncmp(target, "gfx9", 4) == 0 ? 64 : 32,
                                 .jitters = machine.seed != 0,
                                 .view = memory_view_of(work->device),
                                 .arguments = (uintptr_t)work->payload,
                                 .arguments_size = work->payload_size,
                                 .shared = memset(unit->shared, 1, sizeof unit->shared)};
    unit->work = work;
    for (unsigned thread = 0; thread < work->threads; thread++) {
        unit->states[thread] = READY;
        prepare(&unit->fibers[thread], unit->stacks[thread], run_thread);
    }
    weak_begin_block();
    sim_jitter();
    for (unsigned counts[3] = {0}; counts[ENDED] < work->threads;) {
        memset(counts, 0, sizeof counts);
        unit->dozed = false;
        sweep(work->threads, counts);
        if (counts[AT_BARRIER] && counts[ENDED])
            sim_fault("some threads of a block ended while others were at a barrier");
        for (unsigned thread = 0; thread < work->threads && !counts[READY] && !counts[ENDED]; thread++)
            unit->states[thread] = READY;
        if (sim_lane.is_weak && counts[AT_BARRIER] == work->threads)
            weak_pass_barrier(work->threads);
        if (sim_lane.is_weak && unit->dozed && weak_doze())
            unit->dozes = 0;
        if (unit->dozed && ++unit->dozes > DOZES_BEFORE_SLEEP)
            usleep(unit->dozes < LONGEST_SLEEP_US / 4 ? 100 + 4 * unit->dozes : LONGEST_SLEEP_US);
        else if (unit->dozed)
            sched_yield();
    }
    if (sim_lane.is_weak)
        weak_end_block();
}

static void *serve(void *argument) {
    struct device *device = argument;
    unit = mmap(NULL, sizeof *unit, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (unit == MAP_FAILED)
        sim_fault("no room for a compute unit");
    madvise(unit, sizeof *unit, MADV_NOHUGEPAGE);
    pthread_mutex_lock(&sim_lock);
    for (;;) {
        while (!device->launches)
            pthread_cond_wait(&device->has_work, &sim_lock);
        struct launch *launch = device->launches;
        unsigned block = launch->started++;
        if (launch->started == launch->work->blocks)
            device->launches = launch->next;
        device->idle_units--;
        device->waiting_blocks--;
        pthread_mutex_unlock(&sim_lock);
        run_block(launch->work, block);
        pthread_mutex_lock(&sim_lock);
        device->idle_units++;
        if (++launch->ended == launch->work->blocks)
            pthread_cond_broadcast(&sim_changed);
    }
    return NULL;
}

void run_kernel(const struct work *work) {
    struct device *device = &devices[work->device];
    struct launch launch = {.work = work}, **end = &device->launches;
    pthread_mutex_lock(&sim_lock);
    while (*end)
        end = &(*end)->next;
    *end = &launch;
    machine.counts.launches += !work->sets_up;
    machine.counts.small_launches += work->value >= TUTTI_GPU_ONE_SHOT;
    device->waiting_blocks += (int)work->blocks;
    for (; device->idle_units < device->waiting_blocks && device->units < machine.units;
         device->units++, device->idle_units++)
        sim_start_thread(serve, device);
    for (unsigned block = 0; block < work->blocks; block++)
        pthread_cond_signal(&device->has_work);
    while (launch.ended < work->blocks)
        pthread_cond_wait(&sim_changed, &sim_lock);
    pthread_mutex_unlock(&sim_lock);
} /* NOLINT(clang-analyzer-core.StackAddressEscape): its last block took the launch off the list */
