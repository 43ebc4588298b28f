#include "tools/tutti/perf_variables.h"

#include "core/util/terms.h"
#include "tools/tutti/arguments.h"
#include "tools/tutti/output.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define BLANKS " \t"

/* Returns null if the variable is unset or blank. */
static const char *read_variable(const char *name) {
    const char *text = getenv(name) ?: "";
    text += strspn(text, BLANKS);
    return *text ? text : NULL;
}

static bool is_blank(const char *text) {
    return !text[strspn(text, BLANKS)];
}

static bool parse_operand(const char *text, int base, unsigned long *operand) {
    char *end;
    text += strspn(text, BLANKS);
    if (base != 16 && strncasecmp(text, "0b", 2) == 0) {
        text += 2;
        base = 2;
    }
    *operand = strtoul(text, &end, base);
    return isxdigit((unsigned char)*text) && end != text && is_blank(end);
}

static bool parse_split(const char *text, struct perf_variables *variables) {
    static const struct {
        char sign;
        const char *word;
    } operators[] = {{'&', "AND"}, {'|', "OR"}, {'%', "MOD"}, {'/', "DIV"}};
    for (size_t i = 0; i < TUTTI_LENGTH(operators); i++) {
        size_t length = *text == operators[i].sign ? 1 : strlen(operators[i].word);
        if (length > 1 && strncasecmp(text, operators[i].word, length) != 0)
            continue;
        variables->split = operators[i].sign;
        return parse_operand(text + length, 0, &variables->operand) &&
               (variables->operand || strchr("&|", variables->split));
    }
    return false;
}

static bool refuse(const char *name, const char *wanted) {
    usage_error("%s takes %s, not \"%s\"", name, wanted, getenv(name));
    return false;
}

bool read_perf_variables(struct perf_variables *variables) {
    const char *mask = read_variable("NCCL_TESTS_SPLIT_MASK"), *split = read_variable("NCCL_TESTS_SPLIT");
    const char *gpu = read_variable("NCCL_TESTS_DEVICE"), *bandwidth = read_variable("NCCL_TESTS_MIN_BW");
    char *end = "";
    *variables = (struct perf_variables){
        .split = mask ? '&' : 0, .first_gpu = -1, .least_bus_bandwidth = bandwidth ? strtod(bandwidth, &end) : 0};
    if (!is_blank(end))
        return refuse("NCCL_TESTS_MIN_BW", "a number of GB/s");
    if (mask && !parse_operand(mask, 16, &variables->operand))
        return refuse("NCCL_TESTS_SPLIT_MASK", "a hexadecimal mask such as 0x7");
    if (!mask && split && !parse_split(split, variables))
        return refuse("NCCL_TESTS_SPLIT", "AND, OR, MOD or DIV and a number, such as \"MOD 8\"");
    return !gpu || parse_number("NCCL_TESTS_DEVICE", gpu, -1, TUTTI_MAX_RANKS, &variables->first_gpu);
}

unsigned long color_of(const struct perf_variables *variables, int process) {
    unsigned long number = (unsigned long)process;
    switch (variables->split) {
    case '&':
        return number & variables->operand;
    case '|':
        return number | variables->operand;
    case '%':
        return number % variables->operand;
    case '/':
        return number / variables->operand;
    default:
        return 0;
    }
}
