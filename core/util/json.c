#include "core/util/json.h"

int tutti_utf8_length(const char *text) {
    const unsigned char *at = (const unsigned char *)text;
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

void tutti_json_write_text(FILE *file, const char *text) {
    fputc('"', file);
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        int length = tutti_utf8_length((const char *)at);
        if (!length)
            fputs("\\ufffd", file);
        else if (*at < ' ')
            fprintf(file, "\\u%04x", *at);
        else
            fprintf(file, "%s%.*s", *at == '"' || *at == '\\' ? "\\" : "", length, (const char *)at);
        at += length ? length : 1;
    }
    fputc('"', file);
}
