/* `tutti run`, with shell scripts as ranks. */
#include "core/util/system.h"
#include "core/util/terms.h"
#include "tests/support/command.h"

#include <sched.h>
#include <signal.h>
#include <stdlib.h>

/* `meet` returns once every rank has called it. `leave_behind` starts two processes that would outlive the rank: a
 * child, and an orphan in a session of its own. The pids of all three go into a file. */
static const char prelude[] =
    "meet() { touch here.$TUTTI_RANK; until [ $(ls here.* | wc -l) = $TUTTI_NRANKS ]; do sleep 0.01; done; }\n"
    "leave_behind() { sleep 60 & echo $$ $! >>pids; (setsid sleep 60 & echo $! >>pids); }\n";
enum { PIDS_PER_RANK = 3 };

/* The script finds the pid of `tutti run` in $LAUNCHER. */
static struct outcome run_ranks(const char *options, const char *script) {
    write_file(scratch_path("rank.sh"), format_text("%s%s\n", prelude, script));
    return run_with_tutti("rm -f here.* pids; export LAUNCHER=$$; exec tutti run %s -- sh rank.sh", options);
}

static void assert_all_gone(int nranks, int64_t patience) {
    int64_t deadline = tutti_now() + patience;
    int count = 0;
    char *at = read_file(scratch_path("pids"));
    for (pid_t pid; (pid = (pid_t)strtol(at, &at, 10)) > 0; count++) {
        while (kill(pid, 0) == 0 && tutti_now() < deadline)
            tutti_sleep(TUTTI_MILLISECOND);
        assert_int_equal(kill(pid, 0), -1);
    }
    assert_int_equal(count, nranks * PIDS_PER_RANK);
}

static void each_rank_gets_its_number_and_the_same_id(void **state) {
    setenv("TUTTI_RANK", "7", 1);
    assert_succeeded(run_ranks("-n 3", "echo $TUTTI_RANK/$TUTTI_NRANKS >>ranks; echo $TUTTI_UNIQUE_ID >>ids"));
    assert_string_equal(run_with_tutti("sort ranks").out, "0/3\n1/3\n2/3\n");
    assert_int_equal(strlen(run_with_tutti("sort -u ids").out), 2 * NCCL_UNIQUE_ID_BYTES + 1);
}

static void arguments_pass_unchanged_and_rank_0_gets_the_input(void **state) {
    assert_string_equal(run_with_tutti("tutti run -n 1 printf '[%%s]' -n 'a b' '' --help").out, "[-n][a b][][--help]");
    struct outcome outcome = run_with_tutti("echo text | tutti run -n 2 -- sh -c 'echo $TUTTI_RANK:$(cat)' | sort");
    assert_string_equal(outcome.out, "0:text\n1:\n");
}

static void ranks_inherit_no_blocked_signal_and_no_extra_descriptor(void **state) {
    const char *probes[] = {"grep SigBlk /proc/self/status", "ls /proc/self/fd"};
    for (size_t i = 0; i < TUTTI_LENGTH(probes); i++)
        assert_string_equal(run_with_tutti("tutti run -n 1 -- %s", probes[i]).out, run_with_tutti("%s", probes[i]).out);
}

static void the_first_failure_gives_the_status(void **state) {
    struct outcome outcome = run_ranks("-n 3", "[ $TUTTI_RANK = 2 ] && echo $$ >first; meet\n"
                                               "[ $TUTTI_RANK = 2 ] && exit 7\n"
                                               "while kill -0 $(cat first) 2>/dev/null; do sleep 0.01; done; exit 3");
    assert_status(outcome, 7);
    assert_string_equal(outcome.err, "tutti run: rank 2 exited with status 7\n");
}

static void a_killed_rank_is_named_with_its_signal(void **state) {
    struct outcome outcome = run_ranks("-n 2", "[ $TUTTI_RANK = 0 ] || kill -KILL $$");
    assert_status(outcome, 128 + SIGKILL);
    assert_contains(outcome.err, "rank 1 was killed by signal 9");
}

static void a_command_that_cannot_start_is_reported_once(void **state) {
    struct outcome missing = run_with_tutti("tutti run -n 3 -- ./missing");
    assert_status(missing, 127);
    assert_string_equal(missing.err, "tutti run: cannot start ./missing: No such file or directory\n");
    struct outcome plain = run_with_tutti("touch plain; tutti run -n 3 -- ./plain");
    assert_status(plain, 126);
    assert_contains(plain.err, "Permission denied");
}

static void signals_reach_every_rank(void **state) {
    const char *names[] = {"INT", "TERM", "HUP", "QUIT", "USR1", "USR2"};
    /* A shell cannot trap what it found ignored, as these are in a background job or under nohup. */
    signal(SIGINT, SIG_DFL);
    signal(SIGQUIT, SIG_DFL);
    signal(SIGHUP, SIG_DFL);
    for (size_t i = 0; i < TUTTI_LENGTH(names); i++) {
        struct outcome outcome = run_ranks("-n 3", format_text("trap 'echo caught; exit' %s; meet\n"
                                                               "[ $TUTTI_RANK = 0 ] && kill -%s $LAUNCHER\n"
                                                               "sleep 5 & wait",
                                                               names[i], names[i]));
        assert_string_equal(outcome.out, "caught\ncaught\ncaught\n");
    }
}

static void ranks_start_only_once_signals_would_reach_them(void **state) {
    write_file(scratch_path("slow.c"), "#include <stdlib.h>\n"
                                       "#include <sys/syscall.h>\n"
                                       "#include <unistd.h>\n"
                                       "int sigprocmask(int how, const void *set, void *old) {\n"
                                       "    const char *launcher = getenv(\"LAUNCHER\");\n"
                                       "    usleep(launcher && atoi(launcher) == getpid() ? 200000 : 0);\n"
                                       "    return syscall(SYS_rt_sigprocmask, how, set, old, 8);\n"
                                       "}\n");
    assert_succeeded(run_with_tutti("cc -w -shared -fPIC slow.c -o slow.so"));
    struct outcome outcome = run_with_tutti("export LAUNCHER=$$ LD_PRELOAD=$PWD/slow.so\n"
                                            "export ASAN_OPTIONS=$ASAN_OPTIONS:verify_asan_link_order=0\n"
                                            "exec tutti run -n 1 -- sh -c 'kill -USR1 $LAUNCHER; exec sleep 5'");
    assert_contains(outcome.err, format_text("rank 0 was killed by signal %d", SIGUSR1));
}

static void nothing_outlives_a_job_that_succeeds(void **state) {
    assert_succeeded(run_ranks("-n 2", "leave_behind"));
    assert_all_gone(2, 0);
}

static void after_a_failure_ranks_get_sigterm_and_then_sigkill(void **state) {
    struct outcome outcome =
        run_ranks("-n 3", "[ $TUTTI_RANK = 1 ] && trap 'echo warned; exit' TERM\n"
                          "[ $TUTTI_RANK = 2 ] && trap '' TERM\n"
                          "leave_behind; meet; [ $TUTTI_RANK = 0 ] && exit 5; wait; echo survived");
    assert_status(outcome, 5);
    assert_string_equal(outcome.out, "warned\n");
    assert_contains(outcome.err, "ending the ranks that still run: 2 of 3");
    assert_all_gone(3, 0);
}

static void nothing_outlives_a_killed_launcher(void **state) {
    const char *victims[] = {"$LAUNCHER", "-$LAUNCHER", "$PPID"};
    for (size_t i = 0; i < TUTTI_LENGTH(victims); i++) {
        const char *script = format_text("leave_behind; meet; [ $TUTTI_RANK = 0 ] && kill -KILL %s; wait", victims[i]);
        assert_status(run_ranks("-n 2", script), 128 + SIGKILL);
        assert_all_gone(2, 10 * TUTTI_SECOND);
    }
}

static void bind_deals_out_the_allowed_cpus(void **state) {
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    const char *wanted = "";
    for (int cpu = 0, rank = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed))
            wanted = format_text("%s%d %d\n", wanted, rank++, cpu);
    const char *script = "echo $TUTTI_RANK $(grep Cpus_allowed_list /proc/self/status | cut -f 2) >>cpus";
    assert_succeeded(run_ranks(format_text("--bind -n %d", CPU_COUNT(&allowed)), script));
    assert_string_equal(run_with_tutti("sort -n cpus").out, wanted);

    struct outcome oversubscribed = run_ranks(format_text("--bind -n %d", CPU_COUNT(&allowed) + 1), "true");
    assert_status(oversubscribed, 2);
    assert_contains(oversubscribed.err, "--bind needs a CPU for each");
}

static void the_id_serves_one_communicator_after_another(void **state) {
    struct outcome outcome = run_ranks("-n 3", "tutti perf all_reduce -e 8 && tutti perf all_gather -b 12 -e 12");
    assert_succeeded(outcome);
    assert_int_equal(count_occurrences(outcome.out, "# Ranks 0-2 on"), 2);
}

static void ranks_do_not_wait_for_one_that_has_exited(void **state) {
    struct outcome outcome = run_ranks("-n 3", "[ $TUTTI_RANK = 1 ] || exec tutti perf all_reduce -e 8");
    assert_status(outcome, 1);
    assert_contains(outcome.err, "rank 1 exited before the communicator was formed");
}

static void a_bad_setting_starts_no_rank(void **state) {
    setenv("NCCL_SOCKET_IFNAME", "=missing0", 1);
    struct outcome outcome = run_ranks("-n 2", "echo started");
    assert_status(outcome, 1);
    assert_contains(outcome.err, "missing0");
    assert_string_equal(outcome.out, "");
}

static void bad_arguments_name_their_cause(void **state) {
    static const struct misuse cases[] = {
        {"true", "the number of ranks is missing"},
        {"-n 2", "the command to run is missing"},
        {"-n 2 --", "the command to run is missing"},
        {"-n", "-n needs a value"},
        {"-n 0 true", "-n takes a whole number from 1 to 524288, not \"0\""},
        {"-n 2x true", "not \"2x\""},
        {"-n 4294967298 true", "not \"4294967298\""},
        {"--pin -n 2 true", "unknown option --pin"},
    };
    assert_usage_errors("run", cases, TUTTI_LENGTH(cases));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(each_rank_gets_its_number_and_the_same_id),
        TEST(arguments_pass_unchanged_and_rank_0_gets_the_input),
        TEST(ranks_inherit_no_blocked_signal_and_no_extra_descriptor),
        TEST(the_first_failure_gives_the_status),
        TEST(a_killed_rank_is_named_with_its_signal),
        TEST(a_command_that_cannot_start_is_reported_once),
        TEST(signals_reach_every_rank),
        TEST(ranks_start_only_once_signals_would_reach_them),
        TEST(nothing_outlives_a_job_that_succeeds),
        TEST(after_a_failure_ranks_get_sigterm_and_then_sigkill),
        TEST(nothing_outlives_a_killed_launcher),
        TEST(bind_deals_out_the_allowed_cpus),
        TEST(the_id_serves_one_communicator_after_another),
        TEST(ranks_do_not_wait_for_one_that_has_exited),
        TEST(a_bad_setting_starts_no_rank),
        TEST(bad_arguments_name_their_cause),
    };
    return RUN_TESTS(tests, argc, argv);
}
