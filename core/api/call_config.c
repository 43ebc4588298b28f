/* The collectives that take an ncclCollConfig_t, and what that does to a call. */
#include "core/api/api.h"

#include <ctype.h>
#include <strings.h>

/* ---- algSelection. A comma is "or", a plus is "and", and a caret is "not". A word stands for every name that starts
 * with it. NCCL's names include a protocol, which Tutti chooses by itself. But "^RING_LL" must still leave a ring, so a
 * set has a bit for each algorithm, and further bits for the LL forms. ---- */

enum { RING_LL = TUTTI_ALGORITHM_COUNT, RING_LL128, TREE_LL, TREE_LL128, LONGEST_WORD = 32 };

static const struct {
    const char *name;
    unsigned set;
} nccl_names[] = {
    {"RING_SIMPLE", 1 << TUTTI_RING},
    {"RING_LL", 1 << RING_LL},
    {"RING_LL128", 1 << RING_LL128},
    {"TREE_SIMPLE", 1 << TUTTI_TREE},
    {"TREE_LL", 1 << TREE_LL},
    {"TREE_LL128", 1 << TREE_LL128},
    {"PAT_SIMPLE", 1 << TUTTI_BRUCK | 1 << TUTTI_TWO_LEVEL},
    {"SYMK", 1 << TUTTI_DIRECT | 1 << TUTTI_TWO_SHOT}, /* NCCL's symmetric kernels, whose names all start so */
    {"NVLS_SIMPLE", 0},
    {"NVLSTREE_SIMPLE", 0},
    {"COLLNET_DIRECT_SIMPLE", 0},
    {"COLLNET_CHAIN_SIMPLE", 0},
};

/* Returns false if no name starts with the word. */
static bool look_up(const char *word, unsigned *set) {
    const size_t length = strncasecmp(word, "SYMK_", strlen("SYMK_")) == 0 ? strlen("SYMK") : strlen(word);
    bool is_known = false;
    *set = 0;
    for (size_t i = 0; i < TUTTI_LENGTH(nccl_names); i++) {
        if (strncasecmp(nccl_names[i].name, word, length) == 0) {
            *set |= nccl_names[i].set;
            is_known = true;
        }
    }
    for (int algorithm = 0; algorithm < TUTTI_ALGORITHM_COUNT; algorithm++)
        *set |= (unsigned)(strncasecmp(tutti_algorithm_names[algorithm], word, length) == 0) << algorithm;
    return length && (is_known || *set);
}

/* Gives a bit for each algorithm, or all bits if the text has no word. Returns false for a word that is not known. */
static bool parse_selection(const char *text, unsigned *algorithms) {
    unsigned selected = 0, term = ~0u;
    bool has_words = false, term_has_words = false;
    do {
        char word[LONGEST_WORD] = "";
        size_t length = 0;
        unsigned set;
        for (; *text && *text != ',' && *text != '+'; text++)
            if (!isspace((unsigned char)*text) && length < sizeof word - 1)
                word[length++] = *text;
        if (length) {
            if (!look_up(word + (*word == '^'), &set))
                return false;
            term &= *word == '^' ? ~set : set;
            has_words = term_has_words = true;
        }
        if (*text != '+' && term_has_words) {
            selected |= term;
            term = ~0u;
            term_has_words = false;
        }
    } while (*text++);
    selected |= selected & (1 << RING_LL | 1 << RING_LL128) ? 1 << TUTTI_RING : 0;
    selected |= selected & (1 << TREE_LL | 1 << TREE_LL128) ? 1 << TUTTI_TREE : 0;
    *algorithms = has_words ? selected : ~0u;
    return true;
}

/* Returns null, or why the selection cannot be met. All ranks come to the same answer. As in NCCL, NCCL_ALGO comes
 * first. */
static const char *select_algorithm(const char *selection, struct tutti_operation *operation) {
    enum { ALL = (1 << TUTTI_ALGORITHM_COUNT) - 1 };
    const struct tutti_plan_cache *plans = &operation->backend->plans;
    struct tutti_call *call = &operation->call;
    struct tutti_policy policy = plans->policy;
    unsigned wanted;
    if (!parse_selection(selection, &wanted))
        return "has a name that is not an algorithm's";
    if ((wanted & ALL) == ALL || policy.allowed[call->collective] != ALL || operation->skipped ||
        plans->topology.nranks == 1)
        return NULL;
    policy.allowed[call->collective] = (uint16_t)(wanted & ALL);
    const enum tutti_algorithm algorithm = tutti_plan_choose(call, &plans->topology, &policy);
    if (!(wanted >> algorithm & 1))
        return "leaves no algorithm that can run this call";
    call->selection = (uint8_t)(1 + algorithm);
    return NULL;
}

static ncclResult_t read_config(const char *function, const ncclCollConfig_t *given, ncclCollConfig_t *config) {
    enum { ALL_POLICIES = NCCL_CTA_POLICY_EFFICIENCY | NCCL_CTA_POLICY_ZERO };
    if (given->size < offsetof(ncclCollConfig_t, ext) || given->magic != NCCL_API_MAGIC)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: the config was not initialised with NCCL_COLLCONFIG_INITIALIZER",
                          function);
    *config = (ncclCollConfig_t)NCCL_COLLCONFIG_INITIALIZER;
    memcpy(config, given, tutti_min(given->size, sizeof *config));
    if (config->forceAlgSelection & ~1)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: the config's forceAlgSelection is %d, but must be 0 or 1", function,
                          config->forceAlgSelection);
    if (config->CTAPolicy != NCCL_CONFIG_UNDEF_INT && config->CTAPolicy & ~ALL_POLICIES)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: the config's CTAPolicy is %d, but must be from 0 to %d", function,
                          config->CTAPolicy, ALL_POLICIES);
    return ncclSuccess;
}

ncclResult_t tutti_configure_call(const char *function, ncclComm_t comm, const ncclCollConfig_t *given,
                                  struct tutti_operation *operation) {
    ncclCollConfig_t config;
    ncclResult_t result = read_config(function, given, &config);
    if (result)
        return result;
    const char *obstacle = config.algSelection ? select_algorithm(config.algSelection, operation) : NULL;
    if (obstacle && config.forceAlgSelection)
        return TUTTI_FAIL(ncclInvalidArgument,
                          "%s: the config's algSelection, \"%s\", %s. With forceAlgSelection = 0, Tutti chooses one",
                          function, config.algSelection, obstacle);
    if (obstacle)
        tutti_log(NCCL_LOG_INFO, "%s: the config's algSelection, \"%s\", %s, so Tutti chooses one", function,
                  config.algSelection, obstacle);
    if (operation->on_gpu && config.maxCTAs > 0 && config.maxCTAs <= TUTTI_HIGHEST_CHANNEL_LIMIT)
        operation->call.channel_limit = (uint8_t)config.maxCTAs;
    operation->profiler_tag = config.userProfilerTag;
    operation->launch_event = config.launchCompletionEvent;
    if (!operation->launch_event || operation->on_gpu)
        return ncclSuccess;
    if (operation->skipped && comm->gpu && comm->gpu->table->record_event) /* no launch will */
        return comm->gpu->table->record_event(comm->gpu, operation->launch_event, operation->stream);
    return TUTTI_FAIL(ncclInvalidArgument, "%s: the config has a launchCompletionEvent, but the call runs on the host",
                      function);
}

#define SUBMIT(name, kind, ...)                                                                                        \
    tutti_submit_collective(                                                                                           \
        name, &(struct tutti_operation){TUTTI_CALL(kind, __VA_ARGS__), .input = sendbuff, .output = recvbuff}, comm,   \
        stream, config)

ncclResult_t pncclAllReduceConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                                  ncclRedOp_t op, ncclComm_t comm, hipStream_t stream, const ncclCollConfig_t *config) {
    return SUBMIT("ncclAllReduceConfig", TUTTI_ALL_REDUCE, .count = count, .op = (int)op);
}
TUTTI_EXPORT(ncclAllReduceConfig);

ncclResult_t pncclReduceConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                               ncclRedOp_t op, int root, ncclComm_t comm, hipStream_t stream,
                               const ncclCollConfig_t *config) {
    return SUBMIT("ncclReduceConfig", TUTTI_REDUCE, .count = count, .op = (int)op, .root = root);
}
TUTTI_EXPORT(ncclReduceConfig);

ncclResult_t pncclReduceScatterConfig(const void *sendbuff, void *recvbuff, size_t recvcount, ncclDataType_t datatype,
                                      ncclRedOp_t op, ncclComm_t comm, hipStream_t stream,
                                      const ncclCollConfig_t *config) {
    return SUBMIT("ncclReduceScatterConfig", TUTTI_REDUCE_SCATTER, .count = recvcount, .op = (int)op);
}
TUTTI_EXPORT(ncclReduceScatterConfig);

ncclResult_t pncclAllGatherConfig(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                                  ncclComm_t comm, hipStream_t stream, const ncclCollConfig_t *config) {
    return SUBMIT("ncclAllGatherConfig", TUTTI_ALL_GATHER, .count = sendcount);
}
TUTTI_EXPORT(ncclAllGatherConfig);

ncclResult_t pncclBroadcastConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, int root,
                                  ncclComm_t comm, hipStream_t stream, const ncclCollConfig_t *config) {
    return SUBMIT("ncclBroadcastConfig", TUTTI_BROADCAST, .count = count, .root = root);
}
TUTTI_EXPORT(ncclBroadcastConfig);

ncclResult_t pncclGatherConfig(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                               int root, ncclComm_t comm, hipStream_t stream, const ncclCollConfig_t *config) {
    return SUBMIT("ncclGatherConfig", TUTTI_GATHER, .count = sendcount, .root = root);
}
TUTTI_EXPORT(ncclGatherConfig);

ncclResult_t pncclScatterConfig(const void *sendbuff, void *recvbuff, size_t recvcount, ncclDataType_t datatype,
                                int root, ncclComm_t comm, hipStream_t stream, const ncclCollConfig_t *config) {
    return SUBMIT("ncclScatterConfig", TUTTI_SCATTER, .count = recvcount, .root = root);
}
TUTTI_EXPORT(ncclScatterConfig);

ncclResult_t pncclAlltoAllConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                                 ncclComm_t comm, hipStream_t stream, const ncclCollConfig_t *config) {
    return SUBMIT("ncclAlltoAllConfig", TUTTI_ALL_TO_ALL, .count = count);
}
TUTTI_EXPORT(ncclAlltoAllConfig);
