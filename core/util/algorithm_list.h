/* The parser for NCCL_ALGO, which takes values such as "Ring", "^Ring" and "Direct;AllReduce:TwoShot,Ring". */
#ifndef TUTTI_UTIL_ALGORITHM_LIST_H
#define TUTTI_UTIL_ALGORITHM_LIST_H

#include "core/util/terms.h"

/* Sets a bit for each algorithm that a collective may use; null text allows all. Returns false for malformed text. */
bool tutti_algorithm_list_parse(const char *text, uint16_t allowed[TUTTI_COLLECTIVE_COUNT]);

#endif
