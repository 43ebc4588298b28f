#include "core/util/terms.h"

#include <strings.h>

const char *const tutti_collective_names[] = {"AllReduce", "Reduce",  "ReduceScatter", "AllGather", "Broadcast",
                                              "Gather",    "Scatter", "AllToAll",      "AllToAllv", "SendRecv",
                                              "PutSignal", "Signal",  "WaitSignal"};
const char *const tutti_algorithm_names[] = {"Direct",          "TwoShot", "Ring",     "Tree", "RecursiveDoubling",
                                             "HalvingDoubling", "Bruck",   "TwoLevel", "Chain"};
const char *const tutti_type_names[] = {"int8", "uint8", "int32",  "uint32",   "int64",  "uint64",
                                        "half", "float", "double", "bfloat16", "f8e4m3", "f8e5m2"};
const char *const tutti_op_names[] = {"sum", "prod", "max", "min", "avg", "mulsum"};

int tutti_find_name(const char *const *names, int count, const char *word, size_t length) {
    for (int i = 0; i < count; i++)
        if (strncasecmp(names[i], word, length) == 0 && !names[i][length])
            return i;
    return -1;
}
