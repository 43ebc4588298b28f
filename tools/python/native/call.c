#include "communicator.h"

bool call_read_number(const struct call *call, const char *name, PyObject *object, size_t limit, size_t *number) {
    const ssize_t value = PyNumber_AsSsize_t(object, NULL);
    if (value == -1 && PyErr_Occurred()) {
        PyErr_Clear();
        return RAISE(PyExc_TypeError, "%s: %s is %R, but must be an integer", call->name, name, object);
    }
    *number = (size_t)value;
    return *number < limit ||
           RAISE(PyExc_ValueError, "%s: %s is %S, but must be from 0 to %zu", call->name, name, object, limit - 1);
}

bool call_check_types(const struct call *call, const struct array *input, const struct array *output, bool only_moves) {
    return elements_match(input->element, output->element) ||
           (only_moves && (element_is_byte(input->element) || element_is_byte(output->element))) ||
           RAISE(PyExc_TypeError, "%s: data holds %s, but out holds %s", call->name, element_name(input->element).text,
                 element_name(output->element).text);
}

bool call_conclude(const struct call *call, bool is_valid) {
    const bool has_succeeded = is_valid && communicator_run(call);
    for (size_t i = 0; i < call->array_count; i++)
        array_release(&call->arrays[i]);
    return has_succeeded;
}

PyObject *call_conclude_collective(const struct call *call, bool is_valid) {
    if (!is_valid)
        communicator_reject_collective(call->communicator);
    return call_conclude(call, is_valid) ? none() : NULL;
}
