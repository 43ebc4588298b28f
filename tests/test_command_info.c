/* `tutti info`, and what all subcommands share. */
#include "core/util/settings.h"
#include "kernels/cpu/reduce.h"
#include "tests/support/command.h"

#include <tutti.h>

/* With runs of spaces squeezed, so that the width of a column does not matter. */
static struct outcome run_info(const char *environment) {
    return run_with_tutti("%s tutti info >info; status=$?; tr -s ' ' <info; exit $status", environment);
}

static void it_shows_the_version_and_the_hardware(void **state) {
    struct outcome outcome = run_info("");
    assert_succeeded(outcome);
    assert_string_equal(outcome.err, "");
    assert_contains(outcome.out, "Tutti " TUTTI_VERSION ", with the API of RCCL 2.30.4\n");
    assert_contains(outcome.out, format_text("CPU kernels\n %s (in use)\n", tutti_cpu_kernels_at(0)->name));
    assert_contains(outcome.out, "\nGPUs");
}

static void the_kernels_in_use_follow_the_setting(void **state) {
    struct outcome portable = run_info("TUTTI_CPU_KERNELS=portable");
    assert_contains(portable.out, " portable (in use)\n");
    assert_int_equal(count_occurrences(portable.out, "(in use)"), 1);

    const char *foreign = strcmp(tutti_cpu_kernels_at(0)->name, "neon") == 0 ? "avx2" : "neon";
    struct outcome impossible = run_info(format_text("TUTTI_CPU_KERNELS=%s", foreign));
    assert_status(impossible, 1);
    assert_contains(impossible.err, "this CPU cannot run");
}

static void installed_and_built_in_plugins_come_once_with_their_devices(void **state) {
    const char *out = run_info("").out;
    const char *installed =
        format_text("\n Socket (%s), ABI 12\n 0: lo", built_path("lib/tutti/librccl-net-socket.so"));
    assert_int_equal(count_occurrences(out, installed), 1);
    assert_lacks(out, "libnccl-net-socket.so");
    assert_int_equal(count_occurrences(out, "\n Socket (built in), ABI 12\n 0: lo"), 1);
}

static void named_plugins_show_their_devices_or_their_reason(void **state) {
    const char *plugin = built_path("tests/librccl-net-corrupt.so");
    write_file(scratch_path("broken.so"), "text");
    struct outcome outcome = run_info(format_text("NCCL_NET_PLUGIN='./broken.so,%s'", plugin));
    assert_succeeded(outcome);
    assert_contains(outcome.out, "\n ./broken.so\n no devices: ");
    assert_contains(outcome.out, "file too short");
    assert_contains(outcome.out, format_text("\n Corrupt (%s), ABI 12\n 0: lo", plugin));
    assert_contains(outcome.out, "In use: Corrupt");
}

static void none_leaves_out_only_the_external_plugins(void **state) {
    assert_contains(run_info("").out, "\n libnccl-net.so\n no devices: no such file");
    const char *out = run_info("NCCL_NET_PLUGIN=none").out;
    assert_lacks(out, "ccl-net.so");
    assert_contains(out, "librccl-net-socket.so");
}

static void having_no_network_is_a_failure_with_a_reason(void **state) {
    struct outcome outcome = run_info("NCCL_SOCKET_IFNAME==missing0 NCCL_NET=Socket");
    assert_status(outcome, 1);
    assert_contains(outcome.out, " Socket (built in)\n no devices: ");
    assert_contains(outcome.out, "In use: none");
    assert_contains(outcome.err, "missing0");
    assert_contains(outcome.out, "\nSettings\n");
}

static void settings_come_with_their_source(void **state) {
    write_file(scratch_path(".rccl.conf"), "NCCL_ALGO=Direct\nTUTTI_TIMEOUT=5\n");
    const char *out = run_info("NCCL_IB_TIMEOUT=300 NCCL_MAX_CTAS=0 NCCL_ALGO=Ring NCCL_HOSTID='two\nlines'").out;
    assert_contains(out, " NCCL_ALGO Ring (environment)\n");
    assert_contains(out, format_text(" TUTTI_TIMEOUT 5 (%s:2)\n", scratch_path(".rccl.conf")));
    assert_contains(out, " NCCL_IB_TIMEOUT 31 (environment has 300)\n");
    assert_contains(out, " NCCL_MAX_CTAS not set (environment has 0)\n");
    assert_contains(out, " TUTTI_FP8 ocp (default)\n");
    assert_contains(out, " NCCL_COMM_ID (not set)\n");
    assert_contains(out, " NCCL_HOSTID two\\x0alines (environment)\n");
}

static void secrets_are_hidden_under_a_misspelt_name_too(void **state) {
    struct outcome outcome = run_info("TUTTI_JOB_KEY=sesame TUTTI_UNIQUE_ID=sesame TUTTI_JOBKEY=sesame");
    assert_contains(outcome.out, " TUTTI_JOB_KEY <hidden> (environment)\n");
    assert_contains(outcome.out, " TUTTI_JOBKEY (environment)\n");
    assert_lacks(outcome.out, "sesame");
    assert_lacks(outcome.err, "sesame");
}

static void a_bad_setting_is_named_even_when_the_library_is_quiet(void **state) {
    struct outcome outcome = run_info("NCCL_DEBUG=NONE TUTTI_TIMEOUT=soon");
    assert_status(outcome, 1);
    assert_contains(outcome.err, "tutti info: TUTTI_TIMEOUT=soon (environment) is not valid");
}

static void the_manual_holds_the_settings_table(void **state) {
    struct outcome printed = run_with_tutti("tutti info --settings-table");
    assert_succeeded(printed);
    for (const struct tutti_setting *setting = tutti_setting_table; setting->name; setting++)
        assert_contains(printed.out, format_text("\n| `%s` |", setting->name));
    const char *between_marks = "/<!-- table -->/,/<!-- end of table -->/";
    assert_string_equal(run_shell("sed -n '%sp' docs/settings.md | sed '1d; $d; /^$/d'", between_marks).out,
                        printed.out);
}

static void each_subcommand_has_help(void **state) {
    const char *names[] = {"run", "perf", "info"};
    for (size_t i = 0; i < TUTTI_LENGTH(names); i++) {
        assert_contains(run_with_tutti("tutti --help").out, format_text("\n  %s ", names[i]));
        struct outcome outcome = run_with_tutti("tutti %s --help", names[i]);
        assert_succeeded(outcome);
        assert_contains(outcome.out, format_text("Usage: tutti %s", names[i]));
    }
    assert_string_equal(run_with_tutti("tutti --version").out, "tutti " TUTTI_VERSION "\n");
}

static void output_that_is_lost_is_a_failure(void **state) {
    struct outcome outcome = run_with_tutti("tutti info --settings-table >/dev/full");
    assert_status(outcome, 1);
    assert_contains(outcome.err, "cannot write to stdout: No space left on device");
}

static void bad_arguments_name_their_cause(void **state) {
    static const struct misuse cases[] = {
        {"", "a subcommand is missing"},
        {"inform", "unknown subcommand \"inform\""},
        {"info --all", "unknown option --all"},
        {"info plugins", "unexpected \"plugins\""},
        {"info -- plugins", "unexpected \"plugins\""},
    };
    assert_usage_errors("", cases, TUTTI_LENGTH(cases));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(it_shows_the_version_and_the_hardware),
        TEST(the_kernels_in_use_follow_the_setting),
        TEST(installed_and_built_in_plugins_come_once_with_their_devices),
        TEST(named_plugins_show_their_devices_or_their_reason),
        TEST(none_leaves_out_only_the_external_plugins),
        TEST(having_no_network_is_a_failure_with_a_reason),
        TEST(settings_come_with_their_source),
        TEST(secrets_are_hidden_under_a_misspelt_name_too),
        TEST(a_bad_setting_is_named_even_when_the_library_is_quiet),
        TEST(the_manual_holds_the_settings_table),
        TEST(each_subcommand_has_help),
        TEST(output_that_is_lost_is_a_failure),
        TEST(bad_arguments_name_their_cause),
    };
    return RUN_TESTS(tests, argc, argv);
}
