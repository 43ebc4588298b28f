/* Init under bad conditions: strangers at the job's own listeners, kills, and mixed address families. */
#include "core/bootstrap/unique_id.h"
#include "core/comm/comm.h"
#include "tests/support/forked.h"
#include "tests/support/isolation.h"
#include "tests/support/job.h"
#include "tests/support/random.h"

#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { KINDS = 6, CROWD = 150 };

static int dial(const struct tutti_contact *contact) {
    struct sockaddr_in address = {AF_INET, htons(contact->address.port), {htonl(INADDR_LOOPBACK)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
    return fd;
}

/* A greeting and the head of a message, and the body of one that reports a failure. */
struct opening {
    char magic[8];
    uint32_t version, rank;
    struct tutti_secret secret;
    char host[48];
    uint32_t type, size;
    struct tutti_failure failure;
};

/* They hang up, stay silent, send three bytes or junk, or greet with another secret or version and report a failure. */
static void send_strangers(const struct tutti_contact *contact) {
    struct opening bytes = {"TuttiCtl", .type = TUTTI_FAILURE, .size = sizeof bytes.failure};
    for (int i = 0; i < CROWD; i++) {
        int fd = dial(contact), kind = i % KINDS;
        char answer;
        bytes.magic[0] = kind == 3 ? 'J' : 'T';
        bytes.secret = kind == 4 ? (struct tutti_secret){{1}} : contact->secret;
        bytes.version = TUTTI_WIRE_VERSION + (kind == 5);
        if (kind >= 2)
            send(fd, &bytes, kind == 2 ? 3 : sizeof bytes, MSG_NOSIGNAL);
        assert_true(kind < 3 || recv(fd, &answer, 1, 0) <= 0);
        if (kind == 0 || kind >= 3)
            close(fd);
    }
}

static void fill_the_fd_socket(const struct tutti_fd_socket *inbox) {
    struct sockaddr_un name;
    socklen_t length = sizeof name;
    int type = 0;
    assert_int_equal(getsockname(inbox->listener, (struct sockaddr *)&name, &length), 0);
    assert_int_equal(getsockopt(inbox->listener, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type}), 0);
    for (int i = 0; i < CROWD; i++) {
        int fd = socket(AF_UNIX, type, 0);
        assert_int_equal(connect(fd, (struct sockaddr *)&name, length), 0);
        assert_true(i % 2 || send(fd, &name, (size_t)i % sizeof name, 0) >= 0);
    }
}

static void join_among_strangers(struct rank *self) {
    struct tutti_rendezvous meeting;
    assert_ok(tutti_id_unpack(&self->id, &(struct tutti_settings){0}, &meeting));
    if (self->rank == 1)
        send_strangers(&meeting.root);
    assert_ok(ncclCommInitRank(&self->comm, self->nranks, self->id, self->rank));
    send_strangers(&self->comm->control.oob.loop.contact);
    fill_the_fd_socket(&self->comm->peers.fd_socket);
    meet(self);
    assert_comm_works(self->comm);
}

static void strangers_are_dropped_and_delay_nothing(void **state) {
    setenv("TUTTI_TIMEOUT", "10", 1);
    const char *log = run_ranks(2, join_among_strangers, .joins_by_itself = true);
    assert_contains(log, "dropped a peer with wire version");
    assert_lacks(log, "uses the network instead");
}

static void announce_a_huge_message(struct rank *self) {
    const struct tutti_contact *contact = &self->comm->control.oob.loop.contact;
    struct opening bytes = {"TuttiCtl",       TUTTI_WIRE_VERSION, 0, contact->secret, "here",
                            TUTTI_PEER_INFOS, .size = UINT32_MAX};
    send(dial(contact), &bytes, offsetof(struct opening, failure), 0);
    assert_error(await_change(self->comm, ncclSuccess), ncclRemoteError, "Protocol error");
}

static void a_length_from_a_peer_is_bounded(void **state) {
    run_ranks(1, announce_a_huge_message);
}

struct killing {
    int victim; /* or -1 for all */
    long after;
};

/* A rank that dies before it has checked in is missed only by the timeout. */
static void be_killed_in_init(struct rank *self) {
    const struct killing *killing = self->argument;
    timer_t timer;
    int value = 0;
    if (killing->victim < 0 || self->rank == killing->victim) {
        expect_death(self);
        timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL}, &timer);
        timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = killing->after + 1}, NULL);
    }
    ncclResult_t result = ncclCommInitRank(&self->comm, self->nranks, self->id, self->rank);
    while (!result)
        result = ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, self->comm, NULL);
    if (killing->victim < 0)
        pause();
    const char *error = ncclGetLastError(NULL);
    if (result == ncclTimeout)
        assert_contains(error, format_text("never came: %d", killing->victim));
    else if (strstr(error, "rendezvous at") || strstr(error, "cannot join at"))
        assert_error(result, ncclRemoteError, "");
    else
        assert_error(result, ncclRemoteError, format_text("rank %d ", killing->victim));
}

static void kill_in_init(void *argument) {
    uint64_t chance = test_seed();
    assert_true(isolate_network() && isolate_folder("/dev/shm", NULL));
    setenv("TUTTI_TIMEOUT", "1", 1);
    setenv("NCCL_NET_PLUGIN", "none", 1);
    setenv("NCCL_NET", "Socket", 1);
    for (int i = 0; i < 62; i++) {
        struct killing killing = {i < 50 ? -1 : i % 4, (long)random_below(&chance, 6000000)};
        run_ranks(4, be_killed_in_init, .argument = &killing, .joins_by_itself = true);
    }
    assert_string_equal(run_shell("ls -A /dev/shm").out, "");
}

static void a_kill_at_any_moment_of_init_is_noticed_and_leaves_nothing(void **state) {
    if (!isolation_available())
        skip();
    run_child(kill_in_init, NULL);
}

static void fail_before_checking_in(struct rank *self) {
    if (self->rank == 2) {
        usleep(200 * 1000);
        setenv("NCCL_NET", "Missing", 1);
    }
    ncclResult_t result = ncclCommInitRank(&self->comm, self->nranks, self->id, self->rank);
    if (self->rank == 2 || !strstr(ncclGetLastError(NULL), "cannot join"))
        assert_error(result, ncclInvalidUsage, "asks for the network Missing");
    assert_int_not_equal(result, ncclSuccess);
    meet(self);
}

static void a_rank_that_fails_early_in_init_tells_the_others(void **state) {
    run_ranks(3, fail_before_checking_in, .joins_by_itself = true);
}

static void choose_a_family(struct rank *self) {
    const char *families = self->argument;
    setenv("NCCL_SOCKET_FAMILY", families[self->rank] == '6' ? "AF_INET6" : "AF_INET", 1);
}

static void just_work(struct rank *self) {
    assert_comm_works(self->comm);
}

static void mix_families(void *argument) {
    assert_true(isolate_network());
    setenv("NCCL_SHM_DISABLE", "1", 1);
    run_ranks(2, just_work, .before = choose_a_family, .argument = "66");
    run_ranks(2, just_work, .before = choose_a_family, .argument = "46");
    run_ranks(2, just_work, .before = choose_a_family, .argument = "64");
}

static void ipv6_works_alone_and_beside_ipv4(void **state) {
    if (!isolation_available())
        skip();
    run_child(mix_families, NULL);
}

static void only_join(struct rank *self) {
    meet(self);
}

/* The check-in, the longest route of the peer infos, and the barrier. */
static int count_rounds_of_init(int nranks) {
    int parents[256], barriers[256], most = 0;
    const char *log = run_ranks(nranks, only_join);
    for (int rank = 0; rank < nranks; rank++) {
        const char *start = format_text("rank %d had the peer infos from ", rank);
        assert_contains(log, start);
        char *rest;
        parents[rank] = (int)strtol(strstr(log, start) + strlen(start), &rest, 10);
        barriers[rank] = (int)strtol(rest + strlen(", and then"), NULL, 10);
    }
    for (int rank = 0; rank < nranks; rank++) {
        int rounds = 1 + barriers[rank];
        for (int relay = rank; relay >= 0; relay = parents[relay])
            rounds++;
        most = rounds > most ? rounds : most;
    }
    return most;
}

static void four_times_the_ranks_take_three_more_rounds(void **state) {
    setenv("NCCL_DEBUG", "TRACE", 1);
    assert_int_equal(count_rounds_of_init(16), 7);
    assert_int_equal(count_rounds_of_init(SANITIZED ? 32 : 64), SANITIZED ? 9 : 10);
    assert_true(SANITIZED || count_rounds_of_init(256) == 13);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(strangers_are_dropped_and_delay_nothing),
        TEST(a_length_from_a_peer_is_bounded),
        TEST(a_kill_at_any_moment_of_init_is_noticed_and_leaves_nothing),
        TEST(a_rank_that_fails_early_in_init_tells_the_others),
        TEST(four_times_the_ranks_take_three_more_rounds),
        TEST(ipv6_works_alone_and_beside_ipv4),
    };
    return RUN_TESTS(tests, argc, argv);
}
