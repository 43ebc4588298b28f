#include "tests/support/plan_symbol.h"

const char *symbol_fold(struct symbol *total, struct symbol next, int rank) {
    bool is_first = total->kind == SYMBOL_UNWRITTEN;
    if (next.kind == SYMBOL_PARTIAL && total->has_inputs)
        return "a partial result comes after an input";
    /* An executor picks a source's scalar by its peer. */
    if (next.kind != SYMBOL_PARTIAL && (next.kind != SYMBOL_INPUT || next.ranks != rank_weight(rank) || next.biased_by))
        return "a source is neither a partial result nor its rank's input";
    bool is_input = next.kind == SYMBOL_INPUT;
    if (is_first) {
        *total = next;
        total->has_inputs = is_input;
        total->kind = SYMBOL_PARTIAL;
        return NULL;
    }
    if (next.element != total->element)
        return "different elements are folded together";
    if (next.highest < EXACT_RANKS && total->highest < EXACT_RANKS && (next.ranks & total->ranks))
        return "a rank contributes twice";
    total->out_of_order |= !is_input || next.highest < total->highest;
    total->has_inputs |= is_input;
    total->highest = next.highest > total->highest ? next.highest : total->highest;
    total->association = random_bits(
        &(uint64_t){random_bits(&(uint64_t){total->association + total->ranks}) + next.association + next.ranks});
    total->ranks += next.ranks;
    return NULL;
}

const char *symbol_add_bias(struct symbol *result, struct symbol bias) {
    if (bias.kind != SYMBOL_BIAS || bias.element != result->element)
        return "the bias is not that of the element";
    if (result->biased_by)
        return "a bias is applied twice";
    result->biased_by = bias.ranks;
    return NULL;
}

const char *symbol_compare(struct symbol found, struct symbol wanted) {
    if (found.kind == SYMBOL_UNWRITTEN && wanted.kind != SYMBOL_UNWRITTEN)
        return "is never written";
    if (found.ranks != wanted.ranks)
        return "has the wrong ranks' data";
    if (found.element != wanted.element)
        return "has another element's data";
    if (found.kind != wanted.kind)
        return "is reduced where it should be copied, or the reverse";
    if (found.biased_by != wanted.biased_by)
        return "has the wrong bias";
    return found.out_of_order && !wanted.out_of_order ? "is not reduced in rank order" : NULL;
}
