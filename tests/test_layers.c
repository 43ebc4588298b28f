/* Dependencies point one way: down through the folders of core/, and never from the rest of the library into them. */
#include "tests/support/harness.h"

#include <stdio.h>
#include <string.h>

/* A layer may use itself and the layers with a lower level. The two back ends have the same level. */
static const struct layer {
    const char *folder;
    int level;
} layers[] = {{"core/util/", 0}, {"core/bootstrap/", 1}, {"core/topo/", 2},    {"core/plan/", 3},
              {"core/mem/", 4},  {"core/transport/", 5}, {"core/backend/", 6}, {"core/rma/", 7},
              {"core/host/", 8}, {"core/gpu/", 8},       {"core/sched/", 9},   {"core/comm/", 10},
              {"core/ras/", 11}, {"core/launcher/", 12}, {"core/api/", 13}};

static bool is_under(const char *path, const char *folder) {
    return strncmp(path, folder, strlen(folder)) == 0;
}

static const struct layer *layer_of(const char *path) {
    for (size_t i = 0; i < sizeof layers / sizeof *layers; i++)
        if (is_under(path, layers[i].folder))
            return &layers[i];
    return NULL;
}

static bool may_use(const struct layer *user, const struct layer *used) {
    return user && used && (user == used || used->level < user->level);
}

/* From outside, a back end is its backend.h. The GPU's kernels belong to its back end. */
static bool is_private(const char *file, const char *header) {
    if (is_under(header, "kernels/hip/"))
        return is_under(file, "core/") && !is_under(file, "core/gpu/");
    const struct layer *layer = layer_of(header);
    bool is_backend = is_under(header, "core/host/") || is_under(header, "core/gpu/");
    return is_backend && layer != layer_of(file) && strcmp(header + strlen(layer->folder), "backend.h") != 0;
}

static bool may_include(const char *file, const char *header) {
    if (is_under(file, "include/"))
        return !strstr(header, "core/");
    /* A relative path would hide which folder it leads to. */
    if (strstr(header, "./") || is_under(header, "tools/") || is_under(header, "tests/"))
        return false;
    if ((is_under(file, "core/") && !layer_of(file)) || is_private(file, header))
        return false;
    return !is_under(header, "core/") || may_use(layer_of(file), layer_of(header));
}

static char *grep(const char *root, const char *arguments) {
    struct outcome found = run_shell("cd '%s' && grep -rIE %s", root, arguments);
    assert_succeeded(found);
    return found.out;
}

/* A line "FILE includes HEADER" for each that is not allowed in the tree. */
static const char *forbidden_includes(const char *root) {
    const char *forbidden = "";
    char *lines = grep(root, "'^\\s*#\\s*include' core include kernels plugins");
    for (char *rest, *line = strtok_r(lines, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        char file[256], header[256];
        if (sscanf(line, "%255[^:]%*[^\"<]%*[\"<]%255[^\">]", file, header) == 2 && !may_include(file, header))
            forbidden = format_text("%s%s includes %s\n", forbidden, file, header);
    }
    return forbidden;
}

/* A line "HEADER names TYPE" for each struct, union or enum that only a layer which the header may not use defines.
 * A pointer to such a type needs no include. */
static const char *forbidden_types(const char *root) {
    const char *forbidden = "";
    const char *definitions = format_text("\n%s", grep(root, "-o '\\b(struct|union|enum) \\w+ \\{' core"));
    char *uses = grep(root, "-o --include='*.h' '\\b(struct|union|enum) \\w+' core | sort -u");
    for (char *rest, *header = strtok_r(uses, "\n", &rest); header; header = strtok_r(NULL, "\n", &rest)) {
        char *type = strchr(header, ':');
        const char *wanted = format_text("%s {\n", type);
        bool is_defined = false, is_allowed = false;
        *type++ = 0;
        for (const char *at = definitions; (at = strstr(at + 1, wanted)); is_defined = true)
            is_allowed |=
                may_use(layer_of(header), layer_of((char *)memrchr(definitions, '\n', (size_t)(at - definitions)) + 1));
        if (is_defined && !is_allowed)
            forbidden = format_text("%s%s names %s\n", forbidden, header, type);
    }
    return forbidden;
}

static void includes_point_one_way(void **state) {
    assert_string_equal(forbidden_includes("."), "");
}

static void no_header_names_a_type_of_a_higher_layer(void **state) {
    assert_string_equal(forbidden_types("."), "");
}

static void add_file(const char *name, const char *text) {
    assert_succeeded(run_shell("mkdir -p \"$(dirname '%s')\"", scratch_path(name)));
    write_file(scratch_path(name), text);
}

static void each_kind_of_wrong_include_is_noticed(void **state) {
    static const struct {
        const char *file, *header;
        bool allowed;
    } cases[] = {
        {"core/util/same.c", "core/util/a.h", true},     {"core/api/down.c", "core/bootstrap/a.h", true},
        {"core/host/kernel.c", "kernels/cpu/a.h", true}, {"core/util/up.h", "core/bootstrap/a.h", false},
        {"core/comm/up.c", "core/api/a.h", false},       {"core/transport/relative.c", "../host/a.h", false},
        {"core/extra/unplaced.c", "stdio.h", false},     {"core/api/tool.c", "tools/tutti/a.h", false},
        {"plugins/net/core.c", "core/util/a.h", false},  {"kernels/cpu/core.c", "core/util/a.h", false},
        {"include/tutti/core.h", "core/api/a.h", false}, {"core/comm/table.c", "core/gpu/backend.h", true},
        {"core/comm/inside.c", "core/gpu/gpu.h", false}, {"core/gpu/beside.c", "core/host/backend.h", false},
        {"core/gpu/kernel.c", "kernels/hip/a.h", true},  {"core/transport/kernel.c", "kernels/hip/a.h", false},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        add_file(cases[i].file, format_text(i % 2 ? "#include \"%s\"\n" : " #  include <%s>\n", cases[i].header));
    const char *forbidden = forbidden_includes(scratch_path(""));
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const char *line = format_text("%s includes %s\n", cases[i].file, cases[i].header);
        if (cases[i].allowed)
            assert_lacks(forbidden, line);
        else
            assert_contains(forbidden, line);
    }
}

static void each_kind_of_wrong_type_is_noticed(void **state) {
    add_file("core/gpu/a.c", "struct high {};\nenum kind {};\nunion both {};\n");
    add_file("core/util/a.h", "struct low {\n    struct high *pointer;\n    struct stat *foreign;\n};\n");
    add_file("core/plan/a.h", "void f(struct low *low, enum kind kind);\n");
    add_file("core/host/a.h", "union both;\n");
    add_file("core/comm/a.h", "struct high *down;\n");
    assert_string_equal(
        forbidden_types(scratch_path("")),
        "core/host/a.h names union both\ncore/plan/a.h names enum kind\ncore/util/a.h names struct high\n");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {TEST(includes_point_one_way), TEST(no_header_names_a_type_of_a_higher_layer),
                                       TEST(each_kind_of_wrong_include_is_noticed),
                                       TEST(each_kind_of_wrong_type_is_noticed)};
    return RUN_TESTS(tests, argc, argv);
}
