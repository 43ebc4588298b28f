/* Reads the number in an NCCL_* or RCCL_* setting. NCCL takes any text there, so no text is an error. The core and the
 * plugins share this reader, and the ranges of the plugins' settings. */
#ifndef TUTTI_COMMON_NCCL_NUMBER_H
#define TUTTI_COMMON_NCCL_NUMBER_H

#include <stdbool.h>

enum { TUTTI_IB_MAX_QUEUE_PAIRS = 16, TUTTI_REMARK_BYTES = 320 };

/* What may stand around a value: blanks, a script's CR, and quotes that no shell removed, as in Docker's --env-file. */
#define TUTTI_PADDING " \t\r\n\"'"

struct tutti_number_range {
    int least, most;
    enum tutti_number_kind {
        TUTTI_AMOUNT,   /* a larger number counts as the most */
        TUTTI_CODE,     /* an index or a class, to which the nearest valid one is no better than any other */
        TUTTI_FLAG,     /* a code that may also be a word such as "true" */
        TUTTI_DISABLER, /* as in NCCL, any number but 0 counts as 1, and no word does */
    } kind;
};

/* Returns the range of a number that Tutti's plugins read, or null for any other name. */
const struct tutti_number_range *tutti_plugin_range(const char *name);

/* Returns 0 or 1 for a word such as "off" or "True", and otherwise -1. */
int tutti_flag_word(const char *text);

/* Leaves *value alone if the text gives no usable number. Returns false if the text deserves a warning, and then
 * `remark` completes the sentence "NAME=TEXT ...". */
bool tutti_nccl_number_read(const char *text, struct tutti_number_range range, int *value,
                            char remark[TUTTI_REMARK_BYTES]);

#endif
