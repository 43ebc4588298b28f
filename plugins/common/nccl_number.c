#include "plugins/common/nccl_number.h"

#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const struct {
    const char *name;
    struct tutti_number_range range;
} plugin_ranges[] = {
    {"NCCL_SOCKET_RETRY_CNT", {0, INT_MAX, TUTTI_AMOUNT}},
    {"NCCL_SOCKET_RETRY_SLEEP_MSEC", {0, INT_MAX, TUTTI_AMOUNT}},
    {"NCCL_IB_DISABLE", {0, 1, TUTTI_DISABLER}},
    {"NCCL_IB_GID_INDEX", {0, UINT8_MAX, TUTTI_CODE}},
    {"NCCL_IB_TIMEOUT", {0, 31, TUTTI_AMOUNT}},
    {"NCCL_IB_RETRY_CNT", {0, 7, TUTTI_AMOUNT}},
    {"NCCL_IB_PKEY", {0, UINT16_MAX, TUTTI_CODE}},
    {"NCCL_IB_SL", {0, 15, TUTTI_CODE}},
    {"NCCL_IB_TC", {0, UINT8_MAX, TUTTI_CODE}},
    {"NCCL_IB_FIFO_TC", {0, UINT8_MAX, TUTTI_CODE}},
    {"NCCL_IB_ADAPTIVE_ROUTING", {0, 1, TUTTI_FLAG}},
    {"NCCL_IB_AR_THRESHOLD", {0, INT_MAX, TUTTI_AMOUNT}},
    {"NCCL_IB_ECE_ENABLE", {0, 1, TUTTI_FLAG}},
    {"NCCL_IB_QPS_PER_CONNECTION", {1, TUTTI_IB_MAX_QUEUE_PAIRS, TUTTI_AMOUNT}},
    {"NCCL_IB_PCI_RELAXED_ORDERING", {0, 2, TUTTI_FLAG}},
    {"NCCL_IB_MQP_RETRY_CNT", {0, INT_MAX, TUTTI_AMOUNT}},
    {"NCCL_IB_MQP_RETRY_SLEEP_MSEC", {0, INT_MAX, TUTTI_AMOUNT}},
    {"RCCL_GDR_FLUSH_GPU_MEM_NO_RELAXED_ORDERING", {0, 1, TUTTI_FLAG}},
    {"NCCL_GDR_FLUSH_DISABLE", {0, 1, TUTTI_DISABLER}},
};

const struct tutti_number_range *tutti_plugin_range(const char *name) {
    for (size_t i = 0; i < sizeof plugin_ranges / sizeof *plugin_ranges; i++)
        if (strcmp(plugin_ranges[i].name, name) == 0)
            return &plugin_ranges[i].range;
    return NULL;
}

static const char *skip_padding(const char *text) {
    return text + strspn(text, TUTTI_PADDING);
}

int tutti_flag_word(const char *text) {
    static const char words[][6] = {"0", "1", "false", "true", "off", "on", "no", "yes"};
    for (int i = 0; i < (int)(sizeof words / sizeof *words); i++)
        if (strncasecmp(text, words[i], strlen(words[i])) == 0 && !*skip_padding(text + strlen(words[i])))
            return i % 2;
    return -1;
}

/* Returns false if the text starts with no number. As in NCCL, whatever follows the number is dropped. NCCL reads 010
 * as octal, which nobody means, so that is decimal here but is not clean either. */
static bool find_number(const char *text, enum tutti_number_kind kind, long long *number, bool *is_clean) {
    int word = tutti_flag_word(text);
    *number = word;
    *is_clean = true;
    if (word == 0 ? kind >= TUTTI_FLAG : word == 1 && kind == TUTTI_FLAG)
        return true;
    char *end;
    *number = strtoll(text, &end, strncasecmp(text, "0x", 2) == 0 ? 16 : 10);
    *is_clean = !*skip_padding(end) && *number == strtoll(text, NULL, 0);
    return end != text;
}

bool tutti_nccl_number_read(const char *text, struct tutti_number_range range, int *value,
                            char remark[TUTTI_REMARK_BYTES]) {
    long long number;
    bool is_clean;
    text = skip_padding(text);
    bool is_usable = find_number(text, range.kind, &number, &is_clean);
    /* NCCL's own defaults for such settings are -1 and -2. */
    bool means_unset = is_usable && is_clean && (range.kind == TUTTI_CODE || range.kind == TUTTI_FLAG) &&
                       (number == -1 || number == -2);
    if (!*text || means_unset)
        return true;
    if (is_usable && (number < range.least || number > range.most)) {
        is_usable = range.kind == TUTTI_DISABLER || (range.kind == TUTTI_AMOUNT && number > range.most);
        is_clean = false;
        number = range.most;
    }
    if (is_usable)
        *value = (int)number;
    int used =
        snprintf(remark, TUTTI_REMARK_BYTES, "is not a plain number from %d to %d, and ", range.least, range.most);
    snprintf(remark + used, TUTTI_REMARK_BYTES - (size_t)used, is_usable ? "counts as %d" : "is ignored", *value);
    return is_usable && is_clean;
}
