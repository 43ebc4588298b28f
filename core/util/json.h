/* Writing any bytes as JSON text. What is not UTF-8 becomes U+FFFD. */
#ifndef TUTTI_UTIL_JSON_H
#define TUTTI_UTIL_JSON_H

#include <stdio.h>

/* The length of the well-formed UTF-8 sequence that starts here, or 0. */
int tutti_utf8_length(const char *text);
/* With its quotes. */
void tutti_json_write_text(FILE *file, const char *text);

#endif
