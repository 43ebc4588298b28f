/* Sends and receives. Those of one call form a group, so their order cannot cause a deadlock. */
#include "communicator.h"

#include <limits.h>
#include <stdlib.h>

struct envelope {
    int peer, tag, source;
};

struct exchange {
    struct call call;
    struct envelope *envelopes; /* by array */
};

static void issue(const struct call *call, ncclComm_t comm) {
    for (size_t i = 0; i < call->array_count; i++) {
        struct envelope *envelope = &((const struct exchange *)call)->envelopes[i];
        const struct array *array = &call->arrays[i];
        const struct representation representation = element_representation(array->element);
        const size_t count = array->count * representation.per_element;
        if (array->access == READ)
            tuttiSendTagged(array->data, count, representation.type, envelope->peer, envelope->tag, comm);
        else
            tuttiRecvTagged(array->data, count, representation.type, envelope->peer, envelope->tag, &envelope->source,
                            comm);
    }
}

/* Takes the buffer, the peer and the tag. */
static bool read_message(const struct exchange *self, size_t index, bool sends, PyObject *const *arguments) {
    const struct call *call = &self->call;
    struct array *array = &call->arrays[index];
    const bool takes_any = !sends && arguments[1] == Py_None;
    size_t peer = 0, tag;
    if (!array_acquire(array, arguments[0], sends ? READ : WRITTEN, call->name, sends ? "data" : "out") ||
        (!takes_any &&
         !call_read_number(call, sends ? "dest" : "source", arguments[1], (size_t)call->communicator->size, &peer)) ||
        !call_read_number(call, "tag", arguments[2], (size_t)INT_MAX + 1, &tag))
        return false;
    self->envelopes[index] = (struct envelope){.peer = takes_any ? TUTTI_ANY_SOURCE : (int)peer, .tag = (int)tag};
    return array_stage_if_strided(array);
}

struct extent {
    uintptr_t start, end;
    struct array *array;
};

static int compare_starts(const void *first, const void *second) {
    const struct extent *a = first, *b = second;
    return (a->start > b->start) - (a->start < b->start);
}

/* Stages one of any two arrays of which one is sent while the other is received into. Extents are sorted by start. */
static bool separate(const struct call *call, const struct extent *extents) {
    uintptr_t end_of_read = 0, end_of_written = 0, end_of_outputs = 0; /* the first two, of those that stay in place */
    for (const struct extent *extent = extents; extent < extents + call->array_count; extent++) {
        const bool is_output = extent->array->access == WRITTEN;
        uintptr_t *own_end = is_output ? &end_of_written : &end_of_read;
        if (extent->array->is_staged || extent->start == extent->end)
            continue;
        if (is_output && extent->start < end_of_outputs)
            return RAISE(PyExc_ValueError, "%s: two of the buffers to receive into overlap", call->name);
        if (is_output)
            end_of_outputs = extent->end;
        if (extent->start >= (is_output ? end_of_read : end_of_written))
            *own_end = extent->end > *own_end ? extent->end : *own_end;
        else if (!array_stage(extent->array))
            return false;
    }
    return true;
}

static bool prepare(const struct exchange *self, size_t sends, PyObject *const *arguments, struct extent *extents) {
    const struct call *call = &self->call;
    for (size_t i = 0; i < call->array_count; i++) {
        struct array *array = &call->arrays[i];
        if (!read_message(self, i, i < sends, arguments + 3 * i))
            return false;
        extents[i] = (struct extent){(uintptr_t)array->data, (uintptr_t)array->data + array_bytes(array), array};
    }
    qsort(extents, call->array_count, sizeof *extents, compare_starts);
    return separate(call, extents);
}

static PyObject *list_sources(const struct envelope *envelopes, size_t count) {
    PyObject *sources = PyTuple_New((ssize_t)count);
    for (size_t i = 0; sources && i < count; i++) {
        PyObject *source = PyLong_FromLong(envelopes[i].source);
        if (!source || PyTuple_SetItem(sources, (ssize_t)i, source)) {
            Py_DecRef(sources);
            return NULL;
        }
    }
    return sources;
}

/* Takes the communicator, the method's name, the number of sends, and then three arguments for each message, the sends
 * first. Gives the sources of the receives. */
PyObject *python_exchange(PyObject *self, PyObject *const *arguments, ssize_t count) {
    const size_t messages = (size_t)count / 3 - 1, sends = (size_t)PyNumber_AsSsize_t(arguments[2], NULL);
    struct array *arrays = calloc(1, 1 + messages * (sizeof *arrays + sizeof(struct extent) + sizeof(struct envelope)));
    if (!arrays)
        return PyErr_NoMemory();
    struct extent *extents = (struct extent *)(arrays + messages);
    const struct exchange exchange = {
        {PyUnicode_AsUTF8AndSize(arguments[1], NULL), PyLong_AsVoidPtr(arguments[0]), arrays, messages, issue},
        (struct envelope *)(extents + messages)};
    PyObject *sources = call_conclude(&exchange.call, prepare(&exchange, sends, arguments + 3, extents))
                            ? list_sources(exchange.envelopes + sends, messages - sends)
                            : NULL;
    free(arrays);
    return sources;
}
