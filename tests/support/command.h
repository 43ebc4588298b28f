/* For tests of the `tutti` command. */
#ifndef TUTTI_TESTS_COMMAND_H
#define TUTTI_TESTS_COMMAND_H

#include "tests/support/harness.h"

#include <string.h>

/* Runs a shell command in the scratch folder, where `tutti` is the one that was built with this program. */
#define run_with_tutti(format, ...)                                                                                    \
    run_shell("cd '%s' && PATH='%s':$PATH && %s", scratch_path("."), built_path("bin"),                                \
              format_text(format, ##__VA_ARGS__))

struct misuse {
    const char *arguments, *message;
};

static inline void assert_usage_errors(const char *subcommand, const struct misuse *cases, size_t count) {
    for (size_t i = 0; i < count; i++) {
        struct outcome outcome = run_with_tutti("tutti %s %s", subcommand, cases[i].arguments);
        assert_contains(outcome.err, cases[i].message);
        assert_status(outcome, 2);
        assert_string_equal(outcome.out, "");
    }
}

static inline int count_occurrences(const char *text, const char *part) {
    int count = 0;
    for (; (text = strstr(text, part)); text++)
        count++;
    return count;
}

#endif
