/* Asks all processes at once, so that those which do not answer cost one wait together. */
#include "tools/tutti/status_survey.h"

#include "plugins/common/descriptor.h"
#include "tools/tutti/output.h"

#include <errno.h>
#include <search.h>
#include <sys/resource.h>

/* A connection's rank is its process's index, or this. */
enum { TO_A_ROOT = TUTTI_NO_RANK };

/* Both trees hold structs that start with their key. */
static int compare_keys(const void *a, const void *b) {
    return memcmp(a, b, sizeof(uint64_t));
}

static void *look_up(void *const *tree, uint64_t key) {
    void **found = tfind(&key, tree, compare_keys);
    return found ? *found : NULL;
}

static void *enter(void **tree, void *item) {
    if (!tsearch(item, tree, compare_keys))
        exit_out_of_memory();
    return item;
}

struct comm *find_comm(const struct survey *survey, uint64_t id) {
    return look_up(&survey->comm_tree, id);
}

struct process *survey_add_card(struct survey *survey, const struct tutti_card *card, bool is_from_this_host) {
    struct process *process = look_up(&survey->process_tree, card->process);
    if (!process) {
        process = APPEND(survey->processes) = allocate(1, sizeof *process);
        process->card = *card;
        process->card.host[sizeof card->host - 1] = '\0';
        enter(&survey->process_tree, process);
    }
    if (is_from_this_host || !tutti_address_is_loopback(&card->address))
        APPEND(process->contacts) = *card;
    return process;
}

struct process *find_job(struct process *process) {
    for (; process->same_job; process = process->same_job)
        if (process->same_job->same_job)
            process->same_job = process->same_job->same_job;
    return process;
}

void unite_jobs(struct process *one, struct process *other) {
    if (find_job(one) != find_job(other))
        find_job(other)->same_job = find_job(one);
}

enum presence presence_of(const struct process *process) {
    return process->status        ? PRESENT
           : process->is_stopped  ? STOPPED
           : process->connection  ? (process->connection->is_connected ? SILENT : UNREACHABLE)
           : process->was_refused ? GONE
                                  : UNREACHABLE;
}

static void note_error(struct survey *survey, struct process *process, int error) {
    if (error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS)
        survey->error = error;
    else if (process)
        process->was_refused |= error == ECONNREFUSED || error == ECONNRESET || error == EPIPE || error == EPROTO;
}

static struct tutti_oob_connection *connect_to(struct survey *survey, const struct tutti_card *card, int index) {
    const struct tutti_contact contact = tutti_card_contact(card);
    struct tutti_oob_connection *connection = tutti_loop_connect(&survey->loop, &contact, index);
    if (!connection)
        note_error(survey, index == TO_A_ROOT ? NULL : survey->processes[index], errno);
    return connection;
}

static void ask_process(struct survey *survey, size_t index) {
    struct process *process = survey->processes[index];
    while (!process->connection && process->contacts_count)
        process->connection = connect_to(survey, &process->contacts[--process->contacts_count], (int)index);
    if (process->connection) {
        process->questions++;
        tutti_loop_send(process->connection, TUTTI_SHOW_STATUS, NULL, 0);
    }
}

static void add_member(struct survey *survey, struct process *informant, struct member *member,
                       const struct tutti_card *card) {
    if (!card->process)
        return;
    member->job_rank = card->job_rank;
    if (member->process && member->process->card.process == card->process)
        return;
    member->process = survey_add_card(survey, card, informant->local_pid);
    member->process->is_wanted = true;
    unite_jobs(informant, member->process);
}

/* Only a communicator's root knows who has come to its init. */
static void ask_root(struct survey *survey, struct process *process, size_t index, struct comm *comm,
                     const struct tutti_card *root) {
    const size_t hash = tutti_hash(root->key, &root->address, sizeof root->address) >> 34;
    if (list_has(&comm->asked_roots, hash) || (!process->local_pid && tutti_address_is_loopback(&root->address)))
        return;
    list_append(&comm->asked_roots, hash);
    list_sort(&comm->asked_roots);
    struct tutti_oob_connection *connection = connect_to(survey, root, TO_A_ROOT);
    if (connection) {
        connection->request[0] = (uint32_t)index;
        survey->root_questions++;
        tutti_loop_send(connection, TUTTI_SHOW_CARDS, &comm->id, sizeof comm->id);
    }
}

static bool is_sound(struct tutti_comm_status *status) {
    status->name.origin[sizeof status->name.origin - 1] = status->name.given[sizeof status->name.given - 1] = '\0';
    status->failure[sizeof status->failure - 1] = status->rpc_wait.function[sizeof status->rpc_wait.function - 1] =
        '\0';
    bool are_ranks = status->rpc_wait.first >= 0 && status->rpc_wait.end <= status->nranks;
    TUTTI_FOR_EACH_WAIT (wait, status)
        are_ranks &= wait->peer >= 0 && wait->peer < status->nranks;
    return are_ranks && status->nranks <= TUTTI_MAX_RANKS && status->rank >= 0 && status->rank < status->nranks;
}

static void take_comm(struct survey *survey, size_t index, const struct tutti_comm_status *status) {
    struct process *process = survey->processes[index];
    struct comm *comm = find_comm(survey, status->comm);
    if (!comm) {
        comm = APPEND(survey->comms) = allocate(1, sizeof *comm);
        *comm = (struct comm){status->comm, status->nranks,
                              .members = allocate((size_t)status->nranks, sizeof *comm->members)};
        comm->informant = process;
        comm->lacks_root = !status->has_joined;
        FOR_EACH_MEMBER (member, comm)
            member->comm = comm;
        enter(&survey->comm_tree, comm);
    }
    if (status->rank >= comm->nranks)
        return;
    unite_jobs(comm->informant, process);
    add_member(survey, process, &comm->members[status->rank], &status->own);
    if (status->root.address.family) {
        ask_root(survey, process, index, comm, &status->root);
    } else if (!comm->has_cards) {
        comm->has_cards = true;
        process->questions++;
        tutti_loop_send(process->connection, TUTTI_SHOW_CARDS, &comm->id, sizeof comm->id);
    }
}

static bool take_status(struct survey *survey, size_t index, const void *payload, size_t size) {
    struct process *process = survey->processes[index];
    struct tutti_process_status *status = memcpy(allocate(size, 1), payload, size);
    bool is_whole =
        size >= sizeof *status && size - sizeof *status == (size_t)status->comm_count * sizeof *status->comms;
    for (int i = 0; is_whole && i < status->comm_count; i++)
        is_whole = is_sound(&status->comms[i]);
    if (!is_whole) {
        free(status);
        return false;
    }
    free(process->status);
    process->status = status;
    process->is_stopped = false;
    for (int i = 0; i < status->comm_count; i++)
        take_comm(survey, index, &status->comms[i]);
    return true;
}

static bool take_cards(struct survey *survey, struct process *informant, const struct tutti_cards *cards, size_t size) {
    struct comm *comm = size >= sizeof *cards ? find_comm(survey, cards->comm) : NULL;
    if (!comm || cards->first_rank < 0 || cards->count > comm->nranks - cards->first_rank ||
        size - sizeof *cards != (size_t)cards->count * sizeof *cards->list)
        return false;
    comm->has_cards = cards->count == comm->nranks && !comm->asked_roots.items_count;
    comm->lacks_root &= cards->count != comm->nranks;
    for (int i = 0; i < cards->count; i++)
        add_member(survey, informant, &comm->members[cards->first_rank + i], &cards->list[i]);
    return true;
}

static void on_closed(void *owner, struct tutti_oob_connection *connection, int error) {
    struct survey *survey = owner;
    if (connection->rank == TO_A_ROOT) {
        survey->root_questions--;
        return;
    }
    struct process *process = survey->processes[connection->rank];
    note_error(survey, process, error);
    for (int i = 0; process->questions && process->status && i < process->status->comm_count; i++) {
        struct comm *comm = find_comm(survey, process->status->comms[i].comm);
        comm->has_cards = false; /* another rank must be asked */
    }
    process->connection = NULL;
    process->questions = 0;
    process->is_stopped = process->is_overdue = false;
}

static void on_message(void *owner, struct tutti_oob_connection *from, uint32_t type, const void *payload,
                       size_t size) {
    struct survey *survey = owner;
    const size_t index = from->rank == TO_A_ROOT ? from->request[0] : (size_t)from->rank;
    if (type != TUTTI_CARDS && (type != TUTTI_STATUS || from->rank == TO_A_ROOT))
        return;
    bool is_good = type == TUTTI_CARDS ? take_cards(survey, survey->processes[index], payload, size)
                                       : take_status(survey, index, payload, size);
    if (is_good && from->rank != TO_A_ROOT) {
        survey->processes[index]->questions--;
        survey->processes[index]->is_overdue = false;
    } else {
        tutti_loop_cut(from);
        on_closed(survey, from, EBADMSG);
    }
}

/* Returns true if an answer is worth waiting for. */
static bool ask_the_rest(struct survey *survey) {
    bool waits = survey->root_questions > 0;
    for (size_t i = 0; i < survey->processes_count; i++) {
        const struct process *process = survey->processes[i];
        if (process->is_wanted && !process->status && !process->questions)
            ask_process(survey, i);
        waits |= process->questions && !process->is_stopped && !process->is_overdue;
    }
    return waits;
}

bool survey_ask(struct survey *survey, int64_t patience) {
    const int64_t start = tutti_real_time(), glance = 20 * TUTTI_MILLISECOND;
    bool has_glanced = false;
    for (size_t i = 0; i < survey->processes_count; i++) {
        free(survey->processes[i]->status);
        survey->processes[i]->status = NULL;
    }
    for (size_t i = 0; i < survey->comms_count; i++)
        survey->comms[i]->asked_roots.items_count = 0;
    do {
        const bool waits = ask_the_rest(survey);
        if (tutti_loop_poll(&survey->loop, waits ? tutti_now() + glance : 0))
            return !library_error();
        if (has_glanced || tutti_real_time() < start + glance)
            continue;
        has_glanced = true;
        for (size_t i = 0; i < survey->processes_count; i++)
            if (survey->processes[i]->local_pid && !survey->processes[i]->status)
                survey->processes[i]->is_stopped = tutti_process_stat(survey->processes[i]->local_pid).state == 'T';
    } while (!survey->error && ask_the_rest(survey) && tutti_real_time() < start + patience);
    for (size_t i = 0; i < survey->processes_count; i++)
        survey->processes[i]->is_overdue = survey->processes[i]->questions > 0;
    TUTTI_FOR_EACH (connection, &survey->loop.connections, node)
        if (connection->rank == TO_A_ROOT)
            tutti_loop_cut(connection);
    survey->root_questions = 0;
    if (survey->error)
        complain("cannot ask the ranks: %s", tutti_errno_text(survey->error));
    list_ranks(survey);
    return !survey->error;
}

/* It keeps a connection to each process. */
bool survey_open(struct survey *survey) {
    static const struct tutti_loop_handler handler = {on_message, on_closed};
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    *survey = (struct survey){0};
    return !tutti_loop_open(&survey->loop, NULL, TUTTI_RPC_CLIENT, &handler, survey) || !library_error();
}

static void free_process(void *item) {
    struct process *process = item;
    for (size_t i = 0; i < process->ranks_count; i++) {
        free(process->ranks[i]->members);
        free(process->ranks[i]);
    }
    free(process->ranks);
    free(process->contacts);
    free(process->status);
    free(process);
}

static void free_comm(void *item) {
    struct comm *comm = item;
    free(comm->asked_roots.items);
    free(comm->members);
    free(comm);
}

void survey_close(struct survey *survey) {
    TUTTI_FOR_EACH (connection, &survey->loop.connections, node)
        tutti_loop_cut(connection);
    tutti_loop_close(&survey->loop);
    tdestroy(survey->process_tree, free_process);
    tdestroy(survey->comm_tree, free_comm);
    free(survey->processes);
    free(survey->comms);
    free(survey->ranks);
}
