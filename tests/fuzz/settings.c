/* A config file, and through it the value of every setting. */
#include "core/util/settings.h"
#include "core/transport/plugin/network.h"
#include "tests/fuzz/fuzz.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

/* An input may name any log file, so none may be opened. */
void __wrap_tutti_log_configure(ncclDebugLogLevel level, const char *file);
void __real_tutti_log_configure(ncclDebugLogLevel level, const char *file);
void __wrap_tutti_log_configure(ncclDebugLogLevel level, const char *file) {
    __real_tutti_log_configure(NCCL_LOG_NONE, NULL);
}

static void check(const struct tutti_settings *settings) {
    char item[PATH_MAX];
    for (const struct tutti_setting *setting = tutti_setting_table; setting->name; setting++) {
        int value = setting->kind == TUTTI_NUMBER ? *(const int *)((const char *)settings + setting->offset) : -1;
        require(value == -1 || (value >= setting->minimum && value <= setting->maximum));
    }
    for (const char *list = settings->net_plugin; list && tutti_network_next_item(&list, item);)
        require(*item);
}

/* The first byte may put a setting's name in front. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct tutti_settings settings;
    char path[32];
    int fd = memfd_create("settings", 0);
    const struct tutti_setting *setting = tutti_setting_table;
    for (int skipped = size ? *data : UINT8_MAX; skipped && setting->name; skipped--)
        setting++;
    if (setting->name)
        dprintf(fd, "%s=", setting->name);
    require(!size || write(fd, data + 1, size - 1) >= 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    setenv("NCCL_CONF_FILE", path, 1);
    if (tutti_settings_load(&settings) == ncclSuccess) {
        check(&settings);
        tutti_settings_free(&settings);
    }
    close(fd);
    return 0;
}
