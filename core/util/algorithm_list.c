/* The parser for NCCL_ALGO, which takes values such as "Ring", "^Ring" and "Direct;AllReduce:TwoShot,Ring". */
#include "core/util/settings.h"

#include "core/util/log.h"

#include <string.h>

enum { ALL_ALGORITHMS = (1 << TUTTI_ALGORITHM_COUNT) - 1 };

/* Job scripts written for NCCL exclude these, which is not worth a warning. */
static const char *const nccl_only[] = {"CollNet", "CollNetDirect", "CollNetChain", "NVLS", "NVLSTree"};
/* Between hosts, Tree has two levels. NCCL's PAT is its logarithmic all-gather and reduce-scatter. */
static const char *const other_names[] = {"TwoLevelTree", "PAT"};
static const unsigned other_meanings[2][2] = {{1 << TUTTI_TREE, 1 << TUTTI_TREE},
                                              {1 << TUTTI_BRUCK, 1 << TUTTI_BRUCK | 1 << TUTTI_TWO_LEVEL}};

static bool has_pat(int collective) {
    return collective == TUTTI_ALL_GATHER || collective == TUTTI_REDUCE_SCATTER;
}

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

/* The second mask is for the collectives that have PAT. */
static void parse_names(const char **text, uint16_t masks[2]) {
    bool exclude = skip(text, '^');
    unsigned named[2] = {0};
    do {
        struct word word = next_word(text);
        int algorithm = tutti_find_name(tutti_algorithm_names, TUTTI_ALGORITHM_COUNT, word.start, word.length);
        int other = tutti_find_name(other_names, TUTTI_LENGTH(other_names), word.start, word.length);
        if (algorithm >= 0 || other >= 0)
            for (int i = 0; i < 2; i++)
                named[i] |= algorithm >= 0 ? 1u << algorithm : other_meanings[other][i];
        else if (word.length &&
                 !(exclude && tutti_find_name(nccl_only, TUTTI_LENGTH(nccl_only), word.start, word.length) >= 0))
            tutti_warn_once("NCCL_ALGO names %.*s, which Tutti does not have; it is ignored", (int)word.length,
                            word.start);
    } while (skip(text, ','));
    /* A list of only ignored names restricts nothing. */
    for (int i = 0; i < 2; i++)
        masks[i] = (uint16_t)(exclude || !named[i] ? ALL_ALGORITHMS & ~named[i] : named[i]);
}

bool tutti_algorithm_list_parse(const char *text, uint16_t allowed[TUTTI_COLLECTIVE_COUNT]) {
    uint16_t general[2] = {ALL_ALGORITHMS, ALL_ALGORITHMS}, own[2];
    bool specific[TUTTI_COLLECTIVE_COUNT] = {false};
    while (text && *skip_blanks(text)) {
        if (skip(&text, ';'))
            continue;
        int collective = -1;
        const char *after_prefix = text;
        struct word prefix = next_word(&after_prefix);
        if (skip(&after_prefix, ':')) {
            collective = tutti_find_name(tutti_collective_names, TUTTI_COLLECTIVE_COUNT, prefix.start, prefix.length);
            if (collective < 0)
                return false;
            specific[collective] = true;

            text = after_prefix;
        }
        parse_names(&text, collective < 0 ? general : own);
        if (!skip(&text, ';') && *text)
            return false;
        if (collective >= 0)
            allowed[collective] = own[has_pat(collective)];
    }
    for (int collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
        if (!specific[collective])
            allowed[collective] = general[has_pat(collective)];
    return true;
}
