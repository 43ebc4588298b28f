/* Reads a plugin's NCCL_* and RCCL_* numbers. No value fails init, since the job would then go on over a slower
 * network.
 *
 * Tutti shows what a plugin warns of in init only if init fails. So a warning about a setting is kept until a
 * connection begins, which also spares the jobs that never use the plugin. A process gives each such warning once. */
#ifndef TUTTI_COMMON_TUNING_H
#define TUTTI_COMMON_TUNING_H

#include <stdbool.h>

/* Call it from init only, with a name that tutti_plugin_range knows. *value holds the default. */
void tutti_plugin_tune(const char *name, int *value);
/* The same with no warning, for a setting that the loading library warns of. */
void tutti_plugin_tune_quietly(const char *name, int *value);
/* Returns true if the setting is that word, in any case and with any padding. Call it from init only. */
bool tutti_plugin_setting_is(const char *name, const char *word);

__attribute__((format(printf, 1, 2))) void tutti_plugin_keep_warning(const char *format, ...);
void tutti_plugin_give_kept_warnings(void);

#endif
