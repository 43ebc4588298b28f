#include "tests/support/isolation.h"

#include "tests/support/harness.h"

#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static bool write_own(const char *file, const char *text) {
    int fd = open(format_text("/proc/self/%s", file), O_WRONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool written = dprintf(fd, "%s", text) > 0;
    close(fd);
    return written;
}

static bool become_root_of_new_user_namespace(void) {
    const char *users = format_text("0 %u 1", geteuid()), *groups = format_text("0 %u 1", getegid());
    return unshare(CLONE_NEWUSER) == 0 && write_own("setgroups", "deny") && write_own("uid_map", users) &&
           write_own("gid_map", groups);
}

static bool raise_loopback(void) {
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return false;
    bool raised = ioctl(fd, SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP}) == 0;
    close(fd);
    return raised;
}

bool isolate_network(void) {
    if (unshare(CLONE_NEWNET) != 0 && !(become_root_of_new_user_namespace() && unshare(CLONE_NEWNET) == 0))
        return false;
    return raise_loopback();
}

static bool enter_user_namespace(const struct network_pair *pair) {
    return pair->user < 0 || setns(pair->user, CLONE_NEWUSER) == 0;
}

bool network_pair_enter(const struct network_pair *pair, int side) {
    return enter_user_namespace(pair) && setns(pair->sides[side], CLONE_NEWNET) == 0;
}

char *network_pair_prefix(const struct network_pair *pair, int side) {
    const char *user =
        pair->user < 0 ? "" : format_text(" --preserve-credentials --user=/proc/%d/fd/%d", pair->holder, pair->user);
    return format_text("nsenter%s --net=/proc/%d/fd/%d --", user, pair->holder, pair->sides[side]);
}

/* -1 if the process is in the same one as this. */
static int open_other_namespace(pid_t process, const char *kind) {
    const char *path = format_text("/proc/%d/ns/%s", process, kind);
    struct stat own, other;
    if (stat(format_text("/proc/self/ns/%s", kind), &own) != 0 || stat(path, &other) != 0 || own.st_ino == other.st_ino)
        return -1;
    return open(path, O_RDONLY | O_CLOEXEC);
}

/* A child makes the namespace, and stands still until this process has taken hold of it. */
static bool make_side(struct network_pair *pair, int side) {
    fflush(NULL);
    pid_t child = fork();
    if (!child) {
        if (enter_user_namespace(pair) && isolate_network())
            raise(SIGSTOP);
        _exit(1);
    }
    int status = 0;
    if (child < 0 || TEMP_FAILURE_RETRY(waitpid(child, &status, WUNTRACED)) != child || !WIFSTOPPED(status))
        return false;
    if (pair->user < 0)
        pair->user = open_other_namespace(child, "user");
    pair->sides[side] = open_other_namespace(child, "net");
    kill(child, SIGKILL);
    TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    return pair->sides[side] >= 0;
}

/* The ends get different indices, or the kernel would take up to a second to notice their carrier. The shell opens
 * side 1, since from inside a user namespace the holder's descriptors are out of reach. */
static struct outcome join_sides(const struct network_pair *pair) {
    const char *script = format_text("set -e; PATH=$PATH:/usr/sbin:/sbin\n"
                                     "%s ip link add name " PAIR_INTERFACE " index 2 type veth peer "
                                     "name " PAIR_INTERFACE " index 3 netns /proc/self/fd/3 3</proc/%d/fd/%d\n",
                                     network_pair_prefix(pair, 0), pair->holder, pair->sides[1]);
    for (int side = 0; side < 2; side++)
        script = format_text("%s%s ip -batch - <<END\n"
                             "address add %s/24 dev " PAIR_INTERFACE "\n"
                             "address add %s/64 dev " PAIR_INTERFACE " nodad\n"
                             "link set dev " PAIR_INTERFACE " up\n"
                             "END\n",
                             script, network_pair_prefix(pair, side), PAIR_IPV4(side), PAIR_IPV6(side));
    for (int side = 0; side < 2; side++)
        script =
            format_text("%suntil %s ip link show dev " PAIR_INTERFACE " | grep -q 'state UP'; do sleep .01; done\n",
                        script, network_pair_prefix(pair, side));
    return run_shell("%s", script);
}

static struct outcome make_pair(struct network_pair *pair) {
    *pair = (struct network_pair){.holder = getpid(), .user = -1, .sides = {-1, -1}};
    if (make_side(pair, 0) && make_side(pair, 1))
        return join_sides(pair);
    return (struct outcome){1, "", "cannot make a network namespace"};
}

void configure_network(const char *commands) {
    assert_succeeded(run_shell("PATH=$PATH:/usr/sbin:/sbin; %s", commands));
}

void network_pair_enter_as_host(const struct network_pair *pair, int side) {
    assert_true(network_pair_enter(pair, side));
    setenv("NCCL_HOSTID", side ? "b" : "a", 1);
    setenv("NCCL_SOCKET_IFNAME", PAIR_INTERFACE, 1);
}

static void run_nft(const struct network_pair *pair, const char *commands) {
    for (int side = 0; side < (pair ? 2 : 1); side++)
        configure_network(format_text("%s nft '%s'", pair ? network_pair_prefix(pair, side) : "", commands));
}

void drop_packets(const struct network_pair *pair, const char *condition) {
    run_nft(pair, format_text("add table inet cut; add chain inet cut in { type filter hook input priority 0; };"
                              "add rule inet cut in iifname " PAIR_INTERFACE " %s drop",
                              condition));
}

void pass_packets(const struct network_pair *pair) {
    run_nft(pair, "add table inet cut; delete table inet cut");
}

void require_packet_filter(void) {
    if (!isolation_available() || run_shell("PATH=$PATH:/usr/sbin:/sbin command -v nft").status)
        skip();
}

bool isolate_folder(const char *folder, const char *replacement) {
    return unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
           (replacement ? mount(replacement, folder, NULL, MS_BIND, NULL) : mount("empty", folder, "tmpfs", 0, NULL)) ==
               0;
}

struct network_pair network_pair_create(void) {
    struct network_pair pair;
    assert_succeeded(make_pair(&pair));
    return pair;
}

static void release(int *fd) {
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

void network_pair_destroy(struct network_pair *pair) {
    release(&pair->sides[0]);
    release(&pair->sides[1]);
    release(&pair->user);
}

bool isolation_available(void) {
    static int status = -1;
    if (status < 0) {
        struct network_pair pair;
        struct outcome outcome = make_pair(&pair);
        network_pair_destroy(&pair);
        status = outcome.status;
        if (status)
            print_message("No isolated networks here: %s\n", outcome.err);
    }
    return status == 0;
}
