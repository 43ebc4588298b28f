#include "plugins/common/tuning.h"

#include "plugins/common/host.h"
#include "plugins/common/nccl_number.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

enum { MAX_WARNINGS = 32, WARNING_BYTES = 256 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char warnings[MAX_WARNINGS][WARNING_BYTES];
static int warnings_kept, warnings_given;

void tutti_plugin_keep_warning(const char *format, ...) {
    char text[WARNING_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments); /* NOLINT(clang-analyzer-valist.Uninitialized) */
    va_end(arguments);
    pthread_mutex_lock(&lock);
    int place = 0;
    while (place < warnings_kept && strcmp(warnings[place], text) != 0)
        place++;
    if (place == warnings_kept && place < MAX_WARNINGS)
        memcpy(warnings[warnings_kept++], text, sizeof text);
    pthread_mutex_unlock(&lock);
}

void tutti_plugin_give_kept_warnings(void) {
    pthread_mutex_lock(&lock);
    while (warnings_given < warnings_kept)
        TUTTI_PLUGIN_LOG(NCCL_LOG_WARN, "%s", warnings[warnings_given++]);
    pthread_mutex_unlock(&lock);
}

void tutti_plugin_tune(const char *name, int *value) {
    char remark[TUTTI_REMARK_BYTES];
    const char *text = tutti_plugin_setting(name);
    if (text && !tutti_nccl_number_read(text, *tutti_plugin_range(name), value, remark))
        tutti_plugin_keep_warning("%s=%.64s %s", name, text, remark);
}

void tutti_plugin_tune_quietly(const char *name, int *value) {
    char remark[TUTTI_REMARK_BYTES];
    const char *text = tutti_plugin_setting(name);
    if (text)
        tutti_nccl_number_read(text, *tutti_plugin_range(name), value, remark);
}

bool tutti_plugin_setting_is(const char *name, const char *word) {
    const char *text = tutti_plugin_setting(name);
    if (!text)
        return false;
    text += strspn(text, TUTTI_PADDING);
    size_t length = strlen(word);
    return strncasecmp(text, word, length) == 0 && !text[length + strspn(text + length, TUTTI_PADDING)];
}
