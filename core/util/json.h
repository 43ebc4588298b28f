/* Writes arbitrary bytes as a JSON string. Bytes that are not valid UTF-8 become U+FFFD. */
#ifndef TUTTI_UTIL_JSON_H
#define TUTTI_UTIL_JSON_H

#include <stdio.h>

/* Returns the length of the well-formed UTF-8 sequence at the start of the text, or 0 if there is none. */
int tutti_utf8_length(const char *text);
/* Writes the text, escaped and in quotes. */
void tutti_json_write_text(FILE *file, const char *text);

#endif
