/* What `scons install` gives, used from outside the checkout. Commands find the prefix in $PREFIX. */
#include "tests/support/harness.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>

#define OVER_THE_NETWORK "NCCL_SHM_DISABLE=1 NCCL_P2P_DISABLE=1 NCCL_DEBUG=INFO"
#define WITH_HIP "-D__HIP_PLATFORM_AMD__"
/* Runs in the folder that holds the user's program. */
#define in_project(format, ...) run_shell("cd \"$HOME/my project\" && " format, ##__VA_ARGS__)

static void use_prefix(const char *name) {
    char *home = realpath(scratch_path(""), NULL);
    assert_non_null(home);
    setenv("PREFIX", format_text("%s/%s", home, name), 1);
    setenv("PKG_CONFIG_PATH", format_text("%s/%s/lib/pkgconfig", home, name), 1);
    free(home);
}

static void move_prefix(const char *name) {
    assert_succeeded(run_shell("mv \"$PREFIX\" \"$HOME/%s\"", name));
    use_prefix(name);
}

/* Installs from a copy of the checkout, and removes the copy. The objects are copied along to save compiling them. */
static void install(const char *name) {
    use_prefix(name);
    setenv("OUT", built_path(""), 1);
    assert_succeeded(run_shell("set -e\n"
                               "copy=\"$HOME/check out\" out=$(realpath --relative-base=. \"$OUT\")\n"
                               "mkdir \"$copy\" \"$HOME/my project\"\n"
                               "cp docs/examples/all_reduce.c \"$HOME/my project\"\n"
                               "cp docs/examples/all_reduce.c \"$HOME/my project/all_reduce.cc\"\n"
                               "tar -c --exclude=./build --exclude=./.git . | tar -x -C \"$copy\"\n"
                               "case $out in\n"
                               "/*) out=build ;;\n"
                               "*) cp -a --parents \"$out/objects\" \"$out\"/signatures* \"$copy\" ;;\n"
                               "esac\n"
                               "scons -C \"$copy\" install \"out=$out\" \"prefix=$PREFIX\" %s\n"
                               "rm -r \"$copy\"",
                               read_file(built_path("tests/options.txt"))));
}

static void compile_with_pkg_config(const char *command) {
    assert_succeeded(in_project("flags=$(pkg-config --cflags --libs tutti) && eval \"%s $flags\"", command));
}

/* Runs a build of the example on 2 ranks, and gives all that it printed. */
static const char *run_checked(const char *settings, const char *program) {
    struct outcome outcome = in_project("%s \"$PREFIX/bin/tutti\" run -n 2 -- %s", settings, program);
    assert_succeeded(outcome);
    assert_contains(outcome.out, "rank 1 of 2: summed 1048576 floats, 0 wrong");
    return format_text("%s%s", outcome.out, outcome.err);
}

static void assert_loads_installed_plugin(const char *program) {
    const char *log = run_checked(OVER_THE_NETWORK " NCCL_NET_PLUGIN=socket", program);
    assert_contains(log, format_text("uses the network Socket (%s/", getenv("PREFIX")));
    assert_contains(log, "/lib/tutti/librccl-net-socket.so)");
}

static void assert_static_and_working(const char *program) {
    assert_contains(in_project("LC_ALL=C readelf -d %s", program).out, "no dynamic section");
    run_checked("", program);
    assert_contains(run_checked(OVER_THE_NETWORK, program), "uses the network Socket (built in)");
}

static void skip_without(const char *probe) {
    if (run_shell("%s", probe).status != 0)
        skip();
}

/* The project is the manual's, with more lines added. */
static struct outcome configure_with_cmake(const char *more) {
    char *manual = strstr(read_file("docs/building.md"), "```cmake\n");
    assert_non_null(manual);
    manual += strlen("```cmake\n");
    write_file(scratch_path("my project/CMakeLists.txt"),
               format_text("%.*s%s\n", (int)strcspn(manual, "`"), manual, more));
    return in_project("cmake -S . -B built \"-DCMAKE_PREFIX_PATH=$PREFIX\"");
}

static void installs_these_files_under_any_name(void **state) {
    install("it's a $dollar #1 \"pr\xc3\xa9"
            "fix\"");
    assert_string_equal(
        run_shell("cd \"$PREFIX\" && find . ! -type d ! -name '*-ib.*' ! -name '*-ofi.*' | LC_ALL=C sort").out,
        "./bin/tutti\n"
        "./include/nccl.h\n"
        "./include/nccl_device.h\n"
        "./include/rccl/rccl.h\n"
        "./include/tutti.h\n"
        "./include/tutti/ipc_socket.h\n"
        "./include/tutti/net.h\n"
        "./lib/cmake/tutti/tutti-config-version.cmake\n"
        "./lib/cmake/tutti/tutti-config.cmake\n"
        "./lib/libtutti-host.a\n"
        "./lib/libtutti.a\n"
        "./lib/pkgconfig/tutti-host.pc\n"
        "./lib/pkgconfig/tutti-net-socket.pc\n"
        "./lib/pkgconfig/tutti.pc\n"
        "./lib/tutti/libnccl-net-socket.so\n"
        "./lib/tutti/librccl-net-socket.so\n"
        "./lib/tutti/rccl/cmake/rccl-config-version.cmake\n"
        "./lib/tutti/rccl/cmake/rccl-config.cmake\n"
        "./lib/tutti/rccl/libnccl.so\n"
        "./lib/tutti/rccl/libnccl.so.2\n"
        "./lib/tutti/rccl/librccl.so\n"
        "./lib/tutti/rccl/librccl.so.1\n"
        "./lib/tutti/rccl/libtutti-rccl.so\n"
        "./lib/tutti/rccl/libtutti-redirect.so\n");
    assert_string_equal(run_shell("readlink \"$PREFIX/lib/tutti/rccl/librccl.so\"").out, "librccl.so.1\n");
    assert_string_equal(run_shell("ls \"$PREFIX/lib/tutti\"").out, run_shell("ls \"$OUT/lib/tutti\"").out);
    assert_contains(run_shell("\"$PREFIX/bin/tutti\" info").out, TUTTI_VERSION);
}

static void plugin_is_found_after_staging_and_after_a_move(void **state) {
    setenv("DESTDIR", scratch_path("staging area"), 1);
    install("first prefix");
    assert_status(run_shell("test -e \"$PREFIX\""), 1);
    assert_string_equal(run_shell("grep -rl 'staging area' \"$DESTDIR\"").out, "");
    assert_succeeded(run_shell("mv \"$DESTDIR$PREFIX\" \"$PREFIX\""));
    assert_string_equal(run_shell("find \"$DESTDIR\" ! -type d").out, "");
    unsetenv("DESTDIR");
    compile_with_pkg_config("cc all_reduce.c -o all_reduce");
    assert_loads_installed_plugin("./all_reduce");

    assert_succeeded(in_project("mv all_reduce \"$PREFIX/bin\""));
    move_prefix("second prefix");
    assert_loads_installed_plugin("\"$PREFIX/bin/all_reduce\"");
}

static void pkg_config_links_c_and_cxx_and_static_programs(void **state) {
    install("plain");
    assert_string_equal(run_shell("pkg-config --modversion tutti").out, TUTTI_VERSION "\n");
    assert_succeeded(in_project("cc all_reduce.c $(pkg-config --cflags --libs tutti) -o c"));
    run_checked("", "./c");

    move_prefix("moved prefix");
    compile_with_pkg_config("c++ all_reduce.cc -o cxx");
    run_checked("", "./cxx");
    compile_with_pkg_config("cc -static all_reduce.c -o static");
    assert_static_and_working("./static");

    /* Only PIC goes into a shared library. */
    compile_with_pkg_config("cc -shared -fPIC -Wl,-z,text,-z,defs all_reduce.c -o libexample.so");
}

static void the_host_archive_is_small_and_refuses_gpu_buffers(void **state) {
    const char *with_host_archive = "$(pkg-config --cflags --libs tutti-host)";
    install("plain");
    assert_succeeded(in_project("cc -O2 -s all_reduce.c %s -o small", with_host_archive));
    assert_in_range(strtol(in_project("stat -c %%s small").out, NULL, 10), 1, 700 * 1000 - 1);
    run_checked("", "./small");
    assert_loads_installed_plugin("./small");
    struct outcome outcome = in_project("TUTTI_GPU=hip ./small");
    assert_status(outcome, 1);
    assert_contains(outcome.err, "TUTTI_GPU asks for a GPU, but this program is linked with libtutti-host.a");

    const char *simulator = built_path("tests/sim/hip6");
    skip_without(format_text("test -e '%s/libamdhip64.so.6'", simulator));
    assert_succeeded(run_shell("cc tests/fixtures/host_archive_user.c %s '%s/libamdhip64.so.6' \"-Wl,-rpath,$(realpath "
                               "'%s')\" -o \"$HOME/user\"",
                               with_host_archive, simulator, simulator));
    outcome = run_shell("TUTTI_GPU=auto \"$HOME/user\"");
    assert_succeeded(outcome);
    assert_contains(outcome.out, "pinned: 0, and 7 arrived\n");
    assert_contains(outcome.out, "device: 4, ");
    assert_contains(outcome.out,
                    "ncclAllReduce: recvbuff is GPU memory, but this program is linked with libtutti-host.a");
    assert_contains(outcome.out, "stream: 4, ");
    assert_contains(outcome.out, "the stream is not null, but");
    assert_contains(outcome.out, "afterwards: 0\n");
}

static void cmake_links_c_and_cxx_and_static_programs(void **state) {
    skip_without("command -v cmake");
    install("first prefix");
    move_prefix("second prefix");
    assert_succeeded(configure_with_cmake("enable_language(CXX)\n"
                                          "find_package(tutti " TUTTI_VERSION " EXACT REQUIRED)\n"
                                          "add_executable(host all_reduce.c)\n"
                                          "target_link_libraries(host tutti::tutti-host)\n"
                                          "link_libraries(tutti::tutti)\n"
                                          "add_executable(cxx all_reduce.cc)\n"
                                          "target_link_libraries(cxx tutti::net-socket)\n"
                                          "add_executable(static all_reduce.c)\n"
                                          "target_link_options(static PRIVATE -static)"));
    assert_succeeded(in_project("cmake --build built"));
    run_checked("", "built/all_reduce");
    run_checked("", "built/cxx");
    assert_contains(run_checked("NCCL_DEBUG=INFO", "built/host"), "libtutti-host.a");
    assert_contains(in_project("ldd built/cxx").out, "second prefix/lib/tutti/librccl-net-socket.so");
    assert_static_and_working("built/static");

    assert_succeeded(configure_with_cmake("find_package(tutti 0.0...99 REQUIRED)"));
    static const char *const unmet[] = {"0.0.1", "99", ("0.0...<" TUTTI_VERSION)};
    for (size_t i = 0; i < sizeof unmet / sizeof *unmet; i++) {
        struct outcome refused = configure_with_cmake(format_text("find_package(tutti %s REQUIRED)", unmet[i]));
        assert_status(refused, 1);
        assert_contains(refused.err, "version: " TUTTI_VERSION);
    }
}

/* Compiles each public header between two pieces of text, and gives the files that the last one brought in. */
static const char *compile_headers(const char *before, const char *after) {
    static const char *const headers[] = {"tutti/ipc_socket.h", "tutti/net.h", "rccl/rccl.h", "nccl.h", "tutti.h"};
    static const char *const compilers[] = {"cc -x c -std=c11", "c++ -x c++ -std=c++11"};
    struct outcome outcome;
    for (size_t header = 0; header < sizeof headers / sizeof *headers; header++) {
        write_file(scratch_path("user"), format_text("%s\n#include <%s>\n%s\n", before, headers[header], after));
        for (size_t language = 0; language < sizeof compilers / sizeof *compilers; language++) {
            outcome = run_shell("%s -Wall -Wextra -Wpedantic -Werror -fsyntax-only -H -I'%s' \"$HOME/user\"",
                                compilers[language], built_path("include"));
            assert_succeeded(outcome);
        }
    }
    return outcome.err;
}

static void headers_compile_without_hip(void **state) {
    const char *included = compile_headers("", "ncclConfig_t config = NCCL_CONFIG_INITIALIZER;");
    assert_contains(included, "rccl/rccl.h");
    assert_lacks(included, "/hip/");
}

static void programs_build_with_hip_headers(void **state) {
    skip_without("command -v cmake && cc -E -x c -include hip/hip_version.h /dev/null");
    const char *platform = "#define __HIP_PLATFORM_AMD__", *use = "hipError_t error = hipSuccess;";
    const char *hip = format_text("%s\n#include <hip/hip_runtime_api.h>", platform);
    compile_headers(platform, use);
    compile_headers(hip, use);
    compile_headers("", format_text("%s\n%s", hip, use));

    install("prefix");
    compile_with_pkg_config("cc " WITH_HIP " all_reduce.c -o c");
    compile_with_pkg_config("c++ " WITH_HIP " all_reduce.cc -o cxx");
    assert_succeeded(configure_with_cmake("enable_language(CXX)\n"
                                          "add_definitions(" WITH_HIP ")\n"
                                          "add_executable(cxx all_reduce.cc)\n"
                                          "target_link_libraries(cxx tutti::tutti)"));
    assert_succeeded(in_project("cmake --build built"));
    static const char *const programs[] = {"./c", "./cxx", "built/all_reduce", "built/cxx"};
    for (size_t i = 0; i < sizeof programs / sizeof *programs; i++)
        run_checked("", programs[i]);
}

/* The lines of a tool's output on a file that pass a filter. */
static const char *inspect(const char *tool, const char *file, const char *filter) {
    struct outcome outcome =
        run_shell("%s '%s' >\"$HOME/listing\" && { %s <\"$HOME/listing\" || [ $? = 1 ]; }", tool, file, filter);
    assert_succeeded(outcome);
    return outcome.out;
}

static const char *foreign_symbols(const char *file) {
    return inspect("nm -A -g --defined-only", file, "grep -vE ' (nccl|pnccl|tutti)[^ ]*$'");
}

static const char *constructors(const char *file) {
    return inspect("readelf -SW", file, "grep -E '\\.((pre)?init_array|ctors)'");
}

static const char *calls_that_take_over(const char *file) {
    return inspect("nm -A -u", file,
                   "grep -E ' (_?exit|_Exit|quick_exit|abort|__assert_fail|v?errx?|raise|(__sysv_|bsd_)?signal|"
                   "sigaction|setrlimit(64)?)(@.*)?$'");
}

static void library_is_a_good_guest(void **state) {
    const char *archive = built_path("lib/libtutti.a");
    glob_t plugins;
    assert_string_equal(foreign_symbols(archive), "");
    assert_string_equal(constructors(archive), "");
    assert_string_equal(calls_that_take_over(archive), "");
    assert_int_equal(glob(built_path("lib/tutti/*.so"), 0, NULL, &plugins), 0);
    for (char **plugin = plugins.gl_pathv; *plugin; plugin++) {
        /* That one puts back the handlers that libfabric replaces. */
        if (!strstr(*plugin, "-ofi.so"))
            assert_string_equal(calls_that_take_over(*plugin), "");
        assert_string_equal(inspect("nm -D --defined-only", *plugin, "sed 's/.* //; s/ncclNetPlugin_//'"),
                            format_text("v10\nv11\nv12\nv8\nv9\ntuttiNetCloseEndsRequests\n%stuttiNetIsOwnPlugin\n",
                                        strstr(*plugin, "-socket.so") ? "tuttiNetFindSocket\n" : ""));
        assert_contains(inspect("readelf -d", *plugin, "grep FLAGS"), "NODELETE");
    }
    globfree(&plugins);
}

static void bad_guest_is_noticed(void **state) {
    write_file(scratch_path("rude.c"), "#include <signal.h>\n#include <stdlib.h>\n"
                                       "__attribute__((constructor)) void rude(void) { signal(SIGINT, exit); }\n");
    assert_succeeded(run_shell("cd && cc -std=c11 -c rude.c && ar rc rude.a rude.o"));
    const char *archive = scratch_path("rude.a");
    assert_contains(foreign_symbols(archive), " T rude\n");
    assert_contains(constructors(archive), ".init_array");
    assert_contains(calls_that_take_over(archive), "exit\n");
    assert_contains(calls_that_take_over(archive), "signal\n");
}

static void every_declared_function_is_defined_with_its_twin(void **state) {
    const char *symbols = inspect("nm -g --defined-only", built_path("lib/libtutti.a"), "cat");
    const char *host_symbols = inspect("nm -g --defined-only", built_path("lib/libtutti-host.a"), "cat");
    const char *declarations = inspect("cc -E -P", built_path("include/tutti.h"), "cat");
    char *names = run_shell("grep -oE '\\b(nccl|tutti)[A-Z]\\w*\\(' \"$HOME/listing\"").out;
    assert_contains(names, "ncclGetLastError(");
    assert_contains(names, "tuttiCommInitFromEnv(");
    for (char *rest, *name = strtok_r(names, "(\n", &rest); name; name = strtok_r(NULL, "(\n", &rest)) {
        assert_contains(host_symbols, format_text(" %s\n", name));
        if (strncmp(name, "tutti", strlen("tutti")) == 0) {
            assert_contains(symbols, format_text(" T %s\n", name));
            continue;
        }
        assert_contains(declarations, format_text("__typeof__(%s) p%s;", name, name));
        assert_contains(symbols, format_text(" W %s\n", name));
        assert_contains(symbols, format_text(" T p%s\n", name));
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest for_any_build[] = {
        TEST(plugin_is_found_after_staging_and_after_a_move),
    };
    /* A sanitizer adds symbols and constructors, and cannot be linked statically. */
    const struct CMUnitTest for_plain_builds[] = {
        TEST(installs_these_files_under_any_name),
        TEST(pkg_config_links_c_and_cxx_and_static_programs),
        TEST(the_host_archive_is_small_and_refuses_gpu_buffers),
        TEST(cmake_links_c_and_cxx_and_static_programs),
        TEST(headers_compile_without_hip),
        TEST(programs_build_with_hip_headers),
        TEST(library_is_a_good_guest),
        TEST(bad_guest_is_noticed),
        TEST(every_declared_function_is_defined_with_its_twin),
    };
    int failures = RUN_TESTS(for_any_build, argc, argv);
    return SANITIZED ? failures : failures + RUN_TESTS(for_plain_builds, argc, argv);
}
