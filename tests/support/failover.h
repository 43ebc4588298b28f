/* Trials in which a job loses a network device. */
#ifndef TUTTI_TESTS_FAILOVER_H
#define TUTTI_TESTS_FAILOVER_H

#include "tests/support/fabric.h"

/* All ranks call this after a failover. Rank 0 prints the warning, and waits here until it has. */
void await_failover_warning(struct rank *self);
/* The log of a whole job must have that warning once, and no other. */
void assert_warned_once_of_failover(const char *log);

/* A link that a job's rank 0 can take down and bring up, and whose traffic it can count. */
struct real_link {
    void (*cut)(void), (*restore)(void);
    long (*bytes_carried)(void);
    size_t call_bytes;
};
/* A job's body, whose argument is the link. It cuts the link between calls, or with them in flight on the other ranks,
 * checks that calls go on, restores the link, and repeats calls until the link carries its share again. */
void lose_and_regain_link(struct rank *self);

/* The rest runs on the model fabric. The job has two hosts, each with two ranks and two devices. */
struct cut {
    enum buffers buffers;
    struct pattern_call call;
    int host, latency_us;
    bool spares_message; /* as in struct model_device */
    bool is_restored;    /* and must then be used again */
};
/* Cuts the host's busiest device in the middle of a call. */
void assert_survives_cut(struct cut cut);
void assert_survives_cut_before_connecting(enum buffers buffers);
/* Cuts the devices of one host, one after another. */
void assert_last_device_is_an_error(enum buffers buffers, int devices);

#endif
