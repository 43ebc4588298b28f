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
    struct outcome outcome = run_shell("NCCL_DEBUG=NONE TUTTI_TIMEOUT=maybe '%s'", built_path("examples/all_reduce"));
    assert_status(outcome, 1);
    assert_contains(outcome.err, "TUTTI_TIMEOUT");
    assert_string_equal(outcome.out, "");
}

static void the_troubleshooting_page_quotes_real_messages_in_order(void **state) {
    const char *messages = "sed -n '/^## Messages/,$p' docs/troubleshooting.md | grep '^| `' | cut -d'|' -f2";
    const char *source =
        run_shell("cat core/*/*.[ch] core/*/*/*.c plugins/*/*.c | tr -d '\\n' | sed 's/\" *\"//g'").out;
    char *quoted = run_shell("%s | grep -o '`[^`]*`' | tr -d '`'", messages).out;
    assert_in_range(count_occurrences(quoted, "\n"), 30, 100);
    for (char *rest, *text = strtok_r(quoted, "\n", &rest); text; text = strtok_r(NULL, "\n", &rest))
        if (!strstr(source, text) && strcmp(text, "transport retry counter exceeded") != 0) /* that is libibverbs' */
            fail_msg("no message says: %s", text);
    assert_succeeded(run_shell("%s | LC_ALL=C sort -c", messages));
}

/* A table's row that has a file and then functions, each in backquotes. */
static void the_walks_name_functions_that_are_in_their_files(void **state) {
    char *rows = run_shell("grep -E '^\\| [0-9]+ \\| `' docs/architecture.md | cut -d'|' -f3,4 | tr -d '`,|'").out;
    assert_in_range(count_occurrences(rows, "\n"), 20, 40);
    for (char *rest, *row = strtok_r(rows, "\n", &rest); row; row = strtok_r(NULL, "\n", &rest)) {
        char *names, *file = strtok_r(row, " ", &names);
        const char *source = read_file(format_text("%s%s", strncmp(file, "kernels/", 8) == 0 ? "" : "core/", file));
        for (const char *name; (name = strtok_r(NULL, " ", &names));)
            if (!strstr(source, format_text("%s(", name)) && !strstr(source, format_text("KERNEL(%s,", name)))
                fail_msg("%s has no function %s", file, name);
    }
}

static void the_pages_for_developers_name_files_that_exist(void **state) {
    const char *paths =
        "grep -ohE '`[a-z]+/[a-z_/]+\\.(c|h|hpp|hip)`' docs/architecture.md docs/extending.md | tr -d '`'";
    struct outcome missing =
        run_shell("for path in $(%s); do test -e $path -o -e core/$path || echo $path; done", paths);
    assert_contains(run_shell("%s", paths).out, "core/plan/plan.c\n");
    assert_string_equal(missing.out, "");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(every_example_runs_without_a_warning),
        TEST(all_reduce_sums_on_any_number_of_ranks),
        TEST(all_reduce_sums_over_the_network),
        TEST(all_reduce_needs_no_launcher),
        TEST(all_reduce_says_why_a_call_failed),
        TEST(the_troubleshooting_page_quotes_real_messages_in_order),
        TEST(the_walks_name_functions_that_are_in_their_files),
        TEST(the_pages_for_developers_name_files_that_exist),
    };
    return RUN_TESTS(tests, argc, argv);
}
