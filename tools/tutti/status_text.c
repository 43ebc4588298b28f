/* Prints a diagnosis for people: the causes first, and no more than fits on a screen. */
#include "tools/tutti/output.h"
#include "tools/tutti/status_graph.h"

#include <ctype.h>

enum { MOST_CULPRITS = 3, MOST_DEADLOCKS = 2, MOST_STEPS = 6, MOST_FAILURES = 2, MOST_CALLS = 8, MOST_LATE = 3 };
enum { MOST_LAST_CALLS = 4 };
/* A rank's calls are dated to within a second. */
#define RECENT (2 * TUTTI_SECOND)

struct line {
    char text[2 * TUTTI_MESSAGE_BYTES];
};
#define ADD(line, ...) tutti_append((line)->text, sizeof((line)->text), __VA_ARGS__)

/* A line that is not indented starts a sentence. */
static void finish(struct line *line) {
    *line->text = (char)toupper((unsigned char)*line->text);
    print_escaped_line("%s", line->text);
    *line->text = '\0';
}

static const char *by_count(const struct list *ranks, const char *for_one, const char *for_several) {
    return ranks->items_count == 1 ? for_one : for_several;
}

static const struct rank *first_of(const struct survey *survey, const struct list *ranks) {
    return survey->ranks[ranks->items[0]];
}

static struct ranges name_ranks(const struct survey *survey, const struct list *ranks) {
    struct list numbers = {0};
    FOR_EACH_ITEM (rank, ranks)
        list_append(&numbers, (size_t)survey->ranks[rank]->number);
    list_sort(&numbers);
    struct ranges ranges = fold_into_ranges(&numbers);
    free(numbers.items);
    return ranges;
}

/* Of several ranks, it says where the first is. */
static void add_ranks_and_place(struct line *line, const struct survey *survey, const struct list *ranks) {
    const struct rank *first = first_of(survey, ranks);
    const struct tutti_card *card = &first->process->card;
    if (ranks->items_count == 1)
        ADD(line, "%s", tutti_name_rank(first->number, card->host, card->pid).text);
    else
        ADD(line, "%s (rank %d on %s, pid %d)", name_ranks(survey, ranks).text, first->number, card->host, card->pid);
}

static void add_duration(struct line *line, int64_t duration) {
    const int64_t seconds = duration / TUTTI_SECOND;
    if (seconds < 10)
        ADD(line, "%.1f s", (double)duration / TUTTI_SECOND);
    else if (seconds < 600)
        ADD(line, "%d s", (int)seconds);
    else
        ADD(line, "%d min", (int)(seconds / 60));
}

static void add_call(struct line *line, const struct comm *comm, struct tutti_signature call) {
    call = in_job_terms(comm, call);
    ADD(line, "%s", tutti_signature_describe(&call).text);
}

static void add_blocked_call(struct line *line, const struct blocked_call *call) {
    if (call->function)
        ADD(line, "%s", call->function);
    else
        add_call(line, call->comm, call->entry.signature);
    ADD(line, " of %s", name_comm(call->comm).text);
}

/* ---- Blocked calls ---- */

static bool is_message(const struct blocked_call *call) {
    return !call->function && tutti_has_peer(call->entry.signature.collective);
}

/* `call` may stand for `more` others too. */
static void print_wait(const struct survey *survey, const struct blocked_call *call, size_t more) {
    struct line line = {""};
    ADD(&line, "  %s %s waited ", name_ranks(survey, &call->waiters).text, by_count(&call->waiters, "has", "have"));
    add_duration(&line, call->longest_wait);
    ADD(&line, " in ");
    add_blocked_call(&line, call);
    if (more)
        ADD(&line, " and %zu like it", more);
    if (call->is_queued && !call->entry.signature.on_gpu)
        ADD(&line, ", which is queued,");
    if (call->awaited.items_count)
        ADD(&line, " %s %s",
            !is_message(call) || call->has_both_directions ? "for"
            : call->entry.sends                            ? "to send to"
                                                           : "to receive from",
            name_ranks(survey, &call->awaited).text);
    finish(&line);
}

enum folding { APART, BY_NAME_AND_KIND, BY_KIND };

static bool are_alike(const struct blocked_call *one, const struct blocked_call *other, enum folding folding) {
    return one == other ||
           (folding != APART && (folding == BY_KIND || strcmp(one->comm->name.given, other->comm->name.given) == 0) &&
            !one->function == !other->function &&
            one->entry.signature.collective == other->entry.signature.collective &&
            one->is_queued == other->is_queued && (!is_message(one) || one->entry.sends == other->entry.sends));
}

/* Lists the call that stands for each line, and stops once they are too many. */
static struct list choose_lines(const struct diagnosis *diagnosis, const bool *is_shown, enum folding folding) {
    struct list lines = {0};
    for (size_t i = 0; i < diagnosis->calls_count && lines.items_count <= MOST_CALLS; i++) {
        bool has_line = is_shown[i];
        FOR_EACH_ITEM (line, &lines)
            has_line |= are_alike(&diagnosis->calls[line], &diagnosis->calls[i], folding);
        if (!has_line)
            list_append(&lines, i);
    }
    return lines;
}

static void print_like_waits(const struct diagnosis *diagnosis, const bool *is_shown, const struct blocked_call *first,
                             enum folding folding) {
    struct blocked_call sum = *first;
    size_t count = 0;
    sum.waiters = sum.awaited = (struct list){0};
    for (size_t i = 0; i < diagnosis->calls_count; i++) {
        const struct blocked_call *call = &diagnosis->calls[i];
        if (is_shown[i] || !are_alike(first, call, folding))
            continue;
        count++;
        sum.longest_wait = tutti_later(sum.longest_wait, call->longest_wait);
        list_extend(&sum.waiters, &call->waiters);
        list_extend(&sum.awaited, &call->awaited);
    }
    list_sort(&sum.waiters);
    print_wait(diagnosis->survey, &sum, count - 1);
    free(sum.waiters.items);
    free(sum.awaited.items);
}

/* Prints the calls that have not been shown, and folds them no more than it must. */
static void print_waits(const struct diagnosis *diagnosis, const bool *is_shown) {
    enum folding folding = APART;
    struct list lines;
    for (; (lines = choose_lines(diagnosis, is_shown, folding)).items_count > MOST_CALLS && folding < BY_KIND;
         folding++)
        free(lines.items);
    if (lines.items_count)
        puts(diagnosis->deadlocks_count ? "Also blocked:" : "Blocked:");
    FOR_EACH_ITEM (line, &lines)
        print_like_waits(diagnosis, is_shown, &diagnosis->calls[line], folding);
    if (lines.items_count > MOST_CALLS)
        puts("  and perhaps more, which --json lists");
    free(lines.items);
}

/* ---- Causes ---- */

static void print_deadlock(const struct diagnosis *diagnosis, const struct deadlock *deadlock, bool *is_shown) {
    const struct list *cycle = &deadlock->cycle;
    struct line line = {"Deadlock: "};
    bool is_queued = false;
    for (size_t step = 0; step < cycle->items_count; step++) {
        const struct blocked_call *call = &diagnosis->calls[cycle->items[step]];
        is_queued |= call->is_queued;
        if (step < MOST_STEPS)
            ADD(&line, "%s in %s -> ", name_ranks(diagnosis->survey, &call->waiters).text, name_comm(call->comm).text);
    }
    if (cycle->items_count > MOST_STEPS)
        ADD(&line, "%zu more -> ", cycle->items_count - MOST_STEPS);
    ADD(&line, "%s", name_ranks(diagnosis->survey, &diagnosis->calls[cycle->items[0]].waiters).text);
    finish(&line);
    for (size_t step = 0; step < cycle->items_count && step < MOST_STEPS; step++) {
        print_wait(diagnosis->survey, &diagnosis->calls[cycle->items[step]], 0);
        is_shown[cycle->items[step]] = true;
    }
    if (is_queued)
        puts("  A program that is not waiting for its queued call may yet make the call that ends this.");
}

static void add_omission(struct line *line, const struct culprits *culprits) {
    struct blocked_call owed = *culprits->call, *call = &owed;
    if (is_message(call))
        owed.entry = find_wait_for(call, culprits->member);
    const char *has = by_count(&culprits->ranks, "it has", "they have");
    const bool has_called = !call->function && !is_message(call) && !has_yet_to_call(culprits->member, call);
    if (!culprits->member->status && !call->function)
        ADD(line, ": %s destroyed %s, and so left out ", has, name_comm(call->comm).text);
    else if (is_message(call))
        ADD(line, ": %s not made the %s for ", has, call->entry.sends ? "receive" : "send");
    else
        ADD(line, ": %s %s ", has,
            !has_called                    ? "not called"
            : call->entry.signature.on_gpu ? "queued"
                                           : "just called");
    add_blocked_call(line, call);
    if (has_called && call->entry.signature.on_gpu)
        ADD(line, ", but other work comes before that on the GPU");
}

static void add_last_call(struct line *line, const struct member *member) {
    const struct tutti_call_entry call = find_last_call(member);
    const struct comm *comm = member->comm;
    add_call(line, comm, call.signature);
    if (tutti_has_peer(call.signature.collective) && call.peer >= 0 && call.peer < comm->nranks &&
        comm->members[call.peer].process)
        ADD(line, " %s rank %d", call.sends ? "to" : "from", comm->members[call.peer].rank->number);
    ADD(line, " of %s", name_comm(comm).text);
    if (member->status && member->status->active_since < RECENT)
        ADD(line, ", a moment ago");
    else if (member->status)
        ADD(line, ", %d s ago", (int)(member->status->active_since / TUTTI_SECOND));
}

/* Calls of different communicators that are close in time cannot be put in order, so each may be the last. */
static size_t choose_last_calls(const struct rank *rank, const struct member *here, const struct member **chosen) {
    size_t count = 0;
    const int64_t newest = rank->members_count && rank->members[0]->status ? rank->members[0]->status->active_since : 0;
    if (here && find_last_call(here).signature.sequence)
        chosen[count++] = here;
    for (size_t i = 0; i < rank->members_count && count < MOST_LAST_CALLS; i++) {
        const struct member *member = rank->members[i];
        if (member != here && find_last_call(member).signature.sequence &&
            (!member->status || member->status->active_since < newest + RECENT))
            chosen[count++] = member;
    }
    return count;
}

static void print_doings(const struct survey *survey, const struct culprits *culprits) {
    const struct rank *rank = first_of(survey, &culprits->ranks);
    const struct member *chosen[MOST_LAST_CALLS];
    const size_t count = choose_last_calls(rank, culprits->member, chosen);
    const char *known = culprits->presence == PRESENT ? "" : " known";
    struct line line = {""};
    char whose[32] = "Its";
    if (culprits->ranks.items_count > 1)
        snprintf(whose, sizeof whose, "Rank %d's", rank->number);
    if (count > 1)
        printf("  %s last%s calls, by communicator:\n", whose, known);
    for (size_t i = 0; i < count; i++) {
        ADD(&line, count > 1 ? "    " : "  %s last%s call was ", whose, known);
        add_last_call(&line, chosen[i]);
        ADD(&line, "%s", count > 1 ? "" : ".");
        finish(&line);
    }
    if (describe_main_thread(rank->process))
        printf("  %s main thread is %s%s.\n", whose, describe_main_thread(rank->process),
               count ? "" : ", and it has made no call yet");
}

static void print_culprits(const struct survey *survey, const struct culprits *culprits) {
    static const char *const absences[][2] = {
        [STOPPED] = {"is stopped", "are stopped"},
        [SILENT] = {"is stopped or frozen", "are stopped or frozen"},
        [UNREACHABLE] = {"cannot be reached from this host", "cannot be reached from this host"},
        [GONE] = {"has died or left", "have died or left"}};
    const struct list *ranks = &culprits->ranks;
    struct line line = {""};
    add_ranks_and_place(&line, survey, ranks);
    if (culprits->presence != PRESENT)
        ADD(&line, " %s%s", absences[culprits->presence][ranks->items_count > 1],
            culprits->held_up.items_count ? ", and" : "");
    if (culprits->held_up.items_count)
        ADD(&line, " %s up %s", by_count(ranks, "holds", "hold"), name_ranks(survey, &culprits->held_up).text);
    if (culprits->presence == PRESENT)
        add_omission(&line, culprits);
    ADD(&line, ".");
    finish(&line);
}

static void print_all_culprits(const struct diagnosis *diagnosis) {
    struct list others = {0};
    for (size_t i = 0; i < diagnosis->culprits_count; i++) {
        if (i < MOST_CULPRITS)
            print_culprits(diagnosis->survey, &diagnosis->culprits[i]);
        else
            list_extend(&others, &diagnosis->culprits[i].ranks);
        if (i == 0)
            print_doings(diagnosis->survey, diagnosis->culprits);
    }
    if (others.items_count)
        printf("Also late or missing: %s.\n", name_ranks(diagnosis->survey, &others).text);
    free(others.items);
}

/* These calls wait for no known rank. */
static void print_dead_ends(const struct diagnosis *diagnosis) {
    size_t lines = 0;
    for (size_t i = 0; i < diagnosis->calls_count && lines < MOST_CULPRITS; i++) {
        const struct blocked_call *call = &diagnosis->calls[i];
        struct line line = {""};
        if (call->absent.items_count) {
            ADD(&line, "The init of %s lacks its %s of %d", name_comm(call->comm).text,
                fold_into_ranges(&call->absent).text, call->comm->nranks);
            ADD(&line, call->comm->lacks_root ? ", as far as can be seen from this host." : ".");
        } else if (!call->awaited.items_count) {
            ADD(&line, "No rank is missing from ");
            add_blocked_call(&line, call);
            ADD(&line, ", but no data moves for ");
            add_ranks_and_place(&line, diagnosis->survey, &call->waiters);
            ADD(&line, ". Check the network.");
        } else {
            continue;
        }
        finish(&line);
        lines++;
    }
}

static void print_failures(const struct diagnosis *diagnosis) {
    struct list others = {0};
    for (size_t i = 0; i < diagnosis->failures_count; i++) {
        const struct failure *failure = &diagnosis->failures[i];
        if (i < MOST_FAILURES)
            print_escaped_line("A communicator has failed on %s: %s",
                               name_ranks(diagnosis->survey, &failure->ranks).text, failure->message);
        else
            list_extend(&others, &failure->ranks);
    }
    if (others.items_count)
        printf("There are other failures on %s, which --json lists.\n", name_ranks(diagnosis->survey, &others).text);
    free(others.items);
}

/* ---- The whole ---- */

static void print_lateness(const struct survey *survey, int samples) {
    struct list shown = {0};
    struct line line = {""};
    for (size_t place = 0; place < MOST_LATE; place++) {
        const struct rank *worst = NULL;
        for (size_t i = 0; i < survey->ranks_count; i++)
            if (survey->ranks[i]->times_last > (worst ? worst->times_last : 0) && !list_has(&shown, i))
                worst = survey->ranks[i];
        if (!worst)
            break;
        list_append(&shown, worst->index);
        list_sort(&shown);
        if (place)
            ADD(&line, "; then rank %d, in %d", worst->number, worst->times_last);
        else
            ADD(&line, "Most often last: %s, in %d of %d samples",
                tutti_name_rank(worst->number, worst->process->card.host, worst->process->card.pid).text,
                worst->times_last, samples);
    }
    if (!shown.items_count)
        ADD(&line, "No rank was late in %d samples", samples);
    ADD(&line, ".");
    finish(&line);
    free(shown.items);
}

static void print_summary(const struct diagnosis *diagnosis) {
    const struct survey *survey = diagnosis->survey;
    struct list hosts = {0};
    for (size_t i = 0; i < survey->ranks_count; i++)
        list_append(&hosts, tutti_hash_text(0, survey->ranks[i]->process->card.host) >> 34);
    list_sort(&hosts);
    printf("%sSeen: %zu rank%s on %zu host%s, with %d communicator%s.\n",
           diagnosis->calls_count ? "" : "No rank is blocked. ", survey->ranks_count,
           survey->ranks_count == 1 ? "" : "s", hosts.items_count, by_count(&hosts, "", "s"), survey->open_comms,
           survey->open_comms == 1 ? "" : "s");
    free(hosts.items);
}

void print_text(const struct diagnosis *diagnosis, int samples) {
    bool *is_shown = allocate(diagnosis->calls_count, sizeof(bool));
    if (samples)
        print_lateness(diagnosis->survey, samples);
    for (size_t i = 0; i < diagnosis->deadlocks_count && i < MOST_DEADLOCKS; i++)
        print_deadlock(diagnosis, &diagnosis->deadlocks[i], is_shown);
    if (diagnosis->deadlocks_count > MOST_DEADLOCKS)
        printf("Deadlocks in all: %zu.\n", diagnosis->deadlocks_count);
    print_all_culprits(diagnosis);
    print_dead_ends(diagnosis);
    print_failures(diagnosis);
    print_waits(diagnosis, is_shown);
    print_summary(diagnosis);
    free(is_shown);
}
