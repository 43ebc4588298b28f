/* Runs Python's calls on a communicator, from any thread, and ends the communicator.
 *
 * Every call goes through the host queue, which lets threads wait side by side, and lets the main thread run Python's
 * signal handlers between two waits. A call stays in C from its submission to its end, so no exception can leave the
 * library with a buffer that the program has got back. */
#ifndef TUTTI_PYTHON_COMMUNICATOR_H
#define TUTTI_PYTHON_COMMUNICATOR_H

#include "call.h"
#include "functions.h"

#include <pthread.h>
#include <stdatomic.h>

/* It is never freed, since JAX's compiled code holds the address of `comm`. */
struct communicator {
    ncclComm_t comm; /* null once it is closed */
    int rank, size;
    unsigned fork_depth;
    pthread_mutex_t lock; /* held to use or clear `comm`, but never during a wait for peers or for the GIL */
    atomic_int pending;   /* calls */
    bool was_interrupted;
};

/* `error_type` is the exception for the library's failures. Python runs signal handlers only on `main_thread`. */
void communicators_set_up(PyObject *error_type, pthread_t main_thread);

/* Returns false with an exception raised. */
bool communicator_run(const struct call *call);
void communicator_reject_collective(struct communicator *communicator);

#endif
