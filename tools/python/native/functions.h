/* The functions that Python calls, as `_library.native`. Only the package calls them, so they trust the number of their
 * arguments, and that the first is a communicator's address. */
#ifndef TUTTI_PYTHON_FUNCTIONS_H
#define TUTTI_PYTHON_FUNCTIONS_H

#include "cpython.h"

/* clang-format off */
#define PYTHON_FUNCTIONS(each)                                                                                         \
    each(adopt) each(close) each(reject_collective) each(collective) each(barrier) each(all_to_all_v) each(exchange)
/* clang-format on */

#define DECLARE_FUNCTION(name) PyObject *python_##name(PyObject *self, PyObject *const *arguments, ssize_t count);
PYTHON_FUNCTIONS(DECLARE_FUNCTION)

#endif
