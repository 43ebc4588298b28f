#include "tests/support/rdma_guest.h"

#include "tests/support/command.h"
#include "tests/support/job.h"
#include "tests/support/variables.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void the_guest_needs_packages_that_tools_setup_installs(void **state) {
    skip();
}

void enter_rdma_guest(int argc, char **argv) {
    const struct CMUnitTest without_guest[] = {TEST(the_guest_needs_packages_that_tools_setup_installs)};
    if (getenv("IN_RDMA_GUEST"))
        return;
    if (system("command -v qemu-system-x86_64 >/dev/null && command -v busybox >/dev/null && [ $(uname -m) = x86_64 ]"))
        exit(RUN_TESTS(without_guest, argc, argv));
    setenv("IN_RDMA_GUEST", "1", 1);
    execl("tests/rdma-guest", "rdma-guest", "--timeout", "580", "--", argv[0], argv[1], (char *)NULL);
    perror("tests/rdma-guest");
    exit(EXIT_FAILURE);
}

long read_number(const char *path) {
    return strtol(read_file(path), NULL, 10);
}

long packets_received(int device) {
    return read_number(format_text("/sys/class/infiniband/rxe%d/ports/1/hw_counters/rcvd_pkts", device));
}

enum { BROADCAST_BYTES = 1 << 20 };

static long packets_received_by_all(void) {
    glob_t counters = {0};
    long sum = 0;
    glob("/sys/class/infiniband/*/ports/1/hw_counters/rcvd_pkts", 0, NULL, &counters);
    for (size_t i = 0; i < counters.gl_pathc; i++)
        sum += read_number(counters.gl_pathv[i]);
    globfree(&counters);
    return sum;
}

static void become_a_host(struct rank *self) {
    set_variables(format_text("%s NCCL_HOSTID=%d", (const char *)self->argument, self->rank));
}

static void broadcast(struct rank *self) {
    static char buffer[BROADCAST_BYTES];
    memset(buffer, self->rank ? 0 : 42, sizeof buffer);
    assert_ok(ncclBcast(buffer, sizeof buffer, ncclInt8, 0, self->comm, NULL));
    assert_true(*buffer == 42 && memcmp(buffer, buffer + 1, sizeof buffer - 1) == 0);
}

void assert_rdma_carries_the_bytes(const char *settings, const char *warning) {
    const char *loopback = "/sys/class/net/lo/statistics/rx_bytes";
    long packets = -packets_received_by_all(), tcp_bytes = -read_number(loopback);
    const char *log = run_ranks(2, broadcast, .before = become_a_host, .argument = settings);
    packets += packets_received_by_all();
    tcp_bytes += read_number(loopback);
    if (packets < BROADCAST_BYTES / PACKET_BYTES || tcp_bytes >= BROADCAST_BYTES / 2 ||
        count_occurrences(log, "WARN") != (warning ? 2 : 0) || (warning && count_occurrences(log, warning) != 2))
        fail_msg("%s: %ld RDMA packets, %ld bytes on loopback, and this log:\n%s", settings, packets, tcp_bytes, log);
}
