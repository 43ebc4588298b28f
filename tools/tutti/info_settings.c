/* Shows the settings table: with the values in force, or as a page of the manual. */
#include "tools/tutti/info.h"
#include "tools/tutti/output.h"

#include <stdio.h>
#include <string.h>

enum { NAME_WIDTH = 20 };

static bool is_in_table(const char *name) {
    for (const struct tutti_setting *setting = tutti_setting_table; setting->name; setting++)
        if (strcmp(setting->name, name) == 0)
            return true;
    return false;
}

/* Their values are left out: one may be a secret under a misspelt name. */
static void print_other_names(const struct tutti_settings *settings) {
    const char *heading = "\nAlso set, and not read by the library (plugins may)\n";
    TUTTI_FOR_EACH (given, &settings->assignments, node) {
        if (is_in_table(given->name) || given != tutti_settings_find(settings, given->name))
            continue;
        fputs(heading, stdout);
        heading = "";
        print_escaped_line("  %-*s (%s)", NAME_WIDTH, given->name, given->source);
    }
}

void print_settings(const struct tutti_settings *settings) {
    puts("\nSettings");
    for (const struct tutti_setting *setting = tutti_setting_table; setting->name; setting++) {
        const struct tutti_assignment *given = tutti_settings_find(settings, setting->name);
        char digits[TUTTI_DIGITS_BYTES];
        const char *value = tutti_setting_text(settings, setting, digits);
        if (given && (!value || strcasecmp(value, given->value) != 0))
            print_escaped_line("  %-*s %s (%s has %s)", NAME_WIDTH, setting->name, value ? value : "not set",
                               given->source, given->value);
        else if (value)
            print_escaped_line("  %-*s %s (%s)", NAME_WIDTH, setting->name,
                               setting->kind == TUTTI_SECRET ? HIDDEN_VALUE : value, given ? given->source : "default");
        else
            printf("  %-*s (not set)\n", NAME_WIDTH, setting->name);
    }
    print_other_names(settings);
}

static void print_cell(const char *text) {
    putchar(' ');
    for (; *text; text++)
        printf(*text == '|' ? "\\%c" : "%c", *text);
    fputs(" |", stdout);
}

void print_settings_table(void) {
    puts("| Name | Accepted values | Default | Meaning |\n|---|---|---|---|");
    for (const struct tutti_setting *setting = tutti_setting_table; setting->name; setting++) {
        char values[TUTTI_MESSAGE_BYTES];
        tutti_setting_describe_values(setting, values, sizeof values);
        printf("| `%s` |", setting->name);
        print_cell(values);
        print_cell(setting->fallback ? setting->fallback : "not set");
        print_cell(setting->help);
        putchar('\n');
    }
}
