/* Whatever dies or goes silent during a recovery, the survivors do not become two jobs. */
#include "core/comm/comm.h"
#include "tests/support/isolation.h"
#include "tests/support/job.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_RANKS = 6 };

static struct network_pair pair;
/* Shared by all processes. */
static struct scene { atomic_int pids[MOST_RANKS], outcomes[MOST_RANKS], arrivals; } * scene;

static void set_scene(void) {
    scene = mmap(NULL, sizeof *scene, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(scene != MAP_FAILED);
}

static void await_arrivals(int count) {
    while (scene->arrivals < count)
        usleep(1000);
}

static ncclResult_t shrink_past_the_failed(ncclComm_t comm, ncclComm_t *smaller, int flags) {
    int failed[MOST_RANKS], count = 0;
    assert_ok(tuttiCommGetFailedRanks(comm, failed, &count));
    return ncclCommShrink(comm, failed, count, smaller, NULL, NCCL_SHRINK_ABORT | flags);
}

struct plot {
    int victim;
    bool grows;
    ncclComm_t child;
    struct rank *self;
};

/* Once the child has the peer infos, some ranks are about to finish the join and others are not. */
__attribute__((no_sanitize("thread"))) static void *die_in_the_join(void *argument) {
    volatile struct plot *plot = argument;
    while (!plot->child || !plot->child->control.has_peer_infos)
        sched_yield();
    for (int turns = plot->victim; turns && !plot->child->control.joined; turns--)
        sched_yield();
    die(plot->self);
    return NULL;
}

static void lose_a_rank_in_the_join(struct rank *self) {
    struct plot plot = *(const struct plot *)self->argument;
    int old_ranks = self->nranks - plot.grows;
    ncclUniqueId id = self->id;
    pthread_t thread;
    plot.self = self;
    if (self->rank < old_ranks)
        assert_ok(ncclCommInitRank(&self->comm, old_ranks, id, self->rank));
    if (plot.grows && !self->rank)
        assert_ok(ncclCommGetUniqueId(self->comm, &id));
    id = share_id(self, 0, id);
    assert_true(self->rank != plot.victim || pthread_create(&thread, NULL, die_in_the_join, &plot) == 0);
    ncclResult_t result =
        plot.grows ? ncclCommGrow(self->comm, self->nranks, &id, self->comm ? -1 : self->rank, &plot.child, NULL)
                   : ncclCommShrink(self->comm, NULL, 0, &plot.child, NULL, NCCL_SHRINK_ABORT);
    if (self->rank == plot.victim)
        pause();
    scene->outcomes[self->rank] = !result;
    scene->arrivals++;
    await_arrivals(self->nranks - 1);
    for (int rank = 0; rank < old_ranks && self->comm; rank++)
        assert_true(rank == plot.victim || scene->outcomes[rank] == !result);
    assert_ok(ncclCommAbort(plot.child));
}

static void a_shrink_or_a_grow_has_one_outcome_on_all_survivors(void **state) {
    for (int round = 0; round < 40; round++) {
        set_scene();
        run_ranks(MOST_RANKS, lose_a_rank_in_the_join, .joins_by_itself = true,
                  .argument = &(struct plot){.victim = round % (MOST_RANKS - 1), .grows = round % 4 == 0});
    }
}

/* Side 0 has the ranks below the argument. */
static void enter_host(struct rank *self) {
    network_pair_enter_as_host(&pair, self->rank >= *(const int *)self->argument);
}

static bool is_in_majority(const struct rank *self) {
    int first_of_side_1 = *(const int *)self->argument;
    return (self->rank < first_of_side_1) == (2 * first_of_side_1 >= self->nranks);
}

static void cut(struct rank *self) {
    meet(self);
    if (self->rank == 0 || self->rank == self->nranks - 1)
        drop_packets(NULL, "");
    meet(self);
}

static void go_on(struct rank *self, ncclComm_t smaller) {
    assert_comm_works(smaller);
    assert_ok(ncclCommDestroy(smaller));
    assert_ok(ncclCommDestroy(self->comm));
    self->comm = NULL;
}

/* The lists come from elsewhere, before any timeout has run out. */
static void exclude_the_other_side(struct rank *self) {
    int border = *(const int *)self->argument, others[MOST_RANKS], count = 0;
    ncclComm_t smaller;
    for (int rank = 0; rank < self->nranks; rank++)
        if ((rank < border) != (self->rank < border))
            others[count++] = rank;
    cut(self);
    ncclResult_t result = ncclCommShrink(self->comm, others, count, &smaller, NULL, NCCL_SHRINK_ABORT);
    assert_error(result, is_in_majority(self) ? ncclSuccess : ncclInvalidUsage, result ? "no majority" : "");
    if (result)
        assert_ok(ncclCommShrink(self->comm, others, count, &smaller, NULL, TUTTI_SHRINK_MINORITY));
    go_on(self, smaller);
}

/* The minority looks only when the link is back, and the majority has left. It then finds all of them gone. */
static void look_after_the_link_is_back(struct rank *self) {
    ncclComm_t smaller;
    cut(self);
    assert_error(await_change(self->comm, ncclSuccess), ncclRemoteError, "went silent");
    if (is_in_majority(self)) {
        assert_ok(shrink_past_the_failed(self->comm, &smaller, 0));
        go_on(self, smaller);
    }
    meet(self);
    if (self->rank == 0 || self->rank == self->nranks - 1)
        pass_packets(NULL);
    meet(self);
    if (self->comm)
        assert_error(shrink_past_the_failed(self->comm, &smaller, 0), ncclInvalidUsage, "no majority");
}

static void run_with_a_cut(int nranks, void (*body)(struct rank *), int first_of_side_1) {
    require_packet_filter();
    setenv("TUTTI_HOST_TIMEOUT", "1", 0);
    pair = network_pair_create();
    run_ranks(nranks, body, .before = enter_host, .argument = &first_of_side_1);
    network_pair_destroy(&pair);
}

static void of_two_halves_only_rank_0s_goes_on_unless_the_other_insists(void **state) {
    run_with_a_cut(4, exclude_the_other_side, 2);
}

static void a_minority_does_not_go_on_even_when_the_link_is_back(void **state) {
    run_with_a_cut(3, look_after_the_link_is_back, 1);
}

/* The majority hears of the cut from elsewhere, and has left before any timeout. The link then comes back. */
static void be_cut_off_briefly(struct rank *self) {
    ncclComm_t smaller;
    cut(self);
    if (self->rank) {
        assert_ok(ncclCommShrink(self->comm, &(int){0}, 1, &smaller, NULL, NCCL_SHRINK_ABORT));
        go_on(self, smaller);
    } else {
        for (int rank = 1; rank < self->nranks; rank++)
            tutti_oob_post(&self->comm->control.oob, rank, TUTTI_HELLO, NULL, 0);
        usleep(500 * 1000);
    }
    meet(self);
    if (self->rank == self->nranks - 1)
        pass_packets(NULL);
    usleep(self->rank ? 0 : 1000 * 1000); /* the majority's sockets are reset before their last words arrive */
    meet(self);
    if (self->rank)
        return;
    pass_packets(NULL);
    while (!self->comm->control.lost[1] || !self->comm->control.lost[2])
        usleep(1000);
    assert_error(shrink_past_the_failed(self->comm, &smaller, 0), ncclInvalidUsage, "TUTTI_SHRINK_MINORITY");
}

static void nor_after_a_cut_that_was_shorter_than_the_timeout(void **state) {
    setenv("TUTTI_HOST_TIMEOUT", "30", 1);
    run_with_a_cut(3, be_cut_off_briefly, 1);
}

/* Ranks 0 and 1 are a majority, but rank 2 went on while they were stopped. */
static void wake_up_too_late(struct rank *self) {
    ncclComm_t smaller;
    scene->pids[self->rank] = getpid();
    meet(self);
    if (self->rank < 2) {
        raise(SIGSTOP);
        assert_error(shrink_past_the_failed(self->comm, &smaller, 0), ncclInvalidUsage, "have gone on without");
        return;
    }
    for (int rank = 0; rank < 2; rank++)
        while (!strstr(read_file(format_text("/proc/%d/stat", scene->pids[rank])), ") T "))
            usleep(1000);
    assert_ok(ncclCommShrink(self->comm, (int[]){0, 1}, 2, &smaller, NULL, NCCL_SHRINK_ABORT));
    go_on(self, smaller);
    for (int rank = 0; rank < 2; rank++)
        kill(scene->pids[rank], SIGCONT);
}

static void ranks_that_were_left_behind_while_stopped_do_not_go_on(void **state) {
    set_scene();
    run_ranks(3, wake_up_too_late);
}

static void shrink_in_the_background(struct rank *self) {
    ncclComm_t smaller;
    ncclCommInitRank(&self->comm, self->nranks, self->id, self->rank);
    assert_ok(await_change(self->comm, ncclInProgress));
    assert_error(ncclCommShrink(self->comm, NULL, 0, &smaller, NULL, NCCL_SHRINK_DEFAULT), ncclInProgress, "");
    while (self->rank && !tutti_health_result(&smaller->health))
        usleep(1000);
    assert_ok(await_change(smaller, ncclInProgress));
    if (self->rank)
        assert_error(await_change(smaller, ncclSuccess), ncclRemoteError, "revoked");
    else
        assert_ok(ncclCommRevoke(smaller, NCCL_REVOKE_DEFAULT));
    meet(self);
    assert_ok(ncclCommDestroy(smaller));
}

static void a_new_communicator_that_has_failed_does_not_look_like_a_failed_shrink(void **state) {
    setenv("NCCL_COMM_BLOCKING", "0", 1);
    run_ranks(2, shrink_in_the_background, .joins_by_itself = true);
}

static void correct_the_list(struct rank *self) {
    ncclComm_t smaller;
    if (self->rank < 2) {
        assert_error(ncclCommShrink(self->comm, (int[]){2, 3}, 1 + self->rank, &smaller, NULL, NCCL_SHRINK_DEFAULT),
                     ncclInvalidUsage, "");
        assert_ok(ncclCommShrink(self->comm, (int[]){2, 3}, 2, &smaller, NULL, NCCL_SHRINK_DEFAULT));
        go_on(self, smaller);
    }
    meet(self);
}

static void a_shrink_can_be_tried_again_after_a_wrong_list(void **state) {
    run_ranks(4, correct_the_list);
}

static void survive_alone(struct rank *self) {
    ncclComm_t smaller;
    if (self->rank < self->nranks - 1)
        die(self);
    assert_ok(shrink_past_the_failed(self->comm, &smaller, 0));
    go_on(self, smaller);
}

static void a_minority_goes_on_if_the_rest_are_known_to_be_dead(void **state) {
    run_ranks(4, survive_alone);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_shrink_or_a_grow_has_one_outcome_on_all_survivors),
        TEST(of_two_halves_only_rank_0s_goes_on_unless_the_other_insists),
        TEST(a_minority_does_not_go_on_even_when_the_link_is_back),
        TEST(nor_after_a_cut_that_was_shorter_than_the_timeout),
        TEST(a_new_communicator_that_has_failed_does_not_look_like_a_failed_shrink),
        TEST(a_shrink_can_be_tried_again_after_a_wrong_list),
        TEST(ranks_that_were_left_behind_while_stopped_do_not_go_on),
        TEST(a_minority_goes_on_if_the_rest_are_known_to_be_dead),
    };
    return RUN_TESTS(tests, argc, argv);
}
