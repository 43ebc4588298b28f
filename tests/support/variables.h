#ifndef TUTTI_TESTS_VARIABLES_H
#define TUTTI_TESTS_VARIABLES_H

#include "tests/support/harness.h"

#include <stdlib.h>
#include <string.h>

/* Takes NAME=VALUE words, with spaces between them. */
static inline void set_variables(const char *assignments) {
    for (char *rest, *one = strtok_r(format_text("%s", assignments), " ", &rest); one; one = strtok_r(NULL, " ", &rest))
        setenv(format_text("%.*s", (int)strcspn(one, "="), one), strchr(one, '=') + 1, 1);
}

#endif
