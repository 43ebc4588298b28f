#include "tests/support/job.h"

#include "tests/support/forked.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MAX_RANKS = 256, POLL_MICROSECONDS = 200 };

struct board {
    struct job job;
    atomic_int arrivals, expected_deaths;
    ncclUniqueId id;
};

void meet(struct rank *self) {
    int goal = (self->board->arrivals++ / self->nranks + 1) * self->nranks;
    while (self->board->arrivals < goal)
        usleep(POLL_MICROSECONDS);
}

ncclUniqueId share_id(struct rank *self, int owner, ncclUniqueId id) {
    if (self->rank == owner)
        self->board->id = id;
    meet(self);
    id = self->board->id;
    meet(self);
    return id;
}

ncclUniqueId share_new_id(struct rank *self, int maker) {
    ncclUniqueId id = {{0}};
    if (self->rank == maker)
        assert_ok(ncclGetUniqueId(&id));
    return share_id(self, maker, id);
}

void allow_pulls(struct rank *self) {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
}

void expect_death(struct rank *self) {
    self->board->expected_deaths++;
}

void die(struct rank *self) {
    expect_death(self);
    raise(SIGKILL);
}

static void play(void *argument) {
    struct rank *self = argument;
    const struct job *job = &self->board->job;
    if (job->before)
        job->before(self);
    if (!job->makes_no_id)
        self->id = share_new_id(self, 0);
    if (!job->joins_by_itself) {
        assert_ok(ncclCommInitRank(&self->comm, self->nranks, self->id, self->rank));
        meet(self); /* or a failure that the body brings about could end a slower rank's init */
    }
    job->body(self);
    assert_ok(ncclCommDestroy(self->comm));
}

static void *play_in_thread(void *argument) {
    play(argument);
    return NULL;
}

static void play_all_in_threads(void *argument) {
    struct rank *ranks = argument;
    pthread_t threads[MAX_RANKS];
    int count = ranks->nranks;
    for (int i = 0; i < count; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, play_in_thread, &ranks[i]), 0);
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

/* In the order in which they end, so that the first failure is the one shown. */
static char *finish_children(struct board *board, pid_t *children, int count) {
    char *messages = "";
    for (int i = 0; count; i = count ? (i + 1) % count : 0) {
        siginfo_t ended = {0};
        assert_int_equal(waitid(P_PID, (id_t)children[i], &ended, WEXITED | WNOWAIT | WNOHANG), 0);
        if (!ended.si_pid) {
            usleep(5 * POLL_MICROSECONDS);
            continue;
        }
        if (ended.si_code == CLD_KILLED && ended.si_status == SIGKILL && board->expected_deaths-- > 0)
            waitpid(ended.si_pid, NULL, 0);
        else
            messages = format_text("%s%s", messages, finish_child(ended.si_pid));
        children[i] = children[--count];
    }
    return messages;
}

char *run_job(struct job job) {
    struct rank ranks[MAX_RANKS];
    pid_t children[MAX_RANKS] = {0};
    struct board *board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(board != MAP_FAILED && job.nranks <= MAX_RANKS);
    board->job = job;
    for (int rank = 0; rank < job.nranks; rank++)
        ranks[rank] = (struct rank){.rank = rank, .nranks = job.nranks, .argument = job.argument, .board = board};
    int processes = job.threads ? 1 : job.nranks;
    for (int i = 0; i < processes; i++)
        children[i] = start_child(job.threads ? play_all_in_threads : play, &ranks[i]);
    char *messages = finish_children(board, children, processes);
    munmap(board, sizeof *board);
    return messages;
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

char *on_both_transports(int nranks, void (*body)(struct rank *), const void *argument) {
    unsetenv("NCCL_SHM_DISABLE");
    const char *first = run_ranks(nranks, body, .argument = argument);
    setenv("NCCL_SHM_DISABLE", "1", 1);
    return format_text("%s%s", first, run_ranks(nranks, body, .argument = argument));
}

void check_result(ncclResult_t result, ncclResult_t wanted, const char *text, const char *file, int line) {
    if (result != wanted) {
        fprintf(stderr, "%s:%d: result %d, not %d. Last error: %s\n", file, line, (int)result, (int)wanted,
                ncclGetLastError(NULL));
        _fail(file, line);
    }
    if (*text)
        check_contains(ncclGetLastError(NULL), text, true, file, line);
}

ncclResult_t await_change(ncclComm_t comm, ncclResult_t state) {
    for (ncclResult_t now = state;; usleep(POLL_MICROSECONDS)) {
        assert_ok(ncclCommGetAsyncError(comm, &now));
        if (now != state)
            return now;
    }
}

ncclResult_t await_result(ncclComm_t comm, ncclResult_t result) {
    return result == ncclInProgress ? await_change(comm, ncclInProgress) : result;
}

void assert_comm_works(ncclComm_t comm) {
    int rank = -1, nranks = 0, sum = 0;
    assert_ok(ncclCommUserRank(comm, &rank));
    assert_ok(ncclCommCount(comm, &nranks));
    const int own = rank + 1;
    assert_ok(await_result(comm, ncclAllReduce(&own, &sum, 1, ncclInt32, ncclSum, comm, NULL)));
    assert_int_equal(sum, nranks * (nranks + 1) / 2);
}
