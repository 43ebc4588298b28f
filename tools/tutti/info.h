/* These print the longer sections of `tutti info` to stdout. */
#ifndef TUTTI_COMMAND_INFO_H
#define TUTTI_COMMAND_INFO_H

#include "core/util/settings.h"

void print_gpus(const struct tutti_settings *settings);
/* Fails, with the library's last error set, if a communicator would find no network. */
ncclResult_t print_networks(const struct tutti_settings *settings);
void print_settings(const struct tutti_settings *settings);
/* Prints all settings as a Markdown table. */
void print_settings_table(void);

#endif
