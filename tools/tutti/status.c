/* `tutti status`: what a running job is waiting for. */
#include "tools/tutti/arguments.h"
#include "tools/tutti/commands.h"
#include "tools/tutti/output.h"
#include "tools/tutti/status_graph.h"

#define PATIENCE (1300 * TUTTI_MILLISECOND)
#define REPORT_INTERVAL TUTTI_SECOND
#define SHORTEST_PAUSE (20 * TUTTI_MILLISECOND)
/* A pause between samples lasts at least this many times as long as a sample. */
enum { PAUSE_FACTOR = 4 };

static const char help[] =
    "Usage: tutti status [--json] [--watch] [PID]\n"
    "\n"
    "Shows which ranks of a running job are blocked, in which calls, and which rank or\n"
    "deadlock holds them up. PID is one of the job's ranks on this host, or the launcher that\n"
    "started them. It may be left out if you have one job on this host.\n"
    "\n"
    "      --json   print everything as one line of JSON\n"
    "      --watch  report each second until the job ends, with the rank that is most often last\n"
    "  -h, --help   show this text\n"
    "\n"
    "The exit status is 0 if the job was found, whether or not it is stuck.";

struct request {
    int pid;
    bool watches;
    void (*print)(const struct diagnosis *diagnosis, int samples);
};

/* Returns false after complaining if the ranks belong to several jobs. */
static bool is_one_job(const struct survey *survey) {
    char list[TUTTI_MESSAGE_BYTES] = "";
    int jobs = 0;
    for (size_t i = 0; i < survey->processes_count; i++) {
        struct process *process = survey->processes[i], *found = NULL;
        size_t ranks = 0;
        for (size_t j = 0; !process->same_job && j < survey->ranks_count; j++) {
            struct process *other = survey->ranks[j]->process;
            if (find_job(other) != process)
                continue;
            ranks++;
            if (!found || (!found->local_pid && other->local_pid))
                found = other;
        }
        if (found)
            tutti_append(list, sizeof list, "%s%d (%zu rank%s)", jobs++ ? ", " : "",
                         found->local_pid ? found->local_pid : found->card.pid, ranks, ranks == 1 ? "" : "s");
    }
    if (jobs > 1)
        complain("you have %d jobs on this host. Give one of these pids: %s", jobs, list);
    return jobs <= 1;
}

/* The pause varies, so that the samples do not fall into step with the job's loop. */
static void pause_after(int64_t sample_time) {
    const int64_t least = tutti_later(SHORTEST_PAUSE, tutti_earlier(PAUSE_FACTOR * sample_time, REPORT_INTERVAL / 2));
    tutti_sleep(least + (int64_t)(tutti_hash((uint64_t)tutti_real_time(), NULL, 0) >> 32) % least);
}

static int watch(struct survey *survey, const struct request *request) {
    int64_t next_report = tutti_real_time() + REPORT_INTERVAL;
    for (int samples = 1; (survey->ranks_count || find_processes_again(survey)) && !ferror(stdout); samples++) {
        const int64_t start = tutti_real_time();
        if (!survey_ask(survey, PATIENCE))
            return EXIT_FAILURE;
        begin_sample(survey);
        if (!survey_ask(survey, PATIENCE))
            return EXIT_FAILURE;
        struct diagnosis diagnosis = diagnose(survey);
        end_sample(&diagnosis);
        const int64_t end = tutti_real_time();
        if (end >= next_report && survey->ranks_count) {
            next_report = end + REPORT_INTERVAL;
            request->print(&diagnosis, samples);
            if (request->print == print_text)
                putchar('\n');
            flush_output();
        }
        diagnosis_free(&diagnosis);
        pause_after(end - start);
    }
    if (request->print == print_text)
        puts("The job has ended.");
    return EXIT_SUCCESS;
}

static int explain(struct survey *survey, const struct request *request) {
    if (!find_processes(survey, request->pid) || !survey_ask(survey, PATIENCE) ||
        (!request->pid && !is_one_job(survey)))
        return EXIT_FAILURE;
    if (!survey->ranks_count) {
        complain("the job has just ended, or its ranks cannot be reached from here");
        return EXIT_FAILURE;
    }
    if (request->watches)
        return watch(survey, request);
    struct diagnosis diagnosis = diagnose(survey);
    request->print(&diagnosis, 0);
    diagnosis_free(&diagnosis);
    return EXIT_SUCCESS;
}

int status_command(int argc, char **argv) {
    enum { OPTION_JSON = OPTION_LONG_ONLY, OPTION_WATCH };
    static const struct option options[] = {{"json", no_argument, NULL, OPTION_JSON},
                                            {"watch", no_argument, NULL, OPTION_WATCH},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    struct request request = {.print = print_text};
    struct survey survey;
    for (int option; (option = next_option(argc, argv, options)) != OPTION_END;) {
        if (option == 'h') {
            puts(help);
            return EXIT_SUCCESS;
        }
        if (option == OPTION_WORD && request.pid)
            return usage_error("give one pid, and not also \"%s\"", optarg);
        if (option == OPTION_BAD || (option == OPTION_WORD && !parse_number("PID", optarg, 1, INT_MAX, &request.pid)))
            return EXIT_USAGE;
        request.watches |= option == OPTION_WATCH;
        request.print = option == OPTION_JSON ? print_json : request.print;
    }
    if (!survey_open(&survey))
        return EXIT_FAILURE;
    const int status = explain(&survey, &request);
    survey_close(&survey);
    return status;
}
