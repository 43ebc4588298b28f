/* The manual's CMake project fetches Tutti from a git URL, and builds it. */
#include "tests/support/harness.h"

#include <stdlib.h>

/* Puts the checkout's files into a new repository, and the project beside it. */
static void publish(void) {
    assert_succeeded(run_shell("set -e\n"
                               "mkdir ~/repository ~/'my project'\n"
                               "cp docs/examples/all_reduce.c ~/'my project'\n"
                               "awk '/FetchContent/ { near = 1 } near && /^```$/ { exit } inside; "
                               "near && /^```cmake/ { inside = 1 }' docs/building.md >~/'my project/CMakeLists.txt'\n"
                               "tar -c --exclude=./build --exclude=./.git . | tar -x -C ~/repository\n"
                               "cd ~/repository && git init -b main && git add .\n"
                               "git -c user.name=test -c user.email=test@localhost commit -m Tutti"));
}

/* Compiling everything again would take a minute. The objects are up to date only in the same place below the sources,
 * and with the same options. */
static void build_with_these_objects(void) {
    assert_succeeded(run_shell(
        "set -e\n"
        "out=$(realpath --relative-base=. '%s') fetched=~/'my project/built/_deps/tutti-src'\n"
        "cp -a --parents \"$out/objects\" \"$out\"/signatures* \"$fetched\"\n"
        "ln -s \"$fetched/$out\" ~/out && cd ~/'my project'\n"
        "cmake -B built \"-DTUTTI_OUT=$fetched/$out\" \"-DTUTTI_OPTIONS=$(printf '%%s;' \"CC=${CC:-cc}\" %s)\"\n"
        "cmake --build built",
        built_path(""), read_file(built_path("tests/options.txt"))));
}

static void both_targets_link_and_find_the_plugins(void **state) {
    if (run_shell("command -v cmake && command -v git").status)
        skip();
    publish();
    assert_succeeded(run_shell("cd ~/'my project' && echo 'add_executable(host all_reduce.c)\n"
                               "target_link_libraries(host tutti::tutti-host)' >>CMakeLists.txt && "
                               "cmake -B built \"-DTUTTI_URL=file://$HOME/repository\""));
    build_with_these_objects();
    for (int host = 0; host < 2; host++) {
        struct outcome outcome = run_shell("cd ~/'my project/built' && NCCL_SHM_DISABLE=1 NCCL_DEBUG=INFO "
                                           "NCCL_NET_PLUGIN=socket ~/out/bin/tutti run -n 2 ./%s",
                                           host ? "host" : "all_reduce");
        assert_succeeded(outcome);
        assert_contains(outcome.out, "rank 1 of 2: summed 1048576 floats, 0 wrong");
        assert_contains(outcome.err, format_text("the network Socket (%s/", getenv("HOME")));
        check_contains(outcome.err, "libtutti-host.a", host, __FILE__, __LINE__);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {TEST(both_targets_link_and_find_the_plugins)};
    return RUN_TESTS(tests, argc, argv);
}
