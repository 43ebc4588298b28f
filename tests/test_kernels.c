/* The CPU kernels against the scalar reference, and which of them a CPU gets. */
#include "core/util/terms.h"
#include "tests/support/harness.h"
#include "tests/support/kernel_check.h"
#include "tests/support/kernel_trial.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

static void assert_all_sets_pass(kernel_check *check) {
    assert_non_null(tutti_cpu_kernels_at(0));
    for (int i = 0; tutti_cpu_kernels_at(i); i++)
        assert_true(check(tutti_cpu_kernels_at(i), test_seed()));
}

static void every_count_is_right_and_stays_in_its_buffers(void **state) {
    assert_all_sets_pass(check_every_count);
}

static void one_to_nine_inputs_fold_in_order(void **state) {
    assert_all_sets_pass(check_every_input_count);
}

static void partial_results_lose_nothing(void **state) {
    assert_all_sets_pass(check_partial_results);
}

static void the_callers_float_mode_is_ignored_and_kept(void **state) {
    assert_all_sets_pass(check_float_modes);
}

static void every_narrow_float_is_right(void **state) {
    assert_all_sets_pass(check_every_narrow_value);
}

static void ties_round_to_even(void **state) {
    assert_all_sets_pass(check_rounding_ties);
}

static void averages_of_extremes_are_right(void **state) {
    assert_all_sets_pass(check_extreme_averages);
}

/* As a ring would fold them. The sum of 16-bit floats then drifts upwards, since ties round to even. */
static void the_largest_values_average_to_finite_ones_on_the_most_ranks(void **state) {
    static const void *inputs[TUTTI_MAX_RANKS];
    for (ncclDataType_t type = ncclFloat16; type < ncclNumTypes; type++) {
        double largest = reference_largest(type, false);
        uint64_t values[2] = {0}, averages[2];
        reference_encode(type, false, largest, values);
        reference_encode(type, false, -largest, (char *)values + reference_size(type));
        for (int rank = 0; rank < TUTTI_MAX_RANKS; rank++)
            inputs[rank] = values;
        struct tutti_reduction job = {type, TUTTI_FOLD_AVERAGE, .count = 2, .output = averages, .inputs = inputs};
        for (job.ranks = TUTTI_MAX_RANKS; job.ranks > 1; job.ranks /= 3) {
            job.input_count = job.ranks;
            tutti_cpu_reduce(tutti_cpu_kernels_at(0), &job);
            double average = reference_decode(type, false, averages);
            assert_true(average <= largest && average >= largest * 0.99);
            assert_true(reference_decode(type, false, (char *)averages + reference_size(type)) == -average);
        }
    }
}

/* Elements are given as bits, in the low bytes. */
static const struct rule {
    const char *says;
    ncclDataType_t type;
    bool fnuz;
    int op;
    uint64_t inputs[3], result;
} rules[] = {
    {"integers wrap", ncclInt8, false, ncclSum, {100, 100, 1}, 0xc9},
    {"an average divides the wrapped sum", ncclUint8, false, ncclAvg, {200, 200, 200}, 29},
    {"an average truncates towards zero", ncclInt32, false, ncclAvg, {0xfffffff6, 1, 1}, 0xfffffffe},
    {"unsigned is not signed", ncclUint64, false, ncclMax, {1, UINT64_MAX, 2}, UINT64_MAX},
    {"half rounds once: 2048 + 1 + 1", ncclFloat16, false, ncclSum, {0x6800, 0x3c00, 0x3c00}, 0x6801},
    {"bfloat16 rounds once: 256 + 1 + 1", ncclBfloat16, false, ncclSum, {0x4380, 0x3f80, 0x3f80}, 0x4381},
    {"half overflows", ncclFloat16, false, ncclSum, {0x7bff, 0x7bff, 0}, 0x7c00},
    {"half's average does not", ncclFloat16, false, ncclAvg, {0x7bff, 0x7bff, 0x7bff}, 0x7bff},
    {"nor does float's", ncclFloat32, false, ncclAvg, {0x7f7fffff, 0x7f7fffff, 0x7f7fffff}, 0x7f7fffff},
    {"nor bfloat16's", ncclBfloat16, false, ncclAvg, {0xff7f, 0xff7f, 0xff7f}, 0xff7f},
    {"nor double's", ncclFloat64, false, ncclAvg, {0x7fe8000000000000, 0x7fe8000000000000, 0}, 0x7fe0000000000000},
    {"an average keeps infinity", ncclBfloat16, false, ncclAvg, {0x7f7f, 0x7f7f, 0xff80}, 0xff80},
    {"an average keeps subnormals", ncclFloat32, false, ncclAvg, {1, 1, 1}, 1},
    {"subnormals count", ncclFloat32, false, ncclSum, {1, 1, 1}, 3},
    {"max passes over NaN", ncclFloat32, false, ncclMax, {0x7fc00001, 0xbf800000, 0xffc00000}, 0xbf800000},
    {"min passes over NaN", ncclFloat16, false, ncclMin, {0x7e00, 0x3c00, 0x7c01}, 0x3c00},
    {"max keeps the first zero", ncclFloat32, false, ncclMax, {0x80000000, 0, 0}, 0x80000000},
    {"min keeps the first zero", ncclFloat32, false, ncclMin, {0, 0x80000000, 0x80000000}, 0},
    {"there is one float NaN", ncclFloat32, false, ncclSum, {0x7f800000, 0xff800000, 0}, 0x7fc00000},
    {"there is one double NaN", ncclFloat64, false, ncclProd, {UINT64_MAX, 0, 0}, 0x7ff8000000000000},
    {"there is one bfloat16 NaN", ncclBfloat16, false, ncclSum, {0xffff, 0, 0}, 0x7fc0},
    {"OCP E4M3 saturates", ncclFloat8e4m3, false, ncclSum, {0xfe, 0xfe, 0}, 0xfe},
    {"OCP E5M2 saturates", ncclFloat8e5m2, false, ncclSum, {0x7b, 0x7b, 0}, 0x7b},
    {"OCP E5M2 keeps infinity", ncclFloat8e5m2, false, ncclSum, {0x7c, 0xfb, 0}, 0x7c},
    {"FNUZ saturates", ncclFloat8e4m3, true, ncclSum, {0x7f, 0x7f, 0}, 0x7f},
    {"FNUZ has no negative zero", ncclFloat8e5m2, true, ncclProd, {0xc0, 0, 0x40}, 0},
    {"0x40 is 2 in OCP", ncclFloat8e4m3, false, ncclProd, {0x40, 0x40, 0x40}, 0x50},
    {"0x40 is 1 in FNUZ", ncclFloat8e4m3, true, ncclProd, {0x40, 0x40, 0x40}, 0x40},
};

static void worked_examples_follow_the_rules(void **state) {
    for (const struct rule *rule = rules; rule < rules + sizeof rules / sizeof *rules; rule++) {
        const void *inputs[] = {&rule->inputs[0], &rule->inputs[1], &rule->inputs[2]};
        struct kernel_trial trial = {.job = {rule->type, rule->op, rule->fnuz, 1, 3, inputs, NULL}};
        uint64_t result = 0;
        reference_reduce(&trial.job, &result);
        if (result != rule->result)
            fail_msg("%s: the reference gives %#" PRIx64, rule->says, result);
        for (int i = 0; tutti_cpu_kernels_at(i); i++)
            if (!kernel_trial_passes(tutti_cpu_kernels_at(i), &trial))
                fail_msg("%s", rule->says);
    }
}

static bool cpu_has(const char *flags) {
    return run_shell("for flag in %s; do grep -qw $flag /proc/cpuinfo || exit 1; done", flags).status == 0;
}

static void the_sets_match_the_cpus_flags(void **state) {
    const char *listed = "";
    for (int i = 0; tutti_cpu_kernels_at(i); i++)
        listed = format_text("%s%s ", listed, tutti_cpu_kernels_at(i)->name);
    assert_string_equal(listed,
                        format_text("%s%s%sportable ", cpu_has("avx512f avx512bw avx512dq avx512vl") ? "avx512 " : "",
                                    cpu_has("avx2 f16c") ? "avx2 " : "", cpu_has("asimd") ? "neon " : ""));
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define EMULATED_TESTS TEST(neon_matches_the_reference), TEST(older_x86_cpus_get_only_what_they_can_run),

static bool is_installed(const char *program) {
    return run_shell("command -v %s", program).status == 0;
}

static void neon_matches_the_reference(void **state) {
    const char *checker = built_path("tests/check_kernels_aarch64");
    if (access(checker, X_OK) != 0 || !is_installed("qemu-aarch64"))
        skip();
    struct outcome outcome = run_shell("qemu-aarch64 '%s' %" PRIu64, checker, test_seed());
    assert_succeeded(outcome);
    assert_string_equal(outcome.out, "neon\nportable\nneon matches the reference\n");
}

static void older_x86_cpus_get_only_what_they_can_run(void **state) {
    static const char *const cpus[][2] = {{"qemu64", "portable\n"},
                                          {"IvyBridge", "portable\n"},
                                          {"Haswell,-f16c", "portable\n"},
                                          {"Haswell,-xsave", "portable\n"},
                                          {"Haswell", "avx2\nportable\n"}};
    /* QEMU has known AVX since 7.2. */
    if (!cpu_has("sse2") || !is_installed("qemu-x86_64") ||
        run_shell("qemu-x86_64 --version | grep -Eq 'version ([0-6]|7\\.[01])\\.'").status == 0)
        skip();
    for (size_t i = 0; i < sizeof cpus / sizeof *cpus; i++) {
        struct outcome outcome =
            run_shell("qemu-x86_64 -cpu %s '%s'", cpus[i][0], built_path("tests/check_kernels_native"));
        assert_succeeded(outcome);
        assert_string_equal(outcome.out, cpus[i][1]);
    }
}
#else
#define EMULATED_TESTS
#endif

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {TEST(every_count_is_right_and_stays_in_its_buffers),
                                       TEST(one_to_nine_inputs_fold_in_order),
                                       TEST(partial_results_lose_nothing),
                                       TEST(the_callers_float_mode_is_ignored_and_kept),
                                       TEST(every_narrow_float_is_right),
                                       TEST(ties_round_to_even),
                                       TEST(averages_of_extremes_are_right),
                                       TEST(the_largest_values_average_to_finite_ones_on_the_most_ranks),
                                       TEST(worked_examples_follow_the_rules),
                                       TEST(the_sets_match_the_cpus_flags),
                                       EMULATED_TESTS};
    return RUN_TESTS(tests, argc, argv);
}
