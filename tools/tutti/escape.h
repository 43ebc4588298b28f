/* These escape any bytes for JSON or XML. What is not UTF-8, or what the format cannot hold, becomes U+FFFD. */
#ifndef TUTTI_COMMAND_ESCAPE_H
#define TUTTI_COMMAND_ESCAPE_H

#include <stdio.h>

/* Prints the string to stdout, with its quotes. */
void print_json_string(const char *text);
/* Writes an element's content or an attribute's value, without quotes. */
void write_xml_text(FILE *file, const char *text);

#endif
