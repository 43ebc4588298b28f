/* `tutti exec`, with each way in which a program gets RCCL or NCCL. Another library of those names stands in for them,
 * and the real loader does the rest. */
#include "core/util/terms.h"
#include "tests/support/command.h"

#include <rccl/rccl.h>
#include <stdlib.h>

#define FOLDER run_shell("realpath -z '%s'", built_path("lib/tutti/rccl")).out
/* Under a sanitizer its runtime must be loaded first, even into a shell. */
#define SANITIZER_RUNTIME run_shell("ldd '%s' | awk '/lib[at]san/ { printf \"%%s\", $3 }'", built_path("bin/tutti")).out

enum { OTHER_VERSION = 1 };

static const char other_library[] = "int ncclGetVersion(int *version) { *version = 1; return 0; }\n";

/* It is both a program that links the library, and a module as libtorch is. */
static const char client[] = "int ncclGetVersion(int *);\n"
                             "int printf(const char *, ...);\n"
                             "int main(void) { int version; ncclGetVersion(&version); printf(\"%d\", version); }\n";

/* Opens a file, and calls the library's function or the module's. */
static const char opener[] = "#include <dlfcn.h>\n"
                             "#include <stdio.h>\n"
                             "int main(int argc, char **argv) {\n"
                             "    void *handle = dlopen(argv[1], RTLD_NOW);\n"
                             "    if (!handle)\n"
                             "        return puts(dlerror()), 1;\n"
                             "    int version, (*get)(int *) = dlsym(handle, \"ncclGetVersion\");\n"
                             "    int (*run)(void) = dlsym(handle, \"main\");\n"
                             "    return run ? run() : get(&version) || printf(\"%d\", version) < 0;\n"
                             "}\n";

/* Makes wheel/lib, with the other library under that name, and a module that needs it. */
static void make_wheel(const char *name) {
    write_file(scratch_path("other.c"), other_library);
    write_file(scratch_path("client.c"), client);
    write_file(scratch_path("opener.c"), opener);
    assert_succeeded(run_with_tutti(
        "rm -rf wheel && mkdir -p wheel/lib && cc -shared -fPIC other.c -Wl,-soname,%s -o wheel/lib/%s && "
        "cc -shared -fPIC client.c wheel/lib/%s -Wl,--disable-new-dtags,-rpath,'$ORIGIN' -o wheel/lib/module.so && "
        "{ [ -e opener ] || cc opener.c -ldl -Wl,--enable-new-dtags,-rpath,'$ORIGIN/wheel/lib' -o opener; }",
        name, name, name));
}

static struct outcome run_preloading(const char *preloads, const char *command) {
    /* Programs such as env leave memory to exit. */
    return run_with_tutti("ASAN_OPTIONS=$ASAN_OPTIONS:detect_leaks=0 LD_PRELOAD='%s %s' %s",
                          SANITIZED ? SANITIZER_RUNTIME : "", preloads, command);
}

static void assert_version(struct outcome outcome, int version) {
    assert_succeeded(outcome);
    assert_string_equal(outcome.err, "");
    assert_string_equal(outcome.out, format_text("%d", version));
}

static void assert_swapped(const char *command) {
    assert_version(run_with_tutti("%s", command), OTHER_VERSION);
    assert_version(run_preloading("", format_text("tutti exec -- %s", command)), NCCL_VERSION_CODE);
}

static void each_way_of_loading_reaches_tutti(void **state) {
    static const char *const names[] = {"librccl.so.1", "librccl.so", "libnccl.so.2", "libnccl-1a2b3c4d.so.2.30.4"};
    for (size_t i = 0; i < TUTTI_LENGTH(names); i++) {
        make_wheel(names[i]);
        assert_succeeded(run_with_tutti("for tags in enable disable; do cc client.c wheel/lib/%s -o $tags "
                                        "-Wl,--$tags-new-dtags,-rpath,'$ORIGIN/wheel/lib' || exit; done",
                                        names[i]));
        assert_swapped("./enable");  /* a RUNPATH */
        assert_swapped("./disable"); /* an RPATH */
        assert_swapped("./opener \"$PWD/wheel/lib/module.so\"");
        assert_swapped(format_text("./opener %s", names[i]));
        assert_swapped(format_text("./opener \"$PWD/wheel/lib/%s\"", names[i]));
    }
}

static void children_get_tutti_even_if_they_reset_the_library_path(void **state) {
    make_wheel("libnccl.so.2");
    assert_swapped("env -C / LD_LIBRARY_PATH=\"$PWD/wheel/lib\" timeout 100 \"$PWD/opener\" libnccl.so.2");
    assert_swapped("tutti run -n 1 -- ./opener wheel/lib/module.so");
}

/* Only the opener's own RUNPATH leads to these files, so dlopen must still see who calls it. */
static void plugins_and_other_libraries_load_as_before(void **state) {
    static const char *const names[] = {"libnccl-net.so", "librccl-net-ib.so", "libnccl.so.old"};
    if (SANITIZED) /* whose own dlopen hides the caller */
        setenv("LD_LIBRARY_PATH", scratch_path("wheel/lib"), 1);
    for (size_t i = 0; i < TUTTI_LENGTH(names); i++) {
        make_wheel(names[i]);
        assert_version(run_preloading("", format_text("tutti exec ./opener %s", names[i])), OTHER_VERSION);
    }
    assert_contains(run_preloading("", "tutti exec ./opener absent.so").out, "absent.so: cannot open");
}

static void the_frameworks_variables_name_the_drop_in(void **state) {
    setenv("VLLM_NCCL_SO_PATH", "/opt/other/libnccl.so.2", 1);
    setenv("LD_LIBRARY_PATH", "", 1);
    assert_string_equal(
        run_preloading("", "tutti exec printenv VLLM_NCCL_SO_PATH SGLANG_NCCL_SO_PATH LD_LIBRARY_PATH").out,
        format_text("%1$s/librccl.so.1\n%1$s/librccl.so.1\n%1$s\n", FOLDER));
    setenv("LD_LIBRARY_PATH", "/one:/two", 1);
    assert_string_equal(run_preloading("", "tutti exec printenv LD_LIBRARY_PATH").out,
                        format_text("%s:/one:/two\n", FOLDER));
}

static void other_preloads_stay_first_and_another_nccl_goes(void **state) {
    make_wheel("libnccl.so.2");
    const char *preloads = "libm.so.6:wheel/lib/libnccl.so.2 libdl.so.2";
    assert_version(run_preloading(preloads, "tutti exec ./opener wheel/lib/module.so"), NCCL_VERSION_CODE);
    const char *list = run_preloading(preloads, "tutti exec tutti exec printenv LD_PRELOAD").out;
    assert_contains(list, "libm.so.6:libdl.so.2:");
    assert_int_equal(count_occurrences(list, "libtutti-r"), 2);
}

static void the_installation_may_have_a_space_in_its_path(void **state) {
    make_wheel("librccl.so.1");
    assert_succeeded(
        run_with_tutti("mkdir -p 'a b/bin' 'a b/lib/tutti' && cp '%s' 'a b/bin' && cp -a '%s' 'a b/lib/tutti' "
                       "&& cc client.c wheel/lib/librccl.so.1 -Wl,--disable-new-dtags,-rpath,wheel/lib",
                       built_path("bin/tutti"), FOLDER));
    assert_version(run_preloading("", "'a b/bin/tutti' exec ./a.out"), NCCL_VERSION_CODE);
    struct outcome outcome = run_with_tutti("mv 'a b' a:b && a:b/bin/tutti exec ./a.out");
    assert_status(outcome, 1);
    assert_contains(outcome.err, "the loader takes no path with ':'");
}

static void the_command_gets_its_arguments_and_gives_its_status(void **state) {
    assert_string_equal(run_preloading("", "tutti exec printf '[%s]' -h 'a b' -- ''").out, "[-h][a b][--][]");
    assert_status(run_preloading("", "tutti exec -- false"), 1);
    struct outcome outcome = run_with_tutti("tutti exec -- ./absent");
    assert_status(outcome, 127);
    assert_contains(outcome.err, "cannot run ./absent: No such file");
    static const struct misuse cases[] = {{"", "the command to run is missing"},
                                          {"--", "the command to run is missing"},
                                          {"-x true", "unknown option -x"}};
    assert_usage_errors("exec", cases, TUTTI_LENGTH(cases));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(each_way_of_loading_reaches_tutti),
        TEST(children_get_tutti_even_if_they_reset_the_library_path),
        TEST(plugins_and_other_libraries_load_as_before),
        TEST(the_frameworks_variables_name_the_drop_in),
        TEST(other_preloads_stay_first_and_another_nccl_goes),
        TEST(the_installation_may_have_a_space_in_its_path),
        TEST(the_command_gets_its_arguments_and_gives_its_status),
    };
    return RUN_TESTS(tests, argc, argv);
}
