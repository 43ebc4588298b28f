/* A copy between mapped buffers, when one end is held up. Page faults hold a rank at a chosen point of its work. */
#include "core/comm/comm.h"
#include "tests/support/forked.h"
#include "tests/support/job.h"
#include "tests/support/trial.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SENDER, RECEIVER };
enum { PIECE = 256 * 1024, BYTES = 32 * PIECE, SENT = 0x5e, REUSED = 0x11 };

static struct shared { atomic_bool receiver_has_begun, sender_may_go_on; } * shared;
static char *buffer;

static void await_flag(const atomic_bool *flag) {
    for (double deadline = seconds_now() + 20; !*flag; usleep(1000))
        if (seconds_now() > deadline)
            abort();
}

static void hold_sender(int signal, siginfo_t *fault, void *context) {
    await_flag(&shared->sender_may_go_on);
    mprotect(buffer, BYTES, PROT_READ | PROT_WRITE);
}

static void slow_receiver(int signal, siginfo_t *fault, void *context) {
    shared->receiver_has_begun = true;
    usleep(30000);
    mprotect(buffer + ((char *)fault->si_addr - buffer) / PIECE * PIECE, PIECE, PROT_READ | PROT_WRITE);
}

static void trap_accesses(void (*handler)(int, siginfo_t *, void *)) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO}, NULL);
    assert_int_equal(mprotect(buffer, BYTES, PROT_NONE), 0);
}

static ncclResult_t transfer(struct rank *self) {
    return self->rank == SENDER ? ncclSend(buffer, BYTES, ncclInt8, RECEIVER, self->comm, NULL)
                                : ncclRecv(buffer, BYTES, ncclInt8, SENDER, self->comm, NULL);
}

/* Also opens the connection. */
static void make_buffer(struct rank *self) {
    self->comm->context.oversubscribed = true; /* an idle sender would try staging too */
    assert_ok(tuttiMemAllocHost((void **)&buffer, BYTES));
    assert_ok(transfer(self));
    memset(buffer, self->rank == SENDER ? SENT : 0, BYTES);
    meet(self);
}

static void *abort_in_mid_copy(void *comm) {
    await_flag(&shared->receiver_has_begun);
    assert_ok(ncclCommAbort(comm));
    return NULL;
}

/* Both transfers fail, unless the abort comes late. */
static void give_up_on_a_held_sender(struct rank *self) {
    pthread_t aborter;
    make_buffer(self);
    trap_accesses(self->rank == SENDER ? hold_sender : slow_receiver);
    if (self->rank == SENDER) {
        transfer(self);
        meet(self);
        return;
    }
    assert_int_equal(pthread_create(&aborter, NULL, abort_in_mid_copy, self->comm), 0);
    transfer(self);
    pthread_join(aborter, NULL);
    self->comm = NULL;
    mprotect(buffer, BYTES, PROT_READ | PROT_WRITE);
    memset(buffer, REUSED, BYTES);
    shared->sender_may_go_on = true;
    meet(self);
    assert_null(memchr(buffer, SENT, BYTES));
}

static void a_sender_that_was_held_writes_nothing_after_the_receivers_abort(void **state) {
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(shared != MAP_FAILED);
    run_ranks(2, give_up_on_a_held_sender);
}

static void broadcast_odd_sizes(struct rank *self) {
    static const unsigned counts[] = {32767, 32768, 32769, 4 * PIECE - 1, 4 * PIECE, 4 * PIECE + 1, 5 * PIECE + 77};
    for (size_t turn = 0; turn < 2 * TUTTI_LENGTH(counts); turn++)
        run_trial(&(struct trial_form){TUTTI_BROADCAST, ncclInt8, .count = counts[turn / 2], .root = (int)turn % 2,
                                       .in_place = UINT64_MAX, .mapped = UINT64_MAX, .seed = turn},
                  self->comm);
}

static void pieces_cover_any_size_exactly(void **state) {
    run_ranks(2, broadcast_odd_sizes);
    setenv("TUTTI_UNCACHED_FROM", "1", 1);
    run_ranks(2, broadcast_odd_sizes);
}

/* Whatever instruction a rank is stopped at, it cannot store to what it has not mapped for writing. */
static void list_mapped_blocks(struct rank *self) {
    char line[512];
    int writable = 0, read_only = 0;
    make_buffer(self);
    for (int turn = 0; turn < 8; turn++)
        assert_ok(ncclBcast(buffer, BYTES, ncclInt8, turn % 2, self->comm, NULL));
    FILE *maps = fopen("/proc/self/maps", "re");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, "tutti-buffer"))
            ++*(strstr(line, " rw-s ") ? &writable : &read_only);
    fclose(maps);
    assert_int_equal(writable, 1);
    assert_true(read_only > 0);
}

static void a_peers_block_is_mapped_only_for_reading(void **state) {
    run_ranks(2, list_mapped_blocks);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_sender_that_was_held_writes_nothing_after_the_receivers_abort),
        TEST(pieces_cover_any_size_exactly),
        TEST(a_peers_block_is_mapped_only_for_reading),
    };
    return RUN_TESTS(tests, argc, argv);
}
