#include "elements.h"

#include <stdio.h>
#include <string.h>

#define FOREIGN_ORDERS (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? ">!" : "<")

/* Exporters disagree on the sizes of the integer codes, so the size is the buffer's own. But ctypes calls a union or a
 * packed structure "B". */
static enum kind find_kind(const char *code, size_t size) {
    if (code[0] == 'Z' && code[1] && !code[2])
        return size == 8 || size == 16 ? COMPLEX : OPAQUE;
    if (!code[0] || code[1])
        return OPAQUE;
    if (strchr("efd", *code))
        return FLOAT;
    if (strchr("bhilqn", *code))
        return SIGNED;
    if (strchr("HILQN", *code) || (strchr("Bc", *code) && size == 1))
        return UNSIGNED;
    return *code == '?' ? BOOLEAN : OPAQUE;
}

struct element element_from_format(const char *format, size_t size) {
    format = format ? format : "B";
    struct element element = {.size = size, .code = format + (*format && strchr("@=<>!^", *format))};
    element.kind = find_kind(element.code, size);
    bool is_in_name = false; /* a structure's format has its fields' names between colons */
    for (const char *letter = format; *letter && element.kind != OBJECT; letter++) {
        is_in_name ^= *letter == ':';
        if (!is_in_name && *letter == 'O')
            element.kind = OBJECT;
        else if (!is_in_name && size > 1 && strchr(FOREIGN_ORDERS, *letter))
            element.kind = FOREIGN_ENDIAN;
    }
    return element;
}

/* NumPy spells one structure in several ways, depending on how an array of it happens to be aligned. */
static char take_letter(const char **code) {
    *code += strspn(*code, "@=<>!^");
    const char letter = *(*code)++;
    return (char)(letter == 'l' ? 'q' : letter == 'L' ? 'Q' : letter);
}

static bool codes_match(const char *one, const char *other) {
    for (char letter; (letter = take_letter(&one)) == take_letter(&other);)
        if (!letter)
            return true;
    return false;
}

bool elements_match(struct element one, struct element other) {
    return one.kind == other.kind && one.size == other.size &&
           (one.kind != OPAQUE || codes_match(one.code, other.code));
}

struct element_name element_name(struct element element) {
    static const char *const stems[] = {
        [SIGNED] = "int", [UNSIGNED] = "uint", [FLOAT] = "float", [COMPLEX] = "complex"};
    struct element_name name = {"bool"};
    if (element.kind < BOOLEAN)
        snprintf(name.text, sizeof name.text, "%s%zu", stems[element.kind], 8 * element.size);
    else if (element.kind != BOOLEAN)
        snprintf(name.text, sizeof name.text, "elements of the format '%.50s'", element.code);
    return name;
}

struct representation element_representation(struct element element) {
    const size_t size = element.size;
    if (element.kind == FLOAT)
        return (struct representation){size == 2 ? ncclFloat16 : size == 4 ? ncclFloat32 : ncclFloat64, 1};
    if (element.kind == COMPLEX)
        return (struct representation){size == 8 ? ncclFloat32 : ncclFloat64, 2};
    if (element.kind == SIGNED && size != 2)
        return (struct representation){size == 1 ? ncclInt8 : size == 4 ? ncclInt32 : ncclInt64, 1};
    if ((element.kind == UNSIGNED || element.kind == BOOLEAN) && size != 2)
        return (struct representation){size == 1 ? ncclUint8 : size == 4 ? ncclUint32 : ncclUint64, 1};
    return (struct representation){ncclInt8, size};
}
