#include "core/bootstrap/unique_id.h"

#include "core/bootstrap/fixed_rendezvous.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"
#include "plugins/common/interfaces.h"

#include <string.h>

static const char id_magic[8] = "TuttiId";

struct packed_id {
    char magic[sizeof id_magic];
    uint32_t version;
    uint16_t origin, listens_everywhere;
    struct tutti_contact root;
    uint64_t comm_id;
    struct tutti_job_id job;
};
_Static_assert(sizeof(struct packed_id) <= NCCL_UNIQUE_ID_BYTES, "the id is too large");

ncclUniqueId tutti_id_pack(const struct tutti_rendezvous *rendezvous) {
    struct packed_id packed = {.version = TUTTI_WIRE_VERSION,
                               .origin = rendezvous->origin,
                               .listens_everywhere = rendezvous->listens_everywhere,
                               .root = rendezvous->root,
                               .comm_id = rendezvous->comm_id,
                               .job = rendezvous->job};
    ncclUniqueId id = {{0}};
    memcpy(packed.magic, id_magic, sizeof id_magic);
    memcpy(&id, &packed, sizeof packed);
    return id;
}

struct tutti_secret tutti_secret_from_key(const struct tutti_settings *settings, uint64_t salt) {
    struct tutti_secret secret;
    for (size_t i = 0; i < TUTTI_LENGTH(secret.words); i++)
        secret.words[i] = tutti_hash(tutti_hash_text(i << 32, settings->job_key), &salt, sizeof salt);
    return secret;
}

static ncclResult_t read_fixed_rendezvous(const struct tutti_settings *settings, struct tutti_rendezvous *rendezvous) {
    ncclResult_t result = tutti_rendezvous_fix(settings, TUTTI_FROM_COMM_ID, settings->comm_id, 0, rendezvous);
    rendezvous->job = tutti_job_id_from_scheduler(settings);
    return result;
}

bool tutti_id_peek(const ncclUniqueId *id, struct tutti_contact *root) {
    struct packed_id packed;
    memcpy(&packed, id, sizeof packed);
    *root = packed.root;
    return !memcmp(packed.magic, id_magic, sizeof id_magic) &&
           (root->address.family == AF_INET || root->address.family == AF_INET6);
}

ncclResult_t tutti_id_unpack(const ncclUniqueId *id, const struct tutti_settings *settings,
                             struct tutti_rendezvous *rendezvous) {
    struct packed_id packed;
    memcpy(&packed, id, sizeof packed);
    if (!tutti_id_peek(id, &packed.root)) {
        if (settings->comm_id)
            return read_fixed_rendezvous(settings, rendezvous);
        return TUTTI_FAIL(ncclInvalidArgument,
                          "the unique id did not come from Tutti's ncclGetUniqueId. Were all %d bytes passed on?",
                          NCCL_UNIQUE_ID_BYTES);
    }
    if (packed.version != TUTTI_WIRE_VERSION)
        return TUTTI_FAIL(ncclInvalidUsage,
                          "the unique id has wire version %u, not %d: run one version of Tutti on all ranks",
                          packed.version, TUTTI_WIRE_VERSION);
    *rendezvous = (struct tutti_rendezvous){.root = packed.root,
                                            .origin = packed.origin % TUTTI_ORIGIN_COUNT,
                                            .listens_everywhere = packed.listens_everywhere,
                                            .comm_id = packed.comm_id,
                                            .job = packed.job};
    rendezvous->job.text[sizeof rendezvous->job.text - 1] = '\0';
    return ncclSuccess;
}

static ncclResult_t choose_address(const struct tutti_settings *settings, const struct tutti_address *towards,
                                   struct tutti_address *address) {
    struct tutti_interface_request request = {settings->socket_ifname, tutti_settings_family(settings), towards};
    if (towards && !request.filter && (request.family == AF_UNSPEC || request.family == towards->family)) {
        int error = tutti_address_towards(towards, address);
        if (error)
            return TUTTI_FAIL(ncclSystemError, "cannot reach the rendezvous at %s: %s",
                              tutti_address_format(towards).text, tutti_errno_text(error));
        return ncclSuccess;
    }
    struct tutti_interfaces chosen;
    ncclResult_t result = tutti_interfaces_choose(&request, &chosen);
    if (result)
        return TUTTI_FAIL(result, "%s", chosen.problem);
    if (*chosen.problem)
        tutti_warn_once("%s", chosen.problem);
    *address = chosen.list[0].address;
    return ncclSuccess;
}

ncclResult_t tutti_contact_create(const struct tutti_settings *settings, const struct tutti_address *towards,
                                  struct tutti_contact *contact) {
    *contact = (struct tutti_contact){0};
    ncclResult_t result = choose_address(settings, towards, &contact->address);
    return result ? result : tutti_random(&contact->secret, sizeof contact->secret);
}

ncclResult_t tutti_contact_beside(const struct tutti_address *address, struct tutti_contact *contact) {
    *contact = (struct tutti_contact){.address = *address};
    contact->address.port = 0;
    return tutti_random(&contact->secret, sizeof contact->secret);
}

ncclResult_t tutti_rendezvous_host_locally(const struct tutti_settings *settings, bool lasting,
                                           struct tutti_rendezvous *rendezvous, struct tutti_root **root) {
    struct tutti_settings on_loopback = *settings;
    if (!on_loopback.socket_ifname)
        on_loopback.socket_ifname = "=lo";
    *rendezvous = (struct tutti_rendezvous){0};
    ncclResult_t result = tutti_contact_create(&on_loopback, NULL, &rendezvous->root);
    return result ? result : tutti_root_start(&rendezvous->root, lasting, root);
}

ncclResult_t tutti_rendezvous_create(const struct tutti_settings *settings, const struct tutti_job_id *job,
                                     struct tutti_rendezvous *rendezvous) {
    struct tutti_root *root;
    *rendezvous = (struct tutti_rendezvous){.job = *job};
    ncclResult_t result = tutti_contact_create(settings, NULL, &rendezvous->root);
    if (!result)
        result = tutti_root_start_for_job(&rendezvous->root, job, &root);
    if (!result)
        tutti_root_release(root);
    return result;
}

ncclResult_t tutti_id_create(const struct tutti_settings *settings, ncclUniqueId *id) {
    struct tutti_rendezvous rendezvous;
    ncclResult_t result = settings->comm_id ? read_fixed_rendezvous(settings, &rendezvous)
                                            : tutti_rendezvous_create(settings, &(struct tutti_job_id){0}, &rendezvous);
    if (!result)
        *id = tutti_id_pack(&rendezvous);
    return result;
}

static const char hex_digits[] = "0123456789abcdef";

void tutti_id_to_text(const ncclUniqueId *id, char text[TUTTI_ID_TEXT_BYTES]) {
    for (size_t i = 0; i < sizeof id->internal; i++)
        snprintf(text + 2 * i, 3, "%02x", (unsigned char)id->internal[i]);
}

bool tutti_id_from_text(const char *text, ncclUniqueId *id) {
    if (strspn(text, hex_digits) != 2 * sizeof id->internal || text[2 * sizeof id->internal])
        return false;
    for (size_t i = 0; i < sizeof id->internal; i++, text += 2)
        id->internal[i] =
            (char)((strchr(hex_digits, text[0]) - hex_digits) << 4 | (strchr(hex_digits, text[1]) - hex_digits));
    return true;
}
