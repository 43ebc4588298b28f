/* `tutti bcast`: of the ranks that share a destination one writes, and tells the others how it is going. */
#include "core/util/system.h"
#include "core/util/terms.h"
#include "tools/tutti/arguments.h"
#include "tools/tutti/bcast_stream.h"
#include "tools/tutti/bcast_writer.h"
#include "tools/tutti/commands.h"
#include "tools/tutti/output.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char help[] =
    "Usage: tutti bcast [OPTION...] SOURCE DEST\n"
    "\n"
    "Copies a file or a tree from one rank to every node of the job. Start one copy per rank, as\n"
    "in `srun tutti bcast model.ckpt /tmp/`. DEST is the copy's name or, if it ends in a slash,\n"
    "the directory to put it in.\n"
    "\n"
    "  -r, --root RANK     the rank that has SOURCE (0)\n"
    "      --send-libs     also copy the libraries that SOURCE needs, to the copy's name + _libs\n"
    "      --exclude DIRS  but none below these, a comma list or none\n"
    "                      (/lib,/usr/lib,/lib64,/usr/lib64)\n"
    "      --progress      show progress even if stderr is not a terminal\n"
    "  -h, --help          show this text\n"
    "\n"
    "The status is 0 only if every rank has the copy. If any fails before all have received it,\n"
    "nothing is replaced. An update that is killed leaves a node's old version or its new one.";

#define NEWS_INTERVAL (200 * TUTTI_MILLISECOND)

struct copy {
    const char *source, *destination, *excluded;
    int root;
    bool sends_libraries, shows_progress;

    ncclComm_t job, writers,
        sharers; /* the root is rank 0 of the writers, and a writer of those that share its folder */
    bool is_root;
    struct list list;
    pthread_mutex_t lock; /* for the writer, which a signal closes */
    struct writer writer;
};

static bool succeeds(ncclResult_t result) {
    if (result)
        library_error();
    return !result;
}

static void *clean_up_at_signal(void *argument) {
    struct copy *copy = argument;
    sigset_t blocked;
    int number = 0;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    sigwait(&blocked, &number);
    pthread_mutex_lock(&copy->lock);
    writer_close(&copy->writer);
    _exit(128 + number);
}

static bool watch_signals(struct copy *copy) {
    static const int endings[] = {SIGHUP, SIGINT, SIGTERM};
    sigset_t watched;
    struct sigaction action;
    pthread_t thread;
    sigemptyset(&watched);
    for (size_t i = 0; i < TUTTI_LENGTH(endings); i++)
        if (sigaction(endings[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaddset(&watched, endings[i]);
    signal(SIGXFSZ, SIG_IGN);
    pthread_sigmask(SIG_SETMASK, &watched, NULL);
    int error = pthread_create(&thread, NULL, clean_up_at_signal, copy);
    if (error)
        complain("cannot start a thread: %s", strerror(error));
    return !error && pthread_detach(thread) == 0;
}

static bool share_list(struct copy *copy) {
    struct list *list = &copy->list;
    if (copy->is_root && (!list_source(list, copy->source) ||
                          (copy->sends_libraries && !list_libraries(list, copy->source, copy->excluded))))
        return false;
    uint64_t sizes[] = {list->count, list->text_size, list->bytes};
    if (!succeeds(ncclBcast(sizes, TUTTI_LENGTH(sizes), ncclUint64, copy->root, copy->job, NULL)))
        return false;
    if (!copy->is_root)
        *list = (struct list){calloc(sizes[0], sizeof *list->entries), malloc(sizes[1]), sizes[0], sizes[1], sizes[2]};
    if (!list->entries || !list->text) {
        complain("out of memory for the list of files");
        return false;
    }
    uint64_t checksums[2];
    if (!succeeds(
            ncclBcast(list->entries, list->count * sizeof *list->entries, ncclUint8, copy->root, copy->job, NULL)) ||
        !succeeds(ncclBcast(list->text, list->text_size, ncclUint8, copy->root, copy->job, NULL)))
        return false;
    checksums[0] = checksums[1] =
        tutti_hash(tutti_hash(0, list->text, list->text_size), list->entries, list->count * sizeof *list->entries);
    if (!succeeds(ncclBcast(checksums, 1, ncclUint64, copy->root, copy->job, NULL)))
        return false;
    bool is_sound = checksums[0] == checksums[1] && list_is_sound(list);
    if (!is_sound)
        complain("the list of files arrived with a wrong checksum");
    return is_sound;
}

/* Without this, a long copy would look like a stall to the ranks that wait for it. */
static bool tell_sharers(const struct copy *copy, int *is_done) {
    return succeeds(ncclBcast(is_done, 1, ncclInt32, 0, copy->sharers, NULL));
}

static void show_progress(const struct copy *copy, uint64_t done, int64_t start, const char *end) {
    double total = (double)copy->list.bytes, seconds = (double)(tutti_real_time() - start) / TUTTI_SECOND;
    if (!copy->is_root || !copy->shows_progress)
        return;
    fprintf(stderr, "\r%3.0f%%  %.1f of %.1f MB  %.0f MB/s %s", total ? 100 * (double)done / total : 100,
            (double)done / 1e6, total / 1e6, (double)done / 1e6 / seconds, end);
    fflush(stderr);
}

static bool take_step(struct copy *copy, bool (*step)(struct writer *)) {
    pthread_mutex_lock(&copy->lock);
    bool ok = step(&copy->writer);
    pthread_mutex_unlock(&copy->lock);
    return ok;
}

static bool open_writer(struct copy *copy) {
    pthread_mutex_lock(&copy->lock);
    bool ok = writer_open(&copy->writer, &copy->list, copy->destination);
    if (ok && copy->is_root)
        writer_spare_source(&copy->writer);
    pthread_mutex_unlock(&copy->lock);
    return ok;
}

/* Gives the first rank that has its stage in this one's folder. The root comes before all others. */
static int find_writer(struct copy *copy, const struct claim *claims, int rank) {
    int writer = 0;
    pthread_mutex_lock(&copy->lock);
    if (copy->is_root || writer_defer_to(&copy->writer, &claims[copy->root]))
        writer = copy->root;
    else
        while (writer < rank && !writer_defer_to(&copy->writer, &claims[writer]))
            writer++;
    pthread_mutex_unlock(&copy->lock);
    return writer;
}

static bool choose_writers(struct copy *copy, int rank, int nranks) {
    struct claim *claims = calloc((size_t)nranks, sizeof *claims);
    int *writers = calloc((size_t)nranks, sizeof *writers), key = copy->is_root ? -1 : rank;
    if (!claims || !writers)
        complain("out of memory for the list of ranks");
    bool ok = claims && writers &&
              succeeds(ncclAllGather(&copy->writer.claim, claims, sizeof *claims, ncclUint8, copy->job, NULL));
    int writer = ok ? find_writer(copy, claims, rank) : rank;
    ok = ok && take_step(copy, writer_check_places) &&
         succeeds(ncclAllGather(&writer, writers, 1, ncclInt32, copy->job, NULL));
    /* A network file system's caches may have hidden an earlier rank from this one, and not from its choice. */
    while (ok && writers[writer] != writer)
        writer = writers[writer];
    free(claims);
    free(writers);
    return ok && (writer == rank || take_step(copy, writer_drop_stage)) &&
           succeeds(ncclCommSplit(copy->job, writer, key, &copy->sharers, NULL)) &&
           succeeds(ncclCommSplit(copy->job, rank == writer ? 0 : NCCL_SPLIT_NOCOLOR, key, &copy->writers, NULL));
}

static bool stage_contents(struct copy *copy) {
    static _Alignas(4096) char frame[FRAME_BYTES];
    struct stream stream = {.comm = copy->writers, .reads = copy->is_root, .list = &copy->list, .frame = frame};
    bool ok = true;
    int64_t start = tutti_real_time(), told = start;
    while (ok && stream.done < copy->list.bytes) {
        size_t size = stream_next(&stream);
        pthread_mutex_lock(&copy->lock);
        ok = size && writer_write(&copy->writer, frame, size);
        pthread_mutex_unlock(&copy->lock);
        if (ok && tutti_real_time() - told > NEWS_INTERVAL) {
            told = tutti_real_time();
            show_progress(copy, stream.done, start, "");
            ok = tell_sharers(copy, &(int){false});
        }
    }
    ok = ok && (!copy->is_root || source_is_unchanged(&copy->list, copy->source)) && take_step(copy, writer_finish);
    if (ok)
        show_progress(copy, stream.done, start, "\n");
    return ok;
}

static bool meet(ncclComm_t comm) {
    return succeeds(ncclAllReduce(&(int){0}, &(int){0}, 1, ncclInt32, ncclSum, comm, NULL));
}

static bool write_or_wait(struct copy *copy) {
    int is_done = false;
    if (copy->writers)
        return stage_contents(copy) && meet(copy->writers) && take_step(copy, writer_commit) && meet(copy->writers) &&
               tell_sharers(copy, &(int){true});
    while (tell_sharers(copy, &is_done) && !is_done)
        continue;
    return is_done;
}

static bool take_part(struct copy *copy, int rank, int nranks) {
    return share_list(copy) && open_writer(copy) && choose_writers(copy, rank, nranks) && write_or_wait(copy) &&
           take_step(copy, writer_check_copy) && meet(copy->job);
}

static int run_copy(struct copy *copy) {
    tuttiOptions_t options = TUTTI_OPTIONS_INITIALIZER;
    int rank = 0, nranks = 0;
    options.hostOnly = 1;
    if (!watch_signals(copy) || !succeeds(tuttiCommInitFromEnvOptions(&copy->job, &options)))
        return EXIT_FAILURE;
    ncclCommUserRank(copy->job, &rank);
    ncclCommCount(copy->job, &nranks);
    copy->is_root = rank == copy->root;
    int status = copy->root >= nranks ? usage_error("--root %d is not a rank: the last is %d", copy->root, nranks - 1)
                                      : !take_part(copy, rank, nranks);
    pthread_mutex_lock(&copy->lock);
    writer_close(&copy->writer);
    pthread_mutex_unlock(&copy->lock);
    ncclResult_t (*end)(ncclComm_t) = status ? ncclCommAbort : ncclCommDestroy;
    end(copy->writers);
    end(copy->sharers);
    end(copy->job);
    list_free(&copy->list);
    return status;
}

static bool add_path(struct copy *copy, const char *path) {
    if (copy->destination || !*path) {
        usage_error(*path ? "there is one SOURCE and one DEST, so \"%s\" is too many" : "a path is empty%s", path);
        return false;
    }
    *(copy->source ? &copy->destination : &copy->source) = path;
    return true;
}

int bcast_command(int argc, char **argv) {
    enum { OPTION_SEND_LIBS = OPTION_LONG_ONLY, OPTION_EXCLUDE, OPTION_PROGRESS };
    static const struct option options[] = {{"root", required_argument, NULL, 'r'},
                                            {"send-libs", no_argument, NULL, OPTION_SEND_LIBS},
                                            {"exclude", required_argument, NULL, OPTION_EXCLUDE},
                                            {"progress", no_argument, NULL, OPTION_PROGRESS},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    static struct copy copy = {.lock = PTHREAD_MUTEX_INITIALIZER};
    copy.shows_progress = isatty(STDERR_FILENO);
    for (int option; (option = next_option(argc, argv, options)) != OPTION_END;) {
        if (option == 'h') {
            puts(help);
            return EXIT_SUCCESS;
        }
        if (option == OPTION_BAD || (option == OPTION_WORD && !add_path(&copy, optarg)) ||
            (option == 'r' && !parse_number("--root", optarg, 0, TUTTI_MAX_RANKS - 1, &copy.root)))
            return EXIT_USAGE;
        copy.sends_libraries |= option == OPTION_SEND_LIBS;
        copy.shows_progress |= option == OPTION_PROGRESS;
        copy.excluded = option == OPTION_EXCLUDE ? optarg : copy.excluded;
    }
    while (optind < argc)
        if (!add_path(&copy, argv[optind++]))
            return EXIT_USAGE;
    if (!copy.destination)
        return usage_error("%s missing", copy.source ? "DEST is" : "SOURCE and DEST are");
    if (copy.excluded && !copy.sends_libraries)
        return usage_error("--exclude is for the libraries of --send-libs");
    if (!copy.excluded)
        copy.excluded = "/lib,/usr/lib,/lib64,/usr/lib64";
    return run_copy(&copy);
}
