#include "communicator.h"

#include <stdlib.h>

enum { MILLISECONDS_BETWEEN_SIGNAL_CHECKS = 50 };

static PyObject *library_error;
static pthread_t signal_thread;
static unsigned fork_depth;

static void note_fork(void) {
    fork_depth++;
    signal_thread = pthread_self();
}

void communicators_set_up(PyObject *error_type, pthread_t main_thread) {
    Py_IncRef(error_type);
    library_error = error_type;
    signal_thread = main_thread;
    pthread_atfork(NULL, NULL, note_fork);
}

/* A child must not even take the lock, which a thread of its parent may have held. */
static bool is_parents(const struct communicator *communicator) {
    return communicator->fork_depth != fork_depth;
}

/* Returns why the communicator takes no calls, or null. The request is null if the library has refused the call. */
static const char *submit(const struct call *call, tuttiRequest_t *request) {
    struct communicator *communicator = call->communicator;
    if (is_parents(communicator))
        return "the communicator was made before a fork, and is the parent's";
    pthread_mutex_lock(&communicator->lock);
    const char *obstacle = !communicator->comm ? "the communicator is closed"
                           : communicator->was_interrupted
                               ? "an earlier call was interrupted, which ended the communicator"
                               : NULL;
    if (!obstacle) {
        ncclGroupStart();
        call->issue(call, communicator->comm);
        communicator->pending += !tuttiGroupEndQueued(request, NULL, NULL);
    }
    pthread_mutex_unlock(&communicator->lock);
    return obstacle;
}

/* A call cannot be taken back, since peers may have some of its data. A revocation ends it on all ranks. */
static void interrupt(struct communicator *communicator) {
    if (is_parents(communicator))
        return;
    pthread_mutex_lock(&communicator->lock);
    communicator->was_interrupted = true;
    ncclCommRevoke(communicator->comm, NCCL_REVOKE_DEFAULT);
    pthread_mutex_unlock(&communicator->lock);
}

/* Returns true as soon as a handler has raised an exception, or false when the request has ended. */
static bool attend_to_signals(tuttiRequest_t request, PyThreadState *thread) {
    bool has_raised = false;
    while (!has_raised && tuttiRequestTestWithin(request, MILLISECONDS_BETWEEN_SIGNAL_CHECKS) == ncclInProgress) {
        PyEval_RestoreThread(thread);
        has_raised = PyErr_CheckSignals();
        PyEval_SaveThread();
    }
    return has_raised;
}

/* Ctrl-C reaches all ranks of a job, and the first to notice it fails the others' calls. So a pending signal comes
 * first. Its handler may replace the library's last error. */
static void raise_failure(const struct call *call, const char *reason) {
    if (!reason && !__atomic_load_n(&call->communicator->comm, __ATOMIC_RELAXED))
        reason = "the communicator was closed during the call";
    PyObject *message = PyUnicode_FromFormat("%s: %s", call->name, reason ? reason : ncclGetLastError(NULL));
    if (message && !PyErr_CheckSignals())
        PyErr_Format(library_error, "%S", message);
    Py_DecRef(message);
}

bool communicator_run(const struct call *call) {
    struct communicator *communicator = call->communicator;
    tuttiRequest_t request = NULL;
    bool has_raised = false, has_succeeded = false;
    PyThreadState *thread = PyEval_SaveThread();
    for (size_t i = 0; i < call->array_count; i++)
        array_copy_in(&call->arrays[i]);
    const char *obstacle = submit(call, &request);
    if (request) {
        /* No other thread may take the GIL here: at exit, Python would end it while the queue still uses its stack. */
        if (pthread_equal(pthread_self(), signal_thread) && (has_raised = attend_to_signals(request, thread)))
            interrupt(communicator);
        has_succeeded = !tuttiRequestWait(request) && !has_raised;
        communicator->pending--;
    }
    for (size_t i = 0; has_succeeded && i < call->array_count; i++)
        array_copy_out(&call->arrays[i]);
    PyEval_RestoreThread(thread);
    if (!has_succeeded && !has_raised)
        raise_failure(call, obstacle);
    return has_succeeded;
}

void communicator_reject_collective(struct communicator *communicator) {
    if (is_parents(communicator))
        return;
    PyThreadState *thread = PyEval_SaveThread();
    pthread_mutex_lock(&communicator->lock);
    if (communicator->comm)
        tuttiCommRejectCollective(communicator->comm);
    pthread_mutex_unlock(&communicator->lock);
    PyEval_RestoreThread(thread);
}

PyObject *python_reject_collective(PyObject *self, PyObject *const *arguments, ssize_t count) {
    communicator_reject_collective(PyLong_AsVoidPtr(arguments[0]));
    return none();
}

/* Takes an ncclComm_t and its name or None, and gives the address that stands for it in the other functions. */
PyObject *python_adopt(PyObject *self, PyObject *const *arguments, ssize_t count) {
    ncclComm_t comm = PyLong_AsVoidPtr(arguments[0]);
    if (arguments[1] != Py_None && tuttiCommSetNames(comm, PyBytes_AsString(arguments[1]), NULL)) {
        PyErr_Format(library_error, "%s", ncclGetLastError(NULL));
        ncclCommAbort(comm);
        return NULL;
    }
    struct communicator *made = malloc(sizeof *made);
    if (!made) {
        ncclCommAbort(comm);
        return PyErr_NoMemory();
    }
    *made = (struct communicator){.comm = comm, .fork_depth = fork_depth, .lock = PTHREAD_MUTEX_INITIALIZER};
    ncclCommUserRank(made->comm, &made->rank);
    ncclCommCount(made->comm, &made->size);
    return PyLong_FromVoidPtr(made);
}

/* Destroying would wait for pending calls, and a signal handler's close would so wait for its own thread. It may give a
 * failure that no call has, and has then freed the communicator all the same. */
static ncclResult_t end(struct communicator *communicator) {
    pthread_mutex_lock(&communicator->lock);
    ncclComm_t comm = __atomic_exchange_n(&communicator->comm, NULL, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&communicator->lock);
    return communicator->pending ? ncclCommAbort(comm) : ncclCommDestroy(comm);
}

PyObject *python_close(PyObject *self, PyObject *const *arguments, ssize_t count) {
    struct communicator *communicator = PyLong_AsVoidPtr(arguments[0]);
    if (is_parents(communicator))
        return none();
    PyThreadState *thread = PyEval_SaveThread();
    const ncclResult_t result = end(communicator);
    PyEval_RestoreThread(thread);
    return result ? PyErr_Format(library_error, "%s", ncclGetLastError(NULL)) : none();
}
