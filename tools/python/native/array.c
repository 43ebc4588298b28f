#include "array.h"

#include <stdlib.h>
#include <string.h>

static bool explain_refusal(struct array *array, PyObject *object, const char *call) {
    PyObject *type, *reason, *traceback;
    PyErr_Fetch(&type, &reason, &traceback);
    if (!PyObject_GetBuffer(object, &array->view, PyBUF_RECORDS_RO))
        PyErr_Format(PyExc_ValueError, "%s: %s is read-only, but the result is to be written there", call, array->name);
    else
        PyErr_Format(PyExc_TypeError, "%s: %s cannot be used as a buffer: %S", call, array->name, reason);
    Py_DecRef(type);
    Py_DecRef(reason);
    Py_DecRef(traceback);
    return false;
}

bool array_acquire(struct array *array, PyObject *object, int access, const char *call, const char *name) {
    const Py_buffer *view = &array->view;
    array->name = name;
    array->access = access;
    if (PyObject_GetBuffer(object, &array->view, PyBUF_RECORDS_RO | (access & WRITTEN ? PyBUF_WRITABLE : 0)))
        return explain_refusal(array, object, call);
    array->element = element_from_format(view->format, (size_t)view->itemsize);
    array->count = view->itemsize ? (size_t)(view->len / view->itemsize) : 0;
    array->data = view->buf;
    if (array->element.kind == OBJECT)
        return RAISE(PyExc_TypeError, "%s: %s holds Python objects, which another process cannot use. Pickle them",
                     call, name);
    if (array->element.kind == FOREIGN_ENDIAN)
        return RAISE(PyExc_TypeError, "%s: %s is not in this machine's byte order (its format is '%s'). Convert it",
                     call, name, view->format);
    return true;
}

void array_release(struct array *array) {
    if (array->is_staged)
        free(array->data);
    PyBuffer_Release(&array->view);
}

bool array_stage(struct array *array) {
    if (array->is_staged || !array_bytes(array))
        return true;
    array->data = malloc(array_bytes(array) << array->is_widened);
    array->is_staged = array->data;
    if (!array->is_staged)
        PyErr_NoMemory();
    return array->is_staged;
}

bool array_widen(struct array *array) {
    array->is_widened = true;
    return array_stage(array);
}

bool array_stage_if_strided(struct array *array) {
    return PyBuffer_IsContiguous(&array->view, 'C') || array_stage(array);
}

static inline void copy_pieces(char *to, ssize_t to_step, const char *from, ssize_t from_step, ssize_t count,
                               size_t size) {
    for (ssize_t i = 0; i < count; i++)
        memcpy(to + i * to_step, from + i * from_step, size);
}

/* With a constant size, the compiler makes a piece one load and one store. */
static void copy_line(char *to, ssize_t to_step, const char *from, ssize_t from_step, ssize_t count, size_t size) {
    if (to_step == from_step && to_step == (ssize_t)size)
        memcpy(to, from, (size_t)count * size);
    else if (size == 4)
        copy_pieces(to, to_step, from, from_step, count, 4);
    else if (size == 8)
        copy_pieces(to, to_step, from, from_step, count, 8);
    else
        copy_pieces(to, to_step, from, from_step, count, size);
}

/* Copies the elements from `axis` inwards, and returns the end of their packed form. */
/* NOLINTNEXTLINE(misc-no-recursion): a buffer has at most 64 axes */
static char *copy_axis(const Py_buffer *view, int axis, char *strided, char *packed, bool packs) {
    const ssize_t count = view->shape[axis], stride = view->strides[axis], size = view->itemsize;
    if (axis < view->ndim - 1) {
        for (ssize_t i = 0; i < count; i++)
            packed = copy_axis(view, axis + 1, strided + i * stride, packed, packs);
        return packed;
    }
    if (packs)
        copy_line(packed, size, strided, stride, count, (size_t)size);
    else
        copy_line(strided, stride, packed, size, count, (size_t)size);
    return packed + count * size;
}

static void copy(const struct array *array, bool packs) {
    const Py_buffer *view = &array->view;
    if (view->ndim && view->strides)
        copy_axis(view, 0, view->buf, array->data, packs);
    else
        memcpy(packs ? array->data : view->buf, packs ? view->buf : array->data, array_bytes(array));
}

void array_copy_in(const struct array *array) {
    if (!array->is_staged || !(array->access & READ))
        return;
    copy(array, true);
    for (size_t i = array->is_widened ? array->count : 0; i--;) {
        uint16_t narrow;
        memcpy(&narrow, array->data + i * sizeof narrow, sizeof narrow);
        const int32_t wide = array->element.kind == SIGNED ? (int16_t)narrow : narrow;
        memcpy(array->data + i * sizeof wide, &wide, sizeof wide);
    }
}

void array_copy_out(const struct array *array) {
    if (!array->is_staged || !(array->access & WRITTEN))
        return;
    for (size_t i = 0; array->is_widened && i < array->count; i++) {
        uint32_t wide;
        memcpy(&wide, array->data + i * sizeof wide, sizeof wide);
        const uint16_t narrow = (uint16_t)wide;
        memcpy(array->data + i * sizeof narrow, &narrow, sizeof narrow);
    }
    copy(array, false);
}
