/* The GPUs' images, the function table against the real HIP, and the programs that use a GPU. */
#include "core/gpu/runtime/calls.h"
#include "core/util/terms.h"
#include "kernels/hip/images.h"
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/gpu.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_PROGRAM_BYTES = 5000 * 1000, PAGE = 4096 };

static void protect_other_images(int protection) {
    for (const struct tutti_gpu_image *image = tutti_gpu_images; image->target; image++)
        if (strcmp(image->target, "gfx1201") != 0)
            assert_int_equal(mprotect((void *)image->code, PAGE, protection), 0);
}

static void enter_gpu_without_other_images(struct rank *self) {
    protect_other_images(PROT_NONE);
    enter_gpu(self);
}

static void sum_one(struct rank *self) {
    int *ints = gpu_ints(1, 1);
    assert_ok(sum_on(gpu_stream, self->comm, ints, 1));
    assert_gpu_ints(ints, 1, 2);
    protect_other_images(PROT_READ); /* for the leak checker */
}

static void a_process_touches_only_its_own_gpus_image(void **state) {
    use_simulator("hip6");
    setenv("SIM_GPUS", "gfx1201,gfx1201", 1);
    run_ranks(2, sum_one, .before = enter_gpu_without_other_images);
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

/* The compiler is the real one, but gets a source that is known to meet its fault. */
static void the_build_refuses_what_clang_22_may_have_miscompiled(void **state) {
    if (run_shell("command -v clang-22").status)
        skip();
    const char *compiler = scratch_path("clang"), *image = scratch_path("out/objects/kernels/hip/gfx942.image");
    write_file(compiler, "#!/bin/sh\n"
                         "until [ \"$1\" = -o ]; do shift; done\n"
                         "exec clang-22 -O3 -Xclang -disable-llvm-passes --target=amdgcn-amd-amdhsa -mcpu=gfx942 "
                         "-nogpulib -S tests/fixtures/hoists.ll \"$@\"\n");
    assert_int_equal(chmod(compiler, 0700), 0);
    for (int attempt = 0; attempt < 2; attempt++) { /* the first leaves a file behind */
        const struct outcome build =
            run_shell("scons -s out='%s' gpu_targets=gfx942 HIPCC='%s' '%s'", scratch_path("out"), compiler, image);
        assert_status(build, 2);
        assert_contains(build.err, "may have miscompiled the block cast of three_ways");
        assert_lacks(build.err, "two_ways");
        assert_contains(build.err, "warning: overriding the module target triple");
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_process_touches_only_its_own_gpus_image),
        TEST(a_stripped_program_is_small),
        TEST(the_table_matches_hips_headers),
        TEST(the_real_library_has_every_function),
        TEST(a_program_without_a_gpu_loads_no_runtime),
        TEST(the_simulators_memory_faults_on_the_host),
        TEST(an_rccl_program_works_by_relinking),
        TEST(info_lists_the_gpus),
        TEST(the_list_of_targets_can_be_narrowed),
        TEST(the_build_refuses_what_clang_22_may_have_miscompiled),
    };
    return RUN_TESTS(tests, argc, argv);
}
