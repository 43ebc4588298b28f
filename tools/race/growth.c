/* The program of tools/growth: does each thing whose number a program controls, at two numbers, under callgrind. That
 * counts from begin_count to end_count. One thread drives all ranks, so that only joining depends on timing. */
#include <malloc.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>

enum { MOST = 10000, MOST_COMMS = 200, BLOCK_BYTES = 4096, DIRECT_BYTES = 100 * 1024 };

static const char *registering_plugin;
static ncclComm_t pair[2], many[MOST_COMMS];
static int sent[MOST], received[MOST];

static void require(int failed) {
    if (failed) {
        fprintf(stderr, "growth: a call failed. %s\n", ncclGetLastError(NULL));
        exit(EXIT_FAILURE);
    }
}

/* callgrind watches for these two by name. The assembly keeps them apart, and their calls in place. */
__attribute__((noinline)) static void begin_count(void) {
    __asm__ volatile("nop" ::: "memory");
}

__attribute__((noinline)) static void end_count(void) {
    __asm__ volatile("nop; nop" ::: "memory");
}

static void send(int index, int peer, ncclComm_t comm) {
    require(ncclSend(&sent[index], 1, ncclInt32, peer, comm, NULL));
}

static void receive(int index, int peer, ncclComm_t comm) {
    require(ncclRecv(&received[index], 1, ncclInt32, peer, comm, NULL));
}

static void end_all(ncclComm_t *comms, int count) {
    for (int i = 0; i < count; i++)
        require(ncclCommDestroy(comms[i]));
}

static void single_calls(int n) {
    require(ncclCommInitAll(many, 1, NULL) || ncclAllReduce(sent, received, 2, ncclInt32, ncclSum, *many, NULL));
    begin_count();
    for (int i = 0; i < n; i++)
        require(ncclAllReduce(sent, received, 2, ncclInt32, ncclSum, *many, NULL));
    end_count();
    end_all(many, 1);
}

static void group_of_collectives(int n) {
    begin_count();
    require(ncclGroupStart());
    for (int i = 0; i < 2 * n; i++)
        require(ncclAllReduce(&sent[i / 2], &received[i / 2], 1, ncclInt32, ncclSum, pair[i % 2], NULL));
    require(ncclGroupEnd());
    end_count();
}

static void group_of_messages(int n) {
    begin_count();
    require(ncclGroupStart());
    for (int i = 0; i < n; i++) {
        send(i, 1, pair[0]);
        receive(i, 0, pair[1]);
    }
    require(ncclGroupEnd());
    end_count();
}

static void messages_to_oneself(int n) {
    begin_count();
    require(ncclGroupStart());
    for (int i = 0; i < 2 * n; i++)
        (i < n ? send : receive)(i % n, 0, pair[0]);
    require(ncclGroupEnd());
    end_count();
}

static sem_t queue_is_held, queue_may_go_on;

static void hold_queue(void *context, ncclResult_t result) {
    sem_post(&queue_is_held);
    sem_wait(&queue_may_go_on);
}

static void queue_a_copy(int index, tuttiRequest_t *request, tuttiCallback_t callback) {
    require(ncclGroupStart());
    send(index, 0, pair[0]);
    receive(index, 0, pair[0]);
    require(tuttiGroupEndQueued(request, callback, NULL));
}

static void queued_requests(int n) {
    static tuttiRequest_t requests[MOST];
    queue_a_copy(0, NULL, hold_queue);
    sem_wait(&queue_is_held);
    begin_count();
    for (int i = 0; i < n; i++)
        queue_a_copy(i, &requests[i], NULL);
    sem_post(&queue_may_go_on);
    for (int i = 0; i < n; i++)
        require(tuttiRequestWait(requests[i]));
    end_count();
}

static void operators(int n) {
    static ncclRedOp_t ops[MOST];
    begin_count();
    for (int i = 0; i < n; i++)
        require(ncclRedOpCreatePreMulSum(&ops[i], &i, ncclInt32, ncclScalarHostImmediate, pair[0]));
    for (int i = 0; i < n; i++)
        require(ncclRedOpDestroy(ops[i], pair[0]));
    end_count();
}

static void register_and_deregister(int n, size_t stride) {
    static void *handles[MOST];
    begin_count();
    for (int i = 0; i < n; i++)
        require(ncclCommRegister(pair[0], &sent[(size_t)i * stride], sizeof *sent, &handles[i]));
    for (int i = 0; i < n; i++)
        require(ncclCommDeregister(pair[0], handles[i]));
    end_count();
}

static void registrations(int n) {
    register_and_deregister(n, 1);
}

static void registrations_of_one_buffer(int n) {
    register_and_deregister(n, 0);
}

static void move(ncclComm_t comms[2], void *from, void *to, size_t bytes) {
    require(ncclGroupStart() || ncclSend(from, bytes, ncclInt8, 1, comms[0], NULL) ||
            ncclRecv(to, bytes, ncclInt8, 0, comms[1], NULL) || ncclGroupEnd());
}

/* Each registration holds one transfer's range and no other. */
static void registrations_in_turn(int n) {
    static char from[DIRECT_BYTES + MOST], to[DIRECT_BYTES];
    static ncclComm_t networked[2];
    static void *handles[MOST];
    if (!*networked) {
        require(setenv("NCCL_NET_PLUGIN", registering_plugin, 1) || setenv("NCCL_SHM_DISABLE", "1", 1) ||
                ncclCommInitAll(networked, 2, NULL) || setenv("NCCL_NET_PLUGIN", "none", 1) ||
                unsetenv("NCCL_SHM_DISABLE"));
        require(ncclCommRegister(networked[1], to, DIRECT_BYTES, handles));
        move(networked, from, to, 1);
    }
    for (int i = 0; i < n; i++)
        require(ncclCommRegister(*networked, from + i, DIRECT_BYTES, &handles[i]));
    begin_count();
    for (int i = 0; i < n; i++)
        move(networked, from + i, to, DIRECT_BYTES);
    end_count();
    while (n--)
        require(ncclCommDeregister(*networked, handles[n]));
}

static void allocations(int n) {
    static void *blocks[MOST];
    begin_count();
    for (int i = 0; i < n; i++)
        require(ncclMemAlloc(&blocks[i], BLOCK_BYTES));
    for (int i = 0; i < n; i++)
        require(ncclMemFree(blocks[i]));
    end_count();
}

static void blocks_in_turn(int n) {
    static void *blocks[MOST];
    for (int i = 0; i < n; i++) {
        require(tuttiMemAllocHost(&blocks[i], BLOCK_BYTES));
        move(pair, blocks[i], received, BLOCK_BYTES);
    }
    begin_count();
    for (int i = 0; i < n; i++)
        move(pair, blocks[i], received, BLOCK_BYTES);
    end_count();
    for (int i = 0; i < n; i++)
        require(ncclMemFree(blocks[i]));
}

static void make_communicators(int n) {
    for (int i = 0; i < n; i++)
        require(ncclCommInitAll(&many[i], 1, NULL));
}

static void communicators(int n) {
    begin_count();
    make_communicators(n);
    end_all(many, n);
    end_count();
}

static void communicators_in_a_group(int n) {
    make_communicators(n);
    begin_count();
    require(ncclGroupStart());
    for (int i = 0; i < 2 * n; i++)
        (i < n ? send : receive)(i % n, 0, many[i % n]);
    require(ncclGroupEnd());
    end_count();
    end_all(many, n);
}

/* The first turn opens the connections. */
static void peers_in_a_group(int n) {
    require(ncclCommInitAll(many, n + 1, NULL));
    for (int turn = 0; turn < 2; turn++) {
        begin_count();
        require(ncclGroupStart());
        for (int peer = 1; peer <= n; peer++) {
            send(peer, peer, many[0]);
            receive(peer, 0, many[peer]);
        }
        require(ncclGroupEnd());
    }
    end_count();
    end_all(many, n + 1);
}

static const struct {
    const char *name;
    void (*run)(int n);
    int n;
} subjects[] = {
#define SUBJECT(function, n)                                                                                           \
    { #function, function, n }
    SUBJECT(single_calls, 300),
    SUBJECT(group_of_collectives, 300),
    SUBJECT(group_of_messages, 300),
    SUBJECT(messages_to_oneself, 300),
    SUBJECT(queued_requests, 300),
    SUBJECT(operators, 300),
    SUBJECT(registrations, 300),
    SUBJECT(registrations_of_one_buffer, 300),
    SUBJECT(registrations_in_turn, 300),
    SUBJECT(allocations, 20),
    SUBJECT(blocks_in_turn, 20),
    SUBJECT(communicators, 10),
    SUBJECT(communicators_in_a_group, 20),
    SUBJECT(peers_in_a_group, 6),
};

static int is_chosen(const char *name, char **chosen) {
    int found = !*chosen;
    for (; *chosen; chosen++)
        found |= strcmp(*chosen, name) == 0;
    return found;
}

/* Takes a plugin that needs memory registered, and any subjects. Prints the subject and n for each count. */
int main(int argc, char **argv) {
    void *block;
    require(argc < 2 || sem_init(&queue_is_held, 0, 0) || sem_init(&queue_may_go_on, 0, 0) ||
            ncclCommInitAll(pair, 2, NULL));
    registering_plugin = argv[1];
    require(ncclMemAlloc(&block, 1) || ncclMemFree(block));
    move(pair, sent, received, 1);
    group_of_collectives(1);
    puts("warm-up 1");
    for (size_t i = 0; i < sizeof subjects / sizeof *subjects; i++) {
        for (int n = subjects[i].n; n <= 10 * subjects[i].n && is_chosen(subjects[i].name, argv + 2); n *= 10) {
            malloc_trim(0); /* or this count would pay for merging the chunks that the last one freed */
            subjects[i].run(n);
            printf("%s %d\n", subjects[i].name, n);
        }
    }
    end_all(pair, 2);
    return EXIT_SUCCESS;
}
