/* Messages name the communicator, and each rank by its number in the job, its host and its pid. */
#include "tests/support/job.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { RANKS = 4 };

/* By the rank in the whole job. */
static int pids[RANKS];

static void share_pids(struct rank *self) {
    assert_ok(ncclAllGather(&(int){getpid()}, pids, 1, ncclInt32, self->comm, NULL));
}

static const char *name_of(int process, int job_rank) {
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    return format_text("rank %d (%.*s, pid %d)", job_rank, (int)strcspn(host, "."), host, pids[process]);
}

/* The communicator's last rank leaves, and the one before it needs it. That one gets its message, and others null. */
static const char *lose_last_rank(ncclComm_t comm) {
    int rank, count, value;
    const char *message = NULL;
    assert_ok(ncclCommUserRank(comm, &rank));
    assert_ok(ncclCommCount(comm, &count));
    if (rank == count - 2) {
        assert_error(ncclRecv(&value, 1, ncclInt32, count - 1, comm, NULL), ncclRemoteError, "destroyed its");
        message = format_text("%s", ncclGetLastError(NULL));
    }
    ncclCommDestroy(comm);
    return message;
}

static void split_in_two(struct rank *self) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t plain, named;
    const int own = self->rank;
    share_pids(self);
    assert_ok(tuttiCommSetNames(self->comm, "world", NULL));
    config.commName = "pairs";
    assert_ok(ncclCommSplit(self->comm, own / 2, 0, &named, &config));
    assert_ok(ncclCommSplit(self->comm, own % 2, -own, &plain, NULL));
    const char *message = lose_last_rank(named);
    if (own % 2 == 0)
        assert_contains(message, format_text("%s of 'pairs': %s ", name_of(own, own), name_of(own + 1, own + 1)));
    message = lose_last_rank(plain);
    if (own >= 2)
        assert_contains(message, format_text("%s of split 2 (color %d) from 'world': %s ", name_of(own, own), own % 2,
                                             name_of(own - 2, own - 2)));
}

static void ranks_keep_their_numbers_in_a_split(void **state) {
    run_ranks(RANKS, split_in_two);
}

/* Rank 1 is left out, and then comes back as the last rank. */
static void shrink_and_grow(struct rank *self) {
    ncclComm_t shrunk = NULL, grown;
    ncclUniqueId id = {0};
    share_pids(self);
    if (self->rank != 1)
        assert_ok(ncclCommShrink(self->comm, (int[]){1}, 1, &shrunk, NULL, NCCL_SHRINK_DEFAULT));
    if (self->rank == 0)
        assert_ok(ncclCommGetUniqueId(shrunk, &id));
    id = share_id(self, 0, id);
    assert_ok(ncclCommGrow(shrunk, RANKS, &id, shrunk ? -1 : RANKS - 1, &grown, NULL));
    meet(self);
    const char *message = lose_last_rank(grown);
    if (self->rank == 3)
        assert_contains(message, format_text("%s of a grown communicator: %s ", name_of(3, 3), name_of(1, 1)));
    message = shrunk ? lose_last_rank(shrunk) : NULL;
    if (self->rank == 2)
        assert_contains(message, format_text("%s of a shrunk communicator: %s ", name_of(2, 2), name_of(3, 3)));
}

static void a_replacement_has_the_number_of_the_rank_that_left(void **state) {
    run_ranks(RANKS, shrink_and_grow);
}

/* Ranks 2 and 3 are split off twice, and then take in rank 1. */
static void grow_a_subgroup(struct rank *self) {
    ncclComm_t half, pair, grown = NULL;
    ncclUniqueId id = {0};
    share_pids(self);
    setenv("RANK", format_text("%d", self->rank), 1);
    assert_ok(ncclCommSplit(self->comm, self->rank / 2, 0, &half, NULL));
    assert_ok(ncclCommSplit(half, 0, 0, &pair, NULL));
    if (self->rank == 2)
        assert_ok(ncclCommGetUniqueId(pair, &id));
    id = share_id(self, 2, id);
    if (self->rank)
        assert_ok(ncclCommGrow(self->rank > 1 ? pair : NULL, 3, &id, self->rank > 1 ? -1 : 2, &grown, NULL));
    meet(self);
    const char *message = self->rank ? lose_last_rank(grown) : NULL;
    if (self->rank == 3)
        assert_contains(message, format_text("of a grown communicator of split 1 (color 0) of split 1 (color 1): %s ",
                                             name_of(1, 1)));
    assert_ok(ncclCommDestroy(pair));
    assert_ok(ncclCommDestroy(half));
}

static void a_new_rank_keeps_its_launchers_number(void **state) {
    run_ranks(RANKS, grow_a_subgroup);
}

static void broadcast_in_the_second_pair(struct rank *self) {
    ncclComm_t pair;
    int value = 0;
    assert_ok(ncclCommSplit(self->comm, self->rank / 2, 0, &pair, NULL));
    if (self->rank == 3)
        assert_error(ncclBcast(&value, 1, ncclInt32, 0, pair, NULL), ncclRemoteError, ", root 2)");
    ncclCommDestroy(pair);
}

static void a_root_has_its_number_in_the_job(void **state) {
    run_ranks(RANKS, broadcast_in_the_second_pair);
}

static void shrink_without_rank_two(struct rank *self) {
    ncclComm_t shrunk;
    share_pids(self);
    if (self->rank == 0)
        assert_error(ncclCommShrink(self->comm, (int[]){1}, 1, &shrunk, NULL, NCCL_SHRINK_DEFAULT), ncclTimeout,
                     format_text("%s of a shrunk communicator: init waited 2 s (TUTTI_TIMEOUT), and of 2 ranks these "
                                 "never came: %s",
                                 name_of(0, 0), name_of(2, 2)));
    meet(self);
}

static void a_shrink_names_the_rank_that_never_came(void **state) {
    setenv("TUTTI_TIMEOUT", "2", 1);
    run_ranks(3, shrink_without_rank_two);
}

/* The launcher's number is the argument's first entry, plus the rank times its second. */
static void join_under_a_launcher(struct rank *self) {
    const int *numbering = self->argument, first = numbering[1] ? numbering[0] : 0, step = numbering[1] ?: 1;
    ncclComm_t comm;
    share_pids(self);
    setenv("SLURM_PROCID", format_text("%d", numbering[0] + self->rank * numbering[1]), 1);
    assert_ok(ncclCommInitRank(&comm, 2, share_new_id(self, 0), self->rank));
    const char *message = lose_last_rank(comm);
    if (self->rank == 0)
        assert_contains(message, format_text("%s: %s ", name_of(0, first), name_of(1, first + step)));
}

static void the_launchers_numbers_count_if_they_differ(void **state) {
    run_ranks(2, join_under_a_launcher, .argument = (int[]){5, 8});
    run_ranks(2, join_under_a_launcher, .argument = (int[]){5, 0});
}

static void give_names(struct rank *self) {
    share_pids(self);
    assert_ok(tuttiCommSetNames(self->comm, "100% 'mine'", (int[]){7, 3}));
    assert_error(tuttiCommSetNames(self->comm, "other", (int[]){4, 4}), ncclInvalidArgument, "jobRanks has 4 twice");
    assert_error(tuttiCommSetNames(self->comm, "other", (int[]){4, -1}), ncclInvalidArgument, "jobRanks[1] is -1");
    assert_error(tuttiCommSetNames(NULL, "other", NULL), ncclInvalidArgument, "the communicator is null");
    assert_ok(tuttiCommSetNames(self->comm, NULL, NULL));
    const char *message = lose_last_rank(self->comm);
    self->comm = NULL;
    if (self->rank == 0)
        assert_contains(message, format_text("%s of '100%% 'mine'': %s ", name_of(0, 7), name_of(1, 3)));
}

static void a_program_gives_its_own_names(void **state) {
    run_ranks(2, give_names);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(ranks_keep_their_numbers_in_a_split),     TEST(a_replacement_has_the_number_of_the_rank_that_left),
        TEST(a_new_rank_keeps_its_launchers_number),   TEST(a_root_has_its_number_in_the_job),
        TEST(a_shrink_names_the_rank_that_never_came), TEST(the_launchers_numbers_count_if_they_differ),
        TEST(a_program_gives_its_own_names),
    };
    return RUN_TESTS(tests, argc, argv);
}
