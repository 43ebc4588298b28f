/* The subcommands parse their options with these functions. One that fails has already printed a usage error. */
#ifndef TUTTI_COMMAND_ARGUMENTS_H
#define TUTTI_COMMAND_ARGUMENTS_H

#include <getopt.h>
#include <stdbool.h>
#include <stddef.h>

/* OPTION_WORD is an argument that is no option; it is in optarg. Options with no letter start at OPTION_LONG_ONLY. */
enum { OPTION_END = -1, OPTION_WORD = 1, OPTION_BAD = '?', OPTION_LONG_ONLY = 256 };

/* Calls getopt_long with the letters from the table. It leaves the arguments in their order. */
int next_option(int argc, char **argv, const struct option *options);

bool parse_number(const char *option, const char *text, int minimum, int maximum, int *number);
/* Parses a number of bytes, with K, M or G for powers of 1024. KB and KiB are the same as K. */
bool parse_size(const char *option, const char *text, size_t minimum, size_t *size);

#endif
