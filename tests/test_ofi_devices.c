/* What the OFI plugin asks of a card's provider, on a mock libfabric. Small libraries stand in for the GPU runtimes. */
#include "plugins/net-ofi/connection.h"
#include "tests/fixtures/mock_fabric.h"
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/isolation.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/utsname.h>
#include <unistd.h>

enum { HOST = NCCL_PTR_HOST, GPU = HOST | NCCL_PTR_CUDA, DMA_BUF = GPU | NCCL_PTR_DMABUF };

extern const ncclNet_v12_t tutti_net_ofi;
static const ncclNet_v12_t *const ofi = &tutti_net_ofi;
static const char *kernel_release;
static char buffer[8192];

int __wrap_uname(struct utsname *system);
int __wrap_uname(struct utsname *system) {
    snprintf(system->release, sizeof system->release, "%s", kernel_release);
    return 0;
}

static void use_fabric(const char *provider, uint32_t version) {
    mock_fabric = (struct mock_fabric){.provider = provider, .version = version};
    kernel_release = "6.1.0-9";
}

static void *start(void) {
    void *context;
    assert_int_equal(ofi->init(&context, 0, NULL, NULL, NULL), 0);
    return context;
}

static void stop(void *context) {
    ofi->finalize(context);
    assert_int_equal(mock_fabric.endpoints + mock_fabric.regions, 0);
}

static int memory_kinds(void) {
    ncclNetProperties_v12_t properties;
    void *context = start();
    assert_int_equal(ofi->getProperties(1, &properties), 0);
    stop(context);
    return properties.ptrSupport;
}

/* Nothing answers here, so these tests use the connection inside a listener, which is its only member. */
static struct ofi_connection **listen_on(void *context, int device) {
    void *listener;
    assert_int_equal(ofi->listen(context, device, (char[NCCL_NET_HANDLE_MAXSIZE]){0}, &listener), 0);
    return listener;
}

static void load_runtime(const char *soname, const char *source) {
    write_file(scratch_path("runtime.c"), source);
    assert_succeeded(run_with_tutti("cc -shared -fPIC runtime.c -Wl,-soname,%s -o runtime.so", soname));
    assert_non_null(dlopen(scratch_path("runtime.so"), RTLD_NOW));
}

static void load_cuda(void) {
    load_runtime("libcuda.so.1", "int cuPointerGetAttribute(int *value, int attribute, long long memory) {"
                                 "    return *value = 5, attribute != 9; }");
}

static void the_newest_api_that_the_library_has_is_asked_for(void **state) {
    static const uint32_t cases[][2] = {{FI_VERSION(2, 1), FI_VERSION(1, 20)},
                                        {FI_VERSION(1, 20), FI_VERSION(1, 20)},
                                        {FI_VERSION(1, 19), FI_VERSION(1, 18)},
                                        {FI_VERSION(1, 17), FI_VERSION(1, 11)}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        use_fabric("efa", cases[i][0]);
        assert_int_equal(memory_kinds(), HOST);
        assert_int_equal(mock_fabric.version_asked, cases[i][1]);
    }
}

static void offer_cuda_memory(void *argument) {
    load_cuda();
    use_fabric("efa", FI_VERSION(1, 17));
    assert_int_equal(memory_kinds(), HOST);
    use_fabric("efa", FI_VERSION(1, 18));
    assert_int_equal(memory_kinds(), GPU);
    use_fabric("efa", FI_VERSION(2, 0));
    assert_int_equal(memory_kinds(), DMA_BUF);
    kernel_release = "5.4.0";
    assert_int_equal(memory_kinds(), GPU);
    mock_fabric.needs_cuda_calls = true;
    assert_int_equal(memory_kinds(), HOST);
    use_fabric("tcp;ofi_rxm", FI_VERSION(2, 0));
    assert_int_equal(memory_kinds(), HOST);
    use_fabric("verbs;ofi_rxm", FI_VERSION(2, 0));
    mock_fabric.gpu_provider = "tcp;ofi_rxm";
    assert_int_equal(memory_kinds(), HOST);
}

static void cuda_memory_is_offered_only_where_the_provider_will_not_call_cuda(void **state) {
    run_child(offer_cuda_memory, NULL);
}

static void share_a_dma_buf(void *argument) {
    load_cuda();
    use_fabric("efa", FI_VERSION(1, 20));
    void *context = start(), *handles[3];
    struct ofi_connection **listeners[] = {listen_on(context, 0), listen_on(context, 0), listen_on(context, 1)};
    assert_int_equal(mock_fabric.endpoints_free_of_cuda, 3); /* with the probe's */
    int before = mock_fabric.regions;
    for (int i = 0; i < 3; i++)
        assert_int_equal(ofi->regMrDmaBuf(*listeners[i], buffer + 4096, 100, NCCL_PTR_CUDA, 4096, 40 + i, &handles[i]),
                         0);
    const struct ofi_mr_dmabuf *given = &mock_fabric.dma_buf;
    assert_true(given->fd == 42 && given->offset == 4096 && given->len == 100 && given->base_addr == buffer);
    assert_true(mock_fabric.registered.iface == FI_HMEM_CUDA && mock_fabric.registered.device.cuda == 5);
    for (int i = 0; i < 3; i++) {
        assert_int_equal(mock_fabric.regions - before, i < 2 ? 2 : 1);
        assert_int_equal(ofi->deregMr(*listeners[i], handles[i]), 0);
    }
    assert_int_equal(mock_fabric.regions, before);
    for (int i = 0; i < 3; i++)
        ofi->closeListen(listeners[i]);
    stop(context);
}

static void a_dma_buf_reaches_the_provider_once_for_each_device(void **state) {
    run_child(share_a_dma_buf, NULL);
}

/* Agents 1 and 2 are CPUs, and the memory is on the third of the GPUs that follow. */
static void register_amd_memory(void *argument) {
    load_runtime(
        "libhsa-runtime64.so.1",
        "int hsa_amd_pointer_info(void *memory, long *info) { return info[5] = 5, *(int *)info < 48; }\n"
        "int hsa_agent_get_info(long agent, int name, int *type) { return *type = agent > 2, name != 17; }\n"
        "int hsa_iterate_agents(int (*visit)(long, void *), void *data) {\n"
        "    int status = 0; for (long i = 1; i < 9 && !status; i++) status = visit(i, data); return status; }");
    use_fabric("cxi", FI_VERSION(1, 15));
    void *context = start(), *handle;
    struct ofi_connection **listener = listen_on(context, 0);
    assert_int_equal(ofi->regMrDmaBuf(*listener, buffer, 1, NCCL_PTR_CUDA, 0, 40, &handle), ncclInvalidArgument);
    assert_int_equal(ofi->regMr(*listener, buffer, 1, NCCL_PTR_CUDA, &handle), 0);
    assert_true(mock_fabric.registered.iface == FI_HMEM_ROCR && mock_fabric.registered.device.reserved == 2);
    assert_int_equal(ofi->deregMr(*listener, handle), 0);
    ofi->closeListen(listener);
    stop(context);
}

static void amd_memory_is_registered_with_its_gpus_index(void **state) {
    run_child(register_amd_memory, NULL);
}

/* The mock cannot cancel a receive, so closing has to break the endpoint off. */
static void a_request_that_never_ends_keeps_its_memory_and_costs_only_its_device(void **state) {
    use_fabric("efa", FI_VERSION(1, 20));
    void *context = start(), *old, *new, *request;
    struct ofi_connection **stuck = listen_on(context, 0), **beside = listen_on(context, 0),
                          **apart = listen_on(context, 1);
    assert_int_equal(ofi->regMr(*stuck, buffer, 1, NCCL_PTR_HOST, &old), 0);
    assert_int_equal(ofi->irecv(*stuck, 1, (void *[]){buffer}, (size_t[]){1}, (int[]){0}, &old, NULL, &request), 0);
    int before = mock_fabric.regions;
    assert_int_equal(ofi->deregMr(*stuck, old), 0);
    assert_int_equal(ofi->regMr(*beside, buffer, 1, NCCL_PTR_HOST, &new), 0);
    assert_int_equal(mock_fabric.regions, before + 1);
    assert_int_equal(ofi->deregMr(*beside, new), 0);
    ofi->closeRecv(*stuck);
    *stuck = NULL;
    ofi->closeListen(stuck);
    assert_true(!(*beside)->endpoint->ep && (*apart)->endpoint->ep);
    struct ofi_connection **again = listen_on(context, 0);
    assert_non_null((*again)->endpoint->ep);
    ofi->closeListen(again);
    ofi->closeListen(beside);
    ofi->closeListen(apart);
    stop(context);
}

static void await_polls(void) {
    for (int device = 0; device < MOCK_DOMAINS; device++)
        for (int before = mock_fabric.polls[device]; mock_fabric.polls[device] == before;)
            sched_yield();
}

static void *start_on_both_devices(void) {
    void *context = start();
    for (int device = 0; device < MOCK_DOMAINS; device++)
        ofi->closeListen(listen_on(context, device));
    return context;
}

static void poll_new_endpoints(void *argument) {
    void *context = start_on_both_devices();
    await_polls();
    ofi->finalize(context);
}

static void one_thread_polls_all_endpoints_and_a_forked_child_gets_its_own(void **state) {
    use_fabric("efa", FI_VERSION(1, 20));
    void *first = start_on_both_devices(), *second = start_on_both_devices();
    assert_int_equal(mock_fabric.endpoints, 4);
    assert_string_equal(run_shell("cat /proc/%d/task/*/comm | grep -c tutti-ofi", getpid()).out, "1\n");
    ofi->finalize(first);
    await_polls();
    if (!THREAD_SANITIZED) /* which refuses new threads after such a fork */
        run_child(poll_new_endpoints, NULL);
    stop(second);
}

static const char *fork_setting_under(const char *release, uint32_t version, const char *name) {
    use_fabric("efa", version);
    kernel_release = release;
    unsetenv(name);
    stop(start());
    return getenv(name) ? getenv(name) : "unset";
}

static void add_card(const char *name, const char *driver) {
    assert_succeeded(run_shell("cd /sys/class && mkdir -p drivers/%s infiniband/%s/device && ln -s ../../../drivers/%s "
                               "infiniband/%s/device/driver",
                               driver, name, driver, name));
}

static void start_under_each_kernel(void *argument) {
    assert_succeeded(run_with_tutti("mkdir class"));
    assert_true(isolate_network() && isolate_folder("/sys/class", scratch_path("class")));
    assert_string_equal(fork_setting_under("5.4.0-1", FI_VERSION(1, 20), "FI_EFA_FORK_SAFE"), "unset");
    add_card("mlx5_0", "mlx5_core");
    assert_string_equal(fork_setting_under("5.10.2", FI_VERSION(1, 12), "RDMAV_FORK_SAFE"), "unset");
    add_card("rdmap0s6", "efa");
    assert_string_equal(fork_setting_under("5.13.0", FI_VERSION(1, 20), "FI_EFA_FORK_SAFE"), "unset");
    assert_string_equal(fork_setting_under("5.4.0-1", FI_VERSION(1, 20), "FI_EFA_FORK_SAFE"), "1");
    assert_string_equal(fork_setting_under("5.10.2", FI_VERSION(1, 12), "RDMAV_FORK_SAFE"), "1");
    setenv("FI_EFA_FORK_SAFE", "0", 1);
    stop(start());
    setenv("FI_EFA_USE_HUGE_PAGE", "1", 1);
    assert_string_equal(getenv("FI_EFA_FORK_SAFE"), "0");
    assert_string_equal(fork_setting_under("5.4.0-1", FI_VERSION(1, 20), "FI_EFA_FORK_SAFE"), "unset");
}

static void efa_is_told_of_forks_only_on_a_host_that_needs_it(void **state) {
    if (!isolation_available())
        skip();
    run_child(start_under_each_kernel, NULL);
}

static void other_libraries_are_kept_to_the_simple_protocol_on_efa(void **state) {
    use_fabric("cxi", FI_VERSION(1, 20));
    stop(start());
    assert_null(getenv("NCCL_PROTO"));
    use_fabric("efa", FI_VERSION(1, 20));
    stop(start());
    assert_string_equal(getenv("NCCL_PROTO"), "Simple");
    setenv("NCCL_PROTO", "LL128", 1);
    stop(start());
    assert_string_equal(getenv("NCCL_PROTO"), "LL128");
}

static void assert_refused(void *context, int device) {
    char handle[NCCL_NET_HANDLE_MAXSIZE] = "";
    assert_int_equal(ofi->listen(context, device, handle, &(void *){NULL}), ncclSystemError);
    assert_int_equal(ofi->connect(context, device, handle, &(void *){NULL}, NULL), ncclSystemError);
}

/* The first device is an IP interface, and the second an RDMA card. */
static void take_links_down(void *argument) {
    assert_succeeded(run_with_tutti("mkdir -p class/infiniband/card1/ports/1"));
    assert_true(isolate_network() && isolate_folder("/sys/class", scratch_path("class")));
    use_fabric("efa", FI_VERSION(1, 20));
    mock_fabric.first_domain = "lo";
    void *context = start();
    configure_network("ip link set lo down");
    write_file("/sys/class/infiniband/card1/ports/1/state", "1: DOWN\n");
    assert_refused(context, 0);
    assert_refused(context, 1);
    configure_network("ip link set lo up");
    write_file("/sys/class/infiniband/card1/ports/1/state", "4: ACTIVE\n");
    ofi->closeListen(listen_on(context, 0));
    ofi->closeListen(listen_on(context, 1));
    stop(context);
}

static void a_link_that_is_down_is_refused_at_once_until_it_is_back(void **state) {
    if (!isolation_available())
        skip();
    run_child(take_links_down, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_newest_api_that_the_library_has_is_asked_for),
        TEST(cuda_memory_is_offered_only_where_the_provider_will_not_call_cuda),
        TEST(a_dma_buf_reaches_the_provider_once_for_each_device),
        TEST(amd_memory_is_registered_with_its_gpus_index),
        TEST(a_request_that_never_ends_keeps_its_memory_and_costs_only_its_device),
        TEST(one_thread_polls_all_endpoints_and_a_forked_child_gets_its_own),
        TEST(efa_is_told_of_forks_only_on_a_host_that_needs_it),
        TEST(other_libraries_are_kept_to_the_simple_protocol_on_efa),
        TEST(a_link_that_is_down_is_refused_at_once_until_it_is_back),
    };
    return RUN_TESTS(tests, argc, argv);
}
