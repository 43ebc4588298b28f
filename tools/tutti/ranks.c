#include "tools/tutti/ranks.h"

#include "core/bootstrap/unique_id.h"
#include "tools/tutti/output.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { MAX_CPUS = 8192 };

struct notice_board {
    char id[TUTTI_ID_TEXT_BYTES]; /* stays empty if the job is called off */
    int start_errors[];
};

struct cpus {
    cpu_set_t sets[MAX_CPUS / CPU_SETSIZE];
};

static int read_allowed_cpus(struct cpus *cpus) {
    return sched_getaffinity(0, sizeof *cpus, cpus->sets) == 0 ? CPU_COUNT_S(sizeof *cpus, cpus->sets) : 0;
}

int count_allowed_cpus(void) {
    struct cpus cpus;
    return read_allowed_cpus(&cpus);
}

static bool bind_to_share(int rank, int nranks) {
    struct cpus cpus;
    int64_t count = read_allowed_cpus(&cpus), position = 0;
    for (int cpu = 0; position < count; cpu++)
        if (CPU_ISSET_S(cpu, sizeof cpus, cpus.sets) && position++ * nranks / count != rank)
            CPU_CLR_S(cpu, sizeof cpus, cpus.sets);
    return count && sched_setaffinity(0, sizeof cpus, cpus.sets) == 0;
}

static bool set_number(const char *name, int value) {
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    return setenv(name, text, 1) == 0;
}

static bool drop_input(void) {
    close(STDIN_FILENO);
    return open("/dev/null", O_RDONLY) == STDIN_FILENO;
}

static _Noreturn void become_rank(const struct ranks *ranks, int rank, int gate) {
    const struct job *job = ranks->job;
    char nothing;
    /* The last resort, for when both of the launcher's processes are killed at once. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    close(ranks->gate);
    if (TEMP_FAILURE_RETRY(read(gate, &nothing, 1)) != 0 || !*ranks->board->id)
        _exit(EXIT_FAILURE);
    if (set_number("TUTTI_RANK", rank) && set_number("TUTTI_NRANKS", job->nranks) &&
        setenv("TUTTI_UNIQUE_ID", ranks->board->id, 1) == 0 && (rank == 0 || drop_input()) &&
        (!job->bind || bind_to_share(rank, job->nranks))) {
        sigprocmask(SIG_SETMASK, &job->signal_mask, NULL);
        execvp(job->command[0], job->command);
    }
    ranks->board->start_errors[rank] = errno;
    _exit(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
}

static size_t board_bytes(const struct job *job) {
    return sizeof(struct notice_board) + (size_t)job->nranks * sizeof(int);
}

bool ranks_fork(struct ranks *ranks, const struct job *job) {
    *ranks = (struct ranks){.job = job, .pids = calloc((size_t)job->nranks, sizeof(pid_t)), .gate = -1};
    ranks->board = mmap(NULL, board_bytes(job), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int gate[2];
    if (!ranks->pids || ranks->board == MAP_FAILED || pipe2(gate, O_CLOEXEC) != 0) {
        complain("cannot prepare for %d ranks: %s", job->nranks, strerror(errno));
        return false;
    }
    ranks->gate = gate[1];
    while (ranks->running < job->nranks) {
        pid_t pid = fork();
        if (pid == 0)
            become_rank(ranks, ranks->running, gate[0]);
        if (pid < 0) {
            complain("cannot make a process for rank %d: %s", ranks->running, strerror(errno));
            break;
        }
        ranks->pids[ranks->running++] = pid;
    }
    close(gate[0]);
    return ranks->running == job->nranks;
}

void ranks_open_gate(struct ranks *ranks, const ncclUniqueId *id) {
    tutti_id_to_text(id, ranks->board->id);
    close(ranks->gate);
    ranks->gate = -1;
}

void ranks_free(struct ranks *ranks) {
    if (ranks->gate >= 0)
        close(ranks->gate);
    if (ranks->board != MAP_FAILED)
        munmap(ranks->board, board_bytes(ranks->job));
    free(ranks->pids);
}

int ranks_forget(struct ranks *ranks, pid_t pid) {
    for (int rank = 0; rank < ranks->job->nranks; rank++) {
        if (ranks->pids[rank] == pid) {
            ranks->pids[rank] = 0;
            ranks->running--;
            return rank;
        }
    }
    return -1;
}

int ranks_start_error(const struct ranks *ranks, int rank) {
    return ranks->board->start_errors[rank];
}
