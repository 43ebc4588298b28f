#include "plugins/net-ofi/library.h"

#include "plugins/common/host.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdbool.h>

struct ofi_library libfabric;

/* A library that Debian's libfabric needs takes over signals as it loads, and they are the program's. */
static void *open_sparing_signals(const char *name) {
    static const int signals[] = {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGFPE};
    enum { COUNT = sizeof signals / sizeof *signals };
    struct sigaction actions[COUNT];
    for (int i = 0; i < COUNT; i++)
        sigaction(signals[i], NULL, &actions[i]);
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    for (int i = 0; i < COUNT; i++)
        sigaction(signals[i], &actions[i], NULL);
    return library;
}

ncclResult_t ofi_library_open(void) {
    static bool is_open;
    if (is_open)
        return ncclSuccess;
    void *library = open_sparing_signals("libfabric.so.1");
#define FIND(name) (libfabric.name = (__typeof__(libfabric.name))dlsym(library, "fi_" #name))
    is_open =
        library && FIND(version) && FIND(getinfo) && FIND(dupinfo) && FIND(freeinfo) && FIND(fabric) && FIND(strerror);
    return is_open ? ncclSuccess : TUTTI_PLUGIN_FAIL(ncclSystemError, "cannot load libfabric: %s", dlerror());
}
