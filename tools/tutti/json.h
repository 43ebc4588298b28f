/* Writing JSON to stdout. */
#ifndef TUTTI_COMMAND_JSON_H
#define TUTTI_COMMAND_JSON_H

/* Takes any bytes. Those that are not UTF-8 become U+FFFD. */
void print_json_string(const char *text);

#endif
