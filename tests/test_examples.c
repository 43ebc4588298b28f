/* The manual's examples, started as their readers would. Each checks its own results. */
#include "tests/support/command.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>

static struct outcome run_example(const char *name, int ranks) {
    return run_shell("'%s' run -n %d -- '%s/%s'", built_path("bin/tutti"), ranks, built_path("examples"), name);
}

static void assert_all_summed(struct outcome outcome, int ranks) {
    assert_succeeded(outcome);
    for (int rank = 0; rank < ranks; rank++)
        assert_contains(outcome.out, format_text("rank %d of %d: summed 1048576 floats, 0 wrong\n", rank, ranks));
}

static void every_example_runs_without_a_warning(void **state) {
    glob_t sources;
    assert_int_equal(glob("docs/examples/*.c", 0, NULL, &sources), 0);
    for (size_t i = 0; i < sources.gl_pathc; i++) {
        const char *file = strrchr(sources.gl_pathv[i], '/') + 1;
        if (strncmp(file, "gpu_", 4) == 0 || strcmp(file, "recover.c") == 0) /* these have tests of their own */
            continue;
        struct outcome outcome = run_example(format_text("%.*s", (int)strcspn(file, "."), file), 4);
        assert_succeeded(outcome);
        assert_string_equal(outcome.err, "");
    }
    globfree(&sources);
}

static void all_reduce_sums_on_any_number_of_ranks(void **state) {
    for (int ranks = 1; ranks <= 5; ranks++)
        assert_all_summed(run_example("all_reduce", ranks), ranks);
}

static void all_reduce_sums_over_the_network(void **state) {
    setenv("NCCL_SHM_DISABLE", "1", 1);
    setenv("NCCL_P2P_DISABLE", "1", 1);
    assert_all_summed(run_example("all_reduce", 4), 4);
}

static void all_reduce_needs_no_launcher(void **state) {
    assert_all_summed(run_shell("'%s'", built_path("examples/all_reduce")), 1);
}

static void all_reduce_says_why_a_call_failed(void **state) {
    struct outcome outcome =
        run_shell("NCCL_DEBUG=NONE NCCL_SHM_DISABLE=maybe '%s'", built_path("examples/all_reduce"));
    assert_status(outcome, 1);
    assert_contains(outcome.err, "NCCL_SHM_DISABLE");
    assert_string_equal(outcome.out, "");
}

static void the_troubleshooting_page_quotes_real_messages_in_order(void **state) {
    const char *messages = "grep '^| `' docs/troubleshooting.md | cut -d'|' -f2";
    const char *source =
        run_shell("cat core/*/*.[ch] core/*/*/*.c plugins/*/*.c | tr -d '\\n' | sed 's/\" *\"//g'").out;
    char *quoted = run_shell("%s | grep -o '`[^`]*`' | tr -d '`'", messages).out;
    assert_in_range(count_occurrences(quoted, "\n"), 30, 100);
    for (char *rest, *text = strtok_r(quoted, "\n", &rest); text; text = strtok_r(NULL, "\n", &rest))
        if (!strstr(source, text) && strcmp(text, "transport retry counter exceeded") != 0) /* that is libibverbs' */
            fail_msg("no message says: %s", text);
    assert_succeeded(run_shell("%s | LC_ALL=C sort -c", messages));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(every_example_runs_without_a_warning), TEST(all_reduce_sums_on_any_number_of_ranks),
        TEST(all_reduce_sums_over_the_network),     TEST(all_reduce_needs_no_launcher),
        TEST(all_reduce_says_why_a_call_failed),    TEST(the_troubleshooting_page_quotes_real_messages_in_order),
    };
    return RUN_TESTS(tests, argc, argv);
}
