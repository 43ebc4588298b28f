/* A side is one of the two processes in which `tutti check-net` tries a rule. These functions make its checked calls
 * into the plugin. Any failure ends the process, with the reason in its record. */
#ifndef TUTTI_COMMAND_CHECK_SIDE_H
#define TUTTI_COMMAND_CHECK_SIDE_H

#include "core/transport/plugin/network.h"

enum { EXIT_VIOLATION = 70, EXIT_NOT_APPLICABLE };

/* The record is in memory that the parent process shares, so that the parent can tell where a crash or a hang was. */
struct record {
    const char *_Atomic call; /* the plugin's function that is running, or null */
    volatile bool means_to_die, finished;
    volatile int64_t failed_at;
    char remark[TUTTI_MESSAGE_BYTES]; /* a violation, why the rule does not apply, or a finding */
};

struct side {
    bool sends;
    int partner; /* a socket */
    int device;  /* -1 for the first that the host drives */
    int64_t patience;
    struct record *record;
    const struct tutti_settings *settings;
    struct tutti_network network;
    ncclNetProperties_v12_t properties;
};

struct link {
    struct side *side;
    bool sends;
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *listener, *connection;
    unsigned char *memory; /* registered */
    size_t size;
    void *mhandle;
};

TUTTI_PRINTF(3) _Noreturn void end_side(struct side *side, int status, const char *format, ...);
#define violation(side, ...) end_side(side, EXIT_VIOLATION, __VA_ARGS__)

/* Calls the plugin with the function's name in the record, and gives the result. */
#define CALL(side, name, expression) ((void)((side)->record->call = (name)), leave_call(side, expression))
ncclResult_t leave_call(struct side *side, ncclResult_t result);
/* Is like CALL, but an error is a violation. */
#define MUST(side, name, expression) require_success(side, name, CALL(side, name, expression))
void require_success(struct side *side, const char *name, ncclResult_t result);

void start_plugin(struct side *side, const char *item);

/* These send, receive and make a barrier between the two sides, without the plugin. */
void tell(struct side *side, const void *bytes, size_t size);
void hear(struct side *side, void *bytes, size_t size);
void meet(struct side *side);

/* Paces a polling loop. `since` starts at 0. Returns false once the side's patience has run out. */
bool keep_waiting(const struct side *side, int64_t *since);

/* A connection is made in three steps. The receiver listens and hands its handle over, each end tries until it is
 * connected, and then memory is registered. open_link takes all three. */
struct link begin_link(struct side *side, bool sends);
bool try_link(struct link *link);
void finish_link(struct link *link, size_t size);
struct link open_link(struct side *side, bool sends, size_t size);
void close_listener(struct link *link);
void close_link(struct link *link);
/* Closes a connection that has failed, or has requests pending. The plugin's calls may give errors, but must return. */
void abandon_link(struct link *link);

/* A piece is a part of a connection's memory. */
struct piece {
    size_t offset, size;
    int tag;
};

/* These post a send of one piece, or a receive into `count` pieces. try_post may give a null request. */
ncclResult_t try_post(struct link *link, const struct piece *pieces, int count, void **request);
void *post(struct link *link, const struct piece *pieces, int count);
ncclResult_t try_test(struct link *link, void *request, bool *done, int *sizes);
/* Waits for a request. `sizes` may be null. */
void complete(struct link *link, void *request, int *sizes);

/* A piece's bytes depend on `number`. A receiver checks them, and reports the first that is wrong. */
void fill_piece(struct link *link, struct piece piece, size_t number);
void check_piece(struct link *link, struct piece piece, size_t number);

#endif
