#include "core/gpu/exit.h"

#include "core/util/system.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* C++ registers the destructors of thread_local objects with this. The last argument is any address in the module. */
int tutti_at_thread_exit(void (*run)(void *), void *argument, void *module) __asm__("__cxa_thread_atexit_impl");

/* An atexit handler is never freed, and a program may start any number of threads, so renewals are limited. */
enum { MAX_RENEWALS = 1024 };

static _Atomic int64_t exit_time;
static _Thread_local bool is_exiting;

static void note_exit(void) {
    is_exiting = true;
    exit_time = tutti_now();
}

/* Exit handlers run newest first, and a HIP library that is loaded later adds one that waits for the device. But the
 * exiting thread's destructors run before all handlers. Only on the main thread does a destructor imply an exit. */
static void end_thread(void *unused) {
    static _Atomic int64_t renewals;
    if (syscall(SYS_gettid) == getpid())
        note_exit();
    else if (renewals++ < MAX_RENEWALS)
        tutti_exit_watch_anew();
}

void tutti_exit_watch(void) {
    static atomic_bool has_handler;
    static _Thread_local bool has_destructor;
    if (has_destructor || tutti_on_library_thread())
        return;
    has_destructor = true;
    tutti_at_thread_exit(end_thread, NULL, (void *)&exit_time);
    if (!atomic_exchange(&has_handler, true))
        atexit(note_exit);
}

void tutti_exit_watch_anew(void) {
    atexit(note_exit);
}

bool tutti_exit_is_on_this_thread(void) {
    return is_exiting;
}

int64_t tutti_exit_time(void) {
    return atomic_load_explicit(&exit_time, memory_order_relaxed);
}
