#include "tools/tutti/descendants.h"

#include "core/util/system.h"

#include <dirent.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

/* The chain of parents is read while it changes, so a walk up it needs a bound. */
enum { MAX_GENERATIONS = 4096 };

/* A /proc mounted for another pid namespace would name the wrong processes. */
static bool proc_is_ours(void) {
    char self[16] = "";
    return readlink("/proc/self", self, sizeof self - 1) > 0 && strtol(self, NULL, 10) == getpid();
}

int count_generations(pid_t ancestor, pid_t pid) {
    for (int generation = 1; pid > 0 && generation <= MAX_GENERATIONS; generation++) {
        pid = tutti_process_stat(pid).parent;
        if (pid == ancestor)
            return generation;
    }
    return 0;
}

int signal_descendants(int signal_number) {
    DIR *proc = proc_is_ours() ? opendir("/proc") : NULL;
    if (!proc)
        return -1;
    int children = 0;
    for (const struct dirent *entry; (entry = readdir(proc));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        int generation = count_generations(getpid(), pid);
        if (generation && kill(pid, signal_number) == 0 && generation == 1)
            children++;
    }
    closedir(proc);
    return children;
}

/* What one pass misses, such as a process forked meanwhile, becomes a child when its parent dies. */
void kill_descendants(void) {
    for (int children; (children = signal_descendants(SIGKILL)) > 0;)
        while (children--)
            wait(NULL);
}
