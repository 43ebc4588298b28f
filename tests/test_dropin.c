/* librccl.so.1. No RCCL can be had without ROCm, so a stand-in of that name is what programs are linked against. */
#include "tests/support/harness.h"

#include <stdlib.h>
#include <string.h>

#define FOLDER built_path("lib/tutti/rccl")

static const char program[] =
    "#include <rccl/rccl.h>\n"
    "#include <cstdio>\n"
    "int main() {\n"
    "    ncclComm_t comms[2];\n"
    "    int values[2] = {20, 22};\n"
    "    std::unordered_map<std::string, std::string> dump;\n"
    "    if (ncclCommInitAll(comms, 2, nullptr) || ncclGroupStart())\n"
    "        return 1;\n"
    "    for (int i = 0; i < 2; i++)\n"
    "        ncclAllReduce(&values[i], &values[i], 1, ncclInt32, ncclSum, comms[i], nullptr);\n"
    "    if (ncclGroupEnd() || ncclCommDump(comms[0], dump))\n"
    "        return 1;\n"
    "    std::printf(\"sum %d %s\", values[1], dump[\"tutti\"].c_str());\n"
    "    return ncclCommDestroy(comms[0]) || ncclCommDestroy(comms[1]);\n"
    "}\n";

static void a_program_linked_against_another_rccl_runs_on_tutti(void **state) {
    write_file(scratch_path("program.cc"), program);
    write_file(scratch_path("other.cc"),
               "#include <string>\n#include <unordered_map>\n"
               "#define IDLE(name) extern \"C\" int nccl##name() { return 0; }\n"
               "IDLE(CommInitAll) IDLE(GroupStart) IDLE(AllReduce) IDLE(GroupEnd) IDLE(CommDestroy)\n"
               "int ncclCommDump(struct ncclComm *, std::unordered_map<std::string, std::string> &) { return 0; }\n");
    assert_succeeded(
        run_shell("cd && c++ -shared -fPIC other.cc -Wl,-soname,librccl.so.1 -o librccl.so.1 && c++ " SANITIZER_FLAG
                  " program.cc -I'%s' librccl.so.1 -Wl,--enable-new-dtags,-rpath,\"$HOME\" -o program",
                  built_path("include")));
    assert_string_equal(run_shell("~/program").out, "sum 22 ");
    struct outcome outcome =
        run_shell("LD_LIBRARY_PATH='%s' NCCL_DEBUG=INFO NCCL_SHM_DISABLE=1 NCCL_NET_PLUGIN=socket ~/program", FOLDER);
    assert_succeeded(outcome);
    assert_contains(outcome.out, "sum 42 {\"rank\": 0");
    assert_contains(outcome.out, "AllReduce");
    assert_contains(outcome.err, "Tutti 0.");
    assert_contains(outcome.err, format_text("uses the network Socket (%s/", FOLDER));
    if (!SANITIZED) /* whose runtime must be loaded first */
        assert_contains(run_shell("LD_PRELOAD='%s/librccl.so.1' ~/program", FOLDER).out, "sum 42 ");
}

static void it_is_nccl_too_and_is_loaded_once_under_both_names(void **state) {
    write_file(scratch_path("both.c"), "#include <dlfcn.h>\n"
                                       "int main(void) {\n"
                                       "    void *nccl = dlopen(\"libnccl.so.2\", RTLD_NOW);\n"
                                       "    return !nccl || nccl != dlopen(\"librccl.so.1\", RTLD_NOW);\n"
                                       "}\n");
    assert_succeeded(run_shell("cd && cc " SANITIZER_FLAG " both.c -ldl && LD_LIBRARY_PATH='%s' ./a.out", FOLDER));
}

/* rccl-tests does both of these things when it is built without the device API. */
static void cxx_may_fill_in_requirements_and_declare_the_device_api_anew(void **state) {
    write_file(scratch_path("program.cc"),
               "#include <nccl_device.h>\n"
               "extern \"C\" ncclResult_t ncclDevCommDestroy(ncclDevComm) __attribute__((weak));\n"
               "int main() {\n"
               "    ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;\n"
               "    needs.lsaBarrierCount = 1;\n"
               "    ncclComm_t comm;\n"
               "    return ncclCommInitAll(&comm, 1, nullptr) || ncclDevCommCreate(comm, &needs, nullptr) != "
               "ncclInvalidUsage || ncclCommDestroy(comm);\n"
               "}\n");
    assert_succeeded(run_shell("cd && c++ " SANITIZER_FLAG
                               " program.cc -I'%s' -L'%s' -lrccl && LD_LIBRARY_PATH='%s' ./a.out",
                               built_path("include"), FOLDER, FOLDER));
}

static void cmake_finds_it_as_rccl(void **state) {
    if (run_shell("command -v cmake").status)
        skip();
    write_file(scratch_path("program.cc"), program);
    write_file(scratch_path("CMakeLists.txt"), "cmake_minimum_required(VERSION 3.13)\nproject(user CXX)\n"
                                               "find_package(rccl 2.20 REQUIRED)\nfind_package(rccl REQUIRED)\n"
                                               "add_executable(program program.cc)\n"
                                               "target_link_libraries(program roc::rccl rccl)\n");
    assert_succeeded(run_shell(
        "cd && CXXFLAGS=" SANITIZER_FLAG " cmake -B built -DCMAKE_PREFIX_PATH='%s' && cmake --build built", FOLDER));
    assert_contains(run_shell("~/built/program").out, "sum 42 ");
}

/* What PyTorch and XLA import is among these. A line may be added to the file, and none changed. */
static void the_abi_is_the_recorded_one(void **state) {
    if (run_shell("command -v clang-22").status)
        skip();
    struct outcome outcome =
        run_shell("python3 tools/testing/abi.py '%s' >~/abi && diff tests/abi.txt ~/abi", built_path(""));
    assert_succeeded(outcome);
    const char *abi = read_file(scratch_path("abi"));
    assert_lacks(abi, "symbol tutti_");
    assert_contains(abi, "soname librccl.so.1\n");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_program_linked_against_another_rccl_runs_on_tutti),
        TEST(it_is_nccl_too_and_is_loaded_once_under_both_names),
        TEST(cxx_may_fill_in_requirements_and_declare_the_device_api_anew),
        TEST(cmake_finds_it_as_rccl),
        TEST(the_abi_is_the_recorded_one),
    };
    return RUN_TESTS(tests, argc, argv);
}
