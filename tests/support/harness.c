#include "tests/support/harness.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_GROUPS = 4096, OPEN_FOLDERS = 16 };

struct kept_text {
    struct kept_text *next;
    char *text;
};

static struct kept_text *kept_texts;
static char scratch[PATH_MAX];
static volatile sig_atomic_t groups[MAX_GROUPS], group_count;

static char *keep(char *text) {
    struct kept_text *kept = malloc(sizeof *kept);
    if (!kept || !text)
        abort();
    *kept = (struct kept_text){kept_texts, text};
    kept_texts = kept;
    return text;
}

static char *format_list(const char *format, va_list arguments) {
    char *text;
    return keep(vasprintf(&text, format, arguments) < 0 ? NULL : text);
}

char *format_text(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = format_list(format, arguments);
    va_end(arguments);
    return text;
}

char *built_path(const char *name) {
    char *folder = keep(realpath("/proc/self/exe", NULL));
    *strrchr(folder, '/') = '\0';
    *strrchr(folder, '/') = '\0';
    return format_text("%s/%s", folder, name);
}

char *scratch_path(const char *name) {
    return format_text("%s/%s", scratch, name);
}

char *read_file(const char *path) {
    FILE *file = fopen(path, "re");
    if (!file) {
        fail_msg("cannot open %s", path);
        return NULL;
    }
    char *text = NULL;
    size_t size = 0;
    FILE *copy = open_memstream(&text, &size);
    for (int byte; (byte = getc(file)) != EOF;)
        putc(byte, copy);
    fclose(copy);
    fclose(file);
    return keep(text);
}

void write_file(const char *path, const char *text) {
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

void kill_group_later(int group) {
    while (group_count && kill(-groups[group_count - 1], 0) != 0)
        group_count--;
    assert_in_range(group_count, 0, MAX_GROUPS - 1);
    groups[group_count] = group;
    group_count++;
}

static void kill_groups(void) {
    while (group_count)
        kill(-groups[--group_count], SIGKILL);
}

struct outcome run_shell(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *command = format_list(format, arguments);
    va_end(arguments);
    const char *out = scratch_path(".stdout"), *err = scratch_path(".stderr");
    fflush(NULL);
    pid_t child = fork();
    assert_int_not_equal(child, -1);
    if (!child) {
        setpgid(0, 0);
        dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
        dup2(open(out, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600), STDOUT_FILENO);
        dup2(open(err, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600), STDERR_FILENO);
        execl("/bin/sh", "sh", "-c", command, (char *)NULL);
        _exit(127);
    }
    kill_group_later(child);
    int status = 0;
    assert_int_equal(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)), child);
    return (struct outcome){WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), read_file(out),
                            read_file(err)};
}

void check_status(struct outcome outcome, int wanted, const char *file, int line) {
    if (outcome.status == wanted)
        return;
    fprintf(stderr, "status %d, not %d\nstdout:\n%s\nstderr:\n%s\n", outcome.status, wanted, outcome.out, outcome.err);
    _fail(file, line);
}

void check_contains(const char *text, const char *part, bool wanted, const char *file, int line) {
    if ((strstr(text, part) != NULL) == wanted)
        return;
    fprintf(stderr, "\"%s\" is %s:\n%s\n", part, wanted ? "missing from" : "not expected in", text);
    _fail(file, line);
}

uint64_t test_seed(void) {
    const char *seed = getenv("TEST_SEED");
    return seed ? strtoull(seed, NULL, 0) : 1;
}

static void time_out(int signal_number) {
    static const char message[] = "the test ran out of time\n";
    kill_groups();
    _exit(write(STDERR_FILENO, message, sizeof message - 1) < 0 ? 125 : 124);
}

static bool is_setting(const char *entry) {
    static const char *const prefixes[] = {"NCCL_",
                                           "RCCL_",
                                           "TUTTI_",
                                           "FI_",
                                           "SIM_GPU",
                                           "SLURM",
                                           "PMI",
                                           "OMPI_",
                                           "RANK=",
                                           "WORLD_SIZE=",
                                           "LOCAL_RANK=",
                                           "PALS_",
                                           "FLUX_",
                                           "PBS_",
                                           "LSB_",
                                           "LSF_",
                                           "JOB_COMPLETION_INDEX="};
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++)
        if (strncmp(entry, prefixes[i], strlen(prefixes[i])) == 0)
            return true;
    return false;
}

static void clear_settings(void) {
    for (char **entry = environ; *entry;) {
        if (!is_setting(*entry)) {
            entry++;
            continue;
        }
        unsetenv(format_text("%.*s", (int)strcspn(*entry, "="), *entry));
        entry = environ;
    }
}

int begin_test(void **state) {
    const char *temporary = getenv("TMPDIR");
    snprintf(scratch, sizeof scratch, "%s/tutti-test-XXXXXX", temporary ? temporary : "/tmp");
    if (!mkdtemp(scratch))
        return -1;
    clear_settings();
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    if (access("/dev/kfd", F_OK) == 0 || access("/dev/nvidiactl", F_OK) == 0)
        setenv("TUTTI_GPU", "none", 1);
    setenv("HOME", scratch, 1);
    signal(SIGALRM, time_out);
    alarm(TEST_SECONDS * (SANITIZED ? 3 : 1));
    return 0;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *position) {
    return remove(path);
}

int end_test(void **state) {
    alarm(0);
    kill_groups();
    while (kept_texts) {
        struct kept_text *next = kept_texts->next;
        free(kept_texts->text);
        free(kept_texts);
        kept_texts = next;
    }
    return nftw(scratch, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
}
