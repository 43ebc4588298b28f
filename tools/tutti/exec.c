/* `tutti exec`: runs a command with the drop-in in place of any RCCL or NCCL. It only sets variables, which the
 * command's children inherit. */
#include "core/transport/plugin/folders.h"
#include "core/util/terms.h"
#include "tools/dropin/names.h"
#include "tools/tutti/arguments.h"
#include "tools/tutti/commands.h"
#include "tools/tutti/output.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const char help[] = "Usage: tutti exec [--] COMMAND [ARGUMENT...]\n"
                           "\n"
                           "Runs COMMAND so that it and its children use Tutti in place of RCCL or NCCL, whether they\n"
                           "link that library, bring their own copy or open it with dlopen.\n"
                           "\n"
                           "  -h, --help  show this text";

/* The loader splits its lists at these characters, and has no way to quote them. */
#define PRELOAD_SEPARATORS " :"
#define PATH_SEPARATORS ":;"

/* Frameworks that open the library themselves take its path from these. */
static const char *const path_variables[] = {"VLLM_NCCL_SO_PATH", "SGLANG_NCCL_SO_PATH"};

static bool holds(const char *folder, const char *name) {
    char path[PATH_MAX] = "";
    tutti_append(path, sizeof path, "%s/%s", folder, name);
    return access(path, R_OK) == 0;
}

static bool find_drop_in(char folder[PATH_MAX]) {
    char path[PATH_MAX];
    for (int index = 0; tutti_plugin_folder(index, path); index++) {
        tutti_append(path, sizeof path, "/rccl");
        if (realpath(path, folder) && holds(folder, DROP_IN_OWN_NAME) && holds(folder, REDIRECT_NAME))
            return true;
    }
    return false;
}

TUTTI_PRINTF(2) static bool set_variable(const char *name, const char *format, ...) {
    char *value = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&value, format, arguments);
    va_end(arguments);
    if (length < 0)
        return false;
    bool is_set = setenv(name, value, 1) == 0;
    free(value);
    return is_set;
}

static bool is_replaced(const char *preload) {
    return names_rccl_or_nccl(preload) || strcmp(basename(preload), DROP_IN_OWN_NAME) == 0 ||
           strcmp(basename(preload), REDIRECT_NAME) == 0;
}

static bool add_preload(const char *folder, const char *name) {
    const char *earlier = getenv("LD_PRELOAD") ?: "";
    return set_variable("LD_PRELOAD", "%s%s%s%s%s", earlier, *earlier ? ":" : "", folder, *folder ? "/" : "", name);
}

/* The user's preloads stay in front, where a profiler or a sanitizer must be. Another RCCL among them would win. */
static bool set_preloads(const char *folder) {
    char *earlier = strdup(getenv("LD_PRELOAD") ?: ""), *rest = earlier;
    bool is_set = earlier && unsetenv("LD_PRELOAD") == 0;
    for (const char *preload; is_set && (preload = strsep(&rest, PRELOAD_SEPARATORS));)
        is_set = !*preload || is_replaced(preload) || add_preload("", preload);
    free(earlier);
    /* A folder with a space is reached through LD_LIBRARY_PATH. */
    const char *place = strpbrk(folder, PRELOAD_SEPARATORS) ? "" : folder;
    return is_set && add_preload(place, REDIRECT_NAME) && add_preload(place, DROP_IN_OWN_NAME);
}

static bool set_variables(const char *folder) {
    /* An empty item would stand for the current folder. */
    const char *earlier = getenv("LD_LIBRARY_PATH") ?: "";
    bool is_set = set_variable("LD_LIBRARY_PATH", "%s%s%s", folder, *earlier ? ":" : "", earlier);
    for (size_t i = 0; i < TUTTI_LENGTH(path_variables) && is_set; i++)
        is_set = set_variable(path_variables[i], "%s/" DROP_IN_SONAME, folder);
    return is_set && set_preloads(folder);
}

int exec_command(int argc, char **argv) {
    static const struct option options[] = {{"help", no_argument, NULL, 'h'}, {0}};
    int option = next_option(argc, argv, options);
    if (option == 'h') {
        puts(help);
        return EXIT_SUCCESS;
    }
    if (option == OPTION_BAD)
        return EXIT_USAGE;
    char **command = argv + optind - (option == OPTION_WORD), folder[PATH_MAX];
    if (!*command)
        return usage_error("the command to run is missing");
    if (!find_drop_in(folder)) {
        complain("the drop-in is neither in ../lib/tutti/rccl from this program nor in %s/lib/tutti/rccl",
                 tutti_prefix());
        return EXIT_FAILURE;
    }
    if (strpbrk(folder, PATH_SEPARATORS)) {
        complain("the loader takes no path with ':' or ';', and the drop-in is in %s. Move the installation", folder);
        return EXIT_FAILURE;
    }
    if (set_variables(folder))
        execvp(*command, command);
    int error = errno;
    complain("cannot run %s: %s", *command, strerror(error));
    return error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}
