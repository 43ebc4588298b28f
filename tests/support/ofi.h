/* What the suites of the OFI plugin share. */
#ifndef TUTTI_TESTS_OFI_H
#define TUTTI_TESTS_OFI_H

#include "tests/support/harness.h"

#define OFI_TEST(function) cmocka_unit_test_setup_teardown(function, begin_test, end_ofi_test)

int end_ofi_test(void **state);
void use_provider(const char *provider);
/* Builds runtime.so, an empty library that stands in for a GPU's runtime. */
void make_runtime(void);

#endif
