/* All subcommands write to stdout and stderr through these functions. */
#ifndef TUTTI_COMMAND_OUTPUT_H
#define TUTTI_COMMAND_OUTPUT_H

#include "core/util/log.h"

/* The last two are the statuses that shells give. */
enum { EXIT_USAGE = 2, EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

/* This is shown in place of a secret. */
#define HIDDEN_VALUE "<hidden>"

/* From here on, messages start with "tutti NAME:". */
void name_subcommand(const char *name);

/* Each prints to stderr. The last two return the exit status to give. */
TUTTI_PRINTF(1) void complain(const char *format, ...);
TUTTI_PRINTF(1) int usage_error(const char *format, ...);
/* Prints the library's last error, since NCCL_DEBUG may have kept the library quiet or sent its log to a file. */
int library_error(void);

/* Prints a line with its control characters escaped. Use it for text from settings, files and plugins. */
TUTTI_PRINTF(1) void print_escaped_line(const char *format, ...);

void flush_output(void);
/* Turns a successful status into a failure if any write to stdout has failed. */
int finish_output(int status);

#endif
