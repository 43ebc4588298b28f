/* PMIx, for Open MPI's mpirun and srun --mpi=pmix. Its library is opened at run time. */
#include "core/launcher/exchange.h"
#include "core/launcher/pmix_abi.h"
#include "core/util/system.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

enum { FENCE_PENDING = 1 };

static struct tutti_pmix_calls pmix;
static struct tutti_pmix_process self;
static pid_t session_owner;
static atomic_int fence_status; /* not on the stack, since a fence cannot be called off */

const char *tutti_pmix_load(void) {
    static const char *const names[] = {"PMIx_Init",     "PMIx_Finalize", "PMIx_Put",         "PMIx_Commit",
                                        "PMIx_Fence_nb", "PMIx_Get",      "PMIx_Error_string"};
    void *found[TUTTI_LENGTH(names)];
    _Static_assert(sizeof found == sizeof pmix, "a call has no name");
    if (!getauxval(AT_BASE))
        return "the program is fully static";
    tutti_lock(TUTTI_LOCK_ENVIRONMENT);
    /* Some versions' components do not name the library as a dependency. */
    void *library = dlopen(TUTTI_PMIX_LIBRARY, RTLD_NOW | RTLD_GLOBAL);
    tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
    for (size_t i = 0; i < TUTTI_LENGTH(names); i++)
        if (!library || !(found[i] = dlsym(library, names[i])))
            return dlerror();
    memcpy(&pmix, found, sizeof pmix);
    return NULL;
}

static void end_session(void) {
    if (session_owner == getpid() && fence_status != FENCE_PENDING)
        pmix.finalize(NULL, 0);
}

/* PMIx's thread inherits the signal mask, and so takes none of the program's signals. */
static int begin_session(void) {
    sigset_t all, earlier;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &earlier);
    tutti_lock(TUTTI_LOCK_ENVIRONMENT);
    int status = pmix.init(&self, NULL, 0);
    tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    if (!status && atexit(end_session) == 0)
        session_owner = getpid();
    return status;
}

static void on_fence(int status, void *context) {
    fence_status = status;
}

/* Returns FENCE_PENDING at the deadline. */
static int fence(int64_t deadline) {
    static const struct tutti_pmix_info collect = {TUTTI_PMIX_COLLECT_DATA, .value = {TUTTI_PMIX_BOOL, .flag = true}};
    if (atomic_exchange(&fence_status, FENCE_PENDING) == FENCE_PENDING)
        return FENCE_PENDING;
    int status = pmix.start_fence(NULL, 0, &collect, 1, on_fence, NULL);
    if (status)
        fence_status = status == TUTTI_PMIX_DONE_AT_ONCE ? 0 : status;
    while (fence_status == FENCE_PENDING && tutti_now() < deadline)
        tutti_sleep(TUTTI_MILLISECOND);
    return fence_status;
}

static int fetch(struct tutti_exchange *exchange) {
    struct tutti_pmix_process first = self;
    struct tutti_pmix_value *value = NULL;
    first.rank = 0;
    int status = pmix.get(&first, exchange->key, NULL, 0, &value);
    if (!status && value->type == TUTTI_PMIX_STRING) {
        snprintf(exchange->value, sizeof exchange->value, "%s", value->string);
        free(value->string);
    }
    free(value);
    return status;
}

ncclResult_t tutti_pmix_exchange(struct tutti_exchange *exchange) {
    int status = session_owner ? 0 : begin_session();
    if (!status && self.rank != (uint32_t)exchange->rank)
        return TUTTI_FAIL(ncclInvalidUsage, "PMIx calls this process rank %u (PMIX_RANK), and the launcher rank %d",
                          self.rank, exchange->rank);
    if (!status && exchange->rank == 0)
        status = pmix.put(TUTTI_PMIX_GLOBAL, exchange->key,
                          &(struct tutti_pmix_value){TUTTI_PMIX_STRING, .string = exchange->value});
    if (!status)
        status = pmix.commit();
    if (!status)
        status = fence(exchange->deadline);
    if (!status && exchange->rank != 0)
        status = fetch(exchange);
    if (status == FENCE_PENDING)
        return tutti_exchange_fail(exchange, "PMIx", ETIME);
    return status ? TUTTI_FAIL(ncclSystemError, "rank %d cannot pass the id through PMIx (PMIX_NAMESPACE): %s",
                               exchange->rank, pmix.describe(status))
                  : ncclSuccess;
}
