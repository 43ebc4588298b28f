/* What all subcommands share in writing to stdout and stderr. */
#ifndef TUTTI_COMMAND_OUTPUT_H
#define TUTTI_COMMAND_OUTPUT_H

#include "core/util/log.h"

enum { EXIT_USAGE = 2 };

/* Shown in place of a secret. */
#define HIDDEN_VALUE "<hidden>"

/* From here on, messages start with "tutti NAME:". */
void name_subcommand(const char *name);

/* Each prints to stderr. The last two return the exit status to give. */
TUTTI_PRINTF(1) void complain(const char *format, ...);
TUTTI_PRINTF(1) int usage_error(const char *format, ...);
/* For the library's last error, which it has not printed if NCCL_DEBUG keeps it quiet or sends it to a file. */
int library_error(void);

/* Prints a line with its control characters escaped: for text that comes from settings, files and plugins. */
TUTTI_PRINTF(1) void print_escaped_line(const char *format, ...);

void flush_output(void);
/* Turns a successful status into a failure if any write to stdout has failed. */
int finish_output(int status);

#endif
