#include "core/util/config_file.h"

#include "core/util/log.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <stdbool.h>
#include <string.h>

enum { MAX_FILE_BYTES = 1 << 20 };

static const char blanks[] = " \t\f\v\r\n";
static const char name_characters[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";

bool tutti_is_own_setting(const char *name) {
    return strncmp(name, "TUTTI_", 6) == 0;
}

bool tutti_has_setting_prefix(const char *name) {
    return tutti_is_own_setting(name) || strncmp(name, "NCCL_", 5) == 0 || strncmp(name, "RCCL_", 5) == 0;
}

ncclResult_t tutti_assignment_add(struct tutti_assignments *list, const char *name, size_t name_length,
                                  const char *value, const char *source) {
    value += strspn(value, blanks);
    size_t value_length = strlen(value), source_length = strlen(source);
    while (value_length && strchr(blanks, value[value_length - 1]))
        value_length--;
    struct tutti_assignment *added = calloc(1, sizeof *added + name_length + value_length + source_length + 3);
    if (!added)
        return TUTTI_OUT_OF_MEMORY("the settings");
    char *text = (char *)(added + 1);
    added->name = memcpy(text, name, name_length);
    /* NOLINTNEXTLINE(bugprone-not-null-terminated-result): calloc has put the null there */
    added->value = memcpy(text + name_length + 1, value, value_length);
    added->source = memcpy(text + name_length + value_length + 2, source, source_length + 1);
    TAILQ_INSERT_HEAD(list, added, node);
    return ncclSuccess;
}

void tutti_assignment_unquote(struct tutti_assignment *assignment) {
    char *value = (char *)assignment->value;
    char *closing = *value == '"' || *value == '\'' ? strchr(value + 1, *value) : NULL;
    if (closing && !closing[1]) {
        *closing = '\0';
        assignment->value++;
    }
}

const struct tutti_assignment *tutti_assignment_find(const struct tutti_assignments *list, const char *name) {
    TUTTI_FOR_EACH (entry, list, node)
        if (strcmp(entry->name, name) == 0)
            return entry;
    return NULL;
}

/* Replaces what editors and web pages put in place of plain ASCII, and makes every line end a newline. */
static void make_plain(char *text) {
    static const struct {
        const char *from, *to;
    } replacements[] = {{"\r\n", "\n"},   {"\r", "\n"},     {"\ufeff", ""},  {"\u200b", ""}, {"\u00a0", " "},
                        {"\u201c", "\""}, {"\u201d", "\""}, {"\u2018", "'"}, {"\u2019", "'"}};
    const size_t count = sizeof replacements / sizeof *replacements;
    char *out = text;
    while (*text) {
        size_t i = 0;
        while (i < count && strncmp(text, replacements[i].from, strlen(replacements[i].from)) != 0)
            i++;
        if (i == count) {
            *out++ = *text++;
            continue;
        }
        text += strlen(replacements[i].from);
        if (*replacements[i].to)
            *out++ = *replacements[i].to;
    }
    *out = '\0';
}

/* Returns true if the rest of the line holds only blanks, a shell script's semicolon and a comment. */
static bool is_line_end(const char *rest) {
    rest += strspn(rest, blanks);
    rest += *rest == ';';
    rest += strspn(rest, blanks);
    return !*rest || *rest == '#';
}

static bool starts_assignment(const char *text) {
    return tutti_has_setting_prefix(text) && text[strspn(text, name_characters)] == '=';
}

/* These two functions cut the line where the value ends. They return false if that place is ambiguous. */
static bool end_quoted_value(char *opening) {
    char *closing = strchr(opening + 1, *opening);
    if (!closing || !is_line_end(closing + 1))
        return false;
    *closing = '\0';
    return true;
}

static bool end_unquoted_value(char *text) {
    for (char *gap = text; *(gap += strcspn(gap, " \t;")); gap += 1 + strspn(gap + 1, blanks)) {
        if (is_line_end(gap)) {
            *gap = '\0';
            break;
        }
        if (starts_assignment(gap + 1 + strspn(gap + 1, blanks)))
            return false;
    }
    return true;
}

TUTTI_PRINTF(2) static ncclResult_t refuse(bool is_strict, const char *format, ...) {
    char problem[TUTTI_MESSAGE_BYTES];
    TUTTI_FORMAT(problem, sizeof problem, format);
    if (is_strict)
        return TUTTI_FAIL(ncclInvalidArgument, "%s", problem);
    tutti_warn_once("%s. It is ignored", problem);
    return ncclSuccess;
}

static ncclResult_t parse_line(char *line, const char *source, bool is_strict, struct tutti_assignments *list) {
    static const char export_word[] = "export";
    char *name = line + strspn(line, blanks);
    if (!*name || *name == '#' || *name == ';')
        return ncclSuccess;
    size_t length = strspn(name, name_characters);
    if (length == strlen(export_word) && strncmp(name, export_word, length) == 0) {
        name += length + strspn(name + length, blanks);
        length = strspn(name, name_characters);
    }
    char *equals = name + length + strspn(name + length, blanks);
    if (!length || *equals != '=') {
        tutti_warn_once("%s: this line is not NAME=VALUE, and is ignored", source);
        return ncclSuccess;
    }
    char *value = equals + 1 + strspn(equals + 1, blanks);
    bool quoted = *value == '"' || *value == '\'';
    is_strict |= strstr(name, "TUTTI_") != NULL;
    if (quoted && !end_quoted_value(value))
        return refuse(is_strict, "%s: the quotes of %.*s must enclose its whole value, on one line", source,
                      (int)length, name);
    if (!quoted && !end_unquoted_value(equals + 1))
        return refuse(is_strict, "%s: the value of %.*s holds another assignment: give each a line, or quote the value",
                      source, (int)length, name);
    return tutti_assignment_add(list, name, length, quoted ? value + 1 : equals + 1, source);
}

static ncclResult_t parse(char *text, const char *path, bool is_strict, struct tutti_assignments *list) {
    ncclResult_t result = ncclSuccess;
    make_plain(text);
    for (int number = 1; text && !result; number++) {
        char source[PATH_MAX + 16];
        snprintf(source, sizeof source, "%s:%d", path, number);
        result = parse_line(strsep(&text, "\n"), source, is_strict, list);
    }
    return result;
}

static ncclResult_t read_file(const char *path, bool is_strict, struct tutti_assignments *list) {
    FILE *file = fopen(path, "re");
    if (!file) {
        /* Going on would leave this rank with other settings than its peers. */
        if (errno == EMFILE || errno == ENFILE || errno == ENOMEM)
            return TUTTI_FAIL(ncclSystemError, "cannot open the config file %s: %s", path, tutti_errno_text(errno));
        if (errno != ENOENT && errno != ENOTDIR)
            tutti_warn_once("cannot open the config file %s: %s", path, tutti_errno_text(errno));
        return ncclSuccess;
    }
    char *text = malloc(MAX_FILE_BYTES + 2);
    size_t size = text ? fread(text, 1, MAX_FILE_BYTES + 1, file) : 0;
    ncclResult_t result;
    if (!text) {
        result = TUTTI_OUT_OF_MEMORY("a config file");
    } else if (ferror(file) && errno == EISDIR) { /* Docker makes one when it is told to mount a missing file */
        result = refuse(is_strict, "the config file %s is a directory", path);
    } else if (ferror(file)) {
        result = TUTTI_FAIL(ncclSystemError, "cannot read the config file %s: %s", path, tutti_errno_text(errno));
    } else if (size > MAX_FILE_BYTES) {
        result = refuse(is_strict, "the config file %s is over 1 MiB", path);
    } else if (memchr(text, '\0', size)) {
        result = refuse(is_strict, "the config file %s is UTF-16 or not text: save it as UTF-8", path);
    } else {
        text[size] = '\0';
        result = parse(text, path, is_strict, list);
    }
    free(text);
    fclose(file);
    return result;
}

ncclResult_t tutti_config_file_read(const char *path, struct tutti_assignments *list) {
    return read_file(path, false, list);
}

ncclResult_t tutti_config_file_read_strictly(const char *path, struct tutti_assignments *list) {
    return read_file(path, true, list);
}
