/* `tutti perf` gives the flags and variables of nccl-tests and rccl-tests their meaning. */
#include "core/util/terms.h"
#include "tests/support/gpu.h"
#include "tests/support/perf.h"

#include <stdlib.h>

static void use_small_gpus(const char *runtime) {
    use_simulator(runtime);
    setenv("NCCL_MAX_CTAS", "1", 1);
    setenv("SIM_GPU_THREADS", "64", 1);
    setenv("TUTTI_GPU", strcmp(runtime, "cuda") == 0 ? "cuda" : "hip", 1);
}

/* Counts the calls of that type in the library's trace of one rank. */
static int count_calls(const char *arguments, const char *type) {
    assert_succeeded(run_with_tutti("rm -f trace && TUTTI_TRACE=trace tutti perf %s", arguments));
    return count_occurrences(run_with_tutti("grep '\"call\": \"AllReduce\"' trace").out, type);
}

static void the_job_has_processes_times_threads_times_gpus_ranks(void **state) {
    struct outcome outcome = run_perf(2, "all -t 2 -g 3 -p 1 -r all -o mulsum -b 1200 -e 1200 --json " ONE_CALL);
    assert_succeeded(outcome);
    assert_string_equal(query(outcome,
                              "r['nranks'], len(r['hosts']), r['wrong'], r['gpu'], max(row['root'] for row in rows), "
                              "[row['count'] for row in rows if row['collective'] == 'AllGather']"),
                        "12 12 0 None 11 [25]");
}

/* The process has one communicator, and each thread has two. */
static void a_profiler_sees_each_threads_ranks(void **state) {
    setenv("NCCL_PROFILER_PLUGIN", built_path("tests/libnccl-profiler-v7.so"), 1);
    struct outcome outcome = run_with_tutti("NCCL_DEBUG=INFO tutti perf all_reduce -t 2 -b 8 -e 8 " ONE_CALL);
    assert_succeeded(outcome);
    assert_int_equal(count_occurrences(outcome.err, "uses the profiler"), 5);
}

static void damage_is_counted_on_each_of_a_threads_ranks(void **state) {
    use_corrupting_network();
    struct outcome outcome = run_perf(1, "broadcast -g 3 -b 8K -e 8K -d uint8 -O 1 " ONE_CALL);
    assert_status(outcome, 1);
    assert_contains(outcome.err, "wrong elements on rank 1");
    assert_contains(outcome.err, "wrong elements on rank 2");
    assert_lacks(outcome.out, "values : 0");
}

static void a_thread_that_fails_to_start_its_ranks_ends_the_job(void **state) {
    struct outcome outcome = run_with_tutti(
        "export ASAN_OPTIONS=allocator_may_return_null=1 TSAN_OPTIONS=allocator_may_return_null=1; tutti run -n 2 -- "
        "sh -c 'tutti perf gather -t 2 -g 2 -e $((TUTTI_RANK * 999999999 + 1))G >/dev/null; echo $?'");
    assert_string_equal(outcome.out, "1\n1\n");
    assert_contains(outcome.err, "Lower -e");
}

static void published_lines_run_on_gpus(void **state) {
    static const char *const lines[] = {
        "./build/all_reduce_perf -b 1KB -e 1KB -f 2 -g 4 -t 1 -z 1",
        "all_gather_perf_mpi -b 1K -e 1K -g 2 -t 2 -G 2 -R 1",
        "alltoall -b 1K -e 1K -g 2 -y 1 -m 2 -R 2 -x 2 -D 0 -V 16",
        "reduce -b 1K -e 1K -g 2 -Y host -u 1 -d fp8_e4m3 -r -1 -U 0xff,0,0,0",
        "sendrecv -b 1K -e 1K -g 2 -y managed -u 0xff,0,0,0 -s 1 -q 10",
        "reduce_scatter -b 1K -e 1K -g 2 --memory_type=fine -z 3 -T 100",
    };
    use_small_gpus("hip6");
    for (size_t i = 0; i < TUTTI_LENGTH(lines); i++) {
        struct outcome outcome = run_with_tutti("tutti perf %s -n 2 -w 1", lines[i]);
        assert_succeeded(outcome);
        assert_contains(outcome.out, "GPU buffers");
        assert_contains(outcome.out, "# Out of bounds values : 0 OK\n");
    }
}

static void each_rank_of_a_host_takes_the_next_gpu(void **state) {
    use_small_gpus("hip6");
    setenv("SIM_GPUS", "gfx942,gfx942,gfx942,gfx942,gfx1201", 1);
    setenv("NCCL_DEBUG", "INFO", 1);
    const char *log = run_perf(2, "all_reduce -g 2 -e 8 " ONE_CALL).err;
    for (int rank = 0; rank < 4; rank++)
        assert_contains(log, format_text("rank %d uses GPU %d ", rank, rank));
    setenv("NCCL_TESTS_DEVICE", "4", 1);
    assert_contains(run_perf(1, "all_reduce -g 1 -e 8 " ONE_CALL).out, "GPU is a gfx1201");
}

static void a_loaded_library_gets_threads_and_gpus_too(void **state) {
    use_small_gpus("hip6");
    struct outcome outcome = run_perf(1, format_text("all_reduce -t 2 -g 2 -e 8 --device gpu --library '%s' " ONE_CALL,
                                                     built_path("lib/tutti/rccl/librccl.so.1")));
    assert_all_right(outcome, 1);
    assert_contains(outcome.out, "# Tutti's drop-in");
    assert_contains(outcome.out, "# Ranks 0-3 on");
}

static void the_counts_multiply_as_in_nccl_tests(void **state) {
    assert_int_equal(count_calls("all_reduce -e 8 -O 1 -n 3 -m 5 -w 2 -c 1 -N 2", "float"), 2 * ((3 + 2) * 5 + 1));
    assert_int_equal(count_calls("all_reduce -e 8 -n 3 -w 0 -c 0", "float"), 2 * 3);
    /* The barrier is an all-reduce of one byte. Two enclose the timed calls. */
    for (int waiting = 0; waiting <= 3; waiting++)
        assert_int_equal(count_calls(format_text("all_reduce -e 8 -O 0 -n 7 -w 0 -c 0 -z %d", waiting), "uint8"),
                         2 + (waiting % 2 ? 7 : 0));
}

static void only_the_chosen_placement_is_measured(void **state) {
    assert_string_equal(columns(run_perf(1, "reduce -e 8 -O 0"), "$9\" \"$13"), "N/A 0;");
    assert_string_equal(columns(run_perf(1, "reduce -e 8 -O 1"), "$9\" \"$13"), "0 N/A;");
}

static void shifted_and_registered_buffers_give_right_results(void **state) {
    assert_all_right(run_perf(2, "all -b 4K -e 4K -u 3 -d half -E 1 -n 2 -w 0"), TUTTI_COLLECTIVE_COUNT);
    struct outcome outcome = run_perf(2, "all_reduce -b 4K -e 4K -g 2 -R 2 " ONE_CALL);
    assert_all_right(outcome, 1);
    assert_all_right(run_perf(2, "all -b 4K -e 4K -t 2 -g 2 -R 1 " ONE_CALL), TUTTI_COLLECTIVE_COUNT);
}

static void the_spread_covers_the_iterations_that_are_not_skipped(void **state) {
    const char *facts =
        "[(0 < m['min_us'] <= m['p99_us'] == m['max_us'], m['cv_percent'] > 0) for m in [rows[0]['in_place']]]";
    assert_string_equal(query(run_perf(2, "all_reduce -e 8 -I 1 --json"), facts), "[(True, True)]");
    assert_string_equal(query(run_perf(2, "all_reduce -e 8 -I 1 -K 19 --json"), facts), "[(True, False)]");
    assert_string_equal(columns(run_perf(1, "all_reduce -e 8 -I 1 -S 1"), "NF"), "23;");
    use_small_gpus(SANITIZED ? "hip6" : "cuda");
    assert_string_equal(query(run_perf(1, "all_reduce -e 8 -g 2 -n 3 -w 0 -I 1 --json"), facts), "[(True, True)]");
}

/* Each rank is a group of its own, and rank 1 makes very many calls in the place of one. */
static bool reports_the_slow_time(int average) {
    struct outcome outcome = run_with_tutti(
        "NCCL_TESTS_SPLIT=/1 tutti run -n 2 -- sh -c 'tutti perf reduce -b 4K -e 4K -O 1 -c 0 --json -a %d "
        "-n $((TUTTI_RANK ? 100000 : 1))'",
        average);
    return strcmp(query(outcome, "rows[0]['out_of_place']['time_us'] > 1000"), "True") == 0;
}

static void the_time_is_that_of_the_chosen_ranks(void **state) {
    for (int average = 0; average <= 3; average++) {
        bool is_slow = reports_the_slow_time(average);
        for (int tries = 0; is_slow && average % 2 == 0 && tries < 20; tries++) /* a stall can only add time */
            is_slow = reports_the_slow_time(average);
        assert_int_equal(is_slow, average % 2);
    }
}

static void the_cpu_time_leaves_the_gpus_work_out(void **state) {
    use_small_gpus("hip6");
    struct outcome outcome = run_perf(1, "all_reduce -b 4K -e 4K -g 2 -C 1 -M 1 --json " ONE_CALL);
    assert_string_equal(query(outcome, "[m['time_us'] * m['algbw_gb_s'] < 4.0959 for m in [rows[0]['in_place']]], "
                                       "r['gpu_bytes'] > 0, r['peak_host_bytes'] > 1e6"),
                        "[True] True True");
}

static void the_algorithm_is_the_one_that_the_library_chooses(void **state) {
    setenv("NCCL_ALGO", "allreduce:Tree;broadcast:Ring", 1);
    assert_string_equal(columns(run_perf(3, "all_reduce,broadcast,sendrecv -e 8 -A 1 " ONE_CALL), "$14\" \"$15"),
                        "Tree SIMPLE;Ring SIMPLE;N/A N/A;");
}

static void files_hold_json_and_csv_beside_the_table(void **state) {
    assert_all_right(run_perf(2, "all_gather -g 2 -b 64 -e 64 -N 2 -J 'a b.json' -Z csv -X rows.csv " ONE_CALL), 2);
    assert_string_equal(query(run_with_tutti("cat 'a b.json'"), "len(rows), r['wrong']"), "2 0");
    assert_string_equal(run_with_tutti("cut -d, -f1-10,14 rows.csv | sed -n '1,2p;5,$p'").out,
                        "numCycle,collective,nodes,ranks,ranksPerNode,gpusPerRank,size,type,redop,inplace,#wrong\n"
                        "0,AllGather,1,2,2,2,64,float,none,0,0\n"
                        "1,AllGather,1,2,2,2,64,float,none,1,0\n");
    assert_string_equal(query(run_perf(1, "reduce -e 8 -Z json"), "len(rows)"), "1");
    assert_string_equal(run_with_tutti("tutti perf reduce -e 8 -Z csv -x old.csv >/dev/null; wc -l <old.csv").out,
                        "3\n");
    static const struct misuse cases[] = {{"-J no/folder", "cannot write no/folder: No such file"},
                                          {"-Z csv -X /dev/full", "cannot write /dev/full: No space left"}};
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        struct outcome outcome = run_perf(2, format_text("reduce -e 8 %s", cases[i].arguments));
        assert_status(outcome, 1);
        assert_contains(outcome.err, cases[i].message);
    }
}

static void the_split_variables_form_groups(void **state) {
    static const struct {
        const char *setting, *group_ranks;
    } cases[] = {{"SPLIT='MOD 2'", "3"},  {"SPLIT=' and 0b110'", "2"}, {"SPLIT=/4", "4"},
                 {"SPLIT='OR 0x1'", "2"}, {"SPLIT_MASK=0x0", "5"},     {"SPLIT_MASK=7", "1"}};
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        struct outcome outcome = run_with_tutti(
            "NCCL_TESTS_%s tutti run -n 5 -- tutti perf reduce,all_gather -r all -b 240 -e 240 --json " ONE_CALL,
            cases[i].setting);
        assert_succeeded(outcome);
        assert_string_equal(query(outcome, "60 // rows[-1]['count'], r['nranks'], r['wrong']"),
                            format_text("%s 5 0", cases[i].group_ranks));
    }
    setenv("NCCL_TESTS_SPLIT", "MOD 0", 1);
    assert_usage_errors("perf", &(struct misuse){"reduce", "NCCL_TESTS_SPLIT takes AND, OR, MOD or DIV"}, 1);
}

static void too_little_bandwidth_fails(void **state) {
    assert_succeeded(run_with_tutti("NCCL_TESTS_MIN_BW=1e-15 tutti perf reduce -e 8"));
    struct outcome outcome = run_with_tutti("NCCL_TESTS_MIN_BW=1e6 tutti perf reduce -e 8");
    assert_status(outcome, 1);
    assert_contains(outcome.err, "below 90% of NCCL_TESTS_MIN_BW");
}

/* Rank 1 pauses for half an hour. */
static void the_timeout_ends_a_wait(void **state) {
    struct outcome outcome = run_with_tutti(
        "tutti run -n 2 -- sh -c 'exec tutti perf reduce -e 8 -T $((1 - TUTTI_RANK)) -q $((TUTTI_RANK * 1800000000))'");
    assert_status(outcome, 1);
    assert_contains(outcome.err, "TUTTI_TIMEOUT");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_job_has_processes_times_threads_times_gpus_ranks),
        TEST(a_profiler_sees_each_threads_ranks),
        TEST(damage_is_counted_on_each_of_a_threads_ranks),
        TEST(a_thread_that_fails_to_start_its_ranks_ends_the_job),
        TEST(published_lines_run_on_gpus),
        TEST(each_rank_of_a_host_takes_the_next_gpu),
        TEST(a_loaded_library_gets_threads_and_gpus_too),
        TEST(the_counts_multiply_as_in_nccl_tests),
        TEST(only_the_chosen_placement_is_measured),
        TEST(shifted_and_registered_buffers_give_right_results),
        TEST(the_spread_covers_the_iterations_that_are_not_skipped),
        TEST(the_time_is_that_of_the_chosen_ranks),
        TEST(the_cpu_time_leaves_the_gpus_work_out),
        TEST(the_algorithm_is_the_one_that_the_library_chooses),
        TEST(files_hold_json_and_csv_beside_the_table),
        TEST(the_split_variables_form_groups),
        TEST(too_little_bandwidth_fails),
        TEST(the_timeout_ends_a_wait),
    };
    return RUN_TESTS(tests, argc, argv);
}
