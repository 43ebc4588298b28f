/* No cost grows much faster than the count that a program controls. tools/growth counts the instructions. */
#include "tests/support/harness.h"

#include <stdlib.h>
#include <string.h>

/* A tree's logarithm makes 10 into about 13. */
enum { LARGEST_RATIO = 16 };

static void ten_times_the_count_takes_about_ten_times_the_instructions(void **state) {
    static const char subjects[] =
        "group_of_collectives group_of_messages messages_to_oneself queued_requests operators "
        "registrations registrations_of_one_buffer registrations_in_turn allocations "
        "blocks_in_turn communicators_in_a_group";
    if (SANITIZED) /* valgrind cannot run such a build */
        skip();
    struct outcome table = run_shell("BUILD='%s' tools/growth %s", built_path("."), subjects);
    assert_succeeded(table);
    for (char *rest, *name = strtok_r(format_text("%s", subjects), " ", &rest); name;
         name = strtok_r(NULL, " ", &rest)) {
        const char *row = strstr(table.out, format_text("| %s |", name));
        assert_non_null(row);
        const char *last_cell = memrchr(row, '|', strcspn(row, "\n") - 1);
        double ratio = strtod(last_cell + 1, NULL);
        if (!(ratio > 1 && ratio < LARGEST_RATIO))
            fail_msg("%s grows %.1f times:\n%s", name, ratio, table.out);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {TEST(ten_times_the_count_takes_about_ten_times_the_instructions)};
    return RUN_TESTS(tests, argc, argv);
}
