#include "plugins/net-ofi/gpu.h"

#include <dlfcn.h>

#define ROCR "libhsa-runtime64.so.1"
#define CUDA "libcuda.so.1"

enum { HSA_AGENT_INFO_DEVICE = 17, HSA_DEVICE_TYPE_GPU = 1, HSA_STATUS_INFO_BREAK = 1 };
enum { CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9 };

/* The start of hsa_amd_pointer_info_t. The runtime fills in as much as `size` says. */
struct pointer_info {
    uint32_t size, type;
    void *agent_base, *host_base;
    size_t bytes;
    void *user_data;
    uint64_t owner;
};

struct agent_search {
    int (*get_info)(uint64_t agent, int attribute, void *value);
    uint64_t owner;
    int gpus_before;
};

/* The library stays loaded, since the handle is never closed. */
static void *find_loaded(const char *name) {
    return dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
}

enum fi_hmem_iface ofi_gpu_kind(void) {
    return find_loaded(ROCR) ? FI_HMEM_ROCR : find_loaded(CUDA) ? FI_HMEM_CUDA : FI_HMEM_SYSTEM;
}

static int visit_agent(uint64_t agent, void *argument) {
    struct agent_search *search = argument;
    int type = 0;
    if (agent == search->owner)
        return HSA_STATUS_INFO_BREAK;
    search->gpus_before += search->get_info(agent, HSA_AGENT_INFO_DEVICE, &type) == 0 && type == HSA_DEVICE_TYPE_GPU;
    return 0;
}

/* ROCr lists CPUs among its agents, and only the GPUs count. */
static int find_rocr_index(void *runtime, const void *memory) {
    int (*describe)(const void *, struct pointer_info *, void *, void *, void *) =
        (__typeof__(describe))dlsym(runtime, "hsa_amd_pointer_info");
    int (*iterate)(int (*)(uint64_t, void *), void *) = (__typeof__(iterate))dlsym(runtime, "hsa_iterate_agents");
    struct agent_search search = {.get_info = (__typeof__(search.get_info))dlsym(runtime, "hsa_agent_get_info")};
    struct pointer_info info = {.size = sizeof info};
    if (!describe || !iterate || !search.get_info || describe(memory, &info, NULL, NULL, NULL) != 0)
        return 0;
    search.owner = info.owner;
    return iterate(visit_agent, &search) == HSA_STATUS_INFO_BREAK ? search.gpus_before : 0;
}

static int find_cuda_index(void *runtime, const void *memory) {
    int (*ask)(void *, int, unsigned long long) = (__typeof__(ask))dlsym(runtime, "cuPointerGetAttribute");
    int index = 0;
    return ask && ask(&index, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (uintptr_t)memory) == 0 ? index : 0;
}

int ofi_gpu_index(enum fi_hmem_iface kind, const void *memory) {
    void *runtime = find_loaded(kind == FI_HMEM_ROCR ? ROCR : CUDA);
    return !runtime ? 0 : kind == FI_HMEM_ROCR ? find_rocr_index(runtime, memory) : find_cuda_index(runtime, memory);
}
