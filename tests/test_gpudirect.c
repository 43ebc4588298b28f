/* When a network is given GPU memory, and what is said if not. The simulator is the GPU, a fixture is the cards, and
 * folders of the test's own stand in for what the kernel shows. */
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/gpu.h"
#include "tests/support/isolation.h"
#include "tests/support/network_trials.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <tutti/net.h>
#include <unistd.h>

#define GPU "devices/pci0000:c0/0000:c0:01.1/up/down0/gpu"
#define DIRECT "straight from GPU memory"
#define STAGED "over the network, staged"

static void reduce(struct rank *self) {
    int *ints = gpu_ints(1024, 1);
    assert_ok(ncclAllReduce(ints, ints, 1024, ncclInt32, ncclSum, self->comm, gpu_stream));
    assert_gpu_ints(ints, 1024, 2);
}

/* Each of the two ranks must give that warning and no other, or with null none. */
static const char *assert_goes(const char *way, const char *warning) {
    const char *log = run_on_gpus(2, reduce);
    assert_contains(log, way);
    assert_contains(log, warning ? warning : "");
    assert_int_equal(count_occurrences(log, "WARN"), warning ? 2 : 0);
    return log;
}

/* The card shares a switch with the GPU in the folder `near`, and only a host bridge in `far`. */
static void enter_machine(void) {
    assert_succeeded(run_shell("cd && mkdir -p boot kernel sys && cd sys && mkdir -p bus/pci/devices near far " GPU
                               "/iommu_group " GPU "/../../down1/card devices/pci0000:c0/port/card &&"
                               "ln -s /sys/" GPU " bus/pci/devices/0000:c0:00.0 && ln -s /sys/" GPU
                               "/../../down1/card near/card0 &&"
                               "ln -s /sys/devices/pci0000:c0/port/card far/card0 && echo identity >" GPU
                               "/iommu_group/type && echo 0 >../kernel/numa_balancing"));
    assert_true(isolate_network() && isolate_folder("/sys", scratch_path("sys")) &&
                isolate_folder("/proc/sys/kernel", scratch_path("kernel")));
    if (!run_shell("test -d /lib/modules").status)
        assert_true(isolate_folder("/lib/modules", NULL));
    assert_true(isolate_folder("/boot", scratch_path("boot")));
    use_network(built_path("tests/librccl-net-direct.so"), "Direct");
    setenv("DIRECT_PCI", "/sys/near", 1);
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_MAX_CTAS", "1", 1);
}

static void run_in_machine(void (*body)(void *)) {
    use_simulator("hip6");
    if (!isolation_available())
        skip();
    setenv("SIM_GPUS", "gfx942", 1);
    run_child(body, NULL);
}

static void move_the_card(void *argument) {
    enter_machine();
    assert_goes(DIRECT, NULL);
    setenv("DIRECT_PCI", "/sys/far", 1);
    assert_goes(STAGED, "the nearest network device is at level PHB, and NCCL_NET_GDR_LEVEL allows PXB");
    setenv("NCCL_NET_GDR_LEVEL", "PHB", 1);
    assert_goes(DIRECT, NULL);
    setenv("DIRECT_SUPPORT", format_text("%d", NCCL_PTR_HOST), 1);
    assert_goes(STAGED, "the network Direct takes no GPU memory here");
    setenv("NCCL_NET_GDR_LEVEL", "LOC", 1);
    assert_goes(STAGED, NULL);
}

static void a_card_beyond_the_switches_is_given_no_gpu_memory_and_staging_is_explained(void **state) {
    run_in_machine(move_the_card);
}

static void describe_a_flat_tree(void *argument) {
    enter_machine();
    assert_succeeded(run_shell("cd /sys && mkdir -p flat devices/pci0101:00/0101:00:00.0 && "
                               "ln -s /sys/devices/pci0101:00/0101:00:00.0 flat/card0"));
    setenv("DIRECT_PCI", "/sys/flat", 1);
    setenv("NCCL_TOPO_FILE", scratch_path("topo.xml"), 1);
    write_file(scratch_path("topo.xml"), "<system><cpu numaid='0'><pci busid='ffff:ff:01.0'><pci busid='0000:c0:00.0'/>"
                                         "<pci busid='0101:00:00.0'/></pci></cpu></system>");
    assert_goes(DIRECT, NULL);
}

static void a_topology_file_shows_the_switch_that_a_virtual_machine_hides(void **state) {
    run_in_machine(describe_a_flat_tree);
}

static int count_dma_bufs(void) {
    glob_t links = {0};
    int found = 0;
    glob("/proc/self/fd/*", 0, NULL, &links);
    for (size_t i = 0; i < links.gl_pathc; i++) {
        char target[64] = "";
        found += readlink(links.gl_pathv[i], target, sizeof target - 1) > 0 && strstr(target, "sim-dma-buf");
    }
    globfree(&links);
    return found;
}

/* A dma-buf would keep its memory allocated. */
static void reduce_around_suspension(struct rank *self) {
    reduce(self);
    const int open = count_dma_bufs();
    assert_int_not_equal(open, 0);
    assert_ok(ncclCommSuspend(self->comm, NCCL_SUSPEND_MEM));
    assert_int_equal(count_dma_bufs(), 0);
    assert_ok(ncclCommResume(self->comm));
    assert_int_equal(count_dma_bufs(), open);
    reduce(self);
}

static void offer_dma_buf_on_amd(void *argument) {
    enter_machine();
    assert_lacks(assert_goes(DIRECT, NULL), "registers a dma-buf");
    setenv("DIRECT_SUPPORT", format_text("%d", NCCL_PTR_HOST | NCCL_PTR_DMABUF), 1);
    assert_goes(STAGED, "needs NCCL_DMABUF_ENABLE=1");
    setenv("NCCL_DMABUF_ENABLE", "1", 1);
    assert_succeeded(run_shell("echo CONFIG_PCI_P2PDMA=y >/boot/config-$(uname -r)"));
    assert_goes(STAGED, "CONFIG_DMABUF_MOVE_NOTIFY");
    assert_succeeded(run_shell("echo CONFIG_DMABUF_MOVE_NOTIFY=y >>/boot/config-$(uname -r)"));
    assert_contains(assert_goes(DIRECT, NULL), "registers a dma-buf");
    run_on_gpus(2, reduce_around_suspension);
}

static void on_amd_dma_buf_needs_the_setting_and_a_kernel_for_it(void **state) {
    run_in_machine(offer_dma_buf_on_amd);
}

static void set_risky_kernel_options(void *argument) {
    enter_machine();
    write_file("/sys/" GPU "/iommu_group/type", "DMA-FQ\n");
    assert_goes(DIRECT, "Boot with iommu=pt");
    write_file("/sys/" GPU "/iommu_group/type", "identity\n");
    write_file(scratch_path("kernel/numa_balancing"), "1\n");
    assert_goes(DIRECT, "automatic NUMA balancing is on");
    setenv("NCCL_NET_GDR_LEVEL", "LOC", 1);
    assert_goes(STAGED, NULL);
}

static void the_kernels_risky_options_get_a_warning_only_with_gpudirect(void **state) {
    run_in_machine(set_risky_kernel_options);
}

static bool is_deregistered(size_t bytes) {
    return strstr(read_own_stderr(), format_text("deregisters %zu bytes", bytes));
}

/* Rank 1 sends in place at the first replay, and through staging memory at the second. */
static void replay_with_a_deregistered_buffer(struct rank *self) {
    enum { COUNT = 100000, CAPTURE_GLOBAL = 0 };
    int *ints = gpu_ints(COUNT, self->rank), *zeros = gpu_ints(COUNT, 0);
    void *handle = NULL, *graph = NULL;
    assert_ok(ncclCommRegister(self->comm, self->rank ? ints : zeros, COUNT * sizeof *ints, &handle));
    hip(hipStreamBeginCapture, gpu_stream, CAPTURE_GLOBAL);
    assert_ok(self->rank ? ncclSend(ints, COUNT, ncclInt32, 0, self->comm, gpu_stream)
                         : ncclRecv(ints, COUNT, ncclInt32, 1, self->comm, gpu_stream));
    hip(hipStreamEndCapture, gpu_stream, &graph);
    assert_ok(ncclCommDeregister(self->comm, handle));
    for (int replay = 0; replay < 2; replay++) {
        if (!self->rank)
            gpu_copy(ints, zeros, COUNT * sizeof *ints);
        hip(hipGraphLaunch, graph, gpu_stream);
        assert_gpu_ints(ints, COUNT, 1);
        assert_true(replay || !is_deregistered(COUNT * sizeof *ints));
        simulator(sim_release_user_objects)(graph);
        while (self->rank && !is_deregistered(COUNT * sizeof *ints))
            usleep(1000);
    }
    hip(hipGraphDestroy, graph);
}

static void capture_in_place(void *argument) {
    use_simulator("hip7");
    enter_machine();
    run_on_gpus(2, replay_with_a_deregistered_buffer);
}

static void the_cards_keep_a_captured_buffer_until_its_graph_ends(void **state) {
    run_in_machine(capture_in_place);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_card_beyond_the_switches_is_given_no_gpu_memory_and_staging_is_explained),
        TEST(a_topology_file_shows_the_switch_that_a_virtual_machine_hides),
        TEST(on_amd_dma_buf_needs_the_setting_and_a_kernel_for_it),
        TEST(the_kernels_risky_options_get_a_warning_only_with_gpudirect),
        TEST(the_cards_keep_a_captured_buffer_until_its_graph_ends),
    };
    return RUN_TESTS(tests, argc, argv);
}
