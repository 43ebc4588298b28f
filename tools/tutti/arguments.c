#include "tools/tutti/arguments.h"

#include "tools/tutti/output.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Far above any memory, and low enough that sums of sizes cannot overflow. */
#define LARGEST_SIZE 0x1p60

int next_option(int argc, char **argv, const struct option *options) {
    char letters[128] = "-:";
    for (const struct option *option = options; option->name; option++)
        if (option->val < OPTION_LONG_ONLY)
            tutti_append(letters, sizeof letters, "%c%s", option->val, option->has_arg ? ":" : "");
    const char *typed = argv[optind];
    int found = getopt_long(argc, argv, letters, options, NULL);
    if (found == ':')
        usage_error("%s needs a value", typed);
    else if (found == OPTION_BAD)
        usage_error("unknown option %s", typed);
    return found == ':' ? OPTION_BAD : found;
}

bool parse_number(const char *option, const char *text, int minimum, int maximum, int *number) {
    char *end;
    long long value = strtoll(text, &end, 10);
    if (end == text || *end || value < minimum || value > maximum) {
        usage_error("%s takes a whole number from %d to %d, not \"%s\"", option, minimum, maximum, text);
        return false;
    }
    *number = (int)value;
    return true;
}

bool parse_size(const char *option, const char *text, size_t minimum, size_t *size) {
    static const char units[] = "KMG";
    char *end;
    double value = strtod(text, &end);
    end += *end == ' ';
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) {
        value *= 1 << 10 * (unit - units + 1);
        end++;
    }
    if (strcasecmp(end, "B") == 0 || (unit && strcasecmp(end, "iB") == 0))
        end += strlen(end);
    if (!isdigit((unsigned char)*text) || *end || value < (double)minimum || value > LARGEST_SIZE) {
        usage_error("%s takes a size from %zu to 2^60 bytes, such as 4096, 64K, 8M or 1G, not \"%s\"", option, minimum,
                    text);
        return false;
    }
    *size = (size_t)value;
    return true;
}
