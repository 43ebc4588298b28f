/* The GPU's machine code, the function table against the real HIP, and the programs that use a GPU. */
#include "core/gpu/runtime/calls.h"
#include "core/util/terms.h"
#include "kernels/hip/images.h"
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/gpu.h"

#include <dlfcn.h>
#include <elf.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_REGISTERS = 128, LOADS_AT_ONCE = 8, MOST_PROGRAM_BYTES = 4000 * 1000 };

static void save_image(const struct tutti_gpu_image *image, const char *path) {
    const Elf64_Ehdr *header = image->code;
    FILE *file = fopen(path, "w");
    assert_memory_equal(header->e_ident, ELFMAG, SELFMAG);
    assert_int_equal(fwrite(header, header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr), 1, file), 1);
    fclose(file);
}

static long read_note(const char *notes, const char *name) {
    const char *found = strstr(notes, name);
    return found ? strtol(found + strlen(name), NULL, 10) : -1;
}

/* Counts the places where just `loads` 128-bit loads are in flight at once, and then come 128-bit stores. */
static int count_bursts(const char *listing, int loads) {
    int bursts = 0, in_flight = 0;
    bool awaits_store = false;
    char *text = strdup(listing);
    for (char *rest, *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        in_flight += strstr(line, "global_load_dwordx4") || strstr(line, "global_load_b128");
        if (strstr(line, "vmcnt") || strstr(line, "s_wait_loadcnt")) {
            awaits_store |= in_flight == loads;
            in_flight = 0;
        }
        if (strstr(line, "global_store_dwordx4") || strstr(line, "global_store_b128")) {
            bursts += awaits_store;
            awaits_store = false;
        }
    }
    free(text);
    return bursts;
}

static void assert_write_backs_are_awaited(const char *listing, const char *write_back, const char *its_wait) {
    for (const char *at = listing; (at = strstr(at + 1, write_back));) {
        const char *wait = strstr(at, its_wait), *store = strstr(at, "global_store"),
                   *atomic = strstr(at, "global_atomic");
        assert_true(wait && (!store || wait < store) && (!atomic || wait < atomic));
    }
}

static void the_machine_code_is_lean_and_wide(void **state) {
    enum { ELEMENTS = 8 };
    int checked = 0;
    if (!has_gpu_kernel("gfx942") || run_shell("command -v llvm-objdump-22").status)
        skip();
    for (const struct tutti_gpu_image *image = tutti_gpu_images; image->target; image++) {
        if (strncmp(image->target, "gfx", 3) != 0)
            continue;
        save_image(image, scratch_path("image"));
        const char *notes = run_shell("llvm-readelf-22 --notes '%s'", scratch_path("image")).out;
        assert_contains(notes, format_text("amdgcn-amd-amdhsa--%s\n", image->target));
        assert_int_equal(read_note(notes, ".private_segment_fixed_size:"), 0);
        assert_in_range(read_note(notes, ".vgpr_count:"), 1, MOST_REGISTERS);
        assert_int_equal(read_note(notes, ".wavefront_size:"), image->target[3] == '9' ? 64 : 32);
        char *listing = run_shell("llvm-objdump-22 -d '%s'", scratch_path("image")).out;
        assert_lacks(listing, "flat_load");
        assert_write_backs_are_awaited(listing, "buffer_wbl2", "vmcnt(0)");
        assert_write_backs_are_awaited(listing, "global_wb", "s_wait_storecnt 0x0");
        assert_true(count_bursts(listing, 4) >= 2); /* the copies of collectives and of messages */
        assert_true(count_bursts(listing, LOADS_AT_ONCE) >= ELEMENTS);
        checked++;
    }
    assert_int_equal(checked, SANITIZED ? 2 : 7);
}

static void a_stripped_program_is_small(void **state) {
    struct stat status;
    assert_succeeded(run_shell("strip -o '%s' '%s'", scratch_path("small"), built_path("examples/all_reduce")));
    assert_int_equal(stat(scratch_path("small"), &status), 0);
    assert_true(SANITIZED || status.st_size < MOST_PROGRAM_BYTES);
}

static void the_table_matches_hips_headers(void **state) {
    use_simulator("hip6");
    assert_succeeded(run_shell("cc -Werror -fsyntax-only -I. -Iinclude tests/fixtures/hip_headers.c"));
}

/* Without a GPU, the first complaint that it can make comes after every function has been found. */
static void the_real_library_has_every_function(void **state) {
    if (run_shell("ldconfig -p | grep -q libamdhip64").status)
        skip();
    struct outcome outcome = run_with_tutti("LD_LIBRARY_PATH= TUTTI_GPU=hip ASAN_OPTIONS=detect_leaks=0 tutti info");
    assert_true(strstr(outcome.out, "none: HIP: hipErrorNoDevice") || strstr(outcome.out, "GPUs, through HIP"));
}

static void stay_on_the_host(struct rank *self) {
    assert_comm_works(self->comm);
    assert_error(ncclBcast(&self->rank, 1, ncclInt32, 0, self->comm, (hipStream_t)self), ncclInvalidArgument,
                 "the communicator has no GPU");
    assert_lacks(read_file(format_text("/proc/%d/maps", getpid())), "libamdhip64");
}

static void a_program_without_a_gpu_loads_no_runtime(void **state) {
    run_ranks(2, stay_on_the_host);
}

static void touch_device_memory(void *argument) {
    signal(SIGSEGV, SIG_DFL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    *(volatile char *)gpu_allocate(1) = 1;
}

static void the_simulators_memory_faults_on_the_host(void **state) {
    int status = 0;
    use_simulator("hip6");
    assert_true(waitpid(start_child(touch_device_memory, NULL), &status, 0) > 0);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

static void an_rccl_program_works_by_relinking(void **state) {
    use_simulator("hip5");
    assert_succeeded(run_shell("cc " SANITIZER_FLAG
                               " -Wall -Werror -D__HIP_PLATFORM_AMD__ -I'%s' docs/examples/gpu_all_reduce.c "
                               "'%s' '%s' -lm -o '%s'",
                               built_path("include"), built_path("lib/libtutti.a"),
                               built_path("tests/sim/hip5/libamdhip64.so.5"), scratch_path("program")));
    struct outcome outcome = run_shell("NCCL_MAX_CTAS=2 '%s'", scratch_path("program"));
    assert_succeeded(outcome);
    assert_string_equal(outcome.out, "summed 65536 floats on 8 GPUs, 0 wrong\n");
}

static void info_lists_the_gpus(void **state) {
    use_simulator("hip6");
    const char *out = run_with_tutti("TUTTI_GPU=hip SIM_GPUS=gfx942,gfx803 tutti info").out;
    assert_contains(out, "GPUs, through HIP 6\n  0: gfx942, 8 compute units, PCI 0000:c0:00.0, FNUZ 8-bit floats\n");
    assert_contains(out, "this build has no kernel for it");
}

static void the_list_of_targets_can_be_narrowed(void **state) {
    use_simulator("hip6");
    const char *build = format_text("scons -n out='%s' '%s/lib/libtutti.a'", scratch_path("out"), scratch_path("out"));
    const char *steps = run_shell("%s gpu_targets=gfx90a", build).out;
    assert_contains(steps, "kernel.hip for gfx90a");
    assert_int_equal(count_occurrences(steps, "kernel.hip for"), 1);
    assert_contains(run_shell("%s gpu_targets=gfx1", build).out, "'gfx1' is not one of gfx906, ");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_machine_code_is_lean_and_wide),        TEST(a_stripped_program_is_small),
        TEST(the_table_matches_hips_headers),           TEST(the_real_library_has_every_function),
        TEST(a_program_without_a_gpu_loads_no_runtime), TEST(the_simulators_memory_faults_on_the_host),
        TEST(an_rccl_program_works_by_relinking),       TEST(info_lists_the_gpus),
        TEST(the_list_of_targets_can_be_narrowed),
    };
    return RUN_TESTS(tests, argc, argv);
}
