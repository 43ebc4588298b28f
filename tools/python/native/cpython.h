/* The part of CPython's stable ABI that the package uses. It is declared here, so that the wheel builds without
 * Python's headers and serves every version. Nothing depends on an object's layout. The interpreter has the symbols. */
#ifndef TUTTI_PYTHON_CPYTHON_H
#define TUTTI_PYTHON_CPYTHON_H

#include <stdbool.h>
#include <sys/types.h>

typedef struct PyObject PyObject;
typedef struct PyThreadState PyThreadState;

typedef struct {
    void *buf;
    PyObject *obj;
    ssize_t len, itemsize;
    int readonly, ndim;
    char *format;
    ssize_t *shape, *strides, *suboffsets;
    void *internal;
} Py_buffer;

typedef struct {
    const char *name;
    PyObject *(*function)(PyObject *self, PyObject *const *arguments, ssize_t count);
    int flags;
    const char *documentation;
} PyMethodDef;

enum { PyBUF_WRITABLE = 0x1, PyBUF_RECORDS_RO = 0x1c, METH_FASTCALL = 0x80 };

extern PyObject _Py_NoneStruct, *PyExc_TypeError, *PyExc_ValueError;
#define Py_None (&_Py_NoneStruct)

void Py_IncRef(PyObject *object);
void Py_DecRef(PyObject *object);
PyThreadState *PyEval_SaveThread(void);
void PyEval_RestoreThread(PyThreadState *thread);

int PyErr_CheckSignals(void);
void PyErr_Clear(void);
void PyErr_Fetch(PyObject **type, PyObject **value, PyObject **traceback);
PyObject *PyErr_Format(PyObject *type, const char *format, ...);
PyObject *PyErr_NoMemory(void);
PyObject *PyErr_Occurred(void);

int PyObject_GetBuffer(PyObject *object, Py_buffer *view, int flags);
int PyBuffer_IsContiguous(const Py_buffer *view, char order);
void PyBuffer_Release(Py_buffer *view);

char *PyBytes_AsString(PyObject *bytes);
PyObject *PyCFunction_NewEx(PyMethodDef *definition, PyObject *self, PyObject *module);
int PyDict_SetItemString(PyObject *dictionary, const char *key, PyObject *value);
void *PyLong_AsVoidPtr(PyObject *object);
PyObject *PyLong_FromLong(long value);
PyObject *PyLong_FromVoidPtr(void *pointer);
ssize_t PyNumber_AsSsize_t(PyObject *object, PyObject *overflow_error);
PyObject *PySequence_GetItem(PyObject *sequence, ssize_t index);
ssize_t PySequence_Size(PyObject *sequence);
PyObject *PyTuple_New(ssize_t size);
int PyTuple_SetItem(PyObject *tuple, ssize_t index, PyObject *item);
const char *PyUnicode_AsUTF8AndSize(PyObject *text, ssize_t *size);
PyObject *PyUnicode_FromFormat(const char *format, ...);

/* Raises an exception, and gives false. The format is Python's, which has %R and %S for objects. */
#define RAISE(type, ...) (PyErr_Format(type, __VA_ARGS__), false)

static inline PyObject *none(void) {
    Py_IncRef(Py_None);
    return Py_None;
}

#endif
