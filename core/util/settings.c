#include "core/util/settings.h"

#include "core/util/log.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/socket.h>
#include <unistd.h>

static const char from_environment[] = "environment";

/* What tutti_settings_export put into the environment. It must not come back as if the user had set it there. */
static struct tutti_assignments exported = TAILQ_HEAD_INITIALIZER(exported);

static bool was_exported(const char *name, size_t length, const char *value) {
    TUTTI_FOR_EACH (entry, &exported, node)
        if (strncmp(entry->name, name, length) == 0 && !entry->name[length])
            return strcmp(entry->value, value) == 0;
    return false;
}

static bool is_for_export(const struct tutti_settings *settings, const struct tutti_assignment *entry) {
    return entry == tutti_settings_find(settings, entry->name) && strcmp(entry->source, from_environment) != 0 &&
           !tutti_is_own_setting(entry->name);
}

/* The environment is written only where it must change, since that can race with the program's getenv. */
void tutti_settings_export(const struct tutti_settings *settings) {
    struct tutti_assignments kept = TAILQ_HEAD_INITIALIZER(kept);
    TUTTI_FOR_EACH (entry, &settings->assignments, node) {
        const char *current = getenv(entry->name);
        size_t length = strlen(entry->name);
        if (!is_for_export(settings, entry) || (current && !was_exported(entry->name, length, current)))
            continue;
        if (tutti_assignment_add(&kept, entry->name, length, entry->value, entry->source) == ncclSuccess &&
            (!current || strcmp(current, entry->value) != 0))
            setenv(entry->name, entry->value, 1);
    }
    TUTTI_FOR_EACH (old, &exported, node) {
        const char *current = getenv(old->name);
        if (current && strcmp(current, old->value) == 0 && !tutti_assignment_find(&kept, old->name))
            unsetenv(old->name);
    }
    TUTTI_FREE_ALL(&exported, node);
    TAILQ_CONCAT(&exported, &kept, node);
}

/* Later assignments win, so files are read from the most general to the most personal. */
static ncclResult_t read_files(const char *chosen, struct tutti_assignments *list) {
    const char *home = secure_getenv("HOME");
    ncclResult_t result = tutti_config_file_read("/etc/nccl.conf", list);
    if (!result)
        result = tutti_config_file_read("/etc/rccl.conf", list);
    if (!result && chosen) {
        if (access(chosen, F_OK) != 0 && (errno == ENOENT || errno == ENOTDIR))
            tutti_warn_once("NCCL_CONF_FILE=%s does not exist", chosen);
        return tutti_config_file_read(chosen, list);
    }
    for (const char *initial = "nr"; *initial && home && !result; initial++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/.%cccl.conf", home, *initial);
        result = tutti_config_file_read(path, list);
    }
    return result;
}

static void drop_file_choices(struct tutti_assignments *list) {
    TUTTI_FOR_EACH_SAFE (entry, list, node) {
        if (strcmp(entry->name, "NCCL_CONF_FILE") != 0)
            continue;
        tutti_warn_once("%s: NCCL_CONF_FILE works only in the environment, and is ignored", entry->source);
        TAILQ_REMOVE(list, entry, node);
        free(entry);
    }
}

static ncclResult_t read_environment(struct tutti_assignments *list) {
    ncclResult_t result = ncclSuccess;
    for (char **entry = environ; entry && *entry && !result; entry++) {
        const char *equals = strchr(*entry, '=');
        if (!equals || !tutti_has_setting_prefix(*entry))
            continue;
        size_t length = (size_t)(equals - *entry);
        if (was_exported(*entry, length, equals + 1))
            continue;
        result = tutti_assignment_add(list, *entry, length, equals + 1, from_environment);
        /* Docker's --env-file keeps the quotes that a shell would remove. */
        if (!result && !tutti_is_own_setting(*entry))
            tutti_assignment_unquote(TAILQ_FIRST(list));
    }
    return result;
}

const struct tutti_assignment *tutti_settings_find(const struct tutti_settings *settings, const char *name) {
    const struct tutti_assignment *found = tutti_assignment_find(&settings->assignments, name);
    return found && *found->value ? found : NULL;
}

static ncclResult_t parse_values(struct tutti_settings *settings) {
    for (const struct tutti_setting *setting = tutti_setting_table; setting->name; setting++) {
        const struct tutti_assignment *given = tutti_settings_find(settings, setting->name);
        char remark[TUTTI_REMARK_BYTES];
        if (!tutti_setting_parse(settings, setting, given ? given->value : NULL, remark) && given) {
            if (tutti_is_own_setting(setting->name))
                return TUTTI_FAIL(ncclInvalidArgument, "%s=%.200s (%s) %s", setting->name, given->value, given->source,
                                  remark);
            if (!setting->plugin_warns)
                tutti_warn_once("%s=%.200s (%s) %s", setting->name, given->value, given->source, remark);
        }
        /* NCCL_DEBUG comes just before this setting in the table. Both apply to messages about the other settings. */
        if (setting->offset == offsetof(struct tutti_settings, debug_file))
            tutti_log_configure((ncclDebugLogLevel)settings->debug, settings->debug_file);
    }
    return ncclSuccess;
}

/* Levenshtein's distance without regard to case. `known` is a name from the table. */
static size_t edit_distance(const char *typed, const char *known) {
    size_t row[64], length = strlen(known);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *typed; typed++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (toupper((unsigned char)*typed) != known[j - 1]);
            diagonal = row[j];
            row[j] = tutti_min(replaced, tutti_min(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

/* Unknown NCCL_* names are normal: they are for plugins, or for GPUs. Prefixes are left out of the comparison, so
 * that TUTTI_DEBUG leads to NCCL_DEBUG. */
static void warn_if_misspelt(const struct tutti_assignment *given) {
    const struct tutti_setting *nearest = tutti_setting_table;
    size_t least = SIZE_MAX;
    const char *stem = strchr(given->name, '_');
    bool ours = strncasecmp(given->name, "TUTTI_", 6) == 0;
    for (const struct tutti_setting *setting = tutti_setting_table; stem && setting->name; setting++) {
        if (strcmp(given->name, setting->name) == 0)
            return;
        ours |= strcasecmp(given->name, setting->name) == 0;
        size_t distance = edit_distance(stem, strchr(setting->name, '_'));
        if (distance < least) {
            least = distance;
            nearest = setting;
        }
    }
    if (ours)
        tutti_warn_once("%s (%s) is not a setting. Did you mean %s?", given->name, given->source, nearest->name);
}

static const char *value_of(const struct tutti_settings *settings, const char *name) {
    const struct tutti_assignment *given = tutti_settings_find(settings, name);
    return given ? given->value : NULL;
}

/* Messages about the config files must already obey NCCL_DEBUG in the environment. Only the first load does this, since
 * a later one would briefly override the files' log settings while other threads print. */
static void start_logging(struct tutti_settings *environment) {
    static bool started;
    if (started)
        return;
    started = true;
    char remark[TUTTI_REMARK_BYTES];
    tutti_setting_parse(environment, &tutti_setting_table[0], value_of(environment, "NCCL_DEBUG"), remark);
    tutti_log_configure((ncclDebugLogLevel)environment->debug, value_of(environment, "NCCL_DEBUG_FILE"));
}

/* The files' assignments go behind the environment's, so that the environment wins. */
static ncclResult_t add_files(struct tutti_settings *settings) {
    struct tutti_assignments files = TAILQ_HEAD_INITIALIZER(files);
    ncclResult_t result = read_files(value_of(settings, "NCCL_CONF_FILE"), &files);
    const struct tutti_assignment *tuning = tutti_assignment_find(&settings->assignments, "TUTTI_TUNING_FILE");
    if (!tuning)
        tuning = tutti_assignment_find(&files, "TUTTI_TUNING_FILE");
    if (!result && tuning && *tuning->value)
        result = access(tuning->value, R_OK) == 0
                     ? tutti_config_file_read_strictly(tuning->value, &files)
                     : TUTTI_FAIL(ncclInvalidArgument, "cannot read TUTTI_TUNING_FILE=%.200s (%s): %s", tuning->value,
                                  tuning->source, tutti_errno_text(errno));
    drop_file_choices(&files);
    TAILQ_CONCAT(&settings->assignments, &files, node);
    return result;
}

ncclResult_t tutti_settings_load(struct tutti_settings *settings) {
    *settings = (struct tutti_settings){.assignments = TAILQ_HEAD_INITIALIZER(settings->assignments)};
    tutti_lock(TUTTI_LOCK_ENVIRONMENT);
    /* A set-user-id program must not let its caller's environment make it load plugins or write files. */
    ncclResult_t result = getauxval(AT_SECURE) ? ncclSuccess : read_environment(&settings->assignments);
    start_logging(settings);
    if (!result)
        result = add_files(settings);
    tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
    if (!result)
        result = parse_values(settings);
    TUTTI_FOR_EACH (given, &settings->assignments, node)
        if (!result)
            warn_if_misspelt(given);
    if (result)
        tutti_settings_free(settings);
    return result;
}

void tutti_settings_free(struct tutti_settings *settings) {
    TUTTI_FREE_ALL(&settings->assignments, node);
    *settings = (struct tutti_settings){0};
}

int tutti_settings_family(const struct tutti_settings *settings) {
    static const int families[] = {AF_UNSPEC, AF_INET, AF_INET6};
    return families[settings->socket_family];
}
