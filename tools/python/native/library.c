/* The package's copy of Tutti. It exports only these, so that it cannot be mistaken for a framework's own RCCL. */
#include "api.h"
#include "communicator.h"

#pragma GCC visibility push(default)

#define ENTRY(name) name,
const struct tutti_api tutti_python_api = {TUTTI_API_FUNCTIONS(ENTRY)};
const char tutti_python_version[] = TUTTI_VERSION;

/* Puts the functions into a dictionary. A call through ctypes would cost more than a small collective does. */
void tutti_python_set_up(PyObject *dictionary, PyObject *error_type, pthread_t main_thread);

#pragma GCC visibility pop

#define DEFINITION(name) {#name, python_##name, METH_FASTCALL, NULL},
static PyMethodDef definitions[] = {PYTHON_FUNCTIONS(DEFINITION)};

void tutti_python_set_up(PyObject *dictionary, PyObject *error_type, pthread_t main_thread) {
    communicators_set_up(error_type, main_thread);
    for (size_t i = 0; i < sizeof definitions / sizeof *definitions && !PyErr_Occurred(); i++) {
        PyObject *function = PyCFunction_NewEx(&definitions[i], NULL, NULL);
        if (function)
            PyDict_SetItemString(dictionary, definitions[i].name, function);
        Py_DecRef(function);
    }
}
