/* What `tutti check-net` asks of a plugin. Both sides run a rule's function, with the plugin started. */
#ifndef TUTTI_COMMAND_CHECK_RULES_H
#define TUTTI_COMMAND_CHECK_RULES_H

#include "tools/tutti/check_side.h"

struct rule {
    const char *name, *demand;
    void (*run)(struct side *side);
};

/* Ends with a rule that has no name. The others are not tried if the first fails. */
extern const struct rule rules[];

/* In check_messages.c. */
void check_sizes(struct side *side);
void check_larger_receive(struct side *side);
void check_smaller_receive(struct side *side);
void check_order(struct side *side);
void check_grouped_receives(struct side *side);
void check_requests_in_flight(struct side *side);
void measure_speed(struct side *side);

#endif
