/* A job that runs in the background until the test ends, for `tutti status` to ask about. */
#ifndef TUTTI_TESTS_STUCK_JOB_H
#define TUTTI_TESTS_STUCK_JOB_H

#include "tests/support/command.h"
#include "tests/support/job.h"

#include <sys/types.h>

/* A rank whose body returns sleeps, with its communicators open. Returns the pid of the ranks' parent. */
pid_t start_stuck_job(struct job job);
#define start_stuck_ranks(count, ...) start_stuck_job((struct job){.nranks = (count), .body = __VA_ARGS__})

/* These are about the job that was started last, and wait until the rank has started. */
pid_t pid_of(int rank);
/* Gives "3 (node7, pid 4321)". */
const char *place_of(int rank);

/* Runs a shell command, in which `tutti` is the built one, until its output matches a pattern for fnmatch. It fails
 * the test with the last output if that takes a minute. Returns the output. */
const char *await_output(const char *command, const char *pattern);
/* The same for `tutti status` with the job's parent. Further arguments are for the pattern's format. */
#define await_status(...) await_output(status_command_line(""), format_text(__VA_ARGS__))
const char *status_command_line(const char *options);

#endif
