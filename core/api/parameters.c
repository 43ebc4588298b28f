/* The ncclParam* functions, which show the settings table. A handle is a row of the table, and each call reads the
 * value that a new communicator would get. Secrets are left out. */
#include "core/api/api.h"

#include "core/util/settings.h"
#include "core/util/system.h"

#include <string.h>

/* NCCL exports this, but its header does not declare it. */
__attribute__((visibility("default"))) void ncclResetDebugInitInternal(void), pncclResetDebugInitInternal(void);

/* Both are under TUTTI_LOCK_ENVIRONMENT. Each different text that a caller has got stays valid for good. */
static struct kept_text {
    struct kept_text *next;
    char text[];
} * kept_texts;
static const char **keys;

static bool is_shown(const struct tutti_setting *setting) {
    return setting->kind != TUTTI_SECRET;
}

static const struct tutti_setting *setting_of(ncclParamHandle_t handle) {
    return (const struct tutti_setting *)handle;
}

static const char *keep_text(const char *text) {
    struct kept_text *kept = kept_texts;
    while (kept && strcmp(kept->text, text) != 0)
        kept = kept->next;
    size_t size = strlen(text) + 1;
    if (!kept && (kept = malloc(sizeof *kept + size))) {
        kept->next = kept_texts;
        memcpy(kept->text, text, size);
        kept_texts = kept;
    }
    return kept ? kept->text : NULL;
}

/* A value that is not set is the empty text, and the number -1. */
struct value {
    const char *text;
    bool is_number;
    int number;
};

static ncclResult_t read_value(const char *function, ncclParamHandle_t handle, const void *out, struct value *value) {
    struct tutti_settings settings;
    char digits[TUTTI_DIGITS_BYTES];
    ncclResult_t result = tutti_check_pointer(handle, function, "the handle");
    if (result || (result = tutti_check_pointer(out, function, "the place for the value")) ||
        (result = tutti_settings_load(&settings)))
        return result;
    const int *number = tutti_setting_number(&settings, setting_of(handle));
    const char *text = tutti_setting_text(&settings, setting_of(handle), digits);
    tutti_lock(TUTTI_LOCK_ENVIRONMENT);
    *value = (struct value){keep_text(text ? text : ""), number != NULL, number ? *number : -1};
    tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
    tutti_settings_free(&settings);
    return value->text ? ncclSuccess : TUTTI_OUT_OF_MEMORY("a setting's value");
}

ncclResult_t pncclParamBind(ncclParamHandle_t *out, const char *key) {
    ncclResult_t result = tutti_check_pointer(out, "ncclParamBind", "out");
    if (result || (result = tutti_check_pointer(key, "ncclParamBind", "key")))
        return result;
    for (const struct tutti_setting *setting = tutti_setting_table; setting->name; setting++) {
        if (is_shown(setting) && strcmp(setting->name, key) == 0) {
            *out = (ncclParamHandle_t)setting;
            return ncclSuccess;
        }
    }
    /* Programs probe for keys, so this is no warning. */
    char problem[TUTTI_MESSAGE_BYTES] = "";
    tutti_append(problem, sizeof problem, "%.200s is not a setting that Tutti shows", key);
    tutti_set_last_error(problem);
    return ncclInvalidArgument;
}
TUTTI_EXPORT(ncclParamBind);

static ncclResult_t read_number(const char *function, ncclParamHandle_t handle, const void *out, int least, int most,
                                int *number) {
    struct value value;
    ncclResult_t result = read_value(function, handle, out, &value);
    if (result)
        return result;
    if (!value.is_number)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: %s is text", function, setting_of(handle)->name);
    if (value.number < least || value.number > most)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: %s is %d, which does not fit", function, setting_of(handle)->name,
                          value.number);
    *number = value.number;
    return ncclSuccess;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): a type cannot have them */
#define DEFINE_GETTER(name, type, least, most)                                                                         \
    ncclResult_t p##name(ncclParamHandle_t h, type *out) {                                                             \
        int number;                                                                                                    \
        ncclResult_t result = read_number(#name, h, out, least, most, &number);                                        \
        if (!result)                                                                                                   \
            *out = (type)number;                                                                                       \
        return result;                                                                                                 \
    }                                                                                                                  \
    TUTTI_EXPORT(name)
/* NOLINTEND(bugprone-macro-parentheses) */

DEFINE_GETTER(ncclParamGetI8, int8_t, INT8_MIN, INT8_MAX);
DEFINE_GETTER(ncclParamGetI16, int16_t, INT16_MIN, INT16_MAX);
DEFINE_GETTER(ncclParamGetI32, int32_t, INT_MIN, INT_MAX);
DEFINE_GETTER(ncclParamGetI64, int64_t, INT_MIN, INT_MAX);
DEFINE_GETTER(ncclParamGetU8, uint8_t, 0, UINT8_MAX);
DEFINE_GETTER(ncclParamGetU16, uint16_t, 0, UINT16_MAX);
DEFINE_GETTER(ncclParamGetU32, uint32_t, 0, INT_MAX);
DEFINE_GETTER(ncclParamGetU64, uint64_t, 0, INT_MAX);

ncclResult_t pncclParamGetStr(ncclParamHandle_t h, const char **out) {
    struct value value;
    ncclResult_t result = read_value("ncclParamGetStr", h, out, &value);
    if (result)
        return result;
    if (value.is_number && !setting_of(h)->choices)
        return TUTTI_FAIL(ncclInvalidArgument, "ncclParamGetStr: %s is a number", setting_of(h)->name);
    *out = value.text;
    return ncclSuccess;
}
TUTTI_EXPORT(ncclParamGetStr);

ncclResult_t pncclParamGet(ncclParamHandle_t h, void *out, int maxLen, int *len) {
    struct value value;
    ncclResult_t result = tutti_check_pointer(len, "ncclParamGet", "len");
    if (result || (result = read_value("ncclParamGet", h, out, &value)))
        return result;
    int size = (int)(value.is_number ? sizeof value.number : strlen(value.text) + 1);
    *len = 0;
    if (size > maxLen)
        return TUTTI_FAIL(ncclInvalidArgument, "ncclParamGet: %s has %d bytes, and maxLen is %d", setting_of(h)->name,
                          size, maxLen);
    memcpy(out, value.is_number ? (const void *)&value.number : value.text, (size_t)size);
    *len = size;
    return ncclSuccess;
}
TUTTI_EXPORT(ncclParamGet);

ncclResult_t pncclParamGetParameter(const char *key, const char **value, int *valueLen) {
    static const char function[] = "ncclParamGetParameter";
    ncclParamHandle_t handle;
    struct value found;
    ncclResult_t result = tutti_check_pointer(key, function, "key");
    if (result || (result = tutti_check_pointer(value, function, "value")) ||
        (result = tutti_check_pointer(valueLen, function, "valueLen")))
        return result;
    result = pncclParamBind(&handle, key);
    if (!result)
        result = read_value(function, handle, value, &found);
    *value = result ? NULL : found.text;
    *valueLen = result ? 0 : (int)strlen(found.text);
    return result;
}
TUTTI_EXPORT(ncclParamGetParameter);

ncclResult_t pncclParamGetAllParameterKeys(const char ***table, int *tableLen) {
    ncclResult_t result = tutti_check_pointer(table, "ncclParamGetAllParameterKeys", "table");
    if (result || (result = tutti_check_pointer(tableLen, "ncclParamGetAllParameterKeys", "tableLen")))
        return result;
    size_t count = 0;
    for (const struct tutti_setting *setting = tutti_setting_table; setting->name; setting++)
        count += is_shown(setting);
    tutti_lock(TUTTI_LOCK_ENVIRONMENT);
    if (!keys && (keys = calloc(count + 1, sizeof *keys))) {
        const char **next = keys;
        for (const struct tutti_setting *setting = tutti_setting_table; setting->name; setting++)
            if (is_shown(setting))
                *next++ = setting->name;
    }
    *table = keys;
    tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
    *tableLen = *table ? (int)count : 0;
    return *table ? ncclSuccess : TUTTI_OUT_OF_MEMORY("the settings' names");
}
TUTTI_EXPORT(ncclParamGetAllParameterKeys);

/* As in NCCL, it prints to stdout whatever NCCL_DEBUG says. */
void pncclParamDumpAll(void) {
    struct tutti_settings settings;
    if (tutti_settings_load(&settings) != ncclSuccess)
        return;
    for (const struct tutti_setting *setting = tutti_setting_table; setting->name; setting++) {
        char digits[TUTTI_DIGITS_BYTES];
        const struct tutti_assignment *given = tutti_settings_find(&settings, setting->name);
        const char *text = tutti_setting_text(&settings, setting, digits);
        if (is_shown(setting))
            printf("%s=%s (%s)\n    %s\n", setting->name, text ? text : "", given ? given->source : "default",
                   setting->help);
    }
    tutti_settings_free(&settings);
}
TUTTI_EXPORT(ncclParamDumpAll);

/* Taking a snapshot configures the log. */
void pncclResetDebugInitInternal(void) {
    struct tutti_settings settings;
    if (tutti_settings_load(&settings) == ncclSuccess)
        tutti_settings_free(&settings);
}
TUTTI_EXPORT(ncclResetDebugInitInternal);

void pncclResetDebugInit(void) {
    pncclResetDebugInitInternal();
}
TUTTI_EXPORT(ncclResetDebugInit);
