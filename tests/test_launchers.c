/* Reading launchers' variables, which are set by hand here. The real launchers are in tests/integration. */
#include "core/launcher/job.h"
#include "core/launcher/slurm.h"
#include "plugins/common/tcp.h"
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/isolation.h"
#include "tests/support/job.h"
#include "tests/support/variables.h"

#include <stdlib.h>
#include <sys/socket.h>

#define STEP                                                                                                           \
    "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=a SLURMD_NODENAME=a SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 "    \
    "SLURM_LOCALID=0 "
#define MASTER "MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 "

struct finding {
    const char *variables;
    struct tutti_job job;
};

static void find_job(void *argument) {
    const struct finding *expected = argument;
    struct tutti_settings settings;
    struct tutti_job job = {0};
    set_variables(expected->variables);
    assert_ok(tutti_settings_load(&settings) || tutti_job_find(&settings, &job));
    if (job.launcher != expected->job.launcher || job.rank != expected->job.rank ||
        job.nranks != expected->job.nranks || job.local_rank != expected->job.local_rank)
        fail_msg("%s: launcher %d, rank %d of %d, local %d", expected->variables, job.launcher, job.rank, job.nranks,
                 job.local_rank);
    tutti_settings_free(&settings);
}

static void the_innermost_launcher_counts(void **state) {
#define JOB(launcher, rank, nranks, local)                                                                             \
    { launcher, rank, nranks, .local_rank = (local) }
    struct finding cases[] = {
        {"", JOB(TUTTI_NO_LAUNCHER, 0, 1, 0)},
        {"SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4", JOB(TUTTI_NO_LAUNCHER, 0, 1, 0)},
        {"WORLD_SIZE=1", JOB(TUTTI_NO_LAUNCHER, 0, 1, 0)},
        {"SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_ARRAY_TASK_ID=3", JOB(TUTTI_NO_LAUNCHER, 0, 1, 0)},
        {"PBS_JOBID=7 PBS_NODENUM=0 PBS_VNODENUM=0 PBS_NP=8 PBS_ARRAY_INDEX=3", JOB(TUTTI_NO_LAUNCHER, 0, 1, 0)},
        {"LSB_JOBID=7 LSB_DJOB_NUMPROC=8 LSB_JOBINDEX=3 LOCAL_RANK=-1", JOB(TUTTI_NO_LAUNCHER, 0, 1, 0)},
        {"JOB_ID=7 NSLOTS=8 SGE_TASK_ID=3 FLUX_JOB_SIZE=4", JOB(TUTTI_NO_LAUNCHER, 0, 1, 0)},
        {"JOB_COMPLETION_INDEX=3 WORLD_SIZE=1", JOB(TUTTI_NO_LAUNCHER, 0, 1, 0)},
        {"JOB_COMPLETION_INDEX=3 TUTTI_RANK=0 TUTTI_NRANKS=1", JOB(TUTTI_BY_SETTINGS, 0, 1, 0)},
        {"FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1", JOB(TUTTI_WITHOUT_EXCHANGE, 0, 1, 0)},
        {"FLUX_TASK_RANK=2 FLUX_JOB_SIZE=4 PMI_RANK=2 PMI_SIZE=4 PMI_FD=9", JOB(TUTTI_PMI, 2, 4, 2)},
        {STEP "JSM_NAMESPACE_RANK=5 JSM_NAMESPACE_SIZE=8 JSM_NAMESPACE_LOCAL_RANK=1 NCCL_COMM_ID=a:1",
         JOB(TUTTI_WITHOUT_EXCHANGE, 5, 8, 1)},
        {STEP "PALS_APID=7.3 PALS_RANKID=0 PALS_APINFO=gone", JOB(TUTTI_SLURM, 1, 2, 0)},
        {STEP "SLURM_NTASKS=16", JOB(TUTTI_SLURM, 1, 2, 0)},
        {STEP MASTER "WORLD_SIZE=2", JOB(TUTTI_SLURM, 1, 2, 0)},
        {STEP "PMI_RANK=1 PMI_SIZE=2", JOB(TUTTI_SLURM, 1, 2, 0)},
        {STEP "PMI_RANK=1 PMI_SIZE=2 PMI_FD=9", JOB(TUTTI_PMI, 1, 2, 0)},
        {STEP "PMIX_RANK=1 PMIX_NAMESPACE=x", JOB(TUTTI_PMIX, 1, 2, 0)},
        {STEP "PMIX_RANK=1 PMIX_NAMESPACE=x PMI_RANK=5 PMI_SIZE=8 PMI_FD=9", JOB(TUTTI_PMI, 5, 8, 5)},
        {STEP "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 PMIX_RANK=5 PMIX_NAMESPACE=x",
         JOB(TUTTI_PMIX, 5, 8, 1)},
        {STEP MASTER "RANK=6 WORLD_SIZE=8 LOCAL_RANK=2", JOB(TUTTI_TORCHRUN, 6, 8, 2)},
        {MASTER "RANK=+1\r WORLD_SIZE=\t1_024\r LOCAL_RANK=01\r", JOB(TUTTI_TORCHRUN, 1, 1024, 1)},
        {MASTER "RANK=1 WORLD_SIZE=2 LOCAL_RANK=-1", JOB(TUTTI_TORCHRUN, 1, 2, 1)},
        {MASTER "RANK=1 WORLD_SIZE=2 LOCAL_RANK=cuda:0", JOB(TUTTI_TORCHRUN, 1, 2, 1)},
        {"RANK=-1 WORLD_SIZE=-1 LOCAL_RANK=0\r", JOB(TUTTI_NO_LAUNCHER, 0, 1, 0)},
        {STEP "RANK=$SLURM_PROCID WORLD_SIZE=2", JOB(TUTTI_SLURM, 1, 2, 0)},
        {STEP "RANK=-1 TUTTI_RANK=2 TUTTI_NRANKS=3 NCCL_COMM_ID=a:1", JOB(TUTTI_BY_SETTINGS, 2, 3, 2)},
    };
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++)
        run_child(find_job, &cases[i]);
}

static void a_bad_environment_is_an_error_that_names_the_variables(void **state) {
    static const struct misuse cases[] = {
        {"WORLD_SIZE=4", "WORLD_SIZE is set, so set RANK, MASTER_ADDR, MASTER_PORT too"},
        {"RANK=0", "RANK is set, so set WORLD_SIZE, MASTER_ADDR, MASTER_PORT too"},
        {"RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost", "so set MASTER_PORT too"},
        {"RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=http", "MASTER_PORT=http is not a whole number"},
        {MASTER "RANK=-1 WORLD_SIZE=2", "WORLD_SIZE is set, so set RANK too"},
        {MASTER "RANK=1_ WORLD_SIZE=2", "RANK=1_ is not a whole number"},
        {"RANK=first", "RANK=first is not a whole number"},
        {MASTER "RANK=2 WORLD_SIZE=2", "RANK=2 is not below WORLD_SIZE=2"},
        {"TUTTI_RANK=2", "so set TUTTI_NRANKS, TUTTI_UNIQUE_ID or NCCL_COMM_ID too"},
        {"TUTTI_UNIQUE_ID=abc", "TUTTI_UNIQUE_ID is set, so set TUTTI_RANK, TUTTI_NRANKS too"},
        {"TUTTI_RANK=2 TUTTI_NRANKS=2 TUTTI_UNIQUE_ID=abc", "TUTTI_RANK=2 is not below TUTTI_NRANKS=2"},
        {"TUTTI_RANK=0 TUTTI_NRANKS=2 TUTTI_UNIQUE_ID=abc", "not 256 lower-case hexadecimal digits"},
        {"PMI_RANK=0 PMI_SIZE=2", "PMI_RANK is set, so set PMI_FD too"},
        {"PMI_RANK=1 PMI_SIZE=2 PMI_FD=99", "through PMI_FD, which serves one program for each rank: Bad file"},
        {"OMPI_COMM_WORLD_SIZE=2", "so set OMPI_COMM_WORLD_RANK, PMIX_NAMESPACE too"},
        {"SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0", "so set SLURM_JOB_ID, SLURM_STEP_ID, SLURM_STEP_NODELIST too"},
        {"PMIX_RANK=0 PMIX_NAMESPACE=x", "or give each process TUTTI_RANK, TUTTI_NRANKS and NCCL_COMM_ID"},
        {"PALS_RANKID=0 PALS_APID=a", "PALS_RANKID is set, so set a usable PALS_APINFO (it is not set)"},
        {"FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2", "FLUX_TASK_RANK is set, so set NCCL_COMM_ID too"},
        {"JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=2", "JSM_NAMESPACE_RANK is set, so set NCCL_COMM_ID too"},
        {"MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2", "MV2_COMM_WORLD_RANK is set, so set NCCL_COMM_ID too"},
        {"HOROVOD_RANK=1", "so set HOROVOD_SIZE, NCCL_COMM_ID too"},
        {"ALPS_APP_PE=0", "ALPS_APP_PE=0 shows that aprun started this process"},
        {"JOB_COMPLETION_INDEX=0", "To run it alone, set TUTTI_RANK=0 and TUTTI_NRANKS=1"},
        {"LSF_PM_TASKID=1", "LSF_PM_TASKID=1 shows"},
        {"PBS_NODENUM=0 PBS_VNODENUM=1", "PBS_VNODENUM=1 shows"},
        {"SLURM_PROCID=1", "SLURM_PROCID=1 shows"},
        {"LOCAL_RANK=1", "LOCAL_RANK=1 shows"},
        {STEP "SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 PMI_ID=0", "PMI_ID=0 shows"},
        {"TUTTI_RANK=0 TUTTI_NRANKS=2 NCCL_COMM_ID=a", "a (NCCL_COMM_ID) is not a usable HOST:PORT"},
        {STEP "WORLD_SIZE=4", "WORLD_SIZE=4 contradicts SLURM_STEP_NUM_TASKS=2"},
        {STEP "RANK=0 WORLD_SIZE=1", "WORLD_SIZE=1 contradicts SLURM_STEP_NUM_TASKS=2"},
        {STEP "TUTTI_RANK=0", "TUTTI_RANK=0 contradicts SLURM_PROCID=1"},
        {STEP "'SLURM_STEP_NODELIST=a[1'", "SLURM_STEP_NODELIST=a[1 is not a list of nodes"},
        {STEP "SLURMD_NODENAME=", "so set SLURMD_NODENAME too"},
    };
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        struct outcome outcome = run_with_tutti("env %s tutti perf all_reduce -e 8", cases[i].arguments);
        assert_contains(outcome.err, cases[i].message);
        assert_status(outcome, 1);
    }
}

static void the_first_node_of_a_list_is_found(void **state) {
    static const char *const cases[][2] = {
        {"n1", "n1"},
        {"b,a", "b"},
        {"n[03-09,12],m", "n03"},
        {"r[1,4]n[7-8]-ib", "r1n7-ib"},
        {"n[]", NULL},
        {"n[1", NULL},
        {"n]", NULL},
        {"", NULL},
        {",n", NULL},
        {"far-too-long", NULL},
    };
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        char name[12];
        assert_int_equal(tutti_slurm_first_node(cases[i][0], name, sizeof name), cases[i][1] != NULL);
        assert_true(!cases[i][1] || strcmp(name, cases[i][1]) == 0);
    }
}

static void join_thrice(struct rank *self) {
    set_variables(format_text("%s%d", (const char *)self->argument, self->rank));
    for (int turn = 0; turn < 3; turn++) {
        int nranks = 0;
        assert_ok(ncclCommDestroy(self->comm));
        assert_ok(tuttiCommInitFromEnv(&self->comm) || ncclCommCount(self->comm, &nranks));
        assert_int_equal(nranks, self->nranks);
        assert_comm_works(self->comm);
    }
}

static void join_with_another_key(struct rank *self) {
    set_variables(format_text(STEP "TUTTI_TIMEOUT=1 TUTTI_JOB_KEY=%d SLURM_PROCID=%d", self->rank, self->rank));
    ncclResult_t result = tuttiCommInitFromEnv(&self->comm);
    assert_error(result, result == ncclTimeout ? result : ncclRemoteError,
                 result == ncclTimeout ? "never came" : "TUTTI_JOB_KEY");
}

static void meet_at_fixed_ports(void *argument) {
    assert_true(isolate_network());
    run_ranks(3, join_thrice, .joins_by_itself = true, .makes_no_id = true, .argument = MASTER "WORLD_SIZE=3 RANK=");
    run_ranks(2, join_thrice, .joins_by_itself = true, .makes_no_id = true, .argument = STEP "SLURM_PROCID=");
    run_ranks(2, join_thrice, .joins_by_itself = true, .makes_no_id = true,
              .argument = "MASTER_ADDR=0.0.0.0\r MASTER_PORT=29_501\r WORLD_SIZE=2\r RANK=");
    run_ranks(2, join_with_another_key, .joins_by_itself = true, .makes_no_id = true);
    ncclComm_t comm;
    assert_true(tutti_tcp_listen(&(struct tutti_address){AF_INET, 12347, {127, 0, 0, 1}}) >= 0);
    run_ranks(2, join_thrice, .joins_by_itself = true, .makes_no_id = true,
              .argument = STEP "SLURM_STEP_RESV_PORTS=12347 PMI_CONTROL_PORT=12347 SLURM_PROCID=");
    set_variables(STEP "SLURM_STEP_RESV_PORTS=12340,12345-12347");
    assert_error(tuttiCommInitFromEnv(&comm), ncclSystemError, "Choose its port with NCCL_COMM_ID");
}

static void ranks_meet_without_a_channel_but_only_with_the_key(void **state) {
    if (!isolation_available())
        skip();
    run_child(meet_at_fixed_ports, NULL);
}

static void wait_for_a_silent_launcher(void *argument) {
    int ends[2];
    ncclComm_t comm;
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    set_variables(format_text("TUTTI_TIMEOUT=1 PMI_RANK=1 PMI_SIZE=2 PMI_FD=%d", ends[0]));
    assert_error(tuttiCommInitFromEnv(&comm), ncclTimeout, "waited 1 s (TUTTI_TIMEOUT) for the id to come through PMI");
}

static void a_wait_for_the_launcher_ends(void **state) {
    run_child(wait_for_a_silent_launcher, NULL);
}

static void the_pmix_abi_is_that_of_its_header(void **state) {
    if (run_shell("pkg-config pmix").status)
        skip();
    assert_succeeded(run_shell("cc -fsyntax-only -I. $(pkg-config --cflags pmix) tests/fixtures/pmix_header.c"));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_innermost_launcher_counts),     TEST(a_bad_environment_is_an_error_that_names_the_variables),
        TEST(the_first_node_of_a_list_is_found), TEST(ranks_meet_without_a_channel_but_only_with_the_key),
        TEST(a_wait_for_the_launcher_ends),      TEST(the_pmix_abi_is_that_of_its_header),
    };
    return RUN_TESTS(tests, argc, argv);
}
