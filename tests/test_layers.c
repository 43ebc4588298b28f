/* Includes point one way: down through the folders of core/, and never from the rest of the library into them. */
#include "tests/support/harness.h"

#include <stdio.h>
#include <string.h>

/* Lowest first. A layer may include itself and those before it. */
static const char *const layers[] = {"core/util/", "core/device/",    "core/bootstrap/", "core/launcher/",
                                     "core/plan/", "core/transport/", "core/run/",       "core/gpu/",
                                     "core/comm/", "core/api/"};

static bool is_under(const char *path, const char *folder) {
    return strncmp(path, folder, strlen(folder)) == 0;
}

static int layer_of(const char *path) {
    for (size_t layer = 0; layer < sizeof layers / sizeof *layers; layer++)
        if (is_under(path, layers[layer]))
            return (int)layer;
    return -1;
}

static bool may_include(const char *file, const char *header) {
    if (is_under(file, "include/"))
        return !strstr(header, "core/");
    /* A relative path would hide which folder it leads to. */
    if (strstr(header, "./") || is_under(header, "tools/") || is_under(header, "tests/"))
        return false;
    if (is_under(file, "core/") && layer_of(file) < 0)
        return false;
    if (is_under(header, "core/"))
        return layer_of(header) >= 0 && layer_of(header) <= layer_of(file);
    return true;
}

/* A line "FILE includes HEADER" for each that is not allowed in the tree. */
static const char *forbidden_includes(const char *root) {
    struct outcome found = run_shell("cd '%s' && grep -rIE '^\\s*#\\s*include' core include kernels plugins", root);
    assert_succeeded(found);
    const char *forbidden = "";
    for (char *rest, *line = strtok_r(found.out, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        char file[256], header[256];
        if (sscanf(line, "%255[^:]%*[^\"<]%*[\"<]%255[^\">]", file, header) == 2 && !may_include(file, header))
            forbidden = format_text("%s%s includes %s\n", forbidden, file, header);
    }
    return forbidden;
}

static void includes_point_one_way(void **state) {
    assert_string_equal(forbidden_includes("."), "");
}

static void each_kind_of_wrong_include_is_noticed(void **state) {
    static const struct {
        const char *file, *header;
        bool allowed;
    } cases[] = {
        {"core/util/same.c", "core/util/a.h", true},     {"core/api/down.c", "core/bootstrap/a.h", true},
        {"core/run/kernel.c", "kernels/cpu/a.h", true},  {"core/util/up.h", "core/bootstrap/a.h", false},
        {"core/comm/up.c", "core/api/a.h", false},       {"core/transport/relative.c", "../run/a.h", false},
        {"core/extra/unplaced.c", "stdio.h", false},     {"core/api/tool.c", "tools/tutti/a.h", false},
        {"plugins/net/core.c", "core/util/a.h", false},  {"kernels/cpu/core.c", "core/util/a.h", false},
        {"include/tutti/core.h", "core/api/a.h", false},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const char *path = scratch_path(cases[i].file), *form = i % 2 ? "#include \"%s\"\n" : " #  include <%s>\n";
        assert_succeeded(run_shell("mkdir -p \"$(dirname '%s')\"", path));
        write_file(path, format_text(form, cases[i].header));
    }
    const char *forbidden = forbidden_includes(scratch_path(""));
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const char *line = format_text("%s includes %s\n", cases[i].file, cases[i].header);
        if (cases[i].allowed)
            assert_lacks(forbidden, line);
        else
            assert_contains(forbidden, line);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {TEST(includes_point_one_way), TEST(each_kind_of_wrong_include_is_noticed)};
    return RUN_TESTS(tests, argc, argv);
}
