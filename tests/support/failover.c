#include "tests/support/failover.h"

#include "tests/support/command.h"
#include "tests/support/forked.h"

#include <unistd.h>

#define WARNING "goes over the other devices"
enum { PATIENCE_SECONDS = 70 };

void await_failover_warning(struct rank *self) {
    for (double start = seconds_now(); !self->rank && !strstr(read_own_stderr(), WARNING); usleep(5000))
        if (seconds_now() - start > PATIENCE_SECONDS / 2.0)
            fail_msg("rank 0 has not warned of the failover");
    meet(self);
}

/* GPUDirect has a warning of its own on a machine with automatic NUMA balancing. */
void assert_warned_once_of_failover(const char *log) {
    if (count_occurrences(log, "WARN") - count_occurrences(log, "NUMA balancing") != 1 ||
        count_occurrences(log, WARNING) != 1)
        fail_msg("the job must warn once, of the failover:\n%s", log);
}

/* Gives every rank rank 0's number. */
static long agree(struct rank *self, long number) {
    ncclUniqueId carrier = {{0}};
    memcpy(&carrier, &number, sizeof number);
    carrier = share_id(self, 0, carrier);
    memcpy(&number, &carrier, sizeof number);
    return number;
}

static long carried_in_call(struct rank *self, struct pattern_call call, long (*bytes_carried)(void)) {
    long before = agree(self, self->rank ? 0 : bytes_carried());
    assert_ok(try_pattern(self, call));
    meet(self);
    return agree(self, self->rank ? 0 : bytes_carried()) - before;
}

/* A probe alone does not count: the device must carry half of what it did in a call before the cut. */
static void repeat_until_used(struct rank *self, struct pattern_call call, long (*bytes_carried)(void), long healthy) {
    for (double start = seconds_now(); 2 * carried_in_call(self, call, bytes_carried) < healthy; usleep(20000))
        if (seconds_now() - start > PATIENCE_SECONDS)
            fail_msg("the restored device is not used again");
    for (int i = 0; i < 3; i++)
        assert_ok(try_pattern(self, call));
}

void lose_and_regain_link(struct rank *self) {
    const struct real_link *link = self->argument;
    struct pattern_call call = {CALL_ALL_REDUCE, .bytes = link->call_bytes, .in_place = true};
    long healthy = carried_in_call(self, call, link->bytes_carried);
    assert_true(healthy > (long)link->call_bytes / 8);
    if (!self->rank)
        link->cut();
    assert_ok(try_pattern(self, call));
    for (enum call_kind kind = 0; kind < CALL_KINDS; kind++) {
        check_pattern(self, kind, 8);
        check_pattern(self, kind, link->call_bytes / 2);
    }
    await_failover_warning(self);
    if (!self->rank)
        link->restore();
    repeat_until_used(self, call, link->bytes_carried, healthy);
}

static struct model_device *victim;

static long victims_bytes(void) {
    return victim->bytes;
}

static void lose_device_in_call(struct rank *self) {
    const struct cut *cut = self->argument;
    assert_ok(try_pattern(self, cut->call));
    struct traffic healthy = measure_calls(self, cut->call, 1);
    const int64_t *sent = healthy.device_bytes[cut->host];
    int busiest = sent[1] > sent[0];
    assert_true(sent[busiest] > 0);
    victim = fabric_device(cut->host, busiest);
    if (!self->rank) {
        victim->cut_spares_message = cut->spares_message;
        victim->cut_after = victim->bytes + sent[busiest] * 3 / 2;
    }
    for (int calls = 0; !agree(self, victim->cut_at); calls++) {
        assert_true(calls < 16);
        measure_calls(self, cut->call, 1);
    }
    measure_calls(self, cut->call, 2);
    check_pattern(self, CALL_SENDS, 8);
    check_pattern(self, CALL_ALL_GATHER, MIB);
    await_failover_warning(self);
    if (cut->is_restored && !self->rank)
        model_restore(victim);
    if (cut->is_restored)
        repeat_until_used(self, cut->call, victims_bytes, sent[busiest]);
}

void assert_survives_cut(struct cut cut) {
    assert_warned_once_of_failover(
        run_on_fabric("0011", 2, cut.latency_us, cut.buffers, .body = lose_device_in_call, .argument = &cut));
}

static void cut_first_device(void) {
    model_cut(fabric_device(1, 0));
}

static void start_without_device(struct rank *self) {
    check_pattern(self, CALL_ALL_REDUCE, 8);
    check_pattern(self, CALL_ALL_REDUCE, 4 * MIB);
    check_pattern(self, CALL_SENDS, MIB);
    await_failover_warning(self);
}

void assert_survives_cut_before_connecting(enum buffers buffers) {
    assert_warned_once_of_failover(
        run_on_fabric("0011", 2, .buffers = buffers, .body = start_without_device, .prepare = cut_first_device));
    assert_int_equal(fabric_device(1, 0)->bytes, 0);
}

static void lose_all_devices(struct rank *self) {
    const struct pattern_call call = {CALL_ALL_REDUCE, .bytes = 2 * MIB};
    for (int device = 0; device < fabric_job.devices; device++) {
        measure_calls(self, call, 1);
        if (!self->rank)
            model_cut(fabric_device(1, device));
        meet(self);
    }
    ncclResult_t result = try_pattern(self, call);
    if (result != ncclRemoteError && result != ncclSystemError)
        fail_msg("the call gave result %d: %s", result, ncclGetLastError(NULL));
    meet(self);
}

void assert_last_device_is_an_error(enum buffers buffers, int devices) {
    run_on_fabric("0011", devices, .buffers = buffers, .body = lose_all_devices);
}
