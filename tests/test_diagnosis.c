/* Dumps and traces, read back by Python's JSON parser. */
#include "tests/support/command.h"
#include "tests/support/job.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#define ODD_NAME "a \"name\"\n\\ \xff"

static const char *evaluate(const char *file, const char *expression) {
    write_file(scratch_path("read.py"), format_text("import json\nd = json.load(open('%s'))\nprint(%s, end='')\n",
                                                    scratch_path(file), expression));
    struct outcome outcome = run_shell("python3 '%s'", scratch_path("read.py"));
    assert_succeeded(outcome);
    return outcome.out;
}

static void join_with_a_name(struct rank *self) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.commName = ODD_NAME;
    assert_ok(ncclCommInitRankConfig(&self->comm, self->nranks, self->id, self->rank, &config));
}

static void *dump_while_waiting(void *comm) {
    char *json = NULL;
    do {
        free(json);
        assert_ok(tuttiCommDump(comm, &json));
    } while (!strstr(json, "\"waits\": [{") || !strstr(json, "silent"));
    write_file(scratch_path("hung.json"), json);
    free(json);
    assert_ok(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    return NULL;
}

/* Rank 0 waits for rank 1, which is stopped. Rank 2 has left. */
static void hang_and_dump(struct rank *self) {
    int pid = getpid(), value;
    pthread_t thread;
    char *json = NULL;
    join_with_a_name(self);
    assert_ok(ncclBcast(&pid, 1, ncclInt32, 1, self->comm, NULL));
    if (self->rank == 2) {
        assert_ok(ncclCommDestroy(self->comm));
        self->comm = NULL;
    }
    meet(self);
    if (self->rank == 1)
        raise(SIGSTOP);
    if (self->rank)
        return;
    assert_int_equal(pthread_create(&thread, NULL, dump_while_waiting, self->comm), 0);
    assert_error(ncclRecv(&value, 1, ncclInt32, 1, self->comm, NULL), ncclRemoteError, "revoked");
    pthread_join(thread, NULL);
    kill(pid, SIGCONT);
    assert_ok(tuttiCommDump(self->comm, &json));
    write_file(scratch_path("failed.json"), json);
    free(json);
}

static void a_dump_shows_every_rank_while_a_call_hangs_and_after(void **state) {
    run_ranks(3, hang_and_dump, .joins_by_itself = true);
    assert_string_equal(evaluate("hung.json", "[r['state'] for r in d['ranks']], d['error'], ascii(d['name'])"),
                        "['present', 'silent', 'gone'] None 'a \"name\"\\n\\\\ \\ufffd'");
    assert_string_equal(evaluate("hung.json", "d['ranks'][0]['calls'][0], d['ranks'][0]['waits']"),
                        "{'call': 'Broadcast', 'number': 1, 'count': 1, 'type': 'int32', 'on_gpu': False, 'root': 1} "
                        "[{'call': 'SendRecv', 'number': 1, 'count': 1, 'type': 'int32', 'on_gpu': False, 'from': 1}]");
    assert_contains(evaluate("failed.json", "d['error']"), "revoked the communicator");
}

static void run_ahead_and_dump(struct rank *self) {
    char *json = NULL;
    for (int i = 0; i < 1000; i++)
        assert_comm_works(self->comm);
    meet(self);
    if (!self->rank) {
        assert_ok(tuttiCommDump(self->comm, &json));
        write_file(scratch_path("dump.json"), json);
        free(json);
    }
    meet(self);
    assert_comm_works(self->comm);
}

static void a_dump_has_the_last_calls_of_the_others(void **state) {
    run_ranks(3, run_ahead_and_dump);
    assert_string_equal(
        evaluate("dump.json", "[[c['number'] for c in r['calls']] == list(range(937, 1001)) for r in d['ranks']]"),
        "[True, True, True]");
}

static void make_many_calls(struct rank *self) {
    join_with_a_name(self);
    for (int i = 0; i < 3000; i++)
        assert_comm_works(self->comm);
}

static void all_ranks_add_to_one_trace(void **state) {
    setenv("TUTTI_TRACE", scratch_path("trace.json"), 1);
    assert_string_equal(run_ranks(3, make_many_calls, .joins_by_itself = true), "");
    assert_string_equal(evaluate("trace.json",
                                 "[[e['args']['number'] for e in d if e['ph'] == 'X' and e['pid'] == p] == "
                                 "list(range(1, 3001)) for p in (1, 2, 3)]"),
                        "[True, True, True]");
    assert_string_equal(evaluate("trace.json", "all(e['name'] == 'AllReduce' and e['dur'] > 0 and abs(e['ts'] / 1e6 - "
                                               "__import__('time').time()) < 600 for e in d if e['ph'] == 'X')"),
                        "True");
    assert_contains(evaluate("trace.json", "[e['args']['name'] for e in d if 'process' in e['name']]"), "'rank 2 (");
}

static void call_in_reversed_order(struct rank *self) {
    ncclComm_t reversed;
    assert_ok(ncclCommSplit(self->comm, 0, -self->rank, &reversed, NULL));
    assert_ok(ncclBcast(&(int){0}, 1, ncclInt32, 0, reversed, NULL));
    assert_ok(ncclCommDestroy(reversed));
}

static void a_rank_has_one_row_for_all_its_communicators(void **state) {
    setenv("TUTTI_TRACE", scratch_path("trace.json"), 1);
    run_ranks(2, call_in_reversed_order);
    assert_string_equal(evaluate("trace.json",
                                 "len({(e['pid'], e['args']['name']) for e in d if 'process' in e['name']}), "
                                 "sorted({e['args']['name'] for e in d if 'thread' in e['name']})"),
                        "2 ['communicator', 'split 1 (color 0)']");
}

static void call_and_be_killed(struct rank *self) {
    assert_comm_works(self->comm);
    while (!strstr(read_file(scratch_path("trace.json")), "\n]\n"))
        usleep(10 * 1000);
    die(self);
}

static void a_trace_outlives_a_kill_and_spares_other_files(void **state) {
    setenv("TUTTI_TRACE", scratch_path("trace.json"), 1);
    run_ranks(1, call_and_be_killed);
    assert_string_equal(evaluate("trace.json", "d[-1]['name']"), "AllReduce");
    write_file(scratch_path("trace.json"), "[\"precious\"\n]\n");
    assert_contains(run_ranks(1, make_many_calls, .joins_by_itself = true), "holds something other than a trace");
    assert_string_equal(read_file(scratch_path("trace.json")), "[\"precious\"\n]\n");
    assert_contains(run_with_tutti("TUTTI_TRACE=no/folder tutti perf all_reduce").err,
                    "cannot open no/folder (TUTTI_TRACE)");
}

static int lock_the_trace(void) {
    setenv("TUTTI_TRACE", scratch_path("trace.json"), 1);
    int fd = open(scratch_path("trace.json"), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    assert_int_equal(flock(fd, LOCK_EX), 0);
    return fd;
}

static void call_and_unlock_late(struct rank *self) {
    assert_comm_works(self->comm);
    usleep(1500 * 1000); /* past the next write */
    assert_int_equal(flock(*(const int *)self->argument, LOCK_UN), 0);
}

static void calls_are_kept_while_the_trace_is_locked_and_no_rank_is_stopped_by_it(void **state) {
    int fd = lock_the_trace();
    assert_string_equal(run_ranks(1, call_and_unlock_late, .argument = &fd), "");
    assert_string_equal(evaluate("trace.json", "d[-1]['name']"), "AllReduce");
    assert_int_equal(flock(fd, LOCK_EX), 0);
    assert_contains(run_ranks(1, make_many_calls, .joins_by_itself = true), "another process keeps it locked");
    close(fd);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_dump_shows_every_rank_while_a_call_hangs_and_after),
        TEST(a_dump_has_the_last_calls_of_the_others),
        TEST(all_ranks_add_to_one_trace),
        TEST(a_rank_has_one_row_for_all_its_communicators),
        TEST(a_trace_outlives_a_kill_and_spares_other_files),
        TEST(calls_are_kept_while_the_trace_is_locked_and_no_rank_is_stopped_by_it),
    };
    return RUN_TESTS(tests, argc, argv);
}
