/* PCI addresses, such as 0000:c1:00.0, as numbers that sort in the same order. */
#ifndef TUTTI_COMMON_PCI_ADDRESS_H
#define TUTTI_COMMON_PCI_ADDRESS_H

#include <ctype.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TUTTI_PCI_FUNCTION_MASK = 0xf };

/* The domain may have 1 to 8 digits. Returns false, and leaves *address alone, if the text is no address. */
static inline bool tutti_pci_address_parse(const char *text, size_t length, uint64_t *address) {
    static const char form[] = "xxxxxxxx:xx:xx.x";
    uint64_t number = 0;
    if (length < sizeof "x:xx:xx.x" - 1 || length >= sizeof form)
        return false;
    for (const char *wanted = form + sizeof form - 1 - length; *wanted; wanted++, text++) {
        int letter = (unsigned char)*text;
        if (*wanted == 'x' ? !isxdigit(letter) : letter != *wanted)
            return false;
        if (*wanted == 'x')
            number = number << 4 | (uint64_t)(letter <= '9' ? letter - '0' : (letter | 0x20) - 'a' + 10);
    }
    *address = number;
    return true;
}

#endif
