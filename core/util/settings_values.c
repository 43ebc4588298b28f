/* Turns one setting's text into its value, and back. A TUTTI_* value must be exact. NCCL runs with any text in its
 * settings, so an NCCL_* or RCCL_* value that is not exact is clamped or leaves the default in force. */
#include "core/util/settings.h"

#include "core/util/log.h"

#include <string.h>

static struct tutti_number_range range_of(const struct tutti_setting *setting) {
    return setting->kind == TUTTI_PLUGIN_NUMBER ? *tutti_plugin_range(setting->name)
           : setting->kind == TUTTI_SWITCH
               ? (struct tutti_number_range){0, 1, TUTTI_FLAG}
               : (struct tutti_number_range){setting->minimum, setting->maximum, TUTTI_AMOUNT};
}

void tutti_setting_describe_values(const struct tutti_setting *setting, char *text, size_t size) {
    struct tutti_number_range range = range_of(setting);
    *text = '\0';
    if (setting->form)
        tutti_append(text, size, "%s", setting->form);
    for (int i = 0; setting->choices && setting->choices[i]; i++)
        tutti_append(text, size, "%s%s", i == 0 ? "" : setting->choices[i + 1] ? ", " : " or ", setting->choices[i]);
    if (range.most == range.least + 1)
        tutti_append(text, size, "%d or %d", range.least, range.most);
    else if (range.most)
        tutti_append(text, size, "%sa whole number from %d to %d", *text ? ", or " : "", range.least, range.most);
}

static int find_choice(const struct tutti_setting *setting, const char *text) {
    for (const char *const *pair = setting->synonyms; pair && *pair; pair += 2)
        if (strcasecmp(text, pair[0]) == 0)
            text = pair[1];
    for (int i = 0; setting->choices[i]; i++)
        if (strcasecmp(text, setting->choices[i]) == 0)
            return i;
    return -1;
}

/* Returns -1 unless the text is exactly one of the setting's values. */
static int read_exactly(const struct tutti_setting *setting, const char *text) {
    if (setting->kind == TUTTI_CHOICE)
        return find_choice(setting, text);
    if (setting->kind == TUTTI_SWITCH)
        return tutti_flag_word(text);
    char *end;
    long long number = strtoll(text, &end, 10);
    return *end || number < range_of(setting).least || number > range_of(setting).most ? -1 : (int)number;
}

static bool reject(const struct tutti_setting *setting, char remark[TUTTI_REMARK_BYTES]) {
    char values[TUTTI_REMARK_BYTES];
    tutti_setting_describe_values(setting, values, sizeof values);
    *remark = '\0';
    tutti_append(remark, TUTTI_REMARK_BYTES,
                 tutti_is_own_setting(setting->name) ? "is not valid: it takes %s" : "is ignored: it takes %s", values);
    return false;
}

bool tutti_setting_parse(struct tutti_settings *settings, const struct tutti_setting *setting, const char *text,
                         char remark[TUTTI_REMARK_BYTES]) {
    void *field = (char *)settings + setting->offset;
    if (setting->kind == TUTTI_TEXT || setting->kind == TUTTI_SECRET) {
        *(const char **)field = text ? text : setting->fallback;
        return true;
    }
    if (setting->kind == TUTTI_ALGORITHM_LIST) {
        if (tutti_algorithm_list_parse(text, field))
            return true;
        tutti_algorithm_list_parse(NULL, field);
        return reject(setting, remark);
    }
    int *number = field;
    *number = setting->fallback ? read_exactly(setting, setting->fallback) : -1;
    if (!text)
        return true;
    bool is_number = setting->kind != TUTTI_CHOICE ||
                     (setting->maximum && *text >= '0' && *text <= '9' && find_choice(setting, text) < 0);
    if (is_number && !tutti_is_own_setting(setting->name))
        return tutti_nccl_number_read(text, range_of(setting), number, remark);
    int exact = read_exactly(setting, text);
    if (exact < 0)
        return reject(setting, remark);
    *number = exact;
    return true;
}

const int *tutti_setting_number(const struct tutti_settings *settings, const struct tutti_setting *setting) {
    return setting->form ? NULL : (const int *)((const char *)settings + setting->offset);
}

const char *tutti_setting_text(const struct tutti_settings *settings, const struct tutti_setting *setting,
                               char digits[TUTTI_DIGITS_BYTES]) {
    const int *number = tutti_setting_number(settings, setting);
    if (!number) {
        const struct tutti_assignment *given = tutti_settings_find(settings, setting->name);
        return given ? given->value : setting->fallback;
    }
    snprintf(digits, TUTTI_DIGITS_BYTES, "%d", *number);
    return *number < 0 ? NULL : setting->choices ? setting->choices[*number] : digits;
}
