/* The simulated machine as the environment describes it, and the faults that a test asks for. */
#include "tests/sim/sim.h"
#include "tests/sim/weak.h"
#include "tests/support/random.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct machine machine;
pthread_mutex_t sim_lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t sim_changed = PTHREAD_COND_INITIALIZER;
_Thread_local int current_device;

static struct {
    const char *function, *last;
    int countdown; /* 0 for none */
} fault;

static int read_number(const char *name, int fallback) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : fallback;
}

static pid_t owner;
static _Thread_local long calls;

static void await_devices(void) {
    for (int device = 0; device < machine.count && getpid() == owner; device++)
        device_await(device);
}

static void start(void) {
    const char *list = getenv("SIM_GPUS"), *link = getenv("SIM_GPU_LINK");
    for (; machine.count < MAX_DEVICES && (!list || *list); machine.count++) {
        int length = list ? (int)strcspn(list, ",") : 16;
        snprintf(machine.targets[machine.count], sizeof *machine.targets, "%.*s", length,
                 list                    ? list
                 : machine.poses_as_cuda ? "sm_90"
                                         : "gfx942");
        if (list)
            list += length + (list[length] == ',');
    }
    machine.first = read_number("SIM_GPU_VISIBLE", 0);
    if (getenv("SIM_GPU_VISIBLE")) {
        memmove(machine.targets[0], machine.targets[machine.first], sizeof *machine.targets);
        machine.count = 1;
    }
    machine.link = !link || strcmp(link, "xgmi") == 0 ? XGMI : strcmp(link, "pcie") == 0 ? PCIE : NO_LINK;
    machine.units = read_number("SIM_GPU_UNITS", 8);
    machine.threads = read_number("SIM_GPU_THREADS", 128);
    machine.queues = read_number("SIM_GPU_QUEUES", 4);
    const bool is_weak = read_number("SIM_GPU_WEAK", 0);
    if (is_weak)
        weak_start(getenv("SIM_GPU_DROP_FENCE"));
    machine.seed = (uint64_t)read_number("SIM_GPU_SEED", is_weak);
    machine.is_partitioned = read_number("SIM_GPU_PARTS", 0);
    owner = getpid();
    atexit(await_devices);
    memory_start();
}

bool sim_begin_call(const char *function, bool can_fail) {
    static pthread_once_t started = PTHREAD_ONCE_INIT;
    pthread_once(&started, start);
    calls++;
    pthread_mutex_lock(&sim_lock);
    bool fails =
        can_fail && fault.countdown && (!fault.function || strcmp(function, fault.function) == 0) && !--fault.countdown;
    if (fails)
        fault.last = function;
    machine.counts.failures += fails;
    pthread_mutex_unlock(&sim_lock);
    return fails;
}

void sim_fail(const char *function, int skipped) {
    pthread_mutex_lock(&sim_lock);
    fault.function = function;
    fault.countdown = skipped + 1;
    pthread_mutex_unlock(&sim_lock);
}

void sim_freeze_after_posts(int count) {
    machine.posts_to_freeze = count;
}

const char *sim_failed_call(void) {
    pthread_mutex_lock(&sim_lock);
    const char *name = fault.last;
    pthread_mutex_unlock(&sim_lock);
    return name;
}

struct sim_counts sim_count(void) {
    pthread_mutex_lock(&sim_lock);
    struct sim_counts counts = machine.counts;
    counts.calls = calls;
    counts.barriers = machine.barriers;
    counts.write_backs = machine.write_backs;
    counts.invalidations = machine.invalidations;
    counts.frozen = machine.posts_to_freeze < 0;
    pthread_mutex_unlock(&sim_lock);
    return counts;
}

void sim_fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("simulated GPU: ", stderr);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    abort();
}

void sim_start_thread(void *(*run)(void *), void *argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, run, argument) != 0)
        sim_fault("cannot start a thread");
    pthread_detach(thread);
}

uint32_t sim_random(uint32_t below) {
    static _Atomic uint64_t threads;
    static _Thread_local uint64_t state;
    if (!machine.seed)
        return 0;
    if (!state)
        state = machine.seed * 1000003 + ++threads;
    return (uint32_t)random_below(&state, below);
}

void sim_jitter(void) {
    if (sim_random(4) == 1)
        usleep(sim_random(500));
}
