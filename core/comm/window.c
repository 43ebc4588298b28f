#include "core/comm/window.h"

#include "core/comm/resources.h"

struct registration {
    struct tutti_group_task task;
    void *start;
    size_t size;
    uint64_t gpu_address;
    ncclWindow_t *handle;
    struct tutti_window *window;
    struct tutti_window_card *cards; /* these three are by rank */
    struct tutti_window_grant *given, *taken;
};

static void open_window(void *argument) {
    struct registration *own = argument;
    ncclComm_t comm = own->task.comm;
    own->window = tutti_window_open(comm->rma, own->start, own->size, own->gpu_address, &own->cards[comm->rank]);
    const ncclResult_t result = own->window && own->size
                                    ? tutti_comm_register(comm, own->start, own->size, &own->window->registration)
                                    : ncclSuccess;
    if (result)
        tutti_health_escalate(&comm->health, result);
}

static void grant_window(void *argument) {
    const struct registration *own = argument;
    if (!tutti_health_result(&own->task.comm->health))
        tutti_window_grant(own->window, own->cards, own->given);
}

/* A communicator that is ending closes its windows itself. */
static void finish(struct tutti_group_task *task, ncclResult_t *result) {
    const struct registration *own = (struct registration *)task;
    if (!*result && !tutti_health_result(&task->comm->health))
        tutti_window_accept(own->window, own->cards, own->taken);
    if (!*result && !(*result = tutti_health_report(&task->comm->health))) {
        *own->handle = tutti_window_handle(own->window);
    } else if (own->window && tutti_comm_try_keep_open(task->comm)) {
        tutti_window_deregister(task->comm, own->window);
        tutti_comm_allow_close(task->comm);
    }
}

uint32_t tutti_window_number(ncclComm_t comm) {
    tutti_comm_next_sequence(comm);
    return tutti_comm_next_sequence(comm) - 1;
}

ncclResult_t tutti_window_register(struct tutti_group *group, ncclComm_t comm, uint32_t number, void *start,
                                   size_t size, uint64_t gpu_address, ncclWindow_t *handle) {
    const size_t nranks = (size_t)comm->nranks;
    const size_t bytes = nranks * (sizeof(struct tutti_window_card) + 2 * sizeof(struct tutti_window_grant));
    struct registration *own = tutti_group_allocate(group, sizeof *own + bytes);
    if (!own)
        return ncclSystemError;
    *own = (struct registration){{.comm = comm, .finish = finish},  start, size, gpu_address, handle,
                                 .cards = memset(own + 1, 0, bytes)};
    own->given = (struct tutti_window_grant *)(own->cards + nranks);
    own->taken = own->given + nranks;
    const struct tutti_operation exchanges[] = {
        {comm->host,
         {.count = sizeof *own->cards, .collective = TUTTI_ALL_GATHER, .op = TUTTI_WINDOW_MARK, .in_place = true},
         number,
         .input = own->cards + comm->rank,
         .output = own->cards,
         .prepare = open_window,
         .argument = own},
        {comm->host,
         {.count = sizeof *own->given, .collective = TUTTI_ALL_TO_ALL, .op = TUTTI_WINDOW_MARK},
         number + 1,
         .input = own->given,
         .output = own->taken,
         .prepare = grant_window,
         .argument = own}};
    ncclResult_t result = tutti_group_add_task(group, &own->task);
    for (size_t i = 0; i < TUTTI_LENGTH(exchanges) && !result; i++)
        result = tutti_group_add(group, comm, &exchanges[i]);
    return result;
}

/* Peers unmap the buffer when its registration ends, so their kernels must have been shut out by then. */
void tutti_window_deregister(ncclComm_t comm, struct tutti_window *window) {
    void *registration = window->registration;
    tutti_window_close(window);
    if (registration)
        tutti_comm_deregister(comm, registration);
}
