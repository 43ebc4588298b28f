#include "tests/support/fabric.h"

#include "tests/support/gpu.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct model_fabric *fabric;
struct fabric_job fabric_job;

void create_fabric(void) {
    const char *path = scratch_path("fabric");
    if (fabric)
        munmap(fabric, sizeof *fabric);
    unlink(path);
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    assert_int_equal(ftruncate(file, sizeof *fabric), 0);
    fabric = mmap(NULL, sizeof *fabric, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    assert_true(fabric != MAP_FAILED);
    close(file);
}

void use_model_network(int devices, int latency_us) {
    setenv("NCCL_NET_PLUGIN", built_path("tests/librccl-net-model.so"), 1);
    setenv("NCCL_NET", "Model", 1);
    setenv("NCCL_NET_GDR_LEVEL", "LOC", 1);
    setenv("MODEL_NET_FILE", scratch_path("fabric"), 1);
    setenv("MODEL_NET_DEVICES", format_text("%d", devices), 1);
    setenv("MODEL_NET_LATENCY_US", format_text("%d", latency_us), 1);
    setenv("MODEL_NET_GPU", "0", 1);
    const char *cross_nic = getenv("NCCL_CROSS_NIC");
    setenv("MODEL_NET_RAILS", cross_nic && *cross_nic == '0' ? "1" : "0", 1);
    unsetenv("MODEL_NET_CUT");
}

struct model_device *fabric_device(int host, int device) {
    return &fabric->devices[host * MODEL_DEVICES + device];
}

struct model_process *fabric_process(void) {
    int index = 0;
    while (fabric->processes[index].pid != getpid())
        assert_true(++index < fabric->process_count);
    return &fabric->processes[index];
}

int fabric_host_count(void) {
    int count = 0;
    while (strchr(fabric_job.hosts, '0' + count))
        count++;
    return count;
}

static void enter_host(struct rank *self) {
    const char *hosts = fabric_job.hosts;
    int position = 0;
    for (int rank = 0; rank < self->rank; rank++)
        position += hosts[rank] == hosts[self->rank];
    setenv("NCCL_HOSTID", format_text("host%c", hosts[self->rank]), 1);
    setenv("SIM_GPU_VISIBLE", format_text("%d", position), 1);
    if (fabric_job.buffers != HOST_BUFFERS)
        enter_gpu(self);
}

char *run_fabric_job(struct fabric_job job) {
    fabric_job = job;
    create_fabric();
    use_model_network(job.devices, job.latency_us);
    /* A hang then fails its own test, and the program goes on to the next. */
    setenv("TUTTI_TIMEOUT", SANITIZED ? "90" : "30", 1);
    if (job.buffers != HOST_BUFFERS) {
        use_simulator("hip6");
        setenv("SIM_GPU_UNITS", "64", 1);
        setenv("SIM_GPU_THREADS", "64", 1);
    }
    if (job.buffers == GPU_BUFFERS_DIRECT) {
        setenv("MODEL_NET_GPU", "1", 1);
        setenv("NCCL_NET_GDR_LEVEL", "SYS", 1);
    }
    if (job.prepare)
        job.prepare();
    assert_true(strlen(job.hosts) <= FABRIC_RANKS);
    return run_ranks((int)strlen(job.hosts), job.body, .before = enter_host, .argument = job.argument);
}

static void add_devices(struct traffic *traffic, int sign) {
    for (int host = 0; host < fabric_host_count(); host++)
        for (int number = 0; number < fabric_job.devices; number++) {
            const struct model_device *device = fabric_device(host, number);
            int64_t bytes = sign * device->bytes;
            traffic->device_bytes[host][number] += bytes;
            traffic->bytes += bytes;
            traffic->messages += sign * device->messages;
            traffic->small_messages += sign * device->small_messages;
        }
}

struct traffic measure_calls(struct rank *self, struct pattern_call call, int times) {
    struct traffic traffic = {0};
    uint64_t *sent_before = calloc(MODEL_CONNECTIONS, sizeof *sent_before);
    meet(self);
    add_devices(&traffic, -1);
    for (int i = 0; i < fabric->connection_count; i++)
        sent_before[i] = fabric->connections[i].sent;
    meet(self);
    for (int i = 0; i < times; i++)
        assert_ok(try_pattern(self, call));
    meet(self);
    add_devices(&traffic, 1);
    for (int i = 0; i < fabric->connection_count; i++) {
        const struct model_connection *connection = &fabric->connections[i];
        int64_t messages = (int64_t)(connection->sent - sent_before[i]);
        if (messages)
            traffic.messages_between[connection->sender][connection->receiver] += messages;
        traffic.connections += messages > 0;
    }
    meet(self);
    free(sent_before);
    return traffic;
}
