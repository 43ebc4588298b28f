#include "tools/tutti/output.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char command[32] = "tutti";
static int write_error;

void name_subcommand(const char *name) {
    tutti_append(command, sizeof command, " %s", name);
}

static void write_escaped_line(FILE *stream, const char *format, va_list arguments) {
    char *text;
    if (vasprintf(&text, format, arguments) < 0) {
        fputs("(out of memory)\n", stream);
        return;
    }
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        fprintf(stream, iscntrl(*at) ? "\\x%02x" : "%c", *at);
    fputc('\n', stream);
    free(text);
}

/* Ranks that are threads may all complain at once. */
static void write_complaint(const char *format, va_list arguments) {
    flockfile(stderr);
    fprintf(stderr, "%s: ", command);
    write_escaped_line(stderr, format, arguments);
    funlockfile(stderr);
}

#define WITH_ARGUMENTS(call)                                                                                           \
    do {                                                                                                               \
        va_list arguments;                                                                                             \
        va_start(arguments, format);                                                                                   \
        call;                                                                                                          \
        va_end(arguments);                                                                                             \
    } while (0)

void complain(const char *format, ...) {
    WITH_ARGUMENTS(write_complaint(format, arguments));
}

int usage_error(const char *format, ...) {
    WITH_ARGUMENTS(write_complaint(format, arguments));
    fprintf(stderr, "Try `%s --help`.\n", command);
    return EXIT_USAGE;
}

void print_escaped_line(const char *format, ...) {
    WITH_ARGUMENTS(write_escaped_line(stdout, format, arguments));
}

int library_error(void) {
    complain("%s", tutti_last_error());
    return EXIT_FAILURE;
}

void flush_output(void) {
    if (fflush(stdout) != 0 && !write_error)
        write_error = errno;
}

int finish_output(int status) {
    flush_output();
    /* A network file system may keep an error until a descriptor is closed. */
    int duplicate = dup(STDOUT_FILENO);
    if (duplicate >= 0 && close(duplicate) != 0 && !write_error)
        write_error = errno;
    if (!ferror(stdout) && !write_error)
        return status;
    complain("cannot write to stdout: %s", strerror(write_error ? write_error : EIO));
    return status ? status : EXIT_FAILURE;
}
