/* The rules that `tutti check-net` tests a plugin against. Both sides start the plugin, and run the rule's function. */
#ifndef TUTTI_COMMAND_CHECK_RULES_H
#define TUTTI_COMMAND_CHECK_RULES_H

#include "tools/tutti/check_side.h"

struct rule {
    const char *name, *demand;
    void (*run)(struct side *side);
};

/* The table ends with a rule that has no name. If the first rule fails, the others are not tried. */
extern const struct rule rules[];

/* These are in check_messages.c. */
void check_sizes(struct side *side);
void check_larger_receive(struct side *side);
void check_smaller_receive(struct side *side);
void check_order(struct side *side);
void check_grouped_receives(struct side *side);
void check_requests_in_flight(struct side *side);
void measure_speed(struct side *side);

#endif
