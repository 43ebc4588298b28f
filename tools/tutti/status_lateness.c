/* Finds out by sampling which rank is last, with no clock and no work in the ranks' calls.
 *
 * Ranks answer at different moments, so one round cannot show who is ahead. But if a rank was in a collective in the
 * first round, one that has not called it by the second is surely late. A GPU runs behind its program's calls, so there
 * the late rank is the one whose kernels were not waiting while another's were. */
#include "tools/tutti/status_graph.h"

static bool waits_on_gpu(const struct tutti_comm_status *status) {
    return status->waits[TUTTI_DEVICE].count || status->waits[TUTTI_DEVICE].has_brief;
}

static bool is_working(const struct member *member) {
    return member->status && member->status->has_joined && !member->status->has_failed;
}

void begin_sample(const struct survey *survey) {
    for (size_t i = 0; i < survey->comms_count; i++) {
        FOR_EACH_MEMBER (member, survey->comms[i]) {
            const struct tutti_comm_status *status = is_working(member) ? member->status : NULL;
            const bool is_in_collective =
                status && status->is_in_call && !tutti_has_peer(status->last_call.signature.collective);
            member->before.collective = is_in_collective ? status->sequence : 0;
            member->before.was_idle_on_gpu = status && !waits_on_gpu(status);
        }
    }
}

static bool keeps_waiting_on_gpu(const struct member *member) {
    return waits_on_gpu(member->status) && !member->before.was_idle_on_gpu;
}

static void judge_comm(const struct comm *comm, bool *is_late, bool *is_waiting) {
    const struct member *front = NULL, *back = NULL;
    bool gpu_waits = false;
    FOR_EACH_MEMBER (member, comm) {
        if (!is_working(member))
            continue;
        gpu_waits |= keeps_waiting_on_gpu(member);
        if (member->before.collective &&
            (!front || tutti_is_before(front->before.collective, member->before.collective)))
            front = member;
        if (!back || tutti_is_before(member->status->sequence, back->status->sequence))
            back = member;
    }
    FOR_EACH_MEMBER (member, comm) {
        if (!is_working(member))
            continue;
        const uint32_t sequence = member->status->sequence;
        is_late[member->rank->index] |= (front && tutti_is_before(sequence, front->before.collective)) ||
                                        (gpu_waits && member->before.was_idle_on_gpu && !waits_on_gpu(member->status));
        is_waiting[member->rank->index] |=
            keeps_waiting_on_gpu(member) ||
            (back && member->status->is_in_call && tutti_is_before(back->status->sequence, sequence));
    }
}

/* A rank that is late for one communicator because it waits in another is not to blame. */
void end_sample(const struct diagnosis *diagnosis) {
    const struct survey *survey = diagnosis->survey;
    bool *is_late = allocate(survey->ranks_count, sizeof(bool)),
         *is_waiting = allocate(survey->ranks_count, sizeof(bool));
    for (size_t i = 0; i < survey->comms_count; i++)
        judge_comm(survey->comms[i], is_late, is_waiting);
    for (size_t i = 0; i < diagnosis->calls_count; i++)
        FOR_EACH_ITEM (rank, &diagnosis->calls[i].waiters)
            is_waiting[rank] |= !diagnosis->calls[i].is_queued;
    for (size_t i = 0; i < diagnosis->culprits_count; i++)
        FOR_EACH_ITEM (rank, &diagnosis->culprits[i].ranks)
            is_late[rank] |= diagnosis->culprits[i].held_up.items_count > 0;
    for (size_t rank = 0; rank < survey->ranks_count; rank++)
        survey->ranks[rank]->times_last += is_late[rank] && !is_waiting[rank];
    free(is_late);
    free(is_waiting);
}
