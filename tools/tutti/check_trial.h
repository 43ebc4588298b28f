/* A trial runs one rule of `tutti check-net` in two new processes, so that a crash or a hang fails only that rule. */
#ifndef TUTTI_COMMAND_CHECK_TRIAL_H
#define TUTTI_COMMAND_CHECK_TRIAL_H

#include "tools/tutti/check_rules.h"

struct check_options {
    const struct tutti_settings *settings;
    const char *plugin;
    int devices[2]; /* the receiver's and the sender's */
    int timeout;
};

struct finding {
    const struct rule *rule;
    enum { PASSED, FAILED, SKIPPED } verdict;
    double seconds;
    char remark[TUTTI_MESSAGE_BYTES];
    char output[4096]; /* the end of what the plugin printed */
};

void try_rule(const struct check_options *options, struct finding *finding);

#endif
