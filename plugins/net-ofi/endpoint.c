#include "plugins/net-ofi/endpoint.h"

#include "plugins/common/host.h"
#include "plugins/net-ofi/closing.h"
#include "plugins/net-ofi/newer_api.h"
#include "plugins/net-ofi/poller.h"
#include "plugins/net-ofi/receipts.h"

#include <errno.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_tagged.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

enum { POLL_BATCH = 16, LAST_POLLS = 20, LAST_POLL_MICROSECONDS = 50, POLLS_PER_ADVANCE = 256 };

struct ofi_peer {
    struct ofi_peer *next;
    struct ofi_name name;
    fi_addr_t address;
};

ncclResult_t ofi_fail(const struct ofi_endpoint *endpoint, ncclResult_t result, const char *action, long error) {
    const struct fi_info *info = endpoint->device->info;
    return TUTTI_PLUGIN_FAIL(result, "%s on %s cannot %s: %s", info->fabric_attr->prov_name, info->domain_attr->name,
                             action, libfabric.strerror((int)labs(error)));
}

ssize_t ofi_endpoint_send(struct ofi_endpoint *endpoint, struct ofi_request *request, const void *data, fi_addr_t to,
                          uint64_t tag) {
    ssize_t error = endpoint->ep ? fi_tsend(endpoint->ep, data, request->size, ofi_region_descriptor(request->region),
                                            to, tag, request)
                                 : -FI_ESHUTDOWN;
    request->state = error ? OFI_FREE : OFI_POSTED;
    return error;
}

ssize_t ofi_endpoint_receive(struct ofi_endpoint *endpoint, struct ofi_request *request, void *data, uint64_t tag,
                             uint64_t ignored_bits) {
    ssize_t error = endpoint->ep ? fi_trecv(endpoint->ep, data, request->size, ofi_region_descriptor(request->region),
                                            FI_ADDR_UNSPEC, tag, ignored_bits, request)
                                 : -FI_ESHUTDOWN;
    request->state = error ? OFI_FREE : OFI_POSTED;
    request->is_receive = true;
    endpoint->receives += !error;
    return error;
}

void ofi_endpoint_cancel(const struct ofi_endpoint *endpoint, struct ofi_request *request) {
    if (request->state == OFI_POSTED && endpoint->ep)
        fi_cancel(&endpoint->ep->fid, request);
}

static void end_request(struct ofi_endpoint *endpoint, struct ofi_request *request, int error, int provider_error) {
    endpoint->receives -= request->is_receive && request->state == OFI_POSTED;
    if (!request->connection)
        endpoint->polls = POLLS_PER_ADVANCE;
    request->state = OFI_ENDED;
    request->error = error;
    request->provider_error = provider_error;
    if (request->is_receive && request->number)
        ofi_receipts_note(request);
}

static void read_completions(struct ofi_endpoint *endpoint) {
    struct fi_cq_tagged_entry entries[POLL_BATCH];
    atomic_store_explicit(&endpoint->polled, true, memory_order_relaxed);
    for (ssize_t count = POLL_BATCH; endpoint->ep && (count == POLL_BATCH || count == -FI_EAVAIL);) {
        count = fi_cq_read(endpoint->completions, entries, POLL_BATCH);
        for (ssize_t i = 0; i < count; i++) {
            struct ofi_request *request = entries[i].op_context;
            if (entries[i].flags & FI_RECV)
                request->size = entries[i].len;
            end_request(endpoint, request, 0, 0);
        }
        struct ofi_cq_err_entry entry = {0};
        struct fi_cq_err_entry *failure = &entry.known;
        if (count == -FI_EAVAIL && fi_cq_readerr(endpoint->completions, failure, 0) <= 0)
            break;
        if (failure->op_context)
            end_request(endpoint, failure->op_context, failure->err ? abs(failure->err) : FI_EOTHER,
                        failure->prov_errno);
        if (count < 0 && count != -FI_EAGAIN && count != -FI_EAVAIL && count != -FI_EINTR) {
            ofi_fail(endpoint, ncclSystemError, "read its completions", count);
            ofi_endpoint_break_off(endpoint);
        }
    }
}

void ofi_endpoint_poll(struct ofi_endpoint *endpoint) {
    read_completions(endpoint);
    ofi_receipts_send_due(endpoint);
    if (++endpoint->polls < POLLS_PER_ADVANCE)
        return;
    endpoint->polls = 0;
    ofi_closing_advance(endpoint);
}

void ofi_endpoint_break_off(struct ofi_endpoint *endpoint) {
    ofi_regions_unbind(endpoint);
    int error = endpoint->ep ? fi_close(&endpoint->ep->fid) : 0;
    endpoint->ep = NULL;
    if (error) {
        endpoint->stuck = true;
        ofi_fail(endpoint, ncclSystemError, "close an endpoint, which is left behind", error);
    }
}

/* A later endpoint may get this one's address, and then the messages that were on their way here. And whoever knows a
 * key can read that memory. So neither ids nor keys count from a fixed number. */
static int draw_first_numbers(struct ofi_endpoint *endpoint) {
    uint64_t drawn[2];
    if (getentropy(drawn, sizeof drawn) != 0)
        return -errno;
    size_t key_bytes = endpoint->device->info->domain_attr->mr_key_size;
    endpoint->last_id = drawn[0];
    /* Half of the keys are left for counting up. */
    endpoint->last_key = !key_bytes ? 0 : drawn[1] >> (key_bytes < sizeof *drawn ? 65 - 8 * key_bytes : 1);
    return 0;
}

/* A provider could otherwise copy with a CUDA call that waits for the very kernel that waits for the data. */
static int forbid_cuda_calls(const struct ofi_device *device, struct fid_ep *ep) {
    const bool permitted = false;
    return device->gpu_kind == FI_HMEM_CUDA
               ? fi_setopt(&ep->fid, FI_OPT_ENDPOINT, OFI_OPT_CUDA_API_PERMITTED, &permitted, sizeof permitted)
               : 0;
}

/* Returns the step that failed, or null. */
static const char *build(struct ofi_endpoint *endpoint, int *error) {
    struct fi_info *info = endpoint->device->info;
    struct fi_av_attr table = {.type = info->domain_attr->av_type};
    struct fi_cq_attr queue = {.format = FI_CQ_FORMAT_TAGGED};
    struct fid_ep *ep = NULL;
    size_t name_size = sizeof endpoint->name.bytes;
    if ((*error = draw_first_numbers(endpoint)))
        return "get random bytes";
    if ((*error = libfabric.fabric(info->fabric_attr, &endpoint->fabric, NULL)))
        return "open its fabric";
    if ((*error = fi_domain(endpoint->fabric, info, &endpoint->domain, NULL)))
        return "open its domain";
    if ((*error = fi_av_open(endpoint->domain, &table, &endpoint->addresses, NULL)))
        return "open an address vector";
    if ((*error = fi_cq_open(endpoint->domain, &queue, &endpoint->completions, NULL)))
        return "open a completion queue";
    /* libfabric 1.17 crashes in closing an endpoint that was never enabled, so such a one is left. */
    if ((*error = fi_endpoint(endpoint->domain, info, &ep, NULL)) ||
        (*error = fi_ep_bind(ep, &endpoint->addresses->fid, 0)) ||
        (*error = fi_ep_bind(ep, &endpoint->completions->fid, FI_TRANSMIT | FI_RECV)))
        return "open an endpoint";
    int refusal = forbid_cuda_calls(endpoint->device, ep);
    if ((*error = fi_enable(ep)))
        return "enable an endpoint";
    endpoint->ep = ep;
    if ((*error = refusal))
        return "reach CUDA memory without calling CUDA";
    if ((*error = fi_getname(&ep->fid, endpoint->name.bytes, &name_size)))
        return "fit its address into a handle";
    endpoint->name.size = (uint16_t)name_size;
    bool is_manual = info->domain_attr->data_progress == FI_PROGRESS_MANUAL ||
                     info->domain_attr->control_progress == FI_PROGRESS_MANUAL;
    return (is_manual || endpoint->device->may_fail_over) && (*error = ofi_poller_add(endpoint)) ? "start a thread"
                                                                                                 : NULL;
}

static struct ofi_endpoint *allocate(const struct ofi_device *device) {
    struct ofi_endpoint *endpoint = malloc(sizeof *endpoint);
    if (endpoint)
        *endpoint = (struct ofi_endpoint){.device = device, .references = 1, .lock = PTHREAD_MUTEX_INITIALIZER};
    return endpoint;
}

bool ofi_endpoint_probe(const struct ofi_device *device) {
    struct ofi_endpoint *endpoint = allocate(device);
    bool opens = endpoint && !build(endpoint, &(int){0});
    ofi_endpoint_release(endpoint);
    return opens;
}

ncclResult_t ofi_endpoint_open(const struct ofi_device *device, struct ofi_endpoint **opened) {
    struct ofi_endpoint *endpoint = allocate(device);
    if (!endpoint)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "out of memory for an endpoint");
    int error = 0;
    const char *failed_step = build(endpoint, &error);
    if (!failed_step) {
        *opened = endpoint;
        return ncclSuccess;
    }
    ofi_fail(endpoint, ncclSystemError, failed_step, error);
    ofi_endpoint_release(endpoint);
    return ncclSystemError;
}

void ofi_endpoint_release(struct ofi_endpoint *endpoint) {
    if (!endpoint || --endpoint->references)
        return;
    ofi_poller_remove(endpoint);
    /* Lets the last acknowledgements go and come. ofi_rxm has also been known to crash on a completion that it finds
     * in closing, such as a peer's credit. */
    for (int polls = 0; endpoint->ep && polls < LAST_POLLS; polls++) {
        usleep(LAST_POLL_MICROSECONDS);
        read_completions(endpoint);
    }
    ofi_endpoint_break_off(endpoint);
    ofi_closing_advance(endpoint);
    if (endpoint->stuck)
        return;
    if (endpoint->completions)
        fi_close(&endpoint->completions->fid);
    if (endpoint->addresses)
        fi_close(&endpoint->addresses->fid);
    if (endpoint->domain)
        fi_close(&endpoint->domain->fid);
    if (endpoint->fabric)
        fi_close(&endpoint->fabric->fid);
    for (struct ofi_peer *next; endpoint->peers; endpoint->peers = next) {
        next = endpoint->peers->next;
        free(endpoint->peers);
    }
    free(endpoint);
}

/* Providers differ in what a second insertion of an address does, so there is none. */
ncclResult_t ofi_endpoint_resolve(struct ofi_endpoint *endpoint, const struct ofi_name *name, fi_addr_t *address) {
    struct ofi_peer *peer = endpoint->peers;
    while (peer && memcmp(&peer->name, name, sizeof *name) != 0)
        peer = peer->next;
    if (!peer) {
        /* The address gets its natural alignment, and a null in case it is text. */
        union {
            char bytes[sizeof name->bytes + 1];
            max_align_t aligned;
        } raw = {{0}};
        memcpy(raw.bytes, name->bytes, sizeof name->bytes);
        peer = malloc(sizeof *peer);
        int inserted = peer ? fi_av_insert(endpoint->addresses, &raw, 1, &peer->address, 0, NULL) : -FI_ENOMEM;
        if (inserted != 1) {
            free(peer);
            return ofi_fail(endpoint, ncclSystemError, "take a peer's address", inserted ? inserted : FI_EINVAL);
        }
        peer->name = *name;
        peer->next = endpoint->peers;
        endpoint->peers = peer;
    }
    *address = peer->address;
    return ncclSuccess;
}
