#include "core/comm/suspend.h"

#include "core/sched/scheduler.h"

/* This holds a group's calls on one communicator, which suspend and resume it in turn. */
struct suspension {
    struct tutti_group_task task;
    struct suspension *next; /* of the group */
    bool is_first;
    int calls;
    uint8_t *results; /* by rank, of the last meeting */

    pthread_t thread;
    bool has_thread;
    ncclResult_t result;
    char reason[TUTTI_MESSAGE_BYTES];
};

static const char *name_call(bool suspends) {
    return suspends ? "ncclCommSuspend" : "ncclCommResume";
}

/* A barrier. It returns the rank's own result if that is an error, and otherwise the first error of another rank. */
static ncclResult_t meet(const struct suspension *suspension, bool suspends, ncclResult_t own) {
    ncclComm_t comm = suspension->task.comm;
    uint8_t *results = suspension->results;
    struct tutti_operation operation = {.backend = comm->host,
                                        .call = {.count = 1,
                                                 .collective = TUTTI_ALL_GATHER,
                                                 .op = suspends ? TUTTI_SUSPEND_MARK : TUTTI_RESUME_MARK,
                                                 .in_place = true},
                                        .sequence = tutti_comm_next_sequence(comm),
                                        .input = &results[comm->rank],
                                        .output = results};
    struct tutti_batch batch = {.operations = TAILQ_HEAD_INITIALIZER(batch.operations)};
    TAILQ_INSERT_TAIL(&batch.operations, &operation, in_batch);
    results[comm->rank] = (uint8_t)own;
    ncclResult_t result = tutti_health_report(&comm->health);
    if (result || (result = tutti_batch_run(&batch)) || (result = own))
        return result;
    for (int rank = 0; rank < comm->nranks; rank++)
        if (results[rank])
            return TUTTI_FAIL(ncclRemoteError, "%s failed on %s, so the communicator stays %s", name_call(suspends),
                              tutti_oob_name(&comm->control.oob, rank).text, suspends ? "active" : "suspended");
    return ncclSuccess;
}

static ncclResult_t take_step(ncclComm_t comm, enum tutti_suspend_step step) {
    return TUTTI_ON_GPU(comm, take_suspend_step, step);
}

/* There is no way back from such a step, so its failure ends the communicator. */
static ncclResult_t take_final_step(const struct suspension *suspension, bool suspends, enum tutti_suspend_step step) {
    ncclComm_t comm = suspension->task.comm;
    ncclResult_t result = take_step(comm, step);
    if (result)
        tutti_health_escalate(&comm->health, result);
    return meet(suspension, suspends, result);
}

/* Memory is free only once no peer maps it. The last meeting keeps a rank from launching a kernel that waits for
 * another, while that one still waits for a GPU that they share. */
static ncclResult_t give_back(const struct suspension *suspension, bool suspends) {
    ncclComm_t comm = suspension->task.comm;
    ncclResult_t result = take_final_step(suspension, suspends, TUTTI_DETACH);
    if (result || (result = comm->host->table->take_suspend_step(comm->host, TUTTI_RELEASE)))
        return result;
    return take_final_step(suspension, suspends, TUTTI_RELEASE);
}

/* The first meeting shows that all ranks have launched their work, which can then end. */
static ncclResult_t suspend(const struct suspension *suspension) {
    ncclComm_t comm = suspension->task.comm;
    ncclResult_t result = meet(suspension, true, ncclSuccess);
    if (result || (result = meet(suspension, true, take_step(comm, TUTTI_QUIESCE))))
        return result;
    if ((result = meet(suspension, true, take_step(comm, TUTTI_CHECK_MESSAGES)))) {
        take_step(comm, TUTTI_CARRY_ON);
        return result;
    }
    return give_back(suspension, true);
}

/* If one rank gets no memory, all give theirs back, and the program may try again. */
static ncclResult_t resume(const struct suspension *suspension) {
    ncclComm_t comm = suspension->task.comm;
    char reason[TUTTI_MESSAGE_BYTES];
    ncclResult_t result = meet(suspension, false, ncclSuccess);
    if (result)
        return result;
    const ncclResult_t refusal = meet(suspension, false, take_step(comm, TUTTI_RESTORE));
    if (!refusal)
        return take_final_step(suspension, false, TUTTI_RESTART);
    snprintf(reason, sizeof reason, "%s", tutti_last_error());
    if ((result = tutti_health_report(&comm->health)) || (result = give_back(suspension, false)))
        return result;
    tutti_set_last_error(reason);
    return refusal;
}

static void *run(void *argument) {
    struct suspension *suspension = argument;
    ncclComm_t comm = suspension->task.comm;
    ncclResult_t result = tutti_context_acquire(&comm->context);
    if (!result) {
        for (int call = 0; call < suspension->calls && !result; call++)
            if (!(result = (comm->suspended ? resume : suspend)(suspension)))
                comm->suspended = !comm->suspended;
        tutti_context_release(&comm->context);
    }
    suspension->result = result;
    snprintf(suspension->reason, sizeof suspension->reason, "%s", tutti_last_error());
    return NULL;
}

/* One thread may hold several of the ranks, which wait for each other. So the group's first task runs all the
 * suspensions at once, each but the last on a thread of its own. */
static void finish(struct tutti_group_task *task, ncclResult_t *result) {
    struct suspension *first = (struct suspension *)task;
    if (*result || !first->is_first)
        return;
    for (struct suspension *one = first; one && !*result; one = one->next) {
        if (one->next)
            one->has_thread = !(*result = tutti_thread_start(&one->thread, "tutti-suspend", run, one));
        else
            run(one);
    }
    for (struct suspension *one = first; one && *result; one = one->next)
        tutti_health_escalate(&one->task.comm->health, *result);
    for (struct suspension *one = first; one; one = one->next) {
        if (one->has_thread)
            pthread_join(one->thread, NULL);
        /* A rank's own error says more than the news of it. */
        if (one->result && (!*result || (*result == ncclRemoteError && one->result != ncclRemoteError))) {
            *result = one->result;
            tutti_set_last_error(one->reason);
        }
    }
}

ncclResult_t tutti_suspension_add(struct tutti_group *group, ncclComm_t comm, bool suspends) {
    struct suspension *last = NULL, *own = NULL;
    TUTTI_FOR_EACH (task, &group->tasks, node) {
        if (task->finish == finish)
            last = (struct suspension *)task;
        if (task->finish == finish && task->comm == comm)
            own = last;
    }
    if (suspends == (comm->suspended != (own && own->calls % 2)))
        return TUTTI_FAIL(ncclInvalidUsage, "%s: the communicator is %s", name_call(suspends),
                          suspends ? "suspended already" : "not suspended");
    if (own) {
        own->calls++;
        return ncclSuccess;
    }
    if (!(own = tutti_group_allocate(group, sizeof *own + (size_t)comm->nranks)))
        return ncclSystemError;
    *own = (struct suspension){{.comm = comm, .acquires = true, .finish = finish},
                               .is_first = !last,
                               .calls = 1,
                               .results = (uint8_t *)(own + 1)};
    ncclResult_t result = tutti_group_add_task(group, &own->task);
    if (!result && last)
        last->next = own;
    return result;
}
