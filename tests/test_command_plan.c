/* `tutti plan` and `tutti tune`, and the tuning file that joins them to the library. */
#include "tests/support/command.h"
#include "tests/support/job.h"

#include <stdlib.h>
#include <string.h>

static const char *plan(const char *arguments) {
    struct outcome outcome = run_with_tutti("tutti plan %s", arguments);
    assert_succeeded(outcome);
    return outcome.out;
}

static void assert_chooses(const char *arguments, const char *algorithm) {
    assert_string_equal(run_with_tutti("tutti plan %s | awk '/ chosen$/ { print $1 }'", arguments).out,
                        format_text("%s\n", algorithm));
}

static void a_plan_shows_the_choice_the_rounds_and_modelled_times(void **state) {
    const char *text = plan("all_reduce -n 131072 -s 64 -r 9");
    assert_contains(text, "AllReduce of 64 B of float on 131072 ranks, 8 on each node.");
    assert_contains(text, "Modelled us");
    assert_contains(text, "Rank 9 has 16 rounds");
    assert_contains(text,
                    "     1  sends 56 B to 10, 11, 12 and 4 more  receives 56 B from 8, 10, 11 and 4 more  reduces\n");
    assert_contains(text, "    15  sends 8 B to 65545  receives 8 B from 65545  reduces\n");
    assert_chooses("all_reduce -n 131072 -s 1G", "Tree");
    assert_chooses("all_reduce -n 8 -p 4 -s 8M --gpu --gbits 400", "Chain");
    assert_chooses("all_reduce -n 64 -s 1G --gpu --gbits 400", "Ring");
    assert_chooses("all_gather -n 1024 -s 1M --gpu --gbits 400", "TwoLevel");
    assert_chooses("AllGather -n 100000 -s 1M", "Bruck");
    assert_lacks(plan("all_gather -n 100000 -s 1M --gpu"), "Bruck");
    setenv("NCCL_ALGO", "Ring", 1);
    assert_contains(plan("all_reduce -n 131072"), "and 32720 more");
}

static void bad_requests_are_named(void **state) {
    static const char *const cases[][2] = {{"plan -n 4", "the collective is missing"},
                                           {"plan all_reduce", "--ranks is missing"},
                                           {"plan sum -n 4", "no collective \"sum\""},
                                           {"plan reduce -n 4 -r 4", "is not below"},
                                           {"plan reduce -n 4 -d real", "no type"},
                                           {"tune", "at least two ranks"},
                                           {"tune -e 2G", "over 1G"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct outcome outcome = run_with_tutti("tutti %s", cases[i][0]);
        assert_status(outcome, 2);
        assert_contains(outcome.err, cases[i][1]);
    }
}

static void a_tuning_file_changes_the_choice_and_yields_to_the_environment(void **state) {
    const char *request = "all_reduce -n 8 -s 1M";
    assert_chooses(request, "TwoShot");
    write_file(scratch_path("slow"), "TUTTI_SHM_ROUND_NS=1000000000\n");
    write_file(scratch_path(".rccl.conf"),
               format_text("TUTTI_SHM_ROUND_NS=1\nTUTTI_TUNING_FILE=%s\n", scratch_path("slow")));
    assert_chooses(request, "Direct");
    setenv("TUTTI_SHM_ROUND_NS", "1", 1);
    assert_chooses(request, "TwoShot");
    assert_contains(run_with_tutti("TUTTI_TUNING_FILE=nowhere tutti plan %s", request).err,
                    "cannot read TUTTI_TUNING_FILE=nowhere");
}

static void tune_writes_a_file_that_the_library_loads(void **state) {
    const char *file = scratch_path("tuned");
    struct outcome outcome = run_with_tutti(
        "NCCL_SHM_DISABLE=1 TUTTI_NET_ROUND_NS=1000000000 tutti run -n 2 -- tutti tune -e 16K -o '%s'", file);
    assert_succeeded(outcome);
    assert_contains(outcome.out, " of 15 cases");
    assert_contains(outcome.out, read_file(file));
    assert_contains(read_file(file), "TUTTI_SHM_ROUND_NS=300\n");
    assert_lacks(read_file(file), "TUTTI_NET_ROUND_NS=1000000000\n");
    setenv("TUTTI_TUNING_FILE", file, 1);
    assert_contains(run_with_tutti("tutti info").out, file);
    outcome = run_with_tutti("tutti run -n 2 -- tutti tune -e 64K -o \"$HOME/no/folder\"");
    assert_status(outcome, 1);
    assert_contains(outcome.err, "cannot write");
    assert_lacks(outcome.err, "WARN");
}

static void have_other_figures(struct rank *self) {
    setenv("TUTTI_NET_MB_PER_S", self->rank ? "10" : "20", 1);
    assert_error(ncclCommInitRank(&self->comm, 2, self->id, self->rank), ncclInvalidUsage, "TUTTI_TUNING_FILE");
    meet(self);
}

static void ranks_must_have_the_same_figures(void **state) {
    run_ranks(2, have_other_figures, .joins_by_itself = true);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_plan_shows_the_choice_the_rounds_and_modelled_times),
        TEST(bad_requests_are_named),
        TEST(a_tuning_file_changes_the_choice_and_yields_to_the_environment),
        TEST(tune_writes_a_file_that_the_library_loads),
        TEST(ranks_must_have_the_same_figures),
    };
    return RUN_TESTS(tests, argc, argv);
}
