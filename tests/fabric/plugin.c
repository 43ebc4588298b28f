/* The model plugin's devices, its connections and its function table. model.h describes the model. */
#include "tests/fabric/plugin.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

/* Even with no latency, a cut must fit between a message's arrival and its acknowledgement. */
enum { LEAST_LATENCY_NS = 2 };

struct model model;

/* Reads the first number in the variable. */
static int setting(const char *name, int otherwise) {
    const char *value = getenv(name);
    return value ? (int)strtol(value + strcspn(value, "0123456789"), NULL, 10) : otherwise;
}

static struct model_fabric *map_fabric(const char *path) {
    int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0)
        return NULL;
    void *mapped = ftruncate(file, sizeof *model.fabric)
                       ? MAP_FAILED
                       : mmap(NULL, sizeof *model.fabric, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return mapped == MAP_FAILED ? NULL : mapped;
}

static void schedule_cut(const char *text) {
    const char *colon = text ? strchr(text, ':') : NULL;
    if (colon && !atomic_exchange(&model.fabric->has_read_cut, true))
        model.fabric->devices[strtoul(text, NULL, 10) % MODEL_DEVICES].cut_after = strtoll(colon + 1, NULL, 10) ?: 1;
}

static ncclResult_t start(ncclDebugLogger_t logger) {
    model.logger = logger;
    model.host = setting("NCCL_HOSTID", 0);
    model.device_count = setting("MODEL_NET_DEVICES", 1);
    model.is_rails_only = setting("MODEL_NET_RAILS", 0);
    model.latency = setting("MODEL_NET_LATENCY_US", 25000) * INT64_C(1000) ?: LEAST_LATENCY_NS;
    if (model.host >= MODEL_HOSTS || model.device_count < 1 || model.device_count > MODEL_DEVICES)
        return MODEL_FAIL(ncclInvalidUsage, "the model has up to %d hosts, with 1 to %d devices each", MODEL_HOSTS,
                          MODEL_DEVICES);
    if (setting("MODEL_NET_GPU", 0)) {
        void *simulator = dlopen("libamdhip64.so.6", RTLD_NOW | RTLD_NOLOAD);
        model.bus_address = simulator ? dlsym(simulator, "sim_bus_address") : NULL;
        if (!model.bus_address)
            return MODEL_FAIL(ncclInvalidUsage, "MODEL_NET_GPU needs the simulator's libamdhip64.so.6");
    }
    model.fabric = model.fabric ?: map_fabric(getenv("MODEL_NET_FILE"));
    if (!model.fabric)
        return MODEL_FAIL(ncclInvalidUsage, "MODEL_NET_FILE must name a file that can be mapped");
    int index = model.fabric->process_count++;
    if (index >= MODEL_PROCESSES)
        return MODEL_FAIL(ncclSystemError, "the model has room for %d processes", MODEL_PROCESSES);
    model.process = &model.fabric->processes[index];
    model.process->pid = getpid();
    schedule_cut(getenv("MODEL_NET_CUT"));
    /* Senders write into this process, which Yama forbids to siblings unless it says so. */
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    return ncclSuccess;
}

static ncclResult_t init(void **context, uint64_t id, ncclNetCommConfig_v12_t *config, ncclDebugLogger_t logger,
                         ncclProfilerCallback_t profiler) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    ncclResult_t result = model.process ? ncclSuccess : start(logger);
    pthread_mutex_unlock(&lock);
    *context = &model;
    return result;
}

static ncclResult_t count_devices(int *count) {
    *count = model.device_count;
    return ncclSuccess;
}

static ncclResult_t describe(int device, ncclNetProperties_v12_t *properties) {
    static char names[MODEL_DEVICES][8] = {"model0", "model1", "model2", "model3",
                                           "model4", "model5", "model6", "model7"};
    *properties = (ncclNetProperties_v12_t){
        .name = names[device],
        .guid = (uint64_t)device,
        .ptrSupport = NCCL_PTR_HOST | (model.bus_address ? NCCL_PTR_CUDA : 0),
        .speed = 400000,
        .latency = 5,
        .port = 1,
        .maxComms = MODEL_CONNECTIONS,
        .maxRecvs = 1,
        .vProps = {1, {device}},
        .maxP2pBytes = 1 << 30,
        .maxCollBytes = 1 << 30,
        .maxMultiRequestSize = 1,
        .railId = NCCL_NET_ID_UNDEF,
        .planeId = NCCL_NET_ID_UNDEF,
    };
    return ncclSuccess;
}

static ncclResult_t listen_on(void *context, int device, void *handle, void **listener) {
    int index = model.fabric->connection_count++;
    if (index >= MODEL_CONNECTIONS)
        return MODEL_FAIL(ncclSystemError, "the model has room for %d connections", MODEL_CONNECTIONS);
    struct model_connection *connection = &model.fabric->connections[index];
    connection->receiver = (int)(model.process - model.fabric->processes);
    connection->to = model.host * MODEL_DEVICES + device;
    memcpy(handle, &index, sizeof index);
    *listener = connection;
    return ncclSuccess;
}

static ncclResult_t open_end(struct model_connection *connection, bool sends, void **comm) {
    struct model_end *end = malloc(sizeof *end);
    if (!end)
        return MODEL_FAIL(ncclSystemError, "out of memory for a connection");
    *end = (struct model_end){.connection = connection, .sends = sends};
    model.fabric->devices[sends ? connection->from : connection->to].connections++;
    model_raise(&model.process->most_connections, ++model.process->connections);
    connection->is_connected = true;
    *comm = end;
    return ncclSuccess;
}

static ncclResult_t connect_from(void *context, int device, void *handle, void **comm,
                                 ncclNetDeviceHandle_v12_t **unused) {
    int index;
    memcpy(&index, handle, sizeof index);
    struct model_connection *connection = &model.fabric->connections[index];
    connection->sender = (int)(model.process - model.fabric->processes);
    connection->from = model.host * MODEL_DEVICES + device;
    int64_t now = model_now();
    int rail = connection->to % MODEL_DEVICES;
    bool is_refused = model.is_rails_only && rail != device;
    model.fabric->devices[connection->from].refusals += is_refused;
    *comm = NULL;
    if (is_refused || model_is_cut(connection, now, now))
        return MODEL_FAIL(ncclSystemError, "no route from model%d to the peer's model%d", device, rail);
    return open_end(connection, true, comm);
}

static ncclResult_t accept_on(void *listener, void **comm, ncclNetDeviceHandle_v12_t **unused) {
    struct model_connection *connection = listener;
    *comm = NULL;
    return connection->is_connected ? open_end(connection, false, comm) : ncclSuccess;
}

static ncclResult_t close_end(void *comm) {
    const struct model_end *end = comm;
    for (int i = 0; i < NCCL_NET_MAX_REQUESTS && end->sends && !end->has_failed; i++)
        model.fabric->abandoned_sends +=
            end->requests[i].end && model_is_cut(end->connection, end->requests[i].sent_at, model_now());
    model.process->connections--;
    free(comm);
    return ncclSuccess;
}

/* The caller may free its buffers next, so this outlasts a write that has begun, unless the writer has died. */
static ncclResult_t close_receiver(void *comm) {
    struct model_connection *connection = ((struct model_end *)comm)->connection;
    connection->is_closed = true;
    while (connection->is_being_written && kill((pid_t)model.fabric->processes[connection->sender].pid, 0) == 0)
        sched_yield();
    return close_end(comm);
}

/* The simulated GPU sees what has arrived, which a null request says. */
static ncclResult_t flush(void *comm, int count, void **data, int *sizes, void **handles, void **request) {
    *request = NULL;
    return ncclSuccess;
}

/* Listeners and contexts own nothing. */
static ncclResult_t forget(void *object) {
    return ncclSuccess;
}

__attribute__((visibility("default"))) const ncclNet_v12_t ncclNetPlugin_v12 = {
    .name = "Model",
    .init = init,
    .devices = count_devices,
    .getProperties = describe,
    .listen = listen_on,
    .connect = connect_from,
    .accept = accept_on,
    .regMr = model_register,
    .deregMr = model_deregister,
    .isend = model_send,
    .irecv = model_receive,
    .iflush = flush,
    .test = model_test,
    .closeSend = close_end,
    .closeRecv = close_receiver,
    .closeListen = forget,
    .finalize = forget,
};
