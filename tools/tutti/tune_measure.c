/* Times calls while it sets the communicator's choices by hand. */
#include "core/util/system.h"
#include "tools/tutti/tune.h"

enum { TURNS = 7, MOST_CALLS = 1000, SMALLEST_PULLED = 16 * 1024 };
#define MICROSECONDS_A_TURN 6000.0

static ncclResult_t make_call(const struct tuning *tuning, const struct tutti_call *call, int number) {
    const void *in = tuning->input;
    void *out = tuning->output;
    ncclComm_t comm = tuning->comm;
    switch (call->collective) {
    case TUTTI_ALL_REDUCE:
        return ncclAllReduce(in, out, call->count, call->type, ncclSum, comm, NULL);
    case TUTTI_REDUCE_SCATTER:
        return ncclReduceScatter(in, out, call->count, call->type, ncclSum, comm, NULL);
    case TUTTI_ALL_GATHER:
        return ncclAllGather(in, out, call->count, call->type, comm, NULL);
    case TUTTI_BROADCAST: /* the next root is the last to hear from this one, or calls would overlap */
        return ncclBroadcast(in, out, call->count, call->type, comm->nranks - 1 - number % comm->nranks, comm, NULL);
    default:
        return ncclAllToAll(in, out, call->count, call->type, comm, NULL);
    }
}

/* Gives the slowest rank's microseconds a call. The first call is not timed. */
static ncclResult_t time_calls(const struct tuning *tuning, const struct tutti_call *call, int calls, double *time) {
    ncclResult_t result = make_call(tuning, call, 0);
    int64_t start = tutti_real_time();
    for (int number = 1; number <= calls && !result; number++)
        result = make_call(tuning, call, number);
    *time = (double)(tutti_real_time() - start) / TUTTI_MICROSECOND / calls;
    return result ? result : ncclAllReduce(time, time, 1, ncclFloat64, ncclMax, tuning->comm, NULL);
}

/* The ways take turns, so that a slow spell costs them alike, and each keeps its best time. `ways` has a bit for each.
 */
static ncclResult_t race(const struct tuning *tuning, const struct tutti_call *call, unsigned ways,
                         void (*force)(ncclComm_t, const struct tutti_call *, int way), double *times) {
    ncclResult_t result = ncclSuccess;
    for (int turn = 0; turn <= TURNS; turn++) {
        for (int way = 0; ways >> way && !result; way++) {
            if (!(ways >> way & 1))
                continue;
            double time, calls = turn ? MICROSECONDS_A_TURN / times[way] + 2 : 2;
            force(tuning->comm, call, way);
            result = time_calls(tuning, call, calls < MOST_CALLS ? (int)calls : MOST_CALLS, &time);
            times[way] = turn > 1 && times[way] < time ? times[way] : time;
        }
    }
    return result;
}

static void force_algorithm(ncclComm_t comm, const struct tutti_call *call, int algorithm) {
    comm->host->plans.policy.allowed[call->collective] = (uint16_t)(1 << algorithm);
    tutti_plan_cache_free(&comm->host->plans);
}

static struct tutti_call call_of_size(const struct tuning *tuning, enum tutti_collective collective, size_t bytes) {
    size_t blocks = collective == TUTTI_ALL_REDUCE || collective == TUTTI_BROADCAST ? 1 : (size_t)tuning->comm->nranks;
    return (struct tutti_call){.collective = collective, .type = ncclFloat32, .count = bytes / sizeof(float) / blocks};
}

ncclResult_t measure_algorithms(struct tuning *tuning) {
    static const enum tutti_collective collectives[] = {TUTTI_ALL_REDUCE, TUTTI_REDUCE_SCATTER, TUTTI_ALL_GATHER,
                                                        TUTTI_BROADCAST, TUTTI_ALL_TO_ALL};
    struct tutti_plan_cache *plans = &tuning->comm->host->plans;
    const struct tutti_policy policy = plans->policy;
    ncclResult_t result = ncclSuccess;
    for (size_t i = 0; i < TUTTI_LENGTH(collectives); i++) {
        for (size_t bytes = 64; bytes <= tuning->largest && !result; bytes *= 16) {
            struct tuning_case *next = &tuning->cases[tuning->case_count];
            *next = (struct tuning_case){.call = call_of_size(tuning, collectives[i], bytes), .bytes = bytes};
            if (!next->call.count)
                continue;
            result = race(tuning, &next->call, tutti_plan_candidates(&next->call, &plans->topology, &policy),
                          force_algorithm, next->times);
            tuning->case_count++;
            plans->policy = policy;
            tutti_plan_cache_free(plans);
        }
    }
    return result;
}

/* An exchange has one receiver only between two ranks, on CPUs of their own. */
static int *pull_threshold(ncclComm_t comm) {
    bool has_one_receiver = comm->nranks == 2 && comm->host->plans.topology.ranks_per_cpu <= 1;
    return has_one_receiver ? &comm->settings.pull_exchange_from : &comm->settings.pull_from;
}

static void force_pulling(ncclComm_t comm, const struct tutti_call *call, int pulls) {
    *pull_threshold(comm) = pulls ? 0 : INT_MAX;
}

/* The threshold is the one that loses least over all sizes. */
ncclResult_t measure_pulling(struct tuning *tuning) {
    const struct tutti_topology *topology = &tuning->comm->topology;
    size_t block = tutti_power_of_two_up_to((int)(tuning->largest / (size_t)topology->nranks) | 1);
    double gain = 0, best_gain = 0;
    int threshold = INT_MAX;
    if ((topology->networked && topology->hosts.largest < 2) || block < SMALLEST_PULLED)
        return ncclSuccess;
    for (; block >= SMALLEST_PULLED; block /= 2) {
        struct tutti_call call = call_of_size(tuning, TUTTI_ALL_TO_ALL, block * (size_t)topology->nranks);
        double times[2];
        ncclResult_t result = race(tuning, &call, 3, force_pulling, times);
        if (result)
            return result;
        gain += (times[0] - times[1]) / (times[0] + times[1]);
        if (gain > best_gain) {
            best_gain = gain;
            threshold = (int)block;
        }
    }
    *pull_threshold(tuning->comm) = threshold;
    return ncclSuccess;
}
