/* Each allocation of the library, and each system call by which it acquires something, fails in turn. The program is
 * linked with those wrapped (see SConscript), which also shows the threads on which the environment is used. */
#include "tests/support/forked.h"
#include "tests/support/job.h"

#include <errno.h>
#include <ifaddrs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum { COUNT = 40000, TIMEOUT = 10 };

static atomic_int countdown;
static atomic_long blocks, mappings, uses_on_other_threads;
static const char *_Atomic failed_call;
static int failed_ranks; /* how many this rank was told of, or -1 */

static bool fails(const char *name, int error) {
    if (countdown <= 0 || atomic_fetch_sub(&countdown, 1) != 1)
        return false;
    failed_call = name;
    errno = error;
    return true;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): these are declarations */
#define WRAP(type, name, parameters)                                                                                   \
    type __real_##name parameters;                                                                                     \
    type __wrap_##name parameters;                                                                                     \
    type __wrap_##name parameters
#define FAILS(type, name, failure, error, parameters, arguments)                                                       \
    WRAP(type, name, parameters) {                                                                                     \
        return fails(#name, error) ? failure : __real_##name arguments;                                                \
    }
#define ALLOCATES(name, parameters, arguments, is_new)                                                                 \
    WRAP(void *, name, parameters) {                                                                                   \
        void *block = fails(#name, ENOMEM) ? NULL : __real_##name arguments;                                           \
        blocks += block && (is_new);                                                                                   \
        return block;                                                                                                  \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

/* clang-format off */
ALLOCATES(malloc, (size_t size), (size), true)
ALLOCATES(calloc, (size_t count, size_t size), (count, size), true)
ALLOCATES(aligned_alloc, (size_t alignment, size_t size), (alignment, size), true)
ALLOCATES(realloc, (void *old, size_t size), (old, size), !old)
ALLOCATES(strdup, (const char *text), (text), true)
FAILS(int, socket, -1, EMFILE, (int family, int type, int protocol), (family, type, protocol))
FAILS(int, bind, -1, EADDRNOTAVAIL, (int fd, const struct sockaddr *to, socklen_t size), (fd, to, size))
FAILS(int, connect, -1, EADDRNOTAVAIL, (int fd, const struct sockaddr *to, socklen_t size), (fd, to, size))
FAILS(int, listen, -1, EADDRINUSE, (int fd, int backlog), (fd, backlog))
FAILS(int, accept4, -1, EMFILE, (int fd, struct sockaddr *from, socklen_t *size, int flags), (fd, from, size, flags))
FAILS(int, eventfd, -1, EMFILE, (unsigned value, int flags), (value, flags))
FAILS(int, memfd_create, -1, EMFILE, (const char *name, unsigned flags), (name, flags))
FAILS(int, ftruncate, -1, ENOSPC, (int fd, off_t size), (fd, size))
FAILS(int, getentropy, -1, EIO, (void *bytes, size_t size), (bytes, size))
FAILS(int, getifaddrs, -1, ENOMEM, (struct ifaddrs **list), (list))
FAILS(FILE *, fopen, NULL, EMFILE, (const char *path, const char *mode), (path, mode))
FAILS(int, pthread_create, EAGAIN, EAGAIN, (pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *with),
      (thread, how, run, with))
/* clang-format on */

WRAP(void, free, (void *block)) {
    blocks -= block != NULL;
    __real_free(block);
}

WRAP(void *, mmap, (void *at, size_t size, int protection, int flags, int fd, off_t offset)) {
    void *start = fails("mmap", ENOMEM) ? MAP_FAILED : __real_mmap(at, size, protection, flags, fd, offset);
    mappings += start != MAP_FAILED;
    return start;
}

WRAP(int, munmap, (void *at, size_t size)) {
    mappings--;
    return __real_munmap(at, size);
}

WRAP(char *, getenv, (const char *name)) {
    uses_on_other_threads += gettid() != getpid();
    return __real_getenv(name);
}

WRAP(int, setenv, (const char *name, const char *value, int replaces)) {
    uses_on_other_threads += gettid() != getpid();
    return __real_setenv(name, value, replaces);
}

static ncclResult_t sum(ncclComm_t comm, int *values, int nranks) {
    for (int i = 0; i < COUNT; i++)
        values[i] = i;
    ncclResult_t result = ncclAllReduce(values, values, COUNT, ncclInt32, ncclSum, comm, NULL);
    for (int i = 0; i < COUNT && !result; i++)
        assert_int_equal(values[i], nranks * i);
    return result;
}

static ncclResult_t exchange(ncclComm_t comm, int *values, int peer) {
    ncclGroupStart();
    ncclSend(values, 100, ncclInt32, peer, comm, NULL);
    ncclRecv(values + 100, 100, ncclInt32, peer, comm, NULL);
    return ncclGroupEnd();
}

static ncclResult_t sum_in_the_queue(ncclComm_t comm, int *values) {
    tuttiRequest_t request;
    *values = 1;
    ncclGroupStart();
    ncclAllReduce(values, values, 1, ncclInt32, ncclSum, comm, NULL);
    ncclResult_t result = tuttiGroupEndQueued(&request, NULL, NULL);
    result = result ?: tuttiRequestWait(request);
    assert_true(result || *values == 2);
    return result;
}

static ncclResult_t put(ncclComm_t comm, int *values, int peer) {
    ncclWindow_t window;
    *values = 0;
    ncclResult_t result = ncclCommWindowRegister(comm, values, sizeof *values, &window, NCCL_WIN_DEFAULT);
    result = result ?: ncclPutSignal(&(int){7}, 1, ncclInt32, peer, window, 0, 0, 0, 0, comm, NULL);
    result = result ?: ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = peer}, comm, NULL);
    assert_true(result || *values == 7);
    return result;
}

/* A communicator's whole life. After any error it aborts, as a program would. */
static ncclResult_t live(const struct rank *self, ncclUniqueId id) {
    static int plain[COUNT];
    ncclComm_t comms[3] = {NULL};
    void *mapped = NULL, *handle;
    int failed[2];
    failed_ranks = -1;
    ncclResult_t result = ncclCommInitRank(&comms[0], 2, id, self->rank);
    result = result ?: sum(comms[0], plain, 2);
    result = result ?: tuttiMemAllocHost(&mapped, sizeof plain);
    result = result ?: ncclCommRegister(comms[0], mapped, sizeof plain, &handle);
    result = result ?: sum(comms[0], mapped, 2);
    result = result ?: ncclBcast(mapped, COUNT, ncclInt32, 0, comms[0], NULL);
    result = result ?: sum_in_the_queue(comms[0], plain);
    result = result ?: exchange(comms[0], plain, !self->rank);
    result = result ?: put(comms[0], mapped, !self->rank);
    result = result ?: ncclCommSplit(comms[0], 0, 0, &comms[1], NULL);
    result = result ?: tuttiCommGetFailedRanks(comms[0], failed, &failed_ranks);
    result = result ?: ncclCommShrink(comms[0], NULL, 0, &comms[2], NULL, NCCL_SHRINK_DEFAULT);
    result = result ?: sum(comms[2], plain, 2);
    assert_true(!result || *ncclGetLastError(NULL));
    if (result) /* the peer is there, whatever this rank lacks */
        assert_lacks(ncclGetLastError(NULL), "can no longer be reached: Cannot allocate memory");
    if (failed_ranks > 0 && failed_call) /* a rank is listed only if it gives up */
        await_change(comms[0], ncclSuccess);
    for (int i = 0; i < 3; i++)
        assert_ok((result ? ncclCommAbort : ncclCommDestroy)(comms[i]));
    assert_ok(ncclMemFree(mapped));
    return result;
}

/* Rank 2 only makes the ids, since a root may outlive a failed init. */
static void fail_each_in_turn(struct rank *self) {
    int victim = *(const int *)self->argument, errors = 0;
    long first_blocks = 0, first_mappings = 0, descriptors = 0;
    setenv("NCCL_DEBUG", "NONE", 1);
    for (int turn = 0, more = 1; more; turn++) {
        ncclUniqueId id = share_new_id(self, 2);
        time_t start = time(NULL);
        failed_call = NULL;
        countdown = self->rank == victim ? turn : 0;
        ncclResult_t result = self->rank < 2 ? live(self, id) : ncclSuccess;
        countdown = 0;
        errors += result != ncclSuccess;
        if (!turn) {
            assert_ok(result);
            first_blocks = blocks;
            first_mappings = mappings;
            descriptors = count_descriptors();
        }
        if (result == ncclInternalError || result == ncclTimeout || time(NULL) - start >= TIMEOUT ||
            (self->rank < 2 &&
             (blocks != first_blocks || mappings != first_mappings || count_descriptors() != descriptors)))
            fail_msg("turn %d, %s: result %d (%s) after %ld s; left: %ld blocks, %ld mappings, %ld descriptors", turn,
                     failed_call, result, ncclGetLastError(NULL), time(NULL) - start, blocks - first_blocks,
                     mappings - first_mappings, count_descriptors() - descriptors);
        ncclUniqueId victims =
            share_id(self, victim, (ncclUniqueId){{(char)(!turn || failed_call), (char)(failed_ranks + 1)}});
        more = victims.internal[0] != 0;
        if (self->rank < 2 && failed_ranks >= 0 && victims.internal[1])
            assert_int_equal(failed_ranks + 1, victims.internal[1]);
    }
    assert_true(self->rank != victim || errors > 100);
}

static void fail_on_rank(int victim) {
    setenv("TUTTI_TIMEOUT", format_text("%d", TIMEOUT), 1);
    setenv("NCCL_NET_PLUGIN", "none", 1);
    setenv("NCCL_NET", "Socket", 1);
    run_ranks(3, fail_each_in_turn, .argument = &victim, .joins_by_itself = true, .makes_no_id = true);
}

static void each_acquisition_fails_cleanly_over_shared_memory(void **state) {
    fail_on_rank(0);
}

static void each_acquisition_fails_cleanly_over_sockets(void **state) {
    setenv("NCCL_SHM_DISABLE", "1", 1);
    fail_on_rank(1);
}

static void run_out_of_descriptors(struct rank *self) {
    struct rlimit limit, before;
    ncclComm_t comm;
    ncclResult_t result = ncclSystemError;
    getrlimit(RLIMIT_NOFILE, &before);
    for (limit = (struct rlimit){(rlim_t)count_descriptors(), before.rlim_max}; result; limit.rlim_cur++) {
        setrlimit(RLIMIT_NOFILE, &limit);
        result = ncclCommInitAll(&comm, 1, NULL);
        setrlimit(RLIMIT_NOFILE, &before);
        if (result)
            assert_contains(ncclGetLastError(NULL), "ulimit -n");
    }
    assert_ok(ncclCommDestroy(comm));
}

static void the_descriptor_limit_is_named(void **state) {
    run_ranks(1, run_out_of_descriptors, .joins_by_itself = true, .makes_no_id = true);
}

static void join_in_the_background(struct rank *self) {
    ncclComm_t child;
    assert_error(ncclCommInitRank(&self->comm, 2, self->id, self->rank), ncclInProgress, "");
    assert_ok(await_change(self->comm, ncclInProgress));
    assert_error(ncclCommSplit(self->comm, 0, 0, &child, NULL), ncclInProgress, "");
    assert_ok(await_change(child, ncclInProgress));
    assert_comm_works(child);
    assert_ok(ncclCommDestroy(child));
    assert_string_equal(getenv("PLUGIN_KEY"), "1");
    assert_int_equal(uses_on_other_threads, 0);
}

static void the_librarys_threads_leave_the_environment_alone(void **state) {
    write_file(scratch_path(".rccl.conf"),
               "PLUGIN_KEY=1\nNCCL_COMM_BLOCKING=0\nNCCL_SHM_DISABLE=1\nNCCL_NET_PLUGIN=socket\n");
    run_ranks(2, join_in_the_background, .joins_by_itself = true);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(each_acquisition_fails_cleanly_over_shared_memory),
        TEST(each_acquisition_fails_cleanly_over_sockets),
        TEST(the_descriptor_limit_is_named),
        TEST(the_librarys_threads_leave_the_environment_alone),
    };
    return RUN_TESTS(tests, argc, argv);
}
