#include "core/backend/trace.h"

#include "core/bootstrap/names.h"
#include "core/util/json.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { EVENTS_HELD = 2048 };
#define WAIT_FOR_FILE (500 * TUTTI_MILLISECOND)
#define TRY_FOR_FILE (10 * TUTTI_MILLISECOND)

static const char opening[] = "[{\"name\": \"Tutti\", \"ph\": \"M\", \"pid\": 0}", ending[] = "\n]\n";

struct tutti_trace {
    const struct tutti_oob *oob;
    int fd;
    uint32_t track;
    int64_t clock_offset; /* to the wall clock, which hosts have in common */
    pthread_mutex_t lock; /* of the rest */
    bool named;
    int row; /* the trace's "pid": one more than the job rank, as it was when the names were written */
    int count;
    struct event {
        struct tutti_call_entry call;
        int64_t start, end;
        ncclResult_t result;
    } events[EVENTS_HELD];
};

/* A rank that is stopped while it writes must not stop the others. */
static bool lock_file(int fd, int64_t patience) {
    int64_t deadline = tutti_now() + patience;
    while (flock(fd, LOCK_EX | LOCK_NB) != 0)
        if (errno != EWOULDBLOCK || tutti_now() > deadline)
            return errno != EWOULDBLOCK;
        else
            tutti_sleep(TUTTI_MILLISECOND);
    return true;
}

static bool holds_at(int fd, const char *text, off_t offset) {
    char found[sizeof opening];
    return pread(fd, found, strlen(text), offset) == (ssize_t)strlen(text) && memcmp(found, text, strlen(text)) == 0;
}

/* Returns null, or what is wrong. Growing a file past RLIMIT_FSIZE would raise a signal. */
static const char *append(int fd, const char *text, size_t size) {
    struct rlimit limit;
    off_t end = lseek(fd, 0, SEEK_END),
          at = (end ? end : (off_t)(strlen(opening) + strlen(ending))) - (off_t)strlen(ending);
    if (end && (!holds_at(fd, opening, 0) || !holds_at(fd, ending, at)))
        return "it holds something other than a trace of Tutti's";
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && (rlim_t)at + size > limit.rlim_cur)
        return "it has reached `ulimit -f`";
    if ((end || pwrite(fd, opening, strlen(opening), 0) == at) && pwrite(fd, text, size, at) == (ssize_t)size)
        return NULL;
    if (ftruncate(fd, end) == 0 && end && pwrite(fd, ending, strlen(ending), at) < 0)
        return tutti_errno_text(errno);
    return "it cannot be written";
}

static void write_names(FILE *file, struct tutti_trace *trace) {
    const int rank = trace->oob->rank;
    const struct tutti_comm_name name = tutti_health_name(trace->oob->health);
    const struct tutti_title title = tutti_comm_title(&name);
    trace->row = tutti_job_rank(&trace->oob->peer_infos[rank]) + 1;
    fprintf(file, ",\n{\"name\": \"process_name\", \"ph\": \"M\", \"pid\": %d, \"args\": {\"name\": ", trace->row);
    tutti_json_write_text(file, tutti_oob_name(trace->oob, rank).text);
    fprintf(file, "}},\n{\"name\": \"thread_name\", \"ph\": \"M\", \"pid\": %d, \"tid\": %u, \"args\": {\"name\": ",
            trace->row, trace->track);
    tutti_json_write_text(file, *name.origin ? title.text : *name.given ? name.given : "communicator");
    fputs("}}", file);
}

/* Times are microseconds, written without the locale's decimal point. */
static void write_event(FILE *file, const struct tutti_trace *trace, const struct event *event) {
    int64_t start = event->start + trace->clock_offset, length = event->end - event->start;
    fprintf(file,
            ",\n{\"name\": \"%s\", \"ph\": \"X\", \"pid\": %d, \"tid\": %u, \"ts\": %" PRId64 ".%03d, \"dur\": %" PRId64
            ".%03d, \"args\": {",
            tutti_signature_name(&event->call.signature), trace->row, trace->track, start / 1000, (int)(start % 1000),
            length / 1000, (int)(length % 1000));
    tutti_signature_write_json(file, &event->call.signature);
    if (tutti_has_peer(event->call.signature.collective))
        fprintf(file, ", \"%s\": %d", event->call.sends ? "to" : "from", event->call.peer);
    fprintf(file, ", \"result\": %d}}", (int)event->result);
}

static void flush(struct tutti_trace *trace, bool can_retry) {
    char *text = NULL;
    size_t size = 0;
    FILE *file = open_memstream(&text, &size);
    const char *problem = "out of memory";
    bool locked_out = false;
    if (file) {
        if (!trace->named)
            write_names(file, trace);
        for (int i = 0; i < trace->count; i++)
            write_event(file, trace, &trace->events[i]);
        fputs(ending, file);
        bool failed = ferror(file);
        if (fclose(file) == 0 && !failed) {
            locked_out = !lock_file(trace->fd, can_retry ? TRY_FOR_FILE : WAIT_FOR_FILE);
            problem = locked_out ? "another process keeps it locked" : append(trace->fd, text, size);
        }
        flock(trace->fd, LOCK_UN);
    }
    free(text);
    if (locked_out && can_retry)
        return;
    if (problem)
        tutti_warn_once("calls are missing from the file of TUTTI_TRACE: %s", problem);
    trace->named |= !problem;
    trace->count = 0;
}

void tutti_trace_flush(struct tutti_trace *trace, bool can_retry) {
    if ((can_retry ? pthread_mutex_trylock : pthread_mutex_lock)(&trace->lock) != 0)
        return;
    if (trace->count)
        flush(trace, can_retry);
    pthread_mutex_unlock(&trace->lock);
}

void tutti_trace_add(struct tutti_trace *trace, struct tutti_call_entry call, int64_t start, int64_t end,
                     ncclResult_t result) {
    pthread_mutex_lock(&trace->lock);
    trace->events[trace->count++] = (struct event){call, start, end, result};
    if (trace->count == EVENTS_HELD)
        flush(trace, false);
    pthread_mutex_unlock(&trace->lock);
}

ncclResult_t tutti_trace_open(const char *pattern, const struct tutti_oob *oob, uint64_t comm_id,
                              struct tutti_trace **opened) {
    char path[PATH_MAX];
    struct timespec wall;
    tutti_expand_path(pattern, path);
    int fd = tutti_fd_adopt(open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666));
    if (fd < 0)
        return TUTTI_FAIL(ncclSystemError, "cannot open %s (TUTTI_TRACE): %s", path, tutti_errno_text(errno));
    struct tutti_trace *trace = calloc(1, sizeof *trace);
    if (!trace) {
        tutti_fd_close(fd);
        return TUTTI_OUT_OF_MEMORY("a trace");
    }
    clock_gettime(CLOCK_REALTIME, &wall);
    trace->oob = oob;
    trace->fd = fd;
    trace->track = (uint32_t)(tutti_hash(comm_id, &oob->rank, sizeof oob->rank) >> 40) + TUTTI_MAX_RANKS + 1;
    trace->clock_offset = wall.tv_sec * TUTTI_SECOND + wall.tv_nsec - tutti_real_time();
    pthread_mutex_init(&trace->lock, NULL);
    *opened = trace;
    return ncclSuccess;
}

void tutti_trace_close(struct tutti_trace *trace) {
    if (!trace)
        return;
    tutti_trace_flush(trace, false);
    tutti_fd_close(trace->fd);
    free(trace);
}
