/* The fast path bypasses the executor for small collectives: rounds of short messages, over connections that are
 * already open. It writes the same frames as the executor, so ranks need not agree on taking it.
 *
 * A call's plan is compiled once into a *shortcut*, in which every connection, offset and size has been looked up. */
#ifndef TUTTI_HOST_FAST_PATH_H
#define TUTTI_HOST_FAST_PATH_H

#include "core/host/executor.h"

enum tutti_leg_kind {
    TUTTI_LEG_SEND,
    TUTTI_LEG_FAN_OUT, /* writes the data of the round's fanned sends */
    TUTTI_LEG_FANNED_SEND,
    TUTTI_LEG_LOG,          /* follows the first round's sends, and so costs no time while data is in flight */
    TUTTI_LEG_LOOK,         /* at the rings of the round's sources, which are among the `size` legs that follow */
    TUTTI_LEG_LOCAL_SOURCE, /* these two give an input to the next copy or reduction */
    TUTTI_LEG_RECEIVE,
    TUTTI_LEG_COPY,
    TUTTI_LEG_REDUCE,
    TUTTI_LEG_RELEASE,
    TUTTI_LEG_NET_SEND,
    TUTTI_LEG_NET_RECEIVE,
    TUTTI_LEG_NET_RELEASE,
    TUTTI_LEG_SETTLE, /* the executor takes over if the call must wait for its sends */
    TUTTI_LEG_END,
};

struct tutti_leg {
    enum tutti_leg_kind kind;
    enum tutti_buffer buffer;
    size_t offset, size; /* in bytes */
    struct tutti_connection *conn;
    struct tutti_head_start reached; /* if the shortcut stops at this leg */
    int index;                       /* of the input, or of the reduction */
};

struct tutti_shortcut {
    struct tutti_call_form form; /* its count is 0 while there is no shortcut */
    unsigned generation;         /* of the plan cache */
    bool in_place, uses_network;
    size_t sizes[2];      /* of the input and the output, as far as this rank uses them */
    uintptr_t distance;   /* from the input to the output, if the call is in place */
    uintptr_t misaligned; /* the address bits that must be 0 */
    size_t scratch_size;
    struct tutti_envelope envelope;
    struct tutti_call_entry logged;
    struct tutti_leg *legs;
    struct tutti_step_reduction *reductions;
    size_t leg_count, reduction_count, leg_capacity, reduction_capacity;
};

/* An executor's shortcuts are a hash table, and then a draft. So a compilation that fails evicts nothing. */
enum { TUTTI_SHORTCUT_BITS = 6, TUTTI_DRAFT_SHORTCUT = 1 << TUTTI_SHORTCUT_BITS };

/* Returns false if the operation cannot have a shortcut, or not yet. */
bool tutti_shortcut_compile(struct tutti_shortcut *shortcut, const struct tutti_operation *operation);
/* These are the back end's `try_at_once` and `repeat`. */
bool tutti_try_fast_path(struct tutti_operation *operation);
bool tutti_repeat_on_fast_path(struct tutti_backend *backend, struct tutti_plain_call *call, uint32_t sequence);
void tutti_shortcuts_free(struct tutti_shortcut *shortcuts);

#endif
