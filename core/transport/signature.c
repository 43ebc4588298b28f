#include "core/transport/signature.h"

#include "core/bootstrap/names.h"
#include "core/util/log.h"

/* A peer's signature may hold anything. */
#define NAME_OF(names, index) ((index) < TUTTI_LENGTH(names) ? (names)[index] : "?")

struct tutti_signature tutti_signature_with_type(struct tutti_signature signature, uint64_t type) {
    if (!tutti_reduces(signature.collective) && signature.type == ncclInt8 && type < ncclNumTypes) {
        signature.count = (size_t)signature.count >> tutti_type_log2((ncclDataType_t)type);
        signature.type = (uint32_t)type;
    }
    return signature;
}

static struct tutti_signature as_sent(struct tutti_signature signature) {
    if (!tutti_reduces(signature.collective) && signature.type < ncclNumTypes) {
        signature.count = (size_t)signature.count << tutti_type_log2(signature.type);
        signature.type = ncclInt8;
    }
    return signature;
}

bool tutti_calls_match(const struct tutti_signature *a, const struct tutti_signature *b) {
    const struct tutti_signature first = as_sent(*a), second = as_sent(*b);
    return tutti_signatures_match(&first, &second);
}

const char *tutti_signature_name(const struct tutti_signature *signature) {
    static const char *const marks[] = {"CommSuspend", "CommResume", "CommWindowRegister", "CommSplit"};
    return signature->op >= TUTTI_SUSPEND_MARK ? NAME_OF(marks, (unsigned)signature->op - TUTTI_SUSPEND_MARK)
                                               : NAME_OF(tutti_collective_names, signature->collective);
}

void tutti_signature_write_json(FILE *file, const struct tutti_signature *signature) {
    fprintf(file, "\"call\": \"%s\", \"number\": %u, \"count\": %zu, \"type\": \"%s\", \"on_gpu\": %s",
            tutti_signature_name(signature), tutti_signature_has_tag(signature) ? 0 : signature->sequence,
            (size_t)signature->count, NAME_OF(tutti_type_names, signature->type), signature->on_gpu ? "true" : "false");
    if (tutti_reduces(signature->collective))
        fprintf(file, ", \"op\": \"%s\"", NAME_OF(tutti_op_names, signature->op));
    if (tutti_has_root(signature->collective))
        fprintf(file, ", \"root\": %d", (int)signature->root);
    if (tutti_signature_has_tag(signature))
        fprintf(file, ", \"tag\": %u, \"any_source\": %s", signature->sequence - 1,
                tutti_signature_is_any_source(signature) ? "true" : "false");
}

struct tutti_call_text tutti_signature_describe(const struct tutti_signature *signature) {
    struct tutti_call_text call = {""};
    const size_t size = sizeof call.text;
    tutti_append(call.text, size, "%s", tutti_signature_name(signature));
    if (tutti_signature_has_tag(signature))
        tutti_append(call.text, size, "%s with tag %u",
                     tutti_signature_is_any_source(signature) ? " from any rank" : "", signature->sequence - 1);
    else if (signature->sequence) /* a message to oneself has none */
        tutti_append(call.text, size, " #%u", signature->sequence);
    if (signature->op >= TUTTI_SUSPEND_MARK || (tutti_is_one_sided(signature->collective) && !signature->count))
        return call;
    if (!tutti_reduces(signature->collective) && signature->type == ncclInt8)
        tutti_append(call.text, size, " (%zu byte%s", (size_t)signature->count, signature->count == 1 ? "" : "s");
    else
        tutti_append(call.text, size, " (count %zu, %s", (size_t)signature->count,
                     NAME_OF(tutti_type_names, signature->type));
    if (tutti_reduces(signature->collective))
        tutti_append(call.text, size, ", %s", NAME_OF(tutti_op_names, signature->op));
    if (tutti_has_root(signature->collective))
        tutti_append(call.text, size, ", root %d", (int)signature->root);
    if (signature->selection)
        tutti_append(call.text, size, ", algSelection %s", NAME_OF(tutti_algorithm_names, signature->selection - 1u));
    if (signature->channel_limit)
        tutti_append(call.text, size, ", maxCTAs %d", (int)signature->channel_limit);
    tutti_append(call.text, size, "%s%s)", signature->on_gpu ? ", on a GPU" : "", signature->fnuz ? " with FNUZ" : "");
    return call;
}

struct tutti_call_text tutti_call_describe(const struct tutti_oob *oob, const struct tutti_signature *signature) {
    struct tutti_signature call = *signature;
    if (tutti_has_root(call.collective) && (int)call.root < oob->nranks)
        call.root = (uint32_t)tutti_job_rank(&oob->peer_infos[call.root]);
    return tutti_signature_describe(&call);
}
