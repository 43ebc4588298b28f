#include "tests/support/rdma_guest.h"

#include "tests/support/harness.h"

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
