#include "tests/support/ofi.h"

#include "tests/support/command.h"
#include "tests/support/network_trials.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void use_provider(const char *provider) {
    use_network("ofi", "OFI");
    setenv("FI_PROVIDER", provider, 1);
}

/* The shm provider leaves a file, PID:UID:NUMBER, for each process that a test killed. */
int end_ofi_test(void **state) {
    DIR *folder = opendir("/dev/shm");
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        int pid, user, number;
        if (sscanf(entry->d_name, "%d:%d:%d", &pid, &user, &number) == 3 && user == (int)getuid() && pid > getpid() &&
            kill(pid, 0) != 0)
            unlinkat(dirfd(folder), entry->d_name, 0);
    }
    if (folder)
        closedir(folder);
    unsetenv("LD_LIBRARY_PATH");
    return end_test(state);
}

void make_runtime(void) {
    assert_succeeded(
        run_with_tutti("echo 'int nothing;' | cc -shared -x c - -Wl,-soname,libhsa-runtime64.so.1 -o runtime.so"));
}
