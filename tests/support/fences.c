#include "tests/support/fences.h"

#include "tests/support/forked.h"
#include "tests/support/variables.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <regex.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

/* A scenario shows a missing fence in most of its runs, even on a busy machine. */
enum { MOST_FENCES = 256, MOST_ATTEMPTS = 30 };

static struct fence *add_fences(struct fence *next, const struct fence *end, const char *path, const regex_t *call) {
    const char *name = strrchr(path, '/') + 1, *function = "";
    regex_t definition;
    regmatch_t match[2];
    assert_int_equal(regcomp(&definition, "DEVICE[^(]*[ *&]([a-z_0-9]+)\\(", REG_EXTENDED), 0);
    char *rest = read_file(path);
    for (int number = 1; rest; number++) {
        char *line = strsep(&rest, "\n"), *comment = strstr(line, "//");
        if (comment)
            *comment = '\0';
        if (regexec(&definition, line, 2, match, 0) == 0)
            function = format_text("%.*s", match[1].rm_eo - match[1].rm_so, line + match[1].rm_so);
        if (regexec(call, line, 1, match, 0) != 0)
            continue;
        if (regexec(call, line + match->rm_eo, 0, NULL, 0) == 0)
            fail_msg("%s:%d has two fences, which cannot be dropped one at a time", path, number);
        assert_true(next < end);
        *next++ = (struct fence){format_text("%s:%d", name, number), function};
    }
    regfree(&definition);
    return next;
}

const struct fence *find_fences(const char *names) {
    static struct fence fences[MOST_FENCES + 1];
    struct fence *next = fences;
    regex_t call;
    glob_t paths;
    assert_int_equal(regcomp(&call, format_text("(^|[^a-z_0-9])(%s) *\\(", names), REG_EXTENDED), 0);
    assert_int_equal(glob("kernels/hip/*.h?p", 0, NULL, &paths), 0);
    for (char **path = paths.gl_pathv; *path; path++)
        if (!strstr(*path, "/platform"))
            next = add_fences(next, fences + MOST_FENCES, *path, &call);
    globfree(&paths);
    regfree(&call);
    *next = (struct fence){0};
    return fences;
}

struct attempt {
    struct scenario scenario;
    const char *dropped, *log; /* both null, if every fence is in place */
    int number;
};

/* All of an attempt's processes share its log, since the first rank to end may not be the first that failed. */
static void write_to_log(const struct attempt *attempt) {
    if (attempt->log)
        dup2(open(attempt->log, O_WRONLY | O_APPEND | O_CLOEXEC), STDERR_FILENO);
}

/* When a rank fails, the attempt's process ends, and no test is left there to kill the other ranks. */
static void enter_attempt(struct rank *self) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    write_to_log(self->argument);
    enter_gpu(self);
}

static void make_attempt(void *argument) {
    const struct attempt *attempt = argument;
    set_variables("SIM_GPU_WEAK=1 SIM_GPU_THREADS=96 NCCL_MAX_CTAS=2");
    set_variables(attempt->scenario.variables ? attempt->scenario.variables : "");
    setenv("SIM_GPU_SEED", format_text("%d", (int)(test_seed() % 10000) * MOST_ATTEMPTS + attempt->number + 1), 1);
    if (attempt->dropped) {
        setenv("SIM_GPU_DROP_FENCE", attempt->dropped, 1);
        setenv("TUTTI_TIMEOUT", "10", 1); /* a hang is no symptom, and only ends the attempt */
        setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    }
    write_to_log(attempt);
    run_ranks(attempt->scenario.nranks, attempt->scenario.body, .before = enter_attempt, .argument = attempt,
              .threads = attempt->scenario.threads);
}

void assert_passes_weakly(struct scenario scenario) {
    use_simulator("hip6");
    run_child(make_attempt, &(struct attempt){.scenario = scenario});
}

void assert_needs_fence(struct scenario scenario, struct fence fence, const char *symptom) {
    struct attempt attempt = {scenario, fence.place, .log = scratch_path("attempt")};
    use_simulator("hip6");
    for (; attempt.number < MOST_ATTEMPTS; attempt.number++) {
        int status = 0;
        write_file(attempt.log, "");
        assert_true(TEMP_FAILURE_RETRY(waitpid(start_child(make_attempt, &attempt), &status, 0)) > 0);
        if (status && strstr(read_file(attempt.log), symptom))
            return;
    }
    fail_msg("without the fence at %s, in %s, none of %d runs showed \"%s\". The last printed:\n%s", fence.place,
             fence.function, MOST_ATTEMPTS, symptom, read_file(attempt.log));
}

void expect_gpu_ints(const int *ints, size_t count, int value) {
    int *values = calloc(count, sizeof *values);
    gpu_copy(values, ints, count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        if (values[i] != value)
            fail_msg(WRONG_VALUE ": element %zu is %d, not %d", i, values[i], value);
    free(values);
}
