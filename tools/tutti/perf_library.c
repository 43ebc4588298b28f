#include "tools/tutti/perf_library.h"

#include <dlfcn.h>
#include <tutti.h>

#define LINKED(function) function,
struct library library = {false, "Tutti " TUTTI_VERSION, LIBRARY_FUNCTIONS(LINKED)};

static void name_library(void *handle, int version, struct library *loaded) {
    /* Up to 2.8 the minor version had one digit. */
    int unit = version < 10000 ? 1000 : 10000;
    /* dlsym also searches a library's dependencies, and RCCL depends on HIP. */
    const char *kind = dlsym(handle, "tuttiCommInitFromEnv") ? "Tutti's drop-in"
                       : dlsym(handle, "hipGetDevice")       ? "RCCL"
                                                             : "NCCL";
    snprintf(loaded->name, sizeof loaded->name, "%s %d.%d.%d", kind, version / unit, version % unit / 100,
             version % 100);
}

ncclResult_t load_library(const char *path) {
    /* The library's calls of its own functions would bind to a global definition. RTLD_DEEPBIND is no cure: it also
     * parts the library from the program's `environ` and `stderr`. */
    if (dlsym(RTLD_DEFAULT, "ncclGetVersion"))
        return TUTTI_FAIL(ncclInvalidUsage, "this process already exports NCCL's functions, which the library would "
                                            "call in place of its own. Check LD_PRELOAD, and link without -rdynamic");
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!handle)
        return TUTTI_FAIL(ncclSystemError, "cannot load the library: %s", dlerror());
#define LOOK_UP(function) dlsym(handle, #function),
    struct library loaded = {true, "", LIBRARY_FUNCTIONS(LOOK_UP)};
    if (!loaded.ncclAllToAll)
        loaded.ncclAllToAll = dlsym(handle, "ncclAlltoAll"); /* NCCL's spelling */
    int version;
    if (!loaded.ncclGetVersion || !loaded.ncclGetErrorString || loaded.ncclGetVersion(&version))
        return TUTTI_FAIL(ncclInvalidArgument, "%s is not a library with NCCL's API: it gives no version", path);
    name_library(handle, version, &loaded);
    library = loaded;
    return ncclSuccess;
}

ncclResult_t check_library_result(ncclResult_t result, const char *what) {
    if (!result || !library.is_loaded)
        return result;
    const char *cause = library.ncclGetLastError ? library.ncclGetLastError(NULL) : "";
    return TUTTI_FAIL(result, "%s failed in %s: %s%s%s", what, library.name, library.ncclGetErrorString(result),
                      *cause ? ": " : "", cause);
}
