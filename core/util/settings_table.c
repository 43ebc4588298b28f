/* Every setting that the library and its plugins read. */
#include "core/util/settings.h"

#include "core/util/workers.h"

static const char *const debug_levels[] = {"NONE", "VERSION", "WARN", "INFO", "ABORT", "TRACE", NULL};
/* ERROR is a level in RCCL. Tutti prints its errors as warnings. */
static const char *const debug_synonyms[] = {"ERROR", "WARN", "WARNING", "WARN", NULL};
static const char *const gdr_levels[] = {"LOC", "PIX", "PXB", "PHB", "SYS", NULL};
/* NCCL has levels between these, and its old numbering went up to 5. */
static const char *const gdr_synonyms[] = {"NVL", "LOC", "NVB", "LOC", "C2C", "LOC", "P2C",
                                           "PXB", "PXN", "PXB", "5",   "SYS", NULL};
static const char *const families[] = {"AF_UNSPEC", "AF_INET", "AF_INET6", NULL};
static const char *const fp8_encodings[] = {"ocp", "fnuz", NULL};
static const char *const gpu_choices[] = {"auto", "none", "hip", "cuda", NULL};
const char *const tutti_cpu_kernel_choices[] = {"auto", "portable", "avx2", "avx512", "neon", NULL};

#define FIELD(field) .offset = offsetof(struct tutti_settings, field)
#define TEXT(field, description) FIELD(field), .kind = TUTTI_TEXT, .form = description
#define SECRET(field, description) FIELD(field), .kind = TUTTI_SECRET, .form = description
#define SWITCH(field) FIELD(field), .kind = TUTTI_SWITCH
#define NUMBER(field, low, high) FIELD(field), .kind = TUTTI_NUMBER, .minimum = (low), .maximum = (high)
#define FOR_PLUGINS(field) FIELD(field), .kind = TUTTI_PLUGIN_NUMBER
#define FOR_RDMA(field) FOR_PLUGINS(field), .plugin_warns = true
#define CHOICE(field, list) FIELD(field), .kind = TUTTI_CHOICE, .choices = (list)

const struct tutti_setting tutti_setting_table[] = {
    {"NCCL_DEBUG", "WARN", "How much the library prints. ERROR and WARNING mean WARN.", CHOICE(debug, debug_levels),
     .synonyms = debug_synonyms},
    {"NCCL_DEBUG_FILE", NULL, "The file to which the library appends its messages, in place of stderr.",
     TEXT(debug_file, "a path, in which %h is the host name and %p is the pid")},
    {"NCCL_CONF_FILE", NULL, "The config file to read in place of ~/.rccl.conf and ~/.nccl.conf.",
     TEXT(conf_file, "a path")},
    {"NCCL_NET_PLUGIN", NULL, "The network plugins to try, in order, before Tutti's own networks.",
     TEXT(net_plugin, "a comma list of names or paths, STATIC_PLUGIN or none")},
    {"NCCL_NET", NULL, "The only network that may be used.", TEXT(net, "a network's name, such as Socket")},
    {"TUTTI_NET_DEVICES", "4", "The most network devices over which one transfer is spread.",
     NUMBER(net_devices, 1, 8)},
    {"NCCL_CROSS_NIC", "2",
     "0 keeps all traffic between devices of the same rail, for a fabric whose rails do not meet.",
     NUMBER(cross_nic, 0, 2)},
    {"TUTTI_NET_ABI", "12", "The newest version of the plugin ABI to look for.", NUMBER(net_abi, 6, 12)},
    {"NCCL_SOCKET_IFNAME", NULL, "The IP interfaces to use.",
     TEXT(socket_ifname,
          "a comma list of name prefixes; a leading ^ excludes the list, and a leading = matches whole names")},
    {"NCCL_SOCKET_FAMILY", "AF_UNSPEC", "The IP version to use.", CHOICE(socket_family, families)},
    {"NCCL_SOCKET_RETRY_CNT", "34",
     "How many times a plugin retries a TCP connection to a host that cannot be reached.",
     FOR_PLUGINS(socket_retry_count)},
    {"NCCL_SOCKET_RETRY_SLEEP_MSEC", "100",
     "The milliseconds by which the pause grows with each retry of a TCP connection.",
     FOR_PLUGINS(socket_retry_pause_ms)},
    {"NCCL_IB_DISABLE", "0", "1 switches the IB plugin off.", FOR_RDMA(ib_disable)},
    {"NCCL_IB_HCA", NULL, "The RDMA ports to use. If this is not set, the IB plugin uses the fastest group of ports.",
     TEXT(text_for_ib[0],
          "a comma list of PREFIX[:PORT[:RAIL[:PLANE]]]; a leading ^ excludes the list, and a leading = "
          "matches whole names")},
    {"NCCL_IB_GID_INDEX", NULL,
     "The index of the GID to use on RoCE. If this is not set, the IB plugin prefers a routable RoCE v2 GID.",
     FOR_RDMA(for_ib[0])},
    {"NCCL_IB_ADDR_FAMILY", "AF_INET", "The IP version to prefer among a RoCE port's GIDs.",
     TEXT(text_for_ib[1], "AF_INET or AF_INET6")},
    {"NCCL_IB_ADDR_RANGE", NULL, "The addresses to prefer among a RoCE port's GIDs.",
     TEXT(text_for_ib[2], "ADDRESS/BITS")},
    {"NCCL_IB_TIMEOUT", "20",
     "An RDMA device resends an unacknowledged packet after 4.096 microseconds times 2 to this power. 0 means never.",
     FOR_RDMA(ib_timeout)},
    {"NCCL_IB_RETRY_CNT", "7",
     "How many times an RDMA device resends an unacknowledged packet before the connection fails.",
     FOR_RDMA(ib_retry_count)},
    {"NCCL_IB_SL", NULL, "The service level. On InfiniBand it overrides trafficClass in ncclConfig_t.",
     FOR_RDMA(for_ib[1])},
    {"NCCL_IB_TC", NULL, "The traffic class. On RoCE it overrides trafficClass in ncclConfig_t.", FOR_RDMA(for_ib[2])},
    {"NCCL_IB_FIFO_TC", NULL, "The traffic class of a receiver's adverts on RoCE, if it is not the data's.",
     FOR_RDMA(for_ib[3])},
    {"NCCL_IB_ADAPTIVE_ROUTING", NULL,
     "1 sends large messages so that they can be routed adaptively. The default is 1 on InfiniBand and 0 on RoCE.",
     FOR_RDMA(for_ib[4])},
    {"NCCL_IB_AR_THRESHOLD", "8192", "The size in bytes above which NCCL_IB_ADAPTIVE_ROUTING applies.",
     FOR_RDMA(for_ib[5])},
    {"NCCL_IB_ECE_ENABLE", "1", "1 lets two RDMA devices agree on their vendor's options (ECE).", FOR_RDMA(for_ib[6])},
    {"NCCL_IB_QPS_PER_CONNECTION", "1", "The number of queue pairs over which a connection spreads its messages.",
     FOR_RDMA(for_ib[7])},
    {"NCCL_IB_PCI_RELAXED_ORDERING", "1",
     "1 or 2 registers memory with PCI relaxed ordering if the RDMA device supports it. GPU memory that receives data "
     "is "
     "excepted by default.",
     FOR_RDMA(for_ib[8])},
    {"NCCL_IB_PKEY", "0", "The index of the InfiniBand partition key.", FOR_RDMA(for_ib[9])},
    {"NCCL_IB_MQP_RETRY_CNT", "34",
     "How many times the IB plugin retries connecting a queue pair to a peer that cannot be reached.",
     FOR_RDMA(for_ib[10])},
    {"NCCL_IB_MQP_RETRY_SLEEP_MSEC", "100",
     "The milliseconds by which the pause grows with each retry of connecting a queue pair.", FOR_RDMA(for_ib[11])},
    {"RCCL_GDR_FLUSH_GPU_MEM_NO_RELAXED_ORDERING", "1",
     "1 makes the IB plugin register GPU memory that receives data without relaxed ordering.", FOR_RDMA(for_ib[12])},
    {"NCCL_GDR_FLUSH_DISABLE", "0", "1 makes the IB and OFI plugins skip the flush after a receive into GPU memory.",
     FOR_RDMA(for_ib[13])},
    {"NCCL_TOPO_FILE", NULL, "An XML file with the PCI tree of the GPUs and network devices, to use in place of sysfs.",
     TEXT(topo_file, "a path")},
    {"TUTTI_SOCKET_RENO_US", "20",
     "A socket changes its congestion control from BBR to Reno if its round trip takes less than this many "
     "microseconds.",
     NUMBER(socket_reno_us, 0, INT_MAX)},
    {"TUTTI_SOCKET_STREAMS", NULL,
     "The TCP connections over which a rank receives a peer's large transfers. If this is not set, a communicator of "
     "up to 16 "
     "ranks uses 4 between hosts, one of up to 64 uses 2, and a larger one uses 1.",
     NUMBER(socket_streams, 1, 8)},
    {"NCCL_COMM_ID", NULL,
     "The address at which rank 0 listens for the rendezvous, so that no unique id has to be passed to the ranks.",
     TEXT(comm_id, "HOST:PORT or [IPV6]:PORT")},
    {"TUTTI_JOB_KEY", NULL,
     "A secret that all ranks of the job share. It keeps strangers out when the launcher has no private way to pass "
     "the unique id.",
     SECRET(job_key, "any text")},
    {"NCCL_HOSTID", NULL, "Identifies the host. Ranks with different values never share memory.",
     TEXT(host_id, "any text")},
    {"NCCL_SHM_DISABLE", "0",
     "1 keeps ranks from sharing host memory, so that data in host buffers goes through the network plugin.",
     SWITCH(shm_disable)},
    {"NCCL_P2P_DISABLE", "0",
     "1 keeps ranks from accessing each other's buffers and GPUs, so that data is staged in host memory.",
     SWITCH(p2p_disable)},
    {"TUTTI_SHM_PULL", "1",
     "1 lets a receiver pull data from the buffer of a sender on the same host with process_vm_readv (CMA).",
     SWITCH(shm_pull)},
    {"TUTTI_PULL_FROM", "65536",
     "The smallest transfer, in bytes, that a receiver may pull (CMA) from a sender that has several receivers or "
     "shares its CPU. With 0 the receiver pulls even where staging is faster.",
     NUMBER(pull_from, 0, INT_MAX)},
    {"TUTTI_PULL_EXCHANGE_FROM", "131072",
     "The smallest transfer, in bytes, that a receiver may pull (CMA) from a sender that has one receiver and is also "
     "receiving. With 0 the receiver pulls even where staging is faster.",
     NUMBER(pull_exchange_from, 0, INT_MAX)},
    {"TUTTI_UNCACHED_FROM", "12582912",
     "The smallest output of a collective, in bytes, that is copied with stores that bypass the CPU's caches.",
     NUMBER(uncached_from, 1, INT_MAX)},
    {"TUTTI_SHM_MAP", "1",
     "1 lets ranks map each other's host buffers from ncclMemAlloc or tuttiMemAllocHost, for zero-copy transfers.",
     SWITCH(shm_map)},
    {"TUTTI_GPU", "auto",
     "The GPU runtime to use. auto picks the runtime that the program has loaded, or else one whose driver is present.",
     CHOICE(gpu, gpu_choices)},
    {"NCCL_MAX_CTAS", NULL,
     "The most GPU blocks that a collective uses; values above 64 count as 64. It overrides maxCTAs in ncclConfig_t. "
     "If neither is set, the limit is 32.",
     NUMBER(max_ctas, 1, INT_MAX)},
    {"NCCL_GRAPH_MIXING_SUPPORT", "1",
     "1 orders a graph's replays against the communicator's other work. With 0 the program must order its replays "
     "itself.",
     SWITCH(graph_mixing)},
    {"NCCL_GRAPH_REGISTER", "1",
     "1 lets a host's GPUs read a large captured call's buffers in place, as if they were registered. A program that "
     "maps other memory at a graph's addresses needs 0.",
     SWITCH(graph_register)},
    {"NCCL_NET_GDR_LEVEL", "PXB",
     "The greatest PCI distance between a GPU and a network device at which GPUDirect RDMA is used. LOC means never.",
     CHOICE(gdr_level, gdr_levels), .synonyms = gdr_synonyms, .maximum = 4},
    {"NCCL_DMABUF_ENABLE", NULL,
     "1 passes GPU memory to the network plugin as a dma-buf. If this is not set, only NVIDIA's GPUs use dma-buf.",
     SWITCH(dma_buf)},
    {"NCCL_ALGO", NULL, "The algorithms that the library may choose among. All ranks must agree.", FIELD(algorithms),
     .kind = TUTTI_ALGORITHM_LIST,
     .form = "[COLLECTIVE:][^]NAME,... with ; between lists, where NAME is Direct, TwoShot, Ring, Tree, "
             "RecursiveDoubling, HalvingDoubling, Bruck, TwoLevel, TwoLevelTree (the same as Tree) or Chain"},
    {"TUTTI_TUNING_FILE", NULL, "A config file that `tutti tune` has written.", TEXT(tuning_file, "a path")},
    {"TUTTI_SHM_ROUND_NS", "300",
     "The cost model's nanoseconds of waiting for a peer in each round over shared memory. All ranks must agree.",
     NUMBER(shm_link.round_ns, 0, INT_MAX)},
    {"TUTTI_SHM_MESSAGE_NS", "50",
     "The cost model's nanoseconds of a rank's work for each message over shared memory. All ranks must agree.",
     NUMBER(shm_link.message_ns, 0, INT_MAX)},
    {"TUTTI_SHM_MB_PER_S", "10000",
     "The cost model's bandwidth of a rank over shared memory, in MB/s. All ranks must agree.",
     NUMBER(shm_link.megabytes_per_second, 1, INT_MAX)},
    {"TUTTI_NET_ROUND_NS", "8000",
     "The cost model's nanoseconds of waiting for a peer in each round over the network. The default is for sockets; "
     "other networks are priced from the latency that they report. All ranks must agree.",
     NUMBER(net_link.round_ns, 0, INT_MAX)},
    {"TUTTI_NET_MESSAGE_NS", "3000",
     "The cost model's nanoseconds of a rank's work for each message over the network. The default is for sockets; "
     "other networks get 500. All ranks must agree.",
     NUMBER(net_link.message_ns, 0, INT_MAX)},
    {"TUTTI_NET_MB_PER_S", "3300",
     "The cost model's bandwidth of a rank over the network, in MB/s. The default is for sockets; other networks are "
     "priced from the speed that they report. All ranks must agree.",
     NUMBER(net_link.megabytes_per_second, 1, INT_MAX)},
    {"TUTTI_DETERMINISTIC", "0",
     "1 makes every reduction combine its inputs in rank order and round only once, whatever NCCL_ALGO says. All ranks "
     "must agree.",
     SWITCH(deterministic)},
    {"TUTTI_FP8", "ocp", "The encoding of 8-bit floats in host buffers. All ranks must agree.",
     CHOICE(fp8, fp8_encodings)},
    {"TUTTI_CPU_KERNELS", "auto", "The set of CPU reduce kernels to use. All sets give bit-identical results.",
     CHOICE(cpu_kernels, tutti_cpu_kernel_choices)},
    {"TUTTI_CPU_THREADS", NULL,
     "The threads, with the caller's, among which a rank shares a large reduction or copy of host buffers. If this is "
     "not set, a rank uses up to 4 of the CPUs that are its own.",
     NUMBER(cpu_threads, 1, TUTTI_MOST_THREADS)},
    {"NCCL_COMM_BLOCKING", NULL, "Overrides the blocking field of ncclConfig_t.", SWITCH(blocking)},
    {"TUTTI_TIMEOUT", "1800",
     "The seconds that init or a call may wait with no progress before it fails with ncclTimeout. 0 means no limit. "
     "The default does not apply to calls on a GPU.",
     NUMBER(timeout, 0, INT_MAX)},
    {"TUTTI_STALL_WARNING", "60",
     "The seconds that a call may wait with no progress before it prints a warning that names the ranks that hold it "
     "up. 0 means never.",
     NUMBER(stall_warning, 0, INT_MAX)},
    {"TUTTI_HOST_TIMEOUT", "30",
     "The seconds within which a silent host or network link is declared down. 0 means never. On an RDMA network the "
     "default grows with NCCL_IB_TIMEOUT.",
     NUMBER(host_timeout, 0, 86400)},
    {"TUTTI_TRACE", NULL, "The file to which the library adds a timeline of its calls, for Perfetto.",
     TEXT(trace, "a path, in which %h is the host name and %p is the pid")},
    {"NCCL_PROFILER_PLUGIN", NULL, "The profiler plugin, in place of librccl-profiler.so or libnccl-profiler.so.",
     TEXT(profiler_plugin, "a name or a path, STATIC_PLUGIN or none")},
    {"TUTTI_RANK", NULL, "This process's rank, for tuttiCommInitFromEnv.", NUMBER(rank, 0, TUTTI_MAX_RANKS - 1)},
    {"TUTTI_NRANKS", NULL, "The number of ranks, for tuttiCommInitFromEnv.", NUMBER(nranks, 1, TUTTI_MAX_RANKS)},
    {"TUTTI_UNIQUE_ID", NULL, "The unique id with which tuttiCommInitFromEnv finds the other ranks.",
     SECRET(unique_id, "an ncclUniqueId in hexadecimal")},
    {0},
};
