/* The rules that `tutti check-net` tests a plugin against. Both sides start the plugin, and run the rule's function. */
#ifndef TUTTI_COMMAND_CHECK_RULES_H
#define TUTTI_COMMAND_CHECK_RULES_H

#include "tools/tutti/check_side.h"

struct rule {
    const char *name, *demand;
    void (*run)(struct side *side);
    void (*prepare)(struct side *side); /* may be null. It runs before the plugin starts. */
};

/* The table ends with a rule that has no name. If the first rule fails, the others are not tried. */
extern const struct rule rules[];

/* Passes a small message, after which the sides meet. */
void pass_message(struct link *link);
void check_connecting(struct side *side);

/* These are in check_messages.c. */
void check_sizes(struct side *side);
void check_larger_receive(struct side *side);
void check_smaller_receive(struct side *side);
void check_order(struct side *side);
void check_grouped_receives(struct side *side);
void check_requests_in_flight(struct side *side);
void measure_speed(struct side *side);

/* These are in check_pipelining.c. */
void check_window(struct side *side);
void check_independence(struct side *side);
void check_registration(struct side *side);
void check_threads(struct side *side);

/* These are in check_failover.c. */
void check_devices(struct side *side);
void check_abandoned_setup(struct side *side);
void check_completed_sends(struct side *side);
void check_closed_buffers(struct side *side);

/* These are in check_gpu.c. */
void open_gpu_for_plugin(struct side *side);
void check_gpu_memory(struct side *side);

#endif
