#include "tests/support/fabric_trials.h"

#include "core/gpu/staging.h"
#include "tests/support/gpu.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WINDOW = 8, LEAST_MEAN_MESSAGE = 100 * KIB, SLACK_PERCENT = 4 };

static void reduce_much(struct rank *self) {
    check_pattern(self, CALL_ALL_REDUCE, 16 * MIB);
}

void assert_receives_are_posted_ahead(enum buffers buffers) {
    run_on_fabric("01", 1, .buffers = buffers, .body = reduce_much);
    for (int host = 0; host < 2; host++)
        if (fabric_device(host, 0)->most_posted < WINDOW)
            fail_msg("host %d had at most %ld receives posted at once", host, fabric_device(host, 0)->most_posted);
}

static void count_small_messages(struct rank *self) {
    enum { CALLS = 20 };
    const struct pattern_call call = {CALL_ALL_REDUCE, .bytes = 8};
    measure_calls(self, call, 2);
    struct traffic traffic = measure_calls(self, call, CALLS);
    assert_true(traffic.messages >= (int64_t)CALLS * fabric_host_count());
    for (int from = 0; from < self->nranks; from++)
        for (int to = 0; to < self->nranks; to++)
            if (traffic.messages_between[from][to] > CALLS)
                fail_msg("%d calls took %ld messages to one peer", CALLS, traffic.messages_between[from][to]);
}

void assert_small_all_reduce_is_one_message(enum buffers buffers, const char *hosts, int devices) {
    run_on_fabric(hosts, devices, .buffers = buffers, .body = count_small_messages);
}

static void count_large_messages(struct rank *self) {
    struct traffic traffic = measure_calls(self, (struct pattern_call){CALL_ALL_REDUCE, .bytes = 12 * MIB}, 1);
    if (traffic.small_messages > traffic.connections || traffic.bytes <= traffic.messages * LEAST_MEAN_MESSAGE)
        fail_msg("%ld bytes took %ld messages on %d connections, and %ld of those were small", traffic.bytes,
                 traffic.messages, traffic.connections, traffic.small_messages);
}

void assert_large_all_reduce_is_a_message_per_slice(enum buffers buffers) {
    run_on_fabric("0011", 2, .buffers = buffers, .body = count_large_messages);
}

/* What the busiest host must send, in units of the larger buffer. With a root, one host need send nothing. */
static double least_of_a_host(enum call_kind kind, int nranks, int hosts) {
    double away = (hosts - 1.0) / hosts;
    if (kind == CALL_BROADCAST || kind == CALL_REDUCE)
        return 1;
    return kind == CALL_ALL_REDUCE ? 2 * away : kind == CALL_ALL_TO_ALL ? away * nranks / hosts : away;
}

/* Gives a line for each bound that the call exceeds. */
static const char *find_excess(struct rank *self, enum call_kind kind) {
    int hosts = fabric_host_count(), devices = fabric_job.devices;
    size_t bytes = (size_t)(kind == CALL_ALL_TO_ALL ? 3 : 3 * devices) * MIB;
    struct traffic traffic = measure_calls(self, (struct pattern_call){kind, bytes, .root = self->nranks / 2}, 1);
    double per_host = (double)bytes * least_of_a_host(kind, self->nranks, hosts), most = 0;
    for (int host = 0; host < hosts; host++)
        for (int device = 0; device < devices; device++)
            most =
                (double)traffic.device_bytes[host][device] > most ? (double)traffic.device_bytes[host][device] : most;
    double all = 100 * (double)traffic.bytes / per_host / (hosts - (kind == CALL_BROADCAST || kind == CALL_REDUCE));
    double busiest = 100 * most * devices / per_host;
    assert_true(all > 99.9);
    if (all <= 100 + SLACK_PERCENT && busiest <= 100 + SLACK_PERCENT)
        return "";
    return format_text("%s: all devices send %.0f%% of the least, and the busiest %.0f%%\n", call_names[kind], all,
                       busiest);
}

static void count_bytes(struct rank *self) {
    const char *excess = "";
    for (enum call_kind kind = 0; kind <= CALL_ALL_TO_ALL; kind++)
        excess = format_text("%s%s", excess, find_excess(self, kind));
    if (*excess)
        fail_msg("on the hosts %s:\n%s", fabric_job.hosts, excess);
}

void assert_devices_send_the_least(enum buffers buffers, const char *hosts, int devices) {
    run_on_fabric(hosts, devices, .buffers = buffers, .body = count_bytes);
}

static void count_bytes_of_all_reduce(struct rank *self) {
    assert_string_equal(find_excess(self, CALL_ALL_REDUCE), "");
}

void assert_all_reduce_sends_the_least(enum buffers buffers, const char *hosts, int devices) {
    run_on_fabric(hosts, devices, .buffers = buffers, .body = count_bytes_of_all_reduce);
}

static void compare_devices(struct rank *self) {
    int devices = fabric_job.devices;
    struct traffic traffic =
        measure_calls(self, (struct pattern_call){CALL_ALL_REDUCE, .bytes = (size_t)devices * 2 * MIB}, 1);
    for (int host = 0; host < fabric_host_count(); host++) {
        const int64_t *sent = traffic.device_bytes[host];
        int64_t all = 0;
        for (int device = 0; device < devices; device++)
            all += sent[device];
        for (int device = 0; device < devices; device++)
            if (sent[device] <= all / devices / 2)
                fail_msg("device %d sent %ld of host %d's %ld bytes", device, sent[device], host, all);
    }
}

void assert_trees_use_every_device(enum buffers buffers, const char *hosts, int devices) {
    setenv("NCCL_ALGO", "Tree", 1);
    run_on_fabric(hosts, devices, .buffers = buffers, .body = compare_devices);
}

static void compare_types(struct rank *self) {
    static const enum call_kind kinds[] = {CALL_ALL_REDUCE, CALL_REDUCE_SCATTER, CALL_REDUCE};
    const size_t bytes = 9 * MIB / 2;
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        int64_t narrow =
            measure_calls(self, (struct pattern_call){kinds[i], .bytes = bytes, .bfloat16 = true}, 1).bytes;
        int64_t wide = measure_calls(self, (struct pattern_call){kinds[i], .bytes = 2 * bytes}, 1).bytes;
        if (2 * narrow > wide + wide * SLACK_PERCENT / 100)
            fail_msg("%s sends %ld bytes of bfloat16, and %ld of float32", call_names[kinds[i]], narrow, wide);
    }
}

void assert_bfloat16_sends_half(enum buffers buffers) {
    run_on_fabric("000111222", 3, .buffers = buffers, .body = compare_types);
}

static void make_every_call(struct rank *self) {
    for (enum call_kind kind = 0; kind < CALL_KINDS; kind++) {
        check_pattern(self, kind, 12 * (size_t)self->nranks, .root = self->nranks - 1);
        check_pattern(self, kind, (size_t)self->nranks * 300 * KIB, .root = 1);
    }
}

void assert_nothing_crosses_rails(enum buffers buffers, const char *hosts, int devices) {
    setenv("NCCL_CROSS_NIC", "0", 1);
    assert_lacks(run_on_fabric(hosts, devices, .buffers = buffers, .body = make_every_call), "WARN");
    for (int host = 0; host < fabric_host_count(); host++)
        for (int device = 0; device < devices; device++)
            assert_int_equal(fabric_device(host, device)->refusals + fabric_device(host, device)->crossed_bytes, 0);
}

static int *make_ints(size_t count, int value) {
    int *ints = on_gpu ? gpu_ints(count, value) : malloc(count * sizeof *ints);
    for (size_t i = 0; !on_gpu && i < count; i++)
        ints[i] = value;
    return ints;
}

static void check_and_free_ints(int *ints, size_t count, int value) {
    if (on_gpu) {
        assert_gpu_ints(ints, count, value);
        hip(hipFree, ints);
        return;
    }
    for (size_t i = 0; i < count; i++)
        assert_int_equal(ints[i], value);
    free(ints);
}

static void finish_calls(struct rank *self) {
    if (on_gpu)
        assert_ok(await_gpu(self->comm));
}

struct burst {
    size_t bytes;
    int sends;
};

static void send_first(struct rank *self) {
    const struct burst *burst = self->argument;
    size_t count = burst->bytes / sizeof(int);
    int *out[WINDOW], *in[WINDOW], peer = !self->rank;
    check_pattern(self, CALL_SENDS, 8);
    for (int i = 0; i < burst->sends; i++) {
        out[i] = make_ints(count, 10 * i + self->rank);
        in[i] = make_ints(count, -1);
    }
    for (int i = 0; i < burst->sends; i++)
        assert_ok(ncclSend(out[i], count, ncclInt32, peer, self->comm, gpu_stream));
    for (int i = 0; i < burst->sends; i++)
        assert_ok(ncclRecv(in[i], count, ncclInt32, peer, self->comm, gpu_stream));
    finish_calls(self);
    for (int i = 0; i < burst->sends; i++) {
        check_and_free_ints(out[i], count, 10 * i + self->rank);
        check_and_free_ints(in[i], count, 10 * i + peer);
    }
}

void assert_both_may_send_first(enum buffers buffers) {
    static const struct burst bursts[] = {{8, 1},        {8, WINDOW},   {4 * KIB, 1}, {4 * KIB, WINDOW},
                                          {64 * KIB, 1}, {128 * KIB, 1}};
    for (size_t i = 0; i < sizeof bursts / sizeof *bursts; i++)
        run_on_fabric("01", 1, .buffers = buffers, .body = send_first, .argument = &bursts[i]);
}

/* ncclCommDestroy may wait for the receive, so the receiver gives the sender a head start but does not rely on it. */
static void destroy_first(struct rank *self) {
    enum { COUNT = 1024, HEAD_START_MS = 200 };
    check_pattern(self, CALL_SENDS, 8);
    int *ints = make_ints(COUNT, self->rank ? 0 : 7);
    if (!self->rank) {
        assert_ok(ncclSend(ints, COUNT, ncclInt32, 1, self->comm, gpu_stream));
        finish_calls(self);
    }
    meet(self);
    if (self->rank) {
        const struct model_process *sender = &fabric->processes[fabric_process() == fabric->processes];
        for (int i = 0; i < HEAD_START_MS && sender->connections; i++)
            usleep(1000);
        assert_ok(ncclRecv(ints, COUNT, ncclInt32, 0, self->comm, gpu_stream));
        finish_calls(self);
    }
    check_and_free_ints(ints, COUNT, 7);
}

void assert_sender_may_destroy_first(enum buffers buffers) {
    run_on_fabric("01", 1, .buffers = buffers, .body = destroy_first);
}

static void watch(void *start, size_t size) {
    fabric_process()->watch_start = (int64_t)(uintptr_t)start;
    fabric_process()->watch_end = (int64_t)((uintptr_t)start + size);
}

static void move_registered(struct rank *self) {
    const enum call_kind *kind = self->argument;
    struct traffic traffic = measure_calls(self, (struct pattern_call){*kind, 8 * MIB, .on_registered = watch}, 1);
    int64_t sent = 0, received = 0, least = traffic.bytes - traffic.bytes * SLACK_PERCENT / 100;
    for (int i = 0; i < self->nranks; i++) {
        sent += fabric->processes[i].watched_sent;
        received += fabric->processes[i].watched_received;
    }
    /* A proxy stages what it takes before its own rank has made the call. */
    if (sent <= least || received + TUTTI_EARLY_BYTES <= least)
        fail_msg("%s: of %ld bytes, %ld left the registered buffers and %ld arrived in them", call_names[*kind],
                 traffic.bytes, sent, received);
}

void assert_registered_gpu_buffers_move_in_place(const char *hosts, int devices, enum call_kind kind) {
    run_on_fabric(hosts, devices, .buffers = GPU_BUFFERS_DIRECT, .body = move_registered, .argument = &kind);
}
