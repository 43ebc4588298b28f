/* For tests of `tutti perf`. Python reads its JSON, as a parser that shares nothing with it. */
#ifndef TUTTI_TESTS_PERF_H
#define TUTTI_TESTS_PERF_H

#include "tests/support/command.h"

#include <stdlib.h>

#define ONE_CALL "-n 1 -w 0"

static inline struct outcome run_perf(int nranks, const char *arguments) {
    return run_with_tutti("tutti run -n %d -- tutti perf %s", nranks, arguments);
}

/* Prints a Python expression of the report, `r`, and of its results, `rows`. */
static inline const char *query(struct outcome outcome, const char *expression) {
    write_file(scratch_path("report.json"), outcome.out);
    write_file(scratch_path("query.py"), format_text("import json\n"
                                                     "r = json.load(open('report.json', encoding='utf-8'))\n"
                                                     "rows = r['results']\n"
                                                     "print(%s, end='')\n",
                                                     expression));
    struct outcome answer = run_with_tutti("python3 -IS query.py");
    assert_succeeded(answer);
    return answer.out;
}

/* The table's rows, cut down to some of awk's fields. */
static inline const char *columns(struct outcome outcome, const char *fields) {
    write_file(scratch_path("report.txt"), outcome.out);
    return run_with_tutti("awk '!/^#/ { printf \"%%s;\", %s }' report.txt", fields).out;
}

static inline void assert_all_right(struct outcome outcome, int rows) {
    assert_succeeded(outcome);
    assert_string_equal(outcome.err, "");
    assert_contains(outcome.out, "# Out of bounds values : 0 OK\n");
    assert_int_equal(count_occurrences(columns(outcome, "$1"), ";"), rows);
}

static inline void use_corrupting_network(void) {
    setenv("NCCL_NET_PLUGIN", built_path("tests/librccl-net-corrupt.so"), 1);
    setenv("NCCL_SHM_DISABLE", "1", 1);
}

#endif
