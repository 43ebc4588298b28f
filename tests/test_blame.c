/* A rank that left because it heard of a death is not named in place of the dead one. */
#include "core/comm/comm.h"
#include "tests/support/job.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_RANKS = 8, LARGE = 1 << 20, ATTEMPTS = 5 };

/* Shared by all processes. */
static struct scene { atomic_int pids[MOST_RANKS], departures; } * scene;

static void set_scene(void) {
    scene = mmap(NULL, sizeof *scene, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(scene != MAP_FAILED);
}

static void stop(struct rank *self) {
    scene->pids[self->rank] = getpid();
    raise(SIGSTOP);
}

static void await_stop(int rank) {
    while (!scene->pids[rank] || !strstr(read_file(format_text("/proc/%d/stat", scene->pids[rank])), ") T "))
        usleep(1000);
}

static void depart(struct rank *self) {
    assert_ok(ncclCommAbort(self->comm));
    self->comm = NULL;
    scene->departures++;
}

__attribute__((no_sanitize("thread"))) static void await_place(ncclComm_t comm) {
    while (!*(volatile bool *)&comm->control.join.placed)
        usleep(1000);
}

/* Ranks 1 and 2 are stopped once they have checked in. Rank 1 is killed, and rank 2 goes on when rank 0 has left. */
static void sleep_through_a_failed_init(struct rank *self) {
    if (self->rank == 0) {
        await_stop(1);
        await_stop(2);
    }
    assert_error(ncclCommInitRank(&self->comm, self->nranks, self->id, self->rank), ncclInProgress, "");
    if (self->rank == 0) {
        while (!self->comm->control.has_peer_infos)
            usleep(1000);
        expect_death(self);
        kill(scene->pids[1], SIGKILL);
    } else {
        await_place(self->comm);
        stop(self);
    }
    assert_error(await_change(self->comm, ncclInProgress), ncclRemoteError, "rank 1 (");
    depart(self);
    kill(scene->pids[2], SIGCONT);
}

static void a_rank_that_is_slow_in_init_is_told_who_died(void **state) {
    set_scene();
    setenv("NCCL_COMM_BLOCKING", "0", 1);
    run_ranks(3, sleep_through_a_failed_init, .joins_by_itself = true);
}

static const int neighbours_of_0[] = {1, 2, 4, 6, 7};

static void *continue_neighbours_soon(void *unused) {
    usleep(30 * 1000);
    for (size_t i = 0; i < TUTTI_LENGTH(neighbours_of_0); i++)
        kill(scene->pids[neighbours_of_0[i]], SIGCONT);
    return NULL;
}

/* Rank 5 dies and rank 3 leaves. Rank 0 finds rank 3 gone while all who could tell it why are stopped. */
static void call_a_bystander(struct rank *self) {
    static int buffer[LARGE];
    pthread_t thread;
    usleep(self->rank == 1 ? 0 : 50 * 1000); /* the first to come is a parent in the tree of peer infos */
    assert_ok(ncclCommInitRank(&self->comm, self->nranks, self->id, self->rank));
    meet(self);
    if (self->rank == 5) {
        for (size_t i = 0; i < TUTTI_LENGTH(neighbours_of_0); i++)
            await_stop(neighbours_of_0[i]);
        die(self);
    } else if (self->rank == 0) {
        while (!scene->departures)
            usleep(1000);
        assert_int_equal(pthread_create(&thread, NULL, continue_neighbours_soon, NULL), 0);
        assert_error(ncclSend(buffer, LARGE, ncclInt32, 3, self->comm, NULL), ncclRemoteError, "");
        pthread_join(thread, NULL);
        return;
    } else if (self->rank != 3) {
        stop(self);
    }
    await_change(self->comm, ncclSuccess);
    depart(self);
}

/* On a busy machine the news may take longer than a rank waits for it. */
static void news_of_a_death_may_come_a_moment_after_a_refusal(void **state) {
    const char *log;
    int attempts = 0;
    do {
        set_scene();
        log = run_ranks(MOST_RANKS, call_a_bystander, .joins_by_itself = true);
    } while (strstr(log, "destroyed its communicator") && ++attempts < ATTEMPTS);
    assert_lacks(log, "destroyed its communicator");
    assert_contains(log, "rank 5 (");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_rank_that_is_slow_in_init_is_told_who_died),
        TEST(news_of_a_death_may_come_a_moment_after_a_refusal),
    };
    return RUN_TESTS(tests, argc, argv);
}
