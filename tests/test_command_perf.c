/* `tutti perf`: its sweeps, its checks and its reports. */
#include "core/util/terms.h"
#include "tests/support/perf.h"

#include <stdlib.h>

static void the_table_has_the_columns_of_nccl_tests(void **state) {
    struct outcome outcome = run_perf(3, "reduce_scatter -b 1K -e 4K -f 4 -g 1 -d double -o max");
    assert_all_right(outcome, 2);
    assert_string_equal(columns(outcome, "NF\" \"$1\" \"$2\" \"$3\" \"$4\" \"$5\" \"$9\" \"$13"),
                        "13 1008 42 double max -1 0 0;13 4080 170 double max -1 0 0;");
    assert_contains(run_with_tutti("tr -s ' ' <report.txt").out,
                    "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n");
    assert_contains(outcome.out, "# Avg bus bandwidth    : ");
}

static void sizes_follow_the_flags(void **state) {
    static const struct {
        const char *flags, *sizes;
    } cases[] = {
        {"-e 40", "8;16;32;"},
        {"-e 3", "3;"},
        {"-b 0 -e 9 -f 3", "0;1;3;9;"},
        {"-b 1k -e 2K -i 0.5K", "1024;1536;2048;"},
        {"-b 1 -e 2M -f 1", "1;1048577;"},
        {"-b 1KB -e 4kib", "1024;2048;4096;"},
        {"-b 8B -e '1 K' -f 128", "8;1024;"},
        {"-b 8 -e 32 -i 8 -f 2", "8;16;32;"},
        {"-b 8 -e 24 -i 8 -f 0", "8;16;24;"},
        {"-e 16 -N 2", "8;16;8;16;"},
        {"--minbytes=5 --maxbytes 1M --stepfactor 2147483647", "5;"},
    };
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        struct outcome outcome = run_with_tutti("tutti perf AllReduce -d int8 " ONE_CALL " %s", cases[i].flags);
        assert_succeeded(outcome);
        assert_string_equal(columns(outcome, "$1"), cases[i].sizes);
    }
}

static void every_collective_type_operator_and_root_is_right(void **state) {
    enum { OPS = 6 };
    for (int nranks = 1; nranks <= 4; nranks++) {
        int reductions = (2 + nranks) * OPS, moves = 4 + 3 * nranks;
        assert_all_right(run_perf(nranks, "all -d all -o all -r all -b 5000 -e 5000 " ONE_CALL),
                         ncclNumTypes * (reductions + moves));
    }
}

/* A ring combines in another order, and 17 ranks are more than either 8-bit float can count. */
static void the_check_holds_on_a_ring_of_many_ranks(void **state) {
    setenv("NCCL_ALGO", "allreduce:Ring", 1);
    assert_all_right(run_perf(17, "all_reduce -d all -o all -b 8K -e 8K " ONE_CALL), ncclNumTypes * 6);
}

static void the_check_follows_the_encoding_of_8_bit_floats(void **state) {
    setenv("TUTTI_FP8", "fnuz", 1);
    assert_all_right(run_perf(3, "all_reduce -d all -o all -b 4K -e 4K " ONE_CALL), ncclNumTypes * 6);
}

static void mapped_buffers_work_and_calls_always_block(void **state) {
    setenv("NCCL_COMM_BLOCKING", "0", 1);
    struct outcome outcome = run_perf(2, "all --mapped -b 8 -e 512K -f 256 " ONE_CALL);
    assert_all_right(outcome, 3 * TUTTI_COLLECTIVE_COUNT);
    assert_contains(outcome.out, "mapped buffers");
}

static void bandwidths_follow_from_the_time(void **state) {
    struct outcome outcome = run_perf(4, "all --json -b 64K -e 64K -n 2 -w 0");
    assert_succeeded(outcome);
    assert_string_equal(query(outcome, "{round(m['algbw_gb_s'] * m['time_us'] * 1000 / row['size'], 3) for row in rows "
                                       "for m in (row['out_of_place'], row['in_place']) if m}, "
                                       "r['nranks'], len(r['hosts']), r['iterations'], r['wrong'], r['error']"),
                        "{1.0} 4 4 2 0 None");
    assert_string_equal(query(outcome, "*(f\"{row['collective']}={m['busbw_gb_s'] / m['algbw_gb_s']:.3}\" "
                                       "for row in rows for m in [row['out_of_place']])"),
                        "AllReduce=1.5 Reduce=1.0 ReduceScatter=0.75 AllGather=0.75 Broadcast=1.0 Gather=0.75 "
                        "Scatter=0.75 AllToAll=0.75 AllToAllv=0.75 SendRecv=1.0");
}

static void damage_shows_in_every_collective(void **state) {
    use_corrupting_network();
    struct outcome outcome = run_perf(2, "all --json -b 64 -e 64K -f 1024 " ONE_CALL);
    assert_status(outcome, 1);
    assert_contains(outcome.err, "wrong elements on rank 1");
    assert_string_equal(query(outcome, "sorted({(row['size'], m['wrong'] > 0) for row in rows "
                                       "for m in (row['out_of_place'], row['in_place']) if m}), "
                                       "len(rows), r['wrong'] > 0"),
                        "[(64, False), (65536, True)] 20 True");
}

static void one_wrong_element_per_check_is_counted_and_fails(void **state) {
    use_corrupting_network();
    struct outcome outcome = run_perf(2, "broadcast -b 8K -e 8K -d uint8 -c 3");
    assert_status(outcome, 1);
    assert_string_equal(columns(outcome, "$9\" \"$13"), "3 3;");
    assert_contains(outcome.out, "# Out of bounds values : 6 FAILED\n");
}

/* Under a launcher that heeds only some ranks, or in a script that goes on by each rank's own status. */
static void every_rank_fails_if_any_has_a_wrong_element(void **state) {
    use_corrupting_network();
    assert_string_equal(
        run_with_tutti("tutti run -n 3 -- sh -c 'tutti perf reduce -r 1 -b 8K -e 8K " ONE_CALL " >/dev/null; echo $?'")
            .out,
        "1\n1\n1\n");
}

#define UNDER_STRACE "ASAN_OPTIONS=$ASAN_OPTIONS:detect_leaks=0 strace -qq -o /dev/null "

static void output_that_is_not_stored_is_a_failure(void **state) {
    assert_status(run_with_tutti("tutti perf all_reduce -e 8 >/dev/full"), 1);
    struct outcome outcome =
        run_with_tutti(UNDER_STRACE "-P \"$PWD/out\" -e inject=close:error=EDQUOT tutti perf all_reduce -e 8 >out");
    assert_status(outcome, 1);
    assert_contains(outcome.err, "cannot write to stdout: Disk quota exceeded");
}

static void tune_fails_on_every_rank_unless_its_file_is_stored(void **state) {
    write_file(scratch_path("tuned"), "old\n");
    setenv("NCCL_ALGO", "Ring", 1);
    struct outcome outcome = run_with_tutti("tutti run -n 2 -- sh -c '" UNDER_STRACE "-f --seccomp-bpf -e trace=fsync "
                                            "-e inject=fsync:error=EIO tutti tune -e 1K -o tuned >/dev/null; echo $?'");
    assert_string_equal(outcome.out, "1\n1\n");
    assert_contains(outcome.err, "cannot write tuned: Input/output error");
    assert_string_equal(run_with_tutti("cat tuned*").out, "old\n");
    assert_usage_errors("tune", &(struct misuse){"-- -o tuned", "unexpected \"-o\""}, 1);
}

static void an_unchecked_run_claims_nothing(void **state) {
    use_corrupting_network();
    struct outcome table = run_perf(2, "broadcast -b 8K -e 8K -c 0");
    assert_succeeded(table);
    assert_string_equal(columns(table, "$9\" \"$13"), "N/A N/A;");
    assert_lacks(table.out, " OK\n");
    struct outcome json = run_perf(2, "broadcast -b 8K -e 8K -c 0 --json");
    assert_string_equal(query(json, "r['wrong'], rows[0]['in_place']['wrong']"), "None None");
}

static void text_stays_text_in_json_and_secrets_stay_out(void **state) {
    setenv("NCCL_HOSTID", "\"}, \\n\n\t\xc3\xa9\xf0\x9f\x8e\xbb \xff \xc0\xa2 \xed\xa0\x80 \xe2\x82", 1);
    setenv("TUTTI_JOB_KEY", "sesame", 1);
    struct outcome outcome = run_perf(2, "sendrecv --json -e 8");
    assert_succeeded(outcome);
    assert_string_equal(
        query(outcome, "ascii(r['settings']['NCCL_HOSTID']), r['settings']['TUTTI_UNIQUE_ID']"),
        "'\"}, \\\\n\\n\\t\\xe9\\U0001f3bb \\ufffd \\ufffd\\ufffd \\ufffd\\ufffd\\ufffd \\ufffd\\ufffd' "
        "<hidden>");
    assert_lacks(outcome.out, "sesame");
}

static void a_failed_call_ends_the_json_with_its_cause(void **state) {
    struct outcome outcome =
        run_with_tutti("tutti run -n 2 -- sh -c 'tutti perf all_reduce --json -e 64 -f $((2 + TUTTI_RANK))'");
    assert_status(outcome, 1);
    assert_string_equal(query(outcome, "[row['size'] for row in rows]"), "[8]");
    assert_contains(query(outcome, "r['error']"), "rank");
}

static void buffers_that_do_not_fit_are_an_error(void **state) {
    struct outcome outcome =
        run_with_tutti("export ASAN_OPTIONS=allocator_may_return_null=1 "
                       "TSAN_OPTIONS=allocator_may_return_null=1; tutti perf gather -e 999999999G");
    assert_status(outcome, 1);
    assert_contains(outcome.err, "Lower -e");
}

static void a_list_picks_its_collectives(void **state) {
    struct outcome outcome = run_with_tutti("tutti perf gather,all_reduce --json -e 8");
    assert_string_equal(query(outcome, "*[row['collective'] for row in rows], r['library'][:6]"),
                        "AllReduce Gather Tutti ");
}

static void bad_arguments_name_their_cause(void **state) {
    static const struct misuse cases[] = {
        {"", "the collective is missing"},
        {"scan", "unknown collective \"scan\": it is one of AllReduce, Reduce,"},
        {"reduce gather", "unexpected \"gather\""},
        {"reduce -d float128", "unknown type \"float128\": it is one of int8,"},
        {"reduce -o xor", "unknown operator \"xor\": it is one of sum, prod, max, min, avg, mulsum or all"},
        {"reduce -b 8X", "-b takes a size"},
        {"reduce -b -8", "not \"-8\""},
        {"reduce -e 1e30", "-e takes a size"},
        {"reduce -e ''", "not \"\""},
        {"reduce -b 2K -e 1K", "-b (2048 bytes) is larger than -e (1024 bytes)"},
        {"reduce -i 0", "-i takes a size from 1"},
        {"reduce -f -2", "-f takes a whole number from 0"},
        {"reduce -b 8KBs", "-b takes a size"},
        {"reduce -n 0", "-n takes a whole number from 1"},
        {"reduce -w -1", "-w takes a whole number from 0"},
        {"reduce -c", "-c needs a value"},
        {"reduce -r 1", "-r 1 is not a rank: the last is 0"},
        {"reduce -g 2 -t 2 -r 4", "-r 4 is not a rank: the last is 3"},
        {"reduce -g 0", "-g takes a whole number from 1"},
        {"reduce,scan", "unknown collective \"scan\""},
        {"reduce,", "unknown collective \"\""},
        {"reduce --library x", "--library is for --device gpu"},
        {"reduce --library ''", "--library takes a file's name or path"},
        {"reduce -k 1", "unknown option -k"},
        {"reduce -D 1 -R 2", "Tutti has no device-side API"},
        {"reduce -G 2 --device host", "-G, --graph, -y and -Y are for --device gpu"},
        {"reduce -G 2 -z 3", "a graph cannot capture"},
        {"reduce -Y pinned", "unknown memory type \"pinned\": it is one of coarse, fine, host, managed"},
        {"reduce -Y fine -R 2", "-Y cannot choose"},
        {"reduce -I 1 -K 20", "-K leaves no iteration"},
        {"reduce -X out", "-X needs a format"},
    };
    assert_usage_errors("perf", cases, TUTTI_LENGTH(cases));
}

static void the_complaints_of_several_threads_stay_whole(void **state) {
    for (int turn = 0; turn < 40; turn++) {
        const char *errors = run_with_tutti("tutti perf reduce -t 8 -r 9").err;
        assert_int_equal(count_occurrences(errors, "tutti perf: -r 9 is not a rank: the last is 7\n"), 8);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_table_has_the_columns_of_nccl_tests),
        TEST(sizes_follow_the_flags),
        TEST(every_collective_type_operator_and_root_is_right),
        TEST(the_check_holds_on_a_ring_of_many_ranks),
        TEST(the_check_follows_the_encoding_of_8_bit_floats),
        TEST(mapped_buffers_work_and_calls_always_block),
        TEST(bandwidths_follow_from_the_time),
        TEST(damage_shows_in_every_collective),
        TEST(one_wrong_element_per_check_is_counted_and_fails),
        TEST(every_rank_fails_if_any_has_a_wrong_element),
        TEST(output_that_is_not_stored_is_a_failure),
        TEST(tune_fails_on_every_rank_unless_its_file_is_stored),
        TEST(an_unchecked_run_claims_nothing),
        TEST(text_stays_text_in_json_and_secrets_stay_out),
        TEST(a_failed_call_ends_the_json_with_its_cause),
        TEST(buffers_that_do_not_fit_are_an_error),
        TEST(a_list_picks_its_collectives),
        TEST(bad_arguments_name_their_cause),
        TEST(the_complaints_of_several_threads_stay_whole),
    };
    return RUN_TESTS(tests, argc, argv);
}
