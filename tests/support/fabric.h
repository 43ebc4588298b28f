/* Jobs on the model fabric (tests/fabric/model.h). */
#ifndef TUTTI_TESTS_FABRIC_H
#define TUTTI_TESTS_FABRIC_H

#include "tests/fabric/model.h"
#include "tests/support/pattern.h"

#define KIB (1L << 10)
#define MIB (1L << 20)
enum { FABRIC_RANKS = 16 };
enum buffers { HOST_BUFFERS, GPU_BUFFERS, GPU_BUFFERS_DIRECT /* the devices take GPU memory */ };

/* Makes a new fabric, and maps it here. */
void create_fabric(void);
extern struct model_fabric *fabric;
/* Sets the environment that chooses that fabric. Under NCCL_CROSS_NIC=0 its rails do not meet. */
void use_model_network(int devices, int latency_us);
struct model_device *fabric_device(int host, int device);
/* The calling rank's own counters. */
struct model_process *fabric_process(void);

struct fabric_job {
    const char *hosts; /* a digit for each rank, which is its host: "0101" */
    int devices, latency_us;
    enum buffers buffers;
    void (*body)(struct rank *);
    const void *argument;
    void (*prepare)(void); /* may be null. It runs once the fabric exists, before the ranks start */
};
/* Runs the job on a new fabric, and gives what the ranks wrote to stderr. */
char *run_fabric_job(struct fabric_job job);
#define run_on_fabric(...) run_fabric_job((struct fabric_job){__VA_ARGS__})
/* The job that is running. */
extern struct fabric_job fabric_job;
int fabric_host_count(void);

struct traffic {
    int64_t bytes, messages, small_messages;
    int64_t device_bytes[FABRIC_RANKS][MODEL_DEVICES];    /* by host and device */
    int64_t messages_between[FABRIC_RANKS][FABRIC_RANKS]; /* by the processes that sent and received */
    int connections;                                      /* that carried something */
};
/* All ranks make the checked call so many times, and each learns what the whole job sent meanwhile. */
struct traffic measure_calls(struct rank *self, struct pattern_call call, int times);

#endif
