/* One of the two processes in which `tutti check-net` tries a rule, and its careful calls into the plugin. Whatever
 * goes wrong here ends the process, with the reason in its record. */
#ifndef TUTTI_COMMAND_CHECK_SIDE_H
#define TUTTI_COMMAND_CHECK_SIDE_H

#include "core/transport/plugin/network.h"

enum { EXIT_VIOLATION = 70, EXIT_NOT_APPLICABLE };

/* In memory that the supervisor shares, so that it can tell where a crash or a hang was. */
struct record {
    const char *volatile call; /* the plugin's function that is running, or null */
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

/* Makes a call under its name, and gives the result. */
#define CALL(side, name, expression) ((side)->record->call = (name), leave_call(side, expression))
ncclResult_t leave_call(struct side *side, ncclResult_t result);
/* The same, for one that must succeed. */
#define MUST(side, name, expression) require_success(side, name, CALL(side, name, expression))
void require_success(struct side *side, const char *name, ncclResult_t result);

void start_plugin(struct side *side, const struct tutti_settings *settings, const char *item);

/* Between the two sides, outside the plugin. */
void tell(struct side *side, const void *bytes, size_t size);
void hear(struct side *side, void *bytes, size_t size);
void meet(struct side *side);

/* For polling loops. `since` starts at 0. False once the side's patience is spent. */
bool keep_waiting(const struct side *side, int64_t *since);

/* The steps of making a link: the receiver listens and hands its handle over; then each end tries until it has a
 * connection; then memory is registered. */
struct link begin_link(struct side *side, bool sends);
bool try_link(struct link *link);
void finish_link(struct link *link, size_t size);
struct link open_link(struct side *side, bool sends, size_t size);
void close_listener(struct link *link);
void close_link(struct link *link);
/* For a link that has failed, or has requests pending: the calls may give errors, but must return. */
void abandon_link(struct link *link);

/* Part of a link's memory. */
struct piece {
    size_t offset, size;
    int tag;
};

/* A send of one piece, or a receive into `count`. The first may give a null request. */
ncclResult_t try_post(struct link *link, const struct piece *pieces, int count, void **request);
void *post(struct link *link, const struct piece *pieces, int count);
ncclResult_t try_test(struct link *link, void *request, bool *done, int *sizes);
/* `sizes` may be null. */
void complete(struct link *link, void *request, int *sizes);

/* A piece's bytes depend on `number`. The check is for receivers, and names the first that is wrong. */
void fill_piece(struct link *link, struct piece piece, size_t number);
void check_piece(struct link *link, struct piece piece, size_t number);

#endif
