/* The namespaces that other tests rely on to keep away from the machine's networks. */
#include "tests/support/forked.h"
#include "tests/support/harness.h"
#include "tests/support/isolation.h"

static void see_only_loopback(void *unused) {
    assert_true(isolate_network());
    assert_string_equal(run_shell("ip -o link | cut -d' ' -f2,3").out, "lo: <LOOPBACK,UP,LOWER_UP>\n");
}

static void a_new_namespace_has_only_loopback(void **state) {
    if (!isolation_available())
        skip();
    run_child(see_only_loopback, NULL);
}

static void check_addresses(const char *prefix, int side) {
    const char *listing = run_shell("%s ip -brief address show dev " PAIR_INTERFACE, prefix).out;
    assert_contains(listing, " UP ");
    assert_contains(listing, format_text(" %s/24 %s/64 ", PAIR_IPV4(side), PAIR_IPV6(side)));
}

static void enter_side_one(void *pair) {
    assert_true(network_pair_enter(pair, 1));
    check_addresses("", 1);
}

static void commands_and_children_enter_either_side(void **state) {
    if (!isolation_available())
        skip();
    int descriptors = count_descriptors();
    struct network_pair pair = network_pair_create();
    for (int side = 0; side < 2; side++)
        check_addresses(network_pair_prefix(&pair, side), side);
    run_child(enter_side_one, &pair);
    network_pair_destroy(&pair);
    assert_int_equal(count_descriptors(), descriptors);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_new_namespace_has_only_loopback),
        TEST(commands_and_children_enter_either_side),
    };
    return RUN_TESTS(tests, argc, argv);
}
