#include "core/topo/topo_file.h"

#include "core/util/log.h"
#include "plugins/common/array.h"
#include "plugins/common/descriptor.h"
#include "plugins/common/pci_address.h"

#include <errno.h>

enum { MAX_FILE_BYTES = 4 << 20, READ_BYTES = 16384, MAX_SHOWN = 40 };
#define SPACE " \t\r\n"

struct span {
    const char *start;
    size_t length;
};

struct parser {
    const char *text, *at;
    struct tutti_topo_file *file;
    int depth;
    struct {
        struct span name;
        int element; /* the innermost <cpu> or <pci> at this depth, or -1 */
    } open[TUTTI_TOPO_FILE_MAX_DEPTH];
    char problem[256];
};

/* Returns false. */
TUTTI_PRINTF(2) static bool fail(struct parser *parser, const char *format, ...) {
    char what[128];
    int line = 1;
    TUTTI_FORMAT(what, sizeof what, format);
    for (const char *letter = parser->text; letter < parser->at; letter++)
        line += *letter == '\n';
    tutti_append(parser->problem, sizeof parser->problem, "line %d: %s", line, what);
    return false;
}

static int shown(struct span span) {
    return span.length < MAX_SHOWN ? (int)span.length : MAX_SHOWN;
}

static bool equals(struct span span, const char *start, size_t length) {
    return span.length == length && (!length || memcmp(span.start, start, length) == 0);
}

static bool is(struct span span, const char *word) {
    return equals(span, word, strlen(word));
}

/* These two also pass the white space that follows. */
static bool take(struct parser *parser, const char *word) {
    size_t length = strlen(word);
    if (strncmp(parser->at, word, length) != 0)
        return false;
    parser->at += length + strspn(parser->at + length, SPACE);
    return true;
}

static struct span take_name(struct parser *parser) {
    struct span name = {parser->at, strcspn(parser->at, SPACE "<>/='\"")};
    parser->at += name.length + strspn(parser->at + name.length, SPACE);
    return name;
}

/* Passes a tag's attributes, and gives the value of the wanted one. */
static bool take_attributes(struct parser *parser, const char *wanted, struct span *value) {
    for (struct span name; (name = take_name(parser)).length;) {
        const char *end = take(parser, "=") && (*parser->at == '"' || *parser->at == '\'')
                              ? strchr(parser->at + 1, *parser->at)
                              : NULL;
        if (!end)
            return false;
        if (is(name, wanted))
            *value = (struct span){parser->at + 1, (size_t)(end - parser->at - 1)};
        parser->at = end + 1 + strspn(end + 1, SPACE);
    }
    return true;
}

/* `value` is a <cpu>'s numaid or a <pci>'s busid. */
static bool add_element(struct parser *parser, bool is_cpu, struct span value, int parent) {
    struct tutti_topo_file *file = parser->file;
    struct tutti_topo_element element = {.parent = is_cpu ? -1 : parent, .numa_node = -1};
    if (is_cpu && value.length) {
        char *end;
        element.numa_node = strtol(value.start, &end, 10);
        if (end != value.start + value.length)
            return fail(parser, "a numaid is not a number");
    }
    if (!is_cpu && !tutti_pci_address_parse(value.start, value.length, &element.address))
        return fail(parser, "a <pci> has no busid like 0000:c1:00.0");
    if (!is_cpu && parent < 0)
        return fail(parser, "a <pci> is outside every <cpu>");
    if (!TUTTI_RESERVE(file->elements, file->capacity, file->count + 1))
        return fail(parser, "out of memory");
    file->elements[file->count++] = element;
    return true;
}

static bool open_element(struct parser *parser) {
    struct span name = take_name(parser), value = {"", 0};
    bool is_cpu = is(name, "cpu"), counts = is_cpu || is(name, "pci");
    if (!name.length || !take_attributes(parser, is_cpu ? "numaid" : "busid", &value) ||
        parser->at[*parser->at == '/'] != '>')
        return fail(parser, "a tag is malformed");
    if (parser->depth == TUTTI_TOPO_FILE_MAX_DEPTH)
        return fail(parser, "elements are nested too deeply");
    int parent = parser->depth ? parser->open[parser->depth - 1].element : -1;
    if (counts && !add_element(parser, is_cpu, value, parent))
        return false;
    parser->open[parser->depth].name = name;
    parser->open[parser->depth].element = counts ? (int)parser->file->count - 1 : parent;
    parser->depth += *parser->at != '/';
    return true;
}

static bool close_element(struct parser *parser) {
    struct span name = take_name(parser);
    if (*parser->at != '>')
        return fail(parser, "a tag is malformed");
    if (!parser->depth || !equals(parser->open[--parser->depth].name, name.start, name.length))
        return fail(parser, "</%.*s> closes nothing that is open", shown(name), name.start);
    return true;
}

static bool skip_to(struct parser *parser, const char *ending) {
    const char *end = strstr(parser->at, ending);
    if (!end)
        return fail(parser, "a comment or declaration is not closed");
    parser->at = end;
    return true;
}

static bool parse_tag(struct parser *parser) {
    if (take(parser, "<!--"))
        return skip_to(parser, "-->");
    if (take(parser, "<?") || take(parser, "<!"))
        return skip_to(parser, ">");
    if (take(parser, "</"))
        return close_element(parser);
    parser->at++;
    return open_element(parser);
}

static bool parse(struct parser *parser) {
    while (*(parser->at += strcspn(parser->at, "<")))
        if (!parse_tag(parser))
            return false;
    if (parser->depth) {
        struct span name = parser->open[parser->depth - 1].name;
        return fail(parser, "<%.*s> is not closed", shown(name), name.start);
    }
    for (size_t i = 0; i < parser->file->count; i++)
        if (parser->file->elements[i].parent >= 0)
            return true;
    tutti_append(parser->problem, sizeof parser->problem, "it has no <pci> element inside a <cpu>");
    return false;
}

/* Returns an errno value. The caller frees *text in either case. */
static int read_text(const char *path, char **text) {
    tutti_fd_reserve_standard();
    FILE *stream = fopen(path, "re");
    if (!stream)
        return errno;
    int error = 0;
    for (size_t size = 0, capacity = 0; !error && !feof(stream);) {
        if (!TUTTI_RESERVE(*text, capacity, size + READ_BYTES + 1)) {
            error = ENOMEM;
        } else {
            size += fread(*text + size, 1, READ_BYTES, stream);
            error = ferror(stream) ? errno : size > MAX_FILE_BYTES ? EFBIG : 0;
        }
    }
    fclose(stream);
    return error;
}

bool tutti_topo_file_read(const char *path, struct tutti_topo_file *file) {
    char *text = NULL;
    int error = read_text(path, &text);
    struct parser parser = {.text = text, .at = text, .file = file};
    *file = (struct tutti_topo_file){0};
    bool is_read = !error && text && parse(&parser);
    free(text);
    if (is_read)
        return true;
    tutti_warn_once("NCCL_TOPO_FILE=%s cannot be used, so PCI distances come from sysfs: %s", path,
                    error ? tutti_errno_text(error) : parser.problem);
    tutti_topo_file_free(file);
    return false;
}

void tutti_topo_file_free(struct tutti_topo_file *file) {
    free(file->elements);
    *file = (struct tutti_topo_file){0};
}

/* NCCL writes the ports of one card into a file as function 0. */
int tutti_topo_file_find(const struct tutti_topo_file *file, uint64_t address) {
    int found = -1;
    for (size_t i = 0; i < file->count; i++) {
        const struct tutti_topo_element *element = &file->elements[i];
        if (element->parent >= 0 && element->address == address)
            return (int)i;
        if (element->parent >= 0 && element->address == (address & ~(uint64_t)TUTTI_PCI_FUNCTION_MASK))
            found = (int)i;
    }
    return found;
}
