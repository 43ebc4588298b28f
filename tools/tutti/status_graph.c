#include "tools/tutti/status_graph.h"

struct graph {
    struct diagnosis *diagnosis;
    size_t rank_count, size;
    struct list *out, *in; /* by vertex */
};

static void add_edge(const struct graph *graph, size_t from, size_t to) {
    list_append(&graph->out[from], to);
    list_append(&graph->in[to], from);
}

static struct graph make_graph(struct diagnosis *diagnosis) {
    const size_t rank_count = diagnosis->survey->ranks_count, size = rank_count + diagnosis->calls_count;
    struct graph graph = {diagnosis, rank_count, size, allocate(size, sizeof(struct list)),
                          allocate(size, sizeof(struct list))};
    for (size_t call = 0; call < diagnosis->calls_count; call++) {
        /* A non-blocking init or recovery is meant to go on beside the program's other calls. */
        FOR_EACH_ITEM (rank, &diagnosis->calls[call].waiters)
            if (!diagnosis->calls[call].function || !diagnosis->calls[call].is_queued)
                add_edge(&graph, rank, rank_count + call);
        FOR_EACH_ITEM (rank, &diagnosis->calls[call].awaited)
            add_edge(&graph, rank_count + call, rank);
    }
    return graph;
}

static void free_graph(const struct graph *graph) {
    for (size_t vertex = 0; vertex < graph->size; vertex++) {
        free(graph->out[vertex].items);
        free(graph->in[vertex].items);
    }
    free(graph->out);
    free(graph->in);
}

/* Returns the vertices from which a path leads to one of the targets. */
static struct list find_dependents(const struct graph *graph, const struct list *targets) {
    bool *is_found = allocate(graph->size, sizeof *is_found);
    struct list queue = {0}, found = {0};
    list_extend(&queue, targets);
    FOR_EACH_ITEM (vertex, &queue)
        FOR_EACH_ITEM (waiter, &graph->in[vertex])
            if (!is_found[waiter]) {
                is_found[waiter] = true;
                list_append(&queue, waiter);
                list_append(&found, waiter);
            }
    list_sort(&found);
    free(queue.items);
    free(is_found);
    return found;
}

static struct list only_ranks(const struct graph *graph, struct list vertices) {
    while (vertices.items_count && (size_t)vertices.items[vertices.items_count - 1] >= graph->rank_count)
        vertices.items_count--;
    return vertices;
}

/* ---- Culprits ---- */

static const struct member *find_member(const struct comm *comm, const struct rank *rank) {
    for (size_t i = 0; i < rank->members_count; i++)
        if (rank->members[i]->comm == comm)
            return rank->members[i];
    return NULL;
}

static struct tutti_signature last_call_of(const struct member *member) {
    return member && member->status ? member->status->last_call.signature : (struct tutti_signature){0};
}

static bool owe_the_same(const struct culprits *one, const struct culprits *other) {
    const struct tutti_call_entry waits[] = {find_wait_for(one->call, one->member),
                                             find_wait_for(other->call, other->member)};
    return !tutti_has_peer(one->call->entry.signature.collective) ||
           (waits[0].sends == waits[1].sends && tutti_signatures_match(&waits[0].signature, &waits[1].signature));
}

static bool are_alike(const struct culprits *one, const struct culprits *other) {
    const struct tutti_signature calls[] = {last_call_of(one->member), last_call_of(other->member)};
    return one->presence == other->presence &&
           (one->presence != PRESENT ||
            (one->call == other->call && owe_the_same(one, other) && tutti_signatures_match(calls, calls + 1)));
}

static void add_culprit(const struct graph *graph, const struct rank *rank) {
    struct diagnosis *diagnosis = graph->diagnosis;
    struct culprits model = {.presence = presence_of(rank->process)}, *group = diagnosis->culprits;
    FOR_EACH_ITEM (vertex, &graph->in[rank->index]) {
        const struct blocked_call *call = &diagnosis->calls[vertex - graph->rank_count];
        if (!model.call || call->waiters.items_count > model.call->waiters.items_count)
            model.call = call;
    }
    if (!model.call && model.presence == PRESENT)
        return;
    model.member = model.call ? find_member(model.call->comm, rank) : NULL;
    size_t index = 0;
    while (index < diagnosis->culprits_count && !are_alike(&group[index], &model))
        index++;
    if (index == diagnosis->culprits_count)
        APPEND(diagnosis->culprits) = model;
    list_append(&diagnosis->culprits[index].ranks, rank->index);
}

static int compare_culprits(const void *a, const void *b) {
    const struct culprits *one = a, *other = b;
    const int difference = (int)other->held_up.items_count - (int)one->held_up.items_count;
    return difference ? difference : one->ranks.items[0] - other->ranks.items[0];
}

static void find_culprits(const struct graph *graph) {
    struct diagnosis *diagnosis = graph->diagnosis;
    for (size_t rank = 0; rank < graph->rank_count; rank++)
        if (!graph->out[rank].items_count)
            add_culprit(graph, diagnosis->survey->ranks[rank]);
    for (size_t i = 0; i < diagnosis->culprits_count; i++) {
        struct culprits *culprits = &diagnosis->culprits[i];
        culprits->held_up = only_ranks(graph, find_dependents(graph, &culprits->ranks));
        if (culprits->call)
            list_extend(&culprits->held_up, &culprits->call->waiters);
        list_sort(&culprits->held_up);
    }
    if (diagnosis->culprits_count)
        qsort(diagnosis->culprits, diagnosis->culprits_count, sizeof *diagnosis->culprits, compare_culprits);
}

/* ---- Deadlocks ---- */

static bool is_binding(const struct blocked_call *call) {
    return !call->is_queued && !call->is_any_source;
}

/* Marks the vertices from which a path leads round a cycle of calls that block their programs. */
static void mark_certain(const struct graph *graph, bool *is_stuck) {
    size_t *ways_on = allocate(graph->size, sizeof *ways_on);
    struct list freed = {0};
    for (size_t vertex = 0; vertex < graph->size; vertex++) {
        ways_on[vertex] = graph->out[vertex].items_count;
        is_stuck[vertex] = ways_on[vertex] && (vertex < graph->rank_count ||
                                               is_binding(&graph->diagnosis->calls[vertex - graph->rank_count]));
        if (!is_stuck[vertex])
            list_append(&freed, vertex);
    }
    FOR_EACH_ITEM (vertex, &freed)
        FOR_EACH_ITEM (waiter, &graph->in[vertex])
            if (is_stuck[waiter] && !--ways_on[waiter]) {
                is_stuck[waiter] = false;
                list_append(&freed, waiter);
            }
    free(freed.items);
    free(ways_on);
}

/* Marks the vertices from which no path leads to one that waits for nobody. */
static void mark_hopeless(const struct graph *graph, bool *is_stuck) {
    struct list ends = {0};
    for (size_t vertex = 0; vertex < graph->size; vertex++)
        if (!(is_stuck[vertex] = graph->out[vertex].items_count > 0))
            list_append(&ends, vertex);
    struct list hopeful = find_dependents(graph, &ends);
    FOR_EACH_ITEM (vertex, &hopeful)
        is_stuck[vertex] = false;
    free(hopeful.items);
    free(ends.items);
}

/* Each stuck vertex has an edge to another, so a walk among them meets itself. Returns the cycle's vertices. */
static struct list walk_to_cycle(const struct graph *graph, const bool *is_stuck, size_t vertex) {
    size_t *step_of = allocate(graph->size, sizeof *step_of);
    struct list path = {0}, cycle = {0};
    while (!step_of[vertex]) {
        list_append(&path, vertex);
        step_of[vertex] = path.items_count;
        const int *next = graph->out[vertex].items;
        while (!is_stuck[*next])
            next++;
        vertex = (size_t)*next;
    }
    FOR_EACH_ITEM (visited, &path)
        if (step_of[visited] >= step_of[vertex])
            list_append(&cycle, visited);
    free(path.items);
    free(step_of);
    return cycle;
}

static void add_deadlocks(const struct graph *graph, const bool *is_stuck, bool *is_explained) {
    for (size_t start = 0; start < graph->size; start++) {
        if (!is_stuck[start] || is_explained[start])
            continue;
        struct list cycle = walk_to_cycle(graph, is_stuck, start), dependents = find_dependents(graph, &cycle);
        struct deadlock deadlock = {.held_up = only_ranks(graph, dependents)};
        FOR_EACH_ITEM (vertex, &dependents)
            is_explained[vertex] = true;
        FOR_EACH_ITEM (vertex, &cycle)
            if (vertex >= graph->rank_count)
                list_append(&deadlock.cycle, vertex - graph->rank_count);
        APPEND(graph->diagnosis->deadlocks) = deadlock;
        free(cycle.items);
    }
}

/* A cycle with a queued call may yet be broken by its program, so it counts only if nothing else explains the wait. */
static void find_deadlocks(const struct graph *graph) {
    bool *is_stuck = allocate(graph->size, sizeof(bool)), *is_explained = allocate(graph->size, sizeof(bool));
    mark_certain(graph, is_stuck);
    add_deadlocks(graph, is_stuck, is_explained);
    mark_hopeless(graph, is_stuck);
    add_deadlocks(graph, is_stuck, is_explained);
    free(is_stuck);
    free(is_explained);
}

/* ---- All together ---- */

static void list_failures(struct diagnosis *diagnosis, const struct comm *comm) {
    FOR_EACH_MEMBER (member, comm) {
        if (!member->status || !member->status->has_failed)
            continue;
        size_t index = 0;
        while (index < diagnosis->failures_count &&
               strcmp(diagnosis->failures[index].message, member->status->failure) != 0)
            index++;
        if (index == diagnosis->failures_count)
            APPEND(diagnosis->failures) = (struct failure){.message = member->status->failure};
        list_append(&diagnosis->failures[index].ranks, member->rank->index);
    }
}

struct diagnosis diagnose(const struct survey *survey) {
    struct diagnosis diagnosis = {.survey = survey};
    for (size_t i = 0; i < survey->comms_count; i++) {
        list_blocked_calls(&diagnosis, survey->comms[i]);
        list_failures(&diagnosis, survey->comms[i]);
    }
    for (size_t i = 0; i < diagnosis.failures_count; i++)
        list_sort(&diagnosis.failures[i].ranks);
    struct graph graph = make_graph(&diagnosis);
    find_culprits(&graph);
    find_deadlocks(&graph);
    free_graph(&graph);
    return diagnosis;
}

void diagnosis_free(struct diagnosis *diagnosis) {
    for (size_t i = 0; i < diagnosis->calls_count; i++) {
        free(diagnosis->calls[i].waiters.items);
        free(diagnosis->calls[i].awaited.items);
        free(diagnosis->calls[i].absent.items);
    }
    for (size_t i = 0; i < diagnosis->culprits_count; i++) {
        free(diagnosis->culprits[i].ranks.items);
        free(diagnosis->culprits[i].held_up.items);
    }
    for (size_t i = 0; i < diagnosis->deadlocks_count; i++) {
        free(diagnosis->deadlocks[i].cycle.items);
        free(diagnosis->deadlocks[i].held_up.items);
    }
    for (size_t i = 0; i < diagnosis->failures_count; i++)
        free(diagnosis->failures[i].ranks.items);
    free(diagnosis->calls);
    free(diagnosis->culprits);
    free(diagnosis->deadlocks);
    free(diagnosis->failures);
}
