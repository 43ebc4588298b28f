/* The rendezvous at a fixed address: between two hosts, beside another job, and under launchers that pass no id. */
#include "core/comm/comm.h"
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/isolation.h"
#include "tests/support/job.h"
#include "tests/support/variables.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define AT_MASTER(host) "MASTER_ADDR=" host " MASTER_PORT=29500 WORLD_SIZE=2 RANK="
#define AT_COMM_ID(host) "NCCL_COMM_ID=" host ":29500 TUTTI_NRANKS=2 TUTTI_RANK="
#define IN_STEP "SLURM_STEP_NODELIST=a,b SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 SLURM_STEP_ID=0 "

struct scene {
    struct network_pair pair;
    const char *way;      /* variables, the last of which takes the rank */
    const char *extra[3]; /* more, for each process */
    const char *hosts[2]; /* each side's /etc/hosts; with none, all are on side 0 */
};

static void take_stage(struct rank *self) {
    const struct scene *scene = self->argument;
    int side = scene->hosts[1] ? self->rank : 0;
    assert_true(network_pair_enter(&scene->pair, side));
    if (scene->hosts[side]) {
        const char *folder = scratch_path(format_text("etc%d", side));
        write_file(format_text("%s/hosts", folder), scene->hosts[side]);
        write_file(format_text("%s/nsswitch.conf", folder), "hosts: files\n");
        assert_true(isolate_folder("/etc", folder));
    }
    unsetenv("NCCL_SOCKET_IFNAME");
    set_variables(format_text("TUTTI_TIMEOUT=20 NCCL_NET=Socket %s%d %s", scene->way, self->rank > 0,
                              scene->extra[self->rank] ? scene->extra[self->rank] : ""));
}

static void check_pair(ncclComm_t comm) {
    int nranks = 0;
    assert_ok(ncclCommCount(comm, &nranks));
    assert_int_equal(nranks, 2);
    assert_comm_works(comm);
}

static void join(struct rank *self) {
    assert_ok(tuttiCommInitFromEnv(&self->comm));
    check_pair(self->comm);
    ncclUniqueId name = {{0}};
    memcpy(&name, &self->comm->id, sizeof self->comm->id);
    assert_memory_equal(share_id(self, 0, name).internal, &name, sizeof name);
}

static char *play(struct scene *scene, int processes, void (*body)(struct rank *)) {
    if (!isolation_available())
        skip();
    assert_succeeded(run_shell("mkdir -p '%s' '%s'", scratch_path("etc0"), scratch_path("etc1")));
    scene->pair = network_pair_create();
    char *log = run_ranks(processes, body, .before = take_stage, .argument = scene, .joins_by_itself = true,
                          .makes_no_id = true);
    network_pair_destroy(&scene->pair);
    return log;
}

/* As PALS lays it out: rank 0 is on the second node. Later versions' rows may be longer than those known. */
static const char *write_pals_file(int version, int nranks) {
    struct table {
        size_t row_bytes, offset;
        int rows;
    };
    struct file {
        int version;
        size_t bytes;
        struct table profiles, commands, ranks, nodes, cards;
        int places[2][4];
        struct {
            int id;
            char name[64], more[4];
        } hosts[2];
    } file = {version,
              sizeof file,
              .ranks = {sizeof *file.places, offsetof(struct file, places), nranks},
              .nodes = {sizeof *file.hosts, offsetof(struct file, hosts), 2},
              .places = {{0, 0, 1}, {0, 0, 0}},
              .hosts = {{.name = "b"}, {.name = "a"}}};
    FILE *out = fopen(scratch_path("apinfo"), "w");
    assert_int_equal(fwrite(&file, sizeof file, 1, out), 1);
    fclose(out);
    return format_text("PALS_APINFO=%s PALS_APID=5b0c-11 PALS_RANKID=", scratch_path("apinfo"));
}

static void join_with_a_passed_id(struct rank *self) {
    assert_ok(ncclCommInitRank(&self->comm, 2, share_new_id(self, 0), self->rank));
    check_pair(self->comm);
}

static void hosts_whose_own_names_are_loopback_meet_in_every_way(void **state) {
    const char *ways[] = {AT_MASTER("a"), AT_COMM_ID("a"), IN_STEP "SLURM_PROCID=", write_pals_file(5, 2)};
    struct scene scene = {.extra = {"SLURMD_NODENAME=a", "SLURMD_NODENAME=b"},
                          .hosts = {"127.0.1.1 a\n192.0.2.2 b\n", "127.0.1.1 b\n192.0.2.1 a\n"}};
    for (size_t i = 0; i < TUTTI_LENGTH(ways); i++) {
        scene.way = ways[i];
        assert_string_equal(play(&scene, 2, join), "");
    }
    scene.way = AT_COMM_ID("a");
    play(&scene, 2, join_with_a_passed_id);
}

/* Rank 0 waits in the background, while its listeners are listed. */
static void listen_on_loopback_only(struct rank *self) {
    ncclComm_t comm;
    setenv("NCCL_COMM_BLOCKING", "0", 1);
    assert_int_equal(tuttiCommInitFromEnv(&comm), ncclInProgress);
    const char *listeners = run_shell("grep ' 0A ' /proc/net/tcp").out;
    assert_contains(listeners, "7F:733C");
    assert_int_equal(count_occurrences(listeners, "7F:"), count_occurrences(listeners, "\n"));
    assert_ok(ncclCommAbort(comm));
}

static void loopback_that_was_asked_for_stays_loopback(void **state) {
    static const char *const ways[] = {AT_MASTER("localhost"), AT_COMM_ID("LocalHost"), AT_COMM_ID("127.0.1.1"),
                                       "NCCL_SOCKET_IFNAME=lo " AT_MASTER("a")};
    for (size_t i = 0; i < TUTTI_LENGTH(ways); i++)
        play(&(struct scene){.way = ways[i], .hosts = {"127.0.0.1 localhost\n127.0.1.1 a\n"}}, 1,
             listen_on_loopback_only);
}

static void join_through_nat(struct rank *self) {
    if (self->rank == 1)
        configure_network("ip route add default dev " PAIR_INTERFACE "; nft 'add table ip nat; add chain ip nat out "
                          "{ type nat hook output priority -100; }; add rule ip nat out ip daddr 198.51.100.7 dnat "
                          "to 192.0.2.1'");
    join(self);
}

static void the_address_may_be_one_that_is_forwarded_to_rank_0(void **state) {
    static const char *const ways[] = {AT_MASTER("198.51.100.7"), AT_COMM_ID("198.51.100.7")};
    for (size_t i = 0; i < TUTTI_LENGTH(ways); i++)
        assert_contains(play(&(struct scene){.way = ways[i], .hosts = {"", ""}}, 2, join_through_nat),
                        "is not an address of this host");
}

static void publish_the_name_late(struct rank *self) {
    const char *log = scratch_path("log");
    if (self->rank == 1) {
        setenv("NCCL_DEBUG_FILE", log, 1);
    } else {
        while (access(log, F_OK) || !strstr(read_file(log), "Waiting for the name"))
            usleep(1000);
        write_file(scratch_path("etc1/hosts"), "192.0.2.1 a\n");
    }
    join(self);
}

static void wait_in_vain_for_a_name(struct rank *self) {
    tuttiOptions_t options = {sizeof options, .timeout = 1};
    assert_error(tuttiCommInitFromEnvOptions(&self->comm, &options), ncclTimeout,
                 "cannot find the address of a:29500 (NCCL_COMM_ID) within 1 s");
}

static void a_name_is_waited_for(void **state) {
    play(&(struct scene){.way = AT_MASTER("a"), .hosts = {"192.0.2.1 a\n", ""}}, 2, publish_the_name_late);
    play(&(struct scene){.way = AT_COMM_ID("a"), .hosts = {""}}, 1, wait_in_vain_for_a_name);
}

static ncclResult_t init_as_told(ncclComm_t *comm, int rank) {
    ncclUniqueId id;
    if (!getenv("OWN_ID"))
        return tuttiCommInitFromEnv(comm);
    assert_ok(ncclGetUniqueId(&id));
    return ncclCommInitRank(comm, 2, id, rank);
}

/* Process 2 is rank 1 of another job, and comes before the true one. Then it tries as that job's rank 0. */
static void join_beside_another_job(struct rank *self) {
    const struct scene *scene = self->argument;
    const char *mark = scratch_path("turned-away");
    if (self->rank == 2) {
        assert_error(init_as_told(&self->comm, 1), ncclInvalidUsage, "is another job's");
        assert_contains(ncclGetLastError(NULL), scene->extra[2]);
        set_variables(format_text("%s0 %s", scene->way, scene->extra[2]));
        assert_error(init_as_told(&self->comm, 0), ncclSystemError, "Address already in use");
        write_file(mark, "");
        return;
    }
    while (self->rank == 1 && unlink(mark))
        usleep(1000);
    assert_ok(init_as_told(&self->comm, self->rank));
    check_pair(self->comm);
}

static void a_rank_of_another_job_is_turned_away_and_the_job_goes_on(void **state) {
    static const char *const cases[][3] = {
        {AT_MASTER("127.0.0.1"), "SLURM_JOB_ID=7", "SLURM_JOB_ID=8"},
        {"SLURM_JOB_ID=7 " AT_MASTER("127.0.0.1"), "TORCHELASTIC_RUN_ID=x", "TORCHELASTIC_RUN_ID=y"},
        {"TORCHELASTIC_RUN_ID=none " AT_MASTER("127.0.0.1"), "PBS_JOBID=7.head", "PBS_JOBID=8.head"},
        {AT_COMM_ID("127.0.0.1"), "LSB_JOBID=7", "LSB_JOBID=8"},
        {"OWN_ID=1 " AT_COMM_ID("127.0.0.1"), "SLURM_JOB_ID=7", "SLURM_JOB_ID=8"},
        {"NCCL_COMM_ID=127.0.0.1:29500 " IN_STEP "SLURM_PROCID=", "SLURM_STEP_ID=0", "SLURM_STEP_ID=1"},
        {"NCCL_COMM_ID=127.0.0.1:29500 FLUX_JOB_SIZE=2 FLUX_TASK_RANK=", "FLUX_JOB_ID=f1", "FLUX_JOB_ID=f2"},
    };
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        struct scene scene = {.way = cases[i][0], .extra = {cases[i][1], cases[i][1], cases[i][2]}};
        assert_contains(play(&scene, 3, join_beside_another_job), "turned away rank 1");
    }
}

static void the_ranks_of_one_job_are_not_split(void **state) {
    static const char *const cases[][3] = {
        {"SLURM_JOB_ID_HET_GROUP_0=7", "SLURM_JOB_ID=7", "SLURM_JOB_ID=8"},
        {"SLURM_JOB_ID=7", "TORCHELASTIC_RESTART_COUNT=0", "TORCHELASTIC_RESTART_COUNT=2"},
        {"ROLE_WORLD_SIZE=1", "TORCHELASTIC_RUN_ID=x", "TORCHELASTIC_RUN_ID=y"},
        {"TORCHELASTIC_RUN_ID=x", "SLURM_JOB_ID=7", "SLURM_JOB_ID=8"},
        {"TUTTI_JOB_KEY=k", "SLURM_JOB_ID=7 TORCHELASTIC_RUN_ID=x", "SLURM_JOB_ID=8 TORCHELASTIC_RUN_ID=y"},
        {"", IN_STEP "SLURM_PROCID=0", IN_STEP "SLURM_PROCID=0 SLURM_STEP_ID=1"},
        {"", "SLURM_JOB_ID=7", ""},
        {"", "", "SLURM_JOB_ID=7"},
    };
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++)
        play(&(struct scene){.way = format_text("%s " AT_MASTER("127.0.0.1"), cases[i][0]),
                             .extra = {cases[i][1], cases[i][2]}},
             2, join);
}

static void a_bad_file_from_pals_is_an_error(void **state) {
    static const struct {
        int version, nranks;
        const char *message;
    } cases[] = {{6, 2, "(its version is not"}, {1, 0, "(it does not say where rank 0"}, {1, 1 << 30, "(it has more"}};
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        const char *variables = write_pals_file(cases[i].version, cases[i].nranks);
        struct outcome outcome = run_with_tutti("env %s0 tutti perf all_reduce -e 8", variables);
        assert_contains(outcome.err, format_text("a usable PALS_APINFO %s", cases[i].message));
        assert_status(outcome, 1);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(hosts_whose_own_names_are_loopback_meet_in_every_way),
        TEST(loopback_that_was_asked_for_stays_loopback),
        TEST(the_address_may_be_one_that_is_forwarded_to_rank_0),
        TEST(a_name_is_waited_for),
        TEST(a_rank_of_another_job_is_turned_away_and_the_job_goes_on),
        TEST(the_ranks_of_one_job_are_not_split),
        TEST(a_bad_file_from_pals_is_an_error),
    };
    return RUN_TESTS(tests, argc, argv);
}
