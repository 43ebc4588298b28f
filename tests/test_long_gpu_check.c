/* tools/gpu-check on the simulated GPU. One test runs every step. The others let a stand-in pass most steps at once. */
#include "tests/support/command.h"
#include "tests/support/gpu.h"

#include <stdlib.h>

#define CHECK "./gpu-check --report report --seconds 1 --largest 1K --tutti ./stand-in"
#define RUN_THE_RACE "*,all_gather*) exec tutti \"$@\" ;;"
#define DROP_IN "lib/tutti/rccl/librccl.so.1"

static void install(const char *gpus) {
    use_simulator("hip6");
    setenv("TUTTI_GPU", "hip", 1);
    setenv("SIM_GPUS", gpus, 1);
    setenv("NCCL_MAX_CTAS", "1", 1);
    setenv("SIM_GPU_THREADS", "64", 1);
    assert_succeeded(run_shell("cp tools/gpu-check ~"));
}

static void write_program(const char *name, const char *body) {
    write_file(scratch_path(name), format_text("#!/bin/sh\n%s\n", body));
    assert_succeeded(run_with_tutti("chmod +x %s", name));
}

/* It logs its arguments. `cases` are patterns of them, with what to do in place of passing. */
static void write_stand_in(const char *cases) {
    write_program("stand-in", format_text("echo \"$*\" >>calls\ncase $* in %s\ninfo) exec tutti info ;; esac\n"
                                          "echo '# Out of bounds values : 0 OK'",
                                          cases));
}

static const char *read_report(void) {
    return read_file(scratch_path("report"));
}

/* Gives the first row of the race as words, with T for each time or ratio. */
static const char *first_race_row(void) {
    return run_with_tutti("grep -m 1 ^AllReduce report | sed -E 's/[0-9]+[.][0-9]+/T/g' | xargs").out;
}

static void build_other_library(const char *path) {
    assert_succeeded(
        run_shell("mkdir -p \"$(dirname ~/'%s')\" && cc -shared -fPIC -Iinclude tests/fixtures/other_library.c "
                  "\"$LD_LIBRARY_PATH\"/*.so.6 -o ~/'%s'",
                  path, path));
}

static void gpu_check_passes_from_one_prebuilt_file_and_can_fail(void **state) {
    const char *check =
        format_text("./gpu-check --tutti ./tutti --largest 4K --seconds 1 --library '%s'", built_path(DROP_IN));
    install("gfx942,gfx942");
    assert_succeeded(run_shell("cp '%s' ~", built_path("bin/tutti")));
    struct outcome outcome = run_with_tutti("SIM_GPUS= %s", check);
    assert_status(outcome, 1);
    assert_contains(
        run_with_tutti("cat \"$(echo '%s' | sed -n 's/^The report is in //p')\"", strstr(outcome.out, "The report"))
            .out,
        "there is no GPU: HIP: ");
    if (SANITIZED)
        return;
    outcome =
        run_with_tutti("NCCL_NET_PLUGIN='%s' %s --report report", built_path("tests/librccl-net-corrupt.so"), check);
    assert_status(outcome, 1);
    assert_contains(outcome.out, "/report\n13 passed, 1 failed\n");
    const char *report = read_report();
    assert_contains(report, "FAIL the network (status 1)\n$ NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 tutti perf all ");
    assert_contains(report, "\n# AllGather\n       22184 ");
    assert_contains(report, "  1: gfx942, 8 compute units, PCI 0000:c1:00.0, FNUZ 8-bit floats\n");
    assert_contains(report, "  0:    - xGMI\n");
    assert_contains(report, "  HIP 6.0.32831\n");
    assert_contains(report, "Rank 0's GPU is a gfx942, which copies ");
    assert_contains(report, "on 2 ranks. The other library is Tutti's drop-in 2.30.4.");
    assert_string_equal(first_race_row(), "AllReduce 256 T T T T T T\n");
}

static void each_gpu_gets_a_process(void **state) {
    install("gfx942,gfx942,gfx942,gfx942,gfx942");
    write_stand_in("");
    assert_succeeded(run_with_tutti("SIM_GPU_LINK=pcie " CHECK " --library none --largest 1G"));
    const char *calls = read_file(scratch_path("calls"));
    assert_int_equal(count_occurrences(calls, "run -n 5 -- ./stand-in perf all "), 3);
    assert_int_equal(count_occurrences(calls, "-e 67108864 -f 43 --graph"), 2);
    assert_contains(calls, "run -n 5 -- ./stand-in stress --seconds 1 -e 8388608\n");
    assert_contains(read_report(), "  1: PCIe    - PCIe PCIe PCIe\n");
    assert_lacks(read_report(), "one GPU.");
}

static void nvidias_links_come_from_its_tool(void **state) {
    install("gfx942");
    write_stand_in("info) printf 'GPUs, through CUDA 13\\n  0: compute units\\n' ;;");
    write_program("nvidia-smi",
                  "printf '\\tGPU0\\tGPU1\\tNIC0\\nGPU0\\t X \\tNV18\\tPXB\\nGPU1\\tNV18\\t X \\tSYS\\nNIC0: mine\\n'");
    assert_succeeded(run_with_tutti("PATH=~:$PATH " CHECK " --library none"));
    assert_contains(read_report(), "names them\n  GPU0:    X NV18\n  GPU1: NV18    X\n\n");
}

static void the_search_passes_over_the_drop_in_and_finds_a_wheel(void **state) {
    install("gfx942");
    write_stand_in(RUN_THE_RACE);
    build_other_library("site packages/torch/lib/librccl.so");
    write_program("ldconfig", ""); /* this and the next hide a real RCCL */
    setenv("ROCM_PATH", scratch_path("."), 1);
    struct outcome outcome =
        run_with_tutti("PATH=~:$PATH LD_LIBRARY_PATH='%s':$LD_LIBRARY_PATH PYTHONPATH=~/'site packages' " CHECK,
                       built_path("lib/tutti/rccl"));
    assert_succeeded(outcome);
    assert_contains(outcome.out, "/site packages/torch/lib/librccl.so\n");
    assert_contains(read_file(scratch_path("calls")), "run -n 2 -- ./stand-in stress");
    assert_contains(read_report(), "RCCL and NCCL refuse two ranks on one GPU");
    assert_contains(read_report(), "on 1 rank. The other library is RCCL 2.18.5.");
    assert_string_equal(first_race_row(), "AllReduce 256 T T T T T T\n");
}

static void the_other_librarys_faults_do_not_count_against_tutti(void **state) {
    install("gfx942");
    write_stand_in(RUN_THE_RACE);
    build_other_library("other.so");
    assert_succeeded(run_with_tutti("OTHER_LIBRARY=crash " CHECK " --library other.so"));
    assert_contains(read_report(), "the other library failed its graph run (status 139)");
    assert_string_equal(first_race_row(), "AllReduce 256 T T T T - -\n");
    if (SANITIZED)
        return;
    assert_succeeded(run_with_tutti("OTHER_LIBRARY=skimp " CHECK " --library other.so"));
    assert_string_equal(first_race_row(), "AllReduce 256 T wrong - T wrong -\n");
}

static void the_ratio_is_above_one_where_tutti_is_faster(void **state) {
    install("gfx942");
    write_stand_in(
        "*,all_gather*) case $* in *graph*library*) t=1 ;; *library*) t=30 ;; *graph*) t=4 ;; *) t=10 ;; esac\n"
        "printf '# AllReduce out-of-place\\n 256 64 float sum -1 %s.00 0.00 0.00 0 7.00 0.00 0.00 0\\n' $t ;;");
    assert_succeeded(run_with_tutti(CHECK " --library gpu-check"));
    assert_string_equal(run_with_tutti("grep ^AllReduce report | xargs").out,
                        "AllReduce 256 10.00 30.00 3.00 4.00 1.00 0.25\n");
}

static void a_library_that_cannot_be_driven_says_why(void **state) {
    static const struct misuse cases[] = {
        {"tutti perf all_reduce --library ./none.so", "cannot load the library: ./none.so: "},
        {"tutti perf all_reduce --library libm.so.6", "libm.so.6 is not a library with NCCL's API"},
        {"tutti perf gather --library ./other.so", "RCCL 2.18.5 has no function ncclGather"},
        {"tutti run -n 2 tutti perf reduce --library ./other.so",
         "ncclCommInitRank failed in RCCL 2.18.5: the stand-in refuses"},
        {"ASAN_OPTIONS=$ASAN_OPTIONS:verify_asan_link_order=0 LD_PRELOAD=./other.so tutti perf reduce --library "
         "./other.so",
         "already exports NCCL's functions"},
    };
    install("gfx942");
    build_other_library("other.so");
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct outcome outcome = run_with_tutti("%s --device gpu -e 8", cases[i].arguments);
        assert_status(outcome, 1);
        assert_contains(outcome.err, cases[i].message);
    }
}

/* The two checks run side by side, since both only wait. */
static void a_hang_ends_at_the_time_limit_with_a_report(void **state) {
    install("gfx942");
    write_stand_in("info) echo '  0: compute units' ;;\n$HANG_IN) echo stuck here; exec sleep 999 ;;");
    struct outcome outcome = run_with_tutti(
        "{ HANG_IN='*library*' " CHECK " --time-limit 6 --library gpu-check --report other >/dev/null &\n"
        "HANG_IN='*-t?3*' " CHECK " --time-limit 6 >/dev/null; echo $?; wait $!; echo $?; }");
    assert_string_equal(outcome.out, "1\n0\n");
    assert_contains(read_report(), "FAIL the matrix on 3 threads (timed out after ");
    assert_contains(read_report(), "\nstuck here\n");
    assert_contains(read_report(), "FAIL the sweep (no time was left for it)");
    assert_contains(read_report(), "\n1 passed, 13 failed\n");
    assert_contains(read_file(scratch_path("other")), "the other library failed its eager run (timed out after ");
    assert_contains(read_file(scratch_path("other")), "\n14 passed, 0 failed\n");
}

static void a_signal_ends_the_step_and_leaves_a_report(void **state) {
    install("gfx942");
    write_stand_in("*stress*) echo so far; echo $$ >started; exec sleep 999 ;;");
    struct outcome outcome = run_with_tutti("mkfifo started\n" CHECK " &\nread step <started; kill $!; wait $!; "
                                            "echo status $?; ! kill -0 $step");
    assert_succeeded(outcome);
    assert_contains(outcome.out, "/report\n9 passed, 1 failed\nstatus 1\n");
    assert_contains(read_report(), "FAIL the long run in 2 processes (interrupted)\nso far\n");
}

static void the_report_holds_nothing_private(void **state) {
    /* Each is a variable or null, a text that a step prints, and the part of it that would give it away. */
    static const char *const plants[][3] = {
        {NULL, "on Quokka7:12:34 [0]", "uokka"},
        {NULL, "as user 'wombat'", "wombat"},
        {NULL, "at login3.platypus.example", "platypus"},
        {NULL, "(/scratch/numbat/lib.so)", "numbat"},
        {NULL, "../bilby/run", "bilby"},
        {NULL, "to 10.77.3.9:41211:", "10.77"},
        {NULL, "ip-10-78-3-9", "10-78"},
        {NULL, "[fd12:77ab::1]:80", "77ab"},
        {NULL, "2001:db8:77ac:1:2:3:4:5", "77ac"},
        {NULL, "0C:42:A1:77:AD:01", "77:AD"},
        {NULL, "enx0c42a177ae01", "77ae"},
        {NULL, "GPU-5d1e77af-1c2b-4e5f-8a9b-0c1d2e3f4a5b", "77af"},
        {NULL, "unique id 0x77b09c3e5a1d2f48", "77b0"},
        {NULL, "board 1654922077123", "16549220"},
        {NULL, "hf_QzXw7RtYuIoPlKjHgFdS", "QzXw"},
        {NULL, "password: dingo token=echidna", "dingo"},
        {NULL, "api_key=echidna", "echidna"},
        {NULL, "kiwi@mail", "kiwi"},
        {NULL, "from the config file: cassowary", "cassowary"},
        {"SLURM_JOB_ID=739", "step 739.0", "739"},
        {"TUTTI_JOB_KEY=open sesame", "open sesame!", "sesame"},
        {"NCCL_HOSTID=8675309", "host8675309", "8675309"},
        {"NCCL_IB_HCA=galah_0", "no galah_0", "galah"},
        {"MASTER_ADDR=emu:29500", "cannot reach emu", "emu"},
        {"UNRELATED=first line\nwallaby", "wallaby", "wallaby"},
        {"PROJECT=/data/big koala plans", "/data/big koala plans/a.out", "koala"},
        {"CUDA_VISIBLE_DEVICES=GPU-possum", "", "possum"},
    };
    static const char useful[] =
        "tutti[77] WARN: rank 1: hipGetDevicePropertiesR0600 failed on gfx942 at 0000:c1:00.0, address 0x7f12345678ab\n"
        "tutti stress: rank 1: element 4096 is 0x123456789abcdef0, not 0x1; the output has 3 wrong\n"
        "        4096          1024     float     sum      -1       1.00    0.00    0.00       2        N/A N/A N/A "
        "N/A\n";
    const char *printed = useful, *variables = "";
    install("gfx942");
    for (size_t i = 0; i < sizeof plants / sizeof *plants; i++) {
        printed = format_text("%stutti[1] WARN: %s\n", printed, plants[i][1]);
        variables = plants[i][0] ? format_text("%s '%s'", variables, plants[i][0]) : variables;
    }
    write_file(scratch_path("printed"), printed);
    write_file(scratch_path(".nccl.conf"), "NCCL_NET=cassowary\nTUTTI_NET_DEVICES=3\n");
    write_program("uname", "case $1 in -n) echo quokka7.platypus.example ;; *) exec /bin/uname \"$@\" ;; esac");
    write_program("id", "echo wombat");
    write_stand_in("*stress* | *library*) cat printed; echo ~ $0; exit 1 ;; *-t?[23]*) cat printed ;;");
    struct outcome outcome =
        run_with_tutti("env PATH=~:\"$PATH\" BLOCK=4096 %s " CHECK " --library gpu-check", variables);
    assert_status(outcome, 1);
    const char *report = read_report();
    for (size_t i = 0; i < sizeof plants / sizeof *plants; i++) {
        assert_contains(outcome.out, plants[i][1]);
        /* The machine's own facts could hold a short one by chance. */
        assert_lacks(strstr(report, "\nGPU kernels\n"), plants[i][2]);
    }
    assert_lacks(report, "uokka");
    assert_lacks(report, "tutti-test-");
    assert_contains(report, useful);
    assert_contains(report, "WARN: cannot reach <hidden>\n");
    assert_contains(report, "  NCCL_MAX_CTAS=1\n  NCCL_NET=<hidden>\n");
    assert_contains(report, "  TUTTI_NET_DEVICES=3\n");
}

static void bad_arguments_name_their_cause(void **state) {
    static const struct misuse cases[] = {
        {"--fast", "unexpected '--fast'"},
        {"--seconds", "--seconds needs a value"},
        {"--seconds 1m", "--seconds takes a whole number from 1, not '1m'"},
        {"--seconds 300", "--seconds 300 is more than half of --time-limit 450"},
        {"--time-limit 0", "--time-limit takes a whole number"},
        {"--largest 8X", "--largest takes a size"},
        {"--library none.so", "there is no file none.so"},
        {"--tutti .", "there is no program ."},
        {"--report no/folder", "cannot write the report to "},
    };
    install("gfx942");
    write_stand_in("");
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct outcome outcome = run_with_tutti(CHECK " %s", cases[i].arguments);
        assert_status(outcome, 2);
        assert_contains(outcome.err, cases[i].message);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(gpu_check_passes_from_one_prebuilt_file_and_can_fail),
        TEST(each_gpu_gets_a_process),
        TEST(nvidias_links_come_from_its_tool),
        TEST(the_search_passes_over_the_drop_in_and_finds_a_wheel),
        TEST(the_other_librarys_faults_do_not_count_against_tutti),
        TEST(the_ratio_is_above_one_where_tutti_is_faster),
        TEST(a_library_that_cannot_be_driven_says_why),
        TEST(a_hang_ends_at_the_time_limit_with_a_report),
        TEST(a_signal_ends_the_step_and_leaves_a_report),
        TEST(the_report_holds_nothing_private),
        TEST(bad_arguments_name_their_cause),
    };
    return RUN_TESTS(tests, argc, argv);
}
