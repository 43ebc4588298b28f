#include "core/launcher/slurm.h"

#include "core/launcher/job.h"
#include "core/util/log.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { NUMBERS_BETWEEN_JOBS = 617 };

bool tutti_slurm_first_node(const char *list, char *name, size_t size) {
    *name = '\0';
    while (*list && *list != ',') {
        bool is_range = *list == '[';
        size_t length = is_range ? strspn(++list, "0123456789") : strcspn(list, "[],");
        const char *end = is_range ? strchr(list, ']') : list + length;
        if (!length || !end || strlen(name) + length >= size)
            return false;
        tutti_append(name, size, "%.*s", (int)length, list);
        list = end + is_range;
    }
    return *name;
}

/* The mapping is "(vector,(FIRST_NODE,NODES,TASKS_ON_EACH),...)". */
bool tutti_slurm_confuses_pmix(void) {
    const char *at = tutti_job_variable("SLURM_HET_SIZE") ? tutti_job_variable("SLURM_PMIX_MAPPING_SERV") : NULL;
    for (long last = 0; at && (at = strstr(at + 1, ",("));) {
        long node = strtol(at + strlen(",("), NULL, 10);
        if (node < last)
            return true;
        last = node;
    }
    return false;
}

/* Each component of a heterogeneous step numbers its tasks on a host separately, so no local id can choose the root.
 * The tasks race to bind a socket name instead. The winner keeps it, and starts the step's later roots too. */
static ncclResult_t elect_root(uint64_t identity, bool *won) {
    static pid_t winner;
    *won = winner == getpid();
    if (*won)
        return ncclSuccess;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "tutti-step-%016" PRIx64, identity);
    int fd = tutti_fd_socket(AF_UNIX, SOCK_DGRAM);
    *won = fd >= 0 && bind(fd, (struct sockaddr *)&address, sizeof address) == 0;
    if (*won) {
        winner = getpid();
        return ncclSuccess;
    }
    tutti_fd_close(fd);
    return errno == EADDRINUSE ? ncclSuccess
                               : TUTTI_FAIL(ncclSystemError, "cannot make a Unix socket: %s", tutti_errno_text(errno));
}

/* Returns the last port of a list such as "12000-12003,12007", since --mpi=cray_shasta gives the first to Cray's PMI.
 * Returns 0 in a heterogeneous step, where each component has its own list. */
static int read_reserved_port(void) {
    const char *list = tutti_job_variable("SLURM_STEP_RESV_PORTS"), *taken = tutti_job_variable("PMI_CONTROL_PORT");
    if (!list || tutti_job_variable("SLURM_HET_SIZE"))
        return 0;
    const char *last = list + strlen(list);
    while (last > list && !strchr("-,", last[-1]))
        last--;
    return taken && strcmp(last, taken) == 0 ? 0 : (uint16_t)strtol(last, NULL, 10);
}

ncclResult_t tutti_slurm_read_step(struct tutti_slurm_step *step) {
    const char *nodes = tutti_job_variable("SLURM_STEP_NODELIST"), *own_node = tutti_job_variable("SLURMD_NODENAME");
    int64_t numbers[2];
    *step = (struct tutti_slurm_step){0};
    ncclResult_t result = tutti_job_number("SLURM_JOB_ID", 0, UINT32_MAX, &numbers[0]);
    if (!result)
        result = tutti_job_number("SLURM_STEP_ID", 0, UINT32_MAX, &numbers[1]);
    if (result)
        return result;
    if (!tutti_slurm_first_node(nodes, step->first_node, sizeof step->first_node))
        return TUTTI_FAIL(ncclInvalidArgument, "SLURM_STEP_NODELIST=%s is not a list of nodes", nodes);
    if (!own_node)
        return TUTTI_FAIL(ncclInvalidUsage, "SLURM_STEP_NODELIST is set, so set SLURMD_NODENAME too");
    step->has_one_node = strcmp(nodes, step->first_node) == 0;
    step->identity = tutti_hash(tutti_hash_text(getuid(), nodes), numbers, sizeof numbers);
    step->reserved_port = read_reserved_port();
    step->number = (uint64_t)(numbers[0] * NUMBERS_BETWEEN_JOBS + numbers[1]);
    return strcmp(own_node, step->first_node) == 0 ? elect_root(step->identity, &step->hosts) : ncclSuccess;
}
