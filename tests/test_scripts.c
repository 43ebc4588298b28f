/* The scripts that install, build, test and race. Whatever would change the machine or take long is a stand-in. */
#include "tests/support/harness.h"

#include <stdlib.h>
#include <string.h>

/* Puts a shell script in the scratch folder. */
static const char *stand_in(const char *name, const char *body) {
    const char *path = scratch_path(name);
    assert_succeeded(run_shell("mkdir -p \"$(dirname '%s')\"", path));
    write_file(path, format_text("#!/bin/sh\n%s\n", body));
    assert_succeeded(run_shell("chmod +x '%s'", path));
    return path;
}

/* In the scratch folder, a script finds stand-ins for its neighbours. */
static const char *copy_script(const char *name) {
    assert_succeeded(run_shell("cp --parents %s \"$HOME\"", name));
    return scratch_path(name);
}

static const char *last_line(const char *text) {
    const char *end_of_previous = *text ? memrchr(text, '\n', strlen(text) - 1) : NULL;
    return end_of_previous ? end_of_previous + 1 : text;
}

/* ---- tools/setup ---- */

/* Runs it on a machine that has the stand-ins in bin/, and little else. */
static struct outcome run_setup(int user, const char *groups) {
    stand_in("bin/id", format_text("echo %d", user));
    return run_shell("for tool in dirname env ln; do ln -sf \"$(command -v $tool)\" \"$HOME/bin\"; done\n"
                     "PATH=$HOME/bin '%s' %s",
                     copy_script("tools/setup"), groups);
}

static void setup_lists_what_it_cannot_install(void **state) {
    struct outcome outcome = run_setup(0, "");
    assert_status(outcome, 1);
    assert_contains(outcome.err, "there is no apt-get");
    assert_contains(outcome.err, " gcc libc6-dev scons g++ libibverbs-dev libfabric-dev clang-22 ");
    assert_contains(outcome.err, " openmpi-bin ");
    assert_contains(outcome.err, "cannot install ruff");

    stand_in("bin/apt-get", "exit 100");
    stand_in("bin/cc", "");
    stand_in("bin/c++", "");
    assert_contains(run_setup(1000, "build").err, "there is no sudo. Missing, by Debian 12's package names: scons\n");
    outcome = run_setup(0, "build");
    assert_status(outcome, 1);
    assert_contains(outcome.err, "apt-get failed. Missing, by Debian 12's package names: scons\n");

    stand_in("bin/apt-get", "exit 0");
    assert_status(run_setup(0, "build"), 1);
}

static void setup_installs_only_what_is_missing(void **state) {
    stand_in("bin/cc", "");
    stand_in("bin/c++", "");
    stand_in("bin/sudo", "echo sudo; exec \"$@\"");
    stand_in("bin/apt-get", "echo \"apt-get $*\"; case $* in *install*) ln -s cc \"$HOME/bin/scons\" ;; esac");
    struct outcome outcome = run_setup(1000, "build");
    assert_succeeded(outcome);
    assert_contains(outcome.out, " update\nsudo\napt-get ");
    assert_contains(outcome.out, " install -y --no-install-recommends scons\n");

    outcome = run_setup(1000, "build");
    assert_succeeded(outcome);
    assert_string_equal(outcome.out, "");
}

static void setup_notices_a_missing_header(void **state) {
    stand_in("bin/cc", "case $* in *cmocka.h*) exit 1 ;; esac");
    const char *complaint = run_setup(0, "test").err;
    assert_contains(complaint, " libcmocka-dev");
    assert_lacks(complaint, " libamdhip64-dev");
}

/* ---- The build and the scripts around it ---- */

static void unknown_words_are_refused(void **state) {
    static const char *const commands[] = {"tools/setup nonsense",   "tools/test nonsense",
                                           "tools/lint nonsense",    "tools/integration nonsense",
                                           "tools/qualify nonsense", "scons -n nonsense=1"};
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++) {
        struct outcome outcome = run_shell("%s 2>&1", commands[i]);
        assert_status(outcome, 2);
        assert_contains(outcome.out, "nonsense");
    }
}

static void build_says_what_it_left_out(void **state) {
    stand_in("bare-cc", "case $* in *cmocka.h* | *verbs.h*) exit 1 ;; esac; exec cc \"$@\"");
    const char *scons = "scons -n \"out=$HOME/out\" \"CC=$HOME/bare-cc\"";
    struct outcome outcome = run_shell("%s", scons);
    assert_succeeded(outcome);
    assert_contains(outcome.out, "Left out: the tests");
    assert_contains(outcome.out, "Left out: the ib plugin");
    assert_lacks(outcome.out, "librccl-net-ib.so");
    assert_status(run_shell("%s tests", scons), 2);
}

static void demo_fails_when_its_ranks_do(void **state) {
    stand_in("tools/setup", "");
    stand_in("bin/scons", "");
    stand_in("build/bin/tutti", "echo \"$*\"; exit 3");
    struct outcome outcome = run_shell("PATH=$HOME/bin:$PATH '%s'", copy_script("tools/demo"));
    assert_status(outcome, 3);
    assert_string_equal(outcome.out, "run -n 4 -- build/examples/all_reduce\n");
}

static void gpu_check_wants_each_steps_report(void **state) {
    struct outcome outcome = run_shell("tools/gpu-check --report ~/report --tutti '%s'", stand_in("tutti", ""));
    assert_status(outcome, 1);
    assert_contains(last_line(outcome.out), "0 passed, ");
}

static void integration_runs_every_suite_and_fails_one_that_ends_badly(void **state) {
    stand_in("tools/setup", "");
    stand_in("bin/scons", "");
    stand_in("tests/slurm-cluster", "shift 3; exec \"$@\"");
    stand_in("tests/integration/test_added.py", "");
    stand_in("build/frameworks/bin/python",
             "for word; do case $word in --junitxml=*)\n"
             "  echo '<testsuite><testcase name=\"a\"/></testsuite>' >\"${word#*=}\" ;; esac; done\n"
             "case $* in *test_added*) exit 139 ;; esac");
    struct outcome outcome = run_shell("mkdir -p ~/tools && ln -s \"$PWD/tools/qualify\" ~/tools && "
                                       "GITHUB_STEP_SUMMARY= PATH=$HOME/bin:$PATH '%s'",
                                       copy_script("tools/integration"));
    assert_status(outcome, 1);
    assert_contains(outcome.out, "Error added: (the suite): it ended with status 139");
    assert_contains(last_line(outcome.out), " passed, 1 failed\n");
}

static void failed_build_is_a_failed_test(void **state) {
    stand_in("tools/setup", "exit 1");
    stand_in("bin/scons", "echo \"scons $*\"; exit 2");
    struct outcome outcome = run_shell("PATH=$HOME/bin:$PATH '%s' sanitize=thread", copy_script("tools/test"));
    assert_status(outcome, 1);
    assert_contains(outcome.out, "scons -Q tests out=build/thread sanitize=thread");
    assert_string_equal(last_line(outcome.out), "0 passed, 1 failed\n");
}

static void long_suites_and_those_with_a_minus_are_left_out(void **state) {
    stand_in("tools/setup", "");
    stand_in("bin/scons", "");
    stand_in("bin/python3", "shift; echo \"$*\"");
    assert_succeeded(run_shell("cd && mkdir tests && cd tests && touch test_a.c test_ab.c test_b.c test_long_c.c"));
    assert_string_equal(run_shell("PATH=$HOME/bin:$PATH '%s' -a", copy_script("tools/test")).out,
                        "build/tests/test_ab build/tests/test_b\n");
    assert_string_equal(run_shell("PATH=$HOME/bin:$PATH ~/tools/test long_c").out, "build/tests/test_long_c\n");
    const struct outcome only_built = run_shell("PATH=$HOME/bin:$PATH ~/tools/test --build");
    assert_succeeded(only_built);
    assert_string_equal(only_built.out, "");
}

/* ---- The test runner ---- */

#define RUNNER "python3 -B tools/testing/runner.py"

static void runner_counts_cmocka_results(void **state) {
    write_file(scratch_path("suite.c"), "#include \"tests/support/harness.h\"\n"
                                        "static void passes(void **state) {}\n"
                                        "static void skips(void **state) { skip(); }\n"
                                        "static void fails(void **state) { fail_msg(\"on purpose\"); }\n"
                                        "int main(void) {\n"
                                        "    const struct CMUnitTest tests[] = {cmocka_unit_test(passes),\n"
                                        "                                       cmocka_unit_test(SECOND)};\n"
                                        "    return cmocka_run_group_tests(tests, NULL, NULL);\n"
                                        "}\n");
    assert_succeeded(run_shell("for second in passes skips fails; do\n"
                               "  cc -I. -DSECOND=$second \"$HOME/suite.c\" -lcmocka -o \"$HOME/$second\" || exit\n"
                               "done"));
    struct outcome outcome = run_shell("CI= " RUNNER " ~/passes ~/skips");
    assert_succeeded(outcome);
    assert_contains(outcome.out, "1 skipped\n3 passed, 0 failed\n");

    outcome = run_shell("CI=true " RUNNER " ~/passes ~/skips ~/fails");
    assert_status(outcome, 1);
    assert_contains(outcome.out, "on purpose");
    assert_contains(outcome.out, "Failures in: skips fails\n");
    assert_string_equal(last_line(outcome.out), "4 passed, 2 failed\n");
}

static void runner_fails_a_program_that_ends_badly(void **state) {
#define PASSES "echo 1..1; echo 'ok 1 - first'; "
    static const struct {
        const char *body, *problem;
    } cases[] = {
        {"", "ran no test"},
        {"echo 1..2; echo 'ok 1 - first'", "reported 1 of 2 planned results"},
        {"echo 1..2; echo 'ok 1 - first'; echo 'ok 1 - first'", "reported one test twice"},
        {PASSES "echo 'ThreadSanitizer: CHECK failed: tsan_rtl.cpp'", "a sanitizer made a report"},
        {PASSES "exit 3", "exited with status 3"},
        {PASSES "kill -KILL $$", "died of signal 9"},
        {PASSES "eval \"path=${TSAN_OPTIONS##*log_path=}\"; echo 'WARNING: ThreadSanitizer: data race' >\"$path.1\"",
         "a sanitizer made a report"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct outcome outcome = run_shell(RUNNER " '%s'", stand_in("program", cases[i].body));
        assert_status(outcome, 1);
        assert_contains(outcome.out, cases[i].problem);
        assert_contains(last_line(outcome.out), " passed, 1 failed\n");
    }
    assert_status(run_shell("CI= " RUNNER " '%s'", stand_in("program", "echo 1..1; echo 'ok 1 # SKIP first'")), 1);
    assert_contains(run_shell(RUNNER " ~/absent").out, "absent: cannot be started");
}

static void runner_ends_a_program_and_its_children_at_the_time_limit(void **state) {
    const char *program = stand_in("program", PASSES "flock \"$HOME/lock\" sh -c 'echo locked; sleep 100'");
    struct outcome outcome = run_shell(RUNNER " --seconds 2 '%s'", program);
    assert_status(outcome, 1);
    assert_contains(outcome.out, "| locked\n");
    assert_contains(outcome.out, "ran out of time");
    assert_succeeded(run_shell("flock -w 10 \"$HOME/lock\" true"));
}

/* ---- .ci/run ---- */

static struct outcome run_ci(const char *demo, const char *lint) {
    stand_in("tools/demo", demo);
    stand_in("tools/setup", "");
    stand_in("tools/testing/in-spare-time", "exec \"$@\"");
    stand_in("tools/bench", "");
    stand_in("tools/scale", "");
    stand_in("tools/test", "echo \"test: CI=$CI $SCONSFLAGS$*\"; echo '10 passed, 0 failed'");
    stand_in("tools/integration", "touch ~/integrated; echo '100 passed, 0 failed'");
    stand_in("tools/fuzz", "echo '1 passed, 0 failed'");
    stand_in("tools/lint", lint);
    return run_shell("CI= SCONSFLAGS= bash '%s'", copy_script(".ci/run"));
}

static void ci_adds_up_its_stages(void **state) {
    struct outcome outcome = run_ci("", "echo '5 passed, 0 failed'");
    assert_succeeded(outcome);
    assert_contains(outcome.out, "test: CI=true werror=1\n");
    assert_contains(outcome.out, "test: CI=true sanitize=address -scripts ");
    assert_contains(outcome.out, "test: CI=true sanitize=thread ");
    assert_string_equal(last_line(outcome.out), "150 passed, 0 failed\n");
}

/* Two builds in one folder would damage each other. The linter here ends only once a later stage has run. */
static void ci_lints_beside_its_stages_and_awaits_the_sanitizers_builds(void **state) {
    struct outcome outcome = run_ci("", "until [ -e ~/integrated ]; do sleep 0.01; done; echo '5 passed, 0 failed'");
    assert_succeeded(outcome);
    const char *built = strstr(outcome.out, "test: CI=true --build sanitize=thread\n");
    assert_non_null(built);
    assert_contains(built, "test: CI=true sanitize=address ");
}

static void spare_time_is_the_lowest_priority_and_lowers_no_other_process(void **state) {
    const char *show_session = "cat /proc/self/autogroup 2>/dev/null || echo nice 19";
    const char *own_session = run_shell("%s", show_session).out;
    struct outcome outcome = run_shell("tools/testing/in-spare-time sh -c 'chrt -p $$; %s; exit 3'", show_session);
    assert_status(outcome, 3);
    assert_contains(outcome.out, "SCHED_IDLE");
    assert_contains(outcome.out, "nice 19");
    assert_string_equal(run_shell("%s", show_session).out, own_session);
}

static void ci_fails_with_any_stage(void **state) {
    static const struct {
        const char *demo, *lint, *total;
    } cases[] = {
        {"exit 1", "echo '5 passed, 0 failed'", "149 passed, 1 failed\n"},
        {"", "echo '3 passed, 2 failed'", "148 passed, 2 failed\n"},
        {"", "echo '5 passed, 0 failed'; exit 1", "150 passed, 1 failed\n"},
        {"", "echo no closing line", "145 passed, 1 failed\n"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct outcome outcome = run_ci(cases[i].demo, cases[i].lint);
        assert_status(outcome, 1);
        assert_string_equal(last_line(outcome.out), cases[i].total);
    }
}

static void ci_ends_with_the_tests_that_failed(void **state) {
    struct outcome outcome = run_ci("", "echo 'FAIL suite\n | ok 1 - good\n | not ok 2 - bad\n1 passed, 1 failed'");
    assert_contains(outcome.out, "Failed: tools/lint\nFAIL suite\n | not ok 2 - bad\n146 passed, 1 failed\n");
}

/* ---- tools/bench ---- */

static void timing_loop_checks_results_before_and_after(void **state) {
    write_file(scratch_path("one_rank.c"), "#include \"tools/race/library.h\"\n"
                                           "#include <stdlib.h>\n"
                                           "#include <string.h>\n"
                                           "void library_join(int *rank, int *ranks) { *rank = 0, *ranks = 1; }\n"
                                           "void library_leave(void) {}\n"
                                           "void library_progress(void) {}\n"
                                           "void *library_allocate(size_t bytes) { return malloc(bytes); }\n"
                                           "void library_call(const struct call *call) {\n"
                                           "    static long calls;\n"
                                           "    if (WORKS)\n"
                                           "        memcpy(call->output, call->input, call->count * sizeof(float));\n"
                                           "}\n");
    static const char *const works[] = {"1", "calls++ > 0", "calls++ < 3"};
    for (size_t i = 0; i < sizeof works / sizeof *works; i++) {
        assert_succeeded(run_shell("cc -I. -D_GNU_SOURCE '-DWORKS=%s' tools/race/loop.c tools/race/team.c "
                                   "~/one_rank.c -o ~/loop",
                                   works[i]));
        struct outcome outcome = run_shell("~/loop ~/team%zu malloc full 0 allreduce 8", i);
        assert_status(outcome, i ? 1 : 0);
        assert_contains(i ? outcome.err : outcome.out, i ? "allreduce of 8 bytes is wrong" : "time allreduce 8 ");
    }
}

static void race_reports_medians_against_the_fastest_peer(void **state) {
    stand_in("loop", "echo \"$1\" >>\"$HOME/order\"\n"
                     "round=$(grep -c \"$1\" \"$HOME/order\")\n"
                     "echo \"time allreduce 1024 far $(echo \"$2\" | cut -d , -f \"$round\")\"\n"
                     "echo \"time allreduce 1024 near 0.$round\"");
    write_file(scratch_path("script.py"),
               "import os, report, rounds\n"
               "times = {'T': '2,90,1', 'A': '7,8,60', 'B': '50,5,4'}\n"
               "launches = [rounds.Launch((os.path.expanduser('~/loop'), *each)) for each in times.items()]\n"
               "samples = rounds.run(dict.fromkeys(launches, [rounds.Cell('allreduce', 1024)]),\n"
               "                     rounds.Method(3, [tuple(os.sched_getaffinity(0))]))\n"
               "for distance in ('near', 'far'):\n"
               "    tutti, a, b = (rounds.medians(each, distance) for each in samples.values())\n"
               "    print(report.table('Title', tutti, {'B': b}, {'A': a}))\n");
    struct outcome outcome = run_shell("PYTHONPATH=tools/race python3 -B ~/script.py");
    assert_succeeded(outcome);
    assert_contains(outcome.out, "| allreduce | 1 KiB | 2.00 | 5.00 | 8.00 | 2.50 | 4.00 |\n");
    assert_contains(outcome.out, "| allreduce | 1 KiB | 0.20 | 0.20 | 0.20 | 1.00 | 1.00 |\n");
    assert_string_equal(read_file(scratch_path("order")), "T\nA\nB\nB\nA\nT\nT\nA\nB\n");
}

static void a_cell_counts_only_if_every_peer_was_timed_at_that_distance(void **state) {
    write_file(scratch_path("script.py"),
               "import pathlib, race\n"
               "from contestants import Gloo, IntelMpi, Tutti\n"
               "cells = [race.Cell(name, 8) for name in ('allreduce', 'broadcast', 'reducescatter')]\n"
               "def timed(kind, *near): return kind(pathlib.Path()), [{'near': {cells[i]: 1 for i in near}}]\n"
               "samples = dict([timed(Tutti, 0, 1, 2), timed(Gloo, 0), timed(IntelMpi, 1)])\n"
               "for times in race.comparable_medians(samples, cells, 'near').values():\n"
               "    print([cell.collective for cell in times])\n");
    assert_string_equal(run_shell("PYTHONPATH=tools/race python3 -B ~/script.py").out,
                        "['allreduce', 'reducescatter']\n['allreduce']\n[]\n");
}

static void report_and_plot_count_only_the_peers_that_have_a_cell(void **state) {
    write_file(
        scratch_path("script.py"),
        "import plot, report, xml.dom.minidom\n"
        "sums, gathers = report.Cell('allreduce', 8), report.Cell('allgather', 60)\n"
        "tutti, peers = {sums: 2, gathers: 4}, {'A': {sums: 6, gathers: 3}, 'B': {sums: 4}}\n"
        "print(report.table('Title', tutti, peers, {'Floor': {sums: 1}}))\n"
        "print(report.table('Alone', tutti, {}, {}))\n"
        "ratios = {'A & B': report.ratios(tutti, peers)}\n"
        "print(report.cells_behind(ratios))\n"
        "print(len(xml.dom.minidom.parseString(plot.draw(ratios)).getElementsByTagName('polyline')), 'lines')\n");
    struct outcome outcome = run_shell("PYTHONPATH=tools/race python3 -B ~/script.py");
    assert_succeeded(outcome);
    assert_contains(outcome.out, "| allreduce | 8 B | 2.00 | 6.00 | 4.00 | 1.00 | 2.00 | 4.00 |\n");
    assert_contains(outcome.out, "| allgather | 60 B | 4.00 | 3.00 | - | - | 0.75 | - |\n");
    assert_contains(outcome.out, "| allreduce | 8 B | 2.00 |\n");
    assert_contains(outcome.out, "---: |\n| A & B | allgather | 60 B | 0.750 |\n2 lines\n");
}

static void bare_loops_give_right_results(void **state) {
    static const char *const loops[] = {"staged", "mapped", "socket"};
    for (size_t i = 0; i < sizeof loops / sizeof *loops; i++) {
        struct outcome outcome = run_shell("r=tools/race; cc -I. -D_GNU_SOURCE $r/loop.c $r/team.c $r/pair.c $r/bare.c "
                                           "$r/bare_%s.c kernels/cpu/copy.c -o ~/loop &&\n"
                                           "~/loop ~/team%zu library brief 0 $(printf '%%s 4 %%s 600004 ' "
                                           "allreduce reducescatter allgather broadcast alltoall "
                                           "reducescatter allgather broadcast alltoall allreduce)",
                                           loops[i], i);
        assert_succeeded(outcome);
        assert_contains(outcome.out, "time allreduce 600004 ");
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(setup_lists_what_it_cannot_install),
        TEST(setup_installs_only_what_is_missing),
        TEST(setup_notices_a_missing_header),
        TEST(unknown_words_are_refused),
        TEST(build_says_what_it_left_out),
        TEST(demo_fails_when_its_ranks_do),
        TEST(gpu_check_wants_each_steps_report),
        TEST(integration_runs_every_suite_and_fails_one_that_ends_badly),
        TEST(failed_build_is_a_failed_test),
        TEST(long_suites_and_those_with_a_minus_are_left_out),
        TEST(runner_counts_cmocka_results),
        TEST(runner_fails_a_program_that_ends_badly),
        TEST(runner_ends_a_program_and_its_children_at_the_time_limit),
        TEST(ci_adds_up_its_stages),
        TEST(ci_lints_beside_its_stages_and_awaits_the_sanitizers_builds),
        TEST(spare_time_is_the_lowest_priority_and_lowers_no_other_process),
        TEST(ci_fails_with_any_stage),
        TEST(ci_ends_with_the_tests_that_failed),
        TEST(timing_loop_checks_results_before_and_after),
        TEST(race_reports_medians_against_the_fastest_peer),
        TEST(a_cell_counts_only_if_every_peer_was_timed_at_that_distance),
        TEST(report_and_plot_count_only_the_peers_that_have_a_cell),
        TEST(bare_loops_give_right_results),
    };
    return RUN_TESTS(tests, argc, argv);
}
