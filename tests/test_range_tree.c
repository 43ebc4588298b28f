/* The interval tree against a plain search. */
#include "core/util/range_tree.h"
#include "tests/support/harness.h"
#include "tests/support/random.h"

enum { NODES = 200, SPACE = 400 };

static void it_finds_the_newest_range_that_holds_another(void **state) {
    static char space[2 * SPACE];
    struct tutti_range_tree tree = {0};
    struct tutti_range_node nodes[NODES] = {0};
    int added_at[NODES] = {0};
    uint64_t seed = test_seed();
    for (int step = 1; step < 20000; step++) {
        size_t changed = random_below(&seed, NODES), size = 1 + random_below(&seed, step % 8 ? 20 : SPACE);
        if (added_at[changed])
            tutti_range_tree_remove(&tree, &nodes[changed]);
        else
            tutti_range_tree_add(&tree, &nodes[changed], space + random_below(&seed, SPACE), size);
        added_at[changed] = added_at[changed] ? 0 : step;

        const char *start = space + random_below(&seed, SPACE);
        const struct tutti_range_node *wanted = NULL;
        size = 1 + random_below(&seed, 30);
        for (int i = 0; i < NODES; i++)
            if (added_at[i] && nodes[i].start <= (uintptr_t)start && (uintptr_t)start + size <= nodes[i].end &&
                (!wanted || added_at[i] > added_at[wanted - nodes]))
                wanted = &nodes[i];
        assert_ptr_equal(tutti_range_tree_find(&tree, start, size), wanted);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {TEST(it_finds_the_newest_range_that_holds_another)};
    return RUN_TESTS(tests, argc, argv);
}
