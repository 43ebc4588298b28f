#include "core/launcher/job.h"

#include "core/util/log.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#define BY_HAND "give each process TUTTI_RANK, TUTTI_NRANKS and NCCL_COMM_ID"

enum { PROBLEM_BYTES = 192 };
static const char blanks[] = " \t\r\n";

/* Innermost first: mpirun and mpiexec start their daemons through srun, whose variables the ranks inherit. */
static const struct description {
    enum tutti_launcher launcher;
    const char *rank, *size, *local_rank;
    const char *signs[2]; /* show the launcher, if rank and size do not: batch scripts have SLURM_PROCID too */
    const char *needs[3]; /* to find the other ranks */
    const char *id[2];    /* the same on all ranks of one run, and on no others */
} descriptions[] = {
    {TUTTI_BY_SETTINGS, "TUTTI_RANK", "TUTTI_NRANKS", .needs = {"TUTTI_UNIQUE_ID or NCCL_COMM_ID"}},
    {TUTTI_TORCHRUN, "RANK", "WORLD_SIZE", "LOCAL_RANK", .needs = {"MASTER_ADDR", "MASTER_PORT"}},
    {TUTTI_PMIX, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     .needs = {"PMIX_NAMESPACE"}, .id = {"PMIX_NAMESPACE"}},
    {TUTTI_PMI, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", .needs = {"PMI_FD"}},
    {TUTTI_PALS, "PALS_RANKID", "PALS_APINFO", "PALS_LOCAL_RANKID", .needs = {"PALS_APID"}, .id = {"PALS_APID"}},
    {TUTTI_WITHOUT_EXCHANGE, "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", .signs = {"FLUX_TASK_RANK"},
     .needs = {"NCCL_COMM_ID"}, .id = {"FLUX_JOB_ID"}},
    {TUTTI_WITHOUT_EXCHANGE, "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK",
     .needs = {"NCCL_COMM_ID"}},
    {TUTTI_WITHOUT_EXCHANGE, "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK",
     .needs = {"NCCL_COMM_ID"}},
    {TUTTI_WITHOUT_EXCHANGE, "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", .needs = {"NCCL_COMM_ID"}},
    {TUTTI_PMIX, "PMIX_RANK", "SLURM_STEP_NUM_TASKS", .signs = {"PMIX_RANK"}, .needs = {"PMIX_NAMESPACE"},
     .id = {"PMIX_NAMESPACE"}},
    {TUTTI_SLURM, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID",
     .signs = {"SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"},
     .needs = {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NODELIST"}, .id = {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
};
enum { DESCRIPTIONS = TUTTI_LENGTH(descriptions) };

/* Variables that give a rank but no size. Even rank 0 is refused, unless a plain batch script or shell may set it. */
static const struct stray_rank {
    const char *variable, *launcher;
    bool zero_may_be_alone;
} stray_ranks[] = {
    {"ALPS_APP_PE", "aprun", false},      {"JOB_COMPLETION_INDEX", "an indexed Kubernetes Job", false},
    {"LSF_PM_TASKID", "blaunch", false},  {"MP_CHILD", "poe", false},
    {"MPIRUN_RANK", "mpirun_rsh", false}, {"PMI_ID", "mpiexec", false},
    {"LOCAL_RANK", "a launcher", true},   {"PBS_NODENUM", "pbsdsh", true},
    {"PBS_VNODENUM", "pbsdsh", true},     {"SLURM_PROCID", "srun", true},
};

/* What the environment holds of one launcher's variables. */
struct reading {
    const struct description *description;
    const char *sign; /* a variable that is set; null if this launcher is not there */
    int64_t rank, size;
    char missing[192];
    char malformed[PROBLEM_BYTES]; /* what is wrong with the rank or the size, which then counts as missing */
};

/* Takes what Python's int() does, with which PyTorch reads its variables: blanks, a sign, and underscores. */
static bool parse_number(const char *text, int64_t *number) {
    char digits[32] = "", *end;
    for (size_t used = 0; *text && used + 1 < sizeof digits; text++)
        if (*text != '_' || !used || !isdigit((unsigned char)text[-1]) || !isdigit((unsigned char)text[1]))
            digits[used++] = *text;
    *number = strtoll(digits, &end, 10);
    return !*text && end > digits && !end[strspn(end, blanks)];
}

/* Scripts set -1 to say that there is no launcher. */
static bool is_set(const char *name) {
    const char *text = tutti_job_variable(name);
    int64_t number;
    return text && text[strspn(text, blanks)] && !(parse_number(text, &number) && number < 0);
}

/* Returns -1 if the variable is unset, or is not in the range. In the second case it fills `problem`, if that is empty.
 */
static int64_t read_number(const char *name, int64_t least, int64_t most, char problem[PROBLEM_BYTES]) {
    const char *text = tutti_job_variable(name);
    int64_t number;
    if (text && parse_number(text, &number) && number >= least && number <= most)
        return number;
    if (text && !*problem)
        tutti_append(problem, PROBLEM_BYTES, "%s=%.64s is not a whole number from %" PRId64 " to %" PRId64, name, text,
                     least, most);
    return -1;
}

ncclResult_t tutti_job_number(const char *name, int64_t least, int64_t most, int64_t *number) {
    char problem[PROBLEM_BYTES] = "";
    *number = read_number(name, least, most, problem);
    return *problem ? TUTTI_FAIL(ncclInvalidArgument, "%s", problem) : ncclSuccess;
}

int tutti_job_own_rank(void) {
    char problem[PROBLEM_BYTES] = "";
    for (int i = 0; i < DESCRIPTIONS; i++)
        if (is_set(descriptions[i].rank))
            return (int)read_number(descriptions[i].rank, 0, TUTTI_MAX_RANKS - 1, problem);
    return TUTTI_NO_RANK;
}

static void note_missing(struct reading *reading, const char *name) {
    tutti_append(reading->missing, sizeof reading->missing, "%s%s", *reading->missing ? ", " : "", name);
}

static void read_pals_size(struct reading *reading) {
    struct tutti_pals_job pals;
    const char *problem = tutti_pals_read(&pals);
    if (problem)
        tutti_append(reading->missing, sizeof reading->missing, "a usable PALS_APINFO (%s)", problem);
    else
        reading->size = pals.nranks;
}

static void read_rank_and_size(const struct tutti_settings *settings, struct reading *reading) {
    const struct description *from = reading->description;
    if (from->launcher == TUTTI_BY_SETTINGS) {
        reading->rank = settings->rank;
        reading->size = settings->nranks;
        reading->sign = settings->rank >= 0     ? from->rank
                        : settings->nranks >= 0 ? from->size
                        : settings->unique_id   ? "TUTTI_UNIQUE_ID"
                                                : NULL;
        return;
    }
    if (from->launcher == TUTTI_PALS && tutti_pals_is_from_slurm())
        return;
    const char *first = *from->signs ? from->signs[0] : from->rank,
               *second = *from->signs ? from->signs[1] : from->size;
    reading->sign = is_set(first) ? first : is_set(second) ? second : NULL;
    if (!reading->sign)
        return;
    if (is_set(from->rank))
        reading->rank = read_number(from->rank, 0, TUTTI_MAX_RANKS - 1, reading->malformed);
    if (from->launcher == TUTTI_PALS)
        read_pals_size(reading);
    else if (is_set(from->size))
        reading->size = read_number(from->size, 1, TUTTI_MAX_RANKS, reading->malformed);
}

static void read_description(const struct tutti_settings *settings, const struct description *from,
                             struct reading *reading) {
    *reading = (struct reading){.description = from, .rank = -1, .size = -1};
    read_rank_and_size(settings, reading);
    bool lacks_size = reading->size < 0 && !*reading->missing;
    if (reading->rank < 0)
        note_missing(reading, from->rank);
    if (lacks_size)
        note_missing(reading, from->size);
    bool has_own_rendezvous = from->launcher != TUTTI_BY_SETTINGS && from->launcher != TUTTI_WITHOUT_EXCHANGE;
    bool needs_rendezvous = (reading->size != 1 || has_own_rendezvous) && !settings->unique_id && !settings->comm_id;
    for (size_t i = 0; needs_rendezvous && i < TUTTI_LENGTH(from->needs) && from->needs[i]; i++)
        if (!tutti_job_variable(from->needs[i]))
            note_missing(reading, from->needs[i]);
}

/* Batch scripts often export a part of a launcher's variables. That does no harm if they tell the truth. */
static ncclResult_t check_partial(const struct reading *part, const struct reading *whole) {
    if (*part->malformed && !whole)
        return TUTTI_FAIL(ncclInvalidArgument, "%s", part->malformed);
    if (*part->malformed)
        tutti_warn_once("%s, and is ignored", part->malformed);
    if (!part->sign || (!whole && part->size == 1 && part->rank <= 0))
        return ncclSuccess;
    if (!whole)
        return TUTTI_FAIL(ncclInvalidUsage, "the job is described in part: %s is set, so set %s too; or " BY_HAND,
                          part->sign, part->missing);
    bool size_differs = part->size >= 0 && part->size != whole->size;
    if (!size_differs && (part->rank < 0 || part->rank == whole->rank))
        return ncclSuccess;
    return TUTTI_FAIL(ncclInvalidUsage, "%s=%" PRId64 " contradicts %s=%" PRId64 ": unset it, or set %s too",
                      size_differs ? part->description->size : part->description->rank,
                      size_differs ? part->size : part->rank,
                      size_differs ? whole->description->size : whole->description->rank,
                      size_differs ? whole->size : whole->rank, part->missing);
}

/* If such a process ran as a job of one rank, its all-reduce would silently return its own input. */
static ncclResult_t refuse_stray_rank(void) {
    for (const struct stray_rank *stray = stray_ranks; stray < stray_ranks + TUTTI_LENGTH(stray_ranks); stray++) {
        const char *value = tutti_job_variable(stray->variable);
        int64_t number;
        if (value && !(stray->zero_may_be_alone && parse_number(value, &number) && number <= 0))
            return TUTTI_FAIL(
                ncclInvalidUsage,
                "%s=%s shows that %s started this process as part of a job, whose size is not known: " BY_HAND
                ". To run it alone, set TUTTI_RANK=0 and TUTTI_NRANKS=1",
                stray->variable, value, stray->launcher);
    }
    return ncclSuccess;
}

/* A script may make one job of several runs of torchrun, by giving their ranks a larger WORLD_SIZE. */
static bool is_one_run(const struct reading *chosen) {
    const char *run = tutti_job_variable("TORCHELASTIC_RUN_ID"), *size = tutti_job_variable("ROLE_WORLD_SIZE");
    return chosen->description->launcher == TUTTI_TORCHRUN && run && strcmp(run, "none") != 0 &&
           (!size || strtoll(size, NULL, 10) == chosen->size);
}

/* The id comes from the launcher that numbered the ranks. Ranks numbered by hand may come from several of its runs. */
static struct tutti_job_id identify(const struct tutti_settings *settings, const struct reading *chosen) {
    struct tutti_job_id id = {0};
    for (size_t i = 0; i < TUTTI_LENGTH(chosen->description->id); i++)
        tutti_job_id_add(&id, chosen->description->id[i]);
    if (is_one_run(chosen) && !settings->job_key)
        tutti_job_id_add(&id, "TORCHELASTIC_RUN_ID");
    return id.hash ? id : tutti_job_id_from_scheduler(settings);
}

static ncclResult_t fill_in(const struct reading *chosen, const struct reading *end, struct tutti_job *job) {
    const struct description *from = chosen->description;
    if (chosen->rank >= chosen->size)
        return TUTTI_FAIL(ncclInvalidArgument, "%s=%" PRId64 " is not below %s=%" PRId64, from->rank, chosen->rank,
                          from->size, chosen->size);
    *job = (struct tutti_job){.launcher = from->launcher, .rank = (int)chosen->rank, .nranks = (int)chosen->size};
    int64_t local_rank = -1;
    char problem[PROBLEM_BYTES] = "";
    for (const struct reading *same = chosen; same < end; same++) {
        if (same->rank != chosen->rank || same->size != chosen->size || *same->missing)
            continue;
        job->is_slurm_step |= same->description->launcher == TUTTI_SLURM;
        if (local_rank < 0 && is_set(same->description->local_rank))
            local_rank = read_number(same->description->local_rank, 0, TUTTI_MAX_RANKS - 1, problem);
    }
    if (*problem)
        tutti_warn_once("%s, and is ignored", problem);
    job->local_rank = local_rank < 0 ? job->rank : (int)local_rank;
    return ncclSuccess;
}

ncclResult_t tutti_job_find(const struct tutti_settings *settings, struct tutti_job *job) {
    struct reading readings[DESCRIPTIONS] = {0}, *chosen = NULL, *end = readings + DESCRIPTIONS;
    *job = (struct tutti_job){.nranks = 1};
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < DESCRIPTIONS; i++) {
        if (chosen && descriptions[i].launcher != TUTTI_SLURM)
            continue;
        read_description(settings, &descriptions[i], &readings[i]);
        if (!chosen && !*readings[i].missing)
            chosen = &readings[i];
    }
    /* Another launcher may have been started from a shell that is itself a Slurm step of one task. */
    bool may_be_stray = !chosen || (chosen->description->launcher == TUTTI_SLURM && chosen->size == 1);
    for (const struct reading *part = readings; !result && part < (chosen ? chosen : end); part++) {
        result = check_partial(part, chosen);
        may_be_stray &= part->size != 1;
    }
    if (!result && may_be_stray)
        result = refuse_stray_rank();
    if (result || !chosen)
        return result;
    result = fill_in(chosen, end, job);
    job->id = identify(settings, chosen);
    return result;
}
