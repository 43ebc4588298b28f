/* The reader for the file that HPE's PALS launcher leaves on each host and names in PALS_APINFO. Not all versions of
 * PALS have a variable for the job's size. Flux and Slurm write the same file for Cray's MPI. */
#include "core/launcher/job.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

/* The versions between these only add to the end of the header, and of the tables' rows. */
enum { OLDEST_VERSION = 1, NEWEST_VERSION = 5 };

struct table {
    uint64_t row_bytes, offset;
    int32_t rows;
};

struct header {
    int32_t version;
    uint64_t file_bytes;
    struct table profiles, commands, ranks, nodes;
};

struct rank_row {
    int32_t local_rank, command, node;
};

struct node_row {
    int32_t id;
    char name[64];
};

static bool read_row(FILE *file, const struct table *table, int32_t index, void *row, size_t size) {
    return index >= 0 && index < table->rows && table->row_bytes >= size &&
           fseek(file, (long)(table->offset + (uint64_t)index * table->row_bytes), SEEK_SET) == 0 &&
           fread(row, size, 1, file) == 1;
}

static const char *read_file(FILE *file, struct tutti_pals_job *job) {
    struct header header;
    struct rank_row first;
    struct node_row node;
    if (fread(&header, sizeof header, 1, file) != 1)
        return "it is too short";
    if (header.version < OLDEST_VERSION || header.version > NEWEST_VERSION)
        return "its version is not one of 1 to 5";
    if (header.ranks.rows > TUTTI_MAX_RANKS)
        return "it has more ranks than a communicator can";
    if (!read_row(file, &header.ranks, 0, &first, sizeof first) ||
        !read_row(file, &header.nodes, first.node, &node, sizeof node))
        return "it does not say where rank 0 is";
    *job = (struct tutti_pals_job){.nranks = header.ranks.rows, .has_one_node = header.nodes.rows == 1};
    memcpy(job->first_node, node.name, sizeof node.name);
    return NULL;
}

const char *tutti_pals_read(struct tutti_pals_job *job) {
    const char *path = tutti_job_variable("PALS_APINFO");
    FILE *file = path ? fopen(path, "re") : NULL;
    if (!file)
        return path ? tutti_errno_text(errno) : "it is not set";
    const char *problem = read_file(file, job);
    fclose(file);
    return problem;
}

/* Slurm's PALS_APID is JOB.STEP. That of PALS is a UUID, and Flux's has no dot. */
bool tutti_pals_is_from_slurm(void) {
    const char *id = tutti_job_variable("PALS_APID");
    return id && strchr(id, '.') && !id[strspn(id, "0123456789.")] && tutti_job_variable("SLURM_STEP_ID");
}
