/* A call is one method of tutti.Communicator on its way to the library. The function that Python calls fills it in,
 * checks the arguments with these helpers, and concludes it. Those that return false have raised an exception. */
#ifndef TUTTI_PYTHON_CALL_H
#define TUTTI_PYTHON_CALL_H

#include "array.h"

struct call {
    const char *name;
    struct communicator *communicator;
    struct array *arrays;
    size_t array_count;
    /* Makes the library's calls, in a group and without the GIL. The group's end gives their errors. */
    void (*issue)(const struct call *call, ncclComm_t comm);
};

/* Reads an integer from 0 to `limit` - 1. */
bool call_read_number(const struct call *call, const char *name, PyObject *object, size_t limit, size_t *number);
/* If the call only moves data, plain bytes go with any type. */
bool call_check_types(const struct call *call, const struct array *input, const struct array *output, bool only_moves);

/* Runs the call if its arguments are valid, and releases its arrays. */
bool call_conclude(const struct call *call, bool is_valid);
/* The same, but a rejected collective still counts. Gives None, or null with an exception. */
PyObject *call_conclude_collective(const struct call *call, bool is_valid);

#endif
