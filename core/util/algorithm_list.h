/* NCCL_ALGO's syntax: "Ring", "^Ring", "Direct;AllReduce:TwoShot,Ring". */
#ifndef TUTTI_UTIL_ALGORITHM_LIST_H
#define TUTTI_UTIL_ALGORITHM_LIST_H

#include "core/util/terms.h"

/* Sets, for each collective, a bit per allowed algorithm. Null text allows all. False if the text is malformed. */
bool tutti_algorithm_list_parse(const char *text, uint16_t allowed[TUTTI_COLLECTIVE_COUNT]);

#endif
