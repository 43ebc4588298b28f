/* Coalesces the small collectives of a group into shared network messages: the first one's send also carries the inputs
 * of those after it. Each keeps its own envelope, so a peer need not group its calls in the same way. */
#include "core/host/executor.h"

#include "core/transport/net/net.h"

enum { LARGEST_COALESCED = 8 * 1024, MOST_COALESCED_CALLS = 256 };

/* A suitable collective sends its whole input to every peer, if its plan is direct. */
static bool is_suitable(const struct tutti_operation *operation) {
    const struct tutti_call *call = &operation->call;
    return (call->collective == TUTTI_ALL_REDUCE || call->collective == TUTTI_ALL_GATHER) &&
           call->op != TUTTI_PRE_MUL_SUM && !operation->prepare && tutti_count_bytes(operation) <= LARGEST_COALESCED;
}

static bool reads_earlier_output(const struct tutti_executor *executor, const struct tutti_operation *coalesced) {
    uintptr_t start = (uintptr_t)coalesced->input, end = start + tutti_count_bytes(coalesced);
    for (const struct tutti_operation *earlier = executor->operation; earlier != coalesced;
         earlier = earlier->successor) {
        size_t blocks =
            earlier->call.collective == TUTTI_ALL_GATHER ? (size_t)executor->backend.plans.topology.nranks : 1;
        if ((uintptr_t)earlier->output < end &&
            start < (uintptr_t)earlier->output + blocks * tutti_count_bytes(earlier))
            return true;
    }
    return false;
}

static bool are_planned_alike(const struct tutti_call *a, const struct tutti_call *b) {
    return a->collective == b->collective && a->count == b->count && a->type == b->type && a->selection == b->selection;
}

int tutti_count_coalesced_calls(const struct tutti_executor *executor) {
    const struct tutti_plan_cache *plans = &executor->backend.plans;
    const struct tutti_operation *last = executor->operation, *next;
    int count = 0;
    if (executor->plan->algorithm != TUTTI_DIRECT || !is_suitable(last))
        return 0;
    for (; (next = last->successor) && count < MOST_COALESCED_CALLS && is_suitable(next); last = next, count++)
        if (reads_earlier_output(executor, next) ||
            (!are_planned_alike(&last->call, &next->call) &&
             tutti_plan_choose(&next->call, &plans->topology, &plans->policy) != TUTTI_DIRECT))
            break;
    return count;
}

void tutti_add_coalesced_calls(const struct tutti_executor *executor, const struct tutti_transfer *send, int count) {
    const struct tutti_operation *coalesced = executor->operation;
    while (count--) {
        coalesced = coalesced->successor;
        if (!tutti_net_add_coalesced(
                send->conn, &(struct tutti_envelope){tutti_operation_signature(coalesced), coalesced->given_type},
                coalesced->input, tutti_count_bytes(coalesced)))
            break;
        send->conn->sent_ahead++;
    }
    tutti_net_flush(send->conn);
}
