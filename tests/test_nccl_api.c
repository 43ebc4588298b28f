/* The API as NCCL 2.32.3 has it, as older headers had it, and the parts of it that Tutti does not support. */
#include "core/comm/comm.h"
#include "tests/support/job.h"
#include "tests/support/trial.h"

#include <nccl_device.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define NCCL "build/nccl" /* where tools/setup puts it */

static const char *compare_with_nccl(const char *subject) {
    if (access(NCCL "/include/nccl.h", R_OK) || run_shell("command -v clang-22").status)
        skip();
    struct outcome outcome = run_shell("python3 tools/testing/compare_nccl.py %s '%s' " NCCL, subject, built_path(""));
    assert_succeeded(outcome);
    return outcome.out;
}

static void layouts_constants_and_prototypes_are_nccls(void **state) {
    assert_string_equal(compare_with_nccl("headers"), "compared 117 declarations and 20 macros\n");
}

/* A missing symbol would bind to the real library, which would then be handed Tutti's communicator. */
static void the_drop_in_has_every_function_of_nccl(void **state) {
    assert_string_equal(compare_with_nccl("symbols"), "compared 193 symbols\n");
}

/* Returns a copy that ends where memory does, so that a longer access faults. */
static void *copy_to_edge(const void *bytes, size_t size) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_int_equal(mprotect(pages + page, page, PROT_NONE), 0);
    return memcpy(pages + page - size, bytes, size);
}

/* The first is the struct of Tutti's last release. The second ends in padding, where later versions have a field. */
static void init_with_older_configs(struct rank *self) {
    static const struct {
        size_t size;
        unsigned version;
        int rma_contexts, rma_signals;
    } headers[] = {{72, 22707, 1, 1}, {96, 23004, 2, 1}, {120, 22707, 1, 1}, {120, NCCL_VERSION_CODE, 2, 3}};
    for (size_t i = 0; i < TUTTI_LENGTH(headers); i++) {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        ncclComm_t child;
        config.size = headers[i].size;
        config.version = headers[i].version;
        config.commName = "older";
        config.numRmaCtx = 2;
        config.numRmaSig = 3;
        config.graphStreamOrdering = headers[i].rma_signals == 3 ? 1 : -5;
        assert_ok(ncclCommSplit(self->comm, 0, 0, &child, copy_to_edge(&config, config.size)));
        assert_string_equal(child->options.comm_name, "older");
        assert_int_equal(child->options.rma_contexts, headers[i].rma_contexts);
        assert_int_equal(child->options.rma_signals, headers[i].rma_signals);
        assert_comm_works(child);
        assert_ok(ncclCommDestroy(child));
    }
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.graphUsageMode = 3;
    assert_error(ncclCommSplit(self->comm, 0, 0, &(ncclComm_t){0}, &config), ncclInvalidArgument,
                 "graphUsageMode is 3, but must be from 0 to 2");
}

static void a_config_is_read_as_far_as_its_header_had_fields(void **state) {
    run_ranks(1, init_with_older_configs);
}

/* The program has its own copy of what it needs from the last release's header, in C++, where the tags are mangled. */
static void a_program_built_against_the_last_release_runs(void **state) {
    write_file(
        scratch_path("old.cc"),
        "#include <climits>\n#include <cstdio>\n"
        "enum { U = INT_MIN };\n"
        "struct ncclUniqueId { char internal[128]; };\n"
        "struct ncclConfig_v22700 { unsigned long size = 72; unsigned magic = 0xcafebeef, version = 22707;\n"
        "    int blocking = U, cga = U, minCTAs = U, maxCTAs = U; const char *net = nullptr;\n"
        "    int splitShare = U, traffic = U; const char *name = nullptr; int last[4] = {U, U, U, U}; };\n"
        "extern \"C\" {\n"
        "int ncclGetUniqueId(ncclUniqueId *);\n"
        "int ncclCommInitRankConfig(struct ncclComm **, int, ncclUniqueId, int, ncclConfig_v22700 *);\n"
        "int ncclCommWindowRegister(ncclComm *, void *, unsigned long, struct ncclWindow **, int);\n"
        "int ncclCommWindowDeregister(ncclComm *, ncclWindow *);\n"
        "int ncclAllGather(const void *, void *, unsigned long, int, ncclComm *, struct ihipStream_t *);\n"
        "int ncclCommDestroy(ncclComm *);\n"
        "}\n"
        "int main() {\n"
        "    struct { ncclConfig_v22700 config; int after[4] = {-9, -9, -9, -9}; } old;\n"
        "    ncclUniqueId id; ncclComm *comm; ncclWindow *window; int ints[2] = {42, 0};\n"
        "    return ncclGetUniqueId(&id) || ncclCommInitRankConfig(&comm, 1, id, 0, &old.config) ||\n"
        "        ncclCommWindowRegister(comm, ints, sizeof ints, &window, 1) ||\n"
        "        ncclAllGather(ints, ints + 1, 1, 2, comm, nullptr) || ncclCommWindowDeregister(comm, window) ||\n"
        "        ncclCommDestroy(comm) || std::printf(\"%d\", ints[1]) < 0;\n"
        "}\n");
    const char *folder = built_path("lib/tutti/rccl");
    struct outcome outcome = run_shell(
        "cd && c++ " SANITIZER_FLAG " old.cc '%s/librccl.so.1' -o old && LD_LIBRARY_PATH='%s' ./old", folder, folder);
    assert_succeeded(outcome);
    assert_string_equal(outcome.out, "42");
}

static void query_properties(struct rank *self) {
    const ncclCommProperties_t blank = NCCL_COMM_PROPERTIES_INITIALIZER;
    ncclCommProperties_t properties;
    uint64_t hashes[4];
    memset(&properties, 1, sizeof properties);
    assert_error(ncclCommQueryProperties(self->comm, &properties), ncclInvalidUsage,
                 "NCCL_COMM_PROPERTIES_INITIALIZER");
    memcpy(&properties, &blank, offsetof(ncclCommProperties_t, rank));
    assert_ok(ncclCommQueryProperties(self->comm, &properties));
    assert_true(properties.rank == self->rank && properties.nRanks == 4 && properties.cudaDev == -1);
    assert_true(properties.nLsaTeams == 2 && properties.hostRmaSupport);
    assert_false(properties.deviceApiSupport || properties.multimemSupport || properties.ginType ||
                 properties.railedGinType || properties.ginSupport[NCCL_GIN_TYPE_PROXY] || properties.cftSupport);
    assert_ok(ncclAllGather(&properties.commHash, hashes, 1, ncclUint64, self->comm, NULL));
    assert_true(hashes[0] && hashes[0] == hashes[1] && hashes[0] == hashes[3]);

    properties = blank;
    properties.size = offsetof(ncclCommProperties_t, commHash); /* as in NCCL 2.30 */
    ncclCommProperties_t *shorter = copy_to_edge(&properties, properties.size);
    assert_ok(ncclCommQueryProperties(self->comm, shorter));
    assert_int_equal(shorter->nLsaTeams, 2);
    assert_error(ncclCommQueryProperties(self->comm, NULL), ncclInvalidArgument, "props is null");
}

static void the_properties_say_what_is_supported(void **state) {
    run_ranks(4, query_properties, .before = enter_node_of_two);
}

#define assert_refuses(name, ...) assert_error(name(__VA_ARGS__), ncclInvalidUsage, #name " is not supported: ")

static void probe_the_device_api(struct rank *self) {
    const ncclTeam_t team = ncclTeamCft(self->comm, NCCL_CFT_TEAM_FLAT);
    ncclWindow_t window;
    int ints[2];
    void *addresses[] = {ints, ints};
    assert_true(team.nRanks == 1 && team.rank == 0 && team.stride == 1);
    assert_int_equal(ncclTeamCftMultimem(self->comm).nRanks, 1);
    assert_int_equal(ncclTeamCftMultimem(NULL).nRanks, 0);
    assert_int_equal(ncclLLA2ACalcSlots(3, 9), 6);
    assert_ok(ncclCommWindowRegister(self->comm, ints, sizeof ints, &window, NCCL_WIN_COLL_SYMMETRIC));
    assert_ok(ncclGetLsaMultimemDevicePointer(window, 0, &addresses[0]));
    assert_ok(ncclGetMultimemDevicePointer(window, 0, (ncclMultimemHandle_t){ints}, &addresses[1]));
    assert_true(!addresses[0] && !addresses[1]);
    assert_error(ncclGetLsaMultimemDevicePointer(NULL, 0, addresses), ncclInvalidArgument, "window is null");
    assert_refuses(ncclGetMultimemDeviceLeInfo, window, 0, NULL, NULL);
    assert_refuses(ncclGetCftDeviceLeInfo, window, 0, 0, team, NULL, NULL);
    assert_refuses(ncclGetPeerDeviceLeInfo, window, 0, 0, NULL, NULL);
    assert_refuses(ncclDevCommCreate, self->comm, NULL, NULL);
    assert_refuses(ncclDevCommDestroy, self->comm, NULL);
    assert_refuses(ncclLsaBarrierCreateRequirement, team, 1, NULL, NULL);
    assert_refuses(ncclGinBarrierCreateRequirement, self->comm, team, 1, NULL, NULL);
    assert_refuses(ncclLLA2ACreateRequirement, 1, 1, NULL, NULL);
    assert_refuses(ncclGinOutboxCreateRequirement, 1, 1, NULL, NULL);
    assert_refuses(ncclGinInboxA2ACreateRequirement, team, 1, 1, NULL, NULL);
    assert_ok(ncclCommWindowDeregister(self->comm, window));
    assert_comm_works(self->comm);
}

static void the_device_api_refuses_and_does_no_harm(void **state) {
    run_ranks(2, probe_the_device_api);
}

static void encryption_is_never_promised(void **state) {
    ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    assert_ok(ncclSetEncryption(NULL));
    assert_ok(ncclSetEncryption(&config));
    config.psk = "a key of thirty-two bytes or more";
    config.mode = NCCL_ENCRYPTION_MODE_PSK;
    assert_error(ncclSetEncryption(&config), ncclInvalidUsage, "plain text");
    assert_lacks(ncclGetLastError(NULL), config.psk);
    config.mode = 2;
    assert_error(ncclSetEncryption(&config), ncclInvalidArgument, "mode 2");
    config.size = offsetof(ncclEncryptionConfig_t, mode);
    assert_error(ncclSetEncryption(&config), ncclInvalidArgument, "NCCL_ENCRYPTION_CONFIG_INITIALIZER");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(layouts_constants_and_prototypes_are_nccls),
        TEST(the_drop_in_has_every_function_of_nccl),
        TEST(a_config_is_read_as_far_as_its_header_had_fields),
        TEST(a_program_built_against_the_last_release_runs),
        TEST(the_properties_say_what_is_supported),
        TEST(the_device_api_refuses_and_does_no_harm),
        TEST(encryption_is_never_promised),
    };
    return RUN_TESTS(tests, argc, argv);
}
