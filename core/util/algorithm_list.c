/* The parser for NCCL_ALGO, which takes values such as "Ring", "^Ring" and "Direct;AllReduce:TwoShot,Ring". */
#include "core/util/settings.h"

#include "core/util/log.h"

#include <string.h>

enum { ALL_ALGORITHMS = (1 << TUTTI_ALGORITHM_COUNT) - 1 };

/* Job scripts written for NCCL name these, and must keep working. */
static const char *const nccl_only[] = {"CollNet", "CollNetDirect", "CollNetChain", "NVLS", "NVLSTree"};
/* NCCL's PAT is its logarithmic all-gather and reduce-scatter. Between hosts, Tree has two levels. */
static const char *const other_names[] = {"PAT", "TwoLevelTree"};
static const unsigned other_meanings[] = {1 << TUTTI_BRUCK | 1 << TUTTI_TWO_LEVEL, 1 << TUTTI_TREE};

struct word {
    const char *start;
    size_t length;
};

static const char *skip_blanks(const char *text) {
    return text + strspn(text, " \t");
}

static struct word next_word(const char **text) {
    struct word word = {.start = skip_blanks(*text)};
    word.length = strcspn(word.start, " \t,;:");
    *text = skip_blanks(word.start + word.length);
    return word;
}

static bool skip(const char **text, char wanted) {
    *text = skip_blanks(*text);
    bool found = **text == wanted;
    *text += found;
    return found;
}

static bool parse_names(const char **text, uint16_t *mask) {
    bool exclude = skip(text, '^');
    unsigned named = 0;
    do {
        struct word word = next_word(text);
        int algorithm = tutti_find_name(tutti_algorithm_names, TUTTI_ALGORITHM_COUNT, word.start, word.length);
        int other = tutti_find_name(other_names, TUTTI_LENGTH(other_names), word.start, word.length);
        if (algorithm >= 0 || other >= 0)
            named |= algorithm >= 0 ? 1u << algorithm : other_meanings[other];
        else if (tutti_find_name(nccl_only, TUTTI_LENGTH(nccl_only), word.start, word.length) < 0)
            return false;
        else if (!exclude)
            tutti_warn_once("NCCL_ALGO names %.*s, which Tutti does not have; it is ignored", (int)word.length,
                            word.start);
    } while (skip(text, ','));
    /* A list of only ignored names restricts nothing. */
    *mask = (uint16_t)(exclude || !named ? ALL_ALGORITHMS & ~named : named);
    return true;
}

bool tutti_algorithm_list_parse(const char *text, uint16_t allowed[TUTTI_COLLECTIVE_COUNT]) {
    uint16_t general = ALL_ALGORITHMS;
    bool specific[TUTTI_COLLECTIVE_COUNT] = {false};
    while (text && *skip_blanks(text)) {
        uint16_t *mask = &general;
        const char *after_prefix = text;
        struct word prefix = next_word(&after_prefix);
        if (skip(&after_prefix, ':')) {
            int collective =
                tutti_find_name(tutti_collective_names, TUTTI_COLLECTIVE_COUNT, prefix.start, prefix.length);
            if (collective < 0)
                return false;
            specific[collective] = true;
            mask = &allowed[collective];
            text = after_prefix;
        }
        if (!parse_names(&text, mask) || (!skip(&text, ';') && *text))
            return false;
    }
    for (int collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
        if (!specific[collective])
            allowed[collective] = general;
    return true;
}
