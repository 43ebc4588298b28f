#include "core/ras/ras.h"

#include "core/util/backoff.h"

/* Each waiting reader takes a descriptor, and all ranks may be waiting for one value. */
enum { MOST_WAITING = 32 };

struct tutti_kvs_entry {
    TAILQ_ENTRY(tutti_kvs_entry) node;
    struct tutti_key key;
    int readers;
    size_t size, generation_count;
    uint32_t generations[]; /* and then the value */
};

static ncclResult_t put(ncclComm_t comm, struct tutti_key key, const uint32_t *generations, const void *value,
                        size_t size) {
    struct tutti_kvs *kvs = &tutti_ras_of(comm)->kvs;
    size_t count = generations ? (size_t)comm->nranks : 0;
    struct tutti_kvs_entry *entry = malloc(sizeof *entry + count * sizeof *generations + size);
    if (!entry)
        return TUTTI_OUT_OF_MEMORY("the key-value store");
    *entry = (struct tutti_kvs_entry){.key = key, .size = size, .generation_count = count};
    if (generations)
        memcpy(entry->generations, generations, count * sizeof *generations);
    if (size)
        memcpy(entry->generations + count, value, size);
    pthread_mutex_lock(&kvs->lock);
    TAILQ_INSERT_HEAD(&kvs->entries, entry, node);
    pthread_mutex_unlock(&kvs->lock);
    tutti_doorbell_ring(comm->control.oob.loop.doorbell);
    return ncclSuccess;
}

ncclResult_t tutti_kvs_put(ncclComm_t comm, struct tutti_key key, const void *value, size_t size) {
    return put(comm, key, NULL, value, size);
}

ncclResult_t tutti_kvs_put_for_each(ncclComm_t comm, enum tutti_key_kind kind, const uint32_t *generations,
                                    const void *value, size_t size) {
    return put(comm, (struct tutti_key){.kind = kind}, generations, value, size);
}

void tutti_kvs_withhold(ncclComm_t comm, struct tutti_key key) {
    struct tutti_kvs *kvs = &tutti_ras_of(comm)->kvs;
    pthread_mutex_lock(&kvs->lock);
    kvs->has_withheld = true;
    kvs->withheld = key;
    pthread_mutex_unlock(&kvs->lock);
    tutti_doorbell_ring(comm->control.oob.loop.doorbell);
}

static bool has_key(const struct tutti_kvs_entry *entry, struct tutti_key key) {
    if (entry->generation_count)
        return (size_t)key.subject < entry->generation_count && entry->generations[key.subject] == key.generation;
    return entry->key.generation == key.generation &&
           (entry->key.subject == key.subject || entry->key.subject == TUTTI_ANY_SUBJECT);
}

static struct tutti_kvs_entry *find(const struct tutti_kvs *kvs, struct tutti_key key) {
    TUTTI_FOR_EACH (entry, &kvs->entries, node)
        if (entry->key.kind == key.kind && has_key(entry, key))
            return entry;
    return NULL;
}

void tutti_kvs_await_readers(ncclComm_t comm, struct tutti_key key, int readers) {
    struct tutti_kvs *kvs = &tutti_ras_of(comm)->kvs;
    struct tutti_backoff backoff = {0};
    int count;
    do {
        pthread_mutex_lock(&kvs->lock);
        const struct tutti_kvs_entry *entry = find(kvs, key);
        count = entry ? entry->readers : 0;
        pthread_mutex_unlock(&kvs->lock);
    } while (count < readers && !comm->context.ended && !comm->control.lost[comm->rank] &&
             tutti_backoff_wait(&backoff, true) < TUTTI_SECOND);
}

static bool on_get(void *comm, struct tutti_oob_connection *from, const void *key, size_t size) {
    _Static_assert(sizeof(struct tutti_key) <= sizeof from->request, "a key must fit");
    memcpy(from->request, key, sizeof(struct tutti_key));
    return from->awaits_reply = true;
}

/* The reply is the value that was put. */
static bool on_put(void *comm, struct tutti_oob_connection *from, const void *payload, size_t size) {
    const struct tutti_kvs_put *request = payload;
    return on_get(comm, from, &request->key, sizeof request->key) &&
           !tutti_kvs_put(comm, request->key, &request->value, sizeof request->value);
}

static int64_t answer_readers(void *owner) {
    ncclComm_t comm = owner;
    struct tutti_kvs *kvs = &tutti_ras_of(comm)->kvs;
    int waiting = 0;
    pthread_mutex_lock(&kvs->lock);
    TUTTI_FOR_EACH (to, &comm->control.oob.loop.connections, node) {
        if (!to->awaits_reply || to->dropped)
            continue;
        struct tutti_key key;
        memcpy(&key, to->request, sizeof key);
        struct tutti_kvs_entry *entry = find(kvs, key);
        if (entry) {
            entry->readers++;
            tutti_loop_send(to, TUTTI_ANSWER, entry->generations + entry->generation_count, entry->size);
        } else if (kvs->has_withheld && memcmp(&kvs->withheld, &key, sizeof key) == 0) {
            tutti_loop_send(to, TUTTI_ANSWER, "", 1);
        } else if (++waiting > MOST_WAITING) {
            tutti_loop_send(to, TUTTI_NOT_YET, NULL, 0);
        } else {
            continue;
        }
        tutti_loop_drop(to);
    }
    pthread_mutex_unlock(&kvs->lock);
    return TUTTI_NEVER;
}

const struct tutti_service tutti_kvs_service = {
    .handlers = (const struct tutti_handler[]){{TUTTI_KVS_GET, true, sizeof(struct tutti_key), on_get},
                                               {TUTTI_KVS_PUT, true, sizeof(struct tutti_kvs_put), on_put},
                                               {0}},
    .advance = answer_readers,
    .runs_in_init = true,
};

void tutti_kvs_close(struct tutti_kvs *kvs) {
    TUTTI_FREE_ALL(&kvs->entries, node);
}

struct tutti_rpc tutti_kvs_request(ncclComm_t comm, const struct tutti_key *key, int first, int end) {
    return (struct tutti_rpc){.infos = comm->control.oob.peer_infos,
                              .info_count = comm->nranks,
                              .first = first,
                              .end = end,
                              .type = TUTTI_KVS_GET,
                              .question = key,
                              .size = key ? sizeof *key : 0,
                              .host_timeout = comm->control.oob.loop.host_timeout,
                              .patience = tutti_comm_timeout(comm) * TUTTI_SECOND,
                              .cancelled = {&comm->context.ended}};
}

ncclResult_t tutti_kvs_fail(ncclComm_t comm, const char *function, int rank, enum tutti_reply reply) {
    struct tutti_rank_name name = tutti_oob_name(&comm->control.oob, rank);
    if (reply == TUTTI_SILENT)
        return TUTTI_FAIL(ncclTimeout, "%s: %s did not make the call within %d s (TUTTI_TIMEOUT)", function, name.text,
                          tutti_comm_timeout(comm));
    return TUTTI_FAIL(ncclRemoteError, "%s: %s %s", function, name.text,
                      reply == TUTTI_GONE          ? "has died, or no longer has the communicator"
                      : reply == TUTTI_UNREACHABLE ? "went silent for TUTTI_HOST_TIMEOUT"
                                                   : "could not do its part");
}

ncclResult_t tutti_kvs_probe(ncclComm_t comm, const bool *asked, bool *unreachable) {
    struct tutti_rpc rpc = tutti_kvs_request(comm, NULL, 0, comm->nranks);
    rpc.type = TUTTI_PING;
    rpc.asked = asked;
    rpc.unreachable = unreachable;
    rpc.reaches_hosts = true;
    return tutti_rpc_run(&rpc);
}

struct get_state {
    char *values;
    size_t size;
    int first, failed_rank;
    enum tutti_reply failure;
};

static void take_value(void *context, int rank, enum tutti_reply reply, const void *payload, size_t size) {
    struct get_state *get = context;
    if (reply == TUTTI_ANSWERED && size == get->size) {
        memcpy(get->values + (size_t)(rank - get->first) * size, payload, size);
    } else if (get->failed_rank == TUTTI_NO_RANK) {
        get->failed_rank = rank;
        get->failure = reply;
    }
}

ncclResult_t tutti_kvs_get(ncclComm_t comm, ncclComm_t child, const char *function, struct tutti_key key, int first,
                           int end, void *values, size_t size) {
    struct get_state get = {values, size, first, TUTTI_NO_RANK, TUTTI_ANSWERED};
    struct tutti_rpc rpc = tutti_kvs_request(comm, &key, first, end);
    rpc.cancelled[1] = child ? &child->context.ended : NULL;
    rpc.take = take_value;
    rpc.context = &get;
    ncclResult_t result = tutti_status_run_rpc(comm, function, &rpc);
    return result || get.failed_rank == TUTTI_NO_RANK ? result
                                                      : tutti_kvs_fail(comm, function, get.failed_rank, get.failure);
}

/* If rank 0 cannot collect the items, it puts an empty value, which tells the ranks that wait for them. */
ncclResult_t tutti_kvs_all_gather(ncclComm_t comm, ncclComm_t child, uint32_t generation, int step, void *items,
                                  size_t item_size) {
    static const char function[] = "ncclCommSplit";
    const struct tutti_key own = {TUTTI_KEY_ITEM, generation, 0}, all = {TUTTI_KEY_ITEMS, generation, 0};
    const size_t size = (size_t)comm->nranks * item_size;
    if (step == TUTTI_ALL_GATHER_PUT)
        return tutti_kvs_put(comm, own, (char *)items + (size_t)comm->rank * item_size, item_size);
    if (step == TUTTI_ALL_GATHER_GET)
        return tutti_kvs_get(comm, child, function, all, 0, 1, items, size);
    if (step == TUTTI_ALL_GATHER_LINGER && comm->rank == 0)
        tutti_kvs_await_readers(comm, all, comm->nranks);
    if (step == TUTTI_ALL_GATHER_LINGER || comm->rank != 0)
        return ncclSuccess;
    ncclResult_t result = tutti_kvs_get(comm, child, function, own, 0, comm->nranks, items, item_size);
    ncclResult_t stored = tutti_kvs_put(comm, all, items, result ? 0 : size);
    return result ? result : stored;
}

ncclResult_t tutti_kvs_share_root(ncclComm_t comm, ncclComm_t child, uint32_t generation, int leader,
                                  struct tutti_contact *root) {
    const struct tutti_key key = {TUTTI_KEY_SPLIT_ROOT, generation, 0};
    return leader == comm->rank
               ? tutti_kvs_put(comm, key, root, sizeof *root)
               : tutti_kvs_get(comm, child, "ncclCommSplit", key, leader, leader + 1, root, sizeof *root);
}
