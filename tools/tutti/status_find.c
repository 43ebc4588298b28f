/* Finds the ranks on this host by the files that they keep open. */
#include "plugins/common/descriptor.h"
#include "tools/tutti/descendants.h"
#include "tools/tutti/output.h"
#include "tools/tutti/status_survey.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

struct search {
    struct survey *survey;
    ino_t own_network;
    int found;
    pid_t other_version, other_network; /* a wanted process that cannot be asked for that reason; or 0 */
};

static ino_t find_network(int folder, const char *path) {
    struct stat about;
    return fstatat(folder, path, &about, 0) == 0 ? about.st_ino : 0;
}

/* Returns false if the file leads nowhere. */
static bool read_file(struct search *search, int descriptors, const char *name, pid_t pid, bool is_wanted) {
    struct tutti_status_file file = {0};
    const int fd = openat(descriptors, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    const ssize_t size = fd < 0 ? 0 : pread(fd, &file, sizeof file, 0);
    if (fd >= 0)
        close(fd);
    if (is_wanted && size > 0 && file.wire_version != TUTTI_WIRE_VERSION)
        search->other_version = pid;
    if (size != sizeof file || file.wire_version != TUTTI_WIRE_VERSION)
        return false;
    const bool is_local = find_network(descriptors, "../ns/net") == search->own_network;
    if (!is_local && tutti_address_is_loopback(&file.cards->address)) {
        search->other_network = is_wanted ? pid : search->other_network;
        return false;
    }
    struct process *process = survey_add_card(search->survey, file.cards, is_local);
    process->local_pid = is_local ? pid : 0;
    process->init = file.init;
    if (!is_wanted)
        return true;
    search->found++;
    process->is_wanted = true;
    if (is_local && file.link_local_interface)
        tutti_link_local_interface = file.link_local_interface;
    for (const struct tutti_card *card = file.cards + 1; card < file.cards + TUTTI_CARDS_ON_FILE && card->process;
         card++) {
        struct process *peer = survey_add_card(search->survey, card, is_local);
        peer->is_wanted = true;
        unite_jobs(process, peer);
    }
    return true;
}

/* One file is enough, since each of a process's listeners answers for all of it. Returns an errno value. */
static int search_process(struct search *search, pid_t pid, bool is_wanted) {
    static const char status_file[] = "/memfd:" TUTTI_STATUS_FILE " (deleted)";
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *descriptors = opendir(path);
    if (!descriptors)
        return errno;
    for (const struct dirent *entry; (entry = readdir(descriptors));) {
        char target[sizeof status_file + 1] = "";
        if (readlinkat(dirfd(descriptors), entry->d_name, target, sizeof status_file) > 0 &&
            strcmp(target, status_file) == 0 && read_file(search, dirfd(descriptors), entry->d_name, pid, is_wanted))
            break;
    }
    closedir(descriptors);
    return 0;
}

static void explain_absence(const struct search *search, pid_t pid, int error) {
    if (search->other_version)
        complain("process %d has another version of Tutti: use the command that came with it", search->other_version);
    else if (search->other_network)
        complain("process %d is in another network namespace: run this there, as with `nsenter -n -t %d`",
                 search->other_network, search->other_network);
    else if (!pid)
        complain("none of your processes on this host has a communicator");
    else if (error == ENOENT)
        complain("there is no process %d. If that rank has died, give another's pid, or none", pid);
    else if (error)
        complain("cannot look into process %d: %s. Only a job's own user can ask about it", pid,
                 tutti_errno_text(error));
    else
        complain("process %d and its descendants have no communicator", pid);
}

/* Until a root has answered, nothing else links the ranks of an init. */
static void want_fellow_joiners(const struct survey *survey) {
    for (size_t i = 0; i < survey->processes_count; i++) {
        const struct process *wanted = survey->processes[i];
        for (size_t j = 0; wanted->is_wanted && wanted->init && j < survey->processes_count; j++)
            survey->processes[j]->is_wanted |= survey->processes[j]->init == wanted->init;
    }
}

bool find_processes_again(struct survey *survey) {
    struct search search = {survey, .own_network = find_network(AT_FDCWD, "/proc/self/ns/net")};
    bool is_any_alive = false;
    for (size_t i = 0; i < survey->processes_count; i++) {
        const pid_t pid = survey->processes[i]->is_wanted ? survey->processes[i]->local_pid : 0;
        const char state = tutti_process_stat(pid).state;
        if (!pid || !state || state == 'Z')
            continue;
        is_any_alive = true;
        search_process(&search, pid, true);
    }
    return is_any_alive;
}

bool find_processes(struct survey *survey, pid_t pid) {
    struct search search = {survey, .own_network = find_network(AT_FDCWD, "/proc/self/ns/net")};
    const int error = pid ? search_process(&search, pid, true) : 0;
    DIR *proc = opendir("/proc");
    if (!proc) {
        complain("cannot read /proc: %s", tutti_errno_text(errno));
        return false;
    }
    /* The others are read too, since /proc tells which of them are stopped. */
    for (const struct dirent *entry; (entry = readdir(proc));) {
        const pid_t other = (pid_t)strtol(entry->d_name, NULL, 10);
        struct stat about;
        if (other && other != pid && fstatat(dirfd(proc), entry->d_name, &about, 0) == 0 &&
            (pid || about.st_uid == geteuid()))
            search_process(&search, other, !pid || count_generations(pid, other));
    }
    closedir(proc);
    want_fellow_joiners(survey);
    if (!search.found)
        explain_absence(&search, pid, error);
    return search.found;
}
