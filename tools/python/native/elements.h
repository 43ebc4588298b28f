/* The type of a buffer's elements, read from its format in the syntax of Python's `struct` module. */
#ifndef TUTTI_PYTHON_ELEMENTS_H
#define TUTTI_PYTHON_ELEMENTS_H

#include <stdbool.h>
#include <tutti.h>

enum kind { SIGNED, UNSIGNED, FLOAT, COMPLEX, BOOLEAN, OPAQUE, OBJECT, FOREIGN_ENDIAN };

struct element {
    enum kind kind;
    size_t size;
    const char *code; /* the format without its byte order; it lives as long as the buffer */
};

/* How the library sees an element: as `per_element` values of `type`. */
struct representation {
    ncclDataType_t type;
    size_t per_element;
};

struct element_name {
    char text[80];
};

struct element element_from_format(const char *format, size_t size);
bool elements_match(struct element one, struct element other);
/* Uses NumPy's names. */
struct element_name element_name(struct element element);
/* A type that the library lacks is represented by its bytes. */
struct representation element_representation(struct element element);

static inline bool element_is_byte(struct element element) {
    return element.kind == UNSIGNED && element.size == 1;
}

#endif
