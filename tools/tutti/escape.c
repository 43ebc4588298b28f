#include "tools/tutti/escape.h"

#include "core/util/json.h"

#include <string.h>

void print_json_string(const char *text) {
    tutti_json_write_text(stdout, text);
}

void write_xml_text(FILE *file, const char *text) {
    for (const char *at = text; *at;) {
        int length = tutti_utf8_length(at);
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
