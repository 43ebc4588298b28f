/* Starts a plugin's background thread. */
#ifndef TUTTI_COMMON_THREAD_H
#define TUTTI_COMMON_THREAD_H

#include <pthread.h>
#include <signal.h>

/* The thread blocks all signals, since they belong to the program. Returns an errno value. */
static inline int tutti_plugin_thread_start(pthread_t *thread, const char *name, void *(*run)(void *)) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(thread, NULL, run, NULL);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (!error)
        pthread_setname_np(*thread, name);
    return error;
}

#endif
