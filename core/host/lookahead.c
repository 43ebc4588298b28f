/* Announces large receives over the network before their turn, so that a sender never waits for its receiver to ask. */
#include "core/host/executor.h"

#include "core/transport/net/net.h"

/* Receives are announced at most this many rounds ahead, which bounds the work in a plan with many idle rounds. */
enum { ROUNDS_AT_A_TIME = 64 };

static bool announce(struct tutti_transfer *transfer, bool can_wait) {
    return transfer->conn->transport && tutti_net_expect(transfer, can_wait);
}

/* Returns false if a connection is not open yet, or has no room. That holds up only its own later sources. */
static bool announce_round(struct tutti_executor *executor) {
    const struct tutti_plan *plan = executor->plan;
    const struct tutti_plan_cache *plans = &executor->backend.plans;
    const struct tutti_round *round = &plan->rounds[executor->ahead.round];
    const bool is_current = executor->ahead.pass == executor->at.pass && executor->ahead.round == executor->at.round &&
                            executor->ahead.turn == executor->at.turn;
    const struct tutti_connection *blocked = NULL;
    for (int i = 0, before = 0; i < round->step_count && round->receive_count; i++) {
        const struct tutti_step *step = &plan->steps[round->first_step + i];
        bool *is_announced = executor->is_announced + before;
        struct tutti_slice slice;
        before += step->source_count;
        if (!tutti_plan_slice(plan, step, &executor->ahead, &slice) || !slice.count)
            continue;
        for (int index = 0; index < step->source_count; index++) {
            const struct tutti_source *source = &plan->sources[step->first_source + index];
            if (is_announced[index] || source->peer == TUTTI_LOCAL ||
                tutti_hosts_share(&plans->topology.hosts, plans->rank, source->peer))
                continue;
            struct tutti_transfer transfer;
            tutti_executor_describe_receive(&transfer, executor, round, step, source, &slice);
            if (!transfer.conn)
                return false;
            is_announced[index] = transfer.conn != blocked && announce(&transfer, !is_current);
            blocked = is_announced[index] ? blocked : transfer.conn;
        }
    }
    return !blocked;
}

void tutti_look_ahead(struct tutti_executor *executor) {
    for (int i = 0; i < ROUNDS_AT_A_TIME && executor->ahead.pass < executor->plan->passes && announce_round(executor);
         i++) {
        memset(executor->is_announced, 0, (size_t)executor->plan->widest_round);
        tutti_plan_next(executor->plan, &executor->ahead);
    }
}

void tutti_look_ahead_of_message(struct tutti_operation *operation) {
    const struct tutti_batch *batch = operation->batch; /* a later one's buffers may still be in use */
    for (int i = 0; operation && operation->batch == batch && i < TUTTI_BUFFERED_SLICES;
         i++, operation = operation->successor) {
        tutti_describe_message(operation);
        if (!announce(&operation->transfer, true))
            return;
    }
}
