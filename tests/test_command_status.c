/* How `tutti status` finds a job, who may ask, and its options. */
#include "core/ras/ras.h"
#include "tests/support/gpu.h"
#include "tests/support/isolation.h"
#include "tests/support/stuck_job.h"

#include <inttypes.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#define ODD_NAME "a \"name\"\n\033[2J\\ \xff"

static void idle(struct rank *self) {
    assert_comm_works(self->comm);
}

static void leave_rank_one_out(struct rank *self) {
    assert_ok(tuttiCommSetNames(self->comm, ODD_NAME, (int[]){10, 11, 12}));
    assert_comm_works(self->comm);
    if (self->rank != 1)
        assert_comm_works(self->comm);
}

/* Gives a command that prints a Python expression for each line `d` of the JSON. */
static const char *through_python(const char *options, const char *lines, const char *expression) {
    write_file(scratch_path("read.py"),
               format_text("import json, sys\nfor d in map(json.loads, sys.stdin):\n    print(%s)\n", expression));
    return format_text("%s | %s | python3 read.py", status_command_line(options), lines);
}

static void json_has_the_whole_diagnosis(void **state) {
    start_stuck_ranks(3, leave_rank_one_out);
    const char *expression =
        "d['culprits'] == [{'state': 'present', 'ranks': [11], 'holds_up': [10, 12]}], d['deadlocks'] + d['failures'], "
        "*[(b['call'], b['number'], b['communicator'], *b['ranks'], *b['waiting_for'], b['seconds'] > 0) for b in "
        "d['blocked']], d['ranks'][1]['pid'], d['ranks'][1]['last_calls'][0]['number'], "
        "d['communicators'][0]['name'] == 'a \"name\"\\n\\033[2J\\\\ \\ufffd'";
    await_output(through_python("--json", "cat", expression),
                 format_text("True [[][]] ('AllReduce', 2, 1, 10, 12, 11, True) %d 1 True\n", pid_of(1)));
    assert_lacks(await_status("Rank 11 (*) holds up ranks 10, 12: * of 'a \"name\"\\x0a\\x1b[[]2J\\ *"), "\033");
}

static void a_job_that_waits_for_nothing_says_so(void **state) {
    start_stuck_ranks(2, idle);
    await_status("No rank is blocked. Seen: 2 ranks on 1 host, with 1 communicator.\n");
}

/* Rank 2 is late for its pair, so rank 3 is late for the world. */
static void work_with_a_straggler(struct rank *self) {
    ncclComm_t pair;
    int *ints = on_gpu ? gpu_ints(1, 0) : NULL;
    assert_ok(ncclCommSplit(self->comm, self->rank / 2, 0, &pair, NULL));
    for (;;) {
        if (self->rank == 2)
            usleep(80 * 1000);
        for (int i = 0; i < 2; i++)
            if (on_gpu)
                assert_ok(sum_on(gpu_stream, i ? self->comm : pair, ints, 1) ?: await_gpu(pair));
            else
                assert_comm_works(i ? self->comm : pair);
    }
}

static void await_straggler(void) {
    await_output(format_text("%s | head -n 1", status_command_line("--watch")),
                 format_text("Most often last: rank %s, in [1-9]* of * samples*", place_of(2)));
}

static void watching_finds_the_rank_that_is_most_often_last(void **state) {
    start_stuck_ranks(4, work_with_a_straggler);
    await_straggler();
    await_output(through_python("--watch --json", "head -n 1",
                                "*[r['rank'] for r in d['ranks'] if r['times_last'] > d['samples'] / 3]"),
                 "2\n");
}

static void watching_finds_it_on_gpus(void **state) {
    use_simulator("hip6");
    start_stuck_ranks(4, work_with_a_straggler, .before = enter_gpu);
    await_straggler();
}

static void watching_ends_with_the_job(void **state) {
    const pid_t parent = start_stuck_ranks(2, idle);
    await_status("No rank is blocked. Seen: 2 ranks *");
    struct outcome outcome =
        run_with_tutti("tutti status --watch %d | (read -r line; kill -9 %d; cat)", parent, parent);
    assert_contains(outcome.out, "\nThe job has ended.\n");
}

static void init_again_on_request(struct rank *self) {
    while (access(scratch_path("end"), F_OK) != 0)
        usleep(1000);
    assert_ok(ncclCommDestroy(self->comm));
    usleep(300 * 1000);
    assert_ok(ncclCommInitRank(&self->comm, self->nranks, share_new_id(self, 0), self->rank));
    assert_ok(tuttiCommSetNames(self->comm, "second", NULL));
    if (self->rank)
        assert_comm_works(self->comm);
}

static void watching_outlasts_a_time_with_no_communicator(void **state) {
    start_stuck_ranks(2, init_again_on_request);
    await_status("No rank is blocked. Seen: 2 ranks *");
    assert_succeeded(run_with_tutti("%s | (read -r line; touch end; grep -q second)", status_command_line("--watch")));
}

static void use_up_descriptors(struct rank *self) {
    struct rlimit limit;
    assert_comm_works(self->comm);
    meet(self);
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
    limit.rlim_cur = 256;
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);
    while (self->rank && dup(STDERR_FILENO) >= 0)
        ;
    meet(self);
    if (!self->rank)
        assert_comm_works(self->comm);
}

static void a_rank_with_no_free_descriptor_answers_and_goes_on(void **state) {
    start_stuck_ranks(2, use_up_descriptors);
    await_status("Rank 1 (*) holds up rank 0: *");
    await_output(format_text("tutti status %d", pid_of(1)), "Rank 1 (*) holds up rank 0: *");
    assert_succeeded(
        run_with_tutti("%s | (read -r line; %s)", status_command_line("--watch"), status_command_line("")));
    await_status("Rank 1 (*) holds up rank 0: *");
}

/* In a pid namespace, where the jobs of other tests are not seen. */
static void no_pid_is_needed_for_the_only_job(void **state) {
    if (!isolation_available())
        skip();
    write_file(scratch_path("jobs.sh"),
               "start() { tutti run -n $1 -- tutti perf all_reduce -b 8 -e 8 -n 2000000000 >/dev/null & }\n"
               "await() { until tutti status 2>&1 | grep -- \"$1\"; do sleep 0.1; done; }\n"
               "tutti status 2>&1; echo status $?\n"
               "start 2; await 'Seen: 2 ranks'; first=$!\n"
               "start 1; await 'you have 2 jobs on this host. Give one of these pids: .*(2 ranks)'\n"
               "tutti status $first\n");
    struct outcome outcome = run_with_tutti("unshare %s --pid --fork --kill-child --mount-proc sh jobs.sh",
                                            geteuid() ? "--map-root-user" : "");
    assert_succeeded(outcome);
    assert_contains(outcome.out, "none of your processes on this host has a communicator\nstatus 1\n");
    assert_int_equal(count_occurrences(outcome.out, "Seen: 2 ranks"), 2);
}

static void assert_refused(struct outcome outcome, const char *reason) {
    assert_contains(outcome.err, reason);
    assert_status(outcome, 1);
    assert_string_equal(outcome.out, "");
}

static void another_user_is_refused(void **state) {
    start_stuck_ranks(2, idle);
    await_status("No rank is blocked. Seen: 2 ranks *");
    assert_refused(geteuid() ? run_with_tutti("tutti status 1")
                             : run_shell("setpriv --reuid=65534 --regid=65534 --clear-groups /proc/self/fd/3 status %d "
                                         "3<'%s'",
                                         pid_of(0), built_path("bin/tutti")),
                   "Only a job's own user can ask about it");
}

static void enter_own_network(struct rank *self) {
    assert_true(isolate_network());
}

static void a_process_that_cannot_be_asked_is_explained(void **state) {
    assert_refused(run_with_tutti("tutti status 2147483647"), "there is no process 2147483647");
    assert_refused(run_with_tutti("tutti status $$"), "and its descendants have no communicator");
    assert_refused(run_with_tutti("python3 -c \"import os; os.write(os.memfd_create('" TUTTI_STATUS_FILE
                                  "', 0), bytes(4)); os.execlp('tutti', 'tutti', 'status', str(os.getpid()))\""),
                   "has another version of Tutti");
    if (!isolation_available())
        skip();
    start_stuck_ranks(1, idle, .before = enter_own_network);
    await_output(format_text("! %s", status_command_line("2>&1")), "* is in another network namespace: *");
}

static void note_reply(void *context, int rank, enum tutti_reply reply, const void *payload, size_t size) {
    *(enum tutti_reply *)context = reply;
}

static enum tutti_reply ask(struct tutti_contact contact, uint32_t type) {
    enum tutti_reply reply = TUTTI_SILENT;
    assert_ok(tutti_rpc_run(&(struct tutti_rpc){&(struct tutti_peer_info){.contact = contact}, .end = 1, .type = type,
                                                .take = note_reply, .context = &reply}));
    return reply;
}

static void use_own_card(struct rank *self) {
    const struct tutti_peer_info *info = &self->comm->control.oob.peer_infos[0];
    const struct tutti_card card = tutti_card_of(info);
    assert_int_equal(ask(info->contact, TUTTI_PING), TUTTI_ANSWERED);
    assert_int_equal(ask(tutti_card_contact(&card), TUTTI_PING), TUTTI_GONE);
    assert_int_equal(ask(tutti_card_contact(&card), TUTTI_SHOW_CALL_LOG), TUTTI_GONE);
    assert_int_equal(ask((struct tutti_contact){.address = card.address}, TUTTI_SHOW_STATUS), TUTTI_GONE);
    assert_null(memmem(&card, sizeof card, &info->contact.secret.words[1], sizeof(uint64_t)));
    const char *text = await_output(format_text("tutti status %d --json", getpid()), "*\"present\"*");
    assert_lacks(text, format_text("%" PRIx64, card.key));
    assert_lacks(text, format_text("%" PRIu64, card.key));
    assert_comm_works(self->comm);
}

static void a_card_allows_only_questions_and_is_not_shown(void **state) {
    run_ranks(1, use_own_card);
}

static void fork_a_worker(struct rank *self) {
    const pid_t worker = fork();
    if (!worker) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        pause();
    }
    await_output(format_text("! tutti status %d 2>&1", worker), "*have no communicator*");
    kill(worker, SIGKILL);
    assert_ok(ncclCommDestroy(self->comm));
    self->comm = NULL;
    assert_refused(run_with_tutti("tutti status %d", getpid()), "have no communicator");
}

static void a_forked_child_and_an_ended_rank_are_no_ranks(void **state) {
    run_ranks(1, fork_a_worker);
}

static void misuse_is_named(void **state) {
    static const struct misuse cases[] = {{"python", "PID"}, {"0", "PID"}, {"1 2", "give one pid"}, {"--jsn", "--jsn"}};
    assert_usage_errors("status", cases, TUTTI_LENGTH(cases));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(json_has_the_whole_diagnosis),
        TEST(a_job_that_waits_for_nothing_says_so),
        TEST(watching_finds_the_rank_that_is_most_often_last),
        TEST(watching_finds_it_on_gpus),
        TEST(watching_ends_with_the_job),
        TEST(watching_outlasts_a_time_with_no_communicator),
        TEST(a_rank_with_no_free_descriptor_answers_and_goes_on),
        TEST(no_pid_is_needed_for_the_only_job),
        TEST(another_user_is_refused),
        TEST(a_process_that_cannot_be_asked_is_explained),
        TEST(a_card_allows_only_questions_and_is_not_shown),
        TEST(a_forked_child_and_an_ended_rank_are_no_ranks),
        TEST(misuse_is_named),
    };
    return RUN_TESTS(tests, argc, argv);
}
