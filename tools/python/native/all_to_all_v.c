/* The all-to-all with uneven blocks. Python counts them in rows, and the library is given bytes. */
#include "communicator.h"

#include <stdlib.h>

struct uneven {
    struct call call;
    size_t *sizes[2], *offsets[2]; /* by array, and then by rank */
};

static void issue(const struct call *call, ncclComm_t comm) {
    const struct uneven *self = (const struct uneven *)call;
    ncclAllToAllv(call->arrays[0].data, self->sizes[0], self->offsets[0], call->arrays[1].data, self->sizes[1],
                  self->offsets[1], ncclInt8, comm, NULL);
}

static bool read_counts(const struct uneven *self, int side, const char *name, PyObject *counts) {
    const struct call *call = &self->call;
    const struct array *array = &call->arrays[side];
    const size_t rows = array_rows(array), row_bytes = rows ? array_bytes(array) / rows : 0;
    size_t total = 0;
    if (PySequence_Size(counts) != call->communicator->size) {
        PyErr_Clear();
        return RAISE(PyExc_ValueError, "%s: %s must be a sequence of %d counts, one for each rank", call->name, name,
                     call->communicator->size);
    }
    for (int rank = 0; rank < call->communicator->size; rank++) {
        PyObject *item = PySequence_GetItem(counts, rank);
        size_t count;
        const bool is_valid = item && call_read_number(call, side ? "a count in recv_counts" : "a count in send_counts",
                                                       item, rows + 1, &count);
        Py_DecRef(item);
        if (!is_valid)
            return false;
        self->sizes[side][rank] = count * row_bytes;
        self->offsets[side][rank] = total * row_bytes;
        total += count;
    }
    return total == rows || RAISE(PyExc_ValueError, "%s: %s add up to %zu, but the first axis of %s has the length %zu",
                                  call->name, name, total, array->name, rows);
}

static bool prepare(const struct uneven *self, PyObject *const *arguments) {
    const struct call *call = &self->call;
    struct array *input = &call->arrays[0], *output = &call->arrays[1];
    const int rank = call->communicator->rank;
    if (!array_acquire(input, arguments[1], READ, call->name, "data") ||
        !array_acquire(output, arguments[3], WRITTEN, call->name, "out") ||
        !call_check_types(call, input, output, true) || !read_counts(self, 0, "send_counts", arguments[2]) ||
        !read_counts(self, 1, "recv_counts", arguments[4]))
        return false;
    if (self->sizes[0][rank] != self->sizes[1][rank])
        return RAISE(PyExc_ValueError, "%s: rank %d sends itself %zu bytes, but expects %zu", call->name, rank,
                     self->sizes[0][rank], self->sizes[1][rank]);
    return array_stage_if_strided(input) && array_stage_if_strided(output);
}

/* Takes the communicator, data, send_counts, out and recv_counts. */
PyObject *python_all_to_all_v(PyObject *self, PyObject *const *arguments, ssize_t count) {
    struct array arrays[2] = {0};
    struct uneven uneven = {.call = {"all_to_all_v", PyLong_AsVoidPtr(arguments[0]), arrays, 2, issue}};
    const size_t ranks = (size_t)uneven.call.communicator->size;
    size_t *numbers = malloc(4 * ranks * sizeof *numbers);
    if (!numbers)
        PyErr_NoMemory();
    for (size_t side = 0; numbers && side < 2; side++) {
        uneven.sizes[side] = numbers + 2 * side * ranks;
        uneven.offsets[side] = uneven.sizes[side] + ranks;
    }
    PyObject *result = call_conclude_collective(&uneven.call, numbers && prepare(&uneven, arguments));
    free(numbers);
    return result;
}
