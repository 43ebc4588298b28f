/* An array is one buffer of a call. It holds the object's export, so that no thread can free or resize the memory.
 *
 * The library needs contiguous memory. An array that it cannot use where it lies is *staged*: the library gets a copy
 * with the elements in C order. Functions that return false have raised an exception. */
#ifndef TUTTI_PYTHON_ARRAY_H
#define TUTTI_PYTHON_ARRAY_H

#include "cpython.h"
#include "elements.h"

#include <stdint.h>

enum access { READ = 1, WRITTEN = 2 };

/* A zeroed array stands for a buffer that the call does not have. */
struct array {
    Py_buffer view;
    const char *name; /* of the argument */
    int access;
    struct element element;
    size_t count;
    char *data; /* what the library gets */
    bool is_staged;
    bool is_widened; /* the copy has 16-bit integers in 32 bits, for which the library has reductions */
};

/* Release the array even if this fails. */
bool array_acquire(struct array *array, PyObject *object, int access, const char *call, const char *name);
void array_release(struct array *array);

/* Allocates the copy. Widen an array before staging it for another reason. */
bool array_stage(struct array *array);
bool array_widen(struct array *array);
bool array_stage_if_strided(struct array *array);

/* These two need no GIL, and do nothing unless the array is staged. */
void array_copy_in(const struct array *array);
void array_copy_out(const struct array *array);

static inline size_t array_bytes(const struct array *array) {
    return (size_t)array->view.len;
}

/* The length of the first axis. A scalar is one row. */
static inline size_t array_rows(const struct array *array) {
    return array->view.ndim && array->view.shape ? (size_t)array->view.shape[0] : array->count;
}

#endif
