/* Gives all ranks of the launcher's job the same unique id, and creates a communicator from it. */

#include "core/bootstrap/fixed_rendezvous.h"
#include "core/comm/init.h"
#include "core/comm/submit.h"
#include "core/launcher/exchange.h"
#include "core/launcher/job.h"
#include "core/launcher/slurm.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <poll.h>
#include <stdatomic.h>
#include <string.h>

enum { PROBE_MILLISECONDS = 200 };

/* Below the ports that Linux hands out, and below torchrun's. */
enum { FIRST_PORT = 10007, PORT_COUNT = 16001 };

struct host_port {
    char text[320];
};

static struct host_port format_host_port(const char *host, int port) {
    struct host_port joined;
    host += strspn(host, TUTTI_PADDING);
    snprintf(joined.text, sizeof joined.text, "%.*s:%d", (int)strcspn(host, TUTTI_PADDING), host, port);
    return joined;
}

static int port_by_number(uint64_t number) {
    return FIRST_PORT + (int)(number % PORT_COUNT);
}

static const char *loopback(const struct tutti_settings *settings) {
    return tutti_settings_family(settings) == AF_INET6 ? "::1" : "127.0.0.1";
}

/* The rendezvous that each rank works out for itself when the launcher has no key-value store. */
struct agreement {
    enum tutti_origin origin;
    const char *host_port;
    uint64_t salt;
    struct tutti_job_id job;
    bool hosts; /* this process starts the root now */
};

static ncclResult_t derive_id(const struct tutti_settings *settings, struct agreement agreement, ncclUniqueId *id) {
    struct tutti_rendezvous rendezvous;
    struct tutti_root *root = NULL;
    ncclResult_t result =
        tutti_rendezvous_fix(settings, agreement.origin, agreement.host_port, agreement.salt, &rendezvous);
    if (result)
        return result;
    rendezvous.job = agreement.job;
    if (agreement.hosts && (result = tutti_rendezvous_host(settings, &rendezvous, &root))) {
        char reason[TUTTI_MESSAGE_BYTES];
        snprintf(reason, sizeof reason, "%s", tutti_last_error());
        return TUTTI_FAIL(result, "cannot hold the job's rendezvous (%s). Choose its port with NCCL_COMM_ID", reason);
    }
    if (root)
        tutti_root_release(root);
    *id = tutti_id_pack(&rendezvous);
    return ncclSuccess;
}

static ncclResult_t id_from_slurm(const struct tutti_settings *settings, ncclUniqueId *id) {
    struct tutti_slurm_step step;
    ncclResult_t result = tutti_slurm_read_step(&step);
    if (result)
        return result;
    struct host_port root = format_host_port(step.has_one_node ? loopback(settings) : step.first_node,
                                             step.reserved_port ? step.reserved_port : port_by_number(step.number));
    return derive_id(settings, (struct agreement){TUTTI_FROM_SLURM, root.text, step.identity, .hosts = step.hosts}, id);
}

static ncclResult_t id_from_pals(const struct tutti_settings *settings, const struct tutti_job *job, ncclUniqueId *id) {
    struct tutti_pals_job pals;
    const char *problem = tutti_pals_read(&pals);
    if (problem)
        return TUTTI_FAIL(ncclSystemError, "cannot read PALS_APINFO: %s", problem);
    struct host_port root =
        format_host_port(pals.has_one_node ? loopback(settings) : pals.first_node, port_by_number(job->id.hash));
    return derive_id(settings, (struct agreement){TUTTI_FROM_PALS, root.text, 0, job->id, job->rank == 0}, id);
}

/* Anyone may read the store, so there the secret is masked with the key. Doing it again takes the mask off. */
static void toggle_mask(const struct tutti_settings *settings, struct tutti_rendezvous *rendezvous) {
    struct tutti_secret mask = tutti_secret_from_key(settings, 1);
    for (size_t i = 0; i < TUTTI_LENGTH(mask.words); i++)
        rendezvous->root.secret.words[i] ^= mask.words[i];
}

/* Rank 0 publishes this value if it cannot make an id, so that no rank waits for one. */
static void format_failure(char value[TUTTI_ID_TEXT_BYTES]) {
    const char *restarts = tutti_job_variable("TORCHELASTIC_RESTART_COUNT");
    snprintf(value, TUTTI_ID_TEXT_BYTES, "failed%.9s", restarts ? restarts : "");
}

/* Returns true if the value predates a restart. Agents count restarts separately, so an id is stale if its root refuses
 * connections. */
static bool is_stale(const char *value) {
    char failure[TUTTI_ID_TEXT_BYTES];
    ncclUniqueId id;
    struct tutti_contact root;
    format_failure(failure);
    if (!tutti_id_from_text(value, &id) || !tutti_id_peek(&id, &root))
        return strcmp(value, failure) != 0;
    int fd = tutti_tcp_connect(&root.address), error = fd < 0 ? errno : 0;
    if (fd >= 0 && poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, PROBE_MILLISECONDS) > 0)
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    tutti_fd_close(fd);
    return error == ECONNREFUSED;
}

static ncclResult_t exchange_in_store(const struct tutti_address *store, struct tutti_exchange *exchange) {
    ncclResult_t result;
    while (!(result = tutti_store_exchange(store, exchange)) && exchange->rank != 0 && is_stale(exchange->value)) {
        if (tutti_now() >= exchange->deadline)
            return tutti_exchange_fail(exchange, "torchrun's store, which has one whose root refuses", ETIME);
        tutti_sleep(PROBE_MILLISECONDS * TUTTI_MILLISECOND);
    }
    return result;
}

/* Passes rank 0's id through the launcher's key-value store. `store` is null except under torchrun. */
static ncclResult_t pass_id(const struct tutti_settings *settings, const struct tutti_job *job,
                            const struct tutti_address *store, ncclUniqueId *id) {
    static atomic_uint exchanges;
    struct tutti_exchange exchange = {job->rank, settings->timeout, .deadline = tutti_deadline(settings->timeout)};
    snprintf(exchange.key, sizeof exchange.key, "tutti-id-%u", exchanges++);
    /* Only torchrun's store can be reached from another job. */
    struct tutti_job_id own_job = store ? job->id : (struct tutti_job_id){0};
    struct tutti_rendezvous rendezvous;
    ncclResult_t made = job->rank == 0 ? tutti_rendezvous_create(settings, &own_job, &rendezvous) : ncclSuccess;
    if (made) {
        format_failure(exchange.value);
    } else if (job->rank == 0) {
        if (store)
            toggle_mask(settings, &rendezvous);
        *id = tutti_id_pack(&rendezvous);
        tutti_id_to_text(id, exchange.value);
    }
    ncclResult_t result = store                        ? exchange_in_store(store, &exchange)
                          : job->launcher == TUTTI_PMI ? tutti_pmi_exchange(&exchange)
                                                       : tutti_pmix_exchange(&exchange);
    if (made || result)
        return made ? made : result;
    if (!tutti_id_from_text(exchange.value, id))
        return TUTTI_FAIL(ncclRemoteError, "rank 0 could not make an id: see its output");
    if ((result = tutti_id_unpack(id, settings, &rendezvous)))
        return result;
    if (store)
        toggle_mask(settings, &rendezvous);
    rendezvous.job = own_job;
    *id = tutti_id_pack(&rendezvous);
    return ncclSuccess;
}

static ncclResult_t id_from_master_addr(const struct tutti_settings *settings, const struct tutti_job *job,
                                        ncclUniqueId *id) {
    const char *has_store = tutti_job_variable("TORCHELASTIC_USE_AGENT_STORE");
    int64_t port;
    ncclResult_t result = tutti_job_number("MASTER_PORT", 1, UINT16_MAX, &port);
    if (result)
        return result;
    struct host_port master = format_host_port(tutti_job_variable("MASTER_ADDR"), (int)port);
    if (!has_store || strcmp(has_store, "True") != 0)
        return derive_id(settings, (struct agreement){TUTTI_FROM_MASTER_ADDR, master.text, 0, job->id, job->rank == 0},
                         id);
    struct tutti_address store;
    result = tutti_rendezvous_resolve(settings, master.text, "MASTER_ADDR", false, &store);
    return result ? result : pass_id(settings, job, &store, id);
}

static ncclResult_t obtain_id(const struct tutti_settings *settings, const struct tutti_job *job, ncclUniqueId *id) {
    *id = (ncclUniqueId){0};
    if (settings->unique_id && !tutti_id_from_text(settings->unique_id, id))
        return TUTTI_FAIL(ncclInvalidArgument, "TUTTI_UNIQUE_ID is not %d lower-case hexadecimal digits",
                          2 * NCCL_UNIQUE_ID_BYTES);
    if (settings->unique_id)
        return ncclSuccess;
    if (settings->comm_id)
        return derive_id(settings, (struct agreement){TUTTI_FROM_COMM_ID, settings->comm_id, .job = job->id}, id);
    if (job->launcher == TUTTI_PALS)
        return id_from_pals(settings, job, id);
    if (job->launcher == TUTTI_TORCHRUN)
        return id_from_master_addr(settings, job, id);
    if (job->launcher == TUTTI_SLURM ||
        (job->launcher == TUTTI_PMIX && job->is_slurm_step && tutti_slurm_confuses_pmix()))
        return id_from_slurm(settings, id);
    const char *obstacle = job->launcher == TUTTI_PMIX ? tutti_pmix_load() : NULL;
    if (!obstacle)
        return pass_id(settings, job, NULL, id);
    if (!job->is_slurm_step)
        return TUTTI_FAIL(ncclSystemError,
                          "the launcher speaks PMIx, whose library cannot be loaded: %s. Put it on LD_LIBRARY_PATH, or "
                          "set NCCL_COMM_ID",
                          obstacle);
    tutti_warn_once("PMIx cannot be loaded: %s. Rank %d waits for the others as under srun --mpi=none, in vain if "
                    "any of them can load it",
                    obstacle, job->rank);
    return id_from_slurm(settings, id);
}

ncclResult_t tutti_job_join(const struct tutti_options *options, ncclComm_t *comm) {
    struct tutti_settings settings;
    struct tutti_job job = {0};
    ncclUniqueId id;
    ncclResult_t result = tutti_settings_load(&settings);
    if (result)
        return result;
    result = tutti_job_find(&settings, &job);
    tutti_options_override(options, &settings);
    bool is_alone = job.nranks == 1 && !settings.unique_id;
    if (!result && !is_alone)
        result = obtain_id(&settings, &job, &id);
    tutti_settings_free(&settings);
    if (result)
        return result;
    struct tutti_group *group = tutti_group_enter();
    result = is_alone
                 ? tutti_init_all(group, options, 1, &(int){-1}, comm)
                 : tutti_init_rank(group, options,
                                   (struct tutti_join_args){job.rank, job.nranks, .rendezvous_count = 1}, &id, comm);
    return tutti_init_conclude(result, comm, 1);
}
