/* Checks the arguments of the collectives whose blocks are of one size, and issues them. */
#include "communicator.h"

#include <string.h>

/* As in _communicator.py. */
enum shape { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, GATHER, SCATTER, ALL_TO_ALL };

/* A buffer holds one block or a block for each rank, and may be used on the root alone. */
enum { ONE = 0, EACH = 1, ON_ROOT = 2 };

static const struct {
    const char *name;
    int input, output;
    bool reduces;
} shapes[] = {
    [ALL_REDUCE] = {"all_reduce", ONE, ONE, true},          [REDUCE] = {"reduce", ONE, ONE | ON_ROOT, true},
    [REDUCE_SCATTER] = {"reduce_scatter", EACH, ONE, true}, [BROADCAST] = {"broadcast", ONE | ON_ROOT, ONE, false},
    [ALL_GATHER] = {"all_gather", ONE, EACH, false},        [GATHER] = {"gather", ONE, EACH | ON_ROOT, false},
    [SCATTER] = {"scatter", EACH | ON_ROOT, ONE, false},    [ALL_TO_ALL] = {"all_to_all", EACH, EACH, false},
};

struct collective {
    struct call call;
    enum shape shape;
    size_t root;
    struct array *input, *output; /* null if this rank has none, and the same array for a call in place */
    size_t count;                 /* of a block, in the library's type */
    ncclDataType_t type;
    ncclRedOp_t op;
};

static void issue(const struct call *call, ncclComm_t comm) {
    const struct collective *self = (const struct collective *)call;
    const void *input = self->input ? self->input->data : NULL;
    void *output = self->output ? self->output->data : NULL;
    const int root = (int)self->root;
    switch (self->shape) {
    case ALL_REDUCE:
        ncclAllReduce(input, output, self->count, self->type, self->op, comm, NULL);
        break;
    case REDUCE:
        ncclReduce(input, output, self->count, self->type, self->op, root, comm, NULL);
        break;
    case REDUCE_SCATTER:
        ncclReduceScatter(input, output, self->count, self->type, self->op, comm, NULL);
        break;
    case BROADCAST:
        ncclBroadcast(input, output, self->count, self->type, root, comm, NULL);
        break;
    case ALL_GATHER:
        ncclAllGather(input, output, self->count, self->type, comm, NULL);
        break;
    case GATHER:
        ncclGather(input, output, self->count, self->type, root, comm, NULL);
        break;
    case SCATTER:
        ncclScatter(input, output, self->count, self->type, root, comm, NULL);
        break;
    case ALL_TO_ALL:
        ncclAllToAll(input, output, self->count, self->type, comm, NULL);
    }
}

static size_t count_blocks(const struct collective *self, int use) {
    return use & EACH ? (size_t)self->call.communicator->size : 1;
}

static bool acquire_arrays(struct collective *self, PyObject *data, PyObject *out) {
    const char *name = self->call.name;
    const int input = shapes[self->shape].input, output = shapes[self->shape].output;
    const bool is_root = self->root == (size_t)self->call.communicator->rank;
    const bool reads = is_root || !(input & ON_ROOT), writes = is_root || !(output & ON_ROOT);
    const bool is_in_place = out == Py_None && (input & EACH) == (output & EACH);
    self->input = reads ? &self->call.arrays[0] : NULL;
    self->output = writes ? &self->call.arrays[!is_in_place] : NULL;
    int access = (reads ? READ : 0) | (writes && is_in_place ? WRITTEN : 0);
    if (self->shape == BROADCAST && is_root) /* in place, nothing changes there, so `data` may be read-only */
        access = READ;
    if (access && !array_acquire(&self->call.arrays[0], data, access, name, "data"))
        return false;
    if (reads && array_rows(self->input) % count_blocks(self, input))
        return RAISE(PyExc_ValueError,
                     "%s: the first axis of data has the length %zu, which %zu ranks cannot share equally", name,
                     array_rows(self->input), count_blocks(self, input));
    if (!writes || is_in_place)
        return true;
    if (out == Py_None)
        return RAISE(
            PyExc_TypeError,
            "%s: give `out`. Tutti makes one only if data is a NumPy array, an array.array, bytes or a bytearray",
            name);
    return array_acquire(self->output, out, WRITTEN, name, "out");
}

static bool check_pair(const struct collective *self) {
    const struct array *input = self->input, *output = self->output;
    if (!input || !output || input == output)
        return true;
    if (!call_check_types(&self->call, input, output, !shapes[self->shape].reduces))
        return false;
    const size_t block = array_bytes(input) / count_blocks(self, shapes[self->shape].input);
    size_t wanted;
    if (__builtin_mul_overflow(block, count_blocks(self, shapes[self->shape].output), &wanted))
        wanted = SIZE_MAX;
    if (array_bytes(output) == wanted)
        return true;
    const bool in_elements = input->element.size && input->element.size == output->element.size;
    const size_t unit = in_elements ? input->element.size : 1;
    return RAISE(PyExc_ValueError, "%s: out has %zu %s, but needs %zu for the %zu of data on %d ranks", self->call.name,
                 array_bytes(output) / unit, in_elements ? "elements" : "bytes", wanted / unit,
                 array_bytes(input) / unit, self->call.communicator->size);
}

static bool read_op(struct collective *self, PyObject *object) {
    static const char *const names[] = {
        [ncclSum] = "sum", [ncclProd] = "prod", [ncclMax] = "max", [ncclMin] = "min", [ncclAvg] = "mean"};
    ssize_t length;
    const char *name = PyUnicode_AsUTF8AndSize(object, &length);
    for (self->op = ncclSum; name && self->op <= ncclAvg; self->op++)
        if (!strcmp(name, names[self->op]))
            return true;
    PyErr_Clear();
    return RAISE(PyExc_ValueError, "%s: op is %R, but must be 'sum', 'prod', 'max', 'min' or 'mean'", self->call.name,
                 object);
}

static bool prepare_reduction(struct collective *self, PyObject *op) {
    const struct element element = self->call.arrays[0].element;
    const bool is_inexact = element.kind == FLOAT || element.kind == COMPLEX;
    if (!read_op(self, op))
        return false;
    /* The library's mean of integers wraps and truncates, which no user of NumPy expects. */
    if (element.kind == OPAQUE || (self->op == ncclAvg ? !is_inexact : self->op != ncclSum && element.kind == COMPLEX))
        return RAISE(PyExc_TypeError, "%s: op %R is not defined for %s", self->call.name, op,
                     element_name(element).text);
    if (element.kind == BOOLEAN)
        self->op = self->op == ncclSum || self->op == ncclMax ? ncclMax : ncclMin;
    const bool widens = !is_inexact && element.size == 2;
    if (widens) {
        self->type = ncclInt32;
        self->count /= 2;
    }
    const size_t alignment = element.size / element_representation(element).per_element;
    for (size_t i = 0; i < self->call.array_count; i++) {
        struct array *array = &self->call.arrays[i];
        if (widens ? !array_widen(array) : (uintptr_t)array->data % alignment && !array_stage(array))
            return false;
    }
    return true;
}

/* The library lets the smaller buffer be any block of the larger. */
static bool overlap_badly(const struct array *input, const struct array *output) {
    if (!input || !output || input->is_staged || output->is_staged || !array_bytes(input))
        return false;
    const uintptr_t from = (uintptr_t)input->data, to = (uintptr_t)output->data;
    const size_t block = array_bytes(array_bytes(input) < array_bytes(output) ? input : output);
    return from < to + array_bytes(output) && to < from + array_bytes(input) &&
           (from < to ? to - from : from - to) % block;
}

static bool prepare(struct collective *self, PyObject *data, PyObject *out, PyObject *op, PyObject *root) {
    if (!call_read_number(&self->call, "root", root, (size_t)self->call.communicator->size, &self->root) ||
        !acquire_arrays(self, data, out) || !check_pair(self))
        return false;
    const struct array *model = &self->call.arrays[!self->call.arrays[0].access];
    const int use = self->input ? shapes[self->shape].input : shapes[self->shape].output;
    const struct representation representation = element_representation(model->element);
    self->type = representation.type;
    self->count = model->count / count_blocks(self, use) * representation.per_element;
    return (!shapes[self->shape].reduces || prepare_reduction(self, op)) &&
           array_stage_if_strided(&self->call.arrays[0]) && array_stage_if_strided(&self->call.arrays[1]) &&
           (!overlap_badly(self->input, self->output) || array_stage(self->input));
}

/* Takes the communicator, the shape, data, out, op and root. */
PyObject *python_collective(PyObject *self, PyObject *const *arguments, ssize_t count) {
    struct array arrays[2] = {0};
    const enum shape shape = (enum shape)PyNumber_AsSsize_t(arguments[1], NULL);
    struct collective collective = {{shapes[shape].name, PyLong_AsVoidPtr(arguments[0]), arrays, 2, issue},
                                    .shape = shape};
    return call_conclude_collective(&collective.call,
                                    prepare(&collective, arguments[2], arguments[3], arguments[4], arguments[5]));
}

struct barrier {
    struct call call;
    int8_t *token;
};

/* No other call from Python takes the mean of integers, so none can be mistaken for a barrier. */
static void issue_barrier(const struct call *call, ncclComm_t comm) {
    int8_t *token = ((const struct barrier *)call)->token;
    ncclAllReduce(token, token, 1, ncclInt8, ncclAvg, comm, NULL);
}

PyObject *python_barrier(PyObject *self, PyObject *const *arguments, ssize_t count) {
    const struct barrier barrier = {{"barrier", PyLong_AsVoidPtr(arguments[0]), .issue = issue_barrier}, &(int8_t){0}};
    return call_conclude_collective(&barrier.call, true);
}
