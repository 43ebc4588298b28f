/* Deadlines end a job that is stuck, and no other. */
#include "core/ras/ras.h"
#include "tests/support/gpu.h"
#include "tests/support/isolation.h"
#include "tests/support/network_trials.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static struct network_pair pair;
/* Shared by all processes. */
static struct scene { atomic_int pids[2], step; } * scene;

static void set_scene(void) {
    scene = mmap(NULL, sizeof *scene, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(scene != MAP_FAILED);
}

static void await_step(int step) {
    while (scene->step < step)
        usleep(1000);
}

static bool is_waiting(ncclComm_t comm) {
    struct tutti_call_log_copy call_log;
    tutti_call_log_read(&comm->context.call_log, &call_log);
    return call_log.waits[TUTTI_CALLER].count || call_log.waits[TUTTI_DEVICE].count;
}

static void *announce_wait(void *comm) {
    while (!is_waiting(comm))
        usleep(1000);
    scene->step = 1;
    return NULL;
}

/* Rank 0 waits in an init and in a call. Rank 1 stands for the scheduler, and comes just after the thaw. */
static void freeze_a_waiting_rank(struct rank *self) {
    ncclComm_t second;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclUniqueId id = share_new_id(self, 0);
    pthread_t thread;
    config.blocking = 0;
    scene->pids[self->rank] = getpid();
    if (self->rank) {
        await_step(1);
        kill(scene->pids[0], SIGSTOP);
        usleep(3100 * 1000);
        kill(scene->pids[0], SIGCONT);
        usleep(300 * 1000);
    }
    ncclCommInitRankConfig(&second, 2, id, self->rank, &config);
    assert_true(self->rank || pthread_create(&thread, NULL, announce_wait, self->comm) == 0);
    assert_comm_works(self->comm);
    assert_ok(await_change(second, ncclInProgress));
    assert_true(self->rank || pthread_join(thread, NULL) == 0);
    assert_ok(ncclCommDestroy(second));
}

static void frozen_time_does_not_count(void **state) {
    set_scene();
    setenv("TUTTI_TIMEOUT", "3", 1);
    assert_string_equal(run_ranks(2, freeze_a_waiting_rank), "");
}

/* The default is too long to wait for, so it is shortened in the communicator. */
static void be_late_on_a_gpu(struct rank *self) {
    int *ints = gpu_ints(1, 1);
    self->comm->settings.timeout = 1;
    if (self->rank)
        while (!strstr(read_file(scratch_path("log")), "TUTTI_STALL_WARNING"))
            usleep(10 * 1000);
    assert_ok(ncclAllReduce(ints, ints, 1, ncclInt32, ncclSum, self->comm, gpu_stream) ?: await_gpu(self->comm));
    assert_gpu_ints(ints, 1, 2);
}

static void by_default_a_gpu_call_only_warns_of_a_late_peer(void **state) {
    use_simulator("hip6");
    write_file(scratch_path("log"), "");
    setenv("NCCL_DEBUG_FILE", scratch_path("log"), 1);
    setenv("TUTTI_STALL_WARNING", "1", 1);
    run_on_gpus(2, be_late_on_a_gpu);
}

static void enter_host(struct rank *self) {
    network_pair_enter_as_host(&pair, self->rank % 2);
}

static void begin_on_two_hosts(const char *host_timeout) {
    require_packet_filter();
    set_scene();
    setenv("TUTTI_HOST_TIMEOUT", host_timeout, 1);
    pair = network_pair_create();
}

static const char *control_ports(ncclComm_t comm) {
    const struct tutti_peer_info *peer_infos = comm->control.oob.peer_infos;
    return format_text("{ %d, %d }", peer_infos[0].contact.address.port, peer_infos[1].contact.address.port);
}

static void drop_control_packets(ncclComm_t comm) {
    drop_packets(NULL, format_text("tcp sport %s", control_ports(comm)));
    drop_packets(NULL, format_text("tcp dport %s", control_ports(comm)));
}

/* The ranks go on until each has been spared, and then until its control connection has come back. */
static void lose_the_control_network(struct rank *self) {
    const char *log = scratch_path(format_text("log.%d", getpid()));
    write_file(log, "");
    assert_comm_works(self->comm);
    drop_control_packets(self->comm);
    for (int spared = 0; !spared; usleep(10 * 1000)) {
        spared = strstr(read_file(log), "the control network does not answer") != NULL;
        assert_ok(ncclAllReduce(&spared, &spared, 1, ncclInt32, ncclMin, self->comm, NULL));
    }
    pass_packets(NULL);
    tutti_oob_post(&self->comm->control.oob, !self->rank, TUTTI_WENT_ON, NULL, 0);
    for (int heard = 0; !heard; usleep(10 * 1000)) {
        heard = tutti_ras_of(self->comm)->recovery.successor != TUTTI_NO_RANK;
        assert_ok(ncclAllReduce(&heard, &heard, 1, ncclInt32, ncclMin, self->comm, NULL));
    }
}

static void a_job_outlives_its_control_network_while_data_moves(void **state) {
    begin_on_two_hosts("2");
    setenv("NCCL_DEBUG_FILE", scratch_path("log.%p"), 1);
    run_ranks(2, lose_the_control_network, .before = enter_host);
    network_pair_destroy(&pair);
}

/* Ranks 0 and 2 share a host and keep talking, while rank 0 has a receive queued from the host that goes silent. */
static void talk_beside_a_silent_host(struct rank *self) {
    int value = 0, queued;
    assert_comm_works(self->comm);
    if (!self->rank) {
        assert_ok(ncclGroupStart());
        assert_ok(ncclRecv(&queued, 1, ncclInt32, 1, self->comm, NULL));
        assert_ok(tuttiGroupEndQueued(NULL, NULL, NULL));
    }
    meet(self);
    if (self->rank < 2)
        drop_packets(NULL, "");
    ncclResult_t result = self->rank == 1 ? await_change(self->comm, ncclSuccess) : ncclSuccess;
    for (int turn = self->rank / 2; !result; turn++, usleep(1000))
        result = turn % 2 ? ncclRecv(&value, 1, ncclInt32, 2 - self->rank, self->comm, NULL)
                          : ncclSend(&value, 1, ncclInt32, 2 - self->rank, self->comm, NULL);
    assert_error(result, ncclRemoteError, "went silent");
}

static void other_traffic_does_not_hide_a_silent_host_that_is_waited_for(void **state) {
    begin_on_two_hosts("1");
    run_ranks(3, talk_beside_a_silent_host, .before = enter_host);
    network_pair_destroy(&pair);
}

static void lose_the_data_link(struct rank *self) {
    const char *ports = control_ports(self->comm);
    int value = 0;
    assert_comm_works(self->comm);
    meet(self);
    drop_packets(NULL, format_text("tcp sport != %s tcp dport != %s", ports, ports));
    meet(self);
    ncclResult_t result = ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, self->comm, NULL);
    assert_true(result == ncclSystemError || result == ncclRemoteError);
    assert_contains(ncclGetLastError(NULL), "has not arrived for TUTTI_HOST_TIMEOUT (1 s)");
    meet(self);
    pass_packets(NULL);
}

static void a_silent_data_link_ends_the_call_on_any_network(void **state) {
    begin_on_two_hosts("1");
    run_ranks(2, lose_the_data_link, .before = enter_host);
    if (access(built_path("lib/tutti/librccl-net-ofi.so"), F_OK) == 0) {
        use_network("ofi", "OFI");
        setenv("FI_PROVIDER", "tcp", 1);
        run_ranks(2, lose_the_data_link, .before = enter_host);
    }
    network_pair_destroy(&pair);
}

static void send_late(struct rank *self) {
    assert_comm_works(self->comm);
    usleep(self->rank ? 1600 * 1000 : 0);
    assert_comm_works(self->comm);
}

static void a_late_sender_is_no_silent_link(void **state) {
    setenv("TUTTI_HOST_TIMEOUT", "1", 1);
    use_network("socket", "Socket");
    run_ranks(2, send_late);
}

/* Rank 0's host answers rank 1's first tries as a router does whose neighbour lookup has failed. */
static void join_through_a_flap(struct rank *self) {
    if (!self->rank)
        configure_network("nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; };"
                          "add rule inet cut in iifname " PAIR_INTERFACE " tcp flags syn limit rate 1/hour burst 2 "
                          "packets reject with icmpx host-unreachable'");
    meet(self);
    assert_ok(ncclCommInitRank(&self->comm, self->nranks, self->id, self->rank));
    assert_comm_works(self->comm);
}

static void control_connections_are_tried_again(void **state) {
    begin_on_two_hosts("30");
    run_ranks(2, join_through_a_flap, .before = enter_host, .joins_by_itself = true);
    network_pair_destroy(&pair);
}

static void read_host_timeout(struct rank *self) {
    assert_int_equal(self->comm->control.oob.loop.host_timeout, *(const int *)self->argument);
}

static void the_default_host_timeout_outlasts_the_retries_that_rdma_was_given(void **state) {
    setenv("NCCL_IB_TIMEOUT", "22", 1);
    run_ranks(1, read_host_timeout, .argument = &(int){30});
    use_network(built_path("tests/librccl-net-flaky.so"), "Flaky");
    run_ranks(1, read_host_timeout, .argument = &(int){171}); /* 8 tries of 17.2 s, and a quarter more */
    setenv("TUTTI_HOST_TIMEOUT", "5", 1);
    run_ranks(1, read_host_timeout, .argument = &(int){5});
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(frozen_time_does_not_count),
        TEST(by_default_a_gpu_call_only_warns_of_a_late_peer),
        TEST(a_job_outlives_its_control_network_while_data_moves),
        TEST(other_traffic_does_not_hide_a_silent_host_that_is_waited_for),
        TEST(a_silent_data_link_ends_the_call_on_any_network),
        TEST(a_late_sender_is_no_silent_link),
        TEST(control_connections_are_tried_again),
        TEST(the_default_host_timeout_outlasts_the_retries_that_rdma_was_given),
    };
    return RUN_TESTS(tests, argc, argv);
}
