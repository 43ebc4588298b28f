#include "tools/tutti/escape.h"

#include <string.h>

/* The length of the well-formed UTF-8 sequence that starts here, or 0. */
static int sequence_length(const unsigned char *at) {
    if (*at < 0x80)
        return 1;
    static const unsigned least_code[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    int length = *at < 0xc0 ? 0 : *at < 0xe0 ? 2 : *at < 0xf0 ? 3 : *at < 0xf8 ? 4 : 0;
    unsigned code = *at & 0x7fu >> length;
    for (int i = 1; i < length; i++) {
        if (at[i] >> 6 != 2)
            return 0;
        code = code << 6 | (at[i] & 0x3f);
    }
    int is_surrogate = code >= 0xd800 && code <= 0xdfff;
    return code < least_code[length] || code > 0x10ffff || is_surrogate ? 0 : length;
}

void print_json_string(const char *text) {
    putchar('"');
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        int length = sequence_length(at);
        if (!length)
            fputs("\\ufffd", stdout);
        else if (*at < ' ')
            printf("\\u%04x", *at);
        else
            printf("%s%.*s", *at == '"' || *at == '\\' ? "\\" : "", length, (const char *)at);
        at += length ? length : 1;
    }
    putchar('"');
}

void write_xml_text(FILE *file, const char *text) {
    for (const char *at = text; *at;) {
        int length = sequence_length((const unsigned char *)at);
        if (strchr("<>&\"\t\n\r", *at))
            fprintf(file, "&#%d;", *at);
        else if (!length || (unsigned char)*at < ' ' || strncmp(at, "\xef\xbf\xbe", 3) == 0 ||
                 strncmp(at, "\xef\xbf\xbf", 3) == 0)
            fputs("\ufffd", file);
        else
            fwrite(at, 1, (size_t)length, file);
        at += length ? length : 1;
    }
}
